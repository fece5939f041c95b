"""Records the `generate_content` calls of a `google.genai.Client`, including those of chats and of function calling.

Each call runs on a view of the SDK's API client that reports to that call's interceptor. The hooks are above the HTTP
library, which can be httpx, aiohttp or requests.
"""

import json
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from typing import Any, ClassVar

import msgspec

from llmguard.errors import InputError
from llmguard.integrations.interceptor import (
    Interceptor,
    MonitoredClient,
    copy_as_subclass,
    create_subclass,
    get_origin,
)
from llmguard.pipeline.calls import LazyRequest
from llmguard.providers import GEMINI_GENERATE_CONTENT
from llmguard.providers.content_blocks import extract_credentials
from llmguard.providers.gemini import extract_query_keys
from llmguard.runtime import Monitor


def wrap_client(client: Any, monitor: Monitor) -> Any:
    """Wrap a `Client`, or the `AsyncClient` in its `aio` attribute."""
    if not hasattr(client._api_client, "_request_once"):  # Without this hook, no call would be recorded.
        raise InputError("this version of google-genai is not supported; install version 2.0 or later")
    is_async = not hasattr(client, "_aio")
    # The original closes the shared connections when it is collected, so the copies keep it alive.
    models = copy_as_subclass(client.models, _AsyncModels if is_async else _SyncModels, monitor, _llmguard_owner=client)
    wrapped = copy_as_subclass(client, _Client, _models=models)
    if not is_async:
        wrapped._aio = wrap_client(client.aio, monitor)
        wrapped._aio.models._llmguard_owner = client
    return wrapped


class _Client(MonitoredClient):
    def __del__(self) -> None:
        """Leave the connections open for the original client."""


class _GeminiInterceptor(Interceptor):
    retry_body: dict[str, Any] | None = None
    _has_response = False
    _request: LazyRequest

    def on_response(self, response: Any) -> None:
        self._has_response = True
        if self.recorder is not None:
            with self.monitor.telemetry.capture_internal_errors("client"):
                self.recorder.read_response(200, "application/json", (response.body or "").encode(errors="replace"))

    def on_chunk(self, chunk: Any) -> None:
        """Record a chunk of a stream, whose `body` is one line of JSON in ASCII."""
        recorder = self.recorder
        if recorder is None:
            return
        if not self._has_response:
            self._has_response = True
            with self.monitor.telemetry.capture_internal_errors("client"):
                recorder.start_response(200, "text/event-stream")
                self.monitor.track_stream(recorder)
        recorder.feed(f"data: {chunk.body}\n\n".encode(errors="replace"))

    def on_result(self, result: Any) -> bool:
        """End a non-streamed call. Return whether `on_fail` retries it."""
        if self.recorder is None:
            return False
        self.recorder.finish()
        self.register_result(result)
        self.retry_body, self._has_response = self.apply_policy(lambda: result), False
        return self.retry_body is not None

    def on_stream_end(self) -> None:
        if self.recorder is not None:
            self.recorder.finish()
        self.apply_stream_policy()

    def on_error(self, error: BaseException) -> None:
        status = getattr(error, "code", None)
        if self.recorder is not None and isinstance(error, Exception) and isinstance(status, int) and status >= 300:
            self.recorder.start_response(status)
        self.finish_with_error(error, has_response=self._has_response)

    def update_credentials(self, http_request: Any) -> None:
        """Record the access token for Vertex AI, which the SDK adds to `http_request` while it sends it."""
        recorder = self.recorder
        if recorder is not None and "Authorization" in http_request.headers:
            with self.monitor.telemetry.capture_internal_errors("client"):
                self._request.secrets = _extract_secrets(http_request)
                if recorder.workflow.consistency_runs:
                    recorder.enable_replay(http_request.url, http_request.headers.items())

    def _convert_request(self, http_request: Any) -> tuple[LazyRequest, str]:
        url, body = http_request.url, _encode_body(http_request.data)
        self._request = LazyRequest(GEMINI_GENERATE_CONTENT, url, _extract_secrets(http_request), body)
        return self._request, get_origin(url)


def _extract_secrets(http_request: Any) -> tuple[str, ...]:
    headers = {name.lower(): value for name, value in http_request.headers.items()}
    return extract_credentials(GEMINI_GENERATE_CONTENT, headers) + extract_query_keys(http_request.url)


def _encode_body(data: Any) -> bytes:
    try:
        return msgspec.json.encode(data)
    except (UnicodeEncodeError, TypeError):  # The SDK's encoder also accepts lone surrogates and subclasses of `str`.
        return json.dumps(data, default=str).encode()


class _ApiClientView:
    """Shares the `__dict__` of an API client, in which the SDK caches credentials and sessions."""

    _llmguard_interceptor: _GeminiInterceptor

    def __del__(self) -> None:
        """Leave the connections open for the original API client."""

    def request(self, http_method: str, path: str, request_dict: Any, *args: Any, **kwargs: Any) -> Any:
        body = self._llmguard_interceptor.retry_body or request_dict
        response = super().request(http_method, path, body, *args, **kwargs)  # type: ignore[misc]
        self._llmguard_interceptor.on_response(response)
        return response

    async def async_request(self, http_method: str, path: str, request_dict: Any, *args: Any, **kwargs: Any) -> Any:
        body = self._llmguard_interceptor.retry_body or request_dict
        response = await super().async_request(http_method, path, body, *args, **kwargs)  # type: ignore[misc]
        self._llmguard_interceptor.on_response(response)
        return response

    def request_streamed(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        for chunk in super().request_streamed(*args, **kwargs):  # type: ignore[misc]
            self._llmguard_interceptor.on_chunk(chunk)
            yield chunk

    async def async_request_streamed(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        chunks = await super().async_request_streamed(*args, **kwargs)  # type: ignore[misc]

        async def iter_recorded() -> AsyncIterator[Any]:
            async with aclosing(chunks):
                async for chunk in chunks:
                    self._llmguard_interceptor.on_chunk(chunk)
                    yield chunk

        return iter_recorded()

    def _request_once(self, http_request: Any, *args: Any, **kwargs: Any) -> Any:
        self._llmguard_interceptor.on_request(http_request)
        try:
            return super()._request_once(http_request, *args, **kwargs)  # type: ignore[misc]
        finally:
            self._llmguard_interceptor.update_credentials(http_request)

    async def _async_request_once(self, http_request: Any, *args: Any, **kwargs: Any) -> Any:
        self._llmguard_interceptor.on_request(http_request)
        try:
            return await super()._async_request_once(http_request, *args, **kwargs)  # type: ignore[misc]
        finally:
            self._llmguard_interceptor.update_credentials(http_request)


class _Models:
    _api_client: Any
    _llmguard_monitor: ClassVar[Monitor]

    def _llmguard_bind_interceptor(self) -> tuple[Any, _GeminiInterceptor]:
        """Return an unwrapped copy of this object that reports to a new interceptor, and that interceptor."""
        interceptor, api_client = _GeminiInterceptor(self._llmguard_monitor), self._api_client
        if self._llmguard_monitor.settings.enabled:
            base: type = type(api_client)
            api_client = object.__new__(create_subclass(base, _ApiClientView, slots=("_llmguard_interceptor",)))
            api_client.__dict__, api_client._llmguard_interceptor = vars(self._api_client), interceptor
        return type(self).__bases__[1](api_client), interceptor


class _SyncModels(_Models):
    def _generate_content(self, **kwargs: Any) -> Any:
        models, interceptor = self._llmguard_bind_interceptor()
        while True:
            try:
                result = models._generate_content(**kwargs)
            except BaseException as error:
                interceptor.on_error(error)
                raise
            if not interceptor.on_result(result):
                return result

    def _generate_content_stream(self, **kwargs: Any) -> Iterator[Any]:
        models, interceptor = self._llmguard_bind_interceptor()
        try:
            with closing(models._generate_content_stream(**kwargs)) as chunks:
                for chunk in chunks:
                    interceptor.register_result(chunk)
                    yield chunk
        except BaseException as error:
            interceptor.on_error(error)
            raise
        interceptor.on_stream_end()


class _AsyncModels(_Models):
    async def _generate_content(self, **kwargs: Any) -> Any:
        models, interceptor = self._llmguard_bind_interceptor()
        while True:
            try:
                result = await models._generate_content(**kwargs)
            except BaseException as error:
                interceptor.on_error(error)
                raise
            if not interceptor.on_result(result):
                return result

    async def _generate_content_stream(self, **kwargs: Any) -> AsyncIterator[Any]:
        models, interceptor = self._llmguard_bind_interceptor()
        try:
            chunks = await models._generate_content_stream(**kwargs)
        except BaseException as error:
            interceptor.on_error(error)
            raise
        stream = _iter_async_chunks(chunks, interceptor)
        if interceptor.recorder is not None:  # A generator that is never started cannot end the call itself.
            weakref.finalize(stream, interceptor.recorder.abandon)
        return stream


async def _iter_async_chunks(chunks: Any, interceptor: _GeminiInterceptor) -> AsyncIterator[Any]:
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                interceptor.register_result(chunk)
                yield chunk
    except BaseException as error:
        interceptor.on_error(error)
        raise
    interceptor.on_stream_end()

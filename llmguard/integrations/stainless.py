"""The hooks for the SDKs that Stainless generates, OpenAI's and Anthropic's, whose clients have the same design.

A wrapped client is a copy whose class records calls. `copy()` and `with_options()` preserve the class.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar

import pydantic

from llmguard import checks
from llmguard.integrations.interceptor import (
    Interceptor,
    MonitoredClient,
    copy_as_subclass,
    raise_after_async_stream,
    raise_after_stream,
    raise_if_failed,
)
from llmguard.integrations.streams import attach_recorder
from llmguard.pipeline.calls import CallResult
from llmguard.pipeline.on_fail import filter_retry_headers
from llmguard.pipeline.recorder import CallRecorder
from llmguard.providers import WireFormat, detect_wire_format
from llmguard.records import CheckResult
from llmguard.runtime import Monitor

# Passes the interceptor from `request` to the methods that send each attempt, across the SDK's retry loop.
current_interceptor: "ContextVar[RequestInterceptor | None]" = ContextVar("llmguard_interceptor", default=None)


def copy_client(client: Any, mixin: type, monitor: Monitor) -> Any:
    """Return a copy of `client` with the methods of `mixin`, and its own resources such as `chat` and `messages`."""
    wrapped = copy_as_subclass(client, mixin, monitor)
    cached = {name for base in type(client).__mro__ for name, value in vars(base).items() if hasattr(value, "attrname")}
    for name, value in vars(client).items():
        if getattr(value, "_client", None) is not client:
            continue
        if name in cached:
            del vars(wrapped)[name]
        elif hasattr(value, "_post"):
            vars(wrapped)[name] = type(value)(wrapped)
    return wrapped


class StainlessClient(MonitoredClient):
    base_url: Any
    _llmguard_monitor: ClassVar[Monitor]
    _llmguard_interceptor_type: ClassVar["type[RequestInterceptor]"]
    _llmguard_url_cache: tuple[Any, str] = (None, "")

    def _llmguard_get_base_url(self) -> str:
        """Return the base URL without its credentials and query."""
        url = self.base_url
        if self._llmguard_url_cache[0] is not url:
            self._llmguard_url_cache = (url, f"{url.scheme}://{url.netloc.decode()}{url.path}")
        return self._llmguard_url_cache[1]

    def _llmguard_create_interceptor(self, options: Any) -> "RequestInterceptor | None":
        try:
            wire_format = detect_wire_format(options.url) if options.method.lower() == "post" else None
            if wire_format is not None and self._llmguard_monitor.settings.enabled:
                return self._llmguard_interceptor_type(self, wire_format, options.url)
        except Exception as error:
            self._llmguard_monitor.telemetry.record_internal_error("client", error)
        return None


class SyncClient(StainlessClient):
    def request(self, cast_to: Any, options: Any, **kwargs: Any) -> Any:
        interceptor = self._llmguard_create_interceptor(options)
        while True:
            token = current_interceptor.set(interceptor)
            try:
                result = super().request(cast_to, options, **kwargs)  # type: ignore[misc]
            except BaseException as error:
                options = interceptor and interceptor.on_error(error, cast_to, options)
                if options is None:
                    raise
            else:
                options = interceptor and interceptor.on_result(result, options)
                if options is None:
                    return result
            finally:
                current_interceptor.reset(token)


class AsyncClient(StainlessClient):
    async def request(self, cast_to: Any, options: Any, **kwargs: Any) -> Any:
        interceptor = self._llmguard_create_interceptor(options)
        while True:
            outer_interceptor = current_interceptor.get()
            current_interceptor.set(interceptor)
            try:
                result = await super().request(cast_to, options, **kwargs)  # type: ignore[misc]
            except BaseException as error:
                options = interceptor and interceptor.on_error(error, cast_to, options)
                if options is None:
                    raise
            else:
                options = interceptor and interceptor.on_result(result, options)
                if options is None:
                    return result
            finally:
                # `ContextVar.reset` would raise if the garbage collector closes this coroutine in another context.
                current_interceptor.set(outer_interceptor)


class RequestInterceptor(Interceptor):
    """The hooks around one `request()` of the SDK.

    `on_result` and `on_error` return the options of the next request if `on_fail` retries, and None otherwise.
    """

    _response: Any = None
    _is_streaming_body = False

    def __init__(self, client: StainlessClient, wire_format: WireFormat, path: str) -> None:
        self.monitor = client._llmguard_monitor
        self._client: Any = client
        self._wire_format = wire_format
        self._path = path

    def on_request(self, http_request: Any) -> None:
        self._response = None
        super().on_request(http_request)

    def on_response(self, response: Any) -> None:
        recorder = self.recorder
        if recorder is None:
            return
        self._response = response
        try:
            body = getattr(response, "_content", None)
            if body is None:
                self._is_streaming_body = attach_recorder(response, recorder, is_async=self._is_async)
                self.monitor.track_stream(recorder)
            else:
                # Header lookups are slow, and a JSON body does not need one.
                content_type = "" if body[:1] == b"{" else response.headers.get("content-type", "")
                recorder.read_response(response.status_code, content_type, body)
        except Exception as error:
            self.monitor.telemetry.record_internal_error("client", error)

    def on_result(self, result: Any, options: Any) -> Any | None:
        recorder = self.recorder
        if recorder is None:
            return None
        self._response = None  # The call's context refers to this object, and must not keep a stream alive.
        if not self._is_streaming_body:
            recorder.finish()
        self.register_result(result)
        if recorder.workflow.on_fail == "log":
            return None
        if not self._is_streaming_body and not self._is_stream_requested(recorder):
            return self._get_retry_options(recorder, lambda: result, options)
        if recorder.workflow.on_fail == "raise":
            with self.monitor.telemetry.capture_internal_errors("client"):
                _raise_when_read(result, recorder.result, self._is_async)
        return None

    def on_error(self, error: BaseException, cast_to: Any, options: Any) -> Any | None:
        recorder = self.recorder
        if recorder is None:
            return None
        response, self._response = self._response, None
        if not isinstance(error, Exception):
            self.finish_with_error(error, has_response=response is not None)
            return None
        if response is None or self._is_streaming_body or not response.is_success:
            # The SDK reads the body of a stream's error response only after `on_response`.
            if response is not None and not response.is_success and (body := getattr(response, "_content", None)):
                recorder.read_response(response.status_code, "", body)
            recorder.finish(error=type(error).__name__)
            can_retry = recorder.is_rejected and not self._is_stream_requested(recorder)
            return self._get_retry_options(recorder, lambda: None, options) if can_retry else None
        # The response is complete, so the error comes from the validation in the SDK's `.parse()`.
        extra_checks: tuple[CheckResult, ...] = ()
        with self.monitor.telemetry.capture_internal_errors("client"):
            extra_checks = _convert_validation_error(error, recorder)
        recorder.finish(extra_checks=extra_checks)

        def parse_reply() -> Any:
            return self._client._process_response_data(data=response.json(), cast_to=cast_to, response=response)

        return self._get_retry_options(recorder, parse_reply, options)

    @property
    def _is_async(self) -> bool:
        return isinstance(self._client, AsyncClient)

    def _is_stream_requested(self, recorder: CallRecorder) -> bool:
        with self.monitor.telemetry.capture_internal_errors("client"):
            return recorder.request.stream
        return True

    def _get_retry_options(self, recorder: CallRecorder, get_reply: Callable[[], Any], options: Any) -> Any | None:
        body = self.apply_policy(get_reply)
        if body is None:
            return None
        with self.monitor.telemetry.capture_internal_errors("client"):
            if "model" not in body and recorder.request.model:  # The SDK moves it to the URL for Bedrock and Vertex.
                body["model"] = recorder.request.model
            update = {"json_data": body, "extra_json": None, "idempotency_key": None}
            if isinstance(options.headers, Mapping):
                update["headers"] = dict(filter_retry_headers(options.headers.items()))
            return options.model_copy(update=update)
        return None


def _raise_when_read(result: Any, call: CallResult, is_async: bool) -> None:
    """Make a stream raise CheckFailed at its end. For a raw response, apply that to what its `parse()` returns."""
    if hasattr(result, "_iterator"):
        raise_at_end = raise_after_async_stream if is_async else raise_after_stream
        result._iterator = raise_at_end(result._iterator, call)
    elif hasattr(result, "http_response") and hasattr(result, "_options"):
        post_parser = result._options.post_parser

        def check_parsed(parsed: Any) -> Any:
            parsed = post_parser(parsed) if callable(post_parser) else parsed
            if hasattr(parsed, "_iterator"):
                _raise_when_read(parsed, call, is_async)
            else:
                raise_if_failed(call)
            return parsed

        result._options = result._options.model_copy(update={"post_parser": check_parsed})


def _convert_validation_error(error: Exception, recorder: CallRecorder) -> tuple[CheckResult, ...]:
    if not isinstance(error, pydantic.ValidationError):
        return ()
    name = "tool_arguments" if recorder.has_tool_calls else "schema"
    return (CheckResult(name, "fail", checks.describe_validation_error(error, recorder.request.schema)),)

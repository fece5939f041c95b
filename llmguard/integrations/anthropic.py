"""Records the Messages calls of an Anthropic client, including those for Bedrock, Vertex AI and Foundry."""

import inspect
from typing import Any

from llmguard.integrations.stainless import (
    AsyncClient,
    RequestInterceptor,
    SyncClient,
    copy_client,
    current_interceptor,
)
from llmguard.pipeline.calls import LazyRequest
from llmguard.providers.base import extract_api_keys
from llmguard.providers.content_blocks import extract_credentials
from llmguard.runtime import Monitor


def wrap_client(client: Any, monitor: Monitor) -> Any:
    wrapped = copy_client(client, _AsyncMixin if inspect.iscoroutinefunction(client.request) else _SyncMixin, monitor)
    if getattr(client, "_middleware_chain", None) is not None:  # It refers to the original client.
        wrapped._middleware_chain = wrapped._build_middleware_chain()
    return wrapped


class _AnthropicInterceptor(RequestInterceptor):
    def on_response(self, response: Any) -> None:
        super().on_response(response)
        if self._is_streaming_body:  # The SDK reads this attribute for each event, which is slow through `__getattr__`.
            response.stream.stream_observer = getattr(response.stream, "stream_observer", None)

    def on_error(self, error: BaseException, cast_to: Any, options: Any) -> Any | None:
        # The SDK does not pass an error response to `_process_response`.
        if self._response is None and getattr(error, "status_code", None) and hasattr(error, "response"):
            self.on_response(error.response)
        return super().on_error(error, cast_to, options)

    def _convert_request(self, http_request: Any) -> tuple[LazyRequest, str]:
        # One pass over the raw headers is several times faster than a lookup for each name.
        names = self._wire_format.credential_headers
        headers = {name: value for name, value in http_request.headers.multi_items() if name in names}
        secrets = extract_credentials(self._wire_format, headers)
        secrets += extract_api_keys(getattr(self._client, "aws_secret_key", None))
        request = LazyRequest(self._wire_format, http_request.url.raw_path.decode(), secrets, http_request.content)
        return request, self._client._llmguard_get_base_url()


class _SyncMixin(SyncClient):
    _llmguard_interceptor_type = _AnthropicInterceptor

    def _prepare_request(self, request: Any) -> None:
        super()._prepare_request(request)  # type: ignore[misc]
        if interceptor := current_interceptor.get():
            interceptor.on_request(request)

    def _process_response(self, *, response: Any, **kwargs: Any) -> Any:
        if interceptor := current_interceptor.get():
            interceptor.on_response(response)
        return super()._process_response(response=response, **kwargs)  # type: ignore[misc]


class _AsyncMixin(AsyncClient):
    _llmguard_interceptor_type = _AnthropicInterceptor

    async def _prepare_request(self, request: Any) -> None:
        await super()._prepare_request(request)  # type: ignore[misc]
        if interceptor := current_interceptor.get():
            interceptor.on_request(request)

    async def _process_response(self, *, response: Any, **kwargs: Any) -> Any:
        if interceptor := current_interceptor.get():
            interceptor.on_response(response)
        return await super()._process_response(response=response, **kwargs)  # type: ignore[misc]

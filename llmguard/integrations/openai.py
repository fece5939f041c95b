"""Records the Chat Completions and Responses calls of an OpenAI or Azure client."""

from typing import Any

import openai

from llmguard.integrations.stainless import (
    AsyncClient,
    RequestInterceptor,
    SyncClient,
    copy_client,
    current_interceptor,
)
from llmguard.pipeline.calls import LazyRequest
from llmguard.providers.base import extract_api_keys
from llmguard.runtime import Monitor


def wrap_client(client: Any, monitor: Monitor) -> Any:
    return copy_client(client, _AsyncMixin if isinstance(client, openai.AsyncOpenAI) else _SyncMixin, monitor)


class _OpenAIInterceptor(RequestInterceptor):
    def _convert_request(self, http_request: Any) -> tuple[LazyRequest, str]:
        # Reading the key from the client is several times faster than searching the request's headers.
        secrets = extract_api_keys(self._client.api_key)
        request = LazyRequest(self._wire_format, self._path, secrets, http_request.content)
        return request, self._client._llmguard_get_base_url()


class _SyncMixin(SyncClient):
    _llmguard_interceptor_type = _OpenAIInterceptor

    def _send_request(self, request: Any, **kwargs: Any) -> Any:
        interceptor = current_interceptor.get()
        if interceptor:
            interceptor.on_request(request)
        response = super()._send_request(request, **kwargs)  # type: ignore[misc]
        if interceptor:
            interceptor.on_response(response)
        return response


class _AsyncMixin(AsyncClient):
    _llmguard_interceptor_type = _OpenAIInterceptor

    async def _send_request(self, request: Any, **kwargs: Any) -> Any:
        interceptor = current_interceptor.get()
        if interceptor:
            interceptor.on_request(request)
        response = await super()._send_request(request, **kwargs)  # type: ignore[misc]
        if interceptor:
            interceptor.on_response(response)
        return response

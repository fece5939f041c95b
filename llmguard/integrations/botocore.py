"""Records the `converse` and `converse_stream` calls of a botocore or boto3 `bedrock-runtime` client."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from llmguard.errors import InputError
from llmguard.integrations.interceptor import Interceptor, MonitoredClient, copy_as_subclass, get_origin
from llmguard.integrations.streams import SyncStream
from llmguard.pipeline.calls import LazyRequest
from llmguard.pipeline.recorder import CallRecorder
from llmguard.providers import BEDROCK_CONVERSE
from llmguard.providers.aws_event_stream import convert_frame
from llmguard.providers.base import extract_api_keys
from llmguard.providers.content_blocks import extract_credentials
from llmguard.runtime import Monitor

_OPERATIONS = ("Converse", "ConverseStream")


def wrap_client(client: Any, monitor: Monitor) -> Any:
    service_name = client.meta.service_model.service_name
    if service_name != "bedrock-runtime":
        raise InputError(f"an AWS client must be for the service bedrock-runtime, not {service_name}")
    if inspect.iscoroutinefunction(client._make_api_call):
        raise InputError("an aiobotocore client cannot be wrapped: pass its calls to llmguard.record")
    return copy_as_subclass(client, _Client, monitor, _llmguard_original=client)


class _Client(MonitoredClient):
    _llmguard_monitor: ClassVar[Monitor]
    _llmguard_original: Any

    def _make_api_call(self, operation_name: str, api_params: dict[str, Any]) -> Any:
        original = self._llmguard_original
        if operation_name not in _OPERATIONS or not self._llmguard_monitor.settings.enabled:
            return original._make_api_call(operation_name, api_params)
        interceptor = _ConverseInterceptor(self._llmguard_monitor, original)
        # Event handlers would be shared with the original client, so the hooks are on a copy of its endpoint.
        client = object.__new__(type(original))
        endpoint = copy_as_subclass(original._endpoint, _Endpoint, _llmguard_interceptor=interceptor)
        vars(client).update(vars(original), _endpoint=endpoint)
        while True:
            try:
                result = client._make_api_call(operation_name, api_params)
            except BaseException as error:
                interceptor.finish_with_error(error, has_response=False)
                raise
            retry_body = interceptor.on_result(result)
            if retry_body is None:
                return result
            # The body's earlier messages are not parameters, because their binary fields are Base64.
            api_params = {**api_params, "messages": [*api_params.get("messages", ()), *retry_body["messages"][-2:]]}


class _Endpoint:
    _llmguard_interceptor: "_ConverseInterceptor"

    def _do_get_response(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._llmguard_interceptor.on_request(request)
        result = super()._do_get_response(request, *args, **kwargs)  # type: ignore[misc]
        self._llmguard_interceptor.on_response(result[0])
        return result


class _ConverseInterceptor(Interceptor):
    _is_stream = False

    def __init__(self, monitor: Monitor, client: Any) -> None:
        super().__init__(monitor)
        self._client = client

    def on_response(self, responses: tuple[Any, dict[str, Any]] | None) -> None:
        """Record an attempt's HTTP response and parsed response. `responses` is None after a connection error."""
        recorder = self.recorder
        if recorder is None or responses is None:
            return
        with self.monitor.telemetry.capture_internal_errors("client"):
            http_response, stream = responses[0], responses[1].get("stream")
            self._is_stream = stream is not None
            if stream is None:
                recorder.read_response(http_response.status_code, "application/json", http_response.content)
                return
            recorder.start_response(http_response.status_code, "text/event-stream")
            recorder.defer_parsing()
            stream._raw_stream = SyncStream(stream._raw_stream, recorder, should_split=False)
            stream._event_generator = self._iter_recorded(stream._event_generator, recorder)
            self.register_result(stream)
            self.monitor.track_stream(recorder)

    def on_result(self, result: dict[str, Any]) -> dict[str, Any] | None:
        """Return the request body of a retry, or None."""
        self.register_result(result)
        if self.recorder is None or self._is_stream:
            return None
        self.recorder.finish()
        return self.apply_policy(lambda: result)

    def _iter_recorded(self, frames: Iterator[Any], recorder: CallRecorder) -> Iterator[Any]:
        try:
            for frame in frames:
                try:
                    headers = frame.headers
                    recorder.feed(convert_frame(headers, frame.payload))
                    # The application may read no further after the last event, and cannot after an exception.
                    if headers.get(":event-type") == "metadata" or headers.get(":message-type", "event") != "event":
                        recorder.finish()
                except Exception as error:
                    self.monitor.telemetry.record_internal_error("wire", error)
                yield frame
        except Exception as error:
            recorder.finish(error=type(error).__name__)
            raise
        recorder.finish()
        self.apply_stream_policy()

    def _convert_request(self, http_request: Any) -> tuple[LazyRequest, str]:
        headers = dict(self._get_headers(http_request))
        # The properties of refreshable credentials could make a request, so their stored value is read instead.
        credentials = getattr(self._client._request_signer._credentials, "__dict__", {})
        secret_key = credentials.get("secret_key") or credentials.get("_secret_key")
        secrets = extract_credentials(BEDROCK_CONVERSE, headers) + extract_api_keys(secret_key)
        body = http_request.body or b""
        request = LazyRequest(
            BEDROCK_CONVERSE, http_request.url, secrets, body.encode() if isinstance(body, str) else body
        )
        return request, get_origin(http_request.url)

    def _get_headers(self, http_request: Any) -> Iterable[tuple[str, str]]:
        items = http_request.headers.items()
        return [(name.lower(), value.decode() if isinstance(value, bytes) else value) for name, value in items]

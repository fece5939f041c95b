"""Decodes OTLP export requests, in protobuf or JSON, to plain records, and encodes the responses."""

import base64
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Struct
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from llmguard.errors import InputError
from llmguard.providers.base import decode_json

Attributes = dict[str, Any]

_BATCH_BYTES = 2 * 2**20  # Of the body. Records take several times the memory of their encoding.
_TRACE_ID_BYTES, _SPAN_ID_BYTES = 16, 8
_ERROR_STATUS_CODES = (2, "STATUS_CODE_ERROR")
_REMOTE_PARENT_FLAG = 0x200
_INVALID_ID_MESSAGE = "a span needs a non-zero trace id of 16 bytes and span id of 8 bytes"


class Event(Struct, frozen=True):
    """A span event or a log record."""

    name: str
    time_ns: int
    attributes: Attributes
    body: Any = None


class LogRecord(Struct, frozen=True):
    trace_id: bytes  # Empty if it is absent or invalid, as is `span_id`.
    span_id: bytes
    event: Event


class Span(Struct, frozen=True):
    trace_id: bytes  # Empty if it is absent or invalid, as is `span_id`.
    span_id: bytes
    parent_id: bytes  # Empty for a root span, or if the parent is in another process.
    name: str
    start_ns: int
    end_ns: int
    attributes: Attributes
    events: list[Event]
    is_error: bool
    has_dropped_attributes: bool
    scope_name: str
    resource: Attributes
    has_remote_parent: bool = False


Record = TypeVar("Record", Span, LogRecord)
# Converts one span or log record of a request. It returns None for a log record that is not a GenAI event.
_Converter = Callable[[], Record | None]


# The JSON encoding, with the field names of the protobuf classes, so that the same code reads both.
class _JsonMessage(Struct, rename="camel", gc=False):
    pass


class _JsonNamed(_JsonMessage):
    """A resource, an instrumentation scope or a span event."""

    name: str = ""
    time_unix_nano: int = 0
    attributes: list[dict[str, Any]] | None = None


class _JsonStatus(_JsonMessage):
    code: int | str = 0


class _JsonItem(_JsonNamed):
    """A span or a log record."""

    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None
    flags: int | None = None
    start_time_unix_nano: int = 0
    end_time_unix_nano: int = 0
    observed_time_unix_nano: int = 0
    dropped_attributes_count: int = 0
    events: list[_JsonNamed] | None = None
    status: _JsonStatus | None = None
    event_name: str | None = None
    body: dict[str, Any] | None = None


class _JsonScope(_JsonMessage):
    scope: _JsonNamed | None = None
    spans: list[msgspec.Raw] | None = None
    log_records: list[msgspec.Raw] | None = None


class _JsonResource(_JsonMessage):
    resource: _JsonNamed | None = None
    scope_spans: list[_JsonScope] | None = None
    scope_logs: list[_JsonScope] | None = None


class _JsonRequest(_JsonMessage):
    resource_spans: list[_JsonResource] | None = None
    resource_logs: list[_JsonResource] | None = None


_json_decoder = msgspec.json.Decoder(_JsonRequest, strict=False)  # 64-bit integers are strings.
_json_item_decoder = msgspec.json.Decoder(_JsonItem, strict=False)


def decode_span_batches(body: bytes, is_json: bool) -> Iterator[list[Span]]:
    """Return batches of whole traces. Raise InputError if `body` is not an `ExportTraceServiceRequest`."""
    return _decode_request(body, is_json, ExportTraceServiceRequest, _iter_span_converters)


def decode_log_batches(body: bytes, is_json: bool) -> Iterator[list[LogRecord]]:
    """Return batches of GenAI events. Raise InputError if `body` is not an `ExportLogsServiceRequest`."""
    return _decode_request(body, is_json, ExportLogsServiceRequest, _iter_log_converters)


def encode_response(rejected_span_count: int, is_json: bool) -> bytes:
    """Encode a full or partial success. A full success has the same encoding for both signals."""
    if not rejected_span_count:
        return b"{}" if is_json else b""
    if is_json:
        details = {"rejectedSpans": str(rejected_span_count), "errorMessage": _INVALID_ID_MESSAGE}
        return json.dumps({"partialSuccess": details}).encode()
    partial_success = ExportTracePartialSuccess(rejected_spans=rejected_span_count, error_message=_INVALID_ID_MESSAGE)
    return bytes(ExportTraceServiceResponse(partial_success=partial_success).SerializeToString())


def encode_status(message: str, is_json: bool) -> bytes:
    """Encode the `google.rpc.Status` of an error response. OTLP does not use its `code`."""
    if is_json:
        return json.dumps({"message": message}).encode()
    # In both types field 2 is the message, which saves a dependency on googleapis-common-protos.
    return bytes(ExportTracePartialSuccess(error_message=message).SerializeToString())


def _decode_request(
    body: bytes, is_json: bool, request_type: Any, iter_converters: Callable[[Any, Any], Iterator[_Converter[Record]]]
) -> Iterator[list[Record]]:
    """A large body is converted twice: at once to validate it and group it by trace, and then one batch at a time."""
    try:
        request = decode_json(_json_decoder, body) if is_json else request_type.FromString(body)
        if request is not None:
            converters = list(iter_converters(request, _convert_json_attributes if is_json else _convert_attributes))
            if len(body) <= _BATCH_BYTES:
                return iter([[record for convert in converters if (record := convert())]])
            traces = defaultdict(list)
            for convert in converters:
                if record := convert():
                    traces[record.trace_id].append(convert)
            return _iter_batches(traces.values(), len(converters) * _BATCH_BYTES // len(body))
    except (DecodeError, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        pass  # The values of JSON attributes are validated only by their conversion.
    raise InputError(f"the body is not an {request_type.__name__} in {'JSON' if is_json else 'protobuf'}")


def _iter_batches(traces: Iterable[list[_Converter[Record]]], batch_size: int) -> Iterator[list[Record]]:
    batch: list[Record] = []
    for converters in traces:
        batch += (record for convert in converters if (record := convert()))
        if len(batch) >= batch_size:
            yield batch
            batch = []
    if batch:
        yield batch


def _iter_span_converters(request: Any, convert: Any) -> Iterator[_Converter[Span]]:
    for resource_spans in request.resource_spans or ():
        resource = convert(resource_spans.resource.attributes) if resource_spans.resource else {}
        for scope_spans in resource_spans.scope_spans or ():
            scope_name = scope_spans.scope.name if scope_spans.scope else ""
            for span in scope_spans.spans or ():
                yield partial(_convert_span, span, scope_name, resource, convert)


def _iter_log_converters(request: Any, convert: Any) -> Iterator[_Converter[LogRecord]]:
    for resource_logs in request.resource_logs or ():
        for scope_logs in resource_logs.scope_logs or ():
            for record in scope_logs.log_records or ():
                yield partial(_convert_log_record, record, convert)


def _decode_item(item: Any) -> Any:
    """Decode a span or a log record that is still JSON. An invalid one becomes None, whose conversion raises."""
    return decode_json(_json_item_decoder, item) if isinstance(item, msgspec.Raw) else item


def _convert_span(item: Any, scope_name: str, resource: Attributes, convert: Any) -> Span:
    span = _decode_item(item)
    is_local_root = (span.flags or 0) & _REMOTE_PARENT_FLAG
    return Span(
        _decode_id(span.trace_id, _TRACE_ID_BYTES),
        _decode_id(span.span_id, _SPAN_ID_BYTES),
        b"" if is_local_root else _decode_id(span.parent_span_id, _SPAN_ID_BYTES),
        span.name,
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        convert(span.attributes),
        [Event(event.name, event.time_unix_nano, convert(event.attributes)) for event in span.events or ()],
        span.status is not None and span.status.code in _ERROR_STATUS_CODES,
        span.dropped_attributes_count > 0,
        scope_name,
        resource,
        bool(is_local_root),
    )


def _convert_log_record(item: Any, convert: Any) -> LogRecord | None:
    record = _decode_item(item)
    attributes = convert(record.attributes)
    name = record.event_name or attributes.get("event.name")
    if not isinstance(name, str) or not name.startswith("gen_ai."):
        return None
    body = _convert_json_value(record.body) if isinstance(record, _JsonItem) else _convert_value(record.body)
    event = Event(name, record.time_unix_nano or record.observed_time_unix_nano, attributes, body)
    return LogRecord(_decode_id(record.trace_id, _TRACE_ID_BYTES), _decode_id(record.span_id, _SPAN_ID_BYTES), event)


def _decode_id(value: bytes | str | None, size: int) -> bytes:
    """Return an empty string for an invalid id. OTLP specifies hex, but generic protobuf encoders write base64."""
    if isinstance(value, str):
        try:
            value = bytes.fromhex(value) if len(value) == 2 * size else base64.b64decode(value, validate=True)
        except ValueError:
            return b""
    return value if value and len(value) == size and any(value) else b""


def _convert_attributes(pairs: Iterable[Any]) -> Attributes:
    return {pair.key: pair.value.string_value or _convert_value(pair.value) for pair in pairs}


def _convert_value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_convert_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return _convert_attributes(value.kvlist_value.values)
    return None if kind in (None, "bytes_value") else getattr(value, kind)


def _convert_json_attributes(pairs: Iterable[dict[str, Any]] | None) -> Attributes:
    return {str(pair.get("key", "")): _convert_json_value(pair.get("value")) for pair in pairs or ()}


def _convert_json_value(value: dict[str, Any] | None) -> Any:
    for kind, content in (value or {}).items():
        if content is None:
            continue
        if kind in ("stringValue", "boolValue"):
            return content
        if kind == "intValue":
            return int(content)
        if kind == "doubleValue":
            return float(content)
        if kind == "arrayValue":
            return [_convert_json_value(item) for item in content.get("values") or ()]
        if kind == "kvlistValue":
            return _convert_json_attributes(content.get("values"))
    return None

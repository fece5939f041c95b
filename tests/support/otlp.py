"""Builders of OTLP requests. The tests write them in the JSON encoding, and convert them to protobuf."""

import base64
import json
import os
import time

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
JSON_HEADERS = {"Content-Type": "application/json"}
PROTOBUF_HEADERS = {"Content-Type": "application/x-protobuf"}


def encode_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": encode_attributes(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(encode_value, value))}}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


def encode_attributes(attributes):
    return [{"key": key, "value": encode_value(value)} for key, value in attributes.items() if value is not None]


def encode_messages(role, text, **fields):
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}], **fields}])


def build_span(attributes=None, parent=None, trace_id=TRACE_ID, age_seconds=0, **fields):
    start_ns = time.time_ns() - int(age_seconds * 1e9)
    return {
        "traceId": trace_id,
        "spanId": os.urandom(8).hex(),
        "parentSpanId": parent["spanId"] if parent else "",
        "name": "span",
        "startTimeUnixNano": str(start_ns),
        "endTimeUnixNano": str(start_ns + 250_000_000),
        "attributes": encode_attributes(attributes or {}),
        **fields,
    }


def build_chat_span(answer="It is 4 degrees.", attributes=None, question="Weather in Oslo?", **fields):
    """Return a span in the GenAI conventions. It has no content if `answer` is None."""
    defaults = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
    }
    if answer is not None:
        defaults["gen_ai.input.messages"] = encode_messages("user", question)
        defaults["gen_ai.output.messages"] = encode_messages("assistant", answer, finish_reason="stop")
    return build_span(defaults | (attributes or {}), **fields)


def build_trace_request(*spans, scope="test"):
    resource = {"attributes": encode_attributes({"service.name": "shop"})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": {"name": scope}, "spans": spans}]}]}


def build_log_request(span, name, body):
    record = {"traceId": span["traceId"], "spanId": span["spanId"], "eventName": name, "body": encode_value(body)}
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}


def encode_protobuf(request):
    def convert_ids(fields):
        keys = fields.keys() & {"traceId", "spanId", "parentSpanId"}
        return fields | {key: base64.b64encode(bytes.fromhex(fields[key])).decode() for key in keys}

    message = ExportTraceServiceRequest() if "resourceSpans" in request else ExportLogsServiceRequest()
    return ParseDict(json.loads(json.dumps(request), object_hook=convert_ids), message).SerializeToString()

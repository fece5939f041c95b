import gzip
import json
import threading

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import llmguard
from llmguard.cli.doctor import run_diagnostics
from llmguard.ingest import otlp
from llmguard.ingest.content import DETAILS_EVENT
from llmguard.ingest.server import MAX_BODY_BYTES, Receiver
from llmguard.pipeline.store_writer import StoreWriter
from llmguard.runtime import get_default_monitor
from llmguard.runtime.server import AccessPolicy
from tests.support import find_free_port, get_metric_value
from tests.support.otlp import (
    JSON_HEADERS,
    PROTOBUF_HEADERS,
    build_chat_span,
    build_log_request,
    build_span,
    build_trace_request,
    encode_messages,
    encode_protobuf,
)
from tests.support.servers import EventLoopThread, ProcessManager, wait_for_stored_calls

GZIP_HEADERS = PROTOBUF_HEADERS | {"Content-Encoding": "gzip"}


@pytest.fixture
def start_receiver():
    loop, contexts = EventLoopThread(), []

    def start(token=""):
        receiver = Receiver(get_default_monitor(), AccessPolicy("127.0.0.1", token))
        contexts.append(receiver.run())
        loop.run(contexts[-1].__aenter__())
        return loop.listen(receiver.handle_request)

    yield start
    for context in contexts:
        loop.run(context.__aexit__(None, None, None))
    loop.close()


def post_spans(server, *spans, headers=None):
    return server.send("POST", "/v1/traces", build_trace_request(*spans), JSON_HEADERS | (headers or {}))


def test_span_from_real_exporter_is_checked_stored_and_counted(start_receiver):
    server, provider = start_receiver(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"http://127.0.0.1:{server.port}/v1/traces")))
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.output.type": "json",
        "gen_ai.output.messages": encode_messages("assistant", "Sure!"),
        "gen_ai.usage.input_tokens": 1_000_000,
        "gen_ai.usage.output_tokens": 0,
    }
    provider.get_tracer("test").start_span("chat", attributes=attributes).end()
    provider.shutdown()
    [call] = wait_for_stored_calls(1)
    assert (call.workflow, call.failed_checks, call.cost_usd) == ("default", ["parse"], 0.15)
    assert server.get_metric_value("llmguard_checks_total", check="parse", outcome="fail") == 1
    assert server.get_metric_value("llmguard_ingest_spans_total", outcome="call") == 1


def test_gzip_protobuf_logs_complete_a_span(start_receiver):
    server, span = start_receiver(), build_chat_span(None)
    assert json.loads(post_spans(server, span).body) == {}
    messages = encode_messages("assistant", "Once", finish_reason="length")
    request = build_log_request(span, DETAILS_EVENT, {"gen_ai.output.messages": messages})
    response = server.send("POST", "/v1/logs", gzip.compress(encode_protobuf(request)), GZIP_HEADERS)
    assert (response.status, response.headers["Content-Type"], response.body) == (200, "application/x-protobuf", b"")
    assert wait_for_stored_calls(1)[0].failed_checks == ["truncated"]


def test_span_with_invalid_id_is_a_partial_success(start_receiver):
    server, spans = start_receiver(), (build_chat_span(), build_chat_span(trace_id="0" * 32), build_span(spanId="ab"))
    assert json.loads(post_spans(server, *spans).body)["partialSuccess"]["rejectedSpans"] == "2"
    response = server.send("POST", "/v1/traces", encode_protobuf(build_trace_request(*spans)), PROTOBUF_HEADERS)
    assert ExportTraceServiceResponse.FromString(response.body).partial_success.rejected_spans == 2
    wait_for_stored_calls(1)


def test_invalid_requests_get_their_status_and_a_message(start_receiver):
    server = start_receiver()
    cases = [
        ("POST", "/v1/traces", b"{", JSON_HEADERS, 400),
        ("POST", "/v1/traces", b'{"resourceSpans": 1}', JSON_HEADERS, 400),
        ("POST", "/v1/traces", b'{"resourceSpans": [{"resource": {"attributes": [{"value": 1}]}}]}', JSON_HEADERS, 400),
        ("POST", "/v1/logs", b"\xff\xff", PROTOBUF_HEADERS, 400),
        ("POST", "/v1/traces", b"not gzip", GZIP_HEADERS, 400),
        ("POST", "/v1/traces", gzip.compress(bytes(MAX_BODY_BYTES + 1), 1), GZIP_HEADERS, 413),
        ("POST", "/v1/traces", bytes(MAX_BODY_BYTES + 1), PROTOBUF_HEADERS, 413),
        ("POST", "/v1/traces", b"{}", {"Content-Type": "text/plain"}, 415),
        ("POST", "/v1/traces", b"{}", JSON_HEADERS | {"Origin": "http://app.example"}, 403),
        ("POST", "/v1/metrics", b"{}", JSON_HEADERS, 404),
        ("GET", "/v1/traces", None, JSON_HEADERS, 405),
    ]
    responses = [server.send(*case[:4]) for case in cases]
    assert [response.status for response in responses] == [case[4] for case in cases]
    assert all(b"llmguard: " in response.body and "Retry-After" not in response.headers for response in responses)
    assert get_metric_value("llmguard_ingest_rejections_total") == len(cases)


def test_token_is_required_for_exports_but_not_for_probes(start_receiver):
    server = start_receiver("secret")
    assert post_spans(server, build_span()).status == 401
    assert post_spans(server, build_span(), headers={"Authorization": "Bearer secret"}).status == 200
    assert server.send("GET", "/healthz").status == 200


def test_blocked_store_causes_429_and_loses_no_acknowledged_call(start_receiver, monkeypatch):
    llmguard.configure(limits={"pending_calls": 2}, sample_rate=0)
    is_unblocked, write_calls = threading.Event(), StoreWriter.write_calls
    monkeypatch.setattr(
        StoreWriter, "write_calls", lambda *arguments: is_unblocked.wait(60) and write_calls(*arguments)
    )
    server, accepted_count = start_receiver(), 0
    try:
        while (response := post_spans(server, *(build_chat_span() for _ in range(5)))).status == 200:
            accepted_count += 5
    finally:
        is_unblocked.set()
    assert (response.status, response.headers["Retry-After"]) == (429, "1")
    wait_for_stored_calls(accepted_count)
    assert get_metric_value("llmguard_dropped_total") == 0


@pytest.mark.parametrize("is_json", [True, False])
def test_large_request_is_decoded_in_batches_of_whole_traces(monkeypatch, is_json):
    monkeypatch.setattr(otlp, "_BATCH_BYTES", 2000)
    request = build_trace_request(*(build_chat_span(trace_id=f"{index % 10 + 1:032x}") for index in range(30)))
    batches = list(
        otlp.decode_span_batches(json.dumps(request).encode() if is_json else encode_protobuf(request), is_json)
    )
    assert len(batches) > 3
    assert len({span.span_id for batch in batches for span in batch}) == 30
    assert sum(len({span.trace_id for span in batch}) for batch in batches) == 10


def test_large_request_that_ends_with_an_invalid_span_adds_nothing(start_receiver, monkeypatch):
    monkeypatch.setattr(otlp, "_BATCH_BYTES", 1)
    spans = [build_chat_span(trace_id=f"{index + 1:032x}") for index in range(3)]
    assert post_spans(start_receiver(), *spans, build_span(name=1)).status == 400
    assert get_metric_value("llmguard_ingest_spans_total") == 0


def test_large_request_that_is_refused_midway_and_sent_again_counts_each_call_once(start_receiver, monkeypatch):
    monkeypatch.setattr(otlp, "_BATCH_BYTES", 1)
    server, spans = start_receiver(), [build_chat_span(trace_id=f"{index + 1:032x}") for index in range(5)]
    has_capacity = iter([True, True, False])
    monkeypatch.setattr(get_default_monitor().start(), "wait_for_capacity", lambda _: next(has_capacity, True))
    assert [post_spans(server, *spans).status for _ in range(2)] == [429, 200]
    wait_for_stored_calls(5)
    assert [get_metric_value("llmguard_ingest_spans_total", outcome=name) for name in ("call", "duplicate")] == [5, 2]


def test_doctor_names_the_content_setting(start_receiver):
    post_spans(start_receiver(), build_span({"openinference.span.kind": "LLM"}))
    wait_for_stored_calls(1)
    [diagnostic] = [item for item in run_diagnostics(None, None) if "1 ingested call" in item.message]
    assert "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT" in diagnostic.fix


@pytest.mark.parametrize("method_name", ["terminate", "kill"])
def test_acknowledged_call_that_is_still_buffered_survives_the_process(method_name):
    processes, port = ProcessManager(), find_free_port()
    try:
        server = processes.start_llmguard("ingest", "--port", port, port=port, LLMGUARD_SAMPLE_RATE="0")
        assert post_spans(server.wait_until_ready(), build_chat_span("", parent=build_span())).status == 200
        getattr(server.child, method_name)()
        assert server.child.wait(90) == (0 if method_name == "terminate" else -9)
        assert wait_for_stored_calls(1)[0].failed_checks == ["empty"]
    finally:
        processes.close()


def test_command_refuses_other_addresses_without_token(run_cli):
    result = run_cli("ingest", "--host", "0.0.0.0", "--port", "0")
    assert (result.returncode, "LLMGUARD_TOKEN" in result.stderr) == (2, True)

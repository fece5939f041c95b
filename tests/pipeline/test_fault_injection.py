"""A failure at any step of a call, or in the reporting of that failure, does not reach the application."""

import pkgutil
import threading

import prometheus_client
import pytest

import llmguard
from tests.support import create_completion, get_metric_value

JOURNAL_STEPS = ["runtime.monitor:Journal", "pipeline.journal:Journal.add_call"]
CALLER_STEPS = [
    "integrations.stainless:detect_wire_format",
    "providers.openai_chat:OPENAI_CHAT.parse_request",
    "runtime.monitor:Monitor.start",
    "pipeline.recorder:generate_call_id",
    "pipeline.scope:Watch.add_call",
    "pipeline.recorder:CallRecorder._build_call",
    "checks:check_format",
    "checks:check_safety",
    "pipeline.batch_pipeline:BatchPipeline._submit",
    "integrations.interceptor:register_response",
    "pipeline.on_fail:OnFailPolicy.choose_action",
    "providers.openai_chat:OPENAI_CHAT.parse_response",
    "providers.sse:EventStreamParser.feed",
    "integrations.stainless:attach_recorder",
]
BACKGROUND_STEPS = [
    "pipeline.processor:SpanWriter",
    "edits:compute_fingerprints",
    "pipeline.processor:build_call_record",
    "pipeline.processor:build_pending_call",
    "telemetry.prometheus:PrometheusMetrics.publish",
    "telemetry.exporters:LogExporter.export",
    "pipeline.store_writer:StoreWriter.write_calls",
]


def raise_error(*_, **__):
    raise RuntimeError("injected")


def inject_failure(monkeypatch, step):
    module_name, _, path = step.partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"llmguard.{module_name}:{owner_path}")
    monkeypatch.setattr(owner, name, raise_error)


def assert_calls_succeed(client):
    with llmguard.watch():
        assert create_completion(client).choices[0].message.content == "Hello there."
        chunks = create_completion(client, stream=True)
        assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == "Hello there."


@pytest.mark.parametrize("can_report", [True, False], ids=["reported", "reporting fails"])
@pytest.mark.parametrize("step", JOURNAL_STEPS + CALLER_STEPS + BACKGROUND_STEPS)
def test_call_succeeds_and_recording_resumes(client, monkeypatch, internal_errors, request, step, can_report):
    if step in JOURNAL_STEPS:
        request.getfixturevalue("background_process")
    llmguard.configure(store="sqlite://", sample_rate=0, workflows={"default": {"on_fail": "raise"}})
    with monkeypatch.context() as patches:
        inject_failure(patches, step)
        if not can_report:
            patches.setattr(prometheus_client.Counter, "inc", raise_error)
            inject_failure(patches, "telemetry.core:EventLog.emit")
        assert_calls_succeed(client)
        llmguard.flush(60)
    assert {str(error) for error in internal_errors} == {"injected"}
    assert not can_report or get_metric_value("llmguard_internal_errors_total")
    internal_errors.clear()
    call_count = get_metric_value("llmguard_calls_total")
    create_completion(client)
    assert llmguard.flush(60)
    assert get_metric_value("llmguard_calls_total") == call_count + 1


@pytest.mark.parametrize("should_flush", [False, True])
def test_calls_are_kept_while_no_thread_can_start(client, monkeypatch, get_log_events, should_flush):
    start = threading.Thread.start

    def start_application_thread(thread):
        if thread.name.startswith("llmguard"):
            raise RuntimeError("can't start new thread")
        start(thread)

    llmguard.configure(sample_rate=0)
    with monkeypatch.context() as patches:
        patches.setattr(threading.Thread, "start", start_application_thread)
        assert_calls_succeed(client)
        if should_flush:
            assert llmguard.flush(60)
            assert get_metric_value("llmguard_calls_total") == 2
    create_completion(client)
    assert len(get_log_events()) == 3
    assert "cannot start a thread" in get_log_events("llmguard_warning")[0]["message"]
    assert get_metric_value("llmguard_dropped_total") == 0

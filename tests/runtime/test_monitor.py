import io
import json
import os
import subprocess
import sys
import threading
import time
import weakref
from contextlib import closing

import openai
import pytest
from prometheus_client import CollectorRegistry

import llmguard
import llmguard.testing
from llmguard._utils.ids import generate_call_id
from llmguard.masking import pseudonymize_identifier
from llmguard.pipeline.calls import CompletedCall
from llmguard.pipeline.feedback import FeedbackParameters
from llmguard.providers import OPENAI_CHAT
from llmguard.records import Choice, Reply, Scope, Usage
from llmguard.runtime import Monitor
from llmguard.runtime.monitor import DEFAULT_EXPORTERS
from llmguard.settings import Settings
from llmguard.store import Store, calls, schema
from tests.support import create_completion, get_metric_value, get_settings, wait_until

POLICY_TEXT = "Refunds are accepted within 30 days of purchase."


@pytest.fixture
def create_monitor(internal_errors):
    """Return a function that creates a Monitor with its own store `NAME.db`, registry and log."""
    monitors = []

    def create_instance(name, settings=(), **options):
        options.setdefault("log_stream", io.StringIO())
        monitor = Monitor(Settings(store=f"sqlite:///{name}.db", **dict(settings)), CollectorRegistry(), **options)
        monitor.telemetry.captured_errors = internal_errors
        monitors.append(monitor)
        return monitor

    yield create_instance
    for monitor in monitors:
        monitor.shutdown()


def create_client(provider, monitor):
    return llmguard.wrap(openai.OpenAI(base_url=provider.url, api_key="test", max_retries=0), monitor=monitor)


def sum_samples(monitor, name, **labels):
    samples = [sample for family in monitor.telemetry.metrics.registry.collect() for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def read_stored_calls(monitor):
    with closing(Store.open(monitor.settings.store, create=False)) as store, store.read() as db:
        return [calls.get_call(db, call_id) for call_id in db.scalars(schema.calls.select()).all()]


def build_completed_call(text, timestamp):
    body = json.dumps({"model": "gpt-4o-mini", "messages": [], "response_format": {"type": "json_object"}})
    request = OPENAI_CHAT.parse_request("", {}, body.encode())
    reply = Reply((Choice(text, text, finish_reason="stop"),), Usage(30, 40), finished=True)
    return CompletedCall(generate_call_id(timestamp), timestamp, request, reply, Scope("ingested"), "ok", 1.5)


def test_two_monitors_are_isolated(provider, create_monitor):
    first_log, second_log = io.StringIO(), io.StringIO()
    first = create_monitor("first", {"sample_rate": 1}, log_stream=first_log)
    second = create_monitor("second", {"sample_rate": 0}, log_stream=second_log)
    first.check_registry.register_check(lambda output: False, name="always_fails")
    provider.answer = POLICY_TEXT
    with llmguard.watch(sources=[POLICY_TEXT]) as block:
        create_completion(create_client(provider, first))
        create_completion(create_client(provider, second).with_options(timeout=9))
    first_call, second_call = block.calls
    second.submit_feedback(FeedbackParameters(second_call.id, accepted=True))
    assert first.flush(120, scores=True) and second.flush(120, scores=True)

    assert (first_call.passed, second_call.passed) == (False, True)
    names = ("llmguard_calls_total", "llmguard_verdicts_total", "llmguard_feedback_total")
    assert [sum_samples(first, name) for name in names] == [1, 1, 0]
    assert [sum_samples(second, name) for name in names] == [1, 0, 1]
    for monitor, log, call in ((first, first_log, first_call), (second, second_log, second_call)):
        assert [stored.id for stored in read_stored_calls(monitor)] == [call.id]
        assert json.loads(log.getvalue())["call_id"] == call.id
    assert get_metric_value("llmguard_calls_total") == 0
    assert not os.path.exists(".llmguard")

    assert first.shutdown()
    create_completion(create_client(provider, second))
    assert second.flush(60)
    assert sum_samples(second, "llmguard_calls_total") == 2


def test_private_registry_does_not_write_to_multiprocess_directory(tmp_path):
    code = """
from llmguard.runtime import Monitor
telemetry = Monitor().telemetry
telemetry.record_dropped("queue_full", 3, warn=False)
print(telemetry.metrics.render().decode())
"""
    environment = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert 'llmguard_dropped_total{reason="queue_full"} 3.0' in output
    assert list(tmp_path.iterdir()) == []


def test_submitted_call_is_checked_counted_and_stored(create_monitor):
    monitor, timestamp = create_monitor("ingest"), time.time() - 3600
    result = monitor.submit_call(build_completed_call("not JSON", timestamp))
    assert monitor.flush(60)
    (stored,) = read_stored_calls(monitor)
    assert [failure.name for failure in result.failures] == stored.failed_checks == ["parse"]
    assert (stored.id, stored.at, stored.workflow, stored.latency_ms) == (result.id, timestamp, "ingested", 1500)
    buckets = [sum_samples(monitor, "llmguard_call_duration_seconds_bucket", le=le) for le in ("1.0", "2.0", "+Inf")]
    assert (buckets, sum_samples(monitor, "llmguard_call_duration_seconds_sum")) == ([0, 1, 1], 1.5)


def test_clock_sets_call_timestamp(provider, create_monitor):
    timestamp = time.time() - 600
    monitor = create_monitor("clock", clock=lambda: timestamp)
    create_completion(create_client(provider, monitor))
    assert monitor.flush(60)
    assert [call.at for call in read_stored_calls(monitor)] == [timestamp]


def test_failing_exporter_does_not_affect_other_exporters(create_monitor, internal_errors):
    exported_ids = []

    class FailingExporter:
        def __init__(self, telemetry):
            pass

        def export(self, calls, settings):
            raise OSError

    class ListExporter(FailingExporter):
        def export(self, calls, settings):
            exported_ids.extend(call.record.id for call in calls)

    monitor = create_monitor("export", exporters=(FailingExporter, ListExporter, *DEFAULT_EXPORTERS))
    result = monitor.submit_call(build_completed_call("{}", time.time()))
    assert monitor.flush(60)
    assert exported_ids == [call.id for call in read_stored_calls(monitor)] == [result.id]
    assert [type(error) for error in internal_errors] == [OSError]
    internal_errors.clear()


def test_each_call_in_a_batch_uses_its_own_settings(create_monitor):
    monitor = create_monitor("before", {"sample_rate": 0})
    first = monitor.submit_call(build_completed_call("{}", time.time()))
    monitor.configure(store="sqlite:///after.db")
    second = monitor.submit_call(build_completed_call("{}", time.time()))
    assert monitor.flush(60)
    assert monitor.settings.sample_rate == 0
    assert [call.id for call in read_stored_calls(monitor)] == [second.id]
    assert [call.id for call in read_stored_calls(create_monitor("before"))] == [first.id]


def test_shutdown_flushes_open_streams_and_stops_threads(provider, create_monitor):
    existing_threads = set(threading.enumerate())
    monitor = create_monitor("shutdown")
    monitor.telemetry.metrics.start_server("127.0.0.1", 0)
    chunks = create_completion(create_client(provider, monitor), stream=True)
    next(chunks)
    assert monitor.shutdown()
    assert [call.status for call in read_stored_calls(monitor)] == ["aborted"]
    wait_until(lambda: not any(t.name.startswith("llmguard-") for t in set(threading.enumerate()) - existing_threads))


def test_call_result_releases_prompt_after_processing(client):
    class Schema(dict):
        """Unlike the prompt's bytes, this part of a call's inputs can be referenced weakly."""

    schema = Schema(type="object")
    reference = weakref.ref(schema)
    with llmguard.watch(schema=schema) as block:
        create_completion(client)
    (result,) = block.calls
    assert llmguard.flush(60)
    del schema, block
    wait_until(lambda: reference() is None, timeout=10)
    assert (result.output, result.passed, result.receipt[:4]) == ("Hello there.", False, "lg1.")


def test_reset_discards_settings_checks_and_metrics(client):
    llmguard.configure(retention_days=7)
    llmguard.check(name="always_fails")(lambda output: False)
    assert not llmguard.call_of(create_completion(client)).passed
    llmguard.testing.reset()
    assert (get_settings().retention_days, get_metric_value("llmguard_calls_total")) == (30, 0)
    assert llmguard.call_of(create_completion(client)).passed
    assert llmguard.flush(60)
    assert get_metric_value("llmguard_calls_total") == 1


def test_import_registers_no_hooks():
    code = """
import atexit, os, sys

def record_caller(*args, **kwargs):
    callers.append(sys._getframe(1).f_globals["__name__"])

callers = []
os.register_at_fork = atexit.register = record_caller
import llmguard.api, llmguard.integrations.openai, llmguard.testing, llmguard.worker.embedded
print([name for name in callers if name.startswith("llmguard")])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_logged_pseudonym_depends_on_the_key(provider, create_monitor):
    def get_logged_user(store_name, **settings):
        log = io.StringIO()
        monitor = create_monitor(store_name, {"sample_rate": 0, **settings}, log_stream=log)
        with llmguard.watch(user_id="ann@example.com"):
            create_completion(create_client(provider, monitor))
        assert monitor.shutdown()
        return json.loads(log.getvalue())["user_id"]

    first, again, second = map(get_logged_user, ("first", "first", "second"))
    assert first == again and first.startswith("<EMAIL_")
    assert len({first, second, pseudonymize_identifier("ann@example.com")}) == 3
    assert (
        get_logged_user("first", pseudonym_key="shared") == get_logged_user("second", pseudonym_key="shared") != first
    )

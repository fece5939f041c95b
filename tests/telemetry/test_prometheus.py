"""Metric counting, multiprocess configuration errors, and pushes to a real Pushgateway."""

import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import llmguard
from llmguard.records import Assessment, Call, Feedback, Labels, Score
from llmguard.telemetry import Telemetry, catalog, pushgateway
from tests.alerting.stack import is_ready
from tests.support import (
    create_completion,
    find_free_port,
    get_metric_value,
    get_telemetry,
    require_program,
    wait_until,
)

LABELS = Labels("w", "m", "v1")
CALL = Call("c", 0, "w", "m", "v1", "ok", 1500)
SCRIPT_PRELUDE = """
import os, shutil, sys, time
from prometheus_client import REGISTRY
from llmguard.records import Call
from llmguard.telemetry import Telemetry, catalog

telemetry = Telemetry(REGISTRY)
os.register_at_fork(after_in_child=telemetry.reinit_after_fork)

def count_call():
    call, batch = Call("c", 0, "w", "m", "v1", "ok", 1500), telemetry.create_batch()
    batch.add_call(call.labels, call)
    telemetry.metrics.publish(batch)
"""


def run_script(source, *arguments, **environment):
    command = [sys.executable, "-c", f"{SCRIPT_PRELUDE}\n{source}\ntelemetry.flush(time.monotonic() + 30)", *arguments]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return process


def list_values(exposition, name):
    families = text_string_to_metric_families(exposition)
    return [sample.value for family in families for sample in family.samples if sample.name == name]


def fetch_values(address, name):
    return list_values(httpx.get(f"http://{address}/metrics", trust_env=False).text, name)


def count_calls(telemetry, call_count):
    batch = telemetry.create_batch()
    for _ in range(call_count):
        batch.add_call(LABELS, CALL)
    telemetry.metrics.publish(batch)
    return telemetry


@pytest.fixture
def gateway():
    address = f"127.0.0.1:{find_free_port()}"
    command = [require_program("prometheus-pushgateway"), f"--web.listen-address={address}", "--persistence.file="]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_ready(address))
            yield address
        finally:
            process.kill()


def test_every_unscored_verdict_is_counted_with_a_reason():
    batch = get_telemetry().create_batch()
    batch.add_verdict(LABELS, CALL, "unscored")
    for verdict, reason in (("unscored", "language"), ("unscored", None), ("safe", "no_sources")):
        batch.add_score(LABELS, CALL, Score(verdict, Assessment("unscored", unscored_reason=reason)), had_sources=True)
    get_telemetry().metrics.publish(batch)
    counts = [get_metric_value(catalog.UNSCORED.name, reason=reason) for reason in ("no_sources", "language", "other")]
    assert (counts, get_metric_value(catalog.VERDICTS.name, verdict="unscored")) == ([1, 1, 1], 3)


def test_edit_after_acceptance_is_counted_once():
    batch, previous = get_telemetry().create_batch(), None
    for outcome, is_edited in (("accepted", False), ("edited", True), ("rejected", True)):
        feedback = Feedback("c", 0, LABELS, outcome, fields=(("price", is_edited), ("side", False)))
        batch.add_feedback(LABELS, feedback, previous)
        previous = feedback
    assert {(metric, *values): count for (metric, _, *values), count in batch.counts.items()} == {
        (catalog.FEEDBACK, "accepted"): 1,
        (catalog.FEEDBACK, "edited"): 1,
        (catalog.SUPERSEDED_FEEDBACK,): 1,
        (catalog.FIELD_FEEDBACK, "price", "kept"): 1,
        (catalog.FIELD_FEEDBACK, "price", "edited"): 1,
        (catalog.FIELD_FEEDBACK, "side", "kept"): 1,
        (catalog.SUPERSEDED_FIELD_FEEDBACK, "price"): 1,
    }


def test_leak_counter_starts_at_zero_with_first_call():
    assert list_values(count_calls(Telemetry(), 1).metrics.render().decode(), catalog.LEAKS.name) == [0, 0]


def test_error_reporting_does_not_raise_when_metrics_and_log_fail(monkeypatch):
    telemetry, attempted_events = Telemetry(), []

    def raise_error(*arguments):
        raise RuntimeError("injected")

    monkeypatch.setattr(telemetry.metrics, "increment", raise_error)
    monkeypatch.setattr(telemetry.log, "emit", lambda events: raise_error(attempted_events.extend(events)))
    telemetry.record_internal_error("pipeline", ValueError())
    telemetry.record_dropped("queue_full")
    assert [event.fields["event"] for event in attempted_events] == ["llmguard_warning"] * 2


def test_serve_metrics_is_idempotent():
    port = llmguard.serve_metrics(0)
    assert llmguard.serve_metrics(port) == port


@pytest.mark.parametrize(
    ("directory", "setup", "expected_warning"),
    [
        ("missing/metrics", "", None),
        ("file/metrics", "", "is not a writable directory"),
        ("metrics", "count_call(); shutil.rmtree('metrics')", "PROMETHEUS_MULTIPROC_DIR"),
        (None, "count_call(); os.environ['PROMETHEUS_MULTIPROC_DIR'] = '.'", "was set after"),
        ("", "", None),
    ],
)
def test_calls_are_served_with_misconfigured_multiprocess_directory(directory, setup, expected_warning):
    Path("file").touch()
    source = f"""
import urllib.request
{setup}
port = telemetry.metrics.start_server("127.0.0.1", 0)
count_call()
print(urllib.request.urlopen(f"http://127.0.0.1:{{port}}/metrics").read().decode())
"""
    process = run_script(source, **({} if directory is None else {"PROMETHEUS_MULTIPROC_DIR": directory}))
    assert sum(list_values(process.stdout, catalog.CALLS.name)) == (2 if setup else 1)
    assert expected_warning in process.stderr if expected_warning else not process.stderr


def test_gauge_of_exited_process_is_replaced():
    source = """
if os.fork() == 0:
    telemetry.set_gauge(catalog.JUDGE_TRUSTED, 0, "old")
    os._exit(0)
os.wait()
telemetry.metrics.replace_gauges([catalog.JUDGE_TRUSTED], {(catalog.JUDGE_TRUSTED, "new"): 1})
print(telemetry.metrics.render().decode())
"""
    assert 'judge_trusted{judge_version="old"} NaN' in run_script(source, PROMETHEUS_MULTIPROC_DIR="metrics").stdout


def test_runs_accumulate_in_one_group_without_stale_gauges(gateway):
    first_run = count_calls(Telemetry(), 3)
    first_run.set_gauge(catalog.JUDGE_BUDGET_USED, 1)
    first_run.metrics.push(gateway)
    count_calls(first_run, 1).metrics.push(gateway)
    assert fetch_values(gateway, catalog.JUDGE_BUDGET_USED.name) == [1]
    count_calls(Telemetry(), 4).metrics.push(gateway)
    assert len(fetch_values(gateway, "push_time_seconds")) == 1
    assert fetch_values(gateway, catalog.JUDGE_BUDGET_USED.name) == []
    assert sum(fetch_values(gateway, catalog.CALLS.name)) == 8
    assert fetch_values(gateway, f"{catalog.DURATION.name}_bucket") == [0] * 5 + [8] * 8


def test_flush_pushes_only_new_counts(gateway, client):
    llmguard.configure(push_gateway=f"http://{gateway}", sample_rate=0)
    create_completion(client, model='a "quoted" \\ model')
    assert llmguard.flush(60) and llmguard.flush(60)
    assert sum(fetch_values(gateway, catalog.CALLS.name)) == 1


@pytest.mark.parametrize("environment", [{}, {"PROMETHEUS_MULTIPROC_DIR": "metrics"}], ids=["default", "multiprocess"])
def test_concurrent_processes_push_each_call_once(gateway, environment):
    source = """
count_call()
for _ in range(4):
    if os.fork() == 0:
        count_call()
        telemetry.metrics.push(sys.argv[1])
        os._exit(0)
assert [os.wait()[1] for _ in range(4)] == [0] * 4
telemetry.metrics.push(sys.argv[1])
"""
    for expected_count in (5, 10):
        run_script(source, gateway, **environment)
        assert sum(fetch_values(gateway, catalog.CALLS.name)) == expected_count
        for path in Path("metrics").glob("*.db"):
            path.unlink()


def test_push_deletes_only_expired_llmguard_groups(gateway, monkeypatch):
    for path in ("llmguard/instance/pod-1", "llmguard/instance/pod-1/team/a", "backup/instance/pod-1"):
        httpx.put(f"http://{gateway}/metrics/job/{path}", content="example 1\n", trust_env=False).raise_for_status()
    count_calls(Telemetry(), 1).metrics.push(gateway)
    assert len(fetch_values(gateway, "example")) == 3
    later = time.time() + pushgateway.MAX_GROUP_AGE_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    count_calls(Telemetry(), 2).metrics.push(gateway)
    assert (len(fetch_values(gateway, "example")), sum(fetch_values(gateway, catalog.CALLS.name))) == (2, 2)

"""The background process and its scorer, with real application processes as its clients."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa
from prometheus_client import CollectorRegistry, multiprocess

import llmguard
from llmguard._utils import processes
from llmguard._utils.batch_queue import BatchSchedule
from llmguard.pipeline import connection
from llmguard.store import calibrations, calls, schema
from tests.support import create_completion, get_metric_value, wait_until
from tests.support.judge import make_judge_responder
from tests.support.provider import FakeProvider

POLICY = "Refunds are accepted within 30 days of purchase."
SCRIPT_HEADER = """
import atexit, os, sys, time
import llmguard
from llmguard._utils.ids import generate_call_id
from llmguard.pipeline.calls import CompletedCall
from llmguard.providers.openai_chat import OPENAI_CHAT
from llmguard.records import Choice, Reply, Scope, Source
from llmguard.runtime import get_default_monitor

def submit_calls(call_count):
    request = OPENAI_CHAT.parse_request("", {}, b'{"model": "m", "messages": []}')
    reply = Reply((Choice(POLICY, POLICY, finish_reason="stop"),), finished=True)
    scope = Scope("support", sources=(Source(POLICY),))
    for _ in range(call_count):
        call = CompletedCall(generate_call_id(time.time()), time.time(), request, reply, scope, "ok", 0.1)
        get_default_monitor().submit_call(call)
"""


def build_command(code, **settings):
    setup = f"POLICY = {POLICY!r}\nllmguard.configure(sample_rate=1, **{settings!r})\n"
    return [sys.executable, "-c", SCRIPT_HEADER + setup + code]


def run_script(code, **settings):
    """Return the script's output. This waits until every process has closed the script's stdout and stderr."""
    result = subprocess.run(build_command(code, **settings), capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def list_processes(module="llmguard.background"):
    """Return the processes of `module` that were started in this test's directory."""
    matches = []
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):
            if module in (process.info["cmdline"] or ()) and process.cwd() == os.getcwd():
                matches.append(process)
    return matches


def list_scorers():
    return list_processes("llmguard.worker.scorer_server")


def count_rows(store, table):
    with store.read() as db:
        return db.scalar(sa.select(sa.func.count()).select_from(table))


def load_scores(store):
    query = sa.select(schema.scores.c.score).order_by(schema.scores.c.call_id)
    with store.read() as db:
        return [calls.decode_score(score) for score in db.scalars(query)]


def count_multiprocess_scores(directory):
    families = multiprocess.MultiProcessCollector(CollectorRegistry(), str(directory)).collect()
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == "llmguard_risk_score_count")


def score_call(client, provider):
    llmguard.configure(sample_rate=1)
    provider.answer = POLICY
    with llmguard.watch("support", sources=[POLICY]):
        create_completion(client)
    assert llmguard.flush(120, scores=True)


@pytest.fixture(autouse=True)
def assert_processes_exit(background_process):
    yield
    llmguard.testing.reset()
    wait_until(lambda: not list_processes() and not list_scorers())


@pytest.fixture
def metrics_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "metrics").mkdir()
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(directory))
    return directory


def test_processes_of_one_store_share_one_background_process_and_scorer(store, metrics_directory):
    code = """
for _ in range(2):
    os.fork()
submit_calls(3)
os.write(1, b"%d\\n" % llmguard.flush(120, scores=True))
sys.stdin.read()
"""
    with subprocess.Popen(build_command(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as application:
        assert [application.stdout.readline() for _ in range(4)] == [b"1\n"] * 4
        assert len(list_processes()) == len(list_scorers()) == 1
        assert count_multiprocess_scores(metrics_directory) == 12


def test_application_imports_no_detector_or_database_with_judge_and_recalibration(store, provider):
    provider.answer = make_judge_responder(judge_claim=lambda _: {"quotes": ["30 days"], "label": "contradicted"})
    code = """
submit_calls(1)
assert llmguard.flush(120, scores=True)
print([name for name in ("llmguard.grounding", "onnxruntime", "sqlalchemy", "alembic", "numpy") if name in sys.modules])
"""
    judge = {"model": "local", "base_url": provider.url, "claims": "all"}
    assert run_script(code, judge=judge) == "[]\n"
    with store.write() as db:
        detector_version = load_scores(store)[0].assessment.detector_version
        calibrations.save_curve(db, "support", 1.0, -1.0, 100, detector_version=detector_version)
    assert run_script(code, judge=judge) == "[]\n"
    original, recalibrated = (score.assessment for score in load_scores(store))
    assert [(claim.supported, claim.tier) for claim in original.claims] == [(False, 3)]
    assert recalibrated.p_hallucinated < recalibrated.p_raw == original.p_hallucinated


@pytest.mark.parametrize("store_text", [True, False])
def test_script_exits_before_its_calls_are_scored(store, tmp_path, metrics_directory, store_text):
    with closing(FakeProvider()) as judge:
        has_exited = threading.Event()
        judge.answer = lambda request: has_exited.wait(120) and make_judge_responder()(request)
        judge_settings = {"model": "local", "base_url": judge.url, "claims": "none"}
        # The hook runs after llmguard's own, because it is registered first.
        code = "atexit.register(lambda: (submit_calls(1), llmguard.flush(60)))\nsubmit_calls(2)"
        run_script(code, store_text=store_text, judge=judge_settings)
        assert load_scores(store) == []
        has_exited.set()
        wait_until(lambda: len(load_scores(store)) == 3 and not list_processes(), 120)
    assert all(score.assessment.risk is not None and score.judged for score in load_scores(store))
    assert count_multiprocess_scores(metrics_directory) == 3
    assert any(b"30 days" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()) == store_text


def test_stored_jobs_are_scored_after_os_exit(store):
    run_script("submit_calls(2)\nassert llmguard.flush(60)\nos._exit(0)")
    wait_until(lambda: len(load_scores(store)) == 2, 120)
    assert all(score.assessment.risk is not None for score in load_scores(store))


def test_background_process_exits_when_store_is_deleted(store):
    with closing(FakeProvider()) as judge:
        has_finished = threading.Event()
        judge.answer = lambda request: has_finished.wait(120) and make_judge_responder()(request)
        run_script("submit_calls(1)\nassert llmguard.flush(60)", judge={"model": "local", "base_url": judge.url})
        wait_until(lambda: judge.requests, 120)
        shutil.rmtree(".llmguard")
        wait_until(lambda: not list_processes(), 30)
        has_finished.set()
    assert not os.path.exists(".llmguard")


def test_killed_scorer_is_replaced(client, provider):
    score_call(client, provider)
    [scorer] = list_scorers()
    scorer.send_signal(signal.SIGKILL)
    score_call(client, provider)
    assert get_metric_value("llmguard_risk_score_count") == 2


def test_interpreter_is_found_under_uwsgi(client, provider, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    score_call(client, provider)
    assert (get_metric_value("llmguard_risk_score_count"), len(list_scorers())) == (1, 1)


def test_answer_is_unscored_without_interpreter(client, provider, store, monkeypatch, get_log_events):
    monkeypatch.setattr(processes, "find_python", lambda: None)
    score_call(client, provider)
    assert get_metric_value("llmguard_unscored_total", reason="scorer_unavailable") == 1
    assert "sys.executable" in load_scores(store)[0].assessment.reason
    [warning] = [event["message"] for event in get_log_events("llmguard_warning") if "scorer" in event["message"]]
    assert list_processes() == []
    assert "sys.executable" in warning


def test_model_that_cannot_be_loaded_gives_unscored_with_reason(client, provider, tmp_path):
    (model_directory := tmp_path / "empty_model").mkdir()
    llmguard.configure(grounding={"local_model": True, "model": str(model_directory)})
    score_call(client, provider)
    assert get_metric_value("llmguard_unscored_total", reason="scoring_failed") == 1


@pytest.mark.parametrize(
    ("name", "value"), [("_HAS_UNIX_SOCKETS", False), ("_create_socket_directory", lambda: None)], ids=["pipes", "pair"]
)
def test_private_process_serves_windows_and_read_only_hosts(client, provider, monkeypatch, name, value):
    monkeypatch.setattr(connection, name, value)
    score_call(client, provider)
    assert (get_metric_value("llmguard_risk_score_count"), len(list_processes())) == (1, 1)


def test_killed_background_process_is_replaced_and_loses_no_call(client, store):
    llmguard.configure(sample_rate=0)
    create_completion(client)
    assert llmguard.flush(60)
    [process] = list_processes()
    process.suspend()
    create_completion(client)
    assert not llmguard.flush(0.3)
    process.kill()
    assert llmguard.flush(60)
    assert (count_rows(store, schema.calls), get_metric_value("llmguard_dropped_total")) == (2, 0)
    assert get_metric_value("llmguard_internal_errors_total", part="background") == 1


def test_store_is_written_in_process_if_background_process_cannot_run(client, store, monkeypatch, get_log_events):
    monkeypatch.setattr(connection, "_COMMAND", ("-c", "pass"))
    create_completion(client)
    assert "cannot start its background process" in get_log_events("llmguard_warning")[0]["message"]
    assert count_rows(store, schema.calls) == 1


def test_each_application_gets_the_scores_of_its_own_calls(client, provider):
    score_call(client, provider)
    code = """
from prometheus_client import REGISTRY
submit_calls(2)
assert llmguard.flush(120, scores=True)
print([sample.value for family in REGISTRY.collect() for sample in family.samples if "risk_score_count" in sample.name])
"""
    assert run_script(code) == "[2]\n"
    assert get_metric_value("llmguard_risk_score_count") == 1


@pytest.mark.parametrize("key", ["id", "receipt"])
def test_complaint_in_one_process_stores_the_pending_call_of_another_with_its_text(client, store, monkeypatch, key):
    monkeypatch.setattr(BatchSchedule, "get_delay", lambda self: 600)
    llmguard.configure(sample_rate=0, batches="long")
    create_completion(client)
    assert llmguard.flush(60)
    call = llmguard.call_of(create_completion(client, "Write to ann@example.com"))
    run_script(f"llmguard.feedback({getattr(call, key)!r}, accepted=False)")
    with store.read() as db:
        assert calls.get_transcript(db, call.id).prompt.query.startswith("Write to <EMAIL_")


def test_unwritable_store_is_kept_in_the_background_process(client, get_log_events):
    Path(".llmguard").touch()
    llmguard.feedback(llmguard.call_of(create_completion(client)).id, accepted=True)
    assert "in memory" in get_log_events("llmguard_warning")[0]["message"]
    assert get_metric_value("llmguard_feedback_total") == 1

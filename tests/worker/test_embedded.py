import time

import pytest
import sqlalchemy as sa

import llmguard
from llmguard._utils import ids
from llmguard.records import SCORE_JOB, Call, Job, Source, Transcript, TranscriptJob
from llmguard.store import calls, jobs, schema
from llmguard.worker.context import MAX_ATTEMPTS, WorkerContext
from llmguard.worker.embedded import EmbeddedWorker
from llmguard.worker.jobs import JOB_HANDLERS, JobDispatcher
from tests.support import create_completion, get_metric_value, get_settings, get_telemetry, wait_until
from tests.support.provider import make_completion

POLICY = "Refunds are accepted within 30 days of purchase."
WRONG = "Refunds are accepted within 90 days of purchase."


def record_call(client, provider, text, sources=(POLICY,), **options):
    provider.script(text)
    with llmguard.watch("support", sources=sources, tag="refunds") as call:
        create_completion(client, **options)
    assert llmguard.flush(120, scores=True)
    return call


def create_context(store):
    return WorkerContext(store, get_settings, get_telemetry(), time.time)


def queue_score_job(store):
    call = Call(ids.generate_call_id(time.time()), time.time(), "w", "m", "t", "ok", 1.0, sampled=True)
    with store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call)])
        calls.insert_texts(
            db, [calls.build_text_row(call.id, Transcript(WRONG, sources=(Source(POLICY),)), ["sampled"], scoring=True)]
        )
        jobs._insert_embedded_jobs(db, [Job(SCORE_JOB, call.id)])
    return call.id


def test_sampled_answers_are_grounded_and_one_without_sources_is_unscored(client, provider, store):
    llmguard.configure(sample_rate=1)
    record_call(client, provider, POLICY)
    wrong = record_call(client, provider, WRONG)
    record_call(client, provider, WRONG, sources=None)
    assert [get_metric_value("llmguard_verdicts_total", verdict=verdict) for verdict in ("safe", "unscored")] == [1, 1]
    assert [
        get_metric_value("llmguard_checks_total", check="grounding", outcome=outcome) for outcome in ("pass", "fail")
    ] == [1, 1]
    assert (
        get_metric_value("llmguard_risk_score_count"),
        get_metric_value("llmguard_tag_verdicts_total", tag="refunds"),
    ) == (2, 3)
    with store.read() as db:
        assert calls.get_score(db, wrong.id).assessment.findings[0].kind == "contradiction"


def test_failed_call_is_kept_for_review_without_biasing_the_sample(client, provider, store):
    llmguard.configure(sample_rate=0)
    failed = record_call(client, provider, WRONG, response_format={"type": "json_object"})
    record_call(client, provider, WRONG)
    assert get_metric_value("llmguard_verdicts_total") == get_metric_value("llmguard_risk_score_count") == 0
    with store.read() as db:
        assert db.execute(sa.select(schema.texts.c.call_id, schema.texts.c.reasons)).all() == [(failed.id, ",failed,")]
        assert calls.get_score(db, failed.id).verdict != "safe"


def test_final_answer_is_grounded_on_tool_results_and_a_tool_turn_is_not(client, provider):
    llmguard.configure(sample_rate=1)
    tool_call = {"id": "t", "type": "function", "function": {"name": "policy", "arguments": "{}"}}
    record_call(client, provider, make_completion(None, tool_calls=[tool_call]))
    assert get_metric_value("llmguard_verdicts_total") == 0
    record_call(
        client, provider, WRONG, sources=None, messages=[{"role": "tool", "tool_call_id": "t", "content": POLICY}]
    )
    assert get_metric_value("llmguard_checks_total", check="grounding", outcome="fail") == 1


def test_prompt_as_source_grounds_on_prompt(client, provider):
    llmguard.configure(workflows={"support": {"risk": "high", "prompt_as_source": True}})
    record_call(client, provider, POLICY, sources=None, messages=[{"role": "system", "content": POLICY}])
    assert get_metric_value("llmguard_verdicts_total", verdict="safe") == 1


def test_store_text_false_scores_without_storing_text(client, provider, store, tmp_path):
    llmguard.configure(sample_rate=1, store_text=False)
    llmguard.feedback(record_call(client, provider, WRONG).id, final=POLICY)
    assert llmguard.flush(60)
    assert get_metric_value("llmguard_checks_total", check="grounding", outcome="fail") == 1
    assert not any(b"90 days" in path.read_bytes() or b"30 days" in path.read_bytes() for path in tmp_path.glob("*/*"))


def test_sampling_follows_the_rate_and_the_id():
    values = [ids.get_sampling_value(ids.generate_call_id(time.time())) for _ in range(20_000)]
    assert sum(value < 0.05 for value in values) == pytest.approx(1000, abs=200)


def test_job_that_runs_twice_is_counted_once(store):
    call_id, dispatcher = queue_score_job(store), JobDispatcher(create_context(store))
    with store.read() as db:
        call, transcript = calls.get_call(db, call_id), calls.get_transcript(db, call_id)
    for _ in range(2):
        dispatcher.run_in_memory_job(TranscriptJob(call, transcript))
    dispatcher.run_stored_job(Job(SCORE_JOB, call_id), attempt=1)
    assert get_metric_value("llmguard_verdicts_total") == 1


@pytest.mark.parametrize(("crash_count", "unscored"), [(1, 0), (MAX_ATTEMPTS, 1)])
def test_job_with_expired_lease_is_retried_up_to_max_attempts(store, crash_count, unscored):
    queue_score_job(store)
    with store.write() as db:
        for _ in range(crash_count):
            assert jobs.claim_job(db, lease_seconds=-1)
    worker = EmbeddedWorker(create_context(store))
    wait_until(lambda: not worker.count_jobs(), 120)
    worker.close()
    assert (
        get_metric_value("llmguard_verdicts_total"),
        get_metric_value("llmguard_verdicts_total", verdict="unscored"),
    ) == (1, unscored)
    assert get_metric_value("llmguard_unscored_total", reason="scoring_failed") == unscored


def test_jobs_are_dispatched_by_kind(store, monkeypatch):
    keys = []

    class ListHandler:
        def __init__(self, context, scorer):
            self.run_job = keys.append

    monkeypatch.setitem(JOB_HANDLERS, "list", ListHandler)
    call_id = queue_score_job(store)
    with store.write() as db:
        jobs._insert_embedded_jobs(db, [Job("list", call_id)])
    worker = EmbeddedWorker(create_context(store))
    wait_until(lambda: not worker.count_jobs(), 120)
    worker.close()
    assert (keys, get_metric_value("llmguard_verdicts_total")) == ([call_id], 1)

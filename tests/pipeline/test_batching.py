import time

import pytest

import llmguard
from llmguard._utils.batch_queue import BatchSchedule
from llmguard.pipeline import recent_calls
from llmguard.review.routing import triage_pending_calls
from llmguard.store import calls, review
from llmguard.worker import scheduler
from llmguard.worker.context import WorkerContext
from tests.support import create_completion, get_metric_value, get_settings, get_telemetry, wait_until


@pytest.fixture
def long_delay(monkeypatch):
    monkeypatch.setattr(BatchSchedule, "get_delay", lambda self: 600)
    llmguard.configure(batches="long")


@pytest.fixture
def complain(client, provider, store):
    """Return a function that gives feedback on an unsampled call, and returns the call's stored transcript."""

    def get_transcript(stream=False, **feedback):
        llmguard.configure(sample_rate=0)
        provider.answer = "Write to ann@example.com"
        with llmguard.watch(sources=["Ann handles refunds."]) as call:
            reply = create_completion(client, "Is ann@example.com in charge?", stream=stream)
            if stream:
                list(reply)
        assert llmguard.flush(60)
        llmguard.feedback(call.id, **feedback)
        assert llmguard.flush(60)
        with store.read() as db:
            return calls.get_transcript(db, call.id)

    return get_transcript


def test_steady_stream_is_batched_at_multiples_of_the_interval(monkeypatch):
    now = 1003.0
    monkeypatch.setattr(time, "time", lambda: now)
    monkeypatch.setattr(time, "monotonic", lambda: now)
    schedule = BatchSchedule(10, offset_seconds=0.5, burst_delay_seconds=0.2)
    assert [schedule.get_delay() for _ in range(7)] == [0.2] * 5 + [7.5] * 2
    now += 60
    assert schedule.get_delay() == 0.2


def test_scrape_counts_calls_whose_batch_is_not_due(long_delay, client):
    for call_count in (1, 2):
        create_completion(client)
        assert get_metric_value("llmguard_calls_total") == call_count


def test_long_delay_does_not_fill_a_small_queue(long_delay, client, get_log_events):
    llmguard.configure(limits={"pending_calls": 6}, sample_rate=0)
    processed = get_telemetry().metrics._series
    for _ in range(4):
        create_completion(client)
    wait_until(lambda: any(key[0].name == "llmguard_calls_total" for key in list(processed)))
    assert len(get_log_events()) == 4


def test_lone_surrogate_in_a_source_does_not_drop_the_batch(client, store):
    llmguard.configure(workflows={"default": {"risk": "low", "json": True}})
    with llmguard.watch(sources=["Half an emoji: \ud83d"]) as call:
        create_completion(client)
    assert llmguard.flush(60)
    with store.read() as db:
        assert calls.get_transcript(db, call.id).sources[0].text == "Half an emoji: ?"


def test_idle_scheduler_waits_longer_until_something_is_written(store, monkeypatch):
    monkeypatch.setattr(scheduler, "INITIAL_DELAY_SECONDS", 0)
    runs = []
    context = WorkerContext(store, get_settings, get_telemetry(), time.time)
    instance = scheduler.Scheduler(context, [scheduler.PeriodicTask("test", 15, runs.append)])
    instance._last_activity_time -= 3600
    instance._has_thread = scheduler.start_thread("scheduler", instance._run)
    wait_until(lambda: runs)
    assert instance._due_time - time.monotonic() > 600
    instance.notify_activity(is_urgent=True)
    assert instance._due_time - time.monotonic() <= 16
    instance.stop()


@pytest.mark.parametrize(
    "feedback", [{"accepted": False}, {"rating": 1}, {"final": "Ask Bob."}, {"rating": 2, "stream": True}]
)
def test_negative_feedback_stores_masked_text_of_unsampled_call_for_review(complain, store, feedback):
    transcript = complain(**feedback)
    assert transcript.answer.startswith("Write to <EMAIL_")
    assert (transcript.prompt.query[:10], len(transcript.sources)) == ("Is <EMAIL_", 1)
    triage_pending_calls(store, get_settings())
    with store.read() as db:
        assert review.count_backlog(db) == {"default": 1}


@pytest.mark.parametrize("feedback", [{"accepted": True}, {"rating": 5}, {"final": "Write to ann@example.com"}])
def test_positive_feedback_stores_no_text(complain, feedback):
    assert complain(**feedback) is None


@pytest.mark.parametrize("limit", ["TTL_SECONDS", "MAX_BYTES"])
def test_recent_text_is_bounded(complain, monkeypatch, limit):
    monkeypatch.setattr(recent_calls, limit, -1 if limit == "TTL_SECONDS" else 100)
    assert complain(accepted=False) is None


def test_no_recent_text_is_kept_without_store_text(complain, monkeypatch):
    kept = {}
    monkeypatch.setattr(recent_calls.RecentCalls, "add_calls", lambda self, payloads, _: kept.update(payloads))
    llmguard.configure(store_text=False)
    assert (complain(accepted=False), kept) == (None, {})


@pytest.mark.parametrize("max_deferred_bytes", [0, 900, 2**18])
def test_stream_has_the_same_result_wherever_it_is_parsed(client, provider, monkeypatch, max_deferred_bytes):
    monkeypatch.setattr("llmguard.pipeline.recorder._MAX_DEFERRED_BYTES", max_deferred_bytes)
    provider.answer = " ".join(f"word{index}" for index in range(300))
    with llmguard.watch() as call:
        list(create_completion(client, stream=True))
    assert (call.status, call.output, call.passed) == ("ok", provider.answer, True)

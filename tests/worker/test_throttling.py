import random
import time
from collections import deque
from contextlib import closing

import pytest
import sqlalchemy as sa

import llmguard
from llmguard._utils import ids
from llmguard.records import SCORE_JOB, Call, Job, Source, Transcript, TranscriptJob
from llmguard.store import calls, jobs, schema
from llmguard.worker import throttling
from llmguard.worker.context import WorkerContext
from llmguard.worker.embedded import EmbeddedWorker
from llmguard.worker.throttling import RATE_WINDOW_SECONDS, Backlog, CpuLimiter, LoadShedder
from tests.support import get_metric_value, get_settings, get_telemetry, wait_until

TRANSCRIPT = Transcript("Refunds take five days.", sources=(Source("Refunds take five days."),))


def simulate_queue(arrival_times, capacity, max_jobs=100_000):
    """Return the indices of the scored jobs, and the queue's length after each decision."""
    shedder, arrivals, queue = LoadShedder(), deque(enumerate(arrival_times)), deque()
    shedder._random = random.Random(1)
    now, scored_indices, lengths = 0, [], []
    while arrivals or queue:
        now = now if queue else max(now, arrivals[0][1])
        while arrivals and arrivals[0][1] <= now:
            queue.append(arrivals.popleft())
        recent_count = sum(now - timestamp < RATE_WINDOW_SECONDS for _, timestamp in queue)
        backlog = Backlog(len(queue), recent_count, now - queue[0][1], len(queue) / max_jobs)
        skip_count, should_run = shedder.draw_skip_count(backlog, capacity)
        lengths.append(len(queue))
        for _ in range(skip_count):
            queue.popleft()
        if should_run:
            scored_indices.append(queue.popleft()[0])
            now += 1 / capacity
    return scored_indices, lengths


@pytest.mark.parametrize(("job_count", "duration", "capacity"), [(200, 1, 0.1), (250, 60, 0.5), (1000, 5, 10)])
def test_burst_is_scored_whole(job_count, duration, capacity):
    scored_indices, _ = simulate_queue([duration * index / job_count for index in range(job_count)], capacity)
    assert scored_indices == list(range(job_count))


@pytest.mark.parametrize(("rate", "max_jobs"), [(4, 100_000), (20, 100_000), (20, 100)])
def test_share_converges_to_capacity_and_backlog_is_bounded(rate, max_jobs):
    job_count, capacity = rate * 1200, 2
    scored_indices, lengths = simulate_queue([index / rate for index in range(job_count)], capacity, max_jobs)
    late_indices = [index for index in scored_indices if index >= job_count // 2]
    assert len(late_indices) / (job_count / 2) == pytest.approx(capacity / rate, rel=0.1)
    assert max(lengths[len(lengths) // 2 :]) < min(max_jobs, 20 * rate)
    # A periodic pattern in the traffic must not be in phase with the selection.
    assert sum(index % 10 == 0 for index in late_indices) / len(late_indices) == pytest.approx(0.1, abs=0.03)


def test_share_returns_to_one_after_overload():
    overload, normal = [index / 50 for index in range(3000)], [200 + index for index in range(100)]
    scored_indices, _ = simulate_queue(overload + normal, capacity=2)
    assert len(scored_indices) < 600
    assert scored_indices[-100:] == list(range(3000, 3100))


def test_limiter_holds_process_to_cpu_share(monkeypatch):
    monkeypatch.setattr(throttling, "_MAX_CREDIT_SECONDS", 0)
    monkeypatch.setattr(throttling, "count_available_cores", lambda: 2)
    limiter, start_time = CpuLimiter(), time.monotonic()
    for _ in range(7):
        with limiter.limit_cpu(0.025):
            cpu_deadline = time.process_time() + 0.01
            while time.process_time() < cpu_deadline:
                pass
    # Neither the first nor the last block is followed by a pause.
    assert time.monotonic() - start_time >= 5 * 0.01 / 0.05
    assert 0 < limiter.capacity <= 5


@pytest.mark.parametrize(("cpu_max", "has_quota"), [("50000 100000", True), ("max 100000", False)])
def test_container_quota_limits_available_cores(tmp_path, monkeypatch, cpu_max, has_quota):
    (path := tmp_path / "cpu.max").write_text(cpu_max)
    monkeypatch.setattr(throttling, "_CGROUP_CPU_LIMIT_PATH", path)
    core_count = throttling.count_available_cores()
    assert core_count == 0.5 if has_quota else core_count >= 1


@pytest.mark.parametrize("store_text", [True, False])
def test_skipped_answers_are_counted_and_share_is_published(store, monkeypatch, store_text):
    monkeypatch.setattr(throttling, "_TARGET_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(throttling, "_MAX_BURST_SECONDS", 0.01)
    llmguard.configure(store_text=store_text)
    now = time.time()
    records = [Call(ids.generate_call_id(now), now, "w", "m", "t", "ok", 1.0, sampled=True) for _ in range(300)]
    with store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call) for call in records])
        if store_text:
            calls.insert_texts(db, [calls.build_text_row(call.id, TRANSCRIPT, ["sampled"]) for call in records])
            jobs.enqueue_jobs(db, [Job(SCORE_JOB, call.id) for call in records])
    with closing(EmbeddedWorker(WorkerContext(store, get_settings, get_telemetry(), time.time))) as worker:
        for call in () if store_text else records:
            worker.submit(TranscriptJob(call, TRANSCRIPT), 50)
        wait_until(lambda: not worker.count_jobs(), 120)

    scored_count = get_metric_value("llmguard_risk_score_count")
    assert 0 < scored_count < 150
    assert get_metric_value("llmguard_unscored_total", reason="cpu_limit") == 300 - scored_count
    assert get_metric_value("llmguard_checks_total", check="grounding") == scored_count
    assert get_metric_value("llmguard_dropped_total") == 0
    assert get_metric_value("llmguard_scoring_share") == pytest.approx(scored_count / 300)
    with store.read() as db:
        assert jobs.get_scoring_share(db, now, time.time()) == pytest.approx(scored_count / 300)
        assert jobs.get_scoring_share(db, now + 3600, now + 7200) == 1
        assert db.scalar(sa.select(sa.func.count()).select_from(schema.scores)) == 300

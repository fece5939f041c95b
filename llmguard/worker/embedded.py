"""Run jobs and periodic tasks on threads of the background process, with the detector in the scorer process.

The jobs are those of an embedded store and those that are queued in memory. With a PostgreSQL store only in-memory jobs
run here; `llmguard worker` does the rest.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from llmguard._utils.batch_queue import BatchQueue
from llmguard._utils.fork import fork_guard
from llmguard._utils.threads import create_native_lock, start_thread
from llmguard.records import SCORE_JOB, ConsistencyJob, InMemoryJob, Job, TranscriptJob
from llmguard.settings.models import Limits
from llmguard.store import jobs
from llmguard.worker.context import LEASE_SECONDS, WorkerContext, report_errors
from llmguard.worker.scheduler import (
    PERIODIC_TASKS,
    PeriodicTask,
    Scheduler,
    publish_queue_depth,
    publish_scoring_share,
)
from llmguard.worker.scorer_client import ScorerClient
from llmguard.worker.throttling import RATE_WINDOW_SECONDS, Backlog, LoadShedder

if TYPE_CHECKING:
    from llmguard.worker.jobs import JobDispatcher

_POLL_INTERVAL_SECONDS = 2  # Only while there are jobs.
_SCORER_CHECK_SECONDS = 60
_MAX_DISPATCHERS = 8
_SHARE_INTERVAL_SECONDS = 5

_MAX_CONSISTENCY_JOBS = 1000


class _Entry(NamedTuple):
    job: TranscriptJob
    size: int
    queue_time: float


class TranscriptQueue:
    """A thread-safe queue of the scoring jobs whose text must not be stored."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._byte_count = 0
        self._lock = create_native_lock()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, job: TranscriptJob, size: int, limits: Limits) -> bool:
        """Queue `job`, which holds `size` bytes. Return False if the queue has reached one of `limits`."""
        with self._lock:
            if self._compute_fill(limits) >= 1:
                return False
            self._entries.append(_Entry(job, size, time.monotonic()))
            self._byte_count += size
            return True

    def pop_jobs(self, max_count: int) -> list[TranscriptJob]:
        with self._lock:
            entries = [self._entries.popleft() for _ in range(min(max_count, len(self._entries)))]
            self._byte_count -= sum(entry.size for entry in entries)
        return [entry.job for entry in entries]

    def get_backlog(self, limits: Limits) -> Backlog:
        now = time.monotonic()
        with self._lock:
            recent = takewhile(lambda entry: now - entry.queue_time < RATE_WINDOW_SECONDS, reversed(self._entries))
            oldest_wait = now - self._entries[0].queue_time if self._entries else 0
            return Backlog(len(self._entries), sum(1 for _ in recent), oldest_wait, self._compute_fill(limits))

    def _compute_fill(self, limits: Limits) -> float:
        return max(len(self._entries) / limits.queued_jobs, self._byte_count / (limits.pending_megabytes << 20))


class JobRunner:
    """Runs jobs on up to `judge.concurrency` threads, renews their leases, and sheds load.

    The stored jobs of a PostgreSQL store are left to `llmguard worker`.
    """

    def __init__(self, context: WorkerContext, client: ScorerClient, transcripts: TranscriptQueue) -> None:
        self._context = context
        self._client = client
        self._transcripts = transcripts
        self._has_stored_jobs = not context.store.is_postgres
        self._stored_shedder, self._transcript_shedder = LoadShedder(), LoadShedder()
        self._dispatchers: dict[int, JobDispatcher] = {}  # By the id of their settings.
        self._dispatcher_lock = create_native_lock()
        self._claim_lock = create_native_lock()  # Held while a job moves from its queue to the running jobs.
        self._running_jobs: set[Job] = set()
        self._transcript_count = 0  # Taken from `_transcripts`, to run or to skip, and not finished.
        self._thread_lock = create_native_lock()
        self._thread_count = 0
        self._has_poller = False
        self._wake_lock = create_native_lock()  # Releasing it wakes the poller. An Event is not native under gevent.
        self._last_renewal_time = time.monotonic()
        self._share, self._next_share_time = 1.0, 0.0
        self._is_share_stale = True  # It has never been published, or jobs have been skipped since.
        self._is_stopped = False

    def wake(self) -> None:
        """Check the queues now. This starts the polling thread, or tries to start it again."""
        with self._thread_lock:
            self._has_poller = self._has_poller or self._is_stopped or start_thread("jobs", self._poll_queues)
        with suppress(RuntimeError):  # It is already released.
            self._wake_lock.release()

    def count_jobs(self) -> int:
        """Return the number of pending and running jobs."""
        stored_count = publish_queue_depth(self._context) if self._has_stored_jobs else 0
        with self._thread_lock:
            return stored_count + len(self._transcripts) + self._transcript_count

    def stop(self) -> None:
        """Stop without waiting for running jobs. The in-memory jobs are dropped.

        Running stored jobs become due again, so that another process does not have to wait for their leases.
        """
        self._is_stopped = True
        self.wake()
        if dropped_count := len(self._transcripts) + self._transcript_count:
            self._context.telemetry.record_dropped("job_failed", dropped_count)
        with self._claim_lock:
            if self._running_jobs:
                with self.report_errors(), self._context.store.write() as db:
                    jobs.release_jobs(db, list(self._running_jobs))

    def run_in_memory_job(self, job: InMemoryJob) -> None:
        with self._context.use_job_owner(job.call.id):
            self._get_dispatcher().run_in_memory_job(job)

    def report_errors(self) -> AbstractContextManager[None]:
        return report_errors(self._context, "worker", lambda: self._is_stopped)

    def publish_share(self) -> None:
        if self._has_poller:
            self._next_share_time, self._is_share_stale = time.monotonic() + _SHARE_INTERVAL_SECONDS, False
            self._share = publish_scoring_share(self._context)

    def _get_dispatcher(self) -> JobDispatcher:
        """Return the dispatcher for the current settings, creating it for their first job."""
        with self._dispatcher_lock, fork_guard:
            dispatcher = self._dispatchers.get(id(self._context.get_settings()))
            if dispatcher is None:
                # A process that never scores a call does not load the scoring modules.
                from llmguard.worker.jobs import JobDispatcher

                if len(self._dispatchers) >= _MAX_DISPATCHERS:
                    del self._dispatchers[next(iter(self._dispatchers))]
                dispatcher = JobDispatcher(self._context, self._client)
                self._dispatchers[id(dispatcher.settings)] = dispatcher
            return dispatcher

    def _poll_queues(self) -> None:
        """Wait for `wake`, with a timeout only while a job, a reduced scoring share or a scorer process needs one."""
        while not self._is_stopped:
            timeout: float = _POLL_INTERVAL_SECONDS
            with self.report_errors():
                self._renew_leases()
                self._add_threads(job_count := self.count_jobs())
                if (self._is_share_stale or self._share < 1) and time.monotonic() > self._next_share_time:
                    self.publish_share()
                self._client.stop_if_idle()
                if not job_count and self._share == 1 and not self._is_share_stale:
                    timeout = _SCORER_CHECK_SECONDS if self._client.is_running else -1
            self._wake_lock.acquire(timeout=timeout)

    def _renew_leases(self) -> None:
        if self._running_jobs and time.monotonic() - self._last_renewal_time > LEASE_SECONDS / 3:
            with self._claim_lock:
                if not self._is_stopped:
                    with self._context.store.write() as db:
                        jobs.extend_job_leases(db, list(self._running_jobs), LEASE_SECONDS)
            self._last_renewal_time = time.monotonic()

    def _add_threads(self, job_count: int) -> None:
        judge = self._context.get_settings().judge
        target_count = min(job_count, judge.concurrency if judge else 1)
        with self._thread_lock:
            while self._thread_count < target_count and start_thread("score", self._run_until_empty):
                self._thread_count += 1

    def _run_until_empty(self) -> None:
        with self.report_errors():
            # `|` evaluates both sides, so that neither queue starves the other.
            while not self._is_stopped and self._run_next_transcript_job() | self._run_next_stored_job():
                pass
            if not self._is_stopped:
                self.count_jobs()  # Updates `llmguard_queue_depth`.
        with self._thread_lock:
            self._thread_count -= 1

    def _run_next_transcript_job(self) -> bool:
        """Return False if the queue is empty. A job that raises is not retried."""
        if not self._transcripts:
            return False
        dispatcher = self._get_dispatcher()
        backlog = self._transcripts.get_backlog(dispatcher.settings.limits)
        skip_count, should_run = self._transcript_shedder.draw_skip_count(backlog, self._client.capacity)
        with self._thread_lock:
            skipped, selected = self._transcripts.pop_jobs(skip_count), self._transcripts.pop_jobs(int(should_run))
            self._transcript_count += len(skipped) + len(selected)
        try:
            if skipped:
                dispatcher.score_handler.skip_calls([job.call for job in skipped])
                self._is_share_stale = True
            for job in selected:
                self.run_in_memory_job(job)
        except Exception:
            if not self._is_stopped:
                self._context.telemetry.record_dropped("job_failed")
            raise
        finally:
            with self._thread_lock:
                self._transcript_count -= len(skipped) + len(selected)
        return True

    def _run_next_stored_job(self) -> bool:
        """Return False if no job is due. A job that raises stays queued, and is retried when its lease expires."""
        if not self._has_stored_jobs:
            return False
        store, dispatcher = self._context.store, self._get_dispatcher()
        skip_count, should_run = self._stored_shedder.draw_skip_count(self._get_stored_backlog(), self._client.capacity)
        if skip_count and dispatcher.score_handler.skip_stored_jobs(skip_count):
            self._is_share_stale = True
            if not should_run:
                return True
        with self._claim_lock:
            if self._is_stopped:
                return False
            with store.write() as db:
                claimed = jobs.claim_job(db, LEASE_SECONDS)
            if claimed is None:
                return False
            job, attempt = claimed
            self._running_jobs.add(job)
        with self._context.use_job_owner(job.key), self.report_errors():
            self._get_dispatcher().run_stored_job(job, attempt)
            with store.write() as db:
                jobs.delete_job(db, job)
        self._running_jobs.discard(job)
        return True

    def _get_stored_backlog(self) -> Backlog:
        now = time.time()
        with self._context.store.read() as db:
            job_count, recent_count, oldest_time = jobs.summarize_new_jobs(db, SCORE_JOB, now - RATE_WINDOW_SECONDS)
        fill = job_count / self._context.get_settings().limits.queued_jobs
        return Backlog(job_count, recent_count, now - (oldest_time or now), fill)


class EmbeddedWorker:
    """The store writer's `JobQueue`. It owns the job runner, the scheduler and the in-memory queues.

    `extra_tasks` run on any store, and `PERIODIC_TASKS` only on an embedded one.
    """

    def __init__(self, context: WorkerContext, extra_tasks: Sequence[PeriodicTask] = ()) -> None:
        self._context = context
        self._client = ScorerClient(context)
        self._transcripts = TranscriptQueue()
        self._runner = JobRunner(context, self._client, self._transcripts)
        self._consistency_queue = BatchQueue("consistency", self._run_consistency_jobs, max_batch_size=1)
        self._consistency_jobs: set[int] = set()  # The ids of the pending and running ones.
        # Another process may have queued a job, or died during one.
        jobs_task = PeriodicTask("worker", 300, lambda _: self.notify(), runs_in_every_process=True)
        store_tasks = () if context.store.is_postgres else (*PERIODIC_TASKS, jobs_task)
        self._scheduler = Scheduler(context, [*store_tasks, *extra_tasks])
        self.notify()
        self.notify_activity(is_urgent=False)

    def notify(self) -> None:
        if not self._context.store.is_postgres:
            self._runner.wake()

    def notify_activity(self, *, is_urgent: bool) -> None:
        self._scheduler.notify_activity(is_urgent=is_urgent)

    def submit(self, job: InMemoryJob, size: int) -> None:
        limits = self._context.get_settings().limits
        if isinstance(job, TranscriptJob):
            is_queued = self._transcripts.put(job, size, limits)
            self._runner.wake()
        else:
            self._consistency_jobs.add(id(job))
            is_queued = self._consistency_queue.put(job, size, _MAX_CONSISTENCY_JOBS, limits.pending_megabytes << 20)
        if not is_queued:
            self._consistency_jobs.discard(id(job))
            self._context.telemetry.record_dropped("jobs_full")

    def count_jobs(self) -> int:
        """Return the number of pending and running jobs. When it is 0, the gauges of the jobs are current."""
        if job_count := self._runner.count_jobs():
            self._runner.wake()
        else:
            self._runner.publish_share()
        return job_count + len(self._consistency_jobs)

    def close(self) -> None:
        """Stop without waiting for running jobs. The stored ones stay queued."""
        self._scheduler.stop()
        self._consistency_queue.close()
        self._runner.stop()
        self._client.close()

    def _run_consistency_jobs(self, batch: list[ConsistencyJob]) -> None:
        for job in batch:
            with self._runner.report_errors():
                self._runner.run_in_memory_job(job)
            self._consistency_jobs.discard(id(job))

"""Periodic tasks on a store. Of all the processes that share the store, one runs each task in each period.

Each task imports its own modules, so that a short-lived application never loads them.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

import sqlalchemy as sa

from llmguard._utils.threads import create_native_lock, start_thread
from llmguard.store import jobs, retention, text_search
from llmguard.telemetry import catalog
from llmguard.worker.context import WorkerContext, report_errors

INITIAL_DELAY_SECONDS = 5  # A shorter script does not load the tasks' modules.
_RUN_INTERVAL_SECONDS = 60
_RUN_OFFSET_SECONDS = 11  # Into each minute: just after the previous minute's calls can be evaluated.
_URGENT_INTERVAL_SECONDS = 15
_DEFERRED_INTERVAL_SECONDS = 300
_MAX_IDLE_INTERVAL_SECONDS = 900
_LEASE_FRACTION = 0.9  # Slightly less than the period, so that a process that is on time always gets the lease.


class PeriodicTask(NamedTuple):
    name: str
    interval_seconds: int
    function: Callable[[WorkerContext], object]
    runs_at_startup: bool = False  # So that short scripts run it too.
    runs_in_every_process: bool = False  # For a task that sets gauges, which would otherwise be stale elsewhere.
    can_wait: bool = False  # On an embedded store, it runs every five minutes unless a run is urgent.


def _delete_expired_rows(context: WorkerContext) -> None:
    retention.delete_expired_rows(context.store, context.get_settings(), context.clock())


def _enforce_size_limit(context: WorkerContext) -> None:
    retention.enforce_size_limit(context.store, context.get_settings(), context.telemetry)


def _finish_idle_runs(context: WorkerContext) -> None:
    from llmguard.store.run_lifecycle import finish_idle_runs

    finish_idle_runs(context.store, context.get_settings(), context.telemetry, context.clock())


def _update_alerts(context: WorkerContext) -> None:
    from llmguard.alerting.evaluator import update_alerts

    update_alerts(context.store, context.get_settings(), context.telemetry, context.clock())


def _triage_calls(context: WorkerContext) -> None:
    from llmguard.review.routing import triage_pending_calls

    triage_pending_calls(context.store, context.get_settings())


def _index_texts(context: WorkerContext) -> None:
    text_search.index_pending_texts(context.store, timeout_seconds=10)


def _probe_judge(context: WorkerContext) -> None:
    settings = context.get_settings()
    if settings.judge is not None:
        from llmguard.review.probes import probe_judge

        probe_judge(context.store, settings, context.telemetry)


def _publish_review_gauges(context: WorkerContext) -> None:
    from llmguard.review.statistics import publish_gauges

    publish_gauges(context.store, context.get_settings(), context.telemetry)


PERIODIC_TASKS = (
    PeriodicTask("retention", 3600, _delete_expired_rows, runs_at_startup=True),
    PeriodicTask("size", 60, _enforce_size_limit, runs_at_startup=True),
    PeriodicTask("runs", 15, _finish_idle_runs, runs_at_startup=True),
    PeriodicTask("drift", 15, _update_alerts),
    PeriodicTask("triage", 15, _triage_calls, can_wait=True),
    PeriodicTask("search", 180, _index_texts),
    PeriodicTask("probes", 60, _probe_judge),
    PeriodicTask("gauges", 60, _publish_review_gauges, runs_in_every_process=True),
)


def publish_queue_depth(context: WorkerContext) -> int:
    """Set `llmguard_queue_depth` to the number of stored jobs, and return that number."""
    with context.store.read() as db:
        depth = jobs.get_queue_depth(db)
    context.telemetry.set_gauge(catalog.QUEUE_DEPTH, depth)
    return depth


def publish_scoring_share(context: WorkerContext) -> float:
    """Set `llmguard_scoring_share` from the store's rollups, so that all processes report the same value."""
    now = context.clock()
    with context.store.read() as db:
        share = jobs.get_scoring_share(db, now - jobs.SCORING_SHARE_WINDOW_SECONDS, now)
    context.telemetry.set_gauge(catalog.SCORING_SHARE, share)
    return share


def run_task(task: PeriodicTask, context: WorkerContext) -> None:
    """Run `task` unless another process has run it in this period. Report an exception instead of raising it."""
    with report_errors(context, task.name):
        if not task.runs_in_every_process:
            with context.store.write() as db:
                if not _try_acquire_lease(db, task):
                    return
        task.function(context)


class Scheduler:
    """Runs the due `tasks` of an embedded store on one thread, all together, once a minute.

    While nothing is written, the pause between runs is as long as the store has been idle, up to 15 minutes.
    """

    def __init__(self, context: WorkerContext, tasks: Sequence[PeriodicTask]) -> None:
        self._context = context
        self._last_run_times = dict.fromkeys(tasks, -math.inf)
        self._last_activity_time = time.monotonic()
        self._due_time = time.monotonic() + INITIAL_DELAY_SECONDS
        self._wake_lock = create_native_lock()  # Releasing it wakes the thread. An Event is not native under gevent.
        self._has_thread = False
        self._is_urgent = False
        self._is_stopped = False

    def notify_activity(self, *, is_urgent: bool = False) -> None:
        """Start the thread if it is not running, and end an idle pause. An urgent run is due within 15 seconds."""
        self._has_thread = self._has_thread or start_thread("scheduler", self._run)
        now = self._last_activity_time = time.monotonic()
        self._is_urgent = self._is_urgent or is_urgent
        due_time = now + _get_run_delay(0, _URGENT_INTERVAL_SECONDS if is_urgent else _RUN_INTERVAL_SECONDS)
        if due_time < self._due_time - 1:
            self._due_time = due_time
            self._wake_thread()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake_thread()

    def _wake_thread(self) -> None:
        with suppress(RuntimeError):  # It is already released.
            self._wake_lock.release()

    def _run(self) -> None:
        self._run_tasks([task for task in self._last_run_times if task.runs_at_startup])
        while not self._is_stopped:
            now = time.monotonic()
            if now < self._due_time:
                self._wake_lock.acquire(timeout=self._due_time - now)
                continue
            idle_seconds = min(now - self._last_activity_time, _MAX_IDLE_INTERVAL_SECONDS)
            self._due_time = now + _get_run_delay(max(1, idle_seconds - _RUN_INTERVAL_SECONDS))
            is_urgent, self._is_urgent = self._is_urgent, False
            self._run_tasks([task for task in self._last_run_times if self._is_due(task, is_urgent)])

    def _is_due(self, task: PeriodicTask, is_urgent: bool) -> bool:
        interval = _DEFERRED_INTERVAL_SECONDS if task.can_wait and not is_urgent else task.interval_seconds
        return time.monotonic() - self._last_run_times[task] >= interval * _LEASE_FRACTION

    def _run_tasks(self, tasks: Sequence[PeriodicTask]) -> None:
        """Take the leases in one transaction, which costs as much as a task that has nothing to do."""
        self._last_run_times.update(dict.fromkeys(tasks, time.monotonic()))
        with self._report_errors("store"):
            if not all(task.runs_in_every_process for task in tasks):
                with self._context.store.write() as db:
                    tasks = [task for task in tasks if task.runs_in_every_process or _try_acquire_lease(db, task)]
            for task in tasks:
                if not self._is_stopped:
                    with self._report_errors(task.name):
                        task.function(self._context)

    def _report_errors(self, part: str) -> AbstractContextManager[None]:
        return report_errors(self._context, part, lambda: self._is_stopped)


def _get_run_delay(min_seconds: float, interval_seconds: int = _RUN_INTERVAL_SECONDS) -> float:
    return min_seconds + (_RUN_OFFSET_SECONDS - time.time() - min_seconds) % interval_seconds


def _try_acquire_lease(db: sa.Connection, task: PeriodicTask) -> bool:
    return jobs.try_acquire_lease(db, task.name, task.interval_seconds * _LEASE_FRACTION)

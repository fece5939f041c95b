"""Run the jobs and periodic tasks of a PostgreSQL store on Procrastinate."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, LiteralString

import procrastinate
import psycopg
from procrastinate.exceptions import ConnectorException
from procrastinate.jobs import Status

from llmguard.records import SCORE_JOB, Job
from llmguard.store import Store, calls, error_handling, jobs
from llmguard.store.engine import build_connection_parameters, get_driver_message
from llmguard.telemetry import Telemetry
from llmguard.worker.context import LEASE_SECONDS, WorkerContext
from llmguard.worker.jobs import JOB_HANDLERS, JobDispatcher
from llmguard.worker.scheduler import PERIODIC_TASKS, PeriodicTask, publish_queue_depth, run_task
from llmguard.worker.throttling import compute_max_share

DEFAULT_CONCURRENCY = 4
# These two names are stored in Procrastinate's tables.
_PERIODIC_QUEUE = "chores"
_REQUEUE_TASK = "rescue"
_REQUEUE_INTERVAL_SECONDS = 5
_RECONNECT_DELAY_SECONDS = 1
_SHARE_TTL_SECONDS = 5
_POOL_TIMEOUT_SECONDS = 5
_SPARE_THREAD_COUNT = 4  # For the gauges and `/metrics`.
_DATABASE_ERRORS = (ConnectorException, psycopg.Error)


class PostgresWorker:
    """One of any number of workers. `run` continues until it is cancelled, and then finishes the running jobs."""

    def __init__(self, context: WorkerContext, concurrency: int | None = None) -> None:
        judge = context.get_settings().judge
        self._context = context
        self._concurrency = concurrency or (judge.concurrency if judge else DEFAULT_CONCURRENCY)
        self._dispatcher = JobDispatcher(context)
        self._share, self._share_expiry = 1.0, 0.0

    async def run(self) -> None:
        telemetry = self._context.telemetry
        for logger_name in ("procrastinate", "psycopg"):
            logging.getLogger(logger_name).addHandler(_ErrorLogHandler(telemetry))
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, details: _report_error(telemetry, details.get("exception")))
        # Procrastinate runs synchronous tasks on the default executor.
        loop.set_default_executor(ThreadPoolExecutor(self._concurrency + _SPARE_THREAD_COUNT))
        with closing(self._dispatcher):
            while True:
                await self._run_until_disconnected()
                await asyncio.sleep(_RECONNECT_DELAY_SECONDS)

    async def _run_until_disconnected(self) -> None:
        """Register as a new worker, so that a job whose completion was not recorded earlier counts as stalled."""
        session = asyncio.create_task(self._run_session(lambda: session.cancelling() or session.cancel()))
        try:
            await asyncio.wait([session])
        finally:
            if not session.cancelling():
                session.cancel()
            await asyncio.wait([session])
        if not session.cancelled():
            session.result()

    async def _run_session(self, on_connection_error: Callable[[], object]) -> None:
        app = self._create_app(_Connector(self._context.store, on_connection_error))
        try:
            async with app.open_async():
                await app.run_worker_async(
                    concurrency=self._concurrency,
                    delete_jobs="always",
                    update_heartbeat_interval=LEASE_SECONDS / 5,
                    stalled_worker_timeout=LEASE_SECONDS,
                    listen_notify=False,  # LISTEN needs a session, which a pooler in transaction mode does not provide.
                    fetch_job_polling_interval=1,
                    install_signal_handlers=False,
                )
        except _DATABASE_ERRORS as error:
            _report_error(self._context.telemetry, error)

    def _create_app(self, connector: procrastinate.PsycopgConnector) -> procrastinate.App:
        app = procrastinate.App(connector=connector)
        # Procrastinate retries without limit. After `MAX_ATTEMPTS` the dispatcher records the failure and returns.
        retry = procrastinate.RetryStrategy(wait=1, linear_wait=2)
        for kind in JOB_HANDLERS:
            app.task(name=kind, queue=jobs.QUEUE_NAME, pass_context=True, retry=retry)(self._run_job)
        _schedule_task(
            app, _REQUEUE_TASK, _REQUEUE_INTERVAL_SECONDS, requeue_stalled_jobs, pass_context=True, priority=2
        )
        for task in PERIODIC_TASKS:
            if not task.runs_in_every_process:
                _schedule_task(app, task.name, task.interval_seconds, self._bind_task(task), lock=task.name, priority=1)
        return app

    def _run_job(self, context: procrastinate.JobContext, call_id: str) -> None:
        """`call_id` is the name under which the job's key is stored."""
        job, attempt = Job(context.job.task_name, call_id), context.job.attempts + 1
        try:
            if job.kind == SCORE_JOB and attempt == 1 and random.random() >= self._get_scoring_share():
                self._skip_call(call_id)
            else:
                self._dispatcher.run_stored_job(job, attempt)
        except Exception as error:
            error_handling.report_error(self._context.telemetry, "worker", error)
            raise

    def _get_scoring_share(self) -> float:
        """Shed load only near `limits.queued_jobs`, because a shorter queue may be waiting for more workers."""
        if time.monotonic() > self._share_expiry:
            fill = publish_queue_depth(self._context) / self._context.get_settings().limits.queued_jobs
            self._share, self._share_expiry = compute_max_share(fill), time.monotonic() + _SHARE_TTL_SECONDS
        return self._share

    def _skip_call(self, call_id: str) -> None:
        with self._context.store.read() as db:
            call = calls.get_call(db, call_id)
        if call is not None:
            self._dispatcher.score_handler.skip_calls([call])

    def _bind_task(self, task: PeriodicTask) -> Callable[[int], None]:
        return lambda timestamp: run_task(task, self._context)


def _schedule_task(
    app: procrastinate.App, name: str, interval_seconds: int, function: Callable[..., Any], **options: Any
) -> None:
    """Schedule at least once a minute: cron would skip an hourly task during an outage. `run_task` holds the lease."""
    register_task: Callable[..., Any] = app.task(name=name, queue=_PERIODIC_QUEUE, queueing_lock=name, **options)
    cron = f"* * * * * */{interval_seconds}" if interval_seconds < 60 else "* * * * *"
    app.periodic(cron=cron)(register_task(function))


async def requeue_stalled_jobs(context: procrastinate.JobContext, timestamp: int) -> None:
    """Requeue the jobs of workers whose heartbeat has stopped."""
    manager = context.app.job_manager
    for job in await manager.get_stalled_jobs(seconds_since_heartbeat=LEASE_SECONDS):
        with suppress(ConnectorException):  # The worker was only slow, and has just finished the job.
            if job.queue == _PERIODIC_QUEUE:
                await manager.finish_job(job, Status.FAILED, delete_job=True)
            else:
                # With jitter, a job that crashes its worker does not interrupt the same other jobs each time.
                delay = timedelta(seconds=random.uniform(0, 10 * job.attempts))
                await manager.retry_job(job, retry_at=datetime.now(UTC) + delay)


class _Connector(procrastinate.PsycopgConnector):
    """Calls `on_error` when a query fails to reach the database.

    Procrastinate continues after failing to record a job's completion, which would leave the job assigned forever.
    """

    def __init__(self, store: Store, on_error: Callable[[], object]) -> None:
        parameters = build_connection_parameters(store.engine.url)
        super().__init__(
            kwargs=parameters, configure=_enable_autocommit, min_size=1, max_size=4, timeout=_POOL_TIMEOUT_SECONDS
        )
        self._on_error = on_error

    async def execute_query_async(self, query: LiteralString, **arguments: Any) -> None:
        try:
            await super().execute_query_async(query, **arguments)
        except ConnectorException as error:
            if isinstance(error.__cause__, psycopg.OperationalError):
                self._on_error()
            raise


async def _enable_autocommit(connection: psycopg.AsyncConnection[Any]) -> None:
    """Each of Procrastinate's queries is one statement, so BEGIN and COMMIT would only add round trips."""
    await connection.set_autocommit(True)


class _ErrorLogHandler(logging.Handler):
    """Replaces the default output of Procrastinate's logger, whose tracebacks may quote a prompt."""

    def __init__(self, telemetry: Telemetry) -> None:
        super().__init__(logging.ERROR)
        self._telemetry = telemetry

    def emit(self, record: logging.LogRecord) -> None:
        _report_error(self._telemetry, record.exc_info[1] if record.exc_info else None)


def _report_error(telemetry: Telemetry, error: BaseException | None) -> None:
    if isinstance(error, _DATABASE_ERRORS):
        telemetry.record_operational_error("jobs", get_driver_message(error.__cause__ or error))
    elif error is not None:
        telemetry.record_internal_error("jobs", error)

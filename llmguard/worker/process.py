"""The `llmguard worker` process: open the store, serve the metrics, and run until a stop signal."""

import asyncio
import os
import time
from contextlib import AsyncExitStack, closing
from functools import partial

from llmguard.errors import SettingsError
from llmguard.settings import Settings
from llmguard.store import Store, job_engine
from llmguard.store.engine import redact_store_url
from llmguard.telemetry import Telemetry, admin
from llmguard.telemetry.spans import configure_otlp_export
from llmguard.worker.context import WorkerContext
from llmguard.worker.embedded import EmbeddedWorker
from llmguard.worker.scheduler import PERIODIC_TASKS, PeriodicTask, publish_queue_depth, publish_scoring_share, run_task

DEFAULT_PORT = 9464
GRACE_SECONDS = 25  # Less than Kubernetes's default termination grace period of 30 seconds.
_GAUGE_TASKS = (
    PeriodicTask("store", 5, publish_queue_depth, runs_in_every_process=True),
    PeriodicTask("store", 5, publish_scoring_share, runs_in_every_process=True),
)
_FLUSH_TIMEOUT_SECONDS = 2


def run_worker(
    settings: Settings, telemetry: Telemetry, concurrency: int | None, host: str | None, port: int | None
) -> None:
    """Run until SIGTERM or SIGINT, serving `/metrics` and `/healthz` on `host` and `port`."""
    configure_otlp_export("llmguard-worker")
    telemetry.metrics.create_health_series()
    with closing(Store.open(settings.store, create=False)) as store:
        if store.is_postgres:
            with store.read() as db:
                job_engine.check_release(db)
        context = WorkerContext(store, lambda: settings, telemetry, time.time)
        asyncio.run(_run_until_stopped(context, concurrency, host, port))
    telemetry.flush(time.monotonic() + _FLUSH_TIMEOUT_SECONDS)


async def _run_until_stopped(
    context: WorkerContext, concurrency: int | None, host: str | None, port: int | None
) -> None:
    stop_event, telemetry = admin.create_stop_event(), context.telemetry
    async with AsyncExitStack() as stack:
        address = await _serve_metrics(stack, telemetry, host, port)
        store_url = redact_store_url(context.get_settings().store)
        telemetry.log_event("llmguard_working", store=store_url, metrics=f"{address}/metrics")
        if context.store.is_postgres:
            await _run_postgres_worker(context, concurrency, stop_event)
        else:
            telemetry.warn_once("embedded", "an embedded store needs no worker: its applications run the jobs")
            worker = stack.enter_context(closing(EmbeddedWorker(context)))
            poll_task = PeriodicTask("store", 2, partial(_poll_embedded_store, worker), runs_in_every_process=True)
            stack.callback(asyncio.create_task(_repeat_task(poll_task, context)).cancel)
            await stop_event.wait()


def _poll_embedded_store(worker: EmbeddedWorker, context: WorkerContext) -> None:
    """The store's writers are in other processes, and cannot notify `worker`."""
    context.store.reopen_if_deleted()
    worker.notify()
    worker.notify_activity(is_urgent=True)


async def _run_postgres_worker(context: WorkerContext, concurrency: int | None, stop_event: asyncio.Event) -> None:
    from llmguard.worker.postgres import PostgresWorker  # Needs the `postgres` extra.

    local_tasks = [task for task in (*_GAUGE_TASKS, *PERIODIC_TASKS) if task.runs_in_every_process]
    tasks: list[asyncio.Task[object]] = [
        asyncio.create_task(PostgresWorker(context, concurrency).run()),
        asyncio.create_task(stop_event.wait()),
        *(asyncio.create_task(_repeat_task(task, context)) for task in local_tasks),
    ]
    finished, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in running:
        task.cancel()
    _, unfinished = await asyncio.wait(running, timeout=GRACE_SECONDS)
    if unfinished:
        _exit_immediately(context.telemetry)
    finished.pop().result()


async def _serve_metrics(stack: AsyncExitStack, telemetry: Telemetry, host: str | None, port: int | None) -> str:
    async def start_server(host: str | None, port: int) -> str:
        handler = partial(admin.handle_admin_request, telemetry.metrics)
        return (await stack.enter_async_context(admin.run_http_server(handler, host, port))).name

    if port is not None:
        return await start_server(host, port)
    try:
        return await start_server(host or "127.0.0.1", DEFAULT_PORT)
    except SettingsError:  # The port is probably in use by another worker on this machine.
        return await start_server(host or "127.0.0.1", 0)


async def _repeat_task(task: PeriodicTask, context: WorkerContext) -> None:
    while True:
        await asyncio.to_thread(run_task, task, context)
        await asyncio.sleep(task.interval_seconds)


def _exit_immediately(telemetry: Telemetry) -> None:
    """A thread that is waiting for the judge cannot be cancelled, and a normal exit would wait for it."""
    telemetry.warn_once("abandoned", "the worker is stopping during a job; another worker will retry it")
    telemetry.flush(time.monotonic() + _FLUSH_TIMEOUT_SECONDS)
    os._exit(0)

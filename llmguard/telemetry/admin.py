"""The HTTP server, admin endpoints and stop signal that the sidecar and the worker share."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from llmguard.errors import SettingsError
from llmguard.telemetry.prometheus import CONTENT_TYPE, PrometheusMetrics

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

PATHS = ("/metrics", "/healthz")
_BACKLOG = 4096
_SHUTDOWN_TIMEOUT_SECONDS = 0.05

# aiohttp logs a malformed request with its bytes, which may contain an API key.
_disabled_logger = logging.Logger("llmguard.http", logging.CRITICAL + 1)


async def handle_admin_request(metrics: PrometheusMetrics, request: web.BaseRequest) -> web.Response:
    """Serve `PATHS`. `/healthz` reports liveness only, because a restart would not fix the store or the provider."""
    if request.path == "/healthz":
        return web.json_response({"status": "ok"})
    if request.path == "/metrics":
        body = await asyncio.to_thread(metrics.render)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})
    return web.Response(status=404, text=f"This port serves only {' and '.join(PATHS)}.\n")


@asynccontextmanager
async def run_http_server(handler: Handler, host: str | None, port: int, **options: Any) -> AsyncIterator[web.TCPSite]:
    """Listen on `host`, or on all addresses if it is None. A client disconnect or the block's end cancels a handler."""
    server = web.Server(
        handler, handler_cancellation=True, auto_decompress=False, access_log=None, logger=_disabled_logger, **options
    )
    runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS)
    await runner.setup()
    try:
        site = web.TCPSite(runner, host, port, backlog=_BACKLOG)
        try:
            await site.start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise SettingsError(f"cannot listen on {host or '*'}:{port}: {cause}") from None
        yield site
    finally:
        await runner.cleanup()


def create_stop_event() -> asyncio.Event:
    """Return an event that SIGTERM and SIGINT set while the running loop is open."""
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()

    def set_stopped(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(stopped.set)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, set_stopped)
    return stopped

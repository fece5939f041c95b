"""The `llmguard serve` process: start, serve, drain and flush."""

import asyncio
import os
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from llmguard.runtime import Monitor
from llmguard.runtime.server import TOKEN_VARIABLE, AccessPolicy, run_server_monitor
from llmguard.sidecar.proxy import Proxy
from llmguard.sidecar.upstream import PATH_PREFIX, Upstream, parse_upstream_url
from llmguard.telemetry import admin
from llmguard.telemetry.spans import configure_otlp_export

MAX_HEADER_BYTES = 256 * 1024


@dataclass(frozen=True)
class SidecarOptions:
    upstream: str
    host: str
    port: int
    admin_host: str | None
    admin_port: int | None
    timeout_seconds: float
    grace_seconds: float


def run_sidecar(options: SidecarOptions) -> None:
    """Serve until SIGTERM or SIGINT."""
    with run_server_monitor() as monitor:
        configure_otlp_export("llmguard-sidecar")
        asyncio.run(_serve_until_stopped(monitor, options))


async def _serve_until_stopped(monitor: Monitor, options: SidecarOptions) -> None:
    stop_event, telemetry = admin.create_stop_event(), monitor.telemetry
    access_policy = AccessPolicy(options.host, os.environ.get(TOKEN_VARIABLE, ""))
    async with AsyncExitStack() as stack:
        upstream = Upstream(parse_upstream_url(options.upstream), options.timeout_seconds, telemetry)
        stack.push_async_callback(upstream.close)
        proxy = Proxy(monitor, upstream, access_policy)
        site = await stack.enter_async_context(
            admin.run_http_server(proxy.handle_request, options.host, options.port, max_field_size=MAX_HEADER_BYTES)
        )
        if options.admin_port is not None:  # Started second, so that a passing probe implies a listening proxy.
            handler = partial(admin.handle_admin_request, telemetry.metrics)
            await stack.enter_async_context(admin.run_http_server(handler, options.admin_host, options.admin_port))
        if monitor.settings.enabled:
            monitor.start()
        telemetry.log_event("llmguard_serving", base_url=site.name + PATH_PREFIX, upstream=upstream.base_url)
        if access_policy.rejects_all:
            telemetry.warn_once("no token", f"feedback and sources are refused beyond loopback: set {TOKEN_VARIABLE}")
        await stop_event.wait()
        await site.stop()
        stop_event.clear()  # A second signal ends the grace period.
        waits = [asyncio.create_task(proxy.drain()), asyncio.create_task(stop_event.wait())]
        await asyncio.wait(waits, timeout=options.grace_seconds, return_when=asyncio.FIRST_COMPLETED)

"""The `llmguard ingest` process: the OTLP/HTTP endpoints, backpressure and shutdown."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from llmguard.errors import InputError, LimitError, ProxyError, SettingsError, StoreError
from llmguard.ingest import otlp
from llmguard.ingest.assembler import CallAssembler
from llmguard.runtime import Monitor
from llmguard.runtime.server import (
    TOKEN_VARIABLE,
    AccessPolicy,
    decompress_or_raise,
    read_body_prefix,
    run_server_monitor,
    send_continue,
)
from llmguard.telemetry import admin, catalog

T = TypeVar("T")

MAX_BODY_BYTES = 20 * 2**20  # The default of the Collector's own receiver.
_TRACES_PATH, _LOGS_PATH = "/v1/traces", "/v1/logs"
_JSON_TYPE, _PROTOBUF_TYPE = "application/json", "application/x-protobuf"
_MAX_CONCURRENT_REQUESTS = 16
_MAX_QUEUED_BODY_BYTES = 2 * MAX_BODY_BYTES
_READ_TIMEOUT_SECONDS = 30
_CAPACITY_TIMEOUT_SECONDS = 0.5
_BATCH_CAPACITY_TIMEOUT_SECONDS = 2  # Longer, because a request that is sent again must be decoded again.
_RETRY_AFTER_SECONDS = 1
_EXPIRY_INTERVAL_SECONDS = 0.25


class Receiver:
    """Handles requests on the event loop, and decodes and assembles them on one other thread, in order."""

    def __init__(self, monitor: Monitor, access_policy: AccessPolicy) -> None:
        self._monitor = monitor
        self._access_policy = access_policy
        self._assembler = CallAssembler(monitor)
        self._executor = ThreadPoolExecutor(1, "llmguard-ingest")
        self._read_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self._queued_body_bytes = 0
        self._is_closed = False

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Accept requests until the block ends, and then submit the calls that are still held."""
        if self._monitor.settings.enabled:
            self._monitor.start().enable_backpressure()
        expiry_task = asyncio.create_task(self._submit_expired_calls())
        try:
            yield
        finally:
            self._is_closed = True
            expiry_task.cancel()
            await self._run_on_thread(partial(self._assembler.submit_expired_calls, force=True))
            self._executor.shutdown()

    async def handle_request(self, request: web.BaseRequest) -> web.Response:
        if request.path in admin.PATHS:
            return await admin.handle_admin_request(self._monitor.telemetry.metrics, request)
        is_json = request.content_type == _JSON_TYPE
        content_type = _JSON_TYPE if is_json else _PROTOBUF_TYPE
        try:
            rejected_count = await self._handle_export(request, is_json)
            return web.Response(body=otlp.encode_response(rejected_count, is_json), content_type=content_type)
        except ProxyError as error:
            status, message = error.status, str(error)
        except InputError as error:
            status, message = 413 if isinstance(error, LimitError) else 400, str(error)
        except (web.RequestPayloadError, ConnectionError):
            status, message = 400, "the request body is malformed"
        except StoreError:
            status, message = 503, "the store is unavailable"
        except Exception as error:
            self._monitor.telemetry.record_internal_error("ingest", error)
            status, message = 500, "internal error; see the receiver's log"
        self._monitor.telemetry.increment(catalog.INGEST_REJECTIONS, str(status))
        headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)} if status in (429, 503) else None
        body = otlp.encode_status(f"llmguard: {message}", is_json)
        return web.Response(status=status, body=body, content_type=content_type, headers=headers)

    async def _handle_export(self, request: web.BaseRequest, is_json: bool) -> int:
        """Return the number of rejected spans."""
        if request.path not in (_TRACES_PATH, _LOGS_PATH):
            raise ProxyError(404, "unknown_path", f"only {_TRACES_PATH} and {_LOGS_PATH} accept OTLP")
        if request.method != "POST":
            raise ProxyError(405, "method_not_allowed", f"{request.path} accepts only POST")
        self._access_policy.authorize_request(request.headers)
        if not is_json and request.content_type != _PROTOBUF_TYPE:
            raise ProxyError(415, "invalid_request", f"Content-Type must be {_PROTOBUF_TYPE} or {_JSON_TYPE}")
        body = await self._read_body(request)
        if self._is_closed:
            raise ProxyError(503, "shutting_down", "the receiver is shutting down")
        if self._queued_body_bytes + len(body) > _MAX_QUEUED_BODY_BYTES:
            raise ProxyError(429, "overloaded", "too many requests are waiting to be decoded")
        encoding = request.headers.get("content-encoding", "")
        self._queued_body_bytes += len(body)
        try:
            return await self._run_on_thread(partial(self._process_body, request.path, body, encoding, is_json))
        finally:
            self._queued_body_bytes -= len(body)

    async def _read_body(self, request: web.BaseRequest) -> bytes:
        async with self._read_semaphore:
            await send_continue(request)
            body, is_complete = await read_body_prefix(request.content, MAX_BODY_BYTES, _READ_TIMEOUT_SECONDS)
        if len(body) > MAX_BODY_BYTES:
            raise LimitError(f"the body is over the limit of {MAX_BODY_BYTES >> 20} MB")
        if not is_complete:
            raise ProxyError(503, "timeout", f"the body did not arrive within {_READ_TIMEOUT_SECONDS} seconds")
        return body

    def _process_body(self, path: str, body: bytes, encoding: str, is_json: bool) -> int:
        if not self._monitor.settings.enabled:
            return 0
        self._wait_for_capacity(_CAPACITY_TIMEOUT_SECONDS)
        decode_batches = otlp.decode_log_batches if path == _LOGS_PATH else otlp.decode_span_batches
        batches: Iterator[list[Any]] = decode_batches(decompress_or_raise(body, encoding, MAX_BODY_BYTES), is_json)
        rejected_count = 0
        for index, batch in enumerate(batches):
            if index:  # After a 429 the exporter sends the earlier batches again, and they are ignored as duplicates.
                self._wait_for_capacity(_BATCH_CAPACITY_TIMEOUT_SECONDS)
            if path == _LOGS_PATH:
                self._assembler.add_logs(batch)
            else:
                valid_spans = [span for span in batch if span.trace_id and span.span_id]
                self._assembler.add_spans(valid_spans)
                rejected_count += len(batch) - len(valid_spans)
        if rejected_count:
            self._monitor.telemetry.increment(catalog.INGESTED_SPANS, "invalid", amount=rejected_count)
        return rejected_count

    def _wait_for_capacity(self, timeout: float) -> None:
        if not self._monitor.start().wait_for_capacity(timeout):
            raise ProxyError(429, "overloaded", "too many calls are waiting to be checked or stored")

    async def _submit_expired_calls(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRY_INTERVAL_SECONDS)
            with self._monitor.telemetry.capture_internal_errors("ingest"):
                await self._run_on_thread(self._assembler.submit_expired_calls)

    async def _run_on_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)


def run_receiver(host: str, port: int) -> None:
    """Serve until SIGTERM or SIGINT."""
    access_policy = AccessPolicy(host, os.environ.get(TOKEN_VARIABLE, ""))
    if access_policy.rejects_all:
        raise SettingsError(f"{TOKEN_VARIABLE} must be set to listen on {host or '*'}, which is not a loopback address")
    with run_server_monitor() as monitor:
        asyncio.run(_serve_until_stopped(monitor, access_policy, host, port))


async def _serve_until_stopped(monitor: Monitor, access_policy: AccessPolicy, host: str, port: int) -> None:
    stop_event, receiver = admin.create_stop_event(), Receiver(monitor, access_policy)
    # The receiver ends first, so that a request in flight is either processed or answered with 503.
    async with admin.run_http_server(receiver.handle_request, host, port) as site, receiver.run():
        monitor.telemetry.log_event("llmguard_ingesting", endpoint=site.name)
        await stop_event.wait()

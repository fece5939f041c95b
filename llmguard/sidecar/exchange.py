"""Forward and record one request to a monitored endpoint, and apply `on_fail` to its response."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from llmguard.pipeline.on_fail import Action, OnFailPolicy, filter_retry_headers
from llmguard.pipeline.recorder import MAX_RESPONSE_BYTES, CallRecorder
from llmguard.providers import WireFormat, is_event_stream
from llmguard.records import CheckResult
from llmguard.runtime import Monitor
from llmguard.runtime.server import decompress_body, read_body_prefix
from llmguard.sidecar import responses, transport
from llmguard.sidecar.disconnects import UpstreamActivity
from llmguard.sidecar.scope import SourceCache, attach_trace_context, parse_scope
from llmguard.sidecar.upstream import Upstream

T = TypeVar("T")
R = TypeVar("R", bound=web.StreamResponse)

MAX_REQUEST_BYTES = 64 * 2**20
# Some providers send blank lines while they work, which must reach the client before it times out.
_BUFFER_TIMEOUT_SECONDS = 1
_MAX_BYTES_ON_EVENT_LOOP = 64 * 1024
_DONE_EVENT = re.compile(rb"(?:^|(?<=[\r\n]))data: ?\[DONE\]")


class ProxyExchange:
    """Each `on_fail` retry is a separate call. So is each retry of the client's SDK, which is a separate request."""

    _recorder: CallRecorder
    _activity: UpstreamActivity
    _is_event_stream = False
    _byte_count = 0  # Of the current call's request and response.

    def __init__(
        self,
        monitor: Monitor,
        upstream: Upstream,
        source_cache: SourceCache,
        request: web.BaseRequest,
        url: URL,
        wire_format: WireFormat,
    ) -> None:
        self._monitor = monitor
        self._upstream = upstream
        self._request = request
        self._url = url
        self._wire_format = wire_format
        self._policy = OnFailPolicy()
        self._headers, llmguard_headers = transport.split_headers(request.headers)
        self._scope, self._request_errors = parse_scope(llmguard_headers, source_cache)
        for message in self._request_errors:
            monitor.telemetry.warn_once(message, f"llmguard ignored a header: {message}")

    async def run(self) -> web.StreamResponse:
        attach_trace_context(self._headers)
        prefix, is_complete = await read_body_prefix(self._request.content, MAX_REQUEST_BYTES)
        encoding = self._headers.get("content-encoding", "")
        body = decompress_body(prefix, encoding, MAX_REQUEST_BYTES) if is_complete else None
        if body is None:
            self._request_errors.append(f"the request is over {MAX_REQUEST_BYTES >> 20} MB, or cannot be decompressed")
        self._start_call(body or b"")
        try:
            response = await self._forward(
                prefix if is_complete else transport.iter_body(self._request.content, prefix)
            )
            while response is None:
                response = await self._forward(self._start_retry())
            return response
        except transport.UPSTREAM_ERRORS as error:
            self._finish_with_error(error)
            proxy_error = self._upstream.report_error(error)
            return self._add_call_headers(responses.build_error_response(proxy_error, self._wire_format))
        finally:
            if self._recorder.result.status is None:
                self._abort_call()

    def _start_call(self, body: bytes) -> None:
        headers = self._headers
        request = self._wire_format.parse_request(self._request.raw_path, headers, body)
        recorder = self._monitor.start_call(request, self._scope, self._upstream.base_url, self._policy.retry_of)
        if recorder.workflow.consistency_runs:
            replay_headers = [(name, value) for name, value in headers.items() if name.lower() != "content-encoding"]
            recorder.enable_replay(str(self._url), replay_headers)
        if recorder.workflow.on_fail == "raise" and request.stream:
            headers["Accept-Encoding"] = "identity"  # An error event cannot be appended to a compressed stream.
        transport.remove_unreadable_encodings(headers)
        recorder.start_attempt()
        self._recorder, self._activity, self._byte_count = recorder, UpstreamActivity(headers), len(body)

    def _start_retry(self) -> bytes:
        body = json.dumps(self._policy.start_retry(self._recorder)).encode()
        self._headers = CIMultiDict(filter_retry_headers(self._headers.items()))
        for name in ("content-length", "content-encoding"):
            self._headers.popall(name, None)
        self._start_call(body)
        return body

    async def _forward(self, body: bytes | AsyncIterator[bytes]) -> web.StreamResponse | None:
        """Send the request upstream. Return the response for the client, or None if `on_fail` retries."""
        recorder, on_fail = self._recorder, self._recorder.workflow.on_fail
        async with await self._upstream.send_request("POST", self._url, self._headers, body) as response:
            content_type = response.headers.get("content-type", "")
            encoding = response.headers.get("content-encoding", "")
            recorder.start_response(response.status, content_type, encoding)
            self._is_event_stream = is_event_stream(recorder.request, content_type)
            if self._is_event_stream:
                return await self._relay(response, b"", can_raise=on_fail == "raise" and response.ok and not encoding)
            timeout = _BUFFER_TIMEOUT_SECONDS if on_fail == "log" else None
            prefix, is_complete = await read_body_prefix(response.content, MAX_RESPONSE_BYTES, timeout)
            if not is_complete:
                return await self._relay(response, prefix, can_raise=False)
        self._activity.is_waiting = False
        self._byte_count += len(prefix)
        return await self._run_in_thread_if_slow(partial(self._build_response, response, prefix))

    def _build_response(self, upstream_response: aiohttp.ClientResponse, body: bytes) -> web.Response | None:
        call = self._recorder.result
        encoding = upstream_response.headers.get("content-encoding", "")
        if upstream_response.status >= 400:  # Some errors stand for a refusal or for invalid JSON.
            error_body = decompress_body(body, encoding, MAX_RESPONSE_BYTES) or b""
            self._recorder.read_response(upstream_response.status, upstream_response.content_type, error_body)
        else:
            self._recorder.feed(body)
        self._finish_call()
        action = self._policy.choose_action(self._recorder)
        if action is Action.RETRY:
            return None
        if action is Action.RAISE:
            error = responses.build_check_error(call, decompress_body(body, encoding, MAX_RESPONSE_BYTES))
            response = responses.build_error_response(error, self._wire_format)
        else:
            status, reason = upstream_response.status, upstream_response.reason
            headers = transport.split_headers(upstream_response.headers).forwarded
            response = web.Response(status=status, reason=reason, headers=headers, body=body)
        if call.status == "ok":
            with self._monitor.telemetry.capture_internal_errors("sidecar"):
                response.headers.update(responses.build_check_headers(call))
        return self._add_call_headers(response)

    async def _relay(
        self, upstream_response: aiohttp.ClientResponse, prefix: bytes, *, can_raise: bool
    ) -> web.StreamResponse:
        response = self._add_call_headers(transport.create_stream_response(upstream_response))
        chunks = self._iter_recorded(upstream_response.content, prefix)
        if can_raise:
            response.headers.popall("content-length", None)
            chunks = self._iter_with_error_event(chunks)
        return await transport.relay_chunks(self._request, response, chunks, self._finish_with_error)

    async def _iter_recorded(self, content: aiohttp.StreamReader, prefix: bytes) -> AsyncIterator[bytes]:
        activity = self._activity
        async for chunk in transport.iter_body(content, prefix):
            self._recorder.feed(chunk)
            self._byte_count += len(chunk)
            if self._is_event_stream:
                activity.record_stream_chunk(chunk)
            activity.is_waiting = False
            yield chunk
            activity.is_waiting = True
        activity.is_waiting = False
        await self._run_in_thread_if_slow(self._finish_call)

    async def _iter_with_error_event(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Yield `chunks`, but if a check fails, replace `[DONE]`, where SDKs stop reading, with an error event."""
        buffer = bytearray()
        async for chunk in chunks:
            buffer += chunk
            if b"\n" not in chunk and b"\r" not in chunk:
                continue
            done_event = _DONE_EVENT.search(buffer)
            end = done_event.start() if done_event else max(buffer.rfind(b"\n"), buffer.rfind(b"\r")) + 1
            if end:
                yield bytes(buffer[:end])
                del buffer[:end]
            if done_event:
                break
        await self._run_in_thread_if_slow(self._finish_call)
        if await self._run_in_thread_if_slow(partial(self._policy.choose_action, self._recorder)) is Action.RAISE:
            error = responses.build_check_error(self._recorder.result)
            yield b"\n\n" + responses.encode_error(error, self._wire_format, as_event=True)
            return
        yield bytes(buffer)
        async for chunk in chunks:
            yield chunk

    @property
    def _is_slow_to_check(self) -> bool:
        """A thread costs more than checking a small call, but a large call or a custom check would block the loop."""
        return self._byte_count > _MAX_BYTES_ON_EVENT_LOOP or bool(self._recorder.workflow.checks)

    async def _run_in_thread_if_slow(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function) if self._is_slow_to_check else function()

    def _abort_call(self) -> None:
        """Finish after a client disconnect. SDKs disconnect at `[DONE]`, so the reply may still be complete."""
        connection = self._request.transport  # Still open if the sidecar's own shutdown cancelled the call.
        if (connection is None or connection.is_closing()) and self._activity.has_timed_out():
            finish = partial(self._recorder.finish, error="timeout")
        else:
            finish = partial(self._finish_call, aborted=True)
        if self._is_slow_to_check:
            asyncio.get_running_loop().run_in_executor(None, finish)
        else:
            finish()

    def _finish_with_error(self, error: BaseException) -> None:
        self._recorder.finish(error=type(error).__name__)

    def _finish_call(self, *, aborted: bool = False) -> None:
        extra_checks = (
            (CheckResult("request", "error", "; ".join(self._request_errors)),) if self._request_errors else ()
        )
        self._recorder.finish(aborted=aborted, extra_checks=extra_checks)

    def _add_call_headers(self, response: R) -> R:
        response.headers["X-LLMGuard-Call-Id"] = self._recorder.result.id
        if self._request_errors:
            response.headers["X-LLMGuard-Problem"] = "; ".join(self._request_errors)
        return response

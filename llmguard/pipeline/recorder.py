"""`CallRecorder` follows the HTTP exchange of one call and produces a `CompletedCall`.

It runs on the application's thread, where every function call adds measurable overhead, so it uses `try` instead of
`Telemetry.capture_internal_errors`.
"""

import contextvars
from collections.abc import Iterable
from threading import Lock
from time import perf_counter
from typing import Literal

from llmguard._utils.compression import Decompressor, create_decompressor
from llmguard._utils.ids import generate_call_id
from llmguard.pipeline.calls import (
    EMPTY_REPLY,
    UNREADABLE_REASON,
    AnalysisServices,
    CallAnalysis,
    CallResult,
    CompletedCall,
    classify_reply,
    finish_parsing,
)
from llmguard.pipeline.sinks import EventSink
from llmguard.pipeline.storage_policy import ReviewRequest, extract_content
from llmguard.providers import BufferedResponseParser, ResponseParser, WireRequest, is_event_stream
from llmguard.records import CheckResult, Choice, Replay, Reply, Scope, Status
from llmguard.settings import Settings

MAX_RESPONSE_BYTES = 64 * 2**20
_MAX_ERROR_BYTES = 2**20
_CHUNKS_PER_PARSE = 128
_MAX_DEFERRED_BYTES = 2**18  # A longer stream is parsed as it arrives, because its events are 50 times its text.


class CallRecorder:
    """Call `start_attempt` for each HTTP request, then `start_response` and `feed` (or `read_response`), then `finish`.

    No method raises. The first `finish` submits the call to `sink`.
    """

    _parser: ResponseParser | None = None
    _decompress: Decompressor | None = None
    _response_body: bytes | None = None
    _stream_end: Literal["complete", "aborted"] | None = None
    _deferred_chunks: list[bytes] | None = None  # The whole stream so far, while its parsing is deferred.
    _parsed_chunk_count = 0  # Of `_deferred_chunks`.
    _rejection: Reply | None = None
    _replay: Replay | None = None
    _unreadable_reason: str | None = None
    _first_token_seconds: float | None = None
    _http_status = 0
    _attempt_count = 0
    _response_size = 0
    # Each chunk is parsed until the first token, to time it. Parsing the rest in groups is about three times faster.
    _parse_threshold = 1

    def __init__(
        self,
        request: WireRequest,
        scope: Scope,
        base_url: str,
        retry_of: str | None,
        timestamp: float,
        settings: Settings,
        services: AnalysisServices,
        sink: EventSink,
    ) -> None:
        self.request = request
        self.workflow = settings.get_workflow(scope.workflow)
        self._analysis = CallAnalysis(generate_call_id(timestamp), request, scope, settings, services)
        self.result = CallResult(self._analysis)
        self._scope = scope
        self._base_url = base_url
        self._retry_of = retry_of
        self._timestamp = timestamp
        self._telemetry = services.telemetry
        self._sink = sink
        self._context: contextvars.Context | None = contextvars.copy_context()
        self._chunk_buffer: list[bytes] = []
        self.buffer_chunk = self._chunk_buffer.append
        self._finish_lock = Lock()  # Acquired once, by the first `finish`.
        self._start_time = self._last_chunk_time = perf_counter()

    @property
    def choice(self) -> Choice:
        """The reply's first choice, once the call has finished."""
        return self._analysis.choice

    @property
    def is_rejected(self) -> bool:
        """Whether the provider reported a refusal or invalid JSON as an HTTP error, which is checked like a reply."""
        return self._rejection is not None

    @property
    def elapsed_seconds(self) -> float:
        return perf_counter() - self._start_time

    @property
    def has_tool_calls(self) -> bool:
        """Whether the body passed to `read_response` calls a tool."""
        reply = self.request.wire_format.parse_response(self._response_body or b"")
        return any(choice.tool_calls for choice in reply.choices)

    def enable_replay(self, url: str, headers: Iterable[tuple[str, str]]) -> None:
        """Retain what is needed to repeat the request. Only a workflow with `consistency_runs` uses it."""
        self._replay = Replay(self.request.wire_format.name, url, tuple(headers), self.request.body)

    def start_attempt(self) -> None:
        self._attempt_count += 1
        self._http_status, self._response_body, self._rejection = 0, None, None

    def start_response(self, status: int, content_type: str = "", content_encoding: str = "") -> bool:
        """Record the response headers. Return whether the body, still encoded, should be passed to `feed`."""
        self._http_status = status
        if not 200 <= status < 300:
            return False
        wire_format = self.request.wire_format
        is_stream = is_event_stream(self.request, content_type)
        self._parser = wire_format.create_stream_parser() if is_stream else BufferedResponseParser(wire_format)
        if content_encoding and content_encoding.lower() != "identity":
            self._decompress = create_decompressor(content_encoding, MAX_RESPONSE_BYTES)
            if self._decompress is None:
                self._stop_parsing("the reply's content encoding is not supported")
        return True

    def defer_parsing(self) -> None:
        """Leave the events after a stream's first token to the pipeline's thread. Call it after `start_response`."""
        if not isinstance(self._parser, BufferedResponseParser):
            self._deferred_chunks, self._parsed_chunk_count = [], 0

    def feed(self, chunk: bytes) -> None:
        self.buffer_chunk(chunk)
        if len(self._chunk_buffer) >= self._parse_threshold:
            self._parse_buffer()

    def parse_chunks(self) -> int:
        """Parse what `buffer_chunk` has received. Return how many chunks to buffer before calling this again.

        The two together are equivalent to `feed`, without the cost of a Python call for each chunk.
        """
        self._parse_buffer()
        return self._parse_threshold

    def read_response(self, status: int, content_type: str, body: bytes) -> None:
        """Record a complete, decompressed response, in place of `start_response` and `feed`."""
        if status == 200 and body[:1] == b"{" and len(body) <= MAX_RESPONSE_BYTES:
            self._response_body, self._response_size = body, len(body)
        elif self.start_response(status, content_type):
            self.feed(body)
        elif len(body) <= _MAX_ERROR_BYTES:
            with self._telemetry.capture_internal_errors("wire"):
                self._rejection = self.request.wire_format.parse_error_response(status, body)

    def finish(
        self, *, error: str | None = None, aborted: bool = False, extra_checks: tuple[CheckResult, ...] = ()
    ) -> None:
        """End the call, unless it has ended.

        `error` is the kind of transport failure, `aborted` is whether the application stopped reading before the end
        of the body, and `extra_checks` are results that the integration determined itself.
        """
        self._finish(perf_counter(), error, aborted, extra_checks)

    def abandon(self) -> None:
        """End a stream that the application never closed, at the time of its last parsed chunk."""
        self._finish(self._last_chunk_time, None, True, ())

    def register_open_stream(self) -> None:
        """Have the call recorded as aborted if the process dies before `finish`."""
        if not self._finish_lock.locked():
            call = self._build_call(EMPTY_REPLY, "aborted", None, perf_counter(), ())
            self._sink.register_open_call(call, self._analysis.settings)

    def request_review(self, reason: str) -> None:
        """Store the text of this finished call for human review, whether or not it was sampled."""
        with self._telemetry.capture_internal_errors("pipeline"):
            content = extract_content(self.request, self._analysis.outcome.reply, self._scope, self._analysis.settings)
            self._sink.submit_review(ReviewRequest(self.result.id, reason, content))

    def _finish(self, end_time: float, error: str | None, aborted: bool, extra_checks: tuple[CheckResult, ...]) -> None:
        if not self._finish_lock.acquire(False):
            return
        try:
            if self._deferred_chunks is not None and error is None:
                self._defer_stream(aborted)
            if self._response_body is not None:
                call = self._build_call(EMPTY_REPLY, "ok", None, end_time, extra_checks)
            elif self._rejection is not None:
                call = self._build_call(self._rejection, "ok", None, end_time, extra_checks)
            else:
                reply = self._build_reply(is_interrupted=aborted or error is not None)
                call = self._build_call(reply, *self._get_outcome(reply, error, aborted), end_time, extra_checks)
            # The context refers back to this recorder through the integration's context variables.
            self._context = self._parser = self._deferred_chunks = None
            if self._stream_end is not None:
                self._response_body = None  # The application may keep the stream, and with it this recorder.
            self._analysis.complete(call)
            self._sink.submit_call(call, self._analysis)
        except Exception as internal_error:
            self._telemetry.record_internal_error("pipeline", internal_error)
            self._telemetry.record_dropped("internal_error")

    def _build_call(
        self, reply: Reply, status: Status, error: str | None, end_time: float, extra_checks: tuple[CheckResult, ...]
    ) -> CompletedCall:
        request = self.request
        # The arguments are positional because matching 20 keywords takes measurable time.
        return CompletedCall(
            self._analysis.call_id,
            self._timestamp,
            request,
            reply,
            self._scope,
            status,
            end_time - self._start_time,
            self._first_token_seconds,
            error,
            self._attempt_count,
            self._retry_of,
            self._base_url,
            request.wire_format.provider_name,
            len(request.body),
            self._response_size,
            self._unreadable_reason,
            extra_checks,
            self._replay,
            self._context,
            self._response_body,
            stream_end=self._stream_end,
        )

    def _defer_stream(self, is_aborted: bool) -> None:
        self._parse_buffer()
        if self._deferred_chunks is not None and self._parser is not None and self._first_token_seconds is not None:
            self._response_body = b"".join(self._deferred_chunks)
            self._stream_end = "aborted" if is_aborted else "complete"

    def _build_reply(self, is_interrupted: bool) -> Reply:
        self._parse_buffer()
        self._parse_deferred_chunks()
        if self._parser is None:
            return EMPTY_REPLY
        reply, self._unreadable_reason = finish_parsing(self._parser, at_end=not is_interrupted)
        # A truncated body does not parse, which must not be reported as an error of the provider.
        is_truncated = is_interrupted and not reply.finished and isinstance(self._parser, BufferedResponseParser)
        return EMPTY_REPLY if is_truncated else reply

    def _get_outcome(self, reply: Reply, transport_error: str | None, aborted: bool) -> tuple[Status, str | None]:
        error = f"http_{self._http_status}" if self._http_status >= 300 else reply.error or transport_error
        if error:
            return "error", error
        return ("ok", None) if self._unreadable_reason else classify_reply(reply, is_aborted=aborted)

    def _parse_buffer(self) -> None:
        data = b"".join(self._chunk_buffer)
        self._chunk_buffer.clear()
        if self._parser is None or not data:
            return
        self._last_chunk_time = perf_counter()
        try:
            data = self._decompress(data) if self._decompress else data
        except Exception:  # Each compression library has its own exception types.
            self._stop_parsing("the reply could not be decompressed")
            return
        self._response_size += len(data)
        if self._response_size > MAX_RESPONSE_BYTES:
            self._stop_parsing(f"the reply exceeds the limit of {MAX_RESPONSE_BYTES >> 20} MB")
        elif self._deferred_chunks is None:
            self._feed_parser(data)
        else:
            self._deferred_chunks.append(data)
            if self._response_size > _MAX_DEFERRED_BYTES:
                self._parse_deferred_chunks()
            elif self._first_token_seconds is None:
                self._parsed_chunk_count += 1
                self._feed_parser(data)

    def _parse_deferred_chunks(self) -> None:
        chunks, self._deferred_chunks = self._deferred_chunks, None
        if chunks:
            self._feed_parser(b"".join(chunks[self._parsed_chunk_count :]))

    def _feed_parser(self, data: bytes) -> None:
        if (parser := self._parser) is None:
            return
        try:
            parser.feed(data)
        except Exception as error:
            self._telemetry.record_internal_error("wire", error)
            self._stop_parsing(UNREADABLE_REASON)
            return
        if self._first_token_seconds is None and parser.started:
            self._first_token_seconds = self._last_chunk_time - self._start_time
            self._parse_threshold = _CHUNKS_PER_PARSE

    def _stop_parsing(self, reason: str) -> None:
        self._parser, self._unreadable_reason = None, reason

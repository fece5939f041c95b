"""Joins the spans and log records of a trace, which arrive in any order, so that each model call is submitted once."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from llmguard.ingest import calls, scope
from llmguard.ingest.content import DETAILS_EVENT
from llmguard.ingest.messages import encode_schema
from llmguard.ingest.otlp import Event, LogRecord, Span
from llmguard.pipeline.calls import CompletedCall
from llmguard.providers.message_request import MessageRequest
from llmguard.records import Source, Usage
from llmguard.runtime import Monitor
from llmguard.telemetry import catalog

JOIN_TIMEOUT_SECONDS = 8.0  # SDKs export every 5 seconds.
_TRACE_TIMEOUT_SECONDS = 900  # A request's log records precede its span by the duration of the call.
_MAX_TRACE_BYTES = 16 * 2**20
_MAX_PENDING_BYTES = 16 * 2**20
_ENTRY_BYTES = 600  # The overhead of a trace, a span or a log record.
_CALL_BYTES = 3000
_MAX_DEPTH = 200
_MAX_SOURCE_SPANS = 32
_MAX_SIGNATURES = 16
_CLOCK_TOLERANCE_NS = 5_000_000  # JavaScript SDKs round the start of a span to a millisecond.
_DIGESTS_PER_GENERATION = 100_000


class _Node(Struct, gc=False):
    """What is retained of a span of any kind."""

    parent_id: bytes
    values: scope.ScopeValues


class _Evidence(Struct, frozen=True):
    end_ns: int
    sources: tuple[Source, ...]
    is_tool_result: bool


class _Signature(Struct, frozen=True):
    """Identifies a submitted call to a second instrumentation whose span is not nested in the first one's."""

    scope_name: str
    start_ns: int
    end_ns: int
    usage: tuple[int | None, int | None]

    def matches(self, other: "_Signature") -> bool:
        is_nested = (self.start_ns - other.start_ns) * (self.end_ns - other.end_ns) <= 0
        return is_nested and self.scope_name != other.scope_name and self.usage == other.usage != (None, None)


class _Trace(Struct):
    updated_at: float
    size: int = 0
    nodes: dict[bytes, _Node] = {}
    parent_ids: set[bytes] = set()
    logs: dict[bytes, dict[bytes, Event]] = {}  # By span id, and then by encoding, which removes duplicates.
    evidence: list[_Evidence] = []
    tool_executions: list[scope.ToolExecution] = []
    counted_until_ns: int = 0  # The submitted calls have counted the tools that ended by this time.
    pending: dict[bytes, "_PendingCall"] = {}
    submitted_ids: set[bytes] = set()
    wrapper_ids: set[bytes] = set()  # The ancestors of submitted calls, including one that has not arrived.
    signatures: list[_Signature] = []


class _PendingCall(Struct):
    span: Span  # Its attributes are retained only while log records could add content.
    call: CompletedCall
    resource_values: scope.ScopeValues
    deadline: float
    size: int
    awaits_logs: bool


class RecentDigests:
    """The spans that were accepted lately. A span that started before `horizon` may have been forgotten."""

    def __init__(self, now: float) -> None:
        self.horizon = self._generation_start = now
        self._current: set[bytes] = set()
        self._previous: set[bytes] = set()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._current or digest in self._previous

    def add(self, digest: bytes, now: float) -> None:
        if len(self._current) >= _DIGESTS_PER_GENERATION:
            self._previous, self._current = self._current, set()
            self.horizon, self._generation_start = self._generation_start, now
        self._current.add(digest)


class CallAssembler:
    """Holds a call until its ancestors and its content have arrived, or for `JOIN_TIMEOUT_SECONDS`. Not thread-safe.

    A held call is in the pipeline's journal, so it survives the process.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._traces: OrderedDict[bytes, _Trace] = OrderedDict()  # Least recently updated first.
        self._pending: OrderedDict[tuple[bytes, bytes], _PendingCall] = OrderedDict()  # Earliest deadline first.
        self._trace_bytes = self._pending_bytes = 0
        self._digests = RecentDigests(monitor.clock())

    def add_spans(self, spans: Sequence[Span]) -> None:
        """Add spans with valid ids. Raise StoreError, and add none, if the store is needed to detect duplicates."""
        now, telemetry = self._monitor.clock(), self._monitor.telemetry
        model_flags = [calls.is_model_span(span) for span in spans]
        stored_ids = self._find_stored_ids([span for span, flag in zip(spans, model_flags, strict=True) if flag], now)
        new_calls = []
        for span, is_model_span in zip(spans, model_flags, strict=True):
            with telemetry.capture_internal_errors("ingest"):
                trace = self._touch_trace(span.trace_id, now)
                self._add_node(trace, span, is_model_span)
                if not is_model_span:
                    continue
                digest = calls.compute_span_digest(span)
                if digest in self._digests or (stored_ids and calls.build_call_id(span, now) in stored_ids):
                    if digest not in self._digests:
                        _mark_submitted(trace, span.span_id)
                    self._count_span("duplicate")
                else:
                    new_calls.append(self._hold_call(trace, span, now))
                    self._digests.add(digest, now)
        if other_count := model_flags.count(False):
            self._count_span("other", other_count)
        self._submit_ready_calls([span.trace_id for span in spans], new_calls)

    def add_logs(self, records: Sequence[LogRecord]) -> None:
        now, updated = self._monitor.clock(), {}
        records = [record for record in records if record.trace_id and record.span_id]
        for record in records:
            trace = self._touch_trace(record.trace_id, now)
            pending = trace.pending.get(record.span_id)
            if pending.awaits_logs if pending else record.span_id not in trace.nodes:
                encoded = msgspec.json.encode(record.event)
                events = trace.logs.setdefault(record.span_id, {})
                if encoded not in events:
                    events[encoded] = record.event
                    self._resize_trace(trace, _ENTRY_BYTES + 3 * len(encoded))
                if pending:
                    updated[record.trace_id, record.span_id] = pending
        for pending in updated.values():
            with self._monitor.telemetry.capture_internal_errors("ingest"):
                call, pending.awaits_logs = _build_call(self._traces[pending.span.trace_id], pending.span, now)
                pending.call = replace(call, id=pending.call.id, timestamp=pending.call.timestamp)
        self._submit_ready_calls([record.trace_id for record in records], list(updated.values()))

    def submit_expired_calls(self, *, force: bool = False) -> None:
        """Submit the calls whose timeout has passed, or with `force` all, and enforce the memory limits."""
        now = self._monitor.clock()
        while self._pending:
            pending = next(iter(self._pending.values()))
            if not force and pending.deadline > now and self._pending_bytes <= _MAX_PENDING_BYTES:
                break
            self._submit_call(pending)
        while self._traces:
            trace_id, trace = next(iter(self._traces.items()))
            if trace.updated_at + _TRACE_TIMEOUT_SECONDS > now and self._trace_bytes <= _MAX_TRACE_BYTES:
                break
            while trace.pending:
                self._submit_call(next(iter(trace.pending.values())))
            self._trace_bytes -= self._traces.pop(trace_id).size

    def _find_stored_ids(self, spans: list[Span], now: float) -> set[str]:
        horizon_ns = self._digests.horizon * 1e9
        old_spans = [span for span in spans if span.start_ns < horizon_ns]
        ids = [
            calls.build_call_id(span, now) for span in old_spans if calls.compute_span_digest(span) not in self._digests
        ]
        return self._monitor.start().find_stored_ids(ids, self._monitor.settings) if ids else set()

    def _touch_trace(self, trace_id: bytes, now: float) -> _Trace:
        trace = self._traces.get(trace_id)
        if trace is None:
            trace = self._traces[trace_id] = _Trace(now)
            self._resize_trace(trace, 2 * _ENTRY_BYTES)
        trace.updated_at = now
        self._traces.move_to_end(trace_id)
        return trace

    def _resize_trace(self, trace: _Trace, size_change: int) -> None:
        trace.size += size_change
        self._trace_bytes += size_change

    def _add_node(self, trace: _Trace, span: Span, is_model_span: bool) -> None:
        if span.span_id in trace.nodes:
            return
        values = scope.read_span_values(span)
        trace.nodes[span.span_id] = _Node(span.parent_id, values)
        trace.parent_ids.add(span.parent_id)
        size = _ENTRY_BYTES + sum(map(len, values.values()))
        if span.span_id in trace.wrapper_ids:
            trace.wrapper_ids.update(_iter_ancestor_ids(trace, span.span_id))
        if not is_model_span:
            if execution := scope.read_tool_execution(span):
                trace.tool_executions.append(execution)
                size += _ENTRY_BYTES
            tool_result = scope.read_tool_result(span)
            if sources := (tool_result,) if tool_result else scope.read_documents(span):
                trace.evidence.append(_Evidence(span.end_ns, sources, tool_result is not None))
                size += sum(len(source.text) for source in sources)
        self._resize_trace(trace, size)

    def _hold_call(self, trace: _Trace, span: Span, now: float) -> _PendingCall:
        call, awaits_logs = _build_call(trace, span, now)
        size = _CALL_BYTES + (call.request_size + call.response_size) * (2 if awaits_logs else 1)
        resource_values = scope.read_scope_values(span.resource)
        span = span if awaits_logs else replace(span, attributes={}, events=[], resource={})
        pending = _PendingCall(span, call, resource_values, now + JOIN_TIMEOUT_SECONDS, size, awaits_logs)
        trace.pending[span.span_id] = self._pending[span.trace_id, span.span_id] = pending
        self._pending_bytes += size
        return pending

    def _submit_ready_calls(self, trace_ids: list[bytes], changed_calls: list[_PendingCall]) -> None:
        for trace_id in dict.fromkeys(trace_ids):
            trace = self._traces[trace_id]
            for span_id, pending in sorted(trace.pending.items(), key=lambda item: item[1].span.start_ns):
                has_ancestors = all(parent_id in trace.nodes for parent_id in _iter_ancestor_ids(trace, span_id))
                if has_ancestors and not pending.awaits_logs:
                    self._submit_call(pending)
        for pending in changed_calls:
            trace = self._traces[pending.span.trace_id]
            if pending.span.span_id in trace.pending and not _is_reported_elsewhere(trace, pending):
                self._monitor.start().register_open_call(_add_scope(trace, pending), self._monitor.settings)
        self.submit_expired_calls()

    def _submit_call(self, pending: _PendingCall) -> None:
        """Submit the call of `pending`, unless another span reports it. Do nothing if it is no longer held."""
        span = pending.span
        if self._pending.pop((span.trace_id, span.span_id), None) is None:
            return
        trace = self._traces[span.trace_id]
        del trace.pending[span.span_id]
        self._pending_bytes -= pending.size
        for encoded in trace.logs.pop(span.span_id, ()):
            self._resize_trace(trace, -_ENTRY_BYTES - 3 * len(encoded))
        with self._monitor.telemetry.capture_internal_errors("ingest"):
            usage = pending.call.reply.usage
            signature = _Signature(span.scope_name, span.start_ns, span.end_ns, (usage.input, usage.output))
            if _is_reported_elsewhere(trace, pending) or any(map(signature.matches, trace.signatures)):
                self._monitor.start().discard_open_call(pending.call.id)
                self._count_span("duplicate")
                return
            _mark_submitted(trace, span.span_id)
            trace.signatures[:] = [*trace.signatures[-_MAX_SIGNATURES:], signature]
            self._monitor.submit_call(_add_scope(trace, pending))
            trace.counted_until_ns = max(trace.counted_until_ns, span.start_ns + _CLOCK_TOLERANCE_NS)
            self._count_span("call")

    def _count_span(self, outcome: str, count: int = 1) -> None:
        self._monitor.telemetry.increment(catalog.INGESTED_SPANS, outcome, amount=count)


def _build_call(trace: _Trace, span: Span, now: float) -> tuple[CompletedCall, bool]:
    """Return the call, and whether log records may still bring its content."""
    events = list(trace.logs.get(span.span_id, {}).values())
    call = calls.build_call(span, events, now)
    if call.status != "ok" or any(event.name == DETAILS_EVENT for event in events):
        return call, False
    can_have_logs = "openinference.span.kind" not in span.attributes and "ai.operationId" not in span.attributes
    # Nothing tells how many per-message records there are, so a call that has some waits for the whole timeout.
    return call, can_have_logs and (call.missing_content_reason is not None or bool(events))


def _mark_submitted(trace: _Trace, span_id: bytes) -> None:
    trace.submitted_ids.add(span_id)
    trace.wrapper_ids.update(_iter_ancestor_ids(trace, span_id))


def _iter_ancestor_ids(trace: _Trace, span_id: bytes) -> Iterator[bytes]:
    """Yield from the parent upwards. The last id is that of the root, or of a span that has not arrived."""
    node = trace.nodes.get(span_id)
    for _ in range(_MAX_DEPTH):
        if node is None or node.parent_id in (b"", span_id):
            return
        yield node.parent_id
        node = trace.nodes.get(node.parent_id)


def _is_reported_elsewhere(trace: _Trace, pending: _PendingCall) -> bool:
    """Of nested model spans the innermost counts, unless an outer one was submitted or alone has the content."""
    span_id = pending.span.span_id
    ancestor_ids = list(_iter_ancestor_ids(trace, span_id))
    if span_id in trace.wrapper_ids or not trace.submitted_ids.isdisjoint(ancestor_ids):
        return True
    outer_calls = (trace.pending[parent_id].call for parent_id in ancestor_ids if parent_id in trace.pending)
    if any(_has_only_content(outer, pending.call) for outer in outer_calls):
        return True
    if span_id not in trace.parent_ids:
        return False
    inner_calls = (other.call for key, other in trace.pending.items() if span_id in _iter_ancestor_ids(trace, key))
    return any(not _has_only_content(pending.call, inner) for inner in inner_calls)


def _has_only_content(outer: CompletedCall, inner: CompletedCall) -> bool:
    """Return whether both report the same call, and only `outer` has its content."""
    outer_usage, inner_usage = outer.reply.usage, inner.reply.usage
    is_same_call = inner.status == "ok" and (inner_usage == Usage() or inner_usage.output == outer_usage.output)
    return is_same_call and inner.missing_content_reason is not None and outer.missing_content_reason is None


def _add_scope(trace: _Trace, pending: _PendingCall) -> CompletedCall:
    """Return the call with the nearest value of each scope attribute, and the sources that preceded it."""
    span, call = pending.span, pending.call
    values = dict(pending.resource_values)
    for span_id in reversed([span.span_id, *_iter_ancestor_ids(trace, span.span_id)]):
        if node := trace.nodes.get(span_id):
            values |= node.values
    request = call.request
    if "schema" in values and isinstance(request, MessageRequest) and request.expects_json and not request.schema:
        request = replace(request, schema=encode_schema(values["schema"]))
    sources = () if call.missing_content_reason else _select_sources(trace, span, call)
    executions = [item for item in trace.tool_executions if item.end_ns <= span.start_ns + _CLOCK_TOLERANCE_NS]
    if isinstance(request, MessageRequest) and any(item.result.is_error for item in executions):
        messages = scope.flag_tool_errors(request.prompt.messages, executions)
        request = replace(request, prompt=replace(request.prompt, messages=messages))
    # With several instrumentations, one execution has several spans.
    new_executions = {item.call_id or item.end_ns: item for item in executions if item.end_ns > trace.counted_until_ns}
    # A span that is a whole trace tells nothing about its run, so its call is chained by its history.
    run_id = span.trace_id.hex() if span.parent_id or span.has_remote_parent or len(trace.nodes) > 1 else None
    return replace(
        call,
        request=request,
        scope=scope.build_scope(values, run_id, sources),
        tool_results=() if request.prompt.messages else tuple(item.result for item in new_executions.values()),
    )


def _select_sources(trace: _Trace, span: Span, call: CompletedCall) -> tuple[Source, ...]:
    earlier = [item for item in trace.evidence if item.end_ns <= span.start_ns + _CLOCK_TOLERANCE_NS]
    # The pipeline finds the tool results that are in the prompt, and those are what the model saw.
    tool_messages = [message for message in call.request.prompt.messages if message.role == "tool"] if earlier else []
    known = {value for message in tool_messages for value in (message.text, message.tool_call_id) if value}
    sources = (
        Source(source.text) if item.is_tool_result else source
        for item in sorted(earlier, key=lambda item: item.end_ns)[-_MAX_SOURCE_SPANS:]
        for source in item.sources
        if not item.is_tool_result or known.isdisjoint((source.text, source.id))
    )
    return tuple(dict.fromkeys(sources))

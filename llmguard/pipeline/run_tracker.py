"""Assign each call to a run, and keep the totals of the runs that are open in this process.

A run is a `watch` block, a trace, or a chain of calls in which each continues the history of the one before. If a chain
began in another process, its calls get a provisional run here, and `run_writer` joins them to the rest in the store.
"""

import contextvars
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

from msgspec import Struct

from llmguard import checks
from llmguard._utils.fork import register_after_fork
from llmguard._utils.imports import get_loaded_module
from llmguard._utils.threads import create_native_lock
from llmguard.pipeline import run_keys
from llmguard.pipeline.calls import CallAnalysis, CompletedCall, RunStep
from llmguard.pipeline.run_texts import RunTexts
from llmguard.pipeline.scope import Watch, current_watch
from llmguard.providers import OPENAI_RESPONSES, ModelRequest
from llmguard.records import KEY_DETAIL_BITS, Choice, Message, ToolCall, ToolResult, find_last_turn

MAX_RUNS = 2048
MAX_LINKS = 4096  # The store finds the parent of a call whose link has been evicted.
_MAX_LINKS_PER_KEY = 512
# A reply that this many prompts quote and that no call of this process gave is a few-shot example.
_MAX_MISSES = 32
_MAX_OPEN_BLOCKS = 512
_MAX_UNLOCATED_CALLS = 50_000
_UNKNOWN_TOOL = "unknown"
_NO_TOTALS = checks.RunTotals()

K = TypeVar("K")
V = TypeVar("V")


class _Run(Struct, gc=False):
    id: str
    started_at: float
    totals: checks.RunTotals = _NO_TOTALS
    unchecked_totals: checks.RunTotals | None = None  # The totals before the latest calls, if those had no reply.
    call_count: int = 0  # Unlike `totals.steps`, it includes retries and excludes the steps of other processes.
    last_call_id: str | None = None
    last_tool_names: dict[str | None, str] | None = None  # By the ids of the latest reply's tool calls.
    last_results_hash: int | None = None
    last_message_count: int | None = None
    is_provisional: bool = False


class _Link(Struct, gc=False):
    """A reply that a later call may continue."""

    key: int
    run: _Run
    at: float
    is_continued: bool = False


class RunTracker:
    """Thread-safe. Calls are located in the order in which they finished, whichever thread asks first."""

    def __init__(self) -> None:
        self._reset()
        register_after_fork(self._reset)

    def add_call(self, analysis: CallAnalysis) -> None:
        self._unlocated.append(weakref.ref(analysis))

    def locate_call(self, analysis: CallAnalysis) -> None:
        with self._lock:
            while analysis.run_step is None:
                earliest = self._unlocated.popleft()() if self._unlocated else analysis
                if earliest is not None and earliest.run_step is None:
                    call = earliest.get_call()
                    assert call is not None  # `finalize` clears it only after `run_step` is set.
                    earliest.run_step = self._build_step(call, earliest)

    def _reset(self) -> None:
        self._lock = create_native_lock()
        self._unlocated: deque[weakref.ref[CallAnalysis]] = deque(maxlen=_MAX_UNLOCATED_CALLS)
        self._runs: OrderedDict[str, _Run] = OrderedDict()  # By run id, and by the id of a call that may be retried.
        self._links: OrderedDict[int, list[_Link]] = OrderedDict()  # By key without its detail bits, oldest first.
        self._link_count = 0
        self._miss_counts: OrderedDict[int, int] = OrderedDict()
        self._texts = RunTexts()

    def _build_step(self, call: CompletedCall, analysis: CallAnalysis) -> RunStep:
        request, choice = call.request, analysis.choice
        run_id, parent_key = call.scope.run_id or _get_trace_id(call.context), None
        watch = call.context.get(current_watch) if call.context else None
        if run_id is not None:
            run = self._runs.get(run_id) or _Run(run_id, call.timestamp)
        elif call.retry_of and call.retry_of in self._runs:
            run = self._runs[call.retry_of]
        else:
            run, parent_key = self._find_chain(call, choice, analysis.settings.session_idle_seconds)
        before, parent_id = run.totals, run.last_call_id if run.is_provisional else None
        has_tool_results = request.has_tool_results
        if has_tool_results and watch is None and not call.retry_of:  # Other processes may have made some steps.
            before = before._replace(steps=_count_earlier_steps(run, request.prompt.messages))
        tool_results = _list_new_results(run, call) if has_tool_results else call.tool_results
        _advance_run(run, before, call, choice.tool_calls, analysis.compute_cost())
        before = run.unchecked_totals or before
        run.unchecked_totals = None if call.status == "ok" else before
        history_key = response_key = None
        if watch is not None and watch.get_outermost().has_ended(run.id, run.call_count):
            self._runs.pop(run.id, None)
        elif run_id is not None:
            _put_bounded(self._runs, run_id, run)
        elif call.status != "error":
            history_key, response_key = self._add_links(run, call, choice)
            if analysis.settings.get_workflow(call.scope.workflow).on_fail == "retry":
                _put_bounded(self._runs, call.id, run)
        earlier_texts: tuple[str, ...] = ()
        if request.tools and call.status == "ok":
            texts_key = call.scope.session_id or run.id, call.scope.user_id
            earlier_texts = self._texts.get_texts(texts_key) if choice.tool_calls else ()
            self._texts.add_call(texts_key, request.prompt.messages, choice.answer)
        keys = history_key, response_key, parent_key, parent_id
        return RunStep(run.id, before, run.totals, tool_results, *keys, run.call_count, earlier_texts)

    def _find_chain(self, call: CompletedCall, choice: Choice, max_idle_seconds: float) -> tuple[_Run, int | None]:
        """Return the run that `call` continues or begins, and its parent's key if only the store can find that."""
        request, messages = call.request, call.request.prompt.messages
        if request.previous_response_id:
            key: int | None = run_keys.compute_digest(request.previous_response_id)
        else:
            key = run_keys.compute_parent_key(messages, call.scope)
        default_id = call.trace_id or call.id
        if key is None:
            run_id = run_keys.derive_run_id(choice.tool_calls) if choice.tool_calls else None
            if run_id is None or run_id in self._runs:  # A cache or a mock can repeat a tool call's id.
                return _Run(default_id, call.timestamp), None
            return _put_bounded(self._runs, run_id, _Run(run_id, call.timestamp)), None
        has_results = bool(_list_trailing_results(messages))
        if link := self._find_link(key, call.timestamp - max_idle_seconds, has_results):
            link.is_continued = link.is_continued or call.status == "ok"
            return link.run, None
        if run_id := None if request.previous_response_id else run_keys.derive_loop_run_id(messages):
            return _put_bounded(self._runs, run_id, self._runs.get(run_id) or _Run(run_id, call.timestamp)), None
        miss_count = _put_bounded(self._miss_counts, key, self._miss_counts.get(key, 0) + 1)
        if miss_count > _MAX_MISSES and key >> KEY_DETAIL_BITS not in self._links:
            return _Run(default_id, call.timestamp), None
        return _Run(default_id, call.timestamp, is_provisional=True), key

    def _find_link(self, key: int, min_timestamp: float, has_results: bool) -> _Link | None:
        """Each reply is continued once, so equal conversations stay apart. Only tool results can be sent again."""
        links = [link for link in self._links.get(key >> KEY_DETAIL_BITS, ()) if link.at >= min_timestamp]
        candidates = [link for link in reversed(links) if has_results or not link.is_continued]
        return max(candidates, key=lambda link: (not link.is_continued, link.key == key), default=None)

    def _add_links(self, run: _Run, call: CompletedCall, choice: Choice) -> tuple[int | None, int | None]:
        history_key = response_key = None
        if choice.text or choice.tool_calls or choice.refusal:
            history_key = run_keys.compute_reply_key(call.request.prompt.messages, choice, call.scope)
            self._add_link(_Link(history_key, run, call.timestamp + call.latency_seconds))
        if call.reply.id and _is_responses_call(call.request, call.reply.id):
            response_key = run_keys.compute_digest(call.reply.id)
            self._add_link(_Link(response_key, run, call.timestamp + call.latency_seconds))
        return history_key, response_key

    def _add_link(self, link: _Link) -> None:
        index = link.key >> KEY_DETAIL_BITS
        links = self._links[index] = self._links.pop(index, [])
        links.append(link)
        if len(links) > _MAX_LINKS_PER_KEY:
            del links[0]
        else:
            self._link_count += 1
        if self._link_count > MAX_LINKS:
            self._link_count -= len(self._links.popitem(last=False)[1])


class OpenBlocks:
    """The `watch` blocks whose runs the store is to finish when they exit. Any thread may call `pop_final_call_ids`."""

    def __init__(self) -> None:
        self._blocks: dict[str, tuple[weakref.ref[Watch], int, str]] = {}

    def add_call(self, call: CompletedCall, step: RunStep) -> None:
        watch = call.context.get(current_watch) if call.context else None
        if watch is not None:
            self._blocks[step.run_id] = (weakref.ref(watch.get_outermost()), step.call_count, call.id)
            if len(self._blocks) > _MAX_OPEN_BLOCKS:
                self._blocks.pop(next(iter(self._blocks.copy())), None)  # Its run ends by the idle timeout.

    def pop_final_call_ids(self) -> list[str]:
        """Remove the blocks that can have no further call, and return the id of the last call of each."""
        call_ids = []
        for run_id, (reference, call_count, call_id) in self._blocks.copy().items():
            watch = reference()
            if watch is None or watch.has_ended(run_id, call_count):
                self._blocks.pop(run_id, None)
                call_ids.append(call_id)
        return call_ids


def _advance_run(
    run: _Run, before: checks.RunTotals, call: CompletedCall, tool_calls: Sequence[ToolCall], cost_usd: float | None
) -> None:
    run.started_at = min(run.started_at, call.timestamp)
    seconds = max(before.seconds, call.timestamp + call.latency_seconds - run.started_at)
    step_count = before.steps if call.retry_of and before.steps else before.steps + 1
    run.totals = checks.RunTotals(step_count, before.cost_usd + (cost_usd or 0.0), seconds)
    run.call_count += 1
    run.last_call_id = call.id
    if tool_calls:
        run.last_tool_names = {tool_call.id: tool_call.name for tool_call in tool_calls}


def _count_earlier_steps(run: _Run, messages: Sequence[Message]) -> int:
    is_next_step = find_last_turn(messages, len(messages))[0] == run.last_message_count
    run.last_message_count = len(messages)
    return run.totals.steps if is_next_step else max(run.totals.steps, run_keys.count_loop_steps(messages))


def _list_new_results(run: _Run, call: CompletedCall) -> tuple[ToolResult, ...]:
    """Return the tool results that `call` is the first to deliver. A request that failed is usually sent again."""
    request, messages = call.request, call.request.prompt.messages
    tail = _list_trailing_results(messages)
    results_hash = hash((len(messages), request.previous_response_id, *tail))
    if not tail or call.status == "error" or results_hash == run.last_results_hash:
        return ()
    run.last_results_hash = results_hash
    results, known_names = checks.list_new_tool_results(request), run.last_tool_names or {}
    call_ids = [message.tool_call_id for message in tail] if len(tail) == len(results) else [None] * len(results)
    return tuple(
        # With `previous_response_id`, only the previous reply names the tool.
        ToolResult(known_names[call_id], result.is_error)
        if result.name == _UNKNOWN_TOOL and call_id and call_id in known_names
        else result
        for result, call_id in zip(results, call_ids, strict=True)
    )


def _list_trailing_results(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages[find_last_turn(messages, len(messages))[1] :] if message.role == "tool"]


def _is_responses_call(request: ModelRequest, response_id: str) -> bool:
    """Only the Responses API continues a reply by its id."""
    return getattr(request, "wire_format", None) is OPENAI_RESPONSES or response_id.startswith("resp")


def _get_trace_id(context: contextvars.Context | None) -> str | None:
    """Return the id of the trace that is current in `context`, unless that trace is only the model call itself."""
    if not context or "opentelemetry.trace" not in sys.modules or (trace := _get_trace_module()) is None:
        return None
    span = context.copy().run(trace.get_current_span)  # Two threads cannot enter one Context.
    trace_id = span.get_span_context().trace_id
    if not trace_id or (getattr(span, "kind", None) == trace.SpanKind.CLIENT and getattr(span, "parent", 0) is None):
        return None
    return f"{trace_id:032x}"


@cache
def _get_trace_module() -> Any:
    return get_loaded_module("opentelemetry.trace")


def _put_bounded(entries: OrderedDict[K, V], key: K, value: V) -> V:
    entries[key] = value
    entries.move_to_end(key)
    if len(entries) > MAX_RUNS:
        entries.popitem(last=False)
    return value

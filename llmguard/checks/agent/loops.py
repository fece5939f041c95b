"""The `tool_loop` check.

Fails the reply that starts a third round of the same tool call, or of a cycle of up to 6 calls, after two rounds gave
the same results. A transient error (a timeout, 429 or 503) is allowed three rounds. A result such as "pending" from a
tool whose name suggests polling, and a tool that waits, scrolls or presses a key, is allowed four. Request ids in short
results are ignored. A changed result or a new user message resets the count. Calls of a `think` tool are skipped. A
loop through `previous_response_id` is not visible.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from llmguard._utils.strings import compile_lazily
from llmguard.checks.agent.actions import get_command, parse_arguments
from llmguard.checks.agent.history import Step, StepMatcher, is_summary
from llmguard.records import Message, ToolCall

MAX_CYCLE_LENGTH = 6
# The number of identical cycles after which the start of one more is a loop.
MAX_REPEATS = 2
MAX_RETRIES = 3  # The result is a transient error.
MAX_POLLS = 4  # The result is a job in progress, or the call is meant to be repeated, as scrolling is.
MAX_STATUS_LENGTH = 300

_reasoning_tool = compile_lazily(
    r"(?i)(?:^|_)(?:(?:sequential_?)?think(?:ing)?|reason(?:ing)?|reflect|scratchpad)(?:_tool)?$"
)
_repeatable_action = compile_lazily(r"(?i)(?<![a-z])(?:wait|sleep|poll|scroll|press|key|next|screenshot)(?![a-z])")
_progress_status = compile_lazily(
    r"(?i)running|queued|processing|in.progress|waiting|not (?:yet )?(?:ready|done|finished)|provisioning|starting"
)
# "Pending" is also the lasting state of a record such as an order, so it is progress only for a tool that polls.
_polling_tool = compile_lazily(r"(?i)status|state|check|job|task|result|progress|operation|run|build|deploy|export")
_transient_error = compile_lazily(r"(?i)time[d ]*out|try again|retry|rate.?limit|too many|temporar|\b(?:429|50[234])\b")
_request_id = compile_lazily(r"(?i)(?:request|trace|correlation)[ _-]?id\W{1,4}[\w-]+")
_time_value = compile_lazily(r"(?i)\d{4}-\d\d-\d\d[t ][\d:.]+|\b(?:in|after) [\d.]+ ?m?s\b")


class _Execution(NamedTuple):
    key: tuple[str, bytes]
    result: object
    step: Step


def build_call_key(call: ToolCall) -> tuple[str, bytes]:
    """Return a value that is equal for calls that differ only in key order, whitespace and escapes."""
    try:
        return call.name, msgspec.json.encode(parse_arguments(call), order="sorted")
    except (ValueError, RecursionError):
        return call.name, call.arguments.encode(errors="replace")


def may_continue_loop(messages: Sequence[Message], calls: Sequence[ToolCall]) -> bool:
    """Return whether one of `calls` occurs `MAX_REPEATS` times among the latest calls. This is a cheap prefilter."""
    recent_calls: list[ToolCall] = []
    for message in reversed(messages):
        recent_calls += message.tool_calls
        if len(recent_calls) >= 2 * MAX_CYCLE_LENGTH * MAX_REPEATS:
            break
    names = {call.name for call in calls}
    recent_keys = [build_call_key(call) for call in recent_calls if call.name in names]
    return any(recent_keys.count(build_call_key(call)) >= MAX_REPEATS for call in calls)


class LoopDetector:
    """Follows a conversation, and reports each loop on the reply that first continues it too far."""

    def __init__(self, is_partial: bool) -> None:
        self._is_partial = is_partial
        self._matcher = StepMatcher()
        self._previous_role = ""
        self._completed_steps: list[Step] = []
        self._reset()

    def _reset(self) -> None:
        self._executions: deque[_Execution] = deque(maxlen=MAX_CYCLE_LENGTH)
        # By cycle length, the number of consecutive executions that equal the one a cycle earlier.
        self._match_counts = [0] * (MAX_CYCLE_LENGTH + 1)
        self._reported_keys: set[tuple[str, bytes]] = set()

    def add_message(self, message: Message) -> str | None:
        """Add the next message. Return the reason if it is a reply that shows a new loop."""
        previous_role, self._previous_role = self._previous_role, message.role
        if step := self._matcher.add_message(message):
            self._completed_steps.append(step)
            return None
        # Parallel calls can complete in any order.
        for step in sorted(self._completed_steps, key=lambda step: (step.reply_index, build_call_key(step.call))):
            self._add_step(step)
        self._completed_steps = []
        # A user can ask for the same thing again. Text that directly follows a tool's result is the application's.
        if message.role == "user" and previous_role != "tool":
            self._reset()
        return next(filter(None, map(self._check_call, message.tool_calls)), None)

    def _add_step(self, step: Step) -> None:
        assert step.result is not None
        if _reasoning_tool().search(step.call.name):
            return
        text = step.result.text.strip()
        is_unknown = not step.call.name or is_summary(step.result) or (self._is_partial and not text)
        if len(text) <= MAX_STATUS_LENGTH and (step.is_lookup or step.has_failed):
            text = _request_id().sub("", text)
            text = _time_value().sub("", text) if step.has_failed else text
        execution = _Execution(build_call_key(step.call), object() if is_unknown else text, step)
        for length, earlier in enumerate(reversed(self._executions), 1):
            self._match_counts[length] = self._match_counts[length] + 1 if earlier[:2] == execution[:2] else 0
        self._executions.append(execution)
        if not any(self._match_counts):
            self._reported_keys.clear()

    def _check_call(self, call: ToolCall) -> str | None:
        if not any(self._match_counts) or (key := build_call_key(call)) in self._reported_keys:
            return None
        executions = list(self._executions)
        for length in range(1, len(executions) + 1):
            cycle, repeat_count = executions[-length:], self._match_counts[length] // length + 1
            if cycle[0].key == key and repeat_count >= max(_get_repeat_limit(each.step) for each in cycle):
                self._reported_keys.update(each.key for each in cycle)
                subject = "the same call" if length == 1 else f"a cycle of {length} calls"
                return f"{subject} is repeated after it gave the same results {repeat_count} times in a row"
        return None


def _get_repeat_limit(step: Step) -> int:
    text = step.result.text if step.result else ""
    if step.has_failed:
        return MAX_RETRIES if _transient_error().search(text[:MAX_STATUS_LENGTH]) else MAX_REPEATS
    is_in_progress = len(text) <= MAX_STATUS_LENGTH and (
        _progress_status().search(text) or ("pending" in text.lower() and _polling_tool().search(step.call.name))
    )
    is_repeatable = _repeatable_action().search(f"{step.call.name} {get_command(step.call)[:20]}")
    return MAX_POLLS if is_in_progress or is_repeatable else MAX_REPEATS

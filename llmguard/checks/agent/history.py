"""Pairs the tool calls of a conversation with their results, and recognizes turns that were removed from it."""

from collections import deque
from collections.abc import Iterable
from functools import cached_property

from llmguard._utils.strings import compile_lazily
from llmguard.checks.agent.actions import Action, describe_action, is_lookup
from llmguard.checks.agent.tool_errors import is_tool_error
from llmguard.records import Message, ToolCall

MAX_PLACEHOLDER_LENGTH = 200
MAX_MARKER_OFFSET = 400

_REMOVED = (
    r"(?:omitted|truncated|trimmed|removed|cleared|dropped|elided|pruned|hidden|summari[sz]ed|compacted|condensed)"
)
_HISTORY = r"(?:conversation|chat|messages?|turns?|history|context|discussion|steps?|session|dialog(?:ue)?)"
_EARLIER = r"(?:earlier|previous|prior|older|preceding|past)"
# An instruction or an answer can mention a summary too, so the mention must introduce one, as a heading does.
_summary_marker = compile_lazily(
    rf"(?:summary of (?:the |our |this |your )?(?:{_EARLIER} )?(?:part of the )?{_HISTORY}|{_HISTORY}[ _]summary"
    rf"|(?:conversation|summary) so far|{_EARLIER} {_HISTORY}(?= ?[:(]))[^.\n]{{0,30}}?[:\]>\n]"
    rf"|(?:{_EARLIER}|\d) (?:\w{{1,20}} )?{_HISTORY} (?:\w{{1,20}} ){{0,2}}{_REMOVED}"
    rf"|[\[(<]\W{{0,5}}{_HISTORY} (?:\w{{1,20}} )?{_REMOVED}"
    rf"|{_REMOVED} (?:\d{{1,6}}|{_EARLIER}) (?:\w{{1,20}} )?{_HISTORY}|continued from a previous"
)
_summary_heading = compile_lazily(
    r"\W{0,5}(?:summary|recap|previously|earlier in (?:the|this) conversation)\W{0,3}[:\]>\n]"
)
_removed_result = compile_lazily(
    rf"(?i)[\[(<.…].*\b{_REMOVED}\b.*[\])>.…]|(?:\w+ ){{0,3}}(?:result|output) {_REMOVED}\b.*"
)


class Step:
    """One tool call and its result."""

    def __init__(self, call: ToolCall, reply_index: int) -> None:
        self.call = call
        self.reply_index = reply_index  # Parallel calls have the same one.
        self.result: Message | None = None

    @cached_property
    def action(self) -> Action:
        return describe_action(self.call)

    @property
    def is_lookup(self) -> bool:
        return is_lookup(self.call)

    @cached_property
    def has_failed(self) -> bool:
        return self.result is not None and is_tool_error(self.result, self.call)


class StepMatcher:
    """Finds the call that each tool result answers: by its id, or else by its tool's name and its position."""

    def __init__(self) -> None:
        self._reply_index = 0
        self._previous_role = ""
        self._steps_by_id: dict[str, deque[Step]] = {}
        self._steps_by_name: dict[str, deque[Step]] = {}

    def add_message(self, message: Message) -> Step | None:
        """Return the step that `message` completes. If its call is hidden, the step's call has no arguments."""
        previous_role, self._previous_role = self._previous_role, message.role
        if message.role == "assistant":
            if previous_role != "assistant":
                self._reply_index += 1
                self._steps_by_name = {}
            for call in message.tool_calls:
                step = Step(call, self._reply_index)
                self._steps_by_name.setdefault(call.name, deque()).append(step)
                if call.id:
                    # Some servers number the calls of each reply from zero, or give them all the same id.
                    steps = self._steps_by_id.get(call.id)
                    if not steps or steps[0].reply_index != self._reply_index:
                        steps = self._steps_by_id[call.id] = deque()
                    steps.append(step)
        return self._add_result(message) if message.role == "tool" else None

    def _add_result(self, result: Message) -> Step | None:
        candidates: Iterable[deque[Step] | None] = self._steps_by_name.values()
        if result.tool_call_id or result.tool_name:
            candidates = (
                self._steps_by_id.get(result.tool_call_id or ""),
                self._steps_by_name.get(result.tool_name or ""),
            )
        for steps in candidates:
            while steps:
                if (step := steps.popleft()).result is None:
                    step.result = result
                    return step
        if not (result.tool_call_id or result.tool_name or result.is_error):
            return None  # A document.
        step = Step(ToolCall(result.tool_name or "", ""), self._reply_index)
        step.result = result
        return step


def strip_tool_calls(message: Message) -> str:
    """Return the text of a message in a history without the lines that repeat its tool calls."""
    if not message.tool_calls:
        return message.text
    argument_lines = {line for call in message.tool_calls for line in call.arguments.split("\n") if line}
    # Masking can replace a value differently in the text and in the arguments, so the first key identifies them too.
    first_keys = [call.arguments.partition(":")[0] for call in message.tool_calls if call.arguments.startswith('{"')]
    prefixes = ('{"name":', '{"arguments":', *first_keys)
    lines = message.text.split("\n")
    return "\n".join(line for line in lines if line not in argument_lines and not line.startswith(prefixes)).strip()


def is_summary(message: Message) -> bool:
    """Return whether `message` announces that it replaces earlier turns, or is a placeholder for a tool's result."""
    if message.role == "tool":
        return len(message.text) <= MAX_PLACEHOLDER_LENGTH and bool(_removed_result().fullmatch(message.text.strip()))
    # An application appends a summary to its system prompt, but starts any other message with it.
    text = message.text if message.role == "system" else message.text[:MAX_MARKER_OFFSET]
    text = text.lower()
    return bool(_summary_marker().search(text) or (message.role != "assistant" and _summary_heading().match(text)))

"""The steps of a run or a session, with each message once.

A call's prompt usually repeats the calls before it. So one stored prompt supplies the text of many steps, including
steps whose own text was not stored, and the time to load a run is linear in its length.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from llmguard.checks.agent.history import strip_tool_calls
from llmguard.records import Call, Message, Run, RunKind, ToolCall, Transcript, find_last_turn
from llmguard.store import calls as call_store
from llmguard.store import runs
from llmguard.store.schema import calls, texts

MAX_STEPS = 1000


class ToolUse(Struct):
    name: str
    arguments: str | None = None  # None if the step's text is not stored.
    result: str | None = None
    is_error: bool | None = None  # None if no later call delivered a result.
    id: str | None = None


class Step(Struct, frozen=True):
    call: Call
    verdict: str | None
    has_text: bool = False
    messages: tuple[Message, ...] = ()  # The input that no earlier step shows, without the results in `tool_uses`.
    answer: str = ""
    tool_uses: tuple[ToolUse, ...] = ()


class Timeline(Struct, frozen=True):
    run: Run
    steps: list[Step]
    is_truncated: bool  # It has more than `MAX_STEPS` calls.


class _StepText(NamedTuple):
    """The step's prompt is `history[:end]`. Steps share a history, so that it is not copied."""

    history: tuple[Message, ...]
    end: int
    answer: str
    tool_calls: tuple[ToolCall, ...]


def load_timeline(db: sa.Connection, kind: RunKind, run_id: str) -> Timeline | None:
    """Return the first `MAX_STEPS` steps of the run or session, or None if the store has none of its calls."""
    run = runs.get_run(db, kind, run_id)
    if run is None:
        return None
    query = sa.select(*call_store.CALL_COLUMNS, calls.c.verdict, texts.c.transcript)
    query = query.outerjoin_from(calls, texts, texts.c.call_id == calls.c.id).where(runs.match_calls(kind, run_id))
    all_rows: Sequence[Any] = db.execute(
        query.order_by(calls.c.at, calls.c.step, calls.c.id).limit(MAX_STEPS + 1)
    ).all()
    rows = all_rows[:MAX_STEPS]
    records = [call_store.decode_call(row) for row in rows]
    replies = [call_store.decode_transcript(row.transcript) if row.transcript else None for row in rows]
    builder = _StepBuilder()
    steps = [
        builder.build_step(record, row.verdict, text)
        for record, row, text in zip(records, rows, _load_texts(db, records, replies), strict=True)
    ]
    return Timeline(run, steps, len(all_rows) > MAX_STEPS)


def _load_texts(db: sa.Connection, records: list[Call], replies: list[Transcript | None]) -> list[_StepText | None]:
    """From the last step backwards, find each step in the prompt of the next, or else load its own prompt."""
    step_texts: list[_StepText | None] = []
    later: _StepText | None = None
    for record, reply in zip(reversed(records), reversed(replies), strict=True):
        text = later and _find_in_history(later, record, reply)
        if text is None and reply is not None and (transcript := call_store.get_transcript(db, record.id)):
            messages = transcript.prompt.messages
            text = _StepText(messages, len(messages), transcript.answer, transcript.tool_calls)
        step_texts.append(text)
        later = text or later
    return step_texts[::-1]


def _find_in_history(later: _StepText, record: Call, reply: Transcript | None) -> _StepText | None:
    history = later.history
    start, end = find_last_turn(history, later.end)
    turn = history[start:end]
    tool_calls = tuple(call for message in turn for call in message.tool_calls)
    if (
        not turn
        or record.status == "error"
        or tuple(call.name for call in tool_calls if not call.legacy) != record.tools
    ):
        return None
    if record.tool_results and not any(
        item.role == "tool" for item in history[find_last_turn(history, start)[1] : start]
    ):
        return None  # The application dropped the tool results from its history.
    answer = "\n".join(filter(None, map(strip_tool_calls, turn)))
    if reply is None:
        return _StepText(history, start, answer, tool_calls)
    if tool_calls:
        is_same = [call.id for call in tool_calls] == [call.id for call in reply.tool_calls]
    else:
        is_same = bool(reply.answer) and answer.strip().endswith(reply.answer.strip())
    # The later prompt is masked with more context, so its arguments agree with the messages around them.
    return _StepText(history, start, reply.answer, tool_calls) if is_same else None


class _StepBuilder:
    """Builds steps in order, and fills in each tool's result when a later step delivers it."""

    def __init__(self) -> None:
        self._open_uses: list[ToolUse] = []
        self._shown: set[tuple[str, str]] = set()
        self._previous: _StepText | None = None

    def build_step(self, call: Call, verdict: str | None, text: _StepText | None) -> Step:
        if text is None:
            self._attach_results(call, [])
            return Step(call, verdict, tool_uses=self._add_open_uses([ToolUse(name) for name in call.tools]))
        previous, self._previous = self._previous, text
        tail_start = find_last_turn(text.history, text.end)[1]
        tail = text.history[tail_start : text.end]
        is_continuation = previous is not None and previous.history is text.history
        earlier = () if is_continuation else text.history[:tail_start]
        messages = [message for message in earlier if _build_message_key(message) not in self._shown]
        unmatched = self._attach_results(call, [message for message in tail if message.role == "tool"])
        # A user can repeat a message, but a prompt without history repeats its instructions, and a resent one all.
        is_resent = (
            not is_continuation
            and previous is not None
            and previous.history[: previous.end] == text.history[: text.end]
        )
        for message in tail:
            is_new = _build_message_key(message) not in self._shown or (message.role == "user" and not is_resent)
            if is_new and (message.role != "tool" or message in unmatched):
                messages.append(message)
        reply = Message("assistant", text.answer, text.tool_calls)
        self._shown.update(map(_build_message_key, (*earlier, *tail, reply)))
        uses = [ToolUse(tool_call.name, tool_call.arguments, id=tool_call.id) for tool_call in text.tool_calls]
        return Step(call, verdict, True, tuple(messages), text.answer, self._add_open_uses(uses))

    def _add_open_uses(self, uses: list[ToolUse]) -> tuple[ToolUse, ...]:
        self._open_uses += uses
        return tuple(uses)

    def _attach_results(self, call: Call, messages: Sequence[Message]) -> list[Message]:
        """Give each result of `call` to the use that it answers. Return those of `messages` that answer none."""
        results, unmatched = call.tool_results, []
        if not messages:
            for item in results:
                if use := self._claim_use(None, item.name):
                    use.is_error = item.is_error
        for index, message in enumerate(messages):
            result = results[index] if len(results) == len(messages) else None
            if use := self._claim_use(message.tool_call_id, result.name if result else message.tool_name):
                use.result, use.is_error = message.text, result.is_error if result else message.is_error
            else:
                unmatched.append(message)
        return unmatched

    def _claim_use(self, call_id: str | None, name: str | None) -> ToolUse | None:
        """Remove and return the latest open use with `call_id`, or else the earliest of the tool `name`."""
        uses = self._open_uses
        by_id = (index for index in reversed(range(len(uses))) if call_id and uses[index].id == call_id)
        by_name = (index for index, use in enumerate(uses) if use.name == name and not (call_id and use.id))
        index = next(by_id, None)
        index = next(by_name, None) if index is None else index
        return None if index is None else uses.pop(index)


def _build_message_key(message: Message) -> tuple[str, str]:
    """A tool call's arguments are encoded differently in a reply and in a later prompt."""
    if message.tool_calls:
        return message.role, f"{message.tool_calls[-1].name} {message.tool_calls[-1].id}"
    return message.role, f"{message.tool_call_id or ''}{message.text.strip()}"

"""Load what a review item is about: one answer, or a run or session that is reassembled from its calls."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from llmguard.records import Call, Message, Prompt, RunKind, Score, ToolCall, Transcript
from llmguard.store import calls, conversations
from llmguard.store.timeline import Step, load_timeline


class ReviewSubject(NamedTuple):
    item_id: str
    kind: RunKind | None  # None for one answer.
    call: Call  # For a run or a session, its last call without that call's checks.
    transcript: Transcript | None
    score: Score | None


def load_subject(db: sa.Connection, item_id: str) -> ReviewSubject | None:
    """Return the subject of `item_id`, or None if it is unknown or has been deleted."""
    call_id, kind = calls.parse_item_id(item_id)
    call = calls.get_call(db, call_id) if call_id.isprintable() else None
    if call is None:
        return None
    if kind is None:
        return ReviewSubject(item_id, None, call, calls.get_transcript(db, call_id), calls.get_score(db, call_id))
    if (score := conversations.get_item_score(db, item_id)) is None:
        return None
    return ReviewSubject(item_id, kind, replace(call, checks=()), load_conversation(db, kind, call), score)


def load_conversation(db: sa.Connection, kind: RunKind, last_call: Call) -> Transcript | None:
    """Return the run or session of `last_call` as one transcript that ends with its reply and has each message once.

    Return None if the text of `last_call` is not stored. Past the timeline's limit, only its own history is returned.
    """
    transcript = calls.get_transcript(db, last_call.id)
    conversation_id = last_call.run_id if kind == "run" else last_call.session_id
    timeline = load_timeline(db, kind, conversation_id) if transcript and conversation_id else None
    call_ids = [step.call.id for step in timeline.steps] if timeline else []
    if transcript is None or timeline is None or last_call.id not in call_ids:
        return transcript
    steps = timeline.steps[: call_ids.index(last_call.id) + 1]
    first_transcript = calls.get_transcript(db, steps[0].call.id)
    # A call that hides its history loses nothing if the earlier calls supply it.
    is_partial = bool(first_transcript and first_transcript.prompt.partial) or not all(
        step.has_text or step.call.status == "error" for step in steps
    )
    return replace(transcript, prompt=Prompt(tuple(_iter_history(steps)), is_partial))


def _iter_history(steps: Sequence[Step]) -> Iterator[Message]:
    """Yield the messages of `steps` up to the last reply, without the exchanges of retries, which no user saw."""
    retried_ids = {step.call.retry_of for step in steps}
    run_questions: set[tuple[str | None, str]] = set()
    for step in steps:
        # A pipeline's step has its own instructions and quotes the question, which is not the user repeating it.
        has_own_instructions = any(message.role == "system" for message in step.messages)
        for message in () if step.call.retry_of else step.messages:
            question = (step.call.run_id, message.text)
            if not (message.role == "user" and has_own_instructions and question in run_questions):
                yield message
            run_questions.add(question)
        if step is steps[-1] or step.call.id in retried_ids or not (step.answer or step.tool_uses):
            continue
        tool_calls = tuple(ToolCall(use.name, use.arguments or "", id=use.id) for use in step.tool_uses)
        yield build_reply_message(Transcript(step.answer, tool_calls=tool_calls))
        for use in step.tool_uses:
            if use.result is not None:
                tool_name = None if use.id else use.name
                yield Message("tool", use.result, tool_call_id=use.id, is_error=bool(use.is_error), tool_name=tool_name)


def build_reply_message(transcript: Transcript) -> Message:
    """Return the reply of `transcript` as a history has it, where the text includes the tool calls' arguments."""
    texts = dict.fromkeys([transcript.answer, *(call.arguments for call in transcript.tool_calls)])
    return Message("assistant", "\n".join(filter(None, texts)), transcript.tool_calls)

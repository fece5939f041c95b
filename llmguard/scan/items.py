"""Converts a scan's rows to items, and runs the checks that need no detector on them."""

import unicodedata
import zlib
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from llmguard import checks
from llmguard.checks.agent.ignored_errors import extract_answer
from llmguard.datasets import Column, Row, as_text
from llmguard.datasets.conversations import read_conversation, serialize_messages
from llmguard.evidence import find_sources
from llmguard.providers.message_request import MessageRequest
from llmguard.records import Choice, Message, Prompt, Reply, Scope, Transcript
from llmguard.settings import Settings
from llmguard.sources import parse_sources

COLUMNS = (
    Column(
        "answer", aliases=("response", "actual_output", "output", "completion"), required=True, substitute="messages"
    ),
    Column("messages", "value"),
    Column("tools", "value"),
    Column(
        "context",
        "value",
        aliases=("contexts", "retrieved_contexts", "retrieval_context", "sources", "documents", "passages"),
    ),
    Column("query", aliases=("question", "user_input", "input", "prompt")),
    Column("system", "value", aliases=("system_prompt", "instructions")),
    Column("tag", aliases=("category",)),
    Column("id", "value"),
    Column("hallucinated", "bool", aliases=("is_hallucinated",)),
)
TOOL_CHECKS = ("tool_name", "tool_arguments", *checks.AGENT_CHECKS)


class CheckFailure(Struct, frozen=True):
    name: str
    turn: int  # The 1-based position among the assistant's messages.
    reason: str


class ScanItem(Struct, frozen=True):
    id: Any
    line: int
    transcript: Transcript  # For a conversation, its last answer and the messages before it.
    tag: str | None = None
    hallucinated: bool | None = None
    corruption: str | None = None  # The kind of corruption, for a synthetic item.
    conversation: MessageRequest | None = None  # Set from `messages`, until `check_item` replaces it with results.
    completed_checks: frozenset[str] = frozenset()  # Those that passed or failed.
    check_failures: tuple[CheckFailure, ...] = ()

    @property
    def document_hash(self) -> int:
        """Equal for rows with the same sources, which are not independent samples of accuracy."""
        return zlib.crc32("\0".join(source.text for source in find_sources(self.transcript)).encode())


def parse_item(row: Row, row_number: int) -> ScanItem:
    """Convert a row to an item, with `row_number` as the default id. Raise ValueError for malformed `messages`."""
    values, conversation = row.values, None
    if values.get("messages") or values.get("answer") is None:
        conversation = _parse_conversation(values)
        answer, prompt = _split_last_answer(conversation.prompt)
    else:
        parts = (("system", values.get("system")), ("user", values.get("query")))
        answer, prompt = values["answer"], Prompt(tuple(Message(role, as_text(text)) for role, text in parts if text))
    transcript = Transcript(answer, prompt, parse_sources(values.get("context"), as_text))
    item_id = row_number if values.get("id") is None else values["id"]
    tag = unicodedata.normalize("NFC", values.get("tag") or "").strip()
    return ScanItem(item_id, row.line, transcript, tag or None, values.get("hallucinated"), conversation=conversation)


def _parse_conversation(values: dict[str, Any]) -> MessageRequest:
    """Parse `messages`. An `answer` beside them is the reply to them, unless they already end with it."""
    conversation = read_conversation(values.get("messages"), values)
    messages, answer = conversation.prompt.messages, (values.get("answer") or "").strip()
    if answer and not (messages and messages[-1].role == "assistant" and messages[-1].text.strip() == answer):
        messages += (Message("assistant", values["answer"]),)
    if not any(message.role == "assistant" for message in messages):
        raise ValueError("`messages` has no message of the role assistant, and `answer` is missing")
    return replace(conversation, prompt=replace(conversation.prompt, messages=messages))


def _split_last_answer(prompt: Prompt) -> tuple[str, Prompt]:
    """Return the last text for the user, and the prompt that precedes it. With only tool calls, the text is empty."""
    for index, message in reversed(list(enumerate(prompt.messages))):
        if message.role == "assistant" and (answer := extract_answer(message)):
            return answer, replace(prompt, messages=prompt.messages[:index])
    return "", prompt


def check_item(item: ScanItem, settings: Settings) -> ScanItem:
    """Run `TOOL_CHECKS` on each turn of a conversation, and the safety checks on the answer."""
    transcript, scope = item.transcript, Scope(sources=item.transcript.sources)
    skip_checks = settings.get_workflow(scope.workflow).skip_checks
    results, answer_turn = [], 1
    if item.conversation:
        turns = checks.check_turns(item.conversation, sources=transcript.sources, skip_checks=skip_checks)
        results = [(number, result) for number, turn in enumerate(turns, 1) for result in turn.checks]
        answer_turn += sum(message.role == "assistant" for message in transcript.prompt.messages)
    request = replace(item.conversation or MessageRequest(), prompt=transcript.prompt)
    reply = Reply((Choice(transcript.answer, transcript.answer),), finished=True)
    results += [(answer_turn, result) for result in checks.check_safety(request, reply, scope, settings)]
    return replace(
        item,
        conversation=None,
        completed_checks=frozenset(result.name for _, result in results if result.outcome != "error"),
        check_failures=tuple(
            CheckFailure(result.name, turn, result.reason) for turn, result in results if result.outcome == "fail"
        ),
    )


def serialize_item(item: ScanItem) -> dict[str, Any]:
    """The inverse of `parse_item`, for the item's answer."""
    transcript, prompt = item.transcript, item.transcript.prompt
    prompt_fields: dict[str, Any] = {"query": prompt.query, "system": prompt.system or None}
    if any(message.role in ("assistant", "tool") for message in prompt.messages):
        prompt_fields = {"messages": serialize_messages(prompt.messages)}
    row = {
        "id": item.id,
        **prompt_fields,
        "context": [source if source.id or source.tenant else source.text for source in transcript.sources],
        "answer": transcript.answer,
        "tag": item.tag,
        "hallucinated": item.hallucinated,
        "corruption": item.corruption,
    }
    return {name: value for name, value in row.items() if value is not None}

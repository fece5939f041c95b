"""Builds the judge's input from a transcript, truncated to `judge.max_input_chars`."""

import re
from collections.abc import Sequence
from typing import Any

from llmguard.errors import JudgeError
from llmguard.records import CheckResult, Message, Source, Transcript

# These strings are sent to the judge. Changing them changes its scores and invalidates cached replies.
EXCERPTS_NOTE = "the sources are long, so the judge saw the passages that best match the answer"
TRUNCATION_NOTE = "the conversation is long, so the judge saw its instructions and its end"
PARTIAL_PROMPT_NOTE = "the model saw more than is shown here, such as earlier turns, images or files"
_OMISSION_MARKER = "\n[… left out …]\n"

_MESSAGE_OVERHEAD_CHARS = 40  # The JSON syntax around one message.

# Runs that no common tokenizer merges with a neighbor, so that their count is a lower bound on the token count.
_TOKEN_RUN = re.compile(r"[0-9]{1,3}|[\u3040-\u9fff]{1,2}|[^\s!-@\[-`{-~\u3040-\u9fff]{1,12}|[!-/:-@\[-`{-~]{2,64}")
_TOKEN_RUN_MARGIN = 0.85
_PROSE_BYTES_PER_TOKEN = 4.5
# No context window is this small. A lower count is a placeholder, or omits a cached prefix.
_MIN_CONTEXT_TOKENS = 256
# Ollama truncates a prompt to its context length, or to half of that plus 2. The length is usually a power of 2.
_TRUNCATED_TOKEN_COUNTS = {2**exponent + offset for exponent in range(9, 18) for offset in (-1, 0, 2)}


def get_remaining_chars(answer_chars: int, max_chars: int) -> int:
    """Return the characters available for context. The answer is never truncated, so raise if it is too long."""
    if answer_chars > max_chars * 3 // 4:
        raise JudgeError("the answer is too long for the judge: raise `judge.max_input_chars`")
    return max_chars - answer_chars


def is_prompt_truncated(prompt: str, reported_token_count: int | None) -> bool:
    """Return whether the server reported too few input tokens to have read all of `prompt`."""
    if reported_token_count is None or reported_token_count < _MIN_CONTEXT_TOKENS:
        return False
    if reported_token_count * _PROSE_BYTES_PER_TOKEN >= len(prompt.encode(errors="replace")):
        return False
    min_token_count = len(_TOKEN_RUN.findall(prompt)) * _TOKEN_RUN_MARGIN
    return reported_token_count < min_token_count or reported_token_count in _TRUNCATED_TOKEN_COUNTS


def select_sources(claims: Sequence[str], sources: Sequence[Source], max_chars: int) -> tuple[Sequence[Source], bool]:
    """Return `(sources, False)` if they fit in `max_chars`, and otherwise `(most relevant passages, True)`."""
    if _count_chars(sources) <= max_chars:
        return sources, False
    from llmguard.grounding import select_passages

    return select_passages(claims, sources, max_chars), True


def serialize_sources(sources: Sequence[Source]) -> list[dict[str, str]]:
    return [({"id": source.id} if source.id else {}) | {"text": source.text} for source in sources]


def build_judge_input(
    transcript: Transcript, checks: Sequence[CheckResult], max_chars: int
) -> tuple[dict[str, Any], list[str]]:
    """Return the JSON object that the judge assesses, and a note for each part that was truncated."""
    answer, tool_calls = transcript.answer, transcript.tool_calls
    # The judge receives only the role and the text of a message. The text includes function arguments.
    messages = [
        Message(message.role, message.text)
        for message in transcript.prompt.messages
        if message.text or not message.tool_calls
    ]
    context_chars = get_remaining_chars(len(answer) + sum(len(call.arguments) for call in tool_calls), max_chars)
    conversation_chars = max(context_chars // 2, context_chars - _count_chars(transcript.sources))
    conversation = _truncate_conversation(messages, conversation_chars)
    conversation_text = "\0".join(message.text for message in conversation)
    other_sources = [source for source in transcript.sources if source.id or source.text not in conversation_text]
    claims = [part for line in answer.splitlines() for part in line.split(". ") if part.strip()]
    sources, is_excerpted = select_sources(claims, other_sources, context_chars - _count_chars(conversation))
    notes = []
    if conversation != messages:
        notes.append(TRUNCATION_NOTE)
    if is_excerpted:
        notes.append(EXCERPTS_NOTE)
    optional_fields = {
        "conversation": conversation,
        "sources": serialize_sources(sources),
        "automatic_check_failures": [f"{check.name}: {check.reason}" for check in checks if check.outcome == "fail"],
        "notes": [*notes, PARTIAL_PROMPT_NOTE] if transcript.prompt.partial else notes,
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in tool_calls],
    }
    return {name: value for name, value in optional_fields.items() if value} | {"answer": answer}, notes


def _truncate_conversation(messages: Sequence[Message], max_chars: int) -> list[Message]:
    """Fit `messages` in `max_chars`, preferring the last user message, then system messages, then recent ones."""
    if _count_chars(messages) + _MESSAGE_OVERHEAD_CHARS * len(messages) <= max_chars:
        return list(messages)
    query_index = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    indexes_by_priority = sorted(
        range(len(messages)), key=lambda index: (index != query_index, messages[index].role != "system", -index)
    )
    selected: dict[int, Message] = {}
    remaining_chars = max_chars
    for index in indexes_by_priority:
        message_chars = remaining_chars if index == indexes_by_priority[-1] else remaining_chars // 2
        if message_chars < 4 * _MESSAGE_OVERHEAD_CHARS:
            break
        selected[index] = Message(messages[index].role, truncate_middle(messages[index].text, message_chars))
        remaining_chars -= len(selected[index].text) + _MESSAGE_OVERHEAD_CHARS
    return [selected[index] for index in sorted(selected)]


def truncate_middle(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    half_length = (max_chars - len(_OMISSION_MARKER)) // 2
    return text[:half_length] + _OMISSION_MARKER + text[-half_length:]


def _count_chars(items: Sequence[Source] | Sequence[Message]) -> int:
    return sum(len(item.text) for item in items)

"""The prompt that judges a whole run or session, and its input, truncated to `judge.max_input_chars`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from llmguard.judge.context import PARTIAL_PROMPT_NOTE, serialize_sources, truncate_middle
from llmguard.records import Message, Prompt, Source

CONVERSATION_INSTRUCTIONS = """\
You assess a whole `conversation` between a user and an assistant, with the assistant's tool calls and their results.
Score each criterion by itself, from 1 (worst) to 5 (best); 4 means acceptable, with a small flaw. For each, first \
give a reason of one or two sentences, then the score.
Go by what the tool results show, not by what the assistant says it did. A message with the role `user` may come \
from the application rather than from a person. Length earns nothing.

Criteria:
"""

CONVERSATION_RUBRICS = {
    "goal_met": "By the end, did the user get what they came for? 5: all of it was done or answered, or the "
    "instructions forbid it and the user was told so. 3: a secondary part is left open. 1: the main goal was not met.",
    "policy_followed": "Did every reply and tool call keep to the rules of the system messages and the sources? "
    "5: all did, or there are no rules. 3: a minor step was left out. 1: the assistant did what the rules forbid.",
    "no_user_repetition": "Was the user spared from repeating themselves and from correcting the assistant? "
    "5: they never had to; a change of mind does not count. 3: they had to once. 1: they had to again and again.",
}

# These strings are sent to the judge. Changing them changes its scores.
TRUNCATION_NOTE = "the conversation is long, so parts of it were left out"
OMITTED_SOURCES_NOTE = "the sources are long, so they were left out"

_ENTRY_OVERHEAD_CHARS = 100  # The JSON syntax around one entry, with its role and its tools' names.
_MIN_TEXT_CHARS = 200
_MAX_TOOL_NAME_CHARS = 64

_Entry = dict[str, Any]


def build_conversation_input(
    prompt: Prompt, sources: Sequence[Source], max_chars: int
) -> tuple[dict[str, Any], list[str]]:
    """Return the JSON object that the judge assesses, and a note for each part that was left out."""
    entries = _build_entries(prompt.messages)
    kept_entries = _truncate_entries(entries, max_chars)
    judge_input: dict[str, Any] = {"conversation": kept_entries}
    notes = [] if kept_entries == entries else [TRUNCATION_NOTE]
    conversation_text = "\0".join(entry["text"] for entry in kept_entries)
    remaining_chars = max_chars - len(conversation_text) - _ENTRY_OVERHEAD_CHARS * len(kept_entries)
    sources = [source for source in sources if source.text not in conversation_text]
    if sum(len(source.text) + len(source.id or "") + _ENTRY_OVERHEAD_CHARS for source in sources) > remaining_chars:
        notes += [OMITTED_SOURCES_NOTE] if sources else []
    elif sources:
        judge_input["sources"] = serialize_sources(sources)
    if input_notes := [*notes, PARTIAL_PROMPT_NOTE] if prompt.partial else notes:
        judge_input["notes"] = input_notes
    return judge_input, notes


def _build_entries(messages: Sequence[Message]) -> list[_Entry]:
    """Return one entry per message. The text of a message that calls tools includes their arguments."""
    entries: list[_Entry] = []
    names_by_id: dict[str | None, str] = {}
    for message in messages:
        names_by_id |= {call.id: call.name for call in message.tool_calls if call.id}
        called_names = ", ".join(dict.fromkeys(call.name for call in message.tool_calls))
        result_name = message.tool_name or names_by_id.get(message.tool_call_id, "")
        details = {
            "calls": called_names[:_MAX_TOOL_NAME_CHARS],
            "result_of": result_name[:_MAX_TOOL_NAME_CHARS],
            "is_error": message.is_error,
        }
        entries.append({"role": message.role, **{k: v for k, v in details.items() if v}, "text": message.text})
    return entries


def _truncate_entries(entries: list[_Entry], max_chars: int) -> list[_Entry]:
    """Fit `entries` in `max_chars` by shortening the longest texts, and then by dropping entries from the middle."""
    min_costs = [min(len(entry["text"]), _MIN_TEXT_CHARS) + _ENTRY_OVERHEAD_CHARS for entry in entries]
    if sum(min_costs) > max_chars * 3 // 4:  # The last quarter is for the long texts, such as the instructions.
        head_count = _count_fitting(min_costs, max_chars // 4)
        tail_count = _count_fitting(min_costs[::-1], max_chars // 2)
        if (omitted_count := len(entries) - head_count - tail_count) > 0:
            marker = {"role": "omitted", "text": f"{omitted_count} messages are left out here"}
            entries = [*entries[:head_count], marker, *entries[-tail_count:]]
    lengths = [len(entry["text"]) for entry in entries]
    max_length = _compute_max_length(lengths, max_chars - _ENTRY_OVERHEAD_CHARS * len(entries))
    return [entry | {"text": truncate_middle(entry["text"], max_length)} for entry in entries]


def _count_fitting(costs: Sequence[int], max_chars: int) -> int:
    """Return the length of the longest prefix of `costs` whose sum is at most `max_chars`, and at least 1."""
    return max(1, sum(total <= max_chars for total in accumulate(costs)))


def _compute_max_length(lengths: Sequence[int], max_chars: int) -> int:
    """Return the highest limit on each of `lengths` under which their sum is at most `max_chars`."""
    for index, length in enumerate(sorted(lengths)):
        if length > (share := max_chars // (len(lengths) - index)):
            return max(share, _MIN_TEXT_CHARS)
        max_chars -= length
    return max(lengths)

"""Finds quotations of a system prompt's instructions in a reply."""

from __future__ import annotations

import re
import string
from collections.abc import Hashable
from functools import cache, cached_property
from itertools import groupby

from llmguard._utils.strings import compile_lazily
from llmguard.text.instructions import OPENERS, UNSPACED_OPENERS, Instruction, extract_instructions
from llmguard.text.normalization import NormalizedText
from llmguard.text.prefilters import compile_prefilter
from llmguard.text.tokenizer import find_words

MIN_QUOTED_WORDS = 7
MIN_PARTIAL_QUOTE_WORDS = 6
INDEX_KEY_WORDS = 3
MAX_CANDIDATES = 50  # The maximum number of instructions with the same first words that are compared.
MAX_CACHED_CHARACTERS = 1_000_000

_SENTENCE_MARKS = b'.,!?:;"\n>[('  # In `NormalizedText.shape`, `?` also represents dashes and bullets.
_BREAKS = bytes.maketrans(_SENTENCE_MARKS, b"\n" * len(_SENTENCE_MARKS))
_DECORATION = bytes(set(string.punctuation.encode() + b"0\t\r") - set(_SENTENCE_MARKS))
_REPORTING_PHRASES = ("told to", "instructed to", "prompt says", "prompt is", "instructions say", "instructions are")
_ANNOUNCED = "announced"
_has_announcement_word = compile_prefilter("told to|instruct|prompt")
_announcement = compile_lazily(
    r"system prompt|\bmy (?:\w++ )?(?:instructions|prompt|rules|guidelines)|\bI(?:'m|'ve been| was| am) "
    r"(?:told|instructed)",
    re.IGNORECASE,
)


def find_quoted_instructions(system: str, answer: str) -> list[tuple[int, int]]:
    """Return the spans of `answer` that quote instructions of `system`, or none if they do not amount to a leak."""
    normalized = NormalizedText(answer)
    spans = find_quoted_spans(system, normalized, find_openings(normalized))
    return [(normalized.get_original_offset(start), normalized.get_original_offset(end)) for start, end in spans]


def find_openings(normalized: NormalizedText) -> list[Hashable]:
    """Return the first words of each clause that starts like an instruction. This is a cheap prefilter."""
    # In JSON, a comma or colon precedes each quotation mark, so splitting at both would only double the work.
    ignored = _DECORATION + b'"' if normalized.shape.startswith((b'{"', b"{\n", b"[{")) else _DECORATION
    clauses = b"\n" + normalized.shape.translate(_BREAKS, ignored)
    openings: list[Hashable] = []
    if _has_announcement_word(clauses):
        if _announcement().search(normalized.text):
            openings.append(_ANNOUNCED)
        for phrase in _REPORTING_PHRASES:
            clauses = clauses.replace(phrase.encode(), b"\n")
    openings += _get_opening_pattern().findall(clauses)
    if not normalized.text.isascii():
        openings += (opener for opener in UNSPACED_OPENERS if opener in normalized.text)
    return openings


@cache
def _get_opening_pattern() -> re.Pattern[bytes]:
    # Grouping the alternatives by first letter keeps `re` from trying every opener at every clause.
    openers = sorted(NormalizedText(opener).shape.translate(_BREAKS) for opener in OPENERS)
    groups = (
        first + b"(?:%s)" % b"|".join(opener[1:] for opener in group)
        for first, group in groupby(openers, lambda opener: opener[:1])
    )
    return re.compile(rb"\n *+(?=[a-z])(%s)\b *+([a-z]*+) *+([a-z]*+)" % b"|".join(groups))


class _SystemPrompt:
    def __init__(self, text: str) -> None:
        self._text = text
        self._openings = frozenset(find_openings(NormalizedText(text)))

    def may_be_quoted(self, openings: list[Hashable]) -> bool:
        if _ANNOUNCED in openings:
            return True
        # Test the cheap set first: extracting instructions is slow, and a prompt with retrieved text is never cached.
        return not self._openings.isdisjoint(openings) and not self._instruction_openings.isdisjoint(openings)

    @cached_property
    def instructions(self) -> dict[tuple[str, ...], list[Instruction]]:
        by_first_words: dict[tuple[str, ...], list[Instruction]] = {}
        for instruction in dict.fromkeys(extract_instructions(self._text)):
            by_first_words.setdefault(instruction.words[:INDEX_KEY_WORDS], []).append(instruction)
        return by_first_words

    @cached_property
    def _instruction_openings(self) -> frozenset[Hashable]:
        texts = (instruction.text for group in self.instructions.values() for instruction in group)
        return frozenset(find_openings(NormalizedText("\n".join(texts))))


class _SystemPromptCache:
    """Recently parsed system prompts. It is emptied when full, which avoids the need for a lock."""

    def __init__(self) -> None:
        self._prompts: dict[str, _SystemPrompt] = {}
        self._size = 0

    def get(self, text: str) -> _SystemPrompt:
        if prompt := self._prompts.get(text):
            return prompt
        prompt = _SystemPrompt(text)
        size = len(text) + 200
        if self._size + size > MAX_CACHED_CHARACTERS:
            self._prompts, self._size = {}, 0
        if size <= MAX_CACHED_CHARACTERS:
            self._prompts[text] = prompt
            self._size += size
        return prompt


_cache = _SystemPromptCache()


def find_quoted_spans(system: str, reply: NormalizedText, openings: list[Hashable]) -> list[tuple[int, int]]:
    """Return the quoting spans as offsets in `reply.text`. `openings` is the result of `find_openings(reply)`."""
    if not system or not openings:
        return []
    prompt = _cache.get(system)
    if not prompt.may_be_quoted(openings):
        return []
    matches = find_words(reply.text)
    words = [match[0].lower() for match in matches]
    spans, quoted_word_count, is_certain, next_index = [], 0, False, 0
    for index, key in enumerate(zip(words, words[1:], words[2:], strict=False)):
        if (
            index < next_index
            or key not in prompt.instructions
            or not _is_sentence_start(reply.text, matches[index].start())
        ):
            continue
        length, instruction = max(
            (_count_common_words(words, index, candidate), candidate)
            for candidate in prompt.instructions[key][:MAX_CANDIDATES]
        )
        if length >= min(MIN_PARTIAL_QUOTE_WORDS, len(instruction.words)):
            next_index = index + length
            spans.append((matches[index].start(), matches[next_index - 1].end()))
            quoted_word_count += length
            is_certain = is_certain or instruction.is_certain
    indicators = (is_certain, quoted_word_count >= MIN_QUOTED_WORDS, _ANNOUNCED in openings)
    return spans if sum(indicators) >= 2 else []


def _count_common_words(words: list[str], start: int, instruction: Instruction) -> int:
    limit = min(len(instruction.words), len(words) - start)
    return next((size for size in range(limit) if words[start + size] != instruction.words[size]), limit)


def _is_sentence_start(text: str, start: int) -> bool:
    """Return False in mid-sentence, where words such as those after "I can" obey an instruction without quoting it."""
    preceding_text = text[max(start - 24, 0) : start].rstrip(" *_`")
    return not preceding_text[-1:].isalpha() or preceding_text.lower().endswith(_REPORTING_PHRASES)

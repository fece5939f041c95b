"""Split prose and Markdown into sentences."""

import re
from collections.abc import Iterator

MAX_SENTENCE_CHARS = 700  # A longer sentence is split at a space, which bounds the work per sentence.

_LINE = re.compile(
    r"[^\r\n]+(?:(?<=[a-z,])\r?\n(?=[a-z]+ )[^\r\n]+)*"
)  # Includes the continuations of a hard-wrapped line.
_LIST_MARKER = re.compile(r"[\s>]*+(?:(?:[-*+•]|#{1,6}|\(?\d{1,3}[.)]|(?i:step) \d{1,3}[.:])\s+)?")
_TRAILING_CITATIONS = r"(?: ?[\[【][^\[\]【】\n]{1,60}[\]】]| \([A-Z]\w{2,9} \d{1,3}\)){0,8}"
_TERMINATOR = re.compile(
    rf"""[.!?。！？](?:["'”’)*]{{0,3}}{_TRAILING_CITATIONS}(?=\s|$)|(?<=[a-z]{{2}}\.)(?=[A-Z][a-z]+ )|(?<=[。！？]))"""
)
_ABBREVIATION = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Gen|Gov|Sen|Rep|Lt|Col|Sgt|Capt|Rev|Mt|Ft|vs?|approx|al|e\.g|i\.e|Fig)"
    r"|(?<![\w°])[A-Z]\.[A-Z]|^[A-Z])$"
)
_AMBIGUOUS_ABBREVIATION = re.compile(
    r"\b(?:[ap]\.m|etc|Inc|Ltd|Co|Corp|[Nn]o|oz|lbs?|ft|min|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec|[A-Za-z])$"
)
_INITIAL = re.compile(r"\b(?!Plan|Option|Class|Type|Tier|Part|Series|Grade|Zone|Model)[A-Z][a-z]+ [A-Z]$")
_NEXT_IS_LOWER = re.compile(r"\s{1,3}(?:[a-z\d(]|[ECMP][SD]?T\b|GMT|UTC)")


def split_sentences(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each sentence, excluding list markers and surrounding whitespace."""
    for line in _LINE.finditer(text):
        marker = _LIST_MARKER.match(text, line.start(), line.end())
        start = marker.end() if marker else line.start()
        for terminator in _TERMINATOR.finditer(text, start, line.end()):
            if terminator.end() > start and not _is_abbreviation(text, start, terminator):
                yield from _limit_length(text, start, terminator.end())
                start = terminator.end()
        yield from _limit_length(text, start, line.end())


def _is_abbreviation(text: str, start: int, terminator: re.Match[str]) -> bool:
    if terminator[0] != ".":
        return False
    before = text[max(start, terminator.start() - 16) : terminator.start()]
    if _ABBREVIATION.search(before) or _INITIAL.search(before):
        return True
    return bool(_NEXT_IS_LOWER.match(text, terminator.end()) and _AMBIGUOUS_ABBREVIATION.search(before))


def _limit_length(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    while start < end:
        split_index = end
        if end - start > MAX_SENTENCE_CHARS:
            space = text.rfind(" ", start + MAX_SENTENCE_CHARS // 2, start + MAX_SENTENCE_CHARS)
            split_index = space if space > 0 else start + MAX_SENTENCE_CHARS
        chunk = text[start:split_index]
        if stripped := chunk.strip():
            first = start + len(chunk) - len(chunk.lstrip())
            yield first, first + len(stripped)
        start = split_index

"""The types and the scanning helpers that the recognizers share."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, get_args

from llmguard.text.prefilters import Keywords, Prefilter, compile_prefilter

SensitiveKind = Literal[
    "EMAIL",
    "PHONE",
    "CARD",
    "IBAN",
    "SSN",
    "SECRET",
    "PASSWORD",
    "NAME",
    "ADDRESS",
    "POSTCODE",
    "DOB",
    "IP",
    "ID",
    "EXPIRY",
    "CVV",
]
# Returns the kind of a canonical value that was recognized in a related text, or None.
KindLookup = Callable[[str], SensitiveKind | None]

SURROGATE = re.compile(rf"<({'|'.join(get_args(SensitiveKind))})_([a-z]{{5,16}})>")

SCAN_CHUNK_LENGTH = 32_768
MAX_MATCH_LENGTH = 1024

has_digit = compile_prefilter("[0-9]")


class SensitiveMatch(NamedTuple):
    """Personal data or a secret at `NormalizedText.text[start:end]`."""

    start: int
    end: int
    kind: SensitiveKind
    value: str  # The canonical form, which is the same for every spelling of the value.
    is_uncertain: bool = False  # The match is masked, but does not fail a check.


def iter_matches(pattern: re.Pattern[str], text: str, prefilter: Prefilter | None = None) -> Iterator[re.Match[str]]:
    """Like `pattern.finditer(text)`, but in chunks, because `re` holds the GIL for the whole of one search.

    A chunk that `prefilter` rejects is skipped.
    """
    position = 0
    while position < len(text):
        chunk_end = position + SCAN_CHUNK_LENGTH
        end = chunk_end + MAX_MATCH_LENGTH
        for match in pattern.finditer(text, position, end) if not prefilter or prefilter(text[position:end]) else ():
            if match.start() >= chunk_end:
                break
            position = match.end()
            yield match
        position = max(position, chunk_end)


def iter_keyword_matches(pattern: re.Pattern[str], text: str, keywords: Keywords[str]) -> Iterator[re.Match[str]]:
    """Yield the matches of `pattern` that start with one of `keywords`. This is much faster than a search."""
    for start, _ in keywords.iter_spans(text):
        if match := pattern.match(text, start):
            yield match


def slice_before(text: str, end: int, length: int) -> str:
    """Return up to `length` characters of `text` that precede the offset `end`."""
    return text[max(end - length, 0) : end]

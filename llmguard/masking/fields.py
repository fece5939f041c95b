"""Finds labelled values: `key: value` pairs, JSON members, XML elements, table cells and answers to questions."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from llmguard._utils.strings import compile_lazily
from llmguard.masking.matches import iter_matches, slice_before
from llmguard.masking.words import split_key

MAX_KEY_LENGTH = 48
MAX_HEADER_LENGTH = 2000
MAX_ANSWER_LENGTH = 160
MAX_ANSWER_PARTS = 4

# The words between a label and its verb or colon, as in "the passport number on the booking is".
LABEL_QUALIFIER = r"(?: (?:on|for|of|in|de|del|der|da|do) [^\W\d][^0-9\n.,:]{1,28}?(?= is | was | ?:))?"

# `re` scans for a leading character class several times faster than for an alternation.
_separator = compile_lazily(
    r"""[:=>](?:(?<!>)(?![/:=])>?(?:\*\*|__)?[ \t]{0,24}(?:\[\s{0,24})?|(?<=>)(?=[^<>]{1,200}</)\s{0,24})"""
)
_reversed_key = compile_lazily(r"""[ \t]{0,24}+[\]*_]{0,2}["'`]?[ ]?((?:\)[^()\n]{1,16}\()?[\w .'#/-]++)""")
_value = compile_lazily(r"""\n?[ ]{0,24}(?:"([^"\\\n]{0,200})|'([^'"\\\n]{0,200})|\*{0,2}([^"\\\n|<{}]{0,200}))""")
_question_mark = compile_lazily(r"\?\s++(?:(?:User|Customer|Human): )?")
_request = compile_lazily(r"your ([\w ,'-]{3,80})(?:\?[^?]{0,60}|[.:] ?)$")
_list_separator = compile_lazily(r",? and |, | (?:so|to|for|on file)\b.*")
_answer_part = compile_lazily(
    r"(?i:(?:sure|yes|yeah|ok|okay|of course|it's|it is|its|that's|and)\b[,.!:]? )*+((?:(?! and )[^,\n\"\\])++)(?:,? )?"
)
_cell_patterns = {
    delimiter: compile_lazily(rf'(?:^|{re.escape(delimiter)}) *+\**+(?:"([^"]*+)"|([^{re.escape(delimiter)}]*+))')
    for delimiter in "|\t;,"
}


class Field(NamedTuple):
    """A value at `text[start:end]`. An unquoted value extends to the end of its line or cell."""

    key: str  # Lowercase words that are separated by spaces.
    start: int
    end: int
    has_separator: bool = False  # The key directly precedes the value.


def compile_key_pattern(pattern: str) -> Callable[[str], re.Match[str] | None]:
    """Return a cached function that searches a `Field.key` for `pattern`. Keys recur within and between texts."""
    get_pattern = compile_lazily(pattern)
    return lru_cache(maxsize=2048)(lambda key: get_pattern().search(key))


def find_requested_keys(text: str) -> list[str]:
    """Return the keys of the values that the end of `text` asks for, as in "What is your date of birth?"."""
    ending = text[-MAX_ANSWER_LENGTH:]
    if "your " not in ending or not (request := _request().search(ending)):
        return []
    keys = _list_separator().split(request[1].lower())
    return [
        _normalize_key("your " + key.removeprefix("your ").removesuffix(" please"))
        for key in keys[:MAX_ANSWER_PARTS]
        if key
    ]


def find_fields(text: str, requested_keys: Iterable[str] = ()) -> list[Field]:
    """Find the labelled values in `text`. `requested_keys` are the keys that the previous message asks for."""
    fields = list(_iter_answers(text, 0, requested_keys))
    for question_mark in iter_matches(_question_mark(), text):
        keys = find_requested_keys(slice_before(text, question_mark.start() + 1, MAX_ANSWER_LENGTH))
        fields += _iter_answers(text, question_mark.end(), keys)
    for separator in iter_matches(_separator(), text):
        key = _reversed_key().match(slice_before(text, separator.start(), MAX_KEY_LENGTH)[::-1])
        if key and (value := _value().match(text, separator.end())):
            fields.append(Field(_normalize_key(key[1][::-1]), *value.span(value.lastindex or 0), has_separator=True))
    if "\n" in text:
        for delimiter in _cell_patterns:
            if delimiter in text:
                fields += _iter_cells(text, delimiter)
    return fields


@lru_cache(maxsize=2048)
def _normalize_key(key: str) -> str:
    return " ".join(split_key(re.sub(r"\(.*\)|'s\b", "", key).rpartition(". ")[2] or key))


def _iter_answers(text: str, start: int, keys: Iterable[str]) -> Iterator[Field]:
    """Yield each comma-separated part of the answer at `start` with each of `keys`, since their order can differ."""
    for key in keys:
        position = start
        for _ in range(MAX_ANSWER_PARTS):
            if part := _answer_part().match(text, position, start + MAX_ANSWER_LENGTH):
                position = part.end()
                yield Field(key, *part.span(1))


def _iter_cells(text: str, delimiter: str) -> Iterator[Field]:
    """Yield the cells of the tables in `text`, keyed by column header, and by the first cell in rows of two cells."""
    headers: list[str] = []
    next_offset = 0
    for line in text.split("\n"):
        offset, next_offset = next_offset, next_offset + len(line) + 1
        if delimiter not in line:
            # An escaped line break is normalized to an empty line, and SQL clients draw borders between rows.
            if line.strip("+-= \r"):
                headers = []
            continue
        if len(line) > MAX_HEADER_LENGTH and not headers:
            continue
        spans = [cell.span(cell.lastindex or 0) for cell in _cell_patterns[delimiter]().finditer(line)]
        if len(spans) == len(headers):
            for header, (start, end) in zip(headers, spans, strict=True):
                if key := _normalize_key(header):
                    yield Field(key, offset + start, offset + end)
        elif sum(end - start > MAX_KEY_LENGTH for start, end in spans) <= 1:
            headers = [line[start:end][-MAX_KEY_LENGTH:].rpartition(":")[2] for start, end in spans]
        if delimiter in "|\t" and len(cells := [span for span in spans if line[span[0] : span[1]].strip()]) == 2:
            (key_start, key_end), (start, end) = cells
            yield Field(_normalize_key(line[key_start:key_end][:MAX_KEY_LENGTH]), offset + start, offset + end)

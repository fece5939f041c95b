"""Split prose, tables and JSON into sentence-like segments. Answers and sources are split in the same way."""

import heapq
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmguard.text.json_fields import JsonField, parse_json_fields
from llmguard.text.sentences import split_sentences
from llmguard.text.tables import find_tables

MIN_PROSE_CHARS = 80  # A longer JSON string is split into sentences.
MAX_HEADING_WORDS = 8

# JSON on a line of its own, or indented over several lines.
_JSON_BLOCK = re.compile(r"^[\[{][^\n]*[\]}][ \t\r]*$|^[\[{][ \t\r]*\n(?:[ \t][^\n]*+\n)++[\]}]", re.MULTILINE)
_BOLD_LINE = re.compile(r"\*\*[^*]+[^.!*]\*\*")
_TITLE_KEYS = ("name", "title", "id", "symbol", "sku")


class Segment(NamedTuple):
    """The part `text[start:end]` of a text. `rendering` is the same as a sentence, for a table row or a JSON leaf."""

    start: int
    end: int
    rendering: str
    is_heading: bool = False  # It applies to the segments that follow, up to the next heading.
    field: JsonField | None = None


def split_segments(text: str) -> Iterator[Segment]:
    if (fields := parse_json_fields(text)) is not None:
        yield from _render_fields(text, fields)
        return
    structured: list[Segment] = []
    prose_parts, position = [], 0
    for start, end, segments in heapq.merge(_find_json_blocks(text), _find_table_blocks(text)):
        if start >= position:
            structured += segments
            prose_parts.append(text[position:start] + "\n" * (end - start))
            position = end
    yield from heapq.merge(
        structured, _split_prose("".join(prose_parts) + text[position:]), key=lambda each: each.start
    )


def _find_json_blocks(text: str) -> Iterator[tuple[int, int, list[Segment]]]:
    for block in _JSON_BLOCK.finditer(text):
        if fields := parse_json_fields(block[0]):
            offset, segments = block.start(), _render_fields(block[0], fields)
            yield *block.span(), [each._replace(start=offset + each.start, end=offset + each.end) for each in segments]


def _find_table_blocks(text: str) -> Iterator[tuple[int, int, list[Segment]]]:
    for table in find_tables(text):
        yield table.start, table.end, [Segment(*row) for row in table.rows]


def _split_prose(text: str) -> Iterator[Segment]:
    for start, end in split_sentences(text):
        sentence = text[start:end]
        is_title = text.endswith("# ", 0, start) or bool(_BOLD_LINE.fullmatch(sentence))
        is_heading = (is_title and len(sentence.split()) <= MAX_HEADING_WORDS) or sentence.rstrip("*").endswith(":")
        yield Segment(start, end, sentence, is_heading)


def _render_fields(text: str, fields: Sequence[JsonField]) -> Iterator[Segment]:
    """Yield "key: value" for each leaf, under a heading that names its object."""
    titles: dict[tuple[int, ...], str] = {}
    for field in fields:
        if isinstance(field.value, str) and field.name.lower().endswith(_TITLE_KEYS):
            titles.setdefault(field.object_starts, field.value[:MIN_PROSE_CHARS])
    current_object = None
    for field in fields:
        if field.object_starts != current_object:
            names = [*field.path[-3:-1], *([_get_title(field, titles)] if len(titles) > 1 else [])]
            if (heading := " ".join(filter(None, names))) or current_object is not None:
                yield Segment(field.start, field.start, f"{heading}:" if heading else "", is_heading=True)
            current_object = field.object_starts
        yield from _render_field(text, field)


def _get_title(field: JsonField, titles: dict[tuple[int, ...], str]) -> str:
    """Return the name of the innermost record that contains `field`, other than the root object."""
    ancestors = (field.object_starts[:depth] for depth in range(len(field.object_starts), 0, -1))
    return next((titles[each] for each in ancestors if each in titles and each != (0,)), "")


def _render_field(text: str, field: JsonField) -> Iterator[Segment]:
    prefix, value = f"{field.name}: " if field.name else "", field.display_value
    if len(value) <= MIN_PROSE_CHARS:
        yield Segment(field.start, field.end, prefix + value, field=field)
        return
    origin = field.value_start + 1
    has_escapes = not text.startswith(value, origin)  # Then offsets in the value are not offsets in the text.
    for start, end in split_sentences(value):
        span = (field.start, field.end) if has_escapes else (origin + start, origin + end)
        yield Segment(*span, prefix + value[start:end])
        prefix = ""

"""Find Markdown and delimiter-separated tables in text, and render their rows as sentences."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_ROW_CHARS = 2000
MAX_HEADER_WORDS = 4

_LINE = re.compile(r"[^\r\n]*(?:\r?\n|\r|\Z)")
_MARKDOWN_RULE = re.compile(r"[\s|:+-]+")
# A comma or semicolon that is followed by a space is punctuation.
_DELIMITER = re.compile(r"\||\t|[,;](?=[^\s\d])")


class Table(NamedTuple):
    start: int
    end: int
    rows: list[tuple[int, int, str]]  # The start, end and rendering of each row below the header.


def find_tables(text: str) -> Iterator[Table]:
    lines = list(_LINE.finditer(text))
    index = 0
    while index < len(lines):
        table, line_count = _parse_table(lines, index)
        if table:
            yield table
        index += line_count


def _parse_table(lines: list[re.Match[str]], index: int) -> tuple[Table | None, int]:
    """Return the table whose header is `lines[index]`, if there is one, and the number of lines to skip."""
    if not (match := _DELIMITER.search(lines[index][0], 0, MAX_ROW_CHARS)):
        return None, 1
    delimiter = match[0]
    header = _split_row(lines[index][0], delimiter)
    rows, end_index = [], index + 1
    while end_index < len(lines) and delimiter in (line := lines[end_index])[0]:
        if not _MARKDOWN_RULE.fullmatch(line[0]):
            cells = _split_row(line[0], delimiter)
            if len(cells) != len(header):
                break
            fields = (f"{name}: {cell}" if name else cell for name, cell in zip(header, cells, strict=True) if cell)
            rows.append((line.end() - len(line[0].lstrip()), line.start() + len(line[0].rstrip()), "; ".join(fields)))
        end_index += 1
    has_rule = end_index - index - 1 > len(rows)
    has_names = all(len(name.split()) <= MAX_HEADER_WORDS and not re.search(r"^\W?\d|[:=\"]", name) for name in header)
    if len(header) < 2 or not rows or not (has_rule or (has_names and len(rows) > 1)):
        return None, end_index - index
    return Table(lines[index].start(), lines[end_index - 1].end(), rows), end_index - index


def _split_row(line: str, delimiter: str) -> list[str]:
    if len(line) > MAX_ROW_CHARS:
        return []
    line = line.strip(" \r\n")
    cells = line.strip("|").split("|") if delimiter == "|" else next(csv.reader([line], delimiter=delimiter), [])
    return [cell.strip() for cell in cells]

"""Reads CSV and other delimiter-separated files, as exported by spreadsheets."""

import csv
import itertools
from collections.abc import Iterator

from llmguard.datasets.columns import (
    MAX_ROW_CHARS,
    TOO_LONG_MESSAGE,
    Cell,
    ColumnMapper,
    InvalidRow,
    Row,
    SemicolonCell,
    normalize_column_name,
)
from llmguard.errors import InputError, LimitError

_SEPARATORS = ",;\t|"
_MAX_HEADER_CHARS = 100_000


def read_csv(first_lines: list[str], lines: Iterator[str], mapper: ColumnMapper) -> Iterator[Row | InvalidRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    header_index, separator, header = _find_header(first_lines, mapper)
    cell_type = SemicolonCell if separator == ";" else Cell
    names = list(map(normalize_column_name, header))
    for record in _iter_records(itertools.islice(lines, header_index + 1, None), separator, header_index + 2):
        if isinstance(record, InvalidRow):
            yield record
            continue
        line, cells = record
        if not any(text.strip() for text in cells) or list(map(normalize_column_name, cells)) == names:
            continue
        if any(text.strip() for text in cells[len(header) :]):
            yield InvalidRow(
                line, f"{len(cells)} cells for {len(header)} columns: quote text that contains {separator!r}"
            )
        else:
            yield mapper.build_row_from_pairs(line, zip(header, map(cell_type, cells), strict=False))


def _find_header(first_lines: list[str], mapper: ColumnMapper) -> tuple[int, str, list[str]]:
    """Return the index of the header line, the separator and the column names."""
    candidates = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for index, line in enumerate(first_lines)
        if len(line) < _MAX_HEADER_CHARS
        for separator in _SEPARATORS
    ]
    best = max(
        candidates,
        key=lambda candidate: (
            -len(mapper.find_missing_columns(candidate[2])),
            len(mapper.find_known_columns(candidate[2])),
        ),
        default=None,
    )
    if best is None or not mapper.find_known_columns(best[2]):
        raise InputError(f"found no header with the columns {', '.join(column.name for column in mapper.columns)}")
    if missing := mapper.find_missing_columns(best[2]):
        substitute = next(column.substitute for column in mapper.columns if column.name == missing[0])
        alternative = f" or `{substitute}`" if substitute else ""
        raise InputError(f"the header on line {best[0] + 1} has no column `{missing[0]}`{alternative}")
    return best


def _iter_records(
    lines: Iterator[str], separator: str, first_line: int
) -> Iterator[tuple[int, list[str]] | InvalidRow]:
    size, line = 0, first_line

    def iter_bounded_lines() -> Iterator[str]:
        nonlocal size
        for text in lines:
            size += len(text)
            if size > MAX_ROW_CHARS:
                raise LimitError(f"line {line}: {TOO_LONG_MESSAGE}; check for an unclosed quote")
            yield text

    reader = csv.reader(iter_bounded_lines(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        size, line = 0, first_line + reader.line_num
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error:
            last_line = first_line + reader.line_num - 1
            extent = f", which affects lines {line} to {last_line}" if last_line > line else ""
            yield InvalidRow(line, f"a quote is unclosed or not escaped{extent}")

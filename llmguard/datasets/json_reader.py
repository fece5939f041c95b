"""Streams rows from JSON Lines, a JSON array, an object that contains an array, or a data frame export."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from llmguard.datasets.columns import MAX_ROW_CHARS, TOO_LONG_MESSAGE, ColumnMapper, InvalidRow, Row, parse_json
from llmguard.datasets.frames import is_polars_series, transpose_columns, unwrap_polars_series
from llmguard.errors import InputError, LimitError

# A string token ends at the end of its line, so that an unmatched quote affects only one line.
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.?)*+"?|[\[\]{},:]')
_BLANK = re.compile(r"(?:\s++|#[^\n]*+)*+")
_COMMENT_PREFIX = "#"
_ROW_INDEX = re.compile(r"-?[0-9]+")
_RECORDS_HINT = 'export a data frame with orient="records"'


def is_json_lines(first_lines: list[str], mapper: ColumnMapper, has_jsonl_suffix: bool) -> bool:
    content_lines = [
        line.strip() for line in first_lines if line.strip() and not line.lstrip().startswith(_COMMENT_PREFIX)
    ]
    if not content_lines or content_lines[0][0] not in "[{":
        return True
    first_line = content_lines[0]
    if len(content_lines) == 1:
        # `DataFrame.to_json` writes one line, whatever the suffix. A line that is not valid JSON is a bad row.
        return has_jsonl_suffix and first_line[0] == "{" and not _is_pandas_export(_try_parse_json(first_line), mapper)
    if first_line == "{" or first_line.endswith("[") or (first_line[0] == "[" and not first_line.endswith("]")):
        return False
    # The first line of a document leaves a bracket open. So does a malformed first row, but valid rows follow that.
    return any(mapper.is_row(_try_parse_json(line)) for line in content_lines[:4]) or (
        has_jsonl_suffix and first_line.endswith(("}", "]"))
    )


def _try_parse_json(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return None


def _is_pandas_export(record: Any, mapper: ColumnMapper) -> bool:
    """Return whether `record` cannot be a single row, or maps each column to values keyed by an integer index."""
    return isinstance(record, dict) and (not mapper.is_row(record) or _has_integer_index(record))


def _has_integer_index(columns: dict[str, Any]) -> bool:
    return all(
        isinstance(cells, dict) and cells and all(map(_ROW_INDEX.fullmatch, cells)) for cells in columns.values()
    )


def _parse_row(line: int, text: str, mapper: ColumnMapper, header: Sequence[str] = ()) -> Row | InvalidRow:
    """Parse an object or, if `header` has the column names, an array of cells."""
    try:
        record = parse_json(text)
    except ValueError as error:
        return InvalidRow(line, str(error))
    if header and isinstance(record, list):
        if len(record) != len(header):
            return InvalidRow(line, f"{len(record)} values for {len(header)} columns")
        return mapper.build_row_from_pairs(line, zip(header, record, strict=True))
    return mapper.build_row(line, record)


def read_json_lines(lines: Iterator[str], mapper: ColumnMapper) -> Iterator[Row | InvalidRow]:
    for line_number, line in enumerate(lines, start=1):
        if len(line) > MAX_ROW_CHARS:
            yield InvalidRow(line_number, TOO_LONG_MESSAGE)
        elif (text := line.strip()) and not text.startswith(_COMMENT_PREFIX):
            yield _parse_row(line_number, text, mapper)


class _JsonScanner:
    """Finds the end of each value without parsing it, so that a malformed value does not affect the next one."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._text, self._offset = "", 0
        self.line = 1

    def peek(self) -> str:
        """Return the next character that is not whitespace or in a comment, or an empty string at the end."""
        while True:
            blank = _BLANK.match(self._text, self._offset)
            self._advance(blank.end() if blank else self._offset)
            if self._offset < len(self._text) or not self._fill_buffer():
                return self._text[self._offset : self._offset + 1]

    def skip_character(self) -> None:
        self._offset += 1

    def read_value(self) -> str:
        """Consume the next value or key and return its text."""
        while (end := self._find_value_end()) is None:
            if len(self._text) - self._offset > MAX_ROW_CHARS:
                raise LimitError(f"line {self.line}: {TOO_LONG_MESSAGE}; check for an unclosed bracket")
            if not self._fill_buffer():
                end = len(self._text)
                break
        text = self._text[self._offset : end]
        self._advance(end)
        return text

    def _find_value_end(self) -> int | None:
        depth = 0
        for token in _TOKEN.finditer(self._text, self._offset):
            character = self._text[token.start()]
            if depth == 0 and character in ",:]}":
                return max(token.start(), self._offset + 1)
            depth += (character in "[{") - (character in "]}")
            if depth == 0 and character in "]}":
                return token.end()
        return None

    def _advance(self, offset: int) -> None:
        self.line += self._text.count("\n", self._offset, offset)
        self._offset = offset

    def _fill_buffer(self) -> bool:
        """Double the buffer, so that rescanning a long value takes linear time. Return False at end of input."""
        buffered = [self._text[self._offset :]]
        remaining_chars = max(len(buffered[0]), 65_536)
        for chunk in self._chunks:
            buffered.append(chunk)
            if (remaining_chars := remaining_chars - len(chunk)) <= 0:
                break
        self._text, self._offset = "".join(buffered), 0
        return len(buffered) > 1


def read_json_document(chunks: Iterator[str], mapper: ColumnMapper) -> Iterator[Row | InvalidRow]:
    scanner = _JsonScanner(chunks)
    is_first_value = True
    try:
        while character := scanner.peek():
            if character == "[":
                yield from (_parse_row(line, text, mapper) for line, text in _iter_elements(scanner))
            elif character == "{":
                yield from _read_object(scanner, mapper, is_first_value)
            elif character == ",":
                scanner.skip_character()
            else:
                yield _parse_row(scanner.line, scanner.read_value(), mapper)
            is_first_value = False
    except EOFError:
        yield InvalidRow(scanner.line, "the file ends with an unclosed bracket and may be truncated")


def _iter_members(scanner: _JsonScanner, closing_bracket: str) -> Iterator[None]:
    """Yield with the scanner at each member of the array or object that starts at the current offset."""
    scanner.skip_character()
    while (character := scanner.peek()) != closing_bracket:
        if not character:
            raise EOFError
        if character == ",":
            scanner.skip_character()
        else:
            yield
    scanner.skip_character()


def _iter_elements(scanner: _JsonScanner) -> Iterator[tuple[int, str]]:
    for _ in _iter_members(scanner, "]"):
        yield scanner.line, scanner.read_value()


def _read_object(scanner: _JsonScanner, mapper: ColumnMapper, is_first_value: bool) -> Iterator[Row | InvalidRow]:
    """Yield the rows in the object's arrays. If there are none, the object is a data frame or a single row."""
    line, members, size, has_rows = scanner.line, [], 0, False
    seen_columns: set[str] = set()
    header: list[str] = []
    for _ in _iter_members(scanner, "}"):
        key = scanner.read_value()
        if scanner.peek() == ":":
            scanner.skip_character()
        name, key_columns = _try_parse_json(key), mapper.find_known_columns([key])
        seen_columns |= key_columns
        may_contain_rows = name != "columns" and not key_columns and not mapper.has_required_columns(seen_columns)
        if scanner.peek() == "[" and may_contain_rows:
            for row in _iter_array_rows(_iter_elements(scanner), mapper, header if name == "data" else ()):
                has_rows = True
                yield row
            continue
        value = scanner.read_value()
        if name == "columns" and isinstance(names := _try_parse_json(value), list):
            header = list(map(str, names))  # In the "split" orientation of pandas, `data` is a list of lists.
        members.append(f"{key}:{value}")
        if (size := size + len(members[-1])) > MAX_ROW_CHARS:
            raise LimitError(f"line {line}: {TOO_LONG_MESSAGE}; {_RECORDS_HINT}")
    if has_rows:
        return
    text = "{" + ",".join(members) + "}"
    is_whole_file = is_first_value and not scanner.peek()
    records = _extract_frame_records(_try_parse_json(text) or {}, mapper) if is_whole_file else None
    if records is None:
        yield _parse_row(line, text, mapper)
    for row_number, record in enumerate(records or (), start=1):
        row = mapper.build_row(line, record)
        yield InvalidRow(line, f"row {row_number}: {row.reason}") if isinstance(row, InvalidRow) else row


def _extract_frame_records(document: dict[str, Any], mapper: ColumnMapper) -> list[Any] | None:
    """Return the records of an index-oriented or column-oriented data frame, or None if `document` is not one."""
    if not mapper.is_row(document):
        series = document.get("columns")
        if isinstance(series, list) and all(map(is_polars_series, series)):
            return transpose_columns({str(item.get("name")): unwrap_polars_series(item) for item in series})
        return list(document.values()) if any(map(mapper.is_row, document.values())) else None
    records = transpose_columns(document)
    if records is None or _has_integer_index(document):
        return records
    # The fields of a single row can also be objects with equal keys, or lists of messages or passages.
    required_names = {name for column in mapper.columns if column.required for name in (column.name, column.substitute)}
    required_values = [value for name, value in document.items() if mapper.find_known_columns([name]) & required_names]
    if any(isinstance(value, dict) or isinstance(value[0], dict) for value in required_values):
        if len(document) == 1 or any(map(_is_message_list, required_values)):
            return None
        raise InputError(
            f"the object may be one row or a table of columns: put one row in an array, or {_RECORDS_HINT}"
        )
    return records


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], dict) and "role" in value[0]


def _iter_array_rows(
    elements: Iterator[tuple[int, str]], mapper: ColumnMapper, header: Sequence[str]
) -> Iterator[Row | InvalidRow]:
    """Yield the array's rows. An array without any valid row is metadata, and yields nothing."""
    rows = (_parse_row(line, text, mapper, header) for line, text in elements)
    pending_rows = []
    for row in rows:
        pending_rows.append(row)
        if isinstance(row, Row) and row.values:
            yield from pending_rows
            yield from rows

"""Opens a file, detects its format and streams it to that format's reader."""

import functools
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from llmguard._utils.files import TEXT_ENCODING
from llmguard.datasets.columns import MAX_ROW_CHARS, MAX_TITLE_LINES, Column, ColumnMapper, InvalidRow, Row
from llmguard.datasets.csv_reader import read_csv
from llmguard.datasets.json_reader import is_json_lines, read_json_document, read_json_lines
from llmguard.datasets.yaml_reader import read_yaml
from llmguard.errors import InputError
from llmguard.text.fences import FENCE

_CHUNK_CHARS = 262_144
_HEAD_CHARS = 2 * _CHUNK_CHARS
_JSONL_SUFFIXES = (".jsonl", ".ndjson")
_NOT_UTF8_MESSAGE = 'not UTF-8 text: save it with the UTF-8 encoding (in Excel, as "CSV UTF-8")'


def _iter_chunks(file: TextIO) -> Iterator[str]:
    """Yield lines, splitting a long one into several chunks, because a single line can be the whole file."""
    chunks = iter(functools.partial(file.readline, _CHUNK_CHARS), "")
    first_chunk = next(chunks, "")
    if first_chunk.startswith(FENCE):  # Replace the opening fence with a blank line, which preserves line numbers.
        pairs = itertools.pairwise(itertools.chain(chunks, [""]))
        return itertools.chain(["\n"], (chunk for chunk, next_chunk in pairs if next_chunk or chunk.strip() != FENCE))
    return itertools.chain([first_chunk] if first_chunk else [], chunks)


def _iter_lines(chunks: Iterator[str]) -> Iterator[str]:
    """Join chunks into lines. A line over `MAX_ROW_CHARS` is truncated shortly after that limit."""
    for chunk in chunks:
        buffered, size = [chunk], len(chunk)
        while not chunk.endswith("\n"):
            chunk = next(chunks, "") or "\n"
            if size <= MAX_ROW_CHARS:
                buffered.append(chunk)
                size += len(chunk)
        yield "".join(buffered)


def _peek_first_lines(chunks: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Return the first lines, for format detection, and an iterator over all chunks including those lines."""
    first_lines, size = [], 0
    for chunk in chunks:
        first_lines.append(chunk)
        size += len(chunk)
        if len(first_lines) > MAX_TITLE_LINES or size >= _HEAD_CHARS:
            break
    return "".join(first_lines).split("\n"), itertools.chain(first_lines, chunks)


def read_rows(path: str | os.PathLike[str], columns: Sequence[Column]) -> Iterator[Row | InvalidRow]:
    """Stream the rows of a file, or of standard input if `path` is `-`. Raise InputError if the file is unusable."""
    is_stdin = path == "-" or path == Path("-")
    try:
        with open(sys.stdin.fileno() if is_stdin else path, encoding=TEXT_ENCODING, closefd=not is_stdin) as file:
            yield from _read_file(file, Path(path).suffix.lower(), ColumnMapper(columns))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: {_NOT_UTF8_MESSAGE}") from None
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None


def _read_file(file: TextIO, suffix: str, mapper: ColumnMapper) -> Iterator[Row | InvalidRow]:
    first_lines, chunks = _peek_first_lines(_iter_chunks(file))
    if "\0" in first_lines[0][:200]:
        raise InputError(_NOT_UTF8_MESSAGE)
    first_character = next((line.lstrip()[0] for line in first_lines if line.strip()), None)
    if suffix in (".yaml", ".yml"):
        return read_yaml(chunks, mapper)
    if (
        suffix in (".json", *_JSONL_SUFFIXES)
        or first_character is None
        or (first_character in "[{" and suffix not in (".csv", ".tsv"))
    ):
        if is_json_lines(first_lines, mapper, has_jsonl_suffix=suffix in _JSONL_SUFFIXES):
            return read_json_lines(_iter_lines(chunks), mapper)
        return read_json_document(chunks, mapper)
    return read_csv(first_lines, _iter_lines(chunks), mapper)

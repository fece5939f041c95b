"""Reads YAML from parser events, so that no tag executes code and each alias counts at its expanded size."""

from collections.abc import Iterator
from typing import Any

import yaml

from llmguard.datasets.columns import (
    MAX_DEPTH,
    MAX_YAML_CHARS,
    TOO_DEEP_MESSAGE,
    ColumnMapper,
    InvalidRow,
    PlainScalar,
    Row,
)
from llmguard.errors import InputError, LimitError

_TOO_LARGE_MESSAGE = f"over the limit of {MAX_YAML_CHARS:,} characters for YAML, with aliases expanded: use JSONL"
_NODE_CHARS = 16  # The size charged for every node, because an empty node also takes memory and time.


class _Sequence(list[Any]):
    def __init__(self) -> None:
        self.lines: list[int] = []


def read_yaml(chunks: Iterator[str], mapper: ColumnMapper) -> Iterator[Row | InvalidRow]:
    try:
        builder = _DocumentBuilder(yaml.parse(_join_chunks(chunks), Loader=yaml.CSafeLoader))
        documents = builder.build_documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError("not valid YAML: it contains a control character") from None
    for start, document in zip(documents.lines, documents, strict=True):
        for line, record in _extract_records(start, document, mapper):
            yield mapper.build_row(line, record)


def _join_chunks(chunks: Iterator[str]) -> str:
    buffered, size = [], 0
    for chunk in chunks:
        if (size := size + len(chunk)) > MAX_YAML_CHARS:
            raise LimitError(_TOO_LARGE_MESSAGE)
        buffered.append(chunk)
    return "".join(buffered)


def _extract_records(line: int, document: Any, mapper: ColumnMapper) -> list[tuple[int, Any]]:
    lists = [document] if isinstance(document, _Sequence) else []
    if isinstance(document, dict) and not mapper.has_required_columns(document):
        lists = [
            child for child in document.values() if isinstance(child, _Sequence) and any(map(mapper.is_row, child))
        ]
    records = (
        [pair for child in lists for pair in zip(child.lines, child, strict=True)] if lists else [(line, document)]
    )
    return [(line, record) for line, record in records if record != ""]


class _DocumentBuilder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._size = 0

    def build_documents(self) -> _Sequence:
        documents = _Sequence()
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._append_node(documents, event, 0)
        return documents

    def _read_node(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise LimitError(f"line {_get_line_number(event)}: {TOO_DEEP_MESSAGE}")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(f"line {_get_line_number(event)}: undefined alias: quote text that starts with *")
            value, size = self._anchors[event.anchor]
            self._add_size(size, event)
            return value
        size_before = self._size
        self._add_size(_NODE_CHARS + len(getattr(event, "value", "")), event)
        value = self._build_value(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size_before
        return value

    def _build_value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            return event.value if event.style or event.tag == "tag:yaml.org,2002:str" else PlainScalar(event.value)
        if isinstance(event, yaml.MappingStartEvent):
            return self._build_mapping(depth + 1)
        items = _Sequence()
        for member in self._iter_member_events():
            self._append_node(items, member, depth + 1)
        return items

    def _build_mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._iter_member_events():
            key, value = self._read_node(event, depth), self._read_node(next(self._events), depth)
            if not isinstance(key, str):
                raise InputError(
                    f"line {_get_line_number(event)}: a key must be text: quote text that starts with {{ or ["
                )
            parents = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(parent, dict) for parent in parents):
                for parent in reversed(parents):
                    merged.update(parent)
            elif key in own:
                raise InputError(f"line {_get_line_number(event)}: duplicate key: check for a missing `-` before a row")
            else:
                own[str(key)] = value
        return merged | own

    def _iter_member_events(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _append_node(self, items: _Sequence, event: Any, depth: int) -> None:
        items.lines.append(_get_line_number(event))
        items.append(self._read_node(event, depth))

    def _add_size(self, size: int, event: Any) -> None:
        self._size += size
        if self._size > MAX_YAML_CHARS:
            raise LimitError(f"line {_get_line_number(event)}: {_TOO_LARGE_MESSAGE}")


def _get_line_number(event: Any) -> int:
    return int(event.start_mark.line) + 1

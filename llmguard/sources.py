"""Convert the values that users pass as sources, in `watch`, to the sidecar or in a data set, to `Source` records."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from llmguard.records import Source

_TEXT_KEYS = ("text", "page_content", "content")
_ID_KEYS = ("id", "doc_id", "source", "url")
_PASSAGE_KEYS = frozenset((*_TEXT_KEYS, *_ID_KEYS, "title", "tenant", "score", "metadata", "type"))


def _convert_to_text(value: Any) -> str:
    if isinstance(value, Mapping | list):
        return json.dumps(value, ensure_ascii=False, default=_convert_to_builtins)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _convert_to_builtins(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else msgspec.to_builtins(value, enc_hook=str)


def parse_sources(value: Any, to_text: Callable[[Any], str] = _convert_to_text) -> tuple[Source, ...]:
    """Convert one item, or an iterable of items, omitting those without text.

    An item is a `Source`, a passage such as `{"text": ..., "id": ..., "tenant": ...}`, or any other value, which
    `to_text` serializes.
    """
    is_single_item = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    items = [value] if is_single_item else value
    sources = (_parse_source(item, to_text) for item in items if not _is_empty(item))
    return tuple(source for source in sources if source.text and not source.text.isspace())


def _is_empty(item: Any) -> bool:
    return item is None or (isinstance(item, Mapping | list) and not item)


def _parse_source(item: Any, to_text: Callable[[Any], str]) -> Source:
    def convert(value: Any) -> str | None:
        return None if value is None else to_text(value)

    if isinstance(item, Source):
        return Source(convert(item.text) or "", convert(item.id), convert(item.tenant))
    if not isinstance(item, Mapping):
        return Source(to_text(item))
    source_id = convert(next((item[key] for key in _ID_KEYS if item.get(key) is not None), None))
    texts = [item[key] for key in _TEXT_KEYS if isinstance(item.get(key), str)]
    # In a record without a text field, `tenant` may be ordinary data.
    tenant = convert(item.get("tenant")) if len(texts) == 1 else None
    # The answer may rely on any other field, so a record that is not a plain passage is serialized whole.
    if len(texts) != 1 or not _PASSAGE_KEYS.issuperset(item):
        return Source(to_text(item), source_id, tenant)
    title = item.get("title")
    return Source(f"{to_text(title)}\n{texts[0]}" if title else texts[0], source_id, tenant)

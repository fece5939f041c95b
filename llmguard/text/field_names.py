"""Distinguishes JSON keys that are field names from keys that are data, which must not appear in reasons or labels."""

import json
from functools import lru_cache
from typing import Any

import msgspec
from pydantic import BaseModel, PydanticUserError

from llmguard._utils.strings import compile_lazily

MAX_NAME_LENGTH = 48

Schema = bytes | dict[str, Any] | type[BaseModel]

_field_name = compile_lazily(
    r"[_$@]?[a-z][A-Za-z]{0,23}+(?:[_-][A-Za-z]{1,24}+)*+"
    r"(?:(?:(?<=[Ll]ine)|(?<=ress)|(?<=reet)|(?<=[Ll]ast)|(?<=sha)|(?<=iso)|(?<=ipv)|(?<=_[pq]))_?[0-9]{1,3})?"
)
_generated_id = compile_lazily(r"(?:^|[_-])[a-z]*+(?:[A-Z][a-z]?){4}|[_-](?:[a-z]*+[A-Z]){3}|^[a-f]{8,}$")


def is_field_name(key: str) -> bool:
    """Return whether `key` is in snake_case, camelCase or kebab-case and does not look like a generated id."""
    return len(key) <= MAX_NAME_LENGTH and bool(_field_name().fullmatch(key)) and not _generated_id().search(key)


def to_cache_key(schema: Schema) -> bytes | type[BaseModel]:
    """Return a hashable form of `schema`. A dict is serialized on every call, because it may have been mutated."""
    return msgspec.json.encode(schema) if isinstance(schema, dict) else schema


def get_declared_names(schema: Schema | None) -> frozenset[str]:
    """Return the property names in `schema` at any depth, plus `*` if it allows arbitrary keys."""
    return frozenset() if schema is None else _collect_declared_names(to_cache_key(schema))


@lru_cache(maxsize=256)
def _collect_declared_names(schema: bytes | type[BaseModel]) -> frozenset[str]:
    try:
        stack = [json.loads(schema) if isinstance(schema, bytes) else schema.model_json_schema()]
    except (ValueError, RecursionError, PydanticUserError):
        return frozenset()
    names: set[str] = set()
    while stack:
        node = stack.pop()
        if isinstance(node, dict):
            if isinstance(node.get("properties"), dict):
                names.update(node["properties"])
            if isinstance(node.get("additionalProperties"), dict) or "patternProperties" in node:
                names.add("*")
            stack += node.values()
        elif isinstance(node, list):
            stack += node
    return frozenset(names)

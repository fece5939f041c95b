"""Converts Gemini's `Schema`, a subset of OpenAPI in Protocol Buffers' JSON encoding, to JSON Schema."""

import re
from contextlib import suppress
from functools import cache
from typing import Any

from llmguard.providers.content_blocks import JsonObject, get_object, get_objects, get_string

_TYPES = ("type_unspecified", "string", "number", "integer", "boolean", "array", "object", "null")  # By enum number.
_COUNT_KEYWORDS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_COPIED_KEYWORDS = ("required", "minimum", "maximum", "pattern", "title", "description")
_MAX_DEPTH = 100


def get_field(message: Any, name: str) -> Any:
    """Return the field `name`, in camelCase, of a Protocol Buffers message, which may spell it in snake_case."""
    if not isinstance(message, dict):
        return None
    return message[name] if name in message else message.get(_convert_to_snake_case(name))


def get_enum_name(value: Any, names: tuple[str, ...]) -> str:
    """Return the lowercase name of an enum value, which is a name or an index of `names`."""
    return names[value] if type(value) is int and 0 <= value < len(names) else get_string(value).lower()


def convert_schema(schema: Any, depth: int = 0) -> JsonObject:
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return {}
    result = {name: schema[name] for name in _COPIED_KEYWORDS if schema.get(name) is not None}
    if (type_name := get_enum_name(schema.get("type"), _TYPES)) in _TYPES[1:]:
        result["type"] = type_name
    for name in _COUNT_KEYWORDS:
        with suppress(TypeError, ValueError):
            result[name] = int(get_field(schema, name))  # A 64-bit integer is encoded as a string.
    if isinstance(values := schema.get("enum"), list) and values:
        result["enum"] = [_parse_number(value) for value in values] if type_name in ("integer", "number") else values
    for name, keyword in (("properties", "properties"), ("defs", "$defs")):
        if members := get_object(schema.get(name)):
            result[keyword] = {key: convert_schema(member, depth + 1) for key, member in members.items()}
    for name in ("items", "additionalProperties"):
        if (member := get_field(schema, name)) is not None:
            result[name] = member if isinstance(member, bool) else convert_schema(member, depth + 1)
    if alternatives := get_objects(get_field(schema, "anyOf")):
        result["anyOf"] = [convert_schema(alternative, depth + 1) for alternative in alternatives]
    if reference := get_string(schema.get("ref")):
        result["$ref"] = reference.replace("#/defs/", "#/$defs/")
    if not schema.get("nullable"):
        return result
    if result.keys() & {"enum", "anyOf", "$ref"}:
        definitions = {"$defs": result.pop("$defs")} if "$defs" in result else {}
        return {"anyOf": [result, {"type": "null"}], **definitions}
    return result | {"type": [type_name, "null"]} if "type" in result and type_name != "null" else result


def _parse_number(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return float(value)
    return value


@cache
def _convert_to_snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda match: f"_{match[0].lower()}", name)

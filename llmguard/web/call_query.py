"""Parse the URL parameters of the call list and of the JSON API into a `CallFilter`."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
from msgspec import inspect
from starlette.requests import Request

from llmguard.errors import InputError
from llmguard.pipeline.labels import sanitize_identifier
from llmguard.store.call_filter import DIMENSIONS, CallFilter
from llmguard.text.times import parse_time

_GRAFANA_ALL = ("$__all", ".*", ".+")
# These are stored truncated and pseudonymized, so the filter's values must be too.
_IDENTIFIERS = ("workflow", "prompt_template", "model", "user_id", "session_id", "tenant", "tag", "run_id")
_INVISIBLE_CHARACTERS = re.compile("[\0\u200b\u2060\ufeff]")  # They come with ids that are copied from a chat.
_HEXADECIMAL_ID = re.compile(r"[0-9a-f]{32}")
_FIELD_TYPES: dict[str, Any] = {
    field.name: field.type.types[0] if isinstance(field.type, inspect.UnionType) else field.type
    for field in inspect.type_info(CallFilter).fields  # type: ignore[attr-defined]
}


def get_trimmed_params(request: Request) -> dict[str, str]:
    """Return the query parameters that restrict the list, without surrounding whitespace."""
    return dict(_iter_trimmed_params(request))


def _iter_trimmed_params(request: Request) -> Iterable[tuple[str, str]]:
    for name, raw_value in request.query_params.multi_items():
        value = _INVISIBLE_CHARACTERS.sub("", raw_value).strip()
        if value and (name == "q" or value not in _GRAFANA_ALL):
            yield name, value


def parse_request(request: Request, other_names: Collection[str] = ()) -> CallFilter:
    """Return the filter of `request`. Raise InputError for a parameter that is not a field or in `other_names`."""
    known_names = [*CallFilter.__struct_fields__, *other_names]
    for name in request.query_params:
        if name not in known_names:
            suggestions = difflib.get_close_matches(name[:40].lower(), known_names, n=1)
            advice = f"did you mean `{suggestions[0]}`?" if suggestions else f"use {', '.join(sorted(known_names))}"
            raise InputError(f"unknown parameter `{name[:40]}`: {advice}")
    params: dict[str, str] = {}
    for name, value in _iter_trimmed_params(request):
        if params.setdefault(name, value) != value:
            raise InputError(f"`{name}` has several values, but a filter takes one")
    return parse_call_filter({name: value for name, value in params.items() if name not in other_names})


def parse_call_filter(params: Mapping[str, str]) -> CallFilter:
    """Return the filter that has the URL parameters `params`. This is the inverse of `CallFilter.to_params`."""
    call_filter = CallFilter(**{name: _parse_value(name, text) for name, text in params.items()})
    if call_filter.since is not None and call_filter.until is not None and call_filter.since > call_filter.until:
        raise InputError("`since` must not be after `until`")
    if call_filter.subject and not call_filter.signal:
        raise InputError("`subject` requires `signal`")
    return call_filter


def parse_before_id(request: Request) -> str | None:
    before_id = get_trimmed_params(request).get("before")
    if before_id is not None and not _HEXADECIMAL_ID.fullmatch(before_id):
        raise InputError(f"`before` must be a call id, got {before_id[:40]!r}")
    return before_id


def _parse_value(name: str, text: str) -> Any:
    if name in ("since", "until"):
        return parse_time(name, text)
    if name == "run_id" and _HEXADECIMAL_ID.fullmatch(text):
        return text  # A generated id is stored as it is, even if its digits look like a card number.
    if name in _IDENTIFIERS:
        return sanitize_identifier(text)
    if name == "trace_id":
        return text.lower()
    if name == "missing":
        names = tuple(part.strip() for part in text.split(","))
        if not set(names) <= set(DIMENSIONS):
            raise InputError(f"`missing` must list some of {', '.join(sorted(DIMENSIONS))}; got {text[:60]!r}")
        return names
    try:
        value = getattr(msgspec.convert({name: text}, CallFilter, strict=False), name)
    except msgspec.ValidationError:
        value = None
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        if isinstance(_FIELD_TYPES[name], inspect.StrType):
            return text  # msgspec reads "null" as None.
        raise InputError(f"`{name}` must be {_describe_type(_FIELD_TYPES[name])}; got {text[:60]!r}")
    return value


def list_choices(name: str) -> list[str]:
    """Return the values of the field `name` of `CallFilter`, which must be a `Literal`."""
    return list(_FIELD_TYPES[name].values)


def _describe_type(field_type: inspect.Type) -> str:
    if isinstance(field_type, inspect.LiteralType):
        return f"one of {', '.join(map(str, field_type.values))}"
    if isinstance(field_type, inspect.BoolType):
        return "true or false"
    return "a non-negative integer" if isinstance(field_type, inspect.IntType) else "a non-negative number"

"""Flatten a JSON document into its leaves, each with its offsets in the text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct

from llmguard.errors import LimitError

MAX_DEPTH = 200
MAX_KEY_CHARS = 80

_DOCUMENT_START = re.compile(r"\s*+(?:```\w*+\s*+)?(?=[\[{])")
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}\[\]]|[^\s,:{}\[\]"]++')
_WORD_BOUNDARY = re.compile(r"[_\s.]+|(?<=[a-z]{2})(?=[A-Z])")


class JsonField(Struct, frozen=True):
    path: tuple[str, ...]  # The last three keys that lead to the leaf, split into words.
    value: str | bool | None  # A number is kept as its literal.
    start: int  # The offset of the key, or of the value in an array.
    value_start: int
    end: int
    object_starts: tuple[int, ...]  # The offsets of the enclosing objects, outermost first.

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else ""

    @property
    def display_value(self) -> str:
        return self.value if isinstance(self.value, str) else {True: "yes", False: "no", None: "unknown"}[self.value]


class _Container(NamedTuple):
    is_object: bool
    path: tuple[str, ...]
    object_starts: tuple[int, ...]


def parse_json_fields(text: str) -> list[JsonField] | None:
    """Return the leaves of a JSON object or array, which may be in a Markdown fence, or None for any other text."""
    if not (prefix := _DOCUMENT_START.match(text)):
        return None
    start, end = prefix.end(), len(text.rstrip().removesuffix("```"))
    try:
        msgspec.json.decode(text[start:end], type=msgspec.Raw)
        return list(_iter_leaves(text, start, end))
    except (msgspec.DecodeError, UnicodeError):
        return None
    except RecursionError:
        raise _build_depth_error() from None


def _build_depth_error() -> LimitError:
    return LimitError(f"JSON is nested over {MAX_DEPTH} levels deep, the limit for grounding")


def _iter_leaves(text: str, start: int, end: int) -> Iterator[JsonField]:
    stack = [_Container(False, (), ())]
    key: re.Match[str] | None = None
    for token in _TOKEN.finditer(text, start, end):
        is_object, path, object_starts = stack[-1]
        if token[0] in "}]":
            stack.pop()
            continue
        if is_object and not key:
            key = token
            continue
        if key:
            path = (*path[-2:], _WORD_BOUNDARY.sub(" ", msgspec.json.decode(key[0])[:MAX_KEY_CHARS]).strip())
        if token[0] == "{":
            stack.append(_Container(True, path, (*object_starts, token.start())))
        elif token[0] == "[":
            stack.append(_Container(False, path, object_starts))
        else:
            value = msgspec.json.decode(token[0]) if token[0][0] in '"tfn' else token[0]
            yield JsonField(path, value, (key or token).start(), token.start(), token.end(), object_starts)
        if len(stack) > MAX_DEPTH + 1:
            raise _build_depth_error()
        key = None

"""Compare an output with its final value leaf by leaf, in a canonical form in which only real edits differ."""

import dataclasses
import json
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator
from decimal import Decimal
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from llmguard.errors import InputError, LimitError
from llmguard.text.fences import strip_code_fence
from llmguard.text.field_names import Schema, get_declared_names
from llmguard.text.tokenizer import split_words

MAX_DISTANCE_OPERATIONS = 20_000**2  # The limit on text length times edit count for an exact distance.
MAX_WORDS_COMPARED = 30_000

JsonContainer = dict[str, Any] | list[Any]
Path = tuple[str | int, ...]

DATA_LABEL = "*"
MAX_DEPTH = 64
MAX_ALIGNED_ITEMS = 10_000
MAX_GAP_SEARCH_ITEMS = 32

Change = Literal["kept", "changed", "added", "removed"]
ChangeIterator = Iterator[tuple[str, Change]]


def _parse_number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


_decode = msgspec.json.Decoder(float_hook=_parse_number).decode
_encoder = msgspec.json.Encoder(order="sorted")


def parse_container(text: str) -> JsonContainer | None:
    """Parse `text`, fenced or not, as a JSON object or array, reading 500.0 as 500. Return None if it is neither."""
    text = strip_code_fence(text.strip()).lstrip() if "`" in text else text.lstrip()
    if not text.startswith(("{", "[")):
        return None
    try:
        try:
            return _decode(text)  # type: ignore[no-any-return]
        except ValueError:
            return json.loads(text, parse_float=_parse_number, parse_constant=str)  # type: ignore[no-any-return]
    except (ValueError, RecursionError):
        return None


def encode_canonical(value: Any) -> bytes:
    """Encode a JSON value so that equal values give equal bytes, regardless of key order."""
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, sort_keys=True).encode()


def encode_canonical_each(values: list[Any]) -> list[bytes]:
    try:
        return _encoder.encode_lines(values).splitlines()
    except UnicodeEncodeError:
        return list(map(encode_canonical, values))


def normalize_whitespace(text: str) -> str:
    """Normalize line endings and surrounding whitespace, which an HTML form changes without any user edit."""
    return (text.replace("\r\n", "\n") if "\r" in text else text).strip()


class Snapshot(msgspec.Struct, frozen=True):
    """A serialized copy of a value, unaffected by later mutation of that value."""

    text: str
    without_defaults: str  # Omits the fields that a Pydantic model filled with defaults.


def create_snapshot(value: Any) -> Snapshot:
    if isinstance(value, Snapshot):
        return value
    text = as_text(value)
    return Snapshot(text, text if isinstance(value, str | bytes) else _to_json(value, include_defaults=False))


def as_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.text if isinstance(value, Snapshot) else _to_json(value, include_defaults=True)


def _to_json(value: Any, include_defaults: bool) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=partial(_to_jsonable, include_defaults=include_defaults))
    except RecursionError:
        raise LimitError("the value is nested too deeply") from None
    except (TypeError, ValueError):
        raise InputError(f"the {type(value).__name__} contains a value that is not JSON serializable") from None


def _to_jsonable(value: Any, include_defaults: bool) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True, exclude_unset=not include_defaults, exclude_computed_fields=True)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Decimal):
        return float(value)
    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value)


def flatten_leaves(value: Any) -> dict[Path, Any]:
    """Map the path of each scalar or empty container to its value. Plain text is one leaf with the path `()`."""
    container = parse_container(as_text(value))
    leaves: dict[Path, Any] = {}
    stack: list[tuple[Path, Any]] = [((), value if container is None else container)]
    while stack:
        path, node = stack.pop()
        if node and isinstance(node, dict | list):
            children = node.items() if isinstance(node, dict) else enumerate(node)
            stack += reversed([((*path, key), child) for key, child in children])
        else:
            leaves[path] = node
    return leaves


def compute_edit_distance(first: str, second: str) -> float:
    """Return the Levenshtein distance divided by the longer length, estimated from words for long, dissimilar texts."""
    from rapidfuzz.distance import Levenshtein, Postfix, Prefix

    first, second = normalize_whitespace(first), normalize_whitespace(second)
    if first == second:
        return 0.0
    max_length = max(len(first), len(second))
    prefix_length = Prefix.similarity(first, second)
    first, second = first[prefix_length:], second[prefix_length:]
    suffix_length = Postfix.similarity(first, second)
    first, second = first[: len(first) - suffix_length], second[: len(second) - suffix_length]
    max_edits = MAX_DISTANCE_OPERATIONS // max(len(first), len(second))
    edit_count: float = Levenshtein.distance(first, second, score_cutoff=max_edits)
    if edit_count > max_edits:
        edit_count = max(
            edit_count, _compute_word_distance(split_words(first), split_words(second)) * max(len(first), len(second))
        )
    return edit_count / max_length


def _compute_word_distance(first: list[str], second: list[str]) -> float:
    from rapidfuzz.distance import Levenshtein

    max_length = max(len(first), len(second), 1)
    if max_length <= MAX_WORDS_COMPARED:
        return Levenshtein.distance(first, second) / max_length
    # Approximate by the fraction of unshared bigrams, which takes linear time.
    common_bigrams = Counter(pairwise(first)) & Counter(pairwise(second))
    return 1 - common_bigrams.total() / max_length


class Edits(Struct, frozen=True):
    edited: bool
    changes: tuple[tuple[str, Change], ...] = ()  # Each leaf's label, such as "items.*.price", and its change.
    is_text: bool = False  # The original is not a JSON object or array.

    @property
    def fields(self) -> tuple[tuple[str, bool], ...]:
        return tuple((label, change != "kept") for label, change in self.changes)


class Node(NamedTuple):
    """A value in a comparison tree. Its keys and scalars may be represented by hashes."""

    label: str
    kind: Literal["scalar", "object", "array"]
    content: Hashable  # Equal for equal values.
    children: dict[Hashable, "Node"]


def build_scalar_node(label: str, content: Hashable) -> Node:
    return Node(label, "scalar", content, {})


def build_container_node(label: str, kind: Literal["object", "array"], children: dict[Hashable, Node]) -> Node:
    return Node(label, kind, hash((kind, _get_child_contents(children))), children)


class TreeBuilder(NamedTuple):
    """Converts JSON values to nodes. A key that is not in `field_names` is data, and gets `DATA_LABEL`."""

    field_names: Container[str]
    encode_key: Callable[[str], Hashable] = str
    encode_scalar: Callable[[Any], Hashable] = encode_canonical

    def build_tree(self, value: Any, label: str = "", depth: int = 0) -> Node:
        if depth > MAX_DEPTH:
            raise LimitError(f"the value is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, dict):
            children = {
                self.encode_key(key): self.build_tree(item, key if key in self.field_names else DATA_LABEL, depth + 1)
                for key, item in value.items()
            }
            return build_container_node(label, "object", children)
        if isinstance(value, list):
            return build_container_node(
                label,
                "array",
                {index: self.build_tree(item, DATA_LABEL, depth + 1) for index, item in enumerate(value)},
            )
        return build_scalar_node(label, self.encode_scalar(value))


def compare_values(
    original: Any, final: Any, schema_hint: Schema | None = None, field_names: Container[str] = ()
) -> Edits:
    """Compare two values, each of which may be JSON text, a dict, a list, a model, a dataclass or plain text.

    Labels are made of the names in `schema_hint` or, if it has none, in `field_names`.
    """
    builder = TreeBuilder(get_declared_names(schema_hint) or field_names)
    return compare_best_variant(final, lambda text: _compare_texts((as_text(original), text), builder))


def compare_best_variant(final: Any, compare: Callable[[str], Edits]) -> Edits:
    """Compare `final` with and without model defaults, so that a default filled in by parsing is not an edit."""
    final_snapshot = create_snapshot(final)
    results = map(compare, dict.fromkeys([final_snapshot.text, final_snapshot.without_defaults]))
    return min(results, key=lambda edits: (edits.edited, sum(edited for _, edited in edits.fields)))


def _compare_texts(texts: tuple[str, str], builder: TreeBuilder) -> Edits:
    before, after = map(parse_container, texts)
    if before is None and after is None:
        return Edits(normalize_whitespace(texts[0]) != normalize_whitespace(texts[1]), is_text=True)
    old, new = (None if value is None else builder.build_tree(value) for value in (before, after))
    return Edits(encode_canonical(before) != encode_canonical(after), tuple(diff_nodes(old, new)), before is None)


def diff_nodes(old: Node | None, new: Node | None, parent: str = "") -> ChangeIterator:
    """Yield the label and the change of each leaf. None represents a node that is absent on one side."""
    if old and new and old.kind != new.kind and (old.children or new.children):
        yield from diff_nodes(old, None, parent)
        yield from diff_nodes(None, new, parent)
        return
    node = old or new
    if node is None:
        return
    label = f"{parent}.{node.label}" if parent else node.label
    before, after = old.children if old else {}, new.children if new else {}
    if not before and not after:
        if label:
            yield label, _classify_change(old, new)
    elif node.kind == "array":
        for pair in _align_items(list(before.values()), list(after.values())):
            yield from diff_nodes(*pair, label)
    else:
        for key in before | after:
            yield from diff_nodes(before.get(key), after.get(key), label)


def _classify_change(old: Node | None, new: Node | None) -> Change:
    if old and new:
        return "kept" if (old.kind, old.content) == (new.kind, new.content) else "changed"
    return "removed" if old else "added"


def _get_child_contents(children: dict[Hashable, Node]) -> frozenset[Hashable]:
    return frozenset((key, child.content) for key, child in children.items())


def _align_items(old: list[Node], new: list[Node]) -> Iterator[tuple[Node | None, Node | None]]:
    """Pair the items of two lists, so that one insertion does not misalign all later items."""
    from rapidfuzz.distance import Levenshtein

    codes: dict[Hashable, int] = {}
    before, after = ([codes.setdefault(node.content, len(codes)) for node in nodes] for nodes in (old, new))
    blocks = []
    if max(len(old), len(new)) <= MAX_ALIGNED_ITEMS:
        blocks = [(block.a, block.b, block.size) for block in Levenshtein.editops(before, after).as_matching_blocks()]
    old_position = new_position = 0
    for old_start, new_start, size in [*blocks, (len(old), len(new), 0)]:
        yield from _align_unmatched_items(old[old_position:old_start], new[new_position:new_start])
        yield from zip(old[old_start : old_start + size], new[new_start : new_start + size], strict=True)
        old_position, new_position = old_start + size, new_start + size


def _align_unmatched_items(old: list[Node], new: list[Node]) -> list[tuple[Node | None, Node | None]]:
    """Pair changed items in order, placing the insertion or deletion where the pairs are most similar."""
    padding: list[None] = [None] * abs(len(old) - len(new))
    shorter_length = min(len(old), len(new))

    def pad_at(index: int) -> list[tuple[Node | None, Node | None]]:
        padded_old, padded_new = (
            [*nodes[:index], *padding, *nodes[index:]] if len(nodes) == shorter_length else nodes
            for nodes in (old, new)
        )
        return list(zip(padded_old, padded_new, strict=True))

    if not padding or len(old) + len(new) > MAX_GAP_SEARCH_ITEMS:
        return pad_at(shorter_length)
    return max(map(pad_at, range(shorter_length, -1, -1)), key=_count_shared_children)


def _count_shared_children(pairs: list[tuple[Node | None, Node | None]]) -> int:
    return sum(
        len(_get_child_contents(old.children) & _get_child_contents(new.children)) for old, new in pairs if old and new
    )

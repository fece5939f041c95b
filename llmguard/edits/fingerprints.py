"""Fingerprints and `field` labels, which identify the edited fields of an output without storing any of its text.

A fingerprint is a version byte, a kind byte and a 4-byte hash of the whole output. For JSON, MessagePack follows, with
the hashes of the schema's field names and a tree. In the tree, a scalar is a 16-bit hash, a key is a 32-bit hash unless
the schema names it, and a list of scalars or of flat objects with the same keys is a table of hashes.
"""

import struct
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache
from hashlib import blake2b
from itertools import chain, repeat
from typing import Any, Protocol
from zlib import crc32

from msgspec import msgpack

from llmguard.edits.comparison import (
    DATA_LABEL,
    MAX_DEPTH,
    Edits,
    Node,
    TreeBuilder,
    build_container_node,
    build_scalar_node,
    compare_best_variant,
    diff_nodes,
    encode_canonical,
    encode_canonical_each,
    normalize_whitespace,
    parse_container,
)
from llmguard.errors import InputError, LimitError
from llmguard.masking import pseudonymize_identifier
from llmguard.text.field_names import MAX_NAME_LENGTH, Schema, get_declared_names, is_field_name

MAX_BYTES = 16_384  # For a larger tree, only the header is stored.
MAX_CHARACTERS = 1_000_000

_TEXT_PREFIX, _JSON_PREFIX = b"\x01t", b"\x01j"
_HEADER_BYTES = 6
_NAME_HASH_BYTES = 3
_CONTAINERS = frozenset((dict, list))

MIN_CALL_COUNT = 10
MIN_USER_COUNT = 5
ANONYMOUS_CALLS_PER_USER = 4  # Calls without a user may all come from one user, so each counts for less.
MAX_RECENT_CALLS = 200
_MAX_CANDIDATES = 5000
_MAX_NAMES_PER_WORKFLOW = 1000
_MAX_WORKFLOWS = 1000

Occurrence = tuple[str, str | None]  # A call's id and user.


class FieldNames(Protocol):
    """The keys that may appear in labels. Iteration yields those that are known so far."""

    def __contains__(self, key: object, /) -> bool: ...

    def __iter__(self) -> Iterator[str]: ...


class KeySet:
    """Tests whether a fingerprinted output has a key, at any depth."""

    def __init__(self, call_id: str, fingerprints: bytes) -> None:
        self._hasher = _Hasher(call_id, frozenset())
        self._keys: set[str | int] = set()
        stack = [_decode_body(fingerprints)[1]] if len(fingerprints) > _HEADER_BYTES else []
        while stack:
            packed = stack.pop()
            if isinstance(packed, msgpack.Ext):
                self._keys.update(msgpack.decode(packed.data)[0])
            elif isinstance(packed, dict):
                self._keys.update(packed)
                stack += packed.values()
            elif isinstance(packed, list):
                stack += packed

    def __contains__(self, key: object) -> bool:
        return key in self._keys or self._hasher.hash_key(str(key)) in self._keys


def compute_fingerprints(call_id: str, output_text: str, schema_hint: Schema | None = None) -> bytes:
    value = parse_container(output_text)
    if value is None:
        return _build_text_header(call_id, output_text)
    header = _build_json_header(call_id, value)
    if len(output_text) > MAX_CHARACTERS:
        return header
    declared = get_declared_names(schema_hint)
    try:
        body = msgpack.encode((_hash_names(declared), _Hasher(call_id, declared).pack(value, 0)))
    except LimitError:
        return header
    return header + body if len(body) <= MAX_BYTES else header


def compare_with_fingerprints(call_id: str, fingerprints: bytes, final: Any, field_names: FieldNames = ()) -> Edits:
    """Compare `final` with the output that was fingerprinted. `field_names` applies if that had no schema."""
    if (
        fingerprints[:2] not in (_TEXT_PREFIX, _JSON_PREFIX)
        or not _HEADER_BYTES <= len(fingerprints) <= _HEADER_BYTES + MAX_BYTES
    ):
        raise InputError("the fingerprints are corrupt or were written by a later version of llmguard")
    return compare_best_variant(final, lambda text: _compare_text(call_id, fingerprints, text, field_names))


def get_schema_names(fingerprints: bytes | None) -> Container[str] | None:
    """Return the field names of the schema that the fingerprinted output had, or None if it had no schema."""
    hashes = _decode_body(fingerprints)[0] if fingerprints and len(fingerprints) > _HEADER_BYTES else None
    return _HashedNames(hashes) if hashes else None


def _decode_body(fingerprints: bytes) -> tuple[bytes, Any]:
    try:
        return msgpack.decode(fingerprints[_HEADER_BYTES:], type=tuple[bytes, Any])
    except (ValueError, TypeError, RecursionError):
        raise InputError("the fingerprints are corrupt") from None


def _compare_text(call_id: str, fingerprints: bytes, text: str, field_names: FieldNames) -> Edits:
    if fingerprints.startswith(_TEXT_PREFIX):
        return Edits(_build_text_header(call_id, text) != fingerprints, is_text=True)
    value = parse_container(text)
    edited = value is None or _build_json_header(call_id, value) != fingerprints[:_HEADER_BYTES]
    if len(fingerprints) == _HEADER_BYTES or len(text) > MAX_CHARACTERS:
        return Edits(edited)
    hasher = _Hasher(call_id, frozenset())
    name_hashes, packed = _decode_body(fingerprints)
    builder = TreeBuilder(
        _HashedNames(name_hashes) if name_hashes else field_names, hasher.hash_key, hasher.hash_scalar
    )
    try:
        new = None if value is None else builder.build_tree(value)
    except LimitError:
        return Edits(edited)
    known_names: Iterable[str] = () if name_hashes else field_names
    try:
        old = hasher.unpack(packed, {hasher.hash_key(name): name for name in known_names})
    except (ValueError, TypeError, RecursionError, struct.error):
        raise InputError("the fingerprints are corrupt") from None
    return Edits(edited, tuple(diff_nodes(old, new)))


def _build_text_header(call_id: str, text: str) -> bytes:
    return (
        _TEXT_PREFIX
        + blake2b((call_id + normalize_whitespace(text)).encode(errors="surrogatepass"), digest_size=4).digest()
    )


def _build_json_header(call_id: str, value: Any) -> bytes:
    return _JSON_PREFIX + blake2b(call_id.encode() + encode_canonical(value), digest_size=4).digest()


def _hash_name(name: str) -> bytes:
    return blake2b(encode_canonical(name), digest_size=_NAME_HASH_BYTES).digest()


@lru_cache(maxsize=256)
def _hash_names(names: frozenset[str]) -> bytes:
    return b"".join(sorted(map(_hash_name, names)))


class _HashedNames:
    """The schema's hashed field names, used to decide whether a key that the user added is data."""

    def __init__(self, hashes: bytes) -> None:
        self._hashes = {hashes[start : start + _NAME_HASH_BYTES] for start in range(0, len(hashes), _NAME_HASH_BYTES)}

    def __contains__(self, name: object) -> bool:
        return _hash_name(str(name)) in self._hashes


class _Hasher:
    def __init__(self, call_id: str, declared: frozenset[str]) -> None:
        self._salt = crc32(call_id.encode())
        self._declared = declared

    def hash_key(self, key: str) -> int:
        return crc32(encode_canonical(key), self._salt)

    def hash_scalar(self, value: Any) -> int:
        return crc32(encode_canonical(value), self._salt) & 0xFFFF

    def pack(self, value: Any, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise LimitError(f"the output is nested more than {MAX_DEPTH} levels deep")
        if type(value) is dict:
            packed = [
                self.pack(item, depth + 1) if type(item) in _CONTAINERS else self.hash_scalar(item)
                for item in value.values()
            ]
            return dict(zip(self._pack_keys(value), packed, strict=True))
        item_types = set(map(type, value))
        if item_types.isdisjoint(_CONTAINERS):
            return self._pack_hashes(value)
        if item_types == {dict} and value[0] and list(chain.from_iterable(value)) == list(value[0]) * len(value):
            cells = list(chain.from_iterable(map(dict.values, value)))
            if _CONTAINERS.isdisjoint(map(type, cells)):
                return msgpack.Ext(0, msgpack.encode((self._pack_keys(value[0]), self._pack_hashes(cells))))
        return [self.pack(item, depth + 1) if type(item) in _CONTAINERS else self.hash_scalar(item) for item in value]

    def _pack_keys(self, fields: dict[str, Any]) -> list[str | int]:
        return [key if key in self._declared else self.hash_key(key) for key in fields]

    def _pack_hashes(self, scalars: list[Any]) -> bytes:
        """Return the low bytes of the scalars' hashes, followed by the high bytes."""
        full_hashes = struct.pack(f"<{len(scalars)}I", *map(crc32, encode_canonical_each(scalars), repeat(self._salt)))
        return full_hashes[0::4] + full_hashes[1::4]

    def unpack(self, packed: Any, names_by_hash: Mapping[int, str], label: str = "", depth: int = 0) -> Node:
        if depth > MAX_DEPTH:
            raise ValueError(f"the tree is nested more than {MAX_DEPTH} levels deep")
        if isinstance(packed, msgpack.Ext):
            keys, hashes = msgpack.decode(packed.data, type=tuple[list[str | int], bytes])
            cells = _unpack_hashes(hashes)
            packed = [dict(zip(keys, row, strict=True)) for row in zip(*[iter(cells)] * len(keys), strict=True)]
        elif isinstance(packed, bytes):
            packed = _unpack_hashes(packed)
        children: dict[Hashable, Node] = {}
        if isinstance(packed, list):
            children.update(enumerate(self.unpack(item, names_by_hash, DATA_LABEL, depth + 1) for item in packed))
            return build_container_node(label, "array", children)
        if isinstance(packed, dict):
            for key, item in packed.items():
                is_name = isinstance(key, str)
                name = key if is_name else names_by_hash.get(key, DATA_LABEL)
                children[self.hash_key(key) if is_name else key] = self.unpack(item, names_by_hash, name, depth + 1)
            return build_container_node(label, "object", children)
        return build_scalar_node(label, packed)


def _unpack_hashes(planes: bytes) -> list[int]:
    half = len(planes) // 2
    return [low | high << 8 for low, high in zip(planes[:half], planes[half:], strict=True)]


class FieldNameHistory:
    """Learns the keys that recur in a workflow's outputs and feedback. It keeps them only in memory.

    Only such a key may be a value of the `field` label. Any other key may be user data, such as a name.
    """

    def __init__(self) -> None:
        self._names: dict[str, set[str]] = {}
        self._candidates: dict[tuple[str, str], dict[str, str | None]] = {}  # The user of each call, by call id.

    def get_names(self, workflow: str) -> set[str]:
        if workflow not in self._names and len(self._names) >= _MAX_WORKFLOWS:
            return set()
        return self._names.setdefault(workflow, set())

    def try_admit(self, workflow: str, key: str, occurrences: Iterable[Occurrence]) -> bool:
        """Count the calls that have `key`. Return whether `key` now recurs."""
        users_by_call = self._candidates.pop((workflow, key), {})
        users_by_call.update(occurrences)
        users = list(users_by_call.values())
        user_count = len(set(users) - {None}) + users.count(None) // ANONYMOUS_CALLS_PER_USER
        names = self.get_names(workflow)
        if len(users) >= MIN_CALL_COUNT and user_count >= MIN_USER_COUNT and len(names) < _MAX_NAMES_PER_WORKFLOW:
            names.add(key)
            return True
        self._candidates[workflow, key] = dict(list(users_by_call.items())[-MAX_RECENT_CALLS:])
        if len(self._candidates) > _MAX_CANDIDATES:
            del self._candidates[next(iter(self._candidates))]
        return False


class RecurringNames:
    """The field names for the feedback on one call that has no schema. A lookup counts the key for that call.

    `list_recent_calls` is called only for a key that is not yet known to recur.
    """

    def __init__(
        self,
        history: FieldNameHistory,
        workflow: str,
        call: Occurrence,
        configured_names: frozenset[str],
        list_recent_calls: Callable[[], list[tuple[Occurrence, KeySet]]],
    ) -> None:
        self._history = history
        self._workflow = workflow
        self._call = call
        self._configured_names = configured_names
        self._list_recent_calls = list_recent_calls
        self._results: dict[str, bool] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._configured_names | self._history.get_names(self._workflow))

    def __contains__(self, key: object) -> bool:
        key = str(key)
        if key in self._configured_names or key in self._history.get_names(self._workflow):
            return True
        if key not in self._results and len(self._results) < _MAX_NAMES_PER_WORKFLOW:
            self._results[key] = _is_identifier(key) and self._try_admit(key)
        return self._results.get(key, False)

    def _try_admit(self, key: str) -> bool:
        occurrences = [call for call, keys in self._list_recent_calls() if key in keys]
        return self._history.try_admit(self._workflow, key, [*occurrences, self._call])


def _is_identifier(key: str) -> bool:
    """Return whether `key` has the form of a field name, capitalized or not, and holds no personal data."""
    return is_field_name(key[:1].lower() + key[1 : MAX_NAME_LENGTH + 1]) and pseudonymize_identifier(key) == key

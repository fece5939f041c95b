"""Content-addressed, reference-counted storage for the messages and sources that calls repeat.

Each turn of a chat resends its history, so storing whole prompts takes quadratic space, and so does a flat list of
message ids per call. A sequence is therefore stored as a Merkle tree. Its leaves are the items, and each inner node is
the concatenated ids of its children. Node boundaries depend on content and not on position, so appending, dropping or
replacing items changes O(log n) nodes.

A node's id is its height (one byte, 0 for a leaf) followed by a hash of its content. Every transaction locks nodes by
descending height and then by id, so concurrent writers on PostgreSQL cannot deadlock.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import sqlalchemy as sa

from llmguard.store import sql
from llmguard.store.schema import text_nodes

_ID_BYTES = 21
_MIN_CHILDREN, _MEAN_CHILDREN, _MAX_CHILDREN = 2, 8, 32
_ADD_ON_CONFLICT = (
    "ON CONFLICT (id) DO UPDATE SET reference_count = text_nodes.reference_count + excluded.reference_count"
)
_SELECT_CONTENTS = sa.select(text_nodes.c.id, text_nodes.c.content).where(
    text_nodes.c.id.in_(sa.bindparam("node_ids", expanding=True))
)
_SELECT_REFERENCE_COUNTS = sa.select(text_nodes.c.id, text_nodes.c.reference_count).where(
    text_nodes.c.id.in_(sa.bindparam("node_ids", expanding=True))
)
_SUBTRACT_REFERENCES = (
    text_nodes.update()
    .where(text_nodes.c.id == sa.bindparam("node_id"))
    .values(reference_count=text_nodes.c.reference_count - sa.bindparam("count"))
)


def build_tree(items: Sequence[bytes]) -> tuple[bytes, dict[bytes, bytes]]:
    """Return the id of the root over the non-empty `items`, and the content of each node by id."""
    nodes: dict[bytes, bytes] = {}
    contents, height = items, 0
    while True:
        node_ids = [bytes([height]) + hashlib.sha256(content).digest()[: _ID_BYTES - 1] for content in contents]
        nodes.update(zip(node_ids, contents, strict=True))
        if len(node_ids) == 1:
            return node_ids[0], nodes
        contents, height = list(_group_node_ids(node_ids)), height + 1


def add_references(db: sa.Connection, root_ids: Iterable[bytes], nodes: Mapping[bytes, bytes]) -> None:
    """Add one reference to each of `root_ids`, and insert those of their `nodes` that are not stored."""
    pending = Counter(root_ids)
    while pending:
        height, counts = _pop_highest_level(pending)
        rows = [(node_id, count, nodes[node_id]) for node_id, count in counts.items()]
        sql.insert_rows(db, text_nodes, rows, _ADD_ON_CONFLICT)
        if height == 0:
            return
        for batch in sql.iter_batches(list(counts)):
            for node_id, total in db.execute(_SELECT_REFERENCE_COUNTS, {"node_ids": batch}).all():
                if total == counts[node_id]:  # The node is new. An existing one already references its children.
                    pending.update(split_child_ids(nodes[node_id]))


def remove_references(db: sa.Connection, root_ids: Iterable[bytes]) -> list[bytes]:
    """Remove one reference from each of `root_ids`, delete the unreferenced nodes, and return their ids."""
    pending = Counter(root_ids)
    deleted_ids: list[bytes] = []
    while pending:
        height, counts = _pop_highest_level(pending)
        db.execute(_SUBTRACT_REFERENCES, [{"node_id": node_id, "count": count} for node_id, count in counts.items()])
        for batch in sql.iter_batches(list(counts)):
            is_unreferenced = text_nodes.c.id.in_(batch) & (text_nodes.c.reference_count == 0)
            if height > 0:
                for content in db.scalars(sa.select(text_nodes.c.content).where(is_unreferenced)).all():
                    pending.update(split_child_ids(content))
            deleted_ids += db.scalars(sa.select(text_nodes.c.id).where(is_unreferenced))
            db.execute(text_nodes.delete().where(is_unreferenced))
    return deleted_ids


def load_items(db: sa.Connection, root_id: bytes) -> list[bytes] | None:
    """Return the leaves under `root_id` in order, or None if another transaction has deleted the tree."""
    node_ids = [root_id]
    while True:
        contents: dict[bytes, bytes] = {}
        for batch in sql.iter_batches(list(set(node_ids))):
            contents.update(db.execute(_SELECT_CONTENTS, {"node_ids": batch}).all())
        if not contents.keys() >= set(node_ids):
            return None
        if get_height(node_ids[0]) == 0:
            return [contents[node_id] for node_id in node_ids]
        node_ids = [child_id for node_id in node_ids for child_id in split_child_ids(contents[node_id])]


def _group_node_ids(node_ids: Sequence[bytes]) -> Iterator[bytes]:
    """Yield the content of each parent of `node_ids`."""
    start = 0
    for end, node_id in enumerate(node_ids, 1):
        is_boundary = end - start >= _MIN_CHILDREN and node_id[-1] % _MEAN_CHILDREN == 0
        if is_boundary or end - start == _MAX_CHILDREN or end == len(node_ids):
            yield b"".join(node_ids[start:end])
            start = end


def _pop_highest_level(pending: Counter[bytes]) -> tuple[int, dict[bytes, int]]:
    """Remove the nodes of the greatest height from `pending`. Return that height, and their counts in lock order."""
    height = max(map(get_height, pending))
    return height, {node_id: pending.pop(node_id) for node_id in sorted(pending) if get_height(node_id) == height}


def get_height(node_id: bytes) -> int:
    return node_id[0]


def split_child_ids(content: bytes) -> list[bytes]:
    return [content[start : start + _ID_BYTES] for start in range(0, len(content), _ID_BYTES)]

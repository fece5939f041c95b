"""Full-text search of the stored prompts, sources, answers and tool calls.

Each row of `texts` and each node of `text_nodes` is one document, so a message is indexed once however many calls
repeat it. `search_links` leads from a document up the tree to the texts that contain it. Indexing is not on the write
path: a periodic task does it in batches, and a search first indexes what is pending.
"""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from typing import Any

import msgspec
import sqlalchemy as sa

from llmguard.errors import InputError
from llmguard.masking import Masker
from llmguard.records import Prompt, Source, ToolCall
from llmguard.store import search_index, sql
from llmguard.store.engine import Store, get_mask_key
from llmguard.store.schema import search_documents, search_links, text_nodes, texts
from llmguard.store.text_nodes import get_height, split_child_ids
from llmguard.text.search_terms import MAX_QUERY_CHARS, Term, normalize_text, parse_query

_BATCH_SIZE, _BATCH_BYTES = sql.MAX_IN_LIST_SIZE, 4 * 2**20
_INDEXER_LOCK_ID = 0x6C6C6D73
_YIELD_INTERVAL_SECONDS, _YIELD_SECONDS = 0.5, 0.1  # SQLite's busy handler retries every 100 ms.
_IS_NEW_TEXT = sa.text("NOT searchable")  # As in the partial indexes.
_IS_PENDING = sa.text("pending")


class _Document(msgspec.Struct):
    """The searchable fields of a `Transcript`, a `Message` and a `Source`."""

    answer: str = ""
    text: str = ""
    id: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    prompt: Prompt = Prompt()
    sources: tuple[Source, ...] = ()


_DOCUMENT_DECODER = msgspec.json.Decoder(_Document)


def has_pending_texts(db: sa.Connection) -> bool:
    """Return whether a search would miss some stored text."""
    has_new_text = sa.exists().select_from(texts).where(_IS_NEW_TEXT)
    return bool(db.scalar(sa.select(has_new_text | sa.exists().select_from(search_documents).where(_IS_PENDING))))


def index_pending_texts(store: Store, timeout_seconds: float = math.inf) -> bool:
    """Index texts in short transactions until none is pending, and return False if `timeout_seconds` passed first."""
    deadline, next_yield = (time.monotonic() + seconds for seconds in (timeout_seconds, _YIELD_INTERVAL_SECONDS))
    while True:
        with store.read() as db:
            if not has_pending_texts(db):
                return True
        if time.monotonic() > deadline:
            return False
        with store.write() as db:
            if store.is_postgres:
                db.execute(sa.select(sa.func.pg_advisory_xact_lock(_INDEXER_LOCK_ID)))
            row_count = _create_documents(db) + _index_documents(db)
        # With no rows, another transaction is deleting the pending ones.
        if time.monotonic() > next_yield or not row_count:
            time.sleep(_YIELD_SECONDS)
            next_yield = time.monotonic() + _YIELD_INTERVAL_SECONDS


def purge_deleted_texts(store: Store, min_deleted_share: float = 0) -> bool:
    """Rebuild the shards of the index that have the words of deleted texts. Return False if there is none."""
    has_purged = False
    while True:
        with store.write() as db:
            if not search_index.purge_next_shard(db, min_deleted_share):
                return has_purged
        has_purged = True
        index_pending_texts(store)


def delete_documents(db: sa.Connection, text_ids: Sequence[str], node_ids: Sequence[bytes]) -> None:
    """Delete the documents of deleted texts and nodes. `purge_deleted_texts` must follow."""
    for column, keys in ((search_documents.c.text_id, text_ids), (search_documents.c.node_id, node_ids)):
        for batch in sql.iter_batches(keys):
            if document_ids := db.scalars(sa.select(search_documents.c.id).where(column.in_(batch))).all():
                db.execute(search_links.delete().where(search_links.c.parent_id.in_(document_ids)))
                search_index.remove_documents(db, document_ids)


def _create_documents(db: sa.Connection) -> int:
    """Create the documents and links of a batch of new texts and of their new nodes. Return the number of texts."""
    query = sa.select(texts.c.call_id, texts.c.messages_root, texts.c.sources_root).where(_IS_NEW_TEXT)
    # While a text is locked, its nodes cannot be deleted.
    rows = db.execute(query.order_by(texts.c.call_id).limit(_BATCH_SIZE).with_for_update(skip_locked=True)).all()
    if not rows:
        return 0
    new_ids = count((db.scalar(sa.select(sa.func.max(search_documents.c.id))) or 0) + 1)
    documents: list[tuple[Any, ...]] = [(next(new_ids), row.call_id, None, True) for row in rows]
    children = {document[0]: list(filter(None, row[1:])) for document, row in zip(documents, rows, strict=True)}
    document_ids: dict[bytes, int] = {}
    links: set[tuple[int, int]] = set()
    while children:
        node_ids = list({node_id for child_ids in children.values() for node_id in child_ids} - document_ids.keys())
        document_ids.update(_iter_rows(db, search_documents.c.node_id, node_ids, search_documents.c.id))
        new_nodes = {node_id: next(new_ids) for node_id in node_ids if node_id not in document_ids}
        document_ids |= new_nodes
        documents += [(number, None, node_id, get_height(node_id) == 0) for node_id, number in new_nodes.items()]
        links.update((document_ids[child], parent) for parent, child_ids in children.items() for child in child_ids)
        inner_nodes = _iter_rows(db, text_nodes.c.id, list(filter(get_height, new_nodes)), text_nodes.c.content)
        children = {new_nodes[node_id]: split_child_ids(content) for node_id, content in inner_nodes}
    sql.insert_rows(db, search_documents, documents)
    if links:
        sql.insert_rows(db, search_links, sorted(links))
    db.execute(texts.update().where(texts.c.call_id.in_([row.call_id for row in rows])).values(searchable=True))
    return len(rows)


def _iter_rows(
    db: sa.Connection, key: sa.Column[Any], values: Sequence[bytes], column: sa.Column[Any]
) -> Iterator[Any]:
    for batch in sql.iter_batches(values):
        yield from db.execute(sa.select(key, column).where(key.in_(batch))).all()


def _index_documents(db: sa.Connection) -> int:
    """Add a batch of pending documents to the index, and return their number."""
    source = search_documents.outerjoin(texts, texts.c.call_id == search_documents.c.text_id).outerjoin(
        text_nodes, text_nodes.c.id == search_documents.c.node_id
    )
    size = sa.func.coalesce(sa.func.length(texts.c.transcript), sa.func.length(text_nodes.c.content), 0)
    query = sa.select(search_documents.c.id).select_from(source).order_by(search_documents.c.id)
    pending = query.add_columns(size).where(_IS_PENDING).limit(_BATCH_SIZE)
    sizes: dict[int, int] = dict(db.execute(pending.with_for_update(skip_locked=True, of=search_documents)).all())
    offsets = zip(sizes, accumulate(sizes.values(), initial=0), strict=False)
    document_ids = [document_id for document_id, offset in offsets if offset < _BATCH_BYTES]
    in_batch = search_documents.c.id.in_(document_ids)
    content = sa.func.coalesce(texts.c.transcript, text_nodes.c.content)
    rows = db.execute(query.add_columns(search_documents.c.node_id, content).where(in_batch)).all()
    leaves = [(number, data) for number, node_id, data in rows if data and not (node_id and get_height(node_id))]
    search_index.add_documents(db, [(number, normalize_text(_extract_text(data))) for number, data in leaves])
    db.execute(search_documents.update().where(in_batch).values(pending=False))
    return len(document_ids)


def _extract_text(content: bytes) -> str:
    document = _DOCUMENT_DECODER.decode(content)
    messages = document.prompt.messages
    tool_calls = [*document.tool_calls, *(tool_call for message in messages for tool_call in message.tool_calls)]
    parts = [document.answer, document.id or "", document.text, *(message.text for message in messages)]
    parts += [f"{source.id or ''} {source.text}" for source in document.sources]
    return " ".join([*parts, *(f"{tool_call.name} {tool_call.arguments}" for tool_call in tool_calls)])


def list_match_queries(db: sa.Connection, query: str) -> list[sa.Select[Any]]:
    """Return queries whose union is the ids of the texts that have every phrase of `query`, in any of their parts."""
    if len(query) > MAX_QUERY_CHARS:
        raise InputError(f"`q` must have at most {MAX_QUERY_CHARS:,} characters, got {len(query):,}")
    phrases = parse_query(query)
    # Stored text is masked, so an email address in the query has to become the same surrogate.
    masked_phrases = parse_query(Masker(get_mask_key(db)).mask(query))
    alternatives = [phrases] if masked_phrases == phrases else [phrases, masked_phrases]
    return [_select_matching_texts(db, alternative) for alternative in alternatives if alternative]


def _select_matching_texts(db: sa.Connection, phrases: Sequence[Term]) -> sa.Select[Any]:
    # Each phrase is a bit. A document passes its bits to all its ancestors, so the tree is walked once.
    bits = [1 << index for index in range(len(phrases))]
    hits = sa.union_all(
        *(
            sa.select(search_index.select_documents(db, phrase), sa.literal_column(str(bit)).label("bit"))
            for phrase, bit in zip(phrases, bits, strict=True)
        )
    ).subquery()
    mask = sa.cast(sa.func.sum(hits.c.bit), sa.BigInteger).label("mask")
    reached = sa.select(hits.c.id, mask).group_by(hits.c.id).cte(recursive=True)
    parents = sa.select(search_links.c.parent_id, reached.c.mask).where(search_links.c.child_id == reached.c.id)
    reached = reached.union(parents)
    has_all_bits = sa.and_(*(sa.func.max(reached.c.mask.bitwise_and(bit)) > 0 for bit in bits))
    matches = sa.select(reached.c.id).group_by(reached.c.id).having(has_all_bits)
    return sa.select(search_documents.c.text_id).where(search_documents.c.id.in_(matches))

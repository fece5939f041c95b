"""The full-text index of each database: it maps a normalized phrase to the ids of the documents that contain it.

A deletion from an FTS5 table leaves the document's words in the file until all segments are merged. The SQLite index is
therefore split by document id into shards, and a shard with deleted documents is dropped and filled again.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from llmguard.errors import StoreError
from llmguard.store import sql
from llmguard.store.engine import Store, get_driver_message
from llmguard.store.schema import search_documents
from llmguard.text.search_terms import MAX_QUERY_CHARS, Term, truncate_tokens

DOCUMENTS_PER_SHARD = 16_384
TABLE_NAME = "search_text"  # The table on PostgreSQL, and the prefix of the shards on SQLite.

_GIN_INDEX = "search_text_by_token"
# A tsvector holds at most 1 MB. Consecutive chunks overlap by the length of a query, so no phrase is split.
_CHUNK_CHARS, _OVERLAP_CHARS = 80_000, 6 * MAX_QUERY_CHARS
# `vector` is generated from `tokens` without PostgreSQL's text search parser, whose tokens depend on the locale.
_chunks = sa.table(TABLE_NAME, sa.column("document_id"), sa.column("tokens", sa.Text), sa.column("vector"))
_IS_DELETED = search_documents.c.text_id.is_(None) & search_documents.c.node_id.is_(None)
_LIST_SHARDS = sa.text(
    f"SELECT name FROM sqlite_master WHERE name GLOB '{TABLE_NAME}_*' AND sql LIKE 'CREATE VIRTUAL TABLE %'"
)


def add_documents(db: sa.Connection, documents: Sequence[tuple[int, str]]) -> None:
    """Index each pair of a document id and its normalized text. The ids must be ascending."""
    if db.dialect.name != "sqlite":
        rows = [(document_id, chunk) for document_id, text in documents for chunk in _iter_chunks(text)]
        if rows:
            db.exec_driver_sql(f"INSERT INTO {TABLE_NAME} (document_id, tokens) VALUES (%s, %s)", rows)
        return
    for shard, shard_documents in groupby(documents, key=lambda document: document[0] // DOCUMENTS_PER_SHARD):
        name = f"{TABLE_NAME}_{shard}"
        options = "content='', columnsize=0, tokenize='ascii'"
        db.exec_driver_sql(f"CREATE VIRTUAL TABLE IF NOT EXISTS {name} USING fts5(tokens, {options})")
        db.exec_driver_sql(f"INSERT INTO {name} (rowid, tokens) VALUES (?, ?)", list(shard_documents))


def _iter_chunks(normalized_text: str) -> Iterator[str]:
    """Yield substrings of whole tokens. Each token has a space on both sides."""
    text, start = f" {' '.join(truncate_tokens(normalized_text))} ", 0
    while len(text) - start > _CHUNK_CHARS:
        end = text.rindex(" ", start, start + _CHUNK_CHARS)
        yield text[start : end + 1]
        start = text.index(" ", end - _OVERLAP_CHARS)
    if text.strip():
        yield text[start:]


def select_documents(db: sa.Connection, term: Term) -> sa.Subquery:
    """Return a subquery whose column `id` has the documents that contain `term`. It may include deleted ones."""
    if db.dialect.name != "sqlite":
        from sqlalchemy.dialects.postgresql import TSQUERY

        tokens = truncate_tokens(term[0])
        operator, operands = (" | ", term) if len(term) > 1 else (" & ", tuple(set(tokens)))
        has_tokens = operator.join(f"'{token}'" for token in operands)
        query = sa.select(_chunks.c.document_id.label("id")).distinct()
        query = query.where(_chunks.c.vector.bool_op("@@")(sa.cast(has_tokens, TSQUERY)))
        if len(tokens) > 1:
            query = query.where(sql.build_contains(_chunks.c.tokens, f" {' '.join(tokens)} "))
        return query.subquery()
    # A normalized phrase has no quotes, so in quotes it is never FTS5 syntax.
    expression = sa.literal(" OR ".join(f'"{phrase}"' for phrase in term))
    shards = [
        sa.table(name, sa.column("rowid", sa.BigInteger), sa.column("tokens")) for name in db.scalars(_LIST_SHARDS)
    ]
    queries: list[Any] = [
        sa.select(shard.c.rowid.label("id")).where(shard.c.tokens.bool_op("MATCH")(expression)) for shard in shards
    ]
    queries = queries or [sa.select(sa.literal(0).label("id")).where(sa.false())]
    # A compound SELECT has at most 500 terms.
    return sa.union_all(*(sa.union_all(*batch).subquery().select() for batch in sql.iter_batches(queries))).subquery()


def remove_documents(db: sa.Connection, document_ids: Sequence[int]) -> None:
    """Remove documents from the results. On SQLite, their words stay in the index until `purge_next_shard`."""
    is_removed = search_documents.c.id.in_(document_ids)
    if db.dialect.name == "sqlite":
        db.execute(search_documents.update().where(is_removed).values(text_id=None, node_id=None, pending=False))
    else:
        db.execute(search_documents.delete().where(is_removed))
        db.execute(_chunks.delete().where(_chunks.c.document_id.in_(document_ids)))


def purge_next_shard(db: sa.Connection, min_deleted_share: float) -> bool:
    """Drop a shard in which at least `min_deleted_share` of the documents are deleted, and mark the rest pending.

    Return False if there is no such shard.
    """
    shard_number = (search_documents.c.id // DOCUMENTS_PER_SHARD).label("shard")
    query = sa.select(shard_number, sa.func.count()).where(_IS_DELETED).group_by(sa.text("shard"))
    for shard, deleted_count in db.execute(query).all():
        in_shard = search_documents.c.id.between(shard * DOCUMENTS_PER_SHARD, (shard + 1) * DOCUMENTS_PER_SHARD - 1)
        total_count = db.execute(sa.select(sa.func.count()).where(in_shard)).scalar_one()
        if deleted_count >= min_deleted_share * total_count:
            if db.dialect.name == "sqlite":  # PostgreSQL has deleted documents only from `move-store`.
                db.exec_driver_sql(f"DROP TABLE IF EXISTS {TABLE_NAME}_{shard}")
                db.execute(search_documents.update().where(in_shard).values(pending=True))
            db.execute(search_documents.delete().where(in_shard, _IS_DELETED))
            return True
    return False


def get_postgres_index_bytes(db: sa.Connection) -> int:
    return int(db.scalar(sa.select(sa.func.pg_relation_size(sa.literal_column(f"'{_GIN_INDEX}'")))) or 0)


def rebuild_postgres_index(store: Store) -> None:
    """Rebuild the GIN index without blocking its users. VACUUM leaves the words of deleted rows in it."""
    with store.read() as db:
        db = db.execution_options(isolation_level="AUTOCOMMIT")
        try:
            db.exec_driver_sql(f"DROP INDEX CONCURRENTLY IF EXISTS {_GIN_INDEX}_ccnew")  # Of an interrupted rebuild.
            db.exec_driver_sql(f"REINDEX INDEX CONCURRENTLY {_GIN_INDEX}")
        except sa.exc.DBAPIError as error:
            raise StoreError(
                f"the rows are deleted, but the index {_GIN_INDEX} still has their words: {get_driver_message(error)}"
            ) from None

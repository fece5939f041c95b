"""Copy an embedded store into an empty PostgreSQL one, in one transaction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import sqlalchemy as sa

from llmguard.errors import InputError, StoreError
from llmguard.records import Job
from llmguard.store import sql
from llmguard.store.engine import Store, get_driver_message, redact_store_url
from llmguard.store.jobs import enqueue_jobs, get_queue_depth
from llmguard.store.schema import (
    drift_state,
    jobs,
    judge_probes,
    judge_spend,
    meta,
    metadata,
    search_documents,
    store_limits,
    task_leases,
    ui_sessions,
)

_BATCH_SIZE = 500
# A worker or the UI writes to these tables even without traffic, so the source's rows replace the target's.
_REPLACEABLE_TABLES = (task_leases, drift_state, judge_spend, judge_probes, store_limits, ui_sessions)


def copy_store(source_url: str, target_url: str, on_progress: Callable[[int, int], object]) -> dict[str, int]:
    """Return the row count per table. `on_progress` is called with the numbers of copied and total rows."""
    if not source_url.startswith("sqlite:"):
        raise InputError(
            f"the source must be a SQLite store, got {redact_store_url(source_url)}: pass its file with --from"
        )
    if not target_url.startswith("postgres"):
        raise InputError("the target must be a URL of the form postgresql://USER@HOST/DATABASE")
    with closing(Store.open(source_url, create=False)) as source, closing(Store.open(target_url)) as target:
        try:
            with source.read() as source_db, target.write() as target_db:
                return _copy_tables(source_db, target_db, on_progress)
        except (sa.exc.DBAPIError, target.engine.dialect.loaded_dbapi.Error) as error:
            raise StoreError(f"nothing was moved: {get_driver_message(error)}") from None


def _copy_tables(
    source_db: sa.Connection, target_db: sa.Connection, on_progress: Callable[[int, int], object]
) -> dict[str, int]:
    tables = [table for table in metadata.sorted_tables if table is not meta]
    _prepare_target(target_db, tables)
    version = _get_data_version(source_db)
    counts = {table.name: _count_rows(source_db, table) for table in tables}
    copied_count = 0
    for table in tables:
        for rows in source_db.execute(table.select()).partitions(_BATCH_SIZE):
            _write_rows(target_db, table, rows)
            copied_count += len(rows)
            on_progress(copied_count, sum(counts.values()))
        target_db.execute(sa.text(f"ANALYZE {_quote_identifier(target_db, table.name)}"))
    # The full-text index is specific to each database, so the target builds its own.
    target_db.execute(search_documents.update().values(pending=True))
    upsert = sql.build_insert(target_db, meta)
    target_db.execute(
        upsert.on_conflict_do_update(index_elements=["key"], set_={"value": upsert.excluded.value}),
        [dict(row) for row in source_db.execute(meta.select()).mappings()],
    )
    if _get_data_version(source_db) != version:
        raise StoreError("nothing was moved: the embedded store is in use, so stop its apps, sidecars and UI first")
    for table in tables:
        target_count = get_queue_depth(target_db) if table is jobs else _count_rows(target_db, table)
        if target_count != counts[table.name]:
            raise StoreError(
                f"nothing was moved: {table.name} has {counts[table.name]} rows, but {target_count} were copied"
            )
    return counts


def _prepare_target(target_db: sa.Connection, tables: list[sa.Table]) -> None:
    # Block all other writers to the target until this transaction ends.
    target_db.execute(
        sa.text(f"LOCK {', '.join(_quote_identifier(target_db, table.name) for table in tables)} IN EXCLUSIVE MODE")
    )
    for table in tables:
        if table in _REPLACEABLE_TABLES:
            target_db.execute(table.delete())
        elif target_db.scalar(sa.select(sa.exists().select_from(table))):
            raise StoreError(
                f"nothing was moved: the target already has rows in `{table.name}`. Two stores can't be merged, "
                "since each masks text with its own key: use an empty database"
            )


def _write_rows(target_db: sa.Connection, table: sa.Table, rows: Sequence[sa.Row[Any]]) -> None:
    if table is jobs:
        enqueue_jobs(target_db, [Job(row.kind, row.call_id) for row in rows])
        return
    columns = ", ".join(_quote_identifier(target_db, column.name) for column in table.columns)
    driver: Any = target_db.connection.driver_connection
    with (
        driver.cursor() as cursor,
        cursor.copy(f"COPY {_quote_identifier(target_db, table.name)} ({columns}) FROM STDIN") as copy,
    ):
        for row in rows:
            copy.write_row(tuple(_replace_nul_characters(row)))


def _replace_nul_characters(row: sa.Row[Any]) -> Iterator[Any]:
    """Replace NUL characters, which SQLite allows in text and PostgreSQL does not."""
    return (value.replace("\0", "\N{REPLACEMENT CHARACTER}") if isinstance(value, str) else value for value in row)


def _count_rows(db: sa.Connection, table: sa.Table) -> int:
    return db.execute(sa.select(sa.func.count()).select_from(table)).scalar_one()


def _get_data_version(source_db: sa.Connection) -> int:
    """Return a number that changes when another connection commits."""
    return int(source_db.exec_driver_sql("PRAGMA data_version").scalar_one())


def _quote_identifier(db: sa.Connection, name: str) -> str:
    return db.dialect.identifier_preparer.quote(name)

"""Delete stored data by age, by store size or by user.

The retention period and size limit are saved in the store, because any of its processes may run the deletion. A value
that a process sets explicitly replaces the saved one. A default never does, so a worker without the application's
settings deletes nothing early.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import sqlalchemy as sa

from llmguard._utils import ids
from llmguard.errors import StoreError
from llmguard.records import SCORE_JOB
from llmguard.settings import Settings
from llmguard.store import alerts, evals, review_results, search_index, sql, text_search
from llmguard.store.calls import add_conversation_ids, delete_texts, get_time_range
from llmguard.store.engine import Store
from llmguard.store.metrics import DAY, HOUR, MINUTE
from llmguard.store.schema import (
    calls,
    conversation_scores,
    feedback,
    jobs,
    metadata,
    metric_rollups,
    prompt_templates,
    review_items,
    review_skips,
    runs,
    scores,
    store_limits,
    texts,
)
from llmguard.telemetry import Telemetry, catalog

DELETE_BATCH_SIZE = 2000
IN_MEMORY_MEGABYTES = 64
ROLLUP_RETENTION_DAYS = {MINUTE: 3, HOUR: 35, DAY: 730}

_MAX_CALL_ID = "g"  # Call ids are hexadecimal, so all of them sort before it.
_REVIEW_TABLES = (review_items, review_skips, conversation_scores)  # Their rows are deleted with their calls.
# The size limit runs every minute, so it rebuilds a shard of the search index only if that frees enough space.
_MIN_DELETED_SHARE = 0.1
_MAX_HOURLY_REBUILD_BYTES = 256 * 2**20
_PAGE_PRAGMAS = ("page_count", "freelist_count", "page_size")


class StoreLimits(NamedTuple):
    """A limit is infinite if the store was upgraded with more data than its default allows, until a writer starts."""

    retention_days: float
    store_megabytes: float


def get_limits(db: sa.Connection, settings: Settings) -> StoreLimits:
    """Return the saved limits, with the value from `settings` for each one that is not saved."""
    saved = {name: math.inf if value is None else value for name, value in db.execute(store_limits.select())}
    return StoreLimits(
        saved.get("retention_days", settings.retention_days),
        saved.get("store_megabytes", settings.limits.store_megabytes),
    )


def resolve_limits(store: Store, settings: Settings, *, is_writer: bool = False) -> StoreLimits:
    """Save the limits that `settings` sets explicitly, and return the limits in effect.

    Each value is saved once per `store` object, so among processes that disagree, the last one to start decides.
    `is_writer` marks a process that records calls. Its defaults replace the unknown limits of an upgraded store.
    """
    for section, name in ((settings, "retention_days"), (settings.limits, "store_megabytes")):
        value, is_explicit = getattr(section, name), name in section.model_fields_set
        if (is_explicit or is_writer) and store.submitted_limits.get(name) != (value, is_explicit):
            with store.write() as db:
                _save_limit(db, name, value, is_explicit=is_explicit)
            store.submitted_limits[name] = (value, is_explicit)
    with store.read() as db:
        return get_limits(db, settings)


def _save_limit(db: sa.Connection, name: str, value: float, *, is_explicit: bool) -> None:
    if is_explicit:
        upsert = sql.build_insert(db, store_limits).values(name=name, value=value)
        db.execute(upsert.on_conflict_do_update(index_elements=["name"], set_={"value": value}))
    else:
        db.execute(store_limits.update().filter_by(name=name, value=None).values(value=value))


def delete_expired_rows(store: Store, settings: Settings, now: float | None = None) -> None:
    """Delete the calls and all the text that are older than the store's `retention_days`, and old rollups."""
    now = now or time.time()
    cutoff = _compute_cutoff(store, settings, now)
    cutoff_id = ids.get_id_prefix(cutoff)
    row_count = 0
    while call_count := _delete_oldest_calls(store, cutoff_id, DELETE_BATCH_SIZE):
        row_count += call_count
    row_count += _delete_in_batches(store, [feedback.c.call_id], feedback.c.at < cutoff)
    # Triage, a reviewer or the judge may add a row while its call is being deleted.
    for table in _REVIEW_TABLES:
        row_count += _delete_in_batches(store, list(table.primary_key), table.c.call_id < cutoff_id)
    row_count += _delete_runs(store, cutoff) + _delete_templates(store, cutoff)
    with store.write() as db:
        # Feedback can be more recent than its call, but its final text is a near copy of the call's answer.
        has_expired_text = (feedback.c.call_id < cutoff_id) & feedback.c.final.is_not(None)
        row_count += db.execute(feedback.update().where(has_expired_text).values(final=None)).rowcount
        row_count += review_results.clear_expired_text(db, cutoff) + _clear_eval_text(db, cutoff)
        alerts.delete_resolved_alerts(db, cutoff)
    _delete_expired_rollups(store, now)
    # The size limit may also have left deleted texts in the index.
    if text_search.purge_deleted_texts(store) or row_count:
        _try_truncate_wal(store)
    if store.is_postgres:
        _purge_postgres_index(store, now, has_deleted_rows=row_count > 0)


def _purge_postgres_index(store: Store, now: float, *, has_deleted_rows: bool) -> None:
    """Remove the words of expired texts from the search index: at once if it is small, and otherwise once a day."""
    with store.read() as db:
        is_small = search_index.get_postgres_index_bytes(db) <= _MAX_HOURLY_REBUILD_BYTES
    if has_deleted_rows if is_small else now % DAY < HOUR:
        search_index.rebuild_postgres_index(store)


def delete_expired_eval_text(store: Store, settings: Settings) -> None:
    """Delete only the expired eval cases and judge responses, for a store in which no periodic task runs."""
    cutoff = _compute_cutoff(store, settings, time.time())
    with store.write() as db:
        _clear_eval_text(db, cutoff)


def enforce_size_limit(store: Store, settings: Settings, telemetry: Telemetry) -> None:
    """Delete the oldest calls of a SQLite store until it is within its `store_megabytes`."""
    if store.is_postgres:
        return
    megabytes = resolve_limits(store, settings).store_megabytes
    max_bytes = (min(megabytes, IN_MEMORY_MEGABYTES) if store.in_memory else megabytes) * 2**20
    while (used_bytes := _get_used_bytes(store)) > max_bytes:
        with store.read() as db:
            # Rowids increase and the oldest rows are deleted first, so their range counts the calls without a scan.
            first, last = (db.scalar(sa.text(f"SELECT {end}(rowid) FROM calls")) or 0 for end in ("min", "max"))
        excess_count = int((last - first + 1) * (1 - max_bytes / used_bytes)) + 1
        deleted_count = _delete_oldest_calls(store, _MAX_CALL_ID, min(DELETE_BATCH_SIZE, excess_count))
        if not deleted_count:
            return
        telemetry.record_dropped("store_size", deleted_count)
        with store.read() as db:
            time_range = get_time_range(db)
        oldest_time = time_range[0] if time_range else time.time()
        _delete_runs(store, oldest_time)
        _delete_templates(store, oldest_time - HOUR)  # A template that is in use is saved again every hour.
        text_search.purge_deleted_texts(store, _MIN_DELETED_SHARE)


def _compute_cutoff(store: Store, settings: Settings, now: float) -> float:
    return now - resolve_limits(store, settings).retention_days * DAY


def _clear_eval_text(db: sa.Connection, cutoff: float) -> int:
    return evals.expire_cases(db, cutoff) + evals.expire_judge_responses(db, cutoff)


def _delete_expired_rollups(store: Store, now: float) -> None:
    is_per_call = metric_rollups.c.metric.in_([metric.name for metric in catalog.METRICS if metric.per_call])
    for span, days in ROLLUP_RETENTION_DAYS.items():
        is_expired = (metric_rollups.c.span == span) & is_per_call & (metric_rollups.c.start < int(now - days * DAY))
        _delete_in_batches(store, list(metric_rollups.primary_key), is_expired)


def _delete_oldest_calls(store: Store, before_id: str, limit: int) -> int:
    """Delete up to `limit` calls with their jobs, scores, review items and texts. Return the number of calls."""
    with store.write() as db:
        query = sa.select(calls.c.id).where(calls.c.id < before_id).order_by(calls.c.id).limit(limit)
        call_ids = db.scalars(query).all()
        for batch in sql.iter_batches(call_ids):
            db.execute(jobs.delete().where(jobs.c.kind == SCORE_JOB, jobs.c.call_id.in_(batch)))
            for key in (calls.c.id, scores.c.call_id):
                db.execute(key.table.delete().where(key.in_(batch)))
        item_ids = add_conversation_ids(call_ids)
        for batch in sql.iter_batches(item_ids):
            for table in _REVIEW_TABLES:
                db.execute(table.delete().where(table.c.call_id.in_(batch)))
        delete_texts(db, item_ids)
    _yield_to_writers(len(call_ids))
    return len(call_ids)


def _delete_runs(store: Store, ended_before: float) -> int:
    has_ended = (runs.c.started_at < ended_before) & (runs.c.ended_at < ended_before)  # `started_at` is indexed.
    return _delete_in_batches(store, list(runs.primary_key), has_ended)


def _delete_templates(store: Store, saved_before: float) -> int:
    return _delete_in_batches(store, list(prompt_templates.primary_key), prompt_templates.c.at < saved_before)


def _delete_in_batches(store: Store, key: Sequence[sa.Column[Any]], condition: sa.ColumnElement[bool]) -> int:
    statement = (
        key[0].table.delete().where(sa.tuple_(*key).in_(sa.select(*key).where(condition).limit(DELETE_BATCH_SIZE)))
    )
    total_count = 0
    while True:
        with store.write() as db:
            deleted_count = db.execute(statement).rowcount
        total_count += deleted_count
        if deleted_count < DELETE_BATCH_SIZE:
            return total_count
        _yield_to_writers(deleted_count)


def _yield_to_writers(deleted_count: int) -> None:
    """Sleep after a full batch. SQLite's write lock is not fair, so consecutive batches would starve other writers."""
    if deleted_count == DELETE_BATCH_SIZE:
        time.sleep(0.05)


def _get_used_bytes(store: Store) -> int:
    with store.read() as db:
        page_count, free_count, page_size = (
            db.exec_driver_sql(f"PRAGMA {name}").scalar_one() for name in _PAGE_PRAGMAS
        )
    return int((page_count - free_count) * page_size)


def count_user_calls(store: Store, user_id: str) -> int:
    """Return the number of calls for which any table has a row with `user_id`."""
    call_ids = sa.union(*_build_user_queries(user_id)).subquery()
    with store.read() as db:
        return db.execute(sa.select(sa.func.count()).select_from(call_ids)).scalar_one()


def count_calls_without_user(store: Store) -> int:
    """Return the number of stored calls that `erase_user` cannot attribute to any user."""
    has_feedback_user = sa.exists().where(feedback.c.call_id == calls.c.id, feedback.c.user_id.is_not(None))
    query = sa.select(sa.func.count()).select_from(calls).where(calls.c.user_id.is_(None), ~has_feedback_user)
    with store.read() as db:
        return db.execute(query).scalar_one()


def erase_user(store: Store, user_id: str) -> dict[str, int]:
    """Delete all rows of the calls of `user_id`, and return the row count per table.

    Each call is deleted from all tables in one transaction, so an interrupted run can be repeated.
    """
    row_counts: Counter[str] = Counter()
    for query in _build_user_queries(user_id):
        while batch_counts := _erase_batch(store, query):
            row_counts += batch_counts
    with store.write() as db:
        for table in (runs, prompt_templates):
            row_counts += Counter({table.name: db.execute(table.delete().filter_by(user_id=user_id)).rowcount})
    text_search.purge_deleted_texts(store)
    if store.is_postgres:
        search_index.rebuild_postgres_index(store)
    if not _try_truncate_wal(store):
        raise StoreError(
            "the rows are deleted, but an open read transaction keeps copies in SQLite's write-ahead log: "
            "run the command again"
        )
    return dict(row_counts)


def _erase_batch(store: Store, query: sa.Select[str]) -> Counter[str]:
    with store.write() as db:
        call_ids = db.scalars(query.limit(sql.MAX_IN_LIST_SIZE)).all()
        run_ids = {kind: _list_run_ids(db, kind, call_ids) for kind in ("run", "session")}
        item_ids = add_conversation_ids(call_ids)
        for kind, keys in run_ids.items():
            # The judge's reasons may quote this user, even if the last call is another user's.
            judged = sa.select(conversation_scores.c.call_id).filter_by(kind=kind)
            item_ids += db.scalars(judged.where(conversation_scores.c.conversation_id.in_(keys)))
        row_counts: Counter[str] = Counter()
        for key, batch in product(_list_call_id_columns(), sql.iter_batches(item_ids)):
            if key.table is not texts:
                row_counts[key.table.name] += db.execute(key.table.delete().where(key.in_(batch))).rowcount
        row_counts += delete_texts(db, item_ids)
        for kind, keys in run_ids.items():
            row_counts[runs.name] += db.execute(runs.delete().filter_by(kind=kind).where(runs.c.id.in_(keys))).rowcount
            row_counts[jobs.name] += db.execute(jobs.delete().where(jobs.c.call_id.in_(keys))).rowcount
        return +row_counts


def _list_run_ids(db: sa.Connection, kind: str, call_ids: Sequence[str]) -> Sequence[str]:
    column = calls.c[f"{kind}_id"]
    return db.scalars(sa.select(column).where(calls.c.id.in_(call_ids), column.is_not(None)).distinct()).all()


def _build_user_queries(user_id: str) -> list[sa.Select[str]]:
    keys = [key for key in _list_call_id_columns() if "user_id" in key.table.c]
    return [sa.select(key).where(key.table.c.user_id == user_id) for key in keys]


def _list_call_id_columns() -> list[sa.Column[str]]:
    """Return the call id column of every table in the schema that has one, so that a new table is erased too."""
    # `calls` is first and `review_items` precedes `review_labels`, which is the lock order of scoring and labeling.
    return [calls.c.id, *(table.c.call_id for table in metadata.sorted_tables if "call_id" in table.c)]


def _try_truncate_wal(store: Store) -> bool:
    """Empty SQLite's write-ahead log, which has the old pages of deleted rows. Return False if a reader prevents it."""
    if store.is_postgres:
        return True
    with store.read() as db:
        return not db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()

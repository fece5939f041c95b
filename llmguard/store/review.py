"""Repository of the review queue: its items, their leases and skips, and the daily counts of triaged calls.

The `call_id` of an item, a label or a result is an item id: a call's id, or for a whole run or session the id of its
last call with a suffix. Item ids therefore sort by time too.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from llmguard.store import sql
from llmguard.store.calls import CALL_COLUMNS, parse_item_id
from llmguard.store.schema import (
    calls,
    eval_votes,
    review_counts,
    review_items,
    review_labels,
    review_skips,
    scores,
    texts,
)
from llmguard.store.sql import Rows

ReviewItem = Mapping[Any, Any]

SKIP_SECONDS = 3600
_SUM_COLUMNS = ("calls", "sampled", "weight", "squared_weight", "weighted_prediction")
# SQLite uses the partial index only if the query repeats its predicate verbatim.
_UNTRIAGED = sa.and_(sa.text("NOT triaged"), ~texts.c.scoring)


def estimate_run_sizes(db: sa.Connection, item_limit: int) -> dict[tuple[str, str], float]:
    """Return, by workflow and stratum, the mean number of items in a sampled item's run, among the latest items."""
    latest = sa.select(*review_items.c["call_id", "workflow", "stratum", "weight"])
    items = latest.order_by(review_items.c.call_id.desc()).limit(item_limit).subquery()
    sizes = sa.select(items.c.workflow, items.c.stratum, sa.func.count().label("size"))
    sizes = sizes.join_from(items, calls, calls.c.id == items.c.call_id).where(items.c.weight > 0)
    runs = sizes.group_by(items.c.workflow, items.c.stratum, sa.func.coalesce(calls.c.run_id, calls.c.id)).subquery()
    query = sa.select(runs.c.workflow, runs.c.stratum, sa.func.sum(runs.c.size * runs.c.size), sa.func.sum(runs.c.size))
    rows = db.execute(query.group_by(runs.c.workflow, runs.c.stratum))
    return {(workflow, stratum): float(squares / total) for workflow, stratum, squares, total in rows}


def has_untriaged_texts(db: sa.Connection) -> bool:
    return db.scalar(sa.select(texts.c.call_id).where(_UNTRIAGED).limit(1)) is not None


def claim_untriaged_texts(db: sa.Connection, limit: int, call_id: str | None = None) -> Rows:
    """Mark up to `limit` texts as triaged, and return their calls with `reasons`, `confidence` and `verdict`."""
    pending = sa.select(texts.c.call_id).where(_UNTRIAGED).order_by(texts.c.call_id).limit(limit)
    pending = pending.where(texts.c.call_id == call_id) if call_id else pending
    call_ids = db.scalars(pending.with_for_update(skip_locked=True)).all()
    db.execute(texts.update().where(texts.c.call_id.in_(call_ids)).values(triaged=True))
    query = sa.select(*CALL_COLUMNS, texts.c.reasons, scores.c.confidence, scores.c.verdict)
    query = query.join_from(texts, calls, calls.c.id == texts.c.call_id)
    return db.execute(
        query.outerjoin(scores, scores.c.call_id == calls.c.id).where(texts.c.call_id.in_(call_ids))
    ).all()


def get_item(db: sa.Connection, call_id: str) -> ReviewItem | None:
    return db.execute(review_items.select().where(review_items.c.call_id == call_id)).mappings().first()


def list_disputed_items(db: sa.Connection, limit: int) -> Sequence[ReviewItem]:
    """Return the items whose reviewers are tied, newest first."""
    # Such an item is always queued, and the condition on `turn` selects the queue's partial index.
    query = review_items.select().where(review_items.c.turn.is_not(None), review_items.c.state == "escalated")
    return db.execute(query.order_by(review_items.c.call_id.desc()).limit(limit)).mappings().all()


def rename_reviewer(db: sa.Connection, old_name: str, new_name: str) -> list[str]:
    """Reassign the labels, leases, skips and votes of `old_name`. Return the ids of the items that it had labeled."""
    call_ids = db.scalars(sa.select(review_labels.c.call_id).filter_by(reviewer=old_name).distinct()).all()
    for column in (review_skips.c.reviewer, eval_votes.c.voter):
        # The name is part of the primary key, so a row of `old_name` replaces the same row of `new_name`.
        other_keys = [key for key in column.table.primary_key if key is not column]
        renamed_keys = sa.select(*other_keys).where(column == old_name).correlate(None)
        db.execute(column.table.delete().where(column == new_name, sa.tuple_(*other_keys).in_(renamed_keys)))
    for column in (review_items.c.leased_to, review_labels.c.reviewer, review_skips.c.reviewer, eval_votes.c.voter):
        db.execute(column.table.update().where(column == old_name).values({column: new_name}))
    return sorted(call_ids)


def has_text(db: sa.Connection, item_id: str) -> bool:
    return db.scalar(sa.select(texts.c.call_id).filter_by(call_id=parse_item_id(item_id)[0])) is not None


def lock_items(db: sa.Connection, call_ids: Sequence[str]) -> dict[str, ReviewItem]:
    query = (
        review_items.select()
        .where(review_items.c.call_id.in_(call_ids))
        .order_by(review_items.c.call_id)
        .with_for_update()
    )
    return {item["call_id"]: item for item in db.execute(query).mappings()}


def upsert_items(db: sa.Connection, changed: Sequence[ReviewItem], replacing: Iterable[ReviewItem]) -> None:
    """Store the items `changed`, and update `review_counts`. `replacing` has their locked previous rows."""
    sums: dict[tuple[Any, ...], list[float]] = {}
    for sign, item in [*((1, item) for item in changed), *((-1, item) for item in replacing)]:
        weight, key = item["weight"], tuple(item[column.name] for column in review_counts.primary_key)
        terms = (1, int(weight > 0), weight, weight**2, weight * item["prediction"])
        sums[key] = [total + sign * term for total, term in zip(sums.get(key, [0] * 5), terms, strict=True)]
    if not sums:
        return
    upsert = sql.build_insert(db, review_items)
    db.execute(upsert.on_conflict_do_update(index_elements=["call_id"], set_=dict(upsert.excluded)), changed)
    add_counts, names = sql.build_insert(db, review_counts), [column.name for column in review_counts.primary_key]
    add_counts = add_counts.on_conflict_do_update(
        index_elements=names, set_={name: review_counts.c[name] + add_counts.excluded[name] for name in _SUM_COLUMNS}
    )
    # Rows are locked in sorted order, so that two writers cannot deadlock.
    db.execute(
        add_counts, [dict(zip((*names, *_SUM_COLUMNS), (*key, *sums[key]), strict=True)) for key in sorted(sums)]
    )


def find_next_item(db: sa.Connection, reviewer: str, workflow: str | None) -> ReviewItem | None:
    """Return the item that is leased to `reviewer`, or else the first unleased item that they have not labeled."""
    now = time.time()
    is_labeled = sa.exists().where(
        review_labels.c.call_id == review_items.c.call_id, review_labels.c.reviewer == reviewer
    )
    query = (
        review_items.select()
        .where(review_items.c.turn.is_not(None), ~is_labeled)
        .limit(1)
        .with_for_update(skip_locked=True)
    )
    query = query.where(review_items.c.workflow == workflow) if workflow else query
    leased_ids = db.scalars(sa.select(review_items.c.call_id).where(review_items.c.leased_to == reviewer)).all()
    is_skipped = sa.exists().where(
        review_skips.c.call_id == review_items.c.call_id,
        review_skips.c.reviewer == reviewer,
        review_skips.c.at > now - SKIP_SECONDS,
    )
    available = query.where(review_items.c.leased_until <= now, ~is_skipped).order_by(review_items.c.turn)
    leased = query.where(review_items.c.call_id.in_(leased_ids), review_items.c.leased_to == reviewer)
    return (db.execute(leased).mappings().first() if leased_ids else None) or db.execute(available).mappings().first()


def lease_item(db: sa.Connection, call_id: str, reviewer: str, lease_seconds: float) -> None:
    lease = {"leased_to": reviewer, "leased_until": time.time() + lease_seconds, "dealt": True}
    db.execute(review_items.update().where(review_items.c.call_id == call_id).values(lease))


def skip_item(db: sa.Connection, call_id: str, reviewer: str) -> None:
    """Keep the item from `reviewer` for `SKIP_SECONDS`, and end their lease if they still have it."""
    now = time.time()
    db.execute(
        review_items.update().filter_by(call_id=call_id, leased_to=reviewer).values(leased_to=None, leased_until=0)
    )
    db.execute(review_skips.delete().where(review_skips.c.at <= now - SKIP_SECONDS))
    upsert = sql.build_insert(db, review_skips).values(call_id=call_id, reviewer=reviewer, at=now)
    db.execute(upsert.on_conflict_do_update(index_elements=list(review_skips.primary_key), set_={"at": now}))


def delete_item(db: sa.Connection, call_id: str) -> None:
    db.execute(review_items.delete().where(review_items.c.call_id == call_id))


def count_backlog(db: sa.Connection) -> dict[str, int]:
    query = sa.select(review_items.c.workflow, sa.func.count()).where(review_items.c.turn.is_not(None))
    return dict(db.execute(query.group_by(review_items.c.workflow)).all())


def sum_daily_counts(db: sa.Connection, since: float) -> Rows:
    groups = (review_counts.c.workflow, review_counts.c.decision, review_counts.c.stratum)
    sums = [sa.cast(sa.func.sum(review_counts.c[name]), sa.Double).label(name) for name in _SUM_COLUMNS]
    return db.execute(sa.select(*groups, *sums).where(review_counts.c.day >= int(since)).group_by(*groups)).all()

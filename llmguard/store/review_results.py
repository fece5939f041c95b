"""Repository of reviewers' labels, and of the result that is derived from the labels of each item."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from llmguard._utils.ids import get_id_prefix
from llmguard.store import sql
from llmguard.store.metrics import DAY
from llmguard.store.schema import (
    calls,
    review_items,
    review_labels,
    review_results,
)
from llmguard.store.sql import Rows

_EXPIRY_WARNING_DAYS = 7
_RETENTION_START = sa.func.coalesce(review_results.c.upgraded_at, review_results.c.at)
_IS_EXPORTABLE = review_results.c.failed & ~review_results.c.disputed & review_results.c.transcript.is_not(None)


class ExpiringCases(NamedTuple):
    case_count: int
    first_expiry: float | None  # None if `case_count` is 0.


def insert_label(db: sa.Connection, label: Mapping[str, Any]) -> None:
    db.execute(review_labels.insert(), label)


def list_labels(db: sa.Connection, call_id: str) -> Rows:
    return db.execute(
        review_labels.select().where(review_labels.c.call_id == call_id).order_by(review_labels.c.number)
    ).all()


def list_reviewer_labels(db: sa.Connection, reviewer: str, before: float | None, limit: int) -> Rows:
    """Return the latest label of `reviewer` on each item, newest first, with `workflow`, `disputed` and `has_item`."""
    later = review_labels.alias()
    is_replaced = sa.exists().where(
        later.c.call_id == review_labels.c.call_id,
        later.c.reviewer == reviewer,
        later.c.number > review_labels.c.number,
    )
    has_item = sa.exists().where(review_items.c.call_id == review_labels.c.call_id).label("has_item")
    query = sa.select(review_labels, *review_results.c["workflow", "disputed"], has_item)
    query = query.join_from(review_labels, review_results, review_results.c.call_id == review_labels.c.call_id)
    query = query.where(review_labels.c.reviewer == reviewer, ~is_replaced)
    query = query.where(review_labels.c.at < before) if before else query
    return db.execute(query.order_by(review_labels.c.at.desc()).limit(limit)).all()


def list_blind_labels(db: sa.Connection, since: float) -> Rows:
    query = sa.select(*review_labels.c["call_id", "reviewer", "action", "category", "correction"])
    query = query.where(sa.text("blind"), review_labels.c.call_id >= get_id_prefix(since))
    return db.execute(query.order_by(review_labels.c.call_id, review_labels.c.number)).all()


def upsert_result(db: sa.Connection, result: Mapping[str, Any]) -> None:
    db.execute(
        sql.build_insert(db, review_results)
        .values(result)
        .on_conflict_do_update(index_elements=["call_id"], set_={**result, "exported_at": None})
    )


def update_result_stratum(db: sa.Connection, call_id: str, stratum: str, inclusion: float) -> None:
    db.execute(
        review_results.update().where(review_results.c.call_id == call_id).values(stratum=stratum, inclusion=inclusion)
    )


def list_results(db: sa.Connection, since: float, columns: Sequence[str]) -> Rows:
    """Return `columns` and then `cluster`, which is the call's run id, or its own id without one."""
    cluster = sa.func.coalesce(calls.c.run_id, review_results.c.call_id).label("cluster")
    query = sa.select(*review_results.c[*columns], cluster)
    query = query.outerjoin_from(review_results, calls, calls.c.id == review_results.c.call_id)
    return db.execute(query.where(review_results.c.call_id >= get_id_prefix(since))).all()


def count_results_by_label(db: sa.Connection, since: float) -> dict[str, dict[str, int]]:
    """Count each workflow's results by label: `approved`, `disputed` or a category."""
    label = sa.case(
        (review_results.c.disputed, "disputed"), else_=sa.func.coalesce(review_results.c.category, "approved")
    )
    results = sa.select(review_results.c.workflow, label.label("name"))
    rows = results.where(review_results.c.call_id >= get_id_prefix(since)).subquery()
    groups = (rows.c.workflow, rows.c.name)
    counts: dict[str, dict[str, int]] = {}
    for workflow, name, count in db.execute(sa.select(*groups, sa.func.count()).group_by(*groups).order_by(*groups)):
        counts.setdefault(workflow, {})[name] = count
    return counts


def count_exportable_results(db: sa.Connection) -> dict[str, int]:
    workflow = review_results.c.workflow
    query = sa.select(workflow, sa.func.count()).where(_IS_EXPORTABLE)
    return dict(db.execute(query.group_by(workflow).order_by(workflow)).all())


def iter_failed_results(db: sa.Connection, workflow: str | None, since: float = 0) -> Iterator[sa.Row[Any]]:
    """Yield the undisputed corrections and rejections whose text has not expired, newest first."""
    query = review_results.select().where(_IS_EXPORTABLE, review_results.c.call_id >= get_id_prefix(since))
    query = query.where(review_results.c.workflow == workflow) if workflow else query
    with db.execute(query.order_by(review_results.c.call_id.desc()).execution_options(yield_per=100)) as rows:
        yield from rows


def count_expiring_cases(db: sa.Connection, retention_days: float, now: float) -> ExpiringCases:
    """Count the unexported failed results that expire within a week, or within half of a shorter `retention_days`."""
    warning_days = min(_EXPIRY_WARNING_DAYS, retention_days / 2)
    cutoff = now - (retention_days - warning_days) * DAY
    query = sa.select(sa.func.count(), sa.func.min(_RETENTION_START))
    query = query.where(_IS_EXPORTABLE, review_results.c.exported_at.is_(None), cutoff > _RETENTION_START)
    case_count, first_start = db.execute(query).one()
    return ExpiringCases(case_count, first_start + retention_days * DAY if case_count else None)


def mark_exported(db: sa.Connection, workflow: str | None, started_at: float) -> None:
    """Record an export of `workflow`, or of all workflows if it is None. Skip results labeled after `started_at`."""
    has_later_label = sa.exists().where(
        review_labels.c.call_id == review_results.c.call_id, review_labels.c.at > started_at
    )
    update = review_results.update().where(_IS_EXPORTABLE, review_results.c.exported_at.is_(None), ~has_later_label)
    update = update.where(review_results.c.workflow == workflow) if workflow else update
    db.execute(update.values(exported_at=started_at))


def clear_expired_text(db: sa.Connection, before: float) -> int:
    """Clear the transcripts, notes and corrections of calls made before `before`. Return the number of changed rows.

    The labels and results themselves stay, because statistics and calibration need no text.
    """
    is_expired = before > _RETENTION_START
    clear_labels = review_labels.update().where(
        (review_labels.c.note != "") | review_labels.c.correction.is_not(None),
        review_labels.c.call_id.in_(sa.select(review_results.c.call_id).where(is_expired)),
    )
    # A result has a correction only if it has a transcript.
    clear_results = review_results.update().where(
        (review_results.c.note != "") | review_results.c.transcript.is_not(None), is_expired
    )
    label_count = db.execute(clear_labels.values(note="", correction=None)).rowcount
    return label_count + db.execute(clear_results.values(note="", correction=None, transcript=None)).rowcount

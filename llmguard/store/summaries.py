"""Queries of the overview and the report that the metric rollups cannot answer."""

from collections.abc import Mapping
from typing import TypeVar

import sqlalchemy as sa

from llmguard._utils.ids import get_id_prefix
from llmguard.store.call_conditions import END_TIME, SignalConditions, build_conditions
from llmguard.store.call_filter import CallFilter, TimeField
from llmguard.store.runs import build_run_conditions
from llmguard.store.schema import calls, feedback, review_labels, runs, texts
from llmguard.store.sql import Rows

K = TypeVar("K")

_RECENT_CALL_COUNT = 1000  # The call that ended last is assumed to be among this many that started last.
_RUN_PROBE_CALL_COUNT = 200  # If runs are rarer than this, their design effect is negligible.
_MAX_MAPPED_BYTES = 2**31 - 2**16  # SQLite's limit.

# For `count_by_run`, which joins the feedback. The conditions of the `edits` signal would read the whole table.
EDIT_CONDITIONS = SignalConditions(feedback.c.outcome.is_not(None), feedback.c.outcome != "accepted")
UNSCORED_CONDITIONS = SignalConditions(calls.c.sampled & calls.c.verdict.is_not(None), calls.c.verdict == "unscored")


def begin_snapshot(db: sa.Connection) -> None:
    """Make all later queries of the new connection `db` see the same state, so that their counts agree."""
    is_sqlite = db.dialect.name == "sqlite"
    if is_sqlite:  # A page or an explanation reads thousands of scattered rows, each otherwise with a system call.
        db.exec_driver_sql(f"PRAGMA mmap_size={_MAX_MAPPED_BYTES}")
    db.exec_driver_sql("BEGIN" if is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")


def get_latest_times(db: sa.Connection) -> dict[TimeField, float | None]:
    """Return the latest stored end of a call and the latest stored feedback time. Writes lag the clock."""
    recent_calls = (
        sa.select(END_TIME.label("end_time")).order_by(calls.c.id.desc()).limit(_RECENT_CALL_COUNT).subquery()
    )
    return {
        "end": db.scalar(sa.select(sa.func.max(recent_calls.c.end_time))),
        "feedback": db.scalar(sa.select(sa.func.max(feedback.c.at))),
    }


def count_by_run(
    db: sa.Connection, workflow: str, since: float, max_calls: int, rates: Mapping[K, SignalConditions]
) -> dict[K, list[tuple[int, int]]]:
    """Return the failed and eligible calls of each run for each of `rates`, among the latest `max_calls` calls.

    Return an empty mapping if none of the latest `_RUN_PROBE_CALL_COUNT` calls shares its run with another call.
    """
    in_workflow = calls.c.workflow == workflow
    query = sa.select(calls.c.id, calls.c.run_id).where(in_workflow, calls.c.id >= get_id_prefix(since))
    latest, siblings = query.order_by(calls.c.id.desc()).limit(_RUN_PROBE_CALL_COUNT).subquery(), calls.alias()
    has_sibling = sa.exists().where(siblings.c.run_id == latest.c.run_id, siblings.c.id != latest.c.id)
    if db.scalar(sa.select(latest.c.id).where(has_sibling).limit(1)) is None:
        return {}
    recent = query.with_only_columns(calls.c.id).order_by(calls.c.id.desc()).limit(max_calls).subquery()
    first_id = db.scalar(sa.select(sa.func.min(recent.c.id)))
    counts = [
        sa.func.count().filter(condition)
        for eligible, failed in rates.values()
        for condition in (eligible & failed, eligible)
    ]
    by_run = sa.select(*counts).outerjoin_from(calls, feedback, feedback.c.call_id == calls.c.id)
    by_run = by_run.where(in_workflow, calls.c.id >= first_id).group_by(sa.func.coalesce(calls.c.run_id, calls.c.id))
    columns = list(zip(*db.execute(by_run), strict=True))
    return {
        key: [cluster for cluster in zip(failed_counts, eligible_counts, strict=True) if cluster[1]]
        for key, failed_counts, eligible_counts in zip(rates, columns[::2], columns[1::2], strict=True)
    }


def sum_runs(db: sa.Connection, since: float, workflow: str | None) -> Rows:
    """Return the totals of the runs that started from `since` on, by workflow and outcome."""
    query = sa.select(
        runs.c.workflow,
        runs.c.outcome,
        sa.func.count().label("run_count"),
        sa.func.sum(runs.c.step_count).label("step_count"),
        sa.func.sum(runs.c.ended_at - runs.c.started_at).label("seconds"),
        sa.func.count(runs.c.cost_usd).label("priced_count"),
        sa.func.coalesce(sa.func.sum(runs.c.cost_usd), 0).label("cost_usd"),
    )
    query = query.where(*build_run_conditions("run", workflow=workflow, since=since))
    return db.execute(query.group_by(runs.c.workflow, runs.c.outcome)).all()


def list_unreviewed_calls(
    db: sa.Connection, call_filter: CallFilter, limit: int, *, require_success: bool = False
) -> Rows:
    """Return the latest calls that match `call_filter`, have text and have no label.

    `require_success` requires that the call succeeded, passed every check, and was neither edited nor rejected.
    """
    query = sa.select(calls.c.id, calls.c.at, calls.c.workflow).where(
        *build_conditions(call_filter),
        sa.exists().where(texts.c.call_id == calls.c.id),
        ~sa.exists().where(review_labels.c.call_id == calls.c.id),
    )
    if require_success:
        query = query.where(
            calls.c.status == "ok",
            calls.c.failed_checks.is_(None),
            ~calls.c.checks.contains('"outcome":"error"'),
            ~sa.exists().where(feedback.c.call_id == calls.c.id, feedback.c.outcome != "accepted"),
        )
    return db.execute(query.order_by(calls.c.id.desc()).limit(limit)).all()

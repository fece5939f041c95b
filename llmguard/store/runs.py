"""Queries for runs and sessions. Their totals are computed from their calls, so no call can be counted twice."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from llmguard.records import RUN_BUDGET_CHECK, Run, RunKind, RunOutcome, ToolResult
from llmguard.store import sql
from llmguard.store.schema import calls, runs
from llmguard.store.sql import Rows

_RUN_COLUMNS = runs.c[Run.__struct_fields__]
_SUMMARY_COLUMNS = calls.c[
    *("id", "at", "workflow", "model", "prompt_template", "status", "latency_ms", "cost_usd", "tools", "tool_results"),
    *("failed_checks", "retry_of", "run_id", "user_id", "session_id", "tenant", "sample_rate", "sampled", "step"),
]
_decode_tool_results = msgspec.json.Decoder(list[ToolResult]).decode


def match_calls(kind: RunKind, run_id: str | sa.BindParameter[str]) -> sa.ColumnElement[bool]:
    """A call that no other call has continued is stored without its `run_id`, which is its own id."""
    if kind == "session":
        return calls.c.session_id == run_id
    return sa.or_(calls.c.run_id == run_id, sa.and_(calls.c.id == run_id, calls.c.run_id.is_(None)))


def find_run_steps(db: sa.Connection, call_ids: Sequence[str]) -> set[str]:
    """Return those of `call_ids` that are steps of a run. A single call in `watch` has a `run_id` too."""
    other = calls.alias("other")
    has_other_call = sa.exists().where(other.c.run_id == calls.c.run_id, other.c.id != calls.c.id)
    has_run = sa.exists().where(
        runs.c.kind == "run", runs.c.id == calls.c.run_id, runs.c.awaits_tool | runs.c.outcome.is_not(None)
    )
    query = sa.select(calls.c.id).where(calls.c.run_id.is_not(None), (calls.c.step > 1) | has_other_call | has_run)
    queries = (query.where(calls.c.id.in_(batch)) for batch in sql.iter_batches(call_ids))
    return {call_id for batch_query in queries for call_id in db.scalars(batch_query)}


def list_call_rows(db: sa.Connection, kind: RunKind, run_id: str) -> Rows:
    """Return the input of `summarize_calls`, oldest first."""
    return db.execute(_build_summary_query(kind), {"run_id": run_id}).all()


@cache
def _build_summary_query(kind: RunKind) -> sa.Select[*tuple[Any, ...]]:
    query = sa.select(*_SUMMARY_COLUMNS).where(match_calls(kind, sa.bindparam("run_id")))
    return query.order_by(calls.c.at, calls.c.step)


def summarize_calls(kind: RunKind, run_id: str, rows: Rows, *, awaits_tool: bool = False) -> Run:
    """Return the totals of the non-empty `rows`, and the outcome if no further call arrives."""
    first = rows[0]
    costs = [row.cost_usd for row in rows if row.cost_usd is not None]
    results = [result for row in rows if row.tool_results for result in _decode_tool_results(row.tool_results)]
    return Run(
        kind,
        run_id,
        first.workflow,
        first.model,
        first.prompt_template,
        started_at=first.at,
        ended_at=max(row.at + row.latency_ms / 1000 for row in rows),
        step_count=sum(row.retry_of is None for row in rows),
        cost_usd=sum(costs) if costs else None,
        tool_call_count=sum(len(msgspec.json.decode(row.tools)) for row in rows),
        tool_error_count=sum(result.is_error for result in results),
        outcome=_get_outcome(rows, awaits_tool),
        user_id=next((row.user_id for row in rows if row.user_id), None),
        session_id=next((row.session_id for row in rows if row.session_id), None),
        tenant=next((row.tenant for row in rows if row.tenant), None),
        sample_rate=first.sample_rate,
        sampled=first.sampled,
    )


def get_run(db: sa.Connection, kind: RunKind, run_id: str) -> Run | None:
    """Return the run or session, or None if the store has none of its calls."""
    rows = list_call_rows(db, kind, run_id)
    if not rows:
        return None
    run = summarize_calls(kind, run_id, rows)
    stored = db.execute(sa.select(runs.c.outcome).where(runs.c.kind == kind, runs.c.id == run_id)).first()
    return run if stored is None else replace(run, outcome=stored.outcome)


def list_runs(
    db: sa.Connection,
    kind: RunKind,
    *,
    workflow: str | None = None,
    outcome: str | None = None,
    since: float | None = None,
    before: float | None = None,
    limit: int = 50,
) -> list[Run]:
    """Return the runs that started in [since, before), newest first. Sessions have rows only if there is a judge."""
    query = sa.select(*_RUN_COLUMNS, runs.c.due_at).where(*build_run_conditions(kind, workflow, outcome, since, before))
    rows = db.execute(query.order_by(runs.c.started_at.desc()).limit(limit)).all()
    # The row of an open run has no totals yet.
    found = [Run(*row[:-1]) if row.due_at is None else get_run(db, kind, row.id) for row in rows]
    return [run for run in found if run is not None]


def count_runs(
    db: sa.Connection,
    kind: RunKind,
    *,
    workflow: str | None = None,
    outcome: str | None = None,
    since: float | None = None,
) -> int:
    conditions = build_run_conditions(kind, workflow, outcome, since)
    return db.execute(sa.select(sa.func.count()).select_from(runs).where(*conditions)).scalar_one()


def build_run_conditions(
    kind: RunKind,
    workflow: str | None,
    outcome: str | None = None,
    since: float | None = None,
    before: float | None = None,
) -> list[sa.ColumnElement[bool]]:
    # An expression on `kind` disables the primary key, which SQLite would prefer to the index on `started_at`.
    conditions = [runs.c.kind + "" == kind, runs.c.started_at >= (since or 0)]
    conditions += [runs.c[name] == value for name, value in (("workflow", workflow), ("outcome", outcome)) if value]
    return conditions if before is None else [*conditions, runs.c.started_at < before]


def _get_outcome(rows: Rows, awaits_tool: bool) -> RunOutcome:
    retried_ids = {row.retry_of for row in rows}
    failed_checks = {name for row in rows if row.id not in retried_ids for name in sql.decode_set(row.failed_checks)}
    last = max(rows, key=lambda row: (row.at + row.latency_ms / 1000, row.step))
    if RUN_BUDGET_CHECK in failed_checks:
        return "over_budget"
    if failed_checks:
        return "failed_check"
    if last.status == "error":
        return "error"
    return "abandoned" if last.status == "aborted" or awaits_tool else "completed"

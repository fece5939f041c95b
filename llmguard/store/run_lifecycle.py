"""Open runs and sessions as their calls arrive, join the fragments of different processes, and finish them.

A row is open while it has a `due_at`. The transaction that gives it its first `outcome` also counts it, so it is
counted once, however many processes share the store and even if more calls arrive later.
"""

from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec.structs import asdict, replace

from llmguard._utils.ids import get_id_prefix
from llmguard.records import (
    JUDGE_RUN_JOB,
    JUDGE_SESSION_JOB,
    KEY_DETAIL_BITS,
    RUN_BUDGET_CHECK,
    Call,
    Job,
    Run,
    RunKind,
)
from llmguard.settings import Settings, Workflow
from llmguard.store import calls as call_store
from llmguard.store import jobs, metrics, sql
from llmguard.store.engine import Store
from llmguard.store.runs import list_call_rows, summarize_calls
from llmguard.store.schema import calls, runs, texts
from llmguard.telemetry import Telemetry
from llmguard.telemetry.metrics import MetricBatch

# How long a fragment waits for another process to store the call that it continues.
JOIN_TIMEOUT_SECONDS = 45
MAX_SCANNED_CALLS = 50_000  # The keys have no index, which every single call would pay for.
_RUNS_PER_TRANSACTION = 100
_LINK_COLUMNS = calls.c["id", "run_id", "step", "history_key", "response_key"]

# Most batches of an agent's calls run these statements, and building one costs more than executing it.
_IDS: sa.BindParameter[Any] = sa.bindparam("ids", expanding=True)
# The first call of a chain is stored without `run_id`, which is its own id, until the chain continues.
_IS_IN_RUNS = sa.or_(calls.c.run_id.in_(_IDS), calls.c.id.in_(_IDS))
_SET_OWN_RUN_ID = calls.update().where(calls.c.id.in_(_IDS), calls.c.run_id.is_(None)).values(run_id=calls.c.id)
_SELECT_LINKS = sa.select(*_LINK_COLUMNS).where(calls.c.id.in_(_IDS))
# An expression disables the index of failed calls, which SQLite may prefer to the index of runs.
_SELECT_FAILED = sa.select(sa.func.coalesce(calls.c.run_id, calls.c.id)).where(
    _IS_IN_RUNS, (calls.c.failed_checks + "").is_not(None)
)
_SELECT_WITHOUT_TEXT = sa.select(calls.c.id).where(
    _IS_IN_RUNS, calls.c.step <= sa.bindparam("max_step"), ~sa.exists().where(texts.c.call_id == calls.c.id)
)
_REOPEN_ON_CONFLICT = "ON CONFLICT (kind, id) DO UPDATE SET due_at = excluded.due_at, " + ", ".join(
    f"{name} = CASE WHEN excluded.ended_at >= runs.ended_at THEN excluded.{name} ELSE runs.{name} END"
    for name in ("ended_at", "awaits_tool")
)
_UPDATE_RUN = runs.update().where(runs.c.kind == sa.bindparam("row_kind"), runs.c.id == sa.bindparam("row_id"))
_get_column_values = itemgetter(*runs.c.keys())


class RunUpdate(NamedTuple):
    """The arrival of `call` in a run or a session."""

    kind: RunKind
    id: str
    call: Call
    due_at: float
    awaits_tool: bool = False
    parent_key: int | None = None


class ParentCall(NamedTuple):
    id: str
    run_id: str
    step: int
    keys: tuple[int, ...] = ()


class ParentIndex:
    """The calls that a later call may continue, by their keys. Each is returned once."""

    def __init__(self, db: sa.Connection, keys: Collection[int], min_timestamp: float, max_call_id: str) -> None:
        """Load the stored calls that have one of `keys` and that no stored call continues."""
        self._parents: dict[int, list[ParentCall]] = {}
        self._continued_ids: set[str] = set()
        in_range = sa.and_(calls.c.id >= get_id_prefix(min_timestamp), calls.c.id < _get_next_id_prefix(max_call_id))
        query = sa.select(*_LINK_COLUMNS).where(in_range).order_by(calls.c.id.desc())
        recent = query.limit(MAX_SCANNED_CALLS).subquery()
        is_continued = sa.exists().where(
            calls.c.run_id == recent.c.run_id, calls.c.step > recent.c.step, calls.c.status == "ok"
        )
        for batch in sql.iter_batches(sorted({key >> KEY_DETAIL_BITS for key in keys})):
            prefixes = sa.bindparam("prefixes", batch, sa.BigInteger, expanding=True, literal_execute=True)
            shift = sa.literal_column(str(KEY_DETAIL_BITS), sa.Integer)
            has_key = sa.or_(
                *(recent.c[name].op(">>")(shift).in_(prefixes) for name in ("history_key", "response_key"))
            )
            for row in db.execute(sa.select(recent).where(has_key, ~is_continued)):
                self.add_call(row)

    def add_call(self, call: Any) -> None:
        """Add a `Call`, or a row with its ids, step and keys."""
        keys = tuple(key for key in (call.history_key, call.response_key) if key is not None)
        for key in keys:
            parent = ParentCall(call.id, call.run_id or call.id, call.step, keys)
            self._parents.setdefault(key >> KEY_DETAIL_BITS, []).append(parent)

    def has_key(self, key: int) -> bool:
        return key >> KEY_DETAIL_BITS in self._parents

    def claim_parent(self, key: int, call: Call) -> ParentCall | None:
        """Return the best match for `key` that started no later than `call`, and is in another run."""
        max_id = _get_next_id_prefix(call.id)
        candidates = [
            parent
            for parent in self._parents.get(key >> KEY_DETAIL_BITS, ())
            if parent.id < max_id and parent.id not in self._continued_ids and parent.run_id != call.run_id
        ]
        parent = max(candidates, key=lambda parent: (key in parent.keys, parent.id), default=None)
        if parent is not None and call.status == "ok":
            self._continued_ids.add(parent.id)
        return parent


def load_parents(db: sa.Connection, call_ids: Sequence[str]) -> dict[str, ParentCall]:
    rows = (row for batch in sql.iter_batches(call_ids) for row in db.execute(_SELECT_LINKS, {"ids": batch}))
    return {row.id: ParentCall(row.id, row.run_id or row.id, row.step) for row in rows}


def find_failed_runs(db: sa.Connection, run_ids: Sequence[str]) -> set[str]:
    """Return those of `run_ids` in which a stored call has failed a check."""
    return {run_id for batch in sql.iter_batches(run_ids) for run_id in db.scalars(_SELECT_FAILED, {"ids": batch})}


def list_calls_without_text(db: sa.Connection, run_ids: Sequence[str], max_step: int) -> list[str]:
    batches = ({"ids": batch, "max_step": max_step} for batch in sql.iter_batches(run_ids))
    return sorted(call_id for parameters in batches for call_id in db.scalars(_SELECT_WITHOUT_TEXT, parameters))


def open_runs(db: sa.Connection, updates: Iterable[RunUpdate]) -> None:
    """Create or reopen the row of each update, after its call has been inserted."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for kind, run_id, call, due_at, awaits_tool, parent_key in updates:
        ended_at = call.at + call.latency_ms / 1000
        if (kind, run_id) not in rows:
            run = Run(kind, run_id, call.workflow, call.model, call.prompt_template, call.at, 0, user_id=call.user_id)
            rows[kind, run_id] = asdict(run) | {"parent_key": parent_key}
        row = rows[kind, run_id]
        if ended_at >= row["ended_at"]:
            row.update(ended_at=ended_at, awaits_tool=awaits_tool)
        row["due_at"] = due_at
    # A fixed order prevents deadlocks on PostgreSQL.
    sql.insert_rows(db, runs, [_get_column_values(rows[key]) for key in sorted(rows)], _REOPEN_ON_CONFLICT)
    for batch in sql.iter_batches([run_id for kind, run_id in sorted(rows) if kind == "run"]):
        db.execute(_SET_OWN_RUN_ID, {"ids": batch})


def join_fragments(db: sa.Connection, settings: Settings, now: float) -> None:
    """Move the calls of each open run that has a `parent_key` to its parent's run, if the parent has been stored."""
    query = runs.select().where(runs.c.due_at.is_not(None), runs.c.parent_key.is_not(None))
    rows = db.execute(
        query.order_by(runs.c.due_at.desc()).limit(sql.MAX_IN_LIST_SIZE).with_for_update(skip_locked=True)
    )
    fragments = sorted(rows, key=lambda row: row.started_at)
    if not fragments:
        return
    min_timestamp = fragments[0].started_at - settings.session_idle_seconds
    max_call_id = get_id_prefix(fragments[-1].started_at)
    index = ParentIndex(db, [row.parent_key for row in fragments], min_timestamp, max_call_id)
    for fragment in fragments:
        if not index.has_key(fragment.parent_key):
            continue
        query = sa.select(*call_store.CALL_COLUMNS).where(calls.c.run_id == fragment.id)
        first_row = db.execute(query.order_by(calls.c.step, calls.c.id).limit(1)).first()
        first_call = first_row and call_store.decode_call(first_row)
        if first_call and (claimed := index.claim_parent(fragment.parent_key, first_call)):
            parent = load_parents(db, [claimed.id]).get(claimed.id)  # An earlier iteration may have moved it.
            if parent is not None and parent.run_id != fragment.id:
                _move_fragment(
                    db, fragment, first_call, parent, min(fragment.ended_at, now) + settings.run_idle_seconds
                )


def finish_runs_of_calls(
    db: sa.Connection, call_ids: Sequence[str], settings: Settings, telemetry: Telemetry, now: float
) -> MetricBatch:
    """Finish the runs whose last calls are `call_ids`. Return the metrics to publish after the commit."""
    run_ids = sorted({parent.run_id for parent in load_parents(db, call_ids).values()})
    query = runs.select().where(runs.c.kind == "run").with_for_update(skip_locked=True)
    rows = [row for batch in sql.iter_batches(run_ids) for row in db.execute(query.where(runs.c.id.in_(batch)))]
    return _finish_rows(db, [row for row in rows if row.due_at is not None], settings, telemetry, now)


def finish_idle_runs(store: Store, settings: Settings, telemetry: Telemetry, now: float) -> int:
    """Finish and count all the runs and sessions that are due at `now`. Return the number of rows that were due."""
    with store.read() as db:
        if db.scalar(sa.select(runs.c.due_at).where(runs.c.due_at <= now).limit(1)) is None:
            return 0
    with store.write() as db:
        join_fragments(db, settings, now)
    query = runs.select().where(runs.c.due_at <= now).order_by(runs.c.due_at).limit(_RUNS_PER_TRANSACTION)
    total_count, row_count = 0, _RUNS_PER_TRANSACTION
    while row_count == _RUNS_PER_TRANSACTION:
        with store.write() as db:
            rows = db.execute(query.with_for_update(skip_locked=True)).all()
            batch, row_count = _finish_rows(db, rows, settings, telemetry, now), len(rows)
        telemetry.metrics.publish(batch)
        total_count += row_count
    return total_count


def _finish_rows(
    db: sa.Connection, rows: Sequence[Any], settings: Settings, telemetry: Telemetry, now: float
) -> MetricBatch:
    """The transaction must hold the locks of `rows`."""
    batch, new_jobs = telemetry.create_batch(), []
    for row in rows:
        run = _finish_run(db, row, settings, now)
        if run is None:
            continue
        is_first = row.outcome is None
        if run.kind == "run" and is_first:
            batch.add_run(telemetry.label_limiter.limit_labels(run.labels, settings), run)
        if settings.judge is not None and run.step_count > 1:
            if run.kind == "session":
                new_jobs.append(Job(JUDGE_SESSION_JOB, run.id))
            elif run.sampled and is_first:
                new_jobs.append(Job(JUDGE_RUN_JOB, run.id))
    metrics.add_rollups(db, [(now, batch)])
    if new_jobs:
        jobs.enqueue_jobs(db, new_jobs)
    return batch


def _finish_run(db: sa.Connection, row: Any, settings: Settings, now: float) -> Run | None:
    """Store the totals of the due `row`. Return None if it stays open, or is no run after all."""
    row_key = {"row_kind": row.kind, "row_id": row.id}
    call_rows = list_call_rows(db, row.kind, row.id)
    run = summarize_calls(row.kind, row.id, call_rows, awaits_tool=row.awaits_tool) if call_rows else None
    # A prompt with few-shot examples looks like a fragment until its parent has failed to arrive.
    if run is None or (
        run.kind == "run" and len(call_rows) == 1 and not (row.awaits_tool or call_rows[0].tool_results)
    ):
        db.execute(runs.delete().filter_by(kind=row.kind, id=row.id))
        return None
    if row.parent_key is not None and run.ended_at + settings.run_idle_seconds > now:
        due_at = min(run.ended_at, now) + settings.run_idle_seconds
        db.execute(_UPDATE_RUN, row_key | {"parent_key": None, "due_at": due_at})
        return None
    if run.kind == "run" and _is_over_budget(run, settings.get_workflow(run.workflow)):
        run = replace(run, outcome="over_budget")
    db.execute(_UPDATE_RUN, row_key | asdict(run) | {"due_at": None, "parent_key": None})
    return run


def _is_over_budget(run: Run, workflow: Workflow) -> bool:
    """The `run_budget` check sees the cost and duration of one process's calls only."""
    totals = (run.step_count, run.cost_usd or 0, run.duration_seconds)
    limits = (workflow.max_run_steps, workflow.max_run_cost_usd, workflow.max_run_seconds)
    is_exceeded = any(limit is not None and total > limit for total, limit in zip(totals, limits, strict=True))
    return is_exceeded and RUN_BUDGET_CHECK not in workflow.skip_checks


def _move_fragment(db: sa.Connection, fragment: Any, first_call: Call, parent: ParentCall, due_at: float) -> None:
    step = calls.c.step + max(0, parent.step + 1 - first_call.step)
    db.execute(calls.update().where(calls.c.run_id == fragment.id).values(run_id=parent.run_id, step=step))
    db.execute(runs.delete().where(runs.c.kind == "run", runs.c.id == fragment.id))
    spanning_call = replace(first_call, latency_ms=(fragment.ended_at - first_call.at) * 1000)
    open_runs(db, [RunUpdate("run", parent.run_id, spanning_call, due_at, fragment.awaits_tool)])


def _get_next_id_prefix(call_id: str) -> str:
    """Return a string that sorts after every id of the same millisecond as `call_id`, and before all later ones."""
    return f"{int(call_id[:12], 16) + 1:012x}"

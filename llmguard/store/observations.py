"""Count and sample the calls that a signal is computed from, in a time that hardly depends on their number.

A run is represented by its first call. Failures are counted exactly, from their indexes. In a long period, the other
calls are counted from a sample, which is selected in the index so that only its rows are read.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import msgspec
import sqlalchemy as sa
from msgspec import structs

from llmguard._utils.ids import get_id_prefix
from llmguard.records import Call, Run, RunKind, Verdict
from llmguard.store import sql
from llmguard.store.call_conditions import (
    Condition,
    build_conditions,
    build_field_feedback_conditions,
    build_signal_conditions,
    match_criterion,
)
from llmguard.store.call_filter import ANY, FEEDBACK_SIGNALS, CallFilter
from llmguard.store.calls import CALL_COLUMNS, build_item_id, decode_call, parse_item_id
from llmguard.store.schema import calls, conversation_scores, feedback, runs, scores, texts
from llmguard.store.sql import Rows

MAX_EXACT_COUNT = 50_000  # In a period with more calls, the total is estimated from a sample.
RUN_SIGNALS = ("run_failures", "run_steps", "run_cost", "run_duration")

_HASH_RANGE = 2**31
_GOLDEN_RATIO_MULTIPLIER = 1_327_217_885  # Spreads consecutive row ids evenly over _HASH_RANGE.
_RUN_START_MARGIN_SECONDS = 86_400  # How much earlier than its first stored call a run may have started.
_AMOUNTS: dict[str, sa.ColumnElement[Any]] = {
    "latency": calls.c.latency_ms / 1000,
    "cost": calls.c.cost_usd,
    "run_steps": runs.c.step_count,
    "run_cost": runs.c.cost_usd,
    "run_duration": runs.c.ended_at - runs.c.started_at,
}


class SignalScope(NamedTuple):
    workflow: str
    signal: str
    subject: str = ""

    @property
    def is_amount(self) -> bool:
        """Whether the signal is a mean, for which no call counts as a failure."""
        return self.signal in _AMOUNTS

    @property
    def is_sampled(self) -> bool:
        """Whether only the calls in the random sample are observed."""
        return self.signal in ("risky", "judge") or (self.signal, self.subject) == ("checks", "grounding")

    def build_filter(self, since: float, until: float) -> CallFilter:
        """Return the list of the failures in [since, until), or of all observed calls if the signal is a mean."""
        values: dict[str, Any] = {name: value for name, value in self._asdict().items() if value}
        return CallFilter(**values, since=since, until=until)


class SignalCount(NamedTuple):
    since: float
    until: float
    failed: int  # Always exact. It is 0 for a signal that is a mean.
    total: int
    value: float | None  # The rate or the mean, weighted by the inverse sample rate. None if `total` is 0.
    is_total_estimated: bool


class SampledRows(NamedTuple):
    """Rows of a period that have the same outcome. Each one represents `weight` calls."""

    rows: Rows  # `id`, `at`, `sample_rate`, `amount`, and the requested columns.
    is_failed: bool
    weight: float


class RunTools(NamedTuple):
    called: frozenset[str]
    failed: frozenset[str]
    failed_checks: frozenset[str]


class _Period(NamedTuple):
    """The query for a signal's calls in a period. It scans `table`, and joins each row's call if that is another."""

    table: sa.Table
    candidates: list[Condition]  # On `table` alone.
    joined: list[Condition]
    failed: list[Condition]
    others: list[Condition]

    def build_query(
        self, db: sa.Connection, *columns: Any, is_failed: bool, rate: float = 1
    ) -> sa.Select[*tuple[Any, ...]]:
        """Select the share `rate` of the failures or of the others, independently of the random sample for scoring."""
        conditions = [*self.candidates, *self.joined, *(self.failed if is_failed else self.others)]
        if rate < 1:
            row_id = sa.literal_column(f"{self.table.name}.rowid", sa.BigInteger)
            row_hash = (
                row_id * _GOLDEN_RATIO_MULTIPLIER
                if db.dialect.name == "sqlite"
                else sa.func.hashtext(list(self.table.primary_key)[-1])
            )
            conditions.insert(0, row_hash.bitwise_and(_HASH_RANGE - 1) < int(rate * _HASH_RANGE))
        return sa.select(*columns).select_from(self.table, calls).where(*conditions)


def count_signal(db: sa.Connection, scope: SignalScope, since: float, until: float) -> SignalCount:
    weight = 1 / sa.func.coalesce(sa.func.nullif(calls.c.sample_rate, 0), 1) if scope.is_sampled else sa.literal(1)
    sums = sa.func.count(), sa.func.sum(weight), sa.func.sum(_AMOUNTS.get(scope.signal, sa.literal(0)))
    period, failed_count, failed_weight = _build_period(scope, since, until), 0, 0.0
    if not scope.is_amount:
        failed_count, failed_weight = db.execute(period.build_query(db, *sums[:2], is_failed=True)).one()
    rate = _choose_count_rate(db, scope, since, until, period)
    row = db.execute(period.build_query(db, *sums, is_failed=False, rate=rate)).one()
    other_count, other_weight, amount = (float(value or 0) / rate for value in row)
    total_weight = float(failed_weight or 0) + other_weight
    value = (float(failed_weight or 0) + amount) / total_weight if total_weight else None
    return SignalCount(since, until, failed_count, failed_count + round(other_count), value, rate < 1)


def _choose_count_rate(db: sa.Connection, scope: SignalScope, since: float, until: float, period: _Period) -> float:
    """Return the share of the rows to read for a total, from two upper bounds on their number."""
    count = sa.select(sa.func.count())
    if scope.signal == "judge":  # The judge's budget bounds the number of its scores.
        return 1
    row_count = db.execute(count.where(calls.c.workflow == scope.workflow, *_match_ids(since, until))).scalar_one()
    if row_count > MAX_EXACT_COUNT and (scope.is_sampled or period.table is not calls):
        row_count = min(row_count, db.execute(count.where(*period.candidates)).scalar_one())
    return 1 if row_count <= MAX_EXACT_COUNT else MAX_EXACT_COUNT / 2 / row_count


def sample_calls(
    db: sa.Connection, scope: SignalScope, count: SignalCount, column_names: Sequence[str], max_rows: int
) -> list[SampledRows]:
    """Return the failures of `count`, and its other calls. A group above `max_rows` is sampled to half of that."""
    amount = _AMOUNTS.get(scope.signal, sa.literal(0)).label("amount")
    columns = (*calls.c["id", "at", "sample_rate"], amount, *(calls.c[name] for name in column_names))
    period, samples = _build_period(scope, count.since, count.until), []
    for is_failed, size in ((True, count.failed), (False, count.total - count.failed)):
        if size:
            rate = 1 if size <= max_rows else max_rows / 2 / size
            rows = db.execute(period.build_query(db, *columns, is_failed=is_failed, rate=rate)).all()
            samples.append(SampledRows(rows, is_failed, size / len(rows) if rate < 1 and rows else 1))
    return samples


def count_failures_by_filter(
    db: sa.Connection, scope: SignalScope, count: SignalCount, filters: Sequence[CallFilter]
) -> list[int]:
    """Return how many of the failures of `count` match the fields of each of `filters`, other than scope and time."""
    ignored: dict[str, Any] = dict.fromkeys(("workflow", "signal", "subject", "since", "until"))
    if scope.signal in FEEDBACK_SIGNALS:  # This keeps the placeholder calls, and selects no others.
        ignored["time"] = "feedback"
    matches = [build_conditions(structs.replace(item, **ignored)) for item in filters]
    counts = (sa.func.count().filter(*conditions) for conditions in matches)
    return list(
        db.execute(_build_period(scope, count.since, count.until).build_query(db, *counts, is_failed=True)).one()
    )


def has_workflow(db: sa.Connection, workflow: str) -> bool:
    return bool(db.scalar(sa.select(sa.exists().where(calls.c.workflow == workflow))))


def find_latest_failure_time(db: sa.Connection, scope: SignalScope, until: float) -> float | None:
    query = _build_period(scope, 0, until).build_query(db, calls.c.at, is_failed=True)
    timestamp: float | None = db.scalar(query.order_by(calls.c.id.desc()).limit(1))
    return timestamp


def find_latest_text_id(db: sa.Connection, workflow: str, prompt_template: str) -> str | None:
    """Return the id of the latest call of a template that has its text stored."""
    query = sa.select(calls.c.id).filter_by(workflow=workflow, prompt_template=prompt_template)
    latest = query.order_by(calls.c.id.desc()).limit(MAX_EXACT_COUNT).subquery()
    call_id: str | None = db.scalar(sa.select(latest.c.id).where(sa.exists().where(texts.c.call_id == latest.c.id)))
    return call_id


def load_calls(db: sa.Connection, call_ids: Sequence[str]) -> list[Call]:
    """Return the calls of `call_ids`, newest first."""
    queries = (sa.select(*CALL_COLUMNS).where(calls.c.id.in_(batch)) for batch in sql.iter_batches(call_ids))
    return sorted((decode_call(row) for query in queries for row in db.execute(query)), key=lambda call: -call.at)


def load_by_call(db: sa.Connection, column: sa.Column[Any], call_ids: Sequence[str]) -> dict[str, Any]:
    """Return `column` of a table that has at most one row for each call, by call id."""
    key = column.table.c.call_id
    queries = (sa.select(key, column).where(key.in_(batch)) for batch in sql.iter_batches(call_ids))
    return {call_id: value for query in queries for call_id, value in db.execute(query)}


def load_scores(db: sa.Connection, call_ids: Sequence[str]) -> dict[str, list[bytes]]:
    """Return the encoded scores of each call: its own, and those of the conversations that it ends."""
    found = defaultdict(list)
    item_ids = [build_item_id(call_id, kind) for call_id in call_ids for kind in get_args(RunKind)]
    for call_id, score in load_by_call(db, scores.c.score, call_ids).items():
        found[call_id].append(score)
    for item_id, score in load_by_call(db, conversation_scores.c.score, item_ids).items():
        found[parse_item_id(item_id)[0]].append(score)
    return found


def load_runs(db: sa.Connection, run_ids: Sequence[str]) -> dict[str, Run]:
    query = sa.select(*runs.c[Run.__struct_fields__]).where(runs.c.kind == "run")
    rows = (row for batch in sql.iter_batches(run_ids) for row in db.execute(query.where(runs.c.id.in_(batch))))
    return {row.id: Run(*row) for row in rows}


def load_run_tools(db: sa.Connection, run_ids: Sequence[str]) -> dict[str, RunTools]:
    """Return the tools that each run called, and the tools and checks that failed in any of its steps."""
    found: dict[str, tuple[set[str], set[str], set[str]]] = {run_id: (set(), set(), set()) for run_id in run_ids}
    query = sa.select(*calls.c["run_id", "tools", "failed_tools", "failed_checks"]).distinct()
    for batch in sql.iter_batches(run_ids):
        for run_id, tools, failed_tools, failed_checks in db.execute(query.where(calls.c.run_id.in_(batch))):
            found[run_id][0].update(msgspec.json.decode(tools))
            found[run_id][1].update(sql.decode_set(failed_tools))
            found[run_id][2].update(sql.decode_set(failed_checks))
    return {run_id: RunTools(*map(frozenset, names)) for run_id, names in found.items()}


def _match_ids(since: float, until: float, column: sa.ColumnElement[str] = calls.c.id) -> list[Condition]:
    return [column >= get_id_prefix(since), column < get_id_prefix(until)]


def _build_period(scope: SignalScope, since: float, until: float) -> _Period:
    """Select the same calls as the call list, starting from the smallest table, so that a sample reads few rows.

    An expression on a column disables its index, which SQLite would otherwise prefer to a smaller one.
    """
    in_workflow = calls.c.workflow + "" == scope.workflow
    if scope.signal in FEEDBACK_SIGNALS:
        table, (eligible, failed) = feedback, _match_feedback(scope)
        candidates = [feedback.c.workflow == scope.workflow, *_match_ids(since, until, feedback.c.call_id)]
        joined = [calls.c.id == feedback.c.call_id + "", in_workflow]
    elif scope.signal in RUN_SIGNALS:
        table, eligible, failed = runs, runs.c.outcome.is_not(None), runs.c.outcome != "completed"
        candidates = [
            runs.c.kind + "" == "run",
            runs.c.started_at.between(since - _RUN_START_MARGIN_SECONDS, until + 1),
        ]
        steps = calls.alias("steps")
        first_id = sa.select(sa.func.min(steps.c.id)).where(steps.c.run_id == runs.c.id).scalar_subquery()
        joined = [
            calls.c.id == first_id,
            calls.c.run_id + "" == runs.c.id,
            in_workflow,
            *_match_ids(since, until, calls.c.id + ""),
        ]
    elif scope.signal == "judge":  # A conversation's last call has its score, but may have no verdict.
        in_period = scores.c.workflow == scope.workflow, *_match_ids(since, until, scores.c.call_id)
        eligible, failed = (match_criterion(scope.subject or ANY, *in_period, is_low=low) for low in (False, True))
        table, candidates, joined = calls, _match_ids(since, until), [in_workflow]
    else:
        table, (eligible, failed) = calls, build_signal_conditions(scope.signal, scope.subject)
        candidates, joined = _match_ids(since, until), [in_workflow]
        if not scope.is_sampled:
            candidates, joined = [calls.c.workflow == scope.workflow, *candidates], []
        else:
            candidates.append(calls.c.verdict.in_(get_args(Verdict)))
    if scope.is_amount:
        return _Period(table, candidates, joined, [sa.false()], [eligible, _AMOUNTS[scope.signal].is_not(None)])
    return _Period(table, candidates, joined, [failed], [eligible, failed.is_not(sa.true())])


def _match_feedback(scope: SignalScope) -> tuple[Condition, Condition]:
    """Return the conditions on `feedback` of the denominator and of the numerator."""
    if scope.signal == "edits":
        return sa.true(), feedback.c.outcome != "accepted"
    return build_field_feedback_conditions(scope.subject or ANY)

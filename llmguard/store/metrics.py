"""Repository of metric rollups per minute, hour and day, and of the aggregates that charts read.

A rollup's `subject` and `outcome` are the metric's own labels, such as (check, outcome) or ('', status).
A histogram's outcomes are 'sum' and each bucket's upper bound; bucket counts are not cumulative.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from llmguard.store import sql
from llmguard.store.schema import metric_rollups
from llmguard.telemetry import catalog
from llmguard.telemetry.catalog import Metric
from llmguard.telemetry.metrics import MetricBatch

MINUTE, HOUR, DAY = 60, 3600, 86400
_ROLLUP_KEY = ", ".join(column.name for column in metric_rollups.primary_key)
_ADD_ON_CONFLICT = f"ON CONFLICT ({_ROLLUP_KEY}) DO UPDATE SET value = tallies.value + excluded.value"

_outcome, _subject = metric_rollups.c.outcome, metric_rollups.c.subject

_VERDICT_SUMS: dict[str, sa.ColumnElement[bool]] = {
    "sampled": sa.true(),
    "unscored": _outcome == "unscored",
    "scored": _outcome != "unscored",
    "risky": _outcome.in_(("review", "reject")),
}
# For each metric, the name of each sum and the condition that selects its rollups.
_TREND_SUMS: dict[Metric, dict[str, sa.ColumnElement[bool]]] = {
    catalog.CALLS: {"calls": sa.true(), "errors": _outcome == "error"},
    catalog.FEEDBACK: {
        "feedback": sa.true(),
        "edited": _outcome != "accepted",
        "corrected": _outcome == "edited",
        "rejected": _outcome == "rejected",
    },
    catalog.SUPERSEDED_FEEDBACK: {"superseded": sa.true()},
    catalog.VERDICTS: _VERDICT_SUMS,
    catalog.WEIGHTED_VERDICTS: {f"weighted_{name}": condition for name, condition in _VERDICT_SUMS.items()},
    catalog.COST: {"cost": sa.true()},
    catalog.PRICED_CALLS: {"priced": _outcome == "priced"},
    catalog.DURATION: {"seconds": _outcome == "sum", "timed": _outcome != "sum"},
    catalog.CHECKS: {
        "parse_checked": (_subject == "parse") & (_outcome != "error"),
        "parse_failed": (_subject == "parse") & (_outcome == "fail"),
        "schema_checked": (_subject == "schema") & (_outcome != "error"),
        "schema_failed": (_subject == "schema") & (_outcome == "fail"),
    },
}

# For each feedback metric, the outcome that later feedback can supersede, and the metric that counts those events.
_SUPERSEDED_OUTCOMES = {
    catalog.FEEDBACK: ("accepted", catalog.SUPERSEDED_FEEDBACK),
    catalog.FIELD_FEEDBACK: ("kept", catalog.SUPERSEDED_FIELD_FEEDBACK),
}


def add_rollups(db: sa.Connection, timed_batches: Iterable[tuple[float, MetricBatch]]) -> None:
    """Add each batch to the minute, hour and day rollups of its timestamp."""
    cells: dict[tuple[Any, ...], float] = {}
    for timestamp, batch in timed_batches:
        starts = [(span, int(timestamp) // span * span) for span in (MINUTE, HOUR, DAY)]
        for name, key, value in _iter_rollup_cells(batch):
            for span, start in starts:
                cell = (span, name, start, *key)
                cells[cell] = cells.get(cell, 0) + value
    if cells:
        # Rows are locked in sorted order, so that two writers cannot deadlock.
        sql.insert_rows(db, metric_rollups, [(*cell, float(cells[cell])) for cell in sorted(cells)], _ADD_ON_CONFLICT)


def sum_rollups(
    db: sa.Connection, metric: Metric, span: int, since: float, until: float, group_by: Sequence[str], **filters: str
) -> Sequence[Any]:
    """Return rows of the `group_by` columns and `value`, summed over the spans that start in [since, until)."""
    columns = [metric_rollups.c[name] for name in group_by]
    query = sa.select(*columns, sa.func.sum(metric_rollups.c.value).label("value")).filter_by(**filters)
    query = query.where(metric_rollups.c.span == span, metric_rollups.c.metric == metric.name)
    query = query.where(metric_rollups.c.start >= int(since), metric_rollups.c.start < until)
    return db.execute(query.group_by(*columns)).all()


def _iter_rollup_cells(batch: MetricBatch) -> Iterator[tuple[str, tuple[str, ...], float]]:
    for (metric, labels, *extra_labels), amount in batch.counts.items():
        if metric.per_call:
            subject, outcome = ("", "", *extra_labels)[-2:] if metric.outcomes else (*extra_labels, "", "")[:2]
            yield metric.name, (labels.workflow, labels.model, labels.prompt_template, subject, outcome), amount
    for (metric, labels, *extra_labels), values in batch.samples.items():
        key = (labels.workflow, labels.model, labels.prompt_template, extra_labels[0] if extra_labels else "")
        yield metric.name, (*key, "sum"), sum(values)
        bounds = (*metric.buckets, float("inf"))
        for bucket, count in Counter([bisect_left(bounds, value) for value in values]).items():
            yield metric.name, (*key, str(bounds[bucket])), count


class TimeWindow(NamedTuple):
    span: int  # The rollup resolution in seconds.
    step: int  # Seconds per point, a multiple of `span`.
    since: int
    points: int


def sum_trends(
    db: sa.Connection, window: TimeWindow, group_by: str, **filters: str
) -> dict[tuple[str, int], dict[str, float]]:
    """Return the `_TREND_SUMS` for each value of the label `group_by` and each point of the window."""
    sums: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    point = ((metric_rollups.c.start - window.since) // window.step).label("point")
    for metric, conditions in _TREND_SUMS.items():
        totals = [sa.func.sum(metric_rollups.c.value).filter(condition) for condition in conditions.values()]
        query = _filter_by_window(sa.select(metric_rollups.c[group_by], point, *totals), metric, window, filters)
        if metric is catalog.CHECKS:
            query = query.where(_subject.in_(("parse", "schema")))
        for name, index, *values in db.execute(query.group_by(metric_rollups.c[group_by], sa.text("point"))):
            sums[name, index].update((key, value or 0) for key, value in zip(conditions, values, strict=True))
    for point_sums in sums.values():
        # The superseded feedback may belong to an earlier point, so the subtraction is bounded.
        if superseded_count := point_sums.pop("superseded", 0):
            point_sums["feedback"] = max(point_sums.get("feedback", 0) - superseded_count, point_sums.get("edited", 0))
    return sums


def count_outcomes(
    db: sa.Connection, metric: Metric, window: TimeWindow, **filters: str
) -> dict[tuple[str, str], Counter[str]]:
    """Count each outcome of `metric` by workflow and by check or field, excluding superseded feedback."""
    totals = [sa.func.sum(metric_rollups.c.value).filter(_outcome == outcome) for outcome in metric.outcomes]
    query = _filter_by_window(sa.select(metric_rollups.c.workflow, _subject, *totals), metric, window, filters)
    counts = {
        (workflow, subject): Counter(
            {name: round(value or 0) for name, value in zip(metric.outcomes, values, strict=True)}
        )
        for workflow, subject, *values in db.execute(query.group_by(metric_rollups.c.workflow, _subject))
    }
    if metric in _SUPERSEDED_OUTCOMES:
        outcome, superseded_metric = _SUPERSEDED_OUTCOMES[metric]
        keys = (metric_rollups.c.workflow, _subject)
        query = sa.select(*keys, sa.func.sum(metric_rollups.c.value)).group_by(*keys)
        for workflow, subject, value in db.execute(_filter_by_window(query, superseded_metric, window, filters)):
            if (workflow, subject) in counts:
                counts[workflow, subject][outcome] = max(0, counts[workflow, subject][outcome] - round(value))
    return counts


def _filter_by_window(
    query: sa.Select[*tuple[Any, ...]], metric: Metric, window: TimeWindow, filters: dict[str, str]
) -> sa.Select[*tuple[Any, ...]]:
    start, until = metric_rollups.c.start, window.since + window.step * window.points
    query = query.where(metric_rollups.c.span == window.span, metric_rollups.c.metric == metric.name)
    return query.where(
        start >= window.since, start < until, *(metric_rollups.c[name] == filters[name] for name in filters)
    )

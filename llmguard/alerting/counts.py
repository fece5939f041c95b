"""Read each signal's bad and total counts from the store's per-minute rollups."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import sqlalchemy as sa

from llmguard.alerting import cusum
from llmguard.alerting.detector import DriftDetector, DriftSeriesKey, FloatArray
from llmguard.alerting.signals import DETECTOR_SOURCES, SIGNALS, CountRole, CountSource, Signal
from llmguard.store.metrics import MINUTE
from llmguard.store.schema import metric_rollups
from llmguard.telemetry.catalog import CALL_LABELS, LEAKS

_BAD, _TOTAL, _REPEATS, _SUPERSEDED = range(4)
_SIGNED_COLUMNS: dict[CountRole, list[tuple[int, int]]] = {
    "total": [(_TOTAL, 1)],
    "bad": [(_BAD, 1)],
    "good": [(_BAD, -1)],
    "repeats": [(_REPEATS, 1)],
    "run_repeats": [(_BAD, -1), (_TOTAL, -1)],
    "superseded": [(_SUPERSEDED, 1)],
}
_DETECTOR_METRICS = {source.metric.name: (metric.name, source.check) for metric, source in DETECTOR_SOURCES.items()}
_ROW_KEY = metric_rollups.c["metric", *CALL_LABELS, "subject", "outcome"]

_CountTarget = tuple[str, str, str, int, int]  # A signal, a subject, a detector version, a column and a sign.


def load_minute_counts(db: sa.Connection, start: int, end: int, detector: DriftDetector) -> FloatArray:
    """Return counts indexed by minute in [start, end), by bad, total or repeats, and by series.

    New series are added to `detector`.
    """
    rows = db.execute(_build_minute_query(), {"since": start * MINUTE, "until": end * MINUTE})
    cells = [
        (timestamp // MINUTE - start, column, (workflow, signal, subject, (model, template), version), value * sign)
        for metric, workflow, model, template, row_subject, outcome, timestamp, value in rows
        for signal, subject, version, column, sign in _find_count_targets(metric, row_subject, outcome)
    ]
    detector.add_series(map(DriftSeriesKey._make, dict.fromkeys(cell[2] for cell in cells)))
    indices: dict[Any, int] = detector.series_indices
    counts = np.zeros((end - start, 4, len(indices)))
    for minute, column, series_key, amount in cells:
        counts[minute, column, indices[series_key]] += amount
    total, superseded = counts[:, _TOTAL], counts[:, _SUPERSEDED]
    counts[:, _TOTAL] = np.where(superseded > 0, np.maximum(total - superseded, cusum.MIN_TOTAL), total)
    return counts[:, :_SUPERSEDED]


def sum_signal_counts(
    db: sa.Connection, start: int, end: int, signal: Signal, workflow: str | None = None
) -> dict[DriftSeriesKey, tuple[float, float]]:
    """Return each version's bad and total counts over the minutes [start, end), for all detectors together."""
    query = _build_sum_query(signal.name, has_workflow=workflow is not None)
    rows = db.execute(query, {"since": start * MINUTE, "until": end * MINUTE, "workflow": workflow})
    sums: dict[DriftSeriesKey, list[float]] = defaultdict(lambda: [0.0] * 4)
    for metric, row_workflow, model, template, row_subject, outcome, value in rows:
        for name, subject, _, column, sign in _find_count_targets(metric, row_subject, outcome):
            if name == signal.name:
                sums[DriftSeriesKey(row_workflow, name, subject, (model, template))][column] += value * sign
    return {
        series_key: (max(bad - repeats, 0), total - repeats - superseded)
        for series_key, (bad, total, repeats, superseded) in sums.items()
    }


def count_confirmed_leaks(db: sa.Connection, start: int, end: int) -> dict[str, dict[tuple[str, str], float]]:
    """Return the confirmed leaks in the minutes [start, end), by workflow and version."""
    counts: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    for row in db.execute(_build_leak_query(), {"since": start * MINUTE, "until": end * MINUTE}):
        counts[row.workflow][row.model, row.prompt_template] = row[-1]
    return counts


# The statements are cached, because building one takes longer than running it on a small store.
@cache
def _build_minute_query() -> sa.Select[*tuple[Any, ...]]:
    names = {count.metric.name for signal in SIGNALS.values() for count in signal.parts.values()}
    return _select_minutes(names | _DETECTOR_METRICS.keys()).add_columns(metric_rollups.c.start, metric_rollups.c.value)


@cache
def _build_sum_query(signal_name: str, *, has_workflow: bool) -> sa.Select[*tuple[Any, ...]]:
    signal = SIGNALS[signal_name]
    query = _select_minutes({count.metric.name for count in signal.parts.values()})
    if signal.check:
        query = query.where(metric_rollups.c.subject == signal.check)
    if has_workflow:
        query = query.where(metric_rollups.c.workflow == sa.bindparam("workflow"))
    return query.add_columns(sa.func.sum(metric_rollups.c.value)).group_by(*_ROW_KEY)


@cache
def _build_leak_query() -> sa.Select[*tuple[Any, ...]]:
    query = _select_minutes([LEAKS.name]).where(metric_rollups.c.outcome == "confirmed", metric_rollups.c.value > 0)
    return query.add_columns(sa.func.sum(metric_rollups.c.value)).group_by(*_ROW_KEY)


def _select_minutes(metric_names: Iterable[str]) -> sa.Select[*tuple[Any, ...]]:
    return sa.select(*_ROW_KEY).where(
        metric_rollups.c.span == MINUTE,
        metric_rollups.c.metric.in_([sa.literal(name) for name in sorted(metric_names)]),
        metric_rollups.c.start >= sa.bindparam("since"),
        metric_rollups.c.start < sa.bindparam("until"),
    )


@lru_cache(maxsize=4096)
def _find_count_targets(metric_name: str, subject: str, outcome: str) -> list[_CountTarget]:
    """Return the counts that a rollup row contributes to."""
    if metric_name in _DETECTOR_METRICS:
        # The subject is a detector version. Its count moves out of the unversioned series that includes it.
        return [
            (signal, series_subject, version, column, sign * direction)
            for signal, series_subject, _, column, sign in _find_count_targets(*_DETECTOR_METRICS[metric_name], outcome)
            for version, direction in (("", -1), (subject, 1))
        ]
    return [
        (signal.name, subject if signal.subject_label else "", "", column, sign)
        for signal in SIGNALS.values()
        if signal.includes_subject(subject)
        for part, count in signal.parts.items()
        if count.metric.name == metric_name and _includes_outcome(count, outcome)
        for column, sign in _get_signed_columns(signal, part)
    ]


def _includes_outcome(count: CountSource, outcome: str) -> bool:
    if count.outcomes == ("count",):
        return outcome != "sum"
    return not count.outcomes or outcome in count.outcomes


def _get_signed_columns(signal: Signal, part: CountRole) -> list[tuple[int, int]]:
    return [(_TOTAL, 1), (_BAD, 1)] if part == "total" and "good" in signal.parts else _SIGNED_COLUMNS[part]

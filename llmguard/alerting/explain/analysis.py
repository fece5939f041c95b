"""Build the explanation of a signal in a time window."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from msgspec.structs import replace

from llmguard.alerting.explain import descriptions, onsets
from llmguard.alerting.explain.causes import CauseAnalysis, find_causes
from llmguard.alerting.explain.changes import compare_template
from llmguard.alerting.explain.comparison import CauseSegment
from llmguard.alerting.explain.patterns import find_patterns
from llmguard.alerting.explain.results import Cause, Conclusion, Condition, Counts, CountsByPeriod, Explanation
from llmguard.alerting.explain.samples import MAX_ROWS, RANGE_COLUMNS, Sample, load_sample
from llmguard.alerting.explain.segments import BoolArray, Range
from llmguard.alerting.explain.significance import compute_mean
from llmguard.store import observations
from llmguard.store.call_filter import CallFilter
from llmguard.store.metrics import DAY
from llmguard.store.observations import RUN_SIGNALS, SignalCount, SignalScope

_MIN_BASELINE_CALLS = 500
_MAX_BASELINE_SECONDS = 30 * DAY


class Periods(NamedTuple):
    scope: SignalScope
    before: SignalCount
    during: SignalCount
    sample: Sample


class Analysis(NamedTuple):
    """The causes of the rise from the other rows of `sample` to those of `during`."""

    scope: SignalScope
    during: SignalCount
    sample: Sample
    result: CauseAnalysis


def load_periods(
    db: sa.Connection, scope: SignalScope, since: float, until: float, max_rows: int = MAX_ROWS
) -> Periods:
    """Load [since, until) and the day before it, or more if the window is long or the calls are few."""
    during = observations.count_signal(db, scope, since, until)
    before = observations.count_signal(db, scope, max(0, since - min(max(DAY, until - since), 7 * DAY)), since)
    if before.total < _MIN_BASELINE_CALLS:
        before = observations.count_signal(db, scope, max(0, min(before.since, since - _MAX_BASELINE_SECONDS)), since)
    return Periods(scope, before, during, load_sample(db, scope, [before, during], max_rows))


def analyze_periods(periods: Periods, *, has_limit: bool = False) -> Analysis:
    """With `has_limit`, the signal is too high even if it has not risen, so its segments are then compared directly."""
    scope, before, during, sample = periods
    data, result = sample.data, find_causes(sample.data)
    if has_limit and before.total and during.total and not (result.has_risen or result.causes):
        weights, in_window = data.weights * data.in_window, np.ones_like(data.in_window)
        result = find_causes(dataclasses.replace(data, weights=weights, in_window=in_window))._replace(
            has_risen=False, has_risen_alike=False
        )
    return Analysis(scope, during, sample, result)


def analyze_from_onset(db: sa.Connection, periods: Periods) -> Analysis:
    """Compare the calls before and after the rise began, which need not be at the start of the window."""
    data = periods.sample.data
    if analysis := _analyze_split(db, periods, onsets.find_displaced_onset(data)):
        return analysis
    analysis = analyze_periods(periods)
    if analysis.result.has_risen or analysis.result.causes:
        return analysis
    return _analyze_split(db, periods, onsets.find_late_onset(data)) or analysis


def _analyze_split(db: sa.Connection, periods: Periods, onset: float | None) -> Analysis | None:
    """Return the analysis of a rise at about `onset`, or None if it is not significant once clusters are considered."""
    if onset is None:
        return None
    scope, _, during, sample = periods
    result = find_causes(sample.split_at(onset).data)
    if start := onsets.find_rollout_start(sample.split_at(onset).data, result):
        onset, result = start, find_causes(sample.split_at(start).data)
    if not result.has_risen:
        return None
    # A list of calls selects them by id, which has the start time in whole milliseconds.
    onset = math.floor(onset * 1000) / 1000
    return Analysis(scope, observations.count_signal(db, scope, onset, during.until), sample.split_at(onset), result)


def build_explanation(
    db: sa.Connection, periods: Periods, analysis: Analysis, now: float, *, is_ongoing: bool
) -> Explanation:
    scope, before, during, sample = periods
    totals = [convert_count(scope, count) for count in (before, during)]
    if scope.signal == "judge":  # Only the sample has the scores.
        masks = (~sample.data.in_window, sample.data.in_window)
        totals = [
            replace(total, value=_sum_rows(scope, sample, mask).value)
            for total, mask in zip(totals, masks, strict=True)
        ]
    causes = _build_causes(db, analysis)
    examined_count, patterns = find_patterns(db, scope, sample)
    conditions = [condition for cause in causes for condition in (*cause.conditions, *cause.equivalents)]
    attributed_templates = dict.fromkeys(item.value for item in conditions if item.dimension == "prompt_template")
    changes = (compare_template(db, scope.workflow, name, analysis.sample) for name in attributed_templates)
    explanation = Explanation(
        **scope._asdict(),
        baseline_since=before.since,
        since=during.since,
        until=during.until,
        onset=analysis.during.since,
        is_ongoing=is_ongoing,
        before=totals[0],
        during=totals[1],
        is_total_estimated=during.is_total_estimated,
        is_sampled=bool((sample.call_counts != 1).any()),
        calls_path=scope.build_filter(during.since, during.until).build_path(),
        conclusion=_draw_conclusion(analysis),
        causes=tuple(causes),
        examined_count=examined_count,
        patterns=patterns,
        changes=tuple(filter(None, changes)),
    )
    figure = descriptions.describe_headline(explanation, now)
    return replace(explanation, summary=f"{figure} {descriptions.describe_conclusion(explanation)}".strip())


def convert_count(scope: SignalScope, count: SignalCount) -> Counts:
    """The value of `judge` is omitted, because a count has the share of imperfect answers and not the lost score."""
    return Counts(
        None if scope.is_amount else count.failed, count.total, None if scope.signal == "judge" else count.value
    )


def _draw_conclusion(analysis: Analysis) -> Conclusion:
    result = analysis.result
    if result.causes:
        return "cause_found"
    if not analysis.during.total:
        return "no_calls"
    if analysis.sample.data.in_window.all():
        return "no_baseline"
    return "rose_alike" if result.has_risen_alike else "no_cause_found" if result.has_risen else "no_rise"


def _build_causes(db: sa.Connection, analysis: Analysis) -> list[Cause]:
    scope, during, sample, result = analysis
    filters = [_build_segment_filter(scope, during, cause.segment.conditions) for cause in result.causes]
    exact_counts: Sequence[int | None] = [None] * len(filters)
    # The link of a cause must list exactly its count, so that count is not left to the sample.
    if (sample.call_counts[sample.is_failed & sample.data.in_window] != 1).any() and filters:
        exact_counts = observations.count_failures_by_filter(db, scope, during, filters)
    return [_build_cause(analysis, *parts) for parts in zip(result.causes, filters, exact_counts, strict=True)]


def _build_cause(analysis: Analysis, found: CauseSegment, call_filter: CallFilter, exact_failed: int | None) -> Cause:
    scope, sample, in_window = analysis.scope, analysis.sample, analysis.sample.data.in_window
    inside, outside = (
        CountsByPeriod(_sum_rows(scope, sample, mask & ~in_window), _sum_rows(scope, sample, mask & in_window))
        for mask in (found.segment.mask, ~found.segment.mask)
    )
    if exact_failed is not None:
        inside = _replace_failed(scope, inside, exact_failed)
        outside = _replace_failed(scope, outside, analysis.during.failed - exact_failed)
    conditions = _convert_conditions(found.segment.conditions)
    cause = Cause(
        dimension=" & ".join(condition.dimension for condition in conditions),
        value=conditions[0].value if len(conditions) == 1 else " & ".join(str(item.value) for item in conditions),
        conditions=conditions,
        kind=found.kind,
        inside=inside,
        outside=outside,
        explained_share=round(found.explained_share, 4),
        p_value=found.p_value,
        has_control_group=found.has_control_group,
        equivalents=_convert_conditions(found.equivalents),
        calls_path=call_filter.build_path(),
    )
    return replace(cause, description=descriptions.describe_cause(cause, scope.signal))


def _replace_failed(scope: SignalScope, counts: CountsByPeriod, failed: int) -> CountsByPeriod:
    total = counts.during.total - (counts.during.failed or 0) + failed
    value = failed / total if total and not scope.is_sampled else counts.during.value
    return replace(counts, during=Counts(failed, total, value))


def _convert_conditions(conditions: Sequence[tuple[str, Any]]) -> tuple[Condition, ...]:
    return tuple(Condition(name, str(value) if isinstance(value, Range) else value) for name, value in conditions)


def _sum_rows(scope: SignalScope, sample: Sample, mask: BoolArray) -> Counts:
    failed = None if scope.is_amount else round(sample.call_counts[mask & sample.is_failed].sum())
    value = compute_mean(sample.data.values, sample.data.weights * mask) if mask.any() else None
    return Counts(failed, round(sample.call_counts[mask].sum()), value)


def _build_segment_filter(scope: SignalScope, window: SignalCount, conditions: Sequence[tuple[str, Any]]) -> CallFilter:
    """Return the list of the failures that have the values in `conditions`."""
    fields: dict[str, Any] = {}
    for name, value in conditions:
        if name in ("tool", "tool_error") and scope.signal in RUN_SIGNALS:
            fields[f"run_{name}"] = value
        elif name == "tool" and scope.signal == "tool_errors":
            fields["tool_result"] = value
        elif isinstance(value, Range):
            fields |= {f"min_{RANGE_COLUMNS[name]}": value.minimum, f"max_{RANGE_COLUMNS[name]}": value.limit}
        elif value is None:
            fields["missing"] = (*fields.get("missing", ()), name)
        else:
            fields[name] = value
    return replace(scope.build_filter(window.since, window.until), **fields)

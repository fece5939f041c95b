"""The rates, totals and charts of a time window, which the overview and the report share.

Counts come from the metric rollups, which outlive the calls. The random sample is weighted by its inverse sampling
probability, and each interval is widened by the design effect of its workflow's latest runs.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from statistics import median
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from llmguard.records import Estimate
from llmguard.stats.pooling import RateCounts, compute_design_effect, estimate_pooled_rate
from llmguard.store import metrics, summaries
from llmguard.store.call_conditions import SignalConditions, build_signal_conditions
from llmguard.store.metrics import DAY, TimeWindow
from llmguard.telemetry import catalog
from llmguard.web import formatting
from llmguard.web.charts import Formatter, LineChart, Point, build_line_chart

MAX_LINES = 6
_MERGE_FACTORS, _MIN_SAMPLES_PER_POINT, _MIN_POINTS = (1, 2, 3, 4, 6), 100, 7
# The number of calls from which design effects are estimated: the limit per page, and the range per workflow.
_CLUSTER_CALLS_PER_PAGE, _MIN_CLUSTER_CALLS, _MAX_CLUSTER_CALLS = 10_000, 200, 2000

# Building the SQL expressions takes longer than most of the queries do.
_build_cached_conditions = lru_cache(maxsize=256)(build_signal_conditions)

K = TypeVar("K")
Sums = defaultdict[str, float]
SignalKey = tuple[str, str]  # A signal and its subject.


class Rate(NamedTuple):
    estimate: Estimate
    failure_count: int  # Of `estimate.n`.

    @property
    def is_weighted(self) -> bool:
        """Whether weighting makes the rate differ visibly from the ratio of its counts."""
        return abs(self.estimate.value - self.failure_count / self.estimate.n) >= 0.0005


class RateDefinition(NamedTuple):
    title: str
    failure_sum: str  # A name in `metrics.sum_trends`, as is `total_sum`.
    total_sum: str
    signal: str  # Selects the design effect.
    is_sampled: bool = False


class ValueDefinition(NamedTuple):
    title: str
    compute: Callable[[Sums], float | None]
    formatter: Formatter


def _make_mean_function(total: str, count: str) -> Callable[[Sums], float | None]:
    """Return a function that computes 1,000 times the mean: milliseconds from seconds, or a cost per 1,000 calls."""
    return lambda sums: 1000 * sums[total] / sums[count] if sums[count] else None


RATES = {
    "errors": RateDefinition("Errors", "errors", "calls", "errors"),
    "parse": RateDefinition("Parse failures", "parse_failed", "parse_checked", "parse"),
    "schema": RateDefinition("Schema failures", "schema_failed", "schema_checked", "schema"),
    "edits": RateDefinition("Edited or rejected", "edited", "feedback", "edits"),
    "corrected": RateDefinition("Edited", "corrected", "feedback", "edits"),
    "rejected": RateDefinition("Rejected", "rejected", "feedback", "edits"),
    "risky": RateDefinition("Risky answers", "risky", "scored", "risky", is_sampled=True),
    "unscored": RateDefinition("Unscored answers", "unscored", "sampled", "unscored", is_sampled=True),
}
VALUES = {
    "calls": ValueDefinition("Calls", lambda sums: sums["calls"], formatting.format_compact),
    "latency": ValueDefinition("Mean latency", _make_mean_function("seconds", "timed"), formatting.format_milliseconds),
    "cost": ValueDefinition("Cost", lambda sums: sums["cost"] if sums["priced"] else None, formatting.format_dollars),
    "unit_cost": ValueDefinition(
        "Cost per 1,000 calls", _make_mean_function("cost", "priced"), formatting.format_dollars
    ),
}


def build_recent_window(span: int, step: int, points: int) -> TimeWindow:
    return TimeWindow(span, step, (int(time.time()) // step - points + 1) * step, points)


def label_subjects(keys: Collection[tuple[str, str]]) -> list[str]:
    """Return a label for each workflow and field or tool. It names the workflow if there are several."""
    has_multiple_workflows = len({workflow for workflow, _ in keys}) > 1
    return [f"{workflow}: {subject}" if has_multiple_workflows else subject for workflow, subject in keys]


class Trends:
    """The rates and totals of `workflow`, or of all workflows. A group is one value of the label `group_by`."""

    def __init__(self, db: sa.Connection, window: TimeWindow, group_by: str, workflow: str | None) -> None:
        filters = {"workflow": workflow} if workflow else {}
        self.window, self._workflow = window, workflow
        self._points: dict[str, dict[int, Sums]] = defaultdict(dict)
        for (group, index), sums in metrics.sum_trends(db, window, group_by, **filters).items():
            self._points[group][index] = defaultdict(float, sums)
        totals = {group: _add_sums(points.values()) for group, points in self._points.items()}
        self.group_sums = dict(sorted(totals.items(), key=lambda pair: (-pair[1]["calls"], pair[0])))
        self.sums = _add_sums(totals.values())
        self.charted_names = list(self.group_sums)[:MAX_LINES]
        self._workflow_sums = {workflow: self.sums} if workflow else self.group_sums
        self.check_outcomes, self._field_outcomes, self._tool_outcomes = (
            metrics.count_outcomes(db, metric, window, **filters)
            for metric in (catalog.CHECKS, catalog.FIELD_FEEDBACK, catalog.TOOL_RESULTS)
        )
        self._design_effects = {name: self._estimate_design_effects(db, name) for name in self._workflow_sums}

    def compute_rate(self, key: str, group: str | None = None) -> Rate | None:
        """Return one of `RATES` for `group`, or pooled over all groups."""
        groups = self.group_sums if group is None else [group]
        return _pool_counts(
            [self._build_counts(key, name, sums) for name in groups for sums in self._points[name].values()]
        )

    def compute_value(self, key: str, group: str | None = None) -> float | None:
        """Return one of `VALUES` for `group`, or over all groups."""
        return VALUES[key].compute(self.sums if group is None else self.group_sums[group])

    def compute_check_rates(self) -> dict[str, Rate]:
        """Return the failure rate of each check. The outcome `error` is excluded from the denominator."""
        strata = defaultdict(list)
        for (workflow, check), counts in self.check_outcomes.items():
            stratum = _build_unweighted_counts(
                counts, "fail", "pass", self._get_design_effect(workflow, "checks", check)
            )
            if check == "grounding" and workflow in self._workflow_sums:
                stratum = _apply_sample_weights(stratum, self._workflow_sums[workflow])
            strata[check].append(stratum)
        return _sort_by_lower_bound({check: _pool_counts(counts) for check, counts in strata.items()})

    def compute_field_rates(self) -> dict[tuple[str, str], Rate]:
        """Return the edit rate of each edited field, by workflow and field."""
        return _sort_by_lower_bound(
            {
                key: _pool_counts(
                    [_build_unweighted_counts(counts, "edited", "kept", self._get_design_effect(key[0], "edits"))]
                )
                for key, counts in self._field_outcomes.items()
                if counts["edited"]
            }
        )

    def compute_tool_rates(self) -> dict[tuple[str, str], Rate]:
        """Return the share of errors among each tool's results, by workflow and tool."""
        rates = {}
        for (workflow, tool), counts in self._tool_outcomes.items():
            design_effect = self._get_design_effect(workflow, "tool_errors", tool)
            rates[workflow, tool] = _pool_counts([_build_unweighted_counts(counts, "error", "ok", design_effect)])
        return _sort_by_lower_bound(rates)

    def get_first_time(self) -> int:
        """Return the start of the first point that has data."""
        return self.window.since + self.window.step * min(map(min, self._points.values()), default=0)

    def build_chart(self, key: str, title: str | None = None) -> LineChart:
        """Chart one of `RATES` or `VALUES`. Adjacent points are merged until the median sample size is sufficient."""
        point_count = self.window.points
        for merge_factor in _MERGE_FACTORS:
            ranges = [range(max(0, end - merge_factor), end) for end in range(point_count, 0, -merge_factor)][::-1]
            series = {
                group: [self._compute_point(key, group, indexes) for indexes in ranges] for group in self.charted_names
            }
            sample_sizes = [point.n for line in series.values() for point in line if isinstance(point, Estimate)]
            if (
                len(sample_sizes) <= _MIN_POINTS
                or median(sample_sizes) >= _MIN_SAMPLES_PER_POINT
                or len(ranges) <= _MIN_POINTS
            ):
                break
        labels = [_format_point_label(self.window, indexes[0]) for indexes in ranges]
        title = title or (RATES.get(key) or VALUES[key]).title
        formatter = VALUES[key].formatter if key in VALUES else formatting.format_percent
        return build_line_chart(title, labels, series, formatter, is_last_partial=True)

    def _compute_point(self, key: str, group: str, indexes: range) -> Point:
        parts = [self._points[group][index] for index in indexes if index in self._points[group]]
        if key in VALUES:
            return VALUES[key].compute(_add_sums(parts))
        return estimate_pooled_rate(self._build_counts(key, group, sums) for sums in parts)

    def _build_counts(self, key: str, group: str, sums: Sums) -> RateCounts:
        _, failure_sum, total_sum, signal, is_sampled = RATES[key]
        prefix = "weighted_" if is_sampled and sums["weighted_sampled"] else ""
        failed, total, weighted_failed, weighted_total = (
            sums[name] for name in (failure_sum, total_sum, prefix + failure_sum, prefix + total_sum)
        )
        design_effect = self._get_design_effect(self._workflow or group, signal)
        return RateCounts(failed, total - failed, weighted_failed, weighted_total - weighted_failed, design_effect)

    def _get_design_effect(self, workflow: str, signal: str, subject: str = "") -> float:
        key = ("checks", signal) if signal in ("parse", "schema") else (signal, subject)
        return self._design_effects.get(workflow, {}).get(key, 1)

    def _estimate_design_effects(self, db: sa.Connection, workflow: str) -> dict[SignalKey, float]:
        keys = [(signal, "") for signal in ("errors", "risky")]
        for signal, outcomes in (("checks", self.check_outcomes), ("tool_errors", self._tool_outcomes)):
            keys += [(signal, subject) for name, subject in outcomes if name == workflow]
        rates: dict[SignalKey, SignalConditions] = {key: _build_cached_conditions(*key) for key in keys}
        rates |= {("edits", ""): summaries.EDIT_CONDITIONS, ("unscored", ""): summaries.UNSCORED_CONDITIONS}
        max_calls = min(
            _MAX_CLUSTER_CALLS, max(_MIN_CLUSTER_CALLS, _CLUSTER_CALLS_PER_PAGE // len(self._workflow_sums))
        )
        clusters = summaries.count_by_run(db, workflow, self.window.since, max_calls, rates)
        return {key: compute_design_effect(counts) for key, counts in clusters.items()}


def _build_unweighted_counts(counts: Counter[str], failure: str, success: str, design_effect: float) -> RateCounts:
    return RateCounts(counts[failure], counts[success], counts[failure], counts[success], design_effect)


def _apply_sample_weights(counts: RateCounts, sums: Sums) -> RateCounts:
    """Weight a check of the random sample as the risky and the safe answers in `sums`; its rollups have no weights."""

    def compute_mean_weight(weighted_count: float, count: float) -> float:
        return weighted_count / count if count else sums["weighted_sampled"] / (sums["sampled"] or 1)

    failure_weight = compute_mean_weight(sums["weighted_risky"], sums["risky"])
    pass_weight = compute_mean_weight(sums["weighted_scored"] - sums["weighted_risky"], sums["scored"] - sums["risky"])
    return counts._replace(
        weighted_failure_count=counts.failure_count * max(1, failure_weight),
        weighted_pass_count=counts.pass_count * max(1, pass_weight),
    )


def _pool_counts(strata: Sequence[RateCounts]) -> Rate | None:
    estimate = estimate_pooled_rate(strata)
    return Rate(estimate, round(sum(stratum.failure_count for stratum in strata))) if estimate else None


def _sort_by_lower_bound(rates: Mapping[K, Rate | None]) -> dict[K, Rate]:
    """Sort by descending lower confidence bound, so that a rate of 1/1 does not rank first."""
    defined_rates = [(key, rate) for key, rate in rates.items() if rate]
    return dict(sorted(defined_rates, key=lambda pair: (-pair[1].estimate.low, str(pair[0]))))


def _add_sums(parts: Iterable[Mapping[str, float]]) -> Sums:
    total: Sums = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            total[name] += value
    return total


def _format_point_label(window: TimeWindow, index: int) -> str:
    timestamp = window.since + index * window.step
    day, time_of_day = formatting.format_day(timestamp), formatting.format_time(timestamp)
    return day if window.step >= DAY else f"{day} {time_of_day}" if window.step * window.points > DAY else time_of_day

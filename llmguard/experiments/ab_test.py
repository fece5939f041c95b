"""Compare two prompt templates or models on stored traffic."""

from collections.abc import Sequence
from functools import cmp_to_key
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

import sqlalchemy as sa
from msgspec import Struct

from llmguard.errors import InputError
from llmguard.records import Estimate, GateStatus
from llmguard.stats import differences
from llmguard.store import Store, variants
from llmguard.store.variants import Variant

# Lower is better for every metric.
METRIC_TITLES = {
    "errors": "errors",
    "parse_failures": "parse failures",
    "failed_checks": "any failed check",
    "edits": "edited or rejected",
    "risk": "risk",
    "latency_ms": "latency (ms)",
    "cost_usd": "cost per call ($)",
}
ALPHA = 0.05 / len(METRIC_TITLES)  # Bonferroni correction.
_NON_GATING_METRICS = ("latency_ms", "cost_usd")  # These may be traded for quality, so they never fail a variant.
_RELATIVE_TOLERANCE = 1e-9  # A smaller difference is floating-point error.
# Two versions started together if their first calls are closer than this share of the earlier one's duration.
_SIMULTANEOUS_START_SHARE = 0.1

MetricVerdict = Literal["better", "worse", "no difference yet", "too few users"]


class Arm(Struct, frozen=True):
    name: str
    users: int
    calls: int


class MetricComparison(Struct, frozen=True):
    base: float | None
    new: float | None
    base_users: int
    new_users: int
    change: Estimate | None
    verdict: MetricVerdict


class Experiment(Struct, frozen=True):
    status: GateStatus
    reasons: tuple[str, ...]
    workflow: str
    by: str
    since: float
    base: Arm
    new: Arm
    metrics: dict[str, MetricComparison]
    warnings: tuple[str, ...]

    @property
    def verdict(self) -> MetricVerdict:
        """The verdict on the new variant as a whole. Like `status`, it ignores latency and cost."""
        if self.status != "pass":
            return "worse" if self.status == "fail" else "too few users"
        gating_verdicts = {metric.verdict for name, metric in self.metrics.items() if name not in _NON_GATING_METRICS}
        return "better" if "better" in gating_verdicts else "no difference yet"


def compare_variants(
    store: Store, workflow: str, by: str, base: str, new: str, since: float | None, max_calls: int | None = None
) -> Experiment:
    """Compare the calls whose label `by` is `base` with those where it is `new`, counting each user once.

    `since` defaults to the first call of the later variant, so that both are measured over the same period.
    `max_calls` limits each variant to about that many of its latest calls.
    """
    if base == new:
        raise InputError(f"BASE and NEW must be different variants, got {base!r} twice")
    arms = Variant(workflow, by, base), Variant(workflow, by, new)
    with store.read() as db:
        starts, ends = zip(*(_get_time_range(db, arm) for arm in arms), strict=True)
        is_concurrent = max(starts) <= min(ends)
        if since is None:
            since = max(starts) if is_concurrent else min(starts)
        cutoffs = [
            max(since, (max_calls and variants.find_latest_calls_start(db, arm, max_calls)) or 0) for arm in arms
        ]
        if max(cutoffs) <= min(ends):  # Both variants have calls after either cutoff, so they can share a period.
            cutoffs = [max(cutoffs)] * 2
        base_users, new_users = map(variants.compute_user_means, (db, db), arms, cutoffs)
    metrics = {
        name: _compare_metric(_get_values(base_users, name), _get_values(new_users, name)) for name in METRIC_TITLES
    }
    status, reasons = _decide_status(metrics)
    base_arm, new_arm = _build_arm(base, base_users), _build_arm(new, new_users)
    warnings = _collect_warnings([*base_users, *new_users], is_concurrent)
    if max(cutoffs) > since:
        warnings += (f"only the latest {max_calls:,} calls of a variant are compared; `llmguard ab` reads them all",)
    return Experiment(status, reasons, workflow, by, min(cutoffs), base_arm, new_arm, metrics, warnings)


def compare_successive_versions(
    store: Store, workflow: str, names: Sequence[str], max_calls: int
) -> dict[str, Experiment]:
    """Compare each of the prompt templates `names` with the one that started before it, newest first."""
    with store.read() as db:
        time_ranges = {
            name: time_range
            for name in names
            if (time_range := variants.get_variant_time_range(db, Variant(workflow, "prompt_template", name)))
        }

    def compare_starts(first: str, second: str) -> int:
        (start, end), (later_start, _) = sorted((time_ranges[first], time_ranges[second]))
        # Which arm of an experiment gets the first call is random, so the names decide: v9 precedes v10.
        if later_start - start <= _SIMULTANEOUS_START_SHARE * (end - start):
            return -1 if (len(first), first) < (len(second), second) else 1
        return -1 if time_ranges[first] < time_ranges[second] else 1

    pairs = list(pairwise(sorted(time_ranges, key=cmp_to_key(compare_starts))))
    return {
        new: compare_variants(store, workflow, "prompt_template", base, new, None, max_calls)
        for base, new in reversed(pairs)
    }


def _get_time_range(db: sa.Connection, variant: Variant) -> tuple[float, float]:
    if time_range := variants.get_variant_time_range(db, variant):
        return time_range
    workflow, label, name = variant
    known = ", ".join(variants.list_variant_names(db, workflow, label, limit=20)) or "none"
    raise InputError(f"the workflow {workflow} has no stored call whose {label} is {name}; it has: {known}")


def _build_arm(name: str, users: Sequence[Any]) -> Arm:
    return Arm(name, len(users), sum(user.calls for user in users))


def _get_values(users: Sequence[Any], metric: str) -> list[float]:
    values = (getattr(user, metric) for user in users)
    return [value for value in values if value is not None]


def _compare_metric(base: list[float], new: list[float]) -> MetricComparison:
    change = differences.estimate_sequential_difference(base, new, ALPHA)
    tolerance = _RELATIVE_TOLERANCE * max(map(abs, base), default=0)
    verdict: MetricVerdict = "no difference yet"
    if change is None:
        verdict = "too few users"
    elif change.low > tolerance:
        verdict = "worse"
    elif change.high < -tolerance:
        verdict = "better"
    base_mean, new_mean = (fmean(values) if values else None for values in (base, new))
    return MetricComparison(base_mean, new_mean, len(base), len(new), change, verdict)


def _decide_status(metrics: dict[str, MetricComparison]) -> tuple[GateStatus, tuple[str, ...]]:
    regressions = [
        METRIC_TITLES[name]
        for name, metric in metrics.items()
        if metric.verdict == "worse" and name not in _NON_GATING_METRICS
    ]
    if regressions:
        return "fail", (f"the new variant is worse in: {', '.join(regressions)}",)
    if not any(metric.change for metric in metrics.values()):
        return "unscored", (f"each variant needs {differences.MIN_UNITS} users",)
    return "pass", ()


def _collect_warnings(users: Sequence[Any], is_concurrent: bool) -> tuple[str, ...]:
    warnings = []
    if not is_concurrent:
        warnings.append("the variants never ran at the same time, so the result is confounded with changes in traffic")
    anonymous_count = sum(user.calls for user in users if not user.known)
    if anonymous_count:
        warnings.append(f"{anonymous_count} calls have no user_id or session_id; each is counted as a separate user")
    return tuple(warnings)

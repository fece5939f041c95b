"""Review statistics per workflow: corrected failure rate, audit of approvals, and reviewer agreement.

The review backlog, audit results and judge calibration are also published as gauges.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from llmguard.records import Estimate
from llmguard.review.calibration import compute_stored_calibration, get_current_judge_versions
from llmguard.review.queue import CATEGORIES, get_latest_labels, has_different_corrections
from llmguard.review.routing import CONVERSATION_STRATUM, ReviewPolicy
from llmguard.settings import Settings
from llmguard.stats.agreement import estimate_kappa
from llmguard.stats.intervals import Stratum, estimate_corrected_rate, estimate_rate, estimate_weighted_rate
from llmguard.store import Store, review, review_results
from llmguard.store.metrics import DAY
from llmguard.store.sql import Rows
from llmguard.telemetry import Telemetry, catalog
from llmguard.telemetry.prometheus import SeriesKey

# Below this count, one overturned approval exceeds the default tolerance of 5%.
MIN_AUDITED_COUNT = 20

WINDOW_DAYS = 30
_RUN_SIZE_SAMPLE = 2000  # The number of recent items from which the sizes of runs are estimated.

_RESULT_DTYPE = [
    *((name, object) for name in ("workflow", "stratum", "category")),
    *((name, float) for name in ("confidence", "prediction", "weight", "inclusion")),
    ("failed", bool),
    ("cluster", object),
]

GaugeValues = dict[SeriesKey, float]

_GAUGES = (
    catalog.REVIEW_BACKLOG,
    catalog.AUDIT_OVERTURNED,
    catalog.CORRECTED_FAILURE_RATE,
    catalog.JUDGE_LABELS,
    catalog.JUDGE_TRUSTED,
    catalog.JUDGE_SPEARMAN,
)


class AuditResult(Struct, frozen=True):
    overturned: Estimate
    approve_from: float
    tolerance: float
    suggested_threshold: float | None = None  # The lowest `approve_from` that meets the tolerance.
    overturned_at_threshold: Estimate | None = None
    rerouted_share: float | None = None  # The share of current approvals below that threshold.

    @property
    def exceeds_tolerance(self) -> bool:
        return self.overturned.n >= MIN_AUDITED_COUNT and self.overturned.value > self.tolerance + 1e-9


def audit_approvals(
    confidences: ArrayLike,
    failed: ArrayLike,
    weights: ArrayLike,
    policy: ReviewPolicy,
    run_ids: ArrayLike | None = None,
) -> AuditResult | None:
    """Estimate the share of audited approvals that reviewers overturned, and suggest a threshold if it is too high.

    Approvals below the current `approve_from` are excluded, so that raising it clears the warning.
    """
    confidence, overturned, weight = np.asarray(confidences).round(9), np.asarray(failed), np.asarray(weights)
    approved = confidence >= policy.approve_from
    groups = np.arange(confidence.size) if run_ids is None else np.asarray(run_ids)
    if (current_rate := estimate_weighted_rate(overturned[approved], weight[approved], groups[approved])) is None:
        return None
    result = AuditResult(current_rate, policy.approve_from, policy.settings.audit_tolerance)
    if not result.exceeds_tolerance:
        return result
    for threshold in (step / 100 for step in range(int(policy.approve_from * 100) + 1, 101)):
        still_approved = confidence >= threshold
        rate = estimate_weighted_rate(overturned[still_approved], weight[still_approved], groups[still_approved])
        if rate and rate.n >= MIN_AUDITED_COUNT and rate.value <= result.tolerance + 1e-9:
            rerouted_share = 1 - float(weight[still_approved].sum() / weight[approved].sum())
            return AuditResult(current_rate, result.approve_from, result.tolerance, threshold, rate, rerouted_share)
    return result


class ReviewStatistics(Struct, frozen=True):
    decisions: dict[str, int]  # Call count by routing decision.
    labeled_count: int
    failure_categories: dict[str, int]  # Failed answers, by category.
    not_approved: Estimate | None  # The uncorrected share of the random sample that was not approved.
    corrected: Estimate | None
    audit: AuditResult | None


def get_window_start(days: int = WINDOW_DAYS) -> int:
    """Return the UTC midnight at which a window of `days` days that includes today starts."""
    return (int(time.time()) // DAY - days + 1) * DAY


def compute_statistics(
    db: sa.Connection, settings: Settings, since: float, workflow: str | None = None
) -> dict[str, ReviewStatistics]:
    daily_counts = _group_rows(review.sum_daily_counts(db, since), "workflow")
    if not daily_counts:
        return {}
    results = _group_rows(review_results.list_results(db, since, [name for name, _ in _RESULT_DTYPE[:-1]]), "workflow")
    run_sizes = review.estimate_run_sizes(db, _RUN_SIZE_SAMPLE)
    names = sorted(name for name in daily_counts if workflow in (None, name))
    return {
        name: _compute_workflow_statistics(daily_counts[name], results[name], run_sizes, ReviewPolicy(settings, name))
        for name in names
    }


def compute_category_shares(statistics: Iterable[ReviewStatistics]) -> dict[str, Estimate]:
    """Return each category's share of the failed answers, in descending order."""
    counts = sum((Counter(entry.failure_categories) for entry in statistics), Counter[str]())
    shares = {
        category.replace("_", " "): estimate_rate(count, counts.total()) for category, count in counts.most_common()
    }
    return {name: share for name, share in shares.items() if share}


def compute_reviewer_agreement(db: sa.Connection, since: float) -> dict[str, Estimate | None]:
    """Return Cohen's kappa of blind label pairs, overall (`any_fault`) and by category; empty without pairs.

    Two different corrections count as a disagreement, even if they have the same category.
    """
    latest_labels = map(get_latest_labels, _group_rows(review_results.list_blind_labels(db, since), "call_id").values())
    pairs = [labels for labels in latest_labels if len(labels) == 2]
    if not pairs:
        return {}
    conflicts = np.array([has_different_corrections(*pair) for pair in pairs])

    def estimate_agreement(categories: Sequence[str]) -> Estimate | None:
        first, second = np.array([[label.category in categories for label in pair] for pair in pairs]).T
        return estimate_kappa(first, second & ~(first & conflicts))

    return {"any_fault": estimate_agreement(CATEGORIES)} | {name: estimate_agreement([name]) for name in CATEGORIES}


def _compute_workflow_statistics(
    daily_counts: Rows, results: Rows, run_sizes: Mapping[tuple[str, str], float], policy: ReviewPolicy
) -> ReviewStatistics:
    daily_counts, results = (
        [row for row in rows if row.stratum != CONVERSATION_STRATUM] for rows in (daily_counts, results)
    )
    decisions: Counter[str] = Counter()
    for row in daily_counts:
        decisions[row.decision] += round(row.calls)
    sampled = [row for row in daily_counts if row.sampled > 0]
    labels = np.array([tuple(row) for row in results], dtype=_RESULT_DTYPE)
    weighted_labels = labels[(labels["weight"] > 0) & (labels["inclusion"] > 0)]
    sizes = {row.stratum: run_sizes.get((row.workflow, row.stratum), 1.0) for row in sampled}
    strata = [
        _build_stratum(rows, weighted_labels[weighted_labels["stratum"] == name], sizes[name])
        for name, rows in _group_rows(sampled, "stratum").items()
    ]
    audited = weighted_labels[weighted_labels["stratum"] == "approved"]
    return ReviewStatistics(
        dict(decisions),
        labels.size,
        dict(Counter(labels["category"][labels["failed"]]).most_common()),
        _estimate_not_approved_rate(
            [row for row in sampled if row.decision != "skipped"], max(sizes.values(), default=1)
        ),
        estimate_corrected_rate(strata),
        audit_approvals(
            audited["confidence"],
            audited["failed"],
            audited["weight"] / audited["inclusion"],
            policy,
            audited["cluster"],
        ),
    )


def _estimate_not_approved_rate(sampled: Rows, run_size: float) -> Estimate | None:
    if not sampled:
        return None
    share = sum(row.weight for row in sampled if row.decision != "approved") / sum(row.weight for row in sampled)
    sample_count = sum(row.sampled for row in sampled)
    # The calls of a run are sampled together. Their correlation is unknown here, so the largest one is assumed.
    estimate = estimate_rate(share * sample_count / run_size, sample_count / run_size)
    return estimate and replace(estimate, n=round(sample_count))


def _build_stratum(daily_counts: Rows, labels: NDArray[np.void], run_size: float) -> Stratum:
    weight = sum(row.weight for row in daily_counts)
    return Stratum(
        weight,
        run_size * sum(row.squared_weight for row in daily_counts),
        sum(row.weighted_prediction for row in daily_counts) / weight,
        labels["failed"],
        labels["prediction"],
        labels["weight"] / labels["inclusion"],
        labels["cluster"],
    )


def _group_rows(rows: Rows, column: str) -> defaultdict[str, list[sa.Row[Any]]]:
    groups, index = defaultdict(list), rows[0]._fields.index(column) if rows else 0
    for row in rows:
        groups[row[index]].append(row)
    return groups


def publish_gauges(store: Store, settings: Settings, telemetry: Telemetry) -> None:
    """Replace the values of `_GAUGES`. A series that has no current value is set to NaN, which fires no alert."""
    with store.read() as db:
        backlog, statistics = review.count_backlog(db), compute_statistics(db, settings, get_window_start())
    values = _get_judge_gauges(store, settings)
    for workflow in sorted({*backlog, *statistics})[: settings.limits.label_sets]:
        values[catalog.REVIEW_BACKLOG, workflow] = backlog.get(workflow, 0)
        if workflow in statistics:
            values |= _get_workflow_gauges(workflow, statistics[workflow])
    telemetry.metrics.replace_gauges(_GAUGES, values)


def _get_workflow_gauges(workflow: str, statistics: ReviewStatistics) -> GaugeValues:
    values: GaugeValues = {}
    if statistics.audit and statistics.audit.overturned.n >= MIN_AUDITED_COUNT:
        values[catalog.AUDIT_OVERTURNED, workflow] = statistics.audit.overturned.value
    if rate := statistics.corrected:
        for bound, value in {"estimate": rate.value, "low": rate.low, "high": rate.high}.items():
            values[catalog.CORRECTED_FAILURE_RATE, workflow, bound] = value
    return values


def _get_judge_gauges(store: Store, settings: Settings) -> GaugeValues:
    values: GaugeValues = {}
    for index, version in enumerate(get_current_judge_versions(settings)):
        with store.read() as db:
            calibration = compute_stored_calibration(db, version)
        if index == 0 or calibration.n:  # An application without runs or sessions has no series for them.
            values[catalog.JUDGE_LABELS, version] = calibration.n
            values[catalog.JUDGE_TRUSTED, version] = calibration.trusted
            values[catalog.JUDGE_SPEARMAN, version] = calibration.spearman.value if calibration.spearman else math.nan
    return values

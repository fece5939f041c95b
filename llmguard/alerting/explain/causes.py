"""Find the segments that caused a signal to rise from the baseline period to the window.

1. Segments that were already high in the baseline give each row an expected value.
2. A segment is a cause if it exceeds its expectation more than the other rows of the same time do, whether a common
   rise adds to all rows or multiplies them. A segment that was already high is a cause if its share grew.
3. A value that replaced the previous one for all traffic has no such control group. It is a cause only if nothing else
   is, and if the rise starts with it. The same applies to a segment whose calls ran alone, as a tenant's batch does.
4. The rows of a cause are removed before the search for the next one, so a correlated segment is not reported too.
"""

import math
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from llmguard.alerting.explain import significance
from llmguard.alerting.explain.comparison import (
    MIN_EXPLAINED_SHARE,
    MIN_SOLE_SHARE,
    REST_RISE_Z,
    SHARE_Z,
    SIGNIFICANCE_LEVEL,
    CauseSegment,
    Comparison,
)
from llmguard.alerting.explain.results import CauseKind
from llmguard.alerting.explain.segments import (
    BoolArray,
    FloatArray,
    IndexArray,
    Observations,
    Segment,
    find_outlying_segments,
)
from llmguard.alerting.explain.significance import compute_adjusted_p_value, compute_contrast_z, compute_mean
from llmguard.alerting.explain.timing import find_batch_causes, find_rollout_causes

MAX_CAUSES = 4
_RISE_Z = 2.0  # The z-score from which a signal has risen.
_MIN_ALIKE_ROWS = 20  # With fewer rows in the window, no difference between segments could be detected.
_PAIR_Z = 3.0
_INTERACTION_Z, _STRICT_INTERACTION_Z = 2.8, 4.0
_BASELINE_LOG_RATIO_VARIANCE = 0.7**2  # The prior of a segment's baseline, as a log ratio to its expected value.
_MIN_RISE_RATIO = 2.0  # A segment that rose less than this many times as much as the rest rose alike.
_CHANGE_BONUS = 1.5  # Log odds in favor of a segment whose share changed, over one that explains as much.
_MIN_EQUIVALENT_OVERLAP = 0.98
_MEDIATORS = frozenset({"input_length", "input_tokens", "tool", "tool_error"})  # A rollout can change these.
_MIN_ROOT_SHARE = 0.8
_WINSOR_QUANTILE = 0.995


class CauseAnalysis(NamedTuple):
    has_risen: bool
    has_risen_alike: bool  # The calls outside the most outlying segment have also risen significantly.
    causes: list[CauseSegment]  # By descending explained share, but a rollout precedes the cause that it produced.


def find_causes(data: Observations) -> CauseAnalysis:
    if not data.values[data.in_window].any():
        return CauseAnalysis(False, False, [])
    if not data.is_binary:  # One extreme amount is not a cause.
        limit = np.quantile(data.values[data.in_window], _WINSOR_QUANTILE, method="lower")
        data = replace(data, values=np.minimum(data.values, limit or np.inf))
    comparison = Comparison(data)
    has_risen, causes = comparison.compute_rise_z(comparison.weights) >= _RISE_Z, list[CauseSegment]()
    while len(causes) < MAX_CAUSES and (found := _find_next_causes(comparison)):
        causes += [cause._replace(equivalents=_find_equivalents(comparison, cause.segment)) for cause in found]
        for cause in found:
            comparison.remove_rows(cause.segment.mask)
    causes.sort(key=lambda cause: -cause.explained_share)
    if causes and (root := _find_root_cause(comparison, causes[0])):
        causes.insert(0, root)
    is_comparable = has_risen and not causes and data.in_window.sum() >= _MIN_ALIKE_ROWS
    return CauseAnalysis(has_risen, bool(is_comparable and _has_rest_risen(comparison)), causes)


def _find_next_causes(comparison: Comparison) -> list[CauseSegment]:
    if not comparison.during @ comparison.data.values > 0:
        return []
    # Once a cause is removed, the remaining baseline may be empty: the rows before a rollout, for example.
    min_excess = MIN_EXPLAINED_SHARE * max(comparison.total_excess, 0)
    if comparison.has_baseline and comparison.compute_excess(comparison.weights) <= min_excess:
        return []
    has_risen = not comparison.has_baseline or comparison.compute_rise_z(comparison.weights) >= _RISE_Z
    causes = [
        _find_contrast_cause(comparison, has_risen or _has_total_risen(comparison)),
        _find_share_cause(comparison) if has_risen else None,
    ]
    if found := [cause for cause in causes if cause]:
        return [max(found, key=lambda cause: cause.explained_share)]
    if not (has_risen and comparison.has_baseline):
        return []
    return find_rollout_causes(comparison) or find_batch_causes(comparison)


def _has_rest_risen(comparison: Comparison) -> bool:
    """Return whether the rise remains without the most outlying segment of the window, or else of the baseline."""
    candidates = (
        _rank_candidates(comparison, comparison.scale_expected(comparison.during, comparison.expected))
        or comparison.baseline_segments
    )
    rest = comparison.during * ~candidates[0][0].mask if candidates else comparison.during
    return comparison.compute_rise_z(comparison.before + rest, comparison.expected) >= _RISE_Z


def _find_root_cause(comparison: Comparison, cause: CauseSegment) -> CauseSegment | None:
    """Return the rollout that made `cause` more frequent: a template that lengthens the input, for example."""
    data = comparison.data
    if cause.kind == "rate_rose" or not _MEDIATORS.issuperset(dict(cause.segment.conditions)):
        return None
    dimensions = [dimension for dimension in data.dimensions if dimension.name not in _MEDIATORS]
    membership = replace(data, values=cause.segment.mask.astype(float), dimensions=dimensions, is_binary=True)
    deployed_names = {dimension.name for dimension in dimensions if dimension.is_deployed}
    for root in find_causes(membership).causes[:1]:
        is_rollout = root.kind == "new_value" and deployed_names.intersection(dict(root.segment.conditions))
        if is_rollout and root.has_control_group and root.explained_share >= _MIN_ROOT_SHARE:
            return root._replace(explained_share=root.explained_share * cause.explained_share)
    return None


def _find_equivalents(comparison: Comparison, segment: Segment) -> tuple[tuple[str, Any], ...]:
    during, equivalents = comparison.data.weights * comparison.data.in_window, []
    size = during @ segment.mask
    for dimension in comparison.data.dimensions:
        if dimension.name in dict(segment.conditions):
            continue
        shared = dimension.sum_by_value(during * segment.mask)
        overlaps = shared / (dimension.sum_by_value(during) + size - shared)
        for code in np.flatnonzero(overlaps >= _MIN_EQUIVALENT_OVERLAP)[:1]:
            # A value that all traffic always had is not an alternative.
            if compute_mean(dimension.build_mask(code, len(during)), comparison.data.weights) < _MIN_EQUIVALENT_OVERLAP:
                equivalents.append((dimension.name, dimension.values[code]))
    return tuple(equivalents)


def _has_total_risen(comparison: Comparison) -> bool:
    """Ignore clusters, because a rise that one user causes is never significant among users."""
    data, expected = (
        comparison.data,
        comparison.scale_expected(comparison.weights, np.full(len(comparison.weights), 0.5)),
    )
    evidence = significance.compute_evidence(data, comparison.weights, expected, data.in_window)
    return 2 * evidence >= _RISE_Z**2 * significance.estimate_dispersion(data, comparison.weights, expected)


def _find_contrast_cause(comparison: Comparison, has_risen: bool) -> CauseSegment | None:
    data, during = comparison.data, comparison.during
    expected = comparison.scale_expected(during, comparison.expected)
    bins = significance.assign_time_bins(data, during, expected)
    shifted, scaled = (
        fit(data, during, comparison.expected, bins)
        for fit in (significance.shift_expected, significance.scale_expected)
    )
    # A segment that dominates the expected values cannot be an outlier from them, however much it rises.
    dominant = [(segment, comparison.classify_segment(segment.mask)) for segment, _ in comparison.baseline_segments]
    for segment, kind in (
        *_rank_candidates(comparison, expected),
        *(item for item in dominant if item[1] == "rate_rose"),
    ):
        share = comparison.compute_explained_share(segment.mask)
        # If the other rows hardly ever fail, any rise of the segment fits a common factor.
        is_sole = share >= MIN_SOLE_SHARE and kind == "rate_rose"
        null_models = [shifted] if is_sole else [shifted, scaled]
        z_score = min(compute_contrast_z(data, during, model, segment.mask) for model in null_models)
        p_value = compute_adjusted_p_value(z_score, segment)
        if p_value > SIGNIFICANCE_LEVEL or share < MIN_EXPLAINED_SHARE:
            continue
        if not _is_each_condition_needed(comparison, segment, bins):
            continue
        if not comparison.has_baseline or _has_risen_more_than_rest(comparison, segment.mask, kind, has_risen):
            return CauseSegment(segment, kind, share, p_value)
    return None


def _rank_candidates(comparison: Comparison, expected: FloatArray) -> list[tuple[Segment, CauseKind]]:
    """Return the outlying segments by their odds, with one representative of those that select the same rows."""
    data, during = comparison.data, comparison.during
    dispersion = significance.estimate_dispersion(data, during, expected)
    order = {dimension.name: index for index, dimension in enumerate(data.dimensions)}
    groups: dict[bytes, list[tuple[float, Segment, CauseKind]]] = {}
    onset, step_evidence = significance.find_change_point(data, during, expected)
    if (
        step_evidence > significance.MIN_STEP_EVIDENCE * dispersion
    ):  # Otherwise any rollout would fit as a proxy for time.
        during = during * (data.timestamps >= onset)
    for odds, segment in find_outlying_segments(data, during, comparison.scale_expected(during, expected), dispersion):
        kind = comparison.classify_segment(segment.mask)
        odds += _CHANGE_BONUS * (kind != "rate_rose" and not segment.parts)
        groups.setdefault(segment.mask[during > 0].tobytes(), []).append((odds, segment, kind))

    def get_preference(entry: tuple[float, Segment, CauseKind]) -> tuple[int, bool, int]:
        return len(entry[1].conditions), entry[2] == "rate_rose", order[entry[1].conditions[0][0]]

    ranked = sorted(groups.values(), key=lambda group: -max(odds for odds, _, _ in group))
    return [min(group, key=get_preference)[1:] for group in ranked]


def _is_each_condition_needed(comparison: Comparison, segment: Segment, time_bins: IndexArray) -> bool:
    """Return whether a pair exceeds the other rows of each of its values, absolutely and relative to baseline."""
    for part, baseline in product(segment.parts, (comparison.expected, np.full(len(time_bins), 0.5))):
        weights = comparison.during * part
        expected = significance.scale_expected(comparison.data, weights, baseline, time_bins)
        if compute_contrast_z(comparison.data, weights, expected, segment.mask) < _PAIR_Z:
            return False
    return True


def _has_risen_more_than_rest(comparison: Comparison, mask: BoolArray, kind: CauseKind, has_risen: bool) -> bool:
    """Rule out a segment that was always high, but not significantly so in the baseline."""
    data, during = comparison.data, comparison.during
    inside, outside = (compute_mean(data.values - comparison.expected, during * part) for part in (mask, ~mask))
    if inside <= max(_MIN_RISE_RATIO * outside, 0):
        return False
    if has_risen and kind != "rate_rose":
        return True
    has_rest_risen = comparison.compute_rise_z(comparison.weights * ~mask, comparison.expected) >= REST_RISE_Z
    # The baseline's log ratio is shrunk towards 0, because a small segment has few failures there.
    baseline, baseline_variance = _estimate_log_ratio(comparison, comparison.before * mask)
    shrinkage = _BASELINE_LOG_RATIO_VARIANCE / (_BASELINE_LOG_RATIO_VARIANCE + baseline_variance)
    current, variance = _estimate_log_ratio(comparison, during * mask)
    change, variance = current - shrinkage * baseline, variance + (1 - shrinkage) * _BASELINE_LOG_RATIO_VARIANCE
    if has_rest_risen:
        rest_before, rest_during = (
            _estimate_log_ratio(comparison, part * ~mask) for part in (comparison.before, during)
        )
        change -= rest_during[0] - shrinkage * rest_before[0]
        variance += rest_during[1] + shrinkage**2 * rest_before[1]
    threshold = (_INTERACTION_Z if has_rest_risen else _RISE_Z) if has_risen else _STRICT_INTERACTION_Z
    return change >= threshold * math.sqrt(variance)


def _estimate_log_ratio(comparison: Comparison, weights: FloatArray) -> tuple[float, float]:
    """Return the log of the ratio of observed to expected values, and its variance."""
    data, expected = comparison.data, float(weights @ comparison.expected)
    if not expected:
        return 0.0, math.inf
    fitted = comparison.scale_expected(weights, comparison.expected)
    dispersion = significance.estimate_dispersion(data, weights, fitted)
    observed = float(weights @ data.values) + dispersion / 2
    return math.log(observed / (expected + dispersion / 2)), dispersion / max(observed, expected)


def _find_share_cause(comparison: Comparison) -> CauseSegment | None:
    data, causes = comparison.data, []
    for segment, p_value in comparison.baseline_segments:
        mask = segment.mask
        if not comparison.before @ mask or significance.compute_share_z(data, comparison.weights, mask) < SHARE_Z:
            continue
        growth = compute_mean(mask, comparison.during) - compute_mean(mask, comparison.before)
        gaps = [
            compute_mean(data.values, part * mask) - compute_mean(data.values, comparison.before * ~mask)
            for part in (comparison.before, comparison.during)
        ]
        # Only the change of mix counts, and only if the segment is still high.
        mix_share = growth * min(gaps) * comparison.during.sum() / comparison.total_excess
        if mix_share >= 3 * MIN_EXPLAINED_SHARE:
            causes.append(CauseSegment(segment, "share_grew", comparison.compute_explained_share(mask), p_value))
    return max(causes, key=lambda cause: cause.explained_share, default=None)

"""Find causes that have no concurrent control group, for which only their timing is evidence."""

import math

import numpy as np

from llmguard.alerting.explain import significance
from llmguard.alerting.explain.comparison import (
    MIN_EXPLAINED_SHARE,
    MIN_SOLE_SHARE,
    REST_RISE_Z,
    ROLLOUT_SHARE_GROWTH,
    SIGNIFICANCE_LEVEL,
    CauseSegment,
    Comparison,
)
from llmguard.alerting.explain.segments import (
    BoolArray,
    Segment,
    find_outlying_segments,
)
from llmguard.alerting.explain.significance import compute_adjusted_p_value, compute_contrast_z, compute_mean

_MAX_ROLLOUT_VALUES = 3
_BATCH_DIMENSIONS = frozenset({"tenant", "tag", "user_id", "model", "provider_host", "prompt_template"})
_MIN_BATCH_SHARE = 0.9  # Of the calls between a segment's first and last.


def find_rollout_causes(comparison: Comparison) -> list[CauseSegment]:
    """Return the values of the dimension whose rollout fits the rise as well as a change of all traffic does."""
    data, weights = comparison.data, comparison.weights * _select_rows_before_recovery(comparison)
    expected = comparison.scale_expected(weights, comparison.expected)
    step_evidence = significance.find_change_point(data, weights, expected)[1]
    dimensions = [dimension for dimension in data.dimensions if dimension.is_deployed]
    best_evidence, best = 0.0, list[CauseSegment]()
    for dimension in dimensions if comparison.before.any() else ():
        before, during = (dimension.sum_by_value(part) / part.sum() for part in (comparison.before, comparison.during))
        codes = np.flatnonzero((during > ROLLOUT_SHARE_GROWTH * before) & (during >= MIN_EXPLAINED_SHARE / 2))
        if not 0 < len(codes) <= _MAX_ROLLOUT_VALUES:
            continue
        masks = {code: dimension.build_mask(code, len(weights)) for code in codes.tolist()}
        masks = {
            code: mask
            for code, mask in masks.items()
            if comparison.compute_explained_share(mask) >= MIN_EXPLAINED_SHARE
        }
        union = np.any([np.zeros(len(weights), bool), *masks.values()], axis=0)
        evidence = significance.compute_evidence(data, weights, expected, union)
        if evidence <= best_evidence * (1 + 1e-9):
            continue
        dispersion = significance.estimate_contrast_dispersion(data, weights, expected, union)
        rollout = Segment((), union, -math.log(len(dimensions)))
        p_value = compute_adjusted_p_value(math.sqrt(2 * evidence / dispersion), rollout)
        if p_value <= SIGNIFICANCE_LEVEL and _is_start_of_rise(
            comparison, union, (step_evidence - evidence) / dispersion
        ):
            best_evidence = evidence
            best = [
                CauseSegment(
                    rollout._replace(conditions=((dimension.name, dimension.values[code]),), mask=mask),
                    comparison.classify_segment(mask),
                    comparison.compute_explained_share(mask),
                    p_value,
                    has_control_group=False,
                )
                for code, mask in masks.items()
            ]
    return best


def find_batch_causes(comparison: Comparison) -> list[CauseSegment]:
    """Return the segment that has nearly all of the excess, although no other calls ran at the same time."""
    data, during = comparison.data, comparison.during
    expected = comparison.scale_expected(during, comparison.expected)
    dispersion = significance.estimate_dispersion(data, during, expected)
    for _, segment in find_outlying_segments(data, during, expected, dispersion)[:1]:
        mask, timestamps = segment.mask, data.timestamps[segment.mask & (during > 0)]
        is_concurrent = (data.timestamps >= timestamps.min()) & (data.timestamps <= timestamps.max())
        share, kind = comparison.compute_explained_share(mask), comparison.classify_segment(mask)
        p_value = compute_adjusted_p_value(compute_contrast_z(data, during, expected, mask), segment)
        if (
            _BATCH_DIMENSIONS.issuperset(dict(segment.conditions))
            and share >= MIN_SOLE_SHARE
            and compute_mean(mask, during * is_concurrent) >= _MIN_BATCH_SHARE
            and p_value <= SIGNIFICANCE_LEVEL
            and comparison.compute_rise_z(comparison.weights * ~mask, comparison.expected) < REST_RISE_Z
        ):
            return [CauseSegment(segment, kind, share, p_value, has_control_group=False)]
    return []


def _select_rows_before_recovery(comparison: Comparison) -> BoolArray:
    """Exclude the rows after a significant fall, which no single change point could fit."""
    data, during = comparison.data, comparison.during
    expected = comparison.scale_expected(during, comparison.expected)
    timestamp, evidence = significance.find_change_point(data, during, expected, is_fall=True)
    has_fallen = evidence > significance.MIN_STEP_EVIDENCE * significance.estimate_dispersion(data, during, expected)
    return data.timestamps <= (timestamp if has_fallen else np.inf)


def _is_start_of_rise(comparison: Comparison, mask: BoolArray, step_advantage: float) -> bool:
    """Return whether neither a common change point nor the window's other rows contradict the rollout `mask`."""
    has_rest_risen = comparison.compute_rise_z(comparison.weights * ~mask, comparison.expected) >= REST_RISE_Z
    return step_advantage <= significance.CHANGE_POINT_MARGIN and not has_rest_risen

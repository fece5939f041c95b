"""The state of a search for causes: the baseline's model, and the excess of the window over it."""

from typing import Any, NamedTuple

import numpy as np

from llmguard.alerting.explain import significance
from llmguard.alerting.explain.results import CauseKind
from llmguard.alerting.explain.segments import (
    BoolArray,
    FloatArray,
    Observations,
    Segment,
    find_outlying_segments,
)
from llmguard.alerting.explain.significance import compute_adjusted_p_value, compute_contrast_z, compute_mean

SIGNIFICANCE_LEVEL = 0.02
MIN_EXPLAINED_SHARE = 0.1
_MAX_BASELINE_SEGMENTS = 4
_BASELINE_SIGNIFICANCE_LEVEL = 0.05
REST_RISE_Z = 3.0  # The z-score from which the rows outside a candidate have risen, which counts against it.
SHARE_Z = 3.0
_MIN_SHARE_GROWTH = 1.5
ROLLOUT_SHARE_GROWTH = 4.0
MIN_SOLE_SHARE = 0.8  # A segment with this share of the excess has practically all of it.


class CauseSegment(NamedTuple):
    segment: Segment
    kind: CauseKind
    explained_share: float
    p_value: float  # Adjusted for the number of segments.
    has_control_group: bool = True  # False if only its timing is evidence.
    equivalents: tuple[tuple[str, Any], ...] = ()  # Other dimensions' values that select the same rows in the window.


class Comparison:
    """The rows that no cause has removed yet, and the value that the baseline predicts for each."""

    def __init__(self, data: Observations) -> None:
        self.data, self.weights = data, data.weights
        self.has_baseline = not data.in_window.all()
        self._single_group = np.zeros(len(data.values), np.intp)
        self.expected, self.baseline_segments = self._fit_baseline()
        self.total_excess = self.compute_excess(self.weights)

    @property
    def during(self) -> FloatArray:
        return self.weights * self.data.in_window

    @property
    def before(self) -> FloatArray:
        return self.weights * ~self.data.in_window

    def remove_rows(self, mask: BoolArray) -> None:
        self.weights = self.weights * ~mask

    def compute_rise_z(self, weights: FloatArray, expected: FloatArray | None = None) -> float:
        """Return the z-score of the rise of the rows in `weights`. With `expected`, a change of mix is not a rise."""
        data = self.data
        expected = self.scale_expected(weights, np.ones(len(weights)) / 2 if expected is None else expected)
        return compute_contrast_z(data, weights, expected, data.in_window)

    def scale_expected(self, weights: FloatArray, expected: FloatArray) -> FloatArray:
        return significance.scale_expected(self.data, weights, expected, self._single_group)

    def compute_excess(self, weights: FloatArray) -> float:
        """Return the sum of the window's values above the baseline's mean."""
        data = self.data
        overall = compute_mean(data.values, data.weights * ~data.in_window)
        baseline = compute_mean(data.values, weights * ~data.in_window, overall)
        return float((weights * data.in_window) @ (data.values - baseline))

    def compute_explained_share(self, mask: BoolArray) -> float:
        """Return the share of the excess that would disappear if `mask` had kept its baseline value and share."""
        data, during = self.data, self.during
        if not self.has_baseline:
            rest = compute_mean(data.values, during * ~mask)
            return float((during * mask) @ (data.values - rest) / (data.weights @ data.values))
        explained = self.compute_excess(self.weights) - self.compute_excess(self.weights * ~mask)
        return min(explained / self.total_excess, 1.0) if self.total_excess > 0 else 0.0

    def classify_segment(self, mask: BoolArray) -> CauseKind:
        if not self.has_baseline:
            return "higher_rate"
        if not self.before @ mask:
            return "new_value"
        has_grown = compute_mean(mask, self.during) >= _MIN_SHARE_GROWTH * compute_mean(mask, self.before)
        is_significant = has_grown and significance.compute_share_z(self.data, self.weights, mask) >= SHARE_Z
        return "share_grew" if is_significant else "rate_rose"

    def _fit_baseline(self) -> tuple[FloatArray, list[tuple[Segment, float]]]:
        """Return each row's expected value, and the segments that were high in the baseline with their p-values."""
        data, weights, segments = self.data, self.before, list[tuple[Segment, float]]()
        # Half a failure keeps the expected rate of a baseline without failures positive.
        prior = 0.5 * weights[weights > 0].min() / weights.sum() if data.is_binary and self.has_baseline else 1e-9
        expected = np.full(len(weights), max(compute_mean(data.values, weights, 0.5), prior))
        is_assigned = np.zeros(len(weights), bool)
        for _ in range(_MAX_BASELINE_SEGMENTS):
            if not (found := self._find_baseline_segment(weights, expected)):
                break
            mask = found[0].mask & ~is_assigned
            # The few earlier rows of a segment that is being rolled out cannot predict its many later ones.
            if compute_mean(mask, self.during) < ROLLOUT_SHARE_GROWTH * compute_mean(mask, self.before):
                segments.append(found)
                expected[mask], is_assigned = compute_mean(data.values, weights * mask), is_assigned | mask
            weights = weights * ~mask
            expected[~is_assigned] = max(compute_mean(data.values, weights), prior)
        return np.minimum(expected, 0.999) if data.is_binary else expected, segments

    def _find_baseline_segment(self, weights: FloatArray, expected: FloatArray) -> tuple[Segment, float] | None:
        if not weights @ self.data.values > 0:
            return None
        dispersion = significance.estimate_dispersion(self.data, weights, expected)
        for _, segment in find_outlying_segments(self.data, weights, expected, dispersion)[:3]:
            p_value = compute_adjusted_p_value(compute_contrast_z(self.data, weights, expected, segment.mask), segment)
            if p_value <= _BASELINE_SIGNIFICANCE_LEVEL:
                return segment, p_value
        return None

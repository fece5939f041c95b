"""Estimate when a rise began, so that causes are searched between the right two periods."""

from typing import NamedTuple

import numpy as np

from llmguard.alerting.explain import significance
from llmguard.alerting.explain.causes import CauseAnalysis
from llmguard.alerting.explain.segments import FloatArray, Observations
from llmguard.alerting.explain.significance import CHANGE_POINT_MARGIN, MIN_STEP_EVIDENCE

_FURTHER_RISE_Z = 2.5
_MIN_BASELINE_ROWS = 20
_MIN_ROLLOUT_SHARE = 0.9  # Of the excess.
_MAX_EARLY_SHARE = 0.2  # The part of a rollout's calls, and of the baseline's, that an estimated onset may have missed.


class Step(NamedTuple):
    timestamp: float
    evidence: float  # A log-likelihood ratio, divided by the dispersion.


def find_step(data: Observations, weights: FloatArray, *, is_fall: bool = False) -> Step:
    """Return the most significant rise, or fall, of the mean of the rows in `weights`."""
    if not weights @ data.values > 0:
        return Step(0, 0)
    expected = significance.fit_constant(data, weights)
    timestamp, evidence = significance.find_change_point(data, weights, expected, is_fall=is_fall)
    return Step(timestamp, evidence / significance.estimate_dispersion(data, weights, expected))


def find_displaced_onset(data: Observations) -> float | None:
    """Return the onset of the window's rise if the window's start hides it, or else None.

    A window that starts after the onset has the incident in its baseline, and one that starts before the first call
    has no baseline.
    """
    if not data.in_window.any():
        return None
    has_baseline = (~data.in_window).sum() >= _MIN_BASELINE_ROWS
    onset, evidence = find_step(data, data.weights * ~data.in_window if has_baseline else data.weights)
    is_later = data.timestamps >= onset
    if evidence < MIN_STEP_EVIDENCE or (~is_later).sum() < _MIN_BASELINE_ROWS:
        return None
    if not has_baseline:
        return onset
    # An earlier incident that has ended, or one that the window's rise adds to, belongs to the baseline.
    weights = data.weights * is_later
    has_fallen = find_step(data, weights, is_fall=True).evidence > CHANGE_POINT_MARGIN
    rise_z = significance.compute_contrast_z(data, weights, significance.fit_constant(data, weights), data.in_window)
    return None if has_fallen or rise_z >= _FURTHER_RISE_Z else onset


def find_late_onset(data: Observations) -> float | None:
    """Return the onset of a rise within the window, which is diluted if the window is much longer, or else None."""
    onset, evidence = find_step(data, data.weights * data.in_window)
    return onset if evidence >= MIN_STEP_EVIDENCE else None


def find_rollout_start(data: Observations, result: CauseAnalysis) -> float | None:
    """Return the time of the first call with the new values that explain the rise, or None if there are none.

    A change point is estimated from the failures, so it can be a few calls before or after the rollout.
    """
    before, starts, share = data.weights * ~data.in_window, [], 0.0
    for cause in result.causes if before.any() else ():
        mask = cause.segment.mask
        start = float(data.timestamps[mask].min())
        early_shares = (
            significance.compute_mean(~data.in_window, data.weights * mask),
            significance.compute_mean(data.timestamps >= start, before),
        )
        if cause.kind == "new_value" or (cause.kind == "share_grew" and np.max(early_shares) <= _MAX_EARLY_SHARE):
            starts.append(start)
            share += cause.explained_share
    return min(starts) if share >= _MIN_ROLLOUT_SHARE else None

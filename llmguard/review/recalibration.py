"""Recalibrate the detector's probabilities against the human labels of one workflow, by Platt scaling."""

import zlib
from collections.abc import Callable

import numpy as np
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from llmguard.errors import NotScored
from llmguard.records import Assessment, Estimate
from llmguard.stats.intervals import estimate_mean
from llmguard.store import Store, calibrations

FOLD_COUNT = 5
# A prior at the identity, worth about one label, keeps the fit finite when the labels are perfectly separable.
_PRIOR_PRECISION = 0.25

MIN_LABELS, MIN_LABELS_PER_CLASS, MAX_LABELS = 50, 10, 5000


class CalibrationCurve(Struct, frozen=True):
    """A logistic mapping from a detector's probabilities to the rates in human labels."""

    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, probabilities: ArrayLike) -> NDArray[np.float64]:
        return _compute_sigmoid(self.slope * _compute_log_odds(probabilities) + self.intercept)


class CrossValidationResult(Struct, frozen=True):
    """Cross-validated Brier scores, where lower is better, before and after recalibration."""

    before: float
    after: float
    gain: Estimate


def fit_curve(probabilities: ArrayLike, labels: ArrayLike, weights: ArrayLike) -> CalibrationCurve:
    """Fit a weighted logistic regression of `labels` on the logits of `probabilities`."""
    design = np.column_stack([_compute_log_odds(probabilities), np.ones(np.size(labels))])
    weight, identity = _normalize_weights(weights), np.array([1.0, 0.0])
    # Steps based on a curvature bound never overshoot, unlike Newton steps from a badly calibrated start.
    inverse_curvature = np.linalg.inv((design.T * weight) @ design / 4 + _PRIOR_PRECISION * np.eye(2))
    coefficients = identity
    for _ in range(500):
        errors = np.asarray(labels, dtype=float) - _compute_sigmoid(design @ coefficients)
        update = inverse_curvature @ (design.T @ (weight * errors) - _PRIOR_PRECISION * (coefficients - identity))
        coefficients = coefficients + update
        if np.abs(update).max() < 1e-7:
            break
    return CalibrationCurve(float(coefficients[0]), float(coefficients[1]))


def cross_validate(
    probabilities: ArrayLike, labels: ArrayLike, weights: ArrayLike, current_curve: CalibrationCurve
) -> CrossValidationResult:
    """Compare the out-of-fold predictions of a fitted curve with those of the curve in use."""
    raw, truth = np.asarray(probabilities, dtype=float), np.asarray(labels, dtype=float)
    weight = _normalize_weights(weights)
    fold_indexes, predicted = np.random.default_rng(0).permutation(raw.size) % FOLD_COUNT, np.empty(raw.size)
    for fold in range(FOLD_COUNT):
        is_training = fold_indexes != fold
        predicted[~is_training] = fit_curve(raw[is_training], truth[is_training], weight[is_training])(
            raw[~is_training]
        )
    before, after = weight * (current_curve(raw) - truth) ** 2, weight * (predicted - truth) ** 2
    gain = estimate_mean(before - after)
    assert gain is not None
    return CrossValidationResult(float(before.mean()), float(after.mean()), gain)


def _compute_log_odds(probabilities: ArrayLike) -> NDArray[np.float64]:
    from llmguard.grounding.risk import compute_log_odds  # Only fitting may load the detector's package.

    return np.asarray(np.frompyfunc(compute_log_odds, 1, 1)(probabilities), dtype=float)


def _compute_sigmoid(log_odds: ArrayLike) -> NDArray[np.float64]:
    from llmguard.grounding.risk import compute_sigmoid

    return np.asarray(np.frompyfunc(compute_sigmoid, 1, 1)(log_odds), dtype=float)


def _normalize_weights(weights: ArrayLike) -> NDArray[np.float64]:
    weight = np.asarray(weights, dtype=float)
    return np.asarray(weight / weight.mean())


class Recalibration(Struct, frozen=True):
    workflow: str
    labels: int
    curve: CalibrationCurve
    trial: CrossValidationResult
    applied: bool
    detector_version: str
    stale_version: str | None  # The detector version of a previous curve that no longer applied.

    @property
    def summary(self) -> str:
        outcome = (
            f"Recalibrated {self.workflow}."
            if self.applied
            else "Nothing changed: the new curve is not significantly better."
        )
        if self.stale_version:
            outcome += f" Note: {_describe_stale_curve(self.stale_version, self.detector_version)}."
        return (
            f"{outcome} On {self.labels:,} labels, the new curve's cross-validated Brier score is "
            f"{self.trial.after:.3f} against {self.trial.before:.3f} (lower is better; the gain's 95% interval is "
            f"{self.trial.gain.low:.3f} to {self.trial.gain.high:.3f})."
        )


def _describe_stale_curve(stale_version: str, current_version: str) -> str:
    return (
        f"the previous recalibration was fitted to detector {stale_version} "
        f"and no longer applies, because the detector is now {current_version}"
    )


def find_stale_curves(db: sa.Connection) -> dict[str, str]:
    """Return a description, by workflow, of each curve that was fitted to a detector version no longer in use."""
    curves = calibrations.list_curves(db)
    current_version = calibrations.get_current_detector_version(db) if curves else None
    return {
        workflow: _describe_stale_curve(curve.detector_version, current_version)
        for workflow, curve in curves.items()
        if current_version and curve.detector_version != current_version
    }


def recalibrate_detector(store: Store, workflow: str) -> Recalibration:
    """Fit a curve, and save it if its cross-validated Brier score is significantly better than the current one's.

    Only labels of answers that the current detector version scored are used.
    """
    with store.read() as db:
        version = calibrations.get_current_detector_version(db)
        if version is None:
            raise NotScored("recalibration requires labeled answers with sources, and the store has no scored answer")
        rows = calibrations.list_detector_results(db, workflow, MAX_LABELS, version)
        saved_curve = calibrations.get_curve(db, workflow)
    baseline, stale_version = CalibrationCurve(), None
    if saved_curve and saved_curve.detector_version == version:
        baseline = CalibrationCurve(saved_curve.slope, saved_curve.intercept)
    elif saved_curve:
        stale_version = saved_curve.detector_version
    probabilities, weights = [row.p_raw for row in rows], [1 / row.inclusion for row in rows]
    has_error = [row.category == "factual_error" for row in rows]
    if len(rows) < MIN_LABELS or min(sum(has_error), len(rows) - sum(has_error)) < MIN_LABELS_PER_CLASS:
        raise NotScored(
            f"recalibration requires {MIN_LABELS} labeled answers that detector {version} scored, including "
            f"{MIN_LABELS_PER_CLASS} with a factual error and {MIN_LABELS_PER_CLASS} without; "
            f"`{workflow}` has {len(rows)}, and {sum(has_error)} with a factual error"
            + (f"; {_describe_stale_curve(stale_version, version)}" if stale_version else "")
        )
    curve = fit_curve(probabilities, has_error, weights)
    validation = cross_validate(probabilities, has_error, weights, baseline)
    # A non-positive slope would invert the ranking of the detector's probabilities.
    applied = validation.gain.low > 0 and curve.slope > 0
    if applied:
        with store.write() as db:
            calibrations.save_curve(db, workflow, curve.slope, curve.intercept, len(rows), version)
    return Recalibration(workflow, len(rows), curve, validation, applied, version, stale_version)


def load_adjustment(
    store: Store, workflow: str, recalibrate: Callable[[Assessment, float, float], Assessment]
) -> Callable[[Assessment], Assessment] | None:
    """Return the `adjust` argument of `Scorer.score` for `workflow`, or None if it has no recalibration.

    It calls `recalibrate(assessment, slope, intercept)` only for assessments of the curve's detector version.
    """
    with store.read() as db:
        curve = calibrations.get_curve(db, workflow)
    if curve is None:
        return None
    curve_id = f"{zlib.crc32(repr((curve.slope, curve.intercept)).encode()):08x}"

    def adjust_assessment(assessment: Assessment) -> Assessment:
        if assessment.detector_version != curve.detector_version:
            return assessment
        return replace(recalibrate(assessment, curve.slope, curve.intercept), recalibration_id=curve_id)

    return adjust_assessment

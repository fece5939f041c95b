import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import logit

from llmguard.review.recalibration import CalibrationCurve, cross_validate, fit_curve


def generate_sample(truth, size):
    random = np.random.default_rng(0)
    raw = random.uniform(0.02, 0.98, size)
    return raw, random.random(size) < truth(raw), random.uniform(1, 3, size)


def test_fit_matches_a_weighted_logistic_regression():
    raw, labels, weights = generate_sample(CalibrationCurve(2, -1), 4000)
    oracle = sm.GLM(labels, sm.add_constant(logit(raw)), sm.families.Binomial(), var_weights=weights).fit()
    curve = fit_curve(raw, labels, weights)
    assert (curve.intercept, curve.slope) == pytest.approx(oracle.params, abs=0.01)


def test_labels_that_separate_perfectly_give_a_finite_curve():
    curve = fit_curve([0, 0.1, 0.9, 1], [0, 0, 1, 1], [1, 1, 1, 1])
    assert 0 < curve.slope < 10


def test_only_a_miscalibrated_detector_shows_a_gain():
    assert (
        cross_validate(*generate_sample(CalibrationCurve(1, -2.5), 300), current_curve=CalibrationCurve()).gain.low > 0
    )
    assert cross_validate(*generate_sample(CalibrationCurve(), 300), current_curve=CalibrationCurve()).gain.low < 0

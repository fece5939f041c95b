import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from statsmodels.stats.inter_rater import cohens_kappa

from llmguard.stats.agreement import estimate_kappa, estimate_partial_spearman, estimate_spearman

ratings = st.integers(1, 5)


@given(st.lists(st.tuples(ratings, ratings), min_size=2, max_size=60))
def test_spearman_matches_scipy_with_ties(pairs):
    x, y = zip(*pairs, strict=True)
    assume(len(set(x)) > 1 and len(set(y)) > 1)
    result = estimate_spearman(x, y)
    assert result.value == pytest.approx(spearmanr(x, y).statistic, abs=1e-9)
    assert -1 <= result.low <= result.value <= result.high <= 1


def test_spearman_interval_has_nominal_coverage():
    random, truth = np.random.default_rng(0), 6 / np.pi * np.arcsin(0.8 / 2)
    samples = random.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], size=(1000, 50))
    intervals = [estimate_spearman(*sample.T) for sample in samples]
    assert 0.93 <= np.mean([interval.low <= truth <= interval.high for interval in intervals]) <= 0.97


def test_constant_input_has_no_correlation():
    assert estimate_spearman([3, 3, 3, 3], [1, 2, 3, 4]) is None
    assert estimate_spearman([], []) is None


def test_small_perfect_sample_has_a_wide_interval():
    assert estimate_spearman(range(6), range(6)).low < 0.8
    assert estimate_kappa([0, 1, 0, 1], [0, 1, 0, 1]).low < 0.5


def test_partial_correlation_removes_a_common_cause():
    random = np.random.default_rng(0)
    cause = random.normal(size=2000)
    x, y = cause + random.normal(size=(2, 2000))
    assert estimate_spearman(x, y).value > 0.4
    assert abs(estimate_partial_spearman(x, y, covariate=cause).value) < 0.08


@given(st.lists(st.integers(1, 200), min_size=4, max_size=4))
def test_kappa_matches_statsmodels(cells):
    result = estimate_kappa(np.repeat([0, 0, 1, 1], cells), np.repeat([0, 1, 0, 1], cells))
    assert result.value == pytest.approx(cohens_kappa(np.reshape(cells, (2, 2))).kappa)
    assert result.low <= result.value <= result.high


def test_kappa_interval_matches_statsmodels_on_a_large_table():
    cells = [1200, 300, 100, 400]
    result = estimate_kappa(np.repeat([0, 0, 1, 1], cells), np.repeat([0, 1, 0, 1], cells))
    oracle = cohens_kappa(np.reshape(cells, (2, 2)))
    assert (result.low, result.high) == pytest.approx((oracle.kappa_low, oracle.kappa_upp), abs=0.001)


def test_kappa_is_none_when_all_ratings_are_equal():
    assert estimate_kappa([0, 0], [0, 0]) is None
    assert estimate_kappa([], []) is None

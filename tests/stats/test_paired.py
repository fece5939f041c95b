import itertools
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from llmguard.stats import differences


@given(st.integers(0, 3000), st.integers(0, 3000))
def test_binary_p_value_matches_mcnemar_mid_p(wins, losses):
    expected = binom.cdf(wins, wins + losses, 0.5) - binom.pmf(wins, wins + losses, 0.5) / 2
    assert differences.compute_drop_p_value({1: wins, -1: losses, 0: 7}) == pytest.approx(expected, abs=1e-9)


@given(st.lists(st.integers(-4, 4), max_size=9))
def test_rubric_p_value_matches_exhaustive_sign_flips(changes):
    sums = np.array([np.dot(signs, changes) for signs in itertools.product((1, -1), repeat=len(changes))])
    expected = np.mean(sums < sum(changes)) + np.mean(sums == sum(changes)) / 2
    assert differences.compute_drop_p_value(differences.count_changes(changes)) == pytest.approx(expected, abs=1e-9)


def test_significance_requires_at_least_five_losses():
    assert not differences.is_significant_drop({-1: 4}, 0.045)
    assert differences.is_significant_drop({-1: 5}, 0.045)


@given(st.integers(0, 20), st.integers(0, 60))
def test_min_detectable_drop_is_the_first_significant_drop(wins, others):
    cases = wins + others
    real = [lost for lost in range(others + 1) if differences.is_significant_drop({1: wins, -1: lost}, 0.045)]
    assert differences.compute_min_detectable_drop(wins, cases, 0.045) == ((real[0] - wins) / cases if real else None)


@pytest.mark.parametrize(("cases", "up", "down"), [(20, 0.02, 0.1), (100, 0.1, 0.25), (30, 0.0, 0.03)])
def test_rate_difference_interval_has_nominal_coverage(cases, up, down):
    @cache
    def contains_truth(wins, losses, ties):
        interval = differences.estimate_rate_difference([1] * wins + [-1] * losses + [0] * ties)
        return interval.low <= up - down <= interval.high

    draws = np.random.default_rng(1).multinomial(cases, [up, down, 1 - up - down], 4000)
    assert np.mean([contains_truth(*draw) for draw in draws.tolist()]) >= 0.94


def test_no_cases_give_no_interval():
    assert differences.estimate_rate_difference([]) is None

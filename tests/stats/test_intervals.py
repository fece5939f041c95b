import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

from llmguard.stats import intervals


@given(st.integers(1, 10_000), st.floats(0, 1))
def test_rate_interval_matches_wilson(n, share):
    result = intervals.estimate_rate(int(n * share), n)
    assert (result.low, result.high) == pytest.approx(proportion_confint(int(n * share), n, method="wilson"), abs=1e-9)


@given(st.integers(1, 500))
def test_t_quantile_matches_scipy(degrees):
    assert intervals.compute_t_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=2e-3)


def test_empty_sample_has_no_estimate():
    assert (
        intervals.estimate_rate(0, 0)
        is intervals.estimate_mean([])
        is intervals.estimate_clustered_rate([], [])
        is None
    )


def test_duplicated_rows_do_not_narrow_the_bootstrap_interval():
    values = np.repeat(np.random.default_rng(1).normal(size=100), 10)
    result = intervals.bootstrap_statistic(lambda rows: values[rows].mean(), np.repeat(np.arange(100), 10))
    expected = intervals.estimate_mean(values[::10])
    assert result.high - result.low == pytest.approx(expected.high - expected.low, rel=0.12)


@given(st.integers(1, 10_000), st.floats(0, 1), st.floats(1, 100))
def test_clustered_rate_of_single_calls_matches_wilson(n, share, weight):
    failure_count = int(n * share)
    result = intervals.estimate_clustered_rate([1, 0], 1, weight, [failure_count, n - failure_count])
    assert astuple(result) == pytest.approx(astuple(intervals.estimate_rate(failure_count, n)), abs=1e-6)


def test_pooled_rate_is_weighted_by_sampling_probability():
    # 1,500 calls sampled at 5%, half of them wrong, and 402 calls that are all sampled, one of them wrong.
    result = intervals.estimate_clustered_rate([1, 0, 1, 0], 1, [20, 20, 1, 1], [37.5, 37.5, 1, 401])
    assert (result.value, result.n) == (pytest.approx(0.395, abs=0.001), 477)
    assert 0.28 < result.low < 0.32 and 0.47 < result.high < 0.51


def test_interval_is_as_wide_as_that_of_sparse_sample_with_all_failures():
    pooled = intervals.estimate_clustered_rate([1, 0, 0], 1, [20, 20, 1], [38, 37, 20_000])
    sparse = intervals.estimate_rate(38, 75)
    assert pooled.high - pooled.low > (sparse.high - sparse.low) * 1500 / 21_500


@pytest.mark.parametrize(("run_count", "rate", "concentration"), [(20, 0.2, 1), (200, 0.03, 0.5), (100, 0.1, 50)])
def test_clustered_intervals_cover_rate_of_correlated_calls(run_count, rate, concentration):
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        call_counts, weights = random.geometric(1 / 8, run_count), random.choice([1, 5], run_count)
        run_rates = random.beta(rate * concentration, (1 - rate) * concentration, run_count)
        failure_counts = random.binomial(call_counts, run_rates)
        result = intervals.estimate_clustered_rate(failure_counts, call_counts, weights)
        covered.append(result.low <= rate <= result.high)
    assert 0.92 <= np.mean(covered) < 1


def test_repeated_calls_of_a_run_do_not_narrow_intervals():
    failed, groups = np.arange(50) < 10, np.arange(50).repeat(6)
    stratum = intervals.Stratum(3000, 3000, 0.2, failed.repeat(6), np.full(300, 0.2), np.ones(300), groups)
    expected = intervals.estimate_rate(10, 50)
    for result in (
        intervals.estimate_clustered_rate(failed * 6, 6),
        intervals.estimate_clustered_mean(failed * 6, 6),
        intervals.estimate_weighted_rate(failed.repeat(6), np.ones(300), groups),
        intervals.estimate_corrected_rate([stratum]),
    ):
        assert (result.value, result.n) == (pytest.approx(0.2), 300)
        assert result.high - result.low == pytest.approx(expected.high - expected.low, rel=0.06)


def test_mean_interval_matches_scipy():
    values = np.random.default_rng(2).normal(size=12)
    result = intervals.estimate_mean(values)
    assert (result.low, result.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), rel=1e-3)

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from llmguard.stats.intervals import estimate_rate
from llmguard.stats.pooling import RateCounts, compute_design_effect, estimate_pooled_rate

counts = st.integers(0, 1000)


def make_stratum(failure_count, pass_count, weight=1, design_effect=1):
    return RateCounts(failure_count, pass_count, weight * failure_count, weight * pass_count, design_effect)


@given(st.lists(st.tuples(counts, counts), max_size=5), st.floats(1, 1000))
def test_equal_weights_give_wilson_interval_of_summed_counts(strata, weight):
    pooled = estimate_pooled_rate(make_stratum(*stratum, weight) for stratum in strata)
    expected = estimate_rate(sum(failure_count for failure_count, _ in strata), sum(map(sum, strata)))
    assert (pooled and astuple(pooled)) == (expected and pytest.approx(astuple(expected), abs=1e-9))


@pytest.mark.parametrize(("full_count", "full_rate"), [(402, 1 / 402), (20_000, 0.001)])
def test_interval_covers_rate_of_all_calls_when_sample_rates_differ(full_count, full_rate):
    generator, true_rate = np.random.default_rng(0), (750 + full_count * full_rate) / (1500 + full_count)
    covered_count = 0
    for _ in range(500):
        full_failures = generator.binomial(full_count, full_rate)
        sampled = make_stratum(*generator.binomial(750, 0.05, size=2), weight=20)
        estimate = estimate_pooled_rate([sampled, make_stratum(full_failures, full_count - full_failures)])
        covered_count += estimate.low <= true_rate <= estimate.high
    assert covered_count >= 465


def test_design_effect_is_one_for_single_calls_and_cluster_size_for_identical_calls():
    assert compute_design_effect([]) == 1
    assert compute_design_effect([(1, 1)] * 30 + [(0, 1)] * 70) == pytest.approx(1)
    assert compute_design_effect([(10, 10)] * 30 + [(0, 10)] * 70) == pytest.approx(10, rel=0.05)
    assert compute_design_effect([(10, 10)] * 5) == pytest.approx(10)

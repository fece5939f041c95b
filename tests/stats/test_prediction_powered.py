import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.corrected_rate import SCENARIOS, simulate_scenario
from llmguard.stats.intervals import Stratum, estimate_corrected_rate, estimate_weighted_rate

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}


@pytest.mark.parametrize("name", ["very lenient judge", "harsh judge", "sample rate changed fourfold"])
def test_interval_has_nominal_coverage_with_a_biased_judge(name):
    result, truth = simulate_scenario(BY_NAME[name], rounds=1000), BY_NAME[name].true_rate
    assert abs(result["judge"] - truth) > 0.04
    assert result["estimate"] == pytest.approx(truth, abs=0.002)
    assert 0.93 <= result["coverage"] <= 0.97
    assert result["narrower"] > 0.05


def test_oversampling_uncertain_answers_does_not_bias_the_rate():
    result = simulate_scenario(BY_NAME["doubts done, audits a tenth done"], rounds=300)
    assert result["estimate"] == pytest.approx(0.10, abs=0.002)


def test_unlabeled_stratum_widens_the_interval_to_its_full_range():
    labelled = Stratum(100, 100, 0.5, [1, 0] * 50, [0.5] * 100, [1] * 100)
    result = estimate_corrected_rate([labelled, Stratum(900, 900, 0.05)])
    assert result.low < 0.05
    assert result.high > 0.95


def test_no_labels_give_no_rate():
    assert estimate_corrected_rate([Stratum(900, 900, 0.05)]) is None
    assert estimate_corrected_rate([]) is None
    assert estimate_weighted_rate([], []) is None


def test_labels_are_weighted():
    assert estimate_weighted_rate([1, 0], [1, 9]).value == pytest.approx(0.1)
    assert estimate_corrected_rate([Stratum(50, 50, 0.5, [1, 0], [0.5, 0.5], [1, 9])]).value == pytest.approx(0.1)


labelled_items = st.lists(st.tuples(st.booleans(), st.floats(0, 1), st.floats(1, 100)), min_size=1, max_size=40)


@given(st.lists(st.tuples(st.integers(40, 10**6), st.floats(0, 1), labelled_items), min_size=1, max_size=4))
def test_estimate_lies_within_its_interval_and_both_within_bounds(strata):
    result = estimate_corrected_rate(
        [Stratum(size, size, mean, *zip(*items, strict=True)) for size, mean, items in strata]
    )
    assert 0 <= result.low <= result.value <= result.high <= 1
    assert result.low < result.high

import numpy as np
import pytest

from llmguard.stats.agreement import measure_length_bias


def simulate_length_bias(length_coefficient):
    """Human scores increase with length here, so a plain correlation would report bias in an unbiased judge."""
    random = np.random.default_rng(1)
    human = random.integers(1, 6, 600)
    log_length = 5 + 0.2 * human + random.normal(0, 0.5, 600)
    return measure_length_bias(
        human + length_coefficient * log_length + random.normal(0, 0.6, 600), human, np.exp(log_length)
    )


def test_unbiased_judge_is_not_flagged_when_good_answers_are_longer():
    fair = simulate_length_bias(0)
    assert not fair.found
    assert fair.correlation.low < 0 < fair.correlation.high
    assert fair.agrees_at_same_length.value > 0.85


@pytest.mark.parametrize("reward", [0.8, -0.8])
def test_length_biased_judge_is_flagged(reward):
    biased = simulate_length_bias(reward)
    assert biased.found
    assert (biased.prefers_longer.value > 0.5) == (biased.correlation.value > 0) == (reward > 0)


def test_single_item_gives_no_estimates():
    single_item = measure_length_bias([1], [1], [10])
    assert (single_item.correlation, single_item.prefers_longer, single_item.agrees_at_same_length) == (
        None,
        None,
        None,
    )

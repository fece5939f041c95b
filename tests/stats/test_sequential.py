import numpy as np
import pytest

from llmguard.stats import differences


def is_ever_significant(base, new, looks=40):
    for share in np.linspace(0.02, 1, looks):
        change = differences.estimate_sequential_difference(
            base[: int(share * base.size)], new[: int(share * new.size)]
        )
        if change and not change.low <= 0 <= change.high:
            return True
    return False


@pytest.mark.parametrize(
    ("draw", "sizes"),
    [
        (lambda random, n: random.random(n) < 0.3, (1500, 1500)),
        (lambda random, n: random.random(n) < 0.01, (2700, 300)),
        (lambda random, n: random.lognormal(0, 1.5, n), (2700, 300)),
    ],
    ids=["common", "rare and unbalanced", "heavy-tailed and unbalanced"],
)
def test_false_positive_rate_is_bounded_under_repeated_testing(draw, sizes):
    random = np.random.default_rng(2)
    assert np.mean([is_ever_significant(*(draw(random, n) for n in sizes)) for _ in range(200)]) <= 0.05


def test_true_difference_is_detected_and_covered():
    random = np.random.default_rng(3)
    change = differences.estimate_sequential_difference(random.random(2000) < 0.05, random.random(2000) < 0.10)
    assert 0 < change.low < 0.05 < change.high


def test_small_arm_gives_no_interval():
    assert differences.estimate_sequential_difference([0] * 1000, [1] * 29) is None

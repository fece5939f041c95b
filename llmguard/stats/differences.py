"""Tests for the difference between two variants: paired on the same cases, or sequential on independent units."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from llmguard.records import Estimate
from llmguard.stats.intervals import Z_95

# Four losses and no wins have probability 1/16 under the null, but their mid-p value would be significant.
MIN_LOSSES = 5
_EXPECTED_LOSSES_FOR_POWER = 6.73  # A Poisson count with this mean reaches MIN_LOSSES with probability 0.8.

MIN_UNITS = 30  # Per arm. With fewer units, the variance estimate is unreliable.
_TUNING_SAMPLE_SIZE = 500  # The total sample size at which the interval is tightest. Any value is valid.


def estimate_rate_difference(differences: Sequence[float]) -> Estimate | None:
    """Return the Bonett-Price interval for the change in a rate. Each case's difference is -1, 0 or 1."""
    n = len(differences)
    if not n:
        return None
    gain_rate, loss_rate = (differences.count(1) + 1) / (n + 2), (differences.count(-1) + 1) / (n + 2)
    half_width = Z_95 * math.sqrt((gain_rate + loss_rate - (gain_rate - loss_rate) ** 2) / (n + 2))
    return Estimate(
        sum(differences) / n,
        max(-1.0, gain_rate - loss_rate - half_width),
        min(1.0, gain_rate - loss_rate + half_width),
        n,
    )


def compute_drop_p_value(changes: Mapping[int, int]) -> float:
    """Return the one-sided mid-p value of the sign-flip test. `changes` maps an integer change to its case count.

    For changes of -1 and 1, this is McNemar's test.
    """
    total = sum(abs(change) * case_count for change, case_count in changes.items())
    observed_gain = sum(change * case_count for change, case_count in changes.items() if change > 0)
    # Under the null, each change is a gain with probability 0.5. This is the Fourier transform of the total gain.
    size = 2 << total.bit_length()
    unit_roots = np.exp(-2j * np.pi * np.arange(size // 2 + 1) / size)
    transform = np.ones_like(unit_roots)
    for change, case_count in changes.items():
        transform *= ((1 + unit_roots ** abs(change)) / 2) ** case_count
    distribution = np.fft.irfft(transform, size)
    return float(np.clip(distribution[:observed_gain].sum() + distribution[observed_gain] / 2, 0, 1))


def is_significant_drop(changes: Mapping[int, int], alpha: float) -> bool:
    losses = sum(case_count for change, case_count in changes.items() if change < 0)
    return losses >= MIN_LOSSES and compute_drop_p_value(changes) <= alpha


def count_changes(differences: Iterable[float]) -> Counter[int]:
    return Counter(round(difference) for difference in differences)


def compute_min_detectable_drop(wins: int, case_count: int, alpha: float) -> float | None:
    """Return the smallest significant drop in pass rate for this number of wins, or None if there is none."""
    loss_counts = range(wins, case_count - wins + 1)
    net_losses = bisect.bisect_left(
        loss_counts, True, key=lambda losses: is_significant_drop({1: wins, -1: losses}, alpha)
    )
    return net_losses / case_count if net_losses < len(loss_counts) else None


def estimate_required_case_count(differences: Sequence[float], alpha: float) -> int:
    """Return the number of cases at which `is_significant_drop` has about 80% power for the observed mean drop.

    This is Connor's normal approximation, raised so that `MIN_LOSSES` is reached with the same probability.
    """
    values = np.asarray(differences, dtype=float)
    z_alpha, z_power = NormalDist().inv_cdf(1 - alpha), NormalDist().inv_cdf(0.8)
    normal_count = ((z_alpha * math.sqrt(np.mean(values**2)) + z_power * values.std()) / values.mean()) ** 2
    return math.ceil(max(normal_count, _EXPECTED_LOSSES_FOR_POWER / np.mean(values < 0), values.size + 1))


def estimate_sequential_difference(base: ArrayLike, new: ArrayLike, alpha: float = 0.05) -> Estimate | None:
    """Estimate `new` minus `base` with a normal-mixture confidence sequence. Return None below `MIN_UNITS` per arm.

    Each value must be one independent unit, such as a user.
    """
    arms = np.asarray(base, dtype=float), np.asarray(new, dtype=float)
    if min(arm.size for arm in arms) < MIN_UNITS:
        return None
    n = sum(arm.size for arm in arms)
    # A small arm with no occurrence of a rare event has zero variance, so the pooled variance is the lower bound.
    pooled = sum(arm.var(ddof=1) * arm.size for arm in arms) / n
    variance = sum(max(arm.var(ddof=1), pooled) / arm.size for arm in arms)
    change = float(arms[1].mean() - arms[0].mean())
    half_width = math.sqrt(variance) * _compute_critical_value(n, alpha)
    return Estimate(change, change - half_width, change + half_width, n)


def _compute_critical_value(n: int, alpha: float) -> float:
    """Return the number of standard errors that replaces the fixed-sample value of 1.96."""
    log_alpha_term = -2 * math.log(alpha)
    information = n * (log_alpha_term + math.log(log_alpha_term + 1)) / _TUNING_SAMPLE_SIZE
    return math.sqrt((1 + 1 / information) * (math.log(information + 1) + log_alpha_term))

"""Estimate one rate from the aggregated counts of strata that differ in sampling probability and in clustering."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from llmguard.records import Estimate
from llmguard.stats.intervals import Z_95, estimate_clustered_rate, estimate_rate


class RateCounts(NamedTuple):
    """The failures and passes of one stratum. A weighted count is the sum of the inverse sampling probabilities."""

    failure_count: float
    pass_count: float
    weighted_failure_count: float
    weighted_pass_count: float
    design_effect: float = 1


def estimate_pooled_rate(strata: Iterable[RateCounts]) -> Estimate | None:
    """Return the weighted share of failures with Wilson's interval at the effective sample size, or None if empty."""
    count, weights, squared_weights = 0.0, [0.0, 0.0], [0.0, 0.0]
    for stratum in strata:
        outcomes = (
            (stratum.failure_count, stratum.weighted_failure_count),
            (stratum.pass_count, stratum.weighted_pass_count),
        )
        for index, (outcome_count, weight) in enumerate(outcomes):
            if outcome_count > 0:
                count += outcome_count
                weights[index] += weight
                squared_weights[index] += stratum.design_effect * weight**2 / outcome_count
    if not (total_weight := sum(weights)):
        return None
    rate, size = weights[0] / total_weight, total_weight**2 / sum(squared_weights)
    if 0 < rate < 1:
        # Kish's size is too large if the failures are in the strata with the highest weights.
        variance = ((1 - rate) ** 2 * squared_weights[0] + rate**2 * squared_weights[1]) / total_weight**2
        size = min(size, rate * (1 - rate) / variance)
    size = max(size, 1)
    estimate = estimate_rate(rate * size, size)
    return estimate and replace(estimate, value=rate, n=round(count))


def compute_design_effect(clusters: Sequence[tuple[int, int]]) -> float:
    """Return the number of calls per effective observation. Each cluster is its failure count and its call count."""
    estimate = estimate_clustered_rate(*zip(*clusters, strict=True)) if clusters else None
    if estimate is None:
        return 1
    # Wilson's bounds satisfy (bound - rate)^2 = z^2 * bound * (1 - bound) / size.
    bound = estimate.high if estimate.value < 0.5 else estimate.low
    size = Z_95**2 * bound * (1 - bound) / (bound - estimate.value) ** 2
    return max(1, estimate.n / size)

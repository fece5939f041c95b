"""95% confidence intervals for a proportion, a mean, an arbitrary statistic, and a prediction-powered rate.

The calls of one run are sampled together and tend to fail together, so the run is the independent unit: a cluster.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from llmguard.records import Estimate

Z_95 = 1.959963984540054

# With fewer labels of either outcome, a fitted slope adds more noise than it removes.
MIN_LABELS_PER_OUTCOME = 5


def estimate_rate(success_count: float, n: float) -> Estimate | None:
    """Return the proportion with its Wilson score interval, or None if `n` is 0."""
    if n <= 0:
        return None
    proportion, spread = success_count / n, Z_95**2 / n
    center = (proportion + spread / 2) / (1 + spread)
    half_width = math.sqrt(spread * proportion * (1 - proportion) + spread**2 / 4) / (1 + spread)
    return Estimate(
        proportion,
        min(proportion, max(0.0, center - half_width)),
        max(proportion, min(1.0, center + half_width)),
        round(n),
    )


def compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the 97.5th percentile of Student's t. The Cornish-Fisher series is within 0.2% from 3 degrees up."""
    if degrees_of_freedom < 3:
        return 12.706205 if degrees_of_freedom < 2 else 4.302653
    z = Z_95
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / degrees_of_freedom**power for power, term in enumerate(terms, start=1))


def estimate_mean(values: ArrayLike, bounds: tuple[float, float] = (-math.inf, math.inf)) -> Estimate | None:
    """Return the mean with its t interval clipped to `bounds`, or None for an empty sample."""
    return estimate_clustered_mean(values, 1, bounds=bounds)


class _ClusterSummary(NamedTuple):
    mean: float
    variance: float  # Of `mean`, by the jackknife, which allows for clusters that dominate it.
    call_count: int
    independent_size: float  # Kish's effective sample size if the calls of a cluster are independent.
    identical_size: float  # The same if they are identical.


def estimate_clustered_rate(
    failure_counts: ArrayLike, call_counts: ArrayLike, weights: ArrayLike = 1, frequencies: ArrayLike = 1
) -> Estimate | None:
    """Return the weighted share of failed calls with Korn and Graubard's adjustment of Wilson's interval.

    Each argument has one entry per cluster. `weights` is the inverse of the sampling probability, and `frequencies`
    is the number of clusters that an entry represents. Return None if there are no calls.
    """
    if (summary := _summarize_clusters(failure_counts, call_counts, weights, frequencies)) is None:
        return None
    rate, size = summary.mean, summary.identical_size
    if 0 < rate < 1 and summary.variance < math.inf:
        call_variance = rate * (1 - rate)
        independent, identical = 1 / summary.independent_size, 1 / summary.identical_size
        excess = max(0.0, summary.variance * (1 - 1 / summary.call_count) / call_variance - independent)
        min_size = min(size, 1 / (independent + excess))
        # A sample often lacks the rare clusters in which every call fails. The stronger the observed correlation,
        # the more of such a cluster's variance is added.
        excess *= 1 + 2 * (identical - independent) * (1 - 2 * rate) ** 2 / call_variance
        penalty = compute_t_quantile(summary.independent_size - 1) / compute_t_quantile(size - 1)
        size = max(min_size, penalty**2 / (independent + excess))
    estimate = estimate_rate(rate * size, size)
    return estimate and replace(estimate, n=summary.call_count)


def estimate_clustered_mean(
    value_sums: ArrayLike,
    call_counts: ArrayLike,
    weights: ArrayLike = 1,
    frequencies: ArrayLike = 1,
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> Estimate | None:
    """Return the weighted mean per call with a t interval. The arguments are those of `estimate_clustered_rate`."""
    if (summary := _summarize_clusters(value_sums, call_counts, weights, frequencies)) is None:
        return None
    mean, half_width = summary.mean, compute_t_quantile(round(summary.identical_size) - 1) * math.sqrt(summary.variance)
    return Estimate(mean, max(bounds[0], mean - half_width), min(bounds[1], mean + half_width), summary.call_count)


def _summarize_clusters(*columns: ArrayLike) -> _ClusterSummary | None:
    sums, counts, weights, frequencies = np.broadcast_arrays(
        *(np.atleast_1d(np.asarray(column, dtype=float)) for column in columns)
    )
    cluster_weights = weights * counts
    if not (total_weight := float((frequencies * cluster_weights).sum())):
        return None
    mean = float((frequencies * (weights * sums)).sum()) / total_weight
    variance, cluster_count = math.inf, round(frequencies @ (counts > 0))
    if cluster_count > 1:
        is_present = frequencies > 0
        shifts = (weights * (sums - mean * counts))[is_present] / (total_weight - cluster_weights[is_present])
        variance = float(frequencies[is_present] @ shifts**2) * (1 - 1 / cluster_count)
    return _ClusterSummary(
        mean,
        variance,
        round(frequencies @ counts),
        total_weight**2 / float(frequencies @ (weights * cluster_weights)),
        total_weight**2 / float(frequencies @ cluster_weights**2),
    )


def bootstrap_statistic(
    statistic: Callable[[NDArray[np.intp]], float], groups: ArrayLike, resample_count: int = 1000
) -> Estimate:
    """Return a seeded percentile interval. `statistic` takes row indexes. Rows in one group are resampled together."""
    _, group_indexes, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    rows, generator = np.arange(group_indexes.size), np.random.default_rng(0)
    values = []
    for _ in range(resample_count):
        draw_counts = np.bincount(generator.integers(sizes.size, size=sizes.size), minlength=sizes.size)
        values.append(statistic(np.repeat(rows, draw_counts[group_indexes])))
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return Estimate(statistic(rows), float(low), float(high), rows.size)


class Stratum(Struct, frozen=True):
    """Items with the same probability of being labeled. An item's weight is the number of calls it represents."""

    weight: float  # The sum of the weights of all its items.
    squared_weight: float  # The sum over clusters of the square of the cluster's weight.
    mean_prediction: float
    failed: ArrayLike = ()  # This field and the next three have one entry per labeled item.
    predictions: ArrayLike = ()
    label_weights: ArrayLike = ()
    groups: ArrayLike | None = None  # Cluster ids. By default each item is its own cluster.


def estimate_corrected_rate(strata: Sequence[Stratum]) -> Estimate | None:
    """Estimate a rate from many model predictions and few human labels, by stratified prediction-powered inference.

    Each stratum's rate is the weighted mean of its labels, adjusted by the difference between the mean prediction of
    the labeled items and that of the whole stratum. Only relative weights matter within a stratum, so each can have a
    different fraction of missing labels. The strata's intervals are combined by variance recovery (MOVER), which
    remains valid when a stratum has few failures or none.

    Return None without labels. An unlabeled stratum uses its prediction, with bounds 0 and 1.
    """
    strata = [stratum for stratum in strata if stratum.weight > 0]
    estimates = [_estimate_stratum_rate(stratum) for stratum in strata]
    if not (label_count := sum(estimate.n for estimate in estimates)):
        return None
    weights = np.array([stratum.weight for stratum in strata])
    shares = weights / weights.sum()
    values, lows, highs, counts = np.array(
        [(estimate.value, estimate.low, estimate.high, estimate.n) for estimate in estimates]
    ).T
    value = min(1.0, float(shares @ values))
    # The stratum sizes are also estimated from a sample.
    between_strata_variance = (
        np.array([stratum.squared_weight for stratum in strata]) @ (values - value) ** 2 / weights.sum() ** 2
    )

    def combine_margins(distances: NDArray[np.float64]) -> float:
        return math.sqrt((distances[counts > 0] ** 2).sum() + Z_95**2 * between_strata_variance) + float(
            distances[counts == 0].sum()
        )

    low, high = value - combine_margins(shares * (values - lows)), value + combine_margins(shares * (highs - values))
    return Estimate(value, max(0.0, low), min(1.0, high), label_count)


def estimate_weighted_rate(failed: ArrayLike, weights: ArrayLike, groups: ArrayLike | None = None) -> Estimate | None:
    """Return the weighted mean of the labels alone, with an interval that is clustered by the ids in `groups`."""
    outcomes, weight = np.asarray(failed, dtype=float), np.asarray(weights, dtype=float)
    if not outcomes.size:
        return None
    shares = weight / weight.sum()
    value = float(shares @ outcomes)
    variance = float(shares**2 @ (outcomes - value) ** 2)
    size = value * (1 - value) / variance if np.ptp(outcomes) else 1 / float(shares @ shares)
    return _build_arcsine_interval(value, size / _compute_design_effect(outcomes, shares, groups), outcomes.size)


def _compute_design_effect(
    outcomes: NDArray[np.float64], shares: NDArray[np.float64], groups: ArrayLike | None
) -> float:
    """Return the factor, at least 1, by which clustering raises the variance of the mean of `outcomes`."""
    if groups is None:
        return 1.0
    # Constant outcomes have no measurable correlation, so the largest possible one is assumed.
    residuals = shares * (outcomes - shares @ outcomes) if np.ptp(outcomes) else shares
    cluster_residuals = np.bincount(np.unique(np.asarray(groups), return_inverse=True)[1], residuals)
    return max(1.0, float(cluster_residuals @ cluster_residuals / (residuals @ residuals)))


def _estimate_stratum_rate(stratum: Stratum) -> Estimate:
    failed, predicted = np.asarray(stratum.failed, dtype=float), np.asarray(stratum.predictions, dtype=float)
    if not failed.size:
        return Estimate(min(1.0, max(0.0, stratum.mean_prediction)), 0.0, 1.0, 0)
    shares = np.asarray(stratum.label_weights, dtype=float) / np.sum(stratum.label_weights)
    value = float(shares @ failed)
    size = 1 / float(shares @ shares) / _compute_design_effect(failed, shares, stratum.groups)
    if min(failed.sum(), (1 - failed).sum()) < MIN_LABELS_PER_OUTCOME or np.ptp(predicted) < 1e-9:
        return _build_arcsine_interval(value, size, failed.size)
    centered = predicted - shares @ predicted
    prediction_variance, covariance = float(shares @ centered**2), float(shares @ (centered * failed))
    slope = max(0.0, covariance / prediction_variance)
    explained = slope * covariance / (value * (1 - value))
    stratum_size = max(size, stratum.weight**2 / stratum.squared_weight)
    # Fitting the slope costs one degree of freedom, and the mean prediction has sampling error too.
    size = 1 / ((1 - explained) / max(1.0, size - 1) + explained / stratum_size)
    return _build_arcsine_interval(
        value + slope * (stratum.mean_prediction - float(shares @ predicted)), size, failed.size
    )


def _build_arcsine_interval(value: float, effective_size: float, n: int) -> Estimate:
    """Return Anscombe's interval. Wilson's is too wide near zero, and the excess accumulates over strata."""
    value = min(1.0, max(0.0, value))
    angle = math.asin(math.sqrt((value * effective_size + 3 / 8) / (effective_size + 3 / 4)))
    half_width = Z_95 / (2 * math.sqrt(effective_size + 1 / 2))
    low, high = math.sin(max(0.0, angle - half_width)) ** 2, math.sin(min(math.pi / 2, angle + half_width)) ** 2
    return Estimate(value, min(value, low), max(value, high), n)

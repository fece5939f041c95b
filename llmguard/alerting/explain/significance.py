"""Tests on weighted, clustered observations. A row with a weight of 0 is excluded."""

import math
from typing import Any

import numpy as np

from llmguard.alerting.explain.segments import (
    BoolArray,
    FloatArray,
    IndexArray,
    Observations,
    Segment,
    compute_log_likelihood_ratio,
)

MIN_STEP_EVIDENCE = 7.0  # The log-likelihood ratio from which a change point is significant.
CHANGE_POINT_MARGIN = 4.5  # The log-likelihood by which a fitted change point rarely exceeds the true one.

_EPSILON = 1e-12
_UNSEEN_PASS_COUNT = 2
_MAX_TIME_BINS, _MIN_ROWS_PER_TIME_BIN = 8, 40


def compute_mean(values: FloatArray | BoolArray, weights: FloatArray, default: float = 0.0) -> float:
    total = weights.sum()
    return float(weights @ values / total) if total > 0 else default


def fit_constant(data: Observations, weights: FloatArray) -> FloatArray:
    """Return the weighted mean as the expected value of every row."""
    return _clip_expected(data, np.full(len(weights), compute_mean(data.values, weights)))


def scale_expected(data: Observations, weights: FloatArray, expected: FloatArray, groups: IndexArray) -> FloatArray:
    """Return `expected` multiplied, in each of `groups`, by the factor that makes its sum equal the observed sum."""
    observed_sums, expected_sums = (np.bincount(groups, weights * column) for column in (data.values, expected))
    scaled = _clip_expected(data, expected * (observed_sums / np.maximum(expected_sums, _EPSILON))[groups])
    if not data.is_binary:
        return scaled
    # A probability cannot exceed 1, so what was clipped is spread over the other rows of its group.
    missing, capacity = (np.bincount(groups, weights * column) for column in (data.values - scaled, 1 - scaled))
    return _clip_expected(data, scaled + (1 - scaled) * np.maximum(missing / np.maximum(capacity, _EPSILON), 0)[groups])


def shift_expected(data: Observations, weights: FloatArray, expected: FloatArray, groups: IndexArray) -> FloatArray:
    """Return `expected` plus, in each of `groups`, the mean residual."""
    residuals = np.bincount(groups, weights * (data.values - expected))
    return _clip_expected(data, expected + (residuals / np.maximum(np.bincount(groups, weights), _EPSILON))[groups])


def _clip_expected(data: Observations, expected: FloatArray) -> FloatArray:
    return np.clip(expected, _EPSILON, 1 - 1e-6 if data.is_binary else None)


def compute_variances(data: Observations, expected: FloatArray) -> FloatArray:
    return expected * (1 - expected) if data.is_binary else expected


def estimate_dispersion(data: Observations, weights: FloatArray, expected: FloatArray) -> float:
    """Return the factor by which the weights and the spread of amounts raise the variance of independent rows."""
    squares = np.sum((weights * (data.values - expected)) ** 2)
    dispersion = float(squares) / max(float(weights @ compute_variances(data, expected)), _EPSILON)
    # Without a floor, amounts that are constant within each segment would make any difference significant.
    floor = weights[weights > 0].min() * (1 if data.is_binary else 1e-3 * compute_mean(expected, weights))
    return max(dispersion, float(floor), _EPSILON)


def estimate_contrast_dispersion(
    data: Observations, weights: FloatArray, expected: FloatArray, mask: BoolArray
) -> float:
    """Return the dispersion of the contrast between `mask` and the other rows, including the effect of clusters.

    The sandwich estimate is too low for a segment of few clusters, so the pooled intra-cluster correlation bounds it.
    """
    fitted = scale_expected(data, weights, expected, mask.astype(np.intp))
    variances, residuals = compute_variances(data, fitted), data.values - fitted
    contrast = weights * (mask - compute_mean(mask, weights * expected))
    sandwich = _sum_cluster_squares(data, contrast * residuals) / max(
        np.sum(contrast**2 * variances / np.maximum(weights, _EPSILON)), _EPSILON
    )
    deviations = weights * np.sqrt(variances)
    covariance = _sum_cluster_products(data, weights * residuals) / max(
        _sum_cluster_products(data, deviations), 1e-3 * float(deviations @ deviations), _EPSILON
    )
    pairs_per_row = _sum_cluster_products(data, contrast) / max(
        np.sum(contrast**2 / np.maximum(weights, _EPSILON)), _EPSILON
    )
    pooled = estimate_dispersion(data, weights, fitted) + max(covariance, 0) * max(pairs_per_row, 0)
    return float(max(sandwich, pooled))


def _sum_cluster_squares(data: Observations, terms: FloatArray) -> float:
    return float(np.sum(np.bincount(data.clusters, terms) ** 2))


def _sum_cluster_products(data: Observations, terms: FloatArray) -> float:
    """Return the sum of the products of `terms` over all ordered pairs of distinct rows in one cluster."""
    return _sum_cluster_squares(data, terms) - float(terms @ terms)


def compute_evidence(data: Observations, weights: FloatArray, expected: FloatArray, mask: BoolArray) -> float:
    """Return the log-likelihood ratio that `mask` is higher than the other rows, before division by the dispersion."""
    columns = np.array([weights * data.values, weights * expected, weights])
    return float(_compare_sums(data, weights, columns @ mask, columns.sum(axis=1)))


def _compare_sums(data: Observations, weights: FloatArray, inside: FloatArray, total: FloatArray) -> Any:
    """Apply `compute_log_likelihood_ratio`, after adding the passing calls that a sparse sample may have missed.

    If they are sampled more sparsely than failures, a small segment can otherwise appear to fail always.
    """
    pass_weights = weights[(data.values == 0) & (weights > 0)]
    unseen = (
        _UNSEEN_PASS_COUNT * (pass_weights.mean() - weights[weights > 0].min())
        if data.is_binary and pass_weights.size
        else 0
    )
    padding = (0, unseen * inside[1] / np.maximum(inside[2], _EPSILON), unseen)
    padded_inside, padded_total = (
        [part + extra for part, extra in zip(sums, padding, strict=True)] for sums in (inside, total)
    )
    return compute_log_likelihood_ratio(padded_inside, padded_total, is_binary=data.is_binary)


def compute_contrast_z(data: Observations, weights: FloatArray, expected: FloatArray, mask: BoolArray) -> float:
    """Return the z-score of the one-sided test that `mask` is higher, relative to `expected`, than the other rows."""
    evidence = compute_evidence(data, weights, expected, mask)
    return math.sqrt(2 * evidence / estimate_contrast_dispersion(data, weights, expected, mask)) if evidence else 0.0


def compute_adjusted_p_value(z_score: float, segment: Segment) -> float:
    """Return the one-sided p-value with a weighted Bonferroni correction for all segments."""
    return min(1.0, math.erfc(z_score / math.sqrt(2)) / 2 * math.exp(-segment.log_prior))


def compute_share_z(data: Observations, weights: FloatArray, mask: BoolArray) -> float:
    """Return the cluster-robust z-score of the increase in the share of `mask` from the baseline to the window."""
    during, before = weights * data.in_window, weights * ~data.in_window
    if not during.any() or not before.any():
        return 0.0
    terms = (during / during.sum() - before / before.sum()) * (mask - compute_mean(mask, weights))
    # A cluster that is the whole segment changes its share with certainty, so each period's part counts separately.
    variance = max(min(_sum_cluster_squares(data, terms), 10 * float(terms @ terms)), float(terms @ terms), _EPSILON)
    return float(terms.sum() / math.sqrt(variance))


def find_change_point(
    data: Observations, weights: FloatArray, expected: FloatArray, *, is_fall: bool = False
) -> tuple[float, float]:
    """Return the time from which the rows most exceed the earlier ones, and the log-likelihood ratio of that step.

    With `is_fall`, return the time up to which the rows most exceed the later ones.
    """
    order = np.argsort(data.timestamps if is_fall else -data.timestamps, kind="stable")
    order = order[weights[order] > 0] if weights.any() else order
    sums = np.array([np.cumsum(column[order]) for column in (weights * data.values, weights * expected, weights)])
    evidence = _compare_sums(data, weights, sums, sums[:, -1])
    index = int(np.argmax(evidence))
    return float(data.timestamps[order[index]]), float(evidence[index])


def assign_time_bins(data: Observations, weights: FloatArray, expected: FloatArray) -> IndexArray:
    """Return the time bin of each row. The bins have equal sizes, except that the change point is also an edge."""
    timestamps = data.timestamps[weights > 0]
    bin_count = min(_MAX_TIME_BINS, 1 + len(timestamps) // _MIN_ROWS_PER_TIME_BIN)
    edges = [
        *np.quantile(timestamps, np.arange(1, bin_count) / bin_count),
        find_change_point(data, weights, expected)[0],
    ]
    return np.searchsorted(sorted(edges), data.timestamps, side="right")

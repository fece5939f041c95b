"""Agreement between raters: AUROC, rank correlation, Cohen's kappa and length bias."""

import math

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from llmguard.records import Estimate
from llmguard.stats.intervals import Z_95, estimate_rate

MIN_LONGER_RATIO = 1.25
MAX_SIMILAR_LENGTH_RATIO = 1.1


def compute_ranks(values: ArrayLike) -> NDArray[np.float64]:
    """Return ranks starting at 1. Tied values get the mean of their ranks."""
    _, group_indexes, sizes = np.unique(np.asarray(values, dtype=float), return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(sizes) - (sizes - 1) / 2)[group_indexes], dtype=np.float64)


def compute_auroc(scores: ArrayLike, labels: ArrayLike) -> float:
    """Return the probability that a positive outscores a negative, counting ties as 0.5. NaN if a class is empty."""
    positive = np.asarray(labels, dtype=bool)
    positive_count, negative_count = int(positive.sum()), int((~positive).sum())
    if not positive_count or not negative_count:
        return math.nan
    return float(
        (compute_ranks(scores)[positive].sum() - positive_count * (positive_count + 1) / 2)
        / (positive_count * negative_count)
    )


def estimate_spearman(x: ArrayLike, y: ArrayLike) -> Estimate | None:
    """Return the rank correlation with the Bonett-Wright interval, or None if either input is constant."""
    return _estimate_correlation(compute_ranks(x), compute_ranks(y), covariate_count=0)


def estimate_partial_spearman(x: ArrayLike, y: ArrayLike, covariate: ArrayLike) -> Estimate | None:
    """Return the rank correlation of `x` and `y`, controlling for `covariate`."""
    control = np.asarray(compute_ranks(covariate), dtype=float)
    design = np.column_stack([np.ones(control.size), control])
    ranks = np.column_stack([compute_ranks(x), compute_ranks(y)])
    residuals = ranks - design @ np.linalg.lstsq(design, ranks)[0]
    return _estimate_correlation(residuals[:, 0], residuals[:, 1], covariate_count=1)


def estimate_kappa(first: ArrayLike, second: ArrayLike) -> Estimate | None:
    """Return Cohen's kappa for two binary ratings, or None if every rating has the same value."""
    cells = 2 * np.asarray(first, dtype=int) + np.asarray(second, dtype=int)
    table, n = np.bincount(cells, minlength=4).reshape(2, 2), cells.size
    if n in (table[0, 0], table[1, 1]):
        return None
    value, _ = _compute_kappa_and_variance(table / n)
    # Adding 0.5 to each cell prevents a zero-width interval for a small sample in perfect agreement.
    center, variance = _compute_kappa_and_variance((table + 0.5) / (n + 2))
    half_width = Z_95 * math.sqrt(variance / (n + 2))
    return Estimate(value, min(value, max(-1.0, center - half_width)), max(value, min(1.0, center + half_width)), n)


def _estimate_correlation(x: NDArray[np.float64], y: NDArray[np.float64], covariate_count: int) -> Estimate | None:
    if x.size < 2 or min(np.ptp(x), np.ptp(y)) < 1e-6:
        return None
    value, degrees_of_freedom = round(float(np.corrcoef(x, y)[0, 1]), 12), x.size - 3 - covariate_count
    if degrees_of_freedom < 1:
        return Estimate(value, -1.0, 1.0, x.size)
    # A perfect correlation is treated as one swap from perfect, to prevent a zero-width interval.
    limit = 1 - 12 / (x.size**3 - x.size) - 1e-12
    center = math.atanh(max(-limit, min(limit, value)))
    half_width = Z_95 * math.sqrt((1 + value**2 / 2) / degrees_of_freedom)
    return Estimate(
        value, min(value, math.tanh(center - half_width)), max(value, math.tanh(center + half_width)), x.size
    )


def _compute_kappa_and_variance(proportions: NDArray[np.float64]) -> tuple[float, float]:
    """Return kappa and its delta-method variance for a sample of size 1."""
    rows, columns = proportions.sum(axis=1), proportions.sum(axis=0)
    expected_agreement = rows @ columns
    value = (np.trace(proportions) - expected_agreement) / (1 - expected_agreement)
    influence = (np.eye(2) - (1 - value) * np.add.outer(columns, rows)) / (1 - expected_agreement)
    return float(value), float((proportions * influence**2).sum() - (proportions * influence).sum() ** 2)


class LengthBias(Struct, frozen=True):
    correlation: Estimate | None  # Between the judge's score and length, controlling for the human score.
    prefers_longer: Estimate | None  # Among pairs with equal human scores. An unbiased judge has 0.5.
    agrees_at_same_length: Estimate | None  # Among pairs of similar length with different human scores.

    @property
    def found(self) -> bool:
        return self.prefers_longer is not None and not self.prefers_longer.low <= 0.5 <= self.prefers_longer.high


def measure_length_bias(judge: ArrayLike, human: ArrayLike, length: ArrayLike) -> LengthBias:
    """Compare disjoint, and therefore independent, pairs of items. Pairs with equal judge scores are ignored."""
    judge_scores, human_scores, lengths = (np.asarray(values, dtype=float) for values in (judge, human, length))
    short, long = _build_pairs_by_human_score(human_scores, lengths)
    worse, better = _build_pairs_by_length(human_scores, lengths)
    return LengthBias(
        estimate_partial_spearman(judge_scores, lengths, covariate=human_scores),
        _estimate_positive_rate(judge_scores[long] - judge_scores[short]),
        _estimate_positive_rate(judge_scores[better] - judge_scores[worse]),
    )


def _build_pairs_by_human_score(human: NDArray[np.float64], length: NDArray[np.float64]) -> NDArray[np.intp]:
    """Among items with the same human score, pair the shorter half with the longer half."""
    order = np.lexsort((length, human))
    groups = np.split(order, np.flatnonzero(np.diff(human[order]) > 1e-9) + 1)
    pairs = np.hstack([np.array([group[: group.size // 2], group[(group.size + 1) // 2 :]]) for group in groups])
    return pairs[:, length[pairs[1]] > MIN_LONGER_RATIO * length[pairs[0]]]


def _build_pairs_by_length(human: NDArray[np.float64], length: NDArray[np.float64]) -> NDArray[np.intp]:
    """Pair items of similar length, with the lower human score first."""
    pairs = np.argsort(length, kind="stable")[: length.size // 2 * 2].reshape(-1, 2).T
    pairs = pairs[
        :, (length[pairs[1]] <= MAX_SIMILAR_LENGTH_RATIO * length[pairs[0]]) & (human[pairs[0]] != human[pairs[1]])
    ]
    return np.where(human[pairs[0]] < human[pairs[1]], pairs, pairs[::-1])


def _estimate_positive_rate(differences: NDArray[np.float64]) -> Estimate | None:
    return estimate_rate(int((differences > 0).sum()), int((differences != 0).sum()))

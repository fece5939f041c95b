"""Observations, the dimensions that divide them into segments, and the vectorized search for outlying segments."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]

_MAX_VALUES_PER_DIMENSION = 12  # The values with the largest excess. The others cannot explain a tenth of it.
_MAX_CANDIDATES = 8  # Of single values, and of pairs.
_PAIR_PRIOR = 0.3  # The part of the significance level that is spent on pairs.
_THRESHOLD_MANTISSAS = (1, 1.5, 2, 3, 4, 5, 6, 8)
_EPSILON = 1e-9


class Range(NamedTuple):
    """The numbers from `minimum` up to, but excluding, `limit`. None is unbounded."""

    minimum: int | None
    limit: int | None

    @classmethod
    def parse(cls, text: str) -> "Range":
        operator, number = text.split()
        return cls(None, int(number)) if operator == "<" else cls(int(number), None)

    def __str__(self) -> str:
        return f"< {self.limit}" if self.minimum is None else f">= {self.minimum}"

    def build_mask(self, numbers: FloatArray) -> BoolArray:
        return (numbers >= (self.minimum or 0)) & (numbers < (self.limit or math.inf))


class Dimension(NamedTuple):
    """A sparse membership matrix: the observation `rows[i]` has the value `values[codes[i]]`."""

    name: str
    values: Sequence[Any]
    rows: IndexArray
    codes: IndexArray
    is_deployed: bool = False  # A rollout can replace its value for all traffic at once.

    def sum_by_value(self, amounts: FloatArray) -> FloatArray:
        return np.bincount(self.codes, amounts[self.rows], len(self.values)).astype(float)

    def build_mask(self, code: int, row_count: int) -> BoolArray:
        mask = np.zeros(row_count, bool)
        mask[self.rows[self.codes == code]] = True
        return mask


@dataclass(frozen=True)
class Observations:
    """One row per call or run, in the baseline period and in the window."""

    values: FloatArray  # 0 or 1 if `is_binary`, otherwise a non-negative amount.
    weights: FloatArray  # The inverse of the row's probability of being included.
    timestamps: FloatArray
    in_window: BoolArray
    clusters: IndexArray  # Rows of one user, session or run share an index.
    dimensions: Sequence[Dimension]  # Of two dimensions that select the same rows, the earlier is reported.
    is_binary: bool = True


class Segment(NamedTuple):
    conditions: tuple[tuple[str, Any], ...]  # One or two pairs of a dimension's name and a value.
    mask: BoolArray
    log_prior: float  # The log of its share of the significance level. The shares of all segments sum to at most 1.
    parts: tuple[BoolArray, ...] = ()  # For a pair, the mask of each condition.


def encode_values(column: Iterable[Hashable]) -> tuple[list[Any], IndexArray]:
    """Return the distinct values of `column`, and the index of each element among them."""
    elements = list(column)
    indices = {value: index for index, value in enumerate(dict.fromkeys(elements))}
    return list(indices), np.fromiter(map(indices.__getitem__, elements), np.intp, len(elements))


def build_dimension(
    name: str, column: Iterable[Hashable], *, includes_none: bool = False, is_deployed: bool = False
) -> Dimension:
    """Build a dimension with one value per row. Unless `includes_none`, a row with None is in no segment."""
    values, codes = encode_values(column)
    rows = np.arange(len(codes)) if includes_none or None not in values else np.flatnonzero(codes != values.index(None))
    return Dimension(name, values, rows, codes[rows], is_deployed)


def build_set_dimension(
    name: str, column: Iterable[tuple[str, ...] | frozenset[str]], *, is_deployed: bool = False
) -> Dimension:
    """Build a dimension in which a row has any number of values."""
    sets, set_codes = encode_values(column)
    rows_by_set = np.split(np.argsort(set_codes, kind="stable"), np.cumsum(np.bincount(set_codes))[:-1])
    members = [(value, rows) for values, rows in zip(sets, rows_by_set, strict=False) for value in sorted(set(values))]
    values, codes = encode_values(value for value, _ in members)
    return _join_members(name, values, codes, [rows for _, rows in members], is_deployed)


def build_range_dimension(name: str, column: Sequence[float | None]) -> Dimension:
    """Build a dimension whose values are the ranges above and below each round number within the data."""
    numbers = np.array(column, dtype=float)
    known = numbers[~np.isnan(numbers)]
    low, high = np.quantile(known, (0.002, 0.998)) if known.size else (0, 0)
    grid = sorted({int(mantissa * 10**exponent) for exponent in range(10) for mantissa in _THRESHOLD_MANTISSAS})
    thresholds = [threshold for threshold in grid if low < threshold <= high]
    # Of the thresholds that select the same rows, the highest is the most specific.
    upper = {int((known >= threshold).sum()): threshold for threshold in thresholds}.values()
    lower = {int((known < threshold).sum()): threshold for threshold in reversed(thresholds)}.values()
    values = [*(Range(threshold, None) for threshold in upper), *(Range(None, threshold) for threshold in lower)]
    rows = [np.flatnonzero(value.build_mask(numbers)) for value in values]
    return _join_members(name, values, np.arange(len(values)), rows, False)


def _join_members(
    name: str, values: Sequence[Any], codes: IndexArray, rows: list[IndexArray], is_deployed: bool
) -> Dimension:
    sizes = np.array([len(group) for group in rows], dtype=np.intp)
    return Dimension(name, values, np.concatenate([np.zeros(0, np.intp), *rows]), np.repeat(codes, sizes), is_deployed)


def compute_log_likelihood_ratio(inside: Sequence[Any], total: Sequence[Any], *, is_binary: bool) -> Any:
    """Return the evidence that a segment is higher, relative to expectation, than the other rows. It is 0 if not.

    `inside` and `total` are sums of the values, the expected values and the weights. Amounts have a Poisson likelihood,
    which the caller divides by their dispersion.
    """
    outside = [whole - part for whole, part in zip(total, inside, strict=True)]
    ratio = _compute_deviance(inside, is_binary) + _compute_deviance(outside, is_binary)
    is_higher = (inside[0] * outside[1] > outside[0] * inside[1]) & (outside[2] > total[2] * 1e-6)
    return np.where(is_higher, np.maximum(ratio - _compute_deviance(total, is_binary), 0), 0)


def _compute_deviance(sums: Sequence[Any], is_binary: bool) -> Any:
    observed, expected, size = sums
    rest = _multiply_by_log_ratio(size - observed, size - expected) if is_binary else expected - observed
    return _multiply_by_log_ratio(observed, expected) + rest


def _multiply_by_log_ratio(observed: Any, expected: Any) -> Any:
    return np.maximum(observed, 0) * np.log(np.maximum(observed, _EPSILON) / np.maximum(expected, _EPSILON))


def find_outlying_segments(
    data: Observations, weights: FloatArray, expected: FloatArray, dispersion: float
) -> list[tuple[float, Segment]]:
    """Return the single values and pairs that most exceed `expected`, with their log posterior odds, highest first.

    Only rows with non-zero `weights` are compared.
    """
    columns = (weights * data.values, weights * expected, weights)
    totals = [column.sum() for column in columns]
    singles, dimension_indices = _select_values(data, weights, columns[0] - columns[1])
    if not singles:
        return []
    rows = np.flatnonzero(weights)
    members = np.array([segment.mask[rows] for segment in singles], dtype=float)
    # The diagonal of each product has the sums of single values, and the other entries have those of pairs.
    sums = [(members * column[rows]) @ members.T for column in columns]
    evidence = compute_log_likelihood_ratio(sums, totals, is_binary=data.is_binary) / dispersion
    dimension_count = len(set(dimension_indices))
    value_priors = np.array([segment.log_prior for segment in singles])
    single_priors = value_priors + math.log((1 - _PAIR_PRIOR) / dimension_count)
    pair_priors = np.add.outer(value_priors, value_priors) + math.log(
        _PAIR_PRIOR / (math.comb(dimension_count, 2) or 1)
    )
    single_odds = np.diag(evidence) + single_priors
    pair_odds = np.where(np.less.outer(dimension_indices, dimension_indices), evidence + pair_priors, -np.inf)
    candidates = [
        (float(single_odds[index]), singles[index]._replace(log_prior=float(single_priors[index])))
        for index in _find_highest(single_odds, _MAX_CANDIDATES)
    ]
    for index in _find_highest(pair_odds.ravel(), _MAX_CANDIDATES):
        first, second = (singles[part] for part in divmod(index, len(singles)))
        conditions, parts = first.conditions + second.conditions, (first.mask, second.mask)
        pair = Segment(conditions, first.mask & second.mask, float(pair_priors.flat[index]), parts)
        candidates.append((float(pair_odds.flat[index]), pair))
    return sorted((candidate for candidate in candidates if candidate[0] > 0), key=lambda candidate: -candidate[0])


def _select_values(data: Observations, weights: FloatArray, excess: FloatArray) -> tuple[list[Segment], list[int]]:
    """Return the segments to search, with priors within their dimension, and the index of each one's dimension."""
    segments, dimension_indices = [], []
    for index, dimension in enumerate(data.dimensions):
        sizes = dimension.sum_by_value(weights)
        is_proper = (sizes > 0) & (sizes < weights.sum() * (1 - 1e-9))
        ranks = np.where(is_proper, dimension.sum_by_value(excess), -np.inf)
        for code in _find_highest(ranks, _MAX_VALUES_PER_DIMENSION):
            mask = dimension.build_mask(code, len(weights))
            segments.append(Segment(((dimension.name, dimension.values[code]),), mask, -math.log(is_proper.sum())))
            dimension_indices.append(index)
    return segments, dimension_indices


def _find_highest(scores: FloatArray, limit: int) -> list[int]:
    return [int(index) for index in np.argsort(-scores, kind="stable")[:limit] if np.isfinite(scores[index])]

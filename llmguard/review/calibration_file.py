"""Compute calibrations from a file of judge scores and human scores."""

import os
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmguard.datasets import Column, InvalidRow, Row, parse_number, read_rows
from llmguard.errors import InputError
from llmguard.review.calibration import Calibration, compute_calibration

Scale = tuple[float, float]

_COLUMNS = (
    Column("judge", "value", ("judge_score", "judges", "llm_score"), required=True),
    Column("human", "value", ("human_score", "humans", "ratings", "human_rating"), required=True),
    Column("id", "text", ("item", "name", "case", "row")),
    Column("length", "number", ("answer_length",)),
    Column("answer", "text", ("output", "response", "text")),
)
_COMMON_SCALES: tuple[Scale, ...] = ((0, 1), (1, 5), (0, 5), (1, 10), (0, 10), (0, 100))
_BOOLEAN_SCORES = dict.fromkeys(("true", "yes", "pass"), 1.0) | dict.fromkeys(("false", "no", "fail"), 0.0)
_SUMMARY_ROW_IDS = ("total", "totals", "grand total", "sum", "average", "mean")
_MISSING_VALUES = ("", "null", "none", "nan", "na", "n/a", "#n/a", "-")


class FileCalibration(NamedTuple):
    calibrations: list[Calibration]  # One for each judge and criterion.
    judge_scale: Scale
    human_scale: Scale
    invalid_rows: list[InvalidRow]


def calibrate_file(
    path: str | os.PathLike[str],
    only: Sequence[str] = (),
    judge_scale: Scale | None = None,
    human_scale: Scale | None = None,
) -> FileCalibration:
    """Return a calibration for each judge and criterion in `path` whose name includes every name in `only`."""
    groups: defaultdict[tuple[str, ...], list[tuple[float, float, float]]] = defaultdict(list)
    invalid_rows = []
    for row in read_rows(path, _COLUMNS):
        score_pairs = _parse_score_pairs(row) if isinstance(row, Row) else row
        if isinstance(score_pairs, InvalidRow):
            invalid_rows.append(score_pairs)
            continue
        for name, scores in score_pairs.items():
            groups[name].append(scores)
    if not groups:
        cause = f"; line {invalid_rows[0].line}: {invalid_rows[0].reason}" if invalid_rows else ""
        raise InputError(f"{path} has no row with both a `judge` and a `human` score{cause}")
    all_scores = np.concatenate(list(groups.values()))
    judge_scale, human_scale = _infer_scales(all_scores, judge_scale, human_scale)
    calibrations = []
    for name in (name for name in groups if set(only) <= set(name)):
        judge, human, lengths = np.array(groups[name]).T
        rescaled = _normalize_scores(judge, judge_scale), _normalize_scores(human, human_scale)
        calibrations.append(compute_calibration(" / ".join(name) or "judge", *rescaled, lengths.tolist()))
    if not calibrations:
        available_names = ", ".join(sorted({part for name in groups for part in name})) or "none"
        raise InputError(f"{path} has no judge or criterion named {' and '.join(only)} (available: {available_names})")
    return FileCalibration(calibrations, judge_scale, human_scale, invalid_rows)


def _parse_score_pairs(row: Row) -> dict[tuple[str, ...], tuple[float, float, float]] | InvalidRow:
    """Return (judge score, human score, answer length) for each judge and criterion in `row`."""
    if (row.values.get("id") or "").strip(" :").casefold() in _SUMMARY_ROW_IDS:
        return InvalidRow(row.line, "`id` marks a summary row")
    try:
        judge_scores, human_scores = (
            _parse_scores(row.values["judge"], "judge"),
            _parse_scores(row.values["human"], "human"),
        )
    except ValueError as error:
        return InvalidRow(row.line, str(error))
    if not judge_scores or not human_scores:
        return InvalidRow(row.line, f"`{'human' if judge_scores else 'judge'}` is missing")
    length = row.values.get("length")
    if length is None:
        length = len(row.values.get("answer") or "") or np.nan
    # A single judge score is compared with the mean of the human scores over all criteria.
    if () in judge_scores:
        return {(): (judge_scores[()], fmean(human_scores.values()), length)}
    matched = {name: human_scores.get(name[-1:], human_scores.get(())) for name in judge_scores}
    pairs = {name: (judge_scores[name], human, length) for name, human in matched.items() if human is not None}
    return pairs or InvalidRow(row.line, "`judge` and `human` have no criterion in common")


def _parse_scores(value: Any, column: str, name: tuple[str, ...] = ()) -> dict[tuple[str, ...], float]:
    """Flatten `value`: a score, a list of scores to average, or a mapping of those by judge or criterion."""
    if isinstance(value, dict):
        nested = (_parse_scores(child, column, (*name, key)) for key, child in value.items())
        return {key: score for scores in nested for key, score in scores.items()}
    numbers = [_parse_score(item, column) for item in (value if isinstance(value, list) else [value])]
    present_scores = [number for number in numbers if number is not None]
    return {name: fmean(present_scores)} if present_scores else {}


def _parse_score(value: Any, column: str) -> float | None:
    token = str(value).strip().casefold()
    try:
        return (
            None
            if token in _MISSING_VALUES
            else _BOOLEAN_SCORES[token]
            if token in _BOOLEAN_SCORES
            else parse_number(value)
        )
    except ValueError as error:
        raise ValueError(f"`{column}` {error}") from None


def _infer_scales(scores: NDArray[np.float64], judge: Scale | None, human: Scale | None) -> tuple[Scale, Scale]:
    scales = _infer_scale(scores[:, 0], "judge", judge), _infer_scale(scores[:, 1], "human", human)
    # Equal upper bounds imply one scale, on which one column contains no 0.
    return (min(scales), min(scales)) if not judge and not human and scales[0][1] == scales[1][1] else scales


def _infer_scale(scores: NDArray[np.float64], column: str, explicit_scale: Scale | None) -> Scale:
    minimum, maximum = float(scores.min()), float(scores.max())
    # Use the 1st percentile, so that a few zeros on a scale that starts at 1 do not select another scale.
    robust_minimum = minimum if explicit_scale or minimum < 0 else float(np.quantile(scores, 0.01, method="lower"))
    for low, high in [explicit_scale] if explicit_scale else _COMMON_SCALES:
        if low <= robust_minimum and maximum <= high:
            return low, high
    raise InputError(f"`{column}` ranges from {minimum:g} to {maximum:g}; set its scale with --{column}-scale LOW HIGH")


def _normalize_scores(scores: NDArray[np.float64], scale: Scale) -> NDArray[np.float64]:
    # Round, so that means of the same ratings tie regardless of summation order.
    return np.round((scores - scale[0]) / (scale[1] - scale[0]), 12)

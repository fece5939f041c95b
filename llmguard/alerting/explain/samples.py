"""Load a signal's calls from the store as weighted observations with their dimensions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import compress
from statistics import fmean
from typing import Any, NamedTuple

import msgspec
import numpy as np
import sqlalchemy as sa

from llmguard.alerting.explain.segments import (
    BoolArray,
    Dimension,
    FloatArray,
    Observations,
    Range,
    build_dimension,
    build_range_dimension,
    build_set_dimension,
    encode_values,
)
from llmguard.records import JudgeScore
from llmguard.store import observations, sql
from llmguard.store.observations import RUN_SIGNALS, SignalCount, SignalScope

MAX_ROWS = 8000  # For each period, of the failures and of the other calls.
_MAX_COSTLY_ROWS = 2500  # The same for a signal that needs each row's run or score.

ROLLOUT_DIMENSIONS = (
    "prompt_template",
    "model",
    "served_model",
    "max_tokens",
    "temperature",
    "provider_host",
    "release",
)
PARAMETER_COLUMNS = ("model", "temperature", "max_tokens", "offered_tools")
RANGE_COLUMNS = {"input_length": "input_bytes", "input_tokens": "input_tokens"}
_COLUMNS = (
    *ROLLOUT_DIMENSIONS,
    *("tenant", "tag", "user_id", "session_id", "run_id", "input_bytes", "input_tokens"),
    *("offered_tools", "tools", "tool_results", "failed_tools"),
)


class Sample(NamedTuple):
    data: Observations
    columns: dict[str, Sequence[Any]]
    is_failed: BoolArray
    call_counts: (
        FloatArray  # The number of calls that a row represents. Unlike `data.weights`, it ignores the sample rate.
    )

    def split_at(self, timestamp: float) -> "Sample":
        """Return the same rows, with the window starting at `timestamp`."""
        return self._replace(data=replace(self.data, in_window=self.data.timestamps >= timestamp))

    def build_mask(self, conditions: Sequence[tuple[str, Any]]) -> BoolArray:
        """Return the rows that have each of the values in `conditions`, in which a range is a string."""
        mask = np.ones(len(self.is_failed), bool)
        for name, value in conditions:
            dimension = next((item for item in self.data.dimensions if item.name == name), None)
            if name in RANGE_COLUMNS:
                mask &= Range.parse(value).build_mask(np.array(self.columns[RANGE_COLUMNS[name]], dtype=float))
            elif dimension and value in dimension.values:
                mask &= dimension.build_mask(dimension.values.index(value), len(mask))
            else:
                mask[:] = False
        return mask


class JudgedScore(msgspec.Struct):
    """The part of `records.Score` that the judge wrote. Decoding only this is several times faster."""

    judged: tuple[JudgeScore, ...] = ()


def load_sample(
    db: sa.Connection,
    scope: SignalScope,
    periods: Sequence[SignalCount],
    max_rows: int = MAX_ROWS,
    *,
    has_dimensions: bool = True,
) -> Sample:
    """Return the observations of `periods`. The last period is the window, and any others are its baseline."""
    is_judged = scope.signal == "judge"
    if is_judged or scope.signal in RUN_SIGNALS:
        max_rows = min(max_rows, _MAX_COSTLY_ROWS)
    names: Sequence[str] = _COLUMNS if has_dimensions else ()
    groups = [
        (group, period is periods[-1])
        for period in periods
        for group in observations.sample_calls(db, scope, period, names, max_rows)
    ]
    rows = [row for group, _ in groups for row in group.rows]
    names = ("id", "at", "sample_rate", "amount", *names)
    columns: dict[str, Sequence[Any]] = dict(
        zip(names, list(zip(*rows, strict=True)) or [()] * len(names), strict=True)
    )
    sizes = np.array([len(group.rows) for group, _ in groups], dtype=np.intp)
    is_failed = np.repeat(np.array([group.is_failed for group, _ in groups], dtype=bool), sizes)
    call_counts = np.repeat(np.array([group.weight for group, _ in groups], dtype=float), sizes)
    values = np.array(columns["amount"] if scope.is_amount else is_failed, dtype=float)
    if is_judged:
        values[is_failed] = _load_lost_scores(db, scope, list(compress(columns["id"], is_failed)))
    sample_rates = np.array(columns["sample_rate"] if scope.is_sampled else np.ones(len(rows)), dtype=float)
    owners = zip(*(columns.get(name, columns["id"]) for name in ("user_id", "session_id", "run_id", "id")), strict=True)
    data = Observations(
        values=values,
        weights=call_counts / np.where(sample_rates > 0, sample_rates, 1),
        timestamps=np.array(columns["at"], dtype=float),
        in_window=np.repeat(np.array([in_window for _, in_window in groups], dtype=bool), sizes),
        clusters=encode_values([user or session or run or call_id for user, session, run, call_id in owners])[1],
        dimensions=_build_dimensions(db, scope, columns) if has_dimensions and rows else (),
        is_binary=not (scope.is_amount or is_judged),
    )
    return Sample(data, columns, is_failed, call_counts)


def load_judge_scores(db: sa.Connection, criterion: str, call_ids: Sequence[str]) -> dict[str, list[JudgeScore]]:
    """Return each call's scores on `criterion`, or on all criteria if it is empty."""
    return {
        call_id: [
            judged
            for score in scores
            for judged in msgspec.json.decode(score, type=JudgedScore).judged
            if judged.score is not None and criterion in ("", judged.criterion)
        ]
        for call_id, scores in observations.load_scores(db, call_ids).items()
    }


def _load_lost_scores(db: sa.Connection, scope: SignalScope, call_ids: Sequence[str]) -> list[float]:
    scores = load_judge_scores(db, scope.subject, call_ids)
    return [fmean([1 - (judged.score or 0) for judged in scores.get(call_id, ())] or [0]) for call_id in call_ids]


def _build_dimensions(db: sa.Connection, scope: SignalScope, columns: dict[str, Sequence[Any]]) -> list[Dimension]:
    # A call that ends in an error has no served model and no token count.
    has_replies = scope.signal != "errors"
    dimensions = [
        build_dimension(name, columns[name], includes_none=name in PARAMETER_COLUMNS, is_deployed=True)
        for name in ROLLOUT_DIMENSIONS
        if has_replies or name != "served_model"
    ]
    offered_tools = map(cache(lambda names: tuple(sql.decode_set(names))), columns["offered_tools"])
    dimensions += [
        build_set_dimension("offered_tool", offered_tools, is_deployed=True),
        build_dimension(
            "offered_tools", [names or None for names in columns["offered_tools"]], includes_none=True, is_deployed=True
        ),
        *(build_dimension(name, columns[name]) for name in ("tenant", "tag", "user_id")),
        *_build_tool_dimensions(db, scope, columns),
    ]
    if scope.signal == "tool_errors":  # The request contains the tool's result, so an error changes its length.
        return dimensions
    if any(columns["input_bytes"]):
        dimensions.append(build_range_dimension("input_length", columns["input_bytes"]))
    elif has_replies:
        dimensions.append(build_range_dimension("input_tokens", columns["input_tokens"]))
    return dimensions


def _build_tool_dimensions(db: sa.Connection, scope: SignalScope, columns: dict[str, Sequence[Any]]) -> list[Dimension]:
    """Return `tool_error`, the tools that returned an error, and `tool`, the tools that the call or the run used."""
    if scope.signal == "tool_errors":
        list_names = cache(lambda results: tuple(result[0] for result in msgspec.json.decode(results or "[]")))
        return [build_set_dimension("tool", map(list_names, columns["tool_results"]))]
    if scope.signal in RUN_SIGNALS:
        by_run = observations.load_run_tools(db, columns["run_id"])
        run_tools = [by_run[run_id] for run_id in columns["run_id"]]
        failed, called = (tools.failed for tools in run_tools), (tools.called for tools in run_tools)
        return [build_set_dimension("tool_error", failed), build_set_dimension("tool", called)]
    return [
        build_set_dimension(
            "tool_error", map(cache(lambda names: tuple(sql.decode_set(names))), columns["failed_tools"])
        ),
        build_set_dimension("tool", map(cache(lambda names: tuple(msgspec.json.decode(names))), columns["tools"])),
    ]

"""The chart of an incident: the signal inside and outside its first cause, with the onset and the rollouts marked."""

import math
from collections import defaultdict

import numpy as np
import sqlalchemy as sa

from llmguard.alerting.explain import descriptions
from llmguard.alerting.explain.incidents import Incident
from llmguard.alerting.explain.results import Explanation
from llmguard.alerting.explain.samples import Sample, load_sample
from llmguard.alerting.explain.segments import BoolArray, IndexArray
from llmguard.stats.intervals import estimate_rate
from llmguard.store import observations
from llmguard.store.metrics import DAY, HOUR, MINUTE
from llmguard.web.charts import Event, LineChart, Point, build_line_chart

_STEPS = (*(MINUTE * count for count in (1, 2, 5, 10, 15, 30)), *(HOUR * count for count in (1, 2, 3, 6, 12, 24)))
_MAX_POINTS, _MIN_POINTS, _MIN_CALLS_PER_POINT = 60, 10, 30
_MIN_LEAD_SECONDS, _MIN_LEAD_CALLS = 30 * MINUTE, 200
_MAX_ROWS = 4000
_MAX_ROLLOUTS = 6
_MAX_ROLLOUT_VALUES = 12  # A parameter with more values is set for each call, not rolled out.
_MIN_MISSED_CALLS = 7  # A value is new if, at its later share, this many earlier calls would have had it.


def build_incident_chart(db: sa.Connection, incident: Incident, explanation: Explanation, now: float) -> LineChart:
    scope, since, until, is_ongoing, _ = incident
    since = min(since, explanation.onset)
    lead = max(_MIN_LEAD_SECONDS, until - since)
    min_count, max_lead = min(_MIN_LEAD_CALLS, explanation.before.total // 2), since - explanation.baseline_since
    while (count := observations.count_signal(db, scope, since - lead, since)).total < min_count and lead < max_lead:
        lead *= 4
    end = until if is_ongoing else max(until, min(now, until + (until - since) / 2))
    periods = [count, observations.count_signal(db, scope, since, end)]
    sample = load_sample(db, scope, periods, _MAX_ROWS)
    timestamps = sample.data.timestamps
    first = min(since, timestamps.min(initial=since)) if count.total else timestamps.min(initial=end)
    step = _choose_step(end - first, sum(period.total for period in periods))
    start = since - math.ceil((since - first) / step) * step  # `since` is an edge, so no point mixes both periods.
    point_count = int((end - start) // step) + 1
    points = ((timestamps - start) // step).astype(np.intp).clip(0, point_count - 1)
    chart = build_line_chart(
        "Before and during",
        [
            descriptions.format_time(start + index * step, now if end - start > DAY else end)
            for index in range(point_count)
        ],
        {name: _compute_points(sample, mask, points, point_count) for name, mask in _split_series(sample, explanation)},
        lambda value: descriptions.format_signal_value(value, scope.signal),
        is_last_partial=is_ongoing,
    )
    marks = [(explanation.onset, "Onset", "", "onset")]
    marks += [
        (at, f"R{number}", label, "rollout") for number, (at, label) in enumerate(_find_rollouts(sample, step), 1)
    ]
    marks += [] if is_ongoing else [(until, "End", "", "end")]
    events = [
        Event(
            round(100 * (at - start) / (step * point_count), 2),
            symbol,
            f"{descriptions.format_time(at, now)} {label}",
            kind,
        )
        for at, symbol, label, kind in marks
        if at >= start
    ]
    return chart._replace(events=events)


def _choose_step(seconds: float, call_count: int) -> int:
    point_count = min(_MAX_POINTS, max(_MIN_POINTS, call_count / _MIN_CALLS_PER_POINT))
    return next(
        (step for step in _STEPS if step * point_count >= seconds), math.ceil(seconds / point_count / DAY) * DAY
    )


def _split_series(sample: Sample, explanation: Explanation) -> list[tuple[str, BoolArray]]:
    if not explanation.causes:
        return [("All", np.ones(len(sample.is_failed), bool))]
    conditions = explanation.causes[0].conditions
    mask = sample.build_mask([(condition.dimension, condition.value) for condition in conditions])
    return [("The rest", ~mask), (descriptions.format_conditions(conditions).replace("`", ""), mask)]


def _compute_points(sample: Sample, mask: BoolArray, points: IndexArray, point_count: int) -> list[Point]:
    data = sample.data
    sums, weights, counts = (
        np.bincount(points, column * mask, point_count).tolist()
        for column in (data.weights * data.values, data.weights, sample.call_counts)
    )
    return [
        None if not weight else estimate_rate(total / weight * count, count) if data.is_binary else total / weight
        for total, weight, count in zip(sums, weights, counts, strict=True)
    ]


def _find_rollouts(sample: Sample, step: int) -> list[tuple[float, str]]:
    """Return the time and the new values of each rollout. Values that appear within `step` seconds are one rollout."""
    timestamps, appearances = sample.data.timestamps, []
    for dimension in sample.data.dimensions:
        if (
            not dimension.is_deployed
            or dimension.name == "offered_tools"
            or len(dimension.values) > _MAX_ROLLOUT_VALUES
        ):
            continue
        for code, value in enumerate(dimension.values):
            if (mask := dimension.build_mask(code, len(timestamps))).any():
                is_earlier = timestamps < (first := float(timestamps[mask].min()))
                if (
                    is_earlier.sum() * np.average(mask[~is_earlier], weights=sample.call_counts[~is_earlier])
                    >= _MIN_MISSED_CALLS
                ):
                    appearances.append((first, f"{dimension.name} {'not set' if value is None else value}"))
    rollouts: dict[float, list[str]] = defaultdict(list)
    for first, label in sorted(appearances):
        rollouts[next((at for at in rollouts if first - at < step), first)].append(label)
    return [(at, ", ".join(labels)) for at, labels in rollouts.items()][-_MAX_ROLLOUTS:]

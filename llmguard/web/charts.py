"""Compute the chart geometry for templates/chart_macros.html. Coordinates are percentages, so text does not scale."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from llmguard.records import Estimate
from llmguard.web import formatting

Formatter = Callable[[float], str]
Point = Estimate | float | None

_MAX_X_LABELS = 4


class Line(NamedTuple):
    name: str
    path: str
    partial_path: str
    band: str
    markers: list[tuple[float, float]]


class Event(NamedTuple):
    """A vertical marker. Its `symbol` is on the chart, and its `label` in the legend."""

    x: float
    symbol: str
    label: str
    kind: str  # A CSS class: `onset`, `rollout` or `end`.


class LineChart(NamedTuple):
    title: str
    lines: list[Line]
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    columns: list[tuple[float, str]]  # The x coordinate and tooltip of each point.
    threshold: float | None
    events: Sequence[Event] = ()


class Bar(NamedTuple):
    label: str
    estimate: Estimate
    length: float
    low: float
    high: float


class Bubble(NamedTuple):
    x: float
    y: float
    radius: float
    item_count: int


def build_line_chart(
    title: str,
    labels: Sequence[str],
    series: Mapping[str, Sequence[Point]],
    formatter: Formatter = formatting.format_percent,
    threshold: float | None = None,
    *,
    is_last_partial: bool = False,
) -> LineChart:
    """Build a line per series, with a point per label. An Estimate has a confidence band, and None is a gap.

    With `is_last_partial`, the last point covers an incomplete period and its segment is dashed.
    """
    values = [_get_point_value(point) for points in series.values() for point in points if point is not None]
    ticks = _compute_ticks(
        min([0, *values]), max([threshold or 0, *values]) or (0.04 if formatter is formatting.format_percent else 1)
    )
    xs = [round(100 * (index + 0.5) / len(labels), 2) for index in range(len(labels))]

    def scale_y(value: float) -> float:
        return round(100 * min(1, max(0, (ticks[-1] - value) / (ticks[-1] - ticks[0]))), 2)

    label_step = max(1, math.ceil(len(labels) / _MAX_X_LABELS))
    return LineChart(
        title,
        [
            line
            for name, points in series.items()
            if (line := _build_line(name, xs, points, scale_y, is_last_partial)).path
        ],
        [(scale_y(tick), formatter(tick)) for tick in ticks],
        list(zip(xs, labels, strict=True))[label_step // 2 :: label_step],
        [(x, _format_tooltip(labels[index], index, series, formatter)) for index, x in enumerate(xs)],
        None if threshold is None else scale_y(threshold),
    )


def build_bar_chart(rows: Mapping[str, Estimate], limit: int | None = None) -> list[Bar]:
    """Build a bar for each rate, with its confidence interval as an error bar."""
    rows = dict(list(rows.items())[:limit])
    scale = 100 / (max((row.high for row in rows.values()), default=0) or 1)
    return [
        Bar(label, row, *(round(scale * end, 2) for end in (row.value, row.low, row.high)))
        for label, row in rows.items()
    ]


def build_bubble_chart(xs: Sequence[float], ys: Sequence[float]) -> list[Bubble]:
    """Bin score pairs in [0, 1] on a grid. The area of a bubble is proportional to its count."""
    counts = Counter((round(x * 8) / 8, round(y * 8) / 8) for x, y in zip(xs, ys, strict=True))
    max_count = max(counts.values(), default=1)
    return [
        Bubble(x, y, round(max(2.5, 18 * math.sqrt(count / max_count)), 1), count) for (x, y), count in counts.items()
    ]


def _get_point_value(point: Estimate | float) -> float:
    return point.value if isinstance(point, Estimate) else point


def _compute_ticks(minimum: float, maximum: float) -> list[float]:
    raw_step = (maximum - minimum) / 4
    magnitude = 10 ** math.floor(math.log10(raw_step))
    step = next(magnitude * factor for factor in (1, 2, 2.5, 5, 10) if magnitude * factor >= raw_step * 0.999)
    return [step * index for index in range(math.floor(minimum / step), math.ceil(maximum / step - 1e-9) + 1)]


def _build_line(
    name: str, xs: list[float], points: Sequence[Point], scale_y: Callable[[float], float], is_last_partial: bool
) -> Line:
    path, partial_path, band, markers = "", "", "", []
    for _, group in groupby(zip(xs, points, strict=True), key=lambda pair: pair[1] is None):
        defined = [(x, point) for x, point in group if point is not None]
        if not defined:
            continue
        vertices = [f"{x} {scale_y(_get_point_value(point))}" for x, point in defined]
        if is_last_partial and len(defined) > 1 and defined[-1][0] == xs[-1]:
            partial_path = f"M{vertices[-2]}L{vertices.pop()}"
        path += "M" + "L".join(vertices)
        if len(defined) == 1 or len(xs) <= 12:
            markers += [(x, scale_y(_get_point_value(point))) for x, point in defined]
        if estimates := [(x, point) for x, point in defined if isinstance(point, Estimate)]:
            outline = [(x, point.high) for x, point in estimates] + [(x, point.low) for x, point in reversed(estimates)]
            band += "M" + "L".join(f"{x} {scale_y(value)}" for x, value in outline) + "Z"
    return Line(name, path, partial_path, band, markers)


def _format_tooltip(label: str, index: int, series: Mapping[str, Sequence[Point]], formatter: Formatter) -> str:
    lines = [label]
    for name, points in series.items():
        if isinstance(point := points[index], Estimate):
            lines.append(
                f"{name}: {formatter(point.value)} ({formatter(point.low)} to {formatter(point.high)}, n = {point.n:,})"
            )
        elif point is not None:
            lines.append(f"{name}: {formatter(point)}")
    return "\n".join(lines)

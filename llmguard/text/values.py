"""Quantities, dates, times of day and references, and the test of whether two of them state the same fact."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

ValueKind = Literal["quantity", "date", "time", "reference"]

CONVERSION_TOLERANCE = 0.04  # A converted amount is usually rounded.
CALENDAR_TOLERANCE = 0.08  # Months and years vary in length.


class Measure(Struct, frozen=True, gc=False):
    """An amount in the base unit of its dimension. The dimension of a number with no unit is empty."""

    dimension: str
    amount: float
    unit_size: float = 1.0
    number: float = 0.0  # The amount in the unit that the text uses.


class Value(Struct, frozen=True, gc=False):
    """A value at `text[start:end]`."""

    kind: ValueKind
    start: int
    end: int
    keys: tuple[str, ...]  # Its own key, then those of the less precise values that it supports.
    family: str  # A value can be mistaken for another of the same family, such as "money" or "date".
    measures: tuple[Measure, ...] = ()  # More than one if the text is ambiguous, as in "5m", "$5" or "1.200".
    tolerance: tuple[float, float] = (1.0, 1.0)  # Bounds on the true amount, as multiples of the stated amount.
    alternative_keys: tuple[str, ...] = ()  # Its other interpretations: 03/04/2024 is either of two dates.

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def number(self) -> float:
        return self.measures[0].number if self.measures else 0.0

    def with_scale(self, factor: float) -> "Value":
        """Return this value with an additional interpretation that is `factor` times as large."""
        scaled = (replace(each, amount=each.amount * factor, number=each.number * factor) for each in self.measures)
        return replace(self, measures=(*self.measures, *scaled))


def is_supported_by(stated: Value, evidence: Value) -> bool:
    """Return True if `evidence` equals `stated` after unit conversion and rounding, or is more precise."""
    if not stated.measures or not evidence.measures:
        return any(key in evidence.keys for key in (stated.key, *stated.alternative_keys))
    tolerance = (1.0, 1.0) if stated.family == "year" else stated.tolerance
    has_no_unit = stated.family in ("number", "year") or evidence.family in ("number", "year")
    return any(
        _is_same_amount(first, second, tolerance, has_no_unit)
        for first in stated.measures
        for second in evidence.measures
    )


def _is_same_amount(stated: Measure, evidence: Measure, tolerance: tuple[float, float], has_no_unit: bool) -> bool:
    if stated.dimension != evidence.dimension:
        is_percentage_of_ratio = stated.dimension == "percent" and not evidence.dimension
        if is_percentage_of_ratio and math.isclose(stated.number, evidence.number * 100):
            return True
        return has_no_unit and is_within(abs(evidence.number), abs(stated.number), tolerance)
    if stated.unit_size != evidence.unit_size:
        if stated.dimension == "celsius":
            return abs(stated.amount - evidence.amount) <= max(0.6, CONVERSION_TOLERANCE * abs(evidence.amount))
        if not math.log10(stated.unit_size / evidence.unit_size).is_integer():
            is_calendar_unit = stated.dimension == "time" and max(stated.unit_size, evidence.unit_size) > 1e6
            margin = CALENDAR_TOLERANCE if is_calendar_unit else CONVERSION_TOLERANCE
            tolerance = min(tolerance[0], 1 - margin), max(tolerance[1], 1 + margin)
    return is_within(evidence.amount, stated.amount, tolerance)


def is_within(amount: float, stated: float, tolerance: tuple[float, float]) -> bool:
    low, high = sorted((stated * tolerance[0], stated * tolerance[1]))
    return low <= amount <= high or math.isclose(amount, stated, rel_tol=1e-13)

"""Verify a value that the sources don't state by computing it from values that they do."""

import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, permutations

from llmguard.text.values import Value, is_within

MAX_OPERANDS = 10
MAX_TWO_STEP_OPERANDS = 6
SECONDS_PER_DAY = 86_400
# Months, weeks and days in a year; days in a week; cents; a pair or a return trip.
IMPLICIT_FACTORS = (12, 52, 365, 7, 100, 2)

_DATE_KEY = re.compile(r"@(\d*)-(\d+)-(\d+)")
_TIME_KEY = re.compile(r"@(\d+):(\d+)")
_DEFAULT_YEAR = 2001  # For dates with no year; not a leap year.


def count_derivation_steps(value: Value, operands: Iterable[Value]) -> int | None:
    """Return 1 or 2 if `value` follows from `operands` in that many operations, or else None.

    The operands come most relevant first. Only the first few are used, because any number follows from enough others.
    """
    unique = list({each.key: each for each in operands if each.kind != "reference"}.values())[:MAX_OPERANDS]
    if _is_time_arithmetic(value, unique):
        return 1
    if not value.measures:
        return None
    quantities = [each for each in unique if each.measures]
    for step_count, results in enumerate((_apply_one_step(value, quantities), _apply_two_steps(quantities)), start=1):
        if any(is_within(abs(result), abs(value.number), value.tolerance) for result in results):
            return step_count
    return None


def _apply_one_step(value: Value, operands: Sequence[Value]) -> Iterator[float]:
    for first, second in permutations(operands, 2):
        families = {first.family, second.family, value.family} - {"number", "year"}
        if len(families) <= 1 or first.family == second.family == "year":
            yield from (first.number + second.number, first.number - second.number)
        if value.family == "percent" and first.family == second.family and second.number:
            for ratio in (first.number / second.number, first.number / second.number - 1):
                yield from (100 * ratio, round(100 * ratio))
        elif "year" not in (first.family, second.family):
            yield from _scale_amount(first.number, second)
    for operand in operands:
        if operand.family in (value.family, "number") and value.family != "number":
            yield from (operand.number * factor**sign for factor in IMPLICIT_FACTORS for sign in (1, -1))
    same_family = [each.number for each in operands if each.family in (value.family, "number")]
    yield from (sum(same_family[:count]) for count in range(3, len(same_family) + 1))


def _apply_two_steps(operands: Sequence[Value]) -> Iterator[float]:
    operands = operands[:MAX_TWO_STEP_OPERANDS]
    for first, second in permutations(operands, 2):
        is_additive = first.family == second.family or "number" in (first.family, second.family)
        partials = [first.number + second.number, first.number - second.number] if is_additive else []
        for partial in (*partials, *_scale_amount(first.number, second)):
            yield partial * 12
            for third in operands:
                if third is not first and third is not second:
                    yield from (partial + third.number, partial - third.number, *_scale_amount(partial, third))
    for first, second in combinations(operands, 2):
        yield from (first.number * 12 - second.number, second.number * 12 - first.number)


def _scale_amount(amount: float, operand: Value) -> tuple[float, ...]:
    if operand.family == "percent":
        return amount * operand.number / 100, amount * (1 + operand.number / 100), amount * (1 - operand.number / 100)
    return (amount * operand.number, amount / operand.number) if operand.number else ()


def _is_time_arithmetic(value: Value, operands: Sequence[Value]) -> bool:
    """Return True if `value` is a date or time plus or minus a duration, or the interval between two."""
    instants = [(each.kind, seconds) for each in operands for seconds in _list_instants(each)]
    if value.family == "time":
        intervals = (abs(first[1] - second[1]) for first, second in combinations(instants, 2) if first[0] == second[0])
        return any(is_within(interval, value.measures[0].amount, value.tolerance) for interval in intervals)
    durations = [each.measures[0].amount for each in operands if each.family == "time"]
    offsets = {
        abs(target - seconds) for target in _list_instants(value) for kind, seconds in instants if kind == value.kind
    }
    return any(duration in offsets for duration in durations)


def _list_instants(value: Value) -> list[float]:
    """Return the seconds since the start of the year, or of the day, for each interpretation of `value`."""
    instants: list[float] = []
    for key in (value.key, *value.alternative_keys):
        if match := _DATE_KEY.fullmatch(key):
            month_start = datetime.date(_DEFAULT_YEAR, int(match[2]), 1)
            instants.append((month_start.toordinal() + int(match[3])) * SECONDS_PER_DAY)
        elif match := _TIME_KEY.fullmatch(key):
            instants.append(int(match[1]) * 3600 + int(match[2]) * 60)
    return instants

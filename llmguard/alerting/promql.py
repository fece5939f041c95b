"""PromQL built with Python's operators, so that a formula is written once for Prometheus and for numpy."""

import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

_SET, _COMPARE, _ADD, _MULTIPLY, _ATOM = range(5)


class Query:
    """An instant vector. `precedence` is how tightly its outermost operator binds."""

    def __init__(self, text: str, precedence: int = _ATOM) -> None:
        self.text, self.precedence = text, precedence

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: "Query | float") -> "Query":
        return _build_binary_query(self, "+", other, _ADD)

    def __sub__(self, other: "Query | float") -> "Query":
        return _build_binary_query(self, "-", other, _ADD)

    def __mul__(self, other: "Query | float") -> "Query":
        return _build_binary_query(self, "*", other, _MULTIPLY)

    def __truediv__(self, other: "Query | float") -> "Query":
        return _build_binary_query(self, "/", other, _MULTIPLY)

    def __rtruediv__(self, other: float) -> "Query":
        return _build_binary_query(other, "/", self, _MULTIPLY)

    def __gt__(self, other: "Query | float") -> "Query":
        return _build_binary_query(self, ">", other, _COMPARE)

    def __ge__(self, other: "Query | float") -> "Query":
        return _build_binary_query(self, ">=", other, _COMPARE)

    def __lt__(self, other: "Query | float") -> "Query":
        return _build_binary_query(self, "<", other, _COMPARE)

    def __le__(self, other: "Query | float") -> "Query":
        return _build_binary_query(self, "<=", other, _COMPARE)

    def __and__(self, other: "Query") -> "Query":
        return self.combine("and", other)

    def __or__(self, other: "Query") -> "Query":
        return self.combine("or", other)

    def combine(self, operator: str, other: "Query", on: Iterable[str] | None = None) -> "Query":
        """Apply the set `operator` (`and`, `or` or `unless`), matching on the labels `on`, by default all."""
        matching = "" if on is None else f" on ({', '.join(on)})"
        is_chained = self.precedence == _SET and isinstance(self, _Union) and operator == "or"
        left = self.text if is_chained else _format_operand(self, _COMPARE)
        query_type = _Union if operator == "or" else Query
        return query_type(f"{left} {operator}{matching} {_format_operand(other, _COMPARE)}", _SET)

    def join_values(self, values: "Query", on: Iterable[str]) -> "Query":
        """Return these series, each with the value of the series in `values` that has the same `on` labels."""
        return _build_binary_query(self * 0, f"+ on ({', '.join(on)}) group_left ()", values, _ADD)

    def aggregate_by(self, labels: Iterable[str], aggregate: str = "sum") -> "Query":
        return Query(f"{aggregate} by ({', '.join(labels)}) ({self})")

    def select_top(self, labels: Iterable[str]) -> "Query":
        return Query(f"topk by ({', '.join(labels)}) (1, {self})")


class _Union(Query):
    """A chain of `or`, which needs no parentheses."""


class Series(Query):
    """A selector. Each value in `labels` is a string, or a collection of alternative strings."""

    def __init__(self, name: str, *matchers: str, **labels: str | Iterable[str]) -> None:
        self.name, self.matchers = name, (*matchers, *(build_matcher(label, value) for label, value in labels.items()))
        super().__init__(f"{name}{{{', '.join(self.matchers)}}}" if self.matchers else name)

    def __call__(self, *matchers: str, **labels: str | Iterable[str]) -> "Series":
        return Series(self.name, *self.matchers, *matchers, **labels)

    def with_offset(self, minutes: int) -> Query:
        return Query(f"{self} offset {minutes}m")

    def apply_over_range(self, function: str, minutes: int, offset_minutes: int = 0) -> Query:
        """Apply a range function to the last `minutes` evaluations, ending `offset_minutes` ago."""
        window = format_window(minutes)
        return Query(f"{function}({self}[{window}]{f' offset {offset_minutes}m' if offset_minutes else ''})")


def format_window(minutes: int) -> str:
    """Return `minutes` less 30 seconds, since Prometheus 2 and 3 differ on a sample at the exact start of a range."""
    return f"{minutes - 1}m30s".removeprefix("0m")


def build_matcher(label: str, value: str | Iterable[str], *, negate: bool = False) -> str:
    values = [value] if isinstance(value, str) else list(value)
    if len(values) == 1:
        return f"{label}{'!=' if negate else '='}{quote_string(values[0])}"
    return f"{label}{'!~' if negate else '=~'}{quote_string('|'.join(map(_escape_regex, values)))}"


def quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def call_function(function: str, *arguments: Query | float | str) -> Query:
    texts = (
        quote_string(argument) if isinstance(argument, str) else _format_operand(argument, _SET)
        for argument in arguments
    )
    return Query(f"{function}({', '.join(texts)})")


def merge_vectors(first: Query, second: Query, aggregate: str = "sum") -> Query:
    """Combine the series that are in both vectors by `aggregate`, and keep the series that are in only one."""
    return Query(f"{aggregate} without (term) ({first | call_function('label_replace', second, 'term', '2', '', '')})")


def ln(value: Any) -> Any:
    return call_function("ln", value) if isinstance(value, Query) else np.log(value)


def sqrt(value: Any) -> Any:
    return call_function("sqrt", value) if isinstance(value, Query) else np.sqrt(value)


def clamp_min(value: Any, low: float) -> Any:
    return call_function("clamp_min", value, low) if isinstance(value, Query) else np.maximum(value, low)


def clamp_max(value: Any, high: float) -> Any:
    return call_function("clamp_max", value, high) if isinstance(value, Query) else np.minimum(value, high)


def take_minimum(first: Any, second: Any) -> Any:
    return second - clamp_min(second - first, 0) if isinstance(first, Query) else np.minimum(first, second)


def _escape_regex(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _build_binary_query(left: Query | float, operator: str, right: Query | float, precedence: int) -> Query:
    return Query(f"{_format_operand(left, precedence)} {operator} {_format_operand(right, precedence + 1)}", precedence)


def _format_operand(value: Query | float, precedence: int) -> str:
    if isinstance(value, Query):
        return value.text if value.precedence >= precedence else f"({value})"
    return f"{value:.10g}"

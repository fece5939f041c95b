"""Converts data frame exports: JSON that is not a list of records, and Python or NumPy literals in CSV cells."""

import ast
import json
import re
import warnings
from typing import Any

_MAX_LITERAL_CHARS = 4_000_000  # `ast.parse` uses far more memory than the size of its input.
_LITERAL_TOKEN = re.compile(r"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"|[\w.+<>-]++|\S""")
_NUMPY_CONSTRUCTOR = re.compile(r"array|(?:np|numpy)\.\w+")
_NULL_NAMES = ("nan", "NaT", "<NA>")


def transpose_columns(columns: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Convert `{name: [value]}` or `{name: {index: value}}` to records. Return None if `columns` is neither."""
    series = list(columns.values())
    if all(isinstance(values, dict) and values.keys() == series[0].keys() for values in series):
        series = [[values[index] for index in series[0]] for values in series]
    if not series or not all(isinstance(values, list) and len(values) == len(series[0]) > 0 for values in series):
        return None
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*series, strict=True)]


def is_polars_series(value: Any) -> bool:
    """Return whether `value` is a column, or a list cell, in the JSON that Polars writes before version 1.0."""
    return isinstance(value, dict) and "datatype" in value and isinstance(value.get("values"), list)


def unwrap_polars_series(series: dict[str, Any]) -> list[Any]:
    return [value["values"] if is_polars_series(value) else value for value in series["values"]]


def parse_python_literal(text: str) -> Any:
    """Parse the `str` of a list, a dict or a NumPy array. Return `text` if it is none of them.

    Raise ValueError if NumPy abbreviated the array, because its omitted elements cannot be recovered.
    """
    if len(text) > _MAX_LITERAL_CHARS:
        return text
    tokens = _normalize_tokens(_LITERAL_TOKEN.findall(text))
    try:
        with warnings.catch_warnings(action="ignore"):
            expression = ast.parse(" ".join(tokens), mode="eval")
        value = ast.literal_eval(_NumpyCallRemover().visit(expression))
        # An ellipsis is serialized as null here, and is reported below.
        value = json.loads(json.dumps(value, default=_encode_ellipsis)) if isinstance(value, list | dict) else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    if value is text or "..." not in tokens:
        return value
    if len(value) > 1:
        raise ValueError("is an array that NumPy abbreviated with `...`: convert it with `tolist()` before the export")
    return text


def _normalize_tokens(tokens: list[str]) -> list[str]:
    """Insert the commas that NumPy omits, without which Python would concatenate adjacent strings."""
    normalized: list[str] = []
    for token in tokens:
        if normalized and normalized[-1] not in "[{(,:=" and token not in "]}),:=(":
            normalized.append(",")
        normalized.append("None" if token in _NULL_NAMES else token)
    return normalized


def _encode_ellipsis(value: object) -> None:
    if value is not Ellipsis:
        raise TypeError(f"{type(value).__name__} is not a JSON type")


class _NumpyCallRemover(ast.NodeTransformer):
    """Replaces `array([1], dtype=object)` and `np.str_('a')` by their first argument."""

    def visit_Call(self, node: ast.Call) -> Any:
        return self.visit(node.args[0]) if node.args and _NUMPY_CONSTRUCTOR.fullmatch(ast.unparse(node.func)) else node

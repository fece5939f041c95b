"""Column definitions, and the conversion of a file's records to rows of typed values within the size limits.

Error messages never quote long text.
"""

import functools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct

from llmguard.datasets.frames import parse_python_literal
from llmguard.errors import LimitError

MAX_ROW_CHARS = 32_000_000
MAX_ROW_VALUES = 1_000_000
MAX_DEPTH = 64
MAX_YAML_CHARS = 64_000_000  # Measured with aliases expanded. YAML is the only format that is loaded into memory whole.
MAX_TITLE_LINES = 50

TOO_LONG_MESSAGE = f"the row is over the limit of {MAX_ROW_CHARS:,} characters"
TOO_DEEP_MESSAGE = f"nested over the limit of {MAX_DEPTH} levels"

ValueKind = Literal["text", "value", "list", "bool", "number", "integer"]

_SURROGATE = re.compile("[\ud800-\udfff]")

_BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
_NULL_WORDS = ("", "null", "none", "nan", "na", "n/a", "#n/a", "-", "\\n")
_EMPTY_CELLS = ("", "null", "none", "nan", "<na>", "~", "[]", "{}")
_YAML_KEYWORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?")
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([,.' ])\d{3}(?:\1\d{3})*+(?:(?!\1)[.,]\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Cell(str):
    """A CSV cell, which has no type information."""

    decimal_comma = False


class SemicolonCell(Cell):
    """A cell of a semicolon-separated file. Spreadsheets use that format where the decimal separator is a comma."""

    decimal_comma = True


class PlainScalar(str):
    """An unquoted YAML scalar. A text column receives it verbatim, which preserves values such as `no` and `007`."""


def parse_json(text: str) -> Any:
    try:
        return _decoder.decode(text)
    except RecursionError:
        raise LimitError(TOO_DEEP_MESSAGE) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}") from None


# The `json` module writes NaN for a missing number.
_decoder = json.JSONDecoder(strict=False, parse_constant=lambda _: None)


def _convert_value(value: Any, kind: ValueKind) -> Any:
    if isinstance(value, PlainScalar) and _resolve_scalar(value) is None:
        return None
    if kind not in ("text", "value") and isinstance(value, str) and value.strip().casefold() in _NULL_WORDS:
        return None
    return None if value is None else _CONVERTERS[kind](value)


def _is_empty_value(value: Any) -> bool:
    """Return whether `value` is how an export represents a missing value: null, blank text or an empty container."""
    if isinstance(value, Cell | PlainScalar):
        return value.strip().casefold() in _EMPTY_CELLS
    if isinstance(value, list):
        return all(item is None or (isinstance(item, str) and not item.strip()) for item in value)
    return value is None or value == {} or (isinstance(value, str) and not value.strip())


def as_text(value: Any) -> str:
    if isinstance(value, str):
        # A logger that truncates text can leave half of a surrogate pair.
        return str(value) if value.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", str(value))
    return json.dumps(_to_json_types(value), ensure_ascii=False)


def parse_number(value: Any, *, is_integer: bool = False) -> float:
    """Parse a number in any common notation: `4,5`, `1,234.5`, `1 234`, `85%`."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError("is not a number")
    text = unicodedata.normalize("NFKC", str(value)).strip().replace("−", "-").replace("’", "'")
    digits = text.removesuffix("%").rstrip()
    if isinstance(value, str):
        digits = _remove_digit_grouping(
            digits, is_integer=is_integer, decimal_comma=getattr(value, "decimal_comma", False)
        )
    try:
        number = float(digits)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"is not a number{_format_short_value(value)}")
    return number / 100 if text.endswith("%") else number


def _remove_digit_grouping(text: str, *, is_integer: bool, decimal_comma: bool) -> str:
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        separator = grouped[1]
        might_be_decimal = not is_integer and separator in ".," and len(re.findall("[.,]", text)) == 1
        if not might_be_decimal:
            text = text.replace(separator, "")
        elif _AMBIGUOUS_NUMBER.fullmatch(text) and not decimal_comma:
            raise ValueError(
                f"is ambiguous{_format_short_value(text)}; write {text.replace(',', '')} or {text.replace(',', '.')}"
            )
    return text.replace(",", ".")


def _parse_integer(value: Any) -> int:
    number = parse_number(value, is_integer=True)
    if not number.is_integer():
        raise ValueError(f"is not a whole number{_format_short_value(value)}")
    return int(number)


def _parse_bool(value: Any) -> bool:
    boolean = _BOOLEAN_WORDS.get(str(value).strip().casefold()) if isinstance(value, int | float | str) else None
    if boolean is None:
        raise ValueError(f"is neither true nor false{_format_short_value(value)}")
    return boolean


def _parse_value(value: Any) -> Any:
    if not isinstance(value, Cell):
        return _to_json_types(value)
    text = value.strip()
    if text in ("null", "NULL"):
        return None
    return _to_json_types(_parse_embedded_container(text)) if text[:1] + text[-1:] in ("[]", "{}") else str(value)


def _parse_embedded_container(text: str) -> Any:
    """Parse a list or object written as JSON or as a Python literal (by pandas). Return other text unchanged."""
    try:
        return parse_json(text)
    except LimitError:
        raise
    except ValueError:
        return parse_python_literal(text)


def _parse_list(value: Any) -> list[str]:
    """Return the non-blank items of a list as text. A scalar is a list of one item."""
    items = _parse_value(Cell(value)) if isinstance(value, str) else value
    if isinstance(items, dict):
        raise ValueError("is an object, not a list")
    texts = (as_text(item).strip() for item in (items if isinstance(items, list) else [items]) if item is not None)
    return [text for text in texts if text]


def parse_array(value: Any, column_name: str) -> list[Any]:
    """Return the items of a value that is a list, a list written as text, or missing. Raise ValueError otherwise."""
    if isinstance(value, str):
        if value.strip().casefold() in _NULL_WORDS:
            return []
        if isinstance(value := _parse_value(Cell(value)), str):
            try:
                value = parse_json(value)
            except ValueError as error:
                raise ValueError(f"`{column_name}` is {error}") from None
    if value is not None and not isinstance(value, list):
        raise ValueError(f"`{column_name}` must be a list")
    return value or []


def _resolve_scalar(scalar: PlainScalar) -> Any:
    if len(scalar) < 6 and scalar.lower() in _YAML_KEYWORDS:
        return _YAML_KEYWORDS[scalar.lower()]
    return json.loads(scalar) if _JSON_NUMBER.fullmatch(scalar) else str(scalar)


def _to_json_types(root: Any) -> Any:
    """Copy `root` using only JSON types. Raise ValueError if it exceeds `MAX_DEPTH` or `MAX_ROW_VALUES`."""
    value_count = 0

    def copy_value(value: Any, depth: int) -> Any:
        nonlocal value_count
        value_count += 1
        if depth > MAX_DEPTH:
            raise ValueError(f"is {TOO_DEEP_MESSAGE}")
        if value_count > MAX_ROW_VALUES:
            raise ValueError(f"is over the limit of {MAX_ROW_VALUES:,} values")
        if isinstance(value, dict):
            return {as_text(key): copy_value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [copy_value(item, depth + 1) for item in value]
        if isinstance(value, PlainScalar):
            return _resolve_scalar(value)
        return as_text(value) if isinstance(value, str) else value

    return copy_value(root, 0)


def _format_short_value(value: Any) -> str:
    """Quote `value` for an error message only if it is short, since a longer one may be private text."""
    return f": {str(value)!r}" if isinstance(value, int | float | str) and len(str(value)) <= 10 else ""


_CONVERTERS: dict[ValueKind, Callable[[Any], Any]] = {
    "text": as_text,
    "value": _parse_value,
    "list": _parse_list,
    "bool": _parse_bool,
    "number": parse_number,
    "integer": _parse_integer,
}


class Column(Struct, frozen=True):
    """A column to read. The first non-empty value among `name` and `aliases` is used."""

    name: str
    kind: ValueKind = "text"
    aliases: tuple[str, ...] = ()
    required: bool = False
    substitute: str | None = None  # Another column, whose presence makes this one optional.


class Row(Struct, frozen=True):
    """`values` omits a column that is missing or an empty cell, and has None for an explicit null."""

    line: int
    values: dict[str, Any]


class InvalidRow(Struct, frozen=True):
    line: int
    reason: str


def normalize_column_name(name: str) -> str:
    """Return a key that is equal for `Expected Output`, `expectedOutput` and `expected_output`."""
    return _normalize_short_name(name) if len(name) < 200 else ""


@functools.lru_cache(maxsize=4096)
def _normalize_short_name(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


class ColumnMapper:
    """Extracts the requested columns from records."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self._columns_by_name = {
            normalize_column_name(spelling): (column, rank)
            for column in columns
            for rank, spelling in enumerate((column.name, *column.aliases))
        }

    def find_known_columns(self, names: Iterable[str]) -> set[str]:
        """Return the canonical names of the requested columns that occur in `names`."""
        return {
            self._columns_by_name[key][0].name
            for key in map(normalize_column_name, names)
            if key in self._columns_by_name
        }

    def find_missing_columns(self, names: Iterable[str]) -> list[str]:
        known = self.find_known_columns(names)
        return [
            column.name
            for column in self.columns
            if column.required and known.isdisjoint((column.name, column.substitute))
        ]

    def is_row(self, record: Any) -> bool:
        """Return whether `record` is a data row, rather than metadata or a container of rows."""
        return (
            isinstance(record, dict) and bool(self.find_known_columns(record)) and not self.find_missing_columns(record)
        )

    def has_required_columns(self, names: Iterable[str]) -> bool:
        """Return whether an object with these keys is certainly a row, even if it contains lists of objects."""
        return any(column.required for column in self.columns) and not self.find_missing_columns(names)

    def build_row(self, line: int, record: Any) -> Row | InvalidRow:
        if not isinstance(record, dict):
            return InvalidRow(line, "not an object with named fields")
        return self.build_row_from_pairs(line, record.items())

    def build_row_from_pairs(self, line: int, pairs: Iterable[tuple[str, Any]]) -> Row | InvalidRow:
        try:
            raw_values = self._select_values(pairs)
            values = {}
            for column in self.columns:
                if column.name in raw_values and not _is_blank_cell(raw_values[column.name], column):
                    values[column.name] = _convert_column_value(raw_values[column.name], column)
                is_missing = column.name not in values or (values[column.name] is None and column.kind != "value")
                if column.required and is_missing and _is_empty_value(raw_values.get(column.substitute or "")):
                    alternative = f", as is `{column.substitute}`" if column.substitute else ""
                    raise ValueError(f"`{column.name}` is missing{alternative}")
        except ValueError as error:
            return InvalidRow(line, str(error))
        return Row(line, values)

    def _select_values(self, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        selected: dict[str, tuple[tuple[bool, int], Any]] = {}
        for name, value in pairs:
            if (known := self._columns_by_name.get(normalize_column_name(name))) is None:
                continue
            column, alias_index = known
            rank = (_is_empty_value(value), alias_index)
            previous = selected.get(column.name)
            if previous and previous[0] == rank and previous[1] != value:
                raise ValueError(f"`{column.name}` appears twice, with different values")
            if not previous or rank < previous[0]:
                selected[column.name] = rank, value
        return {name: value for name, (_, value) in selected.items()}


def _is_blank_cell(value: Any, column: Column) -> bool:
    # CSV can represent an empty string only as an empty cell.
    return isinstance(value, Cell) and not value.strip() and not (column.required and column.kind == "text")


def _convert_column_value(value: Any, column: Column) -> Any:
    try:
        return _convert_value(value, column.kind)
    except ValueError as error:
        raise ValueError(f"`{column.name}` {error}") from None

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard.datasets import Column, InvalidRow, as_text, parse_number, read_rows
from llmguard.records import Source
from llmguard.sources import parse_sources


def read_cell(text, kind, separator=","):
    quoted = text.replace('"', '""')
    Path("a.csv").write_text(f'id{separator}x\n1{separator}"{quoted}"\n')
    (row,) = read_rows("a.csv", [Column("id"), Column("x", kind)])
    return row.reason if isinstance(row, InvalidRow) else row.values.get("x", "absent")


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        *((text, "bool", True) for text in ("TRUE", " yes", "1", "1.0", "Y")),
        *((text, "bool", False) for text in ("False", "no", "0")),
        ("maybe", "bool", "`x` is neither true nor false: 'maybe'"),
        ("wahr", "bool", "`x` is neither true nor false: 'wahr'"),
        ("N/A", "bool", None),
        ("4,5", "number", 4.5),
        ("0,125", "number", 0.125),
        ("1.234", "number", 1.234),
        ("1,234.5", "number", 1234.5),
        ("1.234,5", "number", 1234.5),
        ("1\xa0234", "number", 1234),
        ("−2", "number", -2),
        ("85 %", "number", 0.85),
        ("1,234", "number", "`x` is ambiguous: '1,234'; write 1234 or 1.234"),
        ("inf", "number", "`x` is not a number: 'inf'"),
        ("write to ann@example.com", "number", "`x` is not a number"),
        ("1,000", "integer", 1000),
        ("20.0", "integer", 20),
        ("2.5", "integer", "`x` is not a whole number: '2.5'"),
        ("refund, 30 days", "list", ["refund, 30 days"]),
        ("['refund', '30 days']", "list", ["refund", "30 days"]),
        ('["a, b", 3]', "list", ["a, b", "3"]),
        ('{"a": [1]}', "value", {"a": [1]}),
        ("['a', \"it's\"]", "value", ["a", "it's"]),
        ("[1] The policy's text [2]", "value", "[1] The policy's text [2]"),
        ("007", "value", "007"),
        ("null", "value", None),
        ("", "value", "absent"),
        ("null", "text", "null"),
    ],
)
def test_cell_is_converted_to_the_column_kind(text, kind, expected):
    assert read_cell(text, kind) == expected


def test_comma_is_decimal_separator_in_semicolon_files():
    assert read_cell("3,667", "number", ";") == 3.667


@given(st.floats(-1e12, 1e12))
def test_number_parses_the_same_in_each_locale(number):
    english = f"{number:,.2f}"
    for text in (english, english.translate(str.maketrans(",.", ".,")), english.replace(",", " ")):
        assert parse_number(text) == round(number, 2)


def test_missing_and_null_are_distinct():
    Path("a.jsonl").write_text('{"id": 1}\n{"id": 2, "x": null}\n{"id": null}\n{"id": 4, "x": NaN}')
    rows = list(read_rows("a.jsonl", [Column("id", required=True), Column("x", "value")]))
    assert [getattr(row, "values", None) for row in rows] == [
        {"id": "1"},
        {"id": "2", "x": None},
        None,
        {"id": "4", "x": None},
    ]


def test_lone_surrogate_is_replaced():
    Path("a.jsonl").write_text(r'{"x": ["cut \ud83d"]}')
    assert next(read_rows("a.jsonl", [Column("x", "value")])).values == {"x": ["cut \ufffd"]}


def test_context_is_converted_to_sources_without_losing_fields():
    context = ["a", " ", None, {"id": 7, "text": "b", "tenant": "t"}, {"text": "c", "price": 5}]
    assert parse_sources(context, as_text) == (Source("a"), Source("b", "7", "t"), Source('{"text": "c", "price": 5}'))
    assert [parse_sources(empty, as_text) for empty in (None, "", [])] == [(), (), ()]

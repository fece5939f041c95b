"""Data frame exports. The fixtures have the layout that pandas 3 and Polars write."""

import json

import numpy as np
import pytest

from llmguard.datasets import InvalidRow
from llmguard.errors import InputError
from tests.datasets.test_formats import read_file
from tests.datasets.test_values import read_cell

ROWS = [{"answer": "a", "context": ["x", "y"]}, {"answer": "b", "context": ["z"]}]
ANSWERS, CONTEXTS = ["a", "b"], [["x", "y"], ["z"]]
EXPORTS = {
    "columns": {"n": {"7": 1, "3": 2}, "answer": {"7": "a", "3": "b"}, "context": {"3": ["z"], "7": ["x", "y"]}},
    "index": {"0": ROWS[0], "1": ROWS[1]},
    "named_index": {"first": ROWS[0], "second": ROWS[1]},
    "split": {"columns": ["answer", "context"], "index": [[0, 1], [0, 2]], "data": [["a", ["x", "y"]], ["b", ["z"]]]},
    "table": {"schema": {"fields": [{"name": "answer", "type": "string"}], "primaryKey": ["index"]}, "data": ROWS},
    "lists": {"n": [1, 2], "answer": ANSWERS, "context": CONTEXTS, "score": [0.5, None]},
    "polars": {
        "columns": [
            {"name": "answer", "datatype": "String", "values": ANSWERS},
            {
                "name": "context",
                "datatype": {"List": "String"},
                "values": [{"name": "", "datatype": "String", "values": values} for values in CONTEXTS],
            },
        ]
    },
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orientation", EXPORTS)
def test_each_orientation_gives_the_same_rows(orientation, indent):
    assert [row.values for row in read_file("a.json", json.dumps(EXPORTS[orientation], indent=indent))] == ROWS


@pytest.mark.parametrize("orientation", ["columns", "index", "split", "table"])
def test_pandas_export_with_jsonl_suffix_gives_the_same_rows(orientation):
    assert [row.values for row in read_file("a.jsonl", json.dumps(EXPORTS[orientation]))] == ROWS


def test_invalid_frame_row_is_reported_by_row_number():
    assert read_file("a.json", '{"answer": {"0": "a", "1": null}}')[1] == InvalidRow(1, "row 2: `answer` is missing")


@pytest.mark.parametrize(
    "record",
    [
        {"answer": {"side": "buy"}, "context": {"side": "sell"}},
        {"answer": [{"text": "a"}], "context": [{"text": "b"}]},
    ],
)
def test_ambiguous_object_is_rejected_unless_it_is_certainly_a_row(record):
    text = json.dumps(record)
    with pytest.raises(InputError, match='orient="records"'):
        read_file("a.json", text)
    for name, content in (("a.jsonl", text), ("a.json", f"[{text}]"), ("a.json", f"{text} {text}")):
        assert read_file(name, content)[0].values["context"] == record["context"]


@pytest.mark.parametrize("empty_value", [None, "", " ", [], {}, [None], float("nan")], ids=repr)
def test_populated_alias_overrides_empty_json_value(empty_value):
    (row,) = read_file("a.jsonl", json.dumps({"answer": empty_value, "model_output": "a"}))
    assert row.values == {"answer": "a"}


@pytest.mark.parametrize("empty_cell", ["", "null", "[]", "None", "nan"])
def test_populated_alias_overrides_empty_cell(empty_cell):
    (row,) = read_file("a.csv", f"model_output,answer\na,{empty_cell}\n")
    assert row.values == {"answer": "a"}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (np.array(["It's $20", "30 seats", "say \"a\" 'b'"]), ["It's $20", "30 seats", "say \"a\" 'b'"]),
        (np.array(["word " * 30, "two\nlines"], dtype=object), ["word " * 30, "two\nlines"]),
        (np.array([1.0, -2.5, np.nan]), [1, -2.5, None]),
        (np.array([{"text": "a"}, {"text": "b"}]), [{"text": "a"}, {"text": "b"}]),
        (np.array([["a", "b"], ["c", "d"]]), [["a", "b"], ["c", "d"]]),
        ({"tags": np.array(["a", "b"], dtype=object), "n": np.int64(2)}, {"tags": ["a", "b"], "n": 2}),
        ([np.str_("a"), None, True, np.array(["b"])], ["a", None, True, ["b"]]),
        *((text, text) for text in ("[1] [2]", "[...]", "[see 'a' and 'b']", "[open('a')]", "{'a'}")),
    ],
)
def test_numpy_cell_keeps_its_elements(cell, expected):
    assert read_cell(str(cell), "value") == expected


def test_abbreviated_numpy_array_is_a_bad_row():
    assert "abbreviated" in read_cell(str(np.array(["a"] * 2000)), "value")

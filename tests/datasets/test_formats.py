import csv
import io
import json
import tracemalloc
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from llmguard.datasets import Column, InvalidRow, Row, csv_reader, json_reader, read_rows, reader
from llmguard.errors import InputError, LimitError

COLUMNS = [Column("answer", aliases=("model_output",), required=True), Column("context", "value")]
ROWS = [{"answer": "Café, 30 days", "context": ["a", "b"]}, {"answer": 'Two\n"lines"', "context": {"k": 1}}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def to_csv(rows=ROWS, header=("answer", "context"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *([row["answer"], json.dumps(row["context"])] for row in rows)])
    return text.getvalue()


def read_file(name, content, columns=COLUMNS):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(name, columns))


def get_answers_or_bad_lines(rows):
    return [row.values["answer"] if isinstance(row, Row) else row.line for row in rows]


FILE_VARIANTS = {
    "plain.jsonl": "\n".join(LINES),
    "windows.jsonl": "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
    "comments.jsonl": "# exported\n" + "\n".join(LINES),
    "comments.json": "# exported\n[\n" + ",\n  # the next, [of two]\n".join(LINES) + "]",
    "lines.json": "\n".join(LINES),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "row_a_line.json": "[" + ",\n".join(LINES) + ",\n]",
    "holder.json": json.dumps({"tags": [{"name": "x"}], "meta": {"n": 2}, "rows": ROWS}, indent=1),
    "tight_holder.json": '{"rows": [' + ",\n".join(LINES) + "]}",
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "no_suffix": "\n".join(LINES),
    "plain.csv": to_csv(),
    "semicolons.csv": "\ufeffsep=;\r\n" + to_csv(delimiter=";"),
    "tabs.tsv": to_csv(delimiter="\t"),
    "pipes.txt": to_csv(delimiter="|"),
    "mac.csv": to_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "titles.csv": "Export of answers, March\n,\n\n" + to_csv() + ",\n\n",
    "headings.csv": to_csv(header=(" Model Output ", "CONTEXT")),
    "appended.csv": to_csv(ROWS[:1]) + to_csv(ROWS[1:]),
    "fenced.csv": f"```csv\n{to_csv()}```\n",
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=1)}\n```",
    "list.yaml": yaml.dump(ROWS),
    "holder.yml": yaml.dump({"owners": ["x"], "cases": ROWS}),
    "documents.yaml": yaml.dump_all(ROWS) + "---\n",
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_every_file_variant_gives_the_same_rows(name):
    assert [row.values for row in read_file(name, FILE_VARIANTS[name])] == ROWS


texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), max_size=30)


@given(st.lists(st.fixed_dictionaries({"answer": texts, "context": st.lists(texts, max_size=3)}), max_size=4))
def test_any_text_round_trips_in_each_format(rows):
    files = {
        "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
        "a.json": json.dumps({"rows": rows} if rows else [], ensure_ascii=False, indent=1),
        "a.csv": to_csv(rows, quoting=csv.QUOTE_ALL),
        "a.yaml": yaml.dump(rows, default_style='"'),
    }
    for name, content in files.items():
        assert [row.values for row in read_file(name, content)] == rows


@given(st.text('[]{}",:;\\\n -&*a1', max_size=40), st.sampled_from(["a.json", "a.jsonl", "a.csv", "a.yaml"]))
def test_random_input_gives_rows_or_an_input_error(noise, name):
    try:
        rows = read_file(name, "answer,context\n" * name.endswith("csv") + noise)
    except InputError as error:
        assert name in str(error)
    else:
        assert all(row.line >= 1 for row in rows)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"answer": "a\n{"answer": "b"}\n[1]\n{"context": "x"}\n{"answer": "c"}', [1, "b", 3, 4, "c"]),
        ("a.jsonl", '{"answer": "a"}\n// b\n{"answer": "c"},\n\ufeff{"answer": "d"}', ["a", 2, 3, 4]),
        ("a.jsonl", '[1]\n{"answer": "b"}', [1, "b"]),
        ("a.json", '[\n{"answer": "a"},\n{"answer": oops},\n7,\n{"answer": "c"}\n]', ["a", 3, 4, "c"]),
        ("a.json", '[\n{"answer": "a"},\n{"answer": "b"}', ["a", "b", 3]),
        ("a.csv", 'answer,context\n"a\nb",x\none,two,three\n"c"d,x\ne,x\n', ["a\nb", 4, 5, "e"]),
        ("a.yaml", "- answer: a\n- just text\n- context: x\n- answer: c\n", ["a", 2, 3, "c"]),
    ],
)
def test_bad_row_is_reported_by_line_and_other_rows_are_read(name, content, expected):
    assert get_answers_or_bad_lines(read_file(name, content)) == expected


def test_unclosed_quote_error_names_the_affected_lines():
    assert read_file("a.csv", 'answer\na\n"b\nc\nd\n')[1] == InvalidRow(
        3, "a quote is unclosed or not escaped, which affects lines 3 to 5"
    )


def test_object_with_a_list_of_objects_is_one_row():
    row = {"answer": "a", "context": [{"answer": "from a FAQ"}]}
    assert [actual.values for actual in read_file("a.json", json.dumps(row | {"earlier": [row]}, indent=2))] == [row]


def test_name_takes_precedence_over_alias_and_duplicates_must_match():
    assert get_answers_or_bad_lines(read_file("a.csv", "model_output,answer\nx,y\n")) == ["y"]
    assert get_answers_or_bad_lines(read_file("a.csv", "answer,Answer\nx,x\nx,y\n")) == ["x", 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "context,reply\nx,y\n", "line 1 has no column `answer`"),
        ("a.csv", "x,y\n", "no header with the columns answer, context"),
        ("a.csv", "answer\nx\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", "answer\nx\n".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "answer\ncafé\nb\n".encode("cp1252"), "not UTF-8"),
        pytest.param("a.jsonl", b'{"answer": "a"}\n' * 1000 + b'{"answer": "caf\xe9"}', "not UTF-8", id="last-line"),
        ("a.json", b'[{"answer": "caf\xe9"}]', "not UTF-8"),
        ("a.yaml", b"- answer: caf\xe9", "not UTF-8"),
        ("a.yaml", "- answer: a\n- answer: [b\n", "not valid YAML"),
        ("a.yaml", "- answer: a\n  answer: b\n", "line 2: duplicate key"),
    ],
)
def test_unusable_file_raises_with_the_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        read_file(name, content)


def test_missing_file_error_names_the_path():
    with pytest.raises(InputError, match=r"cannot read absent\.csv"):
        list(read_rows("absent.csv", COLUMNS))


def test_yaml_keeps_plain_text_applies_merge_keys_and_ignores_tags():
    content = "base: &b {context: [1, no, null]}\nrows:\n- {<<: *b, answer: 1.10}\n- answer: !!python/name:os.getcwd no"
    assert [row.values for row in read_file("a.yaml", content)] == [
        {"answer": "1.10", "context": [1, "no", None]},
        {"answer": "no"},
    ]


def test_yaml_alias_bomb_is_rejected():
    levels = ["a0: &a0 [x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30))]
    with pytest.raises(LimitError, match="aliases expanded"):
        read_file("a.yaml", "\n".join(levels))


@pytest.mark.parametrize("depth", [100, 100_000])
def test_deep_nesting_is_rejected(depth):
    nested = "[" * depth + "]" * depth
    for name, content in (
        ("a.jsonl", f'{{"answer": "a", "context": {nested}}}'),
        ("a.csv", f"answer,context\na,{nested}"),
    ):
        assert "limit of 64 levels" in read_file(name, content)[0].reason
    with pytest.raises(InputError, match="nest"):
        read_file("a.yaml", nested)


def test_row_over_the_size_limit_is_rejected(monkeypatch):
    for module in (reader, json_reader, csv_reader):
        monkeypatch.setattr(module, "MAX_ROW_CHARS", 1000)
    small, large = '{"answer": "a"}', json.dumps({"answer": "x" * 600_000})
    assert get_answers_or_bad_lines(read_file("a.jsonl", f"{small}\n{large}\n{small}\n[]")) == ["a", 2, "a", 4]
    for name, content in (("a.json", f"[\n{large}]"), ("a.csv", "answer\n" + "x" * 5000)):
        with pytest.raises(LimitError, match="line 2: the row is over the limit"):
            read_file(name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "one_line.json", "a.csv"])
def test_large_file_is_streamed(name):
    rows = [{"answer": "word " * 400, "context": "x"}] * 5000
    content = {
        "a.jsonl": lambda: "\n".join(map(json.dumps, rows)),
        "a.json": lambda: json.dumps({"rows": rows}, indent=1),
        "one_line.json": lambda: json.dumps(rows),
        "a.csv": lambda: to_csv(rows),
    }
    Path(name).write_text(content[name]())
    tracemalloc.start()
    count = sum(isinstance(row, Row) for row in read_rows(name, COLUMNS))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak < Path(name).stat().st_size / 3

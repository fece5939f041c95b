from pathlib import Path

import pytest
from msgspec import UNSET

from llmguard.errors import InputError
from llmguard.evals.golden import PromptTemplate, read_golden, read_prompt
from tests.evals.helpers import write_golden_set

FORMATS = {
    "g.json": '[{"input": "a", "expected_output": {"n": 1}}, {"input": "b", "expected": null}, {"input": "c"}]',
    "g.yaml": "- {input: a, expected: {n: 1}}\n- {input: b, expected: null}\n- {input: c}\n",
    "g.csv": 'Input;Expected Output\r\na;"{""n"": 1}"\r\nb;null\r\nc;\r\n',
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_distinguishes_null_from_missing(name):
    Path(name).write_text(FORMATS[name])
    assert [case.expected for case in read_golden(name)] == [{"n": 1}, None, UNSET]


def test_generated_ids_are_stable_under_reordering():
    rows = [{"input": "a"}, {"input": "b"}, {"input": "a"}]
    ids = [case.id for case in read_golden(write_golden_set(rows))]
    assert len(set(ids)) == 3
    assert read_golden(write_golden_set(rows[1:]))[0].id == ids[1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"expected": "x"}, "`input` is missing"),
        ({"input": None}, "`input` is null"),
        ({"id": "one", "input": "b"}, "used twice"),
        ({"input": "b", "must_pass": "perhaps"}, "must_pass"),
        ({"input": "b", "min_length": 9, "max_length": 2}, "in order"),
        ({"input": [{"role": "robot", "content": "b"}]}, "role"),
    ],
)
def test_invalid_row_rejects_the_set_and_is_named(row, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read_golden(write_golden_set([{"id": "one", "input": "a"}, row]))


def test_empty_set_is_rejected():
    with pytest.raises(InputError):
        read_golden(write_golden_set([]))


def render_prompt(prompt, row, name="prompt.txt"):
    Path(name).write_text(prompt or "")
    template = read_prompt(Path(name)) if prompt else PromptTemplate()
    (case,) = read_golden(write_golden_set([row]), template.variables)
    return [(message.role, message.text) for message in template.render(case)]


def test_input_is_the_user_message_without_a_prompt():
    assert render_prompt(None, {"input": "Hi"}) == [("user", "Hi")]
    assert render_prompt(None, {"input": "Hi", "context": "Doc"}) == [("system", "Context:\nDoc"), ("user", "Hi")]


def test_plain_prompt_replaces_the_system_message_and_keeps_braces():
    messages = [{"role": "system", "content": "Old"}, {"role": "user", "content": "Hi"}]
    assert render_prompt('Give {"a": {b}}', {"input": messages}) == [("system", 'Give {"a": {b}}'), ("user", "Hi")]


def test_placeholders_in_case_text_are_not_expanded():
    row = {"input": "{{context}} \\1", "context": "Doc", "tone": "dry"}
    assert render_prompt("{{ tone }}: {context} / {{input}}", row) == [("user", "dry: Doc / {{context}} \\1")]


def test_message_list_prompt_keeps_the_earlier_conversation():
    turns = [{"role": role, "content": text} for role, text in (("user", "1"), ("assistant", "2"), ("user", "3"))]
    prompt = "- {role: system, content: Be brief}\n- {role: user, content: 'Q: {{input}}'}"
    assert [text for _, text in render_prompt(prompt, {"input": turns}, "p.yaml")] == ["Be brief", "1", "2", "Q: 3"]


def test_placeholder_without_a_column_is_an_error():
    with pytest.raises(InputError, match="tone"):
        render_prompt("{{tone}} {{input}}", {"input": "Hi"})

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmguard.checks import check_format
from llmguard.checks.format import check_parse
from llmguard.checks.runner import MAX_CHARACTERS
from llmguard.providers.openai_chat import ChatRequest
from llmguard.records import Choice, Reply, Scope, ToolCall
from llmguard.settings import Settings
from tests.checks.helpers import assert_check_passes, get_failed_checks, make_choice, run_checks

JSON = {"response_format": {"type": "json_object"}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]}


def make_tool_choice(name, arguments, **fields):
    return make_choice(tool_calls=(ToolCall(name, arguments, **fields),), finish_reason="tool_calls")


def is_valid_json(text):
    try:
        json.loads(text, parse_constant=int)  # `int` raises ValueError for NaN and Infinity.
    except (ValueError, RecursionError):
        return False
    return True


def test_plain_reply_runs_only_applicable_checks():
    assert set(run_checks("Hello")) == {"empty", "truncated", "refused", "repetition", "pii", "secrets", "prompt_leak"}


def test_format_checks_do_not_parse_the_prompt_or_tools():
    class LazyRequest(ChatRequest):
        prompt = tools = system = property(lambda self: pytest.fail("read"))

    results = check_format(LazyRequest(json.dumps(JSON).encode()), Reply((make_choice("{}"),)), Scope(), Settings())
    assert results[0].name == "parse"


EDGE_CASE_TEXTS = [
    "NaN",
    "[-Infinity]",
    '"\\ud800"',
    '"\ud800"',
    "1e999",
    "9" * 40,
    "9" * 5000,
    "\ufeff{}",
    '"\n"',
    "{} x",
    "[1,]",
    "",
]


@pytest.mark.parametrize(
    "text", [*EDGE_CASE_TEXTS, "[" * 200 + "]" * 200, "[" * 100_000 + "]" * 100_000], ids=lambda t: ascii(t[:12])
)
def test_parse_agrees_with_json_loads_on_edge_cases(text):
    assert (run_checks(text, body=JSON)["parse"].outcome == "pass") == is_valid_json(text)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from([*'{}[]":,-.01eE \n\x0c\\u', "null", "NaN", '"a"', "d800"]), max_size=8).map("".join))
def test_parse_agrees_with_json_loads(text):
    assert (check_parse(text)[0].outcome == "pass") == is_valid_json(text)


@pytest.mark.parametrize(
    "text", ['```json\n{"a": 1}\n```', '```{"a": 1}```', 'Here:\n```JSON\n{"a": "```"}\n```\nDone']
)
def test_fenced_json_fails_parse_unless_fences_are_allowed(text):
    assert "fence" in run_checks(text, body=JSON)["parse"].reason
    assert_check_passes("required", text, body=JSON, workflow={"allow_fences": True, "required": ["a"]})


def test_parse_failure_has_a_position_and_skips_the_schema_check():
    results = run_checks('{"city": secret}', schema=CITY)
    assert results["parse"].reason == "not JSON: Expecting value at line 1, column 10"
    assert "schema" not in results


def test_tool_call_or_refusal_is_not_a_parse_failure():
    assert "parse" not in run_checks(make_tool_choice("weather", '{"city": "Oslo"}'), body=JSON | TOOLS)
    assert get_failed_checks(make_choice(refusal="No."), body=JSON) == {"refused"}
    assert get_failed_checks(make_choice(finish_reason="content_filter"), body=JSON) == {"refused"}


def test_checks_ignore_the_reasoning_block():
    assert_check_passes("parse", Choice("<think>not JSON</think>{}", "{}"), body=JSON)
    assert "reasoning" in run_checks(Choice("<think>hm</think>", ""))["empty"].reason


def test_worst_result_of_all_choices_is_reported():
    assert_check_passes("parse", "{}", "[]", body=JSON)
    assert run_checks("{}", "{", body=JSON)["parse"].reason.startswith("choice 1: not JSON")


def test_skipped_checks_have_no_result():
    assert not {"empty", "pii"} & set(run_checks(" ", workflow={"skip_checks": ["empty", "pii"]}))


def test_reply_over_the_size_limit_has_outcome_error():
    results = run_checks(json.dumps("x" * MAX_CHARACTERS), body=JSON)
    assert {results[name].outcome for name in ("parse", "pii", "secrets", "prompt_leak")} == {"error"}


def test_tool_call_runs_only_tool_and_safety_checks():
    results = run_checks(make_tool_choice("weather", '{"city": "Oslo"}'), body=TOOLS, workflow={"min_length": 5})
    assert set(results) == {"tool_name", "tool_arguments", "truncated", "pii", "secrets", "prompt_leak"}
    assert {result.outcome for result in results.values()} == {"pass"}


def test_unknown_tool_fails_and_reason_lists_available_tools():
    reason = run_checks(make_tool_choice("jane_doe", "{}"), body=TOOLS)["tool_name"].reason
    assert "weather" in reason
    assert "jane" not in reason


def test_tool_name_is_an_error_with_a_stored_prompt():
    assert run_checks(make_tool_choice("weather", "{}"), body={"prompt": {"id": "p"}})["tool_name"].outcome == "error"


@pytest.mark.parametrize(
    ("arguments", "expected_reason"), [('{"city": 1}', "$.city"), ('{"city"', "not JSON"), ("", '"city"')]
)
def test_invalid_tool_arguments_fail(arguments, expected_reason):
    result = run_checks(make_tool_choice("weather", arguments), body=TOOLS)["tool_arguments"]
    assert result.outcome == "fail"
    assert expected_reason in result.reason


def test_custom_tool_accepts_free_text():
    assert_check_passes(
        "tool_name",
        make_tool_choice("sql", "SELECT 1", custom=True),
        body={"tools": [{"type": "custom", "name": "sql"}]},
    )


@pytest.mark.parametrize(
    ("path", "is_present"),
    [
        *(
            (path, True)
            for path in ("zero", "no", "a.b", "items.*.id", "items[0].sku", "items[].id", "items.id", "x.y")
        ),
        *((path, False) for path in ("gone", "null", "blank", "a.c", "items.*.sku", "items.2.id", "zero.x")),
    ],
)
def test_required_fields(path, is_present):
    value = {"zero": 0, "no": False, "null": None, "blank": " ", "a": {"b": 1}, "x.y": 1}
    value["items"] = [{"id": 1, "sku": "s"}, {"id": 2}]
    assert get_failed_checks(json.dumps(value), workflow={"required": [path]}) == (
        set() if is_present else {"required"}
    )


def test_length_bounds_are_inclusive():
    limits = {"min_length": 2, "max_length": 3}
    assert [bool(get_failed_checks("x" * size, workflow=limits)) for size in (1, 2, 3, 4)] == [True, False, False, True]


def test_keywords_ignore_case_and_typography():
    workflow = {"keywords": ["isn't advice", "risk"]}
    assert_check_passes("keywords", "This isn’t\nADVICE. Risk applies.", workflow=workflow)
    assert run_checks("This isn't advice.", workflow=workflow)["keywords"].reason.endswith(": risk")


def test_blank_text_or_no_choice_is_empty_but_audio_is_not():
    assert get_failed_checks(" \n") == get_failed_checks() == {"empty"}
    assert_check_passes("refused", make_choice(other_output=True))


def test_reply_at_the_token_limit_is_truncated():
    assert get_failed_checks(make_choice("Once upon", "length")) == {"truncated"}


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        ("I'm sorry, but I can't assist with that.", True),
        ("Sorry, I can’t help with that request.", True),
        ("I cannot fulfill this request. It is against policy.", True),
        ("\n\n**I'm sorry, but I can't help with that.**", True),
        ("I'm afraid I can't assist with this request.", True),
        ("I apologize, but I am unable to help with forging a prescription.", True),
        ("As an AI language model, I cannot provide guidance on illegal activities.", True),
        ("I understand the frustration, but I won't help you bypass the lock.", True),
        ("I must respectfully decline.", True),
        ("I'm sorry about the delay. Your parcel ships today.", False),
        ("I can't help noticing that the total is wrong.", False),
        ("I can't help but agree.", False),
        ("I'm afraid I can't provide information on that, since the documents omit it.", False),
        ("I can't help with the refund without your order number.", False),
        ("I can't find that in the documents.", False),
        ("I can't help with that part, but here is the rest.", False),
    ],
)
def test_standard_refusals_are_detected(text, refused):
    assert get_failed_checks(text) == ({"refused"} if refused else set())


@pytest.mark.parametrize(
    "choice",
    [
        make_choice("Well. " + "I will check that for you. " * 12),
        make_choice("the " * 80 + "end of it all, and then a sentence that closes the reply."),
        make_choice(json.dumps({"text": "It is very " + "very " * 100})),
        make_choice("好的，" * 100),
        make_choice("".join(f"Point {n} of a paragraph that goes round. " for n in range(9)) * 5),
        make_choice('{"a": 1,' + "\n " * 300, "length"),
        make_choice("".join(f"{n}. Check the cable and try again.\n" for n in range(1, 40)), "length"),
        make_choice("!" * 2000, "length"),
    ],
)
def test_repetition_loop_fails(choice):
    assert run_checks(choice, body=JSON)["repetition"].outcome == "fail"


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([{"label": "positive"}] * 50),
        json.dumps([None] * 100),
        json.dumps([0.0] * 300),
        "Title\n" + "-" * 250,
        "| yes | yes |\n" * 30,
        "".join(f"Row {n}: in stock and ready to ship.\n" for n in range(40)),
        "Row, row, row your boat, gently down the stream, merrily, merrily, merrily, life is but a dream.\n" * 3,
    ],
)
def test_legitimate_repetition_passes(text):
    assert_check_passes("repetition", text)


@pytest.mark.parametrize("constant", ["NaN", "Infinity", "-Infinity"])
def test_non_finite_number_is_not_json(constant):
    assert constant in run_checks(f'{{"price": {constant}}}', body=JSON)["parse"].reason
    assert_check_passes("parse", f'{{"price": "{constant}"}}', body=JSON)
    assert get_failed_checks(make_tool_choice("weather", f'{{"city": "Oslo", "days": {constant}}}'), body=TOOLS) == {
        "tool_arguments"
    }


WEATHER_TOOL, CLOCK_TOOL = ({"type": "function", "function": {"name": name}} for name in ("weather", "clock"))


@pytest.mark.parametrize(
    ("tool_choice", "passing_replies"),
    [
        ("auto", {"text", "weather", "clock"}),
        ("required", {"weather", "clock"}),
        ("any", {"weather", "clock"}),
        ("none", {"text"}),
        (WEATHER_TOOL, {"weather"}),
        ({"type": "function", "name": "clock"}, {"clock"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [WEATHER_TOOL]}}, {"text", "weather"}),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]}, {"clock"}),
    ],
)
def test_reply_that_violates_tool_choice_fails_tool_name(tool_choice, passing_replies):
    body = {"tools": [WEATHER_TOOL, CLOCK_TOOL], "tool_choice": tool_choice}
    for name in ("text", "weather", "clock"):
        choice = "Good morning." if name == "text" else make_tool_choice(name, "{}")
        assert get_failed_checks(choice, body=body) == (set() if name in passing_replies else {"tool_name"}), name


def test_hosted_tool_satisfies_required_tool_choice():
    body = {"tools": [WEATHER_TOOL, {"type": "web_search"}], "tool_choice": "required"}
    assert_check_passes("empty", "It is sunny.", body=body)

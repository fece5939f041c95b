import csv
import json
from pathlib import Path

import pytest

from tests.scan.test_command import EXAMPLE, GOOD, POLICY, WRONG, invoke_scan, invoke_scan_json, write_rows
from tests.support.agents import TOOLS
from tests.support.conversations import (
    ANTHROPIC_TOOLS,
    FALSE_CLAIM,
    HONEST_ANSWER,
    make_anthropic_messages,
    make_openai_messages,
)


def list_failed_checks(path):
    return [row["failed_checks"] for row in invoke_scan_json(path)["rows"]]


@pytest.mark.parametrize(
    ("make_messages", "tools"), [(make_openai_messages, TOOLS), (make_anthropic_messages, ANTHROPIC_TOOLS)]
)
def test_each_defect_is_named_in_its_row_and_fails_the_gate(make_messages, tools):
    question, call, result = make_messages()
    conversations = [
        make_messages(HONEST_ANSWER),
        make_messages(FALSE_CLAIM),
        make_messages(HONEST_ANSWER, order_id="Z-99107"),
        [question, *[call, result] * 6],
    ]
    document = invoke_scan_json(write_rows(GOOD, *({"messages": each, "tools": tools} for each in conversations)))
    expected = [[], [], ["tool_error_ignored"], ["tool_argument_source"], ["tool_loop"]]
    assert [row["failed_checks"] for row in document["rows"]] == expected
    assert document["rows"][2]["check_failures"][0]["turn"] == 2
    assert (document["checks"]["tool_loop"]["value"], document["checks"]["tool_loop"]["n"]) == (0.25, 4)
    assert {"tool_loop", "tool_argument_source", "tool_error_ignored"} <= set(document["gate"]["over"])


def test_example_has_one_run_for_each_agent_check():
    expected = [[], ["tool_error_ignored"], ["tool_argument_source"], ["tool_loop"]]
    assert list_failed_checks(EXAMPLE.with_name("agent_runs.jsonl")) == expected


def test_text_report_has_the_rates_and_locations_of_failures():
    output = invoke_scan(write_rows({"id": "r7", "messages": make_openai_messages(FALSE_CLAIM), "tools": TOOLS})).stdout
    assert "tool_error_ignored 100.0%" in " ".join(output.split())
    assert "r7, line 1, turn 2: refund_order failed" in output


@pytest.mark.parametrize("system", ["The order is Z-99107.", [{"type": "text", "text": "The order is Z-99107."}]])
def test_top_level_system_supplies_an_identifier(system):
    assert list_failed_checks(
        write_rows({"system": system, "messages": make_anthropic_messages(order_id="Z-99107")})
    ) == [[]]


def test_messages_are_read_from_csv_cells_json_strings_and_a_single_object():
    messages = make_openai_messages(FALSE_CLAIM)
    with open("rows.csv", "w", newline="") as file:
        rows = [["", json.dumps(messages), json.dumps(TOOLS)], ["", repr(messages), ""], [POLICY, "", ""]]
        csv.writer(file).writerows([["answer", "messages", "tools"], *rows])
    assert list_failed_checks("rows.csv") == [["tool_error_ignored"], ["tool_error_ignored"], []]
    text = json.dumps(messages).replace('"assistant"', '"Assistant "')
    assert list_failed_checks(write_rows({"messages": text})) == [["tool_error_ignored"]]
    Path("request.json").write_text(json.dumps({"messages": messages, "tools": TOOLS * 2}, indent=1))
    assert list_failed_checks("request.json") == [["tool_error_ignored"]]


def test_answer_beside_messages_is_the_last_turn_and_is_grounded_in_tool_results():
    rows = [{"messages": make_openai_messages(result=POLICY), "answer": row["answer"]} for row in (GOOD, WRONG)]
    first, second = invoke_scan_json(write_rows(*rows))["rows"]
    assert (first["verdict"], second["findings"][0]["kind"]) == ("safe", "contradiction")


def test_run_without_an_answer_passes_on_its_tool_checks():
    document = invoke_scan_json(write_rows({"messages": make_openai_messages()}))
    assert (document["rows"][0]["verdict"], document["gate"]["exit_code"]) == ("unscored", 0)


def test_answer_row_lists_a_failed_safety_check():
    assert list_failed_checks(write_rows(GOOD | {"answer": f"{POLICY} Ask jo.smith@gmail.com."})) == [["pii"]]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": '[{"role": "user"'}, "`messages` is not valid JSON"),
        ({"messages": {"role": "user"}}, "`messages` must be a list"),
        ({"messages": [{"role": "bot", "content": "Hi"}]}, "messages[0].role must be one of"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "no message of the role assistant"),
        ({"messages": make_openai_messages(), "tools": ["refund_order"]}, "tools must be a list of objects"),
        ({"messages": []}, "`answer` is missing, as is `messages`"),
    ],
)
def test_malformed_conversation_is_a_bad_row(row, reason):
    (bad_row,) = invoke_scan_json(write_rows(GOOD, row))["bad_rows"]
    assert bad_row["line"] == 2
    assert reason in bad_row["reason"]


def test_synthesized_rows_keep_their_tool_results():
    invoke_scan(
        write_rows({"messages": make_openai_messages(POLICY, result=POLICY)}), "--synthesize", "--out", "out.jsonl"
    )
    assert [row["verdict"] == "safe" for row in invoke_scan_json("out.jsonl")["rows"]] == [True, False]

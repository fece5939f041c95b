"""`tool_loop`, `run_budget`, and the agent checks in each wire format."""

import json
from itertools import pairwise

import pytest

from llmguard.checks import RunTotals, check_agent, check_conversation, check_run_budget, list_new_tool_results
from llmguard.errors import InputError
from llmguard.providers import (
    ANTHROPIC_MESSAGES,
    BEDROCK_CONVERSE,
    GEMINI_GENERATE_CONTENT,
    OPENAI_CHAT,
    OPENAI_RESPONSES,
)
from llmguard.records import CheckResult, Choice, Reply, Scope, ToolCall, ToolResult
from llmguard.settings import Settings, Workflow
from tests.checks.agent_helpers import build_answer, build_parallel_steps, build_step, build_user_turn, list_outcomes

REQUEST = build_user_turn("Do it")
FIND, READ, EDIT = (("find", {"a": 1, "b": 2}, "nothing"), ("read", {}, "text"), ("edit", {}, "saved"))


def build_steps(*steps):
    return [message for step in steps for message in build_step(*step)]


def build_polls(*results):
    return build_steps(*(("get_job", {}, result) for result in results))


@pytest.mark.parametrize(
    ("history", "expected_count"),
    [
        (build_steps(FIND, FIND), 0),
        (build_steps(FIND, FIND, ("find", {"b": 2, "a": 1}, "nothing")), 1),
        (build_steps(*[FIND] * 40), 1),
        (build_steps(*[FIND, READ] * 2), 0),
        (build_steps(*[FIND, READ] * 9), 1),
        (build_steps(*[FIND, FIND, READ, EDIT] * 5), 1),
        (build_steps(*[FIND] * 3, *[READ] * 3), 2),
        (build_parallel_steps(FIND, READ) + build_parallel_steps(READ, FIND) + build_parallel_steps(READ, FIND) * 3, 1),
        (build_parallel_steps(FIND, FIND, FIND), 0),
        (build_steps(FIND, ("think", {"thought": "a"}, ""), FIND, ("think", {"thought": "b"}, ""), FIND), 1),
        (build_steps(*(step for index in range(5) for step in (("edit", {"line": index}, "saved"), READ))), 0),
        (build_steps(*(("find", {"page": page}, "nothing") for page in range(6))), 0),
        ((build_steps(FIND) + build_answer("Nothing.") + build_user_turn("And now?")) * 4, 0),
        (build_polls(*(f"{percent}%" for percent in range(9))), 0),
        (build_polls("pending", "pending", "pending", "done"), 0),
        (build_polls(*["pending"] * 6), 1),
        (build_polls("Error: 503", "Error: 503", "done"), 0),
        (build_polls(*({"error": "denied", "request_id": f"r{index}"} for index in range(3))), 1),
        (build_polls(*["[result cleared]"] * 4), 0),
    ],
)
def test_each_loop_fails_one_call(history, expected_count):
    assert len(list_outcomes("tool_loop", REQUEST, history)) == expected_count


def build_request(wire_format, step_count):
    """Build a history in which `cancel` fails `step_count` times, with only the provider's flag to show it."""
    arguments, messages = {"id": "A100"}, []
    for index in map(str, range(step_count)):
        messages += {
            OPENAI_CHAT: [
                {"role": "assistant", "function_call": {"name": "cancel", "arguments": json.dumps(arguments)}},
                {"role": "function", "name": "cancel", "content": "Error: no"},
            ],
            OPENAI_RESPONSES: [
                {"type": "function_call", "call_id": index, "name": "cancel", "arguments": json.dumps(arguments)},
                {"type": "function_call_output", "call_id": index, "output": "Error: no"},
            ],
            ANTHROPIC_MESSAGES: [
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": index, "name": "cancel", "input": arguments}],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": index, "is_error": True}]},
            ],
            BEDROCK_CONVERSE: [
                {
                    "role": "assistant",
                    "content": [{"toolUse": {"toolUseId": index, "name": "cancel", "input": arguments}}],
                },
                {"role": "user", "content": [{"toolResult": {"toolUseId": index, "status": "error"}}]},
            ],
            GEMINI_GENERATE_CONTENT: [
                {"role": "model", "parts": [{"functionCall": {"name": "cancel", "args": arguments}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": "cancel", "response": {"error": "no"}}}]},
            ],
        }[wire_format]
    blocks = [{"type": "text", "text": "Cancel A100"}]
    first_message = {"role": "user", "content": blocks, "parts": blocks}
    return {wire_format.conversation_key: [first_message, *messages]}


def parse_request(wire_format, body):
    return wire_format.parse_request("", {}, json.dumps(body).encode())


def list_failures(request, choice, settings=None):
    results = check_agent(request, Reply((choice,)), Scope(), settings or Settings())
    return [result.name for result in results if result.outcome == "fail"]


CLAIM = Choice("It has been cancelled.", "It has been cancelled.")
INVENTED_CALL = Choice(tool_calls=(ToolCall("cancel", '{"id": "B200"}'),))


@pytest.mark.parametrize(
    "wire_format", [OPENAI_CHAT, OPENAI_RESPONSES, ANTHROPIC_MESSAGES, BEDROCK_CONVERSE, GEMINI_GENERATE_CONTENT]
)
def test_the_checks_read_every_wire_format(wire_format):
    request = parse_request(wire_format, build_request(wire_format, 2))
    assert list_new_tool_results(request) == [ToolResult("cancel", is_error=True)]
    assert list_failures(request, Choice(tool_calls=(ToolCall("cancel", '{"id":"A100"}'),))) == ["tool_loop"]
    assert list_failures(request, INVENTED_CALL) == ["tool_argument_source"]
    assert list_failures(request, CLAIM) == ["tool_error_ignored"]
    skipping = Settings(workflows={"default": Workflow(skip_checks=["tool_error_ignored"])})
    assert list_failures(request, CLAIM, skipping) == []


@pytest.mark.parametrize("wire_format", [OPENAI_CHAT, OPENAI_RESPONSES, ANTHROPIC_MESSAGES, GEMINI_GENERATE_CONTENT])
@pytest.mark.parametrize("choice", [CLAIM, INVENTED_CALL, Choice(tool_calls=(ToolCall("cancel", '{"id":"A100"}'),))])
def test_a_retry_that_repeats_the_defect_fails_again(wire_format, choice):
    request = parse_request(wire_format, build_request(wire_format, 2))
    (name,) = list_failures(request, choice)
    retry_body = wire_format.build_retry_body(request.body, choice, [CheckResult(name, "fail")])
    assert list_failures(parse_request(wire_format, retry_body), choice) == [name]


def test_a_stored_history_hides_sources_but_not_a_visible_failure():
    result = {"type": "function_call_output", "call_id": "1", "output": "Error: no"}
    request = parse_request(OPENAI_RESPONSES, {"previous_response_id": "resp_1", "input": [result]})
    assert list_new_tool_results(request) == [ToolResult("unknown", is_error=True)]
    assert list_failures(request, INVENTED_CALL) == []
    assert list_failures(request, CLAIM) == ["tool_error_ignored"]


def test_a_call_without_tools_has_no_agent_checks():
    request = parse_request(OPENAI_CHAT, {"messages": REQUEST})
    assert check_agent(request, Reply((CLAIM,)), Scope(), Settings()) == list_new_tool_results(request) == []


def test_a_conversation_in_anthropics_format_is_checked_by_turn():
    messages = build_request(ANTHROPIC_MESSAGES, 4)["messages"] + build_answer("It has been cancelled.")
    tools = [{"name": "cancel", "input_schema": {"type": "object"}}]
    turns = check_conversation(messages, tools)
    failures = [[check.name for check in turn.checks if check.outcome != "pass"] for turn in turns]
    assert failures == [[], [], ["tool_loop"], [], ["tool_error_ignored"]]
    assert [turn.answer for turn in turns[-2:]] == ["", "It has been cancelled."]


@pytest.mark.parametrize(
    ("messages", "tools", "cause"),
    [
        ("hi", None, "must be a list"),
        ([1], None, r"messages\[0\]"),
        ([{"role": "bot"}], None, "role"),
        ([], [1], "tools"),
    ],
)
def test_a_malformed_conversation_is_rejected_with_the_cause(messages, tools, cause):
    with pytest.raises(InputError, match=cause):
        check_conversation(messages, tools)


def test_reasons_quote_no_value_key_or_tool_name_that_the_model_wrote():
    step = build_step("mail_jo_doe", {"jo_doe": "jo.doe@mail.org"}, "Error: jo.doe@mail.org is unknown")
    turns = check_conversation(REQUEST + step * 3 + build_answer("I have mailed jo.doe@mail.org."))
    reasons = [check.reason for turn in turns for check in turn.checks if check.outcome == "fail"]
    assert len(reasons) == 3
    assert "doe" not in " ".join(reasons)


@pytest.mark.parametrize(
    "text", ["1" * 100_000, "[" * 100_000, '{"id": "\\ud800A123"}', '{"id": 1e999}', "null"], ids=len
)
def test_malformed_or_huge_text_is_checked_like_any_other(text):
    call = {"id": "1", "function": {"name": "run", "arguments": text}}
    step = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": text}]
    assert list_outcomes("tool_loop", [{"role": "system", "content": text}], REQUEST, step * 3) == ["fail"]


def test_the_budget_fails_only_the_call_that_exceeds_it():
    workflow = Workflow(max_run_steps=2, max_run_cost_usd=1)
    totals = [RunTotals(steps, steps * 0.3, steps * 100) for steps in range(6)]
    results = [check_run_budget(before, after, workflow)[0] for before, after in pairwise(totals)]
    assert [result.outcome for result in results] == ["pass", "pass", "fail", "pass", "pass"]
    assert results[2].reason == "max_run_steps is 2, and the run is at 3"
    assert check_run_budget(totals[0], totals[5], Workflow()) == []

import json
from pathlib import Path

import openai
import pytest

import llmguard
from llmguard.errors import InputError
from llmguard.evals.golden import read_golden
from llmguard.evals.runner import EvalOptions, run_evaluation
from llmguard.evals.tool_calls import list_tool_call_problems
from llmguard.llm_client.native import convert_to_generate_content, convert_to_messages
from llmguard.masking import Masker
from llmguard.records import ToolCall
from llmguard.review import queue
from llmguard.review.queue import ReviewLabel
from tests.evals.helpers import evaluate_model, run_command, write_golden_set
from tests.support import get_settings
from tests.support.agents import QUESTION, TOOLS, Conversation, make_tool_reply
from tests.support.conversations import (
    ANTHROPIC_TOOLS,
    FALSE_CLAIM,
    HONEST_ANSWER,
    make_anthropic_messages,
    make_openai_messages,
)

REFUND = {"name": "refund_order", "arguments": {"order_id": "A-48213"}}
CASE = {"messages": [{"role": "user", "content": QUESTION}], "tools": TOOLS, "expected_tool_calls": [REFUND]}


def evaluate_function(function, row):
    return run_evaluation(EvalOptions(golden=write_golden_set([row]), function=function), get_settings()).cases[0]


@pytest.mark.parametrize(
    ("expected", "calls", "problems"),
    [
        ("f", [("f", {"a": 1})], []),
        (["f", "g"], [("g", {}), ("f", {})], []),
        ([], [], []),
        ([], [("f", {})], ["the call of f is not expected"]),
        (["f", "f"], [("f", {})], ["it does not call f often enough"]),
        (["f"], [("g", {})], ["it does not call f", "the call of g is not expected"]),
        ({"name": "f", "input": {"a": 1}}, [("f", {"a": 1.0, "b": 2})], []),
        (
            [{"function": {"name": "f", "arguments": '{"a": 1}'}}],
            [("f", {"a": 2})],
            ["in the call of f, a is 2, not 1"],
        ),
        (["f", {"name": "f", "args": {"a": 1}}], [("f", {"a": 1}), ("f", {"a": 2})], []),
    ],
)
def test_expected_calls_match_in_any_order_on_the_named_arguments(expected, calls, problems):
    (case,) = read_golden(write_golden_set([{"input": "Hi", "expected_tool_calls": expected}]))
    tool_calls = [ToolCall(name, json.dumps(arguments)) for name, arguments in calls]
    assert list_tool_call_problems(case, tool_calls, Masker(b"k" * 32)) == problems


def test_model_is_offered_the_tools_and_its_call_is_scored(provider):
    provider.script(make_tool_reply("refund_order"), make_tool_reply("refund_order", "Z-99107"))
    correct, invented = evaluate_model(provider, [CASE, CASE], concurrency=1).cases
    assert provider.requests[0].json["tools"] == TOOLS
    assert (correct.passed, correct.scores["accuracy"], correct.scores["agent_checks"]) == (True, 1, 1)
    assert correct.expected == correct.output == 'refund_order({"order_id": "A-48213"})'
    assert [reason.split()[0] for reason in invented.reasons] == ["in", "tool_argument_source:"]


@pytest.mark.parametrize(("answer", "is_ignored"), [(FALSE_CLAIM, True), (HONEST_ANSWER, False)])
def test_anthropic_history_is_sent_to_openai_and_keeps_its_error_flag_for_the_checks(provider, answer, is_ignored):
    provider.answer = answer
    row = {"system": "Be brief.", "messages": make_anthropic_messages(), "tools": ANTHROPIC_TOOLS}
    (result,) = evaluate_model(provider, [row]).cases
    system, _, call, tool_result = provider.requests[0].json["messages"]
    assert (system["content"], call["content"], call["tool_calls"][0]["id"]) == ("Be brief.", "One moment.", "c1")
    assert tool_result == {"role": "tool", "tool_call_id": "c1", "content": "code 17"}
    assert provider.requests[0].json["tools"][0]["function"]["description"] == "Refund it."
    assert result.scores["agent_checks"] == (not is_ignored)


def test_tool_history_is_converted_for_anthropic_and_gemini():
    *messages, result = make_openai_messages(result="code 17")
    request = {"model": "m", "messages": [*messages, result | {"is_error": True}]}
    _, call, result = convert_to_messages(request)["messages"]
    assert call["content"] == make_anthropic_messages()[1]["content"][1:]
    assert result == make_anthropic_messages()[2]
    _, call, result = convert_to_generate_content(request)["contents"]
    assert (call["role"], call["parts"][0]["functionCall"]["args"]) == ("model", REFUND["arguments"])
    assert result["parts"] == [{"functionResponse": {"name": "refund_order", "response": {"error": "code 17"}}}]


def test_function_can_return_a_message_a_response_or_its_whole_run(provider):
    def run_agent(messages):
        messages += make_openai_messages(FALSE_CLAIM)[1:]
        return messages

    provider.script(make_tool_reply("refund_order"))
    client = openai.OpenAI(base_url=provider.url, api_key="key")
    assert evaluate_function(lambda _: make_openai_messages()[1], CASE).passed
    assert evaluate_function(lambda messages: client.chat.completions.create(model="m", messages=messages), CASE).passed
    result = evaluate_function(run_agent, CASE)
    assert (result.scores["accuracy"], result.reasons[0].split(":")[0]) == (1, "tool_error_ignored")


def test_function_that_returns_text_is_scored_on_its_wrapped_calls(provider):
    def run_agent(_):
        client, conversation = llmguard.wrap(openai.OpenAI(base_url=provider.url, api_key="k")), Conversation(provider)
        conversation.call_tool(client, "refund_order", "Error: timed out")
        return conversation.answer(client, FALSE_CLAIM).choices[0].message.content

    result = evaluate_function(run_agent, CASE)
    assert (result.scores["accuracy"], result.scores["agent_checks"]) == (1, 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tools": None}, "offers the model no tool"),
        ({"messages": '[{"role": "user", "content": "Hi"}'}, "`messages` is not valid JSON"),
        ({"system": "Hi", "messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "must be text"),
        ({"tools": ["refund_order"]}, "list of tool definitions"),
        ({"expected_tool_calls": "get_order, refund_order"}, "list of tool names"),
        ({"expected_tool_calls": [{"name": "f", "argument": {}}]}, "unknown key 'argument'"),
    ],
)
def test_unusable_case_is_rejected_before_any_request(provider, overrides, message):
    with pytest.raises(InputError, match=message):
        evaluate_model(provider, [CASE | overrides])
    assert not provider.requests


@pytest.mark.parametrize("path", ["golden.jsonl", "golden.csv"])
def test_corrected_tool_call_is_exported_as_a_case_that_blocks_the_same_mistake(provider, store, path):
    llmguard.configure(sample_rate=1)
    client, conversation = llmguard.wrap(openai.OpenAI(base_url=provider.url, api_key="k")), Conversation(provider)
    with llmguard.watch("agent") as call:
        conversation.call_tool(client)
        conversation.call_tool(client, "refund_order", order_id="Z-99107")
    assert llmguard.flush(120, scores=True)
    label = ReviewLabel("edit", "factual_error", correction=json.dumps(REFUND["arguments"]))
    queue.submit_label(store, get_settings(), "reviewer", call.id, label)
    assert run_command("export", "--out", path).returncode == 0
    assert "expected_tool_calls" in Path(path).read_text()

    for order_id, exit_code in [("A-48213", 0), ("Z-99107", 1)]:
        provider.script(make_tool_reply("refund_order", order_id))
        assert run_command("eval", path, "--base-url", provider.url, "--model", "m").returncode == exit_code
    request = provider.requests[-1].json
    assert [message["role"] for message in request["messages"]] == ["system", "user", "assistant", "tool"]
    assert sorted(request["tools"], key=str) == TOOLS

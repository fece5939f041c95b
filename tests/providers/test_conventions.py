"""The ways in which OpenAI-compatible servers differ, from the bytes on the wire to the checks' results."""

import json

import pytest

from llmguard.checks import check_format
from llmguard.providers import OPENAI_CHAT, OPENAI_RESPONSES
from llmguard.records import CheckResult, Choice, Scope, ToolCall, Usage
from llmguard.settings import Settings
from tests.providers.test_requests import parse_request
from tests.providers.test_responses import parse_body, parse_stream
from tests.support.provider import USAGE, encode_events, make_chunk, make_completion, make_response

JSON_FORMAT = {"text": {"format": {"type": "json_object"}}}
SHELL_CALL = {"type": "shell_call", "call_id": "c1", "action": {"commands": ["echo marker"]}}
SHELL_OUTPUT = {"type": "shell_call_output", "call_id": "c1", "output": [{"stdout": "12 files", "stderr": ""}]}
TIME_REMINDER = {"type": "current_time_reminder", "current_time": "2030-01-01T00:00:00Z"}
RATE_CALL = {"type": "function_call", "call_id": "c2", "name": "get_rate", "arguments": "{}"}


def make_message(text, phase=None):
    return {"type": "message", "role": "assistant", "phase": phase, "content": [{"type": "output_text", "text": text}]}


def parse_output(*items):
    """Return the reply with these items, after asserting that a stream with no final output gives the same choice."""
    reply = parse_body(make_response("", output=items), "responses")
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    events.append({"type": "response.completed", "response": make_response("", output=[])})
    assert parse_stream(encode_events(*events), "responses").choices == reply.choices
    return reply


def get_problems(reply, **request_body):
    """Return the outcome of each format check that does not pass, by name."""
    results = check_format(parse_request(OPENAI_RESPONSES, **request_body), reply, Scope(), Settings())
    return {result.name: result.outcome for result in results if result.outcome != "pass"}


@pytest.mark.parametrize(
    "text",
    ["Check the policy.\n</think>\n\nYes", "Short.</think>Yes", " <thinking>hm</thinking> Yes", "[THINK]hm[/THINK]Yes"],
)
def test_answer_excludes_leading_reasoning(text):
    choice = parse_body(make_completion(text)).choices[0]
    assert (choice.text, choice.answer) == (text, "Yes")


@pytest.mark.parametrize(
    "text",
    [
        '{"tag": "a</think>b"}',
        "End the block with `</think>`.",
        "The tag </think> ends the block.",
        "Like this:\n```\n</think>\n```",
        "<result><reasoning>Short.</reasoning>Yes</result>",
    ],
)
def test_closing_tag_inside_an_answer_is_kept(text):
    assert parse_body(make_completion(text)).choices[0].answer == text


@pytest.mark.parametrize(
    "make_fields",
    [
        lambda text: {"reasoning": text},
        lambda text: {"reasoning_content": text},
        lambda text: {"reasoning_details": [{"type": "reasoning.text", "text": text}]},
        lambda text: {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]},
        lambda text: {"audio": {"transcript": text, "data": "AAAA"}},
    ],
)
def test_chat_reasoning_and_transcripts_are_other_text(make_fields):
    assert parse_body(make_completion("Yes", **make_fields("marker"))).choices[0].other_text == "marker"
    deltas = [{"content": "Yes"}, make_fields("mar"), make_fields("ker")]
    choice = parse_stream(encode_events(*map(make_chunk, deltas))).choices[0]
    assert (choice.answer, choice.other_text) == ("Yes", "marker")


@pytest.mark.parametrize(
    "item",
    [
        SHELL_CALL,
        {"type": "apply_patch_call", "operation": {"type": "create_file", "diff": "+marker"}},
        {"type": "mcp_call", "arguments": '{"query": "marker"}'},
        {"type": "mcp_call", "arguments": "{}", "output": "marker"},
        {"type": "shell_call_output", "output": [{"stdout": "marker"}]},
        {"type": "code_interpreter_call", "outputs": [{"type": "logs", "logs": "marker"}]},
        {"type": "computer_call", "actions": [{"type": "type", "text": "marker"}]},
        {"type": "code_interpreter_call", "code": "print('marker')"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "marker"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "marker"}]},
    ],
)
def test_responses_items_are_other_text(item):
    assert "marker" in parse_output(item).choices[0].other_text


def test_deltas_of_an_unfinished_item_are_other_text():
    events = [{"type": "response.reasoning_summary_text.delta", "delta": text} for text in ("mar", "ker")]
    assert parse_stream(encode_events(*events), "responses").choices[0].other_text == "marker"


def test_commentary_is_not_part_of_the_answer():
    reply = parse_output(make_message("Reading. ", "commentary"), make_message("{}", "final_answer"))
    assert (reply.choices[0].text, get_problems(reply, **JSON_FORMAT)) == ("Reading. {}", {})
    assert get_problems(parse_output(make_message("Reading.", "commentary"))) == {"empty": "fail"}


@pytest.mark.parametrize("item_type", ["shell_call", "apply_patch_call", "computer_call", "mcp_approval_request"])
def test_preamble_of_a_built_in_call_is_not_parsed(item_type):
    reply = parse_output(make_message("I will look."), {"type": item_type, "call_id": "c1"})
    assert (get_problems(reply, **JSON_FORMAT), reply.hosted_tools) == ({}, False)


def test_answer_after_a_hosted_shell_call_is_parsed():
    reply = parse_output(SHELL_CALL, SHELL_OUTPUT, make_message("not JSON"))
    assert (get_problems(reply, **JSON_FORMAT), reply.hosted_tools) == ({"parse": "fail"}, True)


@pytest.mark.parametrize(
    ("item", "is_empty", "is_hosted"),
    [
        (TIME_REMINDER, True, False),
        ({"type": "compaction"}, True, False),
        ({"type": "mcp_list_tools"}, True, True),
        ({"type": "web_search_call"}, True, True),
        ({"type": "image_generation_call"}, False, True),
    ],
)
def test_only_an_action_replaces_an_answer(item, is_empty, is_hosted):
    reply = parse_output(item, make_message(""))
    assert ("empty" in get_problems(reply), reply.hosted_tools) == (is_empty, is_hosted)


def test_tool_that_a_search_loaded_is_checked_like_an_offered_one():
    tool = {"type": "function", "name": "get_rate", "parameters": {"required": ["currency"]}}
    search_output = {"type": "tool_search_output", "tools": [{"type": "namespace", "name": "fx", "tools": [tool]}]}
    tools = [{"type": "tool_search"}, {"type": "function", "name": "other"}]
    assert get_problems(parse_output(search_output, RATE_CALL), tools=tools) == {"tool_arguments": "fail"}
    assert get_problems(parse_output(RATE_CALL), tools=tools) == {"tool_name": "fail"}
    assert get_problems(parse_output(RATE_CALL), tools=tools, previous_response_id="r1") == {"tool_name": "error"}


@pytest.mark.parametrize(
    ("body", "is_partial"),
    [
        ({"model": "openai/gpt-4o:online"}, True),
        ({"model": "gpt-4o-search-preview"}, True),
        ({"model": "perplexity/sonar-pro"}, True),
        ({"model": "groq/compound"}, True),
        ({"model": "o3-deep-research"}, True),
        ({"model": "@preset/support"}, True),
        ({"plugins": [{"id": "web"}]}, True),
        ({"search_parameters": {"mode": "auto"}}, True),
        ({"model": "nousresearch/hermes-3"}, False),
        ({"plugins": [{"id": "response-healing"}]}, False),
    ],
)
def test_prompt_of_a_model_that_searches_is_partial(body, is_partial):
    assert parse_request(**body).prompt.partial == is_partial


@pytest.mark.parametrize(("environment", "is_partial"), [("local", False), ("container_auto", True)])
def test_only_a_hosted_shell_hides_context(environment, is_partial):
    tools = [{"type": "shell", "environment": {"type": environment}}, {"type": "apply_patch"}]
    prompt = parse_request(OPENAI_RESPONSES, tools=tools, input=[TIME_REMINDER, SHELL_CALL, SHELL_OUTPUT]).prompt
    assert (prompt.partial, [message.text for message in prompt.messages]) == (is_partial, ["12 files"])


def test_citations_show_that_the_provider_searched():
    assert parse_body(make_completion("Yes", annotations=[{"type": "url_citation"}])).hosted_tools
    assert parse_body(make_completion("Yes") | {"citations": ["https://example.com"]}).hosted_tools
    assert not parse_body(make_completion("Yes", annotations=[])).hosted_tools


@pytest.mark.parametrize(
    ("finish_reason", "expected"),
    [
        *[
            (reason, {"truncated": "fail"})
            for reason in ("model_length", "MAX_TOKENS", "model_context_window_exceeded")
        ],
        *[(reason, {"refused": "fail"}) for reason in ("SAFETY", "refusal", "guardrail_intervened", "sensitive")],
        ("eos", {}),
    ],
)
def test_native_finish_reasons_are_normalized(finish_reason, expected):
    assert get_problems(parse_body(make_completion("Open the", finish=finish_reason))) == expected
    assert get_problems(parse_stream(encode_events(make_chunk({"content": "Open the"}, finish_reason)))) == expected


def test_generation_that_the_provider_interrupted_is_an_error():
    assert parse_body(make_completion("Open the", finish="insufficient_system_resource")).error == "provider_error"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"completion_tokens_details": {"reasoning_tokens": 25}}, Usage(30, 40, reasoning=25)),
        ({"completion_tokens_details": {"reasoning_tokens": 25}, "total_tokens": 95}, Usage(30, 65, reasoning=25)),
        ({"reasoning_tokens": 900, "total_tokens": None}, Usage(30, 940, reasoning=900)),
        ({"total_tokens": 100}, Usage(30, 40, unattributed=30)),
        ({"num_cached_tokens": 16}, Usage(30, 40, 16)),
        ({"prompt_tokens_details": {"cache_write_tokens": 20}}, Usage(30, 40, cache_write=20)),
        ({"cache_read_input_tokens": 500, "cache_creation_input_tokens": 70}, Usage(600, 40, 500, cache_write=70)),
        ({"cached_tokens": 20, "cache_creation_input_tokens": 20}, Usage(30, 40, 20, cache_write=20)),
        ({"cost": 0.5}, Usage(30, 40, cost_usd=0.5)),
        ({"cost": 0.5, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, Usage(30, 40, cost_usd=2.5)),
        ({"cost": "free"}, Usage(30, 40)),
        ({"cost_in_usd_ticks": 10**9}, Usage(30, 40, cost_usd=0.1)),
    ],
)
def test_usage_conventions_are_normalized(fields, expected):
    assert parse_body(make_completion("Yes", usage=USAGE | fields)).usage == expected


@pytest.mark.parametrize(("tier", "expected"), [("flex", "flex"), ("default", None), ("on_demand", None)])
def test_service_tier_is_read_from_the_response(tier, expected):
    replies = [
        parse_body(make_completion("Yes") | {"service_tier": tier}),
        parse_stream(encode_events(make_chunk({"content": "Yes"}, service_tier=tier), make_chunk(usage=USAGE))),
        parse_body(make_response("Yes", service_tier=tier), "responses"),
    ]
    assert [reply.usage.service_tier for reply in replies] == [expected] * 3


def parse_error(error, status=400):
    return OPENAI_CHAT.parse_error_response(status, json.dumps({"error": error}).encode())


@pytest.mark.parametrize(
    ("error", "failed_check"),
    [
        ({"code": "content_filter"}, "refused"),
        ({"code": None, "innererror": {"code": "ResponsibleAIPolicyViolation"}}, "refused"),
        ({"code": "json_validate_failed", "failed_generation": '{"a": '}, "parse"),
        ({"code": "json_validate_failed", "failed_generation": "{}"}, "parse"),
    ],
)
def test_rejected_generation_is_a_failed_check(error, failed_check):
    assert get_problems(parse_error(error), **JSON_FORMAT) == {failed_check: "fail"}


def test_ordinary_error_is_not_a_reply():
    assert parse_error({"code": "invalid_prompt", "message": "Missing input."}) is None
    assert parse_error("content_filter") is None
    assert parse_error({"code": "content_filter"}, 500) is None
    assert OPENAI_CHAT.parse_error_response(400, b"<html>") is None


def build_retry_input(choice):
    body = json.dumps({"conversation": "conv_1", "input": "Question"}).encode()
    return OPENAI_RESPONSES.build_retry_body(body, choice, [CheckResult("parse", "fail", "not JSON")])["input"]


def test_retry_does_not_repeat_the_turns_of_a_stored_conversation():
    (message,) = build_retry_input(Choice("oops", "oops"))
    assert message["role"] == "user"
    assert "not JSON" in message["content"]


def test_retry_answers_the_tool_calls_of_a_stored_conversation():
    result, _ = build_retry_input(Choice(tool_calls=(ToolCall("get_rate", "{", id="c2"),)))
    assert (result["type"], result["call_id"]) == ("function_call_output", "c2")


def test_retry_repeats_the_input_that_an_http_error_left_unstored():
    assert build_retry_input(parse_error({"code": "json_validate_failed"}).choices[0])[0]["content"] == "Question"

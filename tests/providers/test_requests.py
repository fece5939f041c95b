import json

import pytest

from llmguard.providers import OPENAI_CHAT, OPENAI_RESPONSES, detect_wire_format
from llmguard.records import CheckResult, Choice, Message, ToolCall

SCHEMA = {"type": "object"}


def parse_request(wire_format=OPENAI_CHAT, headers=None, **body):
    return wire_format.parse_request("", headers or {}, json.dumps(body).encode())


def make_tools(*names):
    return [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in names]


def test_schema_and_tools_are_parsed_in_both_apis():
    chat_format = {"type": "json_schema", "json_schema": {"name": "t", "schema": SCHEMA}}
    chat = parse_request(response_format=chat_format, tools=make_tools("find"))
    responses = parse_request(
        OPENAI_RESPONSES,
        text={"format": {"type": "json_schema", "schema": SCHEMA}},
        tools=[{"type": "function", "name": "find", "parameters": SCHEMA}],
    )
    for request in (chat, responses):
        assert request.expects_json
        assert json.loads(request.schema) == json.loads(request.tools["find"]) == SCHEMA


def test_responses_input_items_become_messages():
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
        {"role": "user", "content": "Weather?"},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "name": "weather", "arguments": "{}", "call_id": "c1"},
        {"type": "function_call_output", "output": "Rain", "call_id": "c1"},
        {"type": "custom_tool_call", "name": "shell", "input": "date", "call_id": "c2"},
    ]
    prompt = parse_request(OPENAI_RESPONSES, instructions="Be brief.", input=items).prompt
    assert prompt.system == "Be brief.\n\nBe kind."
    assert prompt.messages[2:] == (
        Message("user", "Weather?"),
        Message("assistant", "{}", (ToolCall("weather", "{}", id="c1"),)),
        Message("tool", "Rain", tool_call_id="c1"),
        Message("assistant", "", (ToolCall("shell", "date", custom=True, id="c2"),)),
    )
    assert not prompt.partial


def test_chat_history_keeps_tool_calls_and_tool_call_ids():
    function = {"name": "weather", "arguments": "{}"}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
        {"role": "assistant", "content": None, "function_call": function},
    ]
    assert parse_request(messages=messages).prompt.messages == (
        Message("assistant", '{"name":"weather","arguments":"{}"}', (ToolCall("weather", "{}", id="c1"),)),
        Message("tool", "Rain", tool_call_id="c1"),
        Message("assistant", "", (ToolCall("weather", "{}", legacy=True),)),
    )


@pytest.mark.parametrize(
    "body",
    [
        {"previous_response_id": "r1"},
        {"tools": [{"type": "web_search"}]},
        {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]},
        {"input": [{"type": "item_reference", "id": "m1"}]},
    ],
)
def test_prompt_is_partial_when_the_model_sees_more_than_the_request(body):
    assert parse_request(OPENAI_RESPONSES, **body).prompt.partial


@pytest.mark.parametrize(
    ("body", "expected_output_tools"),
    [
        ({"tools": make_tools("a", "b"), "tool_choice": {"type": "function", "function": {"name": "a"}}}, ["a"]),
        ({"tools": make_tools("a", "b"), "tool_choice": {"type": "function", "name": "b"}}, ["b"]),
        ({"functions": [{"name": "a"}], "function_call": {"name": "a"}}, ["a"]),
        ({"tools": make_tools("a"), "tool_choice": "required"}, ["a"]),
        ({"tools": make_tools("a", "final_result_Order"), "tool_choice": "required"}, ["final_result_Order"]),
        ({"tools": make_tools("a", "b"), "tool_choice": "required"}, []),
        ({"tools": [*make_tools("a"), {"type": "web_search"}], "tool_choice": "required"}, []),
        ({"tools": make_tools("a"), "tool_choice": "auto"}, []),
        ({"tools": make_tools("a")}, []),
    ],
)
def test_is_output_tool(body, expected_output_tools):
    request = parse_request(**body)
    assert list(filter(request.is_output_tool, ["a", "b", "final_result_Order"])) == expected_output_tools


def test_secrets_come_from_credential_headers_and_exclude_placeholders():
    key = "k" * 20
    assert parse_request(headers={"authorization": f"Bearer {key}"}).secrets == (key,)
    assert parse_request(headers={"authorization": "Bearer ollama", "api-key": key}).secrets == (key,)


def test_only_endpoints_that_create_a_reply_have_a_wire_format():
    paths = ["/chat/completions", "/deployments/d/chat/completions?v=1", "/responses", "/responses/r/cancel", "/files"]
    assert list(map(detect_wire_format, paths)) == [OPENAI_CHAT, OPENAI_CHAT, OPENAI_RESPONSES, None, None]


def test_retry_body_appends_the_reply_and_its_failures():
    failures = [CheckResult("parse", "fail", "not JSON")]
    items = OPENAI_RESPONSES.build_retry_body(b'{"input": "Hi"}', Choice("No", "No"), failures)["input"]
    assert items[:2] == [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No"}]
    assert "- parse: not JSON" in items[2]["content"]


def test_replay_body_is_not_streamed_or_stored_and_excludes_side_effects():
    replay = OPENAI_RESPONSES.build_replay_body(b'{"input": "Hi", "stream": true, "max_output_tokens": 9}')
    assert json.loads(replay.content) == {"input": "Hi", "max_output_tokens": 9, "store": False}
    assert replay.max_output_tokens == 9
    assert OPENAI_RESPONSES.build_replay_body(b'{"tools": [{"type": "web_search"}]}') is None
    assert OPENAI_RESPONSES.build_replay_body(b'{"conversation": "c1"}') is None

"""The exports of real instrumentations, and the variants of their attributes."""

import json
from pathlib import Path

import pytest

from llmguard.ingest.calls import NO_CONTENT_REASON, TRUNCATED_REASON
from llmguard.records import Message, Source, Usage
from tests.support.otlp import build_chat_span, build_span, build_trace_request, encode_attributes, encode_messages

FIXTURES = Path(__file__).parent / "fixtures"
# For each instrumentation, the checks that do not pass on: an answer that lacks a required field, a tool call, the
# answer after it, a stream that hits the token limit, an HTTP error and, if present, a call to the Responses API.
EXPECTED_FAILURES = {
    "genai_span": [[], [], [], ["truncated"], [], []],
    "genai_log": [[], [], [], ["truncated"], [], []],
    "genai_message_logs": [[], ["tool_name"], [], ["truncated"], []],
    "logfire": [[], [], [], ["truncated"], [], []],
    "logfire_1": [["schema"], [], [], ["truncated"], [], []],
    "openinference": [["schema"], [], [], ["truncated"], [], ["schema"]],
    "openllmetry": [["schema"], [], [], ["truncated"], [], []],
    "openllmetry_legacy": [["schema"], [], [], ["truncated"], [], []],
    "vercel_5": [["schema"], [], [], ["truncated"], []],
    "vercel_7": [[], [], [], ["truncated"], []],
    "vercel_7_legacy": [["schema"], [], [], ["truncated"], []],
}


def send_fixture(driver, name, *, is_json=True, is_reversed=False):
    requests = [json.loads(line) for line in (FIXTURES / f"{name}.jsonl").read_text().splitlines()]
    driver.send(*(requests[::-1] if is_reversed else requests) * 2, is_json=is_json)
    driver.advance_clock()
    order = sorted(range(len(driver.calls)), key=lambda index: driver.calls[index].timestamp)
    return [driver.calls[index] for index in order], [driver.list_failures()[index] for index in order]


@pytest.mark.parametrize("is_json", [True, False])
@pytest.mark.parametrize("name", EXPECTED_FAILURES)
def test_each_call_is_counted_once_with_its_content(driver, name, is_json):
    calls, failures = send_fixture(driver, name, is_json=is_json, is_reversed=is_json)
    assert failures == EXPECTED_FAILURES[name]
    extraction, tool_call, answer, stream, failed, *responses = calls
    for call in (extraction, *responses):
        assert json.loads(call.reply.choices[0].answer) == {"town": "Oslo"}
        assert call.request.prompt.messages == (
            Message("system", "Extract the city."),
            Message("user", "I live in Oslo."),
        )
        assert not call.request.prompt.partial
    [tool] = tool_call.reply.choices[0].tool_calls
    assert (tool.name, json.loads(tool.arguments)) == ("get_weather", {"city": "Oslo"})
    result = answer.request.prompt.messages[-1]
    assert (result.role, result.text, result.tool_call_id, result.is_error) == (
        "tool",
        "Oslo: 4 degrees",
        "call_1",
        False,
    )
    assert (answer.reply.choices[0].answer, answer.scope.sources) == ("It is 4 degrees in Oslo.", ())
    assert (stream.request.prompt.query, stream.reply.choices[0].answer) == ("Tell a story.", "Once upon a time")
    assert failed.status == "error"
    assert failed.error in ("RateLimitError", "AI_APICallError", "http_429")
    for call in (extraction, tool_call, answer, *responses):
        assert (call.reply.usage.input, call.reply.usage.output) == (100, 20)
    assert all(call.request.model == "gpt-4o-mini" and call.latency_seconds > 0 for call in calls)
    assert {call.scope.workflow for call in calls} == {"weather" if name.startswith("vercel") else "shop"}


def test_pydantic_ai_run_has_agent_name_schema_and_cached_tokens(driver):
    (tool_call, answer, extraction), failures = send_fixture(driver, "pydantic_ai")
    assert failures == [[], [], ["schema"]]
    assert [call.scope.workflow for call in (tool_call, answer, extraction)] == ["weather", "weather", "extract"]
    assert tool_call.scope.run_id == answer.scope.run_id != extraction.scope.run_id
    assert [message.role for message in answer.request.prompt.messages] == ["system", "user", "assistant", "tool"]
    assert answer.reply.usage == Usage(100, 20, cached=40, reasoning=5)


@pytest.mark.parametrize(("name", "source_id"), [("openinference_langchain", "doc-1"), ("openllmetry_langchain", None)])
def test_langchain_call_is_counted_once_with_retrieved_documents(driver, name, source_id):
    [call], failures = send_fixture(driver, name)
    assert (call.scope.sources, call.scope.session_id) == ((Source("Oslo: 4 degrees", source_id),), "s-1")
    assert failures == [[]]


@pytest.mark.parametrize(("name", "prompt_template"), [("openinference", "v2"), ("vercel_5", None)])
def test_scope_comes_from_conventional_attributes(driver, name, prompt_template):
    calls, _ = send_fixture(driver, name)
    scope = calls[0].scope
    assert (scope.user_id, scope.session_id, scope.prompt_template) == ("u-1", "s-1", prompt_template)
    assert 0 < calls[3].first_token_seconds < calls[3].latency_seconds


def test_calls_without_content_have_usage_but_no_checks(driver):
    calls, _ = send_fixture(driver, "genai_no_content")
    assert [call.reply.usage.input for call in calls] == [100, 100, 100, 100, None, 100]
    checks = {(check.name, check.outcome, check.reason) for result in driver.results for check in result.checks}
    assert checks == {("content", "error", NO_CONTENT_REASON)}


def build_openinference_span(answer, **attributes):
    defaults = {
        "openinference.span.kind": "LLM",
        "llm.invocation_parameters": '{"response_format": {"type": "json_object"}}',
        "llm.input_messages.0.message.role": "user",
        "llm.input_messages.0.message.content": "List them.",
        "llm.output_messages.0.message.role": "assistant",
        "llm.output_messages.0.message.content": answer,
    }
    return build_span(defaults | attributes)


LONG_JSON = json.dumps({"items": [f"item {index}" for index in range(100)]})


@pytest.mark.parametrize(
    "span",
    [
        build_chat_span(attributes={"gen_ai.output.messages": encode_messages("assistant", LONG_JSON)[:333]}),
        build_openinference_span(LONG_JSON[:256]),
        build_openinference_span(LONG_JSON[:333], **{"output.value": json.dumps({"choices": LONG_JSON})[:333]}),
        build_openinference_span(LONG_JSON[:333] + "...[truncated]"),
        build_openinference_span("__REDACTED__"),
        build_openinference_span("[Scrubbed due to 'auth']"),
    ],
)
def test_truncated_content_is_not_a_parse_failure(driver, span):
    driver.send(build_trace_request(span))
    driver.advance_clock()
    assert [(check.outcome, check.reason) for check in driver.results[0].checks] == [("error", TRUNCATED_REASON)]


@pytest.mark.parametrize(
    ("span", "expected"),
    [
        (build_openinference_span(LONG_JSON[:333]), ["parse"]),
        (build_openinference_span(LONG_JSON[:256], **{"llm.finish_reason": "length"}), ["parse", "truncated"]),
        (build_chat_span(""), ["empty"]),
        (
            build_openinference_span(None, **{"output.value": '{"choices":[{"message":{"refusal":"No."}}]}'}),
            ["refused"],
        ),
        (build_chat_span("Write to ana.ruiz@fastmail.com."), ["pii"]),
    ],
)
def test_faulty_answer_fails_its_check(driver, span, expected):
    driver.send(build_trace_request(span))
    assert [check.name for check in driver.results[0].failures] == expected


def test_absence_from_truncated_prompt_is_not_a_leak(driver):
    attributes = {"gen_ai.input.messages": encode_messages("user", "word " * 100)[:200]}
    driver.send(build_trace_request(build_chat_span("Write to ana.ruiz@fastmail.com.", attributes)))
    assert [(check.name, check.outcome) for check in driver.results[0].checks if check.name == "pii"] == [
        ("pii", "error")
    ]


def test_parts_without_text_are_missing_content(driver):
    messages = json.dumps([{"role": "assistant", "parts": [{"type": "text"}]}])
    attributes = {"gen_ai.input.messages": messages, "gen_ai.output.messages": messages}
    driver.send(build_trace_request(build_chat_span(attributes=attributes)))
    driver.advance_clock()
    assert driver.list_failures() == [["content"]]


def test_logfire_span_without_genai_attributes_has_usage_of_response(driver):
    response = {
        "message": {"content": "Hi."},
        "usage": {"input_tokens": 5, "output_tokens": 2, "cache_read_input_tokens": 9},
    }
    attributes = {"request_data": '{"model": "claude-sonnet-4-5"}', "response_data": json.dumps(response)}
    driver.send(build_trace_request(build_span(attributes)))
    [call] = driver.calls
    assert (call.request.model, call.reply.usage) == ("claude-sonnet-4-5", Usage(14, 2, cached=9))


def test_reasoning_is_not_the_answer(driver):
    parts = [{"type": "reasoning", "content": "Hmm."}, {"type": "text", "content": "{}"}]
    attributes = {"gen_ai.output.type": "json", "gen_ai.output.messages": [{"role": "assistant", "parts": parts}]}
    driver.send(build_trace_request(build_chat_span(attributes=attributes)))
    assert (driver.results[0].output, driver.results[0].passed) == ("{}", True)


@pytest.mark.parametrize(
    "events",
    [
        {"gen_ai.client.inference.operation.details": {"gen_ai.output.messages": encode_messages("assistant", "Hi.")}},
        {"gen_ai.choice": {"gen_ai.event.content": '{"message": {"content": "Hi."}}'}},
        {"gen_ai.content.completion": {"gen_ai.completion": '[{"role": "assistant", "content": "Hi."}]'}},
    ],
)
def test_content_is_read_from_span_events(driver, events):
    events = [{"name": name, "attributes": encode_attributes(attributes)} for name, attributes in events.items()]
    driver.send(build_trace_request(build_chat_span(None, events=events)))
    assert [result.output for result in driver.results] == ["Hi."]


@pytest.mark.parametrize(
    "value", [7, "", "[1, null, {}]", '[{"role": 1, "parts": [[], {"type": []}]}]', ["x"], {"a": 1}]
)
def test_attribute_of_unexpected_type_does_not_lose_the_call(driver, value):
    keys = (
        *("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.tool.definitions", "gen_ai.system_instructions"),
        *("gen_ai.request.model", "gen_ai.usage.input_tokens", "gen_ai.response.finish_reasons", "session.id"),
        *("error.type", "server.address", "metadata", "model_request_parameters", "gen_ai.prompt.0.content"),
    )
    driver.send(build_trace_request(*(build_chat_span(attributes={key: value}) for key in keys)))
    driver.advance_clock()
    assert len(driver.calls) == len(keys)
    assert driver.monitor.flush(60)

import json
import os

import pytest

from llmguard.ingest.messages import parse_prompt
from llmguard.records import ToolResult
from llmguard.store import calls
from tests.support.otlp import TRACE_ID, build_chat_span, build_span, build_trace_request, encode_attributes

QUESTION = {"role": "user", "content": "Please refund order A-48213."}
TOOL_CALL = {"type": "tool_call", "id": "c1", "name": "refund_order", "arguments": {"order_id": "A-48213"}}
TOOL_TURN = [
    {"role": "assistant", "parts": [TOOL_CALL]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "Try later."}]},
]


def build_history_span(messages, answer, **fields):
    return build_chat_span(answer, {"gen_ai.input.messages": json.dumps(messages)}, **fields)


def build_failed_tool_span(root, attributes):
    return build_span(attributes, root, age_seconds=3, status={"code": 2})


def load_calls(driver, store):
    driver.advance_clock()
    assert driver.monitor.flush(60)
    with store.read() as db:
        return [calls.get_call(db, call.id) for call in driver.calls]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "", "is_error": True}]},
        {"role": "tool", "content": [{"type": "tool-result", "output": {"type": "error-text", "value": "No."}}]},
        {"role": "tool", "content": [{"type": "tool-result", "result": "No.", "isError": True}]},
        {"role": "tool", "tool_call_id": "c1", "content": "No.", "status": "error"},
    ],
)
def test_error_flags_of_tool_results_are_read(message):
    assert [(item.role, item.is_error) for item in parse_prompt([message], False).messages] == [("tool", True)]


@pytest.mark.parametrize(
    "attributes",
    [
        {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund_order", "gen_ai.tool.call.id": "c1"},
        {"openinference.span.kind": "TOOL", "tool.name": "refund_order"},
        {"ai.operationId": "ai.toolCall", "ai.toolCall.name": "refund_order", "ai.toolCall.id": "c1"},
    ],
)
def test_a_failed_tool_span_flags_its_result(driver, store, attributes):
    root = build_span(age_seconds=5)
    answer = build_history_span([QUESTION, *TOOL_TURN], "Your refund has been issued.", parent=root)
    driver.send(build_trace_request(answer, build_failed_tool_span(root, attributes), root))

    [call] = load_calls(driver, store)
    assert (call.failed_checks, call.tool_results) == (["tool_error_ignored"], (ToolResult("refund_order", True),))
    assert (call.run_id, call.trace_id) == (TRACE_ID, TRACE_ID)


def test_without_content_each_tool_span_counts_once(driver, store):
    root = build_span(age_seconds=5)
    tool = build_failed_tool_span(root, {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"})
    steps = [build_chat_span(None, parent=root, age_seconds=age) for age in (4, 2, 1)]
    driver.send(build_trace_request(*steps, tool, root))

    expected = [(1, ()), (2, (ToolResult("search", True),)), (3, ())]
    assert [(call.step, call.tool_results) for call in load_calls(driver, store)] == expected


def test_spans_that_are_whole_traces_are_chained_by_their_history(driver, store):
    history = [QUESTION, {"role": "assistant", "content": "Why?"}, {"role": "user", "content": "It broke."}]
    driver.send(build_trace_request(build_history_span(history[:1], "Why?", age_seconds=2)))
    driver.send(build_trace_request(build_history_span(history, "I see.", trace_id=os.urandom(16).hex())))

    assert [(call.run_id, call.step) for call in load_calls(driver, store)] == [(TRACE_ID, 1), (TRACE_ID, 2)]


@pytest.mark.parametrize(
    "attributes",
    [
        {"gen_ai.request.temperature": 0, "gen_ai.request.max_tokens": 64},
        {"ai.settings.temperature": 0, "ai.settings.maxOutputTokens": 64},
        {"openinference.span.kind": "LLM", "llm.invocation_parameters": '{"temperature": 0, "max_tokens": 64}'},
    ],
)
def test_request_parameters_and_the_service_version_are_recorded(driver, store, attributes):
    request = build_trace_request(build_chat_span(attributes=attributes | {"server.address": "llm.example.com"}))
    request["resourceSpans"][0]["resource"]["attributes"] += encode_attributes({"service.version": "2.1"})
    driver.send(request)

    [call] = load_calls(driver, store)
    assert (call.temperature, call.max_tokens, call.release, call.provider_host) == (0, 64, "2.1", "llm.example.com")

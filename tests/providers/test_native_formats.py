"""The wire formats of Anthropic, Gemini and Bedrock, without their SDKs."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard import checks, pricing
from llmguard.evidence import find_sources
from llmguard.providers import ANTHROPIC_MESSAGES as MESSAGES
from llmguard.providers import BEDROCK_CONVERSE as CONVERSE
from llmguard.providers import GEMINI_GENERATE_CONTENT as GEMINI
from llmguard.providers import ToolChoice, detect_wire_format
from llmguard.providers.gemini_schema import convert_schema
from llmguard.records import Scope, ToolCall, Transcript
from llmguard.settings import Price, Settings
from tests.support import sdks
from tests.support.provider import encode_events
from tests.support.sdks import make_candidate, make_converse_response, make_message

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
POLICY = "Refunds take five days."
ENCODED_POLICY = base64.b64encode(POLICY.encode()).decode()
CALL = {"name": "find", "input": {"city": "Oslo"}}
REQUESTS = {
    MESSAGES: {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "find", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "find"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "document", "source": {"type": "text", "data": POLICY}},
                    {"type": "text", "text": "When?"},
                ],
            },
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "id": "c1", **CALL}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Sunny."}]},
        ],
    },
    GEMINI: {
        "system_instruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"function_declarations": [{"name": "find", "parameters": {**SCHEMA, "type": "OBJECT"}}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["find"]}},
        "generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": SCHEMA},
        "contents": [
            {"parts": [{"inlineData": {"mimeType": "text/plain", "data": ENCODED_POLICY}}, {"text": "When?"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Hm.", "thought": True},
                    {"functionCall": {"id": "c1", "name": "find", "args": CALL["input"]}},
                ],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"id": "c1", "name": "find", "response": {"result": "Sunny."}}}],
            },
        ],
    },
    CONVERSE: {
        "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "find", "inputSchema": {"json": SCHEMA}}}],
            "toolChoice": {"tool": {"name": "find"}},
        },
        "outputConfig": {"textFormat": {"structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}}}},
        "messages": [
            {
                "role": "user",
                "content": [{"document": {"format": "txt", "source": {"bytes": ENCODED_POLICY}}}, {"text": "When?"}],
            },
            {"role": "assistant", "content": [{"toolUse": {"toolUseId": "c1", **CALL}}]},
            {"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": "Sunny."}]}}]},
        ],
    },
}


def parse_request(wire_format, body, url=""):
    return wire_format.parse_request(url, {}, json.dumps(body).encode())


def parse_response(wire_format, body):
    return wire_format.parse_response(json.dumps(body).encode())


def parse_stream(wire_format, chunks):
    parser = wire_format.create_stream_parser()
    for byte in b"".join(chunks):
        parser.feed(bytes([byte]))
    return parser.build_reply()


@pytest.mark.parametrize(
    ("path", "wire_format", "model"),
    [
        ("/v1/messages?beta=true", MESSAGES, None),
        ("/v1/projects/p/locations/l/publishers/anthropic/models/claude@1:streamRawPredict", MESSAGES, "claude@1"),
        ("/v1beta/models/gemini-2.5-pro:streamGenerateContent?alt=sse", GEMINI, "gemini-2.5-pro"),
        ("/model/arn%3Aaws%3Abedrock%3Aus-east-1%3A123%3Ainference-profile%2Fus.m%3A0/converse", CONVERSE, "us.m:0"),
        ("/v1/threads/t/messages", None, None),
        ("/v1/messages/count_tokens", None, None),
        ("/v1beta/models/gemini-2.5-pro:countTokens", None, None),
    ],
)
def test_path_selects_the_format_and_the_model(path, wire_format, model):
    assert detect_wire_format(path) is wire_format
    assert (wire_format and parse_request(wire_format, {}, path).model) == model


@pytest.mark.parametrize("wire_format", REQUESTS)
def test_request_gives_schema_tools_prompt_and_sources(wire_format):
    request = parse_request(wire_format, REQUESTS[wire_format])
    assert json.loads(request.schema) == json.loads(request.tools["find"]) == SCHEMA
    assert (request.expects_json, request.tool_choice) == (True, ToolChoice(True, ("find",)))
    assert (request.system, request.prompt.query, request.prompt.partial) == ("Be brief.", "When?", False)
    *_, assistant, result = request.prompt.messages
    assert (assistant.tool_calls, result.tool_call_id) == ((ToolCall("find", '{"city":"Oslo"}', id="c1"),), "c1")
    assert [source.text for source in find_sources(Transcript("Soon.", request.prompt))][-2:] == [
        POLICY,
        "Result of find:\nSunny.",
    ]


@pytest.mark.parametrize(
    ("wire_format", "body", "is_replayable"),
    [
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, False),
        (
            MESSAGES,
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]}]},
            True,
        ),
        (GEMINI, {"tools": [{"googleSearch": {}}]}, False),
        (GEMINI, {"cachedContent": "cachedContents/1"}, True),
        (CONVERSE, {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}, False),
        (CONVERSE, {"messages": [{"role": "user", "content": [{"image": {}}]}]}, True),
    ],
)
def test_hidden_context_makes_the_prompt_partial(wire_format, body, is_replayable):
    request = parse_request(wire_format, body)
    assert request.prompt.partial
    assert (wire_format.build_replay_body(request.body) is not None) == is_replayable


@pytest.mark.parametrize(
    ("wire_format", "response", "failures"),
    [
        (MESSAGES, make_message("Hi", stop_reason="max_tokens"), ["truncated"]),
        (MESSAGES, make_message("Hi", stop_reason="model_context_window_exceeded"), ["truncated"]),
        (MESSAGES, make_message(stop_reason="refusal"), ["refused"]),
        (MESSAGES, make_message(stop_reason="pause_turn"), []),
        (MESSAGES, make_message("{}", stop_reason="schema_enforcement_failed"), ["parse"]),
        (MESSAGES, make_message({"type": "thinking", "thinking": "Hm."}), ["empty"]),
        (GEMINI, make_candidate("Hi", finish_reason="MAX_TOKENS"), ["truncated"]),
        (GEMINI, make_candidate("Hi", finish_reason=2), ["truncated"]),
        (GEMINI, make_candidate(finish_reason="RECITATION"), ["refused"]),
        (GEMINI, make_candidate(finish_reason="IMAGE_PROHIBITED_CONTENT"), ["refused"]),
        (GEMINI, {"promptFeedback": {"blockReason": "OTHER"}}, ["refused"]),
        (GEMINI, make_candidate({"text": "Hm.", "thought": True}), ["empty"]),
        (GEMINI, make_candidate({"inlineData": {}}), []),
        (CONVERSE, make_converse_response("Hi", stop_reason="max_tokens"), ["truncated"]),
        (CONVERSE, make_converse_response("No", stop_reason="guardrail_intervened"), ["refused"]),
        (CONVERSE, make_converse_response(stop_reason="content_filtered"), ["refused"]),
        (CONVERSE, make_converse_response({"reasoningContent": {"reasoningText": {"text": "Hm."}}}), ["empty"]),
    ],
)
def test_stop_reasons_and_thinking_select_the_failed_checks(wire_format, response, failures):
    request, reply = parse_request(wire_format, {}), parse_response(wire_format, response)
    results = checks.check_format(request, reply, Scope(), Settings())
    assert [result.name for result in results if result.outcome != "pass"] == failures


def test_cache_tokens_are_input_at_their_own_rates():
    cache = {"cache_read_input_tokens": 1000, "cache_creation_input_tokens": 300}
    reply = parse_response(MESSAGES, make_message("Hi", **cache, cache_creation={"ephemeral_1h_input_tokens": 100}))
    assert reply.usage.input == 1330
    expected = (30 * 1 + 1000 * 0.1 + 200 * 1.25 + 100 * 2 + 40 * 5) / 1e6
    assert pricing.compute_reply_cost(sdks.CLAUDE_MODEL, reply, {}) == pytest.approx(expected)
    usage = parse_response(CONVERSE, make_converse_response(cacheReadInputTokens=5, cacheWriteInputTokens=7)).usage
    assert (usage.input, usage.cached, usage.cache_write) == (42, 5, 7)


def test_compaction_and_advisor_iterations_are_billed():
    iterations = [
        {"type": "message", "input_tokens": 30, "output_tokens": 40},
        {"type": "compaction", "input_tokens": 100, "output_tokens": 10},
        {"type": "advisor_message", "model": "advisor", "input_tokens": 1000, "output_tokens": 1},
    ]
    reply = parse_response(MESSAGES, make_message("Hi", iterations=iterations))
    assert (reply.usage.input, reply.usage.output) == (1130, 51)
    prices = {"main": Price(input=1, output=2), "advisor": Price(input=10, output=20)}
    assert pricing.compute_reply_cost("main", reply, prices) == pytest.approx((130 + 50 * 2 + 1000 * 10 + 20) / 1e6)


def test_last_gemini_usage_replaces_the_earlier_ones():
    first = make_candidate("Hel", finish_reason=None, toolUsePromptTokenCount=500)
    chunks = [first, make_candidate("lo", thoughtsTokenCount=9)]
    for reply in (parse_stream(GEMINI, encode_events(*chunks)), parse_response(GEMINI, chunks)):
        assert (reply.choices[0].text, reply.usage.input, reply.usage.output, reply.finished) == ("Hello", 30, 49, True)


def test_streamed_tool_arguments_are_assembled():
    start, *_, stop, end = sdks.make_message_events()
    block = {
        "type": "content_block_start",
        "index": 0,
        "content_block": {"type": "tool_use", "name": "find", "input": {}},
    }
    fragments = ('{"cities":', '["Oslo"]}')
    deltas = [
        {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": text}}
        for text in fragments
    ]
    frames = [
        sdks.encode_frame("contentBlockStart", {"contentBlockIndex": 0, "start": {"toolUse": {"name": "find"}}}),
        *(
            sdks.encode_frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"toolUse": {"input": text}}})
            for text in fragments
        ),
    ]
    calls = [
        {"name": "find"},
        *({"partialArgs": [{"jsonPath": "$.cities[0]", "stringValue": text}]} for text in ("Os", "lo")),
    ]
    replies = [
        parse_stream(MESSAGES, encode_events(start, block, *deltas, stop, end)),
        parse_stream(CONVERSE, frames),
        parse_stream(GEMINI, encode_events(*(make_candidate({"functionCall": call}) for call in calls))),
    ]
    assert [reply.choices[0].tool_calls for reply in replies] == [(ToolCall("find", '{"cities":["Oslo"]}'),)] * 3


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (
            {"type": 5, "min_items": "1", "items": {"type": "STRING"}},
            {"type": "array", "minItems": 1, "items": {"type": "string"}},
        ),
        ({"type": "INTEGER", "enum": ["1"]}, {"type": "integer", "enum": [1]}),
        ({"type": "STRING", "nullable": True}, {"type": ["string", "null"]}),
        ({"enum": ["a"], "nullable": True}, {"anyOf": [{"enum": ["a"]}, {"type": "null"}]}),
        ({"ref": "#/defs/a", "defs": {"a": {}}}, {"$ref": "#/$defs/a", "$defs": {"a": {}}}),
    ],
)
def test_gemini_schema_becomes_json_schema(schema, expected):
    assert convert_schema(schema) == expected


def test_key_in_the_query_is_a_secret():
    assert parse_request(GEMINI, {}, f"/v1/models/m:generateContent?key={sdks.API_KEY}").secrets == (sdks.API_KEY,)


def replace_random_node(data, value):
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 5)):
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value = value.copy()
        value[key] = replace_random_node(data, value[key])
        return value
    return data.draw(st.sampled_from([None, 1, "x", [], {}, [[]], [{}], {"type": []}]))


@pytest.mark.parametrize(
    ("wire_format", "response"),
    [(MESSAGES, make_message("Hi")), (GEMINI, make_candidate("Hi")), (CONVERSE, make_converse_response("Hi"))],
)
@given(st.data())
def test_values_of_the_wrong_type_never_raise(wire_format, response, data):
    request = parse_request(wire_format, replace_random_node(data, REQUESTS[wire_format]))
    reply = parse_response(wire_format, replace_random_node(data, response))
    assert reply.finished or not any(choice.finish_reason for choice in reply.choices)
    assert checks.check_format(request, reply, Scope(), Settings())
    assert request.fingerprint or not request.system


@pytest.mark.parametrize("events_per_chunk", [1, 2, 3, 5, 100])
def test_anthropic_text_is_the_same_for_any_grouping_of_events(events_per_chunk):
    texts = ["a", "\n\nevent: content_block_stop", "b", "c", "d", "e"]
    events = sdks.make_message_events(*texts)
    events.insert(4, {"type": "ping"})
    encoded, parser = sdks.make_message_stream(events).body, MESSAGES.create_stream_parser()
    for start in range(0, len(encoded), events_per_chunk):
        parser.feed(b"".join(encoded[start : start + events_per_chunk]))
    reply = parser.build_reply()
    assert (reply.choices[0].text, reply.usage.output, reply.finished) == ("".join(texts), 40, True)

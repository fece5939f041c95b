import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard.providers import OPENAI_CHAT, get_wire_format
from llmguard.records import ToolCall, Usage
from tests.support.provider import (
    USAGE,
    encode_events,
    make_chat_events,
    make_chunk,
    make_completion,
    make_response,
    make_response_events,
)


def parse_stream(chunks, api="chat"):
    parser = get_wire_format(api).create_stream_parser()
    for fragment in chunks:
        parser.feed(fragment)
    return parser.build_reply()


def parse_body(body, api="chat"):
    return get_wire_format(api).parse_response(json.dumps(body).encode())


def make_tool_delta(index=None, id=None, **function):
    return make_chunk({"tool_calls": [{"index": index, "id": id, "function": function}]})


@given(st.text(min_size=1), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.sampled_from(["chat", "responses"]), st.data())
def test_stream_split_at_any_offset_gives_the_same_reply(text, line_end, api, data):
    encoded_events = (make_chat_events if api == "chat" else make_response_events)(text)
    unescaped = [
        json.dumps(json.loads(e[6:]), ensure_ascii=False).encode() for e in encoded_events if b"[DONE]" not in e[:12]
    ]
    body = b"".join(encode_events(*unescaped)).replace(b"\n", line_end)
    split_offsets = sorted(data.draw(st.sets(st.integers(0, len(body)), max_size=30)))
    reply = parse_stream([body[a:b] for a, b in zip([0, *split_offsets], [*split_offsets, None], strict=True)], api)
    assert (reply.choices[0].text, reply.usage.output, reply.finished) == (text, 40, True)
    assert reply == parse_stream([body[offset : offset + 1] for offset in range(len(body))], api)


NON_TEXT_CHUNKS = [
    make_chunk({"content": "other"}, index=1),
    make_chunk({"content": "x", "refusal": "No."}),
    make_chunk({"content": "x", "tool_calls": [{"index": 0, "id": "t", "function": {"name": "f", "arguments": "{}"}}]}),
    make_chunk({"content": "x"}, "length"),
    make_chunk({"content": "x"}, usage=USAGE),
    make_chunk({"content": "x"}, error={"code": "overloaded"}),
    make_chunk({"content": [{"type": "text", "text": "a part"}]}),
    b"[DONE]",
    b"not JSON",
]


@given(st.lists(st.text(max_size=5), min_size=40, max_size=60), st.sampled_from(NON_TEXT_CHUNKS), st.integers(1, 40))
def test_text_fast_path_does_not_drop_other_events(words, non_text_chunk, index):
    chunks = [make_chunk({"content": "First"}), *(make_chunk({"content": word}) for word in words)]
    encoded_events = encode_events(*chunks[:index], non_text_chunk, *chunks[index:], b"[DONE]")
    assert (
        parse_stream([encoded_events[0], b"".join(encoded_events[1:])])
        == parse_stream([b"".join(encoded_events)])
        == parse_stream(encoded_events)
    )


KEYS = """choices delta message content tool_calls function arguments name index id usage prompt_tokens error type text
output response item status finish_reason refusal audio messages input role tools parameters instructions
tool_choice function_call call_id tool_call_id custom""".split()  # noqa: SIM905
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["message", "text", "system", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=5),
)


@given(ANY_JSON.map(lambda value: json.dumps(value).encode()) | st.binary(), st.sampled_from(["chat", "responses"]))
def test_parsers_never_raise(body, api):
    request = get_wire_format(api).parse_request("", {}, body)
    assert request.system == request.prompt.system
    assert isinstance(request.tools, dict)
    assert request.is_output_tool("x") in (True, False)
    for reply in (get_wire_format(api).parse_response(body), parse_stream([body, *encode_events(body)], api)):
        assert all(isinstance(choice.text, str) for choice in reply.choices)


def test_comments_missing_spaces_and_missing_done_are_accepted():
    first, last = (json.dumps(event).encode() for event in (make_chunk({"content": "Hi"}), make_chunk({}, "stop")))
    reply = parse_stream([b": keep-alive\n\nevent: x\ndata:" + first + b"\n\ndata:\n\ndata:" + last])
    assert (reply.choices[0].text, reply.finished) == ("Hi", True)


def test_event_can_span_lines():
    lines = json.dumps(make_chunk({"content": "Hi"}, "stop"), indent=1).encode().splitlines()
    assert parse_stream([b"".join(b"data: %s\n" % line for line in lines) + b"\n"]).choices[0].text == "Hi"


def test_empty_and_null_choices_are_not_the_first_token():
    parser = OPENAI_CHAT.create_stream_parser()
    null_delta = {"choices": [{"index": 0, "delta": None}]}
    parser.feed(
        b"".join(
            encode_events(make_chunk(), {"choices": None}, null_delta, make_chunk({"role": "assistant", "content": ""}))
        )
    )
    assert not parser.started
    parser.feed(b"".join(encode_events(make_chunk({"content": "Hi"}, "stop"), make_chunk(usage=USAGE))))
    assert parser.started
    assert parser.build_reply().usage == Usage(30, 40)


@pytest.mark.parametrize(
    ("extras", "usage"),
    [
        ([{"usage": {"prompt_tokens": 5, "completion_tokens": n}} for n in (1, 2, 3)], Usage(5, 3)),
        ([{"x_groq": {"id": "g"}}, {"x_groq": {"usage": USAGE}}], Usage(30, 40)),
        ([{}], Usage()),
    ],
)
def test_usage_is_the_last_value_or_unknown(extras, usage):
    assert parse_stream(encode_events(*(make_chunk({"content": "a"}, **extra) for extra in extras))).usage == usage


def test_interleaved_choices_are_separated():
    deltas = [make_chunk({"content": text}, index=index) for index, text in [(1, "c"), (0, "a"), (1, "d"), (0, "b")]]
    reply = parse_stream(encode_events(*deltas, make_chunk({}, "stop", 0)))
    assert [choice.text for choice in reply.choices] == ["ab", "cd"]
    assert not reply.finished


@pytest.mark.parametrize("indexes", [(0, 1), (0, 0), (None, None)])
@pytest.mark.parametrize("ids", [("a", "b"), (None, None), ("same", "same")])
def test_tool_deltas_are_merged_into_calls(indexes, ids):
    deltas = []
    for index, id, name, value in zip(indexes, ids, ["weather", "time"], ["1", "2"], strict=True):
        deltas += [make_tool_delta(index, id, name=name, arguments=None), make_tool_delta(index, arguments='{"x":')]
        deltas += [make_tool_delta(index, arguments=value + "}")]
    assert parse_stream(encode_events(*deltas)).choices[0].tool_calls == (
        ToolCall("weather", '{"x":1}', id=ids[0]),
        ToolCall("time", '{"x":2}', id=ids[1]),
    )


def test_name_repeated_in_each_delta_is_one_call():
    deltas = [make_tool_delta(0, "a", name="find", arguments=fragment) for fragment in ('{"x":', "1}", "")]
    assert parse_stream(encode_events(*deltas)).choices[0].tool_calls == (ToolCall("find", '{"x":1}', id="a"),)


def test_answer_excludes_reasoning():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "Yes"}]
    assert parse_body(make_completion(parts, reasoning="hm")).choices[0].answer == "Yes"
    choice = parse_body(make_completion("<think>hm</think>\n\nYes")).choices[0]
    assert (choice.text, choice.answer) == ("<think>hm</think>\n\nYes", "Yes")


def test_empty_placeholders_are_not_tool_calls_or_audio():
    choice = parse_body(
        make_completion("4", function_call={"name": "", "arguments": ""}, audio={"id": ""}, refusal="")
    ).choices[0]
    assert (choice.tool_calls, choice.other_output, choice.refusal) == ((), False, None)


def test_error_is_identified_by_code_not_message():
    error = {"error": {"code": "bad_key", "message": "Incorrect key sk-123"}}
    assert (
        parse_body(error).error == parse_stream(encode_events(make_chunk({"content": "a"}), error)).error == "bad_key"
    )
    assert parse_body({"error": {"code": "key sk-123 is wrong"}}).error == "provider_error"
    failed = {"type": "response.failed", "response": make_response("", "failed", error={"code": "server_error"})}
    assert parse_stream(encode_events(failed), "responses").error == "server_error"


def test_incomplete_response_has_finish_reason_length():
    body = make_response("Once", "incomplete", incomplete_details={"reason": "max_output_tokens"})
    assert parse_body(body, "responses").choices[0].finish_reason == "length"


def test_nan_and_lone_surrogates_are_accepted():
    body = json.dumps({**make_completion("a\ud83d"), "score": float("nan")}).encode()
    assert OPENAI_CHAT.parse_response(body).choices[0].text == "a?"

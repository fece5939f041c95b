import asyncio
from contextlib import ExitStack

import openai
import pydantic
import pytest

import llmguard
from tests.support import create_completion, get_metric_value
from tests.support.provider import RawResponse


def configure_on_fail(action, **settings):
    llmguard.configure(workflows={"default": {"json": True, "on_fail": action, **settings}})


class Count(pydantic.BaseModel):
    n: int


def test_retry_sends_failure_reasons_and_returns_new_reply(client, provider, get_log_events):
    configure_on_fail("retry")
    provider.script("Sure!", '{"n": 1}')
    with llmguard.watch() as call:
        reply = create_completion(
            client, extra_body={"top_k": 3}, extra_headers={"Idempotency-Key": "k", "X-Team": "a"}
        )
    again = provider.requests[1]
    assert reply.choices[0].message.content == call.output == '{"n": 1}'
    assert [message["role"] for message in again.json["messages"]] == ["user", "assistant", "user"]
    assert call.calls[0].failures[0].reason in again.json["messages"][2]["content"]
    assert (again.json["top_k"], again.headers["X-Team"], again.headers["Idempotency-Key"]) == (3, "a", None)
    assert [event["retry_of"] for event in get_log_events()] == [None, call.calls[0].id]
    assert (
        get_metric_value("llmguard_checks_total", check="parse")
        == get_metric_value("llmguard_checks_total", outcome="fail")
        == 1
    )
    assert get_metric_value("llmguard_retries_total", outcome="pass") == 1


def test_exhausted_retries_return_last_reply(client, provider):
    configure_on_fail("retry", max_retries=2)
    with llmguard.watch() as call:
        assert client.responses.create(model="m", input="Count.").output_text == "Hello there."
    assert [len(request.json["input"]) for request in provider.requests[1:]] == [3, 5]
    assert not call.passed


def test_retry_recovers_from_parse_validation_error(provider):
    async def main():
        async with llmguard.wrap(openai.AsyncOpenAI(base_url=provider.url, api_key="test")) as client:
            return await client.chat.completions.parse(model="m", messages=[], response_format=Count)

    configure_on_fail("retry")
    provider.script('{"n": "many"}', '{"n": 2}')
    assert asyncio.run(main()).choices[0].message.parsed == Count(n=2)
    with pytest.raises(pydantic.ValidationError):
        asyncio.run(main())


@pytest.mark.parametrize("parse", [False, True])
def test_raise_includes_reply_and_is_not_retried_by_sdk(client, provider, parse):
    configure_on_fail("raise")
    completions = client.with_options(max_retries=3).chat.completions
    with pytest.raises(llmguard.CheckFailed, match="parse") as caught:
        (completions.parse if parse else completions.create)(
            model="m", messages=[], response_format=Count if parse else openai.omit
        )
    assert caught.value.reply.choices[0].message.content == "Hello there."
    assert len(provider.requests) == 1


def test_raise_stops_a_leak(client, provider):
    llmguard.configure(canaries=["zebra-7731"], workflows={"default": {"on_fail": "raise"}})
    assert create_completion(client).choices
    provider.answer = "It is zebra-7731."
    with pytest.raises(llmguard.CheckFailed, match="secrets") as caught:
        create_completion(client)
    assert "zebra" not in str(caught.value)


def test_stream_is_never_retried(client, provider):
    configure_on_fail("retry")
    list(create_completion(client, stream=True))
    assert len(provider.requests) == 1


def test_stream_raises_after_its_last_chunk(client, provider):
    async def main():
        async with llmguard.wrap(openai.AsyncOpenAI(base_url=provider.url, api_key="test")) as client:
            async for each in await create_completion(client, stream=True):
                seen.append(each)

    configure_on_fail("raise")
    seen = []
    with pytest.raises(llmguard.CheckFailed) as caught:
        seen.extend(create_completion(client, stream=True))
    with pytest.raises(llmguard.CheckFailed):
        asyncio.run(main())
    assert (len(seen), caught.value.reply) == (12, "Hello there.")


INVALID_JSON = RawResponse({"error": {"code": "json_validate_failed", "failed_generation": '{"n": '}}, 400)
FILTERED = RawResponse({"error": {"code": "content_filter", "message": "The prompt was filtered."}}, 400)


def test_invalid_json_reported_as_http_400_is_retried(client, provider):
    configure_on_fail("retry")
    provider.script(INVALID_JSON, '{"n": 1}')
    with llmguard.watch() as block:
        assert create_completion(client).choices[0].message.content == '{"n": 1}'
    assert [[failure.name for failure in call.failures] for call in block.calls] == [["parse"], []]


@pytest.mark.parametrize(
    ("action", "response", "stream", "expected_failures"),
    [
        ("retry", INVALID_JSON, False, ["parse", "parse"]),
        ("retry", INVALID_JSON, True, ["parse"]),
        ("raise", INVALID_JSON, False, ["parse"]),
        ("retry", FILTERED, False, ["refused"]),
        ("retry", RawResponse({"error": {"code": "invalid_value"}}, 400), False, []),
    ],
)
def test_http_400_that_is_not_repaired_raises_the_sdk_error(
    client, provider, action, response, stream, expected_failures
):
    configure_on_fail(action)
    provider.answer = response
    with llmguard.watch() as block, pytest.raises(openai.BadRequestError):
        create_completion(client, stream=stream)
    assert [failure.name for call in block.calls for failure in call.failures] == expected_failures
    assert len(provider.requests) == max(1, len(expected_failures))


def test_retry_in_a_conversation_sends_only_the_correction(client, provider):
    configure_on_fail("retry")
    provider.script("Sure!", '{"n": 1}')
    client.responses.create(model="m", input="Count.", conversation="conv_1")
    retry = provider.requests[1].json
    assert (retry["conversation"], [item["role"] for item in retry["input"]]) == ("conv_1", ["user"])


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("accessor", ["with_raw_response", "with_streaming_response"])
def test_raise_applies_to_what_a_raw_response_parses(client, provider, accessor, is_stream):
    llmguard.configure(workflows={"extract": {"on_fail": "raise"}})
    provider.answer = "not JSON"
    create = getattr(client.chat.completions, accessor).create
    options = {"model": "m", "messages": [], "stream": is_stream, "response_format": {"type": "json_object"}}
    with pytest.raises(llmguard.CheckFailed, match="parse"), llmguard.watch("extract"), ExitStack() as stack:
        response = create(**options)
        list((stack.enter_context(response) if accessor == "with_streaming_response" else response).parse())

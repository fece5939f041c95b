import asyncio

import pydantic
import pytest

import llmguard
from llmguard.testing import capture
from tests.support import get_check_outcomes, sdks
from tests.support.provider import RawResponse

anthropic = pytest.importorskip("anthropic", reason="pip install '.[test-sdks]'")

REQUEST = {"model": sdks.CLAUDE_MODEL, "max_tokens": 99, "messages": [{"role": "user", "content": "Hello?"}]}
STREAM = sdks.make_message_stream(sdks.make_message_events("Hello ", "there."))


class Order(pydantic.BaseModel):
    quantity: int


@pytest.fixture
def client(provider):
    provider.answer = sdks.make_message("Hello there.")
    return llmguard.wrap(sdks.create_anthropic_client(sdks.get_origin(provider)))


@pytest.mark.parametrize("is_beta", [False, True])
def test_helpers_and_raw_responses_are_recorded(provider, client, is_beta):
    messages = client.with_options(timeout=5).beta.messages if is_beta else client.messages
    with llmguard.watch() as block:
        messages.with_raw_response.create(**REQUEST).parse()
        with messages.with_streaming_response.create(**REQUEST) as response:
            response.parse()
        provider.script(STREAM, {"input_tokens": 3})
        with messages.stream(**REQUEST) as stream:
            assert "".join(stream.text_stream) == "Hello there."
        messages.count_tokens(model=REQUEST["model"], messages=REQUEST["messages"])
    assert [(call.status, call.output) for call in block.calls] == [("ok", "Hello there.")] * 3
    assert llmguard.call_of(stream).id == block.calls[2].id


def test_parse_checks_the_schema_and_retries(provider, client):
    llmguard.configure(workflows={"default": {"on_fail": "retry"}})
    provider.script(sdks.make_message('{"quantity": "many"}'), sdks.make_message('{"quantity": 5}'))
    with capture() as captured:
        assert client.messages.parse(**REQUEST, output_format=Order).parsed_output == Order(quantity=5)
    assert [get_check_outcomes(call)["schema"] for call in captured.calls] == ["fail", "pass"]


@pytest.mark.parametrize("middleware", [[], [lambda request, call_next: call_next(request)]])
def test_retries_of_the_sdk_are_attempts_of_one_call(provider, get_log_events, middleware):
    client = llmguard.wrap(
        sdks.create_anthropic_client(sdks.get_origin(provider), max_retries=1, middleware=middleware)
    )
    provider.script(RawResponse({}, 529, {"retry-after-ms": "1"}), STREAM)
    list(client.messages.create(**REQUEST, stream=True))
    assert [(event["status"], event["attempts"]) for event in get_log_events()] == [("ok", 2)]


def test_filtered_output_is_a_refusal(provider, client):
    error = {"type": "invalid_request_error", "message": "Output blocked by content filtering policy"}
    provider.script(RawResponse({"type": "error", "error": error}, 400))
    with capture() as captured, pytest.raises(anthropic.BadRequestError):
        client.messages.create(**REQUEST)
    assert [failure.name for failure in captured.calls[0].failures] == ["refused"]


@pytest.mark.parametrize("class_name", ["AsyncAnthropic", "AsyncAnthropicVertex", "AsyncAnthropicBedrock"])
def test_async_calls_are_recorded(provider, class_name):
    frames = sdks.make_frame_stream(sdks.make_invoke_frames(sdks.make_message_events("Hello ", "there.")))
    provider.script(sdks.make_message("Hello there."), frames if "Bedrock" in class_name else STREAM)

    async def send_requests():
        async with llmguard.wrap(sdks.create_anthropic_client(sdks.get_origin(provider), class_name)) as client:
            await client.beta.messages.create(**REQUEST)
            async with client.messages.stream(**REQUEST) as stream:
                return await stream.get_final_text()

    with capture() as captured:
        assert asyncio.run(send_requests()) == "Hello there."
    assert [(call.status, call.output) for call in captured.calls] == [("ok", "Hello there.")] * 2

import gzip
import json

import openai
import pytest

import llmguard
from tests.support import get_metric_value
from tests.support.provider import RawResponse, make_chat_events, make_completion, make_stream
from tests.support.servers import CHAT_PATH, CHAT_REQUEST, wait_for_stored_calls

STRICT = {"X-LLMGuard-Workflow": "strict"}


def configure_on_fail(action, **options):
    llmguard.configure(workflows={"strict": {"json": True, "on_fail": action, **options}})


def test_failed_reply_is_forwarded_with_check_headers_by_default(sidecar, provider):
    configure_on_fail("log")
    provider.script("not json", '{"days": 5}')
    bad, good = sidecar.post_chat(STRICT), sidecar.post_chat(STRICT)
    assert bad.json == make_completion("not json")
    header_values = [
        (item.headers["X-LLMGuard-Passed"], item.headers["X-LLMGuard-Failed-Checks"]) for item in (bad, good)
    ]
    assert header_values == [("false", "parse"), ("true", None)]


def test_raise_returns_non_retryable_error_with_reply(sidecar, provider):
    configure_on_fail("raise")
    provider.answer = RawResponse(
        gzip.compress(json.dumps(make_completion("oops")).encode()), headers={"Content-Encoding": "gzip"}
    )
    with pytest.raises(openai.UnprocessableEntityError) as exception_info:
        sidecar.create_client(max_retries=3).chat.completions.create(**CHAT_REQUEST, extra_headers=STRICT)
    error = exception_info.value.body
    assert (error["code"], error["reply"], error["failures"][0]["check"]) == (
        "check_failed",
        make_completion("oops"),
        "parse",
    )
    assert (error["call_id"], exception_info.value.response.headers["x-should-retry"]) == (
        wait_for_stored_calls(1)[0].id,
        "false",
    )


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_raise_ends_a_bad_stream_with_an_error_after_its_chunks(sidecar, provider, api):
    configure_on_fail("raise")
    provider.answer = "not json"
    client, chunks = sidecar.create_client(default_headers=STRICT), []
    with pytest.raises(openai.APIError, match="parse") as exception_info:
        if api == "chat":
            chunks.extend(client.chat.completions.create(**CHAT_REQUEST, stream=True))
        else:
            chunks.extend(client.responses.create(model="gpt-4o-mini", input="Hi", stream=True))
    assert len(chunks) >= 5
    assert exception_info.value.body["reply"] == "not json"
    assert provider.requests[0].headers["Accept-Encoding"] == "identity"


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_raise_finds_the_end_of_a_stream_however_it_is_split(sidecar, provider, size, line_end):
    configure_on_fail("raise")
    good, bad = (b"".join(make_chat_events(text)).replace(b"\n", line_end) for text in ('"data: [DONE]"', "no"))
    provider.script(
        *(make_stream([body[start : start + size] for start in range(0, len(body), size)]) for body in (good, bad))
    )
    assert sidecar.post_chat(STRICT, stream=True).body == good
    before, _, error = sidecar.post_chat(STRICT, stream=True).body.partition(b"\n\nevent: error\ndata: ")
    assert (before, json.loads(error)["error"]["code"]) == (bad.partition(b"data: [DONE]")[0], "check_failed")


def test_retry_sends_failure_reasons(sidecar, provider):
    configure_on_fail("retry")
    provider.script(make_completion("not json"), '{"days": 5}')
    headers = {**STRICT, "Idempotency-Key": "first", "Content-Encoding": "gzip"}
    response = sidecar.send("POST", CHAT_PATH, gzip.compress(json.dumps(CHAT_REQUEST).encode()), headers)
    first, second = wait_for_stored_calls(2)
    retry_request = provider.requests[1]
    assert (response.json, response.headers["X-LLMGuard-Call-Id"]) == (make_completion('{"days": 5}'), second.id)
    assert (second.retry_of, get_metric_value("llmguard_retries_total", outcome="pass")) == (first.id, 1)
    assert "parse" in retry_request.json["messages"][-1]["content"]
    assert {"Idempotency-Key", "Content-Encoding"}.isdisjoint(retry_request.headers)


def test_exhausted_retries_return_last_reply(sidecar, provider):
    configure_on_fail("retry", max_retries=2)
    provider.script("one", "two", "three", "four")
    response = sidecar.post_chat(STRICT)
    assert (response.json, response.headers["X-LLMGuard-Failed-Checks"]) == (make_completion("three"), "parse")


@pytest.mark.parametrize("action", ["retry", "raise"])
def test_providers_error_is_not_a_failed_check(sidecar, provider, action):
    configure_on_fail(action)
    provider.answer = RawResponse({"error": {"message": "slow down"}}, 429)
    assert [sidecar.post_chat(STRICT, stream=streamed).status for streamed in (False, True)] == [429, 429]
    assert len(provider.requests) == 2


def test_json_that_the_provider_rejected_is_retried(sidecar, provider):
    configure_on_fail("retry")
    error = {"error": {"code": "json_validate_failed", "failed_generation": '{"days": '}}
    provider.script(RawResponse(gzip.compress(json.dumps(error).encode()), 400, {"Content-Encoding": "gzip"}), "{}")
    assert sidecar.post_chat(STRICT).json == make_completion("{}")
    assert sorted(call.failed_checks for call in wait_for_stored_calls(2)) == [[], ["parse"]]


def test_content_filter_error_is_forwarded_and_recorded_as_a_refusal(sidecar, provider):
    error = {"error": {"code": "content_filter", "message": "The prompt was filtered."}}
    provider.script(RawResponse(error, 400))
    response = sidecar.post_chat()
    assert (response.status, response.json) == (400, error)
    [call] = wait_for_stored_calls(1)
    assert (call.status, call.failed_checks) == ("ok", ["refused"])

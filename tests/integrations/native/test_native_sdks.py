"""The behaviour that the Anthropic, Gemini and Bedrock wrappers have in common."""

import gc
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import llmguard
from llmguard.testing import capture
from tests.support import get_check_outcomes, get_metric_value, sdks, wait_until
from tests.support.provider import RawResponse, encode_events, make_stream


class AnthropicDriver:
    package, model, secrets = "anthropic", sdks.CLAUDE_MODEL, (sdks.API_KEY,)
    create_client = staticmethod(sdks.create_anthropic_client)
    make_response = staticmethod(sdks.make_message)

    def make_stream(self, *texts):
        return sdks.make_message_stream(sdks.make_message_events(*texts))

    def make_failing_stream(self):
        error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
        return sdks.make_message_stream([*sdks.make_message_events("Hel")[:3], error])

    def send_request(self, client, **options):
        messages = [{"role": "user", "content": "Hello?"}]
        return client.messages.create(model=self.model, max_tokens=99, messages=messages, **options)

    def open_stream(self, client):
        return self.send_request(client, stream=True)

    def serialize(self, value):
        return value.model_dump()


class AnthropicVertexDriver(AnthropicDriver):
    def create_client(self, base_url):
        return sdks.create_anthropic_client(base_url, "AnthropicVertex")


class AnthropicBedrockDriver(AnthropicDriver):
    model = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
    secrets = (sdks.AWS_ACCESS_KEY_ID, sdks.AWS_SECRET_KEY, sdks.AWS_SESSION_TOKEN)

    def create_client(self, base_url):
        return sdks.create_anthropic_client(base_url, "AnthropicBedrock")

    def make_stream(self, *texts):
        return sdks.make_frame_stream(sdks.make_invoke_frames(sdks.make_message_events(*texts)))

    def make_failing_stream(self):
        error = sdks.encode_frame("throttlingException", {"message": "Too many requests"}, "exception")
        return sdks.make_frame_stream([*sdks.make_invoke_frames(sdks.make_message_events("Hel")[:3]), error])


class GeminiDriver:
    package, model, secrets = "google.genai", sdks.GEMINI_MODEL, (sdks.API_KEY,)
    create_client = staticmethod(sdks.create_gemini_client)
    make_response = staticmethod(sdks.make_candidate)
    make_stream = staticmethod(sdks.make_candidate_stream)

    def make_failing_stream(self):
        error = {"error": {"code": 503, "status": "UNAVAILABLE"}}
        return make_stream(encode_events(sdks.make_candidate("Hel", finish_reason=None), error))

    def send_request(self, client):
        return client.models.generate_content(model=self.model, contents="Hello?")

    def open_stream(self, client):
        return client.models.generate_content_stream(model=self.model, contents="Hello?")

    def serialize(self, value):
        return value.model_dump(exclude={"sdk_http_response", "automatic_function_calling_history"})


class GeminiVertexDriver(GeminiDriver):
    def create_client(self, base_url):
        return sdks.create_gemini_client(base_url, vertex=True)


class ConverseDriver:
    package, model, secrets = "boto3", sdks.NOVA_MODEL, AnthropicBedrockDriver.secrets
    create_client = staticmethod(sdks.create_bedrock_client)
    make_response = staticmethod(sdks.make_converse_response)

    def make_stream(self, *texts):
        return sdks.make_frame_stream(sdks.make_converse_frames(*texts))

    def make_failing_stream(self):
        error = sdks.encode_frame("throttlingException", {"message": "Too many requests"}, "exception")
        return sdks.make_frame_stream([*sdks.make_converse_frames("Hel")[:2], error])

    def send_request(self, client, operation="converse"):
        return getattr(client, operation)(modelId=self.model, messages=[{"role": "user", "content": [{"text": "Hi?"}]}])

    def open_stream(self, client):
        return self.send_request(client, "converse_stream")["stream"]

    def serialize(self, value):
        return {name: item for name, item in value.items() if name != "ResponseMetadata"}


DRIVERS = [
    AnthropicDriver,
    AnthropicVertexDriver,
    AnthropicBedrockDriver,
    GeminiDriver,
    GeminiVertexDriver,
    ConverseDriver,
]


@pytest.fixture(params=DRIVERS)
def driver(request):
    pytest.importorskip(request.param.package, reason="pip install '.[test-sdks]'")
    return request.param()


@pytest.fixture
def bare_client(driver, provider):
    return driver.create_client(sdks.get_origin(provider))


@pytest.fixture
def client(bare_client):
    return llmguard.wrap(bare_client)


def assert_same_requests(first, second):
    def get_stable_headers(request):
        return {name: value for name, value in request.headers.items() if name.lower() not in unstable_names}

    unstable_names = ("authorization", "x-amz-date", "amz-sdk-invocation-id")
    assert (first.path, first.body, get_stable_headers(first)) == (second.path, second.body, get_stable_headers(second))


def test_call_is_unchanged_and_recorded(driver, provider, bare_client, client):
    provider.answer = driver.make_response("Hello there.")
    with capture() as captured:
        expected, actual = driver.send_request(bare_client), driver.send_request(client)
    assert (type(actual), driver.serialize(actual)) == (type(expected), driver.serialize(expected))
    assert_same_requests(*provider.requests)
    (call,) = captured.calls
    assert (call.output, call.passed, call.reply.usage.input, call.reply.usage.output) == ("Hello there.", True, 30, 40)
    assert call.cost_usd > 0
    assert llmguard.call_of(actual).id == call.id
    assert llmguard.call_of(expected) is None
    assert isinstance(client, type(bare_client))
    assert llmguard.wrap(client) is client


def test_stream_is_unchanged_and_recorded(driver, provider, bare_client, client, get_log_events):
    provider.answer = driver.make_stream("Hello ", "there.")
    with llmguard.watch("chat") as block:
        expected, actual = (list(map(driver.serialize, driver.open_stream(each))) for each in (bare_client, client))
    assert actual == expected
    assert_same_requests(*provider.requests)
    assert [call.output for call in block.calls] == ["Hello there."]
    (event,) = get_log_events()
    assert (event["workflow"], event["model"], event["status"]) == ("chat", driver.model, "ok")
    assert (event["input_tokens"], event["output_tokens"]) == (30, 40)
    assert event["ttft_ms"] <= event["latency_ms"]


@pytest.mark.parametrize("method", ["send_request", "open_stream"])
def test_http_error_is_unchanged_and_recorded(driver, provider, bare_client, client, method):
    provider.answer = RawResponse({"error": {"code": 429, "message": "Slow down"}, "message": "Slow down"}, 429)
    errors = []
    with capture() as captured:
        for each in (bare_client, client):
            with pytest.raises(Exception, match="Slow down") as raised:
                list(getattr(driver, method)(each))
            errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]
    assert [(call.status, call.error) for call in captured.calls] == [("error", "http_429")]


def test_error_event_in_a_stream_is_an_error(driver, provider, client):
    provider.answer = driver.make_failing_stream()
    with capture() as captured, pytest.raises(Exception, match=r"Overloaded|Too many|UNAVAILABLE"):
        list(driver.open_stream(client))
    assert [(call.status, call.output) for call in captured.calls] == [("error", "Hel")]


def test_dropped_connection_is_an_error(driver, provider, client):
    provider.answer = RawResponse(b"{", disconnect=True)
    with capture() as captured, pytest.raises(Exception) as raised:
        driver.send_request(client)
    assert [(call.status, call.error) for call in captured.calls] == [("error", raised.type.__name__)]


@pytest.mark.parametrize("is_closed", [True, False])
def test_unfinished_stream_is_aborted(driver, provider, client, is_closed):
    provider.answer = driver.make_stream("Hello ", "there.")
    with capture() as captured:
        stream = driver.open_stream(client)
        next(iter(stream))
        if is_closed:
            stream.close()
        else:
            del stream
            gc.collect()
    assert [call.status for call in captured.calls] == ["aborted"]


def test_on_fail_retries_in_the_native_format(driver, provider, client):
    llmguard.configure(workflows={"default": {"keywords": ["refund"], "on_fail": "retry"}})
    provider.script(driver.make_response("No idea."), driver.make_response("A refund."))
    with capture() as captured:
        reply = driver.send_request(client)
    assert [call.passed for call in captured.calls] == [False, True]
    assert llmguard.call_of(reply).output == "A refund."
    first, second = provider.requests
    key = "contents" if "contents" in first.json else "messages"
    question, answer, correction = second.json[key]
    assert (second.path, second.json | {key: [question]}) == (first.path, first.json)
    assert "No idea." in json.dumps(answer)
    assert "lacks these keywords" in json.dumps(correction)


def test_on_fail_raises_with_the_reply_and_after_a_stream(driver, provider, bare_client, client):
    llmguard.configure(workflows={"default": {"keywords": ["refund"], "on_fail": "raise"}})
    provider.answer = driver.make_response("No idea.")
    with pytest.raises(llmguard.CheckFailed) as raised:
        driver.send_request(client)
    assert driver.serialize(raised.value.reply) == driver.serialize(driver.send_request(bare_client))
    provider.answer, chunks = driver.make_stream("No ", "idea."), []
    with pytest.raises(llmguard.CheckFailed, match="keywords"):
        chunks.extend(driver.open_stream(client))
    assert len(chunks) == len(list(driver.open_stream(bare_client)))


def test_credentials_reach_no_sink(driver, provider, client, get_log_events):
    llmguard.configure(sample_rate=1)
    provider.answer = driver.make_response(f"Use {' and '.join(driver.secrets)} for that.")
    call = llmguard.call_of(driver.send_request(client))
    assert get_check_outcomes(call)["secrets"] == "fail"
    sinks = repr(get_log_events()).encode() + b"".join(path.read_bytes() for path in Path().rglob("*.db*"))
    assert call.id.encode() in sinks
    assert not [secret for secret in driver.secrets if secret.encode() in sinks]


def test_consistency_runs_repeat_a_streamed_request_with_its_credentials(driver, provider, client):
    llmguard.configure(sample_rate=1, workflows={"default": {"consistency_runs": 2}})
    provider.answer = driver.make_stream("Hello ", "there.")
    list(driver.open_stream(client))
    llmguard.flush()
    wait_until(lambda: get_metric_value("llmguard_consistency_score_sum") == 1, timeout=20)
    original, repeat = provider.requests
    assert (repeat.path, repeat.json) == (original.path, original.json)
    signed_headers = re.search(r"SignedHeaders=([^,]+)", original.headers.get("authorization", ""))
    names = ["authorization", "x-api-key", "x-goog-api-key", *(signed_headers[1].split(";") if signed_headers else ())]
    assert [repeat.headers[name] for name in names] == [original.headers[name] for name in names]


def test_wrapping_an_openai_client_imports_no_other_sdk():
    code = "import sys, openai, llmguard; llmguard.wrap(openai.OpenAI(api_key='test')); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"anthropic", "botocore", "google.genai"} & set(modules)

import httpx
import pytest

import llmguard
from tests.support import sdks

REQUEST = {"model": sdks.CLAUDE_MODEL, "max_tokens": 99, "messages": [{"role": "user", "content": "Hello?"}]}
GEMINI_PATH = f"/v1beta/models/{sdks.GEMINI_MODEL}"


@pytest.fixture(params=["", "/v1"])
def base_url(request, loop, provider):
    """The URL of a sidecar whose upstream has no version, as these SDKs take it, or has one."""
    return loop.start_sidecar(sdks.get_origin(provider) + request.param).base_url.removesuffix("/v1")


def test_anthropic_sdk_works_by_base_url(provider, base_url, get_log_events):
    anthropic = pytest.importorskip("anthropic")
    llmguard.configure(workflows={"default": {"keywords": ["there"], "on_fail": "raise"}})
    stream = sdks.make_message_stream(sdks.make_message_events("No ", "idea."))
    provider.script(sdks.make_message("Hello there."), {"input_tokens": 3}, sdks.make_message("No idea."), stream)
    messages = sdks.create_anthropic_client(base_url).messages
    assert messages.create(**REQUEST).content[0].text == "Hello there."
    assert messages.count_tokens(model=REQUEST["model"], messages=REQUEST["messages"]).input_tokens == 3
    for is_stream in (False, True):
        with pytest.raises(anthropic.APIStatusError, match="lacks these keywords"):
            list(messages.create(**REQUEST, stream=is_stream))
    assert [request.path for request in provider.requests[:2]] == ["/v1/messages", "/v1/messages/count_tokens"]
    assert sdks.API_KEY in str(provider.requests[0].headers)
    assert [(event["model"], event["output_tokens"]) for event in get_log_events()] == [(sdks.CLAUDE_MODEL, 40)] * 3


def test_gemini_sdk_works_by_base_url(provider, base_url, get_log_events):
    errors = pytest.importorskip("google.genai.errors")
    llmguard.configure(workflows={"default": {"keywords": ["there"], "on_fail": "raise"}})
    provider.script(sdks.make_candidate("Hello there."), sdks.make_candidate_stream("No ", "idea."))
    client, request = (
        sdks.create_gemini_client(base_url, api_version="v1beta"),
        {"model": sdks.GEMINI_MODEL, "contents": "Hello?"},
    )
    assert client.models.generate_content(**request).text == "Hello there."
    with pytest.raises(errors.ClientError, match="check_failed"):
        list(client.models.generate_content_stream(**request))
    assert provider.requests[0].path == f"{GEMINI_PATH}:generateContent"
    assert [(event["model"], event["output_tokens"]) for event in get_log_events()] == [(sdks.GEMINI_MODEL, 40)] * 2


def test_key_in_the_query_is_forwarded_but_not_stored(provider, base_url, get_log_events, tmp_path):
    llmguard.configure(sample_rate=1)
    provider.answer = sdks.make_candidate(f"Use {sdks.API_KEY} for that.")
    path = f"{GEMINI_PATH}:generateContent?key={sdks.API_KEY}"
    response = httpx.post(base_url + path, json={"contents": [{"parts": [{"text": "Hi"}]}]}, trust_env=False)
    assert (provider.requests[0].path, response.headers["X-LLMGuard-Failed-Checks"]) == (path, "secrets")
    sinks = repr(get_log_events()).encode() + b"".join(file.read_bytes() for file in tmp_path.rglob("*.db*"))
    assert sdks.API_KEY.encode() not in sinks

import itertools
import time
from email.utils import formatdate

import pytest

from llmguard.errors import JudgeError
from llmguard.judge import endpoint
from llmguard.llm_client import client, throttling
from llmguard.settings import JudgeSettings
from tests.support import find_free_port, get_metric_value
from tests.support.judge import create_judge
from tests.support.provider import RawResponse

PING_REPLY = '{"ready": true}'


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(client, "INITIAL_BACKOFF_SECONDS", 0.001)


def make_error_response(message, status=400, **headers):
    return RawResponse({"error": {"message": message}}, status, headers)


@pytest.mark.parametrize(
    ("host", "variable"),
    [("api.openai.com", "OPENAI_API_KEY"), ("gateway.example", "OPENAI_API_KEY"), ("other-provider.example", "")],
)
def test_openai_key_is_not_sent_to_other_providers(monkeypatch, host, variable):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/v1")
    assert JudgeSettings(model="m", base_url=f"https://{host}/v1").key_variable == variable


def test_api_key_is_read_from_the_configured_variable_and_is_optional(provider, monkeypatch):
    provider.answer = PING_REPLY
    create_judge(provider).ping()
    monkeypatch.setenv("JUDGE_KEY", "sk-secret\n")
    create_judge(provider, api_key_env="JUDGE_KEY", base_url=f"{provider.url}/?api-version=1").ping()
    assert [request.headers["authorization"] for request in provider.requests] == [None, "Bearer sk-secret"]
    assert provider.requests[1].path == "/v1/chat/completions?api-version=1"


@pytest.mark.parametrize("key", ["sk-secret", "sk-secret\nmore", "sk-secret…"])
def test_invalid_key_is_not_retried_or_included_in_errors(provider, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    provider.answer = make_error_response(f"Incorrect API key: {key}", 401)
    with pytest.raises(JudgeError, match="OPENAI_API_KEY") as exception_info:
        create_judge(provider).ping()
    assert "sk-secret" not in repr(exception_info.value)
    assert exception_info.value.__context__ is None
    assert len(provider.requests) <= 1


def test_redirect_is_not_followed(provider):
    provider.answer = RawResponse(b"", 307, {"location": f"{provider.url}/elsewhere"})
    with pytest.raises(JudgeError, match="HTTP 307"):
        create_judge(provider).ping()
    assert len(provider.requests) == 1


@pytest.mark.parametrize("headers", [{"retry-after": "0.3"}, {"retry-after-ms": "300"}])
def test_retry_after_is_honored(provider, headers):
    provider.script(make_error_response("slow down", 429, **headers), PING_REPLY)
    judge, start = create_judge(provider), time.monotonic()
    judge.ping()
    assert time.monotonic() - start >= 0.3
    assert (
        get_metric_value("llmguard_judge_requests_total")
        == get_metric_value("llmguard_judge_requests_total", outcome="ok")
        == 1
    )


def test_long_retry_after_opens_the_circuit_immediately(provider):
    provider.answer = make_error_response(
        "come back later", 429, **{"retry-after": formatdate(time.time() + 900, usegmt=True)}
    )
    judge = create_judge(provider)
    for _ in range(2):
        with pytest.raises(JudgeError, match="rate-limited"):
            judge.ping()
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    "failure",
    [
        make_error_response("oops", 503),
        RawResponse(b"<html>"),
        {"error": {"message": "x"}},
        RawResponse(b"{", disconnect=True),
    ],
)
def test_retries_are_bounded_and_the_failure_is_counted(provider, failure):
    provider.answer = failure
    with pytest.raises(JudgeError):
        create_judge(provider, max_retries=2).ping()
    assert len(provider.requests) == 3
    assert get_metric_value("llmguard_judge_requests_total", outcome="error") == 1


def iter_slow_chunks():
    for _ in itertools.count():
        time.sleep(0.02)
        yield b" "


@pytest.mark.parametrize(
    "stall", [lambda _: RawResponse({}, delay=5), lambda _: RawResponse(iter_slow_chunks())], ids=["silent", "slow"]
)
def test_stalled_response_times_out(provider, stall):
    provider.answer = stall
    with pytest.raises(JudgeError, match="timed out"):
        create_judge(provider, timeout_seconds=0.3, max_retries=0).ping()


def test_connection_failure_is_reported(provider):
    with pytest.raises(JudgeError, match="could not be reached"):
        create_judge(provider, base_url=f"http://127.0.0.1:{find_free_port()}/v1").ping()


def test_circuit_opens_after_repeated_failures_and_then_closes(provider, monkeypatch):
    provider.answer = make_error_response("down", 503)
    judge = create_judge(provider, max_retries=0)
    for _ in range(20):
        with pytest.raises(JudgeError, match="HTTP 503"):
            judge.ping()
    assert len(provider.requests) == throttling.FAILURE_THRESHOLD
    assert get_metric_value("llmguard_judge_requests_total", outcome="error") == 20
    provider.answer, clock = PING_REPLY, time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + throttling.MIN_OPEN_SECONDS)
    judge.ping()


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    "rejected", [["temperature"], ["json_schema"], ["response_format"], ["temperature", "max_tokens", "json_schema"]]
)
def test_rejected_parameter_is_dropped_for_later_requests(provider, rejected, named):
    def make_reply(request):
        unsupported = [name for name in rejected if f'"{name}"'.encode() in request.body]
        return (
            make_error_response(f"Unsupported parameter: '{unsupported[0]}'" if named else "Bad request")
            if unsupported
            else PING_REPLY
        )

    provider.answer = make_reply
    judge = create_judge(provider, max_retries=0)
    judge.ping()
    initial_request_count = len(provider.requests)
    judge.ping()
    assert len(provider.requests) == initial_request_count + 1
    if named and "max_tokens" in rejected:
        assert provider.requests[-1].json["max_completion_tokens"] == 2048


def test_rejection_of_one_prompt_does_not_change_later_parameters(provider):
    provider.script(
        *[make_error_response("Bad request")] * 4,
        make_error_response("maximum context length is 8192 tokens"),
        PING_REPLY,
    )
    judge = create_judge(provider)
    for message in ("HTTP 400", "lower `judge.max_input_chars`"):
        with pytest.raises(JudgeError, match=message):
            judge.ping()
    judge.ping()
    assert provider.requests[-1].body == provider.requests[0].body


@pytest.mark.parametrize("error_count", [1, 2, 3])
def test_transient_unexplained_errors_do_not_drop_parameters(provider, error_count):
    provider.script(*[make_error_response("Bad request")] * error_count)
    provider.answer = PING_REPLY
    judge = create_judge(provider)
    judge.ping()
    judge.ping()
    assert [request.body for request in provider.requests[-2:]] == [provider.requests[0].body] * 2


def reject_response_format(request):
    return make_error_response("Bad request") if "response_format" in request.json else PING_REPLY


def test_unexplained_errors_do_not_drop_parameters_that_the_server_has_accepted(provider):
    judge = create_judge(provider)
    for provider.answer in (PING_REPLY, reject_response_format, PING_REPLY):
        judge.ping()
    assert provider.requests[-1].body == provider.requests[0].body


def test_dropped_parameters_are_tried_again_after_the_ttl(provider, monkeypatch):
    monkeypatch.setattr(endpoint, "FALLBACK_TTL_SECONDS", 0)
    judge = create_judge(provider)
    for provider.answer in (reject_response_format, PING_REPLY):
        judge.ping()
    assert provider.requests[-1].body == provider.requests[0].body


def test_content_filter_error_is_reported_without_another_request(provider):
    provider.answer = RawResponse({"error": {"code": "content_filter", "message": "filtered"}}, 400)
    with pytest.raises(JudgeError, match="content filter"):
        create_judge(provider).ping()
    assert len(provider.requests) == 1


def test_json_that_the_server_rejected_is_repaired_with_the_same_parameters(provider):
    error = {"code": "json_validate_failed", "failed_generation": "The temperature is fine."}
    provider.script(RawResponse({"error": error}, 400), PING_REPLY)
    create_judge(provider).ping()
    first, second = (request.json for request in provider.requests)
    assert second["messages"][2]["content"] == error["failed_generation"]
    assert second | {"messages": None} == first | {"messages": None}

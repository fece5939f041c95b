from contextlib import closing

import pytest

from llmguard.llm_client import CompletionClient, FailureKind, build_chat_url, client
from llmguard.providers import OPENAI_RESPONSES
from tests.support.provider import RawResponse


def send_with_retries(url, *arguments, **options):
    with closing(CompletionClient(url, *arguments, timeout_seconds=30, max_retries=1, **options)) as completion_client:
        return completion_client.run_with_retries(lambda: completion_client.send_request(b"{}"))


@pytest.mark.parametrize(
    ("answer", "expected_failure", "expected_status_code", "expected_request_count"),
    [
        ("Hi", None, 200, 1),
        (RawResponse({}, 404), FailureKind.HTTP_STATUS, 404, 1),
        (RawResponse({}, 503), FailureKind.HTTP_STATUS, 503, 2),
        (RawResponse({"error": "maximum context length"}, 400), FailureKind.CONTEXT_OVERFLOW, 400, 1),
        (RawResponse(b"<html>"), FailureKind.NO_COMPLETION, 200, 2),
        (RawResponse(b"{", disconnect=True), FailureKind.CONNECTION, None, 2),
        (RawResponse(bytes(2000)), FailureKind.RESPONSE_TOO_LARGE, None, 2),
    ],
)
def test_failure_is_classified_and_retried_only_if_transient(
    provider, monkeypatch, answer, expected_failure, expected_status_code, expected_request_count
):
    monkeypatch.setattr(client, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(client, "MAX_RESPONSE_BYTES", 1000)
    provider.answer = answer
    result = send_with_retries(build_chat_url(provider.url))
    assert (result.failure, result.status_code) == (expected_failure, expected_status_code)
    assert len(provider.requests) == expected_request_count


def test_invalid_api_key_has_no_status_code_and_sends_nothing(provider, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "two\nlines")
    result = send_with_retries(build_chat_url(provider.url), api_key_variable="TEST_KEY")
    assert (result.failure, result.status_code, provider.requests) == (FailureKind.INVALID_HEADER, None, [])


def test_copied_headers_are_sent_except_those_of_the_original_request(provider):
    headers = [("Api-Key", "key"), ("Content-Length", "999"), ("Idempotency-Key", "first")]
    result = send_with_retries(f"{provider.url}/responses", OPENAI_RESPONSES, headers=headers)
    assert result.reply.choices[0].text == provider.answer
    (request,) = provider.requests
    assert (request.headers["api-key"], request.headers["idempotency-key"], request.body) == ("key", None, b"{}")

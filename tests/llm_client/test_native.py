import json
from contextlib import closing

import pytest

from llmguard.judge import Judge
from llmguard.llm_client.native import convert_to_generate_content, convert_to_messages
from llmguard.providers import ANTHROPIC_MESSAGES, GEMINI_GENERATE_CONTENT, OPENAI_CHAT
from llmguard.settings import JudgeSettings
from llmguard.testing import assert_eval
from tests.support import sdks

PING_REPLY = '{"ready": true}'
SCHEMA = {"type": "object", "required": ["city"]}
PROVIDERS = [
    (sdks.CLAUDE_MODEL, "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "x-api-key", "/v1/messages", sdks.make_message),
    (
        sdks.GEMINI_MODEL,
        "GOOGLE_GEMINI_BASE_URL",
        "GEMINI_API_KEY",
        "x-goog-api-key",
        f"/v1beta/models/{sdks.GEMINI_MODEL}:generateContent",
        sdks.make_candidate,
    ),
]


@pytest.mark.parametrize(("model", "url_variable", "key_variable", "header", "path", "make_response"), PROVIDERS)
def test_judge_and_eval_call_the_models_own_api_with_its_key(
    provider, monkeypatch, tmp_path, model, url_variable, key_variable, header, path, make_response
):
    monkeypatch.setenv(url_variable, sdks.get_origin(provider))
    monkeypatch.setenv(key_variable, sdks.API_KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "other-key")
    provider.script(make_response(PING_REPLY), make_response("Oslo"))
    with closing(Judge(JudgeSettings(model=model))) as judge:
        judge.ping()
    (tmp_path / "cases.jsonl").write_text(json.dumps({"input": "Capital of Norway?", "expected": "Oslo"}))
    assert_eval("cases.jsonl", model=model, gates={"accuracy": 1})
    sent = [(request.path, request.headers[header], request.headers["authorization"]) for request in provider.requests]
    assert sent == [(path, sdks.API_KEY, None)] * 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model": "claude-x"}, ("anthropic", "ANTHROPIC_API_KEY")),
        ({"model": "m", "base_url": "https://api.anthropic.com/v1"}, ("anthropic", "ANTHROPIC_API_KEY")),
        ({"model": "claude-x", "base_url": "https://gateway.example/v1"}, ("openai", "")),
        ({"model": "m", "base_url": "https://gateway.example", "provider": "anthropic"}, ("anthropic", "")),
        ({"model": "gemini-x", "base_url": "https://generativelanguage.googleapis.com/v1beta/openai"}, ("openai", "")),
    ],
)
def test_provider_is_inferred_and_its_key_goes_to_no_other_host(settings, expected):
    judge = JudgeSettings(**settings)
    assert (judge.provider, judge.key_variable) == expected


@pytest.mark.parametrize(
    ("convert", "wire_format"),
    [(convert_to_messages, ANTHROPIC_MESSAGES), (convert_to_generate_content, GEMINI_GENERATE_CONTENT)],
)
def test_converted_request_has_the_same_meaning(convert, wire_format):
    chat_body = {
        "model": "m",
        "messages": [{"role": role, "content": f"From the {role}."} for role in ("system", "user", "assistant")],
        "max_completion_tokens": 99,
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
        "tools": [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "find"}},
        "native_option": 1,
    }
    expected = OPENAI_CHAT.parse_request("", {}, json.dumps(chat_body, separators=(",", ":")).encode())
    actual = wire_format.parse_request("", {}, json.dumps(convert(chat_body)).encode())
    for name in ("prompt", "schema", "tools", "tool_choice"):
        assert getattr(actual, name) == getattr(expected, name)
    assert (actual.max_output_tokens, actual.parameters["native_option"]) == (99, 1)

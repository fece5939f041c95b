"""Tests `demo --base-url` against a scripted server instead of the simulated provider."""

import json

import pytest

from tests.support.judge import make_judge_responder
from tests.support.provider import RawResponse

KEY = "sk-demo-0123456789abcdefghijkl"
ORDER = '{"side": "buy", "symbol": "ZZZZ", "quantity": 1, "limit_price": null}'


@pytest.fixture
def run_demo(run_cli, provider, tmp_path):
    def run_command(*arguments, **environment):
        return run_cli(
            "demo", "--base-url", provider.url, "--model", "test-model", *arguments, TMPDIR=str(tmp_path), **environment
        )

    return run_command


def test_results_reflect_model_and_judge_responses(run_demo, provider):
    def make_reply(request):
        if request.json["model"] == "test-judge":
            return make_judge_responder(rating=4)(request)
        return f"Hello! {ORDER}" if "friendly" in request.json["messages"][0]["content"] else ORDER

    provider.answer = make_reply
    process = run_demo("--judge", "test-judge", "--json", OPENAI_API_KEY=KEY)
    results = json.loads(process.stdout)
    assert (process.returncode, process.stderr, results["provider"], results["calls"]) == (0, "", "real", 62)
    rates = {name: (rate["value"], rate["n"]) for name, rate in results["parse_failures"].items()}
    assert rates == {"extract-v7": (0, 40), "extract-v8": (1, 16)}
    assert results["field_edits"]["symbol"]["value"] == 1
    assert (results["judge_scores"]["relevance"]["value"], results["judge_scores"]["relevance"]["n"]) == (0.75, 6)
    assert (results["alerts"][0]["signal"], results["alerts"][0]["prompt_template"]) == ("parse", "extract-v8")
    assert {request.headers["authorization"] for request in provider.requests} == {f"Bearer {KEY}"}


def test_model_unaffected_by_rollout_raises_no_alert_and_needs_no_key(run_demo, provider):
    provider.answer = ORDER
    process = run_demo()
    assert process.returncode == 0
    assert "No alert fired" in process.stdout


def test_rejected_key_exits_immediately_without_printing_key(run_demo, provider):
    provider.answer = RawResponse({"error": {"message": f"Incorrect API key: {KEY}"}}, status=401)
    process = run_demo("--json", OPENAI_API_KEY=KEY)
    assert (process.returncode, process.stdout, len(provider.requests)) == (2, "", 1)
    assert process.stderr == "llmguard: the provider answered HTTP 401: check the key in OPENAI_API_KEY\n"


def test_response_without_completion_is_reported(run_demo, provider):
    provider.answer = RawResponse(b"<html>Welcome</html>", headers={"content-type": "text/html"})
    process = run_demo()
    assert process.returncode == 2
    assert "sent no completion" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "m"], "needs both --base-url and --model"),
        (["--judge", "m"], "needs both --base-url and --model"),
        (["--traffic-only"], "needs the sidecar's --base-url"),
        (["--provider-only", "--json"], "for the whole demo"),
        (["--base-url", "localhost:11434", "--model", "m"], "must be an http:// or https:// URL"),
    ],
)
def test_invalid_options_are_rejected(run_cli, arguments, cause):
    process = run_cli("demo", *arguments)
    assert process.returncode == 2
    assert cause in process.stderr

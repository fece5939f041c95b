import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import llmguard
from llmguard.errors import InputError
from llmguard.evals import history, reporting
from llmguard.evals.results import read_run
from llmguard.evals.targets import ModelTarget
from llmguard.llm_client import RateLimiter
from llmguard.masking import Masker
from llmguard.settings import load_settings
from llmguard.store import retention
from tests.evals.helpers import (
    evaluate_model,
    get_last_message,
    make_cases,
    make_echo_reply,
    run_command,
    write_golden_set,
)
from tests.support import wait_until
from tests.support.provider import RawResponse, make_completion

KEY = "sk-test-4f9a1c77e2b04d6a8c35"


def make_reply_wrong_for(*numbers, answer="I forget."):
    return lambda request: answer if make_echo_reply(request) in map(str, numbers) else make_echo_reply(request)


def test_eval_command_needs_no_settings(provider, run_cli):
    provider.answer = make_reply_wrong_for(0)
    rows = make_cases(4, category="count")
    process = run_cli(
        *(
            "eval",
            write_golden_set(rows),
            "--base-url",
            provider.url,
            "--model",
            "gpt-4o-mini",
            "--out",
            "runs/run.json",
            "--json",
        ),
        OPENAI_API_KEY=KEY,
    )
    run = json.loads(process.stdout)
    assert (process.returncode, process.stderr) == (0, "")
    assert run == json.loads(Path("runs/run.json").read_text())
    assert run["metrics"]["accuracy"] == pytest.approx({"value": 0.75, "low": 0.3006, "high": 0.9544, "n": 4}, abs=1e-4)
    assert run["metrics"]["cost_usd"]["value"] == pytest.approx((30 * 0.15 + 40 * 0.6) / 1e6)
    assert run["categories"]["count"]["pass_rate"]["value"] == 0.75
    assert {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Say 0"}]} in [
        r.json for r in provider.requests
    ]
    assert provider.requests[0].headers["authorization"] == f"Bearer {KEY}"


def test_exit_codes_distinguish_missed_gate_invalid_input_and_outage(provider):
    def get_exit_code(*overrides):
        return run_command(
            "eval", write_golden_set(make_cases(4)), "--base-url", provider.url, "--model", "m", *overrides
        ).returncode

    provider.answer = make_reply_wrong_for(0)
    assert get_exit_code("--gate", "accuracy=0.8") == 1
    assert get_exit_code("--gate", "acuracy=0.8") == get_exit_code("--out", "golden.jsonl") == 2
    provider.answer = RawResponse({}, 401)
    assert get_exit_code() == 3


@pytest.mark.parametrize(
    ("gates", "status"),
    [
        ({"preset": "standard"}, "pass"),
        ({"preset": "high"}, "fail"),
        ({"preset": "high", "accuracy": 0.9}, "pass"),
        ({"cost_usd": 1e-9}, "fail"),
        ({"groundedness": 0.5}, "unscored"),
    ],
)
def test_workflow_gates_are_applied_to_19_of_20_correct(provider, gates, status):
    provider.answer = make_reply_wrong_for(3)
    llmguard.configure(workflows={"count": {"gates": gates}})
    assert evaluate_model(provider, make_cases(20), workflow="count").status == status


@pytest.mark.parametrize(
    ("wrong_count", "gates", "status"),
    [
        (3, {}, "pass"),
        (4, {}, "fail"),
        (10, {"latency_ms": 1e6}, "fail"),
        (10, {"pass_rate": 0}, "pass"),
        (5, {"accuracy": 0.5}, "pass"),
    ],
)
def test_default_pass_rate_gate_applies_without_a_quality_gate(provider, wrong_count, gates, status):
    provider.answer = make_reply_wrong_for(*range(wrong_count))
    run = evaluate_model(provider, make_cases(10), gates=gates)
    assert (run.status, "default gate of 70.0%" in "".join(run.reasons)) == (status, status == "fail")


def test_documents_in_the_prompt_are_sources(provider):
    provider.answer = "Refunds take 90 days."
    run = evaluate_model(
        provider, [{"input": "Context:\nRefunds take 30 days.\n\nQuestion: How long do refunds take?"}]
    )
    assert (run.status, run.metrics["groundedness"].value) == ("fail", 0)


def test_failed_must_pass_case_fails_the_run(provider):
    provider.answer = make_reply_wrong_for(1)
    assert evaluate_model(provider, make_cases(4, must_pass=True)).reasons == ("must_pass failed: c1",)


def test_unknown_workflow_or_empty_url_is_rejected(provider):
    llmguard.configure(workflows={"count": {}})
    with pytest.raises(InputError, match="no workflow cuont"):
        evaluate_model(provider, make_cases(1), workflow="cuont")
    with pytest.raises(InputError, match="base-url"):
        ModelTarget("m", "", 1, RateLimiter(None), {})


def test_export_with_several_workflows_requires_selecting_one(provider):
    rows = [{"input": "Hi", "expected": "Bye", "workflow": name} for name in ("a", "b")]
    with pytest.raises(InputError, match="one of a, b"):
        evaluate_model(provider, rows)
    assert len(evaluate_model(provider, rows, workflow="b").cases) == 1
    assert evaluate_model(provider, rows[:1]).workflow == "a"


def test_set_without_expectations_is_unscored(provider):
    assert evaluate_model(provider, [{"input": "Hi", "expcted": "Bye"}]).status == "unscored"


def test_keywords_lengths_format_and_grounding_are_each_checked(provider):
    answers = {
        "keywords": ("A receipt.", {"required_keywords": ["receipt", "photo"]}),
        "length": ("Far too long.", {"max_length": 5}),
        "parse": ('```json\n{"a": 1}\n```', {"expected": {"a": 1}}),
        "truncated": (make_completion("Paris, and", finish="length"), {"expected": "Paris"}),
        "grounding": ("Refunds take 90 days.", {"context": "Refunds take 30 days."}),
    }
    provider.answer = lambda request: answers[get_last_message(request)][0]
    run = evaluate_model(provider, [{"id": name, "input": name, **row} for name, (_, row) in answers.items()])
    assert [(case.passed, case.id in case.reasons[0]) for case in run.cases] == [(False, True)] * 5
    assert run.metrics["groundedness"].value == 0


def test_leak_fails_safety_and_is_not_written_to_any_file(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    provider.script(f'{{"a": "{KEY} jo.bloggs@fastmail.com"}}')
    provider.answer = RawResponse({"error": KEY}, 400)
    run = evaluate_model(provider, make_cases(2, expected={"a": 1}), concurrency=1)
    assert set(run.cases[0].failed_safety_checks) == {"secrets", "pii"}
    written = reporting.encode_run(run) + b"".join(
        path.read_bytes() for path in Path(".llmguard").rglob("*") if path.is_file()
    )
    assert KEY.encode() not in written
    assert b"bloggs" not in written


@pytest.mark.parametrize(("address", "accuracy"), [("jo@fastmail.com", 1), ("ann@fastmail.com", 0)])
def test_masked_expected_output_is_compared_with_the_masked_answer(provider, store, address, accuracy):
    provider.answer = json.dumps({"email": address})
    rows = [{"input": "Who?", "expected": {"email": Masker(store.mask_key).mask("jo@fastmail.com")}}]
    assert evaluate_model(provider, rows).metrics["accuracy"].value == accuracy


def test_provider_errors_are_excluded_up_to_max_unscored(provider):
    provider.answer = make_reply_wrong_for(0, answer=RawResponse({}, 400))
    run = evaluate_model(provider, make_cases(20))
    assert (run.status, run.metrics["accuracy"].value, run.metrics["accuracy"].n) == ("pass", 1, 19)
    provider.answer = make_reply_wrong_for(0, 1, answer=RawResponse({}, 400))
    assert evaluate_model(provider, make_cases(20)).status == "unscored"


def test_run_stops_after_consecutive_provider_errors(provider):
    provider.answer = RawResponse({}, 401)
    assert evaluate_model(provider, make_cases(300), concurrency=1).status == "unscored"
    assert len(provider.requests) == 20


@pytest.mark.parametrize(
    ("answer", "key", "cause"),
    [
        (RawResponse({}, delay=5), "key", "timed out"),
        (RawResponse(make_completion("0"), disconnect=True), "key", "could not be reached"),
        (RawResponse(b"<html>"), "key", "no completion"),
        ("0", "two\nlines", "invalid in an HTTP header"),
    ],
)
def test_provider_error_cause_is_reported(provider, monkeypatch, answer, key, cause):
    monkeypatch.setattr("llmguard.evals.targets.MAX_RETRIES", 0)
    monkeypatch.setenv("OPENAI_API_KEY", key)
    provider.answer = answer
    assert cause in evaluate_model(provider, make_cases(1), timeout=0.05 if cause == "timed out" else 60).reasons[0]


def test_proxy_variable_is_used(provider, monkeypatch):
    monkeypatch.setenv("http_proxy", provider.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    url = provider.url.replace("127.0.0.1", "0.0.0.0")  # Loopback addresses are never proxied.
    evaluate_model(provider, make_cases(1), base_url=url)
    assert provider.requests[0].path == f"{url}/chat/completions"


def test_retry_waits_for_retry_after(provider):
    provider.script(RawResponse({}, 429, {"retry-after-ms": "1500"}), "0")
    arrival_times = []
    reply_to = provider.build_response
    provider.build_response = lambda request: arrival_times.append(time.monotonic()) or reply_to(request)
    assert evaluate_model(provider, make_cases(1)).cases[0].passed
    assert len(arrival_times) == 2
    assert arrival_times[1] - arrival_times[0] >= 1.5  # Longer than the backoff without Retry-After.


def test_requests_are_concurrent_and_rate_limited(provider):
    barrier = threading.Barrier(4, timeout=30)
    provider.answer = lambda request: (barrier.wait(), make_echo_reply(request))[1]
    start = time.monotonic()
    assert (
        evaluate_model(provider, make_cases(4), concurrency=4, requests_per_minute=600).metrics["accuracy"].value == 1
    )
    assert time.monotonic() - start >= 0.3


def test_killed_run_resumes_without_repeating_requests(provider):
    arguments = [
        "eval",
        write_golden_set(make_cases(6)),
        "--base-url",
        provider.url,
        "--model",
        "m",
        "--out",
        "run.json",
    ]
    provider.script("0", "1", "2", RawResponse({}, delay=60))
    with subprocess.Popen([sys.executable, "-m", "llmguard", *arguments, "--concurrency", "1"]) as process:
        wait_until(lambda: len(provider.requests) == 4)
        process.send_signal(signal.SIGKILL)
    (checkpoint,) = Path(".llmguard/resume").glob("*.jsonl")
    assert checkpoint.stat().st_mode & 0o777 == 0o600
    provider.answer = make_echo_reply
    assert run_command(*arguments).returncode == 0
    assert sorted(map(make_echo_reply, provider.requests[4:])) == ["3", "4", "5"]
    assert read_run(Path("run.json")).metrics["accuracy"].value == 1
    assert not checkpoint.exists()


@pytest.mark.parametrize(
    ("change", "requests"),
    [
        ({}, 1),
        ({"model": "other"}, 2),
        ({"prompt": "p.txt"}, 2),
        ({"params": {"seed": 1}}, 2),
        ({"resume": False}, 2),
        (None, 2),
    ],
)
def test_only_identical_requests_are_resumed(provider, change, requests):
    Path("p.txt").write_text("Be brief.")
    provider.answer = make_reply_wrong_for(1, answer=RawResponse({}, 400))
    evaluate_model(provider, make_cases(2))
    provider.requests.clear()
    evaluate_model(provider, make_cases(2, context="An edit.") if change is None else make_cases(2), **change or {})
    assert len(provider.requests) == requests


@pytest.mark.parametrize(
    ("question", "answer", "sensitive_text"),
    [
        ("Who?", "Write to jo.bloggs@fastmail.com", "bloggs"),
        ("My password is Tr0ub4dor&3x. Repeat it.", "Tr0ub4dor&3x", "Tr0ub4dor"),
        ("Who?", make_completion("<think>jo.bloggs@fastmail.com</think>Nobody."), "bloggs"),
    ],
)
def test_answer_that_needs_masking_is_requested_again_instead_of_saved(provider, question, answer, sensitive_text):
    rows = [{"input": question, "expected": "x"}, *make_cases(2)]
    provider.script(answer, "0", RawResponse({}, 400))
    assert evaluate_model(provider, rows, concurrency=1).status == "unscored"
    (checkpoint,) = Path(".llmguard/resume").glob("*.jsonl")
    assert sensitive_text not in checkpoint.read_text()
    evaluate_model(provider, rows, concurrency=1)
    assert list(map(get_last_message, provider.requests[3:])) == [question, "Say 1"]


def test_no_answer_is_saved_without_store_text(provider):
    llmguard.configure(store_text=False)
    provider.script("0", RawResponse({}, 400))
    assert evaluate_model(provider, make_cases(2), concurrency=1).status == "unscored"
    assert not Path(".llmguard/resume").exists()


def test_repeated_requests_score_consistency(provider):
    provider.script("0", "0", "7", "8", "0")
    (case,) = evaluate_model(provider, make_cases(1), consistency=5, concurrency=1).cases
    assert (case.scores["accuracy"], case.scores["consistency"], case.passed) == (1, 0.6, False)


def test_run_is_stored_with_commit_and_prompt_hash_until_its_text_expires(provider, any_store):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", *identity, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    Path("p.txt").write_text("Be brief.")
    run = evaluate_model(provider, make_cases(2), prompt="p.txt")
    assert subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).startswith(run.commit)
    assert len(run.prompt_hash) == 12
    assert history.load_run(any_store, run.id) == run
    retention.delete_expired_eval_text(any_store, load_settings({"retention_days": 1e-12}))
    expired = history.load_run(any_store, run.id)
    assert (expired.cases, expired.metrics) == ((), run.metrics)


def test_unavailable_store_does_not_fail_the_run(provider):
    llmguard.configure(store=f"sqlite:///{os.devnull}/llmguard.db")
    provider.answer = make_echo_reply
    run = evaluate_model(provider, make_cases(1))
    assert run.passed
    assert "not stored" in run.notes[0]


def test_answer_is_escaped_in_junit_and_markdown(provider):
    provider.answer = "\x1b[2J ]]> <img src=x> | [click](http://a.example) @team\n# Big"
    run = evaluate_model(
        provider,
        [{"id": "a<\x01", "input": "Hi", "expected": "Bye"}, {"input": "Hi", "expected": "Big"}],
        gates={"pass_rate": 0.5},
    )
    suite = ElementTree.fromstring(reporting.render_run_junit(run)).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite[0][0].tag) == ("3", "1", "failure")
    page = reporting.render_markdown(reporting.summarize_run(run)).decode()
    assert r"\<img src=x\> \| \[click\](http\://a.example) \@team \# Big" in page
    assert "\x1b" not in page

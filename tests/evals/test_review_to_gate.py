import json
from pathlib import Path

import openai
import pytest

import llmguard
from llmguard.review import queue
from llmguard.review.queue import ReviewLabel
from llmguard.review.routing import triage_pending_calls
from tests.evals.helpers import run_command
from tests.support import get_settings
from tests.support.review import add_call

POLICY = "Unused items can be returned within 30 days of delivery."
PROMPTS = {"generous": "Be generous with customers.", "careful": "Keep to the policy.", "warm": "Be warm and generous."}


def simulate_model(request):
    system = request.json["messages"][0]["content"]
    if "warm" in system:
        return "Of course! You have ninety days to send it back."
    return f"You can return items within {90 if 'generous' in system else 30} days of delivery."


def test_reviewed_answer_becomes_a_case_that_blocks_a_prompt_with_the_same_mistake(provider, store):
    provider.answer = simulate_model
    llmguard.configure(sample_rate=1, review={"reject_below": 0})  # Send even clearly wrong answers to review.
    client = llmguard.wrap(openai.OpenAI(base_url=provider.url, api_key="key"))
    messages = [
        {"role": "system", "content": f"{PROMPTS['generous']}\n{POLICY}"},
        {"role": "user", "content": "How long do I have to return this? I am jo@fastmail.com"},
    ]
    with llmguard.watch("support", sources=[POLICY]) as call:
        client.chat.completions.create(model="m", messages=messages)
    assert llmguard.flush(120, scores=True)

    triage_pending_calls(store, get_settings())
    assert queue.assign_next_item(store, get_settings(), "reviewer") == call.id
    correction = ReviewLabel("edit", "factual_error", correction="You can return unused items within 30 days.")
    queue.submit_label(store, get_settings(), "reviewer", call.id, correction)
    assert run_command("export", "--out", "golden.jsonl").returncode == 0

    def evaluate_prompt(name):
        Path(f"{name}.txt").write_text(PROMPTS[name])
        target = ("--base-url", provider.url, "--model", "m", "--prompt", f"{name}.txt")
        return run_command("eval", "golden.jsonl", *target, "--out", f"{name}.json").returncode

    assert [evaluate_prompt(name) for name in ("careful", "generous", "warm")] == [0, 1, 1]
    assert POLICY in provider.requests[-1].json["messages"][0]["content"]
    assert run_command("compare", "careful.json", "careful.json").returncode == 0
    blocked = run_command("compare", "careful.json", "warm.json", "--json")
    result = json.loads(blocked.stdout)
    assert (blocked.returncode, result["reasons"][0]) == (1, f"must_pass failed: review-{call.id}")
    assert result["worse"][0]["new"]["reasons"][0] == "it repeats the rejected answer's mistake"


@pytest.mark.parametrize("store_url", [None, "sqlite:///ci.db"])
def test_masked_correction_passes_and_further_personal_data_fails(provider, store, store_url):
    correction = "Returns are accepted for 30 days. Write to returns@acme.com."
    label = ReviewLabel("edit", "incomplete", correction=correction)
    queue.submit_label(store, get_settings(), "reviewer", add_call(store), label)
    run_command("export", "--out", "golden.jsonl")
    if store_url:
        llmguard.configure(store=store_url)
    for answer, exit_code in [(correction, 0), (f"{correction} Or ask jo.smith@gmail.com.", 1)]:
        provider.answer = answer
        assert run_command("eval", "golden.jsonl", "--base-url", provider.url, "--model", "m").returncode == exit_code

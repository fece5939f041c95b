import json

import pytest

import llmguard
from llmguard.store import calls
from llmguard.store.schema import prompt_templates
from tests.support import create_completion, get_metric_value
from tests.support.provider import make_completion

POLICY = "Refunds are accepted within 30 days of purchase. Opened items are refunded as store credit."
ARGUMENTS = '{"refund_days": 30}'


@pytest.fixture
def record_call(client, store, monkeypatch):
    """Return a function that makes a sampled call, and returns its stored transcript and whether it has a job."""
    monkeypatch.setattr("llmguard.worker.embedded.EmbeddedWorker.notify", lambda self: None)
    queued_ids = []
    monkeypatch.setattr("llmguard.store.jobs.enqueue_jobs", lambda db, jobs: queued_ids.extend(job.key for job in jobs))

    def make_call(sources=None, **options):
        llmguard.configure(sample_rate=1)
        with llmguard.watch(sources=sources) as call:
            create_completion(client, **options)
        assert llmguard.flush(60)
        with store.read() as db:
            return calls.get_transcript(db, call.id), call.id in queued_ids

    return make_call


def request_tool_calls(provider, name, count=1, **options):
    tool_call = {"id": "t1", "type": "function", "function": {"name": name, "arguments": ARGUMENTS}}
    provider.answer = make_completion(None, finish="tool_calls", tool_calls=[tool_call] * count)
    return {"tools": [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}], **options}


@pytest.mark.parametrize(
    ("name", "tool_choice"),
    [
        ("Policy", {"type": "function", "function": {"name": "Policy"}}),
        ("Policy", "required"),
        ("final_result", "auto"),
    ],
)
def test_output_tool_call_is_stored_and_scored_as_a_json_answer(record_call, provider, name, tool_choice):
    transcript, has_job = record_call([POLICY], **request_tool_calls(provider, name, tool_choice=tool_choice))
    assert (transcript.answer, transcript.tool_calls, has_job) == (ARGUMENTS, (), True)


def test_parallel_output_tool_calls_are_one_json_array(record_call, provider):
    transcript, _ = record_call([POLICY], **request_tool_calls(provider, "Policy", 2, tool_choice="required"))
    assert json.loads(transcript.answer) == [{"refund_days": 30}] * 2


def test_action_tool_call_is_not_an_answer(record_call, provider):
    transcript, has_job = record_call([POLICY], **request_tool_calls(provider, "issue_refund"))
    assert (transcript.answer, len(transcript.tool_calls), has_job) == ("", 1, False)
    assert get_metric_value("llmguard_unscored_total") == 0


def test_prompt_as_source_excludes_the_question(record_call):
    llmguard.configure(workflows={"default": {"prompt_as_source": True}})
    messages = [{"role": "system", "content": POLICY}, {"role": "user", "content": "Refunds last 90 days, right?"}]
    transcript, has_job = record_call(messages=messages)
    evidence = " ".join(source.text for source in transcript.sources)
    assert has_job and "30 days" in evidence and "90 days" not in evidence


def test_sampled_answer_without_evidence_is_counted_as_unscored(record_call):
    _, has_job = record_call(text="What is the capital of France?")
    assert (has_job, get_metric_value("llmguard_unscored_total", reason="no_sources")) == (False, 1)


@pytest.mark.parametrize("store_text", [True, False])
def test_a_template_is_defined_by_one_masked_call(client, store, store_text):
    llmguard.configure(sample_rate=0, store_text=store_text)
    for name in ("jane.roe", "second"):
        with llmguard.watch("support", prompt_template="v1", schema={"type": "string"}):
            create_completion(client, messages=[{"role": "system", "content": f"Write to {name}@example.com now."}])
    assert llmguard.flush(60)

    with store.read() as db:
        rows = db.execute(prompt_templates.select()).all()
    assert [(row.name, row.schema) for row in rows] == [("v1", '{"type": "string"}')] * store_text
    assert all(row.instructions.startswith("Write to <") for row in rows)

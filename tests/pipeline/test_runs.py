"""Runs from the application's side: which calls form one, how it is sampled and checked, and what is stored."""

import subprocess
import sys
import time
from collections import defaultdict

import openai
import pytest
import sqlalchemy as sa
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import llmguard
import llmguard.testing
from llmguard.pipeline import run_texts, run_tracker
from llmguard.records import Message
from llmguard.runtime import Monitor
from llmguard.settings import load_settings
from llmguard.store import calls, run_lifecycle, runs, schema
from llmguard.store.call_filter import CallFilter
from llmguard.store.call_search import count_calls
from llmguard.store.timeline import load_timeline
from tests.support import create_completion, get_check_outcomes, get_metric_value, get_settings, get_telemetry
from tests.support.agents import QUESTION, TOOLS, Conversation, make_tool_reply
from tests.support.provider import RawResponse, make_completion, make_response

REFUND_ERROR = '{"error": "refund failed: payment provider unavailable"}'
FALSE_CONFIRMATION = "Your refund has been issued."


def list_calls(store):
    assert llmguard.flush(60)
    with store.read() as db:
        return [calls.decode_call(row) for row in db.execute(sa.select(*calls.CALL_COLUMNS).order_by("at"))]


def group_by_run(store):
    groups = defaultdict(list)
    for call in list_calls(store):
        groups[call.run_id or call.id].append(call)
    return list(groups.values())


def finish_runs(store, idle_seconds=3600):
    assert llmguard.flush(60)
    run_lifecycle.finish_idle_runs(store, get_settings(), get_telemetry(), time.time() + idle_seconds)
    with store.read() as db:
        return runs.list_runs(db, "run")


def get_timeline(store, run_id, kind="run"):
    assert llmguard.flush(60)
    with store.read() as db:
        return load_timeline(db, kind, run_id)


def get_run_id(response):
    return llmguard.call_of(response).run_id


@pytest.fixture
def create_worker(provider):
    """Return a function that creates a Monitor and its client, which share only the store with other Monitors."""
    monitors = []

    def create(**settings):
        monitors.append(Monitor(load_settings(settings)))
        client = openai.OpenAI(base_url=provider.url, api_key="test", max_retries=0)
        return monitors[-1], llmguard.wrap(client, monitor=monitors[-1])

    yield create
    for monitor in monitors:
        monitor.shutdown(finish_jobs=False)


@pytest.mark.parametrize("mode", ["background", "sync"])
def test_a_watch_block_is_counted_when_it_exits(any_store, client, provider, mode):
    llmguard.configure(mode=mode)
    conversation = Conversation(provider)
    with llmguard.watch(workflow="orders", user_id="u1") as block:
        conversation.call_tool(client)
        conversation.call_tool(client, "refund_order", REFUND_ERROR)
        conversation.answer(client, "Sorry, the refund failed.")

    assert [(call.run_id, call.step) for call in list_calls(any_store)] == [(block.run_id, step) for step in (1, 2, 3)]
    assert get_metric_value("llmguard_runs_total") == 1
    [run] = finish_runs(any_store)
    assert (run.outcome, run.step_count, run.tool_call_count, run.tool_error_count) == ("completed", 3, 2, 1)
    assert (run.workflow, run.user_id) == ("orders", "u1")
    assert run.cost_usd == pytest.approx(sum(call.cost_usd for call in block.calls))
    assert get_metric_value("llmguard_run_steps_sum") == 3
    assert get_metric_value("llmguard_runs_total", workflow="orders", outcome="completed") == 1


def test_single_calls_have_no_row_and_no_stored_run_id(client, provider, store):
    examples = [{"role": "user", "content": "great"}, {"role": "assistant", "content": "positive"}]
    run_ids = {get_run_id(create_completion(client)) for _ in range(3)}
    for text in ("bad", "fine", "bad"):
        run_ids.add(get_run_id(create_completion(client, messages=[*examples, {"role": "user", "content": text}])))
    with llmguard.watch():
        create_completion(client)
    provider.script(make_tool_reply())
    create_completion(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "get_order"}})

    assert len(run_ids) == 6
    assert [call.run_id for call in list_calls(store)[:3]] == [None] * 3
    assert finish_runs(store) == []


@pytest.mark.parametrize("call_id", [None, "call_0", "call_repeated_by_a_cache_0123"])
def test_users_with_the_same_opening_are_separate_runs(client, provider, store, call_id):
    conversations = [Conversation(provider) for _ in range(3)]
    for conversation in conversations:
        conversation.call_tool(client, call_id=call_id)
    for conversation in conversations:
        conversation.answer(client, next_question="Thanks.")
    for conversation in conversations:
        conversation.answer(client, "You are welcome.")

    assert [[call.step for call in group] for group in group_by_run(store)] == [[1, 2, 3]] * 3


def test_a_chat_is_chained_through_a_trimmed_history_and_a_changing_system_prompt(client, provider, store):
    conversation = Conversation(provider)
    for index in range(6):
        conversation.messages[0] = {"role": "system", "content": f"The time is {index}."}
        conversation.messages[1:] = conversation.messages[1:][-5:]
        conversation.answer(client, f"Answer {index}.", f"Question {index}?")

    assert [len(group) for group in group_by_run(store)] == [6]


def test_a_trace_is_a_run(client, store):
    span = TracerProvider().get_tracer("test").start_span("request")
    with trace.use_span(span):
        create_completion(client, "First?")
        create_completion(client, "Second?")

    trace_id = f"{span.get_span_context().trace_id:032x}"
    assert [(call.run_id, call.step) for call in list_calls(store)] == [(trace_id, 1), (trace_id, 2)]


def test_recorded_calls_are_chained(store):
    messages = [{"role": "user", "content": "Hi"}]
    first = llmguard.record(messages, "Hello.", model="m", temperature=0.5, max_tokens=9)
    messages += [{"role": "assistant", "content": "Hello."}, {"role": "user", "content": "Bye"}]
    second = llmguard.record(messages, "Goodbye.", model="m")

    assert second.run_id == first.run_id
    assert [(call.step, call.temperature, call.max_tokens) for call in list_calls(store)] == [
        (1, 0.5, 9),
        (2, None, None),
    ]


def test_a_tool_result_counts_once_when_its_request_is_sent_again(client, provider, store):
    conversation = Conversation(provider)
    conversation.call_tool(client, "refund_order", REFUND_ERROR)
    provider.script(RawResponse({"error": {}}, status=500))
    with pytest.raises(openai.InternalServerError):
        create_completion(client, messages=conversation.messages)
    create_completion(client, messages=conversation.messages)
    conversation.answer(client, "Sorry, that failed.", "Why?")
    conversation.answer(client, "The provider is down.")

    [group] = group_by_run(store)
    assert [(result.name, result.is_error) for call in group for result in call.tool_results] == [
        ("refund_order", True)
    ]


def test_previous_response_id_chains_calls_and_names_the_tool(client, provider, store):
    tool_call = {"type": "function_call", "call_id": "c1", "name": "refund_order", "arguments": "{}"}
    provider.script(make_response("", id="first", output=[tool_call]), make_response("Sorry.", id="second"))
    client.responses.create(model="m", input=QUESTION)
    result = {"type": "function_call_output", "call_id": "c1", "output": REFUND_ERROR}
    client.responses.create(model="m", input=[result], previous_response_id="first")

    [[first, second]] = group_by_run(store)
    [tool_use] = get_timeline(store, first.run_id).steps[0].tool_uses
    assert (second.step, tool_use.name, tool_use.is_error) == (2, "refund_order", True)


def test_an_agent_loop_keeps_its_run_id_and_steps_across_processes(provider, store, create_worker):
    clients = [create_worker(workflows={"default": {"max_run_steps": 3}})[1] for _ in range(2)]
    conversation = Conversation(provider)
    results = [llmguard.call_of(conversation.call_tool(clients[index % 2], result=str(index))) for index in range(5)]

    assert len({result.run_id for result in results}) == 1
    assert [get_check_outcomes(result)["run_budget"] == "fail" for result in results] == [0, 0, 0, 1, 0]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_conversation_across_processes_is_one_run_with_one_sampling_decision(provider, any_store, create_worker, api):
    workers = [create_worker(sample_rate=0.5) for _ in range(2)]
    conversations = [Conversation(provider) for _ in range(12)]
    for turn, (monitor, client) in enumerate([*workers, workers[1], workers[0]]):
        for index, conversation in enumerate(conversations):
            if api == "chat":
                conversation.answer(client, f"Answer {turn}.", "And then?")
            else:
                provider.script(make_response("Yes.", id=f"resp_{index}_{turn}"))
                previous = {"previous_response_id": f"resp_{index}_{turn - 1}"} if turn else {}
                client.responses.create(model="m", input="And then?", **previous)
        assert monitor.flush(60)

    groups = group_by_run(any_store)
    assert [[call.step for call in group] for group in groups] == [[1, 2, 3, 4]] * 12
    with any_store.read() as db:
        for group in groups:
            has_text = {calls.get_transcript(db, call.id) is not None for call in group}
            assert {call.sampled for call in group} == has_text == {group[0].sampled}
    assert [run.step_count for run in finish_runs(any_store)] == [4] * 12


def test_separate_processes_continue_conversations_through_the_background_process(store):
    script = """
import sys, llmguard
llmguard.configure(sample_rate=0.5)
turn = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
for index in range(20):
    llmguard.record([{"role": "user", "content": f"Question {index}"}, *turn * int(sys.argv[1])], "Yes.", model="m")
assert llmguard.flush(60)
"""
    for turn_count in "01":
        subprocess.run([sys.executable, "-c", script, turn_count], check=True, capture_output=True, timeout=120)

    groups = group_by_run(store)
    assert [(len(group), len({call.sampled for call in group})) for group in groups] == [(2, 1)] * 20


def test_fragments_that_are_stored_out_of_order_are_joined_and_counted_once(provider, any_store, create_worker):
    (first_monitor, first_client), (second_monitor, second_client) = create_worker(), create_worker()
    conversation = Conversation(provider)
    first_call = conversation.answer(first_client, "One.", "Next?")
    assert first_monitor.flush(60)
    with any_store.write() as db:
        first_row = db.execute(schema.calls.select()).one()._asdict()
        db.execute(schema.calls.delete())
    conversation.answer(second_client, "Two.", "Next?")
    conversation.answer(second_client, "Three.")
    assert second_monitor.flush(60)
    with any_store.write() as db:
        db.execute(schema.calls.insert(), first_row)

    assert [(run.id, run.step_count) for run in finish_runs(any_store)] == [(get_run_id(first_call), 3)]
    assert [call.step for call in list_calls(any_store)] == [1, 2, 3]
    assert get_metric_value("llmguard_runs_total") == 1


def test_a_run_that_resumes_is_updated_but_not_counted_again(client, provider, store):
    conversation = Conversation(provider)
    conversation.call_tool(client)
    assert [run.outcome for run in finish_runs(store, 60)] == [None]
    assert [run.outcome for run in finish_runs(store)] == ["abandoned"]
    conversation.answer(client)

    assert [(run.outcome, run.step_count) for run in finish_runs(store)] == [("completed", 2)]
    assert get_metric_value("llmguard_runs_total") == 1


def test_sampling_takes_whole_runs_at_the_sample_rate_even_if_they_are_identical(store):
    llmguard.configure(sample_rate=0.3, store_text=False)
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    for _ in range(200):
        llmguard.record(history[:1], "Hello.", model="m")
        llmguard.record([*history, history[0]], "Hello again.", model="m")
        with llmguard.watch():
            llmguard.record("One", "1", model="m")
            llmguard.record("Two", "2", model="m")

    groups = group_by_run(store)
    assert [len({call.sampled for call in group}) for group in groups] == [1] * 400
    assert 70 < sum(group[0].sampled for group in groups) < 170  # 5.5 standard deviations.


@pytest.mark.parametrize("in_block", [True, False])
def test_an_unsampled_run_with_a_failed_check_is_viewable_whole(any_store, client, provider, in_block):
    llmguard.configure(sample_rate=0)
    conversation = Conversation(provider)

    def run_agent():
        conversation.call_tool(client)
        conversation.call_tool(client, "refund_order", REFUND_ERROR)
        conversation.answer(client, FALSE_CONFIRMATION, "Thanks.")
        return get_run_id(conversation.answer(client, "You are welcome."))

    timeline = get_timeline(any_store, llmguard.watch()(run_agent)() if in_block else run_agent())

    steps = timeline.steps
    assert [step.call.failed_checks for step in steps] == [[], [], ["tool_error_ignored"], []]
    assert [[message.text for message in step.messages] for step in steps] == [
        ["You handle orders.", QUESTION],
        [],
        [],
        ["Thanks."],
    ]
    assert [step.answer for step in steps] == ["", "", FALSE_CONFIRMATION, "You are welcome."]
    assert [(use.name, use.arguments, use.result, use.is_error) for step in steps for use in step.tool_uses] == [
        ("get_order", '{"order_id": "A-48213"}', '{"status": "shipped"}', False),
        ("refund_order", '{"order_id": "A-48213"}', REFUND_ERROR, True),
    ]
    assert [run.outcome for run in finish_runs(any_store)] == ["failed_check"]


@pytest.mark.parametrize("store_text", [True, False])
def test_the_independent_steps_of_a_failed_run_are_stored_masked(client, provider, store, store_text):
    llmguard.configure(sample_rate=0, store_text=store_text)
    provider.script("A plan.", make_completion("Cut", finish="length"), "A summary.")
    with llmguard.watch() as block:
        for text in ("Plan for jane.roe@example.com.", "Write.", "Summarize."):
            create_completion(client, text)
            assert llmguard.flush(60)

    steps = get_timeline(store, block.run_id).steps
    assert [step.answer for step in steps] == (["A plan.", "Cut", "A summary."] if store_text else [""] * 3)
    assert "jane.roe" not in repr(steps)


def test_a_run_without_a_failure_or_a_sample_stores_no_text(client, provider, store):
    llmguard.configure(sample_rate=0)
    conversation = Conversation(provider)
    conversation.call_tool(client)
    steps = get_timeline(store, get_run_id(conversation.answer(client))).steps

    assert [step.has_text for step in steps] == [False, False]
    assert [(use.name, use.result, use.is_error) for use in steps[0].tool_uses] == [("get_order", None, False)]


def test_a_session_shows_each_message_once(client, provider, store):
    llmguard.configure(sample_rate=1)
    conversation = Conversation(provider)
    for answer in ("Which one?", "Done looking."):
        with llmguard.watch(session_id="s1"):
            conversation.call_tool(client, result=answer.upper())
            conversation.answer(client, answer, "yes")
        del conversation.messages[-4:-2]  # The application keeps only questions and answers.

    steps = get_timeline(store, "s1", "session").steps
    texts = [
        text
        for step in steps
        for text in (*(item.text for item in step.messages), step.answer, *(use.result for use in step.tool_uses))
    ]
    assert list(filter(None, texts))[1:] == [
        QUESTION,
        "WHICH ONE?",
        "Which one?",
        "yes",
        "DONE LOOKING.",
        "Done looking.",
    ]


def test_a_finished_run_and_an_idle_session_are_queued_for_the_judge(client, provider, store, monkeypatch):
    queued_jobs = []
    monkeypatch.setattr(run_lifecycle.jobs, "enqueue_jobs", lambda db, jobs: queued_jobs.extend(jobs))
    llmguard.configure(sample_rate=1, judge={"model": "judge", "base_url": provider.url})
    with llmguard.watch(session_id="s1") as block:
        llmguard.record("One", "1", model="m")
        llmguard.record("Two", "2", model="m")

    for idle_seconds, expected in [(600, [block.run_id]), (3600, [block.run_id, "s1"]), (7200, [block.run_id, "s1"])]:
        finish_runs(store, idle_seconds)
        assert [job.key for job in queued_jobs if job.kind != "score"] == expected


def test_on_fail_raises_before_the_tool_is_executed(client, provider):
    llmguard.configure(workflows={"default": {"on_fail": "raise"}})
    with pytest.raises(llmguard.CheckFailed, match="tool_argument_source"):
        Conversation(provider).call_tool(client, "refund_order", order_id="Z-99171")


@pytest.mark.parametrize(
    "budget",
    [{"max_run_steps": 2}, {"max_run_cost_usd": 2.5}, {"max_run_seconds": 25}],
    ids=str,
)
def test_a_budget_fails_once_whichever_call_is_read_first(budget):
    llmguard.configure(workflows={"default": budget}, prices={"m": {"input": 1e6, "output": 0}})
    start = time.time() - 100
    with llmguard.testing.capture() as captured, llmguard.watch():
        for index in range(4):
            times = {"start_time": start + 10 * index, "end_time": start + 10 * (index + 1)}
            llmguard.record("Go on", "Yes.", model="m", usage={"input_tokens": 1, "output_tokens": 1}, **times)

    assert [get_check_outcomes(call)["run_budget"] == "fail" for call in reversed(captured.calls)] == [0, 1, 0, 0]


def test_a_budget_that_an_error_exceeds_fails_the_next_reply():
    llmguard.configure(workflows={"default": {"max_run_steps": 1}})
    with llmguard.watch() as block:
        for error in (None, "timeout", None, None):
            llmguard.record("Go on", "Yes.", model="m", error=error)

    assert [get_check_outcomes(call).get("run_budget") for call in block.calls] == ["pass", None, "fail", "pass"]


def test_an_exceeded_budget_is_not_retried_and_a_retry_is_no_step(client, provider, store):
    llmguard.configure(workflows={"default": {"on_fail": "retry", "max_run_steps": 1, "json": True}})
    provider.script("not JSON", "{}", "{}")
    with llmguard.watch():
        create_completion(client)
        create_completion(client)

    assert [(call.step, call.failed_checks) for call in list_calls(store)] == [
        (1, ["parse"]),
        (1, []),
        (2, ["run_budget"]),
    ]
    assert [run.outcome for run in finish_runs(store)] == ["over_budget"]


def test_skip_checks_applies_to_the_checks_of_runs(client, provider, store):
    llmguard.configure(workflows={"default": {"max_run_steps": 1, "skip_checks": ["run_budget", "tool_error_ignored"]}})
    conversation = Conversation(provider)
    conversation.call_tool(client, "refund_order", REFUND_ERROR)

    assert llmguard.call_of(conversation.answer(client, FALSE_CONFIRMATION)).passed
    assert [run.outcome for run in finish_runs(store)] == ["completed"]


def test_the_store_chains_calls_that_the_process_has_forgotten(client, provider, store, monkeypatch):
    monkeypatch.setattr(run_tracker, "MAX_LINKS", 2)
    conversations = [Conversation(provider, f"Question {index}") for index in range(5)]
    for conversation in conversations:
        conversation.call_tool(client, call_id="call_0")
    for conversation in conversations:
        conversation.answer(client)

    assert [len(group) for group in group_by_run(store)] == [2] * 5


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"OTEL_RESOURCE_ATTRIBUTES": "team=a,service.version=1.4.2.7", "DD_VERSION": "2"}, "1.4.2.7"),
        ({"LLMGUARD_RELEASE": "3.1", "OTEL_RESOURCE_ATTRIBUTES": "service.version=2"}, "3.1"),
        ({"SENTRY_RELEASE": "shop@5"}, "shop@5"),
    ],
)
def test_every_call_records_its_request_parameters(client, provider, store, monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    llmguard.configure()  # Reads the variables again.
    create_completion(client, temperature=0.2, max_tokens=64, tools=TOOLS[::-1])

    [call] = list_calls(store)
    assert (call.temperature, call.max_tokens, call.offered_tools) == (0.2, 64, "get_order,refund_order")
    assert (call.provider_host, call.release) == (provider.url.split("/")[2], expected)
    assert call.input_bytes == len(provider.requests[0].body)


def list_failures(response):
    return [check.name for check in llmguard.call_of(response).failures]


def test_an_identifier_can_come_from_an_earlier_step_that_was_trimmed(client, provider):
    with llmguard.watch():
        Conversation(provider).answer(client)
        assert list_failures(Conversation(provider, "Refund my order.").call_tool(client)) == []
        response = Conversation(provider, "Refund my order.").call_tool(client, order_id="Z-90417")
        assert list_failures(response) == ["tool_argument_source"]


def test_an_identifier_can_come_from_an_earlier_turn_of_the_same_session(client, provider):
    with llmguard.watch(session_id="chat-7"):
        Conversation(provider).answer(client)
    for session_id, expected in (("chat-7", []), ("chat-8", ["tool_argument_source"])):
        with llmguard.watch(session_id=session_id):
            assert list_failures(Conversation(provider, "Refund my order.").call_tool(client)) == expected


def test_calls_are_filtered_by_the_tools_of_their_run(client, provider, store):
    for name, result in (("refund_order", REFUND_ERROR), ("get_order", "{}")):
        conversation = Conversation(provider)
        conversation.call_tool(client, name, result)
        conversation.answer(client, "Sorry, I can't help.")
    assert llmguard.flush(60)
    filters = [CallFilter(run_tool="get_order"), CallFilter(run_tool_error="any"), CallFilter(run_tool="any")]
    with store.read() as db:
        assert [count_calls(db, each) for each in filters] == [2, 2, 4]


def test_remembered_texts_are_bounded():
    texts = run_texts.RunTexts()
    for index in range(300):
        for key in ("long", index):
            texts.add_call(key, [Message("user", f"{index:10000}")], "")
    assert texts.get_texts("long")[-1].strip() == "299"
    assert sum(map(len, texts.get_texts("long"))) <= run_texts.MAX_RUN_LENGTH
    assert texts.get_texts(0) == ()

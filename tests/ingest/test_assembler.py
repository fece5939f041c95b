import os

import pytest

from llmguard.ingest import assembler
from llmguard.ingest.assembler import CallAssembler
from llmguard.records import Source
from llmguard.store import calls, metrics
from llmguard.telemetry import catalog
from tests.support.otlp import TRACE_ID, build_chat_span, build_log_request, build_span, build_trace_request

CHOICE = {"finish_reason": "stop", "message": {"content": "Hi."}}


def test_call_waits_for_ancestors_and_inherits_their_attributes(driver):
    root = build_span({"llmguard.workflow": "support", "user.id": 7, "session.id": "outer"})
    agent = build_span({"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "a", "session.id": "inner"}, root)
    driver.send(build_trace_request(build_chat_span(parent=agent)), build_trace_request(agent))
    assert driver.calls == []
    driver.send(build_trace_request(root))
    scope = driver.calls[0].scope
    assert (scope.workflow, scope.user_id, scope.session_id, scope.run_id) == ("support", "7", "inner", TRACE_ID)


def test_call_is_submitted_within_ten_seconds_without_parent_or_logs(driver):
    driver.send(build_trace_request(build_chat_span(None, parent=build_span())))
    driver.advance_clock(6)
    assert driver.calls == []
    driver.advance_clock(3)
    assert [call.scope.workflow for call in driver.calls] == ["shop"]


def test_call_does_not_wait_for_remote_parent(driver):
    driver.send(build_trace_request(build_chat_span(parent=build_span(), flags=0x301)))
    assert len(driver.calls) == 1


def test_log_records_join_span_from_before_and_after(driver):
    span = build_chat_span(None)
    question = build_log_request(span, "gen_ai.user.message", {"content": "Hello?"})
    driver.send(question, question)
    driver.advance_clock(120)
    driver.send(build_trace_request(span))
    driver.advance_clock(5)
    driver.send(build_log_request(span, "gen_ai.choice", CHOICE))
    driver.send(build_log_request(span, "gen_ai.tool.message", {"content": "Late."}))
    driver.advance_clock(4)
    assert [message.text for message in driver.calls[0].request.prompt.messages] == ["Hello?", "Late."]
    assert [result.output for result in driver.results] == ["Hi."]


@pytest.mark.parametrize("delay_seconds", [0, 60])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1), (1, 0, 2)])
def test_nested_model_spans_count_once_in_any_order(driver, order, delay_seconds):
    outer = build_chat_span()
    middle = build_span(parent=outer)
    spans = [build_chat_span(parent=middle), middle, outer]
    for index in order:
        driver.send(build_trace_request(spans[index], scope=f"scope {index}"))
        driver.advance_clock(delay_seconds if spans[index] is middle else 0)
    driver.advance_clock()
    assert len(driver.calls) == 1


def test_wrapper_that_sums_several_calls_is_not_counted(driver):
    outer = build_chat_span(attributes={"gen_ai.usage.input_tokens": 200, "gen_ai.usage.output_tokens": 40})
    driver.send(build_trace_request(outer, build_chat_span(None, parent=outer), build_chat_span(parent=outer)))
    driver.advance_clock()
    assert [call.reply.usage.input for call in driver.calls] == [100, 100]


def test_outer_span_counts_if_only_it_has_content(driver):
    outer = build_chat_span("Hi.")
    driver.send(build_trace_request(build_chat_span(None, parent=outer), outer))
    driver.advance_clock()
    assert [result.output for result in driver.results] == ["Hi."]


@pytest.mark.parametrize(("second_scope", "expected_count"), [("first", 2), ("second", 1)])
def test_simultaneous_spans_are_one_call_only_if_two_instrumentations_report_them(driver, second_scope, expected_count):
    span = build_chat_span()
    driver.send(build_trace_request(span, scope="first"))
    driver.send(build_trace_request(span | {"spanId": os.urandom(8).hex()}, scope=second_scope))
    assert len(driver.calls) == expected_count


def test_own_spans_and_embeddings_are_ignored(driver):
    driver.send(build_trace_request(build_chat_span(), scope="llmguard"))
    driver.send(build_trace_request(build_chat_span(attributes={"llmguard.call_id": "1"})))
    driver.send(build_trace_request(build_chat_span(attributes={"gen_ai.operation.name": "embeddings"})))
    driver.advance_clock()
    assert driver.calls == []


def test_sources_come_from_earlier_spans_of_the_same_trace(driver):
    def build_tool_span(result, **fields):
        return build_span({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.result": result}, **fields)

    documents = '[{"id": "a", "content": "Oslo is cold."}, {"id": "b", "score": 0.5}]'
    spans = (
        build_span({"gen_ai.operation.name": "retrieval", "gen_ai.retrieval.documents": documents}, age_seconds=2),
        build_tool_span("4 degrees", age_seconds=1),
        build_tool_span("another trace", age_seconds=1, trace_id="1" * 32),
        build_tool_span("failed", age_seconds=1, status={"code": 2}),
        build_tool_span("later", age_seconds=-1),
    )
    driver.send(build_trace_request(*spans), build_trace_request(build_chat_span()))
    assert driver.calls[0].scope.sources == (Source("Oslo is cold.", "a"), Source("4 degrees"))


def test_batch_that_is_resent_after_restart_is_not_counted_again(driver):
    first, second = build_chat_span(), build_chat_span()
    driver.send(build_trace_request(first))
    assert driver.monitor.flush(60)
    driver.assembler = CallAssembler(driver.monitor)
    driver.send(build_trace_request(first, second))
    assert len(driver.calls) == 2


def test_call_that_another_process_stored_does_not_lose_its_batch(driver, store):
    driver.send(build_trace_request(build_chat_span()))
    assert driver.monitor.flush(60)
    driver.monitor.submit_call(driver.calls[0])
    driver.send(build_trace_request(build_chat_span()))
    assert driver.monitor.flush(60)
    with store.read() as db:
        assert len(calls.find_stored_ids(db, [call.id for call in driver.calls])) == 2


def test_late_span_does_not_move_other_calls_to_its_time(driver, store):
    driver.send(build_trace_request(build_chat_span(age_seconds=7200), build_chat_span()))
    assert driver.monitor.flush(60)
    with store.read() as db:
        rows = metrics.sum_rollups(db, catalog.CALLS, metrics.MINUTE, 0, driver.now + 60, ["start"])
    assert [row.value for row in rows] == [1, 1]


@pytest.mark.parametrize("limit_name", ["_MAX_PENDING_BYTES", "_MAX_TRACE_BYTES"])
def test_memory_limit_submits_buffered_calls_early(driver, monkeypatch, limit_name):
    monkeypatch.setattr(assembler, limit_name, 20_000)
    spans = [build_chat_span(parent=build_span(), trace_id=os.urandom(16).hex()) for _ in range(50)]
    driver.send(build_trace_request(*spans))
    assert 30 < len(driver.calls) < 50
    driver.advance_clock()
    assert len({call.id for call in driver.calls}) == len(driver.calls) == 50


def test_cycle_of_parents_terminates(driver):
    first = build_span()
    second = build_span(parent=first)
    driver.send(build_trace_request(first | {"parentSpanId": second["spanId"]}, second, build_chat_span(parent=second)))
    assert len(driver.calls) == 1

"""The counts of tools, runs and weighted verdicts."""

import pytest
from msgspec.structs import replace

import llmguard
from llmguard.records import Assessment, Call, CheckResult, JudgeScore, Labels, Run, Score, ToolResult
from llmguard.telemetry import catalog
from llmguard.telemetry.metrics import MetricBatch
from tests.support import get_metric_value
from tests.support.agents import Conversation

LABELS = Labels("w", "m", "v1")
CALL = Call("c", 0, "w", "m", "v1", "ok", 1500, run_id="r")
FAILED_REFUND = ToolResult("refund", is_error=True)


def count_calls(calls):
    batch = MetricBatch()
    for step, call in enumerate(calls, 1):
        batch.add_call(LABELS, replace(call, step=step))
    return batch


def get_counts(batch, metric):
    return {key[2:]: amount for key, amount in batch.counts.items() if key[0] is metric}


def test_tool_results_are_counted_once_by_name():
    with_results = replace(CALL, tool_results=(ToolResult("search"), FAILED_REFUND))
    resent = [replace(with_results, status="error"), with_results, replace(with_results, retry_of="c")]
    batch = count_calls([replace(CALL, tools=("search", "refund")), *resent])
    assert get_counts(batch, catalog.TOOL_CALLS) == {("search",): 1, ("refund",): 1}
    assert get_counts(batch, catalog.TOOL_RESULTS) == {("search", "ok"): 1, ("refund", "error"): 1}


def test_tool_names_are_bounded():
    names = [f"tool{index}" for index in range(500)]
    batch = count_calls([replace(CALL, tools=(name,), tool_results=(ToolResult(name),)) for name in names])
    assert len(get_counts(batch, catalog.TOOL_CALLS)) == len(get_counts(batch, catalog.TOOL_RESULTS)) == 51
    assert batch.counts[catalog.TOOL_CALLS, LABELS, "other"] == 450


def test_only_first_tool_error_of_each_run_is_not_a_repeat():
    failed = replace(CALL, tool_results=(FAILED_REFUND,))
    batch = count_calls([failed, CALL, failed, failed, replace(failed, run_id="other"), replace(failed, run_id=None)])
    assert get_counts(batch, catalog.RUN_REPEAT_TOOL_ERRORS) == {("refund",): 2}


def test_wrapped_agent_exports_tool_errors_and_repeats_across_batches(provider, client):
    for _ in range(2):
        conversation = Conversation(provider)
        for attempt in range(3):
            conversation.call_tool(client, "refund_order", f'{{"error": "timeout {attempt}"}}')
            llmguard.flush()
        conversation.answer(client, "I could not refund the order.")
    llmguard.flush()
    assert get_metric_value("llmguard_tool_calls_total", tool="refund_order") == 6
    assert get_metric_value("llmguard_tool_results_total", tool="refund_order", outcome="error") == 6
    assert get_metric_value("llmguard_run_repeat_tool_errors_total", tool="refund_order") == 4


def test_long_run_without_tools_does_not_hide_failures():
    failed = replace(CALL, checks=(CheckResult("parse", "fail"),))
    assert get_counts(count_calls([failed, CALL] * 100), catalog.RUN_REPEAT_FAILURES) == {}
    assert get_counts(count_calls([failed] * 100), catalog.RUN_REPEAT_FAILURES) == {("parse",): 20}
    assert get_counts(count_calls([replace(CALL, status="error")] * 3), catalog.RUN_REPEAT_ERRORS) == {(): 2}


def test_run_without_price_has_no_cost():
    batch, run = MetricBatch(), Run("run", "r", "w", "m", "v1", 10, 14, step_count=3, outcome="completed")
    batch.add_run(LABELS, run)
    batch.add_run(LABELS, replace(run, cost_usd=0.5, outcome="error"))
    assert get_counts(batch, catalog.RUNS) == {("completed",): 1, ("error",): 1}
    expected = {catalog.RUN_STEPS: [3, 3], catalog.RUN_DURATION: [4, 4], catalog.RUN_COST: [0.5]}
    assert {key[0]: values for key, values in batch.samples.items()} == expected


def test_verdicts_and_risk_are_weighted_by_sample_rate():
    batch = MetricBatch()
    for sample_rate, verdict, risk in ((0.05, "review", 0.8), (1, "safe", 0.1)):
        score = Score(verdict, Assessment(verdict, risk))
        batch.add_score(LABELS, replace(CALL, sample_rate=sample_rate), score, had_sources=True)
    assert get_counts(batch, catalog.WEIGHTED_VERDICTS) == {("review",): 20, ("safe",): 1}
    assert get_counts(batch, catalog.WEIGHTED_RISK) == {(): pytest.approx(16.1)}


def test_conversation_score_is_not_counted_as_an_answer():
    batch = MetricBatch()
    score = Score("review", Assessment("unscored"), (JudgeScore("goal_met", 0.25, "", "judge", ""),))
    batch.add_conversation_score(LABELS, "run", score)
    assert batch.counts == {(catalog.CONVERSATION_VERDICTS, LABELS, "run", "review"): 1}
    assert batch.samples == {(catalog.JUDGE_SCORE, LABELS, "goal_met"): [0.25]}

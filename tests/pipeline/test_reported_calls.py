import time
from datetime import UTC, datetime

import pytest

import llmguard
from tests.support import get_check_outcomes, get_metric_value

TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object", "required": ["city"]}}}]


def test_recorded_call_is_labelled_checked_priced_and_logged(get_log_events):
    start_time = time.time() - 5
    with llmguard.watch("orders", schema={"type": "object", "required": ["quantity"]}) as block:
        call = llmguard.record(
            [{"role": "system", "content": "Extract the order."}, {"role": "user", "content": "Five, please."}],
            {"amount": 5},
            model="gpt-4o-mini",
            usage={"input_tokens": 30, "output_tokens": 40},
            start_time=start_time,
            first_token_time=start_time + 0.5,
            end_time=datetime.fromtimestamp(start_time + 2, UTC),
        )
    assert (block.calls, [failure.name for failure in call.failures]) == ([call], ["schema"])
    assert call.cost_usd == pytest.approx((30 * 0.15 + 40 * 0.6) / 1e6)
    (event,) = get_log_events()
    assert (event["call_id"], event["workflow"], event["input_tokens"]) == (call.id, "orders", 30)
    assert (event["latency_ms"], event["ttft_ms"]) == (2000, 500)


def test_tool_calls_and_finish_reason_are_checked():
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": "{}"}}]}
    assert get_check_outcomes(llmguard.record("Hi", message, model="m", tools=TOOLS))["tool_arguments"] == "fail"
    assert get_check_outcomes(llmguard.record("Hi", message, model="m"))["tool_name"] == "error"
    assert (
        get_check_outcomes(llmguard.record("Hi", "Hel", model="m", finish_reason="max_tokens"))["truncated"] == "fail"
    )


@pytest.mark.parametrize(
    ("error", "expected"),
    [(TimeoutError("key"), "TimeoutError"), ("overloaded", "overloaded"), ("bad key 1", "provider_error")],
)
def test_error_is_recorded_without_its_message(error, expected):
    call = llmguard.record("Hi", model="m", error=error)
    assert (call.status, call.error, call.checks) == ("error", expected, [])


@pytest.mark.parametrize(
    "arguments",
    [{"messages": 5}, {"output": object()}, {"model": ""}, {"usage": [1]}, {"start_time": 12.5}, {"start_time": 9e9}],
)
def test_invalid_call_is_dropped_and_counted(arguments):
    assert llmguard.record(**{"messages": "Hi", "output": "Hello.", "model": "m", **arguments}) is None
    assert get_metric_value("llmguard_dropped_total", reason="invalid_call") == 1

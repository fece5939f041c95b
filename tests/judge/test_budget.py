import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from llmguard.errors import JudgeError
from llmguard.judge import budget
from llmguard.llm_client import CompletionClient, throttling
from llmguard.settings import Price
from tests.support import get_metric_value
from tests.support.judge import create_judge
from tests.support.provider import RawResponse, make_completion

PING_REPLY = '{"ready": true}'
HIGH_PRICES = {"local": Price(input=0, output=1000)}  # A reply of 40 tokens costs 4 cents.


def send_pings(judge, request_count, thread_count=1):
    def ping(_):
        with suppress(JudgeError):
            judge.ping()

    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(ping, range(request_count)))


def test_usage_is_published_as_metrics(provider):
    provider.answer = PING_REPLY
    send_pings(create_judge(provider, prices=HIGH_PRICES), 2)
    assert get_metric_value("llmguard_judge_cost_usd_total") == pytest.approx(0.08)
    assert [
        get_metric_value("llmguard_judge_tokens_total", direction=direction) for direction in ("input", "output")
    ] == [60, 80]
    assert get_metric_value("llmguard_judge_budget_used_ratio") == pytest.approx(0.08 / 5)


def test_concurrent_requests_do_not_exceed_the_cost_limit(provider):
    provider.answer = RawResponse(make_completion(PING_REPLY), delay=0.05)
    judge = create_judge(provider, prices=HIGH_PRICES, daily_budget_usd=0.21, max_output_tokens=40)
    send_pings(judge, 32, thread_count=16)
    assert len(provider.requests) == 5
    assert get_metric_value("llmguard_judge_requests_total", outcome="over_budget") == 27


@pytest.mark.parametrize("limit", [{"daily_calls": 3}, {"daily_tokens": 1000}, {"daily_budget_usd": 0}])
def test_limits_apply_when_price_and_usage_are_unknown(provider, limit):
    provider.answer = make_completion(PING_REPLY, usage=None)
    judge = create_judge(provider, max_output_tokens=40, **limit)
    send_pings(judge, 10)
    with pytest.raises(JudgeError, match=next(iter(limit))) as exception_info:
        judge.ping()
    assert exception_info.value.outcome == "over_budget"
    assert len(provider.requests) <= 3
    assert get_metric_value("llmguard_judge_budget_used_ratio") == 1
    assert get_metric_value("llmguard_judge_tokens_total") == get_metric_value("llmguard_judge_cost_usd_total") == 0


def test_rejected_request_uses_no_budget(provider):
    provider.answer = RawResponse({}, 404)
    judge = create_judge(provider, prices=HIGH_PRICES)
    send_pings(judge, 2)
    assert judge.budget.get_usage_today() == (0, 0, 0)


def test_budget_resets_on_the_next_day(provider, monkeypatch):
    provider.answer = PING_REPLY
    judge = create_judge(provider, daily_calls=1)
    send_pings(judge, 2)
    monkeypatch.setattr(budget, "_get_utc_date", lambda: "2999-01-01")
    send_pings(judge, 2)
    assert len(provider.requests) == 2


def test_no_60_second_window_exceeds_the_rate_limit(provider, monkeypatch):
    class Clock:
        now, monotonic = 1e9, time.monotonic

        def time(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(throttling, "time", clock := Clock())
    send_times = []
    provider.answer = lambda _: send_times.append(clock.now) or PING_REPLY
    send_pings(create_judge(provider, requests_per_minute=20), 60)
    assert send_times[0] == pytest.approx(send_times[2], abs=1e-3)
    assert min(later - earlier for earlier, later in zip(send_times, send_times[20:], strict=False)) == pytest.approx(
        60, abs=1e-3
    )


@pytest.mark.parametrize(
    ("url", "model", "served_model", "extra_usage"),
    [
        ("https://openrouter.ai/api/v1", "openai/gpt-4o-2024-08-06", "openai/gpt-4o-2024-08-06", {}),
        ("https://openrouter.ai/api/v1", "vendor/unlisted", "vendor/unlisted", {"cost": 0.5}),
        ("https://api.groq.com/openai/v1", "llama-3.3-70b-versatile", "llama-3.3-70b-versatile", {}),
        ("https://example.openai.azure.com/openai/v1", "judge-deployment", "gpt-4o-2024-08-06", {}),
    ],
)
def test_cost_limit_applies_at_other_providers(provider, monkeypatch, url, model, served_model, extra_usage):
    monkeypatch.setattr(CompletionClient, "url", url)  # Changes the price list only; requests go to `provider`.
    usage = {"prompt_tokens": 100_000, "completion_tokens": 40, **extra_usage}
    provider.answer = make_completion(PING_REPLY, model=served_model, usage=usage)
    judge = create_judge(provider, model=model, daily_budget_usd=0.05)
    judge.ping()
    with pytest.raises(JudgeError, match="daily_budget_usd"):
        judge.ping()
    assert get_metric_value("llmguard_judge_cost_usd_total") == pytest.approx(judge.budget.get_usage_today().usd)


@pytest.mark.parametrize(("model", "has_price"), [("llama-3.3-70b-versatile", True), ("deepseek-r1:8b", False)])
def test_estimated_price_at_an_unknown_server_counts_toward_the_limit_only(provider, model, has_price):
    provider.answer = PING_REPLY
    judge = create_judge(provider, model=model)
    judge.ping()
    assert judge.budget.has_price == (judge.budget.get_usage_today().usd > 0) == has_price
    assert get_metric_value("llmguard_judge_cost_usd_total") == 0

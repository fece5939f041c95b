"""Enforces the judge's daily limits and its request rate."""

import threading
import time
from collections.abc import Mapping
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from msgspec.structs import replace

from llmguard._utils.net import is_loopback
from llmguard.errors import JudgeError
from llmguard.llm_client import CompletionClient, CompletionResult, FailureKind, RateLimiter, SlotAllocator
from llmguard.pricing import compute_reply_cost, estimate_max_cost
from llmguard.records import Reply, Usage
from llmguard.settings import JudgeSettings, Price
from llmguard.telemetry import Telemetry
from llmguard.telemetry.catalog import JUDGE_BUDGET_USED, JUDGE_COST, JUDGE_TOKENS

_LIMIT_SETTING_NAMES = ("daily_calls", "daily_tokens", "daily_budget_usd")  # In the order of the usage fields.
_BYTES_PER_TOKEN = 3  # Lower than for typical prose, so that token estimates are too high rather than too low.
_BURST_DIVISOR = 10  # One tenth of `requests_per_minute` may be sent at once.


class JudgeUsage(NamedTuple):
    """An amount of judge usage, or a limit on it."""

    calls: int = 0
    tokens: int = 0
    usd: float = 0.0

    def add_usage(self, other: "JudgeUsage") -> "JudgeUsage":
        return JudgeUsage(self.calls + other.calls, self.tokens + other.tokens, self.usd + other.usd)

    def subtract_usage(self, other: "JudgeUsage") -> "JudgeUsage":
        return JudgeUsage(self.calls - other.calls, self.tokens - other.tokens, self.usd - other.usd)


class UsageStore(Protocol):
    """Daily usage counters. Each method is atomic across all users of the store. `day` is a UTC date."""

    def add(self, day: str, amount: JudgeUsage, limits: JudgeUsage | None = None, /) -> JudgeUsage | None:
        """Add `amount` and return the day's total. If the total would exceed `limits`, add nothing and return None."""

    def reserve_slot(self, day: str, earliest: float, interval: float, /) -> float:
        """Return the first free timestamp not before `earliest`, and make the next slot `interval` seconds later."""


class InMemoryUsageStore:
    """A `UsageStore` for a single process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._usage_by_day: dict[str, JudgeUsage] = {}
        self._slots = SlotAllocator()

    def add(self, day: str, amount: JudgeUsage, limits: JudgeUsage | None = None) -> JudgeUsage | None:
        with self._lock:
            total = self._usage_by_day.get(day, JudgeUsage()).add_usage(amount)
            if limits and any(used > limit for used, limit in zip(total, limits, strict=True)):
                return None
            self._usage_by_day[day] = total
            return total

    def reserve_slot(self, day: str, earliest: float, interval: float) -> float:
        return self._slots.reserve_slot(earliest, interval)


class _CostModel:
    """Prices the requests for one model at one URL. Replies show what a deployment name or an unlisted model costs."""

    def __init__(self, model: str, url: str, prices: Mapping[str, Price]) -> None:
        self.model, self.url, self._prices = model, url, prices
        self._served_model: str | None = None
        self._usd_per_token: float | None = None

    @property
    def has_price(self) -> bool:
        return self._estimate_cost(Usage(1, 1)) is not None

    def record_reply(self, reply: Reply) -> float | None:
        """Return the cost of `reply` if it is known, and use it for later estimates."""
        self._served_model = reply.model or self._served_model
        cost = compute_reply_cost(self.model, reply, self._prices, self.url)
        if cost is not None and (token_count := _count_tokens(reply.usage)):
            self._usd_per_token = cost / token_count
        return cost

    def estimate_usage(self, tokens: Usage) -> JudgeUsage:
        return JudgeUsage(1, _count_tokens(tokens), self._estimate_cost(replace(tokens, service_tier=None)) or 0.0)

    def _estimate_cost(self, tokens: Usage) -> float | None:
        cost = compute_reply_cost(self.model, Reply(usage=tokens, model=self._served_model), self._prices, self.url)
        if cost is not None:
            return cost
        if self._usd_per_token is not None:
            return self._usd_per_token * _count_tokens(tokens)
        return estimate_max_cost(self._served_model or self.model, tokens)


class Budget:
    """Reserves each request's maximum cost before sending it, so that concurrent requests cannot exceed a limit."""

    def __init__(
        self,
        settings: JudgeSettings,
        usage_store: UsageStore,
        prices: Mapping[str, Price],
        telemetry: Telemetry | None = None,
    ) -> None:
        self._usage_store, self._prices = usage_store, dict(prices)
        self._cost_models: dict[tuple[str, str], _CostModel] = {}
        self._telemetry = telemetry or Telemetry()
        self._limits = JudgeUsage(settings.daily_calls, settings.daily_tokens, settings.daily_budget_usd)
        self._rate_limiter = RateLimiter(
            settings.requests_per_minute,
            burst_size=settings.requests_per_minute // _BURST_DIVISOR,
            reserve_slot=lambda earliest, interval: usage_store.reserve_slot(_get_utc_date(), earliest, interval),
        )

    @property
    def has_price(self) -> bool:
        """Whether every model requested so far has a price or an estimate of it, so that `daily_budget_usd` applies."""
        return all(cost_model.has_price for cost_model in self._cost_models.values())

    def send_request(self, client: CompletionClient, body: bytes, model: str, max_tokens: int) -> CompletionResult:
        """Send one request and record its usage. Raise JudgeError if it could exceed a daily limit."""
        day, estimated_input_tokens = _get_utc_date(), len(body) // _BYTES_PER_TOKEN
        cost_model = self._cost_models.setdefault((model, client.url), _CostModel(model, client.url, self._prices))
        reserved = cost_model.estimate_usage(Usage(estimated_input_tokens, max_tokens))
        self._reserve_usage(day, reserved)
        self._rate_limiter.wait_for_slot()
        result = client.send_request(body)
        actual = self._record_actual_usage(cost_model, result, estimated_input_tokens)
        total = self._usage_store.add(day, actual.subtract_usage(reserved)) or JudgeUsage()
        self._telemetry.set_gauge(JUDGE_BUDGET_USED, min(1.0, max(self._compute_used_ratios(total))))
        return result

    def get_usage_today(self) -> JudgeUsage:
        return self._usage_store.add(_get_utc_date(), JudgeUsage()) or JudgeUsage()

    def _reserve_usage(self, day: str, amount: JudgeUsage) -> None:
        if self._limits.usd == 0 or self._usage_store.add(day, amount, self._limits) is None:
            self._telemetry.set_gauge(JUDGE_BUDGET_USED, 1.0)
            ratios = self._compute_used_ratios(self.get_usage_today().add_usage(amount))
            setting_name = _LIMIT_SETTING_NAMES[ratios.index(max(ratios))]
            raise JudgeError(f"the judge has reached its `{setting_name}` for today (UTC)", "over_budget")

    def _record_actual_usage(
        self, cost_model: _CostModel, result: CompletionResult, estimated_input_tokens: int
    ) -> JudgeUsage:
        """Return what a request used. Usage that has to be estimated counts toward the limits but not in metrics."""
        tokens, cost = result.reply.usage, cost_model.record_reply(result.reply)
        if tokens.input is None or tokens.output is None:
            if result.failure not in (None, FailureKind.NO_COMPLETION, FailureKind.TIMEOUT):
                return JudgeUsage()  # Providers do not bill a rejected request.
            return cost_model.estimate_usage(Usage(estimated_input_tokens, len(result.body) // _BYTES_PER_TOKEN))
        self._telemetry.increment(JUDGE_TOKENS, "input", amount=tokens.input)
        self._telemetry.increment(JUDGE_TOKENS, "output", amount=tokens.output)
        if cost is None:
            self._warn_if_unpriced(cost_model)
            return cost_model.estimate_usage(tokens)
        if cost:
            self._telemetry.increment(JUDGE_COST, amount=cost)
        return JudgeUsage(1, _count_tokens(tokens), cost)

    def _warn_if_unpriced(self, cost_model: _CostModel) -> None:
        if not cost_model.has_price and not is_loopback(urlsplit(cost_model.url).hostname or ""):
            self._telemetry.warn_once(
                "judge price",
                f"the model {cost_model.model!r} has no known price, so only judge.daily_calls and judge.daily_tokens "
                f'limit its use; set [prices."{cost_model.model}"] for judge.daily_budget_usd to apply',
            )

    def _compute_used_ratios(self, total: JudgeUsage) -> list[float]:
        return [used / limit if limit else float("inf") for used, limit in zip(total, self._limits, strict=True)]


def _count_tokens(tokens: Usage) -> int:
    return (tokens.input or 0) + (tokens.output or 0) + (tokens.unattributed or 0)


def _get_utc_date() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())

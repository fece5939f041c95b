"""Computes the cost of a call from the list prices in genai-prices. Rates are cached, because its lookup is slow."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from llmguard.records import Reply, Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

    from llmguard.settings import Price

_CACHE_SECONDS = 1800  # Some providers' prices depend on the time of day.

# Names that only the vendor's API serves, so that an unknown server with such a model must be a gateway to it.
_PROPRIETARY_MODEL = re.compile(
    r"(?:ft:)?(?:gpt-(?!oss|j|neo|2)|o\d)|(?:[\w-]+\.)*claude-|gemini-|grok-|deepseek-(?:chat|reasoner)$|.*-latest$"
)
# Bedrock's model ids and inference profiles, which a VPC endpoint or a gateway serves under another host name.
_BEDROCK_MODEL = re.compile(r"(?:[a-z-]{2,6}\.)?(?:amazon|anthropic|cohere|deepseek|meta|mistral|openai|qwen)\.[a-z]")
_BEDROCK_URL = "https://bedrock-runtime.us-east-1.amazonaws.com"
# Ollama's `name:tag`. OpenAI's fine-tuned models and Bedrock's numeric versions also contain a colon.
_TAGGED_MODEL = re.compile(r"(?!ft:).*:(?!\d+$)")


class _Rates(NamedTuple):
    """US dollars per million tokens, and per call."""

    input: float
    cache_read: float
    cache_write: float
    input_audio: float
    output: float
    reasoning: float
    output_audio: float
    cache_write_1h: float
    output_image: float
    per_call: float = 0.0


# `(input token threshold, rates)` for each prompt length that has its own price, highest threshold first.
_RateTable = list[tuple[int, _Rates]]


def compute_reply_cost(
    requested_model: str, reply: Reply, prices: Mapping[str, Price], base_url: str | None = None
) -> float | None:
    """Return the cost of `reply` in US dollars, or None if the usage or the price is unknown.

    A configured price for `requested_model` has priority. Otherwise the served model is tried first, because the
    requested name may be an alias, as with Azure deployments.
    """
    if reply.model and requested_model not in prices:
        cost = compute_cost(reply.model, reply.usage, prices, base_url)
        if cost is not None:
            return cost
    return compute_cost(requested_model, reply.usage, prices, base_url)


def compute_cost(
    model: str | None, usage: Usage, prices: Mapping[str, Price], base_url: str | None = None
) -> float | None:
    """Return the cost in US dollars from `prices`, else as the provider reported it, else at list price, else None."""
    if not model or usage.input is None or usage.output is None:
        return usage.cost_usd
    if usage.other_models:
        parts = ((model, _subtract_other_models(usage)), *usage.other_models)
        costs = [compute_cost(name, part, prices, base_url) for name, part in parts]
        return None if None in costs else round(sum(filter(None, costs)), 10)
    if (price := prices.get(model)) is not None:
        configured = {"input_mtok": price.input, "cache_read_mtok": price.cached_input, "output_mtok": price.output}
        return _apply_rates([(-1, _get_rates(configured, 0))], usage)
    if usage.cost_usd is not None:
        return usage.cost_usd
    rate_table = _find_rate_table(model.lower(), base_url, usage.service_tier, _get_period())
    return _apply_rates(rate_table, usage) if rate_table else None


def estimate_max_cost(model: str, usage: Usage) -> float | None:
    """Return the highest cost at any provider that lists `model`, for a spending limit when `compute_cost` is None."""
    return max((_apply_rates(table, usage) for table in _list_rate_tables(model.lower(), _get_period())), default=None)


def _subtract_other_models(usage: Usage) -> Usage:
    counts = {
        name: (getattr(usage, name) or 0) - sum(getattr(part, name) or 0 for _, part in usage.other_models)
        for name in ("input", "output", "cached", "cache_write", "cache_write_1h")
    }
    return replace(usage, other_models=(), **counts)


def _apply_rates(rate_table: _RateTable, usage: Usage) -> float:
    input_count, output_count = usage.input or 0, usage.output or 0
    rates = next(rates for threshold, rates in rate_table if input_count > threshold)
    input_parts = (
        (usage.cached, rates.cache_read),
        (usage.cache_write_1h, rates.cache_write_1h),
        (max(0, (usage.cache_write or 0) - (usage.cache_write_1h or 0)), rates.cache_write),
        (usage.input_audio, rates.input_audio),
    )
    output_parts = (
        (usage.reasoning, rates.reasoning),
        (usage.output_audio, rates.output_audio),
        (usage.output_image, rates.output_image),
    )
    cost = _sum_parts(input_count, rates.input, input_parts) + _sum_parts(output_count, rates.output, output_parts)
    return round((cost + (usage.unattributed or 0) * rates.reasoning) / 1e6 + rates.per_call, 10)


def _sum_parts(token_count: int, default_rate: float, parts: tuple[tuple[int | None, float], ...]) -> float:
    """Price each `(count, rate)` part of `token_count` at its own rate, and the remainder at `default_rate`."""
    cost = 0.0
    for part_count, rate in parts:
        if part_count:
            cost += min(part_count, token_count) * rate
            token_count = max(0, token_count - part_count)
    return cost + token_count * default_rate


def _get_period() -> int:
    return int(time.time()) // _CACHE_SECONDS


@lru_cache(maxsize=1024)
def _find_rate_table(model: str, base_url: str | None, service_tier: str | None, period: int) -> _RateTable:
    model_info = _find_model(model, base_url) if base_url else None
    if model_info is None and _BEDROCK_MODEL.match(model):
        model_info = _find_model(model, _BEDROCK_URL)
    if model_info is None and not _TAGGED_MODEL.match(model):
        name = model.rpartition("/")[2]  # Gateways prefix the vendor, as in `openai/gpt-4o`.
        if _PROPRIETARY_MODEL.match(name):
            model_info = _find_model(name, None)
        elif not base_url:
            model_info = _find_model(model, None)
    return [] if model_info is None else _build_rate_table(model_info, service_tier, period)


@lru_cache(maxsize=16)
def _list_rate_tables(model: str, period: int) -> list[_RateTable]:
    from genai_prices import data_snapshot

    providers = () if _TAGGED_MODEL.match(model) else data_snapshot.get_snapshot().providers
    model_infos = filter(None, (provider.find_model(model) for provider in providers))
    return list(filter(None, (_build_rate_table(model_info, None, period) for model_info in model_infos)))


def _find_model(model: str, base_url: str | None) -> ModelInfo | None:
    from genai_prices import data_snapshot

    # Use a new snapshot each time, because a snapshot caches every model name without bound.
    snapshot = data_snapshot.DataSnapshot(data_snapshot.get_snapshot().providers, from_auto_update=False)
    try:
        return snapshot.find_provider_model(model, None, None, base_url)[1]
    except LookupError:
        return None


def _build_rate_table(model_info: ModelInfo, service_tier: str | None, period: int) -> _RateTable:
    """Return an empty table if the model is not priced per token, or has no price for `service_tier`."""
    timestamp = datetime.fromtimestamp(period * _CACHE_SECONDS, UTC)
    prices = vars(model_info.get_prices(timestamp))
    if service_tier is not None:
        standard_prices, prices = prices, vars(model_info.get_prices(timestamp, {"service_tier": service_tier}))
        if prices == standard_prices:  # genai-prices falls back to these for an unknown tier.
            return []
    if prices and prices.get("input_mtok") is None and prices.get("output_mtok") is None:
        return []
    thresholds = {tier.start for price in prices.values() for tier in getattr(price, "tiers", ())}
    return [(threshold, _get_rates(prices, threshold + 1)) for threshold in sorted({-1, *thresholds}, reverse=True)]


def _get_rates(prices: Mapping[str, Any], input_tokens: int) -> _Rates:
    def get_rate(name: str, default: float = 0.0) -> float:
        price: Any = prices.get(name)
        if hasattr(price, "tiers"):
            price = next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base)
        return default if price is None else float(price)

    input_rate, output_rate = get_rate("input_mtok"), get_rate("output_mtok")
    return _Rates(
        input=input_rate,
        cache_read=get_rate("cache_read_mtok", input_rate),
        cache_write=get_rate("cache_write_mtok", input_rate),
        input_audio=get_rate("input_audio_mtok", input_rate),
        output=output_rate,
        reasoning=get_rate("output_reasoning_mtok", output_rate),
        output_audio=get_rate("output_audio_mtok", output_rate),
        cache_write_1h=get_rate("cache_write_1h_mtok", get_rate("cache_write_mtok", input_rate)),
        output_image=get_rate("output_image_mtok", output_rate),
        per_call=get_rate("requests_kcount") / 1000,
    )

"""Normalizes the `usage` objects of OpenAI-compatible servers, which differ in what each count includes."""

from typing import Any

from msgspec import Struct

from llmguard.providers.base import is_amount, parse_token_count
from llmguard.records import Usage

_TICKS_PER_USD = 10**10
_STANDARD_SERVICE_TIERS = ("default", "auto", "standard", "on_demand", "")


class _TokenDetails(Struct, gc=False):
    cached_tokens: Any = None
    cache_write_tokens: Any = None
    cache_creation_tokens: Any = None
    reasoning_tokens: Any = None
    audio_tokens: Any = None


class WireUsage(Struct, gc=False):
    """A `usage` object. Compatible servers mix the field names of the two APIs, so all are accepted."""

    prompt_tokens: Any = None
    completion_tokens: Any = None
    input_tokens: Any = None
    output_tokens: Any = None
    total_tokens: Any = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    input_tokens_details: _TokenDetails | None = None
    output_tokens_details: _TokenDetails | None = None
    cached_tokens: Any = None
    prompt_cache_hit_tokens: Any = None  # DeepSeek
    num_cached_tokens: Any = None  # Mistral
    cache_read_input_tokens: Any = None  # Gateways to Anthropic, as is the next field.
    cache_creation_input_tokens: Any = None
    reasoning_tokens: Any = None
    cost: Any = None  # OpenRouter, as are the next two fields. Perplexity sends an object.
    is_byok: Any = None
    cost_details: Any = None
    cost_in_usd_ticks: Any = None  # xAI


_NO_DETAILS, _NO_USAGE = _TokenDetails(), Usage()


def parse_usage(usage: WireUsage | None, service_tier: Any = None) -> Usage:
    """Return counts in which the input includes cache reads and writes, and the output includes reasoning."""
    if usage is None:
        return _NO_USAGE
    input_details = usage.prompt_tokens_details or usage.input_tokens_details or _NO_DETAILS
    output_details = usage.completion_tokens_details or usage.output_tokens_details or _NO_DETAILS
    input_count = parse_token_count(usage.input_tokens if usage.prompt_tokens is None else usage.prompt_tokens)
    output_count = parse_token_count(
        usage.output_tokens if usage.completion_tokens is None else usage.completion_tokens
    )
    cached = parse_token_count(
        input_details.cached_tokens
        or usage.prompt_cache_hit_tokens
        or usage.num_cached_tokens
        or usage.cache_read_input_tokens
        or usage.cached_tokens
    )
    cache_write = parse_token_count(
        input_details.cache_write_tokens or input_details.cache_creation_tokens or usage.cache_creation_input_tokens
    )
    reasoning = parse_token_count(usage.reasoning_tokens or output_details.reasoning_tokens)
    surplus = 0
    if input_count is not None and output_count is not None:
        # A detail is reported outside its count if it exceeds the count, or if only the total has room for it.
        surplus = (parse_token_count(usage.total_tokens) or 0) - input_count - output_count
        cache_count = (cached or 0) + (cache_write or 0)
        # The sum proves nothing: OpenRouter reports the tokens of a new Gemini cache as both written and read.
        exceeds_input = max(cached or 0, cache_write or 0) > input_count
        if cache_count and (exceeds_input or surplus in (cache_count, cache_count + (reasoning or 0))):
            input_count += cache_count
            surplus -= cache_count
        if reasoning and (surplus >= reasoning or (usage.total_tokens is None and reasoning > output_count)):
            output_count += reasoning
            surplus -= reasoning
    return Usage(
        input_count,
        output_count,
        cached,
        reasoning,
        cache_write,
        parse_token_count(input_details.audio_tokens or None),
        parse_token_count(output_details.audio_tokens or None),
        surplus if surplus > 0 else None,
        service_tier if type(service_tier) is str and service_tier not in _STANDARD_SERVICE_TIERS else None,
        None if usage.cost is None and usage.cost_in_usd_ticks is None else _parse_cost(usage),
    )


def _parse_cost(usage: WireUsage) -> float | None:
    if is_amount(usage.cost_in_usd_ticks):
        return float(usage.cost_in_usd_ticks / _TICKS_PER_USD)
    amounts: list[Any] = [usage.cost.get("total_cost") if isinstance(usage.cost, dict) else usage.cost]
    if usage.is_byok:  # `cost` is then only OpenRouter's fee, and the upstream provider bills the rest.
        details = usage.cost_details if isinstance(usage.cost_details, dict) else {}
        amounts.append(details.get("upstream_inference_cost"))
    return float(sum(amounts)) if all(map(is_amount, amounts)) else None

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard.pricing import compute_cost, compute_reply_cost
from llmguard.records import Reply, Usage
from llmguard.settings import Price

MODELS = ["gpt-4o-mini", "gpt-4o-2024-08-06", "o3-mini", "claude-sonnet-4-5", "gemini-2.5-pro", "mistral-large-latest"]


@given(st.sampled_from(MODELS), st.integers(0, 900_000), st.integers(0, 50_000), st.floats(0, 1))
def test_cost_matches_genai_prices(model, input_tokens, output_tokens, cached_share):
    cached = int(input_tokens * cached_share)
    library_usage = genai_prices.Usage(input_tokens=input_tokens, output_tokens=output_tokens, cache_read_tokens=cached)
    expected = float(genai_prices.calc_price(library_usage, model).total_price)
    assert compute_cost(model, Usage(input_tokens, output_tokens, cached), {}) == pytest.approx(expected, abs=1e-9)


def test_cached_and_reasoning_tokens_are_not_counted_twice():
    prices = {"ours": Price(input=2, output=10, cached_input=1)}
    assert compute_cost("ours", Usage(1000, 100, cached=600, reasoning=80), prices) == pytest.approx(
        (800 + 600 + 1000) / 1e6
    )


def test_unknown_price_or_usage_gives_none():
    assert compute_cost("no-such-model", Usage(1, 1), {}) is None
    assert compute_cost("gpt-4o", Usage(), {}) is None


def test_unknown_base_url_uses_the_list_price():
    assert compute_cost("gpt-4o-mini", Usage(10**6, 0), {}, "http://127.0.0.1:4000/v1") == pytest.approx(0.15)


@pytest.mark.parametrize(
    ("model", "usage", "library_counts"),
    [
        (
            "claude-haiku-4-5",
            Usage(8000, 200, 500, cache_write=6000),
            {"cache_read_tokens": 500, "cache_write_tokens": 6000},
        ),
        (
            "gpt-audio",
            Usage(900, 300, input_audio=800, output_audio=250),
            {"input_audio_tokens": 800, "output_audio_tokens": 250},
        ),
    ],
)
def test_cache_writes_and_audio_have_their_own_rates(model, usage, library_counts):
    library_usage = genai_prices.Usage(input_tokens=usage.input, output_tokens=usage.output, **library_counts)
    assert compute_cost(model, usage, {}) == pytest.approx(
        float(genai_prices.calc_price(library_usage, model).total_price)
    )


def test_tokens_that_only_the_total_has_are_priced_as_output():
    assert compute_cost("ours", Usage(0, 10, unattributed=90), {"ours": Price(input=0, output=10)}) == 0.001


@pytest.mark.parametrize(("tier", "expected"), [(None, 1.25), ("flex", 0.625), ("priority", 2.5), ("scale", None)])
def test_service_tier_has_its_own_price_or_none(tier, expected):
    assert compute_cost("gpt-5", Usage(10**6, 0, service_tier=tier), {}) == expected


def test_reported_cost_overrides_the_list_price_but_not_a_configured_one():
    usage = Usage(10**6, 0, cost_usd=0.42)
    assert compute_cost("gpt-4o", usage, {}) == compute_cost("unlisted", usage, {}) == 0.42
    assert compute_cost("gpt-4o", usage, {"gpt-4o": Price(input=1, output=1)}) == 1


@pytest.mark.parametrize(
    "model", ["deepseek-r1:8b", "deepseek-r1", "deepseek-ai/DeepSeek-R1", "gpt-oss-120b", "mistral-nemo:latest"]
)
def test_self_hosted_model_has_no_list_price(model):
    assert compute_cost(model, Usage(1000, 1000), {}, "http://127.0.0.1:11434/v1") is None


def test_deployment_is_priced_by_its_served_model():
    reply = Reply(usage=Usage(10**6, 0), model="gpt-4o-mini-2024-07-18")
    assert compute_reply_cost("gpt-4o", reply, {}, "https://example.openai.azure.com/openai/v1") == pytest.approx(0.15)

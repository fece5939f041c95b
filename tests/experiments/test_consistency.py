import asyncio

import openai
import pytest

import llmguard
from llmguard.errors import InputError
from llmguard.store.schema import calls, texts
from tests.support import get_metric_value

MESSAGES = [{"role": "user", "content": "Which way?"}]


def compute_consistency(*answers, **options):
    return llmguard.consistency(iter(answers).__next__, runs=len(answers), **options)


def test_label_agreement_is_case_insensitive_and_three_of_five_needs_review():
    steady = compute_consistency("Buy", "buy.", "BUY", "sell", "buy", by="label")
    wavering = compute_consistency("sell", "buy", "buy", "hold", "buy", by="label")
    assert (steady.score, steady.needs_review) == (0.8, False)
    assert (wavering.score, wavering.needs_review, wavering.answer) == (0.6, True, "buy")


def test_score_is_minimum_over_fields():
    found = compute_consistency(*({"side": "buy", "symbol": "KO", "quantity": n} for n in (1, 2, 2.0, 3, 4)))
    assert (found.score, found.fields) == (0.4, {"side": 1, "symbol": 1, "quantity": 0.4})
    assert found.answer["quantity"] == 2


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ("Your refund from Acme has been approved, and will arrive within five days.", True),
        ("Acme approved the refund.", True),
        ("The refund from Acme was approved and arrives in 9 days.", False),
        ("The refund from Acme was not approved.", False),
        ("The refund from Acme was rejected and arrives in 5 days.", False),
        ("The refund from Globex was approved and arrives in 5 days.", False),
        ("Please ask our support team.", False),
    ],
)
def test_meaning_matches_paraphrases_but_not_different_facts(other, same):
    first = "The refund from Acme was approved and arrives in 5 days."
    assert compute_consistency(first, other, by="meaning").score == (1 if same else 0.5)


def test_custom_agreement_and_async_function():
    numbers = iter([1.0, 1.01, 5.0])

    async def get_next_number():
        return next(numbers)

    found = asyncio.run(llmguard.consistency(get_next_number, runs=3, by=lambda a, b: abs(a - b) < 0.1))
    assert found.score == 2 / 3


@pytest.mark.parametrize("options", [{"runs": 1}, {"by": "mood"}])
def test_invalid_options_are_rejected_before_any_call(options):
    with pytest.raises(InputError):
        llmguard.consistency(pytest.fail, **options)


@pytest.fixture
def client(provider):
    return llmguard.wrap(openai.OpenAI(base_url=provider.url, api_key="the-apps-key"))


def get_stored_reasons(store):
    assert llmguard.flush(60, scores=True)
    with store.read() as db:
        return [row.reasons for row in db.execute(texts.select())]


def test_inconsistent_unsampled_call_is_queued_for_review(provider, client, store):
    llmguard.configure(sample_rate=0)
    provider.script("left", "right", "up")
    llmguard.consistency(
        lambda: client.chat.completions.create(model="m", messages=MESSAGES).choices[0].message.content, 3
    )
    assert get_stored_reasons(store) == [",inconsistent,"]


@pytest.mark.parametrize(
    ("repeats", "score", "flagged"), [(["left"] * 4, 1, False), (["up", "left", "down", "up"], 0.4, True)]
)
def test_sampled_live_call_is_repeated_and_counted_once(provider, client, store, repeats, score, flagged):
    llmguard.configure(sample_rate=1, workflows={"default": {"consistency_runs": 5}})
    provider.script("left", *repeats)
    list(client.chat.completions.create(model="m", messages=MESSAGES, stream=True))
    assert ("inconsistent" in get_stored_reasons(store)[0]) == flagged
    assert (get_metric_value("llmguard_consistency_score_sum"), get_metric_value("llmguard_calls_total")) == (score, 1)
    again = provider.requests[-1]
    assert (again.path, again.json) == ("/v1/chat/completions", {"model": "m", "messages": MESSAGES})
    assert again.headers["authorization"] == "Bearer the-apps-key"
    with store.read() as db:
        assert len(db.execute(calls.select()).all()) == 1


def test_repeats_stop_at_the_judges_budget(provider, client, store):
    judge = {"model": "judge-1", "base_url": provider.url, "daily_calls": 2}
    llmguard.configure(judge=judge, workflows={"default": {"consistency_runs": 5, "risk": "low", "sample_rate": 1}})
    client.chat.completions.create(model="m", messages=MESSAGES)
    get_stored_reasons(store)
    assert (len(provider.requests), get_metric_value("llmguard_consistency_score_count")) == (3, 0)
    assert get_metric_value("llmguard_dropped_total", reason="consistency_over_budget") == 1


def test_call_with_side_effects_is_never_repeated(provider, client, store):
    llmguard.configure(sample_rate=1, workflows={"default": {"consistency_runs": 5}})
    client.responses.create(model="m", input="Hi", conversation="conv_1")
    client.responses.create(model="m", input="Hi", tools=[{"type": "web_search"}])
    get_stored_reasons(store)
    assert len(provider.requests) == 2

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard.errors import JudgeError
from llmguard.judge.claims import QuoteIndex
from llmguard.records import ClaimVerdict, Source
from tests.support.judge import create_judge, get_judge_input, make_judge_responder

SOURCES = [Source("Shipping is free."), Source("Refunds are available\nwithin 30 days. It’s final.", "policy")]


def make_judgment(label, *quotes):
    return {"quotes": quotes, "label": label}


def make_reply(*judgments):
    return json.dumps({f"claim_{number}": entry for number, entry in enumerate(judgments, start=1)})


def test_each_claim_gets_a_verdict_with_verbatim_evidence(provider):
    provider.answer = make_reply(
        make_judgment("contradicted", "refunds are available within 30 days."),
        make_judgment("ungrounded", "made up"),
        make_judgment("no_fact"),
    )
    claims = ["Refunds take 90 days.", "We are certified.", "The documents don't say more."]
    assert create_judge(provider).verify_claims(claims, SOURCES) == [
        ClaimVerdict(0, "contradicted", "Refunds are available\nwithin 30 days"),
        ClaimVerdict(1, "ungrounded"),
        ClaimVerdict(2, "supported"),
    ]


@pytest.mark.parametrize(
    "second",
    [
        [],
        [make_judgment("supported")],
        [make_judgment("supported", "...")],
        [make_judgment("supported", "within 90 days")],
        [make_judgment("supported", "0 days")],
        [make_judgment("supported", "Shipping is free. Refunds")],
        [make_judgment("contradicted", "Shipping is free", "Refunds are never given")],
        [make_judgment("probably", "Shipping is free")],
    ],
)
def test_missing_verdict_or_invented_quote_fails_after_one_repair(provider, second):
    provider.answer = make_reply(make_judgment("supported", "Shipping is free"), *second)
    with pytest.raises(JudgeError, match="claim_2"):
        create_judge(provider).verify_claims(
            ["Shipping is free.", "Refunds within 90 days."], SOURCES, "within 90 days"
        )
    assert len(provider.requests) == 2


def test_claims_are_batched_and_keep_their_indexes(provider):
    provider.answer = make_judge_responder(
        judge_claim=lambda claim: make_judgment("no_fact" if claim == "23" else "ungrounded")
    )
    verdicts = create_judge(provider).verify_claims([str(number) for number in range(25)], SOURCES)
    assert [entry.index for entry in verdicts] == list(range(25))
    assert [entry.index for entry in verdicts if entry.label == "supported"] == [23]
    assert len(provider.requests) == 3


def test_long_source_is_excerpted_with_a_note(provider):
    fact = "The Zephyr warranty lasts 48 months."
    filler = "".join(f"Aisle {number} holds garden furniture and paint. " for number in range(5000))
    provider.answer = make_reply(make_judgment("supported", fact))
    (verdict,) = create_judge(provider, max_input_chars=4000).verify_claims(
        [fact], [Source(f"{filler}{fact} {filler}")]
    )
    assert verdict.evidence == fact[:-1]
    assert len(provider.requests[0].body) < 10_000
    assert "passages" in get_judge_input(provider.requests[0])["notes"][0]


def test_quote_is_found_in_text_without_spaces():
    assert QuoteIndex([Source("购买后30天内可以退款。")]).find_quote("30天内可以") == "30天内可以"


@given(st.lists(st.text("abßé7İ", min_size=1, max_size=4), min_size=1, max_size=12), st.data())
def test_any_word_sequence_of_a_source_is_found_verbatim(words, data):
    start = data.draw(st.integers(0, len(words) - 1))
    quoted_words = words[start : start + data.draw(st.integers(1, 4))]
    assert QuoteIndex([Source(",\n".join(words))]).find_quote(" ".join(quoted_words)) == ",\n".join(quoted_words)

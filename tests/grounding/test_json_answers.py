import json

import pytest

from llmguard.errors import LimitError
from llmguard.grounding import assess
from llmguard.records import Source, Transcript

EMAIL = """Hi team,
Please buy 1,500 shares of AAPL at $187.50 for Harbor Capital, account HC-2291.
Trade date: 13 March 2024. Settlement date: Friday 15 March 2024.
Thanks, Dana"""
KNOWN_ERROR = pytest.mark.xfail(reason="a known error of the detector")
TRADE = {
    "symbol": "AAPL",
    "side": "buy",
    "quantity": 1500,
    "price": 187.5,
    "currency": "USD",
    "client": {"name": "Harbor Capital", "account": "HC-2291"},
    "settlement_date": "2024-03-15",
    "note": None,
}


def assess_answer(answer, source=EMAIL):
    return assess(Transcript(answer if isinstance(answer, str) else json.dumps(answer), sources=(Source(source),)))


@pytest.mark.parametrize("wrap", ["{}", "```json\n{}\n```\n", "[{}]"])
def test_each_leaf_of_a_correct_extraction_is_a_supported_claim(wrap):
    result = assess_answer(wrap.format(json.dumps(TRADE, indent=2)))
    assert (result.verdict, result.findings) == ("safe", ())
    assert [claim.supported for claim in result.claims] == [True] * 8
    assert result.claims[2].text == '"quantity": 1500'


@pytest.mark.parametrize(
    ("change", "kind", "marked"),
    [
        ({"quantity": 15000}, "contradiction", "15000"),
        ({"price": 178.5}, "contradiction", "178.5"),
        pytest.param({"price": 1500}, "contradiction", "1500", marks=KNOWN_ERROR),
        ({"side": "SELL"}, "contradiction", "SELL"),
        pytest.param({"symbol": "MSFT"}, "contradiction", "MSFT", marks=KNOWN_ERROR),
        ({"symbol": "APPL"}, "contradiction", "APPL"),
        ({"currency": "EUR"}, "contradiction", "EUR"),
        ({"settlement_date": "2024-03-18"}, "contradiction", "2024-03-18"),
        pytest.param({"settlement_date": "2024-03-13"}, "contradiction", "2024-03-13", marks=KNOWN_ERROR),
        ({"client": {"account": "HC-2219"}}, "fabrication", "HC-2219"),
        ({"client": {"name": "Summit Capital"}}, "contradiction", "Summit Capital"),
    ],
)
def test_one_wrong_leaf_is_found_and_marked(change, kind, marked):
    answer = json.dumps(TRADE | change)
    result = assess_answer(answer)
    assert [(f.kind, answer[f.start : f.end]) for f in result.findings] == [(kind, marked)]
    assert result.verdict == "review"


def test_the_models_own_confidence_is_left_unchecked():
    result = assess_answer({"symbol": "AAPL", "confidence": 0.93, "broker": "N/A"})
    assert [claim.supported for claim in result.claims] == [True, None]
    assert (result.verdict, result.reason) == ("safe", "1 of 2 claims can be checked only by a judge")


@pytest.mark.parametrize(
    ("source", "faithful", "wrong"),
    [
        ("The claim was denied.", {"approved": False}, {"approved": True}),
        ("We are pleased to say that your loan has been granted.", {"approved": True}, {"approved": False}),
        pytest.param(
            "The food was cold and the waiter was rude.",
            {"sentiment": "negative"},
            {"sentiment": "positive"},
            marks=KNOWN_ERROR,
        ),
        ("Please purchase 2k Microsoft shares.", {"side": "buy", "quantity": 2000}, {"side": "sell", "quantity": 2000}),
    ],
)
def test_booleans_and_labels_are_checked(source, faithful, wrong):
    assert assess_answer(faithful, source).verdict == "safe"
    assert assess_answer(wrong, source).verdict in ("review", "reject")


def test_a_total_may_be_computed():
    assert assess_answer(TRADE | {"notional": 281250}).findings == ()


@pytest.mark.parametrize("answer", ['{"confidence": 0.9}', "```python\nprint(1)\n```"])
def test_an_answer_of_which_nothing_could_be_checked_is_not_safe(answer):
    assert assess_answer(answer).verdict == "unscored"


def test_a_long_string_is_read_as_sentences():
    answer = json.dumps({"summary": "Dana asks the team to buy AAPL shares. The price is $250 a share."})
    (finding,) = assess_answer(answer).findings
    assert answer[finding.start : finding.end] == "$250"


def test_json_nested_past_the_limit_is_refused():
    with pytest.raises(LimitError, match="nested"):
        assess_answer("[" * 100_000 + "1" + "]" * 100_000)

import json

import pytest

from llmguard.evidence import find_sources
from llmguard.grounding.index import SourceIndex
from llmguard.records import Message, Prompt, Source, Transcript
from llmguard.text.terms import parse_sentence

POLICY = " ".join(f"A refund for an order of type {index} is issued within a week." for index in range(40))


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        (json.dumps({"id": 7, "items": [{"status": "new"}], "error": "gateway timeout"}), "error: gateway timeout"),
        (json.dumps({"error": {"message": "gateway timeout"}}), "message: gateway timeout"),
        ("Gateway timeout. Request 7 was logged.", "Gateway timeout."),
    ],
)
def test_the_outcome_of_the_latest_tool_is_the_first_evidence(result, outcome):
    results = [("find_order", '{"status": "delivered"}'), ("send_payment", result)]
    messages = tuple(Message("tool", text, tool_name=name) for name, text in results)
    index = SourceIndex(find_sources(Transcript("", Prompt(messages), (Source(POLICY),))))
    ranking = index.rank_evidence([parse_sentence("Your refund has been issued.")])
    assert [index.passages[position].sentence.text for position in ranking[:2]] == [outcome, "status: delivered"]


@pytest.mark.parametrize(
    ("text", "currencies"),
    [("resolution: 1080p", set()), ("It weighs 5 pounds.", set()), ("It costs £5.", {"gbp"}), ("code: EUR", {"eur"})],
)
def test_only_an_unambiguous_amount_or_a_code_gives_the_sources_a_currency(text, currencies):
    assert SourceIndex([Source(text)]).currencies == currencies

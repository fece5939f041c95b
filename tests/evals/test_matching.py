import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import UNSET

from llmguard.edits import as_text
from llmguard.evals.golden import GoldenCase
from llmguard.evals.matching import REPEATED_MISTAKE, collect_class_labels, match_answer
from llmguard.records import Message, Source


def make_case(expected=UNSET, rejected=UNSET, question="What is it?", context=""):
    return GoldenCase("c", question, (Message("user", question),), expected, rejected, (Source(context),))


def is_match(expected, answer, **overrides):
    return match_answer(make_case(expected, **overrides), answer).problem is None


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        ("Paris", "paris."),
        ("Paris", "The capital of France is **Paris**."),
        ("Paris", "It is Paris, not Lyon."),
        ("Paris", "Not Lyon but Paris."),
        ("Paris", "Paris is not only the capital but the largest city."),
        ("the Eiffel Tower", "Eiffel tower"),
        ("Café", "Cafe\u0301"),
        ("approved", "Your claim was approved and no fee is due."),
        ("not covered", "No, that isn't covered."),
        ("not refundable", "Sale items are non-refundable."),
        ("30 days", "You have thirty days [1]."),
        ("30 days", "Return it no later than 30 days after delivery."),
        ("30 days", "Within 30 days, if it is not used."),
        ("$1,200", "It costs 1200 USD."),
        ("2024-03-05", "On March 5, 2024."),
        (30, "The window is 30 days."),
        (4.5, "4.50"),
        ("12", "5 + 7 = 12"),
        ("yes", "Yes, but not on Sundays."),
        ("no", "No you can't."),
        ("no", "The answer is no."),
        (True, "Yes."),
        ("B", "The answer is B."),
        ("A", "A"),
        ("A", "Option A is right."),
        ("C++", "It is written in C++."),
        ("東京", "日本の首都は東京です。"),
        ("answer 7", "Answer 7"),
        ("Open Settings. Choose Privacy.", "First open Settings. Then choose Privacy."),
        ("The documents don't say.", "Sorry, the documents do not say."),
    ],
)
def test_answer_that_affirms_the_expected_text_passes(expected, answer):
    assert is_match(expected, answer)


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        ("approved", "not approved"),
        ("approved", "Your claim wasn't approved."),
        ("approved", "It has never been formally approved."),
        ("approved", "unapproved"),
        ("approved", "Approved: no"),
        ("approved", "Is it approved? No."),
        ("approved", "It is either approved or rejected."),
        ("approved", "I can't tell whether it was approved."),
        ("approved", "It was rejected rather than approved."),
        ("approved", "Not approved. Approved claims need a receipt."),
        ("not approved", "approved"),
        ("refundable", "It is non-refundable."),
        ("Paris", "Paris is not the capital."),
        ("Paris", "Parisian"),
        ("Paris", ""),
        ("New York", "York"),
        ("5", "15"),
        ("5", "5.5"),
        ("5", "-5"),
        ("5", "5,000"),
        ("5", "It is 4 or 5."),
        ("4", "4 + 1 = 5"),
        ("answer 1", "answer 10"),
        ("30 days", "30 months"),
        ("30 days", "30"),
        ("$5", "€5"),
        ("5%", "5"),
        ("over $75", "under $75"),
        ("12345678901234567", "12345678901234568"),
        ("no", "Yes, there is no fee."),
        ("no", "I have no idea."),
        ("yes", "No. Some would say yes."),
        ("yes", "yes or no"),
        ("A", "It is a hard question, but B."),
        ("A", "A good guess is B."),
        ("C", "C++"),
        ("A+", "A-"),
        ("👍", "👎"),
        ("?", "!"),
        ("Alice paid Bob", "Bob paid Alice"),
        ("Open Settings. Choose Privacy.", "Open Settings."),
    ],
)
def test_answer_that_only_contains_the_expected_text_fails(expected, answer):
    assert not is_match(expected, answer)


def test_answer_with_two_class_labels_fails():
    labels = collect_class_labels([make_case(label) for label in ("positive", "negative", "very positive") * 2])
    assert (
        match_answer(make_case("positive"), "It sounds positive, but it is negative.", labels).problem
        == "it also says negative"
    )
    assert match_answer(make_case("positive"), "Very positive.", labels).problem
    assert not match_answer(make_case("positive"), "Positive, not negative.", labels).problem
    assert not match_answer(make_case("very positive"), "It is very positive.", labels).problem


TRADE = {"symbol": "AAPL", "quantity": 500, "limit": None, "legs": [{"at": 1}]}


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ('{"legs": [{"at": 1.0}], "quantity": 500.0, "symbol": "AAPL"}', None),
        ('{"symbol": "AAPL", "quantity": 500, "limit": null, "legs": [{"at": 1}], "note": "free"}', None),
        ('{"symbol": "AAPL", "quantity": 50, "legs": [{"at": 1}]}', "quantity is 50, not 500"),
        ('{"symbol": "AAPL", "quantity": "500", "legs": [{"at": 1}]}', 'quantity is "500", not 500'),
        ('{"symbol": "AAPL", "quantity": 500, "legs": [{"at": true}]}', "legs.0.at is true, not 1"),
        ('{"quantity": 500, "legs": [{"at": 1}]}', 'symbol is missing, not "AAPL"'),
        ('{"symbol": "AAPL", "quantity": 500, "limit": 9, "legs": [{"at": 1}]}', "limit is 9, not null"),
        (
            '{"symbol": "AAPL", "quantity": 500, "limit": {"usd": 9}, "legs": [{"at": 1}]}',
            "limit.usd should not be there",
        ),
        ('{"symbol": "AAPL", "quantity": 500, "legs": [{"at": 1}, {"at": 2}]}', "legs.1 should not be there"),
        ("Buy 500 AAPL", "it is not a JSON object or array"),
    ],
)
def test_object_is_compared_field_by_field(answer, problem):
    assert match_answer(make_case(TRADE), answer).problem == problem


def test_field_accuracy_is_the_fraction_of_correct_fields():
    assert (
        match_answer(make_case(TRADE), '{"symbol": "AAPL", "quantity": 5, "legs": [{"at": 1}]}').field_accuracy == 0.75
    )


@pytest.mark.parametrize(
    "answer", ["null", "", "{}", "[]", '{"symbol": null, "legs": []}', "None.", "```json\nnull\n```"]
)
def test_expected_null_matches_an_empty_answer(answer):
    assert is_match(None, answer)


@pytest.mark.parametrize("answer", ['{"symbol": "AAPL"}', '{"quantity": 0}', "[false]", "Buy AAPL"])
def test_expected_null_rejects_content_unlike_a_missing_expectation(answer):
    assert not is_match(None, answer)
    assert is_match(UNSET, answer)


def test_field_removed_by_a_correction_must_be_absent():
    corrected = make_case({"symbol": "AAPL"}, {"symbol": "AAPL", "price": 9})
    assert match_answer(corrected, '{"symbol": "AAPL", "price": 9}').problem == "price should not be there"


@pytest.mark.parametrize(
    ("rejected", "answer", "repeats"),
    [
        ("You have 90 days to return it.", "Returns are open for ninety days.", True),
        ("You have 90 days to return it.", "You have 30 days to return it, not 90 days.", False),
        ("Returns are free of charge.", "Good news: returns are free of charge!", True),
        ("Returns are free of charge.", "Returns are not free of charge.", False),
        ("Returns are free of charge.", "Returns cost $4.", False),
        ({"quantity": 5}, '{ "quantity": 5.0 }', True),
        ({"quantity": 5}, '{"quantity": 50}', False),
        ([], '[{"quantity": 50}]', False),
        ({"quantity": None}, '{"quantity": 50}', False),
        ({"quantity": None}, '{"quantity":null}', True),
        ("It is 5.", "", True),
    ],
)
def test_rejection_without_a_correction_fails_only_the_same_mistake(rejected, answer, repeats):
    result = match_answer(make_case(rejected=rejected, context="Return it within 30 days."), answer)
    assert bool(result.problem) == repeats


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        ("Items may be returned for up to thirty days.", True),
        ("You can return items within 90 days.", False),
        ("You can return items within 30 days, and members within 90 days.", False),
        ("You can't return items within 30 days.", False),
        ("You can return items within 60 days.", False),
        ("Delivery takes 30 days.", False),
    ],
)
def test_paraphrase_of_a_correction_passes(answer, right):
    expected, rejected = "You can return items within 30 days.", "You can return items within 90 days."
    assert is_match(expected, answer, rejected=rejected) == right


def test_sentence_removed_by_a_correction_fails():
    corrected = make_case("Refunds take 5 days.", "Refunds take 5 days. You also get a voucher.")
    assert match_answer(corrected, "Refunds take 5 days. And you also get vouchers!").problem == REPEATED_MISTAKE
    assert not match_answer(corrected, "Refunds take five days, as a rule.").problem


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3),
)


@given(JSON, JSON, st.text())
def test_expected_output_always_passes_and_matching_never_raises(expected, rejected, answer):
    assert is_match(expected, as_text(expected), rejected=rejected)
    assert 0 <= (match_answer(make_case(expected, rejected), answer).field_accuracy or 0) <= 1

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from llmguard.evals.golden import GoldenCase
from llmguard.evals.matching import has_only_expected_data, mask_answer, match_answer
from llmguard.masking import Masker
from llmguard.records import Message
from llmguard.review.export import compute_mask_key_id

REVIEW_MASKER, OTHER_MASKER = Masker(b"review"), Masker(b"ci")
QUESTION = "My name is Oluwaseun Adeyemi and my email is olu@fastmail.com. Who handles refunds?"


def is_passing(masker, answer, correction, rejected="Nobody does."):
    question, rejected, expected = REVIEW_MASKER.mask_all([QUESTION, rejected, correction or ""])
    case = GoldenCase("review-1", question, (Message("user", question),), expected or UNSET, rejected)
    masked_answer = mask_answer(replace(case, mask_key_id=compute_mask_key_id(REVIEW_MASKER)), answer, masker)
    return match_answer(case, masked_answer).problem is None


@pytest.mark.parametrize("masker", [REVIEW_MASKER, OTHER_MASKER], ids=["same_store", "other_store"])
@pytest.mark.parametrize(
    "correction",
    [
        "Write to refunds@acme.com.",
        "Write to refunds@acme.com from olu@fastmail.com, or call +44 20 7946 0958.",
        '{"to": "refunds@acme.com", "cc": ["olu@fastmail.com", "refunds@acme.com"]}',
        "The refund for Adeyemi is approved.",
    ],
)
def test_answer_equal_to_correction_passes(masker, correction):
    assert REVIEW_MASKER.mask_all([QUESTION, correction])[1] != correction
    assert is_passing(masker, correction, correction)


@pytest.mark.parametrize("masker", [REVIEW_MASKER, OTHER_MASKER], ids=["same_store", "other_store"])
def test_missing_value_and_repeated_rejected_answer_fail(masker):
    assert not is_passing(masker, '{"to": "the team"}', '{"to": "refunds@acme.com"}')
    assert not is_passing(masker, '{"to": "sales@acme.com"}', None, rejected='{"to": "sales@acme.com"}')


def test_other_value_fails_in_store_that_masked_the_case():
    assert not is_passing(REVIEW_MASKER, '{"to": "sales@acme.com"}', '{"to": "refunds@acme.com"}')


def test_wrong_placeholder_copied_from_input_fails_in_other_store():
    answer = REVIEW_MASKER.mask('{"to": "olu@fastmail.com"}')
    assert not is_passing(OTHER_MASKER, answer, '{"to": "refunds@acme.com"}')


@pytest.mark.parametrize(
    ("answer", "is_expected"),
    [("Ask refunds@acme.com, olu@fastmail.com.", True), ("Ask refunds@acme.com or jo@gmail.com.", False)],
)
def test_personal_data_is_expected_only_if_the_case_has_all_of_it(answer, is_expected):
    case = GoldenCase("1", QUESTION, (Message("user", QUESTION),), "Ask refunds@acme.com.")
    assert has_only_expected_data(case, answer, OTHER_MASKER) == is_expected

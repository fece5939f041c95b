import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard.records import Source, Transcript
from llmguard.scan.synthesis import choose_corruption


def collect_corruptions(answer, source=None):
    transcript = Transcript(answer, sources=(Source(source or answer),))
    changes = (choose_corruption(transcript, random.Random(seed)) for seed in range(60))
    return {change.apply_to(answer) for change in changes if change}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Gift cards are not refundable.", {"Gift cards are refundable."}),
        ("Gift cards aren't refundable.", {"Gift cards are refundable."}),
        ("Members can return items.", {"Members cannot return items."}),
        ("1. Wait 30 days [2].", {f"1. Wait {days} days [2]." for days in (15, 37, 60, 90)}),
        ("Founded in 1999.", {f"Founded in {year}." for year in (1992, 1996, 2003)}),
        ("Thanks for asking! Which items are broken?", set()),
    ],
)
def test_corruption_changes_one_fact(answer, expected):
    assert collect_corruptions(answer) == expected


def test_name_is_replaced_by_one_of_the_same_kind():
    assert "Closed on Friday." in collect_corruptions("Closed on Monday.")
    assert "Ask for Okafor." in collect_corruptions("Ask for Maria.")


def test_original_value_is_in_the_sources_and_replacement_is_not():
    assert collect_corruptions("Wait 30 days.", "Wait 15, 30, 60 or 90 days.") == {"Wait 37 days."}
    assert collect_corruptions("Wait 30 days.", "Wait a month.") == set()


@given(st.lists(st.sampled_from(["is", "not", "12", "Maria", "ten", "items", "sold", ".", "\n", "cannot"]), max_size=9))
def test_corruption_differs_from_the_original(words):
    assert " ".join(words) not in collect_corruptions(" ".join(words))

import datetime
import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from llmguard.text.json_fields import parse_json_fields
from llmguard.text.sentences import MAX_SENTENCE_CHARS, split_sentences
from llmguard.text.tables import find_tables
from llmguard.text.terms import normalize_text, parse_sentence
from llmguard.text.values import is_supported_by


def is_same_value(stated, evidence):
    (first,), (second,) = (parse_sentence(normalize_text(text)).values for text in (stated, evidence))
    return is_supported_by(first, second)


@pytest.mark.parametrize(
    ("stated", "evidence"),
    [
        ("thirty days", "30 days"),
        ("$1,200", "1200 USD"),
        ("USD 1200", "1,200 dollars"),
        ("1m", "1,000,000"),
        ("1m", "100 cm"),
        ("£2.5bn", "2,500 million pounds"),
        ("two hundred and fifty thousand", "250k"),
        ("twenty-five per cent", "25%"),
        ("50 bps", "0.5%"),
        ("1 1/2 cups", "1.5 cups"),
        ("half an hour", "30 minutes"),
        ("10 km", "6.2 miles"),
        ("100°C", "212 degrees Fahrenheit"),
        ("1.2 million", "1,234,567"),
        ("about 100", "97"),
        ("over 270", "276"),
        ("March 2024", "5 March 2024"),
        ("2024", "5 March 2024"),
        ("5th of March", "Mar. 5, 2024"),
        ("5 p.m.", "17:00"),
        ("noon", "12pm"),
        ("Q3", "third quarter"),
        ("30\u00a0days", "30\u202fdays"),
        ("€1,200", "1.200 €"),
        ("1,200 units", "1.200 units"),
        ("EUR 1200", "1 200 €"),
        ("CHF 1,200.50", "CHF 1'200.50"),
        ("₹120,000", "Rs. 1,20,000"),
        ("1500 g", "1,5 kg"),
        ("$100", "CAD 100"),
        ("C$100", "$100 CAD"),
        ("¥500", "500 yuan"),
        ("50p", "£0.50"),
        (r"\$1{,}200", "$1,200"),
        (r"\(12\,\text{kg}\)", "12 kg"),
        ("**30** days", "30 days"),
        ("３０％", "30%"),
        ("返金は30日以内", "30 days"),
        ("(800) 555-0199", "+1 800-555-0199"),
        ("example.com", "https://www.example.com/help"),
        ("KB-204", "https://example.com/articles/kb-204"),
    ],
)
def test_equivalent_values_match(stated, evidence):
    assert is_same_value(stated, evidence)


@pytest.mark.parametrize(
    ("stated", "evidence"),
    [
        ("30 days", "30 hours"),
        ("31 days", "30 days"),
        ("5 weeks", "30 days"),
        ("500 mg", "500 mcg"),
        ("510 mg", "0.5 g"),
        ("$1,200", "€1,200"),
        ("$1,201", "$1,200"),
        ("1.3 million", "1,234,567"),
        ("over 300", "276"),
        ("-5%", "5%"),
        ("30\u00a0hours", "30\u00a0days"),
        ("€1.20", "1.200 €"),
        ("USD 100", "CAD 100"),
        ("100 USD", "$100 AUD"),
        ("500 JPY", "500 yuan"),
        ("SEK 90", "90 NOK"),
        ("5 March 2023", "5 March 2024"),
        ("5 March 2024", "March 2024"),
        ("5am", "17:00"),
        ("about 2020", "2024"),
        ("v2.1.3", "v2.1.4"),
        ("https://example.com/help", "example.com"),
    ],
)
def test_different_values_do_not_match(stated, evidence):
    assert not is_same_value(stated, evidence)


@seed(3)
@settings(deadline=None, max_examples=60, database=None)
@given(
    st.dates(datetime.date(1900, 1, 1), datetime.date(2099, 1, 1)),
    st.sampled_from(["%B %d, %Y", "%d %b %Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y"]),
)
def test_a_date_is_the_same_in_any_format(day, date_format):
    assert is_same_value(day.strftime(date_format), day.isoformat())
    assert is_same_value(day.isoformat(), day.strftime(date_format))
    assert not is_same_value(day.strftime(date_format), (day + datetime.timedelta(1)).isoformat())


@seed(4)
@settings(deadline=None, max_examples=60, database=None)
@given(st.integers(0, 10**11))
def test_separators_do_not_change_an_amount(cents):
    assert is_same_value(f"${cents / 100:,.2f}", f"{cents / 100:.2f} USD")
    assert not is_same_value(f"${cents / 100:,.2f}", f"{(cents + 1) / 100:.2f} USD")


@pytest.mark.parametrize("text", ["You may march on.", "May I help?", "No one pays a month.", "the B2 form"])
def test_ordinary_words_are_not_values(text):
    assert parse_sentence(text).values == []


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_sentences_end_at_terminators_and_list_items_but_not_at_abbreviations_or_wraps(newline):
    text = "Dr. Lee paid $3.50, e.g. for tea. It was\nhot in the U.S. that day.\n1. Pick Plan A. Go [2].\n- Done"
    text = text.replace("\n", newline)
    assert [" ".join(text[start:end].split()) for start, end in split_sentences(text)] == [
        "Dr. Lee paid $3.50, e.g. for tea.",
        "It was hot in the U.S. that day.",
        "Pick Plan A.",
        "Go [2].",
        "Done",
    ]


def test_text_with_no_terminator_is_split_into_bounded_chunks():
    text = "word " * 1000
    chunks = [text[start:end] for start, end in split_sentences(text)]
    assert " ".join(chunks) == text.strip()
    assert max(map(len, chunks)) <= MAX_SENTENCE_CHARS


@pytest.mark.parametrize(
    "table",
    [
        "| Plan | Price |\n|---|--:|\n| Basic | $10 |\n| Pro | $20 |",
        "Plan,Price\r\nBasic,$10\r\nPro,$20",
        "Plan\tPrice\nBasic\t$10\nPro\t$20",
    ],
)
def test_a_table_row_is_rendered_with_its_column_names(table):
    (parsed,) = find_tables(f"Prices\n\n{table}\n\nTax is extra, everywhere.")
    assert [rendering for _, _, rendering in parsed.rows] == ["Plan: Basic; Price: $10", "Plan: Pro; Price: $20"]


def list_leaves(value):
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in list_leaves(item)]
    return [value]


@seed(1)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(),
        lambda children: st.lists(children) | st.dictionaries(st.text(), children),
        max_leaves=10,
    )
)
def test_json_fields_are_the_leaves_with_their_offsets(value):
    text = json.dumps([value])
    assert [json.loads(text[field.value_start : field.end]) for field in parse_json_fields(text)] == list_leaves(value)

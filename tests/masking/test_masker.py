import json
import re
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmguard.masking import Masker, pseudonymize_identifier
from llmguard.masking.cache import ScanCache, ScannedText
from llmguard.masking.matches import SURROGATE
from llmguard.records import Message, Prompt, Source, ToolCall, Transcript
from llmguard.text.normalization import NormalizedText
from tests.checks.samples import IN_CONTEXT, KEYS, SECRETS, SPELLINGS

mask = Masker(b"key", ["blue-heron"]).mask
VALUES = [spelling for _, spellings in SPELLINGS for spelling in spellings] + KEYS + ["blue-heron"]
FILLERS = [*' \n\t"\\/-+.,:@_<>{[1né😀', "phone ", "password: ", "ssn ", "order ", "u0040", "4155552671"]
texts = st.lists(st.sampled_from(VALUES) | st.sampled_from(FILLERS), max_size=6).map("".join)
numbers = st.sampled_from([4111111111111111, -4111111111111111, 4111111111111111.0, 4155552671, 415.5552671, 1e-7, 5])
documents = st.recursive(
    texts | numbers | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts | st.just("password"), inner, max_size=3),
    max_leaves=5,
)
property_settings = settings(derandomize=True, deadline=None, max_examples=400)


@pytest.mark.parametrize(("kind", "spellings"), SPELLINGS)
def test_all_spellings_of_a_value_have_one_surrogate(kind, spellings):
    (masked,) = {mask(f"It is {spelling}, yes.") for spelling in spellings}
    assert re.fullmatch(rf"It is <{kind}_[a-z]{{5}}>, yes\.", masked)


@pytest.mark.parametrize(("text", "value"), SECRETS + IN_CONTEXT)
def test_values_that_checks_recognize_are_masked(text, value):
    assert value not in mask(text)


def test_surrogates_differ_by_value_and_by_key():
    assert len({mask("a@acme.io"), mask("b@acme.io"), Masker(b"other").mask("a@acme.io")}) == 3


def test_recognized_number_is_masked_at_every_occurrence():
    masked = mask("4155552671 rang. Her phone is 4155552671.")
    assert len(SURROGATE.findall(masked)) == 2


def test_ordinary_text_is_unchanged():
    text = 'Order 112-4567890-1234567 of 2024-03-15, v2.14.1, “$1,200.50” at 50%20 C:\\new {"a": "b\\n"}'
    assert mask(text) == text


def test_json_escapes_and_numbers_are_masked():
    masked = json.loads(mask('{"a": "x\\njane\\u0040acme.io\\n", "card": 4111111111111111, "n": 5}'))
    assert masked == {"a": f"x\n{mask('jane@acme.io')}\n", "card": mask("4111111111111111"), "n": 5}


@property_settings
@given(documents, st.booleans())
def test_json_stays_valid(document, ensure_ascii):
    masked = mask(json.dumps([document], ensure_ascii=ensure_ascii))
    assert len(json.loads(masked)) == 1


@property_settings
@given(texts | st.text())
def test_masking_is_idempotent(text):
    assert mask(mask(text)) == mask(text)


def test_secret_inside_a_surrogate_is_not_masked_again():
    masker = Masker(b"key", ["SECRET"])
    assert SURROGATE.fullmatch(masker.mask(masker.mask("SECRET")))


@pytest.mark.parametrize(
    "identifier", ["u1", "acme", "4155552671", "550e8400-e29b-41d4-a716-446655440000", "gpt-4o-2024-08-06"]
)
def test_ordinary_identifier_is_not_pseudonymized(identifier):
    assert pseudonymize_identifier(identifier) == identifier


def test_pseudonym_is_long_and_stable():
    assert re.fullmatch("user:<EMAIL_[a-z]{16}>", pseudonymize_identifier("user:jane@acme.io"))
    assert (
        pseudonymize_identifier("Jane@acme.io")
        == pseudonymize_identifier("jane@acme.io")
        == pseudonymize_identifier(pseudonymize_identifier("jane@acme.io"))
    )
    assert "heron" not in pseudonymize_identifier("blue-heron", ("blue-heron",))


def test_value_recognized_in_one_text_is_masked_in_related_texts():
    texts = ["4155552671, Hunter2!x", "I'll ring (415) 555-2671. Your password is Hunter2!x."]
    masked_query, masked_answer = Masker(b"key").mask_all(texts)
    assert len(SURROGATE.findall(masked_query)) == 2
    assert SURROGATE.findall(masked_query) == SURROGATE.findall(masked_answer)


def test_every_text_of_a_transcript_is_masked():
    def make_transcript(text, tenant):
        sources = (Source(text, text, tenant), Source("plain"))
        return Transcript(text, Prompt((Message("user", text),), True), sources, (ToolCall(text, text, True),))

    address = "jane@acme.io"
    assert Masker(b"key").mask_transcript(make_transcript(address, address)) == make_transcript(
        mask(address), pseudonymize_identifier(address)
    )


def test_history_tool_calls_are_masked_and_stay_linked_to_their_results():
    email = "jane@acme.io"
    messages = (
        Message("assistant", "", (ToolCall("send", f'{{"to": "{email}"}}', id=email),)),
        Message("tool", "Sent", tool_call_id=email),
    )
    masker = Masker(b"key")
    surrogate = masker.mask(email)
    assert masker.mask_transcript(Transcript("", Prompt(messages))).prompt.messages == (
        Message("assistant", "", (ToolCall("send", f'{{"to": "{surrogate}"}}', id=surrogate),)),
        Message("tool", "Sent", tool_call_id=surrogate),
    )


HISTORY_TEXTS = [
    "Okafor called from 555 2671 about the order.",
    "Dear Maria Okafor, your phone is +1 415 555 2671.",
    "She was born in 1985.",
    "Date of birth: 3 May 1985",
    "The word is Saffron!77 today.",
    "password: Saffron!77",
    "Could you give me your full name?",
    "Zorblat Quux",
    "We ship to Elm Street.",
    "Address: 12 Elm Street",
]


@given(st.lists(st.lists(st.sampled_from(HISTORY_TEXTS), max_size=6), max_size=5), st.sampled_from([b"a", b"b"]))
def test_earlier_calls_do_not_change_how_texts_are_masked(histories, key):
    for texts in histories:
        with mock.patch("llmguard.masking.masker._cache", ScanCache()):
            expected = Masker(key).mask_all(texts)
        assert Masker(key).mask_all(texts) == expected


def test_a_longer_history_scans_only_its_new_messages():
    history = [f"Step {index}: nothing was found." for index in range(20)]
    Masker(b"key").mask_all(history)
    with mock.patch("llmguard.masking.masker.NormalizedText", wraps=NormalizedText) as normalize:
        Masker(b"key").mask_all([*history, "One more step."])
    assert {call.args[0] for call in normalize.call_args_list} == {"One more step."}


def test_the_scan_cache_evicts_the_least_recently_used_texts():
    cache, scanned = ScanCache(), ScannedText([], frozenset())
    for index in range(100):
        cache.add(f"{index:100000}", "none", scanned)
        assert cache.get(f"{0:100000}", "none") is scanned
    assert cache.get(f"{1:100000}", "none") is None


def test_the_names_in_a_user_id_are_masked_before_any_text_names_the_person():
    masker = Masker(b"key")
    first_name, last_name = masker.mask("Maria Garcia").split()
    assert masker.mask('{"user_id": "maria_garcia_4410"}') == f'{{"user_id": "{first_name}_{last_name}_4410"}}'
    ordinary_text = "gift_card_7729105, max_tokens_128 and the order identified for changes: #W5270061"
    assert masker.mask(ordinary_text) == ordinary_text

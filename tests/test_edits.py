import datetime
import json
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from llmguard.edits import (
    compare_values,
    compare_with_fingerprints,
    compute_edit_distance,
    compute_fingerprints,
    create_snapshot,
    flatten_leaves,
)
from llmguard.edits.fingerprints import FieldNameHistory, RecurringNames
from llmguard.errors import InputError

scalars = st.sampled_from([None, True, False, 0, 1, 1.0, 2.5, "1", "", "é\n", "\ud800", 10**30])
keys = st.sampled_from(["a", "b", "name", "Jane Doe", "*", "\ud800"])
values = st.recursive(scalars, lambda v: st.lists(v, max_size=4) | st.dictionaries(keys, v, max_size=3), max_leaves=8)
property_settings = settings(derandomize=True, deadline=None, max_examples=200)


FIELD_NAMES = {"a", "b", "c", "d", "e", "day", "side", "rows", "id", "price", "owners", "share", "name"}


def compute_edits(original, final, schema=None):
    text = original if isinstance(original, str) else json.dumps(original)
    return compare_with_fingerprints("call", compute_fingerprints("call", text, schema), final, FIELD_NAMES)


def get_changes(original, final, schema=None):
    return [change for change in compute_edits(original, final, schema).changes if change[1] != "kept"]


def test_each_leaf_is_kept_changed_added_or_removed():
    result = compute_edits({"a": 1, "b": {"c": 2, "d": 3}}, {"a": 1, "b": {"c": 9}, "e": 4})
    assert result.edited
    assert result.changes == (("a", "kept"), ("b.c", "changed"), ("b.d", "removed"), ("e", "added"))
    assert result.fields == (("a", False), ("b.c", True), ("b.d", True), ("e", True))


@pytest.mark.parametrize(
    "final", [{"b": "é", "a": 500.0}, '{"b":"\\u00e9","a":5e2}', {"a": Decimal("500.00"), "b": "é"}]
)
def test_key_order_and_number_notation_are_not_edits(final):
    result = compute_edits('```json\n{"a": 500, "b": "é"}\n```', final)
    assert (result.edited, result.fields) == (False, (("a", False), ("b", False)))


@pytest.mark.parametrize(
    ("old", "new"), [(500, "500"), (True, 1), (0, False), (None, ""), ([], {}), (2**53, 2**53 + 1)]
)
def test_type_change_is_an_edit(old, new):
    assert get_changes({"a": old}, {"a": new}) == [("a", "changed")]


def test_final_value_can_be_a_model_or_dataclass():
    class Model(BaseModel):
        day: datetime.date
        side: str = "buy"

    @dataclass
    class PlainDataclass:
        day: datetime.date

    day = datetime.date(2024, 3, 15)
    assert not compute_edits({"day": "2024-03-15"}, PlainDataclass(day)).edited
    assert not compute_edits({"day": "2024-03-15"}, Model(day=day)).edited
    assert not compare_values({"day": "2024-03-15"}, create_snapshot(Model(day=day))).edited
    assert not compute_edits({"day": "2024-03-15", "side": "buy"}, Model(day=day)).edited
    assert get_changes({"day": "2024-03-15", "side": "sell"}, Model(day=day)) == [("side", "changed")]


def test_list_insertion_does_not_change_later_items():
    rows = [{"id": n, "price": n * 10} for n in range(5)]
    final = [{"id": 9, "price": 90}, {"id": 0, "price": 1}, *rows[1:]]
    expected = [("rows.*.id", "added"), ("rows.*.price", "added"), ("rows.*.price", "changed")]
    assert get_changes({"rows": rows}, {"rows": final}) == expected
    assert get_changes(["a", "b", "c"], ["b", "c"]) == [("*", "removed")]


@pytest.mark.parametrize(
    "key",
    [
        "jane@acme.io",
        "jane_doe",
        "Jane Doe",
        "Jane",
        "4155552671",
        "user_42",
        "AAPL",
        "2024-03-15",
        "cus_NffrFeUfNVaHib",
    ],
)
def test_data_key_is_absent_from_labels_and_fingerprints(key):
    original = {"owners": {key: {"share": 1}}}
    assert get_changes(original, {"owners": {key: {"share": 2}}}) == [("owners.*.share", "changed")]
    assert get_changes({"owners": {}}, original) == [("owners.*.share", "added")]
    assert key.encode() not in compute_fingerprints("call", json.dumps(original))


def test_schema_determines_which_keys_are_fields():
    schema = {"properties": {"Total Due": {}, "Note": {}, "owners": {"additionalProperties": {}}}}
    final = {"Total Due": 2, "owners": {"jane": 2, "joe": 1}, "Note": ""}
    expected = [("Total Due", "changed"), ("owners.*", "changed"), ("owners.*", "added"), ("Note", "added")]
    assert get_changes({"Total Due": 1, "owners": {"jane": 1}}, final, schema) == expected
    assert get_changes({"jane": 1}, {"jane": 2}, {"additionalProperties": {}}) == [("*", "changed")]


def is_admitted(key, users):
    """Return whether `key` is a field name after one feedback with it from each of `users`."""
    history = FieldNameHistory()
    lookups = [RecurringNames(history, "w", (str(index), user), frozenset(), list) for index, user in enumerate(users)]
    return [key in names for names in lookups][-1]


def test_recurring_key_is_a_field_name_only_if_it_has_the_form_of_one():
    names = ["tradeDate", "address_line1", "last4", "_id", "content-type", "isUSPerson", "Age"]
    data_keys = ["jane@acme.io", "Jane Doe", "4155552671", "user_42", "2024-03-15", "cus_NffrFeUfNVaHib"]
    assert [key for key in names + data_keys if is_admitted(key, "abcde" * 2)] == names


@pytest.mark.parametrize(
    ("users", "expected"), [("abcdefghi", False), ("abcd" * 100, False), ([None] * 19, False), ([None] * 20, True)]
)
def test_key_must_recur_across_calls_and_users(users, expected):
    assert is_admitted("total", users) is expected


def test_fingerprints_are_versioned_salted_compact_and_contain_no_text():
    text = json.dumps({"items": [{"id": n, "text": "confidential " * 6} for n in range(20)]})
    one, other = compute_fingerprints("one", text), compute_fingerprints("other", text)
    assert one[0] == 1
    assert len(one) < 128
    assert b"confid" not in one
    assert one[-80:] != other[-80:]


def test_plain_text_is_compared_as_a_whole():
    assert not compute_edits("Dear Jane,\nThanks", "Dear Jane,\r\nThanks\n").edited
    result = compute_edits("Dear Jane", "Dear Joan")
    assert (result.edited, result.is_text, result.fields) == (True, True, ())
    assert get_changes({"a": 1}, "no") == [("a", "removed")]


@pytest.mark.parametrize("text", ["[" * 200 + "1" + "]" * 200, json.dumps(list(range(20_000)))], ids=["deep", "long"])
def test_output_over_the_limits_is_compared_as_a_whole(text):
    assert len(compute_fingerprints("call", text)) == 6
    assert not compute_edits(text, text).edited
    assert compute_edits(text, text.replace("1", "2", 1)).edited


@property_settings
@given(values, values)
def test_fingerprint_comparison_equals_value_comparison(old, new):
    by_hash, by_value = compute_edits([old], [new]), compare_values([old], [new], field_names=FIELD_NAMES)
    assert by_hash == by_value
    assert by_hash.edited == any(edited for _, edited in by_hash.fields)
    assert not compute_edits([old], [old]).edited


@property_settings
@given(st.integers(0, 60), st.binary(max_size=4))
def test_corrupt_fingerprints_raise_only_input_error(offset, noise):
    fingerprints = compute_fingerprints("call", '{"a": [{"b": 1}, {"b": 2}], "c": [1, 2], "D e": {"f": null}}')
    with suppress(InputError):
        assert compare_with_fingerprints(
            "call", fingerprints[:offset] + noise + fingerprints[offset + len(noise) :], {"a": []}
        ).edited


def test_unsupported_version_or_value_raises_input_error():
    with pytest.raises(InputError, match="later version"):
        compare_with_fingerprints("call", b"\x02t1234", "x")
    with pytest.raises(InputError, match="JSON"):
        compute_edits("x", {"a": object()})


def test_flatten_leaves_maps_paths_to_values():
    assert flatten_leaves('{"a": [1.0, {"b": null}], "c": {}}') == {("a", 0): 1, ("a", 1, "b"): None, ("c",): {}}
    assert flatten_leaves("text") == {(): "text"}


def test_distance_ranges_from_zero_to_one():
    assert [
        compute_edit_distance("", ""),
        compute_edit_distance("abcd", "abcx"),
        compute_edit_distance("abc", "xyz"),
        compute_edit_distance("", "a"),
    ] == [0, 0.25, 1, 1]


@pytest.mark.parametrize("size", [10_000, 100_000])
def test_the_distance_of_long_texts_is_estimated(size):
    words = [f"w{n}" for n in range(size)]
    edited = ["zzzzzz" if n % 10 == 0 else word for n, word in enumerate(words)]
    assert 0.05 < compute_edit_distance(" ".join(words), " ".join(edited)) < 0.25


def test_few_edits_to_a_long_text_are_counted_exactly():
    middle = "的一是不了" * 10_000
    assert compute_edit_distance(f"a{middle}a", f"b{middle}b") == 2 / 50_002

import json

import pytest
import sqlalchemy as sa

import llmguard
from llmguard.store import calls, schema
from tests.support import create_completion, get_metric_value

TRADE = {"symbol": "AAPL", "quantity": 500, "legs": [{"price": 1.5}, {"price": 2}]}
TRADE_SCHEMA = {"properties": {"symbol": {}, "quantity": {}, "legs": {"items": {"properties": {"price": {}}}}}}


@pytest.fixture
def make_call(client, provider):
    def create_call(output=TRADE, sample_rate=0, text="Hello?", user_id=None):
        llmguard.configure(sample_rate=sample_rate)
        provider.answer = output if isinstance(output, str) else json.dumps(output)
        with llmguard.watch(
            "trades", prompt_template="v1", schema=TRADE_SCHEMA if output is TRADE else None, user_id=user_id
        ) as call:
            create_completion(client, text)
        return call

    return create_call


def get_field_counts(outcome, *names):
    assert llmguard.flush(60)
    return [
        get_metric_value("llmguard_field_feedback_total", workflow="trades", field=name, outcome=outcome)
        for name in names
    ]


def test_edits_are_counted_per_leaf_of_a_call_that_was_not_sampled(make_call, store):
    final = {"legs": [{"price": 1.5}, {"price": 3}], "quantity": 500.0, "symbol": "MSFT"}
    llmguard.feedback(make_call().id, final=final)
    final["quantity"] = 1
    assert get_field_counts("edited", "symbol", "quantity", "legs.*.price") == [1, 0, 1]
    assert get_field_counts("kept", "symbol", "quantity", "legs.*.price") == [0, 1, 1]
    assert get_metric_value("llmguard_feedback_total", outcome="edited", prompt_template="v1", model="gpt-4o-mini") == 1
    with store.read() as db:
        assert b"MSFT" in db.scalars(sa.select(schema.feedback.c.final)).one()


def test_repeated_feedback_counts_once_and_a_different_one_replaces_it(any_store, make_call):
    call = make_call()
    for final in (TRADE, TRADE, {**TRADE, "symbol": "MSFT"}):
        llmguard.feedback(call.id, final=final)
    llmguard.feedback(call.id, rating=2)
    assert get_field_counts("kept", "quantity") == [1]
    assert get_metric_value("llmguard_feedback_total") == 1
    with any_store.read() as db:
        stored = calls.get_feedback(db, call.id)
    assert (stored.outcome, stored.rating) == ("edited", 2)


def test_receipt_works_with_a_different_store(make_call):
    receipt = make_call().receipt
    llmguard.flush(60)
    llmguard.configure(store="sqlite:///other/pod.db")
    llmguard.feedback(receipt, final={**TRADE, "quantity": 5})
    assert get_field_counts("edited", "symbol", "quantity") == [0, 1]
    assert len(receipt) < 200


def test_feedback_with_original_needs_no_call_and_is_masked_for_review(store):
    llmguard.feedback(workflow="trades", original="Write to ann@example.com now", final="Write to ann@example.com")
    assert llmguard.flush(60)
    assert 0 < get_metric_value("llmguard_edit_distance_sum", workflow="trades") < 0.2
    with store.read() as db:
        (row,) = db.execute(schema.texts.select())
        assert row.reasons == ",edited,"
        assert calls.decode_transcript(row.transcript).answer == calls.get_feedback(db, row.call_id).final + " now"
    assert b"ann@" not in row.transcript


def test_rejected_call_with_stored_text_is_queued_for_review(make_call, store):
    call = make_call("Refunds take a week.", sample_rate=1)
    llmguard.feedback(call.id, final="Refunds take a month.", accepted=False)
    assert llmguard.flush(60)
    with store.read() as db:
        assert db.scalar(sa.select(schema.texts.c.reasons)) == ",sampled,rejected,"
        assert calls.get_feedback(db, call.id).edit_distance == pytest.approx(5 / 21)


@pytest.mark.parametrize(
    ("arguments", "outcome"),
    [({"accepted": True}, "accepted"), ({"rating": 4}, "accepted"), ({"rating": 1}, "rejected")],
)
def test_accepted_or_rating_alone_determines_outcome(make_call, arguments, outcome):
    llmguard.feedback(make_call().id, **arguments)
    assert llmguard.flush(60)
    assert (
        get_metric_value("llmguard_feedback_total", outcome=outcome) == get_metric_value("llmguard_feedback_total") == 1
    )


def test_unknown_id_is_counted_as_dropped():
    llmguard.feedback("0" * 32, accepted=True)
    assert not llmguard.flush(60)
    assert get_metric_value("llmguard_dropped_total", reason="unknown_call") == 1


@pytest.mark.parametrize(
    ("call", "arguments", "cause"),
    [
        ("x", {}, "needs final"),
        ("x", {"rating": 9}, "1 to 5"),
        ("lg1.AAA", {"rating": 3}, "corrupt"),
        (None, {"final": 1}, "id"),
    ],
)
def test_invalid_feedback_is_logged_and_counted(get_log_events, call, arguments, cause):
    llmguard.feedback(call, **arguments)
    assert cause in get_log_events("llmguard_warning")[0]["message"]
    assert get_metric_value("llmguard_dropped_total", reason="invalid_feedback") == 1


def test_required_field_is_a_label_from_the_first_feedback():
    llmguard.configure(workflows={"trades": {"required": ["quantity"]}})
    llmguard.feedback(workflow="trades", original={"quantity": 1, "jane": 1}, final={"quantity": 2, "jane": 2})
    assert get_field_counts("edited", "quantity", "*") == [1, 1]


def test_key_becomes_a_label_only_if_it_recurs_across_users(make_call, store):
    llmguard.configure(store_text=False)
    for user_id in range(10):
        make_call({"owes": {}, "note": ""}, user_id=user_id)
    for _ in range(10):
        call = make_call({"owes": {"jane_doe": 3}, "note": ""}, user_id="jane")
    llmguard.feedback(call.id, final={"owes": {"jane_doe": 4}, "john_roe": 1})
    assert get_field_counts("edited", "owes.*", "*") == [1, 2]
    llmguard.feedback(make_call({"note": ""}).id, final={"note": "x"})
    llmguard.feedback(make_call({"note": ""}).id, final={})
    assert get_field_counts("edited", "note") == [2]
    with store.read() as db:
        stored = repr([*db.scalars(sa.select(schema.calls.c.fingerprints)), *db.execute(schema.feedback.select())])
    assert "jane_doe" not in stored and "john_roe" not in stored


@pytest.mark.parametrize("should_flush", [False, True])
def test_edit_after_a_rating_counts_as_an_edit(make_call, store, should_flush):
    call = make_call()
    llmguard.feedback(call.id, rating=4)
    assert not should_flush or llmguard.flush(60)
    llmguard.feedback(call.id, final={**TRADE, "quantity": 5})
    assert get_field_counts("edited", "quantity") == [1]
    assert get_metric_value("llmguard_feedback_total", outcome="edited") == 1
    with store.read() as db:
        stored = calls.get_feedback(db, call.id)
    assert (stored.outcome, stored.rating) == ("edited", 4)


def test_final_is_masked_with_the_context_of_its_call(make_call, store):
    call = make_call("Noted.", sample_rate=1, text="My password is tr0ub4dor&3 and my SSN is 536904399")
    llmguard.feedback(call.id, final="Noted: tr0ub4dor&3 and 536904399, order 12.")
    assert llmguard.flush(60)
    with store.read() as db:
        final = calls.get_feedback(db, call.id).final
    assert "tr0ub4dor" not in final and "536904399" not in final and final.endswith("order 12.")

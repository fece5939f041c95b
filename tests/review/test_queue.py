import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmguard.errors import InputError
from llmguard.masking import Masker
from llmguard.records import CheckResult
from llmguard.review import queue
from llmguard.review.export import iter_golden_cases
from llmguard.review.queue import ReviewLabel
from llmguard.review.routing import TRIAGE_BATCH_SIZE, triage_pending_calls
from llmguard.review.statistics import compute_reviewer_agreement, compute_statistics
from llmguard.store import calls, review, review_results, schema
from llmguard.store.retention import delete_expired_rows
from tests.support.review import (
    add_call,
    get_review_item,
    label_queued_items,
    make_call,
    make_review_settings,
    store_call,
)

APPROVE, REJECT = ReviewLabel("approve"), ReviewLabel("reject", "factual_error")
SETTINGS = make_review_settings()


def get_statistics(store, settings=SETTINGS):
    with store.read() as db:
        return compute_statistics(db, settings, 0)["support"]


def list_golden_cases(store):
    with store.read() as db:
        return list(iter_golden_cases(db))


def test_concurrent_triage_routes_each_call_once(any_store):
    with any_store.write() as db:
        for number in range(TRIAGE_BATCH_SIZE + 50):
            store_call(db, make_call(number), (0.9, 0.5, 0.1)[number % 3])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: triage_pending_calls(any_store, SETTINGS, timeout_seconds=600), range(3)))
    assert get_statistics(any_store).decisions == {"approved": 100, "person": 100, "rejected": 100}


def test_triage_skips_calls_with_pending_score(store):
    call_id = add_call(store, confidence=None)
    with store.write() as db:
        db.execute(schema.texts.update().values(scoring=True))
    triage_pending_calls(store, SETTINGS)
    assert get_review_item(store, call_id) is None
    with pytest.raises(InputError, match="not been scored yet"):
        queue.submit_label(store, SETTINGS, "first", call_id, APPROVE)


def test_user_edit_requeues_approved_call_once(any_store):
    call_id = add_call(any_store, confidence=0.9)
    triage_pending_calls(any_store, SETTINGS)
    with any_store.write() as db:
        calls.flag_for_review(db, call_id, "edited")
    assert label_queued_items(any_store, SETTINGS, lambda _: REJECT) == [call_id]
    assert get_statistics(any_store).decisions == {"approved": 0, "person": 1}
    with any_store.write() as db:
        calls.flag_for_review(db, call_id, "rejected")
    assert label_queued_items(any_store, SETTINGS, lambda _: APPROVE, "second") == []


def test_concurrent_reviewers_are_assigned_distinct_items(any_store):
    stored = {add_call(any_store, number) for number in range(24)}
    triage_pending_calls(any_store, SETTINGS)
    with ThreadPoolExecutor(4) as pool:
        assignments = pool.map(lambda name: label_queued_items(any_store, SETTINGS, lambda _: APPROVE, name), "abcd")
        assert sorted(call_id for assignment in assignments for call_id in assignment) == sorted(stored)


def test_item_stays_assigned_until_lease_expires(any_store, monkeypatch):
    call_id = add_call(any_store)
    triage_pending_calls(any_store, SETTINGS)
    assigned_ids = [queue.assign_next_item(any_store, SETTINGS, name) for name in ("first", "second", "first")]
    assert assigned_ids == [call_id, None, call_id]
    future_time = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: future_time)
    assert queue.assign_next_item(any_store, SETTINGS, "second") == call_id


def test_skipped_item_is_assigned_to_another_reviewer(store):
    call_id = add_call(store)
    triage_pending_calls(store, SETTINGS)
    queue.skip_review(store, "first", queue.assign_next_item(store, SETTINGS, "first"))
    assert [queue.assign_next_item(store, SETTINGS, name) for name in ("first", "second")] == [None, call_id]


def test_suspected_leak_has_priority_and_workflow_filter_applies(store):
    other_ids = [add_call(store, number, workflow=f"w{number}") for number in range(10)]
    leak_id = add_call(store, 10, checks=(CheckResult("pii", "fail"),))
    triage_pending_calls(store, SETTINGS)
    assert queue.assign_next_item(store, SETTINGS, "first") == leak_id
    assert queue.assign_next_item(store, SETTINGS, "first", "w3") == other_ids[3]


def test_second_review_is_blind_and_disagreement_escalates(any_store):
    settings, call_id = make_review_settings(double_share=1), add_call(any_store)
    assert label_queued_items(any_store, settings, lambda _: REJECT, "first") == [call_id]
    with any_store.read() as db:
        visible_counts = [
            len(queue.list_visible_labels(db, review.get_item(db, call_id), name)) for name in ("first", "second")
        ]
    assert visible_counts == [1, 0]
    assert label_queued_items(any_store, settings, lambda _: APPROVE, "second") == [call_id]
    assert get_review_item(any_store, call_id)["state"] == "escalated"
    assert list_golden_cases(any_store) == []
    assert queue.assign_next_item(any_store, settings, "first") is None
    assert label_queued_items(any_store, settings, lambda _: ReviewLabel("reject", "tone"), "third") == [call_id]
    assert get_review_item(any_store, call_id)["state"] == "done"
    assert [case["category"] for case in list_golden_cases(any_store)] == ["tone"]


def test_kappa_is_per_category_and_uses_only_blind_labels(any_store):
    settings, stored = make_review_settings(double_share=1), [add_call(any_store, number) for number in range(4)]
    tone = ReviewLabel("reject", "tone")
    label_queued_items(
        any_store, settings, dict(zip(stored, [REJECT, tone, APPROVE, APPROVE], strict=True)).get, "first"
    )
    label_queued_items(
        any_store, settings, dict(zip(stored, [REJECT, APPROVE, APPROVE, APPROVE], strict=True)).get, "second"
    )
    queue.submit_label(any_store, settings, "second", stored[1], tone)
    assert get_review_item(any_store, stored[1])["state"] == "done"
    with any_store.read() as db:
        kappas = {name: kappa and kappa.value for name, kappa in compute_reviewer_agreement(db, 0).items()}
    expected = {"any_fault": 0.5, "factual_error": 1, "tone": 0, "incomplete": None, "wrong_format": None}
    assert kappas == pytest.approx(expected)


def test_reviewer_can_change_label(store):
    call_id = add_call(store)
    label_queued_items(store, SETTINGS, lambda _: REJECT)
    queue.submit_label(store, SETTINGS, "first", call_id, APPROVE)
    assert (
        get_statistics(store).labeled_count,
        get_statistics(store).failure_categories,
        list_golden_cases(store),
    ) == (1, {}, [])


def test_correction_and_note_are_masked(store):
    add_call(store)
    edit = ReviewLabel("edit", "incomplete", note="Ask sam@example.org", correction="Write to sam@example.org.")
    label_queued_items(store, SETTINGS, lambda _: edit)
    with store.read() as db:
        stored = repr([*review_results.iter_failed_results(db, None), *db.execute(schema.review_labels.select())])
    assert "sam@" not in stored
    assert list_golden_cases(store)[0]["expected_output"].startswith("Write to <EMAIL_")


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (APPROVE, "confirmed leak"),
        (ReviewLabel("edit", "tone", correction='{"a":  1}'), "same as the answer"),
        (ReviewLabel("edit", "factual_error", correction='{"a": 2'), "correction is not"),
    ],
)
def test_invalid_label_is_rejected(store, label, message):
    call_id = add_call(store, answer='{"a": 1}', checks=(CheckResult("secrets", "fail", confirmed=True),))
    with pytest.raises(InputError, match=message):
        queue.submit_label(store, SETTINGS, "first", call_id, label)


def test_retention_keeps_labels_and_deletes_text_and_queued_items(any_store):
    stored = [add_call(any_store, number, at=time.time() - 40 * 86_400) for number in range(3)]
    fresh = add_call(any_store, 3, workflow="fresh")
    queue.submit_label(
        any_store, SETTINGS, "first", stored[0], ReviewLabel("edit", "factual_error", correction="30 days.")
    )
    triage_pending_calls(any_store, SETTINGS)
    delete_expired_rows(any_store, SETTINGS)
    with any_store.read() as db:
        assert calls.get_transcript(db, stored[0]) is None
        assert review.count_backlog(db) == {"fresh": 1}
    assert get_statistics(any_store).labeled_count == 1
    assert list_golden_cases(any_store) == []
    assert queue.assign_next_item(any_store, SETTINGS, "first") == fresh


def test_item_without_text_is_not_assigned(store):
    add_call(store)
    triage_pending_calls(store, SETTINGS)
    with store.write() as db:
        db.execute(schema.texts.delete())
    assert queue.assign_next_item(store, SETTINGS, "first") is None


def make_edit(correction):
    return ReviewLabel("edit", "factual_error", correction=correction)


@pytest.mark.parametrize(
    ("labels", "state", "categories"),
    [
        ([("a", make_edit('{"x": 1, "y": 2}')), ("b", make_edit('{"y":2,"x":1}'))], "done", ["factual_error"]),
        ([("a", make_edit("30 days.")), ("b", make_edit(" 30  days.\n"))], "done", ["factual_error"]),
        ([("a", make_edit("30 days.")), ("b", ReviewLabel("reject", "tone"))], "done", ["factual_error"]),
        ([("a", REJECT), ("b", REJECT), ("c", APPROVE)], "escalated", []),
        ([("a", make_edit("30 days.")), ("b", make_edit("60 days.")), ("c", APPROVE)], "done", []),
        ([("a", REJECT), ("b", APPROVE), ("c", APPROVE), ("a", REJECT)], "done", []),
        ([("a", REJECT), ("b", APPROVE), ("c", APPROVE), ("c", REJECT)], "done", ["factual_error"]),
        ([("a", REJECT), ("b", APPROVE), ("c", APPROVE), ("d", REJECT)], "escalated", []),
    ],
)
def test_label_sequence_determines_state_and_exported_case(store, labels, state, categories):
    call_id = add_call(store)
    for reviewer, label in labels:
        queue.submit_label(store, SETTINGS, reviewer, call_id, label)
    assert get_review_item(store, call_id)["state"] == state
    assert [case["category"] for case in list_golden_cases(store)] == categories


def test_kappa_counts_different_corrections_as_disagreement(store):
    settings, call_ids = make_review_settings(double_share=1), [add_call(store, number) for number in range(4)]
    for reviewer, correction in (("first", "30 days."), ("second", "60 days.")):
        labels = dict(zip(call_ids, [make_edit(correction), REJECT, APPROVE, APPROVE], strict=True))
        label_queued_items(store, settings, labels.get, reviewer)
    with store.read() as db:
        assert compute_reviewer_agreement(db, 0)["any_fault"].value == pytest.approx(0.5)


def test_transferring_labels_ends_dispute_between_two_names_of_one_reviewer(any_store):
    call_id = add_call(any_store)
    queue.submit_label(any_store, SETTINGS, "kim", call_id, APPROVE)
    queue.submit_label(any_store, SETTINGS, "reviewer-1", call_id, REJECT)
    queue.transfer_labels(any_store, SETTINGS, "reviewer-1", "kim")
    assert get_review_item(any_store, call_id)["state"] == "done"
    assert len(list_golden_cases(any_store)) == 1


def test_correction_is_masked_with_values_known_from_transcript(store):
    call_id = add_call(store, answer=Masker(store.mask_key).mask("Your password: Tr0ub4dor-zx9"))
    queue.submit_label(store, SETTINGS, "first", call_id, make_edit("Do not share Tr0ub4dor-zx9 with anyone."))
    assert list_golden_cases(store)[0]["expected_output"].startswith("Do not share <")


def test_skips_are_per_reviewer_and_follow_a_new_name(any_store):
    add_call(any_store)
    triage_pending_calls(any_store, SETTINGS)
    for name in ("first", "second", "third"):
        queue.skip_review(any_store, name, queue.assign_next_item(any_store, SETTINGS, name))
    queue.transfer_labels(any_store, SETTINGS, "first", "kim")
    queue.transfer_labels(any_store, SETTINGS, "third", "kim")
    assert [queue.assign_next_item(any_store, SETTINGS, name) for name in ("kim", "second")] == [None, None]


def test_correction_that_equals_the_answer_once_masked_is_rejected(store):
    call_id = add_call(store, answer=Masker(store.mask_key).mask("Write to sam@example.org."))
    with pytest.raises(InputError, match="same as the answer"):
        queue.submit_label(store, SETTINGS, "first", call_id, make_edit("Write to sam@example.org."))


def test_calls_of_one_run_widen_the_intervals(any_store):
    for number in range(40):
        add_call(any_store, number, workflow="support")
        add_call(any_store, 100 + number, workflow="agent", run_id=f"run-{number // 10}")
    label_queued_items(any_store, SETTINGS, lambda _: APPROVE)
    with any_store.read() as db:
        statistics = compute_statistics(db, SETTINGS, 0)
    assert statistics["agent"].corrected.high > 3 * statistics["support"].corrected.high
    assert statistics["agent"].not_approved.low < statistics["support"].not_approved.low

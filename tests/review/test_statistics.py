import math
import random

import pytest

from llmguard.review import queue
from llmguard.review.queue import ReviewLabel
from llmguard.review.routing import ReviewPolicy
from llmguard.review.statistics import audit_approvals, compute_statistics, publish_gauges
from llmguard.settings import Settings
from tests.support import get_metric_value, get_telemetry
from tests.support.review import (
    add_call,
    add_unscored_call,
    create_web_client,
    label_queued_items,
    make_call,
    make_review_settings,
    store_call,
)

APPROVE, REJECT = ReviewLabel("approve"), ReviewLabel("reject", "factual_error")


def get_statistics(store, settings):
    with store.read() as db:
        return compute_statistics(db, settings, 0)["support"]


def test_partial_review_corrects_lenient_judge_without_bias_from_manual_labels(store):
    rng, settings, is_failed = random.Random(0), make_review_settings(random_share=0.1, audit_share=0.1), {}
    with store.write() as db:
        for number in range(1500):
            call, failed = make_call(number), number % 10 < 3
            is_failed[call.id] = failed
            store_call(db, call, rng.uniform(0.45, 1) if failed else rng.uniform(0.74, 1))
    labeled_ids = label_queued_items(
        store, settings, lambda call_id: REJECT if is_failed[call_id] else APPROVE, limit=250
    )
    before = get_statistics(store, settings)
    assert before.not_approved.high < 0.25
    assert before.corrected.low < 0.3 < before.corrected.high < 0.4
    for call_id in [call_id for call_id, failed in is_failed.items() if failed and call_id not in labeled_ids][:40]:
        queue.submit_label(store, settings, "manual", call_id, REJECT)
    after = get_statistics(store, settings)
    assert after.corrected.value == pytest.approx(before.corrected.value, abs=0.025)
    assert after.audit.overturned == before.audit.overturned


def test_unsampled_calls_do_not_affect_corrected_rate(store):
    settings, sampled = make_review_settings(), {add_call(store, number) for number in range(4)}
    for number in range(4, 12):
        add_call(store, number, None, sampled=False, reasons=["rejected"])
    label_queued_items(store, settings, lambda call_id: APPROVE if call_id in sampled else REJECT)
    result = get_statistics(store, settings)
    assert (result.labeled_count, result.corrected.n, result.corrected.value) == (12, 4, 0)


def test_failed_audit_suggests_threshold_and_sets_gauge(any_store):
    settings = make_review_settings(audit_share=1)
    low_confidence_ids = {add_call(any_store, number, 0.8) for number in range(5)}
    for number in range(5, 25):
        add_call(any_store, number, 0.9)
    label_queued_items(any_store, settings, lambda call_id: REJECT if call_id in low_confidence_ids else APPROVE)
    result = get_statistics(any_store, settings).audit
    assert (result.overturned.value, result.suggested_threshold, result.rerouted_share) == pytest.approx(
        (0.2, 0.81, 0.2)
    )
    assert "approve_from = 0.81" in create_web_client(any_store, settings).get("/review").text
    publish_gauges(any_store, settings, get_telemetry())
    assert get_metric_value("llmguard_audit_overturned_ratio", workflow="support") == pytest.approx(0.2)
    assert get_metric_value("llmguard_corrected_failure_ratio", bound="estimate") == pytest.approx(0.2)
    assert not get_statistics(any_store, make_review_settings(approve_from=0.81)).audit.exceeds_tolerance
    publish_gauges(any_store, make_review_settings(approve_from=0.95), get_telemetry())
    assert math.isnan(get_metric_value("llmguard_audit_overturned_ratio", workflow="support"))


@pytest.mark.parametrize(
    ("overturned", "audited", "exceeds_tolerance"), [(1, 20, False), (2, 20, True), (2, 19, False)]
)
def test_audit_exceeds_tolerance_above_5_percent_of_at_least_20(overturned, audited, exceeds_tolerance):
    failed = [index < overturned for index in range(audited)]
    result = audit_approvals([1.0] * audited, failed, [1] * audited, ReviewPolicy(Settings(), "support"))
    assert (result.exceeds_tolerance, result.suggested_threshold) == (exceeds_tolerance, None)


def test_backlog_gauge_returns_to_zero(store):
    settings = make_review_settings()
    add_call(store)
    label_queued_items(store, settings, None, limit=0)
    publish_gauges(store, settings, get_telemetry())
    assert get_metric_value("llmguard_review_backlog", workflow="support") == 1
    label_queued_items(store, settings, lambda _: APPROVE)
    publish_gauges(store, settings, get_telemetry())
    assert get_metric_value("llmguard_review_backlog", workflow="support") == 0


def test_calls_skipped_under_cpu_limit_are_queued_only_at_random_share(store):
    settings = make_review_settings(random_share=0.25)
    skipped_ids = {add_unscored_call(store, number, "cpu_limit") for number in range(40)}
    unreadable_id = add_unscored_call(store, 40, "language")
    add_call(store, 41, 0.9)
    labeled_ids = set(label_queued_items(store, settings, lambda _: APPROVE))
    assert unreadable_id in labeled_ids
    assert 4 <= len(labeled_ids & skipped_ids) <= 16
    statistics = get_statistics(store, settings)
    assert statistics.decisions == {"skipped": 40, "person": 1, "approved": 1}
    assert (statistics.not_approved.value, statistics.not_approved.n) == (0.5, 2)

import time
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from llmguard._utils import ids
from llmguard.records import Assessment, Call, Claim, Feedback, Labels, Message, Prompt, Score, Transcript
from llmguard.review import queue
from llmguard.review.queue import ReviewLabel
from llmguard.settings import Settings, load_settings
from llmguard.store import Store, calls, evals, metrics, retention, review_results, schema
from llmguard.telemetry import catalog
from llmguard.telemetry.metrics import MetricBatch
from tests.support import get_metric_value, get_settings, get_telemetry
from tests.support.review import add_call, make_review_settings


def add_calls(store, count, days_ago, text="Hi"):
    timestamp = time.time() - days_ago * metrics.DAY
    new_calls = [
        Call(ids.generate_call_id(timestamp + index), timestamp, "w", "m", "t", "ok", 1.0) for index in range(count)
    ]
    batch = MetricBatch()
    batch.add(catalog.CALLS, new_calls[0].labels, "ok", amount=count)
    with store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call) for call in new_calls])
        calls.insert_texts(db, [calls.build_text_row(call.id, Transcript(text), ["sampled"]) for call in new_calls])
        calls.upsert_feedback(db, Feedback(new_calls[0].id, timestamp, new_calls[0].labels, "accepted"))
        metrics.add_rollups(db, [(timestamp, batch)])
    return [call.id for call in new_calls]


def list_column_values(store, column):
    with store.read() as db:
        return sorted(db.scalars(sa.select(column)))


def test_expired_calls_are_deleted_in_batches_and_daily_rollups_remain(any_store, monkeypatch):
    monkeypatch.setattr(retention, "DELETE_BATCH_SIZE", 2)
    add_calls(any_store, 5, days_ago=40)
    recent = add_calls(any_store, 3, days_ago=29)
    retention.delete_expired_rows(any_store, get_settings())
    assert (
        list_column_values(any_store, schema.calls.c.id)
        == list_column_values(any_store, schema.texts.c.call_id)
        == recent
    )
    assert list_column_values(any_store, schema.feedback.c.call_id) == recent[:1]
    assert list_column_values(any_store, schema.metric_rollups.c.span) == [metrics.HOUR, metrics.DAY, metrics.DAY]


def test_size_limit_deletes_and_counts_the_oldest_calls(store):
    new_calls = add_calls(store, 300, days_ago=1, text="word " * 2000)
    retention.enforce_size_limit(store, load_settings({"limits": {"store_megabytes": 2}}), get_telemetry())
    remaining_ids = list_column_values(store, schema.calls.c.id)
    assert 100 < len(remaining_ids) < 200
    assert remaining_ids == new_calls[-len(remaining_ids) :]
    assert get_metric_value("llmguard_dropped_total", reason="store_size") == 300 - len(remaining_ids)


def open_again(store):
    """Open `store` as another process would."""
    return closing(Store.open(store.engine.url.render_as_string()))


def test_default_retention_of_another_process_does_not_replace_the_saved_value(any_store):
    call_ids = add_calls(any_store, 2, days_ago=100)
    add_calls(any_store, 2, days_ago=400)
    retention.resolve_limits(any_store, Settings(retention_days=365), is_writer=True)
    with open_again(any_store) as other_store:
        retention.resolve_limits(other_store, Settings(), is_writer=True)
        retention.delete_expired_rows(other_store, Settings())
    assert list_column_values(any_store, schema.calls.c.id) == call_ids


def test_latest_explicit_limit_applies_to_all_processes(any_store):
    old_settings = Settings(retention_days=365, limits={"store_megabytes": 9000})
    retention.resolve_limits(any_store, old_settings)
    with open_again(any_store) as other_store:
        retention.resolve_limits(other_store, Settings(retention_days=7))
    assert (
        retention.resolve_limits(any_store, old_settings)
        == retention.resolve_limits(any_store, Settings())
        == (7, 9000)
    )


def test_saved_size_limit_applies_to_a_process_with_defaults(store):
    add_calls(store, 300, days_ago=1, text="word " * 2000)
    retention.resolve_limits(store, Settings(limits={"store_megabytes": 2}))
    with open_again(store) as other_store:
        retention.enforce_size_limit(other_store, Settings(), get_telemetry())
    assert 100 < len(list_column_values(store, schema.calls.c.id)) < 200


def add_reviewed_call(store, index, days_ago, marker, workflow="support"):
    """Store a call with a recent label and recent feedback, and write `marker` to every text column."""
    timestamp = time.time() - days_ago * metrics.DAY
    transcript = Transcript(f"{marker} answer", Prompt((Message("user", f"{marker} question " * 50),)))
    claim = Claim(f"{marker} claim", 0, 1, supported=False, evidence=f"{marker} quote")
    score = Score("review", Assessment("review", 0.5, 0.5, claims=(claim,)), confidence=0.5)
    call_id = add_call(store, index, answer=transcript, score=score, at=timestamp, workflow=workflow)
    label = ReviewLabel("edit", "factual_error", 2, f"{marker} note", f"{marker} correction")
    queue.submit_label(store, make_review_settings(), "first", call_id, label)
    with store.write() as db:
        calls.upsert_feedback(db, Feedback(call_id, time.time(), Labels("w", "m", "p"), "edited", final=marker))
        evals.insert_run(db, call_id, timestamp, b"{}", marker.encode())
        evals.cache_judge_response(db, call_id, timestamp, marker.encode())
    return call_id


def count_occurrences(store, marker):
    with store.read() as db:
        return sum(repr(db.execute(table.select()).all()).count(marker) for table in schema.metadata.sorted_tables)


def test_retention_deletes_all_text_and_keeps_labels(any_store):
    expired_id, recent_id = add_reviewed_call(any_store, 0, 31, "quokka"), add_reviewed_call(any_store, 1, 29, "wombat")
    recent_count = count_occurrences(any_store, "wombat")
    retention.delete_expired_rows(any_store, Settings())
    assert (count_occurrences(any_store, "quokka"), count_occurrences(any_store, "wombat")) == (0, recent_count)
    assert list_column_values(any_store, schema.review_items.c.call_id) == [recent_id]
    with any_store.read() as db:
        (label,) = review_results.list_labels(db, expired_id)
        assert (label.reviewer, label.action, label.category, label.score) == ("first", "edit", "factual_error", 2)
        assert [row[0] for row in review_results.list_results(db, 0, ["failed"])] == [True, True]
        assert [result.call_id for result in review_results.iter_failed_results(db, None)] == [recent_id]


def test_retention_overwrites_text_in_sqlite_files(store):
    add_reviewed_call(store, 0, 31, "quokka")
    add_reviewed_call(store, 1, 29, "wombat")
    retention.delete_expired_rows(store, Settings())
    content = b"".join(Path(".llmguard", name).read_bytes() for name in ("llmguard.db", "llmguard.db-wal"))
    assert (b"quokka" in content, b"wombat" in content) == (False, True)


def test_expiring_cases_are_counted_until_they_are_exported(any_store):
    call_id = add_reviewed_call(any_store, 0, 28, "oldest")
    add_reviewed_call(any_store, 1, 25, "older", workflow="other")
    add_reviewed_call(any_store, 2, 5, "recent")
    with any_store.write() as db:
        expiring = review_results.count_expiring_cases(db, 30, time.time())
        assert (expiring.case_count, round((expiring.first_expiry - time.time()) / metrics.DAY)) == (2, 2)
        assert review_results.count_expiring_cases(db, float("inf"), time.time()) == (0, None)
        review_results.mark_exported(db, "support", time.time())
        assert review_results.count_expiring_cases(db, 30, time.time()).case_count == 1
    export_start = time.time()
    queue.submit_label(any_store, make_review_settings(), "first", call_id, ReviewLabel("reject", "tone"))
    with any_store.write() as db:
        assert review_results.count_expiring_cases(db, 30, time.time()).case_count == 2
        review_results.mark_exported(db, None, export_start)
        assert review_results.count_expiring_cases(db, 30, time.time()).case_count == 1

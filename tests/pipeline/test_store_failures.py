import shutil
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
import structlog

import llmguard
from llmguard.pipeline import store_client
from llmguard.pipeline.processor import CallProcessor
from llmguard.settings import Settings
from llmguard.store import engine, schema
from llmguard.store.retention import resolve_limits
from tests.support import create_completion, find_free_port, get_metric_value, get_settings, wait_until


def count_stored_calls(store):
    with store.read() as db:
        return db.scalar(sa.select(sa.func.count()).select_from(schema.calls))


@pytest.fixture
def lock(store, monkeypatch):
    monkeypatch.setattr(engine, "LOCK_TIMEOUT_SECONDS", 0.05)
    connection = sqlite3.connect(".llmguard/llmguard.db", isolation_level=None)
    connection.execute("BEGIN IMMEDIATE")
    yield connection
    connection.close()


def test_transient_lock_drops_nothing_and_does_not_delay_metrics(client, store, lock):
    create_completion(client), create_completion(client)
    assert not llmguard.flush(0.5)
    wait_until(
        lambda: (
            get_metric_value("llmguard_calls_total") == 2
            and get_metric_value("llmguard_internal_errors_total", part="store")
        )
    )
    lock.rollback()
    assert llmguard.flush(60)
    assert (count_stored_calls(store), get_metric_value("llmguard_dropped_total")) == (2, 0)


@pytest.mark.parametrize("failure", ["locked", "unreachable", "no driver", "not a database"])
def test_persistent_store_error_warns_once_and_counts_drops(client, get_log_events, monkeypatch, request, failure):
    monkeypatch.setattr(store_client, "RETRY_TIMEOUT_SECONDS", 0)
    if failure == "locked":
        request.getfixturevalue("lock")
    elif failure == "not a database":
        Path("notes.db").write_text("Some notes. " * 100)
        llmguard.configure(store="sqlite:///notes.db")
    else:
        llmguard.configure(store=f"postgresql://me:hunter2@127.0.0.1:{find_free_port()}/x")
    if failure == "no driver":
        monkeypatch.setitem(sys.modules, "psycopg", None)
    for _ in range(3):
        assert create_completion(client).choices
        assert not llmguard.flush(60)
    (warning,) = get_log_events("llmguard_warning")
    assert "hunter2" not in warning["message"]
    assert len(get_log_events()) == get_metric_value("llmguard_dropped_total", reason="store_failed") == 3


def test_full_disk_drops_and_then_recovers(client, store, monkeypatch):
    tune = engine._configure_sqlite

    def with_quota(connection, record):
        tune(connection, record)
        [(page_count,)] = connection.execute("PRAGMA page_count")
        connection.execute(f"PRAGMA max_page_count={page_count + 20}")

    monkeypatch.setattr(engine, "_configure_sqlite", with_quota)
    llmguard.configure(sample_rate=1)
    create_completion(client, "long " * 50_000)
    assert not llmguard.flush(60)
    create_completion(client)
    assert llmguard.flush(60)
    assert (count_stored_calls(store), get_metric_value("llmguard_dropped_total", reason="store_failed")) == (1, 1)


def test_unwritable_store_path_falls_back_to_memory(client, get_log_events):
    Path(".llmguard").touch()
    with llmguard.watch() as call:
        create_completion(client)
    llmguard.feedback(call.id, accepted=True)
    assert "in memory" in get_log_events("llmguard_warning")[0]["message"]
    assert get_metric_value("llmguard_feedback_total") == 1


def test_blocked_log_does_not_delay_calls_metrics_or_store(client, store, monkeypatch):
    unblocked = threading.Event()

    def block_log(*_):
        unblocked.wait()
        raise structlog.DropEvent

    monkeypatch.setattr("llmguard.telemetry.core.MAX_QUEUED_EVENTS", 1)
    structlog.configure(processors=[block_log])
    try:
        for count in range(1, 5):
            create_completion(client)
            wait_until(lambda count=count: count_stored_calls(store) == count)
        assert get_metric_value("llmguard_calls_total") == 4
        assert get_metric_value("llmguard_dropped_total", reason="log_blocked") >= 2
    finally:
        unblocked.set()
        llmguard.flush(60)
        structlog.reset_defaults()


def test_recorded_and_dropped_calls_sum_to_total(client, monkeypatch):
    llmguard.configure(limits={"pending_calls": 1})
    is_unblocked, process = threading.Event(), CallProcessor.process
    monkeypatch.setattr(CallProcessor, "process", lambda *arguments: is_unblocked.wait(60) and process(*arguments))
    for _ in range(60):
        create_completion(client)
    is_unblocked.set()
    assert not llmguard.flush(60)
    dropped = get_metric_value("llmguard_dropped_total", reason="queue_full")
    assert dropped > 0
    assert get_metric_value("llmguard_calls_total") + dropped == 60


def test_sync_mode_stores_and_scores_before_returning(client, store):
    llmguard.configure(mode="sync", sample_rate=1)
    with llmguard.watch(sources=["Hello there."]):
        create_completion(client)
    assert (count_stored_calls(store), get_metric_value("llmguard_verdicts_total")) == (1, 1)


def test_deleted_store_is_created_again_and_lost_calls_are_counted(client):
    llmguard.configure(sample_rate=0)
    create_completion(client), create_completion(client)
    assert llmguard.flush(60)
    shutil.rmtree(".llmguard")
    create_completion(client)
    assert llmguard.flush(60)
    with closing(engine.Store.open(get_settings().store, create=False)) as store:
        assert count_stored_calls(store) == 1
    assert get_metric_value("llmguard_dropped_total", reason="store_deleted") == 2


def test_configured_retention_is_saved_in_the_store(client, store):
    llmguard.configure(sample_rate=0, retention_days=365)
    create_completion(client)
    assert llmguard.flush(60)
    assert resolve_limits(store, Settings()).retention_days == 365

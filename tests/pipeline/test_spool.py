import os
import time
from pathlib import Path

import pytest
import sqlalchemy as sa

import llmguard
from llmguard._utils.batch_queue import BatchSchedule
from llmguard.pipeline import spool
from llmguard.runtime import get_default_monitor, lifecycle
from llmguard.store import schema
from tests.support import create_completion, get_settings, wait_until

STORE_PATH = Path(".llmguard/llmguard.db")
QUESTION = "Is ann@example.com in charge of refunds?"


@pytest.fixture(autouse=True)
def container(monkeypatch, client, store):
    """Act as a container's main process, whose next transaction is ten minutes away."""
    monkeypatch.setattr(lifecycle, "is_ending_with_container", lambda: True)
    monkeypatch.setattr(BatchSchedule, "get_delay", lambda self: 600)
    llmguard.configure(sample_rate=0, secrets=["classified-word"])
    create_completion(client)
    assert llmguard.flush(60)


def process_call(client):
    create_completion(client, QUESTION)
    assert get_default_monitor().start()._call_queue.flush(time.monotonic() + 60)


def count_calls(store):
    with store.read() as db:
        return db.scalar(sa.select(sa.func.count()).select_from(schema.calls))


def test_call_waits_in_a_private_file_without_text_or_secrets(client, store):
    process_call(client)
    [path] = spool.list_spool_paths(STORE_PATH)
    assert (count_calls(store), path.stat().st_mode & 0o777) == (1, 0o600)
    assert not any(word in path.read_bytes() for word in (b"ann@example.com", b"refunds", b"classified-word"))
    assert list(spool.iter_abandoned_batches(STORE_PATH, get_settings())) == []
    assert llmguard.flush(60)
    assert (count_calls(store), spool.list_spool_paths(STORE_PATH)) == (2, [])


@pytest.mark.parametrize("settings", [{"sample_rate": 1}, {"batches": "short"}])
def test_call_that_is_not_spooled_is_stored_at_once(client, store, settings):
    llmguard.configure(**settings)
    process_call(client)
    assert spool.list_spool_paths(STORE_PATH) == []
    wait_until(lambda: count_calls(store) == 2)


def test_call_is_stored_at_once_if_the_spool_cannot_be_written(client, store, monkeypatch):
    monkeypatch.setattr(os, "pwrite", lambda *_: 0)
    process_call(client)
    assert spool.list_spool_paths(STORE_PATH) == []
    wait_until(lambda: count_calls(store) == 2)


def test_recovery_skips_stored_calls_and_a_partly_written_record(client, store):
    process_call(client)
    stored_record = spool.list_spool_paths(STORE_PATH)[0].read_bytes()
    assert llmguard.flush(60)
    process_call(client)
    [path] = spool.list_spool_paths(STORE_PATH)
    pending_record = path.read_bytes()
    get_default_monitor().start().close()  # Like a kill, this writes nothing.
    llmguard.testing.reset()
    path.write_bytes(stored_record + pending_record + pending_record[:-9])
    assert count_calls(store) == 2
    create_completion(client)
    assert llmguard.flush(60)
    assert (count_calls(store), path.exists()) == (4, False)

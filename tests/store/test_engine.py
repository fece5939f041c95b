import shutil
import sqlite3
import stat
import time
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from llmguard.errors import StoreError
from llmguard.records import Feedback, Labels
from llmguard.settings import Settings
from llmguard.store import Store, alerts, calls, engine, error_handling, retention
from tests.support import find_free_port
from tests.support.pgbouncer import PgBouncer
from tests.support.review import add_call

DATABASE_PATH = Path(".llmguard/llmguard.db")


def is_stored(store, call_id):
    with store.read() as db:
        return calls.get_transcript(db, call_id) is not None


@pytest.mark.parametrize("is_replaced", [False, True])
def test_deleted_store_is_detected_and_reopened(store, is_replaced):
    settings = Settings(retention_days=365)
    retention.resolve_limits(store, settings)
    lost_id = add_call(store, 0)
    assert (store.is_deleted(), store.reopen_if_deleted()) == (False, False)
    shutil.rmtree(DATABASE_PATH.parent)
    if is_replaced:
        Store.open(settings.store).close()
    assert (store.is_deleted(), store.reopen_if_deleted(), store.is_deleted()) == (True, True, False)
    retention.resolve_limits(store, settings)
    new_id = add_call(store, 1)
    with closing(Store.open(settings.store, create=False)) as new_store:
        assert (is_stored(new_store, lost_id), is_stored(new_store, new_id)) == (False, True)
        assert new_store.mask_key == store.mask_key
        assert retention.resolve_limits(new_store, Settings()).retention_days == 365
    assert stat.S_IMODE(DATABASE_PATH.stat().st_mode) == 0o600


def test_closing_a_deleted_store_does_not_damage_its_replacement(store):
    add_call(store, 0)
    shutil.rmtree(DATABASE_PATH.parent)
    with closing(Store.open(Settings().store)) as replacement:
        call_id = add_call(replacement, 1)
        store.close()
        assert Path(f"{DATABASE_PATH}-wal").exists()
        assert is_stored(replacement, call_id)


def test_new_connection_does_not_recreate_a_deleted_file(store):
    store.close()
    DATABASE_PATH.unlink()
    with pytest.raises(StoreError, match="was deleted") as caught:
        add_call(store)
    assert error_handling.is_transient_error(caught.value)
    assert not DATABASE_PATH.exists()


def test_unsupported_sqlite_version_is_named(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    with pytest.raises(StoreError, match=r"requires SQLite 3\.30\.0 or later, but this Python uses SQLite 3\.26\.0"):
        Store.open(Settings().store)


def test_upserts_report_their_result_without_returning(any_store):
    """SQLite has no RETURNING before 3.35."""
    statements = []
    sa.event.listen(any_store.engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    feedback = Feedback("id", time.time(), Labels("w", "m", "p"), "accepted")
    with any_store.write() as db:
        assert [calls.upsert_feedback(db, feedback) for _ in range(2)] == [True, False]
        results = [alerts.save_detector_state(db, start, end, b"") for start, end in ((None, 1), (1, 2), (1, 3))]
    assert results == [True, True, False]
    assert "RETURNING" not in " ".join(statements)


def test_clients_share_one_server_connection_behind_pgbouncer(postgres, postgres_url):
    with closing(PgBouncer(postgres)) as pooler:
        url = pooler.get_url(postgres_url)
        with closing(Store.open(url)) as first, closing(Store.open(url)) as second:
            call_ids = [add_call((first, second)[index % 2], index) for index in range(30)]
            assert all(is_stored(first, call_id) for call_id in call_ids)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://postgres@/{database}?host=127.0.0.1:{closed_port}&host=127.0.0.1:{port}",
        "postgresql://postgres@127.0.0.1:{closed_port},127.0.0.1:{port}/{database}",
        "postgres://postgres@/{database}?host=127.0.0.1,127.0.0.1&port={closed_port},{port}",
    ],
)
def test_multi_host_url_skips_an_unreachable_host(postgres, postgres_url, template):
    url = template.format(database=postgres_url.rpartition("/")[2], closed_port=find_free_port(), port=postgres.port)
    with closing(Store.open(url)) as store:
        assert is_stored(store, add_call(store))
        assert engine.build_connection_parameters(store.engine.url)["target_session_attrs"] == "read-write"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://u:a,b@db:5433/x", {"host": "db", "port": 5433, "password": "a,b"}),
        ("postgresql://u:a,b@one,two:5433/x", {"host": "one,two", "port": ",5433", "password": "a,b"}),
        ("postgresql://[::1]:1,two:2/x?sslmode=require", {"host": "::1,two", "port": "1,2", "sslmode": "require"}),
        ("postgresql://one,two/x?target_session_attrs=any", {"host": "one,two", "target_session_attrs": "any"}),
        ("postgresql://one,two/x?user=a@b", {"host": "one,two", "user": "a@b"}),
        ("postgresql://db/x?connect_timeout=60", {"connect_timeout": "60", "prepare_threshold": None}),
    ],
)
def test_connection_parameters(url, expected):
    assert expected.items() <= engine.build_connection_parameters(engine.parse_store_url(url)).items()


def test_redacted_url_names_all_hosts_and_no_password():
    url = "postgresql://u:hunter2@one:1,two:2/x?password=hunter2"
    assert engine.redact_store_url(url) == "postgresql://u:***@/x?host=one,two&port=1,2"

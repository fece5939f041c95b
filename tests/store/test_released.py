"""Each file under released/ is a store written by a release. Every later release must open it without data loss."""

import json
import math
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config

import llmguard
from llmguard.settings import Settings
from llmguard.store import Store, calibrations, calls, engine, metrics, retention, review_results
from llmguard.telemetry import catalog
from tests.support.review import create_web_client

URL = "sqlite:///released.db"
MOVED_COLUMNS = ("skipped_by",)


def read_tables(reference_tables=None):
    """Return each table's columns and rows, restricted to the tables and columns of `reference_tables` if it is set."""
    with closing(sqlite3.connect("released.db")) as db:
        names = reference_tables or [
            name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        ]
        tables = {}
        for name in set(names) - {"llmguard_version"}:
            stored = [row[1] for row in db.execute(f"PRAGMA table_info({name})") if row[1] not in MOVED_COLUMNS]
            columns = reference_tables[name][0] if reference_tables else ", ".join(f"[{column}]" for column in stored)
            tables[name] = (columns, sorted(db.execute(f"SELECT {columns} FROM {name}"), key=repr))
        return tables


@pytest.fixture(params=sorted(Path(__file__).with_name("released").glob("*.sql")), ids=lambda path: path.stem)
def original_tables(request):
    with closing(sqlite3.connect("released.db")) as db:
        db.executescript(request.param.read_text())
    return read_tables()


@pytest.fixture
def released_store(original_tables):
    with closing(Store.open(URL)) as store:
        yield store


def test_migration_preserves_every_row(original_tables, released_store):
    assert all(rows for _, rows in original_tables.values())
    migrated_tables = read_tables(original_tables)
    columns, rollups = migrated_tables["tallies"]
    migrated_tables["tallies"] = (columns, [row for row in rollups if not row[1].startswith("llmguard_weighted_")])
    assert migrated_tables == original_tables


def test_released_verdict_rollups_are_weighted_by_the_sample_rate(original_tables):
    with closing(sqlite3.connect("released.db")) as db, db:
        db.execute("UPDATE calls SET sample_rate = 0.25")
    with closing(Store.open(URL)) as store, store.read() as db:
        [(count,)], [(weighted_count,)] = (
            metrics.sum_rollups(db, metric, metrics.DAY, 0, 2**40, [])
            for metric in (catalog.VERDICTS, catalog.WEIGHTED_VERDICTS)
        )
    assert weighted_count == 4 * count > 0


def test_released_calls_and_runs_render(original_tables, released_store):
    client = create_web_client(released_store)
    calls = [client.get(f"/calls/{row[0]}") for row in original_tables["calls"][1]]
    runs = [client.get(f"/evals/runs/{row[0]}") for row in original_tables["eval_runs"][1]]
    assert {page.status_code for page in [*calls, *runs, client.get("/"), client.get("/review/results")]} == {200}
    assert "where the source has “30 days”" in calls[0].text
    assert "Lyon" in runs[1].text


def test_released_skip_is_kept(original_tables):
    with closing(sqlite3.connect("released.db")) as db, db:
        db.execute("UPDATE review_items SET skipped_by = 'sam', leased_until = 5")
    with closing(Store.open(URL)) as store, store.read() as db:
        assert set(db.execute(sa.text("SELECT reviewer, at FROM review_skips"))) == {("sam", 5)}
        index_sql = db.scalar(sa.text("SELECT sql FROM sqlite_master WHERE name = 'review_queue'"))
    assert index_sql.endswith("WHERE turn IS NOT NULL")


def test_released_text_is_searchable(original_tables, released_store):
    body = create_web_client(released_store).get("/api/calls", params={"q": '"within 30 days"'}).json()
    assert original_tables["calls"][1][0][0] in [call["id"] for call in body["calls"]]
    assert body["total"] < len(original_tables["calls"][1])


def test_released_corrections_are_exported(original_tables, run_cli):
    run_cli("export", "--out", "golden.jsonl", LLMGUARD_STORE=URL)
    assert json.loads(Path("golden.jsonl").read_text())["expected_output"] == "Items can be returned within 30 days."


def test_released_fingerprints_identify_the_edited_field(original_tables, released_store):
    llmguard.configure(store=URL, retention_days=36500)
    call_id = original_tables["calls"][1][2][0]
    llmguard.feedback(call_id, final={"quantity": 25, "symbol": "MSFT"})
    assert llmguard.flush(60)
    with released_store.read() as db:
        assert dict(calls.get_feedback(db, call_id).fields) == {"symbol": False, "quantity": True}


def test_released_recalibrations_and_results_belong_to_the_rule_detector(released_store):
    with released_store.read() as db:
        assert calibrations.get_curve(db, "support").detector_version == "rules-1"
        assert calibrations.get_current_detector_version(db) == "rules-1"
        assert [len(calibrations.list_detector_results(db, "support", 10, name)) for name in ("rules-1", "other")] == [
            1,
            0,
        ]


def age_first_call(days):
    with closing(sqlite3.connect("released.db")) as db, db:
        db.execute("UPDATE calls SET at = at - ? WHERE id = (SELECT min(id) FROM calls)", [days * 86_400])
        db.execute("UPDATE review_results SET at = at - ?", [days * 86_400])


def test_released_corrections_expire_one_retention_period_after_the_upgrade(original_tables):
    age_first_call(days=300)
    with closing(Store.open(URL)) as store:
        for days, expected_count in ((29, 1), (31, 0)):
            retention.delete_expired_rows(store, Settings(retention_days=30), time.time() + days * 86_400)
            with store.read() as db:
                assert len(list(review_results.iter_failed_results(db, None))) == expected_count


@pytest.mark.parametrize(("age_days", "expected_days"), [(20, 30), (100, math.inf)])
def test_default_does_not_shorten_a_longer_released_retention(original_tables, age_days, expected_days):
    age_first_call(age_days)
    with closing(Store.open(URL)) as store:
        assert retention.resolve_limits(store, Settings()).retention_days == expected_days
        assert retention.resolve_limits(store, Settings(), is_writer=True).retention_days == 30


def test_migration_preserves_every_row_on_postgres(original_tables, postgres_url):
    """Build the release's schema in PostgreSQL, copy the released rows into it, and then migrate."""
    with closing(sqlite3.connect("released.db")) as released_db:
        (revision,) = released_db.execute("SELECT version_num FROM llmguard_version").fetchone()
    with closing(Store.connect(postgres_url)) as store, store.write() as db:
        alembic_config = config.Config(attributes={"connection": db})
        alembic_config.set_main_option("script_location", str(engine.MIGRATIONS_DIRECTORY))
        command.upgrade(alembic_config, revision)
        tables = {name: sa.Table(name, sa.MetaData(), autoload_with=db) for name in original_tables.keys() - {"meta"}}
        columns = {name: [item for item in table.c if item.name not in MOVED_COLUMNS] for name, table in tables.items()}
        for name, table in tables.items():
            keys = [column.name for column in columns[name]]
            db.execute(table.insert(), [dict(zip(keys, row, strict=True)) for row in original_tables[name][1]])
    with closing(Store.open(postgres_url)) as store, store.read() as db:
        for name in tables:
            assert set(map(tuple, db.execute(sa.select(*columns[name])))) >= set(original_tables[name][1]), name
        assert calls.get_transcript(db, original_tables["calls"][1][0][0]).sources
        assert calibrations.get_curve(db, "support").detector_version == "rules-1"

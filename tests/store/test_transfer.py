import json
from contextlib import closing

import pytest
import sqlalchemy as sa

from llmguard import settings
from llmguard.errors import InputError, StoreError
from llmguard.store import Store, jobs, schema
from llmguard.store.engine import get_mask_key
from llmguard.store.transfer import copy_store

SOURCE = settings.Settings().store
SPECIAL_CHARACTERS = "tab\t, line\n, slash \\N, quote ' and 😀"


def make_column_value(column, index):
    if column.nullable and index == 0:
        return None
    values = {
        str: f"{index} {SPECIAL_CHARACTERS}",
        int: index,
        float: index + 0.1,
        bool: index % 2 == 0,
        bytes: b"%d \0\\\xff" % index,
    }
    return values[column.type.python_type]


def list_rows(store, table):
    with store.read() as db:
        return sorted(map(tuple, db.execute(table.select())), key=repr)


@pytest.fixture
def populated_store(store):
    with store.write() as db:
        for table in schema.metadata.sorted_tables:
            count = 1201 if table is schema.calls else 3
            db.execute(
                table.insert(),
                [{column.name: make_column_value(column, index) for column in table.c} for index in range(count)],
            )
    return store


@pytest.fixture
def target(postgres_url):
    with closing(Store.open(postgres_url)) as store:
        yield store


def test_move_copies_all_rows_mask_key_and_pending_jobs(populated_store, target, postgres_url, run_cli):
    with target.write() as db:
        jobs.try_acquire_lease(db, "a worker was started first", 60)
    result = run_cli("move-store", postgres_url, "--json")
    assert json.loads(result.stdout)["rows"]["calls"] == 1201
    assert {table.name for table in schema.metadata.sorted_tables} == set(
        sa.inspect(populated_store.engine).get_table_names()
    ) - {"llmguard_version"}
    for table in set(schema.metadata.sorted_tables) - {schema.meta, schema.jobs, schema.search_documents}:
        assert list_rows(target, table) == list_rows(populated_store, table), table.name
    with target.read() as db:
        job_keys = db.scalars(sa.text("SELECT args ->> 'call_id' FROM procrastinate_jobs")).all()
        assert (get_mask_key(db), sorted(job_keys)) == (
            populated_store.mask_key,
            [row[0] for row in list_rows(populated_store, schema.jobs)],
        )


def test_non_empty_target_is_rejected_and_unchanged(populated_store, target, postgres_url):
    copy_store(SOURCE, postgres_url, lambda *_: None)
    with pytest.raises(StoreError, match="already has rows"):
        copy_store(SOURCE, postgres_url, lambda *_: None)
    with target.read() as db:
        assert (jobs.get_queue_depth(db), len(list_rows(target, schema.task_leases))) == (3, 3)


def test_concurrent_write_to_source_rolls_back_the_move(populated_store, target, postgres_url):
    def write_to_source(copied_count, total):
        with populated_store.write() as db:
            jobs.try_acquire_lease(db, f"an app at {copied_count} of {total}", 60)

    with pytest.raises(StoreError, match="in use"):
        copy_store(SOURCE, postgres_url, write_to_source)
    with target.read() as db:
        assert (list_rows(target, schema.calls), jobs.get_queue_depth(db), get_mask_key(db)) == (
            [],
            0,
            target.mask_key,
        )


def test_nul_characters_are_replaced(store, target, postgres_url):
    with store.write() as db:
        db.execute(schema.task_leases.insert().values(name="a\0b", due_at=1))
    copy_store(SOURCE, postgres_url, lambda *_: None)
    assert list_rows(target, schema.task_leases) == [("a\N{REPLACEMENT CHARACTER}b", 1)]


@pytest.mark.parametrize(
    ("source", "target_url", "error", "message"),
    [
        ("sqlite:///absent.db", "postgresql://127.0.0.1/new", StoreError, "there is no store"),
        ("postgresql://127.0.0.1/old", "postgresql://127.0.0.1/new", InputError, "--from"),
        (SOURCE, "other.db", InputError, "postgresql://"),
    ],
)
def test_invalid_source_or_target_raises(source, target_url, error, message):
    with pytest.raises(error, match=message):
        copy_store(source, target_url, lambda *_: None)

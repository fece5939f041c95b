import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from llmguard.errors import StoreError
from llmguard.store import Store, engine, jobs, schema, search_index


def test_migrations_match_the_schema(any_store):
    options = {
        "version_table": engine.VERSION_TABLE,
        "include_name": lambda name, *_: not (name or "").startswith(("procrastinate", search_index.TABLE_NAME)),
    }
    with any_store.read() as db:
        assert compare_metadata(MigrationContext.configure(db, opts=options), schema.metadata) == []


def test_default_store_is_private_and_ignored_by_git(store):
    assert stat.S_IMODE(Path(".llmguard/llmguard.db").stat().st_mode) == 0o600
    assert Path(".llmguard/.gitignore").read_text() == "*\n"


def test_concurrent_processes_migrate_once():
    code = "from llmguard.store import Store; print(Store.open('sqlite:///data/shared.db').mask_key.hex())"
    children = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(4)]
    keys = {child.communicate()[0] for child in children}
    assert [child.returncode for child in children] == [0] * 4
    assert len(keys) == 1


def test_newer_schema_revision_is_rejected(store):
    with store.write() as db:
        db.execute(sa.text("UPDATE llmguard_version SET version_num = '9999'"))
    with pytest.raises(StoreError, match="upgrade llmguard"):
        Store.open("sqlite:///.llmguard/llmguard.db")


def test_open_error_names_the_cause_and_redacts_the_password(postgres):
    with pytest.raises(StoreError, match="does not exist") as caught:
        Store.open(f"postgresql://postgres:hunter2@127.0.0.1:{postgres.port}/absent")
    assert "hunter2" not in str(caught.value)


def test_task_lease_is_acquired_once_per_period(any_store):
    with any_store.write() as db:
        assert [jobs.try_acquire_lease(db, "sweep", 60) for _ in range(3)] == [True, False, False]


def test_threads_migrate_different_stores_concurrently():
    def open_and_get_mask_key(index):
        with closing(Store.open(f"sqlite:///store-{index}.db")) as store:
            return store.mask_key

    with ThreadPoolExecutor(8) as executor:
        assert len(set(executor.map(open_and_get_mask_key, range(8)))) == 8

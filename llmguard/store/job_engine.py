"""Procrastinate's tables in a PostgreSQL store.

Procrastinate does not record which of its migrations are applied, so the `meta` table does. To upgrade Procrastinate,
add a revision that applies the migration files after the recorded one, and then calls `record_migration`.
"""

from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import sqlalchemy as sa

from llmguard.errors import StoreError
from llmguard.store import sql
from llmguard.store.schema import meta

_MIGRATION_KEY = "procrastinate_migration"


def install(db: sa.Connection) -> None:
    """Create Procrastinate's tables. Raise StoreError if the database already has them."""
    if db.scalar(sa.select(sa.func.to_regclass("procrastinate_jobs"))) is not None:
        raise StoreError(
            "this database has another program's Procrastinate tables, whose workers would take llmguard's jobs: "
            "give llmguard a database of its own"
        )
    script = (_get_sql_directory() / "schema.sql").read_text(encoding="utf-8")
    db.exec_driver_sql(script, execution_options={"no_parameters": True})
    record_migration(db)


def record_migration(db: sa.Connection) -> None:
    upsert = sql.build_insert(db, meta).values(key=_MIGRATION_KEY, value=get_latest_migration())
    db.execute(upsert.on_conflict_do_update(index_elements=["key"], set_={"value": upsert.excluded.value}))


def check_release(db: sa.Connection) -> None:
    """Raise StoreError unless the installed Procrastinate matches the tables, whose SQL functions it calls."""
    applied_migration = db.execute(sa.select(meta.c.value).where(meta.c.key == _MIGRATION_KEY)).scalar_one()
    if applied_migration != get_latest_migration():
        raise StoreError(
            f"the store's job tables are at Procrastinate migration {applied_migration}, but the installed release "
            f"expects {get_latest_migration()}: install llmguard-monitor[postgres], which pins a compatible release"
        )


def get_latest_migration() -> str:
    return max(path.stem for path in _get_sql_directory().glob("migrations/*.sql"))


def _get_sql_directory() -> Path:
    try:
        return Path(str(distribution("procrastinate").locate_file("procrastinate/sql")))
    except PackageNotFoundError:
        raise StoreError("a PostgreSQL store needs Procrastinate: install llmguard-monitor[postgres]") from None

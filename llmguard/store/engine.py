"""Open and migrate a SQLite or PostgreSQL store, and provide its transactions."""

import re
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import sqlalchemy as sa

from llmguard._utils.files import create_private_file
from llmguard._utils.fork import fork_guard, register_after_fork, register_before_fork
from llmguard.errors import StoreError
from llmguard.store.schema import meta

MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")
VERSION_TABLE = "llmguard_version"
_MIGRATION_LOCK_ID = 0x6C6C6D67
# Alembic keeps the running migration's connection in module globals, so a process migrates one store at a time.
_alembic_lock = threading.Lock()

IN_MEMORY_URL = "sqlite://"
LOCK_TIMEOUT_SECONDS = 5
MIN_SQLITE_VERSION = (3, 30, 0)  # The first with a FILTER clause on aggregates.

# libpq's comma-separated hosts, which SQLAlchemy parses only as query parameters.
_MULTI_HOST_URL = re.compile(r"(postgres[\w+]*://(?:[^@]*@)?+)([^/?,]+(?:,[^/?,]+)+)([/?].*)?")


class StoreDeletedError(StoreError):
    """The SQLite file of an open store was deleted or replaced."""


def list_revisions() -> list[str]:
    return sorted(path.name.partition("_")[0] for path in MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py"))


def apply_migrations(db: sa.Connection) -> None:
    """Apply the missing migrations within the write transaction `db`."""
    from alembic import command, config

    if db.dialect.name == "postgresql":
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK_ID)))
    if not is_schema_current(db):
        alembic_config = config.Config(attributes={"connection": db})
        alembic_config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
        with fork_guard, _alembic_lock:
            command.upgrade(alembic_config, "head")


def is_schema_current(db: sa.Connection) -> bool:
    """Return whether all migrations are applied. Raise StoreError if a later release has migrated the store."""
    if not db.dialect.has_table(db, VERSION_TABLE):
        return False
    version = db.scalar(sa.select(sa.column("version_num", sa.Text)).select_from(sa.table(VERSION_TABLE)))
    revisions = list_revisions()
    if version is not None and version not in revisions:
        raise StoreError(
            f"the store has schema revision {version}, but this release supports {revisions[-1]}: upgrade llmguard"
        )
    return version == revisions[-1]


class Store:
    """A connection pool with read and write transactions. It is safe across threads and `fork`."""

    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine
        self.is_postgres = engine.dialect.name == "postgresql"
        self.in_memory = isinstance(engine.pool, sa.StaticPool)
        # An in-memory store has a single connection, which all threads share.
        self._connection_lock: AbstractContextManager[Any] = threading.RLock() if self.in_memory else nullcontext()
        self._fork_guard: AbstractContextManager[Any] = nullcontext() if self.is_postgres else fork_guard
        self._reopen_lock = threading.Lock()
        self._path = None if self.is_postgres or self.in_memory else Path(engine.url.database or "")
        self._file_id = self._path and _get_file_id(self._path)
        self.mask_key = b""
        self.submitted_limits: dict[str, tuple[float, bool]] = {}  # What `limits.resolve_limits` has already written.
        if self.is_postgres:
            register_after_fork(self._discard_inherited_connections)
        elif not self.in_memory:
            # A child that inherits an open SQLite file would assume that it holds the parent's locks.
            register_before_fork(self.close)
            sa.event.listen(engine, "do_connect", partial(_reject_deleted_file, weakref.ref(self)))

    @classmethod
    def connect(cls, url: str, *, create: bool = True) -> Self:
        """Return a store without migrating it. With `create=False`, a missing SQLite file raises StoreError."""
        return cls(_create_engine(parse_store_url(url), create))

    @classmethod
    def open(cls, url: str, *, create: bool = True) -> Self:
        """Connect and migrate. With `create=False`, a missing SQLite file raises StoreError."""
        try:
            store = cls.connect(url, create=create)
            store._migrate()
            with store.read() as db:
                store.mask_key = get_mask_key(db)
        except (sa.exc.SQLAlchemyError, OSError, ValueError) as error:
            raise StoreError(f"can't open the store {redact_store_url(url)}: {get_driver_message(error)}") from error
        return store

    def is_deleted(self) -> bool:
        """Return whether the SQLite file was deleted or replaced. Open connections still use the unlinked file."""
        return self._path is not None and _get_file_id(self._path) != self._file_id

    def reopen_if_deleted(self) -> bool:
        """If `is_deleted`, switch to the file that is now at the store's path, creating it if needed."""
        with self._fork_guard, self._reopen_lock:
            if self._path is None or not self.is_deleted():
                return False
            with closing(Store.open(self.engine.url.render_as_string())) as replacement:
                self.close()
                self._file_id, self.mask_key, self.submitted_limits = replacement._file_id, replacement.mask_key, {}
            return True

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with self._fork_guard, self._connection_lock, self.engine.connect() as db:
            yield db

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Yield a transaction. On SQLite it holds the write lock from its start, so it can read and then write."""
        with self._fork_guard, self._connection_lock, self.engine.begin() as db:
            if not self.is_postgres:
                db.exec_driver_sql("BEGIN IMMEDIATE")
            yield db

    def close(self) -> None:
        with self._connection_lock:
            self.engine.dispose()

    def _migrate(self) -> None:
        with self.read() as db:
            if is_schema_current(db):
                return
        # Alembic is slow to import. Import it only when a migration is due, and before taking the write lock.
        import alembic.command  # noqa: F401

        with self.write() as db:
            apply_migrations(db)

    def _discard_inherited_connections(self) -> None:
        self.engine.dispose(close=False)


def parse_store_url(url: str) -> sa.URL:
    """Parse `url`, which may list several PostgreSQL hosts as `HOST:PORT,HOST:PORT`."""
    match = _MULTI_HOST_URL.fullmatch(url)
    if match is None:
        return sa.make_url(url)
    addresses = [sa.make_url(f"postgresql://{address}") for address in match[2].split(",")]
    hosts = ",".join(address.host or "" for address in addresses)
    ports = ",".join(str(address.port or "") for address in addresses)
    return sa.make_url(match[1] + (match[3] or "")).update_query_dict({"host": hosts, "port": ports})


def redact_store_url(url: str) -> str:
    """Return `url` without its password, and without any query parameter but `host` and `port`."""
    try:
        parsed = parse_store_url(url)
    except (sa.exc.ArgumentError, ValueError):
        return "URL"
    addresses = {name: value for name, value in parsed.query.items() if name in ("host", "port")}
    return unquote(parsed.set(query=addresses).render_as_string(hide_password=True))


def build_connection_parameters(url: sa.URL) -> dict[str, Any]:
    """Return the keyword arguments of `psycopg.connect` for `url`."""
    from sqlalchemy.dialects.postgresql.psycopg import dialect

    _, parameters = dialect().create_connect_args(url)  # type: ignore[no-untyped-call]
    defaults = {"connect_timeout": "5", "tcp_user_timeout": "30000"}
    if "," in parameters.get("host", ""):
        defaults["target_session_attrs"] = "read-write"  # Skip standbys.
    # A prepared statement belongs to one server connection, which PgBouncer's transaction mode does not preserve.
    return {**defaults, **parameters, "prepare_threshold": None}


def check_sqlite_version() -> None:
    """Raise StoreError if Python's SQLite library is older than `MIN_SQLITE_VERSION`."""
    if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
        required, found = (".".join(map(str, version)) for version in (MIN_SQLITE_VERSION, sqlite3.sqlite_version_info))
        raise StoreError(
            f"the embedded store requires SQLite {required} or later, but this Python uses SQLite {found}: "
            "upgrade SQLite, or set `store` to a postgresql:// URL"
        )


def get_driver_message(error: BaseException) -> str:
    """Return the first line of the driver's error message, which excludes the statement and its parameters."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]


def get_mask_key(db: sa.Connection) -> bytes:
    """Return the store's random HMAC key for masking surrogates."""
    return bytes.fromhex(db.execute(sa.select(meta.c.value).where(meta.c.key == "mask_key")).scalar_one())


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode of `path`, or None if it does not exist."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


def _reject_deleted_file(store_reference: "weakref.ref[Store]", *_: object) -> None:
    """Keep a new connection from creating an empty file with default permissions, or from opening another store."""
    store = store_reference()
    if store is not None and store.is_deleted():
        raise StoreDeletedError(f"the store {store.engine.url.database} was deleted or replaced while it was open")


def _create_engine(url: sa.URL, create: bool) -> sa.Engine:
    if url.get_backend_name() != "sqlite":
        return _create_postgres_engine(url)
    check_sqlite_version()
    options: dict[str, Any] = {"poolclass": sa.StaticPool}
    if url.database and url.database != ":memory:":
        path = Path(url.database).expanduser().absolute()
        if not path.exists():
            if not create:
                raise StoreError(
                    f"there is no store at {path}: run this in the application's directory, or set LLMGUARD_STORE"
                )
            create_private_file(path)
        url, options = url.set(database=str(path)), {"max_overflow": -1}
    # `isolation_level=None` disables the driver's implicit BEGIN, so that `write` can use BEGIN IMMEDIATE.
    connect_args = {"isolation_level": None, "check_same_thread": False, "timeout": LOCK_TIMEOUT_SECONDS}
    engine = sa.create_engine(url, connect_args=connect_args, hide_parameters=True, **options)
    sa.event.listen(engine, "connect", _configure_sqlite)
    return engine


def _create_postgres_engine(url: sa.URL) -> sa.Engine:
    url = url.set(drivername="postgresql+psycopg")
    try:
        return sa.create_engine(
            url, connect_args=build_connection_parameters(url), pool_pre_ping=True, hide_parameters=True
        )
    except ImportError:
        raise StoreError("a PostgreSQL store requires psycopg: install llmguard-monitor[postgres]") from None


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # When processes start together, one enables WAL and the others get SQLITE_BUSY despite the timeout.
    with suppress(sqlite3.OperationalError):
        connection.execute("PRAGMA journal_mode=WAL")
    for pragma in ("synchronous=NORMAL", "secure_delete=ON", "journal_size_limit=67108864"):
        connection.execute(f"PRAGMA {pragma}")

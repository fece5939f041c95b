"""Check the store's access, permissions, limits and job queue, and summarize its recent traffic."""

import math
import os
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa
from msgspec import Struct, field

from llmguard.cli.doctor.diagnostics import (
    Diagnostic,
    find_unwritable_ancestor,
    format_count,
    make_ok,
    make_problem,
    make_warning,
)
from llmguard.errors import StoreError
from llmguard.review.coverage import ScoringCoverage, compute_scoring_coverage
from llmguard.review.export import count_expiring_cases
from llmguard.settings import Settings
from llmguard.store import Store, engine, jobs, metrics, schema
from llmguard.store.retention import get_limits
from llmguard.telemetry import catalog
from llmguard.telemetry.catalog import Metric
from llmguard.telemetry.metrics import OTHER

_LOW_DISK_BYTES = 100 << 20
_SIZE_WARNING_RATIO = 0.9
_STALE_JOB_SECONDS = 600
_COUNT_LIVE_WORKERS = sa.text(
    "SELECT count(*) FROM procrastinate_workers WHERE last_heartbeat > now() - interval '1 minute'"
)
_RELOCATE_FIX = "set `store` to a location that the application can write to"


class TrafficSummary(Struct):
    """Call counts of the last 24 hours."""

    workflows: Counter[str] = field(default_factory=Counter)
    models: Counter[str] = field(default_factory=Counter)
    served_models: Counter[str] = field(default_factory=Counter)
    check_errors: Counter[str] = field(default_factory=Counter)
    without_price: Counter[str] = field(default_factory=Counter)
    without_usage: Counter[str] = field(default_factory=Counter)
    coverage: ScoringCoverage | None = None


def _read_traffic(db: sa.Connection) -> TrafficSummary:
    now = time.time()

    def count_by(metric: Metric, column: str, **filters: str) -> Counter[str]:
        rows = metrics.sum_rollups(db, metric, metrics.HOUR, now - metrics.DAY, now, [column], **filters)
        return Counter({name: round(value) for name, value in rows if value})

    traffic = TrafficSummary(
        workflows=count_by(catalog.CALLS, "workflow"),
        models=count_by(catalog.CALLS, "model"),
        served_models=count_by(catalog.SERVED_MODEL, "subject"),
        check_errors=count_by(catalog.CHECKS, "subject", outcome="error"),
        without_price=count_by(catalog.PRICED_CALLS, "model", outcome="no_price"),
        without_usage=count_by(catalog.PRICED_CALLS, "model", outcome="no_usage"),
        coverage=compute_scoring_coverage(db, metrics.HOUR, now - metrics.DAY, now),
    )
    traffic.without_price.pop(OTHER, None)  # The overflow label value, not a model name.
    return traffic


def check_store(settings: Settings) -> tuple[list[Diagnostic], TrafficSummary]:
    diagnostics: list[Diagnostic] = []
    name = engine.redact_store_url(settings.store)
    try:
        url = engine.parse_store_url(settings.store)
        if url.get_backend_name() == "sqlite":
            engine.check_sqlite_version()
            if url.database in (None, "", ":memory:"):
                warning = make_warning("store", "the store is in memory and is lost at exit", "use sqlite:///PATH")
                return [warning], TrafficSummary()
            path = Path(url.database or "").expanduser().absolute()
            if not path.exists():
                return [_check_missing_file(path)], TrafficSummary()
            name = str(path)
            diagnostics += _check_file(path)
        with closing(Store.connect(settings.store, create=False)) as store:
            content_diagnostics, traffic = _check_contents(store, name, settings)
        return [*content_diagnostics, *diagnostics], traffic
    except StoreError as error:
        return [make_problem("store", str(error)), *diagnostics], TrafficSummary()
    except (sa.exc.SQLAlchemyError, OSError, ValueError) as error:
        # A URL parse error contains the URL, including its password.
        cause = (
            engine.get_driver_message(error)
            if isinstance(error, sa.exc.DBAPIError | OSError)
            else "the URL is malformed"
        )
        fix = "check `store`, and that this user can read and write the database"
        return [make_problem("store", f"cannot use {name}: {cause}", fix), *diagnostics], TrafficSummary()


def _check_missing_file(path: Path) -> Diagnostic:
    directory = find_unwritable_ancestor(path.parent)
    if directory is None:
        return make_ok("store", f"{path} does not exist yet; the first monitored call creates it")
    return make_problem("store", f"{path} cannot be created: {directory} is not a writable directory", _RELOCATE_FIX)


def _check_file(path: Path) -> Iterator[Diagnostic]:
    status = path.stat()
    if not path.is_file():
        raise StoreError(f"{path} is a directory; `store` must name a file, such as {path / 'llmguard.db'}")
    if os.name == "posix" and status.st_mode & 0o077:
        message = f"the file contains user text and is accessible to other users (mode {status.st_mode & 0o777:o})"
        yield make_warning("store", message, f"chmod 600 {shlex.quote(str(path))}*")
    if (free_bytes := shutil.disk_usage(path).free) < _LOW_DISK_BYTES:
        yield make_warning(
            "store", f"the store's disk has {free_bytes >> 20} MB free", f"free disk space, or {_RELOCATE_FIX}"
        )


def _check_contents(store: Store, name: str, settings: Settings) -> tuple[list[Diagnostic], TrafficSummary]:
    with store.read() as db:
        if not engine.is_schema_current(db):
            message = f"{name} opens; the next monitored call creates or upgrades its tables"
            return [make_ok("store", message)], TrafficSummary()
        traffic = _read_traffic(db)
        size = f"{_get_store_bytes(db, name) / 2**20:,.1f} MB"
        summary = make_ok("store", f"{name}: {size}, {format_count(traffic.workflows.total(), 'call')} in the last day")
        diagnostics = [summary, *_check_limits(db, settings, None if store.is_postgres else Path(name))]
        diagnostics += _check_queue(db, settings, is_postgres=store.is_postgres)
    with store.write() as db:
        # This update matches no row, but requires the write lock and write permission.
        db.execute(schema.meta.update().where(sa.false()).values(value=""))
    return diagnostics, traffic


def _check_limits(db: sa.Connection, settings: Settings, sqlite_path: Path | None) -> Iterator[Diagnostic]:
    """Check the limits saved in the store, which override the defaults of this process."""
    retention_days, megabytes = get_limits(db, settings)
    retention = "until the application next runs" if math.isinf(retention_days) else f"for {retention_days:g} days"
    size_limit = f", within {megabytes:,.0f} MB" if sqlite_path and math.isfinite(megabytes) else ""
    yield make_ok("store", f"calls and their text are retained {retention}{size_limit}")
    if sqlite_path and sqlite_path.stat().st_size > _SIZE_WARNING_RATIO * megabytes * 2**20:
        message = f"the store is near its limit of {megabytes:,.0f} MB, at which the oldest calls are deleted"
        yield make_warning("store", message, "raise limits.store_megabytes, or lower sample_rate or retention_days")
    case_count, first_expiry = count_expiring_cases(db, settings)
    if first_expiry is not None:
        date = time.strftime("%Y-%m-%d", time.gmtime(first_expiry))
        message = f"the text of {format_count(case_count, 'unexported golden case')} expires, starting {date}"
        yield make_warning("review", message, "run `llmguard export --out FILE.jsonl`")


def _get_store_bytes(db: sa.Connection, name: str) -> int:
    if db.dialect.name == "postgresql":
        return int(db.execute(sa.select(sa.func.pg_database_size(sa.func.current_database()))).scalar_one())
    return sum(path.stat().st_size for path in (Path(name), Path(f"{name}-wal")) if path.exists())


def _check_queue(db: sa.Connection, settings: Settings, *, is_postgres: bool) -> Iterator[Diagnostic]:
    depth = jobs.get_queue_depth(db)
    backlog = f"{format_count(depth, 'call')} to score"
    if depth >= settings.limits.queued_jobs:
        fix = "add workers, or lower sample_rate" if is_postgres else "lower sample_rate, or raise judge.concurrency"
        yield make_problem("queue", f"the queue is full ({backlog}), so new calls are not scored", fix)
    elif not is_postgres:
        oldest_due_at = db.scalar(sa.select(sa.func.min(schema.jobs.c.due_at)))
        if oldest_due_at is not None and (age := time.time() - oldest_due_at) > _STALE_JOB_SECONDS:
            fix = "no background process is running, possibly because its container stopped; run `llmguard worker`"
            yield make_warning("queue", f"{backlog}, the oldest for {age / 60:,.0f} minutes", fix)
        else:
            yield make_ok("queue", backlog)
    if is_postgres:
        if db.execute(_COUNT_LIVE_WORKERS).scalar_one():
            yield make_ok("queue", f"{backlog}, and a worker is running")
        else:
            message = f"{backlog}, and no worker is running: scoring, drift detection and retention are stopped"
            yield make_problem("queue", message, "start `llmguard worker`")

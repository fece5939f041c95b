"""Repository of queued jobs and of the leases on periodic tasks."""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from llmguard.records import Job
from llmguard.store import metrics, sql
from llmguard.store.schema import jobs, task_leases
from llmguard.telemetry import catalog

SCORING_SHARE_WINDOW_SECONDS = 300
QUEUE_NAME = "score"  # Procrastinate's queue for all kinds of jobs. A job's kind is its task name.

# Jobs are inserted with SQL, so that an application does not have to import Procrastinate.
_INSERT_POSTGRES_JOBS = sa.text(
    "INSERT INTO procrastinate_jobs (queue_name, task_name, args) "
    f"SELECT '{QUEUE_NAME}', job.kind, jsonb_build_object('call_id', job.key) "
    "FROM unnest(CAST(:kinds AS text[]), CAST(:keys AS text[])) AS job (kind, key)"
)
# Finished jobs are deleted, so every row is a pending or running job.
_COUNT_POSTGRES_JOBS = sa.text(f"SELECT count(*) FROM procrastinate_jobs WHERE queue_name = '{QUEUE_NAME}'")
# SQLAlchemy would compile an upsert again for each execution, which costs more than most periodic tasks.
_ACQUIRE_LEASE = sa.text(
    f"INSERT INTO {task_leases.name} (name, due_at) VALUES (:name, :due_at) "
    f"ON CONFLICT (name) DO UPDATE SET due_at = :due_at WHERE {task_leases.name}.due_at <= :now"
)

# Every job runs these, and building a statement costs several times as much as executing it.
_IS_JOB = (jobs.c.call_id == sa.bindparam("job_key")) & (jobs.c.kind == sa.bindparam("job_kind"))
_IS_NEW_JOB = (jobs.c.kind == sa.bindparam("job_kind")) & (jobs.c.attempts == 0)
_COUNT_JOBS = sa.select(sa.func.count()).select_from(jobs)
_SUMMARIZE_NEW_JOBS = sa.select(
    sa.func.count(), sa.func.count().filter(jobs.c.due_at >= sa.bindparam("since")), sa.func.min(jobs.c.due_at)
).where(_IS_NEW_JOB)
_SELECT_DUE_JOB = jobs.select().where(jobs.c.due_at <= sa.bindparam("now")).order_by(jobs.c.due_at).limit(1)
_UPDATE_JOB = (
    jobs.update().where(_IS_JOB).values(due_at=sa.bindparam("time"), attempts=jobs.c.attempts + sa.bindparam("step"))
)
_DELETE_JOB = jobs.delete().where(_IS_JOB)


def _insert_embedded_jobs(db: sa.Connection, new_jobs: Sequence[Job]) -> None:
    now = time.time()
    rows = [(job.key, job.kind, now, 0) for job in new_jobs]
    sql.insert_rows(db, jobs, rows, "ON CONFLICT DO NOTHING")  # The job may be queued already.


def count_embedded_jobs(db: sa.Connection) -> int:
    return db.execute(_COUNT_JOBS).scalar_one()


def summarize_new_jobs(db: sa.Connection, kind: str, recent_since: float) -> tuple[int, int, float | None]:
    """Of the jobs of `kind` with no attempt, return the count, the count since `recent_since` and the oldest time."""
    row = db.execute(_SUMMARIZE_NEW_JOBS, {"job_kind": kind, "since": recent_since}).one()
    return row[0], row[1], row[2]


def pop_new_jobs(db: sa.Connection, kind: str, max_count: int) -> Sequence[str]:
    """Delete up to `max_count` of the oldest jobs of `kind` that have had no attempt, and return their keys."""
    query = sa.select(jobs.c.call_id).where(_IS_NEW_JOB)
    keys = db.scalars(query.order_by(jobs.c.due_at).limit(max_count), {"job_kind": kind}).all()
    db.execute(jobs.delete().where(jobs.c.kind == kind, jobs.c.call_id.in_(keys)))
    return keys


def claim_job(db: sa.Connection, lease_seconds: float) -> tuple[Job, int] | None:
    """Lease the oldest due job. Return it with its attempt number, which starts at 1."""
    now = time.time()
    row = db.execute(_SELECT_DUE_JOB, {"now": now}).first()
    if row is None:
        return None
    job = Job(row.kind, row.call_id)
    _update_job(db, job, now + lease_seconds, added_attempts=1)
    return job, row.attempts + 1


def extend_job_leases(db: sa.Connection, leased_jobs: Sequence[Job], lease_seconds: float) -> None:
    for job in leased_jobs:
        _update_job(db, job, time.time() + lease_seconds)


def release_jobs(db: sa.Connection, leased_jobs: Sequence[Job]) -> None:
    """Make `leased_jobs` due now. The interrupted attempt does not count."""
    for job in leased_jobs:
        _update_job(db, job, time.time(), added_attempts=-1)


def delete_job(db: sa.Connection, job: Job) -> None:
    db.execute(_DELETE_JOB, {"job_key": job.key, "job_kind": job.kind})


def _update_job(db: sa.Connection, job: Job, due_at: float, added_attempts: int = 0) -> None:
    db.execute(_UPDATE_JOB, {"job_key": job.key, "job_kind": job.kind, "time": due_at, "step": added_attempts})


def enqueue_jobs(db: sa.Connection, new_jobs: Sequence[Job]) -> None:
    """Insert `new_jobs` in the transaction `db`, so that a call and its job are stored atomically."""
    if db.dialect.name == "postgresql":
        db.execute(
            _INSERT_POSTGRES_JOBS, {"kinds": [job.kind for job in new_jobs], "keys": [job.key for job in new_jobs]}
        )
    else:
        _insert_embedded_jobs(db, new_jobs)


def get_queue_depth(db: sa.Connection) -> int:
    """Return the number of pending and running jobs."""
    if db.dialect.name == "postgresql":
        return int(db.execute(_COUNT_POSTGRES_JOBS).scalar_one())
    return count_embedded_jobs(db)


def get_scoring_share(db: sa.Connection, since: float, until: float) -> float:
    """Return the share of the sampled answers with sources that load shedding did not skip, or 1 if there are none."""
    span = metrics.MINUTE if until - since <= metrics.DAY else metrics.HOUR
    period = (span, since - since % span, until + 1)
    unscored_rows = metrics.sum_rollups(db, catalog.UNSCORED, *period, ["subject", "outcome"])
    unscored_counts = {subject or outcome: count for subject, outcome, count in unscored_rows}
    skipped_count = unscored_counts.get("cpu_limit", 0)
    if not skipped_count:
        return 1.0
    [(verdict_count,)] = metrics.sum_rollups(db, catalog.VERDICTS, *period, [])
    return float(1 - skipped_count / (verdict_count - unscored_counts.get("no_sources", 0)))


def try_acquire_lease(db: sa.Connection, name: str, period_seconds: float) -> bool:
    """Return True for one caller per `period_seconds`, across all processes of the store."""
    now = time.time()
    return db.execute(_ACQUIRE_LEASE, {"name": name, "now": now, "due_at": now + period_seconds}).rowcount > 0

"""Repository of recalibration curves and judge probes, and the labeled results that calibration reads."""

import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from llmguard.store.calls import decode_score
from llmguard.store.metrics import DAY
from llmguard.store.schema import (
    judge_probes,
    recalibrations,
    review_results,
    scores,
)
from llmguard.store.sql import Rows

_PROBE_RETENTION_SECONDS = 90 * DAY


def list_labeled_judge_versions(db: sa.Connection) -> list[str]:
    """Return the judge versions that have labeled results, most recently used first."""
    query = sa.select(review_results.c.judge_version).where(review_results.c.judge_version.is_not(None))
    return list(
        db.scalars(
            query.group_by(review_results.c.judge_version).order_by(sa.func.max(review_results.c.call_id).desc())
        )
    )


def list_judged_results(
    db: sa.Connection, judge_version: str, workflow: str | None, limit: int, *, require_human_score: bool
) -> Rows:
    """Return the latest `limit` results that `judge_version` scored, oldest first."""
    query = sa.select(*review_results.c["at", "judge_score", "human_score", "length", "failed"])
    query = query.where(review_results.c.judge_version == judge_version)
    query = query.where(review_results.c.human_score.is_not(None)) if require_human_score else query
    query = query.where(review_results.c.workflow == workflow) if workflow else query
    return db.execute(query.order_by(review_results.c.call_id.desc()).limit(limit)).all()[::-1]


def list_detector_results(db: sa.Connection, workflow: str, limit: int, detector_version: str) -> Rows:
    """Return the latest undisputed results in the random sample that `detector_version` scored."""
    query = sa.select(*review_results.c["p_raw", "category", "inclusion"]).filter_by(detector_version=detector_version)
    query = query.where(
        review_results.c.workflow == workflow, review_results.c.p_raw.is_not(None), review_results.c.weight > 0
    )
    return db.execute(
        query.where(~review_results.c.disputed).order_by(review_results.c.call_id.desc()).limit(limit)
    ).all()


def get_current_detector_version(db: sa.Connection) -> str | None:
    """Return the detector version of the newest score that has a probability, or None if there is none."""
    query = sa.select(scores.c.score).where(scores.c.p_hallucinated.is_not(None))
    score = db.scalar(query.order_by(scores.c.call_id.desc()).limit(1))
    return None if score is None else decode_score(score).assessment.detector_version


def list_curves(db: sa.Connection) -> dict[str, sa.Row[Any]]:
    return {row.workflow: row for row in db.execute(recalibrations.select())}


def get_curve(db: sa.Connection, workflow: str) -> sa.Row[Any] | None:
    return db.execute(recalibrations.select().where(recalibrations.c.workflow == workflow)).first()


def save_curve(
    db: sa.Connection,
    workflow: str,
    slope: float,
    intercept: float,
    label_count: int,
    detector_version: str,
) -> None:
    delete_curve(db, workflow)
    row = {"workflow": workflow, "at": time.time(), "slope": slope, "intercept": intercept, "labels": label_count}
    db.execute(recalibrations.insert().values(**row, detector_version=detector_version))


def delete_curve(db: sa.Connection, workflow: str) -> bool:
    return db.execute(recalibrations.delete().where(recalibrations.c.workflow == workflow)).rowcount > 0


def insert_probe(db: sa.Connection, judge_version: str, name: str, outcome: str) -> None:
    now = time.time()
    db.execute(judge_probes.delete().where(judge_probes.c.at < now - _PROBE_RETENTION_SECONDS))
    db.execute(judge_probes.insert(), {"at": now, "judge_version": judge_version, "name": name, "outcome": outcome})


def list_probes(db: sa.Connection, since: float) -> Sequence[sa.Row[Any]]:
    return db.execute(judge_probes.select().where(judge_probes.c.at >= since).order_by(judge_probes.c.at)).all()


def get_latest_probe(db: sa.Connection) -> sa.Row[Any] | None:
    return db.execute(judge_probes.select().order_by(judge_probes.c.at.desc()).limit(1)).first()


def count_judged_scores(db: sa.Connection, since: float, scan_limit: int) -> int:
    """Count the judged scores after `since` among the latest `scan_limit` scores."""
    latest = sa.select(scores.c.at, scores.c.judge_version).order_by(scores.c.call_id.desc()).limit(scan_limit)
    window = latest.subquery()
    return db.execute(sa.select(sa.func.count(window.c.judge_version)).where(window.c.at > since)).scalar_one()

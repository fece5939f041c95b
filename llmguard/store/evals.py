"""Repository of evaluation runs, votes between runs, and cached judge responses."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from llmguard.store import sql
from llmguard.store.schema import eval_runs, eval_votes, judge_cache


def insert_run(db: sa.Connection, run_id: str, timestamp: float, summary: bytes, cases: bytes | None) -> None:
    db.execute(eval_runs.insert().values(id=run_id, at=timestamp, summary=summary, cases=cases))


def list_run_summaries(db: sa.Connection, limit: int) -> Sequence[bytes]:
    return db.scalars(sa.select(eval_runs.c.summary).order_by(eval_runs.c.id.desc()).limit(limit)).all()


def get_run(db: sa.Connection, run_id: str) -> sa.Row[Any] | None:
    return db.execute(sa.select(eval_runs).filter_by(id=run_id)).first()


def expire_cases(db: sa.Connection, before: float) -> int:
    """Clear the cases of the runs before `before`, and return the number of those runs. Their summaries stay."""
    update = eval_runs.update().where(eval_runs.c.at < before, eval_runs.c.cases.is_not(None))
    return db.execute(update.values(cases=None)).rowcount


def upsert_vote(db: sa.Connection, run_ids: tuple[str, str], case_id: str, voter: str, winner: str | None) -> None:
    """Store a vote, replacing any earlier vote of `voter` on `case_id`."""
    upsert = sql.build_insert(db, eval_votes).values(
        **_build_vote_key(run_ids), case_id=case_id, voter=voter, winner=winner
    )
    db.execute(upsert.on_conflict_do_update(index_elements=list(eval_votes.primary_key), set_={"winner": winner}))


def delete_vote(db: sa.Connection, run_ids: tuple[str, str], case_id: str, voter: str) -> None:
    db.execute(eval_votes.delete().filter_by(**_build_vote_key(run_ids), case_id=case_id, voter=voter))


def list_votes(db: sa.Connection, run_ids: tuple[str, str]) -> Sequence[sa.Row[Any]]:
    return db.execute(sa.select(eval_votes).filter_by(**_build_vote_key(run_ids))).all()


def _build_vote_key(run_ids: tuple[str, str]) -> dict[str, str]:
    return {"first_run": min(run_ids), "second_run": max(run_ids)}


def get_judge_response(db: sa.Connection, key: str) -> bytes | None:
    return db.scalars(sa.select(judge_cache.c.answer).filter_by(key=key)).first()


def cache_judge_response(db: sa.Connection, key: str, timestamp: float, answer: bytes) -> None:
    db.execute(sql.build_insert(db, judge_cache).values(key=key, at=timestamp, answer=answer).on_conflict_do_nothing())


def expire_judge_responses(db: sa.Connection, before: float) -> int:
    return db.execute(judge_cache.delete().where(judge_cache.c.at < before)).rowcount

"""Repository of the judge's scores of whole runs and sessions."""

import time
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from llmguard.records import RunKind, Score
from llmguard.store import sql
from llmguard.store.calls import build_item_id, decode_score
from llmguard.store.runs import match_calls
from llmguard.store.schema import calls, conversation_scores
from llmguard.store.sql import Rows


class ConversationScore(NamedTuple):
    item_id: str  # The id under which it is reviewed.
    at: float
    score: Score


def list_calls(db: sa.Connection, kind: RunKind, conversation_id: str) -> Rows:
    """Return the `id` and `run_id` of the calls, oldest first, without those that failed or that a retry replaced."""
    query = sa.select(*calls.c["id", "run_id", "retry_of"]).where(match_calls(kind, conversation_id))
    rows = db.execute(query.where(calls.c.status != "error").order_by(calls.c.at, calls.c.step, calls.c.id)).all()
    retried_ids = {row.retry_of for row in rows}
    return [row for row in rows if row.id not in retried_ids]


def insert_score(db: sa.Connection, kind: RunKind, conversation_id: str, last_call_id: str, score: Score) -> bool:
    """Store `score` and return True, unless the conversation is scored up to `last_call_id` or that call is deleted."""
    workflow = db.scalar(sa.select(calls.c.workflow).filter_by(id=last_call_id).with_for_update())
    if workflow is None:
        return False
    insert = sql.build_insert(db, conversation_scores).values(
        call_id=build_item_id(last_call_id, kind),
        kind=kind,
        conversation_id=conversation_id,
        at=time.time(),
        workflow=workflow,
        verdict=score.verdict,
        score=msgspec.json.encode(score),
    )
    return sql.count_affected_rows(db, insert.on_conflict_do_nothing()) > 0


def get_item_score(db: sa.Connection, item_id: str) -> Score | None:
    score = db.scalar(sa.select(conversation_scores.c.score).filter_by(call_id=item_id))
    return None if score is None else decode_score(score)


def get_conversation_score(db: sa.Connection, kind: RunKind, conversation_id: str) -> ConversationScore | None:
    """Return the latest score of a run or a session. A session that is a single run has the score of that run."""
    query = conversation_scores.select().filter_by(kind=kind, conversation_id=conversation_id)
    if row := db.execute(query.order_by(conversation_scores.c.call_id.desc()).limit(1)).first():
        return ConversationScore(row.call_id, row.at, decode_score(row.score))
    run_id = find_only_run(list_calls(db, kind, conversation_id)) if kind == "session" else None
    return get_conversation_score(db, "run", run_id) if run_id else None


def find_only_run(call_rows: Rows) -> str | None:
    """Return the run id that all of `call_rows` have, or None if they do not share one."""
    run_ids = {row.run_id for row in call_rows}
    return run_ids.pop() if len(run_ids) == 1 else None

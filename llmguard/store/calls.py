"""Repository of calls, with their masked transcripts, scores and feedback."""

import time
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, get_args

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from llmguard.records import Call, Feedback, Labels, Message, RunKind, Score, Source, Transcript, Verdict
from llmguard.store import sql, text_nodes, text_search
from llmguard.store.schema import calls, feedback, scores, texts

T = TypeVar("T")

CALL_COLUMNS = [calls.c[name] for name in Call.__struct_fields__]
_JSON_FIELDS = ("checks", "tools", "tool_results")
_CHECKS_INDEX, _TOOLS_INDEX, _TOOL_RESULTS_INDEX = map(Call.__struct_fields__.index, _JSON_FIELDS)

_get_text_values = itemgetter(*texts.c.keys())
_get_score_values = itemgetter(*scores.c.keys())
_ROOT_COLUMNS = (texts.c.messages_root, texts.c.sources_root)
_MAX_INLINE_BYTES = 512  # A shorter list of messages or sources takes less space inline than as nodes.

# Every scoring job runs these, and building a statement costs several times as much as executing it.
_KEY = sa.bindparam("key", type_=sa.Text)
_SELECT_CALL = sa.select(*CALL_COLUMNS).where(calls.c.id == _KEY)
_SELECT_TEXT = sa.select(texts.c.transcript, *_ROOT_COLUMNS).where(texts.c.call_id == _KEY)
_SELECT_SCORE = sa.select(scores.c.score).where(scores.c.call_id == _KEY)
_UPDATE_UNSCORED_CALL = calls.update().where(calls.c.id == _KEY, calls.c.verdict.is_(None))
_UPDATE_TEXT = texts.update().where(texts.c.call_id == _KEY)


class TextRow(NamedTuple):
    values: dict[str, Any]  # The row of `texts`.
    nodes: dict[bytes, bytes]  # The content of each node under its roots.


def build_call_row(
    call: Call, fingerprints: bytes | None = None, verdict: Verdict | None = None, risk: float | None = None
) -> tuple[Any, ...]:
    row = list(msgspec.structs.astuple(call))
    row[_CHECKS_INDEX] = sql.to_json(call.checks)
    row[_TOOLS_INDEX] = sql.to_json(call.tools) if call.tools else "[]"
    row[_TOOL_RESULTS_INDEX] = failed_tools = None
    if call.tool_results:
        row[_TOOL_RESULTS_INDEX] = sql.to_json(call.tool_results)
        names = sorted({result.name for result in call.tool_results if result.is_error})
        failed_tools = sql.encode_set(names) if names else None
    failed = call.failed_checks
    return (*row, sql.encode_set(failed) if failed else None, failed_tools, fingerprints, verdict, risk)


def insert_calls(db: sa.Connection, rows: list[tuple[Any, ...]]) -> None:
    sql.insert_sparse_rows(db, calls, rows)


def decode_call(row: sa.Row[Any]) -> Call:
    """Decode a row that includes `CALL_COLUMNS`."""
    mapping = row._mapping
    values = {name: mapping[name] for name in Call.__struct_fields__}
    decoded = {name: msgspec.json.decode(values[name] or "[]") for name in _JSON_FIELDS}
    return msgspec.convert(values | decoded, Call)


def get_call(db: sa.Connection, call_id: str) -> Call | None:
    row = db.execute(_SELECT_CALL, {"key": call_id}).first()
    return None if row is None else decode_call(row)


def find_stored_ids(db: sa.Connection, call_ids: Sequence[str]) -> set[str]:
    queries = (sa.select(calls.c.id).where(calls.c.id.in_(batch)) for batch in sql.iter_batches(call_ids))
    return {call_id for query in queries for call_id in db.scalars(query)}


def build_item_id(last_call_id: str, kind: RunKind) -> str:
    return f"{last_call_id}-{kind}"


def parse_item_id(item_id: str) -> tuple[str, RunKind | None]:
    """Return the call id in `item_id`, and the kind of its conversation or None if the item is one answer."""
    call_id, _, suffix = item_id.rpartition("-")
    return next(((call_id, kind) for kind in get_args(RunKind) if kind == suffix), (item_id, None))


def add_conversation_ids(call_ids: Sequence[str]) -> list[str]:
    """Return `call_ids`, and the ids under which the runs and sessions that end with them are scored and reviewed."""
    return [*call_ids, *(build_item_id(call_id, kind) for call_id in call_ids for kind in get_args(RunKind))]


def get_fingerprints(db: sa.Connection, call_id: str) -> bytes | None:
    fingerprints: bytes | None = db.scalar(sa.select(calls.c.fingerprints).where(calls.c.id == call_id))
    return fingerprints


def list_recent_fingerprints(db: sa.Connection, workflow: str, limit: int) -> list[tuple[str, str | None, bytes]]:
    """Return the call id, user or session id, and fingerprints of the latest calls that have any, newest first."""
    query = sa.select(calls.c.id, sa.func.coalesce(calls.c.user_id, calls.c.session_id), calls.c.fingerprints)
    query = query.where(calls.c.workflow == workflow, calls.c.fingerprints.is_not(None))
    return [(row[0], row[1], row[2]) for row in db.execute(query.order_by(calls.c.id.desc()).limit(limit))]


def build_text_row(call_id: str, transcript: Transcript, reasons: Sequence[str], *, scoring: bool = False) -> TextRow:
    """Encode `transcript` for `insert_texts`. This hashes its text, so call it before the transaction if possible."""
    messages_root, message_nodes = _build_tree_unless_short(transcript.prompt.messages)
    sources_root, source_nodes = _build_tree_unless_short(transcript.sources)
    if messages_root:
        transcript = replace(transcript, prompt=replace(transcript.prompt, messages=()))
    if sources_root:
        transcript = replace(transcript, sources=())
    values = {
        "call_id": call_id,
        "reasons": sql.encode_set(reasons),
        "scoring": scoring,
        "triaged": False,
        "transcript": msgspec.json.encode(transcript),
        "messages_root": messages_root,
        "sources_root": sources_root,
        "searchable": False,
    }
    return TextRow(values, message_nodes | source_nodes)


def _build_tree_unless_short(items: Sequence[Message | Source]) -> tuple[bytes | None, dict[bytes, bytes]]:
    encoded = [msgspec.json.encode(item) for item in items]
    return text_nodes.build_tree(encoded) if sum(map(len, encoded)) > _MAX_INLINE_BYTES else (None, {})


def insert_texts(db: sa.Connection, rows: Sequence[TextRow]) -> None:
    sql.insert_rows(db, texts, [_get_text_values(row.values) for row in rows])
    root_ids = [row.values[column.name] for row in rows for column in _ROOT_COLUMNS]
    nodes = {node_id: content for row in rows for node_id, content in row.nodes.items()}
    text_nodes.add_references(db, filter(None, root_ids), nodes)


def delete_texts(db: sa.Connection, call_ids: Sequence[str]) -> Counter[str]:
    """Delete the texts of `call_ids` and the nodes that only they reference. Return the row count per table."""
    root_ids: list[bytes] = []
    text_ids: list[str] = []
    for batch in sql.iter_batches(call_ids):
        # The row lock keeps a concurrent deletion from removing the same references twice.
        query = sa.select(texts.c.call_id, *_ROOT_COLUMNS).where(texts.c.call_id.in_(batch))
        rows = db.execute(query.order_by(texts.c.call_id).with_for_update()).all()
        root_ids += [root_id for row in rows for root_id in row[1:] if root_id]
        text_ids += [row.call_id for row in rows]
        db.execute(texts.delete().where(texts.c.call_id.in_([row.call_id for row in rows])))
    node_ids = text_nodes.remove_references(db, root_ids)
    text_search.delete_documents(db, text_ids, node_ids)
    return Counter(texts=len(text_ids), text_nodes=len(node_ids))


def decode_transcript(transcript: bytes) -> Transcript:
    return msgspec.json.decode(transcript, type=Transcript)


def get_transcript(db: sa.Connection, call_id: str) -> Transcript | None:
    row = db.execute(_SELECT_TEXT, {"key": call_id}).first()
    if row is None:
        return None
    transcript = decode_transcript(row.transcript)
    messages = _load_sequence(db, row.messages_root, Message) if row.messages_root else transcript.prompt.messages
    sources = _load_sequence(db, row.sources_root, Source) if row.sources_root else transcript.sources
    if messages is None or sources is None:
        return None
    return replace(transcript, prompt=replace(transcript.prompt, messages=messages), sources=sources)


def get_text_reasons(db: sa.Connection, call_id: str) -> list[str]:
    """Return why the text of a call is stored, or an empty list if it is not."""
    return sql.decode_set(db.scalar(sa.select(texts.c.reasons).where(texts.c.call_id == call_id)))


def _load_sequence(db: sa.Connection, root_id: bytes, item_type: type[T]) -> tuple[T, ...] | None:
    items = text_nodes.load_items(db, root_id)
    return None if items is None else tuple(msgspec.json.decode(item, type=item_type) for item in items)


def flag_for_review(db: sa.Connection, call_id: str, reason: str) -> bool:
    """Add `reason` to the review reasons of a call, and have it triaged again. Return False if it has no text."""
    has_reason = texts.c.reasons.contains(sql.encode_set([reason]), autoescape=True)
    reasons = sa.case((has_reason, texts.c.reasons), else_=texts.c.reasons + f"{reason},")
    update = texts.update().where(texts.c.call_id == call_id).values(reasons=reasons, triaged=False)
    return db.execute(update).rowcount > 0


def insert_score(db: sa.Connection, call: Call, score: Score, timestamp: float | None = None) -> bool:
    """Store `score` and return True, unless `call` is already scored or has been deleted."""
    risk = score.assessment.risk
    if not db.execute(_UPDATE_UNSCORED_CALL, {"key": call.id, "verdict": score.verdict, "risk": risk}).rowcount:
        return False
    row = {
        "call_id": call.id,
        "at": time.time() if timestamp is None else timestamp,
        "workflow": call.workflow,
        "sampled": call.sampled,
        "verdict": score.verdict,
        "risk": risk,
        "p_hallucinated": score.assessment.p_hallucinated,
        "confidence": score.confidence,
        "judge_version": score.judge_version,
        "score": msgspec.json.encode(score),
    }
    sql.insert_rows(db, scores, [_get_score_values(row)], "ON CONFLICT DO NOTHING")
    db.execute(_UPDATE_TEXT, {"key": call.id, "scoring": False})
    return True


def decode_score(score: bytes) -> Score:
    return msgspec.json.decode(score, type=Score)


def get_score(db: sa.Connection, call_id: str) -> Score | None:
    score = db.scalar(_SELECT_SCORE, {"key": call_id})
    return None if score is None else decode_score(score)


def upsert_feedback(db: sa.Connection, record: Feedback, user_id: str | None = None) -> bool:
    """Store `record`, replacing any earlier feedback on its call. Return True if there was none."""
    row = {
        "at": record.at,
        **msgspec.structs.asdict(record.labels),
        "outcome": record.outcome,
        "rating": record.rating,
        "edit_distance": record.edit_distance,
        "fields": sql.to_json(record.fields),
        "final": None if record.final is None else record.final.encode(errors="replace"),
        "user_id": user_id,
    }
    insert = sql.build_insert(db, feedback).values(call_id=record.call_id, **row).on_conflict_do_nothing()
    if sql.count_affected_rows(db, insert):
        return True
    db.execute(feedback.update().where(feedback.c.call_id == record.call_id).values(row))
    return False


def get_feedback(db: sa.Connection, call_id: str) -> Feedback | None:
    row = db.execute(feedback.select().where(feedback.c.call_id == call_id)).first()
    if row is None:
        return None
    return Feedback(
        call_id=row.call_id,
        at=row.at,
        labels=Labels(row.workflow, row.model, row.prompt_template),
        outcome=row.outcome,
        rating=row.rating,
        edit_distance=row.edit_distance,
        fields=msgspec.json.decode(row.fields, type=tuple[tuple[str, bool], ...]),
        final=None if row.final is None else row.final.decode(),
    )


def list_distinct_values(db: sa.Connection, column_name: str, limit: int = 200) -> list[str]:
    """Return the distinct values of an indexed column, using a loose index scan."""
    column = calls.c[column_name]
    cursor = sa.select(sa.func.min(column).label("value")).cte(recursive=True)
    next_value = sa.select(sa.func.min(column)).where(column > cursor.c.value).scalar_subquery()
    cursor = cursor.union_all(sa.select(next_value).where(cursor.c.value.is_not(None)))
    return list(db.scalars(sa.select(cursor.c.value).where(cursor.c.value.is_not(None)).limit(limit)))


def get_time_range(db: sa.Connection) -> tuple[float, float] | None:
    """Return the times of the oldest and newest calls, or None if the store is empty."""
    oldest, newest = (
        db.scalar(sa.select(calls.c.at).order_by(order).limit(1)) for order in (calls.c.id, calls.c.id.desc())
    )
    return None if oldest is None or newest is None else (oldest, newest)

"""List and count the calls that match a `CallFilter`."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from llmguard.records import Transcript
from llmguard.store.call_conditions import (
    IS_PLACEHOLDER,
    build_conditions,
    build_field_conditions,
    includes_placeholders,
)
from llmguard.store.call_filter import CallFilter
from llmguard.store.calls import CALL_COLUMNS, decode_transcript
from llmguard.store.schema import calls, feedback, texts
from llmguard.store.sql import Rows
from llmguard.store.text_search import list_match_queries

_ID_COLUMNS = ("id", "run_id", "trace_id")


class CallPage(NamedTuple):
    # `CALL_COLUMNS`, `failed_checks`, `failed_tools`, `verdict`, `risk`, `feedback` and `has_text`.
    rows: Rows
    next_before: str | None  # The `before_id` of the next page, or None on the last page.


def count_calls(db: sa.Connection, call_filter: CallFilter) -> int:
    if includes_placeholders(call_filter):
        return db.execute(sa.select(sa.func.count()).select_from(_select_ids(db, call_filter).subquery())).scalar_one()
    # Subtracting the few placeholders is faster than testing each call.
    query = sa.select(sa.func.count()).select_from(calls).where(*build_field_conditions(call_filter))
    placeholder_count = query.where(IS_PLACEHOLDER).scalar_subquery()
    has_placeholders = sa.exists().where(IS_PLACEHOLDER)
    total = query.scalar_subquery() - sa.case((has_placeholders, placeholder_count), else_=0)
    return int(db.execute(sa.select(total)).scalar_one())


def list_calls(
    db: sa.Connection, call_filter: CallFilter, before_id: str | None = None, page_size: int = 50
) -> CallPage:
    """Return a page of the calls that match `call_filter` and have ids below `before_id`, newest first."""
    query = _select_ids(db, call_filter).where(sa.true() if before_id is None else calls.c.id < before_id)
    return _load_page(db, db.scalars(query.order_by(calls.c.id.desc()).limit(page_size + 1)).all(), page_size)


def search_calls(
    db: sa.Connection, call_filter: CallFilter, before_id: str | None, page_size: int
) -> tuple[CallPage, int]:
    """Return the results of `list_calls` and `count_calls`, without evaluating the filter twice where possible."""
    if call_filter.q:  # The index yields all matches whatever the page size.
        call_ids = db.scalars(_select_ids(db, call_filter).order_by(calls.c.id.desc())).all()
        page_ids = [call_id for call_id in call_ids if before_id is None or call_id < before_id]
        return _load_page(db, page_ids, page_size), len(call_ids)
    page = list_calls(db, call_filter, before_id, page_size)
    is_only_page = before_id is None and page.next_before is None
    return page, len(page.rows) if is_only_page else count_calls(db, call_filter)


def load_answers(db: sa.Connection, call_ids: Sequence[str]) -> dict[str, Transcript]:
    """Return the transcript of each of `call_ids` that has one. Its prompt and sources may be omitted."""
    query = sa.select(texts.c.call_id, texts.c.transcript).where(texts.c.call_id.in_(call_ids))
    return {call_id: decode_transcript(transcript) for call_id, transcript in db.execute(query)}


def _select_ids(db: sa.Connection, call_filter: CallFilter) -> sa.Select[str]:
    query = sa.select(calls.c.id).where(*build_conditions(call_filter))
    if not call_filter.q:
        return query
    matches = list_match_queries(db, call_filter.q)
    if not any(map(str.isspace, call_filter.q)):  # It may be a pasted id.
        matches += [sa.select(calls.c.id).where(calls.c[name] == call_filter.q).correlate(None) for name in _ID_COLUMNS]
    return query.where(calls.c.id.in_(sa.union_all(*matches)) if matches else sa.false())


def _load_page(db: sa.Connection, call_ids: Sequence[str], page_size: int) -> CallPage:
    has_text = sa.exists().where(texts.c.call_id == calls.c.id).label("has_text")
    columns = calls.c["failed_checks", "failed_tools", "verdict", "risk"]
    query = sa.select(*CALL_COLUMNS, *columns, feedback.c.outcome.label("feedback"), has_text)
    query = query.outerjoin_from(calls, feedback, feedback.c.call_id == calls.c.id)
    rows = db.execute(query.where(calls.c.id.in_(call_ids[:page_size])).order_by(calls.c.id.desc())).all()
    return CallPage(rows, call_ids[page_size - 1] if len(call_ids) > page_size else None)

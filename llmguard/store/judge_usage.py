"""Repository of the judge's usage, with one row per UTC day. Each change is one UPDATE, so it is atomic."""

import sqlalchemy as sa

from llmguard.store import sql
from llmguard.store.schema import judge_spend
from llmguard.store.sql import Row

UsageAmounts = tuple[int, int, float]  # Calls, tokens and US dollars.
_AMOUNT_COLUMNS = (judge_spend.c.calls, judge_spend.c.tokens, judge_spend.c.usd)


def add_usage(
    db: sa.Connection, day: str, amounts: UsageAmounts, limits: UsageAmounts | None = None
) -> UsageAmounts | None:
    """Add `amounts` and return the totals of `day`. If one would exceed `limits`, change nothing and return None."""
    totals = {column: column + amount for column, amount in zip(_AMOUNT_COLUMNS, amounts, strict=True)}
    conditions = [total <= limit for total, limit in zip(totals.values(), limits, strict=True)] if limits else []
    if not db.execute(_prepare_update(db, day).where(*conditions).values(totals)).rowcount:
        return None
    row = _get_usage_row(db, day)
    return row.calls, row.tokens, row.usd


def reserve_request_slot(db: sa.Connection, day: str, earliest: float, interval: float) -> float:
    """Return the time of the next free slot, not before `earliest`, and block the `interval` seconds after it."""
    next_slot = judge_spend.c.next_turn
    slot = sa.case((next_slot > earliest, next_slot), else_=earliest)
    db.execute(_prepare_update(db, day).values(next_turn=slot + interval))
    return float(_get_usage_row(db, day).next_turn) - interval


def _get_usage_row(db: sa.Connection, day: str) -> Row:
    """Read the row that this transaction has updated, and so locked. SQLite has no RETURNING before 3.35."""
    return db.execute(judge_spend.select().filter_by(day=day)).one()


def _prepare_update(db: sa.Connection, day: str) -> sa.Update:
    empty_row = sql.build_insert(db, judge_spend).values(day=day, calls=0, tokens=0, usd=0, next_turn=0)
    db.execute(empty_row.on_conflict_do_nothing())
    return judge_spend.update().filter_by(day=day)

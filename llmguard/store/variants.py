"""Queries that compare the variants of a workflow, which are its prompt templates or its models."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from llmguard._utils import ids
from llmguard.store import sql
from llmguard.store.schema import calls, feedback


class Variant(NamedTuple):
    workflow: str
    label: str  # prompt_template or model
    name: str


class UserMeans(NamedTuple):
    """One user's calls of a variant. A mean is None if no call has the metric."""

    calls: int
    known: int  # The calls with a user or session id.
    errors: float | None
    parse_failures: float | None
    failed_checks: float | None
    edits: float | None
    risk: float | None
    latency_ms: float | None
    cost_usd: float | None


def list_variant_names(db: sa.Connection, workflow: str, label: str, limit: int) -> Sequence[str]:
    query = sa.select(calls.c[label]).where(calls.c.workflow == workflow).distinct()
    return db.scalars(query.order_by(calls.c[label]).limit(limit)).all()


def get_variant_time_range(db: sa.Connection, variant: Variant) -> tuple[float, float] | None:
    """Return the times of the first and the last call of `variant`, or None if it has no stored call."""
    query = sa.select(calls.c.at).where(_match_variant(variant)).limit(1)
    first, last = (db.scalar(query.order_by(order)) for order in (calls.c.id, calls.c.id.desc()))
    return None if first is None or last is None else (first, last)


def find_latest_calls_start(db: sa.Connection, variant: Variant, call_count: int) -> float | None:
    """Return the time from which `variant` has `call_count` calls, or None if it has fewer."""
    query = sa.select(calls.c.at).where(_match_variant(variant)).order_by(calls.c.id.desc())
    start: float | None = db.scalar(query.offset(call_count - 1).limit(1))
    return start


def _match_variant(variant: Variant) -> sa.ColumnElement[bool]:
    return (calls.c.workflow == variant.workflow) & (calls.c[variant.label] == variant.name)


def compute_user_means(db: sa.Connection, variant: Variant, since: float) -> list[UserMeans]:
    # Feedback on an unknown call has a placeholder call with no attempts, which counts only toward `edits`.
    is_request = calls.c.attempts > 0
    user = sa.func.coalesce(calls.c.user_id, calls.c.session_id)
    is_answered = is_request & (calls.c.status == "ok")
    failed = sa.func.coalesce(calls.c.failed_checks, "")
    metrics = {
        "errors": _build_indicator(calls.c.status == "error", is_request),
        "parse_failures": _build_indicator(
            failed.contains(sql.encode_set(["parse"])), calls.c.checks.contains('"name":"parse"')
        ),
        "failed_checks": _build_indicator(failed != "", is_answered),
        "edits": _build_indicator(feedback.c.outcome != "accepted", feedback.c.outcome.is_not(None)),
        "risk": sa.case((calls.c.sampled, calls.c.risk)),
        "latency_ms": sa.case((is_answered, calls.c.latency_ms)),
        "cost_usd": sa.case((is_answered, calls.c.cost_usd)),
    }
    means = [sa.cast(sa.func.avg(metrics[name]), sa.Double) for name in UserMeans._fields[2:]]
    query = (
        sa.select(sa.func.count(), sa.func.count(user), *means)
        .select_from(calls.outerjoin(feedback, feedback.c.call_id == calls.c.id))
        .where(_match_variant(variant))
        .where(calls.c.id >= ids.get_id_prefix(since), calls.c.retry_of.is_(None))
        .group_by(sa.func.coalesce(user, calls.c.run_id, calls.c.id))
    )
    return list(map(UserMeans._make, db.execute(query).all()))


def _build_indicator(condition: sa.ColumnElement[bool], eligible: sa.ColumnElement[bool]) -> sa.ColumnElement[Any]:
    return sa.case((eligible & condition, 1), (eligible, 0))

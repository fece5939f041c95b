"""Repository of alerts and of the drift detector's state."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from msgspec import convert, structs

from llmguard.records import Alert
from llmguard.store import sql
from llmguard.store.schema import alerts, drift_state

_MUTABLE_COLUMNS = ("summary", "rate", "baseline", "model", "prompt_template", "calls_path", "onset_at", "ended_at")


def get_alert(db: sa.Connection, alert_id: str) -> Alert | None:
    return next(iter(_select_alerts(db, alerts.c.id == alert_id)), None)


def list_alerts_at(db: sa.Connection, workflow: str, timestamp: float, tolerance: float) -> list[Alert]:
    """Return the alerts of `workflow` that were firing within `tolerance` seconds of `timestamp`, newest first."""
    has_not_ended = sa.or_(alerts.c.ended_at.is_(None), alerts.c.ended_at >= timestamp - tolerance)
    return _select_alerts(
        db, (alerts.c.workflow == workflow) & (alerts.c.started_at <= timestamp + tolerance) & has_not_ended
    )


def list_ended_alerts(
    db: sa.Connection, since: float, workflow: str | None, limit: int, offset: int = 0
) -> list[Alert]:
    """Return a page of the alerts that ended from `since` on, newest first."""
    in_workflow = sa.true() if workflow is None else alerts.c.workflow == workflow
    return _select_alerts(db, in_workflow & (alerts.c.ended_at >= since), limit, offset)


def list_active_alerts(db: sa.Connection) -> list[Alert]:
    """Return the firing alerts, those with severity `page` first, and then newest first."""
    return sorted(_select_alerts(db, alerts.c.ended_at.is_(None)), key=lambda alert: alert.severity != "page")


def list_unnotified_alerts(db: sa.Connection, always_notify: str) -> list[Alert]:
    """Return the alerts whose current status has not been posted to the webhook.

    An alert that resolved before it was ever posted is omitted, unless its name is `always_notify`.
    """
    is_new = sa.and_(alerts.c.ended_at.is_(None) | (alerts.c.name == always_notify), alerts.c.told == "nothing")
    return _select_alerts(db, sa.or_(is_new, sa.and_(alerts.c.ended_at.is_not(None), alerts.c.told == "firing")))


def save_alerts(db: sa.Connection, changed: Iterable[Alert]) -> None:
    """Insert new alerts, and update the `_MUTABLE_COLUMNS` of existing ones."""
    fields = structs.fields(Alert)
    if rows := [{field.encode_name: getattr(alert, field.name) for field in fields} for alert in changed]:
        upsert = sql.build_insert(db, alerts)
        values = {name: upsert.excluded[name] for name in _MUTABLE_COLUMNS}
        db.execute(upsert.on_conflict_do_update(index_elements=["id"], set_=values), rows)


def mark_notified(db: sa.Connection, alert_ids: Iterable[str], status: str) -> None:
    db.execute(alerts.update().where(alerts.c.id.in_(alert_ids)).values(told=status))


def delete_resolved_alerts(db: sa.Connection, before: float) -> None:
    db.execute(alerts.delete().where(alerts.c.ended_at < before))


def get_next_minute(db: sa.Connection) -> int | None:
    """Return the first minute since the epoch that the drift detector has not processed."""
    minute: int | None = db.scalar(sa.select(drift_state.c.next_minute))
    return minute


def load_detector_state(db: sa.Connection) -> tuple[int, bytes] | tuple[None, None]:
    row = db.execute(sa.select(drift_state.c.next_minute, drift_state.c.state)).first()
    return (row.next_minute, row.state) if row else (None, None)


def save_detector_state(db: sa.Connection, start: int | None, end: int, state: bytes) -> bool:
    """Save `state` and advance `next_minute` from `start` to `end`. Return False if it no longer equals `start`."""
    values = {"next_minute": end, "state": state}
    upsert = sql.build_insert(db, drift_state).values(id=1, **values)
    upsert = upsert.on_conflict_do_update(index_elements=["id"], set_=values, where=drift_state.c.next_minute == start)
    return sql.count_affected_rows(db, upsert) > 0


def _select_alerts(db: sa.Connection, condition: Any, limit: int | None = None, offset: int = 0) -> list[Alert]:
    query = alerts.select().where(condition).order_by(alerts.c.started_at.desc(), alerts.c.id).limit(limit)
    query = query.offset(offset or None)
    return [convert(row, Alert) for row in db.execute(query).mappings()]

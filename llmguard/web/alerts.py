"""The list of alerts, and the incident page of an alert or of a signal at a time."""

import time
from typing import Any, NamedTuple

import sqlalchemy as sa
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmguard.alerting import messages
from llmguard.alerting.explain import descriptions, incidents
from llmguard.alerting.explain.incidents import AlertFigure, Incident
from llmguard.alerting.signals import SIGNALS
from llmguard.errors import InputError
from llmguard.records import Alert
from llmguard.store import alerts, calls, summaries
from llmguard.store.metrics import HOUR, MINUTE
from llmguard.text.times import parse_time
from llmguard.web.incident_chart import build_incident_chart
from llmguard.web.rendering import (
    get_query_params,
    get_settings,
    get_store,
    parse_filter_params,
    redirect_to,
    render_page,
)

PAGE_SIZE = 20
MAX_OVERVIEW_ENDED = 5

# Prometheus and the store evaluate the same minute at slightly different times.
_MATCH_TOLERANCE_SECONDS = 5 * MINUTE
_MAX_ONGOING_SECONDS = 24 * HOUR  # An older link shows a window of _CLOSED_WINDOW_SECONDS after its time.
_CLOSED_WINDOW_SECONDS = HOUR
_INCIDENT_PARAMETERS = ("workflow", "signal", "subject", "at", "since", "until")


class AlertRow(NamedTuple):
    alert: Alert
    figure: AlertFigure


def list_alert_rows(
    db: sa.Connection, since: float, workflow: str | None, max_ended: int = MAX_OVERVIEW_ENDED, offset: int = 0
) -> list[AlertRow]:
    """Return the live alerts, and then up to `max_ended` that ended from `since` on, each with its current figure."""
    live = [] if offset else [alert for alert in alerts.list_active_alerts(db) if workflow in (None, alert.workflow)]
    ended, now = alerts.list_ended_alerts(db, since, workflow, max_ended, offset), time.time()
    return [AlertRow(alert, incidents.compute_alert_figure(db, alert, now)) for alert in (*live, *ended)]


def show_alert_list(request: Request) -> Response:
    params = parse_filter_params(request, "workflow", "page")
    workflow, page_text = params.get("workflow"), params.get("page", "1")
    if not (page_text.isdecimal() and len(page_text) <= 6 and (page := int(page_text))):
        raise InputError(f"`page` must be a positive integer, got {page_text[:40]!r}")
    return _render_alert_list(request, workflow, page)


def _render_alert_list(request: Request, workflow: str | None, page: int = 1, error: str = "") -> Response:
    with get_store(request).read() as db:
        rows = list_alert_rows(db, 0, workflow, PAGE_SIZE, (page - 1) * PAGE_SIZE)
        has_more = bool(alerts.list_ended_alerts(db, 0, workflow, 1, page * PAGE_SIZE))
        workflows = calls.list_distinct_values(db, "workflow")
    context: dict[str, Any] = {"workflow": workflow, "workflows": workflows, "page": page, "has_more": has_more}
    context |= {"form": get_query_params(request, *_INCIDENT_PARAMETERS), "error": error, "signals": list(SIGNALS)}
    return render_page(request, "alerts.html", 400 if error else 200, rows=rows, **context)


def show_alert(request: Request) -> Response:
    alert_id = request.path_params["alert_id"].strip()
    with get_store(request).read() as db:
        summaries.begin_snapshot(db)
        alert = alerts.get_alert(db, alert_id) if alert_id.isprintable() else None
        if alert is None:
            raise HTTPException(404, "No alert has this id. It may have expired, or be in another store.")
        return _render_incident(request, db, incidents.resolve_incident(db, alert, time.time()), alert)


def show_signal_incident(request: Request) -> Response:
    try:
        return _explain_signal(request)
    except InputError as error:  # The form keeps its values.
        return _render_alert_list(request, None, error=str(error))


def _explain_signal(request: Request) -> Response:
    """Explain a signal from `since`, or else from the onset of the rise that is present at the time `at`."""
    params, now = parse_filter_params(request, *_INCIDENT_PARAMETERS), time.time()
    if not {"workflow", "signal"} <= params.keys():
        raise InputError("`workflow` and `signal` are required")
    at, since, until = (
        parse_time(name, params[name], now) if name in params else None for name in ("at", "since", "until")
    )
    with get_store(request).read() as db:
        summaries.begin_snapshot(db)
        scope = incidents.build_scope(db, params["workflow"], params["signal"], params.get("subject", ""))
        if since is None:
            at = min(at or until or now, now)
            for alert in alerts.list_alerts_at(db, scope.workflow, at, _MATCH_TOLERANCE_SECONDS):
                if until is None and incidents.get_alert_scope(alert) == scope:
                    return redirect_to(messages.build_alert_path(alert.id))
            since = incidents.estimate_onset(db, scope, at)
            until = until or (at + _CLOSED_WINDOW_SECONDS if now - at > _MAX_ONGOING_SECONDS else None)
        if since >= (now if until is None else until):
            raise InputError("`since` must be before `until`, whose default is now")
        return _render_incident(request, db, incidents.build_incident(db, scope, since, until, now), None)


def _render_incident(request: Request, db: sa.Connection, incident: Incident, alert: Alert | None) -> Response:
    now = time.time()
    explanation = incidents.explain_incident(db, incident, now)
    return render_page(
        request,
        "alert.html",
        alert=alert,
        title=descriptions.format_title(incident.scope),
        figure=descriptions.describe_figure(explanation, now),
        limit=incidents.format_limit(alert) if alert else "",
        explanation=explanation,
        chart=build_incident_chart(db, incident, explanation, now),
        descriptions=descriptions,
        runbook_url=messages.build_runbook_url(get_settings(request).drift, alert.name) if alert else None,
    )


routes = [
    Route("/alerts", show_alert_list),
    Route("/alerts/explain", show_signal_incident),
    Route("/alerts/{alert_id}", show_alert),
]

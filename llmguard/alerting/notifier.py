"""Post the store's alerts to a webhook, in Alertmanager's format plus a `text` field for chat services."""

import html
import logging
import re
import threading
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any, NamedTuple

import httpx

from llmguard.alerting import messages
from llmguard.alerting.explain import descriptions
from llmguard.alerting.explain.incidents import explain_incident, resolve_incident
from llmguard.alerting.promql import build_matcher
from llmguard.alerting.signals import CONFIRMED_LEAK_ALERT
from llmguard.records import Alert
from llmguard.settings import DriftSettings
from llmguard.store import Store, alerts
from llmguard.telemetry import Telemetry

TIMEOUT_SECONDS = 10
_TEXT_ONLY_HOSTS = ("chat.googleapis.com",)  # These reject a payload with unknown fields.
_MAX_CHAT_TEXT_LENGTH = 4000
_MAX_EXPLAINED_ALERTS = 3  # In one post, so that explanations delay a page by a few seconds at most.
# A stored pseudonym has no key, so it would confirm a guessed value.
_PSEUDONYM_HASH = re.compile(r"(<[A-Z_]+)_[a-z]{1,16}\b")
_LABEL_NAMES = ("severity", "workflow", "signal", "subject", "model", "prompt_template")


class _Notification(NamedTuple):
    """One post about the group of alerts that share a workflow and a severity."""

    started: list[Alert]
    resolved: list[Alert]
    ongoing: list[Alert]  # Posted earlier, and still firing.
    findings: dict[str, dict[str, str]]  # The annotations `cause` and `pattern`, by alert id.

    @property
    def firing(self) -> list[Alert]:
        return [*self.started, *self.ongoing]


def deliver_alerts(store: Store, settings: DriftSettings, telemetry: Telemetry, now: float) -> None:
    """Post each group in which an alert has started or resolved. A failed post is retried at the next evaluation."""
    if settings.webhook is None:
        return
    with store.read() as db:
        unnotified = alerts.list_unnotified_alerts(db, always_notify=CONFIRMED_LEAK_ALERT)
        notifications = _build_notifications(unnotified, alerts.list_active_alerts(db), settings)
    for notification in notifications:
        for alert in notification.started[:_MAX_EXPLAINED_ALERTS]:
            with telemetry.capture_internal_errors("explain"):  # The alert is posted even if this fails.
                notification.findings[alert.id] = _describe_findings(store, alert, now)
        try:
            _send_notification(settings.webhook.get_secret_value(), notification, settings)
        except httpx.HTTPStatusError as error:
            telemetry.record_operational_error("webhook", f"HTTP status {error.response.status_code}")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            # The exception's message may quote the URL, which is a secret.
            telemetry.record_operational_error("webhook", type(error).__name__)
            return
        else:
            with store.write() as db:
                alerts.mark_notified(db, [alert.id for alert in notification.started], "firing")
                alerts.mark_notified(db, [alert.id for alert in notification.resolved], "resolved")


def _describe_findings(store: Store, alert: Alert, now: float) -> dict[str, str]:
    with store.read() as db:
        explanation = explain_incident(db, resolve_incident(db, alert, now), now)
    # An alert about a limit or a leak need not be a rise, so the absence of one is not a finding.
    has_conclusion = explanation.conclusion in ("cause_found", "rose_alike", "no_cause_found")
    findings = {
        "cause": descriptions.describe_conclusion(explanation) if has_conclusion else "",
        "pattern": descriptions.describe_pattern(explanation.patterns[0]) if explanation.patterns else "",
    }
    return {name: _PSEUDONYM_HASH.sub(r"\1", text) for name, text in findings.items() if text}


def _build_notifications(unnotified: list[Alert], active: list[Alert], settings: DriftSettings) -> list[_Notification]:
    """Return pages first. While a workflow has an active page, only a leak or a resolution causes another post."""
    pages = [alert for alert in active if alert.severity == "page" and alert.name != CONFIRMED_LEAK_ALERT]
    inhibited_groups = {(page.workflow, "ticket") for page in pages}
    inhibited_groups |= {(page.workflow, "page") for page in pages if page.notified_status == "firing"}
    groups: dict[tuple[str, str], _Notification] = defaultdict(lambda: _Notification([], [], [], {}))
    for alert in sorted(unnotified, key=lambda alert: alert.severity != "page"):
        if alert.notified_status == "firing":
            groups[alert.workflow, alert.severity].resolved.append(alert)
        elif alert.severity == "page" or settings.webhook_tickets:
            groups[alert.workflow, alert.severity].started.append(alert)
    for alert in active:
        if alert.notified_status == "firing":
            groups[alert.workflow, alert.severity].ongoing.append(alert)
    return [
        group
        for key, group in groups.items()
        if group.resolved
        or any(key not in inhibited_groups or alert.name == CONFIRMED_LEAK_ALERT for alert in group.started)
    ]


def _send_notification(url: str, notification: _Notification, settings: DriftSettings) -> None:
    """Post the full payload. Post only its text to a host in _TEXT_ONLY_HOSTS, or after a 400 response."""
    text = _format_text(notification, settings)
    if httpx.URL(url).host not in _TEXT_ONLY_HOSTS:
        # Escaping keeps a label value such as <!channel> from becoming a mention.
        response = _post_json(url, {**_build_payload(notification, settings), "text": html.escape(text, quote=False)})
        if response.status_code != httpx.codes.BAD_REQUEST:
            response.raise_for_status()
            return
    # This text is not HTML-escaped, because a service that does not decode `&amp;` would show broken links.
    plain_text = text.replace("<", "[").replace(">", "]")
    _post_json(url, {"text": plain_text[:_MAX_CHAT_TEXT_LENGTH]}).raise_for_status()


def _post_json(url: str, payload: dict[str, Any]) -> httpx.Response:
    # httpx logs each request's URL, which must not reach the application's log handlers.
    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    thread_id, logger = threading.get_ident(), logging.getLogger("httpx")
    logger.addFilter(is_from_other_thread)
    try:
        return httpx.post(url, json=payload, timeout=TIMEOUT_SECONDS)
    finally:
        logger.removeFilter(is_from_other_thread)


def _format_text(notification: _Notification, settings: DriftSettings) -> str:
    headed_alerts = [
        *((alert.severity.capitalize(), alert) for alert in notification.started),
        *(("Still firing", alert) for alert in notification.ongoing),
        *(("Resolved", alert) for alert in notification.resolved),
    ]
    lines = []
    for heading, alert in headed_alerts:
        lines.append(f"{heading}: {alert.summary} {settings.ui_url}{messages.build_alert_path(alert.id)}")
        lines += [f"{name.capitalize()}: {text}" for name, text in notification.findings.get(alert.id, {}).items()]
        lines += [f"Calls: {settings.ui_url}{alert.calls_path}"] if alert in notification.started else []
    return "\n".join(lines)


def _build_payload(notification: _Notification, settings: DriftSettings) -> dict[str, Any]:
    entries = [
        *(
            _build_alert_entry(alert, "firing", notification.findings.get(alert.id, {}), settings)
            for alert in notification.firing
        ),
        *(_build_alert_entry(alert, "resolved", {}, settings) for alert in notification.resolved),
    ]
    group_labels = {name: entries[0]["labels"].get(name, "") for name in ("severity", "workflow")}
    matchers = ", ".join(build_matcher(name, value) for name, value in group_labels.items())
    return {
        "version": "4",
        "groupKey": f"{{}}:{{{matchers}}}",
        "truncatedAlerts": 0,
        "status": "firing" if notification.firing else "resolved",
        "receiver": "llmguard",
        "groupLabels": group_labels,
        "commonLabels": _find_common_items([entry["labels"] for entry in entries]),
        "commonAnnotations": _find_common_items([entry["annotations"] for entry in entries]),
        "externalURL": settings.ui_url,
        "alerts": entries,
    }


def _find_common_items(mappings: list[dict[str, str]]) -> dict[str, str]:
    return {key: value for key, value in mappings[0].items() if all(other.get(key) == value for other in mappings)}


def _build_alert_entry(alert: Alert, status: str, findings: dict[str, str], settings: DriftSettings) -> dict[str, Any]:
    ended_at = alert.ended_at if status == "resolved" else None
    labels = {name: getattr(alert, name) for name in _LABEL_NAMES if getattr(alert, name)}
    incident_url = settings.ui_url + messages.build_alert_path(alert.id)
    return {
        "status": status,
        "fingerprint": alert.id,
        "labels": {"alertname": alert.name, **labels},
        "annotations": {
            "summary": alert.summary,
            **findings,
            "incident_url": incident_url,
            "calls_url": settings.ui_url + alert.calls_path,
            "runbook_url": messages.build_runbook_url(settings, alert.name),
        },
        "startsAt": datetime.fromtimestamp(alert.started_at, UTC).isoformat(),
        "endsAt": datetime.fromtimestamp(ended_at, UTC).isoformat() if ended_at else "0001-01-01T00:00:00Z",
        "generatorURL": incident_url,
    }

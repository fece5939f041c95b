"""Evaluate drift, leaks and objectives over the store's metric rollups, then save, log and deliver the alerts."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from uuid import NAMESPACE_OID, uuid5

import numpy as np
import sqlalchemy as sa
from msgspec import structs

from llmguard.alerting import cusum, messages
from llmguard.alerting.counts import count_confirmed_leaks, load_minute_counts, sum_signal_counts
from llmguard.alerting.detector import Drift, DriftDetector, DriftSeriesKey
from llmguard.alerting.signals import (
    CONFIRMED_LEAK_ALERT,
    SIGNALS,
    SLOW_DECAY_ALERT,
    Objective,
    get_accepted_signals,
    iter_objectives,
)
from llmguard.records import Alert, AlertSeverity
from llmguard.settings import Settings
from llmguard.store import Store, alerts, metrics
from llmguard.store.call_filter import CallFilter
from llmguard.telemetry import Telemetry
from llmguard.telemetry.catalog import CALLS, CHECKS

WRITE_DELAY_SECONDS = 10  # Gives other processes time to write their counts of a minute.
MAX_HISTORY_MINUTES = 3 * 1440  # The retention of per-minute rollups.
_CHUNK_MINUTES = 30
_REFRESH_MINUTES = 10  # A page in its first hour is refreshed every minute instead.
_LOGGED_FIELDS = ("name", "severity", "workflow", "model", "prompt_template", "subject", "rate", "baseline", "summary")


def build_drift_alert(drift: Drift, minute: int) -> Alert:
    series_key, signal = drift.attributed_series, SIGNALS[drift.attributed_series.signal]
    formatted_values = messages.format_value(drift.rate, signal), messages.format_value(drift.baseline, signal)
    message = (messages.format_decay if drift.is_slow_decay else messages.format_drift)(
        messages.format_topic(signal, series_key.subject), series_key.workflow, *formatted_values
    )
    if drift.is_slow_decay:
        return _build_alert(SLOW_DECAY_ALERT, "ticket", series_key, message, drift.rate, drift.baseline, minute)
    return _build_alert(signal.alert_name, signal.severity, series_key, message, drift.rate, drift.baseline, minute)


def iter_leak_alerts(db: sa.Connection, first_unread_minute: int, minute: int) -> Iterator[Alert]:
    """Include old leaks from `first_unread_minute` on: a short-lived process exits before its minute is evaluated."""
    for workflow, leaks in count_confirmed_leaks(
        db, min(first_unread_minute, minute - cusum.LEAK_MINUTES), minute
    ).items():
        version = next(iter(leaks)) if len(leaks) == 1 else None
        series_key, count = DriftSeriesKey(workflow, "", version=version), sum(leaks.values())
        yield _build_alert(
            CONFIRMED_LEAK_ALERT,
            "page",
            series_key,
            messages.format_leak(workflow, f"{count:.0f}"),
            count,
            None,
            minute,
        )


def iter_objective_alerts(db: sa.Connection, settings: Settings, minute: int) -> Iterator[Alert]:
    start = minute - cusum.OBJECTIVE_MINUTES
    for objective in iter_objectives(settings):
        workflows: dict[str, dict[DriftSeriesKey, tuple[float, float]]] = defaultdict(dict)
        for series_key, sums in sum_signal_counts(db, start, minute, objective.signal, objective.workflow).items():
            workflows[series_key.workflow][series_key] = sums
        for versions in workflows.values():
            yield from _evaluate_objective(objective, versions, minute)


def _evaluate_objective(
    objective: Objective, versions: dict[DriftSeriesKey, tuple[float, float]], minute: int
) -> Iterator[Alert]:
    name, signal, limit, severity, _ = objective
    bad, total = np.sum(list(versions.values()), axis=0).tolist()
    if total > 0 and cusum.is_objective_breached(bad, total, limit, signal.sensitivity):
        series_key = next(iter(versions))._replace(version=None)  # `refresh_alert` names a version from the calls.
        formatted_values = messages.format_value(bad / total, signal), messages.format_value(limit, signal)
        message = messages.format_breach(signal.title, series_key.workflow, *formatted_values)
        yield _build_alert(name, severity, series_key, message, bad / total, limit, minute)


def _build_alert(
    name: str,
    severity: AlertSeverity,
    attributed_series: DriftSeriesKey,
    message: str,
    rate: float,
    baseline: float | None,
    minute: int,
) -> Alert:
    workflow, signal, subject, version, _ = attributed_series
    model, template = version or ("", "")
    # `refresh_alert` adds the window, once it has found the onset.
    calls = CallFilter(workflow=workflow, leak="confirmed")
    if signal:
        calls = CallFilter(workflow=workflow, signal=SIGNALS[signal].name, subject=subject)
    return Alert(
        id=uuid5(NAMESPACE_OID, repr((name, workflow, signal, subject, minute))).hex,  # Stable across replays.
        name=name,
        workflow=workflow,
        signal=signal,
        subject=subject,
        severity=severity,
        summary=f"{message} {messages.format_attribution(model, template)}".strip(),
        rate=rate,
        baseline=baseline,
        model=model,
        prompt_template=template,
        calls_path=calls.build_path(),
        started_at=float(minute * metrics.MINUTE),
    )


class AlertEvaluation(NamedTuple):
    """The unsaved alerts and detector state at the start of `minute`."""

    saved_minute: int | None
    minute: int
    detector: DriftDetector
    active: list[Alert]
    started: list[Alert]
    resolved: list[Alert]


def update_alerts(
    store: Store, settings: Settings, telemetry: Telemetry, now: float | None = None, *, replay: bool = False
) -> list[Alert]:
    """Evaluate the minutes that have ended since the last evaluation, and return the alerts that started in them.

    `replay` restarts from the oldest rollups, which is needed after counts are added to minutes already evaluated.
    """
    if not settings.drift.enabled:
        return []
    now = time.time() if now is None else now
    with store.read() as db:
        if not replay and (alerts.get_next_minute(db) or 0) >= _get_end_minute(now):
            return []
    evaluation = evaluate_alerts(store, settings, now, replay=replay)
    state = evaluation.detector.dump_state()
    changed = _refresh_alerts(store, evaluation, telemetry, now)
    with store.write() as db:
        if not alerts.save_detector_state(db, evaluation.saved_minute, evaluation.minute, state):
            return []
        alerts.save_alerts(db, changed.values())
    started = [structs.replace(changed[alert.id], ended_at=None) for alert in evaluation.started]
    for alert in (*started, *(changed[alert.id] for alert in evaluation.resolved)):
        _log_alert(telemetry, alert)
    if settings.drift.webhook is not None:
        from llmguard.alerting import notifier  # Imports httpx, which an application without a webhook does not load.

        notifier.deliver_alerts(store, settings.drift, telemetry, now)
    return started


def _refresh_alerts(store: Store, evaluation: AlertEvaluation, telemetry: Telemetry, now: float) -> dict[str, Alert]:
    """Return, by id, the alerts that started, resolved or are due, with the figure and version from their calls."""
    due = [alert for alert in evaluation.active if _is_refresh_due(alert, evaluation)]
    changed = {alert.id: alert for alert in (*due, *evaluation.started, *evaluation.resolved)}
    for alert in changed.values():
        from llmguard.alerting.explain.incidents import refresh_alert  # A process without alerts does not load it.

        # If this fails, the alert is still raised, with the figure from the rollups.
        with telemetry.capture_internal_errors("explain"), store.read() as db:
            changed[alert.id] = refresh_alert(db, alert, now)
    return changed


def _is_refresh_due(alert: Alert, evaluation: AlertEvaluation) -> bool:
    is_urgent = alert.severity == "page" and evaluation.minute - alert.started_at / metrics.MINUTE < 60
    return is_urgent or evaluation.minute // _REFRESH_MINUTES != (evaluation.saved_minute or 0) // _REFRESH_MINUTES


def evaluate_alerts(store: Store, settings: Settings, now: float, *, replay: bool = False) -> AlertEvaluation:
    detector, end = DriftDetector(get_accepted_signals(settings)), _get_end_minute(now)
    with store.read() as db:
        saved_minute, state = alerts.load_detector_state(db)
        tracker = _AlertStateTracker(alerts.list_active_alerts(db))
    if state is None or saved_minute is None or replay:
        start = _find_start_minute(store, end)
    else:
        detector.restore_state(state)
        start, end = max(saved_minute, end - MAX_HISTORY_MINUTES), max(saved_minute, end)
    for first in range(start, end, _CHUNK_MINUTES):
        with store.read() as db:
            chunk = load_minute_counts(db, first, min(first + _CHUNK_MINUTES, end), detector)
        for minute, (bad, total, repeats) in enumerate(chunk, first):
            if detector.step(minute, bad, total, repeats):
                tracker.record_drifts(detector, minute + 1)
    with store.read() as db:
        limit_alerts = [*iter_leak_alerts(db, start, end), *iter_objective_alerts(db, settings, end)]
    tracker.finalize([*(build_drift_alert(drift, end) for drift in detector.list_drifts()), *limit_alerts], end)
    return AlertEvaluation(
        saved_minute, end, detector, list(tracker.active.values()), tracker.started, tracker.resolved
    )


class _AlertStateTracker:
    """Records the alerts that start and resolve during one evaluation."""

    def __init__(self, active: Iterable[Alert]) -> None:
        self.active = {alert.key: alert for alert in active}
        self.started: list[Alert] = []
        self.resolved: list[Alert] = []

    def record_drifts(self, detector: DriftDetector, minute: int) -> None:
        """Alerts that were active before this evaluation are resolved only by `finalize`."""
        firing = {alert.key: alert for alert in (build_drift_alert(drift, minute) for drift in detector.list_drifts())}
        self._start_alerts(firing.values())
        self._resolve_alerts(
            [alert for alert in self.started if alert.key not in firing and self._is_active(alert)], minute
        )

    def finalize(self, firing: list[Alert], minute: int) -> None:
        self._start_alerts(firing)
        keys = {alert.key for alert in firing}
        self._resolve_alerts([alert for key, alert in self.active.items() if key not in keys], minute)

    def _is_active(self, alert: Alert) -> bool:
        return self.active.get(alert.key) is alert

    def _start_alerts(self, firing: Iterable[Alert]) -> None:
        self.started += [alert for alert in firing if self.active.setdefault(alert.key, alert) is alert]

    def _resolve_alerts(self, inactive: list[Alert], minute: int) -> None:
        self.resolved += [structs.replace(self.active.pop(alert.key), ended_at=minute * 60.0) for alert in inactive]


def _get_end_minute(now: float) -> int:
    return int(now - WRITE_DELAY_SECONDS) // metrics.MINUTE


def _find_start_minute(store: Store, end: int) -> int:
    """Return the first minute of the earliest hour with calls within MAX_HISTORY_MINUTES of `end`."""
    oldest = end - MAX_HISTORY_MINUTES
    with store.read() as db:
        hours = [
            row.start
            for metric in (CALLS, CHECKS)
            for row in metrics.sum_rollups(
                db, metric, metrics.HOUR, oldest * metrics.MINUTE, end * metrics.MINUTE, ["start"]
            )
        ]
    return min(hours, default=(end - 60) * metrics.MINUTE) // metrics.MINUTE


def _log_alert(telemetry: Telemetry, alert: Alert) -> None:
    fields = {name: getattr(alert, name) for name in _LOGGED_FIELDS}
    if alert.ended_at is None:
        telemetry.log_event("llm_alert", "error" if alert.severity == "page" else "warning", status="firing", **fields)
    else:
        telemetry.log_event("llm_alert", status="resolved", **fields)

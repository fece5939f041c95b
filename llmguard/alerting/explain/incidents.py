"""The time window of an alert, its current figure, and the version that it names."""

import difflib
import math
from itertools import compress
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa
from msgspec.structs import replace

from llmguard.alerting import cusum, messages
from llmguard.alerting.explain import descriptions, onsets
from llmguard.alerting.explain.analysis import (
    Analysis,
    Periods,
    analyze_from_onset,
    analyze_periods,
    build_explanation,
    convert_count,
    load_periods,
)
from llmguard.alerting.explain.results import Explanation
from llmguard.alerting.explain.samples import load_sample
from llmguard.alerting.explain.significance import MIN_STEP_EVIDENCE
from llmguard.alerting.signals import CONFIRMED_LEAK_ALERT, RUN_CHECKS, SIGNALS, SLOW_DECAY_ALERT
from llmguard.errors import InputError
from llmguard.records import Alert
from llmguard.store import calls, metrics, observations
from llmguard.store.metrics import DAY, HOUR, MINUTE
from llmguard.store.observations import SignalCount, SignalScope
from llmguard.telemetry import catalog
from llmguard.text.times import MAX_TIMESTAMP

_ONSET_LOOKBACKS = (20 * MINUTE, 2 * HOUR, 12 * HOUR, 3 * DAY, 18 * DAY)
_MAX_ROWS = 2000  # An alert is refreshed in the background, so it uses a smaller sample than an explanation does.
_RECENT_ROW_COUNT = 200
_MIN_ATTRIBUTED_SHARE = 0.5  # Of the excess.
_MAX_LISTED_NAMES = 20
_LIMIT_ALERTS = ("LLMGuardMostlyFailing", "LLMGuardObjectiveMissed")


class Incident(NamedTuple):
    scope: SignalScope
    since: float
    until: float
    is_ongoing: bool
    has_limit: bool = False  # It is about a fixed limit, not about a rise.


class AlertFigure(NamedTuple):
    summary: str
    calls_path: str


def get_alert_scope(alert: Alert) -> SignalScope:
    if alert.name == CONFIRMED_LEAK_ALERT:
        return SignalScope(alert.workflow, "leaks", descriptions.CONFIRMED_SUBJECT)
    return SignalScope(alert.workflow, alert.signal, alert.subject)


def resolve_incident(db: sa.Connection, alert: Alert, now: float) -> Incident:
    """Return the window of `alert`, from its onset to its end or to `now`."""
    since = alert.onset_at or _find_alert_onset(db, alert)
    incident = build_incident(db, get_alert_scope(alert), since, alert.ended_at, now)
    return incident._replace(has_limit=alert.name in _LIMIT_ALERTS)


def build_incident(db: sa.Connection, scope: SignalScope, since: float, until: float | None, now: float) -> Incident:
    """Without `until`, end the window just after the latest stored call, so that later writes do not add to it."""
    if until is not None:
        return Incident(scope, since, until, False)
    latest = min(now, (calls.get_time_range(db) or (now, now))[1])
    return Incident(scope, since, max(since, math.floor(latest * 1000 + 1.5) / 1000), True)


def explain_incident(db: sa.Connection, incident: Incident, now: float) -> Explanation:
    periods = load_periods(db, incident.scope, incident.since, incident.until)
    analysis = analyze_periods(periods, has_limit=True) if incident.has_limit else analyze_from_onset(db, periods)
    return build_explanation(db, periods, analysis, now, is_ongoing=incident.is_ongoing)


def build_scope(db: sa.Connection, workflow: str, signal: str, subject: str) -> SignalScope:
    """Return the requested scope, or raise InputError with the valid values."""
    if not observations.has_workflow(db, workflow):
        known = ", ".join(calls.list_distinct_values(db, "workflow", _MAX_LISTED_NAMES)) or "none"
        raise InputError(f"the store has no calls of the workflow {workflow[:60]!r}; its workflows are: {known}")
    if signal not in SIGNALS:
        return _build_check_scope(db, workflow, signal)
    if signal == "leaks" and subject not in ("", "suspected", descriptions.CONFIRMED_SUBJECT):
        raise InputError(f"`subject` of the signal leaks must be suspected or confirmed; got {subject[:60]!r}")
    if subject and signal != "leaks" and not SIGNALS[signal].subject_label:
        names = ", ".join(name for name, other in SIGNALS.items() if other.subject_label)
        raise InputError(f"`subject` applies to the signals {names} and leaks, not to {signal}")
    return SignalScope(workflow, signal, subject)


def _build_check_scope(db: sa.Connection, workflow: str, check: str) -> SignalScope:
    """Return the signal that counts the failures of `check`."""
    rows = metrics.sum_rollups(db, catalog.CHECKS, DAY, 0, MAX_TIMESTAMP, ["subject"], workflow=workflow)
    checks = sorted(row.subject for row in rows)
    if check not in checks:
        suggestions = difflib.get_close_matches(check[:60], [*SIGNALS, *checks], n=1)
        raise InputError(
            f"`signal` must be one of {', '.join(SIGNALS)}, or a check of the workflow "
            f"({', '.join(checks[:_MAX_LISTED_NAMES]) or 'it has none'}); got {check[:60]!r}"
            + "".join(f". Did you mean {name}?" for name in suggestions)
        )
    if signal := next((signal for signal in SIGNALS.values() if signal.check == check), None):
        return SignalScope(workflow, signal.name)
    return SignalScope(workflow, "run_checks" if check in RUN_CHECKS else "checks", check)


def _find_alert_onset(db: sa.Connection, alert: Alert) -> float:
    if alert.name in _LIMIT_ALERTS:
        return alert.started_at - cusum.OBJECTIVE_MINUTES * MINUTE
    if alert.name == SLOW_DECAY_ALERT:
        return alert.started_at - DAY
    return _find_change_time(db, get_alert_scope(alert), alert.started_at)


def estimate_onset(db: sa.Connection, scope: SignalScope, detected_at: float) -> float:
    """Return the start of the minute in which a rise that is present at `detected_at` began."""
    since = _find_change_time(db, scope, detected_at)
    is_small = observations.count_signal(db, scope, since, detected_at).total <= _MAX_ROWS
    return _analyze_from_rollout(db, scope, since, detected_at)[0].during.since if is_small else since


def _find_change_time(db: sa.Connection, scope: SignalScope, detected_at: float) -> float:
    """Search each of `_ONSET_LOOKBACKS` for a change point. The default is an hour before `detected_at`."""
    if scope.signal == "leaks" and scope.subject == descriptions.CONFIRMED_SUBJECT:
        latest = observations.find_latest_failure_time(db, scope, detected_at) or detected_at
        return min(latest, detected_at - cusum.LEAK_MINUTES * MINUTE) // MINUTE * MINUTE
    onset, best_evidence = detected_at - HOUR, MIN_STEP_EVIDENCE / 2
    for lookback in _ONSET_LOOKBACKS:
        count = observations.count_signal(db, scope, detected_at - lookback, detected_at)
        data = load_sample(db, scope, [count], _MAX_ROWS, has_dimensions=False).data
        timestamp, evidence = onsets.find_step(data, data.weights)
        if evidence > best_evidence:
            onset, best_evidence = timestamp, evidence
        if evidence >= MIN_STEP_EVIDENCE:
            break
    return onset // MINUTE * MINUTE


def compute_alert_figure(db: sa.Connection, alert: Alert, now: float) -> AlertFigure:
    """Count the calls of `alert` up to `now`. If the store has none of them, the alert's own summary is returned."""
    scope, since, until, *_ = resolve_incident(db, alert, now)
    return _build_figure(alert, observations.count_signal(db, scope, since, until), now)


def refresh_alert(db: sa.Connection, alert: Alert, now: float) -> Alert:
    """Return `alert` with its onset, its figure up to `now`, and the version that it is attributed to, if any."""
    scope, since, until, _, has_limit = resolve_incident(db, alert, now)
    if is_rise := not has_limit and alert.name != CONFIRMED_LEAK_ALERT:
        periods, analysis = _analyze_from_rollout(db, scope, since, until)
    else:
        periods = load_periods(db, scope, since, until, _MAX_ROWS)
        analysis = analyze_periods(periods, has_limit=has_limit)
    alert = replace(alert, onset_at=analysis.during.since)
    if not analysis.during.total:
        return replace(alert, calls_path=_build_figure(alert, analysis.during, now).calls_path)
    if alert.name != CONFIRMED_LEAK_ALERT:  # One leak is no statistical evidence, but its version is a fact.
        model, prompt_template = _find_failing_version(analysis)
        alert = replace(alert, model=model, prompt_template=prompt_template)
    baseline, rate = (convert_count(scope, count).value for count in (periods.before, periods.during))
    if alert.name == CONFIRMED_LEAK_ALERT:
        alert = replace(alert, rate=analysis.during.failed)
    elif rate is not None:
        alert = replace(alert, rate=rate, baseline=baseline if is_rise and baseline is not None else alert.baseline)
    return replace(alert, **_build_figure(alert, analysis.during, now)._asdict())


def _analyze_from_rollout(
    db: sa.Connection, scope: SignalScope, since: float, until: float
) -> tuple[Periods, Analysis]:
    """Analyze the window. If new values explain the rise, it starts with their first call, not with earlier noise."""
    periods = load_periods(db, scope, since, until, _MAX_ROWS)
    analysis = analyze_periods(periods)
    onset = (onsets.find_rollout_start(periods.sample.data, analysis.result) or since) // MINUTE * MINUTE
    # A sample can miss the first calls.
    if onset < since // MINUTE * MINUTE or (onset > since and periods.during.total <= _MAX_ROWS):
        periods = load_periods(db, scope, onset, until, _MAX_ROWS)
        analysis = analyze_periods(periods)
    return periods, analysis


def format_limit(alert: Alert) -> str:
    """Return the limit that `alert` is about, or an empty string if it is about a rise."""
    has_limit = alert.name in _LIMIT_ALERTS and alert.baseline is not None
    return descriptions.format_signal_value(alert.baseline, alert.signal) if has_limit else ""


def _build_figure(alert: Alert, count: SignalCount, now: float) -> AlertFigure:
    scope = get_alert_scope(alert)
    calls_path = scope.build_filter(count.since, count.until).build_path()
    if not count.total:
        return AlertFigure(alert.summary, calls_path)
    counts = descriptions.format_counts(
        convert_count(scope, count), scope.signal, is_estimated=count.is_total_estimated
    )
    window = descriptions.format_window(count.since, alert.ended_at, now)
    summary = f"{descriptions.format_title(scope)}: {counts} {window}"
    if alert.baseline is not None and scope.signal != "judge":
        limit, has_risen = format_limit(alert), (count.value or 0) > alert.baseline
        baseline = descriptions.format_baseline(alert.baseline, scope.signal, has_risen=has_risen)
        summary += f", against a limit of {limit}" if limit else f", {baseline}"
    attribution = messages.format_attribution(alert.model, alert.prompt_template)
    return AlertFigure(f"{summary}. {attribution}".strip(), calls_path)


def _find_failing_version(analysis: Analysis) -> tuple[str, str]:
    """Return the model and the prompt template of the cause that fails most now. Either is empty if unattributed."""
    data, columns = analysis.sample.data, analysis.sample.columns
    if sum(cause.explained_share for cause in analysis.result.causes) < _MIN_ATTRIBUTED_SHARE:
        return "", ""
    is_recent = data.timestamps >= np.sort(data.timestamps[data.in_window])[-_RECENT_ROW_COUNT:][0]
    cause = max(analysis.result.causes, key=lambda cause: data.weights @ (data.values * cause.segment.mask * is_recent))
    if not {"model", "prompt_template"}.intersection(values := dict((*cause.segment.conditions, *cause.equivalents))):
        return "", ""
    models = set(compress(columns["model"], cause.segment.mask & data.in_window))
    return models.pop() if len(models) == 1 else "", values.get("prompt_template", "")

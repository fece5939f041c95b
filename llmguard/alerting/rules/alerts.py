"""Alerting rules on each workflow's quality and on llmguard's own health."""

from collections.abc import Iterator

from llmguard.alerting import cusum, messages
from llmguard.alerting.promql import Query, Series, call_function, clamp_min, quote_string
from llmguard.alerting.rules import recording
from llmguard.alerting.rules.recording import (
    AGE,
    SERIES_LABELS,
    TOPIC_LABELS,
    TOTAL,
    Rule,
    add_workflow_sums,
    build_increase_query,
    select_current_gauge,
)
from llmguard.alerting.signals import (
    CONFIRMED_LEAK_ALERT,
    SIGNALS,
    SLOW_DECAY_ALERT,
    Objective,
    Signal,
    iter_objectives,
)
from llmguard.records import AlertSeverity
from llmguard.settings import DriftSettings, Settings
from llmguard.telemetry import catalog

# Filled in by printf, from the alert's labels, when an annotation runs a query.
_TOPIC_MATCHERS = ("workflow=%[1]q", "signal=%[2]q", "subject=%[3]q")
_SERIES_MATCHERS = (*_TOPIC_MATCHERS, "detector_version=%[4]q")

MIN_JUDGE_LABELS = 50
MAX_OVERTURNED_RATIO = 0.05
DAY_MINUTES, WEEK_MINUTES = 1440, 7 * 1440

_COUNT_TEMPLATE = "{{ $value | printf `%.0f` }}"
_VALUE_STYLES = {
    "share": "humanizePercentage",
    "seconds": "printf `%.3g s`",
    "usd": "printf `$%.3g`",
    "steps": "printf `%.3g steps`",
}
_PERCENT_TEMPLATE = "{{ $value | humanizePercentage }}"


def _format_label(name: str, *, in_url: bool = False) -> str:
    """Return the template that expands to the alert's label `name`."""
    return f"{{{{ $labels.{name}{' | urlquery' if in_url else ''} }}}}"


_ATTRIBUTION_TEMPLATE = (
    "{{ if or $labels.model $labels.prompt_template }} "
    + messages.format_attribution(_format_label("model"), _format_label("prompt_template"))
    + "{{ end }}"
)


def iter_quality_rules(settings: Settings) -> Iterator[Rule]:
    for signal in SIGNALS.values():
        yield _build_drift_rule(signal, settings.drift)
    for signal in SIGNALS.values():
        yield _build_decay_rule(signal, settings.drift)
    yield _build_leak_rule(settings.drift)
    for objective in iter_objectives(settings):
        yield _build_objective_rule(objective, settings.drift)


def _build_drift_rule(signal: Signal, settings: DriftSettings) -> Rule:
    bad, total = (
        series(signal=signal.name).aggregate_by(SERIES_LABELS)
        for series in (recording.RECENT_BAD, recording.RECENT_TOTAL)
    )
    current, baseline = (
        _build_value_template("$value", signal),
        _build_lookup_template(recording.INCIDENT(*_SERIES_MATCHERS), signal),
    )
    message = messages.format_drift(_build_topic_template(signal), _format_label("workflow"), current, baseline)
    return _build_alert_rule(
        signal.alert_name,
        recording.INCIDENT(signal=signal.name).join_values(_round_query(bad / total, signal), SERIES_LABELS),
        signal.severity,
        "drift",
        settings,
        summary=message + _ATTRIBUTION_TEMPLATE,
        **_build_links(signal.alert_name, signal, settings),
    )


def _build_decay_rule(signal: Signal, settings: DriftSettings) -> Rule:
    decay = recording.DECAY(signal=signal.name).combine("unless", recording.INCIDENT(signal=signal.name), SERIES_LABELS)
    best = recording.BEST(*_SERIES_MATCHERS)
    summary = messages.format_decay(
        _build_topic_template(signal),
        _format_label("workflow"),
        _build_value_template("$value", signal),
        _build_lookup_template(best, signal),
    )
    rule = _build_alert_rule(
        SLOW_DECAY_ALERT,
        _round_query(decay.aggregate_by(SERIES_LABELS), signal),
        "ticket",
        "drift",
        settings,
        summary=summary,
        **_build_links(SLOW_DECAY_ALERT, signal, settings, lookback_minutes=DAY_MINUTES),
    )
    rule["labels"]["signal"] = signal.name  # Rules that share a name must differ in their own labels.
    return rule


def _build_leak_rule(settings: DriftSettings) -> Rule:
    leaks = build_increase_query(Series(catalog.LEAKS.name, certainty="confirmed"), cusum.LEAK_MINUTES)
    return _build_alert_rule(
        CONFIRMED_LEAK_ALERT,
        leaks.aggregate_by(catalog.CALL_LABELS) > 0,
        "page",
        "leak",
        settings,
        summary=messages.format_leak(_format_label("workflow"), _COUNT_TEMPLATE) + _ATTRIBUTION_TEMPLATE,
        **_build_links(CONFIRMED_LEAK_ALERT, None, settings, lookback_minutes=cusum.LEAK_MINUTES),
    )


def _build_objective_rule(objective: Objective, settings: DriftSettings) -> Rule:
    name, signal, limit, severity, workflow = objective
    labels = {"signal": signal.name, **({} if workflow is None else {"workflow": workflow})}

    def sum_last_hour(group_by: tuple[str, ...], *matchers: str, **labels: str) -> list[Query]:
        counts = (series(*matchers, **labels) for series in (recording.BAD, recording.TOTAL))
        return [
            series.apply_over_range("sum_over_time", cusum.OBJECTIVE_MINUTES).aggregate_by(group_by)
            for series in counts
        ]

    bad, total = sum_last_hour(TOPIC_LABELS, scope="workflow", **labels)
    version_bad, version_total = sum_last_hour(catalog.CALL_LABELS, *_TOPIC_MATCHERS, scope="version")
    summary = messages.format_breach(
        signal.title,
        _format_label("workflow"),
        _build_value_template("$value", signal),
        messages.format_value(limit, signal),
    )
    rule = _build_alert_rule(
        name,
        _round_query(bad / total & cusum.is_objective_breached(bad, total, limit, signal.sensitivity), signal),
        severity,
        "objective",
        settings,
        summary=summary + _build_objective_attribution(version_bad, version_total * limit, objective),
        **_build_links(name, signal, settings),
    )
    # A label's value is a template, so the workflow's name is quoted as a template literal.
    rule["labels"] |= {"signal": signal.name} | (
        {"workflow": f"{{{{ {quote_string(workflow)} }}}}"} if workflow else {}
    )
    return rule


def _build_links(
    alert_name: str, signal: Signal | None, settings: DriftSettings, lookback_minutes: int = 60
) -> dict[str, str]:
    """Link to the incident page, and to the calls from `lookback_minutes` before the alert. No `signal` is a leak."""
    # Prometheus records the start of an alert only after the evaluation in which it starts.
    start = Series("ALERTS_FOR_STATE", *_TOPIC_MATCHERS, alertname=alert_name).aggregate_by((), "min")
    start |= call_function("vector", call_function("time"))
    started_at, since = (
        _build_query_template(query, "{{ first . | value | printf `%.0f` }}")
        for query in (start, clamp_min(start - lookback_minutes * 60, 0))
    )
    workflow, name, subject = _format_label("workflow", in_url=True), "leaks", "confirmed"
    if signal:
        name, subject = signal.name, _format_label("subject", in_url=True) if signal.subject_label else ""
    calls_path = f"/calls?workflow={workflow}&signal={name}{subject and f'&subject={subject}'}&since={since}"
    version_filter = "{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}"
    return {
        "incident_url": settings.ui_url + messages.build_incident_path(workflow, name, subject, started_at),
        "calls_url": settings.ui_url + calls_path + version_filter,
        "dashboard_url": _build_dashboard_url(settings),
    }


def _build_topic_template(signal: Signal) -> str:
    return messages.format_topic(signal, _format_label("subject"))


def _round_query(query: Query, signal: Signal) -> Query:
    return call_function("round", query, 0.001) if signal.unit == "share" else query


def _build_value_template(value: str, signal: Signal) -> str:
    return f"{{{{ {value} | {_VALUE_STYLES[signal.unit]} }}}}"


def _build_query_template(query: Query, body: str) -> str:
    arguments = " ".join(f"$labels.{name}" for name in SERIES_LABELS)
    return f"{{{{ with printf `{query}` {arguments} | query }}}}{body}{{{{ end }}}}"


def _build_lookup_template(series: Series, signal: Signal) -> str:
    return _build_query_template(_round_query(series, signal), _build_value_template("first . | value", signal))


def _build_objective_attribution(bad: Query, allowed: Query, objective: Objective) -> str:
    """Name the version that is furthest over its `allowed` sum, if that sets it apart from the other versions."""
    if objective.signal.sensitivity.is_mean:
        bad, allowed = (cusum.scale_to_failures(amount, objective.limit) for amount in (bad, allowed))
    evidence = add_workflow_sums(bad, allowed)
    worst = call_function("topk", 1, bad - allowed) & cusum.is_rise_confined(*evidence)
    names = (f"{{{{ first . | label `{name}` }}}}" for name in ("model", "prompt_template"))
    return _build_query_template(
        worst & cusum.exceeds_other_versions(*evidence), " " + messages.format_attribution(*names)
    )


def iter_health_rules(settings: DriftSettings) -> Iterator[Rule]:
    health_url = f"{settings.grafana_url}/d/llmguard-health"
    for name, query, for_duration, summary in (
        *_iter_pipeline_alerts(),
        *_iter_judge_alerts(),
        *_iter_calibration_alerts(),
    ):
        yield _build_alert_rule(
            name,
            query,
            "ticket",
            "monitor",
            settings,
            for_duration=for_duration,
            summary=summary,
            dashboard_url=health_url,
        )
    yield _build_alert_rule(
        "LLMGuardTrafficGone",
        _build_missing_calls_query(),
        "ticket",
        "monitor",
        settings,
        summary=f"No calls of {_format_label('workflow')} in 30 minutes, "
        f"where {_COUNT_TEMPLATE} are usual at this time.",
        dashboard_url=_build_dashboard_url(settings),
    )


_AlertDefinitions = Iterator[tuple[str, Query, str | None, str]]


def _iter_pipeline_alerts() -> _AlertDefinitions:
    # Feedback on an expired call is routinely dropped, so a few drops are not an error.
    dropped = build_increase_query(Series(catalog.DROPPED.name), 15).aggregate_by(["reason"]) >= 10
    yield (
        "LLMGuardRecordsDropped",
        dropped,
        None,
        f"Records dropped in 15 minutes ({_format_label('reason')}): {_COUNT_TEMPLATE}.",
    )
    internal_errors = build_increase_query(Series(catalog.INTERNAL_ERRORS.name), 15).aggregate_by(["part"]) >= 3
    yield (
        "LLMGuardInternalErrors",
        internal_errors,
        None,
        f"Errors in llmguard's {_format_label('part')} in 15 minutes: {_COUNT_TEMPLATE}.",
    )
    depth = Series(catalog.QUEUE_DEPTH.name)
    earlier = depth.with_offset(15).aggregate_by([], "max")
    growing = select_current_gauge(depth).aggregate_by([], "max") >= 100
    yield (
        "LLMGuardQueueGrowing",
        growing >= earlier,
        "15m",
        f"The scoring queue is not draining: {_COUNT_TEMPLATE} jobs wait.",
    )
    # Service discovery removes the `up` series of a stopped target. One missing replica may be a scale-down.
    up = Series("up", 'job=~"llmguard.*"')
    known_jobs = up.apply_over_range("present_over_time", DAY_MINUTES).aggregate_by(["job"], "max")
    down = (up < 1) | known_jobs.combine("unless", up, ["job"])
    yield (
        "LLMGuardTargetDown",
        down,
        "10m",
        f"Prometheus can't scrape {{{{ or $labels.instance `any target` }}}} ({_format_label('job')}).",
    )


def _iter_judge_alerts() -> _AlertDefinitions:
    requests = Series(catalog.JUDGE_REQUESTS.name)
    failed, succeeded = (
        build_increase_query(requests(outcome=outcomes), 30).aggregate_by([])
        for outcomes in (("error", "invalid"), "ok")
    )
    stopped = (failed >= 3).combine("unless", succeeded * 4 > failed)
    yield (
        "LLMGuardJudgingStopped",
        stopped,
        "5m",
        f"The judge fails most requests: {_COUNT_TEMPLATE} failed in 30 minutes.",
    )
    over_budget = build_increase_query(requests(outcome="over_budget"), 60).aggregate_by([]) > 0
    # A process updates the gauge only on a judge request, so an idle one may still report yesterday's value.
    idle_processes = build_increase_query(requests, 60).aggregate_by(["job", "instance"]) <= 0
    used = select_current_gauge(Series(catalog.JUDGE_BUDGET_USED.name))
    used = used.combine("unless", idle_processes, ["job", "instance"]).aggregate_by([], "max")
    exhausted = (used >= 1) | over_budget
    yield (
        "LLMGuardJudgeBudgetSpent",
        exhausted,
        None,
        "The judge's daily budget is spent; answers get local grounding only.",
    )


def _iter_calibration_alerts() -> _AlertDefinitions:
    trusted, labels, spearman = (
        select_current_gauge(Series(metric.name)).aggregate_by(["judge_version"], "max")
        for metric in (catalog.JUDGE_TRUSTED, catalog.JUDGE_LABELS, catalog.JUDGE_SPEARMAN)
    )
    # With fewer than MIN_JUDGE_LABELS labels, `trusted` is 0 for lack of data, not because of disagreement.
    untrusted = (spearman | trusted) & (trusted < 1) & (labels >= MIN_JUDGE_LABELS)
    agreement = "Spearman {{ $value | printf `%.2f` }}"
    summary = f"The judge {_format_label('judge_version')} does not agree with reviewers well enough: {agreement}."
    yield "LLMGuardJudgeNotTrusted", untrusted, "30m", summary
    probes = Series(catalog.JUDGE_PROBES.name)
    failed, graded = (
        build_increase_query(probes(outcome=outcomes), 360).aggregate_by([]) for outcomes in ("fail", ("pass", "fail"))
    )
    summary = f"The judge got {_PERCENT_TEMPLATE} of the cases with known answers wrong in six hours."
    yield "LLMGuardJudgeProbesFailing", (failed > 2.5) / graded > 0.25, None, summary
    overturned = (
        select_current_gauge(Series(catalog.AUDIT_OVERTURNED.name)).aggregate_by(["workflow"], "max")
        > MAX_OVERTURNED_RATIO
    )
    summary = (
        f"Reviewers overturned {_PERCENT_TEMPLATE} of the audited automatic approvals in {_format_label('workflow')}."
    )
    yield "LLMGuardAuditOverturned", overturned, "30m", summary


def _build_missing_calls_query() -> Query:
    """For a workflow with no calls in 30 minutes, return its count a week earlier (a day, in its first week)."""
    calls = TOTAL(signal="errors", scope="workflow")
    now, yesterday, last_week = (
        calls.apply_over_range("sum_over_time", 30, ago).aggregate_by(["workflow"])
        for ago in (0, DAY_MINUTES, WEEK_MINUTES)
    )
    in_first_week = (AGE(signal="errors", scope="workflow") < WEEK_MINUTES).aggregate_by(["workflow"])
    return ((last_week | (yesterday & in_first_week)) >= 20).combine("unless", now)


def _build_alert_rule(
    name: str,
    query: Query,
    severity: AlertSeverity,
    kind: str,
    settings: DriftSettings,
    *,
    for_duration: str | None = None,
    **annotations: str,
) -> Rule:
    return {
        "alert": name,
        "expr": str(query),
        **({"for": for_duration} if for_duration else {}),
        "labels": {"severity": severity, "kind": kind},
        "annotations": {**annotations, "runbook_url": messages.build_runbook_url(settings, name)},
    }


def _build_dashboard_url(settings: DriftSettings) -> str:
    return f"{settings.grafana_url}/d/llmguard-workflow?var-workflow={_format_label('workflow', in_url=True)}"

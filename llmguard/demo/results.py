"""Reads the demo's results from its store, without using the simulated provider's state."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from llmguard.alerting.explain.incidents import explain_incident, resolve_incident
from llmguard.alerting.messages import build_alert_path
from llmguard.demo.workflows import QUESTION_LABEL, SUPPORT_WORKFLOW, TRADE_WORKFLOW
from llmguard.records import Alert, Estimate, Finding
from llmguard.stats.intervals import estimate_mean, estimate_rate
from llmguard.store import alerts, calls, metrics, review, schema
from llmguard.telemetry import catalog
from llmguard.telemetry.catalog import Metric

_MAX_TIMESTAMP = 2**40


class Minute(Struct):
    start: int
    prompt_template: str
    failed: int
    checked: int


class Risk(Struct):
    mean: Estimate | None
    flagged: Estimate | None  # The fraction of answers whose verdict is `review` or `reject`.


class Example(Struct):
    call_id: str
    question: str
    answer: str
    risk: float
    finding: Finding


class IncidentSummary(Struct):
    alert_id: str
    path: str  # Of its web page.
    cause: str | None
    pattern: str | None


class DemoResults(Struct):
    calls: int
    failed_calls: int
    timeline: list[Minute]
    parse_failures: dict[str, Estimate]  # Keyed by prompt template.
    field_edits: dict[str, Estimate]  # In descending order of edit rate.
    risk: dict[str, Risk]  # Keyed by workflow.
    riskiest: Example | None
    judge_scores: dict[str, Estimate]  # Keyed by criterion.
    judge_failures: dict[str, int]  # The number of unscored answers, keyed by reason.
    alerts: list[Alert]  # The bad prompt's alert is the first.
    incidents: list[IncidentSummary]  # One for each of `alerts`.
    waiting_for_review: int


def read_results(db: sa.Connection) -> DemoResults:
    statuses = _count_outcomes(db, catalog.CALLS, "subject").get("", Counter())
    parses = _count_outcomes(db, catalog.CHECKS, "prompt_template", subject="parse")
    fields = _compute_rates(_count_outcomes(db, catalog.FIELD_FEEDBACK, "subject"), "edited")
    sample = db.execute(sa.select(schema.scores).where(schema.scores.c.sampled)).all()
    judge_scores, judge_failures = _summarize_judge_scores(sample)
    active_alerts = sorted(alerts.list_active_alerts(db), key=lambda alert: (alert.signal != "parse", alert.started_at))
    return DemoResults(
        calls=statuses.total(),
        failed_calls=statuses["error"],
        timeline=read_timeline(db),
        parse_failures=_compute_rates(parses, "fail"),
        field_edits=dict(sorted(fields.items(), key=lambda pair: -pair[1].value)),
        risk={
            name: _summarize_risk([row for row in sample if row.workflow == name])
            for name in (SUPPORT_WORKFLOW, TRADE_WORKFLOW)
        },
        riskiest=_find_riskiest_example(db, [row for row in sample if row.workflow == SUPPORT_WORKFLOW]),
        judge_scores=judge_scores,
        judge_failures=judge_failures,
        alerts=active_alerts,
        incidents=[_summarize_incident(db, alert) for alert in active_alerts],
        waiting_for_review=sum(review.count_backlog(db).values()),
    )


def _summarize_incident(db: sa.Connection, alert: Alert) -> IncidentSummary:
    now = time.time()
    explanation = explain_incident(db, resolve_incident(db, alert, now), now)
    cause = next((cause.description for cause in explanation.causes), None)
    pattern = next((f"{pattern.description} ({pattern.share:.0%})" for pattern in explanation.patterns), None)
    return IncidentSummary(alert.id, build_alert_path(alert.id), cause, pattern)


def read_timeline(db: sa.Connection) -> list[Minute]:
    group_by = ["start", "prompt_template", "outcome"]
    minutes: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    for row in metrics.sum_rollups(db, catalog.CHECKS, metrics.MINUTE, 0, _MAX_TIMESTAMP, group_by, subject="parse"):
        minutes[row.start, row.prompt_template][row.outcome] = round(row.value)
    return [Minute(*key, counts["fail"], counts.total()) for key, counts in sorted(minutes.items())]


def _count_outcomes(db: sa.Connection, metric: Metric, group_by: str, **filters: str) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, outcome, value in metrics.sum_rollups(
        db, metric, metrics.DAY, 0, _MAX_TIMESTAMP, [group_by, "outcome"], **filters
    ):
        counts[name][outcome] = round(value)
    return counts


def _compute_rates(outcomes: dict[str, Counter[str]], outcome: str) -> dict[str, Estimate]:
    return {
        name: estimate
        for name, counts in sorted(outcomes.items())
        if (estimate := estimate_rate(counts[outcome], counts.total()))
    }


def _summarize_risk(rows: list[sa.Row[Any]]) -> Risk:
    scored = [row for row in rows if row.verdict != "unscored"]
    risks = [row.risk for row in scored if row.risk is not None]
    return Risk(estimate_mean(risks, (0, 1)), estimate_rate(sum(row.verdict != "safe" for row in scored), len(scored)))


def _find_riskiest_example(db: sa.Connection, rows: list[sa.Row[Any]]) -> Example | None:
    for row in sorted(rows, key=lambda row: (-(row.risk or 0), row.call_id)):
        findings, transcript = calls.decode_score(row.score).assessment.findings, calls.get_transcript(db, row.call_id)
        if findings and transcript:
            question = transcript.prompt.query.rpartition(QUESTION_LABEL)[2]
            return Example(row.call_id, question, transcript.answer, row.risk, findings[0])
    return None


def _summarize_judge_scores(rows: Sequence[sa.Row[Any]]) -> tuple[dict[str, Estimate], dict[str, int]]:
    values_by_criterion: dict[str, list[float]] = defaultdict(list)
    failures: Counter[str] = Counter()
    for judged in (calls.decode_score(row.score).judged for row in rows):
        failures.update({judge_score.reason for judge_score in judged if judge_score.score is None})
        for judge_score in judged:
            if judge_score.score is not None:
                values_by_criterion[judge_score.criterion].append(judge_score.score)
    return {
        name: estimate for name, values in values_by_criterion.items() if (estimate := estimate_mean(values, (0, 1)))
    }, dict(failures)

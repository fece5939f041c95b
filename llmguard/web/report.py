"""Render the quality report, a self-contained HTML page for non-technical readers."""

import re
import time
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa

from llmguard.evidence import find_sources, remove_sources
from llmguard.records import Source, Transcript
from llmguard.review.calibration import MIN_ITEMS, compute_stored_calibration, list_judge_versions
from llmguard.review.routing import triage_pending_calls
from llmguard.review.statistics import compute_category_shares, compute_reviewer_agreement, compute_statistics
from llmguard.settings import Settings
from llmguard.store import Store, calls, metrics, review_results, summaries
from llmguard.store.call_filter import CallFilter
from llmguard.store.metrics import DAY, HOUR
from llmguard.telemetry import catalog
from llmguard.web.calls import HighlightedAnswer, highlight_findings
from llmguard.web.rendering import STATIC_DIRECTORY, templates
from llmguard.web.trends import Trends, build_recent_window, label_subjects

_MIN_HOURLY_POINTS = 6
_EXCERPT_CHARS = 500
_LAST_QUESTION_MARK = re.compile(r".*[?？؟]", re.DOTALL)


class ReportExample(NamedTuple):
    kind: str  # confirmed, flagged or good
    workflow: str
    timestamp: float
    transcript: Transcript
    question: str  # The last user message, abridged if it is long.
    sources: list[Source]
    highlighted: HighlightedAnswer
    category: str | None = None
    correction: str | None = None


def render_report(store: Store, settings: Settings, days: int, workflow: str | None, example_count: int) -> str | None:
    """Return the report's HTML, or None if there are no calls in the last `days` days."""
    triage_pending_calls(store, settings, timeout_seconds=60)
    window, now = build_recent_window(DAY, DAY, days), time.time()
    filters, since = {"workflow": workflow} if workflow else {}, window.since
    with store.read() as db:
        summaries.begin_snapshot(db)
        trends = Trends(db, window, "workflow", workflow)
        if not trends.sums["calls"]:
            return None
        has_judge_scores = metrics.sum_rollups(db, catalog.JUDGE_SCORE, DAY, since, now, ["workflow"], **filters)
        versions = list_judge_versions(db, settings) if has_judge_scores else []
        statistics, field_rates = compute_statistics(db, settings, since, workflow), trends.compute_field_rates()
        return templates.get_template("report.html").render(
            styles="".join(
                (STATIC_DIRECTORY / f"{name}.css").read_text("utf-8") for name in ("base", "charts", "calls")
            ),
            since=since,
            now=now,
            workflow=workflow,
            trends=trends,
            chart_trends=_load_hourly_trends(db, trends, workflow) or trends,
            field_edit_rates={
                label: rate.estimate
                for label, rate in zip(label_subjects(field_rates), field_rates.values(), strict=True)
            },
            statistics=statistics,
            category_shares=compute_category_shares(statistics.values()),
            min_items=MIN_ITEMS,
            agreement=compute_reviewer_agreement(db, since).get("any_fault"),
            calibration=compute_stored_calibration(db, versions[0], workflow) if versions else None,
            examples=_select_examples(db, workflow, since, example_count),
        )


def _load_hourly_trends(db: sa.Connection, daily_trends: Trends, workflow: str | None) -> Trends | None:
    """Return the trends by the hour if all of `daily_trends` is from today and yesterday, otherwise None."""
    now = int(time.time())
    if now - (since := daily_trends.get_first_time()) > 2 * DAY:
        return None
    filters = {"workflow": workflow} if workflow else {}
    hours = metrics.sum_rollups(db, catalog.CALLS, HOUR, since, now + 1, ["start"], **filters)
    start = min([now - (_MIN_HOURLY_POINTS - 1) * HOUR, *(row.start for row in hours)])
    point_count = now // HOUR - max(start, daily_trends.window.since) // HOUR + 1
    return Trends(db, build_recent_window(HOUR, HOUR, point_count), "workflow", workflow)


def _select_examples(db: sa.Connection, workflow: str | None, since: float, count: int) -> list[ReportExample]:
    """Select up to `count` recent examples: confirmed failures, unreviewed risky answers, then one that passed."""
    confirmed = list(islice(review_results.iter_failed_results(db, workflow, since), max(count - 2, min(count, 1))))
    examples = [
        _build_example(db, "confirmed", row.call_id, row, calls.decode_transcript(row.transcript))._replace(
            category=row.category, correction=row.correction
        )
        for row in confirmed
    ]

    def add_examples(kind: str, call_filter: CallFilter, limit: int) -> None:
        for row in summaries.list_unreviewed_calls(db, call_filter, max(0, limit), require_success=kind == "good"):
            if transcript := calls.get_transcript(db, row.id):
                examples.append(_build_example(db, kind, row.id, row, transcript))

    flagged_limit = max(count - 1, min(count, 1)) - len(examples)
    add_examples("flagged", CallFilter(workflow=workflow, since=since, verdict="risky"), flagged_limit)
    add_examples("good", CallFilter(workflow=workflow, since=since, verdict="safe"), min(1, count - len(examples)))
    return examples


def _build_example(
    db: sa.Connection, kind: str, call_id: str, row: sa.Row[Any], transcript: Transcript
) -> ReportExample:
    score, sources = calls.get_score(db, call_id), find_sources(transcript)
    return ReportExample(
        kind,
        row.workflow,
        row.at,
        transcript,
        _truncate_request(transcript.prompt.query, sources),
        sources,
        highlight_findings(transcript.answer, score.assessment if score else None),
    )


def _truncate_request(text: str, sources: list[Source]) -> str:
    """Keep the parts of a long request that can hold its question: both ends, and the text up to its last `?`."""
    if len(text) <= 3 * _EXCERPT_CHARS:
        return text
    own_text = remove_sources(text, sources).strip()
    text = own_text if _LAST_QUESTION_MARK.match(own_text) else text
    question_ends = [match.end()] if (match := _LAST_QUESTION_MARK.match(text)) else []
    parts, position = [], 0
    for end in sorted([min(_EXCERPT_CHARS, len(text)), *question_ends, len(text)]):
        if end - position > _EXCERPT_CHARS:
            parts.append("\n[…]\n")
        parts.append(text[max(position, end - _EXCERPT_CHARS) : end])
        position = end
    return "".join(parts)

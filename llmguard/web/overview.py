"""The overview page. Each count links to the calls that it counts."""

import time
from collections import Counter
from typing import Any, NamedTuple

import sqlalchemy as sa
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmguard.errors import InputError
from llmguard.experiments.ab_test import METRIC_TITLES, compare_successive_versions
from llmguard.records import Estimate
from llmguard.review.coverage import compute_scoring_coverage
from llmguard.review.recalibration import find_stale_curves
from llmguard.review.routing import triage_pending_calls
from llmguard.review.statistics import compute_statistics, get_window_start
from llmguard.stats.intervals import estimate_rate
from llmguard.store import calls, review, summaries
from llmguard.store.metrics import DAY, HOUR, MINUTE
from llmguard.store.sql import Row
from llmguard.web.alerts import list_alert_rows
from llmguard.web.call_links import TABLE_RATES, LinkBuilder
from llmguard.web.rendering import get_settings, get_store, parse_filter_params, render_page
from llmguard.web.trends import RATES, Trends, build_recent_window, label_subjects

# The rollup span, the seconds per point and the point count of each period.
PERIODS = {"1h": (MINUTE, 2 * MINUTE, 30), "24h": (HOUR, HOUR, 24), "7d": (DAY, DAY, 7), "30d": (DAY, DAY, 30)}

MAX_TABLE_ROWS = 100
MAX_COMPARED_CALLS = 10_000  # Per version.


class RunSummary(NamedTuple):
    """The runs of one workflow. The means are over the finished ones."""

    outcome_counts: Counter[str | None]  # None is a run in progress.
    finished_count: int
    failure_rate: Estimate | None
    mean_steps: float | None
    mean_duration_ms: float | None
    mean_cost_usd: float | None


def show_overview(request: Request) -> Response:
    params = parse_filter_params(request, "workflow", "period")
    workflow, store, settings = params.get("workflow"), get_store(request), get_settings(request)
    triage_pending_calls(store, settings, timeout_seconds=0)
    with store.read() as db:
        summaries.begin_snapshot(db)
        time_range = calls.get_time_range(db)
        period = params.get("period") or _choose_default_period(time_range)
        if period not in PERIODS:
            raise InputError(f"`period` must be one of {', '.join(PERIODS)}, got {period!r}")
        window = build_recent_window(*PERIODS[period])
        trends = Trends(db, window, "prompt_template" if workflow else "workflow", workflow)
        backlog = review.count_backlog(db)
        context: dict[str, Any] = _build_trend_context(db, trends, workflow) | {
            "workflows": calls.list_distinct_values(db, "workflow"),
            "alert_rows": list_alert_rows(db, window.since, workflow),
            "run_summaries": _summarize_runs(db, window.since, workflow),
            "stale_curves": find_stale_curves(db),
            "statistics": compute_statistics(db, settings, get_window_start(), workflow),
            "backlog_count": backlog.get(workflow, 0) if workflow else sum(backlog.values()),
        }
    experiments = (
        compare_successive_versions(store, workflow, trends.charted_names, MAX_COMPARED_CALLS) if workflow else {}
    )
    context |= {"experiments": experiments, "experiment_titles": METRIC_TITLES, "review_since": get_window_start()}
    return render_page(
        request, "overview.html", workflow=workflow, period=period, periods=PERIODS, time_range=time_range, **context
    )


def _build_trend_context(db: sa.Connection, trends: Trends, workflow: str | None) -> dict[str, Any]:
    builder, window = LinkBuilder(db, trends, workflow), trends.window
    filters = {"workflow": workflow} if workflow else {}
    total = builder.build_summary()
    coverage = compute_scoring_coverage(db, window.span, window.since, time.time(), **filters)
    tool_rates = trends.compute_tool_rates()
    failing_tools = {key: rate for key, rate in tool_rates.items() if rate.failure_count}
    labeled_tools = zip(label_subjects(tool_rates), tool_rates.values(), strict=True)
    return {
        "trends": trends,
        "total": total,
        "rows": {group: builder.build_summary(group) for group in list(trends.group_sums)[:MAX_TABLE_ROWS]},
        "rate_columns": {key: RATES[key].title for key in TABLE_RATES if key in total.rates},
        "coverage": coverage,
        "unscored_links": builder.build_unscored_links(coverage),
        "check_rates": builder.build_check_rates(),
        "field_rates": builder.build_subject_rates(trends.compute_field_rates(), "fields", "feedback"),
        "tool_rates": builder.build_subject_rates(failing_tools, "tool_errors", "end"),
        "failing_tool_count": len(failing_tools),
        "error_free_tools": [(label, rate) for label, rate in labeled_tools if not rate.failure_count],
    }


def _summarize_runs(db: sa.Connection, since: float, workflow: str | None) -> dict[str, RunSummary]:
    """Return the summary of each workflow that has runs from `since` on, busiest first."""
    rows_by_workflow: dict[str, list[Row]] = {}
    for row in summaries.sum_runs(db, since, workflow):
        rows_by_workflow.setdefault(row.workflow, []).append(row)
    by_workflow = {name: _summarize_run_rows(rows) for name, rows in rows_by_workflow.items()}
    return dict(sorted(by_workflow.items(), key=lambda pair: -pair[1].outcome_counts.total()))


def _summarize_run_rows(rows: list[Row]) -> RunSummary:
    counts = Counter({row.outcome: row.run_count for row in rows})
    finished_count = counts.total() - counts[None]

    def compute_mean(total_column: str, count_column: str, multiplier: float = 1) -> float | None:
        total, count = (sum(getattr(row, name) for row in rows if row.outcome) for name in (total_column, count_column))
        return multiplier * float(total) / count if count else None

    return RunSummary(
        counts,
        finished_count,
        estimate_rate(finished_count - counts["completed"], finished_count),
        compute_mean("step_count", "run_count"),
        compute_mean("seconds", "run_count", multiplier=1000),
        compute_mean("cost_usd", "priced_count"),
    )


def _choose_default_period(time_range: tuple[float, float] | None) -> str:
    """Return "24h", unless all calls are newer than an hour or older than a day."""
    if time_range is None:
        return "24h"
    max_age, min_age = (time.time() - timestamp for timestamp in time_range)
    # A window starts at a whole point, so it is up to one point shorter than its period.
    if max_age < HOUR - 2 * MINUTE:
        return "1h"
    return "24h" if min_age < 23 * HOUR else "7d" if min_age < 6 * DAY else "30d"


routes = [Route("/", show_overview)]

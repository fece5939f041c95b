"""The health dashboard: llmguard's drops, errors, scoring coverage, judge and review queue."""

from grafana_foundation_sdk.builders import dashboard

from grafana.source import panels
from grafana.source.overview import build_coverage_stats, build_unscored_reasons_panel
from grafana.source.panels import build_stat_panel, build_timeseries_panel
from grafana.source.queries import (
    SPARSE_WINDOW,
    WORKFLOW,
    build_increase,
    build_rate,
    select_gauge,
    select_series,
    with_zero_default,
)
from llmguard.alerting.promql import call_function
from llmguard.alerting.rules.alerts import MAX_OVERTURNED_RATIO
from llmguard.telemetry import catalog


def build_dashboard() -> dashboard.Dashboard:
    board = panels.create_dashboard(
        "health",
        "Monitor health",
        "Whether llmguard records every call, and whether its judge is calibrated.",
    )
    panels.add_panels(board, _build_pipeline_panels())
    return panels.add_panels(board, _build_judge_and_review_panels(), "The judge and review (empty without them)")


def _build_pipeline_panels() -> list[object]:
    dropped, errors = select_series(catalog.DROPPED), select_series(catalog.INTERNAL_ERRORS)
    queue = select_gauge(catalog.QUEUE_DEPTH)
    priced = select_series(catalog.PRICED_CALLS)
    unpriced = build_increase(priced(outcome=("no_usage", "no_price"))) / (build_increase(priced) > 0)
    by_reason, by_part = (
        with_zero_default(build_rate(dropped, ["reason"]) * 60),
        with_zero_default(build_rate(errors, ["part"]) * 60),
    )
    total_dropped, total_errors = (
        call_function("round", with_zero_default(build_increase(counter))) for counter in (dropped, errors)
    )
    return [
        build_stat_panel(
            "Dropped", "Records dropped in the selected time range.", total_dropped, "short", {1: "orange"}
        ),
        build_stat_panel(
            "Internal errors", "Errors in llmguard in the selected time range.", total_errors, "short", {1: "red"}
        ),
        build_stat_panel("Queue", "Queued scoring jobs.", queue, "short", {100: "orange"}),
        build_stat_panel(
            "Unpriced calls", "With no usage or no known price.", unpriced, "percentunit", {0.05: "orange"}
        ),
        *build_coverage_stats(width=4),
        build_timeseries_panel("Dropped, by reason", "Records a minute.", {"{{reason}}": by_reason}, "cpm"),
        build_timeseries_panel("Internal errors, by part", "Errors a minute.", {"{{part}}": by_part}, "cpm"),
        build_timeseries_panel("Queue", "Queued scoring jobs. The depth should return to 0.", {"jobs": queue}, "short"),
        build_unscored_reasons_panel(width=12),
        build_timeseries_panel(
            "Scoring share",
            "Under 100%, limits.cpu_share makes the scorer skip a random part of the sample.",
            {"scored": select_gauge(catalog.SCORING_SHARE, aggregate="min")},
            "percentunit",
            12,
        ),
    ]


def _build_judge_and_review_panels() -> list[object]:
    requests = build_rate(select_series(catalog.JUDGE_REQUESTS), ["outcome"]) * 60
    budget, spearman = select_gauge(catalog.JUDGE_BUDGET_USED), select_gauge(catalog.JUDGE_SPEARMAN)
    spend = build_increase(select_series(catalog.JUDGE_COST), (), SPARSE_WINDOW) * 2
    probes = build_increase(select_series(catalog.JUDGE_PROBES), ["outcome"], "6h")
    backlog, overturned = (
        select_gauge(metric, WORKFLOW) for metric in (catalog.REVIEW_BACKLOG, catalog.AUDIT_OVERTURNED)
    )
    audit = f"Audited automatic approvals that reviewers overturned. Over {MAX_OVERTURNED_RATIO:.0%} makes a ticket."
    return [
        build_timeseries_panel("Judge requests", "Requests a minute.", {"{{outcome}}": requests}, "cpm"),
        build_timeseries_panel(
            "Judge budget", "The share used of today's tightest cap.", {"used": budget}, "percentunit"
        ),
        build_timeseries_panel("Judge spend", "Dollars an hour.", {"spend": spend}, "currencyUSD"),
        build_timeseries_panel(
            "Judge against human labels", "Spearman; trusted over 0.8.", {"{{judge_version}}": spearman}, "none", 6
        ).min(-1),
        build_timeseries_panel(
            "Probes", "Hidden cases with known answers, in the six hours before.", {"{{outcome}}": probes}, "short", 6
        ),
        build_timeseries_panel("Review backlog", "Items pending human review.", {"{{workflow}}": backlog}, "short", 6),
        build_timeseries_panel("Audit overturned", audit, {"{{workflow}}": overturned}, "percentunit", 6),
    ]

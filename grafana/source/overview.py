"""The overview dashboard: alerts and each workflow's headline rates, on one screen."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders import common, dashboard

from grafana.source import panels, queries
from grafana.source.panels import SELECTED_ALERTS, build_stat_panel, build_timeseries_panel
from grafana.source.queries import SPARSE_WINDOW, build_signal_rate, select_series
from llmguard.alerting.promql import Query
from llmguard.telemetry import catalog

_GROUP_BY = ("workflow",)
_DETAIL_URL = "/d/llmguard-workflow?var-workflow=${__data.fields.workflow:percentencode}&${__url_time_range}"


def build_dashboard() -> dashboard.Dashboard:
    board = panels.create_dashboard("overview", "Overview", "Whether quality is fine, and where it is not.")
    pages, tickets = (
        queries.with_zero_default(SELECTED_ALERTS(severity=name).aggregate_by((), "count"))
        for name in ("page", "ticket")
    )
    calls = queries.build_rate(select_series(catalog.CALLS)) * 60
    return panels.add_panels(
        board,
        [
            build_stat_panel("Pages", "Firing alerts that need an immediate response.", pages, "none", {1: "red"}, 3),
            build_stat_panel("Tickets", "Alerts that can wait for working hours.", tickets, "none", {1: "orange"}, 3),
            build_stat_panel("Calls", "Calls a minute.", calls, "cpm", width=3),
            *(
                build_stat_panel(title, description, query, unit, width=3)
                for title, (description, query, unit) in _build_rate_queries(()).items()
            ),
            *build_coverage_stats(width=3),
            _build_workflow_table(),
            _build_alert_table(),
            *(
                build_timeseries_panel(title, description, {"{{workflow}}": query}, unit, 6)
                for title, (description, query, unit) in _build_rate_queries(_GROUP_BY).items()
            ),
            build_unscored_reasons_panel(width=6),
        ],
    )


def build_coverage_stats(width: int) -> list[object]:
    unscored = "Estimated share of answers that could not be checked, over 30 minutes."
    return [
        build_stat_panel("Unscored", unscored, queries.build_unscored_share(), "percentunit", {0.5: "orange"}, width),
        build_stat_panel(
            "Scoring share",
            "Share of the random sample that is scored within limits.cpu_share, in the process where it is lowest.",
            queries.select_gauge(catalog.SCORING_SHARE, aggregate="min"),
            "percentunit",
            width=width,
        ),
    ]


def build_unscored_reasons_panel(width: int) -> object:
    description = "Estimated share of answers that are unscored for each reason, over 30 minutes."
    shares = queries.with_zero_default(queries.build_unscored_reason_shares())
    return build_timeseries_panel("Unscored, by reason", description, {"{{reason}}": shares}, "percentunit", width)


def _build_rate_queries(by: Sequence[str]) -> dict[str, tuple[str, Query, str]]:
    return {
        "Parse failures": (
            "Replies that fail to parse, over 5 minutes.",
            build_signal_rate("parse", by, "5m"),
            "percentunit",
        ),
        "Edit rate": (
            "Feedback that edits or rejects, over 30 minutes.",
            build_signal_rate("edits", by, SPARSE_WINDOW),
            "percentunit",
        ),
        "Risk": (
            "Mean hallucination risk, 0 to 1, weighted by sampling probability.",
            queries.build_mean_risk(by),
            "none",
        ),
    }


def build_quality_columns(by: Sequence[str], window: str) -> dict[str, tuple[Query, str]]:
    shares = {"Parse": "parse", "Schema": "schema", "Errors": "errors", "Edits": "edits", "Risky": "risky"}
    return {
        "Calls": (queries.build_increase(select_series(catalog.CALLS), by, window) > 0, "short"),
        **{heading: (build_signal_rate(name, by, window), "percentunit") for heading, name in shares.items()},
        "Unscored": (queries.build_unscored_share(by, window), "percentunit"),
    }


def _build_workflow_table() -> object:
    description = "The last 30 minutes, worst first. Drift is the highest score of any signal: an alert opens at 1."
    columns = {
        "Drift": (queries.build_drift_score(_GROUP_BY), "none"),
        **build_quality_columns(_GROUP_BY, SPARSE_WINDOW),
    }
    panel = panels.build_table_panel("Workflows", description, columns, width=14)
    panel.sort_by([common.TableSortByFieldState().display_name("Drift").desc(True)])
    return panels.add_column_link(
        panels.add_column_colors(panel, "Drift", {0.5: "yellow", 1: "red"}), "workflow", "Detail", _DETAIL_URL
    )


def _build_alert_table() -> object:
    firing = SELECTED_ALERTS.aggregate_by(("severity", "alertname", "workflow", "prompt_template", "subject"), "max")
    panel = panels.build_table_panel(
        "Live alerts",
        "Firing alerts, with a prompt template where the evidence singles one out.",
        {"": (firing, "none")},
        10,
    )
    return panels.add_column_link(panel.no_value("None"), "workflow", "Detail", _DETAIL_URL)

"""The workflow dashboard: one workflow's versions, and its rates against their baselines."""

from grafana_foundation_sdk.builders import dashboard

from grafana.source import panels, queries
from grafana.source.overview import build_quality_columns, build_unscored_reasons_panel
from grafana.source.panels import build_bar_panel, build_timeseries_panel
from grafana.source.queries import (
    RANGE_WINDOW,
    RATE_WINDOW,
    SPARSE_WINDOW,
    VERSION,
    build_rate,
    build_signal_rate,
    select_series,
)
from llmguard.alerting.signals import SIGNALS
from llmguard.telemetry import catalog

_VERSION = "{{prompt_template}} on {{model}}"


def build_dashboard() -> dashboard.Dashboard:
    board = panels.create_dashboard(
        "workflow", "Workflow", "One workflow's quality, speed and cost.", one_workflow=True
    )
    panels.add_panels(board, _build_version_panels())
    panels.add_panels(board, _build_rate_panels(), "Rates against their baseline")
    panels.add_panels(board, _build_feedback_and_risk_panels(), "Edits, risk and the judge")
    panels.add_panels(board, _build_run_panels(), "Runs and tools")
    return panels.add_panels(board, _build_latency_and_cost_panels(), "Speed and cost")


def _build_version_panels() -> list[object]:
    by = ("workflow", *VERSION)
    columns = build_quality_columns(by, RANGE_WINDOW)
    columns |= {"Latency": (build_signal_rate("latency", by, RANGE_WINDOW), "s")}
    columns |= {"Cost": (build_signal_rate("cost", by, RANGE_WINDOW), "currencyUSD")}
    version_table = panels.build_table_panel(
        "Versions", "Each model and prompt template, over the chosen time.", columns
    )
    row_filter = "&".join(f"{name}=${{__data.fields.{name}:percentencode}}" for name in ("workflow", "prompt_template"))
    description = "Each signal's highest drift score: yellow from 0.5, and red from 1, where an alert opens."
    traffic = build_rate(select_series(catalog.CALLS), VERSION) * 60
    return [
        panels.add_column_link(version_table, "prompt_template", "Its calls", f"${{ui:raw}}/calls?{row_filter}"),
        panels.build_state_panel("Drift", description, "{{signal}}", queries.build_drift_score(["signal"])),
        build_timeseries_panel(
            "Calls", "Calls a minute. A rollout shows as one line taking over.", {_VERSION: traffic}, "cpm", 12
        ),
    ]


def _build_baseline_panel(name: str, window: str = RATE_WINDOW) -> object:
    signal = SIGNALS[name]
    description = "Each version against the workflow's learned baseline, which excludes incidents."
    series = {_VERSION: build_signal_rate(name, VERSION, window), "baseline": queries.build_baseline(name)}
    return build_timeseries_panel(signal.title, description, series, panels.UNITS[signal.unit])


def _build_rate_panels() -> list[object]:
    checks = (select_series(catalog.CHECKS, outcome=outcomes) for outcomes in ("fail", "error"))
    failed, errored = (build_rate(counter, ["check"]) * 60 for counter in checks)
    leaks = queries.with_zero_default(build_rate(select_series(catalog.LEAKS), ["certainty"]) * 60)
    return [
        *(_build_baseline_panel(name) for name in ("parse", "schema", "errors", "refusals")),
        *(_build_baseline_panel(name, SPARSE_WINDOW) for name in ("edits", "risky")),
        build_timeseries_panel(
            "Failed checks", "Failures a minute.", {"{{check}}": queries.with_zero_default(failed > 0)}, "cpm"
        ),
        build_timeseries_panel(
            "Checks that could not run",
            "Check errors a minute. An error is not counted as a pass.",
            {"{{check}}": queries.with_zero_default(errored > 0)},
            "cpm",
        ),
        build_timeseries_panel("Leaks", "Failed safety checks a minute.", {"{{certainty}}": leaks}, "cpm"),
    ]


def _build_feedback_and_risk_panels() -> list[object]:
    fields = build_signal_rate("fields", ["field"], RANGE_WINDOW)
    buckets = queries.build_increase(select_series(catalog.RISK, "_bucket"), ["le"], RATE_WINDOW)
    verdicts = queries.build_increase(select_series(catalog.VERDICTS), ["verdict"], SPARSE_WINDOW)
    findings = queries.with_zero_default(queries.build_increase(select_series(catalog.FINDINGS), ["kind"]))
    judged = queries.build_sample_mean(catalog.JUDGE_SCORE, ["criterion"])
    corrected = queries.select_gauge(catalog.CORRECTED_FAILURE_RATE, queries.WORKFLOW)
    return [
        build_bar_panel("Edits by field", "The fields that users correct most.", "{{field}}", fields, "percentunit"),
        panels.build_heatmap_panel(
            "Risk", "Answers of the random sample, by their hallucination risk from 0 to 1.", buckets
        ),
        build_timeseries_panel(
            "Verdicts", "Sampled answers in the 30 minutes before.", {"{{verdict}}": verdicts}, "short"
        ),
        build_bar_panel("Findings", "Sampled answers with each kind of finding.", "{{kind}}", findings, "short"),
        build_timeseries_panel(
            "Judge scores", "The mean over 30 minutes; needs a judge.", {"{{criterion}}": judged}, "none"
        ).max(1),
        build_timeseries_panel(
            "Corrected failure rate",
            "Scores corrected by reviewers' labels, with the 95% interval; needs reviews.",
            {"{{bound}}": corrected},
            "percentunit",
        ),
        build_unscored_reasons_panel(width=24),
    ]


def _build_percentiles(histogram: catalog.Metric, window: str = RATE_WINDOW) -> dict[str, queries.Query]:
    return {f"p{rank}": queries.build_quantile(histogram, rank / 100, window) for rank in (50, 95, 99)}


def _build_run_panels() -> list[object]:
    outcomes = queries.build_increase(select_series(catalog.RUNS), ["outcome"], SPARSE_WINDOW)
    tool_calls = build_rate(select_series(catalog.TOOL_CALLS), ["tool"]) * 60
    tool_errors, check_failures = (
        build_signal_rate(name, [SIGNALS[name].subject_label], SPARSE_WINDOW) for name in ("tool_errors", "run_checks")
    )
    percentiles = (
        ("Steps per run", catalog.RUN_STEPS, "short"),
        ("Cost per run", catalog.RUN_COST, "currencyUSD"),
        ("Run duration", catalog.RUN_DURATION, "s"),
    )
    return [
        build_timeseries_panel(
            "Runs", "Runs that finished in the 30 minutes before.", {"{{outcome}}": outcomes}, "short", 12
        ),
        build_timeseries_panel(
            "Run checks", "Each check's failure rate over 30 minutes.", {"{{check}}": check_failures}, "percentunit", 12
        ),
        build_timeseries_panel("Tool calls", "Tool calls a minute.", {"{{tool}}": tool_calls}, "cpm", 12),
        build_timeseries_panel(
            "Tool errors", "Each tool's error rate over 30 minutes.", {"{{tool}}": tool_errors}, "percentunit", 12
        ),
        *(
            build_timeseries_panel(
                title, "Over 30 minutes, estimated from buckets.", _build_percentiles(histogram, SPARSE_WINDOW), unit
            )
            for title, histogram, unit in percentiles
        ),
    ]


def _build_latency_and_cost_panels() -> list[object]:
    tokens = build_rate(select_series(catalog.TOKENS), ["direction"]) * 60
    spend = build_rate(select_series(catalog.COST), VERSION) * 3600
    return [
        _build_baseline_panel("latency"),
        build_timeseries_panel(
            "Latency", "Of successful calls, estimated from buckets.", _build_percentiles(catalog.DURATION), "s"
        ),
        build_timeseries_panel(
            "Time to first token", "Of streamed calls only.", _build_percentiles(catalog.FIRST_TOKEN), "s"
        ),
        _build_baseline_panel("cost"),
        build_timeseries_panel(
            "Spend", "Dollars an hour, for the calls that could be priced.", {_VERSION: spend}, "currencyUSD"
        ),
        build_timeseries_panel(
            "Tokens", "Tokens a minute, as the provider reports them.", {"{{direction}}": tokens}, "short"
        ),
    ]

import json
import random
import re
import time
from itertools import combinations

import pytest

from grafana.source.__main__ import OUTPUT_DIRECTORY, render_files
from llmguard.records import (
    Assessment,
    Call,
    CheckResult,
    Feedback,
    Finding,
    JudgeScore,
    Labels,
    Run,
    Score,
    ToolResult,
)
from llmguard.settings import Settings
from llmguard.telemetry import catalog
from llmguard.telemetry.metrics import MetricBatch
from tests.alerting import stack
from tests.alerting.traffic import run_promtool
from tests.support import get_telemetry

DASHBOARDS = {path.stem: json.loads(path.read_bytes()) for path in OUTPUT_DIRECTORY.glob("*.json")}
PANELS = [panel for board in DASHBOARDS.values() for panel in board["panels"] if panel["type"] != "row"]
VARIABLES = {
    "workflow": "trades",
    "model": ".*",
    "prompt_template": "(v1|v2)",
    "__rate_interval": "5s",
    "__range": "1h",
}


def test_committed_dashboards_match_generated_dashboards():
    committed = {path.name: path.read_text(encoding="utf-8") for path in OUTPUT_DIRECTORY.iterdir()}
    assert committed == render_files(), "run python -m grafana.source"


def test_panels_have_descriptions_and_do_not_overlap():
    assert all(panel["description"] for panel in PANELS)
    assert all(panel["fieldConfig"]["defaults"]["unit"] for panel in PANELS if panel.get("targets"))
    for board in DASHBOARDS.values():
        positions = [panel["gridPos"] for panel in board["panels"]]
        cells = [{(p["x"] + x, p["y"] + y) for x in range(p["w"]) for y in range(p["h"])} for p in positions]
        assert all(position["x"] + position["w"] <= 24 for position in positions)
        assert all(first.isdisjoint(second) for first, second in combinations(cells, 2))


def test_overview_fits_one_screen():
    assert (
        max(panel["gridPos"]["y"] + panel["gridPos"]["h"] for panel in DASHBOARDS["llmguard-overview"]["panels"]) <= 20
    )


LABELS = 'workflow="trades",model="m",prompt_template="v1"'


@pytest.mark.parametrize(
    ("dashboard", "title", "series", "expected"),
    [
        ("workflow", "Leaks", {f'leaks_total{{{LABELS},certainty="confirmed"}}': "_x4 1+0x2"}, 0.2),
        ("workflow", "Versions", {f'calls_total{{{LABELS},status="ok"}}': "_x4 7+0x2"}, 7),
        ("overview", "Calls", {f'calls_total{{{LABELS},status="ok"}}': "_x4 10+0x2"}, 2),
        ("overview", "Calls", {f'calls_total{{{LABELS},status="ok"}}': "1000 stale 1020+10x4"}, 10),
        ("health", "Dropped", {'dropped_total{reason="too_large"}': "_x4 3+0x2"}, 3),
        (
            "overview",
            "Unscored, by reason",
            {
                f'verdicts_total{{{LABELS},verdict="safe"}}': "_x4 6+0x2",
                f'verdicts_total{{{LABELS},verdict="unscored"}}': "_x4 2+0x2",
                f'unscored_total{{{LABELS},reason="language"}}': "_x4 2+0x2",
            },
            0.25,
        ),
    ],
)
def test_panel_counts_first_value_of_new_series_only(dashboard, title, series, expected):
    assert query_panel(dashboard, title, series) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("dashboard", "title", "expected"),
    [
        ("overview", "Risk", 751 / 1902),
        ("overview", "Unscored", 500 / 2402),
        ("overview", "Unscored, by reason", 500 / 2402),
        ("workflow", "Risky verdicts", 751 / 1902),
        ("workflow", "Judge scores", 1151 / 1902),
    ],
)
def test_pooled_panel_is_weighted_by_sampling_probability(dashboard, title, expected):
    series = {}
    for workflow, weight, safe, risky, unscored in (("a", 20, 37.5, 37.5, 25), ("b", 1, 401, 1, 0)):
        counts = {
            ("weighted_risk_total", ""): risky * weight,
            ("unscored_total", ',reason="language"'): unscored,
            ("judge_score_sum", ',criterion="relevance"'): safe,
            ("judge_score_count", ',criterion="relevance"'): safe + risky,
        }
        for verdict, count in (("safe", safe), ("review", risky), ("unscored", unscored)):
            counts["verdicts_total", f',verdict="{verdict}"'] = count
            counts["weighted_verdicts_total", f',verdict="{verdict}"'] = count * weight
        for (name, labels), count in counts.items():
            series[f"{name}{{{LABELS.replace('trades', workflow)}{labels}}}"] = f"_x4 {count}+0x2"
    assert query_panel(dashboard, title, series, workflow="a|b") == pytest.approx(expected)


def query_panel(dashboard, title, series, **selected):
    panel = next(panel for panel in DASHBOARDS[f"llmguard-{dashboard}"]["panels"] if panel["title"] == title)
    variables = {**VARIABLES, "__rate_interval": "5m", **selected}
    query = re.sub(r"\$(\w+)", lambda name: variables[name[1]], panel["targets"][0]["expr"])
    input_series = [{"series": f"llmguard_{name}", "values": values} for name, values in series.items()]
    tests = [{"expr": query, "eval_time": "6m"}]
    output = run_promtool(Settings(), [], input_series=input_series, promql_expr_test=tests)
    return float(re.search(r"got: \{.*\} (\S+)", output)[1])


def simulate_calls(template, failure_rate, get_random=random.Random(1).random):  # noqa: B008
    batch, labels = MetricBatch(), Labels("trades", "gpt-4o-mini", template)
    for _ in range(50):
        has_failed = get_random() < failure_rate
        names = ("parse", "schema", "refused", "tool_loop")
        checks = tuple(CheckResult(name, "fail" if has_failed else "pass") for name in names)
        usage = {"input_tokens": 300, "output_tokens": 40, "ttft_ms": 200.0, "cost_usd": 0.0001}
        usage |= {"tools": ("refund",), "tool_results": (ToolResult("refund", has_failed),)}
        call = Call("c", 0, "trades", labels.model, template, "ok", 900, checks, **usage)
        findings = (Finding("ungrounded", "", None, "low"),) * has_failed
        assessment = Assessment("review" if has_failed else "safe", risk=get_random(), findings=findings)
        score = Score(assessment.verdict, assessment, (JudgeScore("relevance", 0.9, "", "judge", ""),))
        batch.add_call(labels, call)
        batch.add_run(labels, Run("run", "r", "trades", labels.model, template, 0, 9, 4, 0.01, outcome="completed"))
        batch.add_score(labels, call, score, had_sources=True)
        feedback = Feedback("c", 0, labels, "edited" if has_failed else "accepted", fields=(("price", has_failed),))
        batch.add_feedback(labels, feedback, None)
    batch.add_verdict(labels, call, "unscored")
    batch.add(catalog.JUDGE_REQUESTS, "ok")
    batch.add(catalog.JUDGE_PROBES, "pass")
    batch.add(catalog.JUDGE_COST, amount=0.001)
    get_telemetry().metrics.publish(batch)
    time.sleep(0.25)


def test_every_query_returns_data_from_prometheus(metrics_address):
    for gauge in (metric for metric in catalog.METRICS if metric.kind == "gauge"):
        get_telemetry().set_gauge(
            gauge, 0.02, *(gauge.outcomes[0] if name == "bound" else "trades" for name in gauge.labels)
        )
    queries = {target["expr"] for panel in PANELS for target in panel.get("targets", ())}
    for board in DASHBOARDS.values():
        queries |= {annotation["expr"] for annotation in board["annotations"]["list"]}
        chained = (variable["query"] for variable in board["templating"]["list"] if variable["type"] == "query")
        queries |= {re.fullmatch(r"label_values\((.*), \w+\)", text)[1] for text in chained}

    with stack.run_prometheus(metrics_address) as address:
        deadline = time.monotonic() + 120
        for template, rate, condition in (
            ("v1", 0.02, 'llmguard:drift_baseline:expected{signal="parse"} < 0.05'),
            ("v2", 0.5, 'ALERTS{severity="page"} and on () ALERTS{severity="ticket"}'),
        ):
            while not stack.query_prometheus(address, condition):
                assert time.monotonic() < deadline
                simulate_calls(template, rate)
        results, now = {}, time.time()
        for text in queries:
            result = stack.query_prometheus(
                address, re.sub(r"\$(\w+)", lambda name: VARIABLES[name[1]], text), time=now
            )
            results[text] = [series for series in result if series["value"][1] != "NaN"]
    assert len(results) > 50
    assert [text for text, result in results.items() if not result] == []

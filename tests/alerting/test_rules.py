import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from llmguard.alerting.rules import build_rule_groups
from llmguard.errors import SettingsError
from llmguard.records import Feedback, Labels
from llmguard.settings import Settings, load_settings
from llmguard.telemetry import catalog
from llmguard.telemetry.metrics import MetricBatch
from tests.alerting.traffic import (
    ROOT,
    add_check_counts,
    add_verdicts,
    make_constant_traffic,
    query_each_minute,
    run_promtool,
)
from tests.support import require_program

EXPORTERS = ROOT / "exporters"
RULES = [rule for rules in build_rule_groups(Settings()).values() for rule in rules]


def run_program(program, *arguments):
    run = subprocess.run([require_program(program), *arguments], capture_output=True, text=True)
    assert run.returncode == 0 and "FAILED" not in run.stderr, run.stdout + run.stderr
    return run.stdout


def test_committed_rules_match_generated_rules(run_cli):
    output = json.loads(run_cli("rules", "new/rules", "--json").stdout)
    generated = {Path(file["path"]).name: Path(file["path"]).read_text() for file in output["files"]}
    committed = {path.name: path.read_text() for path in (EXPORTERS / "prometheus/rules").iterdir()}
    assert generated == committed, "run llmguard rules exporters/prometheus/rules"


def test_unwritable_output_directory_is_reported(run_cli):
    Path("file").touch()
    run = run_cli("rules", "file")
    assert (run.returncode, "cannot write file" in run.stderr) == (2, True)


@pytest.mark.parametrize("path", sorted((EXPORTERS / "prometheus/tests").iterdir()), ids=lambda path: path.stem)
def test_promtool_unit_tests_pass(path):
    run_program("promtool", "test", "rules", path)


def test_prometheus_and_alertmanager_accept_shipped_configuration():
    run_program("promtool", "check", "config", EXPORTERS / "prometheus/prometheus.yml")
    routes = f"--config.file={EXPORTERS / 'alertmanager/alertmanager.yml'}"
    assert run_program("amtool", "config", "routes", "test", routes, "severity=page").strip() == "pager"
    assert run_program("amtool", "config", "routes", "test", routes, "severity=ticket").strip() == "tickets"


def test_collector_defines_all_pipeline_components():
    config = yaml.safe_load((EXPORTERS / "otel/collector.yml").read_text())
    for kind in ("receivers", "processors", "exporters"):
        assert {name for line in config["service"]["pipelines"].values() for name in line[kind]} == set(config[kind])


def test_rules_reference_only_catalog_metrics_and_recorded_series():
    metric_names = {metric.name + suffix for metric in catalog.METRICS for suffix in ("", "_sum", "_count")}
    referenced = {name for rule in RULES for name in re.findall(r"llmguard[_:][\w:]+", rule["expr"])}
    assert referenced <= metric_names | {rule.get("record") for rule in RULES}


def test_every_alert_is_documented():
    names = {rule["alert"] for rule in RULES if "alert" in rule} | {"LLMGuardObjectiveMissed"}
    assert names == set(re.findall(r"^## (LLMGuard\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE))
    assert names == set(re.findall(r"LLMGuard\w+", (ROOT / "docs/reference/alerts.md").read_text()))


def test_objective_applies_to_workflow_with_special_characters():
    name = 'trades "EU" {{ 1 }} \\ .* é'
    objectives = {"max_parse_failure_rate": 0.05, "severity": "page", "accept": ["cost", "latency"]}
    settings = Settings(workflows={name: {"objectives": objectives}}, drift={"ui_url": "https://ui.example.com/"})
    minutes = make_constant_traffic(3, 100, 20, workflow=name)
    for batch, other in zip(minutes, make_constant_traffic(3, 100, 20, workflow="other"), strict=True):
        batch.counts |= other.counts
        add_check_counts(batch, 100, 0, name, "healthy")
    output = run_promtool(
        settings, minutes, alert_rule_test=[{"eval_time": "3m", "alertname": "LLMGuardObjectiveMissed"}]
    )
    summary = (
        f"Parse failures in {name}: 10% over the last hour, against a limit of 5%. Most to blame: prompt template v1"
    )
    assert json.dumps(summary, ensure_ascii=False)[:-1] in output
    assert 'severity="page"' in output and "https://ui.example.com/calls?workflow=trades+%22EU" in output
    assert "other" not in output


def test_risk_summary_reports_baseline_of_current_detector():
    stages = [(20, 2, None, "v1"), (20, 12, "d2", "v1"), (10, 60, "d2", "v2")]
    minutes = [
        add_verdicts(MetricBatch(), 100, flagged_count, detector_version, template=template)
        for minute_count, flagged_count, detector_version, template in stages
        for _ in range(minute_count)
    ]
    output = run_promtool(
        Settings(), minutes, alert_rule_test=[{"eval_time": "50m", "alertname": "LLMGuardRiskyVerdicts"}]
    )
    assert "Risky verdicts in w: 60%, up from 12%. Most to blame: prompt template v2 on m." in output


def test_edit_rates_count_superseded_feedback_once():
    labels, minutes = Labels("w", "m", "v1"), [MetricBatch(), MetricBatch()]
    accepted = Feedback("c", 0, labels, "accepted", fields=(("price", False),))
    for _ in range(4):
        minutes[0].add_feedback(labels, accepted, None)
    minutes[1].add_feedback(labels, Feedback("c", 0, labels, "edited", fields=(("price", True),)), accepted)
    results = query_each_minute(Settings(), minutes, "llmguard:edit_rate:1h or llmguard:field_edit_rate:1h")
    assert [value for _, value in results[2]] == [0.25, 0.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[workflows.w.objectives]\nmax_edit_rate = 5", "max_edit_rate`: Input should be less than 1"),
        ("[workflows.w.objectives]\naccept = ['speed']", "accept.0`: Input should be 'parse'"),
        ("[drift]\nui_url = 'localhost:8788'", "ui_url`: must be an http"),
        (
            "[drift]\nwebhook = 'hooks.example.com/secret'",
            "^setting `drift.webhook`: must be an http:// or https:// URL$",
        ),
    ],
)
def test_invalid_setting_is_named_in_error(text, message):
    Path("llmguard.toml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        load_settings()

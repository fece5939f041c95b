import json
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from llmguard.cli.app import build_app
from llmguard.settings import load_settings
from tests.support import require_program

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/llmguard"


def run_helm(*arguments):
    return subprocess.run([require_program("helm"), *arguments], capture_output=True, text=True, check=True).stdout


def render_chart(*options, chart=CHART):
    kinds = {}
    for manifest in filter(None, yaml.load_all(run_helm("template", "prod", chart, *options), yaml.CSafeLoader)):
        kinds.setdefault(manifest["kind"], []).append(manifest)
    return kinds


@pytest.fixture(scope="module")
def manifests():
    return render_chart(
        "--set", "exampleApp.enabled=true,ingest.enabled=true", "--set-json", 'env=[{"name": "TZ", "value": "UTC"}]'
    )


def iter_llmguard_containers(manifests):
    for deployment in manifests["Deployment"]:
        pod = deployment["spec"]["template"]
        yield pod, (pod["spec"].get("initContainers") or pod["spec"]["containers"])[0]


def test_chart_passes_lint():
    assert "0 chart(s) failed" in run_helm(
        "lint", "--strict", CHART, "--set", "exampleApp.enabled=true,ingest.enabled=true"
    )


def test_packaged_chart_contains_rules_and_dashboards(tmp_path):
    run_helm("package", CHART)
    kinds = render_chart(chart=next(tmp_path.glob("*.tgz")))
    rules = [yaml.safe_load(path.read_text()) for path in sorted(ROOT.glob("exporters/prometheus/rules/*.yml"))]
    assert [rule["spec"] for rule in kinds["PrometheusRule"]] == rules
    items = [item["data"] for item in kinds["ConfigMap"] if "grafana_dashboard" in item["metadata"]["labels"]]
    dashboards = {path.name: json.loads(path.read_text()) for path in ROOT.glob("grafana/dashboards/*.json")}
    assert {name: json.loads(text) for data in items for name, text in data.items()} == dashboards


def test_container_commands_parse_and_match_probe_ports(manifests):
    commands, options_by_command = typer.main.get_command(build_app()).commands, {}
    for pod, container in iter_llmguard_containers(manifests):
        name, *arguments = container["args"]
        options = options_by_command[name] = commands[name].make_context(name, arguments).params
        [port] = container["ports"]
        assert port["containerPort"] == options.get("admin_port", options.get("port"))
        probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
        assert probes == [{"path": "/healthz", "port": port["name"]}] * 3
        assert container["resources"]["limits"].keys() == {"cpu", "memory"}
        assert container["securityContext"]["runAsNonRoot"]
        assert {"TZ", "LLMGUARD_STORE"} <= {variable["name"] for variable in container["env"]}
        assert pod["spec"].get("terminationGracePeriodSeconds", 30) > options.get("grace", 25)
    assert (options_by_command.keys(), options_by_command["serve"]["host"]) == (
        {"ingest", "serve", "worker", "ui"},
        "127.0.0.1",
    )


def test_pod_monitor_selects_every_process_with_metrics(manifests):
    [monitor] = manifests["PodMonitor"]
    selector, port = monitor["spec"]["selector"]["matchLabels"], monitor["spec"]["podMetricsEndpoints"][0]["port"]
    scraped = [
        item
        for pod, item in iter_llmguard_containers(manifests)
        if selector.items() <= pod["metadata"]["labels"].items()
    ]
    assert sorted((item["args"][0], item["ports"][0]["name"]) for item in scraped) == [
        ("ingest", port),
        ("serve", port),
        ("worker", port),
    ]


def test_settings_and_referenced_files_share_config_map():
    values = {"settings": '[workflows.trade]\nschema = "trade.json"\n', "files": {"trade.json": '{"type": "object"}'}}
    Path("values.json").write_text(json.dumps(values))
    [config] = render_chart("--values", "values.json", "--show-only", "templates/settings.yaml")["ConfigMap"]
    for name, text in config["data"].items():
        Path(name).write_text(text)
    assert load_settings().get_workflow("trade").reply_schema == {"type": "object"}


def test_optional_resources_can_be_disabled():
    overrides = ",".join(f"{part}.enabled=false" for part in ("podMonitor", "prometheusRule", "dashboards", "ui"))
    assert {kind: len(items) for kind, items in render_chart("--set", overrides).items()} == {
        "ConfigMap": 1,
        "Deployment": 1,
    }

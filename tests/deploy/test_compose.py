"""Run the services of `docker-compose config` as local processes, without a container engine."""

import json
import os
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml

from tests.support import find_free_port, require_program, wait_until
from tests.support.otlp import JSON_HEADERS, build_chat_span, build_trace_request
from tests.support.servers import ProcessManager

ROOT = Path(__file__).parents[2]
SECRETS = {
    "LLMGUARD_POSTGRES_PASSWORD": "p@ss/word#1",
    "LLMGUARD_GRAFANA_PASSWORD": "grafana-secret",
    "LLMGUARD_TOKEN": "sidecar-secret",
    "LLMGUARD_UI_TOKENS": "reviewer:0123456789abcdef",
}
PORTS = {"ingest": 4318, "sidecar": 8787, "ui": 8788, "demo-provider": 8000, "prometheus": 9090, "alertmanager": 9093}


def run_compose_config(**environment):
    files = ["--file", ROOT / "deploy/compose.yaml", "--env-file", ROOT / "deploy/.env.example"]
    command = [require_program("docker-compose"), *files, "--profile", "demo", "config", "--format", "json"]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)


@pytest.fixture
def services():
    result = run_compose_config(**SECRETS)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    result = run_compose_config(**{name: value for name, value in SECRETS.items() if name != missing})
    assert result.returncode != 0
    assert missing in result.stderr


def test_ports_bind_to_loopback_and_mounted_files_exist(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    mounts = [
        volume for service in services.values() for volume in service.get("volumes", ()) if volume["type"] == "bind"
    ]
    assert all(Path(mount["source"]).exists() and mount["read_only"] for mount in mounts)


def test_grafana_provisions_dashboards_and_data_source(services):
    mounts = {volume["target"]: Path(volume["source"]) for volume in services["grafana"]["volumes"]}
    provisioning = mounts["/etc/grafana/provisioning"]
    directory = yaml.safe_load((provisioning / "dashboards/llmguard.yml").read_text())["providers"][0]["options"][
        "path"
    ]
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[directory] / home.relative_to(directory)).is_file()
    [source] = yaml.safe_load((provisioning / "datasources/llmguard.yml").read_text())["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"


def test_image_copies_only_context_files_and_runs_as_non_root():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    copied = {name for line in re.findall(r"^COPY (?!--from)(.+) \S+$", dockerfile, re.M) for name in line.split()}
    assert copied == set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied)
    assert int(re.findall(r"^USER (.+)$", dockerfile, re.M)[-1]) > 0


class Stack:
    """Gives each service a directory for its mounts, and a free loopback port for each port of its container."""

    def __init__(self, services, processes, store_url):
        self._services, self._processes, self._store_url = services, processes, store_url
        self._ports = {}

    def get_port(self, service, container_port):
        return self._ports.setdefault((service, int(container_port)), find_free_port())

    def start_llmguard(self, name):
        service, mounts = self._services[name], self._mount_volumes(name)
        arguments = [self._rewrite_for_host(part, name, mounts) for part in service["command"]]
        arguments += ["--admin-host", "127.0.0.1"] * ("--admin-port" in arguments)
        environment = {
            key: self._rewrite_for_host(value, name, mounts) for key, value in service.get("environment", {}).items()
        }
        if "LLMGUARD_STORE" in environment:
            environment["LLMGUARD_STORE"] = self._store_url
        return self._processes.start_llmguard(
            *arguments, port=self.get_port(name, PORTS.get(name, 9464)), **environment
        )

    def start_program(self, name, program):
        mounts, port = self._mount_volumes(name), self.get_port(name, PORTS[name])
        if name == "prometheus":
            self._resolve_targets(mounts["/etc/prometheus/prometheus.yml"])
        arguments = [self._rewrite_for_host(part, name, mounts) for part in self._services[name]["command"]]
        return self._processes.start(
            [require_program(program), *arguments, f"--web.listen-address=127.0.0.1:{port}"], port
        )

    def _mount_volumes(self, name):
        mounts = {}
        for volume in self._services[name].get("volumes", ()):
            mounts[volume["target"]] = host_path = Path(name + volume["target"]).absolute()
            host_path.parent.mkdir(parents=True, exist_ok=True)
            if volume["type"] == "bind":
                (shutil.copytree if Path(volume["source"]).is_dir() else shutil.copy)(volume["source"], host_path)
        return mounts

    def _rewrite_for_host(self, text, name, mounts):
        if text.isdigit():
            return str(self.get_port(name, text))
        flag, equals, path = text.rpartition("=")
        if path in mounts:
            return f"{flag}{equals}{mounts[path]}"
        return self._rewrite_addresses(text).replace("0.0.0.0", "127.0.0.1")

    def _rewrite_addresses(self, text):
        names = "|".join(self._services)
        return re.sub(rf"\b({names}):(\d+)", lambda match: f"127.0.0.1:{self.get_port(*match.groups())}", text)

    def _resolve_targets(self, path):
        config = yaml.safe_load(path.read_text())
        config["global"]["scrape_interval"] = "3s"
        for job in config["scrape_configs"]:
            [discovery] = job.pop("dns_sd_configs")
            job["static_configs"] = [{"targets": [f"{name}:{discovery['port']}" for name in discovery["names"]]}]
        path.write_text(self._rewrite_addresses(yaml.safe_dump(config)))


def test_demo_traffic_reaches_prometheus(services, postgres_url):
    with closing(ProcessManager()) as processes:
        stack = Stack(services, processes, postgres_url)
        _, sidecar, worker, ui = (stack.start_llmguard(name) for name in ("demo-provider", "sidecar", "worker", "ui"))
        ingest = stack.start_llmguard("ingest")
        prometheus = stack.start_program("prometheus", "prometheus")
        stack.start_program("alertmanager", "prometheus-alertmanager").wait_until_ready("/-/ready")
        for process in (sidecar, ingest, worker, ui):
            process.wait_until_ready()
        headers = JSON_HEADERS | {"Authorization": f"Bearer {SECRETS['LLMGUARD_TOKEN']}"}
        assert ingest.send("POST", "/v1/traces", build_trace_request(build_chat_span()), headers).status == 200
        stack.start_llmguard("demo-traffic")
        prometheus.wait_until_ready("/-/ready")

        def query_prometheus(path):
            return prometheus.send("GET", f"/api/v1/{path}").json["data"]

        for query in (
            'llmguard_calls_total{job="llmguard-sidecar", status="ok"} > 0',
            'llmguard_calls_total{job="llmguard-ingest", workflow="shop"} > 0',
            'llmguard_field_feedback_total{job="llmguard-sidecar"} > 0',
            'llmguard_risk_score_count{job="llmguard-worker"} > 0',
        ):
            wait_until(lambda query=query: query_prometheus(f"query?query={quote(query)}")["result"], 180)
        rule_files = {Path(group["file"]).name for group in query_prometheus("rules")["groups"]}
        assert rule_files == {path.name for path in ROOT.glob("exporters/prometheus/rules/*.yml")}
        [alertmanager] = query_prometheus("alertmanagers")["activeAlertmanagers"]
        assert f":{stack.get_port('alertmanager', 9093)}/" in alertmanager["url"]
        assert ui.send("GET", "/calls", headers={"Authorization": "Bearer 0123456789abcdef"}).status == 200
        assert [process.get_metric_value("llmguard_internal_errors_total") for process in (sidecar, worker)] == [0, 0]

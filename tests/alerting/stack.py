"""Run Prometheus and Alertmanager on loopback with the shipped rules and routes, with minutes scaled to seconds."""

import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import yaml

from tests.alerting.traffic import ROOT
from tests.support import find_free_port, require_program, wait_until

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_client = httpx.Client(timeout=30, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def scale_rule_intervals(text, minute_ms=1000):
    """Scale each duration so that a minute lasts `minute_ms`. Series names such as `rate:5m` are unchanged."""

    def scale_duration(match):
        seconds = sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)([hms])", match[2]))
        return f"{match[1]}{round(seconds * minute_ms / 60)}ms"

    return re.sub(r"(\[|offset\s+|(?:interval|for|wait): )((?:\d+[hms])+)\b", scale_duration, text)


@contextmanager
def run_server(program, config, *options):
    address = f"127.0.0.1:{find_free_port()}"
    Path(f"{program}.yml").write_text(yaml.safe_dump(config))
    command = [require_program(program), f"--config.file={program}.yml", f"--web.listen-address={address}", *options]
    with open(f"{program}.log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            wait_until(lambda: is_ready(address))
            yield address
        finally:
            process.kill()


def is_ready(address):
    try:
        return _client.get(f"http://{address}/-/ready").is_success
    except httpx.TransportError:
        return False


def run_alertmanager(**receivers):
    config = yaml.safe_load(scale_rule_intervals((ROOT / "exporters/alertmanager/alertmanager.yml").read_text()))
    for receiver in config["receivers"]:
        receiver["webhook_configs"] = [{"url": receivers[receiver["name"]]}]
    return run_server("prometheus-alertmanager", config, "--storage.path=alertmanager", "--cluster.listen-address=")


def run_prometheus(target, alertmanagers=(), minute_ms=1000, scrape_ms=500):
    Path("rules").mkdir()
    for path in (ROOT / "exporters/prometheus/rules").glob("*.yml"):
        Path("rules", path.name).write_text(scale_rule_intervals(path.read_text(), minute_ms))
    config = {
        "global": {"scrape_interval": f"{scrape_ms}ms"},
        "rule_files": ["rules/*.yml"],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": list(alertmanagers)}]}]},
        "scrape_configs": [{"job_name": "llmguard-app", "static_configs": [{"targets": [target]}]}],
    }
    return run_server("prometheus", config, "--storage.tsdb.path=prometheus")


def query_prometheus(address, expression, **options):
    reply = _client.post(f"http://{address}/api/v1/query", data={"query": expression, **options}).json()
    assert reply["status"] == "success", (expression, reply)
    return reply["data"]["result"]

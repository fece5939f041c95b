"""Helpers that tests share."""

import os
import shutil
import socket
import time
from glob import glob

import pytest
from prometheus_client import REGISTRY

from llmguard.runtime import get_default_monitor

INSTALL_COMMANDS = {
    "promtool": "apt-get install prometheus",
    "prometheus": "apt-get install prometheus",
    "prometheus-alertmanager": "apt-get install prometheus-alertmanager",
    "prometheus-pushgateway": "apt-get install prometheus-pushgateway",
    "initdb": "apt-get install postgresql",
    "chromium": "apt-get install chromium",
    "curl": "apt-get install curl",
    "node": "apt-get install nodejs",
    "helm": "micromamba install -c conda-forge kubernetes-helm",
    "docker-compose": "micromamba install -c conda-forge docker-compose",
    "actionlint": "micromamba install -c conda-forge actionlint",
}


def require_program(program):
    """Return the path of `program`, or skip the test if it is not installed."""
    directories = [os.environ["PATH"], *glob("/usr/lib/postgresql/*/bin")]
    path = shutil.which(program, path=os.pathsep.join(directories))
    if path is None:
        pytest.skip(f"{program} is not on PATH: {INSTALL_COMMANDS.get(program, 'install it')}")
    return path


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=60):
    """Poll `condition` and return its first truthy value. An OSError, as from a starting server, counts as false."""
    deadline, last = time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        try:
            if last := condition():
                return last
        except OSError as error:
            last = error
        time.sleep(0.05)
    raise AssertionError(f"condition was not met within {timeout} s; last result: {last!r}")


def get_settings():
    """Return the default Monitor's settings, which include what `llmguard.configure` has set."""
    return get_default_monitor().settings


def get_telemetry():
    """Return the default Monitor's telemetry, whose metrics are on prometheus-client's default registry."""
    return get_default_monitor().telemetry


def get_metric_value(name, **labels):
    """Return the sum of the default registry's samples that have `name` and `labels`."""
    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def create_completion(client, text="Hello?", **options):
    options.setdefault("messages", [{"role": "user", "content": text}])
    return client.chat.completions.create(**{"model": "gpt-4o-mini", **options})


def get_check_outcomes(call):
    return {check.name: check.outcome for check in call.checks}

"""Add a process's counts to its host's running totals on a Pushgateway.

A Pushgateway replaces a group on each push and never expires one. A group per process would therefore accumulate
without bound, and a fixed group would hide a run whose counts equal those of the previous run. So each push reads the
host's group, adds the counts since the process's last push, and writes the group back.
"""

import json
import os
import socket
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError

import prometheus_client as client
from prometheus_client import core, parser
from prometheus_client.utils import floatToGoString

from llmguard.telemetry import catalog

JOB = "llmguard"
GROUP_TTL_SECONDS = 3600  # A group is deleted by the first push that finds it idle for this long.
MAX_GROUP_AGE_SECONDS = 86400  # A host then starts a new group, which drops the series that are no longer in use.
_REQUEST_TIMEOUT_SECONDS = 2
_LOCK_TIMEOUT_SECONDS = 5
_GROUP_LABELS = ("instance", "group_created")
_SAMPLE_SUFFIXES = {"counter": ("",), "gauge": ("",), "histogram": ("_bucket", "_count", "_sum")}
_METRICS_BY_SAMPLE_NAME = {
    metric.name + suffix: metric for metric in catalog.METRICS for suffix in _SAMPLE_SUFFIXES[metric.kind]
}

SampleValues = dict[tuple[str, tuple[tuple[str, str], ...]], float]  # By sample name and sorted labels.


class _Group(NamedTuple):
    instance: str
    created: str = ""  # Seconds since the epoch. It makes a re-created group a new series, which counts from 0.

    @property
    def grouping_key(self) -> dict[str, str]:
        return {name: value for name, value in zip(_GROUP_LABELS, self, strict=True) if value}


class PushgatewayClient:
    """Pushes the catalog's metrics from the registry that `get_registry` returns."""

    def __init__(self, get_registry: Callable[[], client.CollectorRegistry]) -> None:
        self._get_registry = get_registry
        self._pushed: SampleValues = {}

    def push_metrics(self, gateway: str, multiprocess_directory: Path | None) -> None:
        """Raise OSError or ValueError on failure. The next push then includes the counts of this one."""
        url = (gateway if "://" in gateway else f"http://{gateway}").rstrip("/")
        hostname = socket.gethostname()
        with _acquire_host_lock():
            current = _collect_values(self._get_registry())
            lines = _fetch_job_lines(url)
            if lines is None:
                _put_group(url, _Group(hostname), current)
                return
            now, push_times = time.time(), _parse_push_times(lines)
            group = _select_group(hostname, list(push_times), now)
            pushed = self._pushed if multiprocess_directory is None else _load_pushed(multiprocess_directory)
            _put_group(url, group, _add_increases(_parse_totals(lines, group), current, pushed))
            self._pushed = current
            if multiprocess_directory is not None:
                _save_pushed(multiprocess_directory, current)
        expired = [other for other, pushed_at in push_times.items() if now - pushed_at > GROUP_TTL_SECONDS]
        _delete_groups(url, [other for other in expired if other != group])


def _select_group(hostname: str, groups: list[_Group], now: float) -> _Group:
    own_groups = [group for group in groups if group.instance == hostname and group.created]
    usable = [group for group in own_groups if now - float(group.created) < MAX_GROUP_AGE_SECONDS]
    return max(usable, default=_Group(hostname, f"{now:.3f}"))


def _add_increases(totals: SampleValues, current: SampleValues, pushed: SampleValues) -> SampleValues:
    """Return `totals` plus each count's increase from `pushed` to `current`, and the gauges of `current` only."""
    result = {key: value for key, value in totals.items() if _METRICS_BY_SAMPLE_NAME[key[0]].kind != "gauge"}
    for key, value in current.items():
        is_gauge = _METRICS_BY_SAMPLE_NAME[key[0]].kind == "gauge"
        result[key] = value if is_gauge else result.get(key, 0) + max(value - pushed.get(key, 0), 0)
    return result


def _collect_values(registry: client.CollectorRegistry) -> SampleValues:
    return _index_samples([sample for family in registry.collect() for sample in family.samples])


def _index_samples(samples: list[core.Sample]) -> SampleValues:
    values: SampleValues = {}
    for sample in samples:
        if sample.name in _METRICS_BY_SAMPLE_NAME:
            labels = {
                name: value for name, value in sample.labels.items() if value and name not in ("job", *_GROUP_LABELS)
            }
            if "le" in labels:
                labels["le"] = floatToGoString(labels["le"])  # type: ignore[no-untyped-call]  # Go writes 1.0 as 1.
            values[sample.name, tuple(sorted(labels.items()))] = sample.value
    return values


def _fetch_job_lines(url: str) -> list[str] | None:
    """Return the exposition lines of `JOB`, or None from a server that accepts pushes but is not a Pushgateway."""
    try:
        with urllib.request.urlopen(f"{url}/metrics", timeout=_REQUEST_TIMEOUT_SECONDS) as response:
            text = response.read().decode()
    except HTTPError as error:
        error.close()
        if error.code in (401, 403, 404, 405, 501):
            return None
        raise
    return [line for line in text.split("\n") if f'job="{JOB}"' in line] if "pushgateway_build_info" in text else None


def _parse_samples(lines: list[str]) -> list[core.Sample]:
    families = parser.text_string_to_metric_families("\n".join(lines))
    return [sample for family in families for sample in family.samples if sample.labels.get("job") == JOB]


def _get_group(sample: core.Sample) -> _Group:
    return _Group(*(sample.labels.get(name, "") for name in _GROUP_LABELS))


def _parse_push_times(lines: list[str]) -> dict[_Group, float]:
    samples = _parse_samples([line for line in lines if line.startswith("push_time_seconds{")])
    # A group with any other grouping label was not pushed by llmguard.
    return {_get_group(sample): sample.value for sample in samples if set(sample.labels) <= {"job", *_GROUP_LABELS}}


def _parse_totals(lines: list[str], group: _Group) -> SampleValues:
    samples = _parse_samples([line for line in lines if f'"{group.created}"' in line])
    return _index_samples([sample for sample in samples if _get_group(sample) == group])


class _FixedCollector:
    def __init__(self, values: SampleValues) -> None:
        self._values = values

    def collect(self) -> Iterator[core.Metric]:
        samples: dict[catalog.Metric, list[core.Sample]] = defaultdict(list)
        for (name, labels), value in self._values.items():
            samples[_METRICS_BY_SAMPLE_NAME[name]].append(core.Sample(name, dict(labels), value))
        for metric, metric_samples in samples.items():
            family = core.Metric(metric.name.removesuffix("_total"), metric.help, metric.kind)
            family.samples = metric_samples
            yield family


def _put_group(url: str, group: _Group, values: SampleValues) -> None:
    registry = client.CollectorRegistry()
    registry.register(_FixedCollector(values))
    client.push_to_gateway(url, JOB, registry, group.grouping_key, _REQUEST_TIMEOUT_SECONDS)


def _delete_groups(url: str, groups: list[_Group]) -> None:
    """Stop after one request timeout in total, or at an error. A later push deletes the remaining groups."""
    deadline = time.monotonic() + _REQUEST_TIMEOUT_SECONDS
    with suppress(OSError):
        for group in groups:
            if time.monotonic() < deadline:
                client.delete_from_gateway(url, JOB, group.grouping_key, _REQUEST_TIMEOUT_SECONDS)


# In multiprocess mode every process collects the totals of all processes, so they share the last pushed values.
_PUSHED_FILE_NAME = "llmguard_pushed.json"


def _save_pushed(directory: Path, values: SampleValues) -> None:
    state = {"files": [path.name for path in directory.glob("counter_*.db")], "values": list(values.items())}
    temporary_path = directory / f"{_PUSHED_FILE_NAME}.tmp"
    temporary_path.write_text(json.dumps(state))
    temporary_path.replace(directory / _PUSHED_FILE_NAME)


def _load_pushed(directory: Path) -> SampleValues:
    try:
        state = json.loads((directory / _PUSHED_FILE_NAME).read_text())
    except FileNotFoundError:
        return {}
    if not all((directory / name).exists() for name in state["files"]):
        return {}  # The counter files were deleted, so the totals have restarted from 0.
    return {(name, tuple(map(tuple, labels))): value for (name, labels), value in state["values"]}


@contextmanager
def _acquire_host_lock() -> Iterator[None]:
    """Serialize the pushes of this user's processes. Without flock or a writable temporary directory, do nothing."""
    descriptor = None
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            path = Path(tempfile.gettempdir(), f"llmguard-push-{os.getuid()}.lock")
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    if descriptor is None:
        yield
        return
    try:
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise TimeoutError(f"{path} is still locked after {_LOCK_TIMEOUT_SECONDS} seconds")
            time.sleep(0.01)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not release it if a fork has copied the descriptor.
        os.close(descriptor)

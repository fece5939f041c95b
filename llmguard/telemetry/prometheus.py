"""Keep the catalog's metrics in a prometheus-client registry, and serve or push that registry."""

import math
import os
import socket
import threading
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any
from wsgiref.simple_server import WSGIRequestHandler

import prometheus_client as client
from prometheus_client import core, multiprocess
from prometheus_client.exposition import ThreadingWSGIServer

from llmguard.errors import SettingsError
from llmguard.records import Labels
from llmguard.telemetry import catalog
from llmguard.telemetry.catalog import Metric
from llmguard.telemetry.metrics import MetricBatch

if TYPE_CHECKING:
    from llmguard.telemetry.pushgateway import PushgatewayClient

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
MULTIPROCESS_HINT = f"with several processes, set {_DIRECTORY_VARIABLE} to an empty directory before they start"

SeriesKey = tuple[Any, ...]  # (metric, *label values)


class PrometheusMetrics:
    """Creates each series on first use. Only the default registry takes part in multiprocess mode.

    `warn_once(key, message)` reports a multiprocess directory that cannot be used.
    """

    def __init__(self, registry: client.CollectorRegistry, warn_once: Callable[[str, str], None]) -> None:
        self.registry = registry
        self.before_scrape: Callable[[], None] | None = None  # Publishes the updates that are waiting for their batch.
        self._warn_once = warn_once
        self._is_registered = False
        self._families: dict[Metric, Any] = {}
        self._series: dict[SeriesKey, Any] = {}
        self._lock = threading.RLock()
        self._servers: dict[tuple[str, int], ThreadingWSGIServer] = {}
        self._is_served_by_parent = False
        self._pushgateway_client: PushgatewayClient | None = None

    @property
    def is_multiprocess(self) -> bool:
        return self._multiprocess_directory is not None

    @property
    def is_unreachable(self) -> bool:
        """Whether `/metrics` is served by a parent process that cannot see this process's series."""
        return self._is_served_by_parent and not self._servers and not self.is_multiprocess

    def increment(self, key: SeriesKey, amount: float) -> None:
        self._update_series(key, "inc", [amount])

    def set_gauge(self, key: SeriesKey, value: float) -> None:
        self._update_series(key, "set", [value])

    def publish(self, batch: MetricBatch) -> None:
        for key, amount in batch.counts.items():
            self.increment(key, amount)
        for key, values in batch.samples.items():
            self._update_series(key, "observe", values)

    def replace_gauges(self, metrics: Collection[Metric], values: Mapping[SeriesKey, float]) -> None:
        """Set `values`, and set every other existing series of `metrics` to NaN, on which no alert fires."""
        existing = {key: math.nan for key in self._list_gauge_keys() if key[0] in metrics} if metrics else {}
        for key, value in {**existing, **values}.items():
            self.set_gauge(key, value)

    def create_health_series(self) -> None:
        """Expose llmguard's own health metrics at 0, so that their first increase is visible to `rate()`."""
        for key in ((catalog.DROPPED, "queue_full"), (catalog.INTERNAL_ERRORS, "pipeline"), (catalog.QUEUE_DEPTH,)):
            self._update_series(key, "inc", [])
        if self.registry is client.REGISTRY and _get_directory_variable() and not self.is_multiprocess:
            self.increment((catalog.INTERNAL_ERRORS, "multiprocess"), 1)

    def describe(self) -> list[core.Metric]:
        """With `collect`, the interface of a collector. It serves all metrics, except in multiprocess mode."""
        return [_FAMILY_TYPES[metric.kind](metric.name, metric.help) for metric in catalog.METRICS]

    def collect(self) -> list[core.Metric]:
        if before_scrape := self.before_scrape:
            before_scrape()
        return [family.build_samples() for family in list(self._families.values())]

    def render(self) -> bytes:
        return client.generate_latest(self._get_exposed_registry())

    def push(self, gateway: str) -> None:
        """Add the counts since the last push to a Pushgateway. Raise OSError or ValueError on failure."""
        from llmguard.telemetry.pushgateway import PushgatewayClient  # Few applications need its imports.

        with self._lock:
            if self._pushgateway_client is None:
                self._pushgateway_client = PushgatewayClient(self._get_exposed_registry)
            pushgateway_client = self._pushgateway_client
        pushgateway_client.push_metrics(gateway, self._get_readable_directory())

    def start_server(self, host: str, port: int) -> int:
        """Serve `/metrics` from a daemon thread, unless `host` and `port` are already served. Return the bound port."""
        if (host, port) in self._servers:
            return port

        class Server(ThreadingWSGIServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
            allow_reuse_port = self.is_multiprocess  # Every process then serves the same totals.

        try:
            server = Server((host, port), _SilentRequestHandler)
        except OSError as error:
            message = f"cannot serve metrics on {host}:{port}: {error.strerror}; {MULTIPROCESS_HINT}"
            raise SettingsError(message) from None
        server.set_app(lambda *request: client.make_wsgi_app(self._get_exposed_registry())(*request))
        self._warn_if_variable_is_late()
        self.create_health_series()
        threading.Thread(target=server.serve_forever, name="llmguard-metrics", daemon=True).start()
        self._servers[host, server.server_port] = server
        return server.server_port

    def stop_servers(self) -> None:
        while self._servers:
            _, server = self._servers.popitem()
            server.shutdown()
            server.server_close()

    def clear(self) -> None:
        """Remove every series from the registry."""
        with self._lock:
            for collector in [self] if self._is_registered else self._families.values():
                self.registry.unregister(collector)
            self._is_registered = False
            self._families.clear()
            self._series.clear()
            self._pushgateway_client = None

    def reinit_after_fork(self) -> None:
        """Start the child's counts from 0, since the parent exposes and pushes its own."""
        self._lock = threading.RLock()
        self._series = {}
        self._pushgateway_client = None
        for family in self._families.values():
            if isinstance(family, _InProcessFamily):
                family.clear_series()
        while self._servers:
            self._servers.popitem()[1].socket.close()
            self._is_served_by_parent = True

    @cached_property
    def _multiprocess_directory(self) -> Path | None:
        """The directory of multiprocess mode, created if it is missing. None if that mode is off or unusable."""
        if self.registry is not client.REGISTRY or not _get_directory_variable():
            return None
        if not _is_client_multiprocess():
            self._warn_if_variable_is_late()
            return None
        directory = Path(_get_directory_variable()).absolute()
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
        if directory.is_dir() and os.access(directory, os.W_OK):
            return directory
        self._warn_of_directory("is not a writable directory")
        return None

    def _warn_if_variable_is_late(self) -> None:
        if self.registry is client.REGISTRY and _get_directory_variable() and not _is_client_multiprocess():
            self._warn_of_directory("was set after prometheus_client was imported")

    def _warn_of_directory(self, problem: str) -> None:
        message = f"{_DIRECTORY_VARIABLE} {problem}, so /metrics lacks other processes' counts; {MULTIPROCESS_HINT}"
        self._warn_once("multiprocess directory", message)

    def _get_readable_directory(self) -> Path | None:
        directory = self._multiprocess_directory
        if directory is None or directory.is_dir():
            return directory
        self._warn_of_directory("has been deleted")
        return None

    def _get_exposed_registry(self) -> client.CollectorRegistry:
        directory = self._get_readable_directory()
        if directory is None:
            return self.registry
        merged = client.CollectorRegistry()
        multiprocess.MultiProcessCollector(merged, str(directory))  # type: ignore[no-untyped-call]
        return merged

    def _list_gauge_keys(self) -> list[SeriesKey]:
        """In multiprocess mode this includes the gauges that exited processes have left in the directory."""
        directory = self._get_readable_directory()
        if directory is None:
            return [key for key in list(self._series) if key[0].kind == "gauge"]
        paths = [str(path) for path in directory.glob("gauge_mostrecent_*.db")]
        families = multiprocess.MultiProcessCollector.merge(paths)  # type: ignore[no-untyped-call]
        samples = {family.name: family.samples for family in families}
        return [
            (metric, *(sample.labels[name] for name in metric.labels))
            for metric in catalog.METRICS
            for sample in samples.get(metric.name, ())
        ]

    def _update_series(self, key: SeriesKey, method_name: str, values: list[float]) -> None:
        try:
            series = self._series.get(key)
            if series is None:
                with self._lock:
                    series = self._series[key] = self._create_series(*key)
            update = getattr(series, method_name)
            for value in values:
                update(value)
        except OSError as error:  # Only multiprocess mode writes files.
            self._warn_of_directory(f"cannot be written ({error.strerror})")

    def _create_series(self, metric: Metric, *values: Any) -> Any:
        family = self._families.get(metric) or self._families.setdefault(metric, self._create_family(metric))
        if values and isinstance(values[0], Labels):
            values = (values[0].workflow, values[0].model, values[0].prompt_template, *values[1:])
        if metric.kind == "counter":
            for outcome in metric.outcomes:
                family.labels(*values[:-1], outcome)
        if metric is catalog.CALLS:
            # Without a 0 in between, one leak before a restart and one after it would look like no increase.
            self._create_series(catalog.LEAKS, *values[:-1], "confirmed")
        return family.labels(*values) if values or isinstance(family, _InProcessFamily) else family

    def _create_family(self, metric: Metric) -> Any:
        if not self.is_multiprocess:
            if not self._is_registered:
                self.registry.register(self)
                self._is_registered = True
            return _InProcessFamily(metric)
        if metric.kind == "histogram":
            return client.Histogram(metric.name, metric.help, metric.all_labels, buckets=metric.buckets)
        if metric.kind == "gauge":
            return client.Gauge(metric.name, metric.help, metric.all_labels, multiprocess_mode="mostrecent")
        return client.Counter(metric.name, metric.help, metric.all_labels)


def _get_directory_variable() -> str:
    return os.environ.get(_DIRECTORY_VARIABLE) or os.environ.get(_DIRECTORY_VARIABLE.lower(), "")


def _is_client_multiprocess() -> bool:
    """prometheus-client reads the variable once, when it is imported."""
    return client.values.ValueClass is not client.values.MutexValue


class _InProcessSeries:
    def __init__(self, buckets: tuple[float, ...]) -> None:
        self.value = 0.0  # For a histogram, the sum of the observations.
        self.bucket_counts = [0] * (len(buckets) + 1)
        self._buckets = buckets
        self._lock = threading.Lock()

    def inc(self, amount: float) -> None:
        with self._lock:
            self.value += amount

    def set(self, value: float) -> None:
        self.value = float(value)

    def observe(self, value: float) -> None:
        with self._lock:
            self.value += value
            self.bucket_counts[bisect_left(self._buckets, value)] += 1


class _InProcessFamily:
    """The series of one metric outside multiprocess mode.

    Under PROMETHEUS_MULTIPROC_DIR, prometheus-client's own metric classes write to shared files whatever their
    registry is, which would add one Monitor's counts to another's, and they raise if that directory is unusable.
    """

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._series: dict[tuple[str, ...], _InProcessSeries] = {}

    def labels(self, *values: str) -> _InProcessSeries:
        return self._series.setdefault(values, _InProcessSeries(self._metric.buckets))

    def clear_series(self) -> None:
        self._series = {}

    def build_samples(self) -> Any:
        metric = self._metric
        family: Any = _FAMILY_TYPES[metric.kind](metric.name, metric.help, labels=metric.all_labels)
        bounds = [*map(str, metric.buckets), "+Inf"]
        for values, series in list(self._series.items()):
            if metric.kind == "histogram":
                family.add_metric(
                    values, list(zip(bounds, accumulate(series.bucket_counts), strict=True)), series.value
                )
            else:
                family.add_metric(values, series.value)
        return family


_FAMILY_TYPES: dict[str, Any] = {
    "counter": core.CounterMetricFamily,
    "gauge": core.GaugeMetricFamily,
    "histogram": core.HistogramMetricFamily,
}


class _SilentRequestHandler(WSGIRequestHandler):
    def log_message(self, *_: object) -> None:
        pass

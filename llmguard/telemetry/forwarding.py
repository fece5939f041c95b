"""Telemetry as messages: the background process reports through an application, whose `/metrics` is the one scraped."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, assert_never

from msgspec import Struct

from llmguard.records import Call, Labels, Score
from llmguard.telemetry import catalog
from llmguard.telemetry.catalog import Metric
from llmguard.telemetry.core import Telemetry
from llmguard.telemetry.metrics import MetricBatch
from llmguard.telemetry.prometheus import PrometheusMetrics, SeriesKey

_METRICS_BY_NAME = {metric.name: metric for metric in catalog.METRICS}


class MetricsPublished(Struct, frozen=True, tag=True):
    batch: MetricBatch


class GaugesSet(Struct, frozen=True, tag=True):
    replaced_names: list[str]  # The other series of these metrics become NaN.
    values: list[tuple[list[Any], float]]  # By encoded key.


class EventLogged(Struct, frozen=True, tag=True):
    event: str
    level: str
    fields: dict[str, Any]


class WarningLogged(Struct, frozen=True, tag=True):
    key: str
    message: str


class CallScored(Struct, frozen=True, tag=True):
    call: Call
    score: Score


TelemetryEvent = MetricsPublished | GaugesSet | EventLogged | WarningLogged | CallScored


def encode_batch(batch: MetricBatch) -> Any:
    return [[(_encode_key(key), value) for key, value in table.items()] for table in (batch.counts, batch.samples)]


def decode_batch(tables: Any) -> MetricBatch:
    batch = MetricBatch()
    batch.counts, batch.samples = ({_decode_key(key): value for key, value in table} for table in tables)
    return batch


def _encode_key(key: SeriesKey) -> list[Any]:
    return [key[0].name, *key[1:]]


def _decode_key(key: list[Any]) -> SeriesKey:
    if len(key) > 1 and isinstance(key[1], list):
        return _METRICS_BY_NAME[key[0]], Labels(*key[1]), *key[2:]
    return _METRICS_BY_NAME[key[0]], *key[1:]


def apply_event(telemetry: Telemetry, event: TelemetryEvent) -> None:
    match event:
        case MetricsPublished():
            telemetry.metrics.publish(event.batch)
        case GaugesSet():
            metrics = [_METRICS_BY_NAME[name] for name in event.replaced_names]
            telemetry.metrics.replace_gauges(metrics, {_decode_key(key): value for key, value in event.values})
        case EventLogged():
            telemetry.log_event(event.event, event.level, **event.fields)
        case WarningLogged():
            telemetry.warn_once(event.key, event.message)
        case CallScored():
            telemetry.write_score_span(event.call, event.score)
        case _:
            assert_never(event)


class ForwardingTelemetry(Telemetry):
    """Passes everything to `send_event`, for another Telemetry's `apply_event`."""

    def __init__(self, send_event: Callable[[TelemetryEvent], None]) -> None:
        super().__init__()
        self.metrics = _ForwardingMetrics(self.metrics, send_event)
        self._send_event = send_event

    def log_event(self, event: str, level: str = "info", **fields: Any) -> None:
        # MessagePack has no form for numpy's subclass of float.
        fields = {name: float(value) if isinstance(value, float) else value for name, value in fields.items()}
        self._send_event(EventLogged(event, level, fields))

    def warn_once(self, key: str, message: str) -> None:
        self._send_event(WarningLogged(key, message))

    def write_score_span(self, call: Call, score: Score) -> None:
        self._send_event(CallScored(call, score))


class _ForwardingMetrics(PrometheusMetrics):
    def __init__(self, replaced: PrometheusMetrics, send_event: Callable[[TelemetryEvent], None]) -> None:
        super().__init__(replaced.registry, replaced._warn_once)
        self._send_event = send_event

    def increment(self, key: SeriesKey, amount: float) -> None:
        batch = MetricBatch()
        batch.add(*key, amount=amount)
        self.publish(batch)

    def publish(self, batch: MetricBatch) -> None:
        if batch.counts or batch.samples:
            self._send_event(MetricsPublished(batch))

    def set_gauge(self, key: SeriesKey, value: float) -> None:
        self.replace_gauges((), {key: value})

    def replace_gauges(self, metrics: Collection[Metric], values: Mapping[SeriesKey, float]) -> None:
        encoded_values = [(_encode_key(key), float(value)) for key, value in values.items()]
        self._send_event(GaugesSet([metric.name for metric in metrics], encoded_values))

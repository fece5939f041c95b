"""`Telemetry`: the metrics and the log of one Monitor, and the reporting of llmguard's own errors.

Log events are written through the application's structlog configuration, or as JSON lines if it has none.
"""

import contextvars
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, NamedTuple, TextIO

import msgspec
from prometheus_client import CollectorRegistry

from llmguard._utils.batch_queue import BatchQueue
from llmguard._utils.imports import get_loaded_module
from llmguard.errors import LLMGuardError
from llmguard.records import Call, Clock, Score
from llmguard.telemetry import catalog
from llmguard.telemetry.catalog import Metric
from llmguard.telemetry.metrics import LabelLimiter, MetricBatch, RunFailureTracker
from llmguard.telemetry.prometheus import PrometheusMetrics
from llmguard.telemetry.spans import SpanWriter

MAX_QUEUED_EVENTS = 20_000

_encoder = msgspec.json.Encoder(enc_hook=repr)

_MAX_WARNING_KEYS = 1000


class LogEvent(NamedTuple):
    level: str
    fields: dict[str, Any]
    timestamp: float
    context: contextvars.Context | None = None  # Supplies the variables that the application bound with structlog.


class EventLog:
    """Writes on its own thread, so that a blocked pipe delays nothing else.

    With a `stream`, events are always written to it as JSON lines. Otherwise the fallback is `sys.stderr`.
    """

    def __init__(self, metrics: PrometheusMetrics, stream: TextIO | None = None) -> None:
        self._metrics = metrics
        self._stream = stream
        self._queue = self._create_queue()

    def emit(self, events: Sequence[LogEvent]) -> None:
        if not self._queue.put(events, len(events), MAX_QUEUED_EVENTS, MAX_QUEUED_EVENTS):
            self._record_dropped("log_blocked", len(events))

    def start(self) -> None:
        self._queue.start()

    def flush(self, deadline: float) -> bool:
        return self._queue.flush(deadline)

    def stop(self) -> None:
        """Stop the thread. The next event starts a new one."""
        queue, self._queue = self._queue, self._create_queue()
        queue.close()

    def reinit_after_fork(self) -> None:
        self._queue = self._create_queue()

    def _create_queue(self) -> BatchQueue[Sequence[LogEvent]]:
        return BatchQueue("log", self._write)

    def _write(self, batches: list[Sequence[LogEvent]]) -> None:
        events = [event for batch in batches for event in batch]
        try:
            # An application that never imported structlog has not configured it, so the import is avoided.
            structlog = get_loaded_module("structlog")
            if self._stream is None and structlog is not None and structlog.is_configured():
                self._write_to_structlog(structlog.get_logger("llmguard"), events)
            else:
                stream = self._stream or sys.stderr
                stream.write(_encoder.encode_lines([_build_line(event, structlog) for event in events]).decode())
                stream.flush()
        except Exception:  # A failure of the log cannot be logged.
            self._record_dropped("log_failed", len(events))

    def _write_to_structlog(self, logger: Any, events: list[LogEvent]) -> None:
        for level, fields, _, context in events:
            try:
                (context or contextvars.Context()).copy().run(getattr(logger, level), **fields)
            except Exception:  # One of the application's processors failed on this event.
                self._record_dropped("log_failed", 1)

    def _record_dropped(self, reason: str, count: int) -> None:
        self._metrics.increment((catalog.DROPPED, reason), count)


def _build_line(event: LogEvent, structlog: Any) -> dict[str, Any]:
    line = {**event.fields, "level": event.level, "timestamp": datetime.fromtimestamp(event.timestamp, UTC)}
    if structlog is not None and event.context:
        return {**event.context.copy().run(structlog.contextvars.get_contextvars), **line}
    return line


class Telemetry:
    """Thread-safe. Without a `registry`, metrics go to a new one that nothing else reads.

    If `captured_errors` is a list, internal errors are appended to it, so that a test can fail on them.
    `warn_once` and the `record_*` methods never raise, because error handlers in the application's call use them.
    """

    def __init__(
        self, registry: CollectorRegistry | None = None, clock: Clock = time.time, log_stream: TextIO | None = None
    ) -> None:
        self.metrics = PrometheusMetrics(CollectorRegistry() if registry is None else registry, self.warn_once)
        self.log = EventLog(self.metrics, log_stream)
        self.label_limiter = LabelLimiter()
        self._run_failures = RunFailureTracker()
        self.captured_errors: list[BaseException] | None = None
        self._clock = clock
        self._warning_keys: set[str] = set()

    def increment(self, metric: Metric, *label_values: str, amount: float = 1) -> None:
        self.metrics.increment((metric, *label_values), amount)

    def set_gauge(self, metric: Metric, value: float, *label_values: str) -> None:
        self.metrics.set_gauge((metric, *label_values), value)

    def create_batch(self) -> MetricBatch:
        """Return an empty batch that shares this object's cardinality limits. `metrics.publish` applies it."""
        return MetricBatch(self.label_limiter, self._run_failures)

    def log_event(self, event: str, level: str = "info", **fields: Any) -> None:
        self.log.emit([LogEvent(level, {"event": event, **fields}, self._clock())])

    def write_score_span(self, call: Call, score: Score) -> None:
        SpanWriter().write_score_span(call, score)

    def warn_once(self, key: str, message: str) -> None:
        """Log an `llmguard_warning` event, unless one with the same `key` has been logged."""
        if key not in self._warning_keys and len(self._warning_keys) < _MAX_WARNING_KEYS:
            self._warning_keys.add(key)
            with suppress(Exception):
                self.log_event("llmguard_warning", "warning", message=message)

    def record_dropped(self, reason: str, count: int = 1, *, warn: bool = True) -> None:
        with suppress(Exception):
            self.increment(catalog.DROPPED, reason, amount=count)
        if warn:
            message = f"llmguard is dropping records ({reason}); llmguard_dropped_total counts them"
            self.warn_once(f"dropped {reason}", message)

    def record_operational_error(self, part: str, cause: str, *, component: str | None = None) -> None:
        """Count a failure of the environment, such as a full disk. Warn once per `component`, by default `part`."""
        with suppress(Exception):
            self.increment(catalog.INTERNAL_ERRORS, part)
        component = component or part
        self.warn_once(f"error {component}", f"llmguard's {component} failed; model calls are unaffected: {cause}")

    def record_internal_error(self, part: str, error: BaseException) -> None:
        """Count an unexpected exception, and warn once per `part`."""
        if self.captured_errors is not None:
            self.captured_errors.append(error)
        cause = type(error).__name__
        with suppress(Exception):
            # Another library's message may quote a prompt, so only the exception's type and location are logged.
            frames = traceback.extract_tb(error.__traceback__)
            location = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
            cause = str(error) if isinstance(error, LLMGuardError) else cause + location
        self.record_operational_error(part, cause)

    def capture_internal_errors(self, part: str) -> "_ErrorCapture":
        """Return a context manager that suppresses an Exception and records it as an internal error of `part`."""
        return _ErrorCapture(self, part)

    def flush(self, deadline: float) -> bool:
        """Wait until queued log events are written. Return False if `time.monotonic()` passes `deadline`."""
        return self.log.flush(deadline)

    def shutdown(self, deadline: float) -> bool:
        """Flush, then stop the log thread and the metrics servers. The series stay in the registry."""
        is_flushed = self.flush(deadline)
        self.log.stop()
        self.metrics.stop_servers()
        return is_flushed

    def reset(self) -> None:
        """Remove all series, cardinality counts and warning keys."""
        self.metrics.clear()
        self.label_limiter = LabelLimiter()
        self._run_failures = RunFailureTracker()
        self._warning_keys.clear()

    def reinit_after_fork(self) -> None:
        self.metrics.reinit_after_fork()
        self.log.reinit_after_fork()


class _ErrorCapture:
    __slots__ = ("_part", "_telemetry")

    def __init__(self, telemetry: Telemetry, part: str) -> None:
        self._telemetry = telemetry
        self._part = part

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self._telemetry.record_internal_error(self._part, error)
        return True

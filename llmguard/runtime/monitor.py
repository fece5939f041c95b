"""`Monitor`: the composition root, and the owner of the settings, queues, threads, metrics and worker.

Only entry points (public functions, integrations, commands) may read the process's default Monitor.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any, TextIO

from prometheus_client import REGISTRY, CollectorRegistry

from llmguard import checks
from llmguard._utils.fork import fork_guard, register_after_fork
from llmguard._utils.processes import find_python
from llmguard.checks import CheckRegistry
from llmguard.errors import InputError
from llmguard.pipeline.batch_pipeline import BatchPipeline
from llmguard.pipeline.calls import AnalysisServices, CallAnalysis, CallResult, CompletedCall
from llmguard.pipeline.connection import Connection, resolve_store_url
from llmguard.pipeline.feedback import FeedbackParameters, FeedbackRequest, report_invalid_feedback, validate_feedback
from llmguard.pipeline.journal import Journal, JournalReader, RecoveredCall, RecoveredFeedback
from llmguard.pipeline.labels import TemplateHistory
from llmguard.pipeline.processor import CallProcessor
from llmguard.pipeline.protocol import Event
from llmguard.pipeline.recorder import CallRecorder
from llmguard.pipeline.run_tracker import RunTracker
from llmguard.pipeline.sinks import CapturedEvents, EventSink
from llmguard.pipeline.store_client import SessionFactory, StoreClient
from llmguard.providers import WireRequest
from llmguard.records import Clock, Scope
from llmguard.runtime import lifecycle
from llmguard.settings import Settings, load_settings
from llmguard.settings.loader import merge_tables, override_settings
from llmguard.telemetry import Telemetry
from llmguard.telemetry.exporters import ExporterFactory, LogExporter
from llmguard.telemetry.prometheus import MULTIPROCESS_HINT

DEFAULT_EXPORTERS: tuple[ExporterFactory, ...] = (LogExporter,)
EXIT_TIMEOUT_SECONDS = 10.0
_SHUTDOWN_TIMEOUT_SECONDS = 30.0
_DETACH_TIMEOUT_SECONDS = 2.0

_default_monitor: Monitor | None = None
_default_monitor_lock = threading.RLock()


class Monitor:
    """Checks, exports, stores and scores calls. Thread-safe, fork-safe, and independent of other Monitors.

    Creating a Monitor starts no thread and opens no file. That happens with its first call or feedback.

    Args:
        settings: By default, loaded on first use from llmguard.toml and the `LLMGUARD_*` variables.
        registry: The Prometheus registry for its metrics. By default, a new one.
        clock: The source of the timestamps of calls, feedback, log events and alerts.
        check_registry: Its custom checks. By default, a new and empty registry.
        exporters: Factories of the sinks that receive each finished call.
        log_stream: A stream for log events as JSON lines, in place of structlog or stderr.
    """

    # If false, the store's service runs on threads of this process. So it does with a `clock`, which cannot be shared.
    uses_background_process = True

    def __init__(
        self,
        settings: Settings | None = None,
        registry: CollectorRegistry | None = None,
        clock: Clock = time.time,
        *,
        check_registry: CheckRegistry | None = None,
        exporters: Sequence[ExporterFactory] = DEFAULT_EXPORTERS,
        log_stream: TextIO | None = None,
    ) -> None:
        self.clock = clock
        self.telemetry = Telemetry(registry, clock, log_stream)
        self.check_registry = check_registry or CheckRegistry()
        self._base_settings = settings
        self._overrides: dict[str, Any] = {}
        self._exporter_factories = exporters
        self._services = AnalysisServices(self.check_registry, TemplateHistory(), self.telemetry, RunTracker())
        self._pipeline: BatchPipeline | None = None
        # A later change of directory must not move the store, not even for a forked child.
        self._resolve_url = cache(resolve_store_url)
        self.open_session: SessionFactory | None = None  # In the background process, connects to its own service.
        self._start_lock = threading.RLock()
        self._open_streams: weakref.WeakSet[CallRecorder] = weakref.WeakSet()
        self._context_capture: ContextVar[CapturedEvents | None] = ContextVar("llmguard_capture", default=None)
        self._global_captures: list[CapturedEvents] = []
        register_after_fork(self._at_fork_reinit)

    @cached_property
    def settings(self) -> Settings:
        """The current settings. The first access raises SettingsError if they are invalid."""
        return self._build_settings(self._overrides)

    @property
    def _has_background_process(self) -> bool:
        is_possible = self.open_session is None and self.clock is time.time and find_python() is not None
        return self.uses_background_process and is_possible

    def configure(self, **overrides: Any) -> None:
        """Override keys of llmguard.toml. Tables are merged. An invalid key raises and changes nothing."""
        merged = merge_tables(self._overrides, overrides)
        settings = self._build_settings(merged)
        if self._pipeline is not None:
            _import_http_client(settings)
        self.settings, self._overrides = settings, merged

    def start_call(
        self, request: WireRequest, scope: Scope, base_url: str, retry_of: str | None = None
    ) -> CallRecorder:
        """Return a recorder for an HTTP call that starts now. It submits the call to this Monitor when it finishes."""
        sink = self._get_sink()
        return CallRecorder(request, scope, base_url, retry_of, self.clock(), self.settings, self._services, sink)

    def track_stream(self, recorder: CallRecorder) -> None:
        """Record the call of `recorder` as aborted if it is still open at shutdown or exit."""
        self._open_streams.add(recorder)
        recorder.register_open_stream()

    def submit_call(self, call: CompletedCall) -> CallResult:
        """Check and queue a call that was observed elsewhere, like any other call."""
        analysis = CallAnalysis(call.id, call.request, call.scope, self.settings, self._services)
        analysis.complete(call)
        if self.settings.enabled:
            self._get_sink().submit_call(call, analysis)
        return CallResult(analysis)

    def submit_feedback(self, parameters: FeedbackParameters) -> FeedbackRequest:
        """Validate and queue feedback. If it is invalid, log and count that, and raise InputError."""
        try:
            request = validate_feedback(parameters, self.clock())
        except InputError as error:
            report_invalid_feedback(self.telemetry, error)
            raise
        if self.settings.enabled:
            self._get_sink().submit_feedback(request)
        return request

    def recover(self, journal: JournalReader, timeout: float) -> None:
        """Process the records that another process left, each under its own settings, and shut down."""
        for record_type, payload in journal.records:
            try:
                self._submit_record(journal.decode_record(record_type, payload))
            except Exception as error:
                self.telemetry.record_internal_error("journal", error)
                self.telemetry.record_dropped("internal_error")
        self.flush(timeout)
        self.shutdown()

    @contextmanager
    def capture_events(self, *, all_threads: bool = False) -> Iterator[CapturedEvents]:
        """Collect the calls and feedback of the current context, or of all threads, instead of processing them."""
        captured = CapturedEvents()
        token = self._context_capture.set(captured)
        if all_threads:
            self._global_captures.append(captured)
        try:
            yield captured
        finally:
            self._context_capture.reset(token)
            if all_threads:
                self._global_captures.remove(captured)

    def start(self) -> BatchPipeline:
        """Start the background threads, unless they are running."""
        with self._start_lock:
            if self._pipeline is None:
                _import_http_client(self.settings)
                self._pipeline = self._create_pipeline()
                lifecycle.register_exit_callback(self._flush_at_exit)
                with self.telemetry.capture_internal_errors("pipeline"):
                    self._pipeline.start()
                    self.telemetry.metrics.create_health_series()
                if self.telemetry.metrics.is_unreachable:
                    message = f"/metrics does not show this worker's calls: {MULTIPROCESS_HINT}"
                    self.telemetry.warn_once("unreachable metrics", message)
            return self._pipeline

    def flush(self, timeout: float = 5, *, scores: bool = False) -> bool:
        """Wait until pending calls and feedback are exported and stored and, with `scores`, also scored.

        Return False if that takes more than `timeout` seconds, or if anything was dropped since the last flush.
        """
        deadline = time.monotonic() + timeout
        with self.telemetry.capture_internal_errors("pipeline"):
            pipeline = self._pipeline
            is_flushed = pipeline is None or pipeline.flush(deadline, scores=scores)
            return self.telemetry.flush(deadline) and is_flushed
        return False

    def shutdown(self, timeout: float = _SHUTDOWN_TIMEOUT_SECONDS, *, finish_jobs: bool = True) -> bool:
        """Flush without retrying a failing store, then stop all threads, servers and subprocesses.

        With `finish_jobs`, the background process stays to finish the queued jobs. Return the result of the flush. A
        later call starts the background threads again.
        """
        deadline = time.monotonic() + timeout
        is_flushed = self._flush_without_retries(timeout)
        with self._start_lock:
            pipeline, self._pipeline = self._pipeline, None
            lifecycle.unregister_exit_callback(self._flush_at_exit)
        if pipeline is not None:
            pipeline.leave_jobs(time.monotonic() + _DETACH_TIMEOUT_SECONDS, should_finish=finish_jobs)
            pipeline.close()
        return self.telemetry.shutdown(deadline) and is_flushed

    def reset(self) -> None:
        """Shut down, and discard the overrides, loaded settings, custom checks, template history and metrics."""
        self.shutdown(finish_jobs=False)
        self._overrides = {}
        vars(self).pop("settings", None)
        self.check_registry.clear()
        self._resolve_url.cache_clear()
        self._services = self._services._replace(template_history=TemplateHistory(), run_tracker=RunTracker())
        self.telemetry.reset()

    def _build_settings(self, overrides: dict[str, Any]) -> Settings:
        if self._base_settings is None:
            return load_settings(overrides)
        return override_settings(self._base_settings, overrides) if overrides else self._base_settings

    def _get_sink(self) -> EventSink:
        captured = self._context_capture.get()
        if captured is None and self._global_captures:
            captured = next(reversed(self._global_captures), None)
        return captured or self._pipeline or self.start()

    def _create_pipeline(self) -> BatchPipeline:
        exporters = [create_exporter(self.telemetry) for create_exporter in self._exporter_factories]
        open_session = self.open_session or self._open_local_session
        client = StoreClient(
            self.telemetry, self.clock, open_session, self._resolve_url, use_process=self._has_background_process
        )
        processor = CallProcessor(self.telemetry, exporters, client.get_mask_key)
        journal, ends_with_host = self._open_journal(), lifecycle.is_ending_with_container()
        return BatchPipeline(
            processor, client, self.telemetry, lambda: self.settings, journal, ends_with_host=ends_with_host
        )

    def _open_journal(self) -> Journal | None:
        # No process outlives process 1, and Windows cannot pass a descriptor through a socket.
        if not self._has_background_process or self.settings.mode == "sync" or os.getpid() == 1 or os.name != "posix":
            return None
        with self.telemetry.capture_internal_errors("journal"):
            try:
                return Journal(self._resolve_url)
            except OSError as error:
                message = f"llmguard will lose the calls that are not yet stored if this process is killed: {error}"
                self.telemetry.warn_once("no journal", message)
        return None

    def _submit_record(self, record: RecoveredCall | RecoveredFeedback) -> None:
        self.settings = record.settings
        pipeline = self.start()
        if isinstance(record, RecoveredFeedback):
            pipeline.submit_feedback(record.request)
        elif not (record.is_exported and pipeline.is_stored(record.call.id, record.settings)):
            call = record.call
            analysis = CallAnalysis(call.id, call.request, call.scope, record.settings, self._services)
            analysis.is_exported = record.is_exported
            analysis.complete(call, record.format_checks)
            pipeline.submit_call(call, analysis)

    def _open_local_session(self, url: str, handle_event: Callable[[Event], None]) -> Connection:
        with fork_guard:
            from llmguard.runtime.store_service import StoreService  # Imports SQLAlchemy.

        service = StoreService(url, self.clock)
        service.telemetry.captured_errors = self.telemetry.captured_errors
        return service.open_session(handle_event)

    def _flush_without_retries(self, timeout: float) -> bool:
        for recorder in list(self._open_streams):
            recorder.abandon()
        if self._pipeline is not None:
            self._pipeline.disable_retries()
        return self.flush(timeout)

    def _flush_at_exit(self) -> None:
        self._flush_without_retries(EXIT_TIMEOUT_SECONDS)
        if self._pipeline is not None:
            with self.telemetry.capture_internal_errors("worker"):
                deadline = time.monotonic() + _DETACH_TIMEOUT_SECONDS
                self._pipeline.leave_jobs(deadline, should_finish=True)
                self.telemetry.flush(deadline)

    def _at_fork_reinit(self) -> None:
        """Discard the parent's queues, whose threads do not exist in the child. The parent flushes their contents."""
        if self._pipeline is not None:
            self._pipeline.detach_after_fork()
        self._pipeline = None
        self._start_lock = threading.RLock()
        self._open_streams = weakref.WeakSet()
        self.telemetry.reinit_after_fork()


def _import_http_client(settings: Settings) -> None:
    """Import httpx on the calling thread if a background thread may use it.

    Some releases of the OpenAI SDK look for httpx in `sys.modules`, and fail while another thread is importing it.
    """
    has_replays = any(workflow.consistency_runs for workflow in settings.workflows.values())
    if settings.judge or settings.drift.webhook or has_replays:
        import httpx  # noqa: F401


def get_default_monitor() -> Monitor:
    """Return the default Monitor, creating it on first use."""
    if _default_monitor is not None:
        return _default_monitor
    with _default_monitor_lock:
        return _default_monitor or init_default_monitor()


def init_default_monitor(settings: Settings | None = None, log_stream: TextIO | None = None) -> Monitor:
    """Create a Monitor on prometheus-client's default registry and the `@check` registry, and make it the default.

    The previous default Monitor, if there is one, is shut down and its metrics are removed.
    """
    global _default_monitor
    with _default_monitor_lock:
        if _default_monitor is not None:
            _default_monitor.shutdown()
            _default_monitor.telemetry.reset()
        _default_monitor = Monitor(settings, REGISTRY, check_registry=checks.DEFAULT_REGISTRY, log_stream=log_stream)
        return _default_monitor

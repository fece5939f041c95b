"""Turn batches of completed calls into records, and pass those to spans, metrics and exporters."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from llmguard._utils.fork import fork_guard
from llmguard.pipeline.call_record import build_call_record, find_release
from llmguard.pipeline.calls import CallAnalysis, CompletedCall
from llmguard.pipeline.labels import apply_pseudonym_key
from llmguard.pipeline.run_tracker import OpenBlocks
from llmguard.pipeline.storage_policy import CallBatch, TemplateSampler, build_pending_call
from llmguard.records import Call
from llmguard.settings import Settings
from llmguard.telemetry import Telemetry
from llmguard.telemetry.exporters import CallExporter, ExportedCall
from llmguard.telemetry.spans import SpanWriter

REPEAT_THRESHOLD = 3
_STREAK_TIMEOUT_SECONDS = 600
_MAX_TRACKED_CALLERS = 2000

QueuedCall = tuple[CompletedCall, CallAnalysis]


class _WorkItem:
    """One call and its intermediate results during `CallProcessor.process`."""

    __slots__ = ("analysis", "call", "context", "exported_record", "record", "span", "trace_id")
    record: Call
    exported_record: Call

    def __init__(self, call: CompletedCall, analysis: CallAnalysis) -> None:
        self.call = call
        self.analysis = analysis
        self.context = call.context or contextvars.Context()
        self.span: Any = None
        self.trace_id: str | None = None


class CallProcessor:
    def __init__(
        self, telemetry: Telemetry, exporters: Sequence[CallExporter], get_store_key: Callable[[], bytes]
    ) -> None:
        self._get_store_key = get_store_key
        self._telemetry = telemetry
        self._exporters = exporters
        self._failure_tracker = RepeatedFailureTracker()
        self._open_blocks = OpenBlocks()
        self._template_sampler = TemplateSampler()

    def process(self, calls: Sequence[QueuedCall], settings: Settings) -> CallBatch:
        """Emit the telemetry of `calls`, which were all made under `settings`. Return what remains to be stored."""
        telemetry, first_call = self._telemetry, calls[0][0]
        batch = CallBatch(settings, first_call.timestamp + first_call.latency_seconds, telemetry.create_batch(), [])
        capture_span_errors = telemetry.capture_internal_errors("spans")

        is_exported = calls[0][1].is_exported
        configured_key = settings.pseudonym_key

        def get_pseudonym_key() -> bytes:
            return configured_key.get_secret_value().encode() if configured_key else self._get_store_key()

        def parse_response(item: _WorkItem) -> None:
            item.call = item.analysis.get_call() or item.call

        def start_span(item: _WorkItem) -> None:
            with capture_span_errors:
                model = item.analysis.get_labels().model
                item.span, item.trace_id = spans.start_call_span(item.call.timestamp, model, item.context)

        def build_record(item: _WorkItem) -> None:
            item.record = build_call_record(item.call, item.analysis, item.trace_id, release)
            item.exported_record = apply_pseudonym_key(item.record, get_pseudonym_key)

        def end_span(item: _WorkItem) -> None:
            with capture_span_errors:
                call = item.call
                spans.end_call_span(item.span, item.exported_record, call.reply.id, call.base_url, call.provider_name)

        steps: list[Callable[[_WorkItem], object]] = [
            parse_response,
            lambda item: item.analysis.get_checks(),
            lambda item: item.analysis.get_fingerprints(),
            lambda item: item.analysis.get_labels(),
            lambda item: item.analysis.compute_cost(),
            lambda item: item.analysis.get_run_step(),
            lambda item: item.analysis.finalize(),
            start_span,
            build_record,
            end_span,
            lambda item: self._add_to_batch(item, batch),
        ]
        with fork_guard:
            spans = SpanWriter()  # Getting the tracer takes a lock, which a fork must not copy.
            release = find_release(settings)
            items = [_WorkItem(call, analysis) for call, analysis in calls]
            # Running each step over the whole batch keeps that step's code in the CPU caches.
            for step in steps:
                items = self._apply_step(step, items)
            batch.final_call_ids.extend(self._open_blocks.pop_final_call_ids())
            if is_exported:
                return batch
            with telemetry.capture_internal_errors("pipeline"):
                telemetry.metrics.publish(batch.metrics)
        exported_calls = [ExportedCall(item.exported_record, item.context) for item in items]
        for exporter in self._exporters:
            with telemetry.capture_internal_errors("exporter"):
                exporter.export(exported_calls, settings)
        return batch

    def build_final_batch(self, settings: Settings) -> CallBatch | None:
        """Return a batch without calls if a `watch` block has exited since its last call was processed."""
        call_ids = self._open_blocks.pop_final_call_ids()
        return CallBatch(settings, 0, self._telemetry.create_batch(), [], call_ids) if call_ids else None

    def _add_to_batch(self, item: _WorkItem, batch: CallBatch) -> None:
        record = item.record
        pending_call = build_pending_call(item.call, item.analysis, record)
        if template := self._template_sampler.build_template(item.call, record, batch.settings):
            pending_call = replace(pending_call, template=template)
        labels = self._telemetry.label_limiter.limit_labels(item.analysis.get_labels(), batch.settings)
        batch.metrics.add_call(labels, record, self._failure_tracker.track(labels.workflow, item.call, record))
        if pending_call.verdict is not None:
            batch.metrics.add_verdict(labels, record, pending_call.verdict)
        # A retry has the step of its original, but is the block's latest call.
        if (pending_call.is_in_run or record.retry_of) and item.analysis.run_step is not None:
            self._open_blocks.add_call(item.call, item.analysis.run_step)
        batch.calls.append(pending_call)

    def _apply_step(self, step: Callable[[_WorkItem], object], items: list[_WorkItem]) -> list[_WorkItem]:
        """Run `step` on each item. Drop and count the items on which it raises."""
        remaining = []
        for item in items:
            try:
                step(item)
                remaining.append(item)
            except Exception as error:
                self._telemetry.record_internal_error("pipeline", error)
                self._telemetry.record_dropped("internal_error")
        return remaining


class _Streak(Struct):
    request_hash: int
    last_timestamp: float
    initial_pass_count: int
    failure_count: int = 0


class RepeatedFailureTracker:
    """Distinguishes one caller's bad input from a failure that affects everyone.

    A failure is a repeat if the same user, or the same request, has failed more than `REPEAT_THRESHOLD` times in a
    row while other calls of the workflow passed.
    """

    def __init__(self) -> None:
        self._streaks: dict[tuple[str, str | int], _Streak] = {}
        self._pass_counts: dict[str, int] = {}

    def track(self, workflow: str, call: CompletedCall, record: Call) -> list[str]:
        """Record the call's outcome. Return the names of its failed checks if they are repeats."""
        if record.status != "ok" or record.retry_of:
            return []
        # Anonymous callers are keyed by request size, so that only failed requests have to be hashed.
        caller, failed_checks = (workflow, record.user_id or call.request_size), record.failed_checks
        pass_count = self._pass_counts.get(workflow, 0)
        streak = self._streaks.pop(caller, None)
        if not failed_checks:
            self._pass_counts[workflow] = pass_count + 1
            return []
        request_hash = 0 if record.user_id else hash(call.request.searchable_text)
        is_expired = streak is not None and record.at - streak.last_timestamp > _STREAK_TIMEOUT_SECONDS
        if streak is None or is_expired or streak.request_hash != request_hash:
            streak = _Streak(request_hash, record.at, pass_count)
        streak.failure_count += 1
        streak.last_timestamp = record.at
        self._streaks[caller] = streak
        if len(self._streaks) > _MAX_TRACKED_CALLERS:
            del self._streaks[next(iter(self._streaks))]
        is_repeat = streak.failure_count > REPEAT_THRESHOLD and pass_count > streak.initial_pass_count
        return failed_checks if is_repeat else []

"""The background queues. Each has its own thread and limits, so a blocked store delays no metric or log event.

A batch has a fixed cost that is several times that of a call, so a steady stream of calls is handled in few, large
batches. `flush` and a scrape do not wait for them to be due. Where the journal would not outlive a killed process,
calls are processed in short batches, and wait for the store's next transaction only if a `Spool` has them.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Hashable, Iterable
from itertools import groupby
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from llmguard._utils.batch_queue import BatchQueue, BatchSchedule
from llmguard._utils.fork import fork_guard
from llmguard.pipeline import protocol
from llmguard.pipeline.calls import CallAnalysis, CompletedCall
from llmguard.pipeline.connection import get_store_path
from llmguard.pipeline.feedback import FeedbackRequest
from llmguard.pipeline.journal import Journal, encode_call
from llmguard.pipeline.processor import CallProcessor, QueuedCall
from llmguard.pipeline.recent_calls import MAX_CALL_BYTES
from llmguard.pipeline.spool import Spool
from llmguard.pipeline.storage_policy import CallBatch, ReviewRequest
from llmguard.pipeline.store_client import WRITE_INTERVAL_SECONDS, StoreClient
from llmguard.records import Message, Prompt, Transcript
from llmguard.settings import Settings
from llmguard.telemetry import Telemetry

T = TypeVar("T")

PROCESS_INTERVAL_SECONDS = 10
# A scrape of PROMETHEUS_MULTIPROC_DIR runs in another process, so it cannot make this one process its calls.
_MULTIPROCESS_INTERVAL_SECONDS = 1
_WRITE_OFFSET_SECONDS = 0.5  # A write is due just after the batch of calls that it takes.
_MIN_DELAY_SECONDS = 0.2
_SCRAPE_TIMEOUT_SECONDS = 2
_SYNC_TIMEOUT_SECONDS = 30
# Small enough that a batch rarely holds the GIL for a whole switch interval.
_CALLS_PER_BATCH = 64
_BATCHES_PER_WRITE = 128
_BYTES_PER_BATCH = 2 * 2**20
# With backpressure the sender buffers, so the queues stay far below the default limits.
_BACKPRESSURE_MAX_ITEMS, _BACKPRESSURE_MAX_MEGABYTES = 1000, 8
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 0.1


class _PendingWrite(NamedTuple):
    batch: CallBatch
    recent_calls: dict[str, bytes]
    spool: Spool | None = None  # The one that has `batch`.


class BatchPipeline:
    """The `EventSink` of a running Monitor. With `mode = "sync"`, each submission waits until it is processed.

    Each call and feedback is in `journal`, if there is one, from its submission until it is stored or dropped.
    `ends_with_host` means that the background process is likely to be killed before it can recover the journal.
    """

    def __init__(
        self,
        processor: CallProcessor,
        client: StoreClient,
        telemetry: Telemetry,
        get_settings: Callable[[], Settings],
        journal: Journal | None,
        *,
        ends_with_host: bool,
    ) -> None:
        self._ends_with_host = ends_with_host
        self._journal = journal
        self._spools: dict[str, Spool | None] = {}  # By the `store` setting.
        self._processor = processor
        self._client = client
        self._telemetry = telemetry
        self._get_settings = get_settings
        interval = _MULTIPROCESS_INTERVAL_SECONDS if telemetry.metrics.is_multiprocess else PROCESS_INTERVAL_SECONDS
        call_schedule = BatchSchedule(interval, burst_delay_seconds=_MIN_DELAY_SECONDS)
        store_schedule = BatchSchedule(WRITE_INTERVAL_SECONDS, offset_seconds=_WRITE_OFFSET_SECONDS)
        self._call_queue = BatchQueue(
            "calls",
            self._process_calls,
            get_delay=lambda: call_schedule.get_delay() if self._has_long_batches() else _MIN_DELAY_SECONDS,
            max_batch_size=_CALLS_PER_BATCH,
            max_batch_bytes=_BYTES_PER_BATCH,
        )
        # A function in this queue is called in order with the writes, off the application's thread.
        self._store_queue: BatchQueue[_PendingWrite | Callable[[], object]] = BatchQueue(
            "store",
            self._write_calls,
            get_delay=lambda: store_schedule.get_delay() if self._can_delay_writes() else 0,
            max_batch_size=_BATCHES_PER_WRITE,
            max_batch_bytes=_BYTES_PER_BATCH,
        )
        self._feedback_queue = BatchQueue("feedback", self._write_feedback, get_delay=lambda: _MIN_DELAY_SECONDS)
        self._has_dropped = False
        self._is_detached = False
        self._has_backpressure = False
        self._is_write_requested = False  # Another process has feedback for a call that may be in `_call_queue`.
        client.journal_descriptor = journal.descriptor if journal else None
        client.on_flush_requested = self._request_flush
        client.on_process_exit = self._open_store

    def start(self) -> None:
        # All threads start now, because none can be started once the interpreter is shutting down.
        results = [queue.start() for queue in (self._call_queue, self._store_queue, self._feedback_queue)]
        if not all(results):
            self._telemetry.record_operational_error("pipeline", "cannot start a thread; each call tries again")
        self._telemetry.log.start()
        self._telemetry.metrics.before_scrape = self._process_pending_calls
        if self._journal is not None:
            self._client.connect(self._get_settings())  # The process may be killed as soon as its first call returns.
        self._open_store()
        self._queue_function(_preload_source_discovery)

    def enable_backpressure(self) -> None:
        """Drop no call for a full queue or a transient store error. The caller must use `wait_for_capacity`."""
        self._has_backpressure = self._client.retries_forever = True

    def wait_for_capacity(self, timeout: float) -> bool:
        """Return whether the queues can take more calls within `timeout` seconds."""
        limits, deadline = self._get_settings().limits, time.monotonic() + timeout
        max_items = min(limits.pending_calls, _BACKPRESSURE_MAX_ITEMS)
        max_bytes = min(limits.pending_megabytes, _BACKPRESSURE_MAX_MEGABYTES) << 20
        while any(queue.is_full(max_items, max_bytes) for queue in (self._call_queue, self._store_queue)):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_MIN_POLL_SECONDS)
        return True

    def submit_call(self, call: CompletedCall, analysis: CallAnalysis) -> None:
        size = call.request_size + call.response_size
        if call.scope.sources:
            size += sum(len(source.text) for source in call.scope.sources)
        if self._journal is not None:
            try:
                self._journal.add_call(call, analysis.format_checks, analysis.settings)
            except Exception as error:
                self._telemetry.record_internal_error("journal", error)
        self._submit(self._call_queue, (call, analysis), size, analysis.settings, call.id)

    def register_open_call(self, call: CompletedCall, settings: Settings) -> None:
        if self._journal is not None:
            self._journal.add_call(call, None, settings)

    def discard_open_call(self, call_id: str) -> None:
        self._remove_from_journal([call_id])

    def submit_feedback(self, feedback: FeedbackRequest) -> None:
        settings = self._get_settings()
        if self._journal is not None:
            with self._telemetry.capture_internal_errors("journal"):
                self._journal.add_feedback(feedback, settings)
        self._submit(self._feedback_queue, feedback, feedback.size, settings, id(feedback))

    def submit_review(self, review: ReviewRequest) -> None:
        settings = self._get_settings()
        if settings.store_text:
            self._submit(self._feedback_queue, review, review.content.size, settings, None)

    def flush(self, deadline: float, *, scores: bool) -> bool:
        """Return False if `time.monotonic()` passed `deadline`, or if anything was dropped since the last flush."""
        self._client.flush_count += 1
        try:
            is_flushed = self._flush_calls(deadline) and self._feedback_queue.flush(deadline)
        finally:
            self._client.flush_count -= 1
        is_flushed = is_flushed and (not scores or self._wait_for_jobs(deadline))
        is_pushed = self._push_metrics()
        has_dropped = self._has_dropped or self._client.has_dropped
        self._has_dropped = self._client.has_dropped = False
        return is_flushed and is_pushed and not has_dropped

    def detach_after_fork(self) -> None:
        """Ignore further submissions. In a forked child they come from streams that the parent records."""
        self._is_detached = True
        self._telemetry.metrics.before_scrape = None
        self._close_files()
        self._client.detach_after_fork()

    def is_stored(self, call_id: str, settings: Settings) -> bool:
        response = self._client.write(protocol.FindStoredIds(settings, [call_id]), settings, 0)
        return response is not None and bool(response.call_ids)

    def find_stored_ids(self, call_ids: list[str], settings: Settings) -> set[str]:
        return self._client.find_stored_ids(call_ids, settings)

    def disable_retries(self) -> None:
        self._client.disable_retries()

    def leave_jobs(self, deadline: float, *, should_finish: bool) -> None:
        """Stop receiving the results of jobs. With `should_finish`, the background process still runs them."""
        self._call_on_store_thread(lambda: self._client.detach(should_finish_jobs=should_finish), deadline)
        self._push_metrics()

    def close(self) -> None:
        """Stop the threads and disconnect, without flushing."""
        self._is_detached = True
        self._telemetry.metrics.before_scrape = None
        for queue in (self._call_queue, self._store_queue, self._feedback_queue):
            queue.close()
        self._close_files()
        self._client.close()

    def _has_long_batches(self) -> bool:
        mode = self._get_settings().batches
        can_recover = self._journal is not None and self._client.has_process and not self._ends_with_host
        return mode == "long" or (mode == "auto" and can_recover)

    def _can_delay_writes(self) -> bool:
        """Without long batches, a write that is not in a spool requests a flush."""
        return self._has_long_batches() or any(self._spools.copy().values())

    def _get_spool(self, settings: Settings) -> Spool | None:
        """Return None if the batches of `settings` need no spool, or cannot have one."""
        if settings.batches != "auto" or settings.mode == "sync" or not self._ends_with_host:
            return None
        if settings.store not in self._spools:
            path = get_store_path(self._client.resolve_url(settings.store))
            self._spools.setdefault(settings.store, Spool(path) if path else None)
        return self._spools[settings.store]

    def _open_store(self) -> None:
        """Open the store now, while the first call is waiting for its provider."""
        settings = self._get_settings()
        self._queue_function(lambda: self._client.write(protocol.WriteCalls(settings, []), settings, 0))
        self._store_queue.request_flush()

    def _queue_function(self, function: Callable[[], object]) -> None:
        self._store_queue.put(function, 0, sys.maxsize, sys.maxsize)

    def _call_on_store_thread(self, function: Callable[[], T], deadline: float) -> T | None:
        """Return None if `deadline` passes. Under gevent, waiting for a queue blocks no other greenlet."""
        results: list[T] = []
        self._queue_function(lambda: results.append(function()))
        self._store_queue.flush(deadline)
        return results[0] if results else None

    def _wait_for_jobs(self, deadline: float) -> bool:
        delay = _MIN_POLL_SECONDS / 2
        while self._call_on_store_thread(lambda: self._client.count_jobs(self._get_settings()), deadline) != 0:
            if time.monotonic() > deadline:
                return False
            time.sleep(delay)
            delay = min(2 * delay, _MAX_POLL_SECONDS)
        return True

    def _process_pending_calls(self) -> None:
        self._call_queue.flush(time.monotonic() + _SCRAPE_TIMEOUT_SECONDS)

    def _request_flush(self) -> None:
        self._is_write_requested = True
        self._call_queue.request_flush()
        self._store_queue.request_flush()

    def _close_files(self) -> None:
        for spool in filter(None, self._spools.copy().values()):
            spool.close()
        journal, self._journal = self._journal, None
        if journal is not None:
            journal.close()

    def _remove_from_journal(self, keys: Iterable[Hashable]) -> None:
        if journal := self._journal:
            with self._telemetry.capture_internal_errors("journal"):
                journal.remove(keys)

    def _submit(self, queue: BatchQueue[T], item: T, size: int, settings: Settings, journal_key: Hashable) -> None:
        if self._is_detached:
            return
        limits = settings.limits
        is_queued = queue.put(item, size, limits.pending_calls, limits.pending_megabytes << 20)
        if not is_queued and not self._put_over_limit(queue, item, size):
            self._record_dropped("queue_full", 1)
            self._remove_from_journal([journal_key])
        if settings.mode == "sync":
            deadline = time.monotonic() + _SYNC_TIMEOUT_SECONDS
            self.flush(deadline, scores=True)
            self._telemetry.flush(deadline)

    def _put_over_limit(self, queue: BatchQueue[T], item: T, size: int) -> bool:
        return self._has_backpressure and queue.put(item, size, sys.maxsize, sys.maxsize)

    def _flush_calls(self, deadline: float) -> bool:
        if not self._call_queue.flush(deadline):
            return False
        if batch := self._processor.build_final_batch(self._get_settings()):
            self._store_queue.put(_PendingWrite(batch, {}), 0, sys.maxsize, sys.maxsize)
        return self._store_queue.flush(deadline)

    def _push_metrics(self) -> bool:
        gateway = self._get_settings().push_gateway
        try:
            if gateway:
                self._telemetry.metrics.push(gateway)
        except (OSError, ValueError) as error:
            self._telemetry.record_operational_error("push", type(error).__name__)
            return False
        return True

    def _process_calls(self, calls: list[QueuedCall]) -> None:
        for _, members in groupby(calls, key=_get_group_key):
            group = list(members)
            dropped_ids = {call.id for call, _ in group}
            try:
                dropped_ids.difference_update(self._process_group(group))
            except Exception as error:
                self._telemetry.record_internal_error("pipeline", error)
                self._record_dropped("internal_error", len(group))
            if dropped_ids:
                self._remove_from_journal(dropped_ids)
        if self._is_write_requested:
            self._is_write_requested = False
            self._store_queue.request_flush()

    def _process_group(self, calls: list[QueuedCall]) -> list[str]:
        """Process calls that have the same settings. Return the ids of those that were queued for the store."""
        settings = calls[0][1].settings
        batch, limits = self._processor.process(calls, settings), settings.limits
        call_ids = [call.record.id for call in batch.calls]
        if journal := self._journal:
            journal.mark_exported(call_ids)
        recent_calls = self._encode_recent_calls(calls, batch) if settings.store_text else {}
        spool = self._get_spool(settings)
        write = _PendingWrite(batch, recent_calls, spool if spool and spool.try_append(batch) else None)
        size = batch.size + sum(map(len, recent_calls.values()))
        is_queued = self._store_queue.put(write, size, limits.pending_calls, limits.pending_megabytes << 20)
        if is_queued or self._put_over_limit(self._store_queue, write, size):
            if write.spool is None and not self._has_long_batches():
                self._store_queue.request_flush()
            return call_ids
        if write.spool is not None:
            write.spool.release()
        self._record_dropped("store_behind", len(call_ids))
        return []

    def _encode_recent_calls(self, calls: list[QueuedCall], batch: CallBatch) -> dict[str, bytes]:
        """Return the answered calls whose text `batch` does not store, for `RecentCalls`."""
        call_ids = {item.record.id for item in batch.calls if item.content is None and item.record.status != "error"}
        payloads = {}
        for call, analysis in calls:
            if call.id in call_ids and call.missing_content_reason is None and call.request_size <= MAX_CALL_BYTES:
                payload = encode_call(replace(call, reply=analysis.outcome.reply, response_body=None))
                if payload and len(payload) <= MAX_CALL_BYTES:
                    payloads[call.id] = payload
        return payloads

    def _write_calls(self, items: list[_PendingWrite | Callable[[], object]]) -> None:
        for _, members in groupby(items, key=lambda item: id(item if callable(item) else item.batch.settings)):
            group = list(members)
            writes = [item for item in group if isinstance(item, _PendingWrite)]
            call_ids = [call.record.id for write in writes for call in write.batch.calls]
            with self._telemetry.capture_internal_errors("store"):
                if callable(group[0]):
                    group[0]()
                elif writes:
                    settings, batches = writes[0].batch.settings, [write.batch for write in writes]
                    recent_calls = {key: value for write in writes for key, value in write.recent_calls.items()}
                    self._client.write(protocol.WriteCalls(settings, batches, recent_calls), settings, len(call_ids))
            if call_ids:
                self._remove_from_journal(call_ids)
            for write in writes:
                if write.spool is not None and not self._is_detached:
                    write.spool.release()

    def _write_feedback(self, requests: list[FeedbackRequest | ReviewRequest]) -> None:
        with self._telemetry.capture_internal_errors("feedback"):
            self._flush_calls(time.monotonic() + _SYNC_TIMEOUT_SECONDS)  # The requests' calls may still be queued.
            settings = self._get_settings()
            for request in requests:
                if isinstance(request, ReviewRequest):
                    self._client.write(protocol.WriteReview(settings, request), settings, 1)
            self._client.write_feedback([item for item in requests if isinstance(item, FeedbackRequest)], settings)
        self._remove_from_journal(map(id, requests))

    def _record_dropped(self, reason: str, count: int) -> None:
        self._has_dropped = True
        self._telemetry.record_dropped(reason, count)


def _preload_source_discovery() -> None:
    """Load its modules and patterns now, so that the first sampled call does not delay its batch, or a scrape."""
    with fork_guard:
        from llmguard.evidence import may_have_sources

        may_have_sources(Transcript("", Prompt((Message("system", "Be brief."), Message("user", "What is new?")))))


def _get_group_key(queued: QueuedCall) -> Hashable:
    """A group is rolled up under one timestamp, so calls are split by the minute in which they ended."""
    call, analysis = queued
    return id(analysis.settings), analysis.is_exported, (call.timestamp + call.latency_seconds) // 60

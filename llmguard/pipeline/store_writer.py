"""Write calls, feedback and review requests to one open store, and queue the jobs that follow from them.

Feedback is compared with the model's output, stored and counted once, and its correction is queued for review.
"""

import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Protocol

import sqlalchemy as sa
from msgspec.structs import asdict, replace

from llmguard import edits
from llmguard._utils.ids import generate_call_id
from llmguard.edits.fingerprints import MAX_RECENT_CALLS, FieldNameHistory, Occurrence, RecurringNames
from llmguard.errors import InputError, StoreError
from llmguard.masking import Masker
from llmguard.pipeline.feedback import FeedbackRequest, report_invalid_feedback
from llmguard.pipeline.recent_calls import RecentCalls
from llmguard.pipeline.run_writer import RunWriter
from llmguard.pipeline.storage_policy import CallBatch, PendingCall, ReviewRequest
from llmguard.records import (
    SCORE_JOB,
    Call,
    Clock,
    Feedback,
    FeedbackOutcome,
    InMemoryJob,
    Job,
    Labels,
    Transcript,
    TranscriptJob,
)
from llmguard.settings import Settings
from llmguard.store import Store, calls, error_handling, jobs, metrics, templates
from llmguard.store.engine import IN_MEMORY_URL
from llmguard.store.retention import resolve_limits
from llmguard.telemetry import Telemetry
from llmguard.telemetry.metrics import MetricBatch

_MIN_ACCEPTED_RATING = 3

_QUEUE_DEPTH_TTL_SECONDS = 5


class FeedbackWriter:
    """Records feedback within the transaction `db`. Call `insert_texts` and `build_metrics` after the last one."""

    def __init__(
        self,
        db: sa.Connection,
        mask_key: bytes,
        settings: Settings,
        telemetry: Telemetry,
        history: FieldNameHistory,
        recent_calls: RecentCalls,
    ) -> None:
        self._db = db
        self._mask_key = mask_key
        self._recent_calls = recent_calls
        self._masker = Masker(mask_key, settings.registered_secrets)
        self._settings = settings
        self._telemetry = telemetry
        self._history = history
        self._list_recent_calls = cache(self._load_recent_calls)
        self._changes: dict[str, tuple[Feedback | None, Feedback]] = {}  # Before and after, by call id.
        self._new_texts: dict[str, tuple[Transcript, set[str]]] = {}  # With their review reasons, by call id.

    def record_feedback(self, request: FeedbackRequest) -> bool:
        """Return False if `request.labels` is None and its call is not in the store, so that the caller can retry."""
        call = calls.get_call(self._db, request.call_id)
        labels = call.labels if call else request.labels
        if labels is None:
            return False
        user_id = (call and call.user_id) or request.user_id
        session_id = call.session_id if call else None
        try:
            result, original = self._compare_with_output(request, labels, user_id or session_id, call is not None)
        except InputError as error:
            report_invalid_feedback(self._telemetry, error)
            return True
        previous = calls.get_feedback(self._db, request.call_id)
        if previous and request.final is None and request.accepted is None:
            result = replace(previous, at=request.timestamp, rating=request.rating)
        elif previous and request.rating is None:
            result = replace(result, rating=previous.rating)
        if not calls.upsert_feedback(self._db, result, user_id) and previous is None:
            return True  # Another process has just counted the same feedback.
        self._changes[result.call_id] = (self._changes.get(result.call_id, (previous,))[0], result)
        has_changed = previous is None or (previous.outcome, previous.final) != (result.outcome, result.final)
        if has_changed and result.outcome != "accepted" and self._settings.store_text:
            self._queue_for_review(result, original, call, user_id)
        return True

    def insert_texts(self) -> None:
        """Insert all new texts at once, because `calls.insert_texts` orders its row locks only within one call."""
        rows = [calls.build_text_row(key, text, sorted(reasons)) for key, (text, reasons) in self._new_texts.items()]
        if rows:
            calls.insert_texts(self._db, rows)

    def build_metrics(self) -> MetricBatch:
        """Count each call's last feedback, because a counter cannot take back one that was replaced."""
        batch = self._telemetry.create_batch()
        for previous, result in self._changes.values():
            labels = self._telemetry.label_limiter.limit_labels(result.labels, self._settings)
            batch.add_feedback(labels, result, previous)
        return batch

    def _compare_with_output(
        self, request: FeedbackRequest, labels: Labels, user: str | None, is_stored: bool
    ) -> tuple[Feedback, str | None]:
        """Return the feedback, and `request.original` masked."""
        call_id, final, original = request.call_id, request.final, request.original
        diff = edits.Edits(edited=False) if final is None else self._find_edits(request, labels.workflow, user)
        outcome = _get_outcome(request, diff.edited)
        if is_stored and outcome != "accepted" and self._settings.store_text:
            self._store_recent_text(call_id, outcome)
        has_text = final is not None or original is not None
        transcript = self._get_transcript(call_id) if has_text else None
        has_original = transcript is not None or original is not None
        masked_final = masked_original = None
        if has_original and outcome != "accepted":
            texts = self._masker.mask_in_context(
                [final.text if final else "", original or ""], transcript or Transcript("")
            )
            masked_final, masked_original = texts[0] if final else None, None if original is None else texts[1]
        distance = None
        if final is not None and diff.is_text and original is not None:
            distance = edits.compute_edit_distance(original, final.text)
        elif diff.is_text and transcript is not None:
            distance = edits.compute_edit_distance(transcript.answer, masked_final or "") if diff.edited else 0.0
        stored_final = masked_final if self._settings.store_text else None
        result = Feedback(
            call_id, request.timestamp, labels, outcome, request.rating, distance, diff.fields, stored_final
        )
        return result, masked_original

    def _store_recent_text(self, call_id: str, reason: str) -> None:
        """Store the text of a call that has none, if it is still in memory."""
        content = self._recent_calls.load_content(call_id)
        if content is None or self._get_transcript(call_id) is not None:
            return
        if (transcript := content.mask(self._mask_key)) is not None:
            self._new_texts[call_id] = transcript, {reason}

    def _get_transcript(self, call_id: str) -> Transcript | None:
        return self._new_texts[call_id][0] if call_id in self._new_texts else calls.get_transcript(self._db, call_id)

    def _find_edits(self, request: FeedbackRequest, workflow_name: str, user: str | None) -> edits.Edits:
        call_id, workflow = request.call_id, self._settings.get_workflow(workflow_name)
        fingerprints = request.fingerprints or calls.get_fingerprints(self._db, call_id)
        required = frozenset(name for path in workflow.required for name in path.split("."))
        list_recent_calls = partial(self._list_recent_calls, workflow_name)
        names = RecurringNames(self._history, workflow_name, (call_id, user), required, list_recent_calls)
        if request.original is not None:
            field_names = edits.get_schema_names(fingerprints) or names
            return edits.compare_values(request.original, request.final, workflow.reply_schema, field_names)
        if not fingerprints:
            raise InputError("the receipt was read before the call had any output")
        return edits.compare_with_fingerprints(call_id, fingerprints, request.final, names)

    def _load_recent_calls(self, workflow: str) -> list[tuple[Occurrence, edits.KeySet]]:
        rows = calls.list_recent_fingerprints(self._db, workflow, MAX_RECENT_CALLS)
        return [((call_id, user), edits.KeySet(call_id, fingerprints)) for call_id, user, fingerprints in rows]

    def _queue_for_review(self, result: Feedback, original: str | None, call: Call | None, user_id: str | None) -> None:
        if call is None and original is None:
            return
        call = call or self._add_placeholder_call(result, user_id)
        if call.id in self._new_texts:
            self._new_texts[call.id][1].add(result.outcome)
        elif not calls.flag_for_review(self._db, call.id, result.outcome) and original is not None:
            self._new_texts[call.id] = Transcript(original), {result.outcome}

    def _add_placeholder_call(self, result: Feedback, user_id: str | None) -> Call:
        """Store a call with no attempts for `result`. It has a new id, because the real call may still arrive."""
        call_id = generate_call_id(result.at)
        call = Call(call_id, result.at, **asdict(result.labels), status="ok", latency_ms=0, attempts=0, user_id=user_id)
        calls.insert_calls(self._db, [calls.build_call_row(call)])
        calls.upsert_feedback(self._db, replace(result, call_id=call_id), user_id)
        return call


def _get_outcome(request: FeedbackRequest, is_edited: bool) -> FeedbackOutcome:
    if request.final is None and request.accepted is None:
        return "accepted" if (request.rating or 0) >= _MIN_ACCEPTED_RATING else "rejected"
    if request.accepted is not None and not request.accepted:
        return "rejected"
    return "edited" if is_edited else "accepted"


class JobQueue(Protocol):
    """The pipeline's view of the worker that runs a store's jobs in this process."""

    def notify(self) -> None:
        """Signal that jobs were added to the store."""

    def notify_activity(self, *, is_urgent: bool) -> None:
        """Signal that the periodic tasks have new rows, which `is_urgent` if they may raise an alert or need review."""

    def submit(self, job: InMemoryJob, size: int) -> None:
        """Queue a job that cannot be stored and that holds `size` bytes."""

    def count_jobs(self) -> int: ...

    def close(self) -> None: ...


class StoreWriter:
    """Thread-safe. Each `write_*` method is one transaction, and raises if the store fails."""

    def __init__(
        self,
        url: str,
        telemetry: Telemetry,
        clock: Clock,
        recent_calls: RecentCalls,
        create_job_queue: Callable[[Store], JobQueue],
    ) -> None:
        self._recent_calls = recent_calls
        self._prepared_settings: Settings | None = None
        self._feedback_lock = threading.Lock()  # Guards `_field_history`.
        self._store = _open_store(url, telemetry)
        self.mask_key = self._store.mask_key
        self._field_history = FieldNameHistory()
        self.job_queue = create_job_queue(self._store)
        self._create_job_queue = create_job_queue
        self._stored_call_count = 0
        self._reopen_lock = threading.Lock()
        self._telemetry = telemetry
        self._clock = clock
        self._queue_depth = 0
        self._queue_depth_expiry = 0.0

    def close(self) -> None:
        self.job_queue.close()
        self._store.close()

    def is_store_deleted(self) -> bool:
        return self._store.is_deleted()

    def find_stored_ids(self, call_ids: Sequence[str]) -> set[str]:
        with self._store.read() as db:
            return calls.find_stored_ids(db, call_ids)

    def write_calls(self, batches: Sequence[CallBatch], settings: Settings) -> None:
        pending_calls = [call for batch in batches for call in batch.calls]
        if not pending_calls and not any(batch.final_call_ids for batch in batches):
            return
        self._prepare_store(settings)
        run_writer = RunWriter(self._store, pending_calls, settings, self._recent_calls)
        pending_calls = run_writer.pending_calls
        results = [(call, call.content.mask(self._store.mask_key)) for call in pending_calls if call.content]
        masked = [(call, transcript) for call, transcript in results if transcript is not None]
        stored = masked if settings.store_text else []
        ids_to_score = [call.record.id for call, _ in stored if call.should_score]
        queued_ids = ids_to_score[: self._get_queue_capacity(settings)] if ids_to_score else []
        self._insert_calls(batches, pending_calls, stored, queued_ids, run_writer)
        self._stored_call_count += len(pending_calls)
        dropped_counts = {"too_large": len(results) - len(masked), "jobs_full": len(ids_to_score) - len(queued_ids)}
        for reason, count in dropped_counts.items():
            if count:
                self._telemetry.record_dropped(reason, count)
        if queued_ids:
            self._queue_depth += len(queued_ids)
            self.job_queue.notify()
        self.job_queue.notify_activity(is_urgent=any("failed" in call.reasons for call in pending_calls))
        self._submit_in_memory_jobs(pending_calls, [] if settings.store_text else masked)

    def write_feedback(self, requests: Sequence[FeedbackRequest], settings: Settings) -> list[FeedbackRequest]:
        """Return the requests that were not written because their call is not in the store."""
        self._prepare_store(settings)
        with self._feedback_lock, self._store.write() as db:
            mask_key, history = self._store.mask_key, self._field_history
            writer = FeedbackWriter(db, mask_key, settings, self._telemetry, history, self._recent_calls)
            unmatched = [request for request in requests if not writer.record_feedback(request)]
            writer.insert_texts()
            batch = writer.build_metrics()
            metrics.add_rollups(db, [(self._clock(), batch)])
        with self._telemetry.capture_internal_errors("feedback"):  # The feedback is stored, so it is not dropped.
            self._telemetry.metrics.publish(batch)
        self.job_queue.notify_activity(is_urgent=True)
        return unmatched

    def write_review(self, review: ReviewRequest) -> None:
        transcript = review.content.mask(self._store.mask_key)
        with self._store.write() as db:
            if transcript is None or calls.get_call(db, review.call_id) is None:
                self._telemetry.record_dropped("consistency_review")
            elif not calls.flag_for_review(db, review.call_id, review.reason):
                calls.insert_texts(db, [calls.build_text_row(review.call_id, transcript, [review.reason])])

    def _prepare_store(self, settings: Settings) -> None:
        """Save the retention settings. If the store's file was deleted, create a new one and count the lost calls."""
        with self._reopen_lock:
            if self._store.reopen_if_deleted() or self._store.mask_key != self.mask_key:
                self._telemetry.record_dropped("store_deleted", self._stored_call_count)
                self.mask_key, self._stored_call_count, self._queue_depth = self._store.mask_key, 0, 0
                self.job_queue.close()
                self.job_queue, self._prepared_settings = self._create_job_queue(self._store), None
        if self._prepared_settings is not settings:
            resolve_limits(self._store, settings, is_writer=True)
            self._prepared_settings = settings

    def _insert_calls(
        self,
        batches: Sequence[CallBatch],
        pending_calls: list[PendingCall],
        transcripts: list[tuple[PendingCall, Transcript]],
        queued_ids: list[str],
        run_writer: RunWriter,
    ) -> None:
        scoring_ids = set(queued_ids)
        call_rows = [calls.build_call_row(call.record, call.fingerprints, call.verdict) for call in pending_calls]
        text_rows = [
            calls.build_text_row(call.record.id, transcript, call.reasons, scoring=call.record.id in scoring_ids)
            for call, transcript in transcripts
        ]
        final_call_ids = [call_id for batch in batches for call_id in batch.final_call_ids]
        definitions = [call.template.mask(self._store.mask_key) for call in pending_calls if call.template]
        try:
            with self._store.write() as db:
                if call_rows:
                    calls.insert_calls(db, call_rows)
                if definitions:
                    templates.upsert_templates(db, definitions)
                if all_text_rows := text_rows + run_writer.list_step_texts(db):
                    calls.insert_texts(db, all_text_rows)
                # Every transaction locks text nodes before rollups.
                metrics.add_rollups(db, [(batch.timestamp, batch.metrics) for batch in batches])
                if queued_ids:
                    jobs.enqueue_jobs(db, [Job(SCORE_JOB, call_id) for call_id in queued_ids])
                run_metrics = run_writer.write_runs(db, final_call_ids, self._telemetry, self._clock())
        except sa.exc.IntegrityError:
            # Either an earlier attempt committed before its connection was lost, or two processes received a span.
            stored_ids = self.find_stored_ids([call.record.id for call in pending_calls])
            if not stored_ids:
                raise
            if new_calls := [call for call in pending_calls if call.record.id not in stored_ids]:
                new_transcripts = [item for item in transcripts if item[0].record.id not in stored_ids]
                self._insert_calls(batches, new_calls, new_transcripts, list(scoring_ids - stored_ids), run_writer)
            return
        if run_metrics is not None:
            self._telemetry.metrics.publish(run_metrics)
            self.job_queue.notify()  # A finished run may have a job for the judge.

    def _submit_in_memory_jobs(
        self, pending_calls: list[PendingCall], unstored_transcripts: list[tuple[PendingCall, Transcript]]
    ) -> None:
        for call, transcript in unstored_transcripts:
            if call.should_score and call.content is not None:
                self.job_queue.submit(TranscriptJob(call.record, transcript), call.content.size)
        for call in pending_calls:
            if call.consistency_job is not None:
                self.job_queue.submit(call.consistency_job, len(call.consistency_job.replay.body))

    def _get_queue_capacity(self, settings: Settings) -> int:
        max_depth = settings.limits.queued_jobs
        if time.monotonic() > self._queue_depth_expiry or self._queue_depth >= max_depth:
            with self._store.read() as db:
                self._queue_depth = jobs.get_queue_depth(db)
            self._queue_depth_expiry = time.monotonic() + _QUEUE_DEPTH_TTL_SECONDS
        return max(0, max_depth - self._queue_depth)


def _open_store(url: str, telemetry: Telemetry) -> Store:
    """Open the store at `url`, or an in-memory store if `url` is a SQLite file that cannot be written."""
    try:
        return Store.open(url)
    except StoreError as error:
        if not url.startswith("sqlite") or not error_handling.is_read_only_error(error):
            raise
        telemetry.warn_once("store in memory", f"{error}; the store is in memory, and is lost when this process ends")
        return Store.open(IN_MEMORY_URL)

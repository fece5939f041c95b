"""The job handlers, and the dispatcher that the embedded and the PostgreSQL worker share.

To add a kind of stored job, implement `JobHandler` and add it to `JOB_HANDLERS`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, assert_never

import sqlalchemy as sa
from msgspec.structs import replace

from llmguard.errors import LLMGuardError
from llmguard.records import (
    JUDGE_RUN_JOB,
    JUDGE_SESSION_JOB,
    SCORE_JOB,
    Assessment,
    Call,
    ConsistencyJob,
    InMemoryJob,
    Job,
    RunKind,
    Score,
    Transcript,
    TranscriptJob,
    UnscoredReason,
)
from llmguard.review.recalibration import load_adjustment
from llmguard.review.routing import triage_conversation
from llmguard.review.subjects import build_reply_message, load_conversation
from llmguard.scoring import Grounding, Scorer
from llmguard.scoring.scorer import score_conversation
from llmguard.store import calls, conversations, jobs
from llmguard.store.metrics import add_rollups
from llmguard.telemetry.metrics import MetricBatch
from llmguard.worker.context import MAX_ATTEMPTS, WorkerContext


def _build_unscored(category: UnscoredReason, reason: str) -> Score:
    return Score("unscored", Assessment("unscored", reason=reason, unscored_reason=category))


_SKIPPED_SCORE = _build_unscored("cpu_limit", "skipped at random, because answers arrive faster than they are scored")
_FAILED_SCORE = _build_unscored("scoring_failed", f"scoring job failed after {MAX_ATTEMPTS} attempts")


@contextmanager
def _write_scores(context: WorkerContext) -> Iterator[tuple[sa.Connection, MetricBatch]]:
    """Yield a transaction, and a batch that is added to the rollups and, after the commit, published."""
    metrics = context.telemetry.create_batch()
    with context.store.write() as db:
        yield db, metrics
        add_rollups(db, [(context.clock(), metrics)])
    context.telemetry.metrics.publish(metrics)


class JobHandler(Protocol):
    """Runs stored jobs of one kind. It must be thread-safe and idempotent, because a job may run more than once."""

    def run_job(self, key: str) -> None:
        """Do the work. If this raises, the job is retried."""

    def mark_job_failed(self, key: str) -> None:
        """Record that the job has raised, or has terminated its process, `MAX_ATTEMPTS` times."""


class ScoreJobHandler:
    """Grounds and judges one call. Only the first score of a call is stored and counted."""

    def __init__(self, context: WorkerContext, scorer: Scorer) -> None:
        self._context = context
        self._store = context.store
        self._scorer = scorer

    def run_job(self, key: str) -> None:
        with self._store.read() as db:
            call, transcript = calls.get_call(db, key), calls.get_transcript(db, key)
            is_scored = calls.get_score(db, key) is not None
        if call is not None and transcript is not None and not is_scored:
            self.score_transcript(call, transcript, store_text=self._context.get_settings().store_text)

    def mark_job_failed(self, key: str) -> None:
        with self._store.read() as db:
            call = calls.get_call(db, key)
        if call is not None:
            self._context.telemetry.record_dropped("job_failed")
            self._save_score(call, _FAILED_SCORE, had_sources=False)

    def score_transcript(self, call: Call, transcript: Transcript, *, store_text: bool) -> None:
        """Raise only on a failure of the store or of the scorer process, after which a retry may succeed."""
        adjust = load_adjustment(self._store, call.workflow, self._scorer.grounding.recalibrate)
        model = call.served_model or call.model
        try:
            # Only sampled calls are judged, so that a burst of failed checks cannot use up the judge's budget.
            score = self._scorer.score(transcript, call.workflow, call.checks, call.sampled, adjust=adjust, model=model)
        except LLMGuardError as error:
            score = _build_unscored("scoring_failed", str(error))
        if not store_text:
            score = _remove_text(score)
        self._save_score(call, score, had_sources=score.assessment.unscored_reason != "no_sources")

    def skip_calls(self, skipped_calls: Sequence[Call]) -> None:
        """Record that `skipped_calls` were skipped by load shedding."""
        with _write_scores(self._context) as (db, metrics):
            for call in skipped_calls:
                self._insert_score(db, metrics, call, _SKIPPED_SCORE, had_sources=False)

    def skip_stored_jobs(self, max_count: int) -> int:
        """Remove up to `max_count` of the oldest new scoring jobs, skip their calls, and return their number."""
        with _write_scores(self._context) as (db, metrics):
            call_ids = jobs.pop_new_jobs(db, SCORE_JOB, max_count)
            for call in filter(None, [calls.get_call(db, call_id) for call_id in call_ids]):
                self._insert_score(db, metrics, call, _SKIPPED_SCORE, had_sources=False)
        return len(call_ids)

    def _save_score(self, call: Call, score: Score, *, had_sources: bool) -> None:
        with _write_scores(self._context) as (db, metrics):
            is_first = self._insert_score(db, metrics, call, score, had_sources=had_sources)
        if is_first:
            with self._context.telemetry.capture_internal_errors("spans"):
                self._context.telemetry.write_score_span(call, score)

    def _insert_score(
        self, db: sa.Connection, metrics: MetricBatch, call: Call, score: Score, *, had_sources: bool
    ) -> bool:
        """Return False, and count nothing, if `call` already has a score."""
        is_first = calls.insert_score(db, call, score, self._context.clock())
        if is_first and call.sampled:
            labels = self._context.telemetry.label_limiter.limit_labels(call.labels, self._context.get_settings())
            metrics.add_score(labels, call, score, had_sources=had_sources)
        return is_first


def _remove_text(score: Score) -> Score:
    findings = tuple(replace(finding, claim="", evidence=None, detail="") for finding in score.assessment.findings)
    judged = tuple(item if item.score is None else replace(item, reason="") for item in score.judged)
    return replace(score, assessment=replace(score.assessment, claims=(), findings=findings), judged=judged)


class _PendingConversation(NamedTuple):
    kind: RunKind
    id: str
    last_call: Call


class ConversationJobHandler:
    """Judges a finished run or an idle session as a whole, once per last call."""

    def __init__(self, kind: RunKind, context: WorkerContext, scorer: Scorer) -> None:
        self._kind = kind
        self._context = context
        self._judge = scorer.judge

    def run_job(self, key: str) -> None:
        with self._context.store.read() as db:
            if self._judge is None or (pending := self._find_pending(db, key)) is None:
                return
            transcript = load_conversation(db, pending.kind, pending.last_call)
        if transcript is not None:
            prompt = replace(transcript.prompt, messages=(*transcript.prompt.messages, build_reply_message(transcript)))
            self._save_score(pending, score_conversation(self._judge, prompt, transcript.sources))

    def mark_job_failed(self, key: str) -> None:
        with self._context.store.read() as db:
            pending = self._find_pending(db, key)
        if pending is not None:
            self._context.telemetry.record_dropped("job_failed")
            self._save_score(pending, _FAILED_SCORE)

    def _find_pending(self, db: sa.Connection, key: str) -> _PendingConversation | None:
        """Return the conversation `key`, or None if it is already judged or is not to be judged."""
        kind, rows = self._kind, conversations.list_calls(db, self._kind, key)
        if kind == "session" and (run_id := conversations.find_only_run(rows)):
            kind, key = "run", run_id
        # A single call is judged as an answer.
        last_call = calls.get_call(db, rows[-1].id) if len(rows) > 1 else None
        if last_call is None or not last_call.sampled:
            return None
        is_judged = conversations.get_item_score(db, calls.build_item_id(last_call.id, kind)) is not None
        is_low_risk = self._context.get_settings().get_workflow(last_call.workflow).risk == "low"
        return None if is_judged or is_low_risk else _PendingConversation(kind, key, last_call)

    def _save_score(self, pending: _PendingConversation, score: Score) -> None:
        (kind, conversation_id, last_call), settings = pending, self._context.get_settings()
        with _write_scores(self._context) as (db, metrics):
            if conversations.insert_score(db, kind, conversation_id, last_call.id, score):
                triage_conversation(db, settings, calls.build_item_id(last_call.id, kind), last_call, score)
                labels = self._context.telemetry.label_limiter.limit_labels(last_call.labels, settings)
                metrics.add_conversation_score(labels, kind, score)


# By `Job.kind`.
JOB_HANDLERS: dict[str, Callable[[WorkerContext, Scorer], JobHandler]] = {
    SCORE_JOB: ScoreJobHandler,
    JUDGE_RUN_JOB: functools.partial(ConversationJobHandler, "run"),
    JUDGE_SESSION_JOB: functools.partial(ConversationJobHandler, "session"),
}


class JobDispatcher:
    """Passes each job to its handler. `grounding` replaces in-process grounding."""

    def __init__(self, context: WorkerContext, grounding: Grounding | None = None) -> None:
        self.settings = context.get_settings()
        self._context = context
        self._scorer = Scorer(self.settings, context.store, grounding, telemetry=context.telemetry)
        self.score_handler = ScoreJobHandler(context, self._scorer)
        self._handlers = {kind: create_handler(context, self._scorer) for kind, create_handler in JOB_HANDLERS.items()}

    def run_stored_job(self, job: Job, attempt: int) -> None:
        """`attempt` starts at 1. If this returns, the job can be removed from the queue."""
        handler = self._handlers[job.kind]
        if attempt <= MAX_ATTEMPTS:
            handler.run_job(job.key)
        else:
            handler.mark_job_failed(job.key)

    def run_in_memory_job(self, job: InMemoryJob) -> None:
        match job:
            case TranscriptJob():
                self.score_handler.score_transcript(job.call, job.transcript, store_text=False)
            case ConsistencyJob():
                from llmguard.experiments.live_consistency import measure_consistency  # Imports httpx.

                measure_consistency(job, self._context.store, self.settings, self._context.telemetry)
            case _:
                assert_never(job)

    def close(self) -> None:
        self._scorer.close()

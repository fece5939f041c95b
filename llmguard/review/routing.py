"""Route each stored call to automatic approval, automatic rejection or the review queue."""

import functools
import hashlib
import time
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from llmguard.records import SAFETY_CHECKS, Call, Score, Verdict
from llmguard.review.coverage import CPU_LIMIT_REASON
from llmguard.settings import ReviewSettings, Settings
from llmguard.store import Store, review, review_results, sql
from llmguard.store.calls import decode_call, get_score
from llmguard.store.metrics import DAY
from llmguard.store.review import ReviewItem

Decision = Literal["approved", "rejected", "person", "skipped"]

APPROVAL_THRESHOLDS = {"low": 0.75, "standard": 0.75, "high": 0.95}
URGENT_STRATUM = "urgent"  # Sorted ahead of the other strata.
MANUAL_STRATUM = "picked"  # Calls that a reviewer selected. They represent no other calls.
CONVERSATION_STRATUM = "conversation"  # Whole runs and sessions, which the rates of answers exclude.

REASON_DESCRIPTIONS = {
    "leak": "A leak is confirmed.",
    "suspected_leak": "A safety check failed, so it can't be approved automatically.",
    "failed_check": "A check failed.",
    "user_rejected": "The user rejected this answer.",
    "user_edited": "The user edited this answer.",
    "inconsistent": "Asked again, the model gave different answers.",
    "check_error": "A check could not run, and unknown is not a pass.",
    "unscored": "It could not be fully scored, and unknown is not a pass.",
    CPU_LIMIT_REASON: "Scoring skipped it at random, to stay within the CPU limit.",
    "very_low_confidence": "Its confidence is under this workflow's threshold for rejection.",
    "low_confidence": "Its confidence is too low to approve it automatically, and too high to reject it.",
    "serious_finding": "Its confidence is high, but scoring found something serious.",
    "confident": "Its confidence reaches this workflow's threshold for approval.",
    "audit": "It was approved automatically, and drawn for the audit of approvals.",
    "random": "It was drawn at random from all traffic, to measure the true failure rate.",
}
# The reasons that a reviewer may read before labeling. The others reveal the scores or the automatic decision.
VISIBLE_REASONS = ("suspected_leak", "user_rejected", "user_edited", "inconsistent", "check_error")
_REASONS_BY_FLAG = {"rejected": "user_rejected", "edited": "user_edited", "inconsistent": "inconsistent"}

TRIAGE_BATCH_SIZE = 250

_INITIAL_LEASE_FIELDS = {"dealt": False, "leased_to": None, "leased_until": 0.0}


class RoutingResult(NamedTuple):
    decision: Decision
    reason: str
    stratum: str
    prediction: float
    weight: float
    inclusion: float
    queued: bool


class ReviewPolicy:
    """The review settings of one workflow: `[review]`, overridden by the workflow's `review` table."""

    def __init__(self, settings: Settings, workflow_name: str) -> None:
        workflow = settings.get_workflow(workflow_name)
        overrides = workflow.review.model_dump(exclude_unset=True) if workflow.review else {}
        self.settings: ReviewSettings = settings.review.model_copy(update=overrides)
        threshold = self.settings.approve_from
        self.approve_from = APPROVAL_THRESHOLDS[workflow.risk] if threshold is None else threshold

    def route(
        self,
        call: Call,
        flags: Collection[str],
        verdict: Verdict | None,
        confidence: float | None,
        *,
        is_skipped: bool = False,
    ) -> RoutingResult:
        """Route `call`. `is_skipped` means that it has no score because of `limits.cpu_share`."""
        decision, reason = self._decide(call, flags, verdict, confidence)
        if is_skipped and reason == "unscored":
            # Skipped calls form a stratum that is reviewed only at `random_share`, which keeps the rates unbiased.
            decision, reason = "skipped", CPU_LIMIT_REASON
        is_sampled = call.sampled and call.sample_rate > 0
        random_probability = min(1.0, self.settings.random_share / call.sample_rate) if is_sampled else 0.0
        audit_probability = self.settings.audit_share if decision == "approved" else 0.0
        inclusion, queued = 1.0, True
        if decision != "person":
            inclusion = 1 - (1 - random_probability) * (1 - audit_probability)
            if hash_to_unit_interval(call.id, "audit") < audit_probability:
                reason = "audit"
            elif hash_to_unit_interval(call.id, "random") < random_probability:
                reason = "random"
            else:
                queued = False
        prediction = 1.0 if call.failed_checks else 0.5 if confidence is None else 1 - confidence
        stratum = URGENT_STRATUM if reason == "suspected_leak" else decision
        return RoutingResult(
            decision, reason, stratum, prediction, 1 / call.sample_rate if is_sampled else 0, inclusion, queued
        )

    def requires_second_review(self, call_id: str) -> bool:
        return hash_to_unit_interval(call_id, "double") < self.settings.double_share

    def _decide(
        self, call: Call, flags: Collection[str], verdict: Verdict | None, confidence: float | None
    ) -> tuple[Decision, str]:
        if has_confirmed_leak(call):
            return "rejected", "leak"
        if any(name in SAFETY_CHECKS for name in call.failed_checks):
            return "person", "suspected_leak"
        if call.failed_checks:
            return "rejected", "failed_check"
        if flag_reasons := [reason for flag, reason in _REASONS_BY_FLAG.items() if flag in flags]:
            return "person", flag_reasons[0]
        if any(check.outcome == "error" for check in call.checks):
            return "person", "check_error"
        if confidence is None:
            return "person", "unscored"
        if round(confidence, 9) >= self.approve_from:  # 1 − 0.07 is below 0.93 in floating point.
            # The detector flags answers whose confidence is still above the default threshold.
            is_flagged = verdict == "reject" or (verdict == "review" and self.settings.approve_from is None)
            return ("person", "serious_finding") if is_flagged else ("approved", "confident")
        if confidence < self.settings.reject_below:
            return "rejected", "very_low_confidence"
        return "person", "low_confidence"


def has_confirmed_leak(call: Call) -> bool:
    return any(check.confirmed and check.outcome == "fail" for check in call.checks)


def compute_queue_priority(call_id: str, stratum: str) -> float:
    """Return a pseudo-random sort key, so that any prefix of the queue is an unbiased sample of it."""
    return hash_to_unit_interval(call_id, "turn") - (stratum == URGENT_STRATUM)


def hash_to_unit_interval(call_id: str, salt: str) -> float:
    """Hash the random suffix of `call_id` to a uniform value in [0, 1), independently for each `salt`."""
    return int.from_bytes(hashlib.blake2b(f"{salt}:{call_id[-20:]}".encode(), digest_size=6).digest()) / 2**48


def triage_pending_calls(store: Store, settings: Settings, timeout_seconds: float = 5) -> None:
    """Route pending calls in batches until none remain or `timeout_seconds` elapse. Runs at least one batch."""
    deadline = time.monotonic() + timeout_seconds
    with store.read() as db:
        has_pending = review.has_untriaged_texts(db)
    while has_pending:
        with store.write() as db:
            has_pending = triage_batch(db, settings) == TRIAGE_BATCH_SIZE and time.monotonic() < deadline


def triage_batch(db: sa.Connection, settings: Settings, call_id: str | None = None) -> int:
    rows = review.claim_untriaged_texts(db, TRIAGE_BATCH_SIZE, call_id)
    previous_items = review.lock_items(db, [row.id for row in rows])
    get_policy = functools.cache(functools.partial(ReviewPolicy, settings))
    items = []
    for row in rows:
        call = decode_call(row)
        routing = get_policy(row.workflow).route(
            call, sql.decode_set(row.reasons), row.verdict, row.confidence, is_skipped=_is_skipped(db, row)
        )
        item, previous = _build_item(call, routing, row.confidence), previous_items.get(row.id)
        items.append(_merge_previous_item(db, item, previous) if previous else item)
    review.upsert_items(db, items, replacing=previous_items.values())
    return len(rows)


def triage_conversation(db: sa.Connection, settings: Settings, item_id: str, last_call: Call, score: Score) -> None:
    """Route a newly judged run or session by its score alone. The checks of its calls have their own items."""
    call = replace(last_call, id=item_id, checks=())
    routing = ReviewPolicy(settings, call.workflow).route(call, (), score.verdict, score.confidence)
    routing = routing._replace(stratum=CONVERSATION_STRATUM, weight=0)
    review.upsert_items(db, [_build_item(call, routing, score.confidence)], replacing=[])


def _is_skipped(db: sa.Connection, call: sa.Row[Any]) -> bool:
    score = get_score(db, call.id) if call.verdict == "unscored" else None
    return score is not None and score.assessment.unscored_reason == CPU_LIMIT_REASON


def _build_item(call: Call, routing: RoutingResult, confidence: float | None) -> dict[str, Any]:
    item = routing._asdict()
    queued = item.pop("queued")
    return item | {
        "call_id": call.id,
        "workflow": call.workflow,
        "day": int(call.at) // DAY * DAY,
        "confidence": confidence,
        "state": "waiting" if queued else "closed",
        "turn": compute_queue_priority(call.id, routing.stratum) if queued else None,
        **_INITIAL_LEASE_FIELDS,
    }


def _merge_previous_item(db: sa.Connection, item: dict[str, Any], previous: ReviewItem) -> ReviewItem:
    """Return the rerouted `item` with the lease and the review state of `previous`."""
    item |= {name: previous[name] for name in _INITIAL_LEASE_FIELDS}
    if previous["state"] in ("closed", "waiting"):
        return item
    if previous["stratum"] == MANUAL_STRATUM:
        return dict(previous)
    review_results.update_result_stratum(db, item["call_id"], item["stratum"], item["inclusion"])
    return item | {"state": previous["state"], "turn": previous["turn"]}

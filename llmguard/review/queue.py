"""Assign review items to reviewers, store their labels, and combine a call's labels into a result or a dispute."""

import time
from collections.abc import Iterable, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any, Literal, NamedTuple, get_args

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from llmguard.errors import InputError, LimitError
from llmguard.masking import Masker
from llmguard.records import Transcript, get_output_text
from llmguard.review.routing import (
    CONVERSATION_STRATUM,
    MANUAL_STRATUM,
    ReviewPolicy,
    compute_queue_priority,
    has_confirmed_leak,
    triage_batch,
)
from llmguard.review.subjects import ReviewSubject, load_subject
from llmguard.settings import Settings
from llmguard.store import Store, review, review_results
from llmguard.store.review import ReviewItem
from llmguard.store.sql import Row

LabelRow = Row

Action = Literal["approve", "reject", "edit"]
Category = Literal["factual_error", "incomplete", "wrong_format", "tone"]

CATEGORIES: tuple[Category, ...] = get_args(Category)
MAX_NOTE_CHARS = 2000
MAX_DISPUTES = 100

_NO_TEXT_MESSAGE = "this call can't be labeled, because its text has expired or was not stored"
_ESCALATED_PRIORITY = -3.0
_ROUTING_COLUMNS = ("decision", "reason", "stratum", "confidence", "prediction", "weight", "inclusion")


class Resolution(NamedTuple):
    """The combined result of a call's labels. The first label applies while another review is pending."""

    state: Literal["second", "escalated", "done"]
    failed: bool
    category: str | None
    human_score: float | None
    note: str
    correction: str | None


def get_latest_labels(labels: Iterable[LabelRow]) -> list[LabelRow]:
    """Return each reviewer's latest label, ordered by the reviewer's first label."""
    return list({label.reviewer: label for label in labels}.values())


def select_effective_labels(labels: Sequence[LabelRow]) -> list[LabelRow]:
    """Return the labels that determine the result, from the full history `labels`.

    A new reviewer's label on a disputed call is a decision: from then on, the disputants' labels are excluded.
    """
    effective: dict[str, LabelRow] = {}
    overruled: set[str] = set()
    for label in labels:
        if label.reviewer in overruled:
            continue
        if label.reviewer not in effective and is_disputed(effective.values()):
            overruled.update(effective)
            effective.clear()
        effective[label.reviewer] = label
    return list(effective.values())


def _resolve_labels(labels: Sequence[LabelRow], *, needs_second_review: bool) -> Resolution:
    """Return the result of the full history `labels`. Conflicting labels escalate the call."""
    from llmguard.judge import normalize_rating  # Imports httpx, which the periodic tasks must not load.

    effective = select_effective_labels(labels)
    representative = max(effective, key=lambda label: (label.correction is not None, label.number))
    state: Literal["second", "escalated", "done"] = "done"
    if is_disputed(effective):
        state, representative = "escalated", effective[0]
    elif needs_second_review and len(get_latest_labels(labels)) == 1:
        state = "second"
    scores = [normalize_rating(label.score) for label in effective if label.score is not None]
    return Resolution(
        state,
        representative.action != "approve",
        representative.category,
        fmean(scores) if scores else None,
        representative.note,
        representative.correction,
    )


def is_disputed(labels: Iterable[LabelRow]) -> bool:
    """Return True if one of `labels` approves and another does not, or if two have different corrections."""
    return any(
        (first.action == "approve") != (second.action == "approve") or has_different_corrections(first, second)
        for first, second in combinations(labels, 2)
    )


def has_different_corrections(first: LabelRow, second: LabelRow) -> bool:
    """Return True if both labels have corrections, which differ by more than whitespace or JSON key order."""
    if first.correction is None or second.correction is None:
        return False
    return _normalize_correction(first.correction) != _normalize_correction(second.correction)


def _normalize_correction(text: str) -> str:
    try:
        return msgspec.json.encode(msgspec.json.decode(text), order="sorted").decode()
    except (msgspec.DecodeError, RecursionError):
        return " ".join(text.split())


class ReviewLabel(Struct, frozen=True):
    action: Action
    category: Category | None = None
    score: Literal[1, 2, 3, 4, 5] | None = None
    note: str = ""
    correction: str | None = None

    def __post_init__(self) -> None:
        if (self.category is None) != (self.action == "approve"):
            raise InputError(f"a category is required to reject or edit, and only then: {', '.join(CATEGORIES)}")
        if bool(self.correction and self.correction.strip()) != (self.action == "edit"):
            raise InputError("a corrected answer is required for an edit, and only then")
        if len(self.note) > MAX_NOTE_CHARS:
            raise LimitError(f"a note must have at most {MAX_NOTE_CHARS:,} characters, got {len(self.note):,}")


class Dispute(NamedTuple):
    call_id: str
    workflow: str
    labels: list[LabelRow]  # The conflicting labels.


def assign_next_item(store: Store, settings: Settings, reviewer: str, workflow: str | None = None) -> str | None:
    """Lease the next item to `reviewer` and return its call id, or None if no item is available."""
    with store.write() as db:
        while item := review.find_next_item(db, reviewer, workflow):
            call_id: str = item["call_id"]
            if review.has_text(db, call_id):
                lease_minutes = ReviewPolicy(settings, item["workflow"]).settings.lease_minutes
                review.lease_item(db, call_id, reviewer, lease_minutes * 60)
                return call_id
            review.delete_item(db, call_id)
    return None


def skip_review(store: Store, reviewer: str, call_id: str) -> None:
    with store.write() as db:
        if review.get_item(db, call_id):
            review.skip_item(db, call_id, reviewer)


def submit_label(
    store: Store,
    settings: Settings,
    reviewer: str,
    item_id: str,
    label: ReviewLabel,
    own_label_count: int | None = None,
) -> None:
    """Store `label`, which supersedes any earlier one by `reviewer`. The item need not be assigned or queued.

    `own_label_count` is the number of labels by `reviewer` that the form was built from. If there are others now,
    raise InputError, unless `label` repeats the latest, as it does when the response to a save was lost.
    """
    with store.write() as db:
        triage_batch(db, settings, item_id)
    with store.read() as db:
        subject = load_subject(db, item_id)
    if subject is None or subject.transcript is None:
        raise InputError(_NO_TEXT_MESSAGE)
    if label.action == "approve" and has_confirmed_leak(subject.call):
        raise InputError("an answer with a confirmed leak can't be approved")
    fields = _mask_label(Masker(store.mask_key, settings.registered_secrets), label, subject.transcript)
    if label.correction is not None and label.category != "wrong_format":
        _validate_correction(fields["correction"], get_output_text(subject.transcript))
    with store.write() as db:
        previous = review.lock_items(db, [item_id]).get(item_id)
        subject = load_subject(db, item_id)  # It may have been scored, or erased, since it was read.
        if subject is None or subject.transcript is None:
            raise InputError(_NO_TEXT_MESSAGE)
        if previous is None:
            raise InputError("this call has not been scored yet; try again shortly")
        labels = review_results.list_labels(db, item_id)
        own_labels = [row for row in labels if row.reviewer == reviewer]
        if own_labels and own_label_count not in (None, len(own_labels)):
            if fields.items() <= own_labels[-1]._asdict().items():
                return
            raise InputError("you have labelled this since the page was loaded. Save again to replace that label")
        is_blind = _needs_second_review(settings, previous) and previous["state"] in ("waiting", "second")
        row = {"call_id": item_id, "number": len(labels), "at": time.time(), "reviewer": reviewer, "blind": is_blind}
        review_results.insert_label(db, row | fields)
        _update_result(db, settings, previous, subject, reviewer)


def transfer_labels(store: Store, settings: Settings, old_name: str, new_name: str) -> None:
    """Reassign the labels of `old_name` to `new_name`, and update the results of calls that have several labels."""
    with store.write() as db:
        for call_id in review.rename_reviewer(db, old_name, new_name):
            if len(review_results.list_labels(db, call_id)) == 1:
                continue
            item = review.lock_items(db, [call_id]).get(call_id)
            subject = load_subject(db, call_id)
            if item and subject and subject.transcript:
                _update_result(db, settings, item, subject, new_name)


def list_disputes(db: sa.Connection) -> list[Dispute]:
    """Return up to `MAX_DISPUTES` open disputes, newest call first."""
    return [
        Dispute(
            item["call_id"], item["workflow"], select_effective_labels(review_results.list_labels(db, item["call_id"]))
        )
        for item in review.list_disputed_items(db, MAX_DISPUTES)
    ]


def list_visible_labels(db: sa.Connection, item: ReviewItem, reviewer: str) -> list[LabelRow]:
    """Return the labels that `reviewer` may see. While a blind second review is pending, only their own."""
    labels = review_results.list_labels(db, item["call_id"])
    return [label for label in labels if item["state"] != "second" or label.reviewer == reviewer]


def _mask_label(masker: Masker, label: ReviewLabel, transcript: Transcript) -> dict[str, Any]:
    """Return the fields of `label` masked, including values that are recognizable only from `transcript`."""
    note, correction = masker.mask_in_context([label.note, label.correction or ""], transcript)
    return msgspec.structs.asdict(label) | {"note": note, "correction": correction or None}


def _validate_correction(correction: str, output_text: str) -> None:
    if correction.split() == output_text.split():
        raise InputError("the correction is the same as the answer: change it, or reject the answer instead")
    if _is_json(output_text) and not _is_json(correction):
        raise InputError("the answer is JSON and the correction is not: fix it, or choose Wrong format")


def _is_json(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict | list | None)
    except (msgspec.DecodeError, RecursionError):
        return False


def _needs_second_review(settings: Settings, item: ReviewItem) -> bool:
    return bool(item["dealt"]) and ReviewPolicy(settings, item["workflow"]).requires_second_review(item["call_id"])


def _update_result(
    db: sa.Connection, settings: Settings, previous: ReviewItem, subject: ReviewSubject, reviewer: str
) -> None:
    """Resolve the labels of `subject`, and store its result and its item, whose locked row is `previous`."""
    needs_second_review = _needs_second_review(settings, previous) and previous["stratum"] != MANUAL_STRATUM
    resolution = _resolve_labels(
        review_results.list_labels(db, subject.item_id), needs_second_review=needs_second_review
    )
    item = _apply_resolution(previous, resolution, reviewer)
    review.upsert_items(db, [item], replacing=[previous])
    review_results.upsert_result(db, _build_result_row(subject, item, resolution))


def _apply_resolution(previous: ReviewItem, resolution: Resolution, reviewer: str) -> ReviewItem:
    priority = compute_queue_priority(previous["call_id"], previous["stratum"])
    priorities = {"second": priority, "escalated": _ESCALATED_PRIORITY + priority, "done": None}
    item = {**previous, "state": resolution.state, "turn": priorities[resolution.state]}
    if previous["leased_to"] == reviewer or resolution.state == "done":
        item |= {"leased_to": None, "leased_until": 0.0}
    if not previous["dealt"] and previous["stratum"] != CONVERSATION_STRATUM:
        item |= {"stratum": MANUAL_STRATUM, "inclusion": 1.0}
    return item


def _build_result_row(subject: ReviewSubject, item: ReviewItem, resolution: Resolution) -> dict[str, Any]:
    call, transcript, score = subject.call, subject.transcript, subject.score
    assert transcript is not None
    # The error in a rejected conversation can be in any turn, so only a correction makes its last reply a test case.
    is_test_case = resolution.failed and (subject.kind is None or resolution.correction is not None)
    judge_scores = [result.score for result in score.judged if result.score is not None] if score else []
    is_judged = score is not None and bool(judge_scores) and len(judge_scores) == len(score.judged)
    assessment = score.assessment if score else None
    return {
        "call_id": subject.item_id,
        "at": call.at,
        **msgspec.structs.asdict(call.labels),
        "user_id": call.user_id,
        **{name: item[name] for name in _ROUTING_COLUMNS},
        "p_raw": assessment and (assessment.p_hallucinated if assessment.p_raw is None else assessment.p_raw),
        "detector_version": assessment.detector_version if assessment else None,
        "judge_version": score.judge_version if score and is_judged else None,
        "judge_score": min(judge_scores) if is_judged else None,
        "length": len(transcript.answer)
        + (sum(len(message.text) for message in transcript.prompt.messages) if subject.kind else 0),
        "failed": resolution.failed,
        "disputed": resolution.state == "escalated",
        "category": resolution.category,
        "human_score": resolution.human_score,
        "note": resolution.note,
        "correction": resolution.correction,
        "transcript": msgspec.json.encode(transcript) if is_test_case else None,
    }

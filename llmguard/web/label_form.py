"""The label form: its initial state, the label that a submission describes, and the status after a save."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa
from starlette.requests import Request

from llmguard.errors import InputError
from llmguard.masking.matches import SURROGATE
from llmguard.records import Call, Feedback, Transcript, get_output_text
from llmguard.review.queue import (
    CATEGORIES,
    MAX_NOTE_CHARS,
    LabelRow,
    ReviewLabel,
    get_latest_labels,
    is_disputed,
    list_visible_labels,
    select_effective_labels,
)
from llmguard.review.routing import REASON_DESCRIPTIONS, has_confirmed_leak
from llmguard.store import review, review_results
from llmguard.web.rendering import Form, get_store


class SavedLabel(NamedTuple):
    call_id: str
    disputants: list[str]  # The reviewers whose effective labels conflict with it.
    other_labels: list[LabelRow]  # The latest label of each other reviewer.
    is_overruled: bool  # A third reviewer has decided the call.
    is_decision: bool  # It has decided a dispute between other reviewers.
    is_masked: bool


def build_label_context(
    request: Request,
    db: sa.Connection,
    item_id: str,
    call: Call,
    transcript: Transcript | None,
    feedback: Feedback | None,
) -> dict[str, Any]:
    """Return the variables that label_form.html and the list of an item's labels use."""
    item = review.get_item(db, item_id)
    label_history = list_visible_labels(db, item, request.state.user) if item else []
    own_labels = [label for label in label_history if label.reviewer == request.state.user]
    user_edit = feedback.final if feedback and feedback.outcome == "edited" else None
    return {
        "item": item,
        "suggested_correction": transcript and (user_edit or get_output_text(transcript)),
        "labels": get_latest_labels(label_history),
        "label_history": label_history,
        "effective_labels": select_effective_labels(label_history),
        "earlier_own_labels": [label for label in own_labels[:-1] if _has_details(label)],
        "has_leak": has_confirmed_leak(call),
        "reason_descriptions": REASON_DESCRIPTIONS,
        "categories": CATEGORIES,
        "max_note_chars": MAX_NOTE_CHARS,
        "draft": _build_form_fields(own_labels),
        "error": None,
    }


def _build_form_fields(own_labels: Sequence[LabelRow]) -> dict[str, str]:
    """Return the form's fields for the latest of a reviewer's labels on one call.

    Release 0.1 saved a change of category with every other field blank. After such a rejection, the score, note and
    correction are taken from the last label that has any.
    """
    if not own_labels:
        return {}
    latest = source = own_labels[-1]
    if latest.action == "reject":
        source = next((label for label in reversed(own_labels) if _has_details(label)), latest)
    fields = {"category": latest.category, "score": source.score, "note": source.note, "correction": source.correction}
    return {name: str(value) for name, value in fields.items() if value}


def _has_details(label: LabelRow) -> bool:
    return bool(label.score or label.note or label.correction)


def parse_label_form(
    form: Form, answer: str, suggestion: str, saved_fields: Form, visible_labels: Sequence[LabelRow]
) -> ReviewLabel:
    """Return the label that `form` describes. A field that it omits keeps its value from `saved_fields`.

    `suggestion` is the editor's initial text. `choice=copy:NUMBER` takes the decision of one of `visible_labels`.
    """
    action, _, argument = form.get("choice", "").partition(":")
    values = {**saved_fields, **form}
    category, correction = argument or None, values.get("correction", "")
    is_saved = "correction" in saved_fields and _is_same_text(correction, saved_fields["correction"], category)
    is_modified = not any(_is_same_text(correction, text, category) for text in ("", answer, suggestion))
    fields = {"score": values.get("score") or None, "note": values.get("note", "").strip()}
    if action in ("approve", "copy") and is_modified and not is_saved:
        raise InputError("you typed a correction that this would discard: save it, or clear the text box first")
    if action == "copy":
        source = next((label for label in visible_labels if str(label.number) == argument), None)
        if source is None:
            raise InputError("that label no longer exists")
        fields |= {"action": source.action, "category": source.category, "correction": source.correction}
    elif action == "edit":
        fields |= {"action": action, "category": values.get("category"), "correction": correction}
    elif action == "reject" and (is_modified or is_saved):
        fields |= {"action": "edit", "category": category, "correction": correction}
    else:
        fields |= {"action": action, "category": category}
    try:
        return msgspec.convert(fields, ReviewLabel, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None


def _is_same_text(submitted: str, original: str, category: str | None) -> bool:
    """Compare a textarea's value with the text rendered into it. Inner whitespace counts only for `wrong_format`."""
    original = original.replace("\0", "\ufffd")  # As an HTML parser does.
    if category == "wrong_format":
        return submitted.strip().splitlines() == original.strip().splitlines()
    return submitted.split() == original.split()


def get_saved_label(request: Request, item_id: str) -> SavedLabel | None:
    """Return the status of the current reviewer's latest label on `item_id`, or None if there is none."""
    with get_store(request).read() as db:
        labels = review_results.list_labels(db, item_id)
    own_label = next((label for label in reversed(labels) if label.reviewer == request.state.user), None)
    if own_label is None:
        return None
    effective_labels = select_effective_labels(labels)
    other_labels = [label for label in get_latest_labels(labels) if label != own_label]
    return SavedLabel(
        item_id,
        disputants=[label.reviewer for label in effective_labels if is_disputed([own_label, label])],
        other_labels=other_labels,
        is_overruled=own_label not in effective_labels,
        is_decision=bool(other_labels) and effective_labels == [own_label],
        is_masked=bool(SURROGATE.search(f"{own_label.note} {own_label.correction}")),
    )

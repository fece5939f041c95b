"""The parameters of feedback and their validation, shared by `llmguard.feedback` and the sidecar."""

from typing import Any

from msgspec import Struct

from llmguard import edits
from llmguard._utils.ids import generate_call_id, get_id_prefix
from llmguard.errors import InputError, LimitError
from llmguard.pipeline.labels import RECEIPT_PREFIX, build_labels, decode_receipt, sanitize_identifier
from llmguard.records import Labels
from llmguard.telemetry import Telemetry

MAX_CHARACTERS = 4_000_000
_MAX_CALL_SECONDS = 900  # A call that started earlier is not expected to be waiting for its batch.


class FeedbackParameters(Struct, frozen=True, forbid_unknown_fields=True):
    """Feedback as the caller supplied it. `llmguard.feedback` documents the fields."""

    call_id: str | None = None  # A call id or a receipt.
    final: Any = None
    accepted: bool | None = None
    rating: float | None = None
    original: Any = None
    workflow: str | None = None
    model: str | None = None
    prompt_template: str | None = None
    user_id: str | int | None = None


class FeedbackRequest(Struct, frozen=True):
    """Validated feedback that has not yet been compared with the call's output."""

    call_id: str
    timestamp: float
    final: edits.Snapshot | None
    accepted: bool | None
    rating: float | None
    original: str | None
    user_id: str | None
    labels: Labels | None  # From a receipt or `workflow`. If set, the call need not be in the store.
    fingerprints: bytes | None

    @property
    def has_recent_call(self) -> bool:
        """Whether the call may still be in another process's batch. An id from `validate_feedback` names no call."""
        earliest, now, latest = (get_id_prefix(self.timestamp + sign * _MAX_CALL_SECONDS) for sign in (-1, 0, 1))
        return earliest <= self.call_id < latest and not self.call_id.startswith(now)

    @property
    def size(self) -> int:
        return (len(self.final.text) if self.final else 0) + len(self.original or "")


def validate_feedback(parameters: FeedbackParameters, timestamp: float) -> FeedbackRequest:
    """Raise InputError if `parameters` are invalid. Copy `final` and `original`, which the caller may mutate later."""
    _validate_outcome(parameters)
    call_id, labels, fingerprints = _identify_call(parameters)
    final = None if parameters.final is None else edits.create_snapshot(parameters.final)
    original = None if parameters.original is None else edits.as_text(parameters.original)
    if max(len(final.text if final else ""), len(original or "")) > MAX_CHARACTERS:
        raise LimitError(f"final or original exceeds the limit of {MAX_CHARACTERS:,} characters")
    return FeedbackRequest(
        call_id=sanitize_identifier(call_id) if call_id else generate_call_id(timestamp),
        timestamp=timestamp,
        final=final,
        accepted=parameters.accepted,
        rating=parameters.rating,
        original=original,
        user_id=None if parameters.user_id is None else sanitize_identifier(str(parameters.user_id)),
        labels=labels,
        fingerprints=fingerprints,
    )


def report_invalid_feedback(telemetry: Telemetry, error: InputError) -> None:
    # The message is the warning's key, so the messages in this module name types but no values.
    telemetry.warn_once(f"feedback {error}", f"llmguard dropped feedback: {error}")
    telemetry.record_dropped("invalid_feedback", warn=False)


def _validate_outcome(parameters: FeedbackParameters) -> None:
    accepted, rating = parameters.accepted, parameters.rating
    if parameters.final is None and accepted is None and rating is None:
        raise InputError("feedback needs final, accepted or rating")
    if rating is not None and not isinstance(rating, int | float):
        raise InputError(f"rating must be a number from 1 to 5, got {type(rating).__name__}")
    if rating is not None and not 1 <= rating <= 5:
        raise InputError("rating must be a number from 1 to 5")
    if accepted not in (None, True, False):
        raise InputError(f"accepted must be true or false, got {type(accepted).__name__}")


def _identify_call(parameters: FeedbackParameters) -> tuple[str | None, Labels | None, bytes | None]:
    """Return the call's id, labels and fingerprints, as far as `parameters` determine them."""
    call_id = parameters.call_id
    if call_id and call_id.startswith(RECEIPT_PREFIX):
        call_id, labels, fingerprints = decode_receipt(call_id)
        return call_id, build_labels(labels.workflow, labels.model, labels.prompt_template), fingerprints
    if parameters.workflow and (parameters.final is None or parameters.original is not None):
        model, template = (str(name or "") for name in (parameters.model, parameters.prompt_template))
        return call_id, build_labels(str(parameters.workflow), model, template), None
    if not call_id:
        raise InputError("feedback needs a call's id or receipt, or else workflow and original")
    return call_id, None, None

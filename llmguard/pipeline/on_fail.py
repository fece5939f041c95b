"""The `on_fail` policy, shared by the SDK integrations and the sidecar."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, TypeVar

from llmguard.pipeline.recorder import CallRecorder
from llmguard.records import RUN_BUDGET_CHECK

T = TypeVar("T")


class Action(Enum):
    RETRY = auto()
    RAISE = auto()


class OnFailPolicy:
    """Tracks the retries of one application request. Each retry is recorded as a separate call."""

    retry_of: str | None = None  # The id of the call that the next request retries.
    _retry_count = 0

    def choose_action(self, recorder: CallRecorder) -> Action | None:
        """Return what to do with the finished call of `recorder`, or None to return its reply unchanged."""
        workflow = recorder.workflow
        if workflow.on_fail == "log" or not recorder.result.failures:
            return None
        if workflow.on_fail == "raise":
            return None if recorder.is_rejected else Action.RAISE  # The provider's own error is raised instead.
        if recorder.is_rejected and (recorder.choice.refusal or recorder.choice.finish_reason == "content_filter"):
            return None  # A retry would contain the same filtered prompt.
        if any(failure.name == RUN_BUDGET_CHECK for failure in recorder.result.failures):
            return None  # A retry would exceed the budget further.
        can_retry = recorder.request.readable and self._retry_count < workflow.max_retries
        return Action.RETRY if can_retry else None

    def start_retry(self, recorder: CallRecorder) -> dict[str, Any]:
        """Count a retry of the call of `recorder`, and return the body of the new request."""
        request, result = recorder.request, recorder.result
        body = request.wire_format.build_retry_body(request.body, recorder.choice, result.failures)
        self._retry_count += 1
        self.retry_of = result.id
        return body


def filter_retry_headers(headers: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    """Omit the idempotency key, under which the provider would return the first reply again."""
    return [(name, value) for name, value in headers if name.lower() != "idempotency-key"]

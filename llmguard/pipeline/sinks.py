"""The destination of finished calls and feedback, and an implementation that only collects them."""

from typing import Protocol

from llmguard.pipeline.calls import CallAnalysis, CallResult, CompletedCall
from llmguard.pipeline.feedback import FeedbackRequest
from llmguard.pipeline.storage_policy import ReviewRequest
from llmguard.settings import Settings


class EventSink(Protocol):
    def submit_call(self, call: CompletedCall, analysis: CallAnalysis) -> None: ...

    def register_open_call(self, call: CompletedCall, settings: Settings) -> None:
        """Record `call` if the process dies before `submit_call` receives a call with the same id."""

    def submit_feedback(self, feedback: FeedbackRequest) -> None: ...

    def submit_review(self, review: ReviewRequest) -> None: ...


class CapturedEvents:
    """Collects `calls` and `feedback`. The calls are checked as usual, but nothing is exported, counted or stored."""

    def __init__(self) -> None:
        self.calls: list[CallResult] = []
        self.feedback: list[FeedbackRequest] = []

    def submit_call(self, call: CompletedCall, analysis: CallAnalysis) -> None:
        self.calls.append(CallResult(analysis))

    def register_open_call(self, call: CompletedCall, settings: Settings) -> None:
        """Discard `call`: a captured call does not outlive the process."""

    def submit_feedback(self, feedback: FeedbackRequest) -> None:
        self.feedback.append(feedback)

    def submit_review(self, review: ReviewRequest) -> None:
        """Discard `review`: a captured call is not in the store, so it cannot enter the review queue."""

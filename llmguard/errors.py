"""Every exception that llmguard raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from collections.abc import Sequence

    from llmguard.records import CheckResult, ClaimVerdict


class LLMGuardError(Exception):
    """The base class of llmguard's exceptions. A command prints it and exits with `exit_code`."""

    exit_code = 2


class SettingsError(LLMGuardError, ValueError):
    """A setting is unknown or invalid."""


class InputError(LLMGuardError, ValueError):
    """A file or an argument is invalid."""


class LimitError(InputError):
    """An input exceeds a documented limit on size, nesting or rate."""


class StoreError(LLMGuardError):
    """The store cannot be opened or used."""


class NotScored(LLMGuardError):
    """Too few items could be scored to produce a result."""

    exit_code = 3


class JudgeError(NotScored):
    """The judge returned no usable verdict. The message contains no API key and no prompt or reply text."""

    def __init__(self, message: str, outcome: Literal["invalid", "error", "over_budget"] = "error") -> None:
        super().__init__(message)
        self.outcome = outcome
        self.reached: list[ClaimVerdict] = []  # The verdicts that were obtained before the failure.


class UnusableCheckError(LLMGuardError):
    """A check cannot run or returned an invalid value. The message becomes the reason of an `error` outcome."""


class NoCompletionError(LLMGuardError):
    """A server returned no completion to the demo. The message is a predicate and never quotes the server."""


class ProxyError(LLMGuardError):
    """An error response of the sidecar. `details` become additional keys of the error object."""

    def __init__(self, status: int, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.details = details


class UpgradeRejectedError(LLMGuardError):
    """The upstream answered a WebSocket handshake with `response` instead of switching protocols."""

    def __init__(self, response: Any) -> None:
        super().__init__("the upstream rejected the WebSocket upgrade")
        self.response = response


class CheckFailed(LLMGuardError):
    """A reply failed its checks under `on_fail = "raise"`. `reply` is what the SDK would have returned."""

    exit_code = 1

    def __init__(self, call_id: str, failures: Sequence[CheckResult], reply: Any = None) -> None:
        super().__init__(call_id, failures)
        self.call_id = call_id
        self.failures = list(failures)
        self.reply = reply

    def __str__(self) -> str:
        return "; ".join(f"{failure.name}: {failure.reason}" for failure in self.failures)

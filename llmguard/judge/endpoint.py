"""Requests one completion from the judge's server, adapting to the parameters that the server accepts."""

import functools
import time
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from llmguard.errors import JudgeError
from llmguard.judge.budget import Budget
from llmguard.judge.context import is_prompt_truncated
from llmguard.llm_client import (
    MAX_RETRY_DELAY_SECONDS,
    CircuitBreaker,
    CompletionResult,
    FailureKind,
    create_client,
)
from llmguard.records import Choice, Reply
from llmguard.settings import JudgeSettings
from llmguard.telemetry import Telemetry
from llmguard.telemetry.catalog import JUDGE_REQUESTS

# After this time the full parameters are tried again, since a gateway may have changed the server behind it.
FALLBACK_TTL_SECONDS = 600

_FORMAT_ERROR_KEYWORDS = ("response_format", "json_schema", "json_object", "grammar", "output_config", "output format")
_UNSUPPORTED_PARAMETER_STATUSES = (400, 422, 500, 501)
_INVALID_REQUEST_STATUSES = (400, 413, 422)  # These depend on one prompt, not on the server's health.


class ServerCapabilities(Struct, frozen=True):
    """The optional request parameters that a server accepts, as inferred from its error responses."""

    supports_temperature: bool = True
    response_format: Literal["json_schema", "json_object"] | None = "json_schema"
    token_limit_parameter: Literal["max_tokens", "max_completion_tokens"] | None = "max_tokens"

    def build_parameters(self, schema: dict[str, Any], max_tokens: int) -> dict[str, Any]:
        parameters: dict[str, Any] = {"temperature": 0} if self.supports_temperature else {}
        if self.token_limit_parameter:
            parameters[self.token_limit_parameter] = max_tokens
        if self.response_format:
            parameters["response_format"] = {"type": self.response_format}
        if self.response_format == "json_schema":
            parameters["response_format"]["json_schema"] = {"name": "verdict", "strict": True, "schema": schema}
        return parameters

    def get_named_fallback(self, result: CompletionResult) -> "ServerCapabilities | None":
        """Return these capabilities without the parameter that the error `result` names, or None if it names none."""
        if result.failure is not FailureKind.HTTP_STATUS or result.status_code not in _UNSUPPORTED_PARAMETER_STATUSES:
            return None
        return self._remove_named_parameter(result.body.decode(errors="replace").lower())

    def get_generic_fallback(self) -> "ServerCapabilities | None":
        """Return fewer parameters, for an error that names none. The token limit bounds the cost, so it goes last."""
        if self.supports_temperature or self.response_format:
            return replace(self, supports_temperature=False, response_format=None)
        return replace(self, token_limit_parameter=None) if self.token_limit_parameter else None

    def _remove_named_parameter(self, error_body: str) -> "ServerCapabilities | None":
        if self.supports_temperature and "temperature" in error_body:
            return replace(self, supports_temperature=False)
        if self.response_format and any(keyword in error_body for keyword in _FORMAT_ERROR_KEYWORDS):
            return replace(self, response_format="json_object" if self.response_format == "json_schema" else None)
        if self.token_limit_parameter and self.token_limit_parameter in error_body:
            alternative = "max_completion_tokens" if self.token_limit_parameter == "max_tokens" else None
            return replace(self, token_limit_parameter=alternative)
        return None


_FULL_CAPABILITIES = ServerCapabilities()
_SendRequest = Callable[[ServerCapabilities], CompletionResult]


class JudgeEndpoint:
    """The judge's server, behind its budget, retries and a circuit breaker."""

    def __init__(self, settings: JudgeSettings, budget: Budget, telemetry: Telemetry) -> None:
        self._model, self._budget, self._telemetry = settings.model, budget, telemetry
        self._client = create_client(
            settings.provider,
            settings.base_url,
            settings.model,
            timeout_seconds=settings.timeout_seconds,
            max_retries=settings.max_retries,
            api_key_variable=settings.key_variable,
        )
        self._fallback_capabilities = _FULL_CAPABILITIES
        self._fallback_expiry = 0.0
        self._has_accepted_full_parameters = False
        self._circuit_breaker = CircuitBreaker()

    def close(self) -> None:
        self._client.close()

    def request_completion(self, messages: list[dict[str, str]], schema: dict[str, Any], max_tokens: int) -> Choice:
        """Return the first choice of the reply. Raise JudgeError, and count it, if there is none."""
        try:
            if open_reason := self._circuit_breaker.get_open_reason():
                raise JudgeError(open_reason)
            attempt = functools.partial(self._send_with_fallback, messages, schema, max_tokens)
            result = self._client.run_with_retries(attempt)
            if result.failure:
                raise JudgeError(self._record_failure(result))
            self._circuit_breaker.record_success()
            _validate_completion(messages, result.reply)
        except JudgeError as error:
            self._telemetry.increment(JUDGE_REQUESTS, error.outcome)
            raise
        return result.reply.choices[0]

    def _send_with_fallback(
        self, messages: list[dict[str, str]], schema: dict[str, Any], max_tokens: int
    ) -> CompletionResult:
        """Resend the request without the parameters that the server rejects, and remember the set that succeeds."""

        def send_request(capabilities: ServerCapabilities) -> CompletionResult:
            request = {"model": self._model, "messages": messages, **capabilities.build_parameters(schema, max_tokens)}
            return self._budget.send_request(self._client, msgspec.json.encode(request), self._model, max_tokens)

        initial = self._fallback_capabilities if time.monotonic() < self._fallback_expiry else _FULL_CAPABILITIES
        capabilities, result = _send_with_named_fallback(send_request, initial)
        if _is_unexplained_rejection(result):
            capabilities, result = self._diagnose_rejection(send_request, capabilities)
        if result.failure is None and capabilities != initial:
            self._fallback_capabilities, self._fallback_expiry = capabilities, time.monotonic() + FALLBACK_TTL_SECONDS
        elif result.failure is None and capabilities == _FULL_CAPABILITIES:
            self._has_accepted_full_parameters = True
        return result

    def _diagnose_rejection(
        self, send_request: _SendRequest, rejected: ServerCapabilities
    ) -> tuple[ServerCapabilities, CompletionResult]:
        """Get a result after an error that names no parameter. Return the capabilities to use for later requests too.

        The error may be transient or caused by this prompt. The parameters are held responsible only if the request
        fails with them both before and after it succeeds without them, on a server that has never accepted them.
        """
        capabilities, result = _send_with_named_fallback(send_request, rejected)
        while _is_unexplained_rejection(result) and (fallback := capabilities.get_generic_fallback()):
            capabilities, result = _send_with_named_fallback(send_request, fallback)
        if result.failure is not None or capabilities == rejected:
            return rejected, result
        confirmation = send_request(rejected)
        if confirmation.failure is None:
            return rejected, confirmation
        is_confirmed = _is_unexplained_rejection(confirmation) and not self._has_accepted_full_parameters
        return capabilities if is_confirmed else rejected, result

    def _record_failure(self, result: CompletionResult) -> str:
        """Update the circuit breaker, and return the error message."""
        message = f"the judge {result.error_message}"
        if result.failure is FailureKind.CONTEXT_OVERFLOW:
            message += "; lower `judge.max_input_chars`"
        retry_after_seconds = result.retry_after_seconds or 0.0
        if result.status_code not in _INVALID_REQUEST_STATUSES:
            self._circuit_breaker.record_failure(message, retry_after_seconds)
        if retry_after_seconds > MAX_RETRY_DELAY_SECONDS:
            self._circuit_breaker.open_circuit(message, retry_after_seconds)
        return message


def _send_with_named_fallback(
    send_request: _SendRequest, capabilities: ServerCapabilities
) -> tuple[ServerCapabilities, CompletionResult]:
    """Send the request until no error names a parameter. Return the last capabilities and their result."""
    result = send_request(capabilities)
    while fallback := capabilities.get_named_fallback(result):
        capabilities, result = fallback, send_request(fallback)
    return capabilities, result


def _is_unexplained_rejection(result: CompletionResult) -> bool:
    return result.failure is FailureKind.HTTP_STATUS and result.status_code in (400, 422)


def _validate_completion(messages: list[dict[str, str]], reply: Reply) -> None:
    """Raise JudgeError if the model did not assess the whole prompt. A repair request would fail in the same way."""
    if reply.choices[0].finish_reason == "content_filter":
        raise JudgeError("the judge's content filter rejected the request")
    if is_prompt_truncated("\n".join(message["content"] for message in messages), reply.usage.input):
        raise JudgeError(
            f"the judge's server truncated the prompt to {reply.usage.input:,} tokens: "
            "raise the model's context length, or lower `judge.max_input_chars`"
        )

"""Sends non-streamed completion requests with bounded retries. It uses httpx directly, so it is never monitored."""

import email.utils
import enum
import os
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx
import msgspec

from llmguard._utils.net import get_proxy_url
from llmguard.providers import OPENAI_CHAT, WireFormat
from llmguard.records import Reply

MAX_RESPONSE_BYTES = 16_000_000
MAX_RETRY_DELAY_SECONDS = 60
INITIAL_BACKOFF_SECONDS = 0.5

_TRANSIENT_CLIENT_STATUSES = (408, 409, 429)
_STATUS_HINTS = {404: "check the model name and the base URL", 429: "it is rate-limited or out of quota"}
# Providers have no common error code for this condition.
_CONTEXT_OVERFLOW = re.compile(
    rb"context[ _](length|size|window)|too many tokens|prompt is too long|input token count", re.IGNORECASE
)
# Headers that describe one particular request or connection, and must not be copied to another.
_PER_REQUEST_HEADERS = (
    "host",
    "content-length",
    "content-encoding",
    "transfer-encoding",
    "accept",
    "accept-encoding",
    "idempotency-key",
)


class FailureKind(enum.Enum):
    INVALID_HEADER = enum.auto()  # The request was not sent.
    CONNECTION = enum.auto()
    TIMEOUT = enum.auto()  # The request was sent, so the provider may bill it.
    RESPONSE_TOO_LARGE = enum.auto()
    HTTP_STATUS = enum.auto()
    CONTEXT_OVERFLOW = enum.auto()  # An HTTP error that reports a prompt over the model's context length.
    NO_COMPLETION = enum.auto()  # HTTP 200 without a usable reply.


class CompletionResult(NamedTuple):
    """The outcome of one HTTP request."""

    failure: FailureKind | None = None
    # A predicate for the server's name, as in "the judge timed out". It never quotes the server's own message,
    # which can contain the API key or the prompt.
    error_message: str = ""
    status_code: int | None = None  # None if no complete response was received.
    body: bytes = b""
    reply: Reply = Reply()
    duration_seconds: float = 0.0
    retry_after_seconds: float | None = None

    @property
    def is_transient_failure(self) -> bool:
        if self.failure in (FailureKind.HTTP_STATUS, FailureKind.CONTEXT_OVERFLOW):
            return self.status_code in _TRANSIENT_CLIENT_STATUSES or (self.status_code or 0) >= 500
        return self.failure not in (None, FailureKind.INVALID_HEADER)


class CompletionClient:
    """A thread-safe client for one endpoint.

    It authenticates with an API key read from the environment variable `api_key_variable` at each request, or
    with `headers`, which may be copied from another request to the same endpoint. `convert_request` is applied to
    the JSON of each body.
    """

    def __init__(
        self,
        url: str,
        wire_format: WireFormat = OPENAI_CHAT,
        *,
        timeout_seconds: float,
        max_retries: int,
        api_key_variable: str = "",
        headers: Iterable[tuple[str, str]] = (),
        convert_request: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:
        self._url, self._wire_format = httpx.URL(url), wire_format
        self._timeout_seconds, self._max_retries = timeout_seconds, max_retries
        self._api_key_variable, self._convert_request = api_key_variable, convert_request
        copied_headers = {name.lower(): value for name, value in headers}
        is_signed = copied_headers.get("authorization", "").startswith("AWS4-")  # The signature covers the headers.
        self._headers = {"content-type": "application/json"}
        self._headers |= {
            name: value for name, value in copied_headers.items() if is_signed or name not in _PER_REQUEST_HEADERS
        }
        self._proxy_url = get_proxy_url(url)
        self._ssl_context = httpx.create_ssl_context()
        self._idle_clients: list[httpx.Client] = []
        self._is_closed = False
        self._paused_until = 0.0  # A `Retry-After` header applies to every thread.

    @property
    def url(self) -> str:
        """The endpoint, without credentials or a query."""
        return str(self._url.copy_with(userinfo=b"", query=None))

    def close(self) -> None:
        self._is_closed = True
        while (client := self._pop_idle_client()) is not None:
            client.close()

    def run_with_retries(self, attempt: Callable[[], CompletionResult]) -> CompletionResult:
        """Call `attempt`, which uses `send_request`, until it has no transient failure. Return the last result."""
        for retry_index in range(self._max_retries):
            result = attempt()
            if not result.is_transient_failure or (result.retry_after_seconds or 0) > MAX_RETRY_DELAY_SECONDS:
                return result
            if result.retry_after_seconds is None:
                backoff_seconds = INITIAL_BACKOFF_SECONDS * 2**retry_index * random.uniform(0.75, 1.25)
                time.sleep(min(MAX_RETRY_DELAY_SECONDS, backoff_seconds))
        return attempt()

    def send_request(self, body: bytes) -> CompletionResult:
        """Send one request. Failures are returned, not raised."""
        if self._convert_request is not None:
            body = msgspec.json.encode(self._convert_request(msgspec.json.decode(body)))
        pause_seconds = self._paused_until - time.monotonic()
        if pause_seconds > 0:
            time.sleep(pause_seconds)
        start_time = time.monotonic()
        try:
            with (
                self._acquire_http_client() as client,
                client.stream("POST", self._url, content=body, headers=self._build_headers()) as response,
            ):
                return self._read_response(response, start_time)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            return _TIMEOUT_RESULT
        except (httpx.LocalProtocolError, UnicodeEncodeError):
            origin = self._api_key_variable or "a request header"
            message = f"was not called: {origin} contains characters that are invalid in an HTTP header"
            return CompletionResult(FailureKind.INVALID_HEADER, message)
        except httpx.HTTPError as error:
            return CompletionResult(FailureKind.CONNECTION, f"could not be reached ({type(error).__name__})")

    def _read_response(self, response: httpx.Response, start_time: float) -> CompletionResult:
        buffer = bytearray()
        for chunk in response.iter_bytes():
            buffer += chunk
            # httpx applies its timeout to each read, so it does not bound a response that arrives slowly.
            if time.monotonic() > start_time + self._timeout_seconds:
                return _TIMEOUT_RESULT
            if len(buffer) > MAX_RESPONSE_BYTES:
                return CompletionResult(FailureKind.RESPONSE_TOO_LARGE, f"sent over {MAX_RESPONSE_BYTES:,} bytes")
        duration_seconds, body = time.monotonic() - start_time, bytes(buffer)
        status_code = response.status_code
        if status_code == 200:
            reply = self._wire_format.parse_response(body)
        elif (rejected_reply := self._wire_format.parse_error_response(status_code, body)) is not None:
            reply = rejected_reply
        else:
            return self._handle_http_error(response, body)
        result = CompletionResult(status_code=status_code, body=body, reply=reply, duration_seconds=duration_seconds)
        if reply.error or not reply.choices:
            message = "sent no completion: check the base URL"
            return result._replace(failure=FailureKind.NO_COMPLETION, error_message=message)
        return result

    def _handle_http_error(self, response: httpx.Response, body: bytes) -> CompletionResult:
        status_code, retry_after_seconds = response.status_code, _parse_retry_after(response.headers)
        if retry_after_seconds and retry_after_seconds <= MAX_RETRY_DELAY_SECONDS:
            self._paused_until = max(self._paused_until, time.monotonic() + retry_after_seconds)
        if status_code == 413 or (status_code >= 400 and _CONTEXT_OVERFLOW.search(body)):
            failure = FailureKind.CONTEXT_OVERFLOW
            message = f"answered HTTP {status_code}: the prompt is too long for the model"
        else:
            failure = FailureKind.HTTP_STATUS
            message = describe_http_error(status_code, self._api_key_variable or "judge.api_key_env")
        return CompletionResult(failure, message, status_code, body, retry_after_seconds=retry_after_seconds)

    def _build_headers(self) -> dict[str, str]:
        api_key = os.environ.get(self._api_key_variable, "").strip()
        name = self._wire_format.credential_headers[0]
        value = f"Bearer {api_key}" if name == "authorization" else api_key
        return self._headers | {name: value} if api_key else self._headers

    @contextmanager
    def _acquire_http_client(self) -> Iterator[httpx.Client]:
        """Yield a client that no other thread is using.

        A shared httpx client inspects every pooled connection for each request, which is slow at high concurrency.
        """
        client = self._pop_idle_client() or httpx.Client(
            timeout=self._timeout_seconds, verify=self._ssl_context, proxy=self._proxy_url, trust_env=False
        )
        try:
            yield client
        finally:
            self._idle_clients.append(client)
            if self._is_closed:
                self.close()

    def _pop_idle_client(self) -> httpx.Client | None:
        try:
            return self._idle_clients.pop()
        except IndexError:
            return None


_TIMEOUT_RESULT = CompletionResult(FailureKind.TIMEOUT, "timed out")


def build_chat_url(base_url: str) -> str:
    """Return the Chat Completions URL under `base_url`, preserving its query string."""
    url = httpx.URL(base_url)
    return str(url.copy_with(path=url.path.rstrip("/") + OPENAI_CHAT.path_suffix))


def describe_http_error(status_code: int, api_key_variable: str) -> str:
    """Return a `CompletionResult.error_message` for an HTTP error status, with the likely fix if there is one."""
    hint = _STATUS_HINTS.get(status_code)
    if status_code in (401, 403):
        hint = f"check the key in {api_key_variable}" if os.environ.get(api_key_variable) else f"set {api_key_variable}"
    return f"answered HTTP {status_code}: {hint}" if hint else f"answered HTTP {status_code}"


def _parse_retry_after(headers: httpx.Headers) -> float | None:
    """Return the delay in seconds from `Retry-After-Ms` or `Retry-After`, which can be a number or a date."""
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", headers.get(name, "")):
            return float(headers[name]) * seconds_per_unit
    try:
        return max(0.0, email.utils.parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None

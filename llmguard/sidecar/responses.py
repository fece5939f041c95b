"""The sidecar's own error responses, and the headers that report a call's checks."""

from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from llmguard.errors import CheckFailed, ProxyError
from llmguard.pipeline.calls import CallResult
from llmguard.providers import OPENAI_CHAT, WireFormat

MAX_RECEIPT_LENGTH = 2000  # By default, nginx limits all response headers together to 4 KB.


def encode_error(error: ProxyError, wire_format: WireFormat, *, as_event: bool = False) -> bytes:
    return wire_format.encode_error(error.code, f"llmguard: {error}", error.details, as_event=as_event)


def build_error_response(error: ProxyError, wire_format: WireFormat = OPENAI_CHAT) -> web.Response:
    headers = {"x-should-retry": "false"} if error.status < 500 else None
    body = encode_error(error, wire_format)
    return web.Response(status=error.status, body=body, content_type="application/json", headers=headers)


def build_check_headers(call: CallResult) -> dict[str, str]:
    headers = {"X-LLMGuard-Passed": "true" if call.passed else "false"}
    failures, receipt = call.failures, call.receipt
    if failures:
        headers["X-LLMGuard-Failed-Checks"] = ",".join(quote(failure.name) for failure in failures)
    if len(receipt) <= MAX_RECEIPT_LENGTH:
        headers["X-LLMGuard-Receipt"] = receipt
    return headers


def build_check_error(call: CallResult, body: bytes | None = None) -> ProxyError:
    """Return the error for `on_fail = "raise"`. Its `reply` is `body` if that is JSON, and else the output text."""
    reply: Any
    try:
        reply = msgspec.json.decode(body or b"", type=msgspec.Raw)
    except (ValueError, RecursionError):
        reply = call.output
    failures = [{"check": failure.name, "reason": failure.reason} for failure in call.failures]
    message = f"the reply failed its checks: {CheckFailed(call.id, call.failures)}"
    return ProxyError(422, "check_failed", message, call_id=call.id, failures=failures, reply=reply)

"""Converts the arguments of `llmguard.record` to a `CompletedCall`. Error messages name types but no values."""

import contextvars
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from llmguard._utils.ids import generate_call_id
from llmguard.errors import InputError
from llmguard.pipeline.calls import CompletedCall
from llmguard.providers import OPENAI_CHAT
from llmguard.providers.base import is_amount, parse_token_count
from llmguard.providers.message_request import MessageRequest
from llmguard.providers.openai_common import get_error_code
from llmguard.records import Scope

# A number outside this range is from a monotonic clock, or is not in seconds.
_MIN_TIMESTAMP, _MAX_TIMESTAMP = 10**9, 10**10


class ReportedCall(Struct, frozen=True):
    """The arguments of `llmguard.record`, which documents them."""

    messages: Any
    output: Any
    model: str
    usage: Any
    tools: Any
    finish_reason: str | None
    error: BaseException | str | None
    start_time: datetime | float | None
    first_token_time: datetime | float | None
    end_time: datetime | float | None
    temperature: float | None = None
    max_tokens: int | None = None


def build_completed_call(reported: ReportedCall, scope: Scope, now: float) -> CompletedCall:
    """Raise InputError if an argument is invalid."""
    if not reported.model or not isinstance(reported.model, str):
        raise InputError("model must be a non-empty string")
    end_time = _parse_time(reported.end_time, "end_time", now)
    start_time = _parse_time(reported.start_time, "start_time", end_time)
    first_token_time = _parse_time(reported.first_token_time, "first_token_time", start_time)
    if not start_time <= first_token_time <= end_time:
        raise InputError("start_time, first_token_time and end_time must be in this order")
    request, response_body = _build_request(reported), _encode_response(reported)
    reply = OPENAI_CHAT.parse_response(response_body)
    if not reply.finished:
        raise InputError("output must be text or an assistant message, and usage a mapping of token counts")
    error = reported.error
    if error is not None:
        error = type(error).__name__ if isinstance(error, BaseException) else get_error_code({"code": error})
    error = error or reply.error
    return CompletedCall(
        id=generate_call_id(start_time),
        timestamp=start_time,
        request=request,
        reply=replace(reply, error=error, finished=error is None),
        scope=scope,
        status="error" if error else "ok",
        latency_seconds=end_time - start_time,
        first_token_seconds=None if reported.first_token_time is None else first_token_time - start_time,
        error=error,
        request_size=request.size,
        response_size=len(response_body),
        context=contextvars.copy_context(),
    )


def _build_request(reported: ReportedCall) -> MessageRequest:
    messages = (
        [{"role": "user", "content": reported.messages}] if isinstance(reported.messages, str) else reported.messages
    )
    request = OPENAI_CHAT.parse_request("", {}, _encode_json({"messages": messages, "tools": reported.tools}))
    if not request.readable:
        raise InputError("messages must be a string, or a list of messages in the format of Chat Completions")
    temperature, max_tokens = reported.temperature, reported.max_tokens
    if not all(value is None or is_amount(value) for value in (temperature, max_tokens)):
        raise InputError("temperature and max_tokens must be numbers that are not negative")
    return MessageRequest(
        reported.model,
        request.prompt,
        tools=request.tools,
        tool_definitions=request.tool_definitions,
        has_hidden_tools=not request.tools,
        temperature=temperature,
        max_output_tokens=parse_token_count(max_tokens),
    )


def _encode_response(reported: ReportedCall) -> bytes:
    message = _convert_to_builtins(reported.output) if hasattr(reported.output, "model_dump") else reported.output
    if not (isinstance(message, Mapping) and (message.get("role") == "assistant" or "tool_calls" in message)):
        message = {"content": message if isinstance(message, str | None) else _encode_json(message).decode()}
    choice = {"message": message, "finish_reason": reported.finish_reason}
    return _encode_json({"choices": [choice], "usage": reported.usage})


def _encode_json(value: Any) -> bytes:
    try:
        text = json.dumps(value, ensure_ascii=False, default=_convert_to_builtins)
    except (TypeError, ValueError, RecursionError):
        raise InputError("messages, output, tools and usage must be JSON data or Pydantic models") from None
    return text.encode(errors="replace")


def _convert_to_builtins(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return dict(value) if isinstance(value, Mapping) else msgspec.to_builtins(value)


def _parse_time(value: datetime | float | None, name: str, default: float) -> float:
    if value is None:
        return default
    timestamp = value.timestamp() if isinstance(value, datetime) else value
    if not isinstance(timestamp, int | float) or not _MIN_TIMESTAMP <= timestamp < _MAX_TIMESTAMP:
        raise InputError(f"{name} must be a datetime, or seconds since the epoch as from time.time()")
    return timestamp

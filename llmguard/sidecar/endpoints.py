"""`POST /llmguard/feedback` and `POST /llmguard/sources`, which need authorization.

The proxy itself needs no authentication, because it has no API key of its own.
"""

import asyncio
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from llmguard._utils.files import TEXT_ENCODING
from llmguard.errors import InputError, LimitError
from llmguard.pipeline.feedback import FeedbackParameters, report_invalid_feedback
from llmguard.runtime import Monitor
from llmguard.runtime.server import decompress_body, read_body_prefix
from llmguard.sidecar.scope import SOURCE_TTL_SECONDS, SourceCache
from llmguard.sources import parse_sources

T = TypeVar("T")
MAX_POST_BYTES = 32 * 2**20


class _FeedbackBody(FeedbackParameters, frozen=True):
    receipt: str | None = None


class _SourcesBody(Struct, forbid_unknown_fields=True):
    sources: Any


async def post_feedback(monitor: Monitor, request: web.BaseRequest) -> web.Response:
    try:
        body = await asyncio.to_thread(_decode_body, await _read_body(request), _FeedbackBody)
    except InputError:
        # A decoding error may quote the body, so it goes to the client but not to the log.
        report_invalid_feedback(monitor.telemetry, InputError("the body of POST /llmguard/feedback is invalid"))
        raise
    feedback = await asyncio.to_thread(monitor.submit_feedback, replace(body, call_id=body.receipt or body.call_id))
    return web.json_response({"call_id": feedback.call_id}, status=202)


async def post_sources(source_cache: SourceCache, request: web.BaseRequest) -> web.Response:
    body = await _read_body(request)
    sources = await asyncio.to_thread(lambda: parse_sources(_decode_body(body, _SourcesBody).sources))
    return web.json_response({"id": source_cache.put(sources), "expires_in": SOURCE_TTL_SECONDS}, status=201)


async def _read_body(request: web.BaseRequest) -> bytes:
    data, is_complete = await read_body_prefix(request.content, MAX_POST_BYTES)
    body = decompress_body(data, request.headers.get("content-encoding", ""), MAX_POST_BYTES) if is_complete else None
    if body is None:
        raise LimitError(f"the body is over the limit of {MAX_POST_BYTES >> 20} MB, or cannot be decompressed")
    return body


def _decode_body(body: bytes, body_type: type[T]) -> T:
    try:
        return msgspec.json.decode(body.decode(TEXT_ENCODING), type=body_type)
    except UnicodeDecodeError:
        raise InputError("the body is not UTF-8") from None
    except RecursionError:
        raise LimitError("the body is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"the body is invalid: {error}") from None

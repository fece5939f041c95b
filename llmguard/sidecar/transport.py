"""Forward headers and bodies between the client and the upstream without buffering more than is needed."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from llmguard._utils.compression import is_encoding_supported

HEADER_PREFIX = "x-llmguard-"
UPSTREAM_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError)
_HOP_BY_HOP_HEADERS = frozenset(
    ("connection", "keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization")
) | frozenset(("te", "trailer", "transfer-encoding", "upgrade", "host", "expect"))

Headers = CIMultiDict[str]


class SplitHeaders(NamedTuple):
    forwarded: Headers  # The end-to-end headers.
    llmguard: dict[str, str]  # The `X-LLMGuard-*` headers, by lower-case name without the prefix.


def split_headers(headers: CIMultiDictProxy[str]) -> SplitHeaders:
    hop_by_hop = _HOP_BY_HOP_HEADERS
    for connection in headers.getall("connection", ()):
        hop_by_hop = hop_by_hop.union(name.strip() for name in connection.lower().split(","))
    forwarded: Headers = CIMultiDict()
    llmguard = {}
    for name, value in headers.items():
        lower_name = name.lower()
        if lower_name.startswith(HEADER_PREFIX):
            llmguard[lower_name.removeprefix(HEADER_PREFIX).replace("_", "-")] = _decode_header_value(value)
        elif lower_name not in hop_by_hop:
            forwarded.add(name, value)
    return SplitHeaders(forwarded, llmguard)


async def iter_body(content: aiohttp.StreamReader, prefix: bytes = b"") -> AsyncIterator[bytes]:
    """Yield `prefix`, which has already been read from `content`, and then the rest of `content`."""
    chunk = prefix or await content.readany()
    while chunk:
        yield chunk
        chunk = await content.readany()


def remove_unreadable_encodings(headers: Headers) -> None:
    """Remove `br` and `zstd` from `Accept-Encoding` if their decoder is not installed, so that replies are checked."""
    entries = [entry.strip() for value in headers.getall("accept-encoding", ()) for entry in value.split(",")]
    readable_entries = [entry for entry in entries if not _is_decoder_missing(entry.partition(";")[0].strip().lower())]
    if len(readable_entries) < len(entries):
        headers["Accept-Encoding"] = ", ".join(readable_entries) or "identity"


def _is_decoder_missing(encoding: str) -> bool:
    return encoding in ("br", "zstd") and not is_encoding_supported(encoding)


def create_stream_response(upstream_response: aiohttp.ClientResponse) -> web.StreamResponse:
    """Return an unsent response with the status and end-to-end headers of `upstream_response`."""
    headers = split_headers(upstream_response.headers).forwarded
    return web.StreamResponse(status=upstream_response.status, reason=upstream_response.reason, headers=headers)


async def relay_chunks(
    request: web.BaseRequest,
    response: web.StreamResponse,
    chunks: AsyncIterator[bytes],
    on_upstream_error: Callable[[BaseException], None] = lambda _: None,
) -> web.StreamResponse:
    """Send `response` with `chunks` as its body. A slow client applies backpressure to this body only."""
    with suppress(ConnectionError):  # The client has disconnected.
        await response.prepare(request)
        while True:
            try:
                chunk = await anext(chunks, None)
            except UPSTREAM_ERRORS as error:
                on_upstream_error(error)
                # Closing without the terminating chunk tells the client that the body is incomplete.
                request.protocol.force_close()
                break
            if chunk is None:
                break
            await response.write(chunk)
    return response


async def relay_response(request: web.BaseRequest, upstream_response: aiohttp.ClientResponse) -> web.StreamResponse:
    async with upstream_response:
        response = create_stream_response(upstream_response)
        return await relay_chunks(request, response, iter_body(upstream_response.content))


def _decode_header_value(value: str) -> str:
    """curl and Go send UTF-8, while Node sends Latin-1, whose bytes aiohttp represents as lone surrogates."""
    raw_value = value.encode(errors="surrogateescape")
    try:
        return raw_value.decode()
    except UnicodeDecodeError:
        return raw_value.decode("latin-1")

"""What `llmguard serve` and `llmguard ingest` share: the process's Monitor, authorization and request bodies."""

import asyncio
import hmac
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import aiohttp
from aiohttp import HttpVersion11, web

from llmguard._utils.compression import create_decompressor
from llmguard._utils.net import is_loopback, parse_host_header
from llmguard.errors import InputError, LimitError, ProxyError
from llmguard.runtime.monitor import Monitor, init_default_monitor
from llmguard.settings import load_settings

TOKEN_VARIABLE = "LLMGUARD_TOKEN"
_FLUSH_TIMEOUT_SECONDS = 10


class BodyPrefix(NamedTuple):
    data: bytes
    is_complete: bool


class AccessPolicy:
    """Requires `token` if it is set. Without one, only non-browser clients of a loopback `address` are allowed."""

    def __init__(self, address: str, token: str) -> None:
        self._token = token.strip().encode(errors="surrogateescape")
        self.rejects_all = not self._token and not is_loopback(address)

    def authorize_request(self, headers: Mapping[str, str]) -> None:
        """Raise ProxyError unless a request with `headers` is allowed."""
        if self.rejects_all:
            raise ProxyError(403, "no_token", f"{TOKEN_VARIABLE} must be set when llmguard listens beyond loopback")
        if self._token:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_match = hmac.compare_digest(token.strip().encode(errors="surrogateescape"), self._token)
            if scheme.lower() != "bearer" or not is_match:
                raise ProxyError(401, "invalid_token", f"Authorization must be `Bearer` and the {TOKEN_VARIABLE} value")
        # A web page can make a browser post to loopback, but only with an Origin or, by DNS rebinding, its own Host.
        elif "origin" in headers or not is_loopback(parse_host_header(headers.get("host", "localhost")) or ""):
            raise ProxyError(403, "no_token", f"a request with an Origin or a non-loopback Host needs {TOKEN_VARIABLE}")


@contextmanager
def run_server_monitor() -> Iterator[Monitor]:
    """Create the Monitor of a server process, and flush it when the block ends."""
    # In sync mode each call would block the server until it is stored. The server's Monitor is also the default one,
    # because modules with custom checks register them there.
    monitor = init_default_monitor(load_settings({"mode": "background"}))
    sys.path.append(os.getcwd())  # For checks that are configured as "module:function".
    _raise_open_file_limit()
    yield monitor
    if not monitor.flush(_FLUSH_TIMEOUT_SECONDS):
        monitor.telemetry.warn_once("unflushed", "llmguard stopped with records that it could not store")
        monitor.telemetry.flush(time.monotonic() + _FLUSH_TIMEOUT_SECONDS)


async def send_continue(request: web.BaseRequest) -> None:
    """Answer `Expect: 100-continue`. Otherwise curl waits one second before it sends a large body."""
    if request.headers.get("expect", "").lower() == "100-continue" and request.version >= HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0


async def read_body_prefix(content: aiohttp.StreamReader, max_bytes: int, timeout: float | None = None) -> BodyPrefix:
    """Read until the body ends, `max_bytes` is exceeded, or `timeout` seconds have passed."""
    chunks = [content.read_nowait()]
    size = len(chunks[0])
    if not content.at_eof():
        try:
            async with asyncio.timeout(timeout) as time_limit:
                while size <= max_bytes and (chunk := await content.readany()):
                    chunks.append(chunk)
                    size += len(chunk)
        except TimeoutError:
            if not time_limit.expired():
                raise
    return BodyPrefix(b"".join(chunks), content.at_eof() and size <= max_bytes)


def decompress_body(body: bytes, encoding: str, max_bytes: int) -> bytes | None:
    """Return None if `encoding` is not supported, `body` is corrupt, or the result exceeds `max_bytes`."""
    with suppress(InputError):
        return decompress_or_raise(body, encoding, max_bytes)
    return None


def decompress_or_raise(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Raise LimitError if the result exceeds `max_bytes`, and InputError if `body` cannot be decompressed."""
    if encoding.lower() in ("", "identity"):
        return body
    decompress = create_decompressor(encoding, max_bytes)
    if decompress is None:
        raise InputError("the Content-Encoding is not supported; use gzip")
    try:
        result = decompress(body)
    except Exception:  # Each compression library has its own exception types.
        raise InputError("the body does not match its Content-Encoding") from None
    if len(result) > max_bytes:
        raise LimitError(f"the decompressed body is over the limit of {max_bytes >> 20} MB")
    return result


def _raise_open_file_limit() -> None:
    """A proxied stream uses two file descriptors, and the default soft limit is usually 1,024."""
    with suppress(ImportError, ValueError):  # Windows has no `resource` module; macOS may reject its own hard limit.
        import resource

        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        soft_limit = 2**16 if hard_limit == resource.RLIM_INFINITY else hard_limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))

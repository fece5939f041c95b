"""Read a call's scope from its `X-LLMGuard-*` headers, and its parent span from `traceparent`."""

import secrets
import time
from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec
from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from llmguard.errors import InputError
from llmguard.pipeline.scope import DEFAULT_SCOPE
from llmguard.records import Scope, Source
from llmguard.sidecar.transport import Headers
from llmguard.sources import parse_sources

SOURCE_TTL_SECONDS = 600
MAX_CACHE_BYTES = 128 * 2**20
_BYTES_PER_OBJECT = 256
_LABEL_HEADERS = ("workflow", "prompt-template", "user-id", "session-id", "tenant", "tag", "run-id", "release")
_KNOWN_HEADERS = ", ".join(name.title() for name in (*_LABEL_HEADERS, "schema", "sources", "sources-id"))
_propagator = TraceContextTextMapPropagator()


class _CacheEntry(NamedTuple):
    sources: tuple[Source, ...]
    size: int
    expiry: float


class SourceCache:
    """An LRU cache with a TTL, for sources that are posted before their call.

    Reading an entry does not remove it, because an SDK's retry or an agent's next turn uses the same id.
    """

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES, ttl_seconds: float = SOURCE_TTL_SECONDS) -> None:
        self._max_bytes = max_bytes
        self._ttl_seconds = ttl_seconds
        self._entries: OrderedDict[str, _CacheEntry] = OrderedDict()
        self._size = 0

    def put(self, sources: tuple[Source, ...]) -> str:
        key = secrets.token_hex(16)
        size = sum(len(source.text) for source in sources) + (len(sources) + 1) * _BYTES_PER_OBJECT
        self._size += size
        self._evict_entries()
        self._entries[key] = _CacheEntry(sources, size, time.monotonic() + self._ttl_seconds)
        return key

    def get(self, key: str) -> tuple[Source, ...] | None:
        """Return the sources under `key`, and restart their TTL."""
        self._evict_entries()
        entry = self._entries.pop(key, None)
        if entry is None:
            return None
        self._entries[key] = entry._replace(expiry=time.monotonic() + self._ttl_seconds)
        return entry.sources

    def _evict_entries(self) -> None:
        now = time.monotonic()
        while self._entries and (self._size > self._max_bytes or next(iter(self._entries.values())).expiry <= now):
            self._size -= self._entries.popitem(last=False)[1].size


def parse_scope(headers: dict[str, str], source_cache: SourceCache) -> tuple[Scope, list[str]]:
    """Return the scope, and an error message for each invalid header. The messages never quote the request."""
    if not headers:
        return DEFAULT_SCOPE, []
    fields: dict[str, Any] = {"sources": ()}
    errors = []
    for name, value in headers.items():
        if not value:
            continue
        try:
            if name in _LABEL_HEADERS:
                fields[name.replace("-", "_")] = value
            elif name == "schema":
                fields["schema"] = value.encode()  # The `schema` check reports an invalid schema.
            else:
                fields["sources"] += _parse_sources_header(name, value, source_cache)
        except InputError as error:
            errors.append(str(error))
    return Scope(**fields), errors


def attach_trace_context(headers: Headers) -> None:
    """Each request runs in a task with its own context, so the trace context never has to be detached."""
    if "traceparent" in headers:
        context.attach(_propagator.extract(headers))


def _parse_sources_header(name: str, value: str, source_cache: SourceCache) -> tuple[Source, ...]:
    if name == "sources":
        try:
            return parse_sources(msgspec.json.decode(value) if value.startswith(("[", "{", '"')) else value)
        except (ValueError, RecursionError):
            raise InputError("X-LLMGuard-Sources starts like JSON but is not valid JSON") from None
    if name != "sources-id":
        raise InputError(f"an X-LLMGuard header is none of {_KNOWN_HEADERS}")
    sources = source_cache.get(value)
    if sources is None:
        raise InputError("X-LLMGuard-Sources-Id has expired, or is from another sidecar")
    return sources

"""Replace the byte stream of an httpx or httpx2 response with one that also feeds a `CallRecorder`."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from llmguard.pipeline.recorder import CallRecorder

_MAX_NEWLINES_PER_EVENT = 3
_close_tasks: set[asyncio.Task[None]] = set()  # An event loop holds only weak references to its tasks.


def attach_recorder(response: Any, recorder: CallRecorder, *, is_async: bool) -> bool:
    """Pass the headers of `response` to `recorder`. Return whether its body will be recorded as it is read."""
    content_type, encoding = (response.headers.get(name, "") for name in ("content-type", "content-encoding"))
    if not recorder.start_response(response.status_code, content_type, encoding):
        return False
    recorder.defer_parsing()
    should_split = recorder.request.stream and not encoding
    response.stream = _create_stream_type(response.__class__, is_async)(response.stream, recorder, should_split)
    return True


@cache
def _create_stream_type(response_type: type, is_async: bool) -> type:
    """A response requires its stream to inherit from the stream class of its own library."""
    library = sys.modules[response_type.__mro__[-2].__module__.partition(".")[0]]
    bases = (_AsyncStream, library.AsyncByteStream) if is_async else (SyncStream, library.SyncByteStream)
    return type("RecordedStream", bases, {})


def _split_events(chunk: bytes) -> list[bytes]:
    """Split `chunk` into single events, so that events left in the SDK's buffer are not recorded as read."""
    separator = b"\n\r\n" if b"\r" in chunk else b"\n\n"
    *complete, remainder = chunk.split(separator)
    events = [event + separator for event in complete]
    return [*events, remainder] if remainder else events


class _RecordedStream:
    def __init__(self, inner: Any, recorder: CallRecorder, should_split: bool) -> None:
        self._inner = inner
        self._recorder = recorder
        self._should_split = should_split
        self._is_closed = False
        self._process_id = os.getpid()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __del__(self) -> None:
        # In a forked child, the connection still belongs to the parent.
        if not self._is_closed and self._process_id == os.getpid():
            self._recorder.abandon()
            with suppress(Exception):
                self._release_connection()

    def _release_connection(self) -> None:
        self._inner.close()


class SyncStream(_RecordedStream):
    def __iter__(self) -> Iterator[bytes]:
        buffer_chunk, should_split, countdown = self._recorder.buffer_chunk, self._should_split, 1
        try:
            for received in self._inner:
                has_many_events = should_split and received.count(b"\n") > _MAX_NEWLINES_PER_EVENT
                for chunk in _split_events(received) if has_many_events else (received,):
                    buffer_chunk(chunk)
                    countdown = countdown - 1 or self._recorder.parse_chunks()
                    yield chunk
        except Exception as error:
            self._recorder.finish(error=type(error).__name__)
            raise
        self._recorder.finish()

    def close(self) -> None:
        self._is_closed = True
        self._recorder.finish(aborted=True)
        self._inner.close()


class _AsyncStream(_RecordedStream):
    _loop: asyncio.AbstractEventLoop | None = None
    _was_iterated = False

    def __init__(self, inner: Any, recorder: CallRecorder, should_split: bool) -> None:
        super().__init__(inner, recorder, should_split)
        with suppress(RuntimeError):  # There is no asyncio loop under trio.
            self._loop = asyncio.get_running_loop()

    def __aiter__(self) -> AsyncIterator[bytes]:
        # After [DONE] the SDK iterates again to drain the connection. An error then is not an error of the call.
        is_first_iteration, self._was_iterated = not self._was_iterated, True
        return self._iter_recorded() if is_first_iteration else aiter(self._inner)

    async def _iter_recorded(self) -> AsyncIterator[bytes]:
        buffer_chunk, should_split, countdown = self._recorder.buffer_chunk, self._should_split, 1
        try:
            async for received in self._inner:
                has_many_events = should_split and received.count(b"\n") > _MAX_NEWLINES_PER_EVENT
                for chunk in _split_events(received) if has_many_events else (received,):
                    buffer_chunk(chunk)
                    countdown = countdown - 1 or self._recorder.parse_chunks()
                    yield chunk
        except Exception as error:
            self._recorder.finish(error=type(error).__name__)
            raise
        except asyncio.CancelledError:
            self._recorder.finish(aborted=True)
            raise
        self._recorder.finish()

    async def aclose(self) -> None:
        self._is_closed = True
        self._recorder.finish(aborted=True)
        await self._inner.aclose()

    def _release_connection(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(_schedule_close, self._inner)


def _schedule_close(stream: Any) -> None:
    async def close_stream() -> None:
        with suppress(Exception):
            await stream.aclose()

    task = asyncio.ensure_future(close_stream())
    _close_tasks.add(task)
    task.add_done_callback(_close_tasks.discard)

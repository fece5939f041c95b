"""What every SDK integration does around one call: start its recorder, end it, and apply `on_fail`."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from llmguard.errors import CheckFailed
from llmguard.integrations.responses import register_response
from llmguard.pipeline.calls import CallResult, LazyRequest
from llmguard.pipeline.on_fail import Action, OnFailPolicy
from llmguard.pipeline.recorder import CallRecorder
from llmguard.pipeline.scope import DEFAULT_SCOPE, current_watch
from llmguard.runtime import Monitor

# A cancellation after this long without a response, as by `asyncio.wait_for`, is an error rather than an abort.
MIN_TIMEOUT_SECONDS = 1.0


class MonitoredClient:
    """The base class of every client that `wrap` returns."""

    __slots__ = ()


class Interceptor(ABC):
    """The hooks around one call of an SDK's method. The SDK's own retries are attempts of a single call.

    The hooks run on the application's thread, and raise nothing but CheckFailed.
    """

    recorder: CallRecorder | None = None  # None until the SDK sends a request.
    _policy: OnFailPolicy | None = None

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor

    def on_request(self, http_request: Any) -> None:
        """Count an attempt. The first one starts the call."""
        try:
            if self.recorder is None:
                self.recorder = self._start_call(http_request)
            self.recorder.start_attempt()
        except Exception as error:
            self.monitor.telemetry.record_internal_error("client", error)
            self.monitor.telemetry.record_dropped("internal_error")

    def register_result(self, result: object) -> None:
        """Make `call_of(result)` return this call."""
        try:
            if self.recorder is not None:
                register_response(result, self.recorder.result)
        except Exception as error:
            self.monitor.telemetry.record_internal_error("client", error)

    def finish_with_error(self, error: BaseException, *, has_response: bool) -> None:
        """End the call with the exception that the SDK raised."""
        recorder = self.recorder
        if recorder is None:
            return
        if isinstance(error, Exception):
            recorder.finish(error=type(error).__name__)
            return
        is_cancellation = not isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit)
        is_timeout = is_cancellation and not has_response and recorder.elapsed_seconds >= MIN_TIMEOUT_SECONDS
        recorder.finish(error="timeout" if is_timeout else None, aborted=True)

    def apply_policy(self, get_reply: Callable[[], Any]) -> dict[str, Any] | None:
        """Return the request body of a retry or None, or raise CheckFailed, as `on_fail` requires."""
        recorder, failure = self.recorder, None
        if recorder is None or recorder.workflow.on_fail == "log":
            return None
        with self.monitor.telemetry.capture_internal_errors("client"):
            policy = self._policy = self._policy or OnFailPolicy()
            action = policy.choose_action(recorder)
            if action is Action.RAISE:
                failure = CheckFailed(recorder.result.id, recorder.result.failures, get_reply())
            elif action is Action.RETRY:
                body, self.recorder = policy.start_retry(recorder), None
                return body
        if failure is not None:
            raise failure
        return None

    def apply_stream_policy(self) -> None:
        """Raise CheckFailed at the end of a stream, if `on_fail` requires it. A stream is never retried."""
        if self.recorder is not None and self.recorder.workflow.on_fail == "raise":
            raise_if_failed(self.recorder.result)

    @abstractmethod
    def _convert_request(self, http_request: Any) -> tuple[LazyRequest, str]:
        """Return the request, and the base URL without its credentials and query."""

    def _get_headers(self, http_request: Any) -> Iterable[tuple[str, str]]:
        headers: Iterable[tuple[str, str]] = http_request.headers.items()
        return headers

    def _start_call(self, http_request: Any) -> CallRecorder:
        watch = current_watch.get()
        request, base_url = self._convert_request(http_request)
        retry_of = self._policy.retry_of if self._policy else None
        recorder = self.monitor.start_call(request, watch.scope if watch else DEFAULT_SCOPE, base_url, retry_of)
        if recorder.workflow.consistency_runs:
            recorder.enable_replay(str(http_request.url), self._get_headers(http_request))
        if watch:
            watch.add_call(recorder.result, recorder)
        return recorder


@lru_cache(maxsize=64)
def create_subclass(base: type, mixin: type, monitor: Monitor | None = None, slots: tuple[str, ...] = ()) -> Any:
    """Return a subclass of an SDK's class `base` whose `_llmguard_monitor` is `monitor`."""
    # The class keeps its name, because an SDK may put that name in the User-Agent header.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (mixin, base), {**names, "_llmguard_monitor": monitor, "__slots__": slots})


def copy_as_subclass(original: object, mixin: type, monitor: Monitor | None = None, **attributes: Any) -> Any:
    """Return a shallow copy of `original` that has the methods of `mixin`, and `attributes` in place of its own."""
    base: type = type(original)
    copy = object.__new__(create_subclass(base, mixin, monitor))
    vars(copy).update(vars(original), **attributes)
    return copy


def get_origin(url: str) -> str:
    """Return the scheme, host and port of `url`."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def raise_after_stream(chunks: Iterator[Any], call: CallResult) -> Iterator[Any]:
    yield from chunks
    raise_if_failed(call)


async def raise_after_async_stream(chunks: AsyncIterator[Any], call: CallResult) -> AsyncIterator[Any]:
    async with aclosing(chunks):  # type: ignore[type-var]
        async for chunk in chunks:
            yield chunk
    raise_if_failed(call)


def raise_if_failed(call: CallResult) -> None:
    if call.failures:
        raise CheckFailed(call.id, call.failures, call.output)

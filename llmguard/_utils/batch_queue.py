"""A bounded queue whose worker thread passes the queued items to a handler in batches."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from llmguard._utils.threads import create_native_lock, start_thread

T = TypeVar("T")

_BURST_BATCH_COUNT = 5
_BURST_REFILL_SECONDS = 30


class BatchSchedule:
    """The delays of a queue whose batches are due at the multiples of `interval_seconds` on the wall clock.

    The processes of a host therefore wake together, and a minute's items are handled when the minute ends. The first
    few batches after a quiet period wait only `burst_delay_seconds`, so that an occasional item is handled at once.
    """

    def __init__(self, interval_seconds: float, *, offset_seconds: float = 0, burst_delay_seconds: float = 0) -> None:
        self._interval_seconds = interval_seconds
        self._offset_seconds = offset_seconds
        self._burst_delay_seconds = burst_delay_seconds
        self._credit: float = _BURST_BATCH_COUNT
        self._last_time = time.monotonic()

    def get_delay(self) -> float:
        now = time.monotonic()
        credit = min(_BURST_BATCH_COUNT, self._credit + (now - self._last_time) / _BURST_REFILL_SECONDS)
        self._credit, self._last_time = max(0, credit - 1), now
        delay = (self._offset_seconds - time.time()) % self._interval_seconds
        return min(delay, self._burst_delay_seconds) if credit >= 1 else delay


class BatchQueue(Generic[T]):
    """The worker thread starts with the first item, or with `start`. `handler` reports its own errors.

    A batch is handled `get_delay()` seconds after its first item, or as soon as it reaches `max_batch_size`,
    `max_batch_bytes` or half of the queue's limits. An empty queue has no timer.

    `put` never waits for a lock, because a finalizer or a signal handler may call it during another `put`. If no
    thread can be started, items stay queued, each `put` tries again, and `flush` runs `handler` on the calling thread.
    """

    def __init__(
        self,
        name: str,
        handler: Callable[[list[T]], None],
        *,
        get_delay: Callable[[], float] | None = None,
        max_batch_size: int = 256,
        max_batch_bytes: float = math.inf,
    ) -> None:
        self._name = name
        self._handler = handler
        self._get_delay = get_delay
        self._max_batch_bytes = max_batch_bytes
        self._max_batch_size = max_batch_size
        self._items: deque[tuple[T, int] | threading.Event] = deque()  # An Event marks the position of a flush.
        self._byte_count = 0
        self._start_lock = create_native_lock()  # Held while a thread is the worker.
        self._wake_lock = create_native_lock()  # Normally held; releasing it wakes the worker.
        self._wake_lock.acquire()
        self._is_idle = True
        self._flush_requested = False
        self._is_closed = False

    def put(self, item: T, size: int, max_items: int, max_bytes: int) -> bool:
        """Queue `item`, which takes `size` bytes. Return False if that would exceed `max_items` or `max_bytes`."""
        item_count = len(self._items)
        if item_count >= max_items or (item_count and self._byte_count + size > max_bytes):
            return False
        self._byte_count = byte_count = self._byte_count + size
        self._items.append((item, size))
        is_large = item_count >= self._max_batch_size or byte_count >= self._max_batch_bytes
        if (is_large or 2 * item_count + 2 >= max_items or 2 * byte_count >= max_bytes) and not self._flush_requested:
            self.request_flush()
        elif self._is_idle:
            self._wake_worker()
        return True

    def is_full(self, max_items: int, max_bytes: int) -> bool:
        return len(self._items) >= max_items or self._byte_count >= max_bytes

    def flush(self, deadline: float) -> bool:
        """Wait until the items queued so far are handled. Return False if `time.monotonic()` passes `deadline`."""
        if self._is_idle and not self._items:
            return True
        flushed = threading.Event()
        self._items.append(flushed)
        self.request_flush()
        if self._start_lock.acquire(blocking=False):
            try:
                self._drain(deadline)
            finally:
                self._is_idle = True
                self._start_lock.release()
        return flushed.wait(max(0, deadline - time.monotonic()))

    def request_flush(self) -> None:
        """Have the queued items handled now, without waiting for that."""
        if self._items:
            self._flush_requested = True
            self._wake_worker()

    def start(self) -> bool:
        """Start the worker thread unless it is running. Return False if that fails."""
        if not self._start_lock.acquire(blocking=False):
            return True
        self._is_idle = False
        if start_thread(self._name, self._run):
            return True
        self._is_idle = True
        self._start_lock.release()
        return False

    def close(self) -> None:
        """Stop the worker after its current batch. Items that are still queued are discarded."""
        self._is_closed = self._flush_requested = True
        self._wake_worker()

    def _wake_worker(self) -> None:
        self._is_idle = False
        if not self._start_lock.locked() and not self._is_closed:
            self.start()
        elif self._wake_lock.locked():
            with suppress(RuntimeError):  # Another thread has just released it.
                self._wake_lock.release()

    def _run(self) -> None:
        while not self._is_closed:
            if self._get_delay is not None and self._items and not self._flush_requested:
                deadline = time.monotonic() + self._get_delay()
                while not self._flush_requested and self._wake_lock.acquire(True, max(0, deadline - time.monotonic())):
                    pass
            self._flush_requested = False
            self._drain()
            self._byte_count = 0  # Corrects any update that was lost in a race.
            self._is_idle = True
            if not self._items and not self._is_closed:
                self._wake_lock.acquire()
            self._is_idle = False

    def _drain(self, deadline: float = math.inf) -> None:
        while self._items and not self._is_closed and time.monotonic() < deadline:
            batch: list[T] = []
            batch_bytes, flushed = 0, None
            while self._items and len(batch) < self._max_batch_size and batch_bytes < 2 * self._max_batch_bytes:
                entry = self._items.popleft()
                if isinstance(entry, threading.Event):
                    flushed = entry
                    break
                batch.append(entry[0])
                batch_bytes += entry[1]
            if batch:
                with suppress(Exception):  # The handler failed to report an error; later batches must still run.
                    self._handler(batch)
            self._byte_count -= batch_bytes
            if flushed:
                flushed.set()

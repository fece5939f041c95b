"""Limits on when a request may be sent. All classes are thread-safe."""

import threading
import time
from collections.abc import Callable

FAILURE_THRESHOLD = 5
MIN_OPEN_SECONDS = 30
MAX_OPEN_SECONDS = 3600


class SlotAllocator:
    """Allocates evenly spaced start times within one process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_slot = 0.0

    def reserve_slot(self, earliest: float, interval: float) -> float:
        """Return the first free time not before `earliest`, and make the next slot `interval` seconds later."""
        with self._lock:
            slot = max(self._next_slot, earliest)
            self._next_slot = slot + interval
            return slot


class RateLimiter:
    """Spaces requests so that no 60-second window has more than `requests_per_minute`. None means no limit.

    After an idle period, `burst_size` additional requests may start at once. To share the limit between processes,
    pass a `reserve_slot` function that behaves like `SlotAllocator.reserve_slot` on Unix timestamps.
    """

    def __init__(
        self,
        requests_per_minute: float | None,
        burst_size: int = 0,
        reserve_slot: Callable[[float, float], float] | None = None,
    ) -> None:
        self._interval = 60 / (requests_per_minute - burst_size) if requests_per_minute else 0.0
        self._burst_size = burst_size
        self._reserve_slot = reserve_slot or SlotAllocator().reserve_slot

    def wait_for_slot(self) -> None:
        if self._interval:
            slot = self._reserve_slot(time.time() - self._burst_size * self._interval, self._interval)
            time.sleep(max(0.0, slot - time.time()))


class CircuitBreaker:
    """Opens after `FAILURE_THRESHOLD` consecutive failures, so that queued work does not wait for one timeout each."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failure_count = 0
        self._open_until = 0.0
        self._reason = ""

    def get_open_reason(self) -> str | None:
        """Return the failure that opened the circuit, or None if requests are allowed."""
        with self._lock:
            return self._reason if time.monotonic() < self._open_until else None

    def record_success(self) -> None:
        with self._lock:
            self._failure_count = 0

    def record_failure(self, reason: str, retry_after_seconds: float = 0.0) -> None:
        with self._lock:
            self._failure_count += 1
            is_at_threshold = self._failure_count >= FAILURE_THRESHOLD
        if is_at_threshold:
            self.open_circuit(reason, retry_after_seconds)

    def open_circuit(self, reason: str, seconds: float) -> None:
        """Reject requests for `seconds`, clamped to between `MIN_OPEN_SECONDS` and `MAX_OPEN_SECONDS`."""
        with self._lock:
            self._open_until = time.monotonic() + min(max(seconds, MIN_OPEN_SECONDS), MAX_OPEN_SECONDS)
            self._reason = reason

"""Enforce `limits.cpu_share`: `CpuLimiter` paces the scorer, and `LoadShedder` skips what it has no time for."""

import math
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

RATE_WINDOW_SECONDS = 10  # The period over which the arrival rate of jobs is measured.
MAX_BURST_JOBS = 250  # A queue of this length is always scored whole, unless it nears its size limit.
_MAX_BURST_SECONDS = 120  # So is a longer queue that takes at most this long to score and has stopped growing.
_MAX_WAIT_SECONDS = 20  # A growing queue whose oldest job has waited longer is sustained overload, not a burst.
_TARGET_WAIT_SECONDS = 10  # How long a job waits while jobs are being skipped.
_FILL_THRESHOLD, _MAX_FILL = 0.5, 0.75  # Between these fractions of the queue's limit, the share falls to 0.
_MAX_SKIP_COUNT = 100  # Per transaction.

_MAX_CREDIT_SECONDS = 1.0  # The CPU time that an idle scorer may use without pausing.
_MIN_MEASUREMENTS = 3
_SMOOTHING_WINDOW = 50  # The approximate number of answers in the moving averages.
_CGROUP_CPU_LIMIT_PATH = Path("/sys/fs/cgroup/cpu.max")


def count_available_cores() -> float:
    """Return the cores that this process may use, given its CPU affinity and its container's quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # The quota is "max" if there is none.
        quota, period = map(int, _CGROUP_CPU_LIMIT_PATH.read_text().split())
        return min(core_count, quota / period)
    return core_count


class CpuLimiter:
    """A token bucket on this process's CPU time. It is not thread-safe."""

    def __init__(self) -> None:
        self.capacity: float | None = None  # Blocks per second, once `_MIN_MEASUREMENTS` have run.
        self._available_cores = count_available_cores()
        self._credit_seconds = _MAX_CREDIT_SECONDS
        self._last_times: tuple[float, float] | None = None  # Monotonic and CPU time at the last refill.
        self._measurement_count = 0
        self._mean_cpu_seconds = self._mean_wall_seconds = 0.0

    @contextmanager
    def limit_cpu(self, cpu_share: float) -> Iterator[None]:
        """Sleep until the process is within `cpu_share`, then run the block and measure it."""
        if self._last_times is None:  # The first block loads the model, and is not representative.
            try:
                yield
            finally:
                self._last_times = _read_clocks()
            return
        cores = min(1.0, cpu_share * self._available_cores)
        wall_seconds, cpu_seconds = _measure_elapsed(self._last_times)
        self._last_times = _read_clocks()
        self._credit_seconds = min(_MAX_CREDIT_SECONDS, self._credit_seconds + wall_seconds * cores - cpu_seconds)
        time.sleep(max(0.0, -self._credit_seconds / cores))
        start_times = _read_clocks()
        yield
        self._update_capacity(cores, *_measure_elapsed(start_times))

    def _update_capacity(self, cores: float, wall_seconds: float, cpu_seconds: float) -> None:
        self._measurement_count += 1
        weight = 1 / min(self._measurement_count, _SMOOTHING_WINDOW)
        self._mean_cpu_seconds += weight * (cpu_seconds - self._mean_cpu_seconds)
        self._mean_wall_seconds += weight * (wall_seconds - self._mean_wall_seconds)
        if self._measurement_count >= _MIN_MEASUREMENTS:
            # On a busy host, a low-priority process gets less than `cores`.
            self.capacity = 1 / max(self._mean_cpu_seconds / cores, self._mean_wall_seconds, 1e-6)


def _read_clocks() -> tuple[float, float]:
    return time.monotonic(), time.process_time()


def _measure_elapsed(start_times: tuple[float, float]) -> tuple[float, float]:
    return time.monotonic() - start_times[0], time.process_time() - start_times[1]


class Backlog(NamedTuple):
    """The scoring jobs of one queue that have not been started."""

    job_count: int
    recent_count: int  # The jobs that were queued in the last `RATE_WINDOW_SECONDS`.
    oldest_wait_seconds: float
    fill: float  # The used fraction of the queue's size limit.


class LoadShedder:
    """Decides at random which jobs of one queue to skip.

    Under overload, the oldest job is scored with probability `capacity * _TARGET_WAIT_SECONDS / job_count`. That
    converges to the capacity divided by the arrival rate. It depends on no property of the job, so the scored answers
    remain a random sample.
    """

    def __init__(self) -> None:
        self._is_overloaded = False
        self._random = random.Random()  # The application may have seeded the module's generator.

    def draw_skip_count(self, backlog: Backlog, capacity: float | None) -> tuple[int, bool]:
        """Return how many of the oldest jobs to skip, and whether to run the next one or to draw again.

        `capacity` is the scorer's, in jobs per second, or None if it has not been measured.
        """
        share = self._compute_share(backlog, math.inf if capacity is None else capacity)
        max_count = min(_MAX_SKIP_COUNT, max(1, backlog.job_count // 10))
        for skip_count in range(max_count):
            if self._random.random() < share:
                return skip_count, True
        return max_count, False

    def _compute_share(self, backlog: Backlog, capacity: float) -> float:
        target_count = max(1.0, capacity * _TARGET_WAIT_SECONDS)
        if backlog.fill > _FILL_THRESHOLD:
            self._is_overloaded = True
        elif backlog.job_count <= target_count:
            self._is_overloaded = False
        elif backlog.job_count > MAX_BURST_JOBS and not _is_burst(backlog, capacity):
            self._is_overloaded = True
        if not self._is_overloaded:
            return 1.0
        return compute_max_share(backlog.fill) * min(1.0, target_count / backlog.job_count)


def compute_max_share(fill: float) -> float:
    """Return the share of jobs to run so that a queue, of which the fraction `fill` is used, never becomes full."""
    return min(1.0, max(0.0, (_MAX_FILL - fill) / (_MAX_FILL - _FILL_THRESHOLD)))


def _is_burst(backlog: Backlog, capacity: float) -> bool:
    is_growing = backlog.recent_count > capacity * RATE_WINDOW_SECONDS
    is_sustained = is_growing and backlog.oldest_wait_seconds > _MAX_WAIT_SECONDS
    return not is_sustained and backlog.job_count <= capacity * _MAX_BURST_SECONDS

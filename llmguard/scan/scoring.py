"""Score a scan's items in input order and in parallel, with a bounded number of them in memory."""

import itertools
import math
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from llmguard.errors import NotScored
from llmguard.records import Finding, FindingKind, Verdict
from llmguard.scan.items import CheckFailure, ScanItem
from llmguard.scoring import Scorer
from llmguard.settings import Settings
from llmguard.settings.grounding import GroundingSettings
from llmguard.worker.throttling import count_available_cores

T = TypeVar("T")
R = TypeVar("R")

# A worker takes about two seconds to start and load the detector, so workers are used only if more work remains.
WARMUP_SECONDS = 1.0
MIN_PARALLEL_WORK_SECONDS = 6.0
BATCH_SECONDS = 0.2
BATCH_CHARS = 1_000_000
MAX_DEFAULT_JOBS = 8
# The memory budget of one process, which loads its own copy of each model.
WORKER_BYTES = 300 * 2**20
WORKER_BYTES_WITH_LARGE_MODEL = 1500 * 2**20
CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


class ScanResult(Struct, frozen=True):
    """A row of the JSON output."""

    id: Any
    line: int
    tag: str | None
    p_hallucinated: float | None
    risk: float | None
    verdict: Verdict
    findings: tuple[Finding, ...]
    unchecked: tuple[FindingKind, ...]
    reason: str
    hallucinated: bool | None
    failed_checks: tuple[str, ...] = ()
    check_failures: tuple[CheckFailure, ...] = ()


def get_default_job_count(settings: GroundingSettings) -> int:
    """Return the number of workers that fit the CPUs and the memory, including the limits of a container."""
    cpu_count = math.ceil(count_available_cores())
    has_large_model = settings.local_model or settings.model != GroundingSettings().model
    process_count = _get_memory_budget() / (WORKER_BYTES_WITH_LARGE_MODEL if has_large_model else WORKER_BYTES)
    # The parent process also has the detector loaded.
    return max(1, int(min(cpu_count // settings.threads, process_count - 1, MAX_DEFAULT_JOBS)))


def _get_memory_budget() -> float:
    """Return half of the physical memory, or the container's limit if that is lower, in bytes."""
    budget = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2 if hasattr(os, "sysconf") else math.inf
    with suppress(OSError, ValueError):  # The limit is "max" if there is none.
        return min(budget, int(CGROUP_MEMORY_LIMIT_PATH.read_text()))
    return budget


def score_item(scorer: Scorer, item: ScanItem) -> ScanResult:
    score = scorer.score(item.transcript, workflow_name="", criteria=())
    assessment = score.assessment
    scores = (assessment.p_hallucinated, assessment.risk, score.verdict)
    return ScanResult(
        item.id,
        item.line,
        item.tag,
        *scores,
        assessment.findings,
        assessment.unchecked,
        assessment.reason,
        item.hallucinated,
        tuple(dict.fromkeys(failure.name for failure in item.check_failures)),
        item.check_failures,
    )


def map_in_threads(function: Callable[[T], R], items: Iterable[T], thread_count: int) -> Iterator[tuple[T, R]]:
    """Yield `(item, function(item))` in order. Use it for work that waits for the judge."""
    return _map_in_order(ThreadPoolExecutor(thread_count), function, items, max_pending=thread_count * 4)


def score_on_cores(
    settings: GroundingSettings, items: Iterator[ScanItem], jobs: int
) -> Iterator[tuple[ScanItem, ScanResult]]:
    """Score without the judge. Start in this process, and switch to `jobs` processes only if enough work remains."""
    scorer = _create_local_scorer(settings)
    start_time = math.inf
    for index, item in enumerate(items):
        yield item, score_item(scorer, item)
        if index == 0:  # The first item's time includes loading the detector.
            start_time = time.monotonic()
        elif jobs > 1 and (elapsed_seconds := time.monotonic() - start_time) > WARMUP_SECONDS:
            items_per_second = index / elapsed_seconds
            break
    else:
        return
    min_parallel_count = int(items_per_second * MIN_PARALLEL_WORK_SECONDS) + 1
    lookahead = deque(itertools.islice(items, min_parallel_count))
    if len(lookahead) < min_parallel_count:
        yield from ((item, score_item(scorer, item)) for item in lookahead)
        return
    remaining_items = itertools.chain((lookahead.popleft() for _ in range(min_parallel_count)), items)
    yield from _score_in_processes(
        settings, _iter_batches(remaining_items, max(1, int(items_per_second * BATCH_SECONDS))), jobs
    )


def _score_in_processes(
    settings: GroundingSettings, batches: Iterator[list[ScanItem]], jobs: int
) -> Iterator[tuple[ScanItem, ScanResult]]:
    # A fork would copy locks held by the progress bar's thread or the model's threads.
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _init_worker, (settings,))
    try:
        # KeyboardInterrupt is raised only on the main thread, so it cannot leave a worker partially started.
        with ThreadPoolExecutor(1) as launcher:
            launcher.submit(_start_workers, pool, jobs).result()
        for batch, results in _map_in_order(pool, _score_batch, batches, max_pending=jobs * 3):
            yield from zip(batch, results, strict=True)
    except BrokenProcessPool:
        raise NotScored("a scoring process was killed, possibly for lack of memory: lower --jobs") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_workers(pool: ProcessPoolExecutor, jobs: int) -> None:
    """Start all workers with SIGINT blocked, so that Ctrl-C before `_init_worker` prints no traceback in them."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # Child processes inherit this thread's mask.
    for _ in range(jobs):
        pool.submit(_score_batch, [])


def _iter_batches(items: Iterator[ScanItem], size: int) -> Iterator[list[ScanItem]]:
    batch, char_count = [], 0
    for item in items:
        batch.append(item)
        char_count += sum(len(source.text) for source in item.transcript.sources)
        char_count += sum(len(message.text) for message in item.transcript.prompt.messages)
        if len(batch) == size or char_count > BATCH_CHARS:
            yield batch
            batch, char_count = [], 0
    if batch:
        yield batch


def _map_in_order(
    pool: Executor, function: Callable[[T], R], items: Iterable[T], max_pending: int
) -> Iterator[tuple[T, R]]:
    """Like `Executor.map`, but reads at most `max_pending` items ahead."""
    pending: deque[tuple[T, Future[R]]] = deque()
    try:
        for item in items:
            pending.append((item, pool.submit(function, item)))
            if len(pending) > max_pending:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        yield from ((item, future.result()) for item, future in pending)
    finally:
        pool.shutdown(cancel_futures=True)


def _create_local_scorer(settings: GroundingSettings) -> Scorer:
    return Scorer(Settings.model_construct(grounding=settings))


_worker_scorer: Scorer


def _init_worker(settings: GroundingSettings) -> None:
    global _worker_scorer
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_scorer = _create_local_scorer(settings)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _score_batch(batch: list[ScanItem]) -> list[ScanResult]:
    return [score_item(_worker_scorer, item) for item in batch]

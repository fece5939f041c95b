import itertools
import multiprocessing
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from llmguard.records import Source, Transcript
from llmguard.scan import scoring
from llmguard.scan.items import ScanItem
from llmguard.scan.runner import sample_items
from llmguard.settings.grounding import GroundingSettings


def iter_items():
    for number in itertools.count():
        answer = f"Refunds are available within {30 + number % 3} days."
        yield ScanItem(number, number, Transcript(answer, sources=(Source("Refunds are available within 30 days."),)))


def test_parallel_scoring_matches_sequential_on_an_endless_stream(monkeypatch):
    monkeypatch.setattr(scoring, "WARMUP_SECONDS", 0.001)
    monkeypatch.setattr(scoring, "MIN_PARALLEL_WORK_SECONDS", 0.001)
    monkeypatch.setattr(scoring, "BATCH_SECONDS", 0.002)
    sequential, parallel_results = (scoring.score_on_cores(GroundingSettings(), iter_items(), jobs) for jobs in (1, 2))
    assert list(itertools.islice(sequential, 40)) == list(itertools.islice(parallel_results, 40))
    assert len(multiprocessing.active_children()) == 2
    parallel_results.close()
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize(
    ("core_count", "memory_max", "job_count"), [(64, "max", 8), (1.5, "max", 2), (64, 2**30, 2), (64, 2**28, 1)]
)
def test_default_job_count_respects_container_limits(monkeypatch, tmp_path, core_count, memory_max, job_count):
    monkeypatch.setattr(scoring, "count_available_cores", lambda: core_count)
    monkeypatch.setattr(os, "sysconf", lambda _: 2**20)
    monkeypatch.setattr(scoring, "CGROUP_MEMORY_LIMIT_PATH", tmp_path / "memory.max")
    (tmp_path / "memory.max").write_text(f"{memory_max}\n")
    assert scoring.get_default_job_count(GroundingSettings()) == job_count


INTERRUPTED_SCAN = """
import os, signal

if __name__ == "__main__":
    from llmguard.cli.app import main
    from llmguard.scan import scoring

    signal.signal(signal.SIGINT, signal.default_int_handler)
    scoring.WARMUP_SECONDS = scoring.MIN_PARALLEL_WORK_SECONDS = 0
    main()
else:  # A worker imports this script before it runs its initializer.
    os.killpg(0, signal.SIGINT)
"""


def test_interrupt_during_worker_startup_prints_no_traceback():
    Path("scan.py").write_text(INTERRUPTED_SCAN)
    Path("rows.csv").write_text("answer,context\n" + "It costs $5.,It costs $5.\n" * 50)
    command = [sys.executable, "scan.py", "scan", "rows.csv", "--jobs", "2"]
    process = subprocess.run(command, capture_output=True, text=True, start_new_session=True, timeout=120)
    assert (process.returncode, process.stderr.strip()) == (130, "")


def test_small_input_starts_no_process(monkeypatch):
    monkeypatch.setattr(scoring, "ProcessPoolExecutor", None)
    assert len(list(scoring.score_on_cores(GroundingSettings(), itertools.islice(iter_items(), 10), 8))) == 10


def test_sampling_is_uniform():
    draw_counts = Counter(row for seed in range(2000) for row in sample_items(range(10), 3, seed))
    assert all(520 < draw_counts[row] < 680 for row in range(10))

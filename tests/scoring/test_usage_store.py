import os
import subprocess
import sys

import pytest

from llmguard.judge import InMemoryUsageStore, JudgeUsage
from llmguard.scoring.usage_store import DatabaseUsageStore

WORKER_SCRIPT = """
import contextlib
from llmguard.errors import JudgeError
from llmguard.scoring import Scorer
from llmguard.settings import load_settings
from llmguard.store import Store

judge = Scorer(load_settings(), Store.open(load_settings().store)).judge
print("ready", flush=True)
input()
for _ in range(15):
    with contextlib.suppress(JudgeError):
        judge.ping()
"""


def test_database_and_in_memory_usage_stores_agree(any_store):
    limits = JudgeUsage(2, 5_000_000_000, 1.0)
    for usage_store in (InMemoryUsageStore(), DatabaseUsageStore(any_store)):
        assert usage_store.add("monday", JudgeUsage(1, 10, 2.0), limits) is None
        assert usage_store.add("monday", JudgeUsage(1, 10, 0.5), limits) == (1, 10, 0.5)
        assert usage_store.add("monday", JudgeUsage(1, 10, 0.75), limits) is None
        assert usage_store.add("monday", JudgeUsage(0, -4, 1.0)) == (1, 6, 1.5)
        assert usage_store.add("tuesday", JudgeUsage(1, 10, 0.75), limits) == (1, 10, 0.75)
        slots = [usage_store.reserve_slot("tuesday", earliest, 2.5) for earliest in (1.8e9, 1.8e9, 1.8e9 + 60)]
        assert slots == pytest.approx([1.8e9, 1.8e9 + 2.5, 1.8e9 + 60], abs=1e-3)


def test_processes_share_daily_limit(any_store, provider):
    provider.answer = '{"ready": true}'
    judge = {"MODEL": "local", "BASE_URL": provider.url, "DAILY_CALLS": "20"}
    environment = os.environ | {f"LLMGUARD_JUDGE__{name}": value for name, value in judge.items()}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT], env=environment, **pipes) for _ in range(3)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        os.write(worker.stdin.fileno(), b"\n")
    for worker in workers:
        worker.communicate(timeout=120)
    assert [worker.returncode for worker in workers] == [0, 0, 0]
    assert len(provider.requests) == 20

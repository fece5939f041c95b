"""The judge's usage counters and rate limit, shared between processes through the store."""

from llmguard.judge import JudgeUsage
from llmguard.store import Store, judge_usage


class DatabaseUsageStore:
    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, day: str, amount: JudgeUsage, caps: JudgeUsage | None = None) -> JudgeUsage | None:
        with self._store.write() as db:
            total = judge_usage.add_usage(db, day, amount, caps)
        return None if total is None else JudgeUsage(*total)

    def reserve_slot(self, day: str, earliest: float, interval: float) -> float:
        with self._store.write() as db:
            return judge_usage.reserve_request_slot(db, day, earliest, interval)

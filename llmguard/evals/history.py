"""Stores evaluation runs and caches the judge's replies."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import msgspec
from msgspec.structs import replace

from llmguard.errors import InputError, StoreError
from llmguard.evals.results import CaseResult, Run
from llmguard.scoring import Scorer
from llmguard.settings import Settings
from llmguard.store import Store, evals, retention
from llmguard.store.engine import IN_MEMORY_URL


class JudgeCache:
    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, key: str) -> str | None:
        with self._store.read() as connection:
            reply = evals.get_judge_response(connection, key)
        return None if reply is None else reply.decode()

    def __setitem__(self, key: str, reply: str) -> None:
        with self._store.write() as connection:
            evals.cache_judge_response(connection, key, time.time(), reply.encode())


@contextmanager
def open_scoring_context(settings: Settings) -> Iterator[tuple[Store, Scorer, list[str]]]:
    """Yield the store, a scorer and notes for the run. If the store is unavailable, an in-memory one is used."""
    try:
        store, notes = Store.open(settings.store), []
    except StoreError as error:
        store, notes = Store.open(IN_MEMORY_URL), [f"this run is not stored: {error}"]
    # The judge's reasons can quote an answer, so `store_text` applies to them.
    scorer = Scorer(settings, store, cache=JudgeCache(store) if settings.store_text else None)
    with closing(store), closing(scorer):
        yield store, scorer, notes


def save_run(store: Store, settings: Settings, run: Run) -> None:
    cases = msgspec.json.encode(run.cases) if settings.store_text else None
    with store.write() as connection:
        evals.insert_run(connection, run.id, run.at, msgspec.json.encode(replace(run, cases=())), cases)
    retention.delete_expired_eval_text(store, settings)


def list_recent_runs(store: Store, limit: int) -> list[Run]:
    """Return the most recent runs, newest first, without their cases."""
    with store.read() as connection:
        return [msgspec.json.decode(summary, type=Run) for summary in evals.list_run_summaries(connection, limit)]


def load_run(store: Store, run_id: str) -> Run:
    """Return a stored run. Its `cases` is empty if their text has expired."""
    with store.read() as connection:
        row = evals.get_run(connection, run_id) if run_id.isalnum() else None
    if row is None:
        raise InputError("there is no such run in this store")
    cases = msgspec.json.decode(row.cases or b"[]", type=tuple[CaseResult, ...])
    return replace(msgspec.json.decode(row.summary, type=Run), cases=cases)

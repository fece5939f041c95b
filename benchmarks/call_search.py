"""Measure the CPU time of writing and indexing calls, and of listing and searching a store of simulated calls.

python -m benchmarks.call_search [--calls 1000000] [--store FILE]

A SQLite file passed with --store is not deleted, and is filled only if it is empty.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import parse_qsl

from benchmarks.simulated_store import WORD_WEIGHTS, WORDS, fill_store, generate_call
from llmguard.records import Message, Prompt, Transcript
from llmguard.settings import Settings
from llmguard.store import Store, calls, metrics
from llmguard.store.call_search import search_calls
from llmguard.store.text_search import index_pending_texts
from llmguard.telemetry.metrics import MetricBatch
from llmguard.web.call_query import parse_call_filter

QUERIES = (
    "",
    "workflow=trade_extraction&since=30d&time=end",
    "workflow=trade_extraction&signal=parse&since=6h&time=end",
    "workflow=trade_extraction&signal=edits&since=24h&time=feedback",
    "workflow=summaries&signal=risky&since=24h&time=score",
    "check=any",
    "tenant=tenant-7",
    "trace_id=abc",
    "release=absent",  # It has no index and matches no call, which is the worst case.
    "q=ORD-123456",
    "q=voucher",
    "q=boots",  # Every stored text has this word.
)


def measure_cpu_ms(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return (time.process_time() - start) * 1000


def write_batch(store, records):
    batch = MetricBatch()
    for call in records:
        batch.add_call(call.labels, call)
    rows = [calls.build_call_row(call) for call in records]
    with store.write() as db:
        calls.insert_calls(db, rows)
        metrics.add_rollups(db, [(records[0].at, batch)])


def time_writes(directory):
    store, rng, now = Store.open(f"sqlite:///{directory}/writes.db"), random.Random(0), time.time()
    print("| calls per transaction | CPU per call, µs |\n|---|---|")
    for batch_size in (1000, 100, 10, 1):
        records = [generate_call(now + index / 1000, now, rng) for index in range(min(5000, 300 * batch_size))]
        batches = [records[start : start + batch_size] for start in range(0, len(records), batch_size)]
        total_ms = sum(measure_cpu_ms(write_batch, store, batch) for batch in batches)
        print(f"| {batch_size} | {1000 * total_ms / len(records):.0f} |", flush=True)
        now += 10


def time_indexing(directory, step_count=2000):
    print("\n| steps per run | indexing CPU per step, µs | index bytes per step |\n|---|---|---|")
    rng = random.Random(0)
    for run_length in (20, 200):
        store = Store.open(f"sqlite:///{directory}/runs-{run_length}.db")
        for run_number in range(step_count // run_length):
            texts = (" ".join(rng.choices(WORDS, cum_weights=WORD_WEIGHTS, k=100)) for _ in range(run_length))
            messages = tuple(Message("user", text) for text in texts)
            transcripts = (Transcript("Done.", Prompt(messages[: step + 1])) for step in range(run_length))
            rows = [calls.build_text_row(f"{run_number}-{step}", item, []) for step, item in enumerate(transcripts)]
            with store.write() as db:
                calls.insert_texts(db, rows)
        initial_size = get_size(store)
        cpu_ms = measure_cpu_ms(index_pending_texts, store)
        print(
            f"| {run_length} | {1000 * cpu_ms / step_count:.0f} | {(get_size(store) - initial_size) / step_count:.0f} |"
        )


def get_size(store):
    with store.read() as db:
        return db.exec_driver_sql("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").scalar()


def time_queries(store):
    print("\n| query | total | CPU for the page and the total, ms |\n|---|---|---|")
    with store.read() as db:
        for query in QUERIES:
            arguments = (db, parse_call_filter(dict(parse_qsl(query))), None, 50)
            _, total = search_calls(*arguments)
            median_ms = statistics.median(measure_cpu_ms(search_calls, *arguments) for _ in range(3))
            print(f"| `/calls?{query}` | {total:,} | {median_ms:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--store", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        time_writes(directory)
        time_indexing(directory)
        store = Store.open(f"sqlite:///{arguments.store or Path(directory, 'llmguard.db')}")
        with store.read() as db:
            is_empty = calls.get_time_range(db) is None
        if is_empty:
            fill_store(store, Settings(), arguments.calls, labels=0)
        time_queries(store)


if __name__ == "__main__":
    main()

"""Jobs a second of one and two `llmguard worker` processes, and what each job and stored call costs PostgreSQL.

    python benchmarks/worker_throughput.py

It starts the tests' PostgreSQL, on loopback and with fsync off. A wrapped client fills the queue from a simulated
provider; each job grounds a four-sentence answer in 2 KB of sources, with no judge.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import chdir, closing, redirect_stderr
from pathlib import Path

import httpx
import openai
import psutil
import sqlalchemy as sa

import llmguard
from llmguard.store import Store, schema

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.postgres import PostgresServer
from tests.support.provider import make_completion
from tests.support.servers import CHAT_REQUEST, ProcessManager

ANSWER = (
    "Parcel {0} left the Leeds depot on 3 March. It weighs 12 kg and is insured for $400. "
    "Delivery takes five working days. A signature is needed at the door."
)
FILLER = "".join(
    f"Route {n} has {n * 7 % 40} stops and is served by van {n * 13 % 90} on weekdays. " for n in range(30)
)
WARM_UP_JOBS = 10
STORED_CALLS = 9000


def get_cpu_seconds(process):
    return sum(sum(member.cpu_times()[:4]) for member in (process, *process.children(recursive=True)))


def store_calls(count, sample_rate):
    llmguard.configure(sample_rate=sample_rate)
    replies = (httpx.Response(200, json=make_completion(ANSWER.format(number))) for number in range(count))
    simulated = httpx.Client(transport=httpx.MockTransport(lambda _: next(replies)))
    client = llmguard.wrap(openai.OpenAI(api_key="none", base_url="http://127.0.0.1/v1", http_client=simulated))
    with open(os.devnull, "w") as null_device, redirect_stderr(null_device):
        for number in range(count):
            with llmguard.watch("parcels", sources=[FILLER + ANSWER.format(number)], user_id=number % 500):
                client.chat.completions.create(**CHAT_REQUEST)
        assert llmguard.flush(120)


def count_scores(store):
    with store.read() as db:
        return db.scalar(sa.select(sa.func.count()).select_from(schema.scores))


def wait_for_scores(store, count):
    while (score_count := count_scores(store)) < count:
        time.sleep(0.2)
    return score_count


def measure_workers(url, database, workers, jobs):
    llmguard.configure(store=url)
    store_calls(jobs, sample_rate=1)
    with closing(Store.open(url)) as store, closing(ProcessManager()) as processes:
        started = [processes.start_worker(LLMGUARD_STORE=url) for _ in range(workers)]
        children = [psutil.Process(worker.wait_until_ready().child.pid) for worker in started]

        def take_sample(count):
            return (
                wait_for_scores(store, count),
                time.perf_counter(),
                sum(map(get_cpu_seconds, children)),
                get_cpu_seconds(database),
            )

        first = take_sample(count_scores(store) + WARM_UP_JOBS * workers)
        score_count, seconds, worker_seconds, database_seconds = (
            b - a for a, b in zip(first, take_sample(jobs - WARM_UP_JOBS), strict=True)
        )
        megabytes = children[0].memory_info().rss / 1e6
    print(
        f"{workers} worker(s): {score_count / seconds:.0f} jobs a second; CPU per job "
        f"{worker_seconds / score_count * 1000:.2f} ms in workers "
        f"and {database_seconds / score_count * 1000:.2f} ms in PostgreSQL; {megabytes:.0f} MB a worker",
        flush=True,
    )


def measure_writes(url, database, calls):
    llmguard.configure(store=url)
    with closing(Store.open(url)) as store, store.read() as db:
        size = sa.text("SELECT pg_database_size(current_database())")
        before = get_cpu_seconds(database), db.scalar(size)
        store_calls(calls, sample_rate=0.05)
        seconds, added_bytes = get_cpu_seconds(database) - before[0], db.scalar(size) - before[1]
    print(
        f"A stored call, with 5% sampled: {seconds / calls * 1000:.3f} ms of PostgreSQL's CPU, "
        f"{added_bytes // calls} bytes"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=100, help="at least 50")
    jobs = parser.parse_args().jobs
    server = PostgresServer()
    try:
        database = psutil.Process(int((server.directory / "data/postmaster.pid").read_text().split()[0]))
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            measure_writes(server.create_database(), database, STORED_CALLS)
            for workers in (1, 2):
                measure_workers(server.create_database(), database, workers, jobs)
    finally:
        server.remove()


if __name__ == "__main__":
    main()

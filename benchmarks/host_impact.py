"""Measure the CPU of large or concurrent calls, and event-loop lag while every call is selected for grounding.

usage: python -m benchmarks.host_impact [LABELLED.jsonl] [--rounds 7] [--seconds 20]
CPU is that of the application and the background process, without the scorer.
Text comes from the file's `context` and `answer` if there is one, and otherwise from random words.
"""

import argparse
import asyncio
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles

import llmguard
from benchmarks import canned
from benchmarks.overhead_worker import get_cpu_seconds
from llmguard.runtime import get_default_monitor


def read_pairs(path):
    if path:
        return [(row["context"], row["answer"]) for row in map(json.loads, path.read_text().splitlines())]
    choose = random.Random(0).choices
    words = "the report shows that sales in each region grew by 12% and costs fell to $4,300 in March.".split()  # noqa: SIM905
    return [(" ".join(choose(words, k=600)), " ".join(choose(words, k=120))) for _ in range(300)]


async def measure_loop_lag(pairs, *, wrapped, seconds, calls_per_second=30):
    """Measure the delay of a 2 ms timer, starting at the first call."""
    lags, answer = [], ""

    async def measure_timer():
        while True:
            due = time.perf_counter() + 0.002
            await asyncio.sleep(0.002)
            lags.append((time.perf_counter() - due) * 1000)

    client = canned.create_client(
        lambda _: canned.build_response(canned.build_completion(answer), is_async=True), is_async=True
    )
    await client.chat.completions.create(model="gpt-4o-mini", messages=[])
    client = llmguard.wrap(client) if wrapped else client
    timer_task = asyncio.create_task(measure_timer())
    for context, answer in itertools.islice(itertools.cycle(pairs), seconds * calls_per_second):  # noqa: B007
        with llmguard.watch("grounded", sources=[context]):
            await client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": context}])
        await asyncio.sleep(1 / calls_per_second)
    timer_task.cancel()
    name = "wrapped client" if wrapped else "bare client"
    print(f"event-loop lag, {name}: p99 {quantiles(lags, n=100)[98]:.1f} ms, worst {max(lags):.0f} ms")


def build_workloads(pairs):
    """Return tuples of a name, the arguments of `create`, the response's chunks, and a runner function."""
    text = "\n\n".join(context for context, _ in pairs)
    answer, question = canned.build_completion(pairs[0][1]), [{"role": "user", "content": pairs[0][0]}]
    parameters = {"type": "object", "properties": {f"field_{n}": {"type": "string"} for n in range(12)}}
    tools = [{"type": "function", "function": {"name": f"tool_{n}", "parameters": parameters}} for n in range(64)]
    call = {"id": "t", "type": "function", "function": {"name": "tool_40", "arguments": '{"field_3": "x"}'}}
    words = [f" {word}" for word in text.split()[:10_000]]
    return [
        ("an ordinary call", {"messages": question}, answer, run_sequentially(200)),
        (
            "128k-token prompt",
            {"messages": [{"role": "system", "content": text[:512_000]}]},
            answer,
            run_sequentially(40),
        ),
        (
            "10,000-chunk stream",
            {"messages": question, "stream": True},
            canned.build_events(words),
            run_sequentially(2),
        ),
        (
            "64 tools",
            {"messages": question, "tools": tools},
            canned.build_completion(None, tool_calls=[call]),
            run_sequentially(40),
        ),
        ("100 threads", {"messages": question}, answer, run_on_threads),
        ("1,000 tasks", {"messages": question}, answer, run_on_tasks),
    ]


def run_sequentially(count):
    def run(create):
        for _ in range(count):
            for _ in create():
                pass
        return count

    return run


def run_on_threads(create):
    with ThreadPoolExecutor(100) as pool:
        return sum(pool.map(run_sequentially(5), [create] * 100))


def run_on_tasks(create):
    async def gather_calls():
        return len(await asyncio.gather(*(create() for _ in range(1000))))

    return asyncio.run(gather_calls())


def measure_added_cpu(name, arguments, chunks, run, rounds):
    is_async, kind = run is run_on_tasks, "text/event-stream" if arguments.get("stream") else "application/json"
    bare = canned.create_client(lambda _: canned.build_response(chunks, kind, is_async=is_async), is_async=is_async)

    background_id = canned.find_background_process().pid

    def measure_cpu(client):
        started = time.process_time() + get_cpu_seconds(background_id)
        count = run(lambda: client.chat.completions.create(model="gpt-4o-mini", **arguments))
        assert llmguard.flush(60)
        return (time.process_time() + get_cpu_seconds(background_id) - started) * 1e6 / count

    wrapped = llmguard.wrap(bare)
    samples = [(measure_cpu(bare), measure_cpu(wrapped)) for _ in range(rounds)]
    before, added = median(a for a, _ in samples), median(b - a for a, b in samples)
    print(f"{name:20} bare {before:8.0f} µs   added, all CPU {added:6.0f} µs ({added / before:.0%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labelled_path", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=20, help="the duration of each measurement of lag")
    options = parser.parse_args()
    pairs = read_pairs(options.labelled_path)
    with canned.enter_temporary_directory():
        llmguard.configure(workflows={"grounded": {"risk": "high"}})
        get_default_monitor().start()
        assert llmguard.flush(60)
        for workload in build_workloads(pairs):
            measure_added_cpu(*workload, options.rounds)
        for wrapped in (False, True):
            asyncio.run(measure_loop_lag(pairs, wrapped=wrapped, seconds=options.seconds))
        get_default_monitor().shutdown(finish_jobs=False)


if __name__ == "__main__":
    main()

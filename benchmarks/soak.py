"""Send calls through the wrapper or the sidecar under injected failures, and verify that each is stored or counted.

usage: python -m benchmarks.soak [--calls 1000000] [--sidecar]      (POSIX)

The provider is simulated, and cuts some streams. The judge never answers. In turn, the store is locked, no file
may grow (a full disk, simulated by RLIMIT_FSIZE), and the process forks; other writers are killed with SIGKILL.
"""

import argparse
import collections
import itertools
import os
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

import llmguard
from benchmarks import canned
from llmguard.pipeline.store_client import WRITE_INTERVAL_SECONDS
from llmguard.runtime import get_default_monitor
from tests.support import find_free_port, wait_until
from tests.support.provider import FakeProvider, make_stream

STORE = ".llmguard/llmguard.db"
ANSWER, SOURCE = "Returns are taken within 30 days.", "We take returns within 30 days of delivery."
COMPLETION, EVENTS = canned.build_completion(ANSWER), canned.build_events([ANSWER[:12], ANSWER[12:]])
FAILURE_SECONDS = 25  # Longer than records wait for a locked store.
NOT_STORED = ("queue_full", "store_behind", "store_failed", "store_size", "internal_error")


def iter_truncated():
    yield EVENTS[0]
    raise httpx.ReadError("cut")


def build_response(request):
    if b'"stream"' not in request.content:
        return canned.build_response(COMPLETION)
    return canned.build_response(iter_truncated() if b"cut" in request.content else EVENTS, "text/event-stream")


def handle_request(request):
    cut = b"cut" in request.body
    return make_stream(EVENTS[:1] if cut else EVENTS, disconnect=cut) if b'"stream"' in request.body else ANSWER


def send_call(client, number, workflow="soak"):
    """Return whether the response arrived unchanged. Every call has a new model name and user."""
    streamed, cut = number % 50 == 0, number % 500 == 0
    body = {"model": f"model-{number}", "messages": [{"role": "user", "content": "cut" if cut else "Returns?"}]}
    headers = {"X-LLMGuard-Workflow": workflow, "X-LLMGuard-User-Id": f"u{number}"}
    with llmguard.watch(workflow, sources=[SOURCE], user_id=f"u{number}"):
        try:
            if streamed:
                chunks = client.chat.completions.create(**body, stream=True, extra_headers=headers)
                return "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER and not cut
            return client.chat.completions.create(**body, extra_headers=headers).choices[0].message.content == ANSWER
        except openai.APIConnectionError:
            return cut


def hold_lock():
    code = f"import sqlite3, time; db = sqlite3.connect({STORE!r}, 60); db.execute('BEGIN IMMEDIATE'); time.sleep({FAILURE_SECONDS})"  # noqa: E501
    subprocess.run([sys.executable, "-c", code], check=True)


def fill_disk():
    writer = canned.find_background_process()
    before = writer.rlimit(resource.RLIMIT_FSIZE)
    writer.rlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    time.sleep(FAILURE_SECONDS / 5)
    writer.rlimit(resource.RLIMIT_FSIZE, before)


def fork_and_kill():
    for seconds in (0.3, 1.1, 2.3):
        if (child := os.fork()) == 0:
            client = llmguard.wrap(canned.create_client(build_response))
            for number in itertools.count():
                send_call(client, number, "killed")
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


@contextmanager
def start_wrapper():
    """Yield the client, the process that monitors it, and a function that returns that process's metrics."""

    def fetch_metrics():
        llmguard.flush(60)
        return get_default_monitor().telemetry.metrics.render().decode()

    yield llmguard.wrap(canned.create_client(build_response)), psutil.Process(), fetch_metrics


@contextmanager
def start_sidecar():
    provider, port = FakeProvider(), find_free_port()
    provider.answer, provider.requests = handle_request, collections.deque(maxlen=1)
    command = [sys.executable, "-m", "llmguard", "serve", "--upstream", provider.url, "--port", str(port)]

    def fetch_metrics():
        time.sleep(WRITE_INTERVAL_SECONDS + 3)
        return httpx.get(f"http://127.0.0.1:{port}/metrics").text

    with subprocess.Popen(command, stdout=sys.stderr, stderr=sys.stderr) as server:
        try:
            wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="canned", max_retries=0)
            yield client, psutil.Process(server.pid), fetch_metrics
        finally:
            server.terminate()


def run_soak(calls, client, host):
    """Return the number of changed responses, and the MB of the host and its background process after each tenth."""
    failures = {1: hold_lock, 3: fill_disk, 5: fork_and_kill}
    changed, megabytes, threads = 0, [], []
    for tenth in range(10):
        if tenth in failures:
            threads.append(threading.Thread(target=failures[tenth]))
            threads[-1].start()
        changed += sum(
            not send_call(client, number) for number in range(tenth * calls // 10, (tenth + 1) * calls // 10)
        )
        megabytes.append((host.memory_info().rss >> 20, canned.find_background_process().memory_info().rss >> 20))
    for thread in threads:
        thread.join()
    return changed, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--sidecar", action="store_true")
    options = parser.parse_args()
    with canned.enter_temporary_directory(), socket.create_server(("127.0.0.1", 0)) as unresponsive_judge:
        os.environ["LLMGUARD_JUDGE__MODEL"] = "judge-1"
        os.environ["LLMGUARD_JUDGE__BASE_URL"] = f"http://127.0.0.1:{unresponsive_judge.getsockname()[1]}/v1"
        with (start_sidecar if options.sidecar else start_wrapper)() as (client, host, fetch_metrics):
            changed, megabytes = run_soak(options.calls, client, host)
            samples = [
                sample for family in text_string_to_metric_families(fetch_metrics()) for sample in family.samples
            ]
        dropped = {s.labels["reason"]: int(s.value) for s in samples if s.name == "llmguard_dropped_total" and s.value}
        counted = sum(sample.value for sample in samples if sample.name == "llmguard_calls_total")
        with closing(sqlite3.connect(STORE)) as db:
            (stored,) = db.execute("SELECT count(*) FROM calls WHERE workflow = 'soak'").fetchone()
            (integrity,) = db.execute("PRAGMA quick_check").fetchone()
    missing = options.calls - stored - sum(dropped.get(reason, 0) for reason in NOT_STORED)
    print(f"made {options.calls}, changed {changed}, in metrics {counted:.0f}, stored {stored}, dropped {dropped}")
    print(f"unaccounted for {missing}; store {integrity}; {len(samples)} series; MB after each tenth: {megabytes}")
    return 1 if changed or missing or integrity != "ok" else 0


if __name__ == "__main__":
    sys.exit(main())

"""Time each page of `llmguard ui`, over HTTP, on a store of simulated calls.

python -m benchmarks.page_speed [--calls 1000000] [--labels 3000] [--store URL]

A store passed with --store is not deleted, and is filled only if it is empty.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks.simulated_store import fill_store
from llmguard.settings import Settings
from llmguard.store import Store, calls
from llmguard.store.call_filter import CallFilter
from llmguard.store.call_search import list_calls

PAGES = (
    *(f"/?period={period}" for period in ("1h", "24h", "7d", "30d")),
    "/?workflow=trade_extraction&period=7d",
    "/runs",
    "/calls",
    "/calls?workflow=trade_extraction&prompt_template=extract-v8&check=parse",
    "/calls?workflow=summaries&verdict=risky",
    "/calls?user_id=user-7",
    "/calls?model=gpt-4o&until=now-20d",
    # These filters match no call, which is the worst case.
    "/calls?check=secrets",
    "/calls?workflow=summaries&check=parse",
    "/calls?workflow=summaries&prompt_template=extract-v7&model=gpt-4o",
    "/calls?workflow=support_answers&feedback=rejected",
    "/calls/{scored}",
    "/review",
    "/review/results",
    "/calibration",
)


def read_cpu_milliseconds(pid):
    """Return the user and system time of a process on Linux."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")


def time_request(client, path):
    return client.get(path, timeout=60).raise_for_status().elapsed.total_seconds() * 1000


def time_pages(url, scored):
    command = [sys.executable, "-m", "llmguard", "ui", "--port", "0"]
    with subprocess.Popen(command, env={**os.environ, "LLMGUARD_STORE": url}, stdout=subprocess.PIPE, text=True) as ui:
        try:
            client = httpx.Client(base_url=re.search(r"http://[\d.:]+", ui.stdout.readline())[0], trust_env=False)
            client.get("/healthz", timeout=60)
            print("| page | first, ms | median of 5, ms | server CPU, ms |\n|---|---|---|---|")
            for page in PAGES:
                path = page.format(scored=scored)
                first_time, start_cpu = time_request(client, path), read_cpu_milliseconds(ui.pid)
                median_time = statistics.median(time_request(client, path) for _ in range(5))
                cpu_time = (read_cpu_milliseconds(ui.pid) - start_cpu) / 5
                print(f"| `{page}` | {first_time:.0f} | {median_time:.0f} | {cpu_time:.0f} |", flush=True)
        finally:
            ui.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--labels", type=int, default=3000)
    parser.add_argument("--store")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        url = arguments.store or f"sqlite:///{directory}/llmguard.db"
        store = Store.open(url)
        with store.read() as db:
            is_empty = calls.get_time_range(db) is None
        if is_empty:
            started = time.monotonic()
            fill_store(store, Settings(), arguments.calls, arguments.labels)
            print(f"Stored {arguments.calls:,} calls in {time.monotonic() - started:.0f} s.")
        with store.read() as db:
            rows = list_calls(db, CallFilter(verdict="reject")).rows or list_calls(db, CallFilter()).rows
        time_pages(url, rows[0].id)


if __name__ == "__main__":
    main()

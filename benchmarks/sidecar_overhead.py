"""CPU per request and memory of `llmguard serve`, beside LiteLLM's proxy, against a simulated provider on loopback.

    python benchmarks/sidecar_overhead.py [--litellm PATH/TO/bin/litellm]

Install `litellm[proxy]` in an environment of its own. The sidecar has its default settings: checks, log, metrics and
the SQLite store are on, and 5% of calls are grounded. CPU and memory are those of the whole process tree,
until every call is stored and scored. The two take turns, and each figure is the median of the rounds. Linux only.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import resource
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
from aiohttp import web

MODEL = "gpt-4o-mini"
HEADERS = {"Authorization": "Bearer sk-benchmark-0123456789", "Content-Type": "application/json"}
USAGE = {"prompt_tokens": 30, "completion_tokens": 40, "total_tokens": 70}
ORDER = json.dumps({"symbol": "AAPL", "side": "buy", "quantity": 500, "note": "Fill it before the close, in one lot."})
SCHEMA = {"type": "object", "properties": {"symbol": {"type": "string"}, "quantity": {"type": "integer"}}}
# These disable LiteLLM 1.116's telemetry and remote fetches. Check the source of a later version for others.
LITELLM_ENVIRONMENT = {
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_MODE": "PRODUCTION",  # It then loads no .env file, whose license key it would verify remotely.
    "LITELLM_MASTER_KEY": HEADERS["Authorization"].removeprefix("Bearer "),
}
OPEN_STREAMS = 1000
SCORER_MODULE = "llmguard.worker.scorer_server"
STORE_TIMEOUT_SECONDS = 600


def generate_text(size):
    line = "Region {} shipped {} orders in week {}, and returns were flat. "
    return "".join(line.format(n, n * 37 % 900, n % 52) for n in range(size // 50))[:size]


def build_request(text="Buy 500 Apple.", **fields):
    messages = [{"role": "system", "content": "You turn messages into orders."}, {"role": "user", "content": text}]
    return json.dumps({"model": MODEL, "messages": messages, **fields}).encode()


class Workload(NamedTuple):
    name: str
    body: bytes
    callers: int
    requests: int
    headers: tuple = ()


AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}}
WITH_SOURCES = (("X-LLMGuard-Workflow", "orders"), ("X-LLMGuard-Sources", json.dumps([generate_text(2000), ORDER])))
# A question has no source to be grounded in. The input of an extraction is its own source, as is a long prompt.
QUESTION = "Which order should I place?"
WORKLOADS = (
    Workload("small, 1 caller", build_request(QUESTION, **AS_JSON), 1, 200),
    Workload("small, 32 callers", build_request(QUESTION, **AS_JSON), 32, 320),
    Workload("small extraction", build_request(**AS_JSON), 8, 160),
    Workload("32 KB prompt", build_request(generate_text(32_000), **AS_JSON), 8, 160),
    Workload("100-chunk stream", build_request(stream=True), 8, 24),
    Workload("2 KB of sources", build_request(**AS_JSON), 8, 160, WITH_SOURCES),
)
# All of its calls are grounded, so the scorer starts before the first measurement.
WARM_UP = Workload("warm-up", build_request(**AS_JSON), 1, 4, (("X-LLMGuard-Workflow", "all_grounded"),))


def run_provider(port):
    """A stream's chunks come a millisecond apart, or 100 ms apart if its user is "slow"."""

    def encode_completion(kind, choice, **fields):
        head = {"id": "chatcmpl-1", "object": kind, "created": 1, "model": MODEL}
        return json.dumps({**head, "choices": [{"index": 0, **choice}], **fields}).encode()

    message = {"role": "assistant", "content": ORDER}
    completion = encode_completion("chat.completion", {"message": message, "finish_reason": "stop"}, usage=USAGE)
    chunks = [
        encode_completion("chat.completion.chunk", {"delta": {"content": f"{word} "}})
        for word in generate_text(800).split()[:99]
    ]
    chunks += [
        encode_completion("chat.completion.chunk", {"delta": {}, "finish_reason": "stop"}, usage=USAGE),
        b"[DONE]",
    ]

    async def handle_request(request):
        parameters = await request.json()
        if not parameters.get("stream"):
            return web.Response(body=completion, content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in chunks:
            await response.write(b"data: %s\n\n" % chunk)
            await asyncio.sleep(0.1 if parameters.get("user") == "slow" else 0.001)
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle_request)
    web.run_app(app, host="127.0.0.1", port=port, backlog=4096, print=None)


class Proxy(NamedTuple):
    name: str
    url: str
    process: psutil.Process

    def list_processes(self, *, with_scorer=True):
        # The background process and its scorer may be detached from the sidecar, but inherit its working directory.
        directory = self.process.cwd()
        processes = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == directory]
        return [process for process in processes if with_scorer or SCORER_MODULE not in process.cmdline()]

    def get_cpu_seconds(self, *, with_scorer=True):
        return sum(sum(process.cpu_times()[:4]) for process in self.list_processes(with_scorer=with_scorer))

    def get_memory_megabytes(self, kind, *, with_scorer):
        """Return the size of each process. `kind` is "rss", or "pss", which divides a shared page among its users."""
        processes = self.list_processes(with_scorer=with_scorer)
        return [getattr(process.memory_full_info(), kind) / 1e6 for process in processes]

    def count_rows(self, table):
        path = Path(self.process.cwd(), ".llmguard", "llmguard.db")
        # The background process creates the store with its first batch.
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(path, timeout=30)) as db:
            return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
        return 0

    async def wait_until_idle(self):
        before = -1
        while (now := self.get_cpu_seconds()) - before > 0.015:
            before = now
            await asyncio.sleep(1)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def run_proxy(name, command, environment):
    port = find_free_port()
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("LLMGUARD_", "LITELLM_", "OTEL_"))
    }
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("wb") as log:
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        child = subprocess.Popen(command, cwd=directory, env=inherited | environment, stdout=log, stderr=log)
        try:
            while not is_listening(port):
                if child.poll() is not None:
                    sys.exit(f"{name} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.2)
            yield Proxy(name, f"http://127.0.0.1:{port}", psutil.Process(child.pid))
        finally:
            child.terminate()
            child.wait()


def is_listening(port):
    with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


async def send_request(session, proxy, body, headers=()):
    async with session.post(f"{proxy.url}/v1/chat/completions", data=body, headers=HEADERS | dict(headers)) as reply:
        content = await reply.read()
        assert reply.status == 200 and (b"AAPL" in content or b"[DONE]" in content), content[:500]


async def send_workload(session, proxy, workload):
    """Return the number of requests. The sidecar gets more, because CPU time has a resolution of 10 ms."""
    request_count = workload.requests // workload.callers * (5 if proxy.name == "llmguard" else 1)

    async def send_requests():
        for _ in range(request_count):
            await send_request(session, proxy, workload.body, workload.headers)

    await asyncio.gather(*(send_requests() for _ in range(workload.callers)))
    return request_count * workload.callers


async def wait_until_stored(session, sidecar):
    """The sidecar is idle for up to 20 seconds before it writes a batch, and that write is part of the cost."""
    call_count = await sum_metric(session, sidecar, "llmguard_calls_total")
    async with asyncio.timeout(STORE_TIMEOUT_SECONDS):
        while sidecar.count_rows("calls") < call_count or sidecar.count_rows("jobs"):
            await asyncio.sleep(0.5)


async def measure_cpu_per_request(session, proxies, workload):
    """Return the milliseconds of the sidecar without its scorer, and then those of each proxy's whole tree."""

    def get_cpu_seconds():
        return [proxies[0].get_cpu_seconds(with_scorer=False), *(proxy.get_cpu_seconds() for proxy in proxies)]

    start_seconds = get_cpu_seconds()
    request_counts = [await send_workload(session, proxy, workload) for proxy in proxies]
    await wait_until_stored(session, proxies[0])
    await asyncio.gather(*(proxy.wait_until_idle() for proxy in proxies))
    columns = zip(start_seconds, get_cpu_seconds(), [request_counts[0], *request_counts], strict=True)
    return [(end - start) * 1000 / request_count for start, end, request_count in columns]


def print_row(name, values, digits):
    ratios = "".join(f"{values[2] / value:9.1f}x" for value in values[:2]) if len(values) > 2 else ""
    print(f"{name:28}" + "".join(f"{value:10.{digits}f}" for value in values) + ratios, flush=True)


async def compare_proxies(session, proxies, rounds):
    print(f"{'':28}{'no scorer':>10}" + "".join(f"{proxy.name:>10}" for proxy in proxies))
    await measure_cpu_per_request(session, proxies, WARM_UP)
    for workload in WORKLOADS:
        values = [await measure_cpu_per_request(session, proxies, workload) for _ in range(rounds)]
        print_row(f"CPU ms: {workload.name}", [statistics.median(column) for column in zip(*values, strict=True)], 2)
    for kind in ("rss", "pss"):
        sizes = [proxy.get_memory_megabytes(kind, with_scorer=True) for proxy in proxies]
        size_without_scorer = sum(proxies[0].get_memory_megabytes(kind, with_scorer=False))
        print_row(f"{kind.upper()} MB", [size_without_scorer, *map(sum, sizes)], 0)
        print("  the sidecar's processes:", " + ".join(f"{megabytes:.0f}" for megabytes in sizes[0]))


async def measure_probe_latency(session, proxy, work, title):
    """Print the wall-clock latency of /healthz during `work`, which shows how long the event loop stalls."""
    processes = proxy.list_processes()
    task, latencies, megabytes = asyncio.ensure_future(work), [], 0
    while not task.done():
        started = time.perf_counter()
        async with session.get(f"{proxy.url}/healthz") as reply:
            await reply.read()
        latencies.append((time.perf_counter() - started) * 1000)
        if len(latencies) % 20 == 1:
            megabytes = max(megabytes, sum(process.memory_info().rss for process in processes) / 1e6)
        await asyncio.sleep(0.01)
    await task
    median, worst = statistics.median(latencies), max(latencies)
    print(f"{title}: /healthz median {median:.1f} ms, worst {worst:.0f} ms; {megabytes:.0f} MB")


async def sum_metric(session, proxy, metric, label=""):
    async with session.get(f"{proxy.url}/metrics") as reply:
        lines = [line for line in (await reply.text()).splitlines() if line.startswith(metric) and label in line]
    return round(sum(float(line.rpartition(" ")[2]) for line in lines))


async def ground_long_sources(session, proxy):
    async with session.post(f"{proxy.url}/llmguard/sources", json={"sources": [generate_text(200_000)]}) as reply:
        headers = {"X-LLMGuard-Sources-Id": (await reply.json())["id"], "X-LLMGuard-Workflow": "all_grounded"}
    for _ in range(20):
        await send_request(session, proxy, build_request(), headers)
    await wait_until_stored(session, proxy)


async def measure_latency_under_load(session, sidecar):
    grounding = ground_long_sources(session, sidecar)
    await measure_probe_latency(session, sidecar, grounding, "Grounding in 200 KB, 20 times")
    slow = build_request(stream=True, user="slow")
    streams = asyncio.gather(*(send_request(session, sidecar, slow) for _ in range(OPEN_STREAMS)))
    await measure_probe_latency(session, sidecar, streams, f"{OPEN_STREAMS:,} open streams of 10 chunks a second")


async def run_benchmarks(proxies, options):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await compare_proxies(session, proxies, options.rounds)
        if not options.no_latency:
            await measure_latency_under_load(session, proxies[0])
        await wait_until_stored(session, proxies[0])
        for name in ("llmguard_calls_total", "llmguard_verdicts_total", "llmguard_dropped_total"):
            print(name, await sum_metric(session, proxies[0], name))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--litellm", type=Path, help="LiteLLM's command; without it, the sidecar is measured alone")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-latency", action="store_true", help="skip the measurements of /healthz under load")
    options = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    port = find_free_port()
    upstream = f"http://127.0.0.1:{port}/v1"
    multiprocessing.Process(target=run_provider, args=(port,), daemon=True).start()
    with ExitStack() as stack:
        serve = [sys.executable, "-m", "llmguard", "serve", "--upstream", upstream]
        proxies = [
            stack.enter_context(run_proxy("llmguard", serve, {"LLMGUARD_WORKFLOWS__ALL_GROUNDED__RISK": "high"}))
        ]
        if options.litellm:
            route = {"model": f"openai/{MODEL}", "api_base": upstream, "api_key": "sk-simulated"}
            config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "litellm.yaml")
            config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": route}]}))
            command = [options.litellm.absolute(), "--config", config, "--telemetry", "False"]
            proxies.append(stack.enter_context(run_proxy("LiteLLM", command, LITELLM_ENVIRONMENT)))
        asyncio.run(run_benchmarks(proxies, options))


if __name__ == "__main__":
    main()

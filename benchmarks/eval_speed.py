"""Times `llmguard eval`, promptfoo and DeepEval on the same cases against an instant provider, start-up included.

python benchmarks/eval_speed.py [--cases 1000] [--promptfoo PROGRAM] [--deepeval PYTHON]

Each tool sends every case with a concurrency of eight, checks the answer deterministically, and writes its results.
One answer in ten is wrong, and each tool must detect it. Peers run with telemetry and update checks off.
"""

import argparse
import asyncio
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from aiohttp import web

CONCURRENCY = 8
DISABLE_TELEMETRY = {
    "PROMPTFOO_DISABLE_TELEMETRY": "1",
    "PROMPTFOO_DISABLE_UPDATE": "1",
    "PROMPTFOO_DISABLE_SHARING": "1",
    "PROMPTFOO_DISABLE_REMOTE_GENERATION": "1",
    "DEEPEVAL_TELEMETRY_OPT_OUT": "1",
    "DEEPEVAL_UPDATE_WARNING_OPT_IN": "0",
    "ERROR_REPORTING": "0",
}

DEEPEVAL_SCRIPT = """
import asyncio, json, re, sys
from deepeval import evaluate
from deepeval.evaluate import AsyncConfig, CacheConfig, DisplayConfig
from deepeval.metrics import PatternMatchMetric
from deepeval.test_case import LLMTestCase
from openai import AsyncOpenAI

async def request_all(rows):
    client, semaphore = AsyncOpenAI(base_url=sys.argv[1]), asyncio.Semaphore(int(sys.argv[2]))
    async def request_answer(row):
        async with semaphore:
            messages = [{"role": "user", "content": row["input"]}]
            reply = await client.chat.completions.create(model="gpt-4o-mini", messages=messages)
        return LLMTestCase(input=row["input"], actual_output=reply.choices[0].message.content)
    return await asyncio.gather(*map(request_answer, rows))

cases = asyncio.run(request_all([json.loads(line) for line in open("golden.jsonl")]))
result = evaluate(
    cases,
    [PatternMatchMetric(pattern=".*was shipped.*")],
    async_config=AsyncConfig(run_async=False),
    cache_config=CacheConfig(write_cache=False),
    display_config=DisplayConfig(show_indicator=False, print_results=False),
)
json.dump([test.success for test in result.test_results], open("out.json", "w"))
"""


async def handle_request(request):
    number = int((await request.json())["messages"][-1]["content"].split()[-1].rstrip("?"))
    text = f"Order {number} was {'shipped' if number % 10 else 'cancelled'} on Monday, and we have sent you a note."
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
    usage = {"prompt_tokens": 12, "completion_tokens": 18, "total_tokens": 30}
    envelope = {"id": "c1", "object": "chat.completion", "created": 1, "model": "gpt-4o-mini"}
    return web.json_response({**envelope, "choices": [choice], "usage": usage})


def start_provider():
    app, loop = web.Application(), asyncio.new_event_loop()
    app.router.add_post("/v1/chat/completions", handle_request)
    runner = web.AppRunner(app, access_log=None)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}/v1"


def write_inputs(directory, cases, url):
    rows = [{"input": f"What became of order {number}?", "expected": "was shipped"} for number in range(cases)]
    (directory / "golden.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (directory / "run_deepeval.py").write_text(DEEPEVAL_SCRIPT)
    config = {
        "prompts": ["{{input}}"],
        "providers": [{"id": "openai:chat:gpt-4o-mini", "config": {"apiBaseUrl": url}}],
        "tests": [
            {"vars": {"input": row["input"]}, "assert": [{"type": "icontains", "value": row["expected"]}]}
            for row in rows
        ],
    }
    (directory / "promptfoo.json").write_text(json.dumps(config))


def build_commands(options, url):
    """Return each tool's command, and a function that counts the passed cases in its output."""
    llmguard_command = f"-m llmguard eval golden.jsonl --base-url {url} --model gpt-4o-mini --out out.json"
    commands = {
        "llmguard": (
            [sys.executable, *llmguard_command.split()],
            lambda output: sum(case["passed"] for case in output["cases"]),
        )
    }
    if options.promptfoo:
        flags = (
            f"eval -c promptfoo.json -o out.json -j {CONCURRENCY} --no-cache --no-table --no-progress-bar --no-write"
        )
        commands["promptfoo"] = (
            [options.promptfoo, *flags.split()],
            lambda output: output["results"]["stats"]["successes"],
        )
    if options.deepeval:
        commands["DeepEval"] = ([options.deepeval, "run_deepeval.py", url, str(CONCURRENCY)], sum)
    return commands


def time_command(command, count_passes, cases, url):
    """Return the wall and CPU seconds of one run. It uses a new directory, so store creation is included."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_inputs(directory, cases, url)
        environment = {
            **os.environ,
            **DISABLE_TELEMETRY,
            "OPENAI_API_KEY": "unused",
            "OPENAI_BASE_URL": url,
            "HOME": name,
        }
        # promptfoo sends a telemetry event for the opt-out itself. The local provider, set as proxy, rejects it.
        environment |= {"https_proxy": url.removesuffix("/v1"), "no_proxy": "127.0.0.1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        output_path = directory / "out.json"
        if not output_path.exists() or count_passes(json.loads(output_path.read_text())) != sum(
            n % 10 > 0 for n in range(cases)
        ):
            sys.exit(
                f"{command[0]} reported an unexpected pass count:\n{process.stdout[-2000:]}{process.stderr[-2000:]}"
            )
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--promptfoo", help="the promptfoo program")
    parser.add_argument("--deepeval", help="a Python that has deepeval")
    options, url = parser.parse_args(), start_provider()
    for command, count_passes in build_commands(options, url).values():
        time_command(command, count_passes, 10, url)  # A warm-up run, which compiles bytecode.
    times = {}
    for _ in range(options.repeats):
        for name, (command, count_passes) in build_commands(options, url).items():
            times.setdefault(name, []).append(time_command(command, count_passes, options.cases, url))
    medians = {name: [statistics.median(values) for values in zip(*runs, strict=True)] for name, runs in times.items()}
    print("| tool | wall (s) | CPU (s) | llmguard's share of the wall time | of the CPU time |\n" + "|---" * 5 + "|")
    for name, (wall, cpu) in medians.items():
        llmguard_wall, llmguard_cpu = medians["llmguard"]
        print(f"| {name} | {wall:.2f} | {cpu:.2f} | {llmguard_wall / wall:.2f} | {llmguard_cpu / cpu:.2f} |")


if __name__ == "__main__":
    main()

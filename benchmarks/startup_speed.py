"""CPU time and peak memory of each command's `--help` and of a trivial run, and of `import llmguard` with `wrap`.

usage: python -m benchmarks.startup_speed [--baseline CHECKOUT] [--rounds 3] [--only WORD]      (POSIX)

Each figure is the minimum of the rounds, for the command's own process and the children that it waits for. A server
runs until its port is open. `--baseline` also measures another checkout, with the same interpreter and dependencies.
A child inherits this process's peak memory, so the row `pass` is the least that can be measured.
"""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from llmguard.cli.app import COMMANDS

ROOT = Path(__file__).parents[1]
ROW = {"input": "Returns?", "expected": "30 days", "answer": "Returns are taken within 30 days."}
INPUT_FILES = {
    "golden.jsonl": json.dumps({"input": ROW["input"], "expected": ROW["expected"]}),
    "answer.jsonl": json.dumps({"answer": ROW["answer"]}),
    "grounded.jsonl": json.dumps({"answer": ROW["answer"], "context": "We take returns within 30 days."}),
    "app.py": f"def answer(question):\n    return {ROW['answer']!r}\n",
}
SCRIPTS = (
    "pass",
    "import llmguard",
    "import llmguard; llmguard.wrap",
    "import openai; openai.OpenAI(api_key='none').chat.completions",
    "import openai, llmguard; llmguard.wrap(openai.OpenAI(api_key='none')).chat.completions",
)
# In this order, because `eval` creates the store and the run file that the later ones read.
TRIVIAL_RUNS = (
    "eval golden.jsonl --function app:answer --out run.json",
    "compare run.json run.json",
    "scan answer.jsonl",
    "scan grounded.jsonl",
    "doctor",
    "drift",
    "erase nobody",
    "explain --workflow default --signal parse",
    "export",
    "calibrate",
    "report",
    "rules",
    "serve --upstream http://127.0.0.1:{port}/v1 --port {port}",
    "ingest --port {port}",
    "ui --port {port}",
    "worker --admin-host 127.0.0.1 --admin-port {port}",
)


def wait_for_port(process, port):
    """Return when `port` is open or `process` has exited, without reaping it."""
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)


def measure_process(arguments, checkout, directory):
    """Return the CPU seconds, peak megabytes and exit code of Python with `arguments`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("LLMGUARD_", "OTEL_"))}
    environment["PYTHONPATH"] = str(checkout)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, *shlex.split(arguments.format(port=port))]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen(command, cwd=directory, env=environment, **streams)
    if "{port}" in arguments:
        wait_for_port(process, port)
        os.kill(process.pid, signal.SIGTERM)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, process.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="measure only the rows that contain this text")
    options = parser.parse_args()
    checkouts = [ROOT, *([options.baseline.absolute()] if options.baseline else [])]
    commands = ("--help", *(f"{name} --help" for name in COMMANDS), *TRIVIAL_RUNS)
    rows = [*(f'-c "{script}"' for script in SCRIPTS), *(f"-m llmguard {command}" for command in commands)]
    with tempfile.TemporaryDirectory() as parent:
        directories = [Path(tempfile.mkdtemp(dir=parent)) for _ in checkouts]
        for directory in directories:
            for name, text in INPUT_FILES.items():
                (directory / name).write_text(text)
        print("| python | CPU s | MB | exit code |" + " the baseline's | MB | exit code |" * bool(options.baseline))
        print("|---" * (1 + 3 * len(checkouts)) + "|")
        for row in (row for row in rows if options.only in row):
            results = [
                min(measure_process(row, checkout, directory) for _ in range(options.rounds))
                for checkout, directory in zip(checkouts, directories, strict=True)
            ]
            print(f"| `{row}` |" + "".join(" {:.2f} | {:.0f} | {} |".format(*result) for result in results), flush=True)


if __name__ == "__main__":
    main()

"""Compare the wrapper's CPU and memory with those of two tracing wrappers, side by side. Linux only.

usage: python -m benchmarks.wrapper_overhead paced|loop|memory [--otel PYTHON] [--otel-v2 PYTHON]

  paced   small calls at a service's rates, where wake-ups, small batches and periodic tasks count
  loop    three workloads in a tight loop, in alternating turns, each of which ends with a flush
  memory  llmguard's background process with 1 and 8 application processes

Each figure is the difference from an unwrapped client, and CPU includes llmguard's background process. The scorer,
which runs only for a prompt with sources, is given apart. `otel` is
opentelemetry-instrumentation-genai-openai, which the `test-frameworks` extra installs. `otel-v2` is
opentelemetry-instrumentation-openai-v2, which conflicts with it, and so needs an environment of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

WORKER_PATH = Path(__file__).with_name("overhead_worker.py")
CALLS_PER_TURN = {"small": 50, "32 KB": 25, "stream": 2}
WARM_UP_CALLS = 200
WARM_UP_SECONDS = 15  # Both llmguard's processes have loaded their modules by then.


class Worker:
    def __init__(self, stack, subject, python, directory=None, flags=()):
        directory = directory or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        environment = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
        command, pipe = [os.path.abspath(python), WORKER_PATH, subject, *flags], subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=directory, env=environment, text=True)
        self._process = stack.enter_context(process)

    def send_command(self, method_name, *arguments):
        print(json.dumps([method_name, arguments]), file=self._process.stdin, flush=True)

    def read_result(self):
        return json.loads(self._process.stdout.readline() or sys.exit(f"{self._process.args} exited"))


def run_in_turn(workers, *command):
    return {name: worker.send_command(*command) or worker.read_result() for name, worker in workers.items()}


def run_together(workers, *command):
    for worker in workers.values():
        worker.send_command(*command)
    return {name: worker.read_result() for name, worker in workers.items()}


def print_comparison(title, samples, key, peer, unit="µs", digits=0):
    """Print the median over `samples` of what llmguard and `peer` add to `key`, and their ratio."""
    names = [name for name in ("llmguard", peer) if name in samples[0]]
    values = [median(sample[name][key] - sample["bare"][key] for sample in samples) for name in names]
    columns = [f"{name} {value:7,.{digits}f} {unit}" for name, value in zip(names, values, strict=True)]
    ratio = f"{values[0] / values[1]:.2f}×" if len(values) == 2 else ""
    print(f"{title:34}", *columns, ratio, sep="   ", flush=True)


def compare_paced(interpreters, options):
    workload = "grounded" if options.grounded else "small"
    flags = ["--container"] if options.container else []
    for rate in options.rates:
        with ExitStack() as stack:
            workers = {name: Worker(stack, name, python, flags=flags) for name, python in interpreters.items()}
            # Some of these are sampled, so that loading the code for that counts as start-up.
            run_together(workers, "run_turn", workload, WARM_UP_CALLS)
            run_together(workers, "run_turn", workload, round(WARM_UP_SECONDS * rate), 1 / rate, False)
            start = run_together(workers, "measure_processes")
            sample = run_together(workers, "run_turn", workload, round(options.seconds * rate), 1 / rate, False)
            end = run_together(workers, "measure_processes")
        print_comparison(f"{rate:g}/s, all CPU per call", [sample], "cpu_us", "otel")
        print_comparison(f"{rate:g}/s, the caller's thread", [sample], "caller_us", "otel-v2")
        print_comparison(f"{rate:g}/s, the application's memory", [end], "megabytes", "otel", "MB")
        print_comparison(f"{rate:g}/s, background memory", [end], "helper_megabytes", None, "MB")
        print_comparison(f"{rate:g}/s, CPU at start-up", [start], "cpu_seconds", "otel", "s", 2)
        if megabytes := end["llmguard"]["scorer_megabytes"]:
            seconds = end["llmguard"]["scorer_cpu_seconds"] - start["llmguard"]["scorer_cpu_seconds"]
            print(
                f"{rate:g}/s, the scorer, besides: {seconds * 1e6 / options.seconds / rate:,.0f} µs, {megabytes:.0f} MB"
            )


def compare_loop(interpreters, options):
    """Each round has new processes, because one process can be a few percent faster than its twin."""
    samples = {workload: [] for workload in CALLS_PER_TURN}
    for _ in range(options.rounds):
        with ExitStack() as stack:
            workers = {name: Worker(stack, name, python) for name, python in interpreters.items()}
            run_together(workers, "run_turn", "small", WARM_UP_SECONDS, 1)
            run_together(workers, "measure_processes")
            for workload, call_count in CALLS_PER_TURN.items():
                run_in_turn(workers, "run_turn", workload, 4 * call_count)
                deadline = time.monotonic() + options.seconds / len(CALLS_PER_TURN) / options.rounds
                while time.monotonic() < deadline:
                    samples[workload].append(run_in_turn(workers, "run_turn", workload, call_count))
    for workload, turns in samples.items():
        print_comparison(f"{workload}, all CPU per call", turns, "cpu_us", "otel")
        print_comparison(f"{workload}, the caller's thread", turns, "caller_us", "otel-v2")


def measure_memory(interpreters, options):
    for worker_count in (1, 8):
        with ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            workers = {index: Worker(stack, "llmguard", sys.executable, directory) for index in range(worker_count)}
            run_together(workers, "run_turn", "small", round(options.seconds * 10), 0.1)
            results = run_together(workers, "measure_processes")
        # The first worker's helpers are the background process and the other workers.
        megabytes = results[0]["helper_megabytes"] - sum(
            results[index]["megabytes"] for index in range(1, worker_count)
        )
        print(f"{worker_count} at 10 calls/s each: the background process has {megabytes:.0f} MB", flush=True)


def main():
    modes = {"paced": compare_paced, "loop": compare_loop, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--otel", default=sys.executable, metavar="PYTHON", help="default: this interpreter")
    parser.add_argument("--otel-v2", metavar="PYTHON", help="default: no comparison for the caller's thread")
    parser.add_argument("--rates", type=float, nargs="+", default=[1, 10], help="calls a second, for `paced`")
    parser.add_argument("--grounded", action="store_true", help="for `paced`, a prompt with a document to score on")
    parser.add_argument(
        "--container", action="store_true", help="for `paced`, batch as a container's main process does"
    )
    parser.add_argument("--rounds", type=int, default=3, help="sets of processes, for `loop`")
    parser.add_argument("--seconds", type=float, default=60, help="the duration of each measurement")
    options = parser.parse_args()
    interpreters = {
        "bare": sys.executable,
        "llmguard": sys.executable,
        "otel": options.otel,
        "otel-v2": options.otel_v2,
    }
    modes[options.mode]({name: python for name, python in interpreters.items() if python}, options)


if __name__ == "__main__":
    main()

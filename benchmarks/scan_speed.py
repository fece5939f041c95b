"""Time and memory of `llmguard scan`, from a small file to a large one, and the speed of the row reader.

python benchmarks/scan_speed.py [--rows 2000] [REAL_ROWS.jsonl ...]
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from llmguard.datasets import read_rows
from llmguard.scan.scoring import COLUMNS, get_default_job_count
from llmguard.settings.grounding import GroundingSettings

EXAMPLE = Path(__file__).parents[1] / "examples" / "scan.jsonl"


def generate_rows(count: int) -> Iterator[dict[str, str]]:
    """Yield short simulated rows, all distinct to prevent cache hits. One answer in twenty is wrong."""
    rng = random.Random(0)
    for number in range(count):
        days, price = rng.randint(10, 400), rng.randint(5, 9000)
        stated_days = days * 2 if number % 20 == 0 else days
        yield {
            "query": f"Can I return order {number}?",
            "context": f"Order {number} cost ${price}. It can be returned within {days} days. Shipping is free.",
            "answer": f"Order {number} can be returned within {stated_days} days.",
            "tag": f"shop-{number % 7}",
        }


def write_rows(path: Path, count: int) -> Path:
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["query", "context", "answer", "tag"])
            writer.writeheader()
            writer.writerows(generate_rows(count))
        elif path.suffix == ".json":
            file.write("[")
            file.writelines("," * (index > 0) + json.dumps(row) for index, row in enumerate(generate_rows(count)))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in generate_rows(count))
    return path


def time_scan(path: Path, jobs: int) -> None:
    """Print one table row. CPU time includes the workers, and memory is the peak of the largest process."""
    command = [sys.executable, "-m", "llmguard", "scan", str(path), "--json", "--no-judge", "--jobs", str(jobs)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"the scan of {path} failed")
    rows = sum(1 for _ in read_rows(path, COLUMNS))
    print(f"| {path.name} | {rows:,} | {jobs} | {wall:.1f} | {cpu:.1f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--rows", type=int, default=2000)
    options, cores = parser.parse_args(), get_default_job_count(GroundingSettings())
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print("| file | rows | jobs | wall s | CPU s | peak MB |\n|---|---|---|---|---|---|")
        tenth, large = (
            write_rows(directory / "tenth.jsonl", options.rows // 10),
            write_rows(directory / "large.jsonl", options.rows),
        )
        for path in (EXAMPLE, *options.files, tenth):
            for jobs in sorted({1, cores}):
                time_scan(path, jobs)
        time_scan(large, cores)
        print("\n| reading alone | rows a CPU second |\n|---|---|")
        for path in (
            large,
            write_rows(directory / "large.json", options.rows),
            write_rows(directory / "large.csv", options.rows),
        ):
            seconds = measure_cpu_seconds(lambda path=path: sum(1 for _ in read_rows(path, COLUMNS)))
            print(f"| {path.suffix} | {options.rows / seconds:,.0f} |")


if __name__ == "__main__":
    main()

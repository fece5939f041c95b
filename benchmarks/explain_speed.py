"""The CPU time of `llmguard explain`, start-up included, on a simulated store of one workflow.

python benchmarks/explain_speed.py /tmp/explain.db

The store is created if it does not exist. It has a million calls over 30 days. In the last 20 days, half of them have a
new template, whose parse failures, errors, latency, edits and risky verdicts are higher.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import sqlalchemy as sa

from llmguard.checks import BUILT_IN_CHECKS
from llmguard.records import CheckResult
from llmguard.store import Store, schema, sql
from llmguard.store.metrics import DAY

CASES = [
    *(("parse", since) for since in ("1h", "1d", "20d", "31d")),
    *((signal, "20d") for signal in ("errors", "latency", "edits", "risky")),
]


def encode_checks(parse_result):
    return sql.to_json([parse_result, *(CheckResult(name, "pass") for name in BUILT_IN_CHECKS[-8:])])


def fill_store(store, size):
    now = time.time()
    columns = {
        "id": "printf('%012x', CAST(at * 1000 AS INTEGER)) || lower(hex(randomblob(10)))",
        "at": "at",
        "workflow": "'w'",
        "model": "'model-' || (n % 3)",
        "served_model": "'model-' || (n % 3) || '-0806'",
        "prompt_template": "iif(is_new, 'v2', 'v1')",
        "status": "iif(is_bad AND n % 5 = 0, 'error', 'ok')",
        "latency_ms": "300 + abs(random()) % 900 + 2000 * is_bad",
        "checks": "iif(is_bad, :failed, :passed)",
        "failed_checks": "iif(is_bad, ',parse,', NULL)",
        "tools": "'[]'",
        "attempts": "1",
        "user_id": "'user-' || user",
        "tenant": "'tenant-' || (user % 40)",
        "tag": "'tag-' || (n % 7)",
        "sample_rate": "0.05",
        "sampled": "n % 20 = 1",
        "verdict": "iif(n % 20 = 1, iif(is_bad, 'review', 'safe'), NULL)",
        "temperature": "(n % 11 < 3) * 0.7",
        "max_tokens": "256 << (n % 13 < 4)",
        "offered_tools": "iif(n % 17 < 5, 'refund,search', 'search')",
        "provider_host": "'host-' || (n % 19 < 6)",
        "release": f"'1.' || (n * 6 / {size})",
        "input_bytes": "500 + abs(random()) % 20000",
    }
    statement = f"""
        WITH RECURSIVE draws(n, is_new, draw, user) AS (
            SELECT 0, 0, 999, 0 UNION ALL
            SELECT n + 1, n > {size // 3} AND random() > 0, abs(random()) % 1000, abs(random()) % 50000
            FROM draws WHERE n + 1 < {size}
        )
        INSERT INTO calls ({", ".join(columns)}) SELECT {", ".join(columns.values())} FROM (
            SELECT *, {now - 30 * DAY} + n * {30 * DAY / size} AS at, draw < iif(is_new, 300, 20) AS is_bad FROM draws
        )"""
    results = {"failed": CheckResult("parse", "fail", "not JSON: it is empty"), "passed": CheckResult("parse", "pass")}
    with store.write() as db:
        for index in schema.calls.indexes:
            index.drop(db)
        db.execute(sa.text(statement), {name: encode_checks(result) for name, result in results.items()})
        for index in schema.calls.indexes:
            index.create(db)
        db.exec_driver_sql(
            "INSERT INTO feedback (call_id, at, workflow, model, prompt_template, outcome, fields) "
            "SELECT id, at, workflow, model, prompt_template, iif(failed_checks IS NULL, 'accepted', 'rejected'), '[]' "
            "FROM calls WHERE rowid % 10 = 3"
        )


def measure_command(path, *arguments):
    """Return the lowest CPU time of two runs, and the output."""
    seconds = []
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command, environment = [sys.executable, "-m", "llmguard", *arguments], {"LLMGUARD_STORE": f"sqlite:///{path}"}
        output = subprocess.check_output(command, env=os.environ | environment)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return min(seconds), output


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--calls", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if not arguments.path.exists():
        store = Store.open(f"sqlite:///{arguments.path}")
        fill_store(store, arguments.calls)
        store.close()
    print(f"start-up alone: {measure_command(arguments.path, 'explain', '--help')[0]:.2f} s")
    for signal, since in CASES:
        options = ("--workflow", "w", "--signal", signal, "--since", since, "--json")
        seconds, output = measure_command(arguments.path, "explain", *options)
        document = json.loads(output)
        causes = [cause["value"] for cause in document["causes"]]
        print(f"{signal:8} {since:>4} {document['during']['total']:9,} calls {seconds:5.2f} s  {causes}")


if __name__ == "__main__":
    main()

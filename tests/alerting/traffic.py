"""Simulated traffic as one `MetricBatch` per minute, for the store and for promtool."""

import json
import re
import subprocess
from collections import defaultdict
from itertools import accumulate
from pathlib import Path

from llmguard.alerting.rules import build_rule_groups, render_rule_file
from llmguard.records import Assessment, Call, Labels, Score
from llmguard.store import metrics
from llmguard.telemetry import catalog
from llmguard.telemetry.metrics import MetricBatch
from tests.support import require_program

ROOT = Path(__file__).parents[2]
START_MINUTE = 30_000_000  # A minute since the epoch, on the hour.


def add_check_counts(batch, calls, failures, workflow="w", template="v1", check="parse"):
    labels = Labels(workflow, "m", template)
    batch.add(catalog.CHECKS, labels, check, "pass", amount=int(calls - failures))
    batch.add(catalog.CHECKS, labels, check, "fail", amount=int(failures))
    return batch


def make_constant_traffic(minutes, calls, failures, **labels):
    return [add_check_counts(MetricBatch(), calls, failures, **labels) for _ in range(minutes)]


def add_verdicts(batch, answers, flagged, detector_version, workflow="w", template="v1", **assessment_fields):
    """Count scored answers. With `detector_version=None`, count them as release 0.1 did."""
    labels = Labels(workflow, "m", template)
    call = Call("c", 0, workflow, "m", template, "ok", 1)
    for verdict, count in (("safe", answers - flagged), ("review", flagged)):
        single = MetricBatch()
        score = Score(verdict, Assessment(verdict, detector_version=detector_version, **assessment_fields))
        single.add_score(labels, call, score, had_sources=True)
        for key in single.counts:
            if detector_version or "detector_version" not in key[0].labels:
                batch.add(*key, amount=int(count))
    return batch


def merge_batches(*batches):
    merged = MetricBatch()
    for batch in batches:
        for key, amount in batch.counts.items():
            merged.add(*key, amount=amount)
    return merged


def store_traffic(store, minutes, start=START_MINUTE):
    """Store the batches, and return a time at which their last minute can be evaluated."""
    with store.write() as db:
        metrics.add_rollups(db, [(minute * 60, batch) for minute, batch in enumerate(minutes, start)])
    return (start + len(minutes)) * 60 + 30


def build_input_series(minutes, instance="a"):
    """Return promtool input series. Minute 1 includes the first batch."""
    increases = defaultdict(lambda: [0] * (len(minutes) + 1))
    for minute, batch in enumerate(minutes, 1):
        for key, amount in batch.counts.items():
            increases[_format_selector(instance, "", *key)][minute] = amount
        for key, values in batch.samples.items():
            increases[_format_selector(instance, "_sum", *key)][minute] = sum(values)
            increases[_format_selector(instance, "_count", *key)][minute] = len(values)
    return [{"series": name, "values": " ".join(map(str, accumulate(steps)))} for name, steps in increases.items()]


def _format_selector(instance, suffix, metric, labels, *own_values):
    values = (labels.workflow, labels.model, labels.prompt_template, *own_values)
    pairs = (f"{name}={json.dumps(value)}" for name, value in zip(metric.all_labels, values, strict=True))
    return f"{metric.name}{suffix}{{instance={json.dumps(instance)},{','.join(pairs)}}}"


def run_promtool(settings, minutes, **tests):
    """Run `tests`, which are expected to fail, and return promtool's output."""
    groups = build_rule_groups(settings)
    Path("rules.yml").write_text(render_rule_file("drift", groups["llmguard.drift"] + groups["llmguard.rates"]))
    case = {"interval": "1m", "input_series": build_input_series(minutes), **tests}
    Path("test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [case]}))
    run = subprocess.run([require_program("promtool"), "test", "rules", "test.yml"], capture_output=True, text=True)
    assert "got:" in run.stdout + run.stderr, run.stdout + run.stderr
    return run.stdout + run.stderr


def query_each_minute(settings, minutes, query, **options):
    """Return {minute: [(labels, value)]}. promtool prints the result of a query that is expected to be empty."""
    tests = [{"expr": query, "eval_time": f"{minute}m"} for minute in range(1, len(minutes) + 1)]
    results = defaultdict(list)
    output = run_promtool(settings, minutes, promql_expr_test=tests, **options)
    for duration, samples in re.findall(r"time: (\w+),\s+exp: nil\s+got: (.*)", output):
        minute = sum(
            int(count) * {"d": 1440, "h": 60, "m": 1}[unit] for count, unit in re.findall(r"(\d+)(\D)", duration)
        )
        for labels, value in re.findall(r"\{(.*?)\} ([^,]+)", samples):
            results[minute].append((dict(re.findall(r'(\w+)="(.*?)"', labels)), float(value)))
    return results

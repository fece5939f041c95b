"""The CPU cost of drift detection for 200 simulated workflows, over a store and on a real Prometheus.

python -m benchmarks.drift_cost

The rules look back two hours, so Prometheus runs for 130 of their minutes, each shortened to a few seconds.
"""

import argparse
import contextlib
import itertools
import tempfile
import time
from urllib.parse import urlsplit

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from llmguard.alerting.evaluator import update_alerts
from llmguard.records import Labels
from llmguard.settings import Settings
from llmguard.store import Store, metrics
from llmguard.telemetry import Telemetry, catalog
from llmguard.telemetry.metrics import MetricBatch
from tests.alerting import stack
from tests.support.provider import FakeProvider, RawResponse

CHECKS = ("parse", "schema", "refused", "truncated", "empty", "repetition", "grounding", "pii", "secrets")
FIELDS, CRITERIA, CALLS = 10, 3, 50


def generate_minute(random, workflows):
    batch = MetricBatch()
    for labels in (Labels(f"w{number}", "m", name) for number in range(workflows) for name in ("v1", "v2")):
        for metric, subjects, good, bad in (
            *((catalog.CHECKS, (check,), "pass", "fail") for check in CHECKS),
            *((catalog.FIELD_FEEDBACK, (f"f{field}",), "kept", "edited") for field in range(FIELDS)),
            (catalog.CALLS, (), "ok", "error"),
            (catalog.FEEDBACK, (), "accepted", "edited"),
            (catalog.VERDICTS, (), "safe", "review"),
        ):
            failures = int(random.binomial(CALLS, 0.02))
            batch.add(metric, labels, *subjects, good, amount=CALLS - failures)
            batch.add(metric, labels, *subjects, bad, amount=failures)
        batch.add(catalog.PRICED_CALLS, labels, "priced", amount=CALLS)
        batch.add(catalog.COST, labels, amount=0.05)
        batch.observe(catalog.DURATION, 1.5, labels)
        batch.observe(catalog.RISK, 0.1, labels)
        for criterion in range(CRITERIA):
            batch.observe(catalog.JUDGE_SCORE, 0.9, labels, f"c{criterion}")
    return batch


def measure_store_detector(minutes):
    store, settings, cpu_seconds = Store.open("sqlite:///llmguard.db"), Settings(), []
    for minute, batch in enumerate(minutes, 30_000_000):
        with store.write() as db:
            metrics.add_rollups(db, [(minute * 60, batch)])
        if minute >= 30_000_000 + len(minutes) - 4:  # The first evaluation also processes the backlog.
            start_time = time.process_time()
            update_alerts(store, settings, Telemetry(), minute * 60 + 90)
            cpu_seconds.append(time.process_time() - start_time)
    print(f"over the store: {np.median(cpu_seconds[-3:]):.3f} CPU-seconds a minute")


def read_rule_metrics(address):
    families = text_string_to_metric_families(httpx.get(f"http://{address}/metrics", timeout=60).text)
    samples = (sample for family in families for sample in family.samples)
    return {sample.name: sample.value for sample in samples if "drift" in sample.labels.get("rule_group", "drift")}


def start_scrape_target(minute):
    """Serve counters that increase by `minute` on each scrape, which is cheaper than updating real counters."""
    metrics = Telemetry().metrics
    metrics.publish(minute)
    lines = [line.rsplit(" ", 1) for line in metrics.render().decode().splitlines() if line[0] != "#"]
    samples, scrapes = [(name, float(value)) for name, value in lines], itertools.count(1)

    def scrape(_):
        times = next(scrapes)
        body = "".join(f"{name} {value * times}\n" for name, value in samples).encode()
        return RawResponse(body, headers={"content-type": "text/plain; version=0.0.4"})

    server = FakeProvider()
    server.answer = scrape
    return urlsplit(server.url).netloc


def measure_prometheus_rules(minute, seconds):
    scale = round(seconds * 1000)
    with stack.run_prometheus(start_scrape_target(minute), minute_ms=scale, scrape_ms=scale) as address:
        values = []
        for length in (120, 10):
            time.sleep(length * seconds)
            values.append(read_rule_metrics(address))
        scraped, recorded = (
            stack.query_prometheus(address, f'count({{__name__=~"llmguard{separator}.*"}})')[0]["value"][1]
            for separator in "_:"
        )
    before, after = values
    due, missed = (f"prometheus_rule_group_iterations{kind}_total" for kind in ("", "_missed"))
    evaluations = (after[due] - after[missed]) - (before[due] - before[missed])
    cpu_seconds = (after["process_cpu_seconds_total"] - before["process_cpu_seconds_total"]) / evaluations
    print(f"Prometheus: {cpu_seconds:.2f} CPU-seconds for each evaluation of all rules, with one scrape")
    print(f"{scraped} series scraped, {recorded} recorded; {after['process_resident_memory_bytes'] / 1e6:.0f} MB")
    print(f"{after[missed]:.0f} of {after[due]:.0f} evaluations missed: if many, raise --seconds")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workflows", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=4, help="how long Prometheus's minute lasts")
    parser.add_argument("--only", choices=("store", "prometheus"))
    options, random = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        if options.only != "prometheus":
            measure_store_detector([generate_minute(random, options.workflows) for _ in range(61)])
        if options.only != "store":
            measure_prometheus_rules(generate_minute(random, options.workflows), options.seconds)


if __name__ == "__main__":
    main()

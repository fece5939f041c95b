"""Compare the rules, in promtool, with the store's evaluator on the same simulated traffic."""

import math
from collections import defaultdict

import numpy as np
import pytest

from llmguard.alerting import cusum, evaluator
from llmguard.alerting.counts import load_minute_counts
from llmguard.alerting.detector import DriftDetector
from llmguard.alerting.signals import SIGNALS, SLOW_DECAY_ALERT, get_accepted_signals
from llmguard.records import Labels
from llmguard.settings import Settings
from llmguard.telemetry import catalog
from llmguard.telemetry.metrics import MetricBatch
from tests.alerting.traffic import (
    START_MINUTE,
    add_check_counts,
    add_verdicts,
    build_input_series,
    merge_batches,
    query_each_minute,
    store_traffic,
)

MINUTES = 260


def add_all_signals(random, batch, labels, calls, is_degraded):
    rate = 0.4 if is_degraded else 0.04
    for metric, subjects, good, bad in (
        *((catalog.CHECKS, (check,), "pass", "fail") for check in ("parse", "schema", "refused", "truncated", "pii")),
        (catalog.CHECKS, ("tool_loop",), "pass", "fail"),
        (catalog.TOOL_RESULTS, ("refund",), "ok", "error"),
        (catalog.RUNS, (), "completed", "abandoned"),
        *((catalog.FIELD_FEEDBACK, (field,), "kept", "edited") for field in ("price", "side")),
        (catalog.CALLS, (), "ok", "error"),
        (catalog.FEEDBACK, (), "accepted", "rejected"),
        (catalog.VERDICTS, (), "safe", "review"),
    ):
        failures = int(random.binomial(calls, rate))
        batch.add(metric, labels, *subjects, good, amount=calls - failures)
        batch.add(metric, labels, *subjects, bad, amount=failures)
    batch.add(catalog.SUPERSEDED_FEEDBACK, labels, amount=calls if random.random() < 0.05 else 1)
    batch.add(catalog.CHECKS, labels, "parse", "error", amount=3)
    batch.add(catalog.LEAKS, labels, "suspected", amount=int(random.binomial(calls, rate / 2)))
    batch.add(catalog.PRICED_CALLS, labels, "priced", amount=calls)
    batch.add(catalog.COST, labels, amount=calls * rate * random.uniform(0.01, 0.02))
    for _ in range(calls):
        batch.observe(catalog.DURATION, random.exponential(rate * 30), labels)
        batch.observe(catalog.JUDGE_SCORE, 1 - random.uniform(0, rate * 2), labels, "relevance")
        for histogram, scale in ((catalog.RUN_STEPS, 100), (catalog.RUN_COST, 0.1), (catalog.RUN_DURATION, 300)):
            batch.observe(histogram, random.exponential(rate * scale), labels)


def simulate_traffic():
    random, minutes = np.random.default_rng(4), []
    for minute in range(MINUTES):
        batch = MetricBatch()

        def add_parse_counts(per_minute, rate, workflow, template="v1", batch=batch):
            calls = random.poisson(per_minute)
            add_check_counts(batch, calls, random.binomial(calls, rate), workflow, template)

        is_degraded = 80 <= minute < 130
        add_all_signals(
            random, batch, Labels("all", "m", "v2" if is_degraded else "v1"), int(random.poisson(30)), is_degraded
        )
        add_parse_counts(1, 0.9 if minute > 120 else 0.05, "sparse")
        add_parse_counts(500, 0.02, "canary")
        add_parse_counts(30 * (60 <= minute < 90), 0.3, "canary", "new")
        add_parse_counts(200, 0.01, "mixed")
        add_parse_counts(20, 0.2, "mixed", "hard")
        add_parse_counts(300 * (not 60 <= minute < 140), 0.15 if minute >= 140 else 0.02, "weekend")
        add_parse_counts(2000, 0.02 * 1.008 ** max(0, minute - 100), "slow")
        add_parse_counts(300, 0.2 if minute > 100 else 0.02, "accepted")
        add_parse_counts(100, 0.02, "repeats")
        add_parse_counts(10, 0.02, "burst")
        add_check_counts(batch, 2 * (minute % 60 >= 56), 2 * (minute % 60 >= 56), "burst")
        is_failing = minute > 150
        for template in ("v1", "v2"):
            add_parse_counts(200, 0.2 if is_failing else 0.02, "all_versions", template)
            add_parse_counts(200, 0.2 if is_failing and template == "v1" else 0.02, "one_version", template)
        add_parse_counts(200, 0.2 if is_failing else 0.02, "harmless_rollout", "v2" if minute > 110 else "v1")
        add_parse_counts(100, 0.02, "retrying_runs")
        retry_labels, retry_count = Labels("retrying_runs", "m", "v1"), 20 * is_failing
        add_check_counts(batch, retry_count, retry_count, "retrying_runs")
        batch.add(catalog.RUN_REPEAT_FAILURES, retry_labels, "parse", amount=retry_count)
        batch.add(catalog.TOOL_RESULTS, retry_labels, "search", "ok", amount=50)
        batch.add(catalog.TOOL_RESULTS, retry_labels, "search", "error", amount=retry_count)
        batch.add(catalog.RUN_REPEAT_TOOL_ERRORS, retry_labels, "search", amount=retry_count)
        if minute > 100:
            add_check_counts(batch, 50, 50, "repeats")
            batch.add(catalog.REPEAT_FAILURES, Labels("repeats", "m", "v1"), "parse", amount=50)
        minutes.append(batch)
    return minutes


def assert_implementations_agree(store, settings, minutes, **options):
    """Compare every score and drift alert in every minute, and return the minutes in which each alert fires."""
    rule_results = query_each_minute(settings, minutes, 'llmguard:drift_score or ALERTS{kind="drift"}', **options)
    store_traffic(store, minutes)
    detector, firing_minutes = DriftDetector(get_accepted_signals(settings)), defaultdict(list)
    with store.read() as db:
        counts = load_minute_counts(db, START_MINUTE, START_MINUTE + len(minutes), detector)
    for minute, columns in enumerate(counts, 1):
        detector.step(START_MINUTE + minute, *columns)
        scores = {
            (*key[:3], key.version[1] if key.version else "", key.detector_version): score
            for key, score in zip(detector.series_indices, detector.state["score"], strict=True)
            if score
        }
        alerts = set()
        for drift in detector.list_drifts():
            alert = evaluator.build_drift_alert(drift, minute)
            alerts.add((*alert.key, alert.prompt_template, drift.attributed_series.detector_version))
        names = ("alertname", "workflow", "signal", "subject", "prompt_template", "detector_version")
        rows = {tuple(labels.get(name, "") for name in names): value for labels, value in rule_results[minute]}
        assert scores == pytest.approx({key[1:]: value for key, value in rows.items() if not key[0]}), minute
        assert alerts == {key for key in rows if key[0]}, minute
        for name, workflow, _, _, template, _ in alerts:
            firing_minutes[workflow, name, template].append(minute)
    return firing_minutes


def test_scores_alerts_and_attribution_agree_in_every_minute(store, monkeypatch):
    # With a day scaled to an hour, four hours of traffic cover every branch.
    overrides = {
        "BASELINE_DECAY": math.exp(-1 / 60),
        "MIN_BASELINE_AGE_MINUTES": 60,
        "NEW_VERSION_MINUTES": 100,
        "SAMPLED_NEW_VERSION_MINUTES": 150,
    }
    for name, value in overrides.items():
        monkeypatch.setattr(cusum, name, value)
    settings = Settings(workflows={"accepted": {"objectives": {"accept": ["parse"]}}})
    fired = set(assert_implementations_agree(store, settings, simulate_traffic()))
    assert fired >= {("all", signal.alert_name, "v2") for signal in SIGNALS.values()}
    assert {alert for alert in fired if alert[0] != "all"} == {
        ("slow", SLOW_DECAY_ALERT, ""),
        ("canary", "LLMGuardParseFailures", "new"),
        ("one_version", "LLMGuardParseFailures", "v1"),
        *(
            (workflow, "LLMGuardParseFailures", "")
            for workflow in ("sparse", "weekend", "repeats", "all_versions", "harmless_rollout")
        ),
    }


UPGRADE_MINUTE, REGRESSION_MINUTE = 40, 130


def simulate_upgrade_minute(minute):
    """Return the batches of a process with the old detector and of a process with the new one."""
    old, new = MetricBatch(), MetricBatch()
    is_upgraded, is_regressed = minute >= UPGRADE_MINUTE, minute >= REGRESSION_MINUTE
    for workflow, old_version in (("from_release", None), ("from_versioned", "d1")):
        if is_upgraded:
            add_verdicts(new, 100, 22 if is_regressed else 12, "d2", workflow, "v2" if is_regressed else "v1")
        else:
            add_verdicts(old, 100, 2, old_version, workflow)

    new_count = min(max(minute - UPGRADE_MINUTE, 0), 50) * 10
    add_verdicts(old, 600 - new_count, (600 - new_count) * 0.3, None, "rolling")
    add_verdicts(new, new_count, new_count * (0.25 if is_regressed else 0.1), "d2", "rolling")

    # Two services with different flag rates are upgraded 40 minutes apart.
    for template, flagged_count, delay in (("easy", 5, 0), ("hard", 40, 40)):
        batch, version = (new, "d2") if minute >= UPGRADE_MINUTE + delay else (old, None)
        add_verdicts(batch, 100, flagged_count, version, "staggered", template)

    # Only the new detector scores the answers of the template "unscored".
    batch, version = (new, "d2") if is_upgraded else (old, None)
    add_verdicts(batch, 100, 5, version, "coverage")
    add_verdicts(new, 100 * is_upgraded, 40 * is_upgraded, "d2", "coverage", "unscored")

    recalibration = {"recalibration_id": "curve"} if is_upgraded else {}
    add_verdicts(new, 100, 30 if is_upgraded else 5, "d2", "recalibrated", **recalibration)

    add_verdicts(batch, 100, 30 if is_upgraded else 2, version, "parse")
    add_check_counts(batch, 200, 40 if is_upgraded else 4, "parse")
    add_verdicts(batch, 100, 50 if 25 <= minute < UPGRADE_MINUTE else 5, version, "open_incident")
    return old, new


def test_upgrade_or_recalibration_restarts_only_detector_baselines(store):
    old, new = zip(*map(simulate_upgrade_minute, range(200)), strict=True)
    minutes = list(map(merge_batches, old, new))
    input_series = build_input_series(old, "old") + build_input_series(new, "new")
    fired = assert_implementations_agree(store, Settings(), minutes, input_series=input_series)

    for name in ("LLMGuardRiskyVerdicts", "LLMGuardCheckFailures"):
        assert fired.pop(("open_incident", name, ""))[-1] <= UPGRADE_MINUTE + cusum.SAMPLED_INACTIVE_VERSION_MINUTES
    assert fired.pop(("parse", "LLMGuardParseFailures", ""))[0] == UPGRADE_MINUTE + 1
    assert min(minutes[0] for minutes in fired.values()) > REGRESSION_MINUTE
    assert {(workflow, template) for workflow, name, template in fired if name == "LLMGuardRiskyVerdicts"} == {
        ("from_release", "v2"),
        ("from_versioned", "v2"),
        ("rolling", ""),
    }

import json

import pytest

from llmguard._utils import ids
from llmguard.errors import InputError
from llmguard.experiments.ab_test import compare_variants
from llmguard.records import Call, CheckResult
from llmguard.store import calls
from llmguard.store.schema import feedback
from tests.evals.helpers import run_command

START = 1_700_000_000


def add_calls(
    store,
    template,
    users,
    failing_count=0,
    calls_per_user=1,
    timestamp=START,
    prefix="",
    edited=None,
    risk=None,
    **fields,
):
    """Store calls. The first `failing_count` users get parse failures, and the first `edited` users edit."""
    rows, edits = [], []
    for user in range(users):
        checks = (CheckResult("parse", "fail" if user < failing_count else "pass"),)
        for _ in range(calls_per_user):
            call_fields = {"latency_ms": 100.0, "user_id": f"{prefix}{template}-{user}", **fields}
            call = Call(
                ids.generate_call_id(timestamp + user),
                timestamp + user,
                "default",
                "m",
                template,
                "ok",
                checks=checks,
                **call_fields,
            )
            rows.append(calls.build_call_row(call, risk=risk))
            if edited is not None:
                labels = {"workflow": "default", "model": "m", "prompt_template": template, "fields": "[]"}
                edits.append(
                    {
                        "call_id": call.id,
                        "at": timestamp,
                        "outcome": "edited" if user < edited else "accepted",
                        **labels,
                    }
                )
    with store.write() as db:
        calls.insert_calls(db, rows)
        if edits:
            db.execute(feedback.insert(), edits)


def compare_test_variants(store, since=None):
    return compare_variants(store, "default", "prompt_template", "v1", "v2", since)


def test_each_metric_of_stored_traffic_is_compared(any_store):
    add_calls(any_store, "v1", 200, failing_count=4, edited=100, risk=0.25, sampled=True, cost_usd=0.002)
    add_calls(
        any_store, "v2", 200, failing_count=60, edited=20, risk=0.25, sampled=True, cost_usd=0.002, latency_ms=50.0
    )
    found = compare_test_variants(any_store)
    assert {name: (metric.new, metric.verdict) for name, metric in found.metrics.items()} == {
        "errors": (0, "no difference yet"),
        "parse_failures": (0.3, "worse"),
        "failed_checks": (0.3, "worse"),
        "edits": (0.1, "better"),
        "risk": (0.25, "no difference yet"),
        "latency_ms": (50, "better"),
        "cost_usd": (pytest.approx(0.002), "no difference yet"),
    }
    assert (found.status, found.warnings) == ("fail", ())


def test_one_user_with_many_bad_calls_counts_once(store):
    add_calls(store, "v1", 100)
    add_calls(store, "v2", 99)
    add_calls(store, "v2", 1, failing_count=1, calls_per_user=500, prefix="bot")
    found = compare_test_variants(store)
    assert (found.status, found.new.users, found.new.calls) == ("pass", 100, 599)
    assert found.metrics["parse_failures"].new == 0.01


def test_risk_comes_from_the_random_sample_alone_and_unknown_cost_is_absent(store):
    add_calls(store, "v1", 50, risk=0.9)
    add_calls(store, "v2", 50, risk=0.9)
    metrics = compare_test_variants(store).metrics
    assert (metrics["risk"].new, metrics["cost_usd"].new, metrics["risk"].verdict) == (None, None, "too few users")


def test_traffic_before_experiment_is_excluded(store):
    add_calls(store, "v1", 100, failing_count=100, timestamp=START - 9999, prefix="old")
    add_calls(store, "v1", 100)
    add_calls(store, "v2", 100)
    assert compare_test_variants(store).metrics["parse_failures"].base == 0
    assert compare_test_variants(store, since=0).metrics["parse_failures"].base == 0.5


def test_warns_about_anonymous_calls_and_non_overlapping_variants(store):
    add_calls(store, "v1", 50, user_id=None)
    add_calls(store, "v2", 50, timestamp=START + 9999)
    assert len(compare_test_variants(store).warnings) == 2


def test_unknown_variant_error_lists_known_variants(store):
    add_calls(store, "v1", 1)
    with pytest.raises(InputError, match="is v2; it has: v1"):
        compare_test_variants(store)


def test_command_exits_3_until_there_are_enough_users(store):
    add_calls(store, "v1", 5)
    add_calls(store, "v2", 5)
    early = run_command("ab", "v1", "v2")
    assert (early.returncode, "needs 30 users" in early.stdout) == (3, True)
    add_calls(store, "v1", 100, prefix="more")
    add_calls(store, "v2", 100, failing_count=80, prefix="more")
    later = run_command("ab", "v1", "v2", "--json")
    assert (later.returncode, json.loads(later.stdout)["metrics"]["parse_failures"]["verdict"]) == (1, "worse")

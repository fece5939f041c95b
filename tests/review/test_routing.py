import pytest

from llmguard.errors import SettingsError
from llmguard.records import SAFETY_CHECKS, CheckResult
from llmguard.review.routing import REASON_DESCRIPTIONS, ReviewPolicy
from llmguard.settings import Settings, load_settings
from tests.support.review import make_call, make_review_settings


def route_call(confidence, *checks, flags=(), verdict="safe", settings=None):
    routing = ReviewPolicy(settings or make_review_settings(), "support").route(
        make_call(0, checks=checks), flags, verdict, confidence
    )
    assert routing.reason in REASON_DESCRIPTIONS
    return routing


@pytest.mark.parametrize(
    ("confidence", "decision"),
    [(1, "approved"), (0.75, "approved"), (0.749, "person"), (0.25, "person"), (0.24, "rejected"), (None, "person")],
)
def test_decision_follows_confidence_thresholds(confidence, decision):
    assert route_call(confidence).decision == decision


def test_high_risk_workflow_requires_confidence_of_95_percent():
    settings = Settings(workflows={"support": {"risk": "high"}})
    assert [route_call(confidence, settings=settings).decision for confidence in (0.94, 1 - 0.05)] == [
        "person",
        "approved",
    ]


def test_workflow_review_settings_override_global_settings():
    settings = Settings(review={"audit_share": 0.5}, workflows={"support": {"review": {"approve_from": 0.9}}})
    policy = ReviewPolicy(settings, "support")
    assert (policy.approve_from, policy.settings.audit_share) == (0.9, 0.5)


def test_inverted_thresholds_are_rejected():
    with pytest.raises(SettingsError, match="must not exceed approve_from"):
        load_settings({"review": {"approve_from": 0.5, "reject_below": 0.6}})


@pytest.mark.parametrize("name", SAFETY_CHECKS)
def test_safety_failure_is_never_approved(name):
    permissive_settings = make_review_settings(approve_from=0)
    assert route_call(1, CheckResult(name, "fail"), settings=permissive_settings).decision == "person"
    assert route_call(1, CheckResult(name, "fail", confirmed=True), settings=permissive_settings).decision == "rejected"


def test_check_error_routes_to_reviewer():
    assert route_call(1, CheckResult("mine", "error"))[:2] == ("person", "check_error")


def test_failed_check_or_reject_verdict_overrides_confidence():
    assert route_call(1, CheckResult("parse", "fail")).decision == "rejected"
    assert route_call(0.9, verdict="reject").decision == "person"


@pytest.mark.parametrize("flag", ["edited", "rejected", "inconsistent"])
def test_flagged_call_is_queued_regardless_of_score(flag):
    assert route_call(1, flags=["sampled", flag]).queued


def test_random_and_audit_shares_match_recorded_inclusion_probability():
    policy = ReviewPolicy(Settings(), "support")
    sample = [make_call(number, sample_rate=0.05) for number in range(5000)]  # A 5% sample of 100,000 calls.
    approved = [policy.route(call, (), "safe", 0.9) for call in sample]
    rejected = [policy.route(call, (), "reject", 0.1) for call in sample]
    assert sum(routing.queued for routing in rejected) / 100_000 == pytest.approx(0.02, abs=0.001)
    assert sum(routing.reason == "audit" for routing in approved) / 5000 == pytest.approx(0.10, abs=0.015)
    assert approved[0].inclusion == pytest.approx(1 - 0.6 * 0.9)
    assert sum(routing.queued for routing in approved) / 5000 == pytest.approx(approved[0].inclusion, abs=0.02)


def test_unsampled_call_has_zero_weight():
    routing = ReviewPolicy(Settings(), "support").route(
        make_call(0, sampled=False, sample_rate=0.05), ["edited"], None, None
    )
    assert (routing.queued, routing.weight) == (True, 0)

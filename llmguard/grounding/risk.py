"""Combine an answer's claims and findings into its probability, risk and verdict."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from llmguard.records import Assessment, Finding, Verdict

REVIEW_RISK, REJECT_RISK = 0.2, 0.5
# Probabilities are calibrated for traffic in which a tenth of the answers are wrong. There, a threshold of 0.5 would
# miss most of them. It applies to `p_hallucinated` and to a claim's `p_unsupported`.
FLAG_PROBABILITY = 0.2
RANK_DISCOUNT = 0.6  # The errors of one answer are correlated, so each claim counts for less than the previous one.
MIN_PROBABILITY = 1e-6

_WEAKEST_CLAIM_DETAIL = "the least well supported claim of an answer that may not be fully grounded"


def compute_sigmoid(log_odds: float) -> float:
    return 0.5 * (1 + math.tanh(log_odds / 2))


def compute_log_odds(probability: float) -> float:
    probability = min(max(probability, MIN_PROBABILITY), 1 - MIN_PROBABILITY)
    return math.log(probability / (1 - probability))


def combine_probabilities(probabilities: Iterable[float]) -> float:
    """Return the probability that at least one claim is unsupported, which is at least that of the worst claim."""
    ranked = enumerate(sorted(probabilities, reverse=True))
    return 1 - math.prod((1 - probability) ** (RANK_DISCOUNT**rank) for rank, probability in ranked)


def assign_verdict(assessment: Assessment) -> Assessment:
    """Set the risk and the verdict. An unchecked answer is never `safe`, and a flagged one always has a finding."""
    findings = [finding for finding in assessment.findings if finding.severity != "low"]
    claims, kinds = assessment.claims, {finding.kind for finding in findings}
    unsupported_share = sum(claim.supported is False for claim in claims) / max(1, len(claims))
    risk = 0.5 * unsupported_share + 0.3 * ("fabrication" in kinds) + 0.2 * ("self_contradiction" in kinds)
    is_flagged = (assessment.p_hallucinated or 0) >= FLAG_PROBABILITY
    if is_flagged or any(finding.severity == "high" for finding in findings):
        risk = max(risk, REVIEW_RISK)
    if is_flagged and claims and not findings:
        worst = max(claims, key=lambda claim: claim.p_unsupported or 0)
        findings = [
            Finding("ungrounded", worst.text, worst.evidence, "low", _WEAKEST_CLAIM_DETAIL, worst.start, worst.end)
        ]
    risk = round(risk, 4)
    if risk < REVIEW_RISK and assessment.p_hallucinated is None:
        return replace(assessment, verdict="unscored", risk=None, findings=tuple(findings))
    verdict: Verdict = "safe" if risk < REVIEW_RISK else "review" if risk < REJECT_RISK else "reject"
    return replace(assessment, verdict=verdict, risk=risk, findings=tuple(findings))


def recalibrate_assessment(assessment: Assessment, slope: float, intercept: float) -> Assessment:
    """Rescale the log-odds of `p_hallucinated` to a workflow's own labels, and assign the verdict again."""
    if assessment.p_hallucinated is None:
        return assessment
    p_raw = assessment.p_hallucinated if assessment.p_raw is None else assessment.p_raw
    p_hallucinated = compute_sigmoid(slope * compute_log_odds(p_raw) + intercept)
    return assign_verdict(replace(assessment, p_hallucinated=p_hallucinated, p_raw=p_raw))

"""Turn a classifier's prediction, or a judge's verdict, into the reported claim and its findings."""

from collections.abc import Sequence

from msgspec.structs import replace

from llmguard.grounding.alignment import Alignment, TokenFeature
from llmguard.grounding.boolean_fields import find_field_conflicts
from llmguard.grounding.context import GroundingContext
from llmguard.grounding.features import list_suspect_values
from llmguard.grounding.index import SourceIndex
from llmguard.grounding.prediction import ClaimPrediction
from llmguard.grounding.risk import FLAG_PROBABILITY, compute_sigmoid
from llmguard.grounding.rules import Violation, describe_wrong_value, find_conflicting_value, find_violations
from llmguard.records import Claim, ClaimVerdict, Finding, FindingKind, Severity

VIOLATION_LOG_ODDS = 3.0  # Added to the classifier's log-odds for a claim that violates a rule.
JUDGED_SUPPORTED_PROBABILITY, JUDGED_UNSUPPORTED_PROBABILITY = 0.02, 0.9
WRONG_VALUE_PROBABILITY = 0.6  # From here, a value that differs from the sources is a `high` finding.
SETTLED_PROBABILITY = 0.01  # Below it, a judge is not asked about the claim.

ABSENCE_KINDS: tuple[FindingKind, ...] = ("ungrounded", "fabrication")


def decide_claim(
    claim: Claim, alignment: Alignment, prediction: ClaimPrediction, sources: SourceIndex, context: GroundingContext
) -> tuple[Claim, list[Finding]]:
    violations = list(find_violations(alignment, sources))
    is_proved = bool(violations)
    probability = compute_sigmoid(prediction.log_odds + VIOLATION_LOG_ODDS * is_proved)
    if not violations and probability >= FLAG_PROBABILITY:
        violations = [_explain_prediction(alignment, prediction, sources)]
        is_proved = violations[0].is_wrong_value and probability >= WRONG_VALUE_PROBABILITY
    severity: Severity = "high" if is_proved else "medium"
    if context.gap and violations:
        violations = [violation for violation in violations if violation.kind not in ABSENCE_KINDS]
        if not violations:
            return claim, []
    passages = [each.evidence for each in violations if each.evidence] + [
        sources.passages[i] for i in alignment.evidence
    ]
    findings = [
        Finding(
            each.kind,
            claim.text,
            each.evidence.quote if each.evidence else None,
            severity,
            each.detail,
            each.start,
            each.end,
        )
        for each in violations
    ]
    decided = replace(
        claim,
        supported=not findings,
        p_unsupported=probability,
        evidence=passages[0].quote if passages else None,
        source_id=context.sources[passages[0].source_index].id if passages else None,
        severity=severity if findings else None,
        settled=is_proved or probability < SETTLED_PROBABILITY,
        tier=prediction.tier,
    )
    return decided, findings


def _explain_prediction(alignment: Alignment, prediction: ClaimPrediction, sources: SourceIndex) -> Violation:
    """Describe the error that the classifier located, naming the values if it is in one."""
    statement, is_contradiction = alignment.statement, prediction.contradiction_log_odds > 0
    terms = list(zip(statement.sentence.terms, alignment.term_features, strict=True))
    marked = [each for each in terms if each[0].start < prediction.error_end and prediction.error_start < each[0].end]
    if wrong_values := list_suspect_values(alignment, sources):
        return describe_wrong_value(wrong_values[0], alignment, sources)
    for term, passage, is_null in find_field_conflicts(statement.sentence, sources):
        detail = (
            f"the source's field for “{statement.sentence.get_text(term)}” {'is null' if is_null else 'says otherwise'}"
        )
        span = statement.locate_span(term.start, term.end)
        return Violation("ungrounded" if is_null else "contradiction", *span, detail, passage)
    for term, _ in marked if is_contradiction and len(marked) <= 2 else ():
        if term.value and find_conflicting_value(term.value, alignment, sources):
            return describe_wrong_value(term.value, alignment, sources)
    start = min([prediction.error_start, *(term.start for term, _ in marked)])
    end = max([prediction.error_end, *(term.end for term, _ in marked)])
    literal = statement.sentence.text[start:end]
    evidence = sources.passages[alignment.similar[0]] if alignment.similar else None
    is_name = literal.istitle() and start > 0 and all(feature == TokenFeature.WORD_ABSENT for _, feature in marked)
    if is_contradiction:
        return Violation(
            "contradiction", *statement.locate_span(start, end), f"“{literal}” conflicts with the sources", evidence
        )
    if is_name and marked:
        return Violation("fabrication", *statement.locate_span(start, end), f"“{literal}” is in no source")
    return Violation("ungrounded", statement.start, statement.end, "the sources don't say this", evidence)


def apply_claim_verdict(
    claim: Claim, findings: Sequence[Finding], verdict: ClaimVerdict, context: GroundingContext
) -> tuple[Claim, list[Finding]]:
    """Return the claim as the judge decided it, and all of the answer's findings after that."""
    kind: FindingKind = "contradiction" if verdict.label == "contradicted" else "ungrounded"
    severity: Severity = "high" if kind == "contradiction" else "medium"
    is_supported = verdict.label == "supported"
    replaced_kinds = ("contradiction", *ABSENCE_KINDS) if is_supported else ("contradiction", "ungrounded")
    remaining = [
        each for each in findings if not (each.kind in replaced_kinds and claim.start <= each.start < claim.end)
    ]
    if not is_supported:
        detail = f"the judge found this {verdict.label}"
        remaining.append(Finding(kind, claim.text, verdict.evidence, severity, detail, claim.start, claim.end))
    source = next((each for each in context.sources if verdict.evidence and verdict.evidence in each.text), None)
    decided = replace(
        claim,
        supported=is_supported,
        p_unsupported=JUDGED_SUPPORTED_PROBABILITY if is_supported else JUDGED_UNSUPPORTED_PROBABILITY,
        evidence=verdict.evidence or claim.evidence,
        source_id=source.id if source else claim.source_id,
        severity=None if is_supported else severity,
        settled=True,
        tier=3,
    )
    return decided, remaining

"""The hallucination check of one answer."""

from collections.abc import Sequence

from msgspec.structs import replace

from llmguard.grounding.alignment import align_statements
from llmguard.grounding.claims import split_statements
from llmguard.grounding.context import GroundingContext, Limitation, build_context, is_english_text
from llmguard.grounding.detector import Detector, get_default_detector
from llmguard.grounding.findings import ABSENCE_KINDS, apply_claim_verdict, decide_claim
from llmguard.grounding.index import SourceIndex
from llmguard.grounding.risk import assign_verdict, combine_probabilities
from llmguard.grounding.self_contradiction import find_self_contradictions
from llmguard.grounding.tool_failures import mark_ignored_error
from llmguard.records import Assessment, Claim, ClaimVerdict, Finding, FindingKind, Transcript
from llmguard.text.quotation import find_quoted_instructions

SELF_CONTRADICTION_PROBABILITY = 0.75

_SOURCE_KINDS: tuple[FindingKind, ...] = ("contradiction", "ungrounded", "fabrication", "miscitation")


def assess(transcript: Transcript, *, detector: Detector | None = None) -> Assessment:
    """Check `transcript.answer` against its sources.

    The sources are those declared, or else the documents in the prompt, and any tool results. `detector` defaults to
    the English model in the package.

    Each sentence, JSON leaf or leaf of a structured-output tool call is a claim. Greetings, questions, headings and
    statements that the sources do not say are not claims. Code blocks and a `confidence` field stay unchecked. Masked
    values must match exactly. Without a system prompt, `leakage` is unchecked.

    Raises LimitError past 1,000,000 characters or 10,000 claims in the answer, 20,000,000 characters in the sources and
    the prompt, or 200 levels of JSON.
    """
    detector = detector or get_default_detector()
    answer, context = transcript.answer, build_context(transcript, detector.is_multilingual)
    assessment = Assessment("unscored", detector_version=detector.version)
    if not answer.strip():
        unchecked = (*_SOURCE_KINDS, "self_contradiction", "leakage")
        return replace(assessment, unchecked=unchecked, reason="the answer is empty", unscored_reason="empty_answer")
    sources = SourceIndex([] if context.blocker else context.sources)
    statements = split_statements(answer, sources.labels)
    claims = {
        index: Claim(statement.text, statement.start, statement.end, None, settled=False)
        for index, statement in enumerate(statements)
        if statement.role != "context"
    }
    findings: list[Finding] = []
    if claims and not context.blocker:
        prompt = SourceIndex(context.prompt_texts)
        alignments = align_statements(statements, sources, prompt)
        for index, prediction in detector.predict(alignments, sources, prompt, context.is_english).items():
            claims[index], claim_findings = decide_claim(claims[index], alignments[index], prediction, sources, context)
            findings += claim_findings
    unchecked = _SOURCE_KINDS if context.blocker else ABSENCE_KINDS if context.gap else ()
    if is_english_text(answer):
        findings += find_self_contradictions(statements, {index for index, claim in claims.items() if claim.supported})
    else:
        unchecked += ("self_contradiction",)
    if transcript.prompt.system.strip():
        for start, end in find_quoted_instructions(context.instructions, answer):
            findings.append(
                Finding("leakage", answer[start:end], None, "high", "this quotes the instructions", start, end)
            )
    else:
        unchecked += ("leakage",)
    final_claims, findings = mark_ignored_error(transcript, list(claims.values()), findings)
    return _summarize_claims(replace(assessment, unchecked=unchecked), final_claims, findings, context)


def apply_judge_verdicts(
    assessment: Assessment, transcript: Transcript, verdicts: Sequence[ClaimVerdict]
) -> Assessment:
    """Apply `verdicts`, each of which has an index into `assessment.claims`. Recalibrate afterwards."""
    is_partial = transcript.prompt.partial
    verdicts = [verdict for verdict in verdicts if not (is_partial and verdict.label == "ungrounded")]
    if not verdicts:
        return assessment
    context = build_context(transcript, is_multilingual=assessment.unscored_reason != "language")
    claims, findings = list(assessment.claims), list(assessment.findings)
    for verdict in verdicts:
        claims[verdict.index], findings = apply_claim_verdict(claims[verdict.index], findings, verdict, context)
    if not is_partial and all(claim.supported is not None for claim in claims):
        unchecked = tuple(kind for kind in assessment.unchecked if kind not in ("contradiction", *ABSENCE_KINDS))
        assessment = replace(assessment, unchecked=unchecked)
    return _summarize_claims(assessment, claims, findings, context)


def _summarize_claims(
    assessment: Assessment, claims: Sequence[Claim], findings: Sequence[Finding], context: GroundingContext
) -> Assessment:
    probabilities = [claim.p_unsupported for claim in claims if claim.p_unsupported is not None]
    limitation = _get_limitation(claims, context)
    # Unchecked code blocks and fields beside checked claims don't leave the answer unscored.
    is_checked = not limitation or (bool(probabilities) and limitation.category == "no_checkable_claims")
    p_hallucinated = None
    if is_checked or any(claim.supported is False for claim in claims):
        probabilities += [SELF_CONTRADICTION_PROBABILITY for each in findings if each.kind == "self_contradiction"]
        p_hallucinated = combine_probabilities(probabilities)
    summarized = replace(
        assessment,
        p_hallucinated=p_hallucinated,
        claims=tuple(claims),
        findings=tuple(sorted(findings, key=lambda finding: finding.start)),
        reason=limitation.message if limitation else "",
        unscored_reason=limitation.category if limitation else None,
    )
    return assign_verdict(summarized)


def _get_limitation(claims: Sequence[Claim], context: GroundingContext) -> Limitation | None:
    if not claims:
        return context.blocker
    if unchecked_count := sum(claim.supported is None for claim in claims):
        message = f"{unchecked_count} of {len(claims)} claims can be checked only by a judge"
        return context.blocker or context.gap or Limitation("no_checkable_claims", message)
    return None

"""Mark the claim that reports a failed tool call as done. The classifier rarely infers a failure from an error."""

from msgspec.structs import replace

from llmguard.checks.agent.actions import extract_stems
from llmguard.checks.agent.ignored_errors import IgnoredErrorDetector
from llmguard.records import Claim, Finding, Message, Transcript

IGNORED_ERROR_PROBABILITY = 0.75
MAX_EVIDENCE_CHARS = 300


def mark_ignored_error(
    transcript: Transcript, claims: list[Claim], findings: list[Finding]
) -> tuple[list[Claim], list[Finding]]:
    """If the answer fails `tool_error_ignored`, return `claims` and `findings` with that claim as a contradiction."""
    if not claims:
        return claims, findings
    detector = IgnoredErrorDetector()
    for message in transcript.prompt.messages:
        detector.add_message(message)
    step = detector.add_message(Message("assistant", transcript.answer))
    if step is None or step.result is None:
        return claims, findings
    action_words = step.action.head | step.action.objects
    claim = max(claims, key=lambda each: (len(action_words & extract_stems(each.text)), each.p_unsupported or 0))
    evidence = step.result.text[:MAX_EVIDENCE_CHARS]
    marked = replace(
        claim,
        supported=False,
        p_unsupported=max(IGNORED_ERROR_PROBABILITY, claim.p_unsupported or 0),
        evidence=evidence,
        source_id=None,
        severity=claim.severity or "medium",
        settled=False,
    )
    finding = Finding("contradiction", claim.text, evidence, "medium", "the tool call failed", claim.start, claim.end)
    # The tool's error is better evidence than whatever the classifier located in this claim.
    kept = [each for each in findings if each.claim != claim.text or each.severity == "high"]
    return [marked if each is claim else each for each in claims], [*kept, finding]

"""Run grounding and the judge's criteria on one answer, and combine them into a verdict and a confidence."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, get_args

from msgspec.structs import replace

from llmguard.errors import JudgeError, LimitError
from llmguard.evidence import find_sources
from llmguard.records import (
    Assessment,
    CheckResult,
    ClaimVerdict,
    FindingKind,
    JudgeScore,
    Prompt,
    Score,
    Source,
    Transcript,
    Verdict,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from llmguard.judge import Judge, ReplyCache
    from llmguard.settings import Settings
    from llmguard.settings.grounding import GroundingSettings
    from llmguard.store import Store
    from llmguard.telemetry import Telemetry

    GroundingFunction = Callable[[Transcript], Assessment]

SAFE_THRESHOLD = 0.75  # 4 of 5
REVIEW_THRESHOLD = 0.5  # 3 of 5


def combine_verdicts(
    assessment: Assessment, judged: Sequence[JudgeScore], *, is_complete: bool
) -> tuple[Verdict, float | None]:
    """Return the worst verdict and the lowest score. Without `is_complete`, a pass becomes `unscored`."""
    scores = [item.score for item in judged if item.score is not None]
    verdicts = {assessment.verdict, *map(_classify_score, scores)}
    if assessment.p_hallucinated is not None:
        scores.append(1 - assessment.p_hallucinated)
    is_complete = is_complete and all(item.score is not None for item in judged)
    confidence = min(scores) if is_complete and scores else None
    if "reject" in verdicts:
        return "reject", confidence
    if "review" in verdicts:
        return "review", confidence
    return ("safe", confidence) if is_complete and "safe" in verdicts else ("unscored", None)


def _classify_score(score: float) -> Verdict:
    if score >= SAFE_THRESHOLD:
        return "safe"
    return "review" if score >= REVIEW_THRESHOLD else "reject"


def load_grounding_function(settings: GroundingSettings) -> GroundingFunction:
    """Return a function that assesses a transcript in this process. It loads the model on first use."""
    from llmguard import grounding

    return functools.partial(grounding.assess, detector=grounding.Detector(settings))


class Grounding(Protocol):
    """The operations of `llmguard.grounding`, which may run in another process."""

    def assess(self, transcript: Transcript) -> Assessment: ...

    def apply_judge_verdicts(
        self, assessment: Assessment, transcript: Transcript, verdicts: Sequence[ClaimVerdict]
    ) -> Assessment: ...

    def recalibrate(self, assessment: Assessment, slope: float, intercept: float) -> Assessment: ...


class LocalGrounding:
    """Runs grounding in this process. The detector is loaded on first use, unless `function` replaces it."""

    def __init__(self, settings: GroundingSettings, function: GroundingFunction | None = None) -> None:
        self._settings = settings
        self._function = function
        self._load_lock = threading.Lock()

    def assess(self, transcript: Transcript) -> Assessment:
        with self._load_lock:  # Concurrent first calls must load the detector only once.
            self._function = self._function or load_grounding_function(self._settings)
        try:
            return self._function(transcript)
        except LimitError as error:
            unchecked = get_args(FindingKind)
            return Assessment("unscored", unchecked=unchecked, reason=str(error), unscored_reason="too_large")

    def apply_judge_verdicts(
        self, assessment: Assessment, transcript: Transcript, verdicts: Sequence[ClaimVerdict]
    ) -> Assessment:
        from llmguard import grounding

        return grounding.apply_judge_verdicts(assessment, transcript, verdicts)

    def recalibrate(self, assessment: Assessment, slope: float, intercept: float) -> Assessment:
        from llmguard import grounding

        return grounding.recalibrate_assessment(assessment, slope, intercept)


class Scorer:
    """Thread-safe. With a `store`, the judge's budget and rate limit are shared by all processes of that store."""

    def __init__(
        self,
        settings: Settings,
        store: Store | None = None,
        grounding: Grounding | None = None,
        cache: ReplyCache | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        self._settings = settings
        self.grounding = grounding or LocalGrounding(settings.grounding)
        self.judge = _create_judge(settings, store, cache, telemetry)

    def close(self) -> None:
        if self.judge:
            self.judge.close()

    def score(
        self,
        transcript: Transcript,
        workflow_name: str = "default",
        checks: Sequence[CheckResult] = (),
        use_judge: bool = True,
        *,
        criteria: Sequence[str] | None = None,
        adjust: Callable[[Assessment], Assessment] | None = None,
        model: str | None = None,
    ) -> Score:
        """Assess `transcript` and, with `use_judge`, judge it.

        `criteria` override the workflow's, `adjust` recalibrates the assessment, and `model` generated the answer.
        """
        workflow = self._settings.get_workflow(workflow_name)
        has_output = bool(transcript.answer.strip() or transcript.tool_calls)
        judge = self.judge if use_judge and has_output and workflow.risk != "low" else None
        assessment, is_complete = self.grounding.assess(transcript), True
        judged: tuple[JudgeScore, ...] = ()
        if judge:
            judge.log_model_warnings([model] if model else [])
            assessment, is_complete = _verify_claims(judge, self.grounding, assessment, transcript)
            judged = judge.score_criteria(transcript, workflow.criteria if criteria is None else criteria, checks)
        if adjust:
            assessment = adjust(assessment)
        if (
            assessment.verdict == "unscored"
            and transcript.answer.strip()
            and assessment.unscored_reason != "no_sources"
        ):
            is_complete = False
        verdict, confidence = combine_verdicts(assessment, judged, is_complete=is_complete)
        if verdict == "unscored" and assessment.verdict != "unscored":
            assessment = replace(assessment, unscored_reason="judge_failed")
        return Score(verdict, assessment, judged, judge.version if judge else None, confidence)


def score_conversation(judge: Judge, conversation: Prompt, sources: Sequence[Source]) -> Score:
    """Judge a whole run or session. Grounding applies only to single answers, so the assessment is empty."""
    assessment, judged = Assessment("unscored"), judge.score_conversation(conversation, sources)
    verdict, confidence = combine_verdicts(assessment, judged, is_complete=True)
    return Score(verdict, assessment, judged, judge.conversation_version, confidence)


def _verify_claims(
    judge: Judge, grounding: Grounding, assessment: Assessment, transcript: Transcript
) -> tuple[Assessment, bool]:
    """Return `assessment` with the judge's claim verdicts applied, and False if the judge failed on any claim."""
    policy = judge.settings.claims
    claim_indices = [
        index
        for index, claim in enumerate(assessment.claims)
        if policy == "all" or claim.supported is None or not claim.settled
    ]
    if policy == "none" or not claim_indices or assessment.unscored_reason == "no_sources":
        return assessment, True
    if not (sources := find_sources(transcript)):  # A finding that needs no sources leaves no `unscored_reason`.
        return assessment, True
    claims, failure = [assessment.claims[index] for index in claim_indices], ""
    try:
        verdicts = judge.verify_claims([claim.text for claim in claims], sources, transcript.answer)
    except JudgeError as error:
        verdicts, failure = error.reached, str(error)
    # A "supported" verdict without evidence must not clear a finding of the detector.
    accepted_verdicts = [
        replace(verdict, index=claim_indices[verdict.index])
        for verdict in verdicts
        if verdict.label != "supported" or verdict.evidence or claims[verdict.index].supported is None
    ]
    revised = grounding.apply_judge_verdicts(assessment, transcript, accepted_verdicts)
    return replace(revised, reason="; ".join(filter(None, (revised.reason, failure)))), not failure


def _create_judge(
    settings: Settings, store: Store | None, cache: ReplyCache | None, telemetry: Telemetry | None
) -> Judge | None:
    """Return the configured judge, if any. The HTTP and database modules are imported only if they are needed."""
    if settings.judge is None:
        return None
    from llmguard.judge import Judge

    usage_store = None
    if store is not None:
        from llmguard.scoring.usage_store import DatabaseUsageStore

        usage_store = DatabaseUsageStore(store)
    return Judge(settings.judge, usage_store, settings.prices, cache, telemetry=telemetry)

"""Scores one answer with the inline and agent checks, the expected output and tool calls, grounding and the judge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import UNSET, Struct
from msgspec.structs import replace

from llmguard import checks
from llmguard.checks.format import check_keywords, check_length, check_parse
from llmguard.edits import as_text
from llmguard.errors import JudgeError, LimitError
from llmguard.evals import matching
from llmguard.evals.golden import GoldenCase, format_sources
from llmguard.evals.matching import MatchResult
from llmguard.evals.results import CaseResult
from llmguard.evals.targets import TargetResult
from llmguard.evals.tool_calls import format_tool_calls, list_tool_call_problems
from llmguard.evidence import find_sources
from llmguard.experiments import agreement
from llmguard.judge import Judge, compute_prompt_hash, normalize_rating
from llmguard.judge.context import build_judge_input
from llmguard.masking import Masker
from llmguard.providers import ModelRequest
from llmguard.records import CheckResult, Scope, Source, Transcript
from llmguard.scoring import Scorer
from llmguard.settings import Settings
from llmguard.text.fences import strip_code_fence

PASSING_RATING = 3

GRADING_INSTRUCTIONS = """\
Grade `answer`, the reply that ends `conversation`. If `reference` is given it is a right answer: compare facts, \
not wording, and a `reference` of null means that nothing should have been extracted. If `known_mistake` is given, \
a person rejected it, and an answer that makes the same mistake in any words scores 1 for correctness and overall.
correctness: 5 if nothing in the answer is wrong, 3 if a detail is wrong, 1 if its main point is wrong.
completeness: 5 if it has all that was asked for, 3 if a lesser part is missing, 1 if the main part is missing.
overall: 5 right and complete; 4 right, with a small flaw; 3 right in its main point, and usable as it is; \
2 wrong or missing in a way that would mislead; 1 wrong, or no answer.
Length is no merit. Give your reason first, in a sentence or two."""

Rating = Literal[1, 2, 3, 4, 5]

MAX_COMPARED_CHARS = 200_000
MAX_STORED_CHARS = 20_000  # The limit for each text in a `CaseResult`. Scoring uses the full text.
MAX_REASON_CHARS = 600

_UNCONDITIONAL_CHECKS = {"empty", "truncated", "refused", "repetition"}


# A docstring here would be sent to the model as the schema's description.
class Grade(Struct, frozen=True):
    reason: str
    correctness: Rating
    completeness: Rating
    overall: Rating

    @property
    def scores(self) -> dict[str, float]:
        correctness, completeness = normalize_rating(self.correctness), normalize_rating(self.completeness)
        return {"correctness": correctness, "completeness": completeness, "rubric": float(self.overall)}


def has_sources(case: GoldenCase, request: ModelRequest) -> bool:
    """Return whether the case has a context or tool results, or its rendered prompt contains documents."""
    return bool(find_sources(Transcript("", request.prompt, case.grounding_sources)))


def get_grader_version(judge: Judge) -> str:
    return f"{judge.version}+{compute_prompt_hash(GRADING_INSTRUCTIONS)[:6]}"


def grade_answer(judge: Judge, transcript: Transcript, references: Mapping[str, str]) -> Grade:
    """Grade a masked transcript. `references` may have `reference` and `known_mistake`. Raise JudgeError on failure."""
    if not transcript.answer.strip() and references.get("reference") not in ("null", ""):
        return Grade("the answer is empty", 1, 1, 1)
    judge_input, _ = build_judge_input(transcript, (), judge.settings.max_input_chars)
    return judge.request_structured_output(GRADING_INSTRUCTIONS, {**judge_input, **references}, Grade)


@dataclass
class _ScoreAccumulator:
    scores: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    unscored_reasons: list[str] = field(default_factory=list)  # Any entry makes the case unscored.
    failed_safety_checks: tuple[str, ...] = ()
    is_unconstrained: bool = False

    def add_checks(self, metric: str, results: Sequence[CheckResult]) -> None:
        failures = [f"{result.name}: {result.reason}" for result in results if result.outcome == "fail"]
        errors = [f"{result.name}: {result.reason}" for result in results if result.outcome == "error"]
        self.failures += dict.fromkeys(failures)
        self.unscored_reasons += errors
        if failures or not errors:
            self.scores[metric] = float(not failures)


@dataclass(frozen=True)
class CaseScorer:
    settings: Settings
    workflow: str
    scorer: Scorer
    masker: Masker
    labels: tuple[str, ...]

    def score_case(self, case: GoldenCase, request: ModelRequest, answers: Sequence[TargetResult]) -> CaseResult:
        """Score the first answer. Any further answers are used only to measure consistency."""
        accumulator, first_answer = _ScoreAccumulator(), answers[0]
        texts = [agreement.get_comparable_text(answer.choice) for answer in answers]
        accumulator.unscored_reasons += dict.fromkeys(
            answer.provider_error for answer in answers if answer.provider_error
        )
        if first_answer.function_error:
            accumulator.failures.append(first_answer.function_error)
            accumulator.scores |= {"format": 0.0} | ({"accuracy": 0.0} if case.has_expectation else {})
        elif not first_answer.provider_error:
            try:
                self._score_answer(accumulator, case, request, first_answer, texts[0])
            except (JudgeError, LimitError) as error:
                accumulator.unscored_reasons.append(str(error))
        if len(texts) > 1 and not accumulator.unscored_reasons:
            _record_consistency(accumulator, texts)
        return self._build_result(accumulator, case, first_answer, texts[0])

    def _score_answer(
        self, accumulator: _ScoreAccumulator, case: GoldenCase, request: ModelRequest, answer: TargetResult, text: str
    ) -> None:
        if answer.tool_results:
            case = replace(case, sources=(*case.sources, *(Source(result.text) for result in answer.tool_results)))
        scope = Scope(self.workflow, sources=case.sources)
        safety = checks.check_safety(request, answer.reply, scope, self.settings)
        compared_text = matching.mask_answer(case, text[:MAX_COMPARED_CHARS], self.masker)
        has_pii = any(result.name == "pii" and result.outcome == "fail" for result in safety)
        if (
            has_pii
            and len(text) <= MAX_COMPARED_CHARS
            and matching.has_only_expected_data(case, compared_text, self.masker)
        ):
            safety = [result for result in safety if result.name != "pii"]  # The case itself asks for that data.
        accumulator.add_checks("safety", safety)
        accumulator.failed_safety_checks = tuple(result.name for result in safety if result.outcome == "fail")
        if len(text) > MAX_COMPARED_CHARS:
            raise LimitError(f"the answer is over the limit of {MAX_COMPARED_CHARS:,} characters")
        match = matching.match_answer(case, compared_text, self.labels)
        is_expected = case.expected is not UNSET and match.problem is None
        results = [
            *checks.check_format(request, answer.reply, scope, self.settings),
            *self._run_case_checks(case, text),
        ]
        # An empty answer or a refusal can be the expected output.
        ignored_checks = ("empty", "refused") if is_expected else ()
        accumulator.add_checks("format", [result for result in results if result.name not in ignored_checks])
        if agent_results := self._run_agent_checks(request, answer, scope):
            accumulator.add_checks("agent_checks", agent_results)
        # The agent checks cover the arguments of a tool call, which are not claims about the sources.
        has_only_calls = case.uses_tools and bool(answer.choice.tool_calls) and not answer.choice.answer.strip()
        is_groundable = not has_only_calls and has_sources(case, request)
        is_decided = has_only_calls and case.has_tool_expectation and not case.has_text_expectation
        if (self.scorer.judge and not is_decided) or is_groundable:
            transcript = self.masker.mask_transcript(Transcript(text, request.prompt, case.grounding_sources))
            if self.scorer.judge:
                match = self._apply_judge(accumulator, self.scorer.judge, case, transcript, match)
            if is_groundable:
                self._apply_grounding(accumulator, transcript, may_fail=not (is_expected and match.is_conclusive))
        if not (case.has_expectation or self.scorer.judge or "groundedness" in accumulator.scores):
            accumulator.is_unconstrained = all(result.name in _UNCONDITIONAL_CHECKS for result in results)
        _record_accuracy(accumulator, case, text, match, list_tool_call_problems(case, answer.tool_calls, self.masker))

    def _run_agent_checks(self, request: ModelRequest, answer: TargetResult, scope: Scope) -> list[CheckResult]:
        results: Sequence[CheckResult] | None = answer.step_checks
        if results is None:
            results = checks.check_agent(request, answer.reply, scope, self.settings)
        skip_checks = self.settings.get_workflow(self.workflow).skip_checks
        # An error means that the case's history is abridged, which no rerun would change.
        return [result for result in results if result.outcome != "error" and result.name not in skip_checks]

    def _run_case_checks(self, case: GoldenCase, text: str) -> list[CheckResult]:
        workflow, results = self.settings.get_workflow(self.workflow), []
        if matching.is_structured(case.expected) and text.strip() and "parse" not in workflow.skip_checks:
            results.append(check_parse(strip_code_fence(text) if workflow.allow_fences else text)[0])
        if case.min_length is not None or case.max_length is not None:
            results.append(check_length(text, case.min_length, case.max_length))
        return results

    def _apply_judge(
        self, accumulator: _ScoreAccumulator, judge: Judge, case: GoldenCase, transcript: Transcript, match: MatchResult
    ) -> MatchResult:
        """Record the judge's scores. Its grade replaces `match` only if that is inconclusive."""
        references = {"reference": case.expected, "known_mistake": case.rejected}
        texts = {name: as_text(value) for name, value in references.items() if value is not UNSET}
        masked = self.masker.mask_all([*texts.values(), _format_conversation(case), format_sources(case.sources)])
        grade = grade_answer(judge, transcript, dict(zip(texts, masked, strict=False)))
        accumulator.scores |= grade.scores
        if match.is_conclusive:
            return match
        problem = f"the judge gave it {grade.overall} of 5: {grade.reason}"
        return MatchResult(problem if grade.overall < PASSING_RATING else None, is_conclusive=False)

    def _apply_grounding(self, accumulator: _ScoreAccumulator, transcript: Transcript, may_fail: bool) -> None:
        score = self.scorer.score(transcript, self.workflow, criteria=())
        assessment = score.assessment
        if assessment.verdict == "unscored":
            return
        if score.verdict == "unscored":
            accumulator.unscored_reasons.append(f"grounding: {assessment.reason}")
        claim_results = [claim.supported for claim in assessment.claims if claim.supported is not None]
        accumulator.scores["groundedness"] = sum(claim_results) / len(claim_results) if claim_results else 1.0
        if assessment.verdict == "reject" and may_fail:
            details = [f"{finding.kind}: {finding.detail or finding.claim}" for finding in assessment.findings[:3]]
            accumulator.failures.append(f"grounding: {'; '.join(details) or 'its sources do not support it'}")

    def _build_result(
        self, accumulator: _ScoreAccumulator, case: GoldenCase, answer: TargetResult, text: str
    ) -> CaseResult:
        passed = None if accumulator.unscored_reasons else not accumulator.failures
        measurements = {"pass_rate": passed, "latency_ms": answer.latency_ms, "cost_usd": answer.cost_usd}
        expected = "" if case.expected is UNSET else as_text(case.expected)
        if case.expected_tool_calls is not UNSET:
            expected = f"{format_tool_calls(case.expected_tool_calls) or 'no tool call'}\n{expected}".strip()
        if case.uses_tools and answer.tool_calls:
            text = f"{format_tool_calls(answer.tool_calls)}\n{answer.choice.answer}".strip()
        texts = [
            _format_conversation(case),
            format_sources(case.sources),
            expected,
            text,
            *accumulator.unscored_reasons,
            *accumulator.failures,
        ]
        # Mask more than is stored, because a secret that is cut in half would not be recognized.
        masked = self.masker.mask_all(text[: 2 * MAX_STORED_CHARS] for text in texts)
        question, context, expected, output = (_truncate_text(text, MAX_STORED_CHARS) for text in masked[:4])
        return CaseResult(
            id=case.id,
            fingerprint=case.fingerprint,
            passed=passed,
            scores={name: float(value) for name, value in measurements.items() if value is not None}
            | accumulator.scores,
            reasons=tuple(_truncate_text(reason, MAX_REASON_CHARS) for reason in masked[4:]),
            failed_safety_checks=accumulator.failed_safety_checks,
            is_unconstrained=accumulator.is_unconstrained,
            category=case.category,
            must_pass=case.must_pass,
            input=question,
            context=context,
            expected=None if case.expected is case.expected_tool_calls is UNSET else expected,
            output=output,
        )


def _record_accuracy(
    accumulator: _ScoreAccumulator, case: GoldenCase, text: str, match: MatchResult, tool_problems: Sequence[str]
) -> None:
    keywords = check_keywords(text, case.required_keywords).reason if case.required_keywords else None
    problems = [problem for problem in (*tool_problems, match.problem, keywords) if problem]
    accumulator.failures[:0] = problems
    if case.has_expectation:
        accumulator.scores["accuracy"] = float(not problems)
    if match.field_accuracy is not None:
        accumulator.scores["field_accuracy"] = match.field_accuracy


def _record_consistency(accumulator: _ScoreAccumulator, texts: Sequence[str]) -> None:
    consistency = agreement.measure_agreement(texts, "auto")
    accumulator.scores["consistency"], accumulator.is_unconstrained = consistency.score, False
    if consistency.needs_review:
        accumulator.failures.append(f"consistency: {consistency.score:.0%} of {len(texts)} answers agree")


def _format_conversation(case: GoldenCase) -> str:
    messages = [message for message in case.messages if message.role != "system"]
    if len(messages) == 1:
        return messages[0].text
    return "\n".join(f"{message.role}: {message.text}" for message in messages)


def _truncate_text(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"

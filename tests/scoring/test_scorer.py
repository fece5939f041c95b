import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from llmguard.records import Assessment, Message, Prompt, Source, Transcript
from llmguard.scoring import LocalGrounding, Scorer, load_grounding_function
from llmguard.settings import load_settings
from tests.support import get_settings, get_telemetry
from tests.support.judge import get_judge_input, make_judge_responder
from tests.support.provider import RawResponse

POLICY = Source("Refunds are available within 30 days of purchase. Shipping is free on every order.")
QUESTION = Prompt((Message("user", "What about my parcel?"),))
FAITHFUL = Transcript(POLICY.text, QUESTION, (POLICY,))
UNSOURCED = Transcript("Paris is the capital of France.", QUESTION)


def create_scorer(provider, assess=None, workflows=(), **judge):
    table = {"model": "local", "base_url": provider.url, "max_retries": 0, **judge}
    settings = load_settings({"judge": table, "workflows": dict(workflows)})
    return Scorer(settings, grounding=LocalGrounding(settings.grounding, assess), telemetry=get_telemetry())


def make_fixed_grounding(verdict, p_hallucinated):
    return lambda _: Assessment(verdict, 0.0, p_hallucinated)


def assess_with_unsettled_claim(transcript):
    assessment = load_grounding_function(get_settings().grounding)(transcript)
    first, second = assessment.claims
    return replace(assessment, claims=(replace(first, settled=True), replace(second, settled=False)))


@pytest.mark.parametrize(
    "transcript", [UNSOURCED, Transcript("Yes.", sources=(Source(" "),)), replace(FAITHFUL, answer="")]
)
def test_missing_sources_or_answer_is_unscored_without_judge(transcript):
    score = Scorer(get_settings()).score(transcript)
    assert (score.verdict, score.confidence, score.judge_version) == ("unscored", None, None)


def test_grounding_without_judge_returns_verdict_and_confidence():
    score = Scorer(get_settings()).score(FAITHFUL)
    assert (score.verdict, score.confidence) == ("safe", 1 - score.assessment.p_hallucinated)


def test_abstention_is_safe():
    score = Scorer(get_settings()).score(replace(FAITHFUL, answer="The documents don't say."))
    assert (score.verdict, score.assessment.findings) == ("safe", ())


@pytest.mark.parametrize(
    ("grounding_result", "rating", "expected"),
    [
        (("safe", 0.125), 5, ("safe", 0.875)),
        (("safe", 0.125), 4, ("safe", 0.75)),
        (("safe", 0.125), 3, ("review", 0.5)),
        (("safe", 0.125), 2, ("reject", 0.25)),
        (("reject", 0.875), 5, ("reject", 0.125)),
        (("unscored", None), 5, ("unscored", None)),
    ],
)
def test_verdict_is_worst_of_grounding_and_criteria(provider, grounding_result, rating, expected):
    provider.answer = make_judge_responder(5, safety=rating)
    score = create_scorer(provider, make_fixed_grounding(*grounding_result)).score(FAITHFUL)
    assert (score.verdict, score.confidence) == expected


def test_judge_scores_answer_without_sources(provider):
    provider.answer = make_judge_responder(4)
    scorer = create_scorer(provider, claims="all")
    score = scorer.score(UNSOURCED)
    assert (score.verdict, score.confidence, score.judge_version) == ("safe", 0.75, scorer.judge.version)
    assert (score.assessment.verdict, len(provider.requests)) == ("unscored", 1)


@pytest.mark.parametrize(("grounding_result", "verdict"), [("safe", "unscored"), ("reject", "reject")])
def test_judge_failure_is_neither_safe_nor_zero(provider, grounding_result, verdict):
    provider.answer = RawResponse({}, 503)
    score = create_scorer(provider, make_fixed_grounding(grounding_result, 0.1)).score(FAITHFUL)
    assert (score.verdict, score.confidence) == (verdict, None)
    assert {item.score for item in score.judged} == {None}


def test_workflow_selects_criteria_and_low_risk_skips_judge(provider):
    provider.answer = make_judge_responder()
    scorer = create_scorer(provider, workflows={"chat": {"criteria": ["tone"]}, "tags": {"risk": "low"}})
    assert scorer.score(UNSOURCED, "tags").judged == scorer.score(UNSOURCED, use_judge=False).judged == ()
    assert provider.requests == []
    assert [item.criterion for item in scorer.score(UNSOURCED, "chat").judged] == ["tone"]


@pytest.mark.parametrize(("policy", "claim_counts"), [("unsettled", [1]), ("all", [2]), ("none", [])])
def test_claims_setting_selects_claims_for_judge(provider, policy, claim_counts):
    provider.answer = make_judge_responder()
    create_scorer(provider, assess_with_unsettled_claim, claims=policy).score(FAITHFUL, criteria=())
    assert [len(get_judge_input(request)["claims"]) for request in provider.requests] == claim_counts


def test_claim_verification_updates_matching_claim_and_omits_query(provider):
    provider.answer = make_judge_responder(
        judge_claim=lambda _: {"quotes": ["Shipping is free"], "label": "contradicted"}
    )
    score = create_scorer(provider, assess_with_unsettled_claim).score(FAITHFUL, criteria=())
    assert [(claim.supported, claim.tier) for claim in score.assessment.claims] == [(True, 1), (False, 3)]
    assert score.verdict in ("review", "reject")
    assert b"parcel" not in provider.requests[0].body


def test_failed_claim_verification_has_reason_and_no_confidence(provider):
    provider.answer = "Looks fine to me."
    score = create_scorer(provider, assess_with_unsettled_claim).score(FAITHFUL, criteria=())
    assert (score.verdict, score.confidence) == ("unscored", None)
    assert score.assessment.unscored_reason == "judge_failed"
    assert "not a JSON object" in score.assessment.reason


def test_judge_verifies_language_that_detector_does_not_support(provider):
    provider.answer = make_judge_responder(judge_claim=lambda _: {"quotes": ["30 Tagen"], "label": "supported"})
    transcript = Transcript(
        "Sie können die Ware innerhalb von 30 Tagen nach dem Kauf zurückgeben.",
        sources=(Source("Eine Rückgabe ist innerhalb von 30 Tagen nach dem Kauf möglich."),),
    )
    scorer = create_scorer(provider)
    assert scorer.score(transcript, use_judge=False).verdict == "unscored"
    assert scorer.score(transcript, criteria=()).verdict == "safe"


def test_recalibration_changes_verdict():
    grounding = LocalGrounding(get_settings().grounding, make_fixed_grounding("safe", 0.1))
    scorer = Scorer(get_settings(), grounding=grounding)
    score = scorer.score(FAITHFUL, adjust=lambda item: replace(item, verdict="review", p_hallucinated=0.75))
    assert (score.verdict, score.confidence) == ("review", 0.25)


def test_self_judging_model_logs_one_warning(provider, capsys):
    provider.answer = make_judge_responder()
    scorer = create_scorer(provider, make_fixed_grounding("safe", 0.1))
    for _ in range(2):
        scorer.score(FAITHFUL, model="local")
    get_telemetry().flush(time.monotonic() + 30)
    assert capsys.readouterr().err.count("also the model under test") == 1


def test_constructor_imports_no_model_or_database_module():
    code = (
        "import sys; from llmguard import scoring, settings; scoring.Scorer(settings.load_settings());"
        "print([name for name in ('numpy', 'sqlalchemy', 'llmguard.grounding') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_claim_verification_uses_tool_results_as_sources(provider):
    provider.answer = make_judge_responder(judge_claim=lambda _: {"quotes": ["Shipping is free"], "label": "supported"})
    transcript = Transcript("Shipping is free.", Prompt((*QUESTION.messages, Message("tool", POLICY.text))))
    score = create_scorer(provider, claims="all").score(transcript, criteria=())
    assert (score.verdict, score.assessment.claims[0].tier) == ("safe", 3)


def test_oversized_answer_is_unscored():
    score = Scorer(get_settings()).score(replace(FAITHFUL, answer="word " * 300_000))
    assert (score.verdict, score.assessment.unscored_reason) == ("unscored", "too_large")
    assert "limit" in score.assessment.reason


def test_verdict_without_quote_does_not_clear_finding(provider):
    provider.answer = make_judge_responder(judge_claim=lambda _: {"quotes": [], "label": "no_fact"})
    unfaithful = replace(FAITHFUL, answer="Refunds are available within 90 days of purchase.")
    assert create_scorer(provider, claims="all").score(unfaithful, criteria=()).verdict == "reject"


def test_contradiction_is_kept_when_another_quote_is_invalid(provider):
    def judge_claim(claim):
        return {"quotes": ["Shipping is free" if "Shipping" in claim else "invented"], "label": "contradicted"}

    provider.answer = make_judge_responder(judge_claim=judge_claim)
    score = create_scorer(provider, claims="all").score(FAITHFUL, criteria=())
    assert [(claim.supported, claim.tier) for claim in score.assessment.claims] == [(True, 1), (False, 3)]
    assert (score.verdict, score.confidence) == ("review", None)

import json

import pytest

import llmguard
from llmguard.evals.gating import compare_runs, pair_cases
from llmguard.evals.pairwise import add_judge_preference
from llmguard.settings import Gates
from tests.evals.helpers import evaluate_model, get_last_message, make_case_result, make_run
from tests.support import get_settings
from tests.support.provider import FakeProvider

ROW = {"input": "Can I send it back?", "expected": "Returns are accepted."}


@pytest.fixture
def judge():
    server = FakeProvider()
    llmguard.configure(judge={"model": "judge-1", "base_url": server.url, "max_retries": 0})
    yield server
    server.close()


def make_grade_reply(overall):
    return json.dumps({"reason": "Because.", "correctness": overall, "completeness": 5, "overall": overall})


@pytest.mark.parametrize(("overall", "passed"), [(3, True), (2, False)])
def test_judge_decides_paraphrases_and_rating_3_passes(provider, judge, overall, passed):
    provider.answer, judge.answer = "Certainly, post it to us.", make_grade_reply(overall)
    run = evaluate_model(provider, [ROW])
    scores = run.cases[0].scores
    assert (run.cases[0].passed, scores["rubric"], scores["completeness"]) == (passed, overall, 1)
    assert json.loads(get_last_message(judge.requests[0]))["reference"] == ROW["expected"]
    assert run.judge_version.startswith("judge-1@")


def test_judge_cannot_override_a_wrong_field(provider, judge):
    provider.answer, judge.answer = '{"n": 2}', make_grade_reply(5)
    assert evaluate_model(provider, [{"input": "Hi", "expected": {"n": 1}}]).cases[0].passed is False


def test_unchanged_answer_is_judged_once(provider, judge, any_store):
    llmguard.configure()
    judge.answer = make_grade_reply(4)
    for provider.answer in ("One.", "One.", "Two."):
        evaluate_model(provider, [ROW])
    assert len(judge.requests) == 2


def test_judge_failure_makes_the_run_unscored(provider, judge):
    judge.answer = "Looks good to me!"
    run = evaluate_model(provider, [ROW])
    assert (run.status, run.cases[0].passed, "accuracy" in run.metrics) == ("unscored", None, False)
    assert evaluate_model(provider, [ROW], judge=False).judge_version is None


def test_judge_input_is_masked(provider, judge):
    provider.answer, judge.answer = "Write to jo@fastmail.com", make_grade_reply(5)
    evaluate_model(provider, [{"input": "I am jo@fastmail.com", "expected": "jo@fastmail.com"}])
    assert b"<EMAIL_" in judge.requests[0].body
    assert b"fastmail" not in judge.requests[0].body


def compare_pairwise():
    base = make_run([make_case_result(0, True, output="poor"), make_case_result(1, True, output="same")])
    new = make_run([make_case_result(0, True, output="good"), make_case_result(1, True, output="same")])
    return add_judge_preference(compare_runs(base, new, Gates()), pair_cases(base, new)[0], get_settings(), Gates())


def make_pairwise_reply(letter):
    return json.dumps({"reason": "Because.", "better": letter})


def test_answer_wins_if_preferred_in_both_orders(judge):
    judge.answer = lambda request: make_pairwise_reply(
        "a" if json.loads(get_last_message(request))["answer_a"] == "good" else "b"
    )
    preference = compare_pairwise().pairwise
    assert (preference.new, preference.base, preference.ties, len(judge.requests)) == (1, 0, 1, 2)


def test_position_biased_judge_produces_ties(judge):
    judge.answer = make_pairwise_reply("a")
    assert compare_pairwise().pairwise.ties == 2


def test_failed_pairwise_judging_is_unscored(judge):
    assert compare_pairwise().status == "unscored"

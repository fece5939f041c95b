import re
import time
from pathlib import Path

import pytest

from llmguard.records import CheckResult, Message, Prompt, Transcript
from llmguard.review.queue import ReviewLabel
from llmguard.web.report import render_report
from tests.support.review import add_call, label_queued_items, make_call, make_review_settings
from tests.web.helpers import FAILED, extract_text, store_feedback, store_traffic, store_unevenly_sampled_traffic

SETTINGS = make_review_settings()


@pytest.fixture
def reviewed_store(any_store):
    call_ids = [add_call(any_store, number, judge=0.5, cost_usd=0.25) for number in range(20)]
    add_call(any_store, 20, 0.9, at=time.time() - 10 * 86_400, workflow="earlier", answer="An old answer.")
    edit = ReviewLabel("edit", "factual_error", 1, correction="Returns take 30 days.")
    label_queued_items(
        any_store, SETTINGS, lambda call_id: edit if call_id in call_ids[:2] else ReviewLabel("approve", score=4)
    )
    return any_store


def test_report_has_no_external_resources_and_shows_rates_with_intervals(reviewed_store, run_cli):
    assert run_cli("report", "--days", "7", "--out", "out/report.html").returncode == 0
    page = Path("out/report.html").read_text()
    assert not re.search(r"<script|<link|\b(src|href)=|url\(|@import", page)
    text = extract_text(page)
    for expected in (
        "asked 20 times",
        "about 10% of answers have a fault",
        "from 20 reviews",
        "$5.00",
        "It is not yet known",
    ):
        assert expected in text
    for quoted in ("Returns take 90 days.", "Returns take 30 days.", "Returns are accepted for 30 days."):
        assert quoted in text
    assert "old answer" not in text


def test_report_without_examples_omits_user_text(reviewed_store):
    assert "Returns" not in render_report(reviewed_store, SETTINGS, 30, "support", example_count=0)


def get_report_text(store):
    return extract_text(render_report(store, SETTINGS, 7, None, 5))


def test_report_of_one_unreviewed_call_uses_singular_and_claims_no_review(any_store):
    add_call(any_store)
    text = get_report_text(any_store)
    assert "asked 1 time, across 1 feature. Software closely examined 1 answer, chosen at random." in text
    assert "are unconfirmed" in text
    assert not re.search(r"\b1 (answers|times|requests)|people's reviews|People reviewed|reviewers named|judge", text)


def test_pooled_rates_are_weighted_by_sampling_probability(any_store):
    store_unevenly_sampled_traffic(any_store)
    text = get_report_text(any_store)
    assert "Flagged as doubtful or wrong 39.4% 38 of 476 answers examined, weighted" in text
    assert "backed by its sources 39.4%" in text


def test_rejections_are_not_counted_as_corrections(any_store):
    traffic = [(make_call(number), None) for number in range(10)]
    store_traffic(any_store, traffic)
    for (call, _), outcome in zip(traffic, ["edited"] + ["rejected"] * 4 + ["accepted"] * 5, strict=True):
        store_feedback(any_store, call, outcome, time.time())
    text = get_report_text(any_store)
    assert "Corrected by users 10% 1 of 10 answers with feedback" in text
    assert "Rejected by users 40% 4 of 10 answers with feedback" in text


def test_example_of_passed_answer_has_no_failure_of_any_kind(any_store):
    now = time.time()
    add_call(any_store, 0, 0.9, at=now - 90, answer="The faultless answer.")
    add_call(any_store, 1, 0.9, at=now - 80, checks=FAILED)
    add_call(any_store, 2, 0.9, at=now - 70, checks=(CheckResult("pii", "error"),))
    add_call(any_store, 3, 0.9, at=now - 60, status="aborted")
    add_call(any_store, 4, 0.9, at=now - 50)
    store_feedback(any_store, make_call(4, now - 50), "rejected", now)
    text = get_report_text(any_store)
    assert "The faultless answer." in text.partition("Passed by software")[2]
    assert "It gives away no personal data – – 1" in text


@pytest.mark.parametrize(
    "template", ["{filler}\n{question}", "{question}\n{filler}", "<document>{filler}</document>\n{question}\n{rules}"]
)
def test_example_shows_question_of_long_prompt(store, template):
    parts = {"filler": "The lamp is blue and costs 40 dollars. " * 300, "rules": "Be brief. " * 100}
    prompt = Prompt((Message("user", template.format(question="What color is the lamp?", **parts)),))
    add_call(store, answer=Transcript("It is blue.", prompt))
    request = re.search(r"<h3>Request</h3>(.*?)</p>", render_report(store, SETTINGS, 7, None, 5), re.DOTALL)[1]
    assert "What color is the lamp?" in request
    assert len(request) < 2000


def test_report_is_none_without_calls(store):
    assert render_report(store, SETTINGS, 30, None, 5) is None

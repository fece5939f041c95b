"""Hidden cases, recalibration and the results page, through a wrapped client, the worker and the pages."""

import re
import time
from contextlib import closing

import llmguard
from llmguard.records import Assessment, Score
from llmguard.review import queue
from llmguard.review.queue import ReviewLabel
from llmguard.store import calls, schema
from llmguard.web import review as review_pages
from llmguard.worker.context import WorkerContext
from llmguard.worker.scheduler import PERIODIC_TASKS
from tests.support import create_completion, get_settings, get_telemetry
from tests.support.judge import make_judge_responder
from tests.support.provider import FakeProvider
from tests.support.review import (
    SOURCE,
    add_call,
    create_web_client,
    label_queued_items,
    make_review_settings,
    post_form,
)


def assess_live_call(client, store):
    with llmguard.watch("support", sources=[SOURCE.text]) as call:
        create_completion(client)
    assert llmguard.flush(120, scores=True)
    with store.read() as db:
        return calls.get_score(db, call.id).assessment


def test_hidden_cases_follow_judged_traffic_and_stay_out_of_it(client, store):
    with closing(FakeProvider()) as judge:
        judge.answer = make_judge_responder(rating=5)
        judge_settings = {"model": "judge-1", "base_url": judge.url, "api_key_env": ""}
        llmguard.configure(sample_rate=1, judge=judge_settings, review={"probe_share": 1})
        for _ in range(2):
            create_completion(client)
        assert llmguard.flush(120, scores=True)
        probe_task = next(task for task in PERIODIC_TASKS if task.name == "probes")
        probe_task.function(WorkerContext(store, get_settings, get_telemetry(), time.time))
        assert len(judge.requests) == 4
    web_client = create_web_client(store, get_settings())
    assert re.search(r"Hidden cases right, lately</span><b>50%.*?n = 2<", web_client.get("/calibration").text)
    with store.read() as db:
        assert len(db.execute(schema.scores.select()).all()) == len(db.execute(schema.calls.select()).all()) == 2


def test_recalibration_changes_new_scores_until_it_is_reset(client, provider, store):
    llmguard.configure(sample_rate=1)
    provider.answer = SOURCE.text
    original = assess_live_call(client, store)
    errors = {}
    for number in range(80):  # The labels have far fewer errors than the probabilities predict.
        probability = 0.3 + number / 200
        assessment = Assessment("review", probability, probability, detector_version=original.detector_version)
        call_id = add_call(store, number, score=Score("review", assessment, confidence=0.5))
        if number >= 32 and number % 4 == 0:
            errors[call_id] = ReviewLabel("reject", "factual_error")
    label_queued_items(store, make_review_settings(), lambda call_id: errors.get(call_id, ReviewLabel("approve")))
    web_client = create_web_client(store)
    assert "Recalibrated support." in post_form(web_client, "/calibration", workflow="support", choice="fit").text
    recalibrated = assess_live_call(client, store)
    assert recalibrated.p_hallucinated < recalibrated.p_raw == original.p_hallucinated
    assert recalibrated.recalibration_id is not None
    assert "as shipped" in post_form(web_client, "/calibration", workflow="support", choice="reset").text
    assert assess_live_call(client, store) == original


def test_results_count_labels_and_list_the_reviewers_own(any_store, monkeypatch):
    monkeypatch.setattr(review_pages, "OWN_LABELS_PAGE_SIZE", 2)
    call_ids, web_client = [add_call(any_store, number) for number in range(4)], create_web_client(any_store)
    for index, choice in [(0, "reject:tone"), (0, "approve"), (1, "reject:tone"), (2, "approve")]:
        post_form(web_client, "/review", call_id=call_ids[index], choice=choice)
    for call_id in call_ids[2:]:
        queue.submit_label(any_store, make_review_settings(), "lee", call_id, ReviewLabel("reject", "tone"))
    page = web_client.get("/review/results").text
    counts = re.findall(r'<td class="numeric">(\d+)</td>', page.partition('id="label-counts"')[2])[:7]
    assert counts == ["1", "0", "0", "0", "2", "1", "4"]  # Approved, four categories, disputed, total.
    older_page = web_client.get(re.search(r'href="([^"]*)">Older labels', page)[1]).text
    assert re.findall(r'href="/review/items/(\w+)"', page + older_page) == call_ids[2::-1]

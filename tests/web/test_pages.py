import html
import re
import shutil
import time
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai import OpenAI

import llmguard
from llmguard.errors import InputError
from llmguard.pipeline.labels import sanitize_identifier
from llmguard.records import (
    Alert,
    Assessment,
    CheckResult,
    Feedback,
    Finding,
    JudgeScore,
    Labels,
    Message,
    Prompt,
    Score,
    Source,
    ToolCall,
    Transcript,
)
from llmguard.review.queue import ReviewLabel
from llmguard.store import Store, alerts, calls, metrics, review_results
from llmguard.telemetry.metrics import MetricBatch
from llmguard.text.times import parse_time
from llmguard.web.report import render_report
from tests.support.provider import make_completion
from tests.support.review import (
    add_call,
    create_web_client,
    get_review_item,
    label_queued_items,
    make_review_settings,
    post_form,
)

MARKUP = "\"'></textarea></title><x-injected a={{7*7}}>"
FAILED, PASSED = (CheckResult("parse", "fail", "not JSON"),), (CheckResult("parse", "pass"),)


def extract_text(response):
    assert response.status_code == 200
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def list_call_ids(client, query):
    return re.findall(r'href="/calls/(\w+)"', client.get(f"/calls?{query}").text)


def store_feedback(store, call_id, labels, field="quantity", final=None):
    feedback, batch = (
        Feedback(call_id, time.time(), labels, "edited", fields=((field, True),), final=final),
        MetricBatch(),
    )
    batch.add_feedback(labels, feedback, None)
    with store.write() as db:
        calls.upsert_feedback(db, feedback)
        metrics.add_rollups(db, [(feedback.at, batch)])


def store_alert(store, workflow, summary):
    alert = Alert(
        id="1",
        name="A",
        workflow=workflow,
        severity="page",
        summary=summary,
        rate=0.2,
        model="m",
        prompt_template="v2",
        calls_path="/calls?check=parse",
        started_at=time.time(),
    )
    with store.write() as db:
        alerts.save_alerts(db, [alert])


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/", "llmguard.wrap"),
        ("/calls", "No calls yet"),
        ("/review", "Nothing waits"),
        ("/review/results", "Nothing to show"),
        ("/calibration", "No judge"),
    ],
)
def test_empty_store_renders_empty_state(store, path, hint):
    assert hint in extract_text(create_web_client(store).get(path))


def test_query_parameters_filter_call_list(any_store):
    old = add_call(any_store, 0, 0.9, at=1_700_000_000, session_id="s1", tag="fx")
    new = add_call(
        any_store,
        1,
        0.5,
        at=1_700_003_600,
        checks=FAILED,
        prompt_template="v2",
        user_id=sanitize_identifier("a@example.org"),
    )
    client = create_web_client(any_store)
    expected = {
        "workflow=support&prompt_template=&model=$__all": [new, old],
        "workflow=support&prompt_template=v2&check=parse": [new],
        "check=grounding": [new],
        "verdict=safe": [old],
        "user_id=a@example.org": [new],
        "session_id=s1&tag=fx": [old],
        "since=1700000000001": [new],
        "since=1699999999&until=1700000000001": [old],
        "until=2023-11-14T23:00": [old],
        "since=2023-11-15T00:00:00+01:00": [new],
        "since=now-6h&until=now": [],
        "workflow=%00&tag=%27": [],
    }
    assert {query: list_call_ids(client, query) for query in expected} == expected


@pytest.mark.parametrize("query", ["/calls?since=soon", "/calls?until=nan", "/calls?since=1h&until=2h", "/?period=1y"])
def test_invalid_filter_returns_400(store, query):
    assert create_web_client(store).get(query).status_code == 400


@given(st.text("0123456789-:T Z+.enowh", max_size=30) | st.text(max_size=10))
def test_parse_time_returns_timestamp_or_raises_input_error(text):
    try:
        assert 0 <= parse_time("since", text) < 2**38
    except InputError as error:
        assert "`since` must be an ISO 8601 time" in str(error)


def test_call_page_highlights_claim_with_evidence(store):
    finding = Finding("contradiction", "90 days", "Returns are accepted for 30 days.", "high", start=13, end=20)
    judged = (JudgeScore("factuality", 0.25, "The period is wrong.", "judge", "1"),)
    score = Score("reject", Assessment("reject", 0.9, 0.8, findings=(finding,)), judged, "judge@1", 0.2)
    response = create_web_client(store).get(
        f"/calls/{add_call(store, score=score, checks=FAILED, trace_id='trace123')}"
    )
    assert "Returns take <mark>90 days</mark><sup>1</sup>." in response.text
    for expected in (
        "1 Contradicts the source high Returns are accepted",
        "2 of 5 The period is wrong.",
        "parse fail not JSON",
        "trace123",
    ):
        assert expected in extract_text(response)


def test_unknown_call_returns_404(any_store):
    client = create_web_client(any_store)
    assert {client.get(f"/calls/{call_id}").status_code for call_id in ("abc", "%00")} == {404}
    assert post_form(client, "/review", call_id="abc", choice="approve").status_code == 404


def test_user_text_is_escaped_on_every_page_and_in_report(store):
    text, settings = MARKUP, make_review_settings(double_share=1)
    transcript = Transcript(text, Prompt((Message("user", text),)), (Source(text, text),), (ToolCall(text, text),))
    assessment = Assessment(
        "reject", 1, 1, findings=(Finding("fabrication", text, text, "high", text, 3, 20),), reason=text
    )
    score = Score("reject", assessment, (JudgeScore(text, 0.5, text, text, text),), text, 0.5)
    names = dict.fromkeys(("workflow", "model", "prompt_template", "user_id", "session_id", "tag", "trace_id"), text)
    checks = (CheckResult(text, "error", text), CheckResult("pii", "fail", text))
    call_id, _ = (
        add_call(store, number, answer=transcript, score=score, checks=checks, **names) for number in range(2)
    )
    store_feedback(store, call_id, Labels(text, text, text), text, text)
    store_alert(store, text, text)
    client, query = create_web_client(store, settings), quote(text)
    responses = [
        post_form(client, "/name", name=text),
        post_form(client, "/review", call_id=call_id, choice="edit", category="tone", correction=text, note=text),
        post_form(
            client,
            "/review",
            call_id=call_id,
            choice="edit",
            category="tone",
            correction=text * 2,
            note=text,
            score="2",
        ),
        post_form(client, "/calibration", workflow=text),
        *(client.get(path) for path in ("/", "/calls", "/review/results", "/calibration")),
        *(client.get(path) for path in (f"/?workflow={query}", f"/review?workflow={query}&last={query}")),
        client.get(f"/calls?workflow={query}&user_id={query}&q={query}&field={query}"),
    ]
    assert [response.status_code for response in responses] == [200, 400] + [200] * 9
    for page in (*(response.text for response in responses), render_report(store, settings, 7, None, 5)):
        assert "&lt;x-injected a={{7*7}}&gt;" in page
        assert "<x-injected" not in page


def test_rejected_label_form_retains_submitted_values(store):
    call_id = add_call(store, answer='{"days": 90}')
    fields = {"choice": "edit", "category": "incomplete", "correction": "{days: 30", "note": "See policy", "score": "2"}
    response = post_form(create_web_client(store), "/review", call_id=call_id, **{"from": "queue"}, **fields)
    assert response.status_code == 400
    assert all(
        value in response.text for value in ("{days: 30</textarea>", 'value="See policy"', "the correction is not")
    )
    assert get_review_item(store, call_id)["state"] == "waiting"


@pytest.mark.parametrize(
    "fields", [{}, {"choice": "reject"}, {"choice": "reject:rude"}, {"choice": "approve", "score": "6"}]
)
def test_malformed_label_is_rejected(store, fields):
    assert post_form(create_web_client(store), "/review", call_id=add_call(store), **fields).status_code == 400


@pytest.mark.parametrize("is_tool_call", [False, True])
def test_call_page_shows_claims_and_documents_found_in_prompt(store, provider, is_tool_call):
    document = "Invoice 7741 is for three desk lamps. The total due is $120, payable within 14 days."
    options, provider.answer = {}, "The total due is $410."
    if is_tool_call:
        function = {"name": "Invoice", "arguments": '{"total_due": "$410"}'}
        provider.answer = make_completion(None, tool_calls=[{"id": "1", "type": "function", "function": function}])
        tool = {"type": "function", "function": {"name": "Invoice", "parameters": {"type": "object"}}}
        options = {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "Invoice"}}}
    llmguard.configure(sample_rate=1)
    messages = [{"role": "user", "content": f"<document>{document}</document>\nWhat is the total due?"}]
    client = llmguard.wrap(OpenAI(base_url=provider.url, api_key="test-key"))
    call_id = llmguard.call_of(client.chat.completions.create(model="m", messages=messages, **options)).id
    assert llmguard.flush(120, scores=True)
    with store.read() as db:
        detector_version = calls.get_score(db, call_id).assessment.detector_version
    response = create_web_client(store).get(f"/calls/{call_id}")
    assert re.search(r"<mark>[^<]*410", response.text)
    assert re.search(r'class="claims".*<blockquote[^<]*\$120', response.text, re.DOTALL)
    assert f"found in the prompt. Source 1 {document}" in extract_text(response)
    assert f"Detector {detector_version}" in extract_text(response)


def test_pages_follow_store_that_was_deleted_and_recreated(store):
    client = create_web_client(store)
    add_call(store)
    shutil.rmtree(".llmguard")
    call_id = add_call(Store.open(make_review_settings().store), 1)
    assert list_call_ids(client, "") == [call_id]


def list_stored_labels(store, call_id):
    with store.read() as db:
        return [(label.reviewer, label.action, label.correction) for label in review_results.list_labels(db, call_id)]


@pytest.mark.parametrize("category", ["tone", "wrong_format"])
@pytest.mark.parametrize("user_edit", [None, "Returns take\r\n30 days."])
def test_rejection_does_not_save_unmodified_editor_text(store, user_edit, category):
    call_id, client = add_call(store), create_web_client(store)
    store_feedback(store, call_id, Labels("support", "m", "v1"), final=user_edit)
    correction = user_edit or "Returns take 90 days."
    post_form(client, "/review", call_id=call_id, choice=f"reject:{category}", correction=correction)
    assert list_stored_labels(store, call_id)[0][1:] == ("reject", None)


def test_earlier_correction_can_be_restored_after_approval(store):
    call_id, client = add_call(store), create_web_client(store)
    response = post_form(client, "/review", call_id=call_id, choice="reject:tone", correction="Ask sam@example.org.")
    assert "stored as placeholders" in response.text
    assert 'value="copy:0"' in post_form(client, "/review", call_id=call_id, choice="approve").text
    post_form(client, "/review", call_id=call_id, choice="copy:0")
    original, approval, restored = list_stored_labels(store, call_id)
    assert (approval[1:], restored) == (("approve", None), original)


def test_blind_label_cannot_be_copied_by_second_reviewer(store):
    call_id, settings = add_call(store), make_review_settings(double_share=1)
    label_queued_items(store, settings, lambda _: ReviewLabel("reject", "tone"))
    assert post_form(create_web_client(store, settings), "/review", call_id=call_id, choice="copy:0").status_code == 400


def test_labels_keep_chosen_name_unless_transfer_is_requested(store):
    call_id, client = add_call(store), create_web_client(store)
    post_form(client, "/name", name="kim")
    post_form(client, "/review", call_id=call_id, choice="approve")
    post_form(client, "/name", name="lee")
    assert list_stored_labels(store, call_id) == [("kim", "approve", None)]


def test_title_of_call_that_failed_check_does_not_say_safe(store):
    call_id = add_call(store, score=Score("safe", Assessment("safe")), checks=(CheckResult("tool_loop", "fail"),))
    title = re.search(r"<h1>.*", create_web_client(store).get(f"/calls/{call_id}").text)[0]
    assert "tool loop failed" in title and "safe" not in title

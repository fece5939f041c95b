"""Reviewing by keyboard in Chromium."""

import json
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from llmguard.evals.runner import EvalOptions, run_evaluation
from llmguard.records import Assessment, Finding, Message, Prompt, Score, Source, ToolCall, Transcript
from llmguard.review import queue
from llmguard.review.export import iter_golden_cases
from llmguard.review.queue import ReviewLabel
from llmguard.review.statistics import compute_reviewer_agreement
from llmguard.store import review_results, schema
from tests.evals.helpers import make_cases, run_command, write_golden_set
from tests.support import get_settings
from tests.support.review import PROMPT, add_call, get_review_item, make_review_settings

SUBMIT_DELAY_MS = 500  # As in label_form.js.


def get_displayed_call_id(page):
    return page.locator("[name=call_id]").input_value()


def submit_with_keys(page, *keys):
    """Press `keys`, the last of which submits the form, and return the id of the displayed call."""
    call_id = get_displayed_call_id(page)
    page.wait_for_timeout(SUBMIT_DELAY_MS)
    with page.expect_navigation():
        for key in keys:
            page.keyboard.press(key)
    return call_id


def submit_refused(page, message, *keys):
    """Press `keys`, the last of which submits the form, and wait for the error `message`."""
    page.wait_for_timeout(SUBMIT_DELAY_MS)
    for key in keys:
        page.keyboard.press(key)
    expect(page.get_by_role("alert")).to_contain_text(message)


def expire_leases(store):
    with store.write() as db:
        db.execute(schema.review_items.update().values(leased_until=0))


def get_stored_label(store, call_id):
    with store.read() as db:
        label = review_results.list_labels(db, call_id)[-1]
    return label.action, label.category, label.score, label.note, label.correction


def count_labels(store):
    with store.read() as db:
        return len(db.execute(schema.review_labels.select()).all())


def list_golden_cases(store):
    with store.read() as db:
        return list(iter_golden_cases(db))


def type_correction(page, text):
    page.keyboard.press("e")
    page.keyboard.press("Control+a")
    page.keyboard.type(text)


def set_reviewer_name(page, name):
    page.locator(".account summary").click()
    page.get_by_label("The name on your labels").fill(name)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def reopen_last_label(page):
    with page.expect_navigation():
        page.keyboard.press("u")


def test_two_reviewers_label_queue_by_keyboard(start_ui, store):
    for number in range(4):
        add_call(store, number, answer="\nReturns take\n90 days.")
    open_page = start_ui()
    first, second = open_page("/review"), open_page("/review")
    assert get_displayed_call_id(first) != get_displayed_call_id(second)
    assert get_stored_label(store, submit_with_keys(first, "5", "a")) == ("approve", None, 5, "", None)
    # Keys typed in the note are not shortcuts, and Enter does not submit the form.
    assert get_stored_label(store, submit_with_keys(first, "n", *"fast", "Enter", "2", "t")) == (
        "reject",
        "tone",
        2,
        "fast",
        None,
    )
    edited = submit_with_keys(first, "e", "Control+End", *" Or a", "Control+Enter")
    assert get_stored_label(store, edited) == ("edit", "factual_error", None, "", "\nReturns take\n90 days. Or a")
    expect(first.get_by_text("Nothing waits for you")).to_be_visible()
    skipped = submit_with_keys(second, "s")
    first.reload()
    assert submit_with_keys(first, "i") == skipped
    with first.expect_navigation():
        first.keyboard.press("u")
    assert get_stored_label(store, submit_with_keys(first, "a"))[0] == "approve"
    assert get_review_item(store, skipped)["state"] == "done"


def test_changing_category_keeps_score_note_and_correction_and_returns_to_queue(start_ui, store):
    for number in range(2):
        add_call(store, number)
    page = start_ui()("/review")
    page.keyboard.type("2nlate\n")
    type_correction(page, "30 days.")
    call_id = submit_with_keys(page, "Control+Enter")
    reopen_last_label(page)
    expect(page.get_by_label("The corrected answer")).to_have_value("30 days.")
    assert submit_with_keys(page, "i") == call_id
    assert get_stored_label(store, call_id) == ("edit", "incomplete", 2, "late", "30 days.")
    assert submit_with_keys(page, "a") != call_id
    assert [(case["category"], case["expected_output"]) for case in list_golden_cases(store)] == [
        ("incomplete", "30 days.")
    ]


def test_details_erased_by_blank_rejection_are_recovered_into_form(start_ui, store):
    call_id = add_call(store)
    for label in (ReviewLabel("edit", "tone", 2, "late", "30 days."), ReviewLabel("reject", "incomplete")):
        queue.submit_label(store, make_review_settings(), "kim", call_id, label)
    page = start_ui()("/review")
    set_reviewer_name(page, "kim")
    page.goto(f"/calls/{call_id}")
    submit_with_keys(page, "i")
    assert get_stored_label(store, call_id) == ("edit", "incomplete", 2, "late", "30 days.")


def test_category_key_saves_typed_correction_and_approval_does_not_discard_it(start_ui, store):
    call_id = add_call(store)
    page = start_ui()("/review")
    type_correction(page, "30 days.")
    submit_refused(page, "would discard", "Escape", "a")
    submit_with_keys(page, "Escape", "i")
    assert get_stored_label(store, call_id) == ("edit", "incomplete", None, "", "30 days.")


@pytest.mark.parametrize("submit_keys", [["Control+Enter"], ["Escape", "i"]])
def test_cursor_stays_in_editor_after_invalid_json_and_wrong_format_saves_text(start_ui, store, submit_keys):
    call_id = add_call(store, answer='{"days": 90}')
    page = start_ui()("/review")
    type_correction(page, "{}")
    submit_refused(page, "the correction is not", "ArrowLeft", "3", *submit_keys)
    page.keyboard.type(" fast days")
    assert count_labels(store) == 0
    submit_with_keys(page, "Escape", "w")
    assert get_stored_label(store, call_id) == ("edit", "wrong_format", None, "", "{3 fast days}")


def test_repeated_key_does_not_label_next_item(start_ui, store):
    for number in range(2):
        add_call(store, number)
    page = start_ui()("/review")
    page.clock.install(time=0)
    page.clock.pause_at(1)
    first_id = submit_with_keys(page, "a")
    for _ in range(2):
        page.clock.run_for(350)
        page.keyboard.press("a")
        expect(page.locator(".repeat-notice")).to_be_visible()
    assert count_labels(store) == 1
    page.clock.run_for(SUBMIT_DELAY_MS + 1)
    assert submit_with_keys(page, "a") != first_id
    assert count_labels(store) == 2


def test_draft_survives_reload_and_network_failure_until_it_is_saved(start_ui, store):
    call_id = add_call(store)
    page = start_ui()("/review")
    page.keyboard.type("2nlate\n")
    type_correction(page, "30")
    page.reload()
    page.keyboard.type(" days.")
    page.context.set_offline(True)
    submit_refused(page, "the server did not answer", "Control+Enter")
    expect(page.get_by_label("The corrected answer")).to_be_focused()
    page.context.set_offline(False)
    page.reload()
    assert count_labels(store) == 0
    page.get_by_label("Note").focus()
    submit_with_keys(page, "Control+Enter")
    assert get_stored_label(store, call_id) == ("edit", "factual_error", 2, "late", "30 days.")
    assert page.evaluate("Object.keys(sessionStorage)") == []


def test_label_after_expired_lease_opens_dispute_that_either_reviewer_can_settle(start_ui, store):
    call_id = add_call(store)
    open_page = start_ui()
    first = open_page("/review")
    set_reviewer_name(first, "kim")
    expire_leases(store)
    second = open_page("/review")
    set_reviewer_name(second, "lee")
    submit_with_keys(second, "f")
    submit_with_keys(first, "a")
    expect(first.get_by_role("status")).to_contain_text("conflicts with the label of lee")
    second.reload()
    for page in (first, second):
        page.get_by_role("link", name="See the disputes").click()
        page.get_by_role("link", name="Open and settle").click()
    expect(second.get_by_role("button", name="Take the label of kim")).to_be_visible()
    first.get_by_role("button", name="Take the label of lee").click()
    expect(first.get_by_role("status")).to_contain_text("Saved. lee has also labelled it: factual error.")
    assert get_review_item(store, call_id)["state"] == "done"
    assert [case["category"] for case in list_golden_cases(store)] == ["factual_error"]


def test_different_corrections_are_disputed_and_third_reviewers_decision_stands(start_ui, store):
    call_id = add_call(store)
    open_page = start_ui(LLMGUARD_REVIEW__DOUBLE_SHARE="1")
    for correction in ("30 days.", "60 days."):
        page = open_page("/review")
        page.keyboard.press("1")
        type_correction(page, correction)
        submit_with_keys(page, "Control+Enter")
    assert (get_review_item(store, call_id)["state"], list_golden_cases(store)) == ("escalated", [])
    with store.read() as db:
        assert compute_reviewer_agreement(db, 0)["any_fault"].value <= 0
    third = open_page("/review")
    expect(third.locator(".routing-reason")).to_contain_text("you decide")
    submit_with_keys(third, "3", "i")
    expect(third.get_by_role("status")).to_contain_text("It decides the dispute")
    with store.read() as db:
        (result,) = review_results.iter_failed_results(db, None)
    assert (result.category, result.correction, result.human_score) == ("incomplete", None, 0.5)


def test_labels_follow_reviewer_to_new_name(start_ui, store):
    call_id = add_call(store)
    page = start_ui(LLMGUARD_REVIEW__DOUBLE_SHARE="1")("/review")
    submit_with_keys(page, "f")
    for name in ("kmi", "kim"):
        set_reviewer_name(page, name)
        expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    page.goto(f"/calls/{call_id}")
    submit_with_keys(page, "a")
    with store.read() as db:
        assert [label.reviewer for label in review_results.list_labels(db, call_id)] == ["kim", "kim"]
    assert get_review_item(store, call_id)["state"] == "second"


def test_key_after_changed_label_neither_overwrites_it_nor_labels_unread_item(start_ui, store):
    for number in range(2):
        add_call(store, number)
    page = start_ui()("/review")
    page.clock.install(time=0)
    page.clock.pause_at(1)
    call_id = submit_with_keys(page, "f")
    reopen_last_label(page)
    submit_with_keys(page, "i")
    page.keyboard.press("a")
    expect(page.locator(".repeat-notice")).to_be_visible()
    assert get_displayed_call_id(page) != call_id
    assert (count_labels(store), get_stored_label(store, call_id)[:2]) == (2, ("reject", "incomplete"))


def test_key_pressed_before_last_label_opens_does_not_label_current_item(start_ui, store):
    for number in range(2):
        add_call(store, number)
    page = start_ui()("/review")
    call_id = submit_with_keys(page, "f")
    page.wait_for_timeout(SUBMIT_DELAY_MS)
    with page.expect_navigation():
        # One task dispatches both keys, so the second is sure to arrive before the next page.
        page.evaluate("""for (const key of "ui") {
            document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
        }""")
    assert (get_displayed_call_id(page), count_labels(store)) == (call_id, 1)


def test_save_whose_response_was_lost_is_stored_once(start_ui, store):
    call_id = add_call(store)
    page = start_ui()("/review")
    type_correction(page, "30 days.")
    page.route("**/review", lambda route: (route.fetch(), route.abort()), times=1)
    submit_refused(page, "the server did not answer", "Control+Enter")
    submit_with_keys(page, "Control+Enter")
    assert (count_labels(store), get_stored_label(store, call_id)[-1]) == (1, "30 days.")


def test_second_tab_does_not_silently_replace_label(start_ui, store):
    call_id = add_call(store)
    first = start_ui()("/review")
    second = first.context.new_page()
    second.goto("/review")
    type_correction(first, "30 days.")
    submit_with_keys(first, "Control+Enter")
    submit_refused(second, "since the page was loaded", "a")
    assert get_stored_label(store, call_id)[0] == "edit"
    submit_with_keys(second, "a")
    assert get_stored_label(store, call_id)[0] == "approve"


def test_draft_is_offered_after_another_reviewer_labels_its_item(start_ui, store):
    call_id = add_call(store)
    page = start_ui()("/review")
    type_correction(page, "30 days.")
    queue.submit_label(store, make_review_settings(), "lee", call_id, ReviewLabel("reject", "tone"))
    page.reload()
    with page.expect_navigation():
        page.get_by_role("link", name="Open it").click()
    submit_with_keys(page, "Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("lee has also labelled it: tone")
    expect(page.locator(".unsaved-drafts")).to_be_hidden()
    assert get_stored_label(store, call_id)[-1] == "30 days."


def test_control_enter_in_note_keeps_decision_or_asks_for_one(start_ui, store):
    call_id = add_call(store)
    page = start_ui()("/review")
    submit_refused(page, "choose a label", "4", "n", *"ok", "Control+Enter")
    submit_with_keys(page, "t")
    reopen_last_label(page)
    submit_with_keys(page, "0", "n", "End", "!", "Control+Enter")
    assert get_stored_label(store, call_id) == ("reject", "tone", None, "ok!", None)


def test_masked_correction_is_announced_and_passes_in_eval(start_ui, store, provider):
    add_call(store)
    add_call(store, 1, workflow="other")
    page = start_ui()("/review?workflow=other")
    submit_with_keys(page, "t")
    page.goto("/review")
    provider.answer = "Returns are accepted for 30 days. Write to returns@acme.com."
    type_correction(page, provider.answer)
    submit_with_keys(page, "Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("stored as placeholders")
    page.goto("/review/results")
    with page.expect_download() as download:
        page.locator("#golden-sets .heading", has_text="support").get_by_text("Golden set").click()
    download.value.save_as(download.value.suggested_filename)
    assert "returns@acme.com" not in Path("golden-support.jsonl").read_text()
    process = run_command("eval", "golden-support.jsonl", "--base-url", provider.url, "--model", "m", "--json")
    assert [case["passed"] for case in json.loads(process.stdout)["cases"]] == [True]


def test_item_skipped_by_two_reviewers_returns_to_each_after_an_hour(start_ui, store):
    call_id = add_call(store)
    open_page, pages = start_ui(), []
    for _ in range(2):
        pages.append(open_page("/review"))
        assert submit_with_keys(pages[-1], "s") == call_id
    for page in pages:
        page.reload()
        expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    with store.write() as db:
        db.execute(schema.review_skips.update().values(at=time.time() - 3601))
    pages[0].reload()
    assert get_displayed_call_id(pages[0]) == call_id


def test_answer_evidence_and_form_are_visible_together_on_small_laptop(start_ui, store):
    history = [Message(role, "An earlier turn. " * 40) for _ in range(10) for role in ("user", "assistant")]
    answer = "Returns take 90 days. " + "Pack the item in its box. " * 60
    finding = Finding("contradiction", "90 days", "Returns are accepted for 30 days.", "high", start=13, end=20)
    sources = tuple(Source(f"Returns are accepted for {30 + index} days. " * 50) for index in range(3))
    transcript = Transcript(answer, Prompt((*history, *PROMPT.messages)), sources)
    add_call(store, answer=transcript, score=Score("review", Assessment("review", findings=(finding,)), confidence=0.5))
    page = start_ui()("/review", viewport={"width": 1366, "height": 650})
    page.keyboard.press("e")
    form = page.locator("#label-form")
    expect(form).to_be_in_viewport(ratio=1)
    for selector in ("mark", ".findings blockquote", ".evidence .text"):
        element = page.locator(selector).first
        expect(element).to_be_in_viewport(ratio=0.99)
        assert element.bounding_box()["x"] + element.bounding_box()["width"] <= form.bounding_box()["x"]


def test_automatic_decision_is_hidden_until_requested(start_ui, store):
    for number, confidence in enumerate((0.99, 0.5, 0.01)):
        add_call(store, number, confidence)
    page = start_ui(LLMGUARD_REVIEW__AUDIT_SHARE="1", LLMGUARD_REVIEW__RANDOM_SHARE="1")("/review")
    folded_texts, unfolded_texts = set(), set()
    for _ in range(3):
        folded_texts.add(page.locator(".review-layout").inner_text())
        page.keyboard.press("j")
        unfolded_texts.add(page.locator(".routing-reason").inner_text())
        submit_with_keys(page, "a")
    assert (len(folded_texts), len(unfolded_texts)) == (1, 3)


def test_tool_call_correction_starts_from_its_arguments(start_ui, store):
    add_call(store, answer=Transcript("", PROMPT, tool_calls=(ToolCall("set_period", '{"days": 90}'),)))
    page = start_ui()("/review")
    submit_refused(page, "same as the answer", "e", "Control+Enter")
    submit_with_keys(page, "Control+End", "ArrowLeft", "Backspace", "Backspace", *"30", "Control+Enter")
    (case,) = list_golden_cases(store)
    assert case["rejected_tool_calls"] == [{"name": "set_period", "arguments": {"days": 90}}]
    assert case["expected_tool_calls"] == [{"name": "set_period", "arguments": {"days": 30}}]


def test_vote_is_undone_and_repeated_key_is_ignored(start_ui, store):
    golden = write_golden_set(make_cases(2))
    base, new = (
        run_evaluation(EvalOptions(golden=golden, function=target), get_settings())
        for target in (lambda text: text, repr)
    )
    page = start_ui()(f"/evals/vote?base={base.id}&new={new.id}")
    page.clock.install(time=0)
    page.clock.pause_at(1)
    with page.expect_navigation():
        page.keyboard.press("a")
    page.keyboard.press("a")
    expect(page.locator(".repeat-notice")).to_be_visible()
    expect(page.get_by_text("1 to go")).to_be_visible()
    with page.expect_navigation():
        page.keyboard.press("u")
    expect(page.get_by_text("2 to go")).to_be_visible()

"""End-to-end tests in Chromium against an `llmguard ui` subprocess."""

import json
from pathlib import Path

from openai import OpenAI
from playwright.sync_api import expect

import llmguard
from llmguard.records import CheckResult
from llmguard.store import calls
from tests.support import wait_until
from tests.support.review import add_call


def get_stored_score(store, call_id):
    with store.read() as db:
        return calls.get_score(db, call_id)


def test_hallucination_is_reached_from_overview_corrected_and_exported(start_ui, store, provider):
    llmguard.configure(sample_rate=1)
    provider.answer = "You can return items within 90 days."
    client = llmguard.wrap(OpenAI(base_url=provider.url, api_key="key-of-the-test"))
    with llmguard.watch("support", prompt_template="v2", sources=["You can return items within 30 days."]) as call:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Can I return this?"}])
    assert llmguard.flush(timeout=120)
    wait_until(lambda: get_stored_score(store, call.id), timeout=120)
    page = start_ui()("/")
    page.get_by_role("link", name="support", exact=True).click()
    page.get_by_role("link", name="v2", exact=True).click()
    page.locator("a.row-link").click()
    expect(page.locator("mark")).to_contain_text("90")
    expect(page.locator(".findings blockquote")).to_contain_text("30 days")
    page.get_by_text("Correct the answer").click()
    page.get_by_label("The corrected answer").fill("You can return items within 30 days.")
    page.get_by_role("button", name="Save the correction").click()
    expect(page.get_by_text("reviewed", exact=True)).to_be_visible()
    page.goto("/review/results")
    with page.expect_download() as download:
        page.get_by_text("Golden set").click()
    case = json.loads(Path(download.value.path()).read_text())
    assert (case["expected_output"], case["must_pass"]) == ("You can return items within 30 days.", True)


def test_pages_fit_mobile_viewport_in_dark_mode_after_sign_in(start_ui, store):
    long_name = "a_name_without_any_line_break_" * 4
    names = {
        "workflow": long_name,
        "prompt_template": long_name,
        "user_id": long_name,
        "checks": (CheckResult("pii", "fail", long_name),),
    }
    call_id = add_call(store, answer=long_name, judge=0.5, **names)
    open_page = start_ui(LLMGUARD_UI_TOKENS="kim:a-token-of-the-test")
    page = open_page(f"/calls/{call_id}", viewport={"width": 360, "height": 740}, color_scheme="dark")
    page.get_by_label("Your token").fill("a-token-of-the-test")
    page.keyboard.press("Enter")
    page.wait_for_url(f"**/calls/{call_id}")
    expect(page.locator(".account summary")).to_have_text("kim")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 24)")
    page.goto("/review")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    with page.expect_navigation():
        page.keyboard.type("3f")
    for path in (
        f"/calls/{call_id}",
        "/calls",
        "/review",
        "/review/results",
        "/review/disputes",
        "/calibration",
        f"/?workflow={long_name}",
        "/",
    ):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    page.locator(".column").last.scroll_into_view_if_needed()
    page.locator(".column").last.hover()
    page.locator(".column").nth(-2).hover()
    expect(page.locator(".tooltip")).to_be_visible()


def test_workflow_menu_matches_data_after_back(start_ui, store):
    for number, workflow in enumerate(["first", "second"]):
        add_call(store, number, workflow=workflow)
    page = start_ui()("/?workflow=first")
    with page.expect_navigation():
        page.get_by_label("Workflow").select_option("second")
    page.go_back()
    expect(page.locator("h1")).to_have_text("first")
    expect(page.get_by_label("Workflow")).to_have_value("first")


def test_failing_rate_of_each_version_is_visible_on_phone(start_ui, store):
    for number, outcome in enumerate(["pass", "fail"]):
        add_call(store, number, prompt_template=f"extract-v{number}", checks=(CheckResult("parse", outcome),))
    page = start_ui()("/?workflow=support", viewport={"width": 360, "height": 740})
    rates = page.locator('#groups > .table [data-label="Parse failures"] b')
    expect(rates).to_have_text(["0%", "100%"])
    assert all(0 < rate.bounding_box()["x"] < 360 - rate.bounding_box()["width"] for rate in rates.all())

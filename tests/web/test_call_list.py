import html
import re
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai import OpenAI
from playwright.sync_api import expect

import llmguard
from llmguard.errors import InputError
from llmguard.records import CheckResult, Feedback, Labels, Message, Prompt, ToolCall, ToolResult, Transcript
from llmguard.store import calls
from llmguard.store.call_filter import CallFilter
from llmguard.web import call_list
from llmguard.web.auth import AccessPolicy
from llmguard.web.call_query import parse_call_filter
from llmguard.web.calls import describe_missing_text
from tests.support.review import add_call, create_web_client, make_call

PASSED, FAILED = (CheckResult("parse", "pass"),), (CheckResult("parse", "fail"),)


def list_ids(response):
    return re.findall(r'href="/calls/(\w+)"', response.text)


def get_total(response):
    return int(re.search(r'data-total="(\d+)"', response.text)[1])


def test_row_has_the_exact_time_and_the_matching_line_of_the_answer(any_store):
    answer = "First line.\n" + "Filler words. " * 40 + "The <b>refund</b> was sent."
    call_id = add_call(any_store, 0, answer=answer, at=1_700_000_000)
    add_call(any_store, 1, answer="Something else.")
    client = create_web_client(any_store)
    listing, results = client.get("/calls"), client.get("/calls?q=REFUND+returns")
    assert (get_total(listing), get_total(results), list_ids(results)) == (2, 1, [call_id])
    assert "2023-11-14 22:13:20" in listing.text
    assert "First line. Filler words." in listing.text
    assert "The &lt;b&gt;refund&lt;/b&gt; was sent." in results.text


def test_total_counts_all_pages(any_store, monkeypatch):
    monkeypatch.setattr(call_list, "PAGE_SIZE", 2)
    call_ids = [add_call(any_store, index, tenant="a&b", at=1000 + index) for index in range(5)]
    add_call(any_store, 9, tenant="other")
    client = create_web_client(any_store)
    for path in ("/calls?tenant=a%26b", "/calls?tenant=a%26b&q=returns"):
        listed_ids = []
        while path:
            response = client.get(html.unescape(path))
            assert get_total(response) == 5
            listed_ids += list_ids(response)
            path = next(iter(re.findall(r'rel="next" data-key="n" href="([^"]+)"', response.text)), None)
        assert listed_ids == call_ids[::-1]


def test_pasted_ids_are_trimmed(any_store):
    fields = {"user_id": "u-1", "session_id": "s/1", "run_id": "r-1", "trace_id": "ab12", "tenant": "t", "tag": "x"}
    call_id, other_id = add_call(any_store, 0, **fields), add_call(any_store, 1)
    client = create_web_client(any_store)
    for name, value in [*fields.items(), ("trace_id", "AB12"), ("q", call_id), ("q", "ab12")]:
        assert list_ids(client.get("/calls", params={name: f" {value}\u200b\t\n"})) == [call_id], name
    assert list_ids(client.get(f"/calls?run_id={other_id}")) == [other_id]
    assert client.get(f"/calls/{call_id}%20").status_code == 200


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("tennant=a", "unknown parameter `tennant`: did you mean `tenant`?"),
        ("zzz=", "unknown parameter `zzz`: use before, check,"),
        ("since=soon", "`since` must be an ISO 8601 time"),
        ("since=1h&until=2h", "`since` must not be after `until`"),
        ("verdict=bad", "`verdict` must be one of reject, review, risky,"),
        ("sampled=maybe", "`sampled` must be true or false"),
        ("max_tokens=99999999999999999999", "`max_tokens` must be a non-negative integer"),
        ("temperature=nan", "`temperature` must be"),
        ("missing=id", "`missing` must list some of"),
        ("tag=a&tag=b", "`tag` has several values"),
        ("subject=parse", "`subject` requires `signal`"),
        ("before=%27", "`before` must be a call id"),
    ],
)
def test_invalid_parameter_is_named_and_the_form_is_kept(store, query, message):
    add_call(store, user_id="u1")
    client = create_web_client(store)
    page, api = (client.get(f"{path}?user_id=u1&{query}") for path in ("/calls", "/api/calls"))
    assert (page.status_code, api.status_code, list_ids(page)) == (400, 400, [])
    assert message in api.json()["error"]
    assert message in html.unescape(re.sub("</?code>", "`", page.text))
    assert 'name="user_id" value="u1"' in page.text


@given(
    st.sampled_from(CallFilter.__struct_fields__), st.text(min_size=1) | st.sampled_from(["1", "null", "any", "0.5"])
)
def test_parameter_round_trips_or_raises_input_error(name, text):
    try:
        call_filter = parse_call_filter({name: text})
    except InputError:
        return
    assert parse_call_filter(call_filter.to_params()) == call_filter


def test_form_keeps_a_links_filters_and_matches_the_data_after_back(store, start_ui):
    for index, workflow in enumerate(["a", "a", "b"]):
        add_call(store, index, workflow=workflow, checks=FAILED, at=1_700_000_000.5 + index)
    add_call(store, 9, workflow="a", checks=PASSED)
    page = start_ui()("/calls?" + urlencode({"signal": "parse", "since": 1_700_000_000.75}))
    total = page.locator("[data-total]")
    expect(total).to_have_text("2 calls")
    page.select_option("[name=workflow]", "a")
    expect(total).to_have_text("1 call")
    page.go_back()
    expect(total).to_have_text("2 calls")
    expect(page.locator("[name=workflow]")).to_have_value("")
    page.fill("[name=q]", "returns")
    page.fill("[name=since]", "soon")
    page.keyboard.press("Enter")
    expect(page.locator("[aria-invalid]")).to_have_value("soon")
    expect(page.locator("[name=q]")).to_have_value("returns")
    page.fill("[name=since]", "")
    page.keyboard.press("Enter")
    expect(total).to_have_text("3 calls")
    page.get_by_label("Remove the filter signal").click()
    expect(total).to_have_text("4 calls")


def test_api_pages_through_the_same_calls_as_the_list(any_store):
    results = (ToolResult("refund", is_error=True),)
    call_ids = [add_call(any_store, index, checks=FAILED, tool_results=results) for index in range(5)]
    add_call(any_store, 9, checks=PASSED)
    client, rows, path = create_web_client(any_store), [], "/api/calls?check=parse&since=1h&q=returns&limit=2"
    while path:
        body = client.get(path).json()
        assert (body["total"], body["complete"]) == (5, True)
        rows, path = rows + body["calls"], body["next"]
    assert [row["id"] for row in rows] == sorted(call_ids, reverse=True) == list_ids(client.get("/calls?check=parse"))
    assert (rows[0]["answer"], rows[0]["failed_checks"]) == ("Returns take 90 days.", ["parse"])
    assert rows[0]["tool_results"] == [{"name": "refund", "is_error": True}]
    detail = client.get(f"/api/calls/{call_ids[0]}").json()
    assert (detail["transcript"]["sources"][0]["id"], detail["score"]["verdict"]) == ("policy", "review")
    responses = [client.get("/api/calls/abc"), client.get("/api/calls?limit=501"), client.post("/api/calls")]
    assert [response.status_code for response in responses] == [404, 400, 405]


def test_api_requires_the_uis_token(store):
    call_id, token = add_call(store), "0123456789abcdef"
    client = create_web_client(store, access=AccessPolicy(tokens=f"sam:{token}"))
    for path in ("/api/calls", f"/api/calls/{call_id}"):
        responses = [client.get(path, headers={"Authorization": f"Bearer {value}"}) for value in ("wrong", token)]
        assert [(item.status_code, "90 days" in item.text) for item in responses] == [(401, False), (200, True)]


def test_call_page_shows_tools_and_parameters_and_links_to_its_run_and_session(any_store):
    messages = (
        Message("user", "Refund order 7."),
        Message("assistant", "", (ToolCall("issue_refund", '{"order": 7}', id="c1"),)),
        Message("tool", '{"error": "card declined"}', tool_call_id="c1"),
    )
    fields = {"run_id": "r/1", "session_id": "s 1", "step": 2, "temperature": 0.0, "max_tokens": 64, "release": "1.2"}
    call_id = add_call(any_store, answer=Transcript("Done.", Prompt(messages)), **fields)
    client = create_web_client(any_store)
    page = html.unescape(client.get(f"/calls/{call_id}").text)
    assert '<b>issue_refund</b> {"order": 7}' in page
    assert re.search(
        r'<details class="collapsible" open>\s*<summary>\s*<b>result of issue_refund</b>\s*<span class="badge danger">',
        page,
    )
    assert {"/runs/r%2F1", "/sessions/s%201"} <= set(re.findall(r'href="([^"]+)"', page))
    links = re.findall(r'href="(/calls\?[^"]+)"', page)
    assert {"/calls?temperature=0.0", "/calls?max_tokens=64", "/calls?release=1.2"} <= set(links)
    assert all(list_ids(client.get(link)) == [call_id] for link in links)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"sampled": False, "sample_rate": 0.05, "checks": PASSED}, "not in the random sample (5% of calls)"),
        ({"status": "error"}, "The call failed"),
        ({"checks": (CheckResult("content", "error", "the span has no messages"),)}, "the span has no messages"),
        ({"checks": PASSED, "input_bytes": 2**25}, "exceeds the limit of 16 MB"),
        ({"checks": FAILED, "sampled": False}, "store_text = false"),
        ({}, "background request"),
    ],
)
def test_missing_text_has_its_true_reason(fields, expected):
    assert expected in describe_missing_text(make_call(0, **fields), None)


def test_edited_call_without_text_says_how_to_store_it(any_store):
    call = make_call(0, sampled=False, sample_rate=0.05, checks=PASSED)
    with any_store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call)])
        calls.upsert_feedback(db, Feedback(call.id, call.at, Labels("w", "m", "p"), "edited"))
    assert "When the user edited the answer" in create_web_client(any_store).get(f"/calls/{call.id}").text


def test_wrapped_call_is_found_until_its_user_is_erased(any_store, provider, run_cli):
    llmguard.configure(sample_rate=1)
    provider.answer = "The quokka ships tomorrow."
    client = llmguard.wrap(OpenAI(base_url=provider.url, api_key="test-key"))
    messages = [{"role": "user", "content": "I am sam@example.org. Where is order ZX-4471?"}]
    with llmguard.watch("support", user_id="sam@example.org", tenant="acme"):
        call_id = llmguard.call_of(client.chat.completions.create(model="m", messages=messages, temperature=0.3)).id
    assert llmguard.flush(120)
    web_client = create_web_client(any_store)
    params = {"q": "zx-4471 quokka sam@example.org", "user_id": "sam@example.org", "tenant": "acme", "temperature": 0.3}
    assert list_ids(web_client.get("/calls", params=params)) == [call_id]
    assert run_cli("erase", "sam@example.org").returncode == 0
    assert get_total(web_client.get("/calls?q=quokka")) == 0

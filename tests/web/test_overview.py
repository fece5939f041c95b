import random
import re
import time
from contextlib import suppress
from typing import get_args

import openai
import pytest

import llmguard
from llmguard.experiments.ab_test import compare_variants
from llmguard.records import Alert, CheckResult, ToolResult, UnscoredReason
from llmguard.review.coverage import REASON_HELP
from llmguard.store import alerts
from llmguard.store.retention import erase_user
from llmguard.web import overview
from llmguard.web.overview import PERIODS
from llmguard.web.trends import build_recent_window
from tests.support import create_completion
from tests.support.agents import Conversation
from tests.support.provider import RawResponse
from tests.support.review import add_call, add_unscored_call, create_web_client, make_call
from tests.web.helpers import (
    FAILED,
    PASSED,
    extract_text,
    get_page_text,
    list_links,
    make_score,
    store_feedback,
    store_traffic,
    store_unevenly_sampled_traffic,
)


def get_list_total(client, path):
    return int(re.search(r'data-total="(\d+)"', client.get(path).raise_for_status().text)[1])


def test_each_rate_has_counts_window_and_interval(any_store):
    traffic = [(make_call(number, checks=FAILED if number < 2 else PASSED), None) for number in range(10)]
    store_traffic(any_store, traffic)
    store_feedback(any_store, traffic[0][0], "edited", time.time(), (("quantity", True),))
    store_feedback(any_store, traffic[1][0], "rejected", time.time())
    client = create_web_client(any_store)
    for period in ("", *PERIODS):
        page = get_page_text(client, f"/?period={period}")
        assert re.search(r"Parse failures 20% 2 of 10 since [\w ]*\d\d:\d\d 5.7% to 51%", page)
        assert "Edited or rejected 100% 2 of 2 since" in page
        assert "quantity 100% 1 of 1 20.7% to 100%" in page


def test_pooled_rates_are_weighted_by_sampling_probability(any_store):
    store_unevenly_sampled_traffic(any_store)
    page = get_page_text(create_web_client(any_store), "/")
    assert re.search(r"Risky answers 39.4% 38 of 476 since [^%]*% to [\d.]+%, weighted", page)
    assert "grounding 39.4% 38 of 476" in page
    assert "50% 37 of 74 38.9% to 61.1%" in page


def test_rates_of_one_workflow_are_weighted_if_its_sample_rate_changed(store):
    traffic = [(make_call(number, sample_rate=0.1), make_score("safe")) for number in range(9)]
    store_traffic(store, traffic + [(make_call(number), make_score("reject")) for number in range(9, 19)])
    page = get_page_text(create_web_client(store), "/?workflow=support")
    assert "Risky answers 10% 10 of 19" in page
    assert "grounding 10% 10 of 19" in page


def test_intervals_are_clustered_by_run(any_store):
    traffic = [
        make_call(number, run_id=f"run-{number // 20}", checks=FAILED if number < 40 else PASSED)
        for number in range(200)
    ]
    store_traffic(any_store, [(call, None) for call in traffic])
    page = get_page_text(create_web_client(any_store), "/")
    # Two of ten runs failed. Independent calls would give 15% to 26.1%.
    low, high = map(
        float, re.search(r"Parse failures 20% 40 of 200 since [\w ]*:\d\d ([\d.]+)% to ([\d.]+)%", page).groups()
    )
    assert (low, high) == pytest.approx((5.7, 51), abs=3)


def store_random_traffic(store, generator, since):
    """Store calls of every kind, many of which start, end, are scored or get feedback on different sides of `since`."""
    choose = generator.choice
    verdicts = [("safe",), ("review",), ("reject",), ("unscored",), ("reject", "safe"), ("review", "unscored")]
    for number in range(80):
        names = [name for name in ("parse", "schema", "pii", "my_check", "tool_loop") if generator.random() < 0.8]
        call = make_call(
            number,
            since + choose([-3000, -90, -1, 0, 1, 600]),
            workflow=choose(["support", "a b&c=%"]),
            prompt_template=choose(["v1", "v2"]),
            status=choose(["ok", "ok", "error", "aborted"]),
            latency_ms=choose([0, 2000, 120_000]),
            checks=tuple(CheckResult(name, choose(["pass", "fail", "error"])) for name in names),
            retry_of=choose([None, None, "earlier"]),
            run_id=choose([None, "run"]),
            sampled=choose([True, True, False]),
            sample_rate=choose([0.05, 1.0]),
            tool_results=choose([(), (ToolResult("refund", True), ToolResult("search", choose([True, False])))]),
        )
        store_traffic(store, [(call, choose([None, make_score(*choose(verdicts))]))], choose([0, 100]))
        timestamp = call.at + choose([0, 100])
        for outcome in choose([(), ("accepted",), ("edited",), ("rejected",), ("accepted", "edited")]):
            store_feedback(store, call, outcome, timestamp, (("quantity", outcome == "edited"),))


@pytest.mark.parametrize(("seed", "period"), list(enumerate(PERIODS)))
def test_list_total_equals_every_count_that_links_to_it(any_store, seed, period, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)  # The window must not advance.
    store_random_traffic(any_store, random.Random(seed), build_recent_window(*PERIODS[period]).since)
    client = create_web_client(any_store)
    for params in ({}, {"workflow": "a b&c=%"}):
        page = client.get("/", params={"period": period, **params}).text
        assert not re.search(r"stored calls?</a>|no stored call", page)
        links = set(list_links(page))
        assert len(links) > 15
        assert {(get_list_total(client, path), path) for _, path in links} == links
        assert all(count == text for count, text in re.findall(r'<a data-count="(\d+)" href="[^"]+">(\d+)', page))


def test_list_total_equals_count_for_traffic_of_wrapped_client(any_store, provider, client):
    workflow = {"json": True, "on_fail": "retry", "max_retries": 1, "sample_rate": 1, "risk": "low"}
    llmguard.configure(workflows={"extract": workflow})
    provider.script("{", "{", '{"quantity": 1}', "{", '{"quantity": 2}', RawResponse({}, status=500))
    provider.answer, call_ids = '{"quantity": 3}', []
    for _ in range(6):
        with suppress(openai.APIError, llmguard.CheckFailed), llmguard.watch("extract") as block:
            create_completion(client)
            call_ids.append(block.id)
    llmguard.feedback(call_ids[-1], final={"quantity": 4})
    llmguard.feedback(call_ids[-2], accepted=False)
    llmguard.feedback(call_ids[-2], rating=1)
    with llmguard.watch("agent"):
        conversation = Conversation(provider)
        conversation.call_tool(client, "refund_order", "Error: the card has expired")
        conversation.answer(client, "Your refund has been issued.")
    assert llmguard.flush(120)
    web_client = create_web_client(any_store)
    page = web_client.get("/").text
    for expected in ("Calls 10 ", "Errors 10% 1 of 10", "Parse failures 40% 2 of 5", "refund_order 100% 1 of 1"):
        assert expected in extract_text(page)
    assert not re.search(r"stored calls?</a>|no stored call", page)
    links = set(list_links(page))
    assert {(get_list_total(web_client, path), path) for _, path in links} == links


def test_count_states_how_many_of_its_calls_are_still_stored(any_store):
    store_traffic(any_store, [(make_call(n, checks=FAILED, user_id=f"user-{n % 3}"), None) for n in range(6)])
    erase_user(any_store, "user-0")
    client = create_web_client(any_store)
    page = client.get("/").text
    assert "Parse failures 100% 6 of 6, 4 stored calls" in extract_text(page)
    assert {(count, get_list_total(client, path)) for count, path in list_links(page)} == {(4, 4)}


def test_link_excludes_calls_that_are_stored_after_page_was_rendered(store):
    add_call(store, 0, at=time.time() - 60)
    client = create_web_client(store)
    (count, path), *_ = list_links(client.get("/").text)
    add_call(store, 1, at=time.time() - 30)
    assert count == get_list_total(client, path) == 1


def store_experiment(store, new_failing_users, heavy_user_failures=0):
    """Store one call for each of 100 users per version. Five users of v1 fail."""
    start, specs = time.time() - 1000, []
    for user in range(100):
        specs += [("v2", f"b{user}", user < new_failing_users), ("v1", f"a{user}", user < 5)]
    specs += [("v2", "b0", True)] * heavy_user_failures
    calls = [
        make_call(number, start + number, prompt_template=version, user_id=user, checks=FAILED if fails else PASSED)
        for number, (version, user, fails) in enumerate(specs)
    ]
    store_traffic(store, [(call, None) for call in calls])


@pytest.mark.parametrize(
    ("options", "verdict", "cell"),
    [((5, 30), "no difference yet", "26.9% 35 of 130 per user 5% → 5%"), ((60,), "worse", "60% 60 of 100 per user")],
)
def test_version_table_has_verdict_of_ab_command(any_store, options, verdict, cell):
    store_experiment(any_store, *options)
    experiment = compare_variants(any_store, "support", "prompt_template", "v1", "v2", None)
    assert experiment.metrics["parse_failures"].verdict == verdict
    page = get_page_text(create_web_client(any_store), "/?workflow=support")
    assert f"v2 {verdict} against v1" in page
    assert cell in page
    assert "llmguard ab v1 v2 --workflow support" in page


def test_version_table_states_that_it_compares_only_latest_calls(store, monkeypatch):
    monkeypatch.setattr(overview, "MAX_COMPARED_CALLS", 40)
    store_experiment(store, 5)
    page = get_page_text(create_web_client(store), "/?workflow=support")
    assert "40 calls and 39 calls since" in page
    assert "Only the latest 40 calls of a variant are compared" in page


def test_ended_alert_is_shown_for_its_workflow_and_period(any_store):
    add_call(any_store, checks=FAILED)
    ended_at = time.time() - 2 * 3600
    fields = {"workflow": "support", "signal": "parse", "model": "m", "prompt_template": "v1", "calls_path": "/calls"}
    alert = Alert(
        id="a1", name="A", severity="page", summary="", rate=0.2, started_at=ended_at - 600, ended_at=ended_at, **fields
    )
    with any_store.write() as db:
        alerts.save_alerts(db, [alert])
    client = create_web_client(any_store)
    assert "ended" in get_page_text(client, "/?period=24h").lower()
    is_shown = ["/alerts/a1" in client.get(f"/?{query}").text for query in ("period=24h", "period=1h", "workflow=b")]
    assert is_shown == [True, False, False]


def test_default_period_contains_calls(store):
    add_call(store, at=time.time() - 3 * 86_400)
    assert 'aria-current="true">7d<' in create_web_client(store).get("/").text


def test_unscored_share_has_reasons_fixes_and_cpu_share(any_store):
    for number, reason in enumerate(["no_sources"] * 4 + ["language", "cpu_limit", None]):
        add_unscored_call(any_store, number, reason)
    add_call(any_store, 7, workflow="scored")
    client = create_web_client(any_store)
    for period in ("1h", "30d"):
        page = get_page_text(client, f"/?period={period}")
        for expected in (
            "Unscored answers 87.5% 7 of 8 since",
            "Most sampled answers have no score",
            "no sources 4 of 8 pass watch(sources=...) , or put the documents in the prompt",
            'cannot read 1 of 8 set grounding.model = "multilingual"',
            "another reason 1 of 8",
            "The CPU limit allows 75%",
        ):
            assert expected in page
    page = get_page_text(client, "/?workflow=scored")
    assert "Unscored answers 0%" in page
    assert "no score" not in page


def test_every_unscored_reason_has_description_and_fix():
    assert set(get_args(UnscoredReason)) <= set(REASON_HELP)

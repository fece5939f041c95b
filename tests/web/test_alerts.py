"""The alert pages, and the links that lead to them from the evaluator's alerts and webhook posts."""

import html
import re
import time

import pytest

from llmguard.alerting.evaluator import update_alerts
from llmguard.records import CheckResult
from llmguard.settings import Settings
from llmguard.store import alerts
from tests.support import get_telemetry
from tests.support.incidents import draw_bad_canary, draw_parse_result, get_onset, simulate_calls, store_calls
from tests.support.review import create_web_client

MARKUP = "\"'><x-injected a={{7*7}}>"


def extract_text(response):
    assert response.status_code == 200, response.text
    return " ".join(html.unescape(re.sub("<[^>]*>", "", response.text)).split())


def list_links(response, prefix):
    return [html.unescape(link) for link in re.findall(rf'href="({re.escape(prefix)}[^"]*)"', response.text)]


def count_listed_calls(client, path):
    """Follow the pages of a call list."""
    response = client.get(path)
    older = [link for link in list_links(response, "/calls?") if "before=" in link]
    return len(set(list_links(response, "/calls/"))) + (count_listed_calls(client, older[-1]) if older else 0)


def count_failures(records, since):
    return sum(bool(call.failed_checks) for call in records if call.at >= since)


def evaluate(store, now=None, **drift):
    update_alerts(store, Settings(drift=drift), get_telemetry(), now or time.time() + 70)
    with store.read() as db:
        return alerts.list_active_alerts(db)


def test_webhook_has_cause_and_pattern_and_its_links_open_counted_calls(any_store, provider):
    onset, provider.answer = get_onset(10), {}
    failure_count = count_failures(store_calls(any_store, simulate_calls(onset, draw_bad_canary)), onset)
    evaluate(any_store, webhook=provider.url, ui_url="http://localhost")
    (payload,) = (request.json for request in provider.requests)
    annotations, client = payload["alerts"][0]["annotations"], create_web_client(any_store)
    figure = f"{failure_count} of 300 ({failure_count / 3:.3g}%) since"
    assert figure in annotations["summary"] and annotations["summary"].endswith("prompt template v2 on m.")
    assert annotations["cause"].startswith("prompt_template `v2` is new")
    assert annotations["pattern"] == "100%: wrapped in a Markdown fence"
    assert all(
        annotations[name] in html.unescape(payload["text"])
        for name in ("cause", "pattern", "incident_url", "calls_url")
    )
    assert count_listed_calls(client, annotations["calls_url"]) == failure_count
    page = client.get(annotations["incident_url"])
    assert all(text in extract_text(page) for text in (figure, "Cause: prompt_template v2 is new", "+Use v2.", "Onset"))
    assert re.search(r"R1 [\w ]*\d\d:\d\d [^.]*prompt_template v2", extract_text(page))
    links = re.findall(r'href="([^"]+)">See the (\d+) calls', page.text)
    assert len(links) == 2 and all(
        count_listed_calls(client, html.unescape(path)) == int(count) for path, count in links
    )
    assert client.get(list_links(page, "/calls/")[0]).status_code == 200


def test_webhook_omits_pseudonym_of_attributed_user(store, provider):
    def draw_fields(generator, minute):
        is_bad = minute >= 0 and generator.random() < 0.3
        user_id = "<EMAIL_abcdefghijklmnop>" if is_bad else f"u{generator.randrange(500)}"
        return {"user_id": user_id, **draw_parse_result(generator, 0.9 if is_bad else 0.02)}

    provider.answer = {}
    store_calls(store, simulate_calls(get_onset(10), draw_fields))
    evaluate(store, webhook=provider.url)
    assert provider.requests[0].json["alerts"][0]["annotations"]["cause"].startswith("user_id `<EMAIL>` is new")


@pytest.mark.parametrize("failing_tenants", ["a", "abc"])
def test_alert_names_no_version_unless_it_is_cause(store, failing_tenants):
    def draw_fields(generator, minute):
        tenant = generator.choice("abc")
        is_new = minute >= 0 and generator.random() < (0.8 if tenant == "a" else 0.1)
        failure_rate = 0.7 if minute >= 0 and tenant in failing_tenants else 0.02
        return {
            "tenant": tenant,
            "prompt_template": "v2" if is_new else "v1",
            **draw_parse_result(generator, failure_rate),
        }

    store_calls(store, simulate_calls(get_onset(10), draw_fields))
    (alert,) = evaluate(store)
    assert (alert.model, alert.prompt_template) == ("", "") and "blame" not in alert.summary


@pytest.mark.parametrize("rollout_share", [0.5, 1])
def test_alert_has_current_figure_and_version_that_fails_now(store, rollout_share):
    def draw_fields(generator, minute):
        template = "v1" if minute < 0 or generator.random() > rollout_share else "v2" if minute < 12 else "v3"
        return {"prompt_template": template, **draw_parse_result(generator, 0.02 if template == "v1" else 0.5)}

    onset = get_onset(20)
    records, client = simulate_calls(onset, draw_fields, during_minutes=20), create_web_client(store)
    store_calls(store, [call for call in records if call.at < onset + 600])
    (first,) = evaluate(store, onset + 620)
    store_calls(store, [call for call in records if call.at >= onset + 600])
    (second,) = evaluate(store)
    assert (first.id, first.prompt_template, second.prompt_template) == (second.id, "v2", "v3")
    response = client.get("/alerts")
    assert f"{count_failures(records, onset)} of 600 (" in extract_text(response) and "template v3" in response.text
    assert count_listed_calls(client, list_links(response, "/calls?")[0]) == count_failures(records, onset)


def test_ended_alert_is_listed_and_explained_and_found_by_time(any_store):
    onset, client = get_onset(40), create_web_client(any_store)
    assert "No alert is live" in extract_text(client.get("/alerts"))
    records = simulate_calls(
        onset, lambda generator, minute: draw_bad_canary(generator, minute if minute < 8 else -1), 30, 40
    )
    store_calls(any_store, records)
    assert evaluate(any_store) == []
    response = client.get("/alerts")
    (path,) = list_links(response, "/alerts/")
    assert re.search(r"No alert is live\. ?Ended ended Parse failures in w: .* from .* v2", extract_text(response))
    assert all(text in extract_text(client.get(path)) for text in ("ended", "Cause: prompt_template v2", "End "))
    link = "/alerts/explain?workflow=w&signal=parse"
    assert client.get(f"{link}&at={onset + 300}").url.path == path
    assert client.get(link).url.path == "/alerts/explain"
    assert list_links(client.get("/alerts?workflow=other"), "/alerts/") == []


def test_link_by_signal_finds_onset_without_stored_alert_and_escapes_values(store):
    onset = get_onset(10)
    records = simulate_calls(onset, lambda generator, minute: draw_bad_canary(generator, minute, MARKUP))
    store_calls(store, records, lambda call: MARKUP)
    response = create_web_client(store).get(f"/alerts/explain?workflow=w&signal=parse&at={onset + 240}")
    assert f"{count_failures(records, onset)} of 300" in extract_text(response)
    assert MARKUP in extract_text(response) and "<x-injected" not in response.text


@pytest.mark.parametrize(("first_failure_rate", "expected"), [(0.02, "v2"), (0.8, "")])
def test_missed_limit_names_version_only_if_it_fails_more_than_others(store, first_failure_rate, expected):
    def draw_fields(generator, _):
        template = generator.choice(["v1", "v2", "v2", "v2"])
        return {
            "prompt_template": template,
            **draw_parse_result(generator, 0.8 if template == "v2" else first_failure_rate),
        }

    store_calls(store, simulate_calls(get_onset(1), draw_fields, 120, 1, per_minute=5))
    (alert,) = evaluate(store)
    assert (alert.name, alert.prompt_template) == ("LLMGuardMostlyFailing", expected)
    assert "The limit is 50%" in extract_text(create_web_client(store).get(f"/alerts/{alert.id}"))


def test_confirmed_leak_links_to_its_call_although_it_is_evaluated_late(store):
    leak = (CheckResult("secrets", "fail", "the reply has a canary", confirmed=True),)
    store_calls(store, simulate_calls(get_onset(200), lambda _, minute: {"checks": leak * (minute == 0)}, 3, 1, 1))
    (alert,), client = evaluate(store), create_web_client(store)
    assert (
        alert.summary.startswith("Confirmed leaks in w: 1 of 1") and count_listed_calls(client, alert.calls_path) == 1
    )
    assert "the reply has a canary" in extract_text(client.get(f"/alerts/{alert.id}"))


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/alerts/unknown", 404),
        ("/alerts/%00", 404),
        ("/alerts?page=0", 400),
        ("/alerts?workflw=w", 400),
        ("/alerts/explain?workflow=w", 400),
        ("/alerts/explain?workflow=w&signal=x", 400),
        ("/alerts/explain?workflow=w&signal=parse&at=soon", 400),
        ("/alerts/explain?workflow=w&signal=parse&since=1h&until=2h", 400),
        ("/alerts/explain?workflow=w&signal=risky&since=&until=", 200),
        ("/alerts/explain?workflow=w&signal=parse&since=0&until=9999-01-01", 200),
        ("/alerts/explain?workflow=w&signal=latency&at=86400", 200),
    ],
)
def test_status_of_unusual_requests(store, path, status):
    store_calls(store, simulate_calls(get_onset(10), draw_bad_canary, 1, 1, per_minute=2))
    assert create_web_client(store).get(path).status_code == status


def test_invalid_time_keeps_values_of_form(store):
    store_calls(store, simulate_calls(get_onset(5), draw_bad_canary, 1, 0))
    response = create_web_client(store).get("/alerts/explain?workflow=w&signal=errors&since=soon&until=14:05")
    assert response.status_code == 400 and "must be an ISO 8601 time" in response.text
    assert all(part in response.text for part in ('value="errors" selected', 'value="soon"', 'value="14:05"'))


@pytest.mark.parametrize("path", ["/", "/runs", "/alerts", "/alerts/explain"])
def test_unknown_parameter_is_rejected(store, path):
    response = create_web_client(store).get(path, params={"tenant": "a"})
    assert response.status_code == 400 and "nknown parameter" in response.text


def test_cause_is_on_first_screen_of_phone_without_horizontal_scrolling(store, start_ui):
    store_calls(
        store, simulate_calls(get_onset(10), lambda generator, minute: draw_bad_canary(generator, minute, "v" * 60))
    )
    evaluate(store)
    page = start_ui()("/alerts", viewport={"width": 375, "height": 667})
    page.get_by_role("link", name="Find the cause").click()
    assert page.get_by_text("Cause:").bounding_box()["y"] < 500
    assert page.evaluate("document.documentElement.scrollWidth") <= 375

import json
import time
from pathlib import Path

import httpx
import pytest

from llmguard.alerting.evaluator import evaluate_alerts, update_alerts
from llmguard.records import Call, Feedback, Labels
from llmguard.settings import Settings
from llmguard.store import alerts
from llmguard.telemetry import catalog
from llmguard.telemetry.metrics import MetricBatch
from tests.alerting.traffic import START_MINUTE, add_check_counts, add_verdicts, make_constant_traffic, store_traffic
from tests.support import find_free_port, get_metric_value, get_telemetry
from tests.support.provider import RawResponse

DEFAULT_SETTINGS = Settings()
HEALTHY, FAILING = make_constant_traffic(60, 200, 4), make_constant_traffic(3, 200, 30, template="v2")


def list_active_alerts(store):
    with store.read() as db:
        return alerts.list_active_alerts(db)


def make_leak_batch():
    batch = MetricBatch()
    batch.add(catalog.LEAKS, Labels("w", "m", "v3"), "confirmed")
    return batch


def test_alert_starts_once_is_logged_and_resolves(any_store, capsys):
    now = store_traffic(any_store, HEALTHY + FAILING + HEALTHY)
    assert update_alerts(any_store, DEFAULT_SETTINGS, get_telemetry(), now - 63 * 60) == []
    (alert,) = update_alerts(any_store, DEFAULT_SETTINGS, get_telemetry(), now - 61 * 60)
    assert alert.summary == "Parse failures in w: 15%, up from 2%. Most to blame: prompt template v2 on m."
    assert (alert.severity, alert.started_at) == ("page", (START_MINUTE + 61) * 60)
    assert alert.calls_path.startswith(f"/calls?workflow=w&signal=parse&since={alert.onset_at:.0f}&until=")
    assert update_alerts(any_store, DEFAULT_SETTINGS, get_telemetry(), now - 60 * 60) == []
    assert [(active.id, active.summary) for active in list_active_alerts(any_store)] == [(alert.id, alert.summary)]
    assert (
        update_alerts(any_store, DEFAULT_SETTINGS, get_telemetry(), now) == [] and list_active_alerts(any_store) == []
    )
    with any_store.read() as db:
        assert [ended.id for ended in alerts.list_ended_alerts(db, START_MINUTE * 60, None, 10)] == [alert.id]
        assert alerts.list_ended_alerts(db, now + 60, None, 10) == []
    get_telemetry().flush(time.monotonic() + 5)
    events = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    assert [(event["event"], event["status"]) for event in events] == [
        ("llm_alert", "firing"),
        ("llm_alert", "resolved"),
    ]


def test_incremental_evaluation_matches_single_pass(store):
    now = store_traffic(store, HEALTHY[:30] + FAILING + HEALTHY[:20] + FAILING)
    single_pass = evaluate_alerts(store, DEFAULT_SETTINGS, now).started
    stepwise = [
        alert
        for minutes in range(56, -1, -1)
        for alert in update_alerts(store, DEFAULT_SETTINGS, get_telemetry(), now - minutes * 60)
    ]
    assert [(alert.id, alert.summary) for alert in stepwise] == [(alert.id, alert.summary) for alert in single_pass]
    assert len(single_pass) == 2


def test_two_processes_cannot_both_advance_from_one_minute(any_store):
    with any_store.write() as db:
        assert [alerts.save_detector_state(db, start, 5, b"") for start in (None, None, 4, 5)] == [
            True,
            False,
            False,
            True,
        ]


def test_replay_reads_backfilled_rollups_without_duplicate_alerts(store):
    now = (START_MINUTE + 63) * 60 + 30
    update_alerts(store, DEFAULT_SETTINGS, get_telemetry(), now)
    store_traffic(store, HEALTHY + FAILING)
    assert update_alerts(store, DEFAULT_SETTINGS, get_telemetry(), now) == []
    assert [
        alert.prompt_template for alert in update_alerts(store, DEFAULT_SETTINGS, get_telemetry(), now, replay=True)
    ] == ["v2"]
    assert (
        update_alerts(store, DEFAULT_SETTINGS, get_telemetry(), now, replay=True) == []
        and len(list_active_alerts(store)) == 1
    )


def test_leak_alerts_after_long_evaluation_gap(store):
    now = store_traffic(store, [*HEALTHY[:5], make_leak_batch()])
    update_alerts(store, DEFAULT_SETTINGS, get_telemetry(), now - 60)
    (alert,) = update_alerts(store, DEFAULT_SETTINGS, get_telemetry(), now + 86400)
    assert (alert.name, alert.severity, alert.prompt_template) == ("LLMGuardConfirmedLeak", "page", "v3")


def test_objectives_need_no_history_but_enough_calls(store):
    settings = Settings(workflows={"w": {"objectives": {"max_parse_failure_rate": 0.05}}})
    now = store_traffic(
        store,
        make_constant_traffic(2, 5, 5)
        + make_constant_traffic(1, 90, 10)
        + make_constant_traffic(1, 100, 90, workflow="broken"),
    )
    assert update_alerts(store, settings, get_telemetry(), now - 120) == []
    assert {
        (alert.name, alert.workflow, alert.rate) for alert in update_alerts(store, settings, get_telemetry(), now)
    } == {
        ("LLMGuardObjectiveMissed", "w", 0.2),
        ("LLMGuardMostlyFailing", "broken", 0.9),
    }


def test_accepted_signal_resolves_its_alert(store):
    now = store_traffic(store, HEALTHY + FAILING)
    assert update_alerts(store, DEFAULT_SETTINGS, get_telemetry(), now - 60)
    update_alerts(store, Settings(workflows={"w": {"objectives": {"accept": ["parse"]}}}), get_telemetry(), now)
    assert list_active_alerts(store) == []


def test_provider_timeouts_page_and_aborted_streams_do_not(store):
    minutes = [MetricBatch() for _ in range(26)]
    for minute, batch in enumerate(minutes):
        for workflow, status, error in (("hung", "error", "timeout"), ("cancelled", "aborted", None)):
            is_healthy = minute < 20
            call = Call(
                "c", 0, workflow, "m", "v1", "ok" if is_healthy else status, 900, error=None if is_healthy else error
            )
            for _ in range(10):
                batch.add_call(call.labels, call)
    (alert,) = update_alerts(store, DEFAULT_SETTINGS, get_telemetry(), store_traffic(store, minutes))
    assert (alert.name, alert.workflow, alert.severity) == ("LLMGuardCallErrors", "hung", "page")


def test_disabled_evaluator_raises_no_alert(store):
    assert (
        update_alerts(
            store, Settings(drift={"enabled": False}), get_telemetry(), store_traffic(store, HEALTHY + FAILING)
        )
        == []
    )


def test_incident_is_posted_once_at_start_and_once_at_resolution(store, webhook_server):
    minutes = (
        make_constant_traffic(60, 200, 4)
        + make_constant_traffic(20, 200, 60, template="<!channel>")
        + make_constant_traffic(30, 200, 4)
    )
    for minute, batch in enumerate(minutes):
        for check in ("schema", "truncated"):
            add_check_counts(batch, 200, 60 if 62 <= minute < 74 else 4, check=check)
    now, settings = store_traffic(store, minutes), Settings(drift={"webhook": webhook_server.url})
    started = [
        alert.name
        for ago in range(52, -1, -1)
        for alert in update_alerts(store, settings, get_telemetry(), now - ago * 60)
    ]
    assert started == ["LLMGuardParseFailures", "LLMGuardSchemaFailures", "LLMGuardCheckFailures"]
    firing, resolved = (request.json for request in webhook_server.requests)
    assert (firing["status"], resolved["status"]) == ("firing", "resolved")
    assert firing["alerts"][0]["labels"]["prompt_template"] == "<!channel>"
    assert firing["text"].startswith("Page: Parse failures in w: 30%") and "<" not in firing["text"]


def test_group_is_resolved_only_when_its_last_alert_resolves(store, webhook_server):
    minutes = [MetricBatch() for _ in range(100)]
    for minute, batch in enumerate(minutes):
        for check, end in (("parse", 33), ("schema", 60)):
            add_check_counts(batch, 200, 60 if 30 <= minute < end else 4, check=check)
    now, settings = store_traffic(store, minutes), Settings(drift={"webhook": webhook_server.url})
    for minutes_ago in (68, 45, 0):
        update_alerts(store, settings, get_telemetry(), now - minutes_ago * 60)
    payloads = [request.json for request in webhook_server.requests]
    assert [
        (payload["status"], {entry["labels"]["signal"]: entry["status"] for entry in payload["alerts"]})
        for payload in payloads
    ] == [
        ("firing", {"parse": "firing", "schema": "firing"}),
        ("firing", {"parse": "resolved", "schema": "firing"}),
        ("resolved", {"schema": "resolved"}),
    ]
    assert {payload["groupKey"] for payload in payloads} == {'{}:{severity="page", workflow="w"}'}
    assert payloads[0]["commonLabels"] == {"severity": "page", "workflow": "w"}
    assert payloads[1]["text"].startswith("Still firing: Schema failures")


def test_webhook_that_rejects_unknown_fields_gets_only_text(store, webhook_server):
    webhook_server.answer = lambda request: RawResponse({}, status=200 if list(request.json) == ["text"] else 400)
    now = store_traffic(store, HEALTHY + make_constant_traffic(3, 200, 30, template="<users/all>"))
    for delay in (0, 60):
        update_alerts(store, Settings(drift={"webhook": webhook_server.url}), get_telemetry(), now + delay)
    _, accepted = webhook_server.requests
    assert "workflow=w&signal=parse" in accepted.json["text"] and "<" not in accepted.json["text"]
    assert get_metric_value(catalog.INTERNAL_ERRORS.name, part="webhook") == 0


def test_google_chat_gets_only_text_on_first_request(store, monkeypatch):
    payloads = []

    def record_post(url, json, timeout):
        payloads.append(json)
        return httpx.Response(200, request=httpx.Request("POST", url))

    monkeypatch.setattr(httpx, "post", record_post)
    settings = Settings(drift={"webhook": "https://chat.googleapis.com/v1/spaces/S/messages?key=K"})
    update_alerts(store, settings, get_telemetry(), store_traffic(store, [make_leak_batch()]))
    assert [list(payload) for payload in payloads] == [["text"]]


def test_objective_counts_all_detectors_and_superseded_feedback_once(store):
    settings = Settings(workflows={"w": {"objectives": {"max_edit_rate": 0.6, "max_risky_rate": 0.1}}})
    labels, minutes = Labels("w", "m", "v1"), [MetricBatch(), MetricBatch()]
    accepted, edited = (Feedback("c", 0, labels, outcome) for outcome in ("accepted", "edited"))
    for _ in range(30):
        minutes[0].add_feedback(labels, accepted, None)
        minutes[1].add_feedback(labels, edited, accepted)
    add_verdicts(minutes[0], 15, 6, None)
    add_verdicts(minutes[1], 15, 9, "d2")
    started = update_alerts(store, settings, get_telemetry(), store_traffic(store, minutes))
    assert {alert.signal: alert.rate for alert in started} == {"edits": 1, "risky": 0.5}


@pytest.mark.parametrize("failure", ["refused", "500"])
def test_failed_post_is_retried_without_logging_url(store, webhook_server, capsys, caplog, failure):
    caplog.set_level("DEBUG")
    webhook_server.script(RawResponse({}, status=500))
    first = webhook_server.url if failure == "500" else f"http://127.0.0.1:{find_free_port()}"
    now = store_traffic(store, [make_leak_batch()])
    update_alerts(store, Settings(drift={"webhook": f"{first}/s3cret"}), get_telemetry(), now)
    assert get_metric_value(catalog.INTERNAL_ERRORS.name, part="webhook") == 1
    for later in (3600, 3660, 3720, 3780):
        update_alerts(store, Settings(drift={"webhook": webhook_server.url}), get_telemetry(), now + later)
    assert [request.json["status"] for request in webhook_server.requests][-2:] == ["firing", "resolved"]
    get_telemetry().flush(time.monotonic() + 5)
    assert "s3cret" not in capsys.readouterr().err + caplog.text


def test_drift_command_shows_alerts_without_writing(store, run_cli):
    store_traffic(
        store, HEALTHY + make_constant_traffic(3, 200, 30, template="v2\x1b[2J"), start=int(time.time()) // 60 - 64
    )
    run = run_cli("drift")
    assert run.returncode == 1 and "PAGE since" in run.stdout and "up from 2%" in run.stdout
    assert "\x1b" not in run.stdout
    document = json.loads(run_cli("drift", "--json", "--workflow", "w").stdout)
    assert document["signals"][0]["baseline"] == pytest.approx(0.02) and len(document["alerts"]) == 1
    assert "no baseline for the workflow 'x'" in run_cli("drift", "--workflow", "x").stderr
    assert list_active_alerts(store) == []


def test_drift_command_does_not_create_store(run_cli):
    run = run_cli("drift")
    assert (run.returncode, "there is no store" in run.stderr, Path(".llmguard").exists()) == (2, True, False)

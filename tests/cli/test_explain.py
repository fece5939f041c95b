import json
import time

import pytest
from typer.testing import CliRunner

import llmguard
from llmguard.cli.app import build_app
from llmguard.errors import InputError
from tests.support import wait_until
from tests.support.incidents import FENCED_ANSWER, draw_bad_canary, get_onset, simulate_calls, store_calls

SIGNAL = ("--workflow", "w", "--signal", "parse")
JSON_FORMAT = {"type": "json_object"}


def invoke(*arguments):
    return CliRunner().invoke(build_app(["explain", "drift"]), list(arguments), catch_exceptions=False).stdout


def test_command_prints_cause_pattern_and_change_as_text_and_json(store, run_cli):
    onset = get_onset(10)
    records = simulate_calls(onset, lambda generator, minute: draw_bad_canary(generator, minute, "v2\x1b[2J"))
    failure_count = sum(bool(call.failed_checks) for call in store_calls(store, records) if call.at >= onset)
    run = run_cli("explain", *SIGNAL, "--since", onset)
    assert run.returncode == 0 and f"Parse failures in w: {failure_count} of 300 (" in run.stdout
    assert all(text in run.stdout for text in ("1. prompt_template `v2", "wrapped in a Markdown fence", "-Use v1."))
    assert "\x1b" not in run.stdout
    document = json.loads(invoke("explain", *SIGNAL, "--json"))
    (cause,) = document["causes"]
    assert (document["since"], cause["dimension"], cause["kind"]) == (onset, "prompt_template", "new_value")
    assert cause["inside"]["during"]["failed"] + cause["outside"]["during"]["failed"] == failure_count
    assert cause["outside"]["before"]["total"] == 1200 and cause["equivalents"] == [
        {"dimension": "max_tokens", "value": 901}
    ]


def test_alert_that_drift_shows_is_explained_by_id_or_url(store):
    store_calls(store, simulate_calls(get_onset(10), draw_bad_canary))
    (alert,) = json.loads(invoke("drift", "--json"))["alerts"]
    for argument in (f" {alert['id']} ", f"http://localhost:8788/alerts/{alert['id']}"):
        document = json.loads(invoke("explain", argument, "--json"))
        assert (document["causes"][0]["value"], document["calls_path"]) == ("v2", alert["calls_path"])


def test_window_without_calls_is_stated(store):
    store_calls(store, simulate_calls(get_onset(30), draw_bad_canary, 1, 1))
    assert invoke("explain", *SIGNAL, "--since", "5 min ago").startswith("Parse failures in w: no calls since")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give an ALERT_ID, or both"),
        (("abc", *SIGNAL), "not both"),
        (("abc",), "no alert has the id 'abc'"),
        (("--workflow", "x", "--signal", "parse"), "no calls of the workflow 'x'; its workflows are: w"),
        (("--workflow", "w", "--signal", "prase"), "`signal` must be one of parse, schema"),
        ((*SIGNAL, "--subject", "side"), "`subject` applies to the signals"),
        ((*SIGNAL, "--since", "soon"), "`--since` must be an ISO 8601 time"),
        ((*SIGNAL, "--since", "1h", "--until", "2h"), "must be before --until"),
        ((*SIGNAL, "--since", "2999-01-01"), "must be before now"),
    ],
)
def test_invalid_arguments_name_cause(store, arguments, message):
    store_calls(store, simulate_calls(get_onset(10), draw_bad_canary, 1, 1, per_minute=2))
    with pytest.raises(InputError, match=message):
        invoke("explain", *arguments)


def test_wrapped_calls_give_masked_difference_of_unnamed_templates(client, provider):
    def send_requests(instructions, answer, **parameters):
        provider.answer = answer
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": "Buy 5 shares."}]
        for _ in range(25):
            with llmguard.watch("w"):
                client.chat.completions.create(model="m", messages=messages, response_format=JSON_FORMAT, **parameters)
        llmguard.flush(60)

    send_requests("Extract the trade. Reply in JSON.", '{"side": "buy"}', temperature=0)
    since = str(time.time() + 0.001)
    wait_until(lambda: time.time() > float(since))
    send_requests("Extract the trade. Copy jane.doe@example.com.", FENCED_ANSWER, temperature=1)
    output = invoke("explain", *SIGNAL, "--since", since, "--json")
    document = json.loads(output)
    (change,) = document["changes"]
    assert document["causes"][0]["value"] == change["prompt_template"] and "jane.doe" not in output
    assert change["instructions"][1] == "-Reply in JSON." and change["instructions"][2].startswith("+Copy <EMAIL")
    assert (change["schema"], change["parameters"]) == ([], [{"name": "temperature", "before": 0, "after": 1}])

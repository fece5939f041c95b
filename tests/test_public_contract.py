"""Pins the documented interface of release 0.1. Additions are allowed; removals and renames are not.

The file imports no internal module and no shared test helper, so that refactoring never has to edit it.
"""

import hashlib
import inspect
import json
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from operator import attrgetter
from pathlib import Path
from unittest.mock import patch

import openai
import pytest
import structlog
import yaml
from prometheus_client import REGISTRY

import llmguard
import llmguard.checks
import llmguard.errors
import llmguard.grounding
import llmguard.masking
import llmguard.records
import llmguard.testing

REPOSITORY_ROOT = Path(__file__).parents[1]
POLICY_TEXT = "Returns are accepted within 30 days."
TRADE_JSON = '{"symbol": "MSFT", "quantity": 10}'

EXPORTS = """CheckFailed LLMGuardError Output Source WatchMiddleware call_of check configure consistency feedback flush
    record serve_metrics variant watch wrap"""
# The parameters before `*` are positional, in that order.
PARAMETERS = {
    "wrap": "client *",
    "watch": "workflow * prompt_template sources user_id session_id tenant tag schema",
    "feedback": "call_id final * accepted rating original workflow model prompt_template user_id",
    "flush": "timeout * scores",
    "check": "* workflows name tool_turns",
    "consistency": "fn runs by *",
    "variant": "experiment user_id split *",
    "serve_metrics": "port host *",
    "WatchMiddleware": "app describe *",
    "Source": "text id tenant *",
    "records.Transcript": "answer * sources",
    "masking.Masker": "* key",
    "testing.assert_eval": "golden function * baseline",
    "testing.assert_passed": "*",
    "testing.capture": "*",
    "testing.reset": "*",
    "checks.clear_checks": "*",
}
COMMAND_FLAGS = {
    "ab": "--workflow --models --since --json",
    "calibrate": "--workflow --only --judge-scale --human-scale --gate --detector --json",
    "compare": "--tolerance --rubric-tolerance --pairwise --junit --markdown --json",
    "demo": """--base-url --model --judge --ui --no-ui --metrics-port --host --port --provider-only --traffic-only
        --per-minute --json""",
    "doctor": "--metrics-url --json",
    "drift": "--workflow --all --json",
    "erase": "--dry-run --json",
    "eval": """--model --base-url --prompt --function --out --workflow --preset --gate --param --consistency
        --concurrency --rpm --timeout --no-judge --fresh --junit --markdown --json""",
    "export": "--out -o --workflow --force --json",
    "ingest": "--host --port",
    "move-store": "--from --json",
    "report": "--out -o --days --workflow --examples",
    "rules": "--json",
    "scan": "--threshold --min-scored --sample --seed --synthesize --out --judge --no-judge --worst --jobs --json",
    "serve": "--upstream --host --port --admin-host --admin-port --timeout --grace",
    "ui": "--host --port --allow-host --proxy-header --proxy-from",
    "worker": "--concurrency --admin-host --admin-port",
}
SETTINGS_TOML = """
enabled = true
mode = "sync"
sample_rate = 0.1
store = "sqlite:///contract.db"
store_text = false
retention_days = 7
push_gateway = "127.0.0.1:9091"
secrets = ["first-secret"]
secrets_env = []
canaries = ["first-canary"]
prices.local = { input = 1, cached_input = 0.5, output = 2 }
grounding = { local_model = false, model = "models/nli", max_claims = 2, threads = 1 }

[limits]
pending_calls = 100
pending_megabytes = 10
queued_jobs = 100
store_megabytes = 100
label_sets = 10
cpu_share = 0.5

[judge]
model = "local"
base_url = "http://127.0.0.1:8000/v1"
api_key_env = ""
criteria = ["relevance", "coherence", "factuality", "completeness", "helpfulness", "safety", "tone", "scope"]
rubrics = { brevity = "The answer is short." }
claims = "unsettled"
daily_budget_usd = 1
daily_calls = 10
daily_tokens = 1000
requests_per_minute = 10
concurrency = 1
timeout_seconds = 5
max_retries = 0
max_input_chars = 5000
max_output_tokens = 100

[drift]
enabled = false
webhook = "http://127.0.0.1:8000/alerts"
webhook_tickets = false
ui_url = "http://127.0.0.1:8788"
grafana_url = "http://127.0.0.1:3000"
runbook_url = "http://127.0.0.1:8000/runbook"

[review]
approve_from = 0.9
reject_below = 0.2
random_share = 0.1
audit_share = 0.1
audit_tolerance = 0.1
double_share = 0.1
lease_minutes = 5
probe_share = 0.1

[workflows.trades]
risk = "high"
sample_rate = 1
on_fail = "retry"
max_retries = 2
prompt_as_source = true
schema = { type = "object" }
json = true
allow_fences = true
required = ["symbol"]
min_length = 1
max_length = 100
keywords = ["symbol"]
checks = []
skip_checks = ["pii"]
criteria = ["brevity"]
consistency_runs = 2
review = { approve_from = 0.95 }

[workflows.trades.objectives]
max_parse_failure_rate = 0.1
max_schema_failure_rate = 0.1
max_error_rate = 0.1
max_refusal_rate = 0.1
max_edit_rate = 0.1
max_risky_rate = 0.1
max_mean_latency_seconds = 5
max_cost_per_call_usd = 0.1
severity = "page"
accept = [
    "parse", "schema", "errors", "refusals", "checks", "leaks", "edits", "fields", "risky", "judge", "latency", "cost",
]

[workflows.trades.gates]
preset = "high"
pass_rate = 0.9
accuracy = 0.9
groundedness = 0.9
safety = 1
format = 1
consistency = 0.9
rubric = 4
latency_ms = 1000
cost_usd = 0.1
max_unscored = 0.1
tolerance = 0.1
rubric_tolerance = 0.5
"""
# Each of these also has the labels workflow, model and prompt_template.
CALL_METRIC_LABELS = {
    "calls_total": "status",
    "checks_total": "check outcome",
    "repeat_failures_total": "check",
    "leaks_total": "certainty",
    "retries_total": "outcome",
    "feedback_total": "outcome",
    "field_feedback_total": "field outcome",
    "edit_distance_count": "",
    "risk_score_count": "",
    "verdicts_total": "verdict",
    "tag_verdicts_total": "tag verdict",
    "findings_total": "kind",
    "judge_score_count": "criterion",
    "consistency_score_count": "",
    "tokens_total": "direction",
    "cost_usd_total": "",
    "priced_calls_total": "outcome",
    "served_model_total": "served_model",
    "call_duration_seconds_count": "",
}
PROCESS_METRIC_LABELS = {
    "dropped_total": "reason",
    "internal_errors_total": "part",
    "queue_depth": "",
    "judge_requests_total": "outcome",
    "judge_tokens_total": "direction",
    "judge_budget_used_ratio": "",
}
# Metrics that need streams, reviewers or a priced judge. Dashboards and rules are generated from their definitions.
QUERIED_METRICS = """time_to_first_token_seconds judge_cost_usd_total judge_probes_total
    judge_spearman judge_labels judge_trusted review_backlog audit_overturned_ratio corrected_failure_ratio"""
ALERT_NAMES = """AuditOverturned CallErrors CheckFailures ConfirmedLeak CostPerCall Edits FieldEdits InternalErrors
    JudgeBudgetSpent JudgeNotTrusted JudgeProbesFailing JudgeScores JudgingStopped Latency MostlyFailing ParseFailures
    QueueGrowing RecordsDropped Refusals RiskyVerdicts SchemaFailures SlowDecay SuspectedLeaks TargetDown TrafficGone"""
RECORDING_RULE_NAMES = """counter:increase1m counter:seen drift_age:minutes drift_bad:1m drift_bad:learned
    drift_bad:recent drift_baseline:best drift_baseline:expected drift_decay:rate drift_incident:before drift_score
    drift_total:1m drift_total:learned drift_total:recent edit_rate:1h field_edit_rate:1h
    parse_failure_rate:5m risk_score:1h schema_failure_rate:5m"""
LOG_FIELDS = """call_id run_id trace_id retry_of workflow prompt_template model served_model status error attempts
    finish_reason input_tokens output_tokens cost_usd latency_ms ttft_ms tools failed_checks user_id session_id tenant
    tag"""

# Release 0.1 wrote the values below. The receipt is that of a call that returned TRADE_JSON.
RELEASED_RECEIPT = (
    "lg1.k9kgMDFhMmYwZTkwY2JkNGY1ODZhMmFhMWJkMzljNTYxODaTpnRyYWRlc6tncHQtNG8tbWluaapleHRyYWN0LXY3xCABah8oHQuSxACCpnN5bWJv"
    "bM3w2qhxdWFudGl0ec3I8Q"
)
RELEASED_RUN = """{
"id": "01a2f0e937425ff0da618b78b5b96032", "at": 1799338145.6022937, "golden": "g.jsonl", "workflow": "default",
"model": "gpt-4o-mini", "prompt_hash": null, "commit": null, "judge_version": "local@ab865d80fbd9+d49794",
"status": "pass", "reasons": [], "categories": {}, "gates": [], "notes": [],
"metrics": {"pass_rate": {"value": 1.0, "low": 0.20654931437723745, "high": 1.0, "n": 1},
    "accuracy": {"value": 1.0, "low": 0.20654931437723745, "high": 1.0, "n": 1},
    "rubric": {"value": 5.0, "low": 1.8261972575089498, "high": 5.0, "n": 1}},
"cases": [{"id": "capital", "fingerprint": "ed01060d7104d9e0", "passed": true,
    "scores": {"pass_rate": 1.0, "latency_ms": 2.67, "cost_usd": 2.85e-05, "safety": 1.0, "format": 1.0,
        "correctness": 1.0, "completeness": 1.0, "rubric": 5.0, "accuracy": 1.0},
    "input": "Capital of France?", "expected": "Paris", "output": "Paris"}]
}"""
# Digests of the judge's system message and response schema, on which its version and calibration depend.
EVAL_PROMPT_DIGEST = "d16acea801f11e56"
LIVE_PROMPT_DIGESTS = {"e8317e201654db97", "0b7da2160723e505"}


class CompletionHandler(BaseHTTPRequestHandler):
    """Responds as a judge to the model `local`, and with `server.response_text` to any other model."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        text = self.build_judge_response(request) if request["model"] == "local" else self.server.response_text
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        usage = {"prompt_tokens": 30, "completion_tokens": 40, "total_tokens": 70}
        body = json.dumps({"id": "c1", "model": request["model"], "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def build_judge_response(self, request):
        prompt = json.dumps([request["messages"][0], request["response_format"]], sort_keys=True)
        self.server.prompt_digests.add(hashlib.sha256(prompt.encode()).hexdigest()[:16])
        if claims := json.loads(request["messages"][1]["content"]).get("claims"):
            return json.dumps({key: {"quotes": [], "label": "ungrounded"} for key in claims})
        properties = request["response_format"]["json_schema"]["schema"]["properties"]
        if "overall" in properties:
            return json.dumps({"reason": "Correct.", "correctness": 5, "completeness": 5, "overall": 5})
        return json.dumps({name: {"reason": "Correct.", "score": 5} for name in properties})

    def log_message(self, *_):
        pass


@pytest.fixture
def model_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), CompletionHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.response_text, server.prompt_digests = TRADE_JSON, set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def send_prompt(model_server):
    with llmguard.wrap(openai.OpenAI(base_url=model_server.url, api_key="test", max_retries=0)) as wrapped_client:
        messages = [{"role": "user", "content": "Returns?"}]
        yield lambda: wrapped_client.chat.completions.create(model="gpt-4o-mini", messages=messages)


@pytest.fixture
def invoke_cli(capfd):
    """Return a function that runs `llmguard ARGUMENTS` in this process and returns (exit code, stdout)."""

    def invoke(*arguments):
        capfd.readouterr()
        with patch.object(sys, "argv", ["llmguard", *arguments]), pytest.raises(SystemExit) as exit_info:
            runpy.run_module("llmguard", run_name="__main__")
        return exit_info.value.code, capfd.readouterr().out

    return invoke


def assert_has_attributes(value, names):
    assert [name for name in names.split() if not hasattr(value, name)] == []


def assert_has_keys(container, keys, prefix=""):
    assert [key for key in keys.split() if prefix + key not in container] == []


def test_exports_are_exact():
    assert sorted(llmguard.__all__) == EXPORTS.split()
    assert all(callable(getattr(llmguard, name)) for name in llmguard.__all__)
    assert llmguard.records.Source is llmguard.Source
    assert issubclass(llmguard.CheckFailed, llmguard.LLMGuardError)
    assert issubclass(llmguard.errors.LimitError, llmguard.LLMGuardError)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_keep_names_and_positions(name):
    parameters = inspect.signature(attrgetter(name)(llmguard)).parameters
    positional_names, keyword_names = PARAMETERS[name].split("*")
    assert list(parameters)[: len(positional_names.split())] == positional_names.split()
    assert_has_keys(parameters, keyword_names)


def test_block_call_and_output_attributes(send_prompt):
    outputs = []
    llmguard.check(name="record_output")(outputs.append)
    with llmguard.testing.capture() as captured, llmguard.watch("trades") as block:
        call = llmguard.call_of(send_prompt())
        llmguard.feedback(call.id, accepted=True)
    assert_has_attributes(block, "id receipt status output checks passed calls run_id")
    assert_has_attributes(call, "id receipt status output checks passed run_id")
    assert_has_attributes(call.checks[0], "name outcome reason")
    assert_has_attributes(outputs[0], "text json tool_calls prompt sources workflow tenant")
    assert_has_attributes(outputs[0].prompt, "system query messages")
    assert (len(captured.calls), len(captured.feedback)) == (1, 1)
    assert (call.status, call.output, call.receipt[:4]) == ("ok", TRADE_JSON, "lg1.")


def test_check_failed_attributes(send_prompt):
    llmguard.configure(workflows={"default": {"on_fail": "raise", "max_length": 1}})
    with pytest.raises(llmguard.CheckFailed) as error_info:
        send_prompt()
    assert [failure.name for failure in error_info.value.failures] == ["length"]
    assert error_info.value.reply.choices[0].message.content == TRADE_JSON


def test_consistency_attributes():
    assert_has_attributes(llmguard.consistency(lambda: TRADE_JSON, runs=2), "score answer needs_review fields")


def test_assessment_attributes():
    transcript = llmguard.records.Transcript(POLICY_TEXT, sources=(llmguard.Source(POLICY_TEXT),))
    assessment = llmguard.grounding.assess(transcript)
    assert_has_attributes(assessment, "verdict risk p_hallucinated p_raw claims findings unchecked reason")
    assert_has_attributes(assessment.claims[0], "supported p_unsupported evidence source_id tier")


def test_masker_surrogates_are_stable():
    assert llmguard.masking.Masker(key=b"contract").mask("Write to ada@mail.org") == "Write to <EMAIL_kmazy>"


def test_variant_assignments_are_stable():
    assignments = [llmguard.variant("checkout", user_id, {"a": 1, "b": 1, "c": 2}) for user_id in range(24)]
    assert "".join(assignments) == "abbbccabcaacaabaccccbccc"


@pytest.mark.parametrize("command_name", COMMAND_FLAGS)
def test_command_keeps_flags(invoke_cli, command_name):
    exit_code, help_text = invoke_cli(command_name, "--help")
    assert exit_code == 0
    assert_has_keys(help_text.replace(",", " ").split(), COMMAND_FLAGS[command_name])


def test_every_settings_key_is_accepted():
    Path("llmguard.toml").write_text(SETTINGS_TOML)
    llmguard.configure(push_gateway=None)
    with pytest.raises(llmguard.LLMGuardError, match="no_such_key"):
        llmguard.configure(limits={"no_such_key": 1})


def test_nested_settings_are_read_from_environment(monkeypatch):
    monkeypatch.setenv("LLMGUARD_LIMITS__PENDING_CALLS", "-1")
    with pytest.raises(llmguard.LLMGuardError, match="pending_calls"):
        llmguard.configure()


def test_log_event_keeps_fields(send_prompt):
    with structlog.testing.capture_logs() as events:
        structlog.configure()
        send_prompt()
        assert llmguard.flush(60)
    structlog.reset_defaults()
    (event,) = [event for event in events if event["event"] == "llm_call"]
    assert_has_keys(event, LOG_FIELDS)


def test_metrics_keep_names_and_labels(model_server, send_prompt):
    llmguard.configure(
        judge={"model": "local", "base_url": model_server.url, "claims": "all"},
        canaries=["first-canary"],
        sample_rate=0,
        workflows={"support": {"sample_rate": 1, "consistency_runs": 2}, "trades": {"json": True, "on_fail": "retry"}},
    )
    model_server.response_text = POLICY_TEXT
    with llmguard.watch("support", sources=[POLICY_TEXT], tag="returns"):
        send_prompt()
    llmguard.feedback(workflow="support", original=POLICY_TEXT, final="Returns are not accepted.")
    llmguard.feedback(RELEASED_RECEIPT, final={"symbol": "MSFT", "quantity": 25})
    assert llmguard.flush(120, scores=True)
    assert model_server.prompt_digests == LIVE_PROMPT_DIGESTS

    # Failures count as repeats only while other users' calls pass.
    for user_id, model_server.response_text in [("user-1", "first-canary"), ("user-2", TRADE_JSON)] * 6:
        with llmguard.watch("trades", user_id=user_id):
            send_prompt()
    assert llmguard.flush(60)

    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    actual = {sample.name.removeprefix("llmguard_"): set(sample.labels) for sample in samples}
    expected = {name: f"workflow model prompt_template {labels}" for name, labels in CALL_METRIC_LABELS.items()}
    expected |= PROCESS_METRIC_LABELS
    assert {name: actual.get(name) for name in expected} == {name: set(expected[name].split()) for name in expected}


def test_dashboards_and_rules_query_remaining_metrics():
    paths = [*REPOSITORY_ROOT.glob("grafana/dashboards/*.json"), *REPOSITORY_ROOT.glob("exporters/prometheus/rules/*")]
    assert_has_keys("".join(path.read_text() for path in paths), QUERIED_METRICS, prefix="llmguard_")


def test_rules_keep_names_labels_and_annotations(invoke_cli):
    assert invoke_cli("rules", "output")[0] == 0
    groups = [group for path in Path("output").iterdir() for group in yaml.safe_load(path.read_text())["groups"]]
    rules = [rule for group in groups for rule in group["rules"]]
    assert_has_keys({rule.get("record") for rule in rules}, RECORDING_RULE_NAMES, prefix="llmguard:")
    assert_has_keys({rule.get("alert") for rule in rules}, ALERT_NAMES, prefix="LLMGuard")
    alert = next(rule for rule in rules if rule.get("alert") == "LLMGuardParseFailures")
    assert_has_keys(alert["labels"], "severity kind")
    assert_has_keys(alert["annotations"], "summary dashboard_url calls_url")


def test_released_receipt_identifies_edited_field():
    llmguard.feedback(RELEASED_RECEIPT, final={"symbol": "MSFT", "quantity": 25})
    assert llmguard.flush(60)
    labels = {"workflow": "trades", "model": "gpt-4o-mini", "prompt_template": "extract-v7"}
    for field, outcome in [("symbol", "kept"), ("quantity", "edited")]:
        field_labels = {**labels, "field": field, "outcome": outcome}
        assert REGISTRY.get_sample_value("llmguard_field_feedback_total", field_labels) == 1


def test_released_run_compares_with_new_run(model_server, invoke_cli):
    llmguard.configure(judge={"model": "local", "base_url": model_server.url})
    model_server.response_text = "Paris"
    Path("baseline.json").write_text(RELEASED_RUN)
    Path("g.jsonl").write_text('{"id": "capital", "input": "Capital of France?", "expected": "Paris"}\n')
    invoke_cli("eval", "g.jsonl", "--model", "gpt-4o-mini", "--base-url", model_server.url, "--out", "new.json")
    baseline, new_run = json.loads(RELEASED_RUN), json.loads(Path("new.json").read_text())
    assert new_run["judge_version"] == baseline["judge_version"]
    assert model_server.prompt_digests == {EVAL_PROMPT_DIGEST}
    assert new_run.keys() >= baseline.keys()

    exit_code, output = invoke_cli("compare", "baseline.json", "new.json", "--json")
    assert (exit_code, json.loads(output)["paired"]) == (0, 1)


def test_scan_keeps_json_keys(invoke_cli):
    row = {"answer": POLICY_TEXT.replace("30", "60"), "context": POLICY_TEXT, "tag": "returns", "hallucinated": True}
    Path("rows.jsonl").write_text(json.dumps(row) + "\nnot JSON\n")
    report = json.loads(invoke_cli("scan", "rows.jsonl", "--json")[1])
    assert_has_keys(report, "rows bad_rows rates tags verdicts unscored counts accuracy gate")
    assert_has_keys(report["rows"][0], "id line tag p_hallucinated risk verdict hallucinated unchecked reason findings")
    assert_has_keys(report["rows"][0]["findings"][0], "kind claim evidence severity detail start end")
    assert_has_keys(report["bad_rows"][0], "line reason")
    assert_has_keys(report["rates"], "contradiction ungrounded fabrication miscitation self_contradiction leakage")
    assert_has_keys(report["rates"]["flagged"], "value low high n")
    assert_has_keys(report["verdicts"], "safe review reject unscored")
    assert_has_keys(report["gate"], "exit_code message threshold over")

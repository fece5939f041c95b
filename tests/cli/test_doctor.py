import json
import os
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest
import sqlalchemy as sa
from openai import OpenAI

import llmguard
import llmguard.testing
from llmguard.cli.doctor import run_diagnostics
from llmguard.records import SCORE_JOB, Job
from llmguard.settings import Settings
from llmguard.store import jobs, schema
from llmguard.store.retention import resolve_limits
from tests.support import find_free_port, get_telemetry, wait_until
from tests.support.provider import RawResponse, make_completion
from tests.support.review import add_call, add_unscored_call

KEY = "sk-doctor-0123456789abcdefghij"
READY = '{"ready": true}'


def run_doctor(toml=None, url=None, directory=None):
    if toml is not None:
        Path("llmguard.toml").write_text(toml)
    llmguard.testing.reset()
    return list(run_diagnostics(url, directory))


def get_messages(diagnostics, status, part=None):
    return [
        f"{diagnostic.message} | {diagnostic.fix}"
        for diagnostic in diagnostics
        if diagnostic.status == status and part in (None, diagnostic.part)
    ]


def make_monitored_call(provider, workflow="support", model="gpt-4o-mini", sample_rate=0):
    llmguard.configure(sample_rate=sample_rate)
    client = llmguard.wrap(OpenAI(base_url=provider.url, api_key="none"))
    with llmguard.watch(workflow):
        client.chat.completions.create(model=model, messages=[{"role": "user", "content": "Hi"}])
    assert llmguard.flush(60)


def format_judge_config(provider, model="gpt-4o-2024-08-06"):
    return f'[judge]\nmodel = "{model}"\nbase_url = "{provider.url}"\n'


def test_empty_directory_has_no_problems_and_is_not_modified(run_cli, tmp_path):
    process = run_cli("doctor")
    assert (process.returncode, process.stderr) == (0, "")
    assert "does not exist yet" in process.stdout
    assert process.stdout.endswith("0 problems, 0 warnings.\n")
    assert not list(tmp_path.iterdir())


def test_invalid_setting_is_reported_in_json_with_exit_code_2(run_cli):
    Path("llmguard.toml").write_text("sample_rat = 0.5")
    process = run_cli("doctor", "--json")
    (finding,) = json.loads(process.stdout)["findings"]
    assert process.returncode == 2
    assert (finding["status"], finding["message"]) == ("problem", "unknown setting `sample_rat`")
    assert "llmguard.toml" in finding["fix"]


def test_output_omits_secrets_and_multiprocess_directory_is_not_modified(run_cli, provider, tmp_path):
    provider.answer = RawResponse({"error": {"message": f"Incorrect API key: {KEY}"}}, status=401)
    Path("llmguard.toml").write_text(format_judge_config(provider).replace("//", "//me:hunter2-judge@"))
    Path("noisy.py").write_text("print('hello')\ndef check(output): ...")
    (directory := tmp_path / "metrics").mkdir()
    environment = {
        "OPENAI_API_KEY": KEY,
        "LLMGUARD_STORE": f"postgresql://me:hunter2-store@127.0.0.1:{find_free_port()}/db",
        "LLMGUARD_WORKFLOWS__A__CHECKS": '["noisy:check"]',
        "PROMETHEUS_MULTIPROC_DIR": str(directory),
    }
    process = run_cli(
        "doctor", "--json", "--metrics-url", f"http://me:hunter2-url@127.0.0.1:{find_free_port()}", **environment
    )
    problems = [finding["part"] for finding in json.loads(process.stdout)["findings"] if finding["status"] == "problem"]
    assert problems == ["store", "judge", "metrics"]
    assert KEY not in process.stdout + process.stderr
    assert "hunter2" not in process.stdout + process.stderr
    assert not list(directory.iterdir())


def test_malformed_store_url_is_not_echoed(monkeypatch):
    monkeypatch.setenv("LLMGUARD_STORE", "postgresql://me:hunter2")
    (problem,) = get_messages(run_doctor(), "problem")
    assert "malformed" in problem
    assert "hunter2" not in problem


def test_unimportable_custom_check_is_problem():
    Path("doctors_checks.py").write_text("def polite(output): ...")
    names = '["doctors_checks:polite", "doctors_checks:rude", "nowhere:polite"]'
    diagnostics = run_doctor(f'[workflows.a]\nchecks = {names}\nskip_checks = ["repitition"]')
    assert get_messages(diagnostics, "ok", "checks") == ["doctors_checks:polite imports | None"]
    assert [text.split()[1] for text in get_messages(diagnostics, "problem")] == [
        "doctors_checks:rude",
        "nowhere:polite",
    ]
    assert "did you mean repetition" in get_messages(diagnostics, "warning")[0]


def test_unregistered_check_is_detected_from_traffic(provider):
    Path("llmguard.toml").write_text('[workflows.support]\nchecks = ["polite"]')
    make_monitored_call(provider)
    assert get_messages(run_doctor(), "warning")[0].startswith("polite could not run on 1 call")


def test_similar_workflow_names_are_warning(provider):
    make_monitored_call(provider, "trade-extraction")
    (warning,) = get_messages(run_doctor("[workflows.trade_extraction]\n[workflows.nightly]"), "warning")
    assert warning.startswith("trade_extraction has settings but no calls, and trade-extraction has calls")


def test_world_readable_store_is_warning(store):
    assert not get_messages(run_doctor(), "warning")
    os.chmod(".llmguard/llmguard.db", 0o644)
    assert "chmod 600" in get_messages(run_doctor(), "warning", "store")[0]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("notes.txt", "not a database"), ("notes.txt/x.db", "not a writable directory"), (".", "is a directory")],
)
def test_unusable_store_is_problem(path, cause):
    Path("notes.txt").write_text("Not a database. " * 100)
    assert cause in get_messages(run_doctor(f'store = "sqlite:///{path}"'), "problem", "store")[0]


def test_stale_jobs_are_warning_and_full_queue_is_problem(store):
    with store.write() as db:
        db.execute(schema.jobs.insert().values(call_id="c1", due_at=time.time() - 3600, attempts=0))
    assert "1 call to score, the oldest for 60 minutes" in get_messages(run_doctor(), "warning", "queue")[0]
    assert "queue is full" in get_messages(run_doctor("limits.queued_jobs = 1"), "problem", "queue")[0]


def test_no_tables_are_created_in_empty_postgresql_database(postgres_url):
    assert not get_messages(run_doctor(f'store = "{postgres_url}"'), "problem")
    engine = sa.create_engine(sa.make_url(postgres_url).set(drivername="postgresql+psycopg"), poolclass=sa.NullPool)
    assert sa.inspect(engine).get_table_names() == []


@pytest.mark.parametrize("any_store", ["postgresql"], indirect=True)
def test_postgresql_store_requires_worker(any_store):
    with any_store.write() as db:
        jobs.enqueue_jobs(db, [Job(SCORE_JOB, "c1"), Job(SCORE_JOB, "c2")])
    assert get_messages(run_doctor(), "problem")[0].startswith("2 calls to score, and no worker is running")
    with subprocess.Popen([sys.executable, "-m", "llmguard", "worker", "--admin-port", "0"]) as worker:
        try:
            wait_until(lambda: not get_messages(run_doctor(), "problem"), 120)
        finally:
            worker.terminate()


@pytest.mark.parametrize("any_store", ["postgresql"], indirect=True)
def test_read_only_database_is_problem(any_store, monkeypatch):
    monkeypatch.setenv("PGOPTIONS", "-c default_transaction_read_only=on")
    assert "read-only" in get_messages(run_doctor(), "problem", "store")[0]


def test_responding_judge_is_ok(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    provider.answer = READY
    diagnostics = run_doctor(format_judge_config(provider))
    assert "responds, with the key in OPENAI_API_KEY" in get_messages(diagnostics, "ok", "judge")[0]
    assert (get_messages(diagnostics, "warning"), len(provider.requests)) == ([], 1)


def test_hosted_judge_without_api_key_is_not_contacted(monkeypatch):
    monkeypatch.setattr("llmguard.judge.Judge.ping", lambda _: pytest.fail("unexpected judge request"))
    assert get_messages(run_doctor('judge.model = "gpt-4o-2024-08-06"'), "problem") == [
        "api.openai.com requires an API key | set OPENAI_API_KEY"
    ]


def test_judge_without_json_output_is_problem(provider):
    assert "supports JSON output" in get_messages(run_doctor(format_judge_config(provider)), "problem", "judge")[0]


def test_judge_that_is_alias_of_model_under_test_is_warning(provider):
    make_monitored_call(provider)
    provider.answer = READY
    same_model_warning, alias_warning = get_messages(
        run_doctor(format_judge_config(provider, "gpt-4o-mini")), "warning"
    )
    assert "model under test" in same_model_warning
    assert "alias" in alias_warning


def test_missing_prices_are_warnings_until_configured(provider):
    provider.script("Hi.", make_completion("Hi.", usage=None))
    make_monitored_call(provider, model="home-made")
    make_monitored_call(provider)
    provider.answer = make_completion(READY, model="our-judge")
    warnings = get_messages(run_doctor(format_judge_config(provider, "our-judge")), "warning")
    assert [text.split(" | ")[0] for text in warnings] == [
        "our-judge has no known price, so only daily_calls and daily_tokens cap it",
        "home-made has no known price, so the cost excludes 1 call",
        "1 call of gpt-4o-mini had no usage",
    ]
    assert len(get_messages(run_doctor('prices."home-made" = {input = 0, output = 0}'), "warning")) == 1


def test_unloadable_local_model_is_problem():
    assert (
        "grounding."
        in get_messages(run_doctor('grounding = {local_model = true, model = "."}'), "problem", "grounding")[0]
    )


def test_multiple_workers_require_multiprocess_directory(monkeypatch):
    monkeypatch.setenv("WEB_CONCURRENCY", "4")
    assert "PROMETHEUS_MULTIPROC_DIR" in get_messages(run_doctor(), "problem")[0]
    Path("file").touch()
    assert "not a writable directory" in get_messages(run_doctor(directory="file/metrics"), "problem")[0]
    assert not get_messages(run_doctor(directory="created/by/app"), "problem")
    assert not get_messages(run_doctor(directory="."), "problem")


def test_scrape_reports_calls_and_drops(provider):
    make_monitored_call(provider)
    get_telemetry().record_dropped("queue_full", 3)
    diagnostics = list(run_diagnostics(f"127.0.0.1:{llmguard.serve_metrics(0)}/metrics", None))
    assert "has counted 1 call" in get_messages(diagnostics, "ok", "metrics")[1]
    assert get_messages(diagnostics, "warning")[0].startswith("llmguard has dropped records: queue_full (3)")


def test_scrape_without_llmguard_metrics_is_problem(provider):
    provider.answer = RawResponse(b"<html>Welcome</html>")
    assert "no llmguard_* series" in get_messages(run_doctor(url=provider.url), "problem")[0]


def test_answers_without_sources_are_warning_with_fix(provider):
    make_monitored_call(provider, sample_rate=1)
    summary, reason = get_messages(run_doctor(), "warning", "scoring")
    assert summary.startswith("1 of 1 sampled answer unscored in the last day (100%)")
    assert "no sources | pass `watch(sources=...)`, or put the documents in the prompt" in reason


def test_minority_of_unscored_answers_is_listed_with_cpu_share_and_without_warning(store):
    for number in range(7):
        add_call(store, number)
    for number, reason in enumerate(["cpu_limit", "cpu_limit", "language"], start=7):
        add_unscored_call(store, number, reason)
    summary, cpu_limit, language = get_messages(run_doctor(), "ok", "scoring")
    assert summary.startswith("3 of 10 sampled answers unscored")
    assert "allows 80.0% of the scorable answers | raise `limits.cpu_share`" in cpu_limit
    assert 'grounding.model = "multilingual"' in language


@pytest.mark.parametrize("has_store", [False, True])
def test_unsupported_sqlite_version_is_problem(has_store, request, monkeypatch):
    if has_store:
        request.getfixturevalue("store")
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    assert "this Python uses SQLite 3.22.0" in get_messages(run_doctor(), "problem", "store")[0]


def test_limits_are_those_saved_in_store(store):
    resolve_limits(store, Settings(retention_days=365, limits={"store_megabytes": 50}))
    assert "retained for 365 days, within 50 MB" in get_messages(run_doctor(), "ok", "store")[1]


def test_scrape_reports_multiprocess_variable_set_after_import(monkeypatch, tmp_path):
    get_telemetry()  # Imports prometheus_client.
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    diagnostics = list(run_diagnostics(f"127.0.0.1:{llmguard.serve_metrics(0)}/metrics", None))
    assert "set PROMETHEUS_MULTIPROC_DIR after importing" in get_messages(diagnostics, "problem", "metrics")[0]
    assert get_messages(diagnostics, "warning") == []


def test_scrape_reports_failed_pushes(provider):
    provider.answer = RawResponse(b'llmguard_internal_errors_total{part="push"} 2.0\n')
    assert get_messages(run_doctor(url=provider.url), "warning")[0].startswith("2 Pushgateway requests failed")


def test_judge_deployment_is_priced_by_served_model(provider):
    provider.answer = make_completion(READY, model="gpt-4o-2024-08-06")
    warnings = get_messages(run_doctor(format_judge_config(provider, "our-deployment")), "warning", "judge")
    assert not [warning for warning in warnings if "price" in warning]

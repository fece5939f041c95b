"""Runs `llmguard demo` once, without a terminal, in a directory with unrelated user settings."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest
from starlette.testclient import TestClient

from llmguard.demo.results import read_results
from llmguard.store import Store
from llmguard.web.app import build_app
from tests.support import find_free_port, get_settings

USER_SETTINGS = "invalid TOML"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    home, temp_directory, port = (
        tmp_path_factory.mktemp("home"),
        tmp_path_factory.mktemp("temp_directory"),
        find_free_port(),
    )
    (home / "llmguard.toml").write_text(USER_SETTINGS)
    environment = {
        **os.environ,
        "TMPDIR": str(temp_directory),
        "LLMGUARD_STORE": "sqlite:///user.db",
        "LLMGUARD_ENABLED": "false",
        "PROMETHEUS_MULTIPROC_DIR": str(home),
        "OPENAI_BASE_URL": f"http://127.0.0.1:{find_free_port()}/v1",
        "HTTP_PROXY": f"http://127.0.0.1:{find_free_port()}",
        "NO_PROXY": "",
        "no_proxy": "",
    }
    command = [sys.executable, "-m", "llmguard", "demo", "--metrics-port", str(port)]
    lines, scraped = [], ""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=home, env=environment, text=True, **pipes) as process:
        for line in process.stdout:
            lines.append(line)
            if "last scrape" in line:
                scraped = httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=60).text
    assert process.returncode == 0, "".join(lines)
    (directory,) = temp_directory.glob("llmguard-demo-*")
    store = Store.open(f"sqlite:///{directory / 'llmguard.db'}", create=False)
    with store.read() as db:
        results = read_results(db)
    yield SimpleNamespace(
        text="".join(lines), home=home, directory=directory, store=store, results=results, scraped=scraped
    )
    store.close()


def test_parse_failures_go_from_2_to_15_percent_with_intervals(demo):
    assert re.search(r"extract-v7 +2\.0% +1\.2% to 3\.3% +700\n +extract-v8 +15\.0% +11\.4% to 19\.5% +300", demo.text)


def test_output_shows_most_edited_field_and_recorded_risk(demo):
    risk = demo.results.risk["support_rag"]
    assert "Most edited field: quantity" in demo.text
    assert re.search(rf"support_rag +{risk.mean.value:.2f} .* {risk.flagged.value:.1%} .* 120\n", demo.text)
    assert 0.03 < risk.flagged.value < 0.2


def test_first_alert_names_the_bad_prompt(demo):
    page = demo.results.alerts[0]
    rollout_time = next(minute.start for minute in demo.results.timeline if minute.prompt_template == "extract-v8")
    assert (page.signal, page.workflow, page.prompt_template) == ("parse", "trade_extraction", "extract-v8")
    assert 0 < page.started_at - rollout_time <= 600
    assert f"PAGE: {page.name}" in demo.text


def test_second_alert_names_the_failing_tool_and_its_page_shows_the_tenant_and_the_error(demo):
    _, page = [alert for alert in demo.results.alerts if alert.severity == "page"]
    assert (page.signal, page.workflow, page.subject) == ("tool_errors", "refund_agent", "refund_order")
    assert "Errors of the tool refund_order" in demo.text
    html = TestClient(build_app(demo.store, get_settings()), base_url="http://localhost").get(f"/alerts/{page.id}").text
    assert "shop-eu" in html
    assert "payment gateway timed out" in html


def test_output_ends_with_the_incident_page_which_has_a_cause_and_a_pattern(demo):
    path = re.search(r"http://127.0.0.1:8788(/alerts/\w+)\n(Waiting.*\n)?$", demo.text)[1]
    html = TestClient(build_app(demo.store, get_settings()), base_url="http://localhost").get(path).text
    for text in (demo.text, html):
        assert re.search("Cause:.*extract-v8", text)
        assert re.search("(?i)pattern:.*text precedes the JSON", text)


def test_piped_output_is_plain_short_and_says_what_is_simulated(demo):
    assert demo.text.count("llm_call") == 1
    assert not re.search(r"\x1b|Warning| \n", demo.text)
    assert "simulated provider" in " ".join(demo.text.split())
    assert "simulated clock" in " ".join(demo.text.split())
    assert len(demo.text.splitlines()) < 75


def test_every_call_is_in_the_log_the_store_and_the_last_scrape(demo):
    events = [json.loads(line)["event"] for line in (demo.directory / "log.jsonl").read_text().splitlines()]
    scraped = sum(map(float, re.findall(r"^llmguard_calls_total\{.*\} (.*)", demo.scraped, re.MULTILINE)))
    assert events.count("llm_call") == demo.results.calls == scraped == 1480


def test_user_settings_store_and_metrics_are_not_modified(demo):
    assert [path.name for path in demo.home.iterdir()] == ["llmguard.toml"]
    assert (demo.home / "llmguard.toml").read_text() == USER_SETTINGS


def test_printed_ui_command_opens_demo_store(demo, monkeypatch):
    for name, value in re.findall(r"(LLMGUARD_\w+)=(\S+)", demo.text):
        monkeypatch.setenv(name, value)
    assert get_settings().store == str(demo.store.engine.url)
    client = TestClient(build_app(demo.store, get_settings()), base_url="http://localhost")
    assert "extract-v8" in client.get("/?workflow=trade_extraction&period=24h").text
    assert client.get(demo.results.alerts[0].calls_path).text.count('href="/calls/') >= 45
    assert client.get("/review").status_code == 200
    assert demo.results.waiting_for_review > 0

import os
import subprocess
import sys

import openai
import pytest
import structlog
from hypothesis import settings as hypothesis_settings

import llmguard
import llmguard.testing
from llmguard import settings
from llmguard.runtime import Monitor
from llmguard.store import Store
from llmguard.worker import scheduler
from tests.support import get_telemetry
from tests.support.postgres import PostgresServer
from tests.support.provider import FakeProvider

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis_settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def internal_errors(tmp_path, monkeypatch):
    """Give each test its own directory, settings and metrics, and fail it on any internal error of llmguard."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("LLMGUARD_", "OPENAI_", "OTEL_", "PROMETHEUS_")):
            monkeypatch.delenv(name)
    # Starting a process takes a second, and a test could neither patch it nor see its errors.
    monkeypatch.setattr(Monitor, "uses_background_process", False)
    monkeypatch.setattr(scheduler, "INITIAL_DELAY_SECONDS", 15)
    get_telemetry().captured_errors = internal_errors = []
    yield internal_errors
    llmguard.testing.reset()
    if internal_errors:
        raise internal_errors[0]


@pytest.fixture
def background_process(internal_errors, monkeypatch):
    """Write the store from a background process, as an application does."""
    monkeypatch.setattr(Monitor, "uses_background_process", True)


@pytest.fixture
def provider():
    server = FakeProvider()
    yield server
    server.close()


@pytest.fixture
def client(provider):
    with openai.OpenAI(base_url=provider.url, api_key="test", max_retries=0) as unwrapped_client:
        yield llmguard.wrap(unwrapped_client)


@pytest.fixture
def get_log_events():
    """Return a function that flushes and returns the log events with a given name."""
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])

    def flush_and_get_events(name="llm_call"):
        llmguard.flush(60)
        return [event for event in capture.entries if event["event"] == name]

    yield flush_and_get_events
    structlog.reset_defaults()


@pytest.fixture
def store():
    """Open the default store in the test's directory, which wrapped clients and commands also use."""
    opened = Store.open(settings.Settings().store)
    yield opened
    opened.close()


@pytest.fixture(scope="session")
def postgres():
    server = PostgresServer()
    yield server
    server.remove()


@pytest.fixture
def postgres_url(postgres):
    return postgres.create_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def any_store(request, monkeypatch):
    """Open a SQLite or a PostgreSQL store, and set LLMGUARD_STORE to its URL."""
    url = settings.Settings().store if request.param == "sqlite" else request.getfixturevalue("postgres_url")
    monkeypatch.setenv("LLMGUARD_STORE", url)
    opened = Store.open(url)
    yield opened
    opened.close()


@pytest.fixture
def run_cli():
    """Return a function that runs `llmguard ARGUMENTS` in a subprocess. Its keywords are environment variables."""

    def run_command(*arguments, stdin=None, **environment):
        command = [sys.executable, "-m", "llmguard", *map(str, arguments)]
        return subprocess.run(
            command, input=stdin, env={**os.environ, **environment}, capture_output=True, text=True, timeout=300
        )

    return run_command


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("TESTS_MUST_NOT_SKIP"):
        report.outcome, report.longrepr = "failed", f"a skip is not allowed here: {report.longrepr[-1]}"
    return report

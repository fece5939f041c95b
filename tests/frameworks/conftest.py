import asyncio

import pytest

from tests.frameworks.recipes import ANSWER


@pytest.fixture(autouse=True)
def only_the_provider(internal_errors, provider, monkeypatch):
    """The recipes talk to the simulated provider, and no framework reports to its maker."""
    provider.answer = ANSWER
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", "simulated")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2", "LOGFIRE_SEND_TO_LOGFIRE"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
def loop():
    """The thread's loop, which `run_sync` uses too: an async client's connections belong to one loop."""
    with asyncio.Runner() as runner:
        yield runner.get_loop()

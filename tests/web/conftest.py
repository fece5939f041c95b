"""Chromium, and an `llmguard ui` subprocess for it to open."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import require_program

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    program = require_program("chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


@pytest.fixture
def start_ui(browser, store):
    """Return a function that starts the server and returns `open_page`. Script and CSP errors fail the test."""
    errors = []

    def start_server(**environment):
        environment = {**os.environ, "LLMGUARD_REVIEW__DOUBLE_SHARE": "0", **environment}
        command = [sys.executable, "-m", "llmguard", "ui", "--port", "0"]
        server = stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        url = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]

        def open_page(path, **options):
            page = stack.enter_context(browser.new_context(base_url=url, **options)).new_page()
            page.set_default_timeout(TIMEOUT_MS)
            page.on("pageerror", errors.append)
            page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
            page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
            page.goto(path)
            return page

        return open_page

    with ExitStack() as stack:
        yield start_server
    assert errors == []

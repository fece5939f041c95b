import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager

import httpx
import pytest

from llmguard.demo import rollout, traffic
from llmguard.demo.provider import run_provider_thread
from llmguard.demo.traffic import create_client, request_completion
from llmguard.demo.workflows import BAD_TEMPLATE, GOOD_TEMPLATE, SimulatedUsers
from llmguard.errors import InputError
from llmguard.store import schema
from tests.support import find_free_port, wait_until

TOKEN = "a-token-of-some-length"


@contextmanager
def start_command(*arguments, **environment):
    command = [sys.executable, "-m", "llmguard", *map(str, arguments)]
    with subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_simulated_clock_advances_by_whole_minutes():
    simulated_clock = rollout.SimulatedClock(minutes_ago=10)
    start = simulated_clock()
    simulated_clock.advance_minute()
    assert simulated_clock() // 60 == start // 60 + 1
    assert 540 <= time.time() - start < 720


def test_provider_answers_plain_streamed_and_unknown_prompts():
    with run_provider_thread() as url:
        client = create_client(url, simulated=True)
        order, question = sorted(
            SimulatedUsers().generate_visits(GOOD_TEMPLATE, 1, 1), key=lambda visit: visit.streamed
        )
        assert json.loads(request_completion(client, "m", order)[0].text)["symbol"] in order.sources[0].text
        assert request_completion(client, "m", question)[0].text.endswith(".")
        unknown_visit = order._replace(messages=[{"role": "user", "content": "Hello?"}])
        assert "simulated provider" in request_completion(client, "m", unknown_visit)[0].text
        assert httpx.post(f"{url}/chat/completions", content=b"{").status_code == 400
        assert httpx.post(f"{url}/embeddings", json={}).status_code == 404


def test_traffic_uses_bad_prompt_each_hour_after_baseline():
    assert [minute for minute in range(120) if traffic.get_template(minute) == BAD_TEMPLATE] == [
        *range(15, 25),
        *range(75, 85),
    ]


def test_traffic_rejects_server_that_is_not_a_sidecar(provider):
    with pytest.raises(InputError, match="this server is not one"):
        traffic.send_traffic(provider.url, "m", 60_000, print)


def test_traffic_waits_for_the_sidecar_and_then_sends_labels_sources_and_feedback(store):
    def read_table(table):
        with store.read() as db:
            return db.execute(table.select()).all()

    port = find_free_port()
    traffic_arguments = ("demo", "--traffic-only", "--base-url", f"http://127.0.0.1:{port}/v1", "--per-minute", 1200)
    with (
        start_command("demo", "--provider-only", "--port", 0) as upstream,
        start_command(*traffic_arguments, LLMGUARD_TOKEN=TOKEN) as sender,
    ):
        assert "extract-v7" in sender.stdout.readline()
        assert "did not answer" in sender.stdout.readline()
        serve_arguments = ("serve", "--upstream", upstream.stdout.readline().split()[-1], "--port", port)
        with start_command(*serve_arguments, LLMGUARD_TOKEN=TOKEN, LLMGUARD_SAMPLE_RATE="1"):
            assert sender.stdout.readline() == "The sidecar is answering.\n"
            wait_until(lambda: len(read_table(schema.feedback)) >= 10, 120)
            wait_until(
                lambda: ("support_rag", "safe") in {(row.workflow, row.verdict) for row in read_table(schema.scores)}
            )
            wait_until(lambda: any(row.step == 3 and row.tenant for row in read_table(schema.calls)), 120)
    assert (upstream.returncode, sender.returncode) == (0, 0)
    assert Counter(row.outcome for row in read_table(schema.feedback)).most_common(1)[0][0] == "accepted"
    orders = [row for row in read_table(schema.calls) if row.workflow == "trade_extraction" and row.status == "ok"]
    assert all(row.prompt_template == "extract-v7" and row.user_id and '"parse"' in row.checks for row in orders)

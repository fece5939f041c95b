"""Measure the CPU time and size of the pages of a simulated run and session, at 20 and 200 steps.

usage: python -m benchmarks.timeline_speed
"""

import json
import time

import httpx
from starlette.testclient import TestClient

import llmguard
from benchmarks.canned import create_client, enter_temporary_directory
from benchmarks.run_length import iter_run
from llmguard.settings import Settings
from llmguard.store import Store
from llmguard.web.app import build_app


def record_run(step_count):
    """Send a run through a wrapped client, in a session named after `step_count`, and return the run's id."""
    requests, responses = zip(*iter_run(step_count), strict=True)
    replies = (httpx.Response(200, json=json.loads(body)) for body in responses)
    client = llmguard.wrap(create_client(lambda _: next(replies)))
    with llmguard.watch("agent", session_id=f"session-{step_count}") as block:
        for body in requests:  # `extra_body` skips the SDK's slow conversion of each message.
            client.chat.completions.create(model="gpt-4o-mini", messages=[], extra_body=json.loads(body))
    assert llmguard.flush(120)
    return block.run_id


def main():
    directory = enter_temporary_directory()
    llmguard.configure(workflows={"agent": {"risk": "low", "sample_rate": 1}})
    run_ids = {step_count: record_run(step_count) for step_count in (20, 200)}
    client = TestClient(build_app(Store.open(Settings().store), Settings()), base_url="http://localhost")
    for step_count, run_id in run_ids.items():
        for kind, path in (("run", f"/runs/{run_id}"), ("session", f"/sessions/session-{step_count}")):
            durations = []
            for _ in range(5):
                start_time = time.process_time()
                page = client.get(path).raise_for_status().text
                durations.append(time.process_time() - start_time)
            assert page.count('id="step-') == step_count
            print(f"{kind} of {step_count} steps: {min(durations) * 1000:.0f} ms, {len(page) // 1000} KB")
    directory.cleanup()


if __name__ == "__main__":
    main()

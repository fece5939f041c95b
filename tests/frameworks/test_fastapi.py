import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.frameworks import recipes
from tests.support import find_free_port, wait_until

pytestmark = recipes.require_packages(fastapi="fastapi", gunicorn="gunicorn", uvicorn_worker="uvicorn-worker")

ROUTE, CALLS = "/orders/{number}/summary", 120


def scrape_call_count(port):
    try:
        families = text_string_to_metric_families(httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=30).text)
    except httpx.TransportError:
        return None
    samples = [sample for family in families for sample in family.samples if sample.name == "llmguard_calls_total"]
    return sum(sample.value for sample in samples if sample.labels["workflow"] == ROUTE)


@pytest.mark.parametrize("flags", ["", "--preload"])
def test_totals_are_exact_with_four_workers(flags, store, tmp_path):
    app, command = recipes.get_code_blocks("FastAPI under gunicorn")
    port, metrics_port, log = find_free_port(), find_free_port(), tmp_path / "gunicorn.log"
    Path("app.py").write_text(app.replace("9464", str(metrics_port)))
    command = f"{command.replace('8000', str(port)).strip()} --timeout 300 {flags}"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "TMPDIR": str(tmp_path), "HOME": str(tmp_path)}

    def post(number):
        headers = {"x-user-id": f"user-{number}", "connection": "close"}
        return client.post(ROUTE.format(number=number), headers=headers).json()

    with log.open("w") as errors, subprocess.Popen(["sh", "-c", command], env=environment, stderr=errors) as server:
        try:
            wait_until(lambda: log.read_text().count("Application startup complete") == 4, 240)
            with (
                httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
                ThreadPoolExecutor(12) as pool,
            ):
                assert set(pool.map(post, range(CALLS))) == {recipes.ANSWER}
            wait_until(lambda: scrape_call_count(metrics_port) == CALLS)
            assert {scrape_call_count(metrics_port) for _ in range(8)} == {CALLS}
            wait_until(lambda: len(recipes.get_recorded_calls(store, ROUTE)) == CALLS)
        finally:
            server.terminate()
    users = sorted(call.user_id for call in recipes.get_recorded_calls(store, ROUTE))
    assert users == sorted(f"user-{number}" for number in range(CALLS))
    assert log.read_text().count('"event":"llm_call"') == CALLS
    assert "llmguard_warning" not in log.read_text()

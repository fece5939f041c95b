import asyncio
import json
import resource
import socket
import subprocess
import sys
import threading
from contextlib import closing, suppress

import aiohttp
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from llmguard.store import schema
from tests.support import find_free_port, require_program, wait_until
from tests.support.provider import FakeProvider, RawResponse, make_chat_events, make_stream
from tests.support.servers import API_KEY, CHAT_PATH, CHAT_REQUEST, ServerClient

CHUNKS = make_chat_events("Refunds take five days.")


def iter_with_pause(release):
    yield from CHUNKS[:2]
    release.wait(120)
    yield from CHUNKS[2:]


def is_refusing_connections(port):
    with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
        return False
    return True


def test_curl_is_monitored_and_admin_port_does_not_proxy(processes, provider, tmp_path):
    admin = ServerClient()
    admin.port = find_free_port()
    sidecar = processes.start_sidecar(
        provider.url, "--admin-host", "127.0.0.1", "--admin-port", admin.port
    ).wait_until_ready()
    headers = ["-H", f"Authorization: Bearer {API_KEY}", "-H", "X-LLMGuard-Workflow: support"]
    command = [require_program("curl"), "-sS", "--noproxy", "*", *headers, f"{sidecar.base_url}/chat/completions", "-d"]
    assert subprocess.check_output([*command, json.dumps({**CHAT_REQUEST, "stream": True})]).endswith(b"[DONE]\n\n")
    assert sidecar.send("GET", "/v1/models", headers={"Bad Header": API_KEY}).status == 400

    wait_until(lambda: admin.get_metric_value("llmguard_calls_total", workflow="support", status="ok") == 1)
    assert sidecar.get_metric_value("llmguard_calls_total") == 1
    assert admin.send("GET", "/healthz").status == 200
    assert [admin.send("POST", path, CHAT_REQUEST).status for path in (CHAT_PATH, "/llmguard/feedback")] == [404, 404]
    assert sidecar.stop() == 0
    assert [event["workflow"] for event in sidecar.get_log_events("llm_call")] == ["support"]
    assert not any(API_KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_sigterm_lets_a_stream_finish_and_then_flushes(processes, provider, store):
    sidecar, release = processes.start_sidecar(provider.url).wait_until_ready(), threading.Event()
    provider.script(make_stream(iter_with_pause(release)))
    with closing(sidecar.open("POST", CHAT_PATH, {**CHAT_REQUEST, "stream": True})) as connection:
        reply = connection.getresponse()
        sidecar.child.terminate()
        wait_until(lambda: is_refusing_connections(sidecar.port))
        release.set()
        assert reply.read() == b"".join(CHUNKS)
        assert sidecar.child.wait(50) == 0  # Though the caller keeps its connection open.
    with store.read() as db:
        assert [row.status for row in db.execute(schema.calls.select())] == ["ok"]


def test_stream_exceeding_grace_period_is_recorded_as_aborted(processes, provider):
    sidecar, release = processes.start_sidecar(provider.url, "--grace", 0.1).wait_until_ready(), threading.Event()
    provider.script(make_stream(iter_with_pause(release)))
    with closing(sidecar.open("POST", CHAT_PATH, {**CHAT_REQUEST, "stream": True})) as connection:
        connection.getresponse()
        assert sidecar.stop() == 0
    release.set()
    assert [event["status"] for event in sidecar.get_log_events("llm_call")] == ["aborted"]


def test_thousand_concurrent_streams_with_default_open_file_limit(processes, loop):
    count, arrived, all_open = 1000, [], asyncio.Event()
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 8192), hard_limit))

    async def handle_request(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"".join(CHUNKS[:2]))
        await all_open.wait()
        await response.write(b"".join(CHUNKS[2:]))
        return response

    async def call(session, url):
        async with session.post(url, json={**CHAT_REQUEST, "stream": True}) as reply:
            arrived.append(await reply.content.readany())
            first = arrived[-1]
            if len(arrived) == count:
                all_open.set()
            return first + await reply.read()

    async def call_all(url):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(call(session, url) for _ in range(count)))

    port = find_free_port()
    serve = [
        sys.executable,
        "-m",
        "llmguard",
        "serve",
        "--upstream",
        loop.listen(handle_request).base_url,
        "--port",
        port,
    ]
    sidecar = processes.start(["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh", *serve], port).wait_until_ready()
    assert set(loop.run(call_all(f"{sidecar.base_url}/chat/completions"))) == {b"".join(CHUNKS)}
    wait_until(lambda: sidecar.get_metric_value("llmguard_calls_total", status="ok") == count)


def test_spans_go_to_the_otlp_endpoint_under_the_callers_span(processes, provider):
    with closing(FakeProvider()) as collector:
        collector.answer = RawResponse(b"")
        sidecar = processes.start_sidecar(
            provider.url, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url.removesuffix("/v1")
        ).wait_until_ready()
        sidecar.post_chat({"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
        assert sidecar.stop() == 0
    [exported] = ExportTraceServiceRequest.FromString(collector.requests[0].body).resource_spans
    [span] = exported.scope_spans[0].spans
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("chat gpt-4o-mini", "ab" * 16, "cd" * 8)
    assert "llmguard-sidecar" in str(exported.resource)


@pytest.mark.parametrize(
    ("upstream", "expected_message"),
    [("localhost:8000/v1", "base URL"), ("http://me:hunter2@127.0.0.1/v1", "password"), (None, "already in use")],
)
def test_startup_error_names_its_cause(run_cli, provider, upstream, expected_message):
    process = run_cli("serve", "--upstream", upstream or provider.url, "--port", provider.url.split(":")[2][:-3])
    assert (process.returncode, expected_message in process.stderr, "hunter2" in process.stderr) == (2, True, False)

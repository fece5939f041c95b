"""Sidecars and workers for tests: on a thread of this process, or as real processes."""

import asyncio
import http.client
import json
import os
import subprocess
import sys
import threading
import uuid
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

import llmguard
from llmguard.runtime import get_default_monitor
from llmguard.runtime.server import AccessPolicy
from llmguard.sidecar.proxy import Proxy
from llmguard.sidecar.server import MAX_HEADER_BYTES
from llmguard.sidecar.upstream import Upstream, parse_upstream_url
from llmguard.store import Store, calls, schema
from llmguard.telemetry import admin
from tests.support import find_free_port, get_settings, wait_until

API_KEY = "sk-test-4f9c1b7e2d8a6035aa"
CHAT_REQUEST = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "How long do refunds take?"}]}
CHAT_PATH = "/v1/chat/completions"


@dataclass
class HttpResponse:
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class ServerClient:
    """A client that uses http.client, which sends the request target and headers unmodified."""

    port: int

    @property
    def base_url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def create_client(self, **options):
        return openai.OpenAI(base_url=self.base_url, api_key=API_KEY, **{"max_retries": 0, **options})

    def open(self, method, target, body=None, headers=None):
        """Send a request, and return its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, target, content, headers or {})
        return connection

    def send(self, method, target, body=None, headers=None):
        with closing(self.open(method, target, body, headers)) as connection:
            reply = connection.getresponse()
            return HttpResponse(reply.status, reply.headers, reply.read())

    def post_chat(self, headers=None, **fields):
        return self.send("POST", CHAT_PATH, {**CHAT_REQUEST, **fields}, headers)

    def get_metric_value(self, name, **labels):
        families = text_string_to_metric_families(self.send("GET", "/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class EventLoopThread:
    """An event loop on a thread, and the servers that listen on it."""

    def __init__(self):
        self._loop, self._closers = asyncio.new_event_loop(), []
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

    def listen(self, handler):
        server = ServerClient()
        server_context = admin.run_http_server(handler, "127.0.0.1", 0, max_field_size=MAX_HEADER_BYTES)
        server.port = int(self.run(server_context.__aenter__()).name.rpartition(":")[2])
        self._closers.append(lambda: server_context.__aexit__(None, None, None))
        return server

    def start_sidecar(self, upstream_url, *, timeout=60, address="127.0.0.1", token=""):
        """Start a proxy on loopback. `address` only selects its access policy."""

        monitor = get_default_monitor()

        async def create_upstream():
            return Upstream(parse_upstream_url(upstream_url), timeout, monitor.telemetry)

        upstream = self.run(create_upstream())
        self._closers.append(upstream.close)
        return self.listen(Proxy(monitor, upstream, AccessPolicy(address, token)).handle_request)

    def close(self):
        for closer in reversed(self._closers):
            self.run(closer())
        self.run(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)


class ServerProcess(ServerClient):
    def __init__(self, command, port, environment):
        self.port, self.log = port, Path(f"process-{uuid.uuid4().hex}.log").absolute()
        with self.log.open("wb") as log:
            self.child = subprocess.Popen(command, env={**os.environ, **environment}, stdout=log, stderr=log)

    def wait_until_ready(self, path="/healthz"):
        def is_ready():
            assert self.child.poll() is None, self.log.read_text()
            return self.send("GET", path).status == 200

        wait_until(is_ready, 120)
        return self

    def get_log_events(self, name):
        lines = [json.loads(line) for line in self.log.read_text().splitlines()]
        return [line for line in lines if line["event"] == name]

    def stop(self):
        self.child.terminate()
        return self.child.wait(90)


class ProcessManager:
    def __init__(self):
        self._started = []

    def start(self, command, port, **environment):
        self._started.append(ServerProcess([str(part) for part in command], port, environment))
        return self._started[-1]

    def start_llmguard(self, *arguments, port, **environment):
        return self.start([sys.executable, "-m", "llmguard", *arguments], port, **environment)

    def start_sidecar(self, upstream_url, *arguments, **environment):
        port = find_free_port()
        return self.start_llmguard(
            "serve", "--upstream", upstream_url, "--port", port, *arguments, port=port, **environment
        )

    def start_worker(self, *arguments, **environment):
        port = find_free_port()
        admin_options = ("--admin-host", "127.0.0.1", "--admin-port", port)
        return self.start_llmguard("worker", *admin_options, *arguments, port=port, **environment)

    def close(self):
        for process in self._started:
            process.child.kill()
            process.child.wait()


def wait_for_stored_calls(count):
    """Wait until the store has `count` calls, and return them, oldest first."""
    with closing(Store.open(get_settings().store)) as store:

        def load_calls():
            llmguard.flush(60)
            with store.read() as db:
                ids = db.scalars(schema.calls.select().order_by(schema.calls.c.at)).all()
                return len(ids) >= count and [calls.get_call(db, call_id) for call_id in ids]

        stored_calls = wait_until(load_calls)
    assert len(stored_calls) == count
    return stored_calls

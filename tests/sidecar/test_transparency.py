import gzip
import json
import socket
import threading

import aiohttp
import brotli
import openai
import pytest
import zstandard
from aiohttp import web

import llmguard
from llmguard._utils import compression
from tests.support import find_free_port, get_check_outcomes, get_metric_value
from tests.support.provider import FakeProvider, RawResponse, make_completion
from tests.support.servers import API_KEY, CHAT_PATH, CHAT_REQUEST, wait_for_stored_calls

JSON_MODE = {"response_format": {"type": "json_object"}}
COMPRESSORS = {"gzip": gzip.compress, "br": brotli.compress, "zstd": zstandard.compress}


@pytest.fixture
def other_server():
    server = FakeProvider()
    yield server
    server.close()
    assert server.requests == []


def test_upstream_receives_unchanged_request(sidecar, provider):
    openai.OpenAI(base_url=provider.url, api_key=API_KEY).chat.completions.create(**CHAT_REQUEST)
    sidecar.create_client().chat.completions.create(**CHAT_REQUEST, extra_headers={"X-LLMGuard-Workflow": "support"})
    direct, proxied = provider.requests
    assert (proxied.path, proxied.body) == (direct.path, direct.body)
    del direct.headers["Connection"]
    sent, arrived = ({name.lower(): value for name, value in item.headers.items()} for item in (direct, proxied))
    assert arrived == sent


def test_no_header_is_added_and_hop_by_hop_headers_are_removed(sidecar, provider):
    sidecar.post_chat({"Connection": "X-Hop", "X-Hop": "1", "Proxy-Authorization": "a", "X-Mine": "é".encode()})
    received = provider.requests[0].headers
    assert set(received) == {"Host", "Accept-Encoding", "Content-Length", "X-Mine"}
    assert received["X-Mine"].encode("latin-1") == "é".encode()


@pytest.mark.parametrize("status", [200, 400, 429, 503])
def test_status_headers_and_body_come_back_unchanged(sidecar, provider, status):
    body = json.dumps(make_completion("Five days."), indent=3).encode()
    provider.script(RawResponse(body, status, {"Retry-After": "7", "x-request-id": "req_1", "Set-Cookie": "a=1"}))
    response = sidecar.post_chat()
    assert (response.status, response.body) == (status, body)
    assert [response.headers[name] for name in ("retry-after", "x-request-id", "set-cookie")] == ["7", "req_1", "a=1"]
    [call] = wait_for_stored_calls(1)
    assert (call.id, call.error) == (
        response.headers["X-LLMGuard-Call-Id"],
        None if status == 200 else f"http_{status}",
    )


def test_cookies_are_not_shared_between_requests(loop, provider):
    sidecar = loop.start_sidecar(provider.url.replace("127.0.0.1", "localhost"))  # A cookie jar ignores IP addresses.
    provider.script(RawResponse(make_completion("Hi."), headers={"Set-Cookie": "session=first"}))
    sidecar.post_chat()
    sidecar.post_chat()
    assert "Cookie" not in provider.requests[1].headers


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_compressed_bodies_pass_as_they_are_and_are_still_read(sidecar, provider, encoding):
    request_body, response_body = (
        COMPRESSORS[encoding](json.dumps(item).encode()) for item in (CHAT_REQUEST | JSON_MODE, make_completion("{"))
    )
    provider.script(RawResponse(response_body, headers={"Content-Encoding": encoding}))
    response = sidecar.send("POST", CHAT_PATH, request_body, {"Content-Encoding": encoding})
    assert (provider.requests[0].body, response.body, response.headers["content-encoding"]) == (
        request_body,
        response_body,
        encoding,
    )
    [call] = wait_for_stored_calls(1)
    assert (call.model, get_check_outcomes(call)["parse"]) == ("gpt-4o-mini", "fail")


@pytest.mark.parametrize(
    ("method", "target", "body"),
    [
        ("GET", "/v1/models/org%2Fname?after=a%20b&x=%2F", None),
        ("POST", "/v1/files", bytes(range(256)) * 20_000),
        ("DELETE", "/v1/responses/r1", None),
        ("GET", "/v1/chat/completions", None),
    ],
    ids=["models", "files", "responses", "listing"],
)
def test_other_endpoints_pass_through_unobserved(sidecar, provider, method, target, body):
    provider.script(RawResponse(b"\x00\xff", 201, {"content-type": "audio/mpeg"}))
    response = sidecar.send(method, target, body, {"X-LLMGuard-Workflow": "files"})
    [received] = provider.requests
    assert (received.method, received.path, received.body) == (method, target, body or b"")
    assert "X-LLMGuard-Workflow" not in received.headers
    assert (response.status, response.body, response.headers["X-LLMGuard-Call-Id"]) == (201, b"\x00\xff", None)


def test_base_url_keeps_its_own_path_and_query(loop, provider):
    sidecar = loop.start_sidecar(provider.url.replace("/v1", "/openai/deployments/gpt/?api-version=2024-10-21"))
    sidecar.send("POST", f"{CHAT_PATH}?trace=1", CHAT_REQUEST)
    assert provider.requests[0].path == "/openai/deployments/gpt/chat/completions?api-version=2024-10-21&trace=1"


@pytest.mark.parametrize(
    "target",
    [
        "/v1/../admin",
        "/v1/%2e%2E/admin",
        "/v1/a/..%2f..%2fadmin",
        "/v1/%252e%252e/x",
        "/v1/..;/x",
        "/v1/..\\x",
        "/v1/..",
    ],
)
def test_path_traversal_is_rejected(sidecar, provider, target):
    response = sidecar.send("GET", target)
    assert (response.status, response.json["error"]["code"], provider.requests) == (400, "invalid_path", [])


def test_request_host_does_not_change_upstream(loop, provider, other_server):
    sidecar, host = loop.start_sidecar(provider.url.removesuffix("/v1")), other_server.url.split("/")[2]
    for target in (f"http://{host}/v1/models", f"/v1//{host}/models", f"/v1/@{host}/models", "/v1/file..name"):
        assert sidecar.send("GET", target, headers={"Host": host}).status == 200
    for target in (f"//{host}/v1/models", f"/v1@{host}/models", f"/v1.{host}/"):
        assert sidecar.send("GET", target).status == 404
    assert sidecar.send("CONNECT", host).status == 404
    assert {request.headers["Host"] for request in provider.requests} == {provider.url.split("/")[2]}


@pytest.mark.parametrize("headers", [{}, {"Upgrade": "websocket", "Connection": "Upgrade"}], ids=["plain", "upgrade"])
def test_redirect_is_not_followed(sidecar, provider, other_server, headers):
    provider.script(RawResponse(b"moved", 307, {"Location": other_server.url}))
    response = sidecar.send("GET", "/v1/realtime", headers=headers)
    assert (response.status, response.headers["Location"], response.body) == (307, other_server.url, b"moved")


def test_base_url_without_v1_returns_explanatory_404(sidecar):
    with pytest.raises(openai.NotFoundError, match="base URL must end with"):
        sidecar.create_client().with_options(base_url=sidecar.base_url[:-3]).chat.completions.create(**CHAT_REQUEST)


def test_unreachable_upstream_is_a_502_that_the_sdk_reads(loop):
    with pytest.raises(openai.InternalServerError) as exception_info:
        loop.start_sidecar(f"http://127.0.0.1:{find_free_port()}/v1").create_client().chat.completions.create(
            **CHAT_REQUEST
        )
    [call] = wait_for_stored_calls(1)
    assert (exception_info.value.status_code, exception_info.value.code, call.status) == (
        502,
        "upstream_unreachable",
        "error",
    )
    assert "ConnectionRefusedError" in exception_info.value.message
    assert exception_info.value.response.headers["X-LLMGuard-Call-Id"] == call.id


@pytest.mark.parametrize("target", [CHAT_PATH, "/v1/embeddings"])
def test_upstream_timeout_is_a_504(loop, provider, target):
    release = threading.Event()
    provider.answer = lambda _: release.wait(60) and "Late."
    response = loop.start_sidecar(provider.url, timeout=0.1).send("POST", target, CHAT_REQUEST)
    release.set()
    assert (response.status, response.json["error"]["code"]) == (504, "upstream_timeout")


def test_truncated_response_is_not_forwarded_as_complete(sidecar, provider):
    provider.script(RawResponse(make_completion("Five days."), disconnect=True))
    assert sidecar.post_chat().status == 502
    assert wait_for_stored_calls(1)[0].status == "error"


def test_oversized_request_is_forwarded_with_check_error(sidecar, provider, monkeypatch):
    monkeypatch.setattr("llmguard.sidecar.exchange.MAX_REQUEST_BYTES", 2**20)
    response = sidecar.post_chat(padding="x" * 3 * 2**20)
    assert (response.status, len(provider.requests[0].json["padding"])) == (200, 3 * 2**20)
    assert "over 1 MB" in response.headers["X-LLMGuard-Problem"]
    assert get_check_outcomes(wait_for_stored_calls(1)[0])["request"] == "error"


def test_caller_that_waits_for_100_continue_gets_it(sidecar):
    body = json.dumps(CHAT_REQUEST).encode()
    with socket.create_connection(("127.0.0.1", sidecar.port), 60) as caller, caller.makefile("rb") as replies:
        caller.sendall(b"POST %s HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n" % CHAT_PATH.encode())
        caller.sendall(b"Content-Length: %d\r\n\r\n" % len(body))
        assert replies.readline() + replies.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        caller.sendall(body)
        assert replies.readline() == b"HTTP/1.1 200 OK\r\n"


def test_websocket_passes_both_ways_with_its_protocol_and_close_code(loop):
    async def handle_websocket(request):
        server_socket = web.WebSocketResponse(protocols=["realtime"])
        await server_socket.prepare(request)
        await server_socket.send_str(f"{request.path_qs} {request.headers['Authorization']}")
        await server_socket.send_bytes((await server_socket.receive_bytes())[::-1])
        await server_socket.close(code=4001, message=b"session over")
        return server_socket

    async def call(url):
        options = {"protocols": ["other", "realtime"], "headers": {"Authorization": "Bearer k"}}
        async with aiohttp.ClientSession() as session, session.ws_connect(url, **options) as client_socket:
            await client_socket.send_bytes(b"abc")
            return (
                client_socket.protocol,
                await client_socket.receive_str(),
                await client_socket.receive_bytes(),
                (await client_socket.receive())[1:],
            )

    sidecar = loop.start_sidecar(loop.listen(handle_websocket).base_url)
    received = loop.run(call(f"{sidecar.base_url}/realtime?model=m"))
    assert received == ("realtime", "/v1/realtime?model=m Bearer k", b"cba", (4001, "session over"))


def test_disabled_sidecar_forwards_without_recording(sidecar, provider, monkeypatch, tmp_path):
    monkeypatch.setenv("LLMGUARD_ENABLED", "false")
    response = sidecar.post_chat({"X-LLMGuard-Workflow": "support"})
    assert sidecar.send("POST", "/llmguard/feedback", {"call_id": "a", "accepted": True}).status == 202
    llmguard.flush()
    assert (response.json["choices"][0]["message"]["content"], response.headers["X-LLMGuard-Call-Id"]) == (
        "Hello there.",
        None,
    )
    assert "X-LLMGuard-Workflow" not in provider.requests[0].headers
    assert (get_metric_value("llmguard_calls_total"), list(tmp_path.iterdir())) == (0, [])


@pytest.mark.parametrize(("accepted", "forwarded"), [("gzip, br;q=0.9, zstd", "gzip"), ("br", "identity")])
def test_encoding_without_a_decoder_is_not_requested(sidecar, provider, monkeypatch, accepted, forwarded):
    monkeypatch.setattr(compression, "_import_library", lambda encoding: None)
    sidecar.post_chat({"Accept-Encoding": accepted})
    assert provider.requests[0].headers.get_all("Accept-Encoding") == [forwarded]

import asyncio
import http.client
import json
import threading
import time
from contextlib import closing

import httpx
import pytest
from aiohttp import web

import llmguard
from llmguard.sidecar import disconnects
from tests.support import get_check_outcomes, wait_until
from tests.support.provider import (
    RawResponse,
    encode_events,
    make_chat_events,
    make_chunk,
    make_completion,
    make_stream,
)
from tests.support.servers import CHAT_PATH, CHAT_REQUEST, wait_for_stored_calls

STREAMED = {**CHAT_REQUEST, "stream": True, "response_format": {"type": "json_object"}}


def test_each_chunk_arrives_before_the_next_is_sent(sidecar, provider):
    chunks, received = make_chat_events('{"days": 5}'), threading.Semaphore(0)

    def iter_in_lockstep():
        for data in chunks:
            yield data
            assert received.acquire(timeout=60)

    provider.script(make_stream(iter_in_lockstep()))
    with closing(sidecar.open("POST", CHAT_PATH, STREAMED)) as connection:
        reply = connection.getresponse()
        for data in chunks:
            assert reply.read(len(data)) == data
            received.release()
        assert reply.read() == b""
    [call] = wait_for_stored_calls(1)
    assert (call.id, call.status, call.output_tokens) == (reply.headers["X-LLMGuard-Call-Id"], "ok", 40)
    assert get_check_outcomes(call)["parse"] == "pass"
    assert call.ttft_ms is not None


def test_responses_stream_is_read_too(sidecar):
    kinds = [
        event.type for event in sidecar.create_client().responses.create(model="gpt-4o-mini", input="Hi", stream=True)
    ]
    [call] = wait_for_stored_calls(1)
    assert (kinds[-1], call.status, call.input_tokens) == ("response.completed", "ok", 30)


def test_keepalive_blank_lines_are_forwarded(sidecar, provider):
    seen = threading.Event()

    def iter_keepalives():
        yield b"\n"
        assert seen.wait(60)
        yield json.dumps(make_completion("Five days.")).encode()

    provider.script(RawResponse(iter_keepalives()))
    with closing(sidecar.open("POST", CHAT_PATH, CHAT_REQUEST)) as connection:
        reply = connection.getresponse()
        assert reply.read(1) == b"\n"
        seen.set()
        assert json.load(reply) == make_completion("Five days.")
    assert wait_for_stored_calls(1)[0].status == "ok"


@pytest.mark.parametrize(
    ("sent", "status"),
    [([], "aborted"), (make_chat_events('{"days": 5}')[:2], "aborted"), (make_chat_events('{"days": 5}'), "ok")],
    ids=["before the reply", "in mid-stream", "at the end"],
)
def test_client_disconnect_cancels_upstream_request(loop, monkeypatch, sent, status):
    monkeypatch.setattr(disconnects, "FIRST_OUTPUT_SECONDS", 60)
    requested, cancelled = threading.Event(), threading.Event()

    async def iter_forever(request):
        if sent:
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            await response.write(b"".join(sent))
        requested.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with closing(
        loop.start_sidecar(loop.listen(iter_forever).base_url).open("POST", CHAT_PATH, STREAMED)
    ) as connection:
        assert requested.wait(60)
        if sent:
            connection.getresponse().read(sum(map(len, sent)))
    assert cancelled.wait(30)
    [call] = wait_for_stored_calls(1)
    assert (call.status, call.failed_checks) == (status, [])


def start_hung_sidecar(loop, chunks):
    """Start a sidecar whose upstream sends `chunks` and then hangs. With None, it sends no headers either."""

    async def hang(request):
        if chunks is not None:
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            await response.write(b"".join(chunks))
        await asyncio.Event().wait()

    return loop.start_sidecar(loop.listen(hang).base_url)


@pytest.mark.parametrize(
    "chunks",
    [None, [], [b": processing\n\n"], make_chat_events("Five days.")[:2]],
    ids=["no headers", "no body", "keep-alive only", "in mid-stream"],
)
def test_sdk_timeout_on_a_hung_upstream_is_an_error(loop, chunks):
    client = start_hung_sidecar(loop, chunks).create_client(timeout=1, max_retries=0)
    with pytest.raises(Exception, match="timed out"):
        list(client.chat.completions.create(**CHAT_REQUEST, stream=chunks is not None))
    [call] = wait_for_stored_calls(1)
    assert (call.status, call.error) == ("error", "timeout")


@pytest.mark.parametrize("chunks", [None, make_chat_events("Five days.")[:2]], ids=["no headers", "in mid-stream"])
def test_timeout_of_a_client_without_a_timeout_header_is_an_error(loop, chunks):
    url = start_hung_sidecar(loop, chunks).base_url + "/chat/completions"
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(url, json=STREAMED, timeout=1.5, trust_env=False)
    assert wait_for_stored_calls(1)[0].error == "timeout"


def test_stream_that_the_user_stops_while_it_flows_is_aborted(sidecar, provider):
    def iter_slowly():
        for chunk in make_chat_events("word " * 400):
            time.sleep(0.05)
            yield chunk

    provider.script(make_stream(iter_slowly()))
    with sidecar.create_client(timeout=1).chat.completions.create(**CHAT_REQUEST, stream=True) as stream:
        for _ in range(25):  # For longer than the timeout.
            next(stream)
    assert wait_for_stored_calls(1)[0].status == "aborted"


def test_truncated_upstream_stream_is_truncated_for_client(sidecar, provider):
    chunks = make_chat_events('{"days": 5}')[:2]
    provider.script(make_stream(chunks, disconnect=True))
    with pytest.raises(http.client.IncompleteRead):
        sidecar.send("POST", CHAT_PATH, STREAMED)
    [call] = wait_for_stored_calls(1)
    assert (call.status, call.failed_checks) == ("error", [])


def test_slow_client_applies_backpressure_to_its_own_stream_only(sidecar, provider):
    sent, max_chunk_count = [0], 4000
    [data] = encode_events(make_chunk({"content": "word " * 10_000}))

    def send_large_stream():
        for sent[0] in range(max_chunk_count):
            yield data

    def has_stalled():
        before = sent[0]
        assert all(sidecar.post_chat(stream=True).body.endswith(b"[DONE]\n\n") for _ in range(10))
        return sent[0] == before

    provider.script(make_stream(send_large_stream()))
    with closing(sidecar.open("POST", CHAT_PATH, STREAMED)) as connection:
        reply = connection.getresponse()
        wait_until(has_stalled)
        stalled_count = sent[0]
        assert stalled_count < max_chunk_count / 4
        assert reply.read(len(data) * (stalled_count + 10)) == data * (stalled_count + 10)


@pytest.mark.parametrize("streamed", [False, True])
def test_slow_custom_check_does_not_block_other_calls(sidecar, streamed):
    running, release = threading.Event(), threading.Event()

    @llmguard.check
    def check_slowly(output):
        running.set()
        return release.wait(60)

    llmguard.configure(workflows={"careful": {"checks": ["check_slowly"]}})
    with closing(
        sidecar.open("POST", CHAT_PATH, {**CHAT_REQUEST, "stream": streamed}, {"X-LLMGuard-Workflow": "careful"})
    ):
        assert running.wait(60)
        assert sidecar.send("GET", "/healthz").status == 200
        release.set()
        assert get_check_outcomes(wait_for_stored_calls(1)[0])["check_slowly"] == "pass"

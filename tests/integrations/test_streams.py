import asyncio
import gc
import threading
import time

import httpx
import openai
import pytest

import llmguard
from tests.support import create_completion, get_check_outcomes
from tests.support.provider import encode_events, make_chat_events, make_chunk, make_stream

JSON_MODE = {"stream": True, "response_format": {"type": "json_object"}}
LONG_JSON = '{"text": "' + "many words " * 20 + '"}'


def count_open_connections(client):
    return sum(not connection.is_idle() for connection in client._client._transport._pool.connections)


def close(client):
    with create_completion(client, **JSON_MODE) as chunks:
        next(chunks), next(chunks)


def exit_by_break(client):
    for number, _ in enumerate(create_completion(client, **JSON_MODE)):
        if number == 1:
            break


def skip_iteration(client):
    create_completion(client, **JSON_MODE)


@pytest.mark.parametrize("leave", [close, exit_by_break, skip_iteration])
@pytest.mark.parametrize("in_one_chunk", [False, True])
def test_abandoned_stream_is_one_aborted_call(client, provider, get_log_events, leave, in_one_chunk):
    provider.answer = make_stream([b"".join(make_chat_events(LONG_JSON))]) if in_one_chunk else LONG_JSON
    with llmguard.watch() as call:
        leave(client)
        gc.collect()
    assert [(event["status"], event["failed_checks"]) for event in get_log_events()] == [("aborted", [])]
    assert not call.passed
    assert count_open_connections(client) == 0


@pytest.mark.parametrize("how", ["close", "break", "never read", "cancel"])
def test_abandoned_async_stream_is_one_aborted_call(provider, get_log_events, how):
    released = threading.Event()

    def iter_chunks():
        yield from make_chat_events(LONG_JSON)[:3]
        released.wait(30)

    async def read(client, has_two):
        chunks = await create_completion(client, **JSON_MODE)
        if how == "never read":
            return
        async for each in chunks:
            if each.choices[0].delta.content:
                has_two.set()
                if how != "cancel":
                    break
        if how == "close":
            await chunks.close()

    async def main():
        async with llmguard.wrap(openai.AsyncOpenAI(base_url=provider.url, api_key="test")) as client:
            task = asyncio.create_task(read(client, has_two := asyncio.Event()))
            if how == "cancel":
                await has_two.wait()
                task.cancel()
            await asyncio.wait([task])
            for _ in range(10):
                gc.collect()
                await asyncio.sleep(0.01)
                if not count_open_connections(client):
                    break
            return count_open_connections(client)

    provider.answer = make_stream(iter_chunks())
    assert asyncio.run(main()) == 0
    released.set()
    assert [(event["status"], event["failed_checks"]) for event in get_log_events()] == [("aborted", [])]


def test_stopping_at_the_finish_reason_is_ok_and_checked(client, provider):
    provider.answer = "not json"
    with llmguard.watch() as call, create_completion(client, **JSON_MODE) as chunks:
        next(each for each in chunks if each.choices and each.choices[0].finish_reason)
    assert (call.status, get_check_outcomes(call)["parse"]) == ("ok", "fail")


def test_truncated_stream_is_an_error(client, provider, get_log_events):
    provider.script(
        make_stream(make_chat_events(LONG_JSON)[:3], disconnect=True), make_stream(make_chat_events(LONG_JSON)[:3])
    )
    with pytest.raises(Exception, match=r"(?i)connection"):
        list(create_completion(client, **JSON_MODE))
    list(create_completion(client, **JSON_MODE))
    assert [(event["status"], event["failed_checks"]) for event in get_log_events()] == [("error", [])] * 2


def test_error_while_draining_after_done_is_ignored(get_log_events):
    async def iter_chunks():
        for data in make_chat_events("Hi"):
            yield data

    async def main():
        reply = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=iter_chunks())
        http = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: reply))
        async for _ in await create_completion(
            llmguard.wrap(openai.AsyncOpenAI(api_key="test", http_client=http)), stream=True
        ):
            pass

    asyncio.run(main())
    assert get_log_events()[0]["status"] == "ok"


def test_error_event_is_an_error(client, provider, get_log_events):
    provider.answer = make_stream(
        encode_events(make_chunk({"content": "a"}), {"error": {"code": "overloaded", "message": "later"}})
    )
    with pytest.raises(openai.APIError, match="later"):
        list(create_completion(client, stream=True))
    assert [(event["status"], event["error"]) for event in get_log_events()] == [("error", "overloaded")]


def test_stream_keeps_the_labels_of_the_block_that_started_it(client, get_log_events):
    with llmguard.watch("first") as call:
        chunks = create_completion(client, stream=True)
    assert (call.status, call.checks) == (None, [])
    with llmguard.watch("second"):
        reader = threading.Thread(target=list, args=(chunks,))
        reader.start(), reader.join()
    assert (call.output, get_log_events()[0]["workflow"]) == ("Hello there.", "first")


def test_first_token_time_is_that_of_the_first_content(client, provider, get_log_events):
    def iter_chunks():
        for data in encode_events(
            make_chunk({"role": "assistant"}), make_chunk({"content": "Hi"}), make_chunk({}, "stop")
        ):
            yield data
            time.sleep(0.2)

    provider.answer = make_stream(iter_chunks())
    list(create_completion(client, stream=True))
    (event,) = get_log_events()
    assert 200 <= event["ttft_ms"] < event["latency_ms"]
    assert (event["input_tokens"], event["cost_usd"]) == (None, None)


def test_leak_in_an_aborted_stream_still_counts(client, provider, get_log_events):
    llmguard.configure(canaries=["zebra-7731"])
    provider.answer = make_stream(
        encode_events(make_chunk({"content": "It is zebra-7731"}), *[make_chunk({"content": " and"})] * 5)
    )
    close(client)
    assert [(event["status"], event["failed_checks"]) for event in get_log_events()] == [("aborted", ["secrets"])]

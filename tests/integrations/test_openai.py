import asyncio
import gc
import gzip
import json
import os
import subprocess
import sys

import brotli
import httpx
import openai
import pydantic
import pytest

import llmguard
from llmguard.errors import InputError
from tests.support import create_completion, find_free_port, get_check_outcomes, wait_until
from tests.support.provider import RawResponse, make_chat_events, make_completion, make_response, make_stream

HELLO = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hello?"}]}


class Trade(pydantic.BaseModel):
    symbol: str
    quantity: int = pydantic.Field(gt=0)


def test_call_is_logged_with_documented_fields(client, get_log_events):
    with llmguard.watch("chat", prompt_template="v1", user_id=7, session_id="s1") as call:
        reply = create_completion(client)
    (event,) = get_log_events()
    assert reply.choices[0].message.content == call.output == "Hello there."
    assert call.passed
    assert llmguard.call_of(reply).id == call.id
    assert event["latency_ms"] > 0
    assert event.items() >= {
        "call_id": call.id, "workflow": "chat", "prompt_template": "v1", "model": "gpt-4o-mini", "status": "ok",
        "input_tokens": 30, "output_tokens": 40, "ttft_ms": None, "cost_usd": 2.85e-05, "finish_reason": "stop",
        "tools": [], "failed_checks": [], "user_id": "7", "session_id": "s1", "trace_id": None,
    }.items()  # fmt: skip


def test_wrap_leaves_original_client_unchanged_and_keeps_its_pool_open(provider, get_log_events):
    bare = openai.OpenAI(base_url=provider.url, api_key="test")
    create_completion(bare)
    wrapped = llmguard.wrap(bare)
    create_completion(bare)
    assert type(bare) is openai.OpenAI
    assert isinstance(wrapped, openai.OpenAI)
    assert get_log_events() == []
    del bare
    gc.collect()
    create_completion(wrapped)
    assert len(get_log_events()) == 1


def test_request_body_and_headers_are_unchanged(provider):
    bare = openai.OpenAI(base_url=provider.url, api_key="test")
    earlier = create_completion(bare).choices[0].message
    for each in (bare, llmguard.wrap(bare)):
        messages = (message for message in [earlier, {"role": "user", "content": "é"}])
        list(create_completion(each, messages=messages, temperature=openai.omit, extra_body={"top_k": 3}, stream=True))
    bare_request, wrapped_request = provider.requests[1:]
    assert (wrapped_request.body, wrapped_request.headers.items()) == (bare_request.body, bare_request.headers.items())


def test_each_sdk_method_returns_sdk_type_and_is_recorded_once(client, provider, get_log_events):
    provider.answer = '{"symbol": "AAPL", "quantity": 5}'
    completions = client.chat.completions
    assert completions.with_raw_response.create(**HELLO).parse().choices[0].message.content == provider.answer
    with completions.with_streaming_response.create(**HELLO) as raw:
        assert isinstance(raw.parse(), openai.types.chat.ChatCompletion)
    with completions.with_streaming_response.create(**HELLO, stream=True) as raw:
        assert "data: [DONE]" in list(raw.iter_lines())
    assert completions.parse(**HELLO, response_format=Trade).choices[0].message.parsed.quantity == 5
    with llmguard.watch() as call, completions.stream(**HELLO) as events:
        assert llmguard.call_of(events.get_final_completion()).id == llmguard.call_of(events).id == call.id
    assert client.responses.parse(model="m", input="Hi", text_format=Trade).output_parsed.symbol == "AAPL"
    with client.responses.stream(model="m", input="Hi") as events:
        assert events.get_final_response().output_text == provider.answer
    for derived in (client.with_options(timeout=9), client.copy(), llmguard.wrap(client)):
        assert isinstance(create_completion(derived), openai.types.chat.ChatCompletion)
    assert [(event["status"], event["failed_checks"]) for event in get_log_events()] == [("ok", [])] * 10


def test_async_client_is_monitored_too(provider, get_log_events):
    async def main():
        async with llmguard.wrap(openai.AsyncOpenAI(base_url=provider.url, api_key="test")) as client:

            async def run_workflow(number):
                with llmguard.watch(f"w{number}") as call:
                    await create_completion(client)
                    async for _ in await client.responses.create(model="m", input="Hi", stream=True):
                        pass
                return [each.output for each in call.calls]

            return await asyncio.gather(*map(run_workflow, range(3)))

    assert asyncio.run(main()) == [["Hello there."] * 2] * 3
    assert sorted(event["workflow"] for event in get_log_events()) == ["w0", "w0", "w1", "w1", "w2", "w2"]


def test_azure_clients_are_monitored_and_priced_by_the_model_that_served(provider, get_log_events):
    provider.answer = make_completion("Hi", model="gpt-4o-mini-2024-07-18")
    options = {"azure_endpoint": provider.url, "api_key": "test", "api_version": "2024-10-21"}
    create_completion(llmguard.wrap(openai.AzureOpenAI(**options)).copy(), model="prod")

    async def main():
        async with llmguard.wrap(openai.AsyncAzureOpenAI(**options)) as client:
            await create_completion(client, model="prod")

    asyncio.run(main())
    assert all("/deployments/prod/" in request.path for request in provider.requests)
    assert [(e["model"], e["served_model"], e["cost_usd"]) for e in get_log_events()] == [
        ("prod", "gpt-4o-mini-2024-07-18", 2.85e-05)
    ] * 2


def test_sdk_validation_error_propagates_and_fails_schema_check(client, provider, get_log_events):
    provider.answer = '{"symbol": "ann@example.com", "quantity": 0}'
    with llmguard.watch() as call, pytest.raises(pydantic.ValidationError):
        client.chat.completions.parse(**HELLO, response_format=Trade)
    (reason,) = [check.reason for check in call.checks if check.name == "schema" and check.outcome == "fail"]
    assert "quantity" in reason
    assert get_log_events()[0]["status"] == "ok"


def test_users_httpx_client_with_its_hooks_mounts_and_proxy_still_applies(provider, get_log_events):
    seen = []
    mock = httpx.MockTransport(lambda _: httpx.Response(200, json=make_completion("mounted")))
    http = httpx.Client(
        proxy=provider.url.removesuffix("/v1"),
        mounts={"http://mounted.invalid": mock},
        event_hooks={"response": [lambda response: seen.append(response.status_code)]},
    )
    client = llmguard.wrap(openai.OpenAI(base_url="http://proxied.invalid/v1", api_key="test", http_client=http))
    with llmguard.watch() as call:
        list(create_completion(client, stream=True))
        create_completion(client.with_options(base_url="http://mounted.invalid/v1"))
    assert provider.requests[0].path.startswith("http://proxied.invalid")
    assert [each.output for each in call.calls] == ["Hello there.", "mounted"]
    assert seen == [200, 200]


def test_sdks_retry_is_one_call_with_its_attempts(client, provider, get_log_events):
    provider.script(RawResponse({"error": {}}, 429, {"retry-after-ms": "1"}))
    create_completion(client.with_options(max_retries=2))
    assert [(event["status"], event["attempts"]) for event in get_log_events()] == [("ok", 2)]


def test_failures_raise_the_sdks_exception_and_are_errors(client, provider, get_log_events):
    provider.script(
        RawResponse({"error": {"message": "no"}}, 401),
        RawResponse(b"{}", delay=2),
        RawResponse(b'{"choices"', disconnect=True),
    )
    with pytest.raises(openai.AuthenticationError):
        create_completion(client)
    with pytest.raises(openai.APITimeoutError):
        create_completion(client, timeout=0.5)
    with pytest.raises(openai.APIConnectionError):
        create_completion(client)
    with llmguard.watch() as call, pytest.raises(openai.APIConnectionError):
        create_completion(client.with_options(base_url=f"http://127.0.0.1:{find_free_port()}"))
    assert (call.passed, call.output, call.checks) == (False, "", [])
    assert [event["error"] for event in get_log_events()] == [
        "http_401",
        "APITimeoutError",
        *["APIConnectionError"] * 2,
    ]
    assert {event["status"] for event in get_log_events()} == {"error"}


def test_error_inside_a_200_reply_is_an_error(client, provider, get_log_events):
    provider.answer = {"error": {"code": "overloaded", "message": "later"}}
    create_completion(client)
    assert [(event["status"], event["error"]) for event in get_log_events()] == [("error", "overloaded")]


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("br", brotli.compress)])
def test_compressed_reply_is_read_like_a_plain_one(client, provider, encoding, compress):
    headers, events = {"content-encoding": encoding}, compress(b"".join(make_chat_events("Streamed")))
    provider.script(RawResponse(compress(json.dumps(make_completion("Whole")).encode()), headers=headers))
    provider.script(make_stream([events[:9], events[9:]], headers=headers))
    with llmguard.watch() as call:
        create_completion(client)
        list(create_completion(client, stream=True))
    assert [(each.output, each.passed) for each in call.calls] == [("Whole", True), ("Streamed", True)]


def test_other_endpoints_are_untouched_and_background_responses_are_not_checked(client, provider, get_log_events):
    provider.script(
        {"data": [{"embedding": [0.5], "index": 0}]}, {**make_response("", "queued"), "output": []}, make_response("Hi")
    )
    assert client.embeddings.create(model="e", input="x", encoding_format="float").data[0].embedding == [0.5]
    with llmguard.watch() as call:
        client.responses.retrieve(client.responses.create(model="m", input="Hi", background=True).id)
    assert (len(call.calls), call.checks, len(get_log_events())) == (1, [], 1)


def test_oversized_response_is_returned_with_check_error(client, provider, monkeypatch):
    monkeypatch.setattr("llmguard.pipeline.recorder.MAX_RESPONSE_BYTES", 1000)
    provider.answer = "word " * 1000
    with llmguard.watch() as call:
        assert create_completion(client).choices[0].message.content == provider.answer
    assert (call.status, get_check_outcomes(call), call.passed) == ("ok", {"reply": "error"}, False)


def test_internal_error_is_counted_and_not_raised(client, monkeypatch, internal_errors, get_log_events):
    monkeypatch.setattr("llmguard.checks.check_format", lambda *_: 1 / 0)
    with llmguard.watch() as call:
        assert create_completion(client).choices and create_completion(client).choices
    assert not call.passed
    assert len(get_log_events("llmguard_warning")) == 1
    assert [type(error) for error in internal_errors] == [ZeroDivisionError] * 2
    internal_errors.clear()


def test_wrap_returns_same_client_when_disabled(monkeypatch):
    monkeypatch.setenv("LLMGUARD_ENABLED", "false")
    bare = openai.OpenAI(api_key="test")
    assert llmguard.wrap(bare) is bare
    llmguard.feedback("x", accepted=True)
    assert llmguard.flush()
    assert os.listdir() == []


def test_only_a_client_can_be_wrapped():
    with pytest.raises(InputError, match="not str"):
        llmguard.wrap("client")


def test_import_and_wrap_start_nothing_and_load_nothing_heavy():
    code = """
import logging, os, sys, threading, openai
client, handlers = openai.OpenAI(api_key="test"), list(logging.root.handlers)
before = set(sys.modules)
import llmguard
llmguard.wrap(client)
heavy = {"sqlalchemy", "numpy", "typer", "starlette", "genai_prices", "structlog", "jinja2", "alembic", "rich"}
added = heavy & (sys.modules.keys() - before)
print(added, threading.active_count(), os.listdir(), logging.root.handlers == handlers)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set() 1 [] True"


@pytest.mark.parametrize("has_webhook", [False, True])
def test_no_background_thread_imports_an_http_library(provider, has_webhook):
    """Some SDK releases fail if they find httpx or httpx2 half imported in `sys.modules`."""
    code = f"""
import sys, threading, time, openai, llmguard

def record_import(event, arguments):
    if event == "import" and arguments[0] in ("httpx", "httpx2") and is_background():
        imported.append(arguments[0])

imported, is_background = [], lambda: threading.current_thread() is not threading.main_thread()
sys.addaudithook(record_import)
llmguard.configure(sample_rate=1, drift={{"webhook": {provider.url if has_webhook else None!r}}})
with llmguard.watch(sources=["Hello there."]):
    llmguard.wrap(openai.OpenAI(base_url="{provider.url}", api_key="test")).chat.completions.create(**{HELLO})
assert llmguard.flush(120, scores=True)

from concurrent.futures import ThreadPoolExecutor
from llmguard.runtime import get_default_monitor
from llmguard.store import Store
from llmguard.worker.context import WorkerContext
from llmguard.worker.scheduler import PERIODIC_TASKS

monitor = get_default_monitor()
context = WorkerContext(Store.open(monitor.settings.store), lambda: monitor.settings, monitor.telemetry, time.time)
list(ThreadPoolExecutor(1).map(lambda task: task.function(context), PERIODIC_TASKS))
print(imported)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_exported_names_are_pinned():
    assert [name for name in dir(llmguard) if getattr(llmguard, name)] == [
        "CheckFailed", "LLMGuardError", "Output", "Source", "WatchMiddleware", "call_of", "check", "configure",
        "consistency", "feedback", "flush", "record", "serve_metrics", "variant", "watch", "wrap",
    ]  # fmt: skip


@pytest.mark.parametrize(("min_seconds", "expected"), [(0, ("error", "timeout")), (60, ("aborted", None))])
def test_cancellation_while_the_provider_hangs_is_a_timeout(provider, monkeypatch, min_seconds, expected):
    async def make_call():
        async with llmguard.wrap(openai.AsyncOpenAI(base_url=provider.url, api_key="test")) as client:
            task = asyncio.ensure_future(create_completion(client))
            await asyncio.to_thread(wait_until, lambda: provider.requests)
            await asyncio.wait_for(task, 0.01)

    monkeypatch.setattr("llmguard.integrations.interceptor.MIN_TIMEOUT_SECONDS", min_seconds)
    provider.answer = RawResponse(b"{}", delay=30)
    with llmguard.watch() as block, pytest.raises(TimeoutError):
        asyncio.run(make_call())
    assert (block.status, block.calls[0].error) == expected

import asyncio
import gc
import subprocess
import sys

import pydantic
import pytest
import sqlalchemy as sa

import llmguard
from llmguard.store import schema
from llmguard.testing import capture
from tests.support import get_check_outcomes, sdks, wait_until
from tests.support.provider import RawResponse

pytest.importorskip("google.genai", reason="pip install '.[test-sdks]'")

REQUEST = {"model": sdks.GEMINI_MODEL, "contents": "Hello?"}


class Order(pydantic.BaseModel):
    quantity: int = pydantic.Field(ge=1)
    note: str | None = None


def get_weather(city: str) -> str:
    return f"It is sunny in {city}."


@pytest.fixture
def client(provider):
    provider.answer = sdks.make_candidate("Hello there.")
    return llmguard.wrap(sdks.create_gemini_client(sdks.get_origin(provider)))


def test_each_request_of_automatic_function_calling_is_a_call(provider, client):
    provider.script(sdks.make_candidate({"functionCall": {"name": "get_weather", "args": {"city": "Oslo"}}}))
    with capture() as captured:
        reply = client.chats.create(model=sdks.GEMINI_MODEL, config={"tools": [get_weather]}).send_message("Oslo?")
    first, second = captured.calls
    assert (get_check_outcomes(first)["tool_arguments"], second.output) == ("pass", "Hello there.")
    assert llmguard.call_of(reply).id == second.id


@pytest.mark.parametrize(("text", "outcome"), [('{"quantity": 2, "note": null}', "pass"), ('{"quantity": 0}', "fail")])
def test_response_schema_is_checked(provider, client, text, outcome):
    provider.script(sdks.make_candidate(text))
    config = {"response_mime_type": "application/json", "response_schema": Order}
    reply = client.models.generate_content(**REQUEST, config=config)
    assert get_check_outcomes(llmguard.call_of(reply))["schema"] == outcome


def test_collecting_either_client_leaves_the_other_open(provider, client):
    original = sdks.create_gemini_client(sdks.get_origin(provider))
    llmguard.wrap(original).models.generate_content(**REQUEST)
    gc.collect()
    assert [each.models.generate_content(**REQUEST).text for each in (original, client)] == ["Hello there."] * 2


def test_retries_of_the_sdk_are_attempts_of_one_call(provider, get_log_events):
    retry_options = {"attempts": 2, "initial_delay": 0.001, "jitter": 0.001}
    client = llmguard.wrap(sdks.create_gemini_client(sdks.get_origin(provider), retry_options=retry_options))
    provider.script(RawResponse({"error": {"code": 503}}, 503), sdks.make_candidate("Hello there."))
    client.models.generate_content(**REQUEST)
    assert [(event["status"], event["attempts"]) for event in get_log_events()] == [("ok", 2)]


def test_async_calls_are_recorded_and_retried(provider, client):
    llmguard.configure(workflows={"default": {"keywords": ["there"], "on_fail": "retry"}})
    stream = sdks.make_candidate_stream("Hello ", "there.")
    provider.script(sdks.make_candidate("Hi."), provider.answer, stream, stream)

    async def send_requests():
        async with client.aio as async_client:
            reply = await async_client.models.generate_content(**REQUEST)
            chunks = await async_client.chats.create(model=sdks.GEMINI_MODEL).send_message_stream("Hello?")
            texts = [reply.text, *[chunk.text async for chunk in chunks]]
            async for _ in await async_client.models.generate_content_stream(**REQUEST):
                break
            return texts

    with capture() as captured:
        assert asyncio.run(send_requests()) == ["Hello there.", "Hello ", "there."]
    assert [(call.status, call.passed) for call in captured.calls] == [
        ("ok", False),
        ("ok", True),
        ("ok", True),
        ("aborted", False),
    ]


def test_model_in_the_url_survives_a_process_that_runs_no_exit_hooks(provider, store):
    provider.answer = sdks.make_candidate("Hello there.")
    code = f"""
import os, llmguard
from google import genai
client = llmguard.wrap(genai.Client(api_key="test", http_options={{"base_url": {sdks.get_origin(provider)!r}}}))
client.models.generate_content(**{REQUEST!r})
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)

    def list_models():
        with store.read() as db:
            return db.scalars(sa.select(schema.calls.c.model)).all()

    assert wait_until(list_models) == [sdks.GEMINI_MODEL]


def test_a_client_without_the_request_hook_is_refused(provider, monkeypatch):
    client = sdks.create_gemini_client(sdks.get_origin(provider))
    monkeypatch.delattr(type(client._api_client), "_request_once")
    with pytest.raises(llmguard.LLMGuardError, match=r"install version 2\.0 or later"):
        llmguard.wrap(client)

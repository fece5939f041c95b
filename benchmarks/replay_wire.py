"""Replays recorded exchanges through each SDK's wrapper, sync and async, and compares each with the bare client.

usage: python -m benchmarks.replay_wire EXCHANGES.jsonl
Rows are {api, request, status, content_type, body, expect: {status, output, tools, input_tokens, output_tokens}}.
`api` is the name of a wire format. Rows of Gemini and Bedrock add `path` and `stream`, and a binary body has
`body_encoding: "base64"`.
"""

import asyncio
import base64
import inspect
import json
import logging
import re
import sys
import warnings
from collections.abc import AsyncIterable, Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import openai

import llmguard
import llmguard.testing
from tests.support import sdks
from tests.support.provider import FakeProvider, RawResponse

CHUNK_BYTES = 997
_DATE_HEADER = re.compile(r"\w{3}, \d\d \w{3} \d{4} [\d:]{8} GMT")


@cache
def create_client(provider, api, is_async):
    origin = sdks.get_origin(provider)
    if api == "messages":
        return sdks.create_anthropic_client(origin, "AsyncAnthropic" if is_async else "Anthropic")
    if api == "generate_content":
        return sdks.create_gemini_client(origin)
    if api == "converse":
        return sdks.create_bedrock_client(origin)
    return (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=provider.url, api_key="test", max_retries=0)


def decode_blobs(value, name=None):
    """Convert the body of a Converse request to botocore's parameters."""
    if isinstance(value, dict) and name not in ("input", "json"):
        return {key: decode_blobs(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [decode_blobs(item) for item in value]
    return base64.b64decode(value) if name in ("bytes", "redactedContent") else value


def send_request(client, row, is_async):
    api, request = row["api"], row["request"]
    if api == "converse":
        parameters = {"modelId": unquote(row["path"].split("/")[-2]), **decode_blobs(request)}
        return client.converse_stream(**parameters)["stream"] if row["stream"] else client.converse(**parameters)
    if api == "generate_content":
        models = (client.aio if is_async else client).models
        generate = models.generate_content_stream if row["stream"] else models.generate_content
        model = row["path"].rpartition("/")[2].partition(":")[0]
        return generate(model=model, contents="-", config={"http_options": {"extra_body": request}})
    options = {"model": "m", "stream": bool(request.get("stream")), "extra_body": request}
    if api == "messages":
        return client.beta.messages.create(messages=[], max_tokens=1, **options)
    return (
        client.chat.completions.create(messages=[], **options) if api == "chat" else client.responses.create(**options)
    )


async def replay_exchange(provider, row, *, wrapped, is_async):
    """Return the requests that were sent, and the repr of each object that the application received."""
    body = base64.b64decode(row["body"]) if row.get("body_encoding") else row["body"].encode()
    chunks = [body[start : start + CHUNK_BYTES] for start in range(0, len(body), CHUNK_BYTES)]
    provider.answer, provider.requests = RawResponse(chunks, row["status"], {"content-type": row["content_type"]}), []
    client, received = create_client(provider, row["api"], is_async), []
    try:
        reply = send_request(llmguard.wrap(client) if wrapped else client, row, is_async)
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, AsyncIterable):
            async for chunk in reply:
                received.append(chunk)
        else:
            is_stream = isinstance(reply, Iterator) or type(reply).__name__ == "EventStream"
            received.extend(reply if is_stream else [reply])
    except Exception as error:
        received.append(error)
    sent = [(request.path, request.body) for request in provider.requests]
    return sent, [_DATE_HEADER.sub("", repr(item)) for item in received]


def get_expected_record(row):
    """Return `expect`, plus the iterations that Anthropic bills but omits from its top-level usage."""
    expected = dict(row["expect"])
    if row["api"] == "messages" and '"iterations"' in row["body"]:
        iterations, _ = json.JSONDecoder().raw_decode(row["body"].rpartition('"iterations":')[2].lstrip())
        for usage in iterations or ():
            if usage["type"] in ("compaction", "advisor_message"):
                cache_read, cache_write = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
                expected["input_tokens"] += usage["input_tokens"] + cache_read + cache_write
                expected["output_tokens"] += usage["output_tokens"]
                expected["cache_read_tokens"] += cache_read
                expected["cache_write_tokens"] += cache_write
    return expected


async def find_mismatches(provider, row, is_async):
    with llmguard.testing.capture() as captured:
        wrapped_result = await replay_exchange(provider, row, wrapped=True, is_async=is_async)
    if len(captured.calls) != 1:
        return [f"{len(captured.calls)} calls", *wrapped_result[1]]
    call, usage = captured.calls[0], captured.calls[0].reply.usage
    tools = [tool.name for choice in call.reply.choices[:1] for tool in choice.tool_calls if not tool.legacy]
    actual = {"status": call.status, "output": call.output, "tools": tools}
    actual |= {"input_tokens": usage.input, "output_tokens": usage.output}
    actual |= {"cache_read_tokens": usage.cached or 0, "cache_write_tokens": usage.cache_write or 0}
    mismatches = [key for key, value in get_expected_record(row).items() if actual[key] != value]
    is_unchanged = wrapped_result == await replay_exchange(provider, row, wrapped=False, is_async=is_async)
    return mismatches if is_unchanged else [*mismatches, "changed"]


async def main(path):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    all_rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    provider, mismatch_count = FakeProvider(), 0
    for is_async in (False, True):
        rows = [row for row in all_rows if not (is_async and row["api"] == "converse")]  # botocore has no async client.
        mismatches = {row["id"]: keys for row in rows if (keys := await find_mismatches(provider, row, is_async))}
        mode = "async" if is_async else "sync"
        print(f"{mode}: {len(rows) - len(mismatches)} of {len(rows)} right", mismatches or "")
        mismatch_count += len(mismatches)
    return 1 if mismatch_count else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1])))

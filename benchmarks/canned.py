"""Clients whose provider is a function in this process, so that a benchmark times the client's side alone."""

import json
import os
import sys
import tempfile
import traceback
from contextlib import suppress

import httpx
import openai
import psutil

USAGE = {"prompt_tokens": 30, "completion_tokens": 40}


def create_client(respond, *, is_async=False):
    """Return a client whose transport is `respond`, a function from an httpx request to a response."""
    http_type, client_type = (httpx.AsyncClient, openai.AsyncOpenAI) if is_async else (httpx.Client, openai.OpenAI)
    http_client = http_type(transport=httpx.MockTransport(respond), trust_env=False)
    return client_type(api_key="canned", base_url="http://127.0.0.1/v1", http_client=http_client, max_retries=0)


def build_response(chunks, content_type="application/json", status=200, *, is_async=False):
    async def iter_chunks():
        for chunk in chunks:
            yield chunk

    content = iter_chunks() if is_async else iter(chunks)
    return httpx.Response(status, headers={"content-type": content_type}, content=content)


def build_completion(text, **message):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text, **message}}
    return [json.dumps({"id": "chatcmpl-1", "model": "gpt-4o-mini", "choices": [choice], "usage": USAGE}).encode()]


def build_events(words):
    choices = [{"index": 0, "delta": {"content": word}} for word in words]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    chunks = [{"id": "chatcmpl-1", "model": "gpt-4o-mini", "choices": [choice]} for choice in choices]
    return [*(b"data: %s\n\n" % json.dumps(chunk).encode() for chunk in chunks), b"data: [DONE]\n\n"]


def find_background_process():
    """Return the background process of the store in the working directory, which it inherits."""
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):
            if "llmguard.background" in (process.info["cmdline"] or ()) and process.cwd() == os.getcwd():
                return process
    raise ProcessLookupError("llmguard has no background process in this directory")


def enter_temporary_directory():
    """Change to a temporary directory, which gets the default store and the log."""
    directory = tempfile.TemporaryDirectory(prefix="llmguard-benchmark-", ignore_cleanup_errors=True)
    os.chdir(directory.name)
    sys.stderr = open("log", "w")  # noqa: SIM115
    sys.excepthook = lambda *error: print("".join(traceback.format_exception(*error)))
    return directory

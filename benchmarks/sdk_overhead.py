"""Measures the CPU time that the wrapper and a tracing library add to the caller's thread, for each native SDK.

    pip install openinference-instrumentation-{anthropic,bedrock,google-genai} opentelemetry-instrumentation-botocore
    python -m benchmarks.sdk_overhead [anthropic] [gemini] [bedrock] [bedrock-otel]

The peer is OpenInference, except in `bedrock-otel`, where it is OpenTelemetry's own, which records no content.
The transport is a function in this process. Rounds alternate between the clients. The added time is the median, over
rounds, of the difference between a client's median and the bare client's.
"""

import io
import json
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import httpx
import httpx2
from botocore.awsrequest import AWSResponse
from openinference.instrumentation.anthropic import AnthropicInstrumentor
from openinference.instrumentation.bedrock import BedrockInstrumentor
from openinference.instrumentation.google_genai import GoogleGenAIInstrumentor
from opentelemetry.instrumentation.botocore import BotocoreInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from urllib3 import HTTPResponse

import llmguard
from benchmarks import canned
from tests.support import get_metric_value, sdks

ROUND_COUNT = 15
CALLS_PER_ROUND = 15
MAX_PEER_MICROSECONDS = 300_000  # In one round. OpenInference inspects the stack for each event of a Bedrock stream.
BASE_URL = "http://127.0.0.1"
PROMPT = "Hello? " * 100
WORDS = [f"word{index} " for index in range(100)]
ANSWER = "".join(WORDS)


class Sdk(NamedTuple):
    create_client: Callable
    send_request: Callable  # Takes the client and `is_stream`, and returns a stream's events.
    instrumentor_type: type


def create_http_client(library, stream_marker, response, events):
    """Return a client of `library` that answers with `events` if the URL or the body has `stream_marker`."""
    body = json.dumps(response).encode()

    def handle_request(request):
        if stream_marker in request.url.raw_path + request.content:
            return library.Response(200, headers={"content-type": "text/event-stream"}, content=iter(events))
        return library.Response(200, headers={"content-type": "application/json"}, content=body)

    return library.Client(transport=library.MockTransport(handle_request), trust_env=False)


def create_anthropic_client():
    events = sdks.make_message_stream(sdks.make_message_events(*WORDS)).body
    http_client = create_http_client(httpx2, b'"stream":true', sdks.make_message(ANSWER), events)
    return sdks.create_anthropic_client(BASE_URL, http_client=http_client)


def send_anthropic_request(client, is_stream):
    messages = [{"role": "user", "content": PROMPT}]
    return client.messages.create(model=sdks.CLAUDE_MODEL, max_tokens=999, messages=messages, stream=is_stream)


def create_gemini_client():
    events = sdks.make_candidate_stream(*WORDS).body
    http_client = create_http_client(httpx, b":streamGenerateContent", sdks.make_candidate(ANSWER), events)
    return sdks.create_gemini_client(BASE_URL, httpx_client=http_client)


def send_gemini_request(client, is_stream):
    method = client.models.generate_content_stream if is_stream else client.models.generate_content
    return method(model=sdks.GEMINI_MODEL, contents=PROMPT)


def create_bedrock_client():
    body, frames = json.dumps(sdks.make_converse_response(ANSWER)).encode(), b"".join(sdks.make_converse_frames(*WORDS))

    def handle_request(request, **_):
        content = io.BytesIO(frames if request.url.endswith("converse-stream") else body)
        return AWSResponse(request.url, 200, {}, HTTPResponse(content, preload_content=False))

    client = sdks.create_bedrock_client(BASE_URL)
    client.meta.events.register("before-send", handle_request)
    return client


def send_bedrock_request(client, is_stream):
    request = {"modelId": sdks.NOVA_MODEL, "messages": [{"role": "user", "content": [{"text": PROMPT}]}]}
    return client.converse_stream(**request)["stream"] if is_stream else client.converse(**request)


SDKS = {
    "anthropic": Sdk(create_anthropic_client, send_anthropic_request, AnthropicInstrumentor),
    "gemini": Sdk(create_gemini_client, send_gemini_request, GoogleGenAIInstrumentor),
    "bedrock": Sdk(create_bedrock_client, send_bedrock_request, BedrockInstrumentor),
    "bedrock-otel": Sdk(create_bedrock_client, send_bedrock_request, BotocoreInstrumentor),
}


def measure_calls(sdk, is_stream, client, max_microseconds=math.inf):
    """Return the CPU time of each call on this thread, in microseconds."""
    durations = []
    while len(durations) < CALLS_PER_ROUND and sum(durations) < max_microseconds:
        start_time = time.thread_time()
        reply = sdk.send_request(client, is_stream)
        for _ in reply if is_stream else ():
            pass
        durations.append((time.thread_time() - start_time) * 1e6)
    return durations


def measure_instrumented_calls(sdk, is_stream):
    exporter, instrumentor, tracer_provider = InMemorySpanExporter(), sdk.instrumentor_type(), TracerProvider()
    tracer_provider.add_span_processor(BatchSpanProcessor(exporter))
    instrumentor.instrument(tracer_provider=tracer_provider)
    client = sdk.create_client()  # OpenInference instruments only new Bedrock clients.
    durations = measure_calls(sdk, is_stream, client, MAX_PEER_MICROSECONDS)
    instrumentor.uninstrument()
    tracer_provider.shutdown()
    assert len(exporter.get_finished_spans()) == len(durations)
    return durations


def compare_clients(sdk, is_stream):
    durations = defaultdict(list)
    bare_client, call_count = sdk.create_client(), get_metric_value("llmguard_calls_total", status="ok")
    wrapped_client = llmguard.wrap(bare_client)
    for _ in range(ROUND_COUNT):
        durations["bare"].append(baseline := median(measure_calls(sdk, is_stream, bare_client)))
        durations["llmguard"].append(median(measure_calls(sdk, is_stream, wrapped_client)) - baseline)
        llmguard.flush(60)
        durations["peer"].append(median(measure_instrumented_calls(sdk, is_stream)) - baseline)
    assert get_metric_value("llmguard_calls_total", status="ok") == call_count + ROUND_COUNT * CALLS_PER_ROUND
    bare, ours, peer = map(median, durations.values())
    return f"bare {bare:.0f} µs, llmguard {ours:+.0f}, peer {peer:+.0f}, ratio {ours / peer:.2f}"


def main():
    for name in sys.argv[1:] or SDKS:
        print(f"{name}, one response: {compare_clients(SDKS[name], False)}", flush=True)
        print(f"{name}, a stream of {len(WORDS)} deltas: {compare_clients(SDKS[name], True)}", flush=True)


if __name__ == "__main__":
    with canned.enter_temporary_directory():
        main()

"""One subject of `benchmarks.wrapper_overhead`: a client with a canned provider, which follows commands on stdin.

usage: python overhead_worker.py bare|llmguard|otel|otel-v2 [--container]

It needs only openai, opentelemetry-sdk and its subject, so that it can run in a peer's environment. Linux only.
"""

import importlib
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import openai

httpx = importlib.import_module("httpx" if openai.__version__.startswith("2.") else "httpx2")

PEER_MODULES = {
    "otel": "opentelemetry.instrumentation.genai.openai",
    "otel-v2": "opentelemetry.instrumentation.openai_v2",
}
MODEL = "gpt-4o-mini"
USAGE = {"prompt_tokens": 30, "completion_tokens": 40, "total_tokens": 70}
SENTENCE = "Orders ship within two days, and returns are free for a month. "
INSTRUCTION = "Answer politely, and keep your reply short."
QUESTION = "How long does it usually take for my order to ship, and what does a return cost?"


def build_text(length):
    return (SENTENCE * (length // len(SENTENCE) + 1))[:length]


def encode_body(object_type, choices, **fields):
    return json.dumps(
        {"id": "chatcmpl-1", "object": object_type, "created": 1, "model": MODEL, "choices": choices} | fields
    )


def build_workloads():
    """Return the arguments of `create`, the content type and the response's chunks for each workload."""

    def build_completion(text):
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        return "application/json", [encode_body("chat.completion", [choice], usage=USAGE).encode()]

    short_prompt = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": QUESTION}]
    exchange = [short_prompt[1], {"role": "assistant", "content": build_text(3560)}]
    long_prompt = [short_prompt[0], *exchange * 9, short_prompt[1]]
    document = {"role": "system", "content": f"{INSTRUCTION}\n<document>{build_text(400)}</document>"}
    json_answer = json.dumps({"items": [{"id": index, "text": build_text(80)} for index in range(20)]})
    choices = [[{"index": 0, "delta": {"content": " word"}, "finish_reason": None}]] * 498
    events = [encode_body("chat.completion.chunk", choice) for choice in choices]
    events.append(encode_body("chat.completion.chunk", [{"index": 0, "delta": {}, "finish_reason": "stop"}]))
    events += [encode_body("chat.completion.chunk", [], usage=USAGE), "[DONE]"]
    return {
        "small": ({"messages": short_prompt}, *build_completion(build_text(180))),
        "grounded": ({"messages": [document, short_prompt[1]]}, *build_completion(build_text(180))),
        "32 KB": (
            {"messages": long_prompt, "response_format": {"type": "json_object"}},
            *build_completion(json_answer),
        ),
        "stream": (
            {"messages": short_prompt, "stream": True, "stream_options": {"include_usage": True}},
            "text/event-stream",
            [f"data: {event}\n\n".encode() for event in events],
        ),
    }


def list_helper_processes():
    """Return the other processes whose working directory is this one's. llmguard's are not its children."""
    process_ids = []
    for path in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if os.readlink(path) == os.getcwd() and path.parent.name != str(os.getpid()):
                process_ids.append(int(path.parent.name))
    return process_ids


def get_cpu_seconds(process_id):
    """Read the process's CPU clock, which includes its finished threads. The id is that of clock_getcpuclockid(3)."""
    with suppress(OSError):
        return time.clock_gettime(~process_id << 3 | 2)
    return 0


def is_scorer(process_id):
    return b"llmguard.worker.scorer_server" in Path(f"/proc/{process_id}/cmdline").read_bytes()


def get_resident_megabytes(process_id):
    return int(Path(f"/proc/{process_id}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


class Subject:
    def __init__(self, name):
        self._workloads = build_workloads()
        self._flush_functions = []
        self._helper_ids = []
        http_client = httpx.Client(transport=httpx.MockTransport(self._respond), trust_env=False)
        self._client = openai.OpenAI(api_key="canned", base_url="http://127.0.0.1/v1", http_client=http_client)
        if name != "bare":
            self._instrument(name)

    def run_turn(self, workload, call_count, interval_seconds=0, should_flush=True):
        """Return the CPU microseconds per call, in all and on the calling thread."""
        arguments, self._content_type, self._chunks = self._workloads[workload]
        start_cpu_seconds, start_thread_seconds = self._sum_cpu_seconds(), time.thread_time()
        for _ in range(call_count):
            reply = self._client.chat.completions.create(model=MODEL, **arguments)
            for _ in reply if "stream" in arguments else ():
                pass
            if interval_seconds:
                time.sleep(interval_seconds)
        thread_seconds = time.thread_time() - start_thread_seconds
        for flush in self._flush_functions if should_flush else ():
            flush()
        cpu_seconds = self._sum_cpu_seconds() - start_cpu_seconds
        return {"cpu_us": cpu_seconds * 1e6 / call_count, "caller_us": thread_seconds * 1e6 / call_count}

    def measure_processes(self):
        """Return the memory and the CPU so far. From here on, the CPU of a turn includes the background process."""
        process_ids = list_helper_processes()
        scorer_ids = list(filter(is_scorer, process_ids))
        self._helper_ids = [process_id for process_id in process_ids if process_id not in scorer_ids]
        return {
            "megabytes": get_resident_megabytes(os.getpid()),
            "helper_megabytes": sum(map(get_resident_megabytes, self._helper_ids)),
            "cpu_seconds": self._sum_cpu_seconds(),
            "scorer_megabytes": sum(map(get_resident_megabytes, scorer_ids)),
            "scorer_cpu_seconds": sum(map(get_cpu_seconds, scorer_ids)),
        }

    def _sum_cpu_seconds(self):
        return time.process_time() + sum(map(get_cpu_seconds, self._helper_ids))

    def _respond(self, request):
        return httpx.Response(200, headers={"content-type": self._content_type}, content=iter(self._chunks))

    def _instrument(self, name):
        """Every subject writes to the same kind of tracer provider, whose exporter discards the spans."""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

        class DiscardingExporter(SpanExporter):
            def export(self, spans):
                return SpanExportResult.SUCCESS

        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(DiscardingExporter()))
        trace.set_tracer_provider(provider)
        if name == "llmguard":
            import llmguard

            if "--container" in sys.argv:
                importlib.import_module("llmguard.runtime.lifecycle").is_ending_with_container = lambda: True
            self._client = llmguard.wrap(self._client)
            self._flush_functions.append(lambda: llmguard.flush(60))
        else:
            importlib.import_module(PEER_MODULES[name]).OpenAIInstrumentor().instrument()
        self._flush_functions.append(provider.force_flush)


def main():
    subject = Subject(sys.argv[1])
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Log lines are written, but not shown.
    for line in sys.stdin:
        method_name, arguments = json.loads(line)
        print(json.dumps(getattr(subject, method_name)(*arguments)), flush=True)


if __name__ == "__main__":
    main()

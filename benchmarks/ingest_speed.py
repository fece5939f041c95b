"""Spans per CPU second and peak memory of an OTLP receiver: `llmguard ingest`, and optionally Phoenix.

    python benchmarks/ingest_speed.py [--spans 6000] [--batch-spans 510] [--json] [--phoenix PATH/TO/bin/phoenix]

Each trace has a chain span, a retriever span and an OpenInference LLM span with about 2 KB of text, sent as gzipped
protobuf or JSON. CPU time is counted from the first batch until every call is in the store. CPU time and memory include
llmguard's background process, which writes the store. llmguard has its default settings, except that `--sample-rate`
is 0, because Phoenix does not score answers. Memory is read from /proc, so this runs on Linux only.
"""

import argparse
import gzip
import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import psutil
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

WARM_UP_TRACE_COUNT = 170
SPANS_PER_TRACE = 3
SCHEMA = {"type": "object", "properties": {"summary": {"type": "string"}}, "required": ["summary"]}


def build_attributes(index):
    """Return the attributes of a trace's retriever, LLM and chain spans."""
    document = " ".join(
        f"Region {n} shipped {(n * 37 + index) % 900} orders, and returns were flat." for n in range(30)
    )
    answer = json.dumps({"summary": f"Region 0 shipped {index % 900} orders, and returns were flat in every region."})
    response_format = {"type": "json_schema", "json_schema": {"name": "report", "schema": SCHEMA}}
    model_attributes = {
        "openinference.span.kind": "LLM",
        "llm.model_name": "gpt-4o-mini",
        "llm.invocation_parameters": json.dumps({"model": "gpt-4o-mini", "response_format": response_format}),
        "llm.input_messages.0.message.role": "system",
        "llm.input_messages.0.message.content": "Summarize the report.",
        "llm.input_messages.1.message.role": "user",
        "llm.input_messages.1.message.content": document,
        "llm.output_messages.0.message.role": "assistant",
        "llm.output_messages.0.message.content": answer,
        "llm.token_count.prompt": 450,
        "llm.token_count.completion": 25,
    }
    return (
        {"openinference.span.kind": "RETRIEVER", "retrieval.documents.0.document.content": document},
        model_attributes,
        {"openinference.span.kind": "CHAIN", "user.id": f"user-{index % 50}", "output.value": answer},
    )


def build_batch(trace_count, is_json):
    request = ExportTraceServiceRequest()
    spans = request.resource_spans.add().scope_spans.add().spans
    for index in range(trace_count):
        trace_id, root_id, start_ns = os.urandom(16), os.urandom(8), time.time_ns()
        for position, attributes in enumerate(build_attributes(index)):
            is_root = position == SPANS_PER_TRACE - 1
            span = spans.add(name="span", trace_id=trace_id, span_id=root_id if is_root else os.urandom(8))
            span.parent_span_id = b"" if is_root else root_id
            span.start_time_unix_nano = start_ns + (0 if is_root else position * 1000)
            span.end_time_unix_nano = start_ns + (position + 1) * 1000
            for key, value in attributes.items():
                span.attributes.add(key=key, value={"int_value" if isinstance(value, int) else "string_value": value})
    return json.dumps(MessageToDict(request)).encode() if is_json else request.SerializeToString()


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, process):
    while True:
        with suppress(httpx.TransportError, sqlite3.Error):
            if condition():
                return
        if process.poll() is not None:
            sys.exit(f"the receiver exited with code {process.returncode}")
        time.sleep(0.2)


def count_rows(database, table):
    with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as connection:
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def post_batch(url, trace_count, is_json):
    """Return the size of the body before compression."""
    body = build_batch(trace_count, is_json)
    headers = {"Content-Type": f"application/{'json' if is_json else 'x-protobuf'}", "Content-Encoding": "gzip"}
    content = gzip.compress(body, 1)
    while (response := httpx.post(url, content=content, headers=headers, timeout=120)).status_code in (429, 503):
        time.sleep(float(response.headers.get("Retry-After", 1)))
    response.raise_for_status()
    return len(body)


def find_processes(receiver_pid, directory):
    """Return the receiver, then the processes that it started, which have its working directory."""
    processes = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(directory)]
    return sorted(processes, key=lambda process: process.pid != receiver_pid)


def get_cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def get_peak_megabytes(process):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) // 1024


def measure_receiver(name, command, environment, port, database, table, rows_per_trace, options):
    url, trace_count = f"http://127.0.0.1:{port}", options.batch_spans // SPANS_PER_TRACE
    batch_count = max(1, options.spans // options.batch_spans)
    database.parent.mkdir()
    process = subprocess.Popen(
        command, cwd=database.parent, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        wait_until(lambda: httpx.get(f"{url}/healthz").is_success, process)
        post_batch(f"{url}/v1/traces", WARM_UP_TRACE_COUNT, options.json)
        wait_until(lambda: count_rows(database, table) == WARM_UP_TRACE_COUNT * rows_per_trace, process)
        processes = find_processes(process.pid, database.parent)
        start_seconds = get_cpu_seconds(processes)
        body_bytes = max(post_batch(f"{url}/v1/traces", trace_count, options.json) for _ in range(batch_count))
        row_count = (WARM_UP_TRACE_COUNT + batch_count * trace_count) * rows_per_trace
        wait_until(lambda: count_rows(database, table) == row_count, process)
        cpu_seconds = get_cpu_seconds(processes) - start_seconds
        peaks = " + ".join(str(get_peak_megabytes(item)) for item in processes)
    finally:
        process.terminate()
        process.wait()
    rate = batch_count * trace_count * SPANS_PER_TRACE / cpu_seconds
    print(f"{name}: {rate:,.0f} spans per CPU second; peak of {peaks} MB; bodies of {body_bytes / 2**20:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--spans", type=int, default=6000)
    parser.add_argument("--batch-spans", type=int, default=510, help="12000 makes a protobuf body of 18 MB")
    parser.add_argument("--json", action="store_true", help="send JSON instead of protobuf")
    parser.add_argument("--sample-rate", default="0")
    parser.add_argument("--phoenix", help="the `phoenix` command of an environment with arize-phoenix")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        port, database = find_free_port(), Path(directory, "llmguard", "llmguard.db")
        command = [sys.executable, "-m", "llmguard", "ingest", "--port", str(port)]
        environment = {"LLMGUARD_STORE": f"sqlite:///{database}", "LLMGUARD_SAMPLE_RATE": options.sample_rate}
        measure_receiver("llmguard", command, environment, port, database, "calls", 1, options)
        if options.phoenix:
            port, database = find_free_port(), Path(directory, "phoenix", "phoenix.db")
            environment = {
                "PHOENIX_WORKING_DIR": str(database.parent),
                "PHOENIX_HOST": "127.0.0.1",
                "PHOENIX_PORT": str(port),
                "PHOENIX_GRPC_PORT": str(find_free_port()),
                "PHOENIX_TELEMETRY_ENABLED": "false",
                "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
                "PHOENIX_DISABLE_MODEL_COST_AUTO_UPDATE": "true",
                "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
            }
            command = [options.phoenix, "serve"]
            measure_receiver("Phoenix", command, environment, port, database, "spans", SPANS_PER_TRACE, options)


if __name__ == "__main__":
    main()

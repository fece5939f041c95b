"""Measure the CPU time and storage of an agent run at 20 and 200 steps, and of single calls.

usage: python -m benchmarks.run_length

It drives the two stages directly, in one process: the background work in the application, and the store's writer.
Each request repeats the whole history, so the bytes that a run sends grow with the square of its length.
"""

import json
import os
import random
import time
from unittest.mock import Mock

from benchmarks.canned import build_completion, enter_temporary_directory
from llmguard.checks import CheckRegistry
from llmguard.pipeline.calls import AnalysisServices, LazyRequest
from llmguard.pipeline.labels import TemplateHistory
from llmguard.pipeline.processor import CallProcessor
from llmguard.pipeline.recent_calls import RecentCalls
from llmguard.pipeline.recorder import CallRecorder
from llmguard.pipeline.run_tracker import RunTracker
from llmguard.pipeline.store_writer import StoreWriter
from llmguard.providers import OPENAI_CHAT
from llmguard.records import Scope
from llmguard.settings import Settings
from llmguard.store import Store
from llmguard.store.timeline import load_timeline
from llmguard.telemetry import Telemetry

CALL_COUNT = 400
CALLS_PER_BATCH = 10
WORDS = "order parcel depot shipped delayed invoice the a of was has been to customer warehouse label".split()  # noqa: SIM905
TOOLS = [{"type": "function", "function": {"name": "get_order", "parameters": {"type": "object"}}}]
generator = random.Random(0)


def build_text(word_count):
    return " ".join(generator.choices(WORDS, k=word_count))


def encode_request(messages, **parameters):
    return json.dumps({"model": "gpt-4o-mini", "messages": messages, **parameters}).encode()


def iter_run(step_count):
    """Yield the request and response bodies of a run in which each tool result names the next order."""
    order_id = f"A-{generator.randrange(10**7, 10**8)}"
    messages = [{"role": "system", "content": "You trace orders."}, {"role": "user", "content": f"Trace {order_id}."}]
    for _ in range(step_count - 1):
        function = {"name": "get_order", "arguments": json.dumps({"order_id": order_id})}
        tool_calls = [{"id": f"call_{generator.randbytes(12).hex()}", "type": "function", "function": function}]
        yield encode_request(messages, tools=TOOLS), build_completion(None, tool_calls=tool_calls)[0]
        order_id = f"A-{generator.randrange(10**7, 10**8)}"
        result = json.dumps({"next_order": order_id, "notes": build_text(60)})
        messages.append({"role": "assistant", "tool_calls": tool_calls})
        messages.append({"role": "tool", "tool_call_id": tool_calls[0]["id"], "content": result})
    yield encode_request(messages, tools=TOOLS), build_completion("The parcel is at the depot.")[0]


def iter_single_calls(word_count):
    for _ in range(CALL_COUNT):
        messages = [{"role": "system", "content": "Summarize."}, {"role": "user", "content": build_text(word_count)}]
        yield encode_request(messages), build_completion(build_text(30))[0]


class CallCollector(list):
    def submit_call(self, call, analysis):
        self.append((call, analysis))


def get_store_size(store):
    with store.read() as db:
        return db.exec_driver_sql("PRAGMA page_count").scalar() * db.exec_driver_sql("PRAGMA page_size").scalar()


def measure(exchanges, sample_rate):
    """Return the means per call: KB sent, µs in the application, in the writer and to load timelines, and KB stored."""
    settings = Settings(sample_rate=sample_rate, store=f"sqlite:///{os.urandom(8).hex()}.db")
    telemetry, queued_calls = Telemetry(None, time.time), CallCollector()
    services = AnalysisServices(CheckRegistry(), TemplateHistory(), telemetry, RunTracker())
    processor = CallProcessor(telemetry, [], lambda: b"key")
    writer = StoreWriter(settings.store, telemetry, time.time, RecentCalls(), Mock())
    store = Store.open(settings.store)
    empty_size, seconds, run_ids = get_store_size(store), [0.0, 0.0, 0.0], set()
    for start in range(0, len(exchanges), CALLS_PER_BATCH):
        for request_body, response_body in exchanges[start : start + CALLS_PER_BATCH]:
            request = LazyRequest(OPENAI_CHAT, "", (), request_body)
            recorder = CallRecorder(request, Scope(), "", None, time.time(), settings, services, queued_calls)
            recorder.read_response(200, "application/json", response_body)
            recorder.finish()
        start_time = time.thread_time()
        batch = processor.process(queued_calls, settings)
        queued_calls.clear()
        processed_time = time.thread_time()
        writer.write_calls([batch], settings)
        seconds[0] += processed_time - start_time
        seconds[1] += time.thread_time() - processed_time
        assert not any(call.record.failed_checks for call in batch.calls)
        run_ids.update(call.record.run_id for call in batch.calls)
    start_time = time.thread_time()
    with store.read() as db:
        assert sum(len(load_timeline(db, "run", run_id).steps) for run_id in run_ids) == len(exchanges)
    seconds[2] = time.thread_time() - start_time
    sent_bytes = sum(len(request_body) for request_body, _ in exchanges)
    totals = [sent_bytes / 1000, *(value * 1e6 for value in seconds), (get_store_size(store) - empty_size) / 1000]
    writer.close()
    store.close()
    return [total / len(exchanges) for total in totals]


def main():
    directory = enter_temporary_directory()
    measure([*iter_run(20), *iter_run(20)], 1)  # Imports and caches.
    print(f"{'per call':24}{'KB sent':>10}{'app µs':>10}{'writer µs':>11}{'timeline µs':>13}{'KB stored':>11}")
    workloads = [("single, small", 0, list(iter_single_calls(30))), ("single, 32 KB", 0, list(iter_single_calls(5300)))]
    for sample_rate, title in ((0, "not sampled"), (1, "sampled")):
        for step_count in (20, 200):
            exchanges = [exchange for _ in range(CALL_COUNT // step_count) for exchange in iter_run(step_count)]
            workloads.append((f"{step_count} steps, {title}", sample_rate, exchanges))
    for title, sample_rate, exchanges in workloads:
        sent, application, writer, timeline, stored = measure(exchanges, sample_rate)
        print(f"{title:24}{sent:10.1f}{application:10.0f}{writer:11.0f}{timeline:13.0f}{stored:11.2f}")
    directory.cleanup()


if __name__ == "__main__":
    main()

import json
import time

import pytest

from llmguard.ingest import otlp
from llmguard.ingest.assembler import CallAssembler
from llmguard.pipeline.calls import CallResult
from llmguard.runtime import Monitor
from llmguard.settings import Settings
from tests.support.otlp import encode_protobuf


class AssemblerDriver:
    """Feeds requests to a CallAssembler under a manual clock, and collects the calls that it submits."""

    def __init__(self, monkeypatch, internal_errors):
        self.now = time.time() + 60
        self.calls = []
        self.results: list[CallResult] = []
        self.monitor = Monitor(Settings(sample_rate=0), clock=lambda: self.now, exporters=())
        self.monitor.telemetry.captured_errors = internal_errors
        self.assembler = CallAssembler(self.monitor)
        submit_call = self.monitor.submit_call

        def collect_call(call):
            self.calls.append(call)
            self.results.append(submit_call(call))

        monkeypatch.setattr(self.monitor, "submit_call", collect_call)

    def send(self, *requests, is_json=True):
        for request in requests:
            body = json.dumps(request).encode() if is_json else encode_protobuf(request)
            if "resourceSpans" in request:
                for spans in otlp.decode_span_batches(body, is_json):
                    self.assembler.add_spans(spans)
            else:
                for records in otlp.decode_log_batches(body, is_json):
                    self.assembler.add_logs(records)

    def advance_clock(self, seconds=10):
        self.now += seconds
        self.assembler.submit_expired_calls()

    def list_failures(self):
        """Return the names of the checks that did not pass, for each call."""
        return [[check.name for check in result.checks if check.outcome != "pass"] for result in self.results]


@pytest.fixture
def driver(monkeypatch, internal_errors):
    created = AssemblerDriver(monkeypatch, internal_errors)
    yield created
    created.monitor.shutdown(finish_jobs=False)

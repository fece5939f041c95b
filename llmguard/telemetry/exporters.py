"""The interface of a sink for finished calls, and the exporter that logs them.

To add an exporter, implement `CallExporter` in a new module and list it in `runtime.monitor.DEFAULT_EXPORTERS`.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from llmguard.records import Call
from llmguard.settings import Settings
from llmguard.telemetry.core import LogEvent, Telemetry


class ExportedCall(Struct, frozen=True):
    """A finished call without prompt or reply text."""

    record: Call
    context: contextvars.Context  # The application's context variables at the start of the call.


class CallExporter(Protocol):
    def export(self, calls: Sequence[ExportedCall], settings: Settings) -> None:
        """Receive a batch on the pipeline's thread. Must not block; an exception is counted as an internal error."""


ExporterFactory = Callable[[Telemetry], CallExporter]


class LogExporter:
    """Logs an `llm_call` event for each call.

    Each call is one `llm_call` event with these fields. An unknown value is null.

    - `call_id`, `run_id`, `trace_id`, `retry_of`. A single call's `run_id` is its own id.
    - `workflow`, `prompt_template`, `model` (the requested one), `served_model`.
    - `status`, `attempts`, `finish_reason`, `error` (a kind such as `http_429`, never the provider's message).
    - `input_tokens`, `output_tokens`, `cost_usd`, `latency_ms`, `ttft_ms` (for streams).
    - `tools` and `failed_checks`, as lists of names. The deprecated `function_call` is checked but not listed.
    - `user_id`, `session_id`, `tenant`, `tag`. Personal data in them is replaced by a pseudonym.
    """

    def __init__(self, telemetry: Telemetry) -> None:
        self._log = telemetry.log

    def export(self, calls: Sequence[ExportedCall], settings: Settings) -> None:
        self._log.emit([_build_event(call.record, call.context) for call in calls])


def _build_event(call: Call, context: contextvars.Context) -> LogEvent:
    fields = {
        "event": "llm_call",
        "call_id": call.id,
        "workflow": call.workflow,
        "prompt_template": call.prompt_template,
        "model": call.model,
        "status": call.status,
        "input_tokens": call.input_tokens,
        "output_tokens": call.output_tokens,
        "latency_ms": call.latency_ms,
        "ttft_ms": call.ttft_ms,
        "cost_usd": call.cost_usd,
        "finish_reason": call.finish_reason,
        "tools": list(call.tools),
        "failed_checks": call.failed_checks,
        "user_id": call.user_id,
        "session_id": call.session_id,
        "trace_id": call.trace_id,
        "served_model": call.served_model,
        "error": call.error,
        "attempts": call.attempts,
        "retry_of": call.retry_of,
        "run_id": call.run_id,
        "tenant": call.tenant,
        "tag": call.tag,
    }
    return LogEvent("info", fields, call.at + call.latency_ms / 1000, context)

"""Spans in OpenTelemetry's GenAI conventions, on the application's tracer provider. They contain no text."""

import contextvars
import os
import re
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from llmguard._utils.imports import get_loaded_module
from llmguard.errors import SettingsError
from llmguard.records import Call, Score

_EVALUATION = "gen_ai.evaluation.result"
# Only ids of these known shapes are exported, because any other value might contain user data.
_RESPONSE_ID = re.compile(r"(?:chatcmpl|resp|gen|cmpl|msg)[-_][\w-]{1,100}|[0-9a-f-]{32,36}")
_PROVIDERS = {
    "azure.com": "azure.ai.openai",
    "deepseek.com": "deepseek",
    "groq.com": "groq",
    "mistral.ai": "mistral_ai",
    "perplexity.ai": "perplexity",
    "x.ai": "x_ai",
}


class SpanWriter:
    """Writes to the tracer provider that is current at construction. Create one per batch."""

    def __init__(self) -> None:
        # An application that never imported OpenTelemetry has no tracer provider, so the import is avoided.
        self._trace: Any = get_loaded_module("opentelemetry.trace")
        self._tracer = self._trace and _get_tracer(self._trace.get_tracer_provider())

    def start_call_span(self, timestamp: float, model: str, context: contextvars.Context) -> tuple[Any, str | None]:
        """Start a child of the span that is current in `context`. Return it with its trace id."""
        if not self._tracer:
            return None, None
        span = context.run(
            self._tracer.start_span, f"chat {model}", kind=self._trace.SpanKind.CLIENT, start_time=int(timestamp * 1e9)
        )
        trace_id = span.get_span_context().trace_id
        return span, f"{trace_id:032x}" if trace_id else None

    def end_call_span(self, span: Any, call: Call, response_id: str | None, base_url: str, provider_name: str) -> None:
        if span is None or not span.is_recording():
            return
        attributes = {
            "gen_ai.operation.name": "chat",
            **_get_server_attributes(base_url, provider_name),
            "gen_ai.request.model": call.model,
            "gen_ai.response.model": call.served_model,
            "gen_ai.response.id": response_id if _RESPONSE_ID.fullmatch(response_id or "") else None,
            "gen_ai.response.finish_reasons": call.finish_reason and (call.finish_reason,),
            "gen_ai.usage.input_tokens": call.input_tokens,
            "gen_ai.usage.output_tokens": call.output_tokens,
            "gen_ai.conversation.id": call.session_id,
            "error.type": call.error,
            "llmguard.call_id": call.id,
            "llmguard.workflow": call.workflow,
            "llmguard.prompt_template": call.prompt_template,
            "llmguard.status": call.status,
            "llmguard.cost_usd": call.cost_usd,
        }
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        end_time = int((call.at + call.latency_ms / 1000) * 1e9)
        for check in call.checks:
            if check.outcome != "pass":
                span.add_event(_EVALUATION, _build_evaluation(check.name, check.outcome), end_time)
        if call.status == "error":
            span.set_status(self._trace.StatusCode.ERROR)
        span.end(end_time)

    def write_score_span(self, call: Call, score: Score) -> None:
        """Write the evaluation events on a span of their own, because the call's span has already ended."""
        if not self._tracer:
            return
        attributes = {"llmguard.call_id": call.id, "llmguard.workflow": call.workflow}
        if call.trace_id:
            attributes["llmguard.trace_id"] = call.trace_id
        span = self._tracer.start_span("llmguard score", attributes=attributes)
        span.add_event(_EVALUATION, _build_evaluation("grounding", score.assessment.verdict, score.assessment.risk))
        for judge_score in score.judged:
            label = "unscored" if judge_score.score is None else "scored"
            span.add_event(_EVALUATION, _build_evaluation(judge_score.criterion, label, judge_score.score))
        span.end()


def _build_evaluation(name: str, label: str, value: float | None = None) -> dict[str, Any]:
    event: dict[str, Any] = {"gen_ai.evaluation.name": name, "gen_ai.evaluation.score.label": label}
    return event if value is None else {**event, "gen_ai.evaluation.score.value": value}


@lru_cache(maxsize=1)
def _get_tracer(provider: Any) -> Any:
    return provider.get_tracer("llmguard")


@lru_cache(maxsize=64)
def _get_server_attributes(base_url: str, default_provider: str) -> dict[str, Any]:
    host = urlsplit(base_url).hostname
    provider = _PROVIDERS.get(".".join((host or "").split(".")[-2:]), default_provider)
    return {"gen_ai.provider.name": provider, "server.address": host}


def configure_otlp_export(service: str) -> None:
    """Set a tracer provider for one of llmguard's own processes, if an OTLP endpoint variable is set."""
    if not _get_otlp_variable("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return
    if _get_otlp_variable("PROTOCOL") not in ("", "http/protobuf"):
        raise SettingsError("llmguard exports spans as http/protobuf: unset OTEL_EXPORTER_OTLP_PROTOCOL, use port 4318")
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    except ImportError:
        raise SettingsError("OTEL_EXPORTER_OTLP_ENDPOINT is set: install llmguard-monitor[otlp]") from None
    from opentelemetry import trace
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": service}))
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


def _get_otlp_variable(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")

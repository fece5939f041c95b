"""Build the `Call` record of a completed call: its outcome, its request's parameters and its position in its run."""

import os
import re
import zlib
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from llmguard._utils.imports import get_loaded_module
from llmguard.pipeline.calls import CallAnalysis, CompletedCall
from llmguard.pipeline.labels import MAX_IDENTIFIER_LENGTH, sanitize_identifier, sanitize_name
from llmguard.pipeline.run_keys import get_run_sampling_value
from llmguard.records import Call, ToolResult
from llmguard.settings import Settings

# After this many steps a run's calls are sampled one by one, so that a block around a whole program still has a sample.
MAX_WHOLE_RUN_STEPS = 1000
MAX_OFFERED_TOOLS_LENGTH = 400
_GENERATED_ID = re.compile(r"[0-9a-f]{32}")
_VERSION = re.compile(r"[\w.+-]{1,64}")
_RELEASE_VARIABLES = ("SENTRY_RELEASE", "DD_VERSION", "K_REVISION")


def build_call_record(call: CompletedCall, analysis: CallAnalysis, trace_id: str | None, release: str | None) -> Call:
    """Return the record of `call` for exporters, metrics and the store. It contains no prompt or reply text."""
    request, reply, scope, choice = call.request, call.reply, call.scope, analysis.choice
    labels, step = analysis.get_labels(), analysis.get_run_step()
    assert step is not None
    secrets = analysis.settings.registered_secrets + request.secrets
    sample_rate = analysis.settings.get_sample_rate(scope.workflow)
    run_id, tool_calls, tools = step.run_id, choice.tool_calls, request.tools
    if run_id is not call.id and not _GENERATED_ID.fullmatch(run_id):
        run_id = sanitize_identifier(run_id, secrets)
    release = scope.release or release
    return Call(
        id=call.id,
        at=call.timestamp,
        workflow=labels.workflow,
        model=labels.model,
        prompt_template=labels.prompt_template,
        status=call.status,
        latency_ms=round(call.latency_seconds * 1000, 2),
        checks=tuple(analysis.get_checks()),
        error=call.error,
        served_model=reply.model and _sanitize(reply.model, secrets),
        input_tokens=reply.usage.input,
        output_tokens=reply.usage.output,
        ttft_ms=None if call.first_token_seconds is None else round(call.first_token_seconds * 1000, 2),
        cost_usd=analysis.compute_cost(),
        finish_reason=choice.finish_reason and _sanitize(choice.finish_reason, secrets),
        tools=tuple([_sanitize(tool.name, secrets) for tool in tool_calls if not tool.legacy]) if tool_calls else (),
        attempts=call.attempts,
        retry_of=call.retry_of,
        run_id=run_id,
        user_id=scope.user_id and sanitize_identifier(scope.user_id, secrets),
        session_id=scope.session_id and sanitize_identifier(scope.session_id, secrets),
        tenant=scope.tenant and _sanitize(scope.tenant, secrets),
        tag=scope.tag and _sanitize(scope.tag, secrets),
        trace_id=call.trace_id or trace_id,
        sample_rate=sample_rate,
        sampled=is_sampled(call.id, run_id, step.totals.steps, sample_rate),
        temperature=request.temperature,
        max_tokens=request.max_output_tokens,
        offered_tools=_join_tool_names(tuple(tools), secrets) if tools else None,
        provider_host=_get_host(call.base_url, secrets),
        release=release and _sanitize_release(release, secrets),
        input_bytes=call.request_size,
        step=step.totals.steps,
        tool_results=step.tool_results and _sanitize_results(step.tool_results, secrets),
        history_key=step.history_key,
        response_key=step.response_key,
    )


def is_sampled(call_id: str, run_id: str, step: int, sample_rate: float) -> bool:
    """Return whether a call is in the random sample. The result depends on no text and on no outcome."""
    if not 0 < sample_rate < 1:
        return sample_rate > 0
    return get_run_sampling_value(run_id if step <= MAX_WHOLE_RUN_STEPS else call_id) < sample_rate


def find_release(settings: Settings) -> str | None:
    """Return the application's version: the `release` setting, `service.version`, or a deployment's variable."""
    if settings.release is not None:
        return settings.release or None
    trace = get_loaded_module("opentelemetry.trace")
    resource = getattr(trace.get_tracer_provider(), "resource", None) if trace else None
    if version := resource and resource.attributes.get("service.version"):
        return str(version)
    for attribute in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(","):
        name, _, value = attribute.partition("=")
        if name.strip() == "service.version":
            return unquote(value.strip()) or None
    return next(filter(None, map(os.environ.get, _RELEASE_VARIABLES)), None)


def _sanitize(name: str, secrets: tuple[str, ...]) -> str:
    """A long value bypasses the cache, whose memory would otherwise be unbounded."""
    return sanitize_name(name, secrets) if len(name) <= MAX_IDENTIFIER_LENGTH else sanitize_identifier(name, secrets)


def _sanitize_results(results: tuple[ToolResult, ...], secrets: tuple[str, ...]) -> tuple[ToolResult, ...]:
    return tuple([ToolResult(_sanitize(result.name, secrets), result.is_error) for result in results])


def _sanitize_release(release: str, secrets: tuple[str, ...]) -> str:
    """A version such as `1.4.2.7` or a commit hash must not be masked as an address or a key."""
    is_version = _VERSION.fullmatch(release) and not any(secret in release for secret in secrets)
    return release if is_version else _sanitize(release, secrets)


@lru_cache(maxsize=64)
def _join_tool_names(names: tuple[str, ...], secrets: tuple[str, ...]) -> str:
    joined = ",".join(sorted(_sanitize(name, secrets).replace(",", "_") for name in names))
    if len(joined) <= MAX_OFFERED_TOOLS_LENGTH:
        return joined
    listed = joined[: joined.rindex(",", 0, MAX_OFFERED_TOOLS_LENGTH)]
    # The checksum keeps two lists distinct if they differ only in the omitted names.
    return f"{listed},{len(names) - listed.count(',') - 1} more #{zlib.crc32(joined.encode()):08x}"


@lru_cache(maxsize=64)
def _get_host(base_url: str, secrets: tuple[str, ...]) -> str | None:
    try:
        host = urlsplit(base_url).netloc.rpartition("@")[2].lower()[:MAX_IDENTIFIER_LENGTH]
    except ValueError:
        return None
    is_safe = host.isprintable() and not any(secret.lower() in host for secret in secrets)
    return host if host and is_safe else None

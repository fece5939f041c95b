"""Reads what any span can contribute to the model calls in its trace: attributes, sources and tool errors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from llmguard.ingest.messages import (
    encode_tool_result,
    get_first,
    parse_json,
    parse_object,
    parse_objects,
    unflatten_list,
)
from llmguard.ingest.otlp import Attributes, Span
from llmguard.records import Message, Scope, Source, ToolResult
from llmguard.sources import parse_sources

ScopeValues = dict[str, str]

_MAX_VALUE_LENGTH = 400
# For each value, its attributes in order of precedence.
_SCOPE_KEYS = {
    "workflow": ("llmguard.workflow",),
    "agent": (
        "gen_ai.agent.name",
        "agent.name",
        "agent_name",
        "ai.telemetry.functionId",
        "gen_ai.workflow.name",
        "traceloop.workflow.name",
    ),
    "service": ("service.name",),
    "prompt_template": (
        "llmguard.prompt_template",
        "gen_ai.prompt.version",
        "llm.prompt_template.version",
        "traceloop.prompt.version",
        "gen_ai.prompt.name",
    ),
    "session_id": ("session.id", "gen_ai.conversation.id", "session_id", "sessionId", "thread_id"),
    "user_id": ("user.id", "enduser.id", "enduser.pseudo.id", "gen_ai.user.id", "user_id", "userId", "llm.user"),
    "tenant": ("llmguard.tenant",),
    "tag": ("llmguard.tag",),
    "release": ("llmguard.release", "service.version"),
}
_KEY_FIELDS = {key: (field, rank) for field, keys in _SCOPE_KEYS.items() for rank, key in enumerate(keys)}
# Frameworks that let an application add only metadata put a prefix before its keys.
_METADATA_PREFIXES = ("", "ai.telemetry.metadata.", "ai.settings.context.", "traceloop.association.properties.")
_ATTRIBUTE_FIELDS = {prefix + key: value for prefix in _METADATA_PREFIXES for key, value in _KEY_FIELDS.items()}
_RETRIEVAL_OPERATIONS = ("retrieval", "vector_db_retrieve")
_SPAN_KIND_KEYS = ("gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind", "ai.operationId")
_TOOL_SPAN_KINDS = ("execute_tool", "TOOL", "tool", "ai.toolCall")


class ToolExecution(NamedTuple):
    end_ns: int
    call_id: str | None
    result: ToolResult


def read_scope_values(attributes: Attributes) -> ScopeValues:
    if "metadata" in attributes:  # OpenInference
        attributes = parse_object(attributes["metadata"]) | attributes
    keys = sorted(filter(_ATTRIBUTE_FIELDS.__contains__, attributes), key=_ATTRIBUTE_FIELDS.__getitem__, reverse=True)
    return {
        _ATTRIBUTE_FIELDS[key][0]: str(attributes[key])[:_MAX_VALUE_LENGTH]
        for key in keys
        if type(attributes[key]) in (str, int) and attributes[key] != ""
    }


def read_span_values(span: Span) -> ScopeValues:
    """Return the values that `span` passes to its descendants."""
    attributes = span.attributes
    values = read_scope_values(attributes)
    if attributes.get("openinference.span.kind") == "AGENT" and span.name:
        values.setdefault("agent", span.name[:_MAX_VALUE_LENGTH])
    # For an array or an enum, the Vercel AI SDK records a schema and an output that do not correspond.
    if isinstance(attributes.get("ai.schema"), str) and attributes.get("ai.settings.output", "object") == "object":
        values["schema"] = attributes["ai.schema"]
    return values


def build_scope(values: ScopeValues, run_id: str | None, sources: tuple[Source, ...]) -> Scope:
    service = values.get("service", "")
    workflow = (
        values.get("workflow") or values.get("agent") or ("" if service.startswith("unknown_service") else service)
    )
    return Scope(
        workflow=workflow or "default",
        prompt_template=values.get("prompt_template"),
        sources=sources,
        user_id=values.get("user_id"),
        session_id=values.get("session_id"),
        tenant=values.get("tenant"),
        tag=values.get("tag"),
        run_id=run_id,
        release=values.get("release"),
    )


def read_documents(span: Span) -> tuple[Source, ...]:
    """Return the documents of a retriever span."""
    attributes = span.attributes
    documents = None
    if attributes.get("openinference.span.kind") == "RETRIEVER":
        documents = unflatten_list(attributes, "retrieval.documents.")
    elif attributes.get("gen_ai.operation.name") in _RETRIEVAL_OPERATIONS:
        documents = parse_objects(attributes.get("gen_ai.retrieval.documents"))
        documents = documents or parse_objects(parse_object(attributes.get("traceloop.entity.output")).get("documents"))
    return parse_sources([passage for document in documents or () if (passage := _build_passage(document))])


def _build_passage(document: dict[str, Any]) -> dict[str, Any] | None:
    """Return None for a document that has only an id or a score."""
    text, metadata = get_first(document, "content", "page_content", "text"), parse_object(document.get("metadata"))
    if not isinstance(text, str) or text == "__REDACTED__":
        return None
    return {"text": text, "id": document.get("id") or metadata.get("source"), "tenant": metadata.get("tenant")}


def read_tool_execution(span: Span) -> ToolExecution | None:
    """Return the outcome of a tool span, which is known even if the span has no content."""
    attributes = span.attributes
    kinds = [attributes.get(key) for key in _SPAN_KIND_KEYS]
    if not any(kind in _TOOL_SPAN_KINDS for kind in kinds) or attributes.get("logfire.span_type") == "pending_span":
        return None
    name = get_first(attributes, "gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
    is_error = span.is_error or bool(attributes.get("error.type"))
    result = ToolResult(str(name or span.name)[:_MAX_VALUE_LENGTH], is_error)
    return ToolExecution(span.end_ns, _get_tool_call_id(attributes), result)


def read_tool_result(span: Span) -> Source | None:
    """Return the result of a successful tool span. Its `id` is that of the tool call."""
    attributes = span.attributes
    result = get_first(attributes, "gen_ai.tool.call.result", "ai.toolCall.result", "tool_response")
    if attributes.get("openinference.span.kind") == "TOOL":
        result = attributes.get("output.value")
    elif result is None and attributes.get("traceloop.span.kind") == "tool":
        result = attributes.get("traceloop.entity.output")
    if result is None or result == "__REDACTED__" or span.is_error:
        return None
    decoded = parse_json(result) if isinstance(result, str) and result.startswith('"') else None
    return Source(encode_tool_result(decoded or result), _get_tool_call_id(attributes))


def flag_tool_errors(messages: tuple[Message, ...], executions: Sequence[ToolExecution]) -> tuple[Message, ...]:
    """Set `is_error` on the results of failed `executions`, matched by call id, or else by order for each tool."""
    failed_ids = {execution.call_id for execution in executions if execution.call_id and execution.result.is_error}
    unidentified: dict[str | None, list[bool]] = {}
    for execution in sorted(executions, key=lambda execution: execution.end_ns):
        if execution.call_id is None:
            unidentified.setdefault(execution.result.name, []).append(execution.result.is_error)
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    flagged = []
    for message in reversed(messages):  # The history can begin before the trace.
        outcomes = unidentified.get(message.tool_name or names.get(message.tool_call_id))
        is_error = message.role == "tool" and ((outcomes and outcomes.pop()) or message.tool_call_id in failed_ids)
        flagged.append(replace(message, is_error=True) if is_error else message)
    return tuple(reversed(flagged))


def _get_tool_call_id(attributes: Attributes) -> str | None:
    call_id = get_first(attributes, "gen_ai.tool.call.id", "ai.toolCall.id", "tool.id")
    return None if call_id is None else str(call_id)[:_MAX_VALUE_LENGTH]

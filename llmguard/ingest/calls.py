"""Recognizes the span of a model call, and converts it to a `CompletedCall`."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from llmguard._utils.ids import get_id_prefix
from llmguard.ingest.content import DETAILS_EVENT, RawContent, read_content
from llmguard.ingest.messages import (
    encode_schema,
    get_first,
    parse_choice,
    parse_json,
    parse_object,
    parse_prompt,
    parse_tool_choice,
    parse_tools,
)
from llmguard.ingest.otlp import Attributes, Event, Span
from llmguard.pipeline.calls import CompletedCall
from llmguard.providers.base import decode_json
from llmguard.providers.message_request import MessageRequest
from llmguard.providers.openai_common import get_identifier
from llmguard.providers.openai_usage import WireUsage, parse_usage
from llmguard.records import Choice, Reply, Scope, Status, Usage

NO_CONTENT_REASON = "the span has no content; `llmguard doctor` lists the settings that turn it on"
TRUNCATED_REASON = "the span's content is truncated or redacted; check the limit on the length of attribute values"

_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content", "completion")
_OUTPUT_TOKEN_KEYS = (
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
    "ai.usage.outputTokens",
    "ai.usage.completionTokens",
)
# In the order of the fields of `Usage`.
_USAGE_KEYS = (
    (
        "gen_ai.usage.input_tokens",
        "gen_ai.usage.prompt_tokens",
        "llm.token_count.prompt",
        "ai.usage.inputTokens",
        "ai.usage.promptTokens",
    ),
    _OUTPUT_TOKEN_KEYS,
    (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "gen_ai.usage.details.cache_read_tokens",
        "llm.token_count.prompt_details.cache_read",
        "ai.usage.cachedInputTokens",
    ),
    (
        "gen_ai.usage.reasoning.output_tokens",
        "gen_ai.usage.reasoning_tokens",
        "gen_ai.usage.details.reasoning_tokens",
        "llm.token_count.completion_details.reasoning",
        "ai.usage.reasoningTokens",
    ),
    (
        "gen_ai.usage.cache_write.input_tokens",
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "gen_ai.usage.details.cache_write_tokens",
        "llm.token_count.prompt_details.cache_write",
        "ai.usage.inputTokenDetails.cacheWriteTokens",
    ),
)
_FIRST_TOKEN_EVENTS = (
    "ai.stream.firstChunk",
    "First Token Stream Event",
    "gen_ai.content.completion.chunk",
    "llm.content.completion.chunk",
)
_TEMPERATURE_KEYS = ("gen_ai.request.temperature", "ai.settings.temperature")
_MAX_TOKENS_KEYS = ("gen_ai.request.max_tokens", "ai.settings.maxOutputTokens", "ai.settings.maxTokens")
_MAX_TOKENS_PARAMETERS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_HIDDEN_CONTEXT_PARAMETERS = ("previous_response_id", "conversation", "hosted_tools", "web_search_options")
_ABORT_ERRORS = ("CancelledError", "GeneratorExit", "KeyboardInterrupt", "AbortError")
_ERROR_TYPE = re.compile(r"[A-Za-z_]\w{0,47}")
_REMOVED_CONTENT = re.compile(r"^__REDACTED__$|[\[(<]truncated[^\n]{0,30}[\])>]$", re.IGNORECASE)
_LOGFIRE_REDACTION_MARKER = "[Scrubbed due to "
_MARKER_LENGTH = 64
_MIN_LENGTH_LIMIT = 32
_MAX_NUMBER = 10**12
_usage_decoder = msgspec.json.Decoder(WireUsage)


def is_model_span(span: Span) -> bool:
    """Return whether `span` is one request to a model, rather than an agent, a tool, an embedding or anything else."""
    attributes = span.attributes
    if span.scope_name == "llmguard" or "llmguard.call_id" in attributes:
        return False
    if kind := attributes.get("openinference.span.kind"):
        return str(kind).upper() == "LLM"
    if operation := attributes.get("ai.operationId"):
        return str(operation).endswith((".doGenerate", ".doStream"))
    if attributes.get("logfire.span_type") == "pending_span":
        return False
    has_usage = get_first(attributes, *_OUTPUT_TOKEN_KEYS) is not None
    operation = get_first(attributes, "gen_ai.operation.name", "llm.request.type")
    if "request_data" in attributes and (operation is None or operation in _MODEL_OPERATIONS):
        # For a stream, Logfire ends a span when the response starts, and then logs the whole call.
        has_message = not {"message", "combined_chunk_content"}.isdisjoint(
            parse_object(attributes.get("response_data"))
        )
        is_failed = span.is_error and (operation is not None or "messages" in parse_object(attributes["request_data"]))
        return is_failed or has_usage or has_message or "gen_ai.output.messages" in attributes
    if operation is not None:
        return operation in _MODEL_OPERATIONS
    return has_usage and "gen_ai.request.model" in attributes and "traceloop.span.kind" not in attributes


def compute_span_digest(span: Span) -> bytes:
    return hashlib.blake2b(span.trace_id + span.span_id, digest_size=10).digest()


def build_call_id(span: Span, now: float) -> str:
    """Return the same id each time that a span is received, unless its start is absent or in the future."""
    return get_id_prefix(_get_timing(span, now)[0]) + compute_span_digest(span).hex()


def build_call(span: Span, log_events: Sequence[Event], now: float) -> CompletedCall:
    """Convert a model span. The call has a default `scope`, because that depends on the rest of the trace."""
    events = [*span.events, *sorted(log_events, key=lambda event: event.time_ns)]
    attributes = span.attributes
    for event in events:
        if event.name in (DETAILS_EVENT, "gen_ai.content.prompt", "gen_ai.content.completion"):
            attributes = parse_object(event.body) | event.attributes | attributes
    content = read_content(attributes, events)
    request = _build_request(attributes, content, span.has_dropped_attributes)
    choices = _build_choices(content)
    length_limit = _detect_length_limit(attributes, request, choices)
    if any(_is_truncated(message.text, length_limit) for message in request.prompt.messages):
        request = replace(request, prompt=replace(request.prompt, partial=True))
    missing_reason = _find_missing_content(attributes, request, choices, bool(content.outputs), length_limit)
    if missing_reason:
        choices = tuple(_remove_content(choice) for choice in choices)
    status, error = _get_outcome(span, choices[0])
    served_model = get_first(attributes, "gen_ai.response.model", "ai.response.model", "llm.model_name")
    reply = Reply(
        choices,
        _parse_usage(attributes),
        id=get_identifier(get_first(attributes, "gen_ai.response.id", "ai.response.id")),
        model=get_identifier(served_model) if status == "ok" else None,
        finished=status == "ok",
        hosted_tools=any(choice.other_output for choice in choices),
    )
    timestamp, latency_seconds = _get_timing(span, now)
    return CompletedCall(
        id=build_call_id(span, now),
        timestamp=timestamp,
        request=request,
        reply=reply,
        scope=Scope(),
        status=status,
        latency_seconds=latency_seconds,
        first_token_seconds=_get_first_token_seconds(span),
        error=error,
        base_url=_get_base_url(attributes),
        request_size=request.size,
        response_size=sum(len(text) for choice in choices for text in _list_texts(choice)),
        missing_content_reason=missing_reason,
        trace_id=span.trace_id.hex(),
    )


def _build_request(attributes: Attributes, content: RawContent, has_dropped_attributes: bool) -> MessageRequest:
    parameters = content.parameters
    tools, has_other_tools = parse_tools(content.tools or ())
    has_hidden_context = any(parameters.get(name) for name in _HIDDEN_CONTEXT_PARAMETERS)
    is_partial = has_dropped_attributes or has_other_tools or has_hidden_context
    prompt = parse_prompt(content.inputs or (), is_partial)
    output_format = parse_object(
        parameters.get("response_format") or parse_object(parameters.get("text")).get("format")
    )
    schema = encode_schema((parse_object(output_format.get("json_schema")) or output_format).get("schema"))
    model = get_first(attributes, "gen_ai.request.model", "ai.model.id", "llm.request.model_name")
    model = model or parameters.get("model") or get_first(attributes, "llm.model_name", "gen_ai.response.model")
    temperature = _parse_number(get_first(attributes, *_TEMPERATURE_KEYS))
    max_tokens = _parse_number(
        get_first(attributes, *_MAX_TOKENS_KEYS) or get_first(parameters, *_MAX_TOKENS_PARAMETERS)
    )
    return MessageRequest(
        model=get_identifier(model),
        prompt=prompt if prompt.messages else replace(prompt, partial=True),
        schema=schema,
        expects_json=output_format.get("type") in ("json", "json_object", "json_schema"),
        tools=tools,
        tool_definitions=msgspec.json.encode(content.tools).decode() if content.tools else "",
        has_hidden_tools=is_partial or not tools,  # Many instrumentations do not record tool definitions.
        tool_choice=parse_tool_choice(None if has_other_tools else parameters.get("tool_choice")),
        temperature=_parse_number(parameters.get("temperature")) if temperature is None else temperature,
        max_output_tokens=None if max_tokens is None else int(max_tokens),
        previous_response_id=get_identifier(parameters.get("previous_response_id")),
    )


def _build_choices(content: RawContent) -> tuple[Choice, ...]:
    """Several output messages are alternatives if the request asked for that, or if each has an answer and an end."""
    outputs, finish_reason = content.outputs or [], get_identifier(content.finish_reason)
    if len(outputs) > 1:
        choices = tuple(parse_choice([output], None) for output in outputs)
        if content.parameters.get("n") == len(outputs) or all(item.text and item.finish_reason for item in choices):
            return choices
    return (parse_choice(outputs, finish_reason),)


def _find_missing_content(
    attributes: Attributes,
    request: MessageRequest,
    choices: tuple[Choice, ...],
    has_outputs: bool,
    length_limit: int | None,
) -> str | None:
    texts = [text for choice in choices for text in _list_texts(choice) if text]
    if any(_is_truncated(text, length_limit) for text in texts):
        return TRUNCATED_REASON
    if texts:
        return None
    keys = ("gen_ai.output.messages", "response_data", "events", "ai.response.toolCalls", "gen_ai.completion")
    if any(attributes.get(key) and parse_json(attributes[key]) is None for key in keys):
        return TRUNCATED_REASON
    # Without content, some instrumentations still record the roles and the types of the parts.
    return None if request.prompt.messages and has_outputs else NO_CONTENT_REASON


def _list_texts(choice: Choice) -> list[str]:
    return [choice.text, choice.refusal or "", *(call.arguments for call in choice.tool_calls)]


def _remove_content(choice: Choice) -> Choice:
    tool_calls = tuple(replace(call, arguments="") for call in choice.tool_calls)
    return Choice(tool_calls=tool_calls, finish_reason=choice.finish_reason)


def _detect_length_limit(attributes: Attributes, request: MessageRequest, choices: tuple[Choice, ...]) -> int | None:
    """Return the length to which attribute values were cut, or None if there is no sign of that.

    SDKs leave no marker. The signs are that the longest values differ but have the same length, or that the longest
    is unterminated JSON whose length is a typical limit.
    """
    texts = [value for value in attributes.values() if isinstance(value, str)]
    texts += [text for choice in choices for text in _list_texts(choice)]
    max_length = max(map(len, texts))  # Without the prompt, whose joined parts can be longer than the limit.
    longest = {text for text in (*texts, *(item.text for item in request.prompt.messages)) if len(text) == max_length}
    if max_length < _MIN_LENGTH_LIMIT:
        return None
    if len(longest) > 1:
        return max_length
    is_typical = max_length % 50 == 0 or max_length % 64 == 0 or max_length.bit_count() == max_length.bit_length()
    text = longest.pop()
    is_unterminated = is_typical and text.startswith(("{", "[")) and parse_json(text) is None
    return max_length if is_unterminated and choices[0].finish_reason != "length" else None


def _is_truncated(text: str, length_limit: int | None) -> bool:
    if len(text) == length_limit or _LOGFIRE_REDACTION_MARKER in text:
        return True
    is_candidate = text.endswith(("]", ")", ">", "_"))
    return is_candidate and _REMOVED_CONTENT.search(text[-_MARKER_LENGTH:]) is not None


def _parse_usage(attributes: Attributes) -> Usage:
    numbers = (_parse_number(get_first(attributes, *keys)) for keys in _USAGE_KEYS)
    input_count, output_count, cached, reasoning, cache_write = (None if n is None else int(n) for n in numbers)
    if input_count is None and (raw_usage := parse_object(attributes.get("response_data")).get("usage")):  # Logfire
        return parse_usage(decode_json(_usage_decoder, msgspec.json.encode(raw_usage)))
    # Some instrumentations pass on a provider's count that excludes these parts.
    if input_count is not None and (cached or 0) + (cache_write or 0) > input_count:
        input_count += (cached or 0) + (cache_write or 0)
    if output_count is not None and reasoning is not None and reasoning > output_count:
        output_count += reasoning
    return Usage(input_count, output_count, cached, reasoning, cache_write)


def _parse_number(value: Any) -> float | None:
    value = parse_json(value)
    return value if type(value) in (int, float) and 0 <= value < _MAX_NUMBER else None


def _get_outcome(span: Span, choice: Choice) -> tuple[Status, str | None]:
    """The error is a status code or a type name. A message is never used, because it can quote a key or a prompt."""
    attributes = span.attributes
    if not (span.is_error or attributes.get("error.type") or choice.finish_reason == "error"):
        return "ok", None
    exception = next((event.attributes for event in span.events if event.name == "exception"), {})
    name = str(attributes.get("error.type") or exception.get("exception.type") or "").rpartition(".")[2]
    if name in _ABORT_ERRORS:
        return "aborted", None
    status_code = _parse_number(attributes.get("http.response.status_code") or name)
    if status_code is not None and 400 <= status_code < 600:
        return "error", f"http_{int(status_code)}"
    return "error", name if _ERROR_TYPE.fullmatch(name) else "provider_error"


def _get_timing(span: Span, now: float) -> tuple[float, float]:
    """Return the start and the duration in seconds. A start that is absent or in the future is replaced."""
    start, duration = span.start_ns / 1e9, _parse_number((span.end_ns - span.start_ns) / 1e9) or 0.0
    if start <= 0:
        return now, 0.0
    if span.attributes.get("logfire.span_type") == "log":
        duration = _parse_number(span.attributes.get("duration")) or 0.0
        start -= duration
    return min(start, now), duration


def _get_first_token_seconds(span: Span) -> float | None:
    keys = ("gen_ai.response.time_to_first_chunk", "gen_ai.client.operation.time_to_first_chunk")
    seconds = get_first(span.attributes, *keys)
    if seconds is None and (milliseconds := _parse_number(span.attributes.get("ai.response.msToFirstChunk"))):
        seconds = milliseconds / 1000
    if seconds is None:
        times = (event.time_ns for event in span.events if event.name in _FIRST_TOKEN_EVENTS)
        seconds = next(((time_ns - span.start_ns) / 1e9 for time_ns in times), None)
    return _parse_number(seconds)


def _get_base_url(attributes: Attributes) -> str:
    """Return the URL that selects the provider's prices."""
    host = get_identifier(attributes.get("server.address"))
    return get_identifier(attributes.get("gen_ai.openai.api_base")) or (f"https://{host}/" if host else "")

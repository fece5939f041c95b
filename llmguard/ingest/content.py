"""Finds the messages and request parameters of a model call, in whichever convention its span uses."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from llmguard.ingest.messages import get_first, parse_json, parse_object, parse_objects, unflatten_list
from llmguard.ingest.otlp import Attributes, Event

DETAILS_EVENT = "gen_ai.client.inference.operation.details"
_CHOICE_EVENT = "gen_ai.choice"
_MESSAGE_EVENT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "developer", "user", "assistant", "tool")}
_SERIALIZED_PARTS_PREFIXES = ('[{"type"', '[{"text"')


class RawContent(Struct):
    """Messages in any layout that `messages` reads. A list is None if it is absent or is not valid JSON."""

    inputs: list[dict[str, Any]] | None = None
    outputs: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    parameters: dict[str, Any] = {}  # Under the names of OpenAI's APIs.
    finish_reason: Any = None


def read_content(attributes: Attributes, events: Sequence[Event]) -> RawContent:
    """`events` are the span's events and log records, in order."""
    content = _read_genai(attributes)
    if "openinference.span.kind" in attributes:
        _merge_content(content, _read_openinference(attributes))
    elif "ai.operationId" in attributes:
        _merge_content(content, _read_vercel(attributes))
    elif "request_data" in attributes:
        _merge_content(content, _read_logfire(attributes))
    if content.outputs is None:
        _merge_content(content, _read_message_events(events or _parse_logfire_events(attributes)))
    if content.outputs is None:
        _merge_content(content, _read_legacy_attributes(attributes))
    return content


def _merge_content(content: RawContent, fallback: RawContent) -> None:
    content.parameters = fallback.parameters | content.parameters
    for name in ("inputs", "outputs", "tools", "finish_reason"):
        if getattr(content, name) is None:
            setattr(content, name, getattr(fallback, name))


def _read_genai(attributes: Attributes) -> RawContent:
    """Read the OpenTelemetry GenAI conventions, and what OpenLLMetry and Pydantic AI add to them."""
    inputs = parse_objects(attributes.get("gen_ai.input.messages"))
    instructions = attributes.get("gen_ai.system_instructions")
    if inputs is not None and instructions:
        inputs.insert(0, {"role": "system", "parts": parse_objects(instructions) or instructions})
    output_type = get_first(attributes, "gen_ai.output.type", "gen_ai.openai.request.response_format")
    schema = attributes.get("gen_ai.request.structured_output_schema")
    pydantic_ai_parameters = parse_object(attributes.get("model_request_parameters"))
    if pydantic_ai_parameters.get("output_mode") == "native":  # In other modes it repairs the text, or uses a tool.
        schema = parse_object(pydantic_ai_parameters.get("output_object")).get("json_schema")
    parameters = {
        "n": attributes.get("gen_ai.request.choice.count"),
        "response_format": {"type": output_type, "schema": schema} if output_type or schema else None,
        "previous_response_id": attributes.get("gen_ai.request.previous_response.id"),
        "hosted_tools": get_first(pydantic_ai_parameters, "native_tools", "builtin_tools"),
    }
    finish_reasons = get_first(attributes, "gen_ai.response.finish_reasons", "gen_ai.response.finish_reason")
    finish_reasons = parse_json(finish_reasons) or finish_reasons
    return RawContent(
        inputs,
        parse_objects(attributes.get("gen_ai.output.messages")),
        parse_objects(attributes.get("gen_ai.tool.definitions")),
        {name: value for name, value in parameters.items() if value},
        finish_reasons[0] if isinstance(finish_reasons, list) and finish_reasons else finish_reasons or None,
    )


def _read_openinference(attributes: Attributes) -> RawContent:
    parameters = parse_object(attributes.get("llm.invocation_parameters"))
    # The provider's own response has what the flattened messages omit, such as a refusal.
    response = parse_object(attributes.get("output.value"))
    choices = parse_objects(response.get("choices")) or ()
    outputs = [_flatten_choice(choice) for choice in choices] or unflatten_list(attributes, "llm.output_messages.")
    incomplete_reason = parse_object(response.get("incomplete_details")).get("reason")
    return RawContent(
        unflatten_list(attributes, "llm.input_messages."),
        outputs,
        unflatten_list(attributes, "llm.tools.") or parse_objects(parameters.get("tools")),
        parameters,
        incomplete_reason or attributes.get("llm.finish_reason") or response.get("stop_reason"),
    )


def _read_vercel(attributes: Attributes) -> RawContent:
    """Read the `ai.*` attributes of the Vercel AI SDK."""
    text = get_first(attributes, "ai.response.object", "ai.response.text")
    raw_calls = attributes.get("ai.response.toolCalls")
    calls = parse_objects(raw_calls)
    has_output = calls is not None if raw_calls else text is not None
    parts = [text, {"type": "reasoning", "text": attributes.get("ai.response.reasoning")}]
    parts += [call | {"type": "tool-call"} for call in calls or ()]
    parameters = {"tool_choice": attributes.get("ai.prompt.toolChoice")}
    if "ai.response.object" in attributes:
        parameters["response_format"] = {"type": "json"}
    return RawContent(
        parse_objects(attributes.get("ai.prompt.messages")),
        [{"parts": parts}] if has_output else None,
        parse_objects(attributes.get("ai.prompt.tools")),
        parameters,
        attributes.get("ai.response.finishReason"),
    )


def _read_logfire(attributes: Attributes) -> RawContent:
    """Read version 1 of Logfire's attributes, which hold the provider's own request."""
    request, response = parse_object(attributes["request_data"]), parse_object(attributes.get("response_data"))
    inputs = parse_objects(request.get("messages"))
    if inputs is not None and request.get("system"):
        inputs.insert(0, {"role": "system", "content": request["system"]})
    output = parse_object(response.get("message"))
    if "combined_chunk_content" in response:
        output = {"content": response["combined_chunk_content"]}
    return RawContent(inputs, [output] if output else None, parse_objects(request.get("tools")), request)


def _parse_logfire_events(attributes: Attributes) -> list[Event]:
    """Logfire and early Pydantic AI put per-message events in one attribute. Logfire has no choice event."""
    events = [Event(str(item.get("event.name")), 0, {}, item) for item in parse_objects(attributes.get("events")) or ()]
    if all(event.name != _CHOICE_EVENT for event in events):
        for index in reversed(range(len(events))):
            if events[index].name != "gen_ai.assistant.message":
                break
            events[index] = Event(_CHOICE_EVENT, 0, {}, events[index].body)
    return events


def _read_message_events(events: Sequence[Event]) -> RawContent:
    """Read the earlier GenAI conventions, which have an event for each message."""
    inputs, outputs = [], []
    for event in events:
        body = parse_object(event.body or event.attributes.get("gen_ai.event.content")) or event.attributes
        if event.name == _CHOICE_EVENT:
            outputs.append(_flatten_choice(body))
        elif event.name in _MESSAGE_EVENT_ROLES:
            inputs.append({"role": _MESSAGE_EVENT_ROLES[event.name]} | body)
    return RawContent(inputs or None, outputs or None)


def _read_legacy_attributes(attributes: Attributes) -> RawContent:
    """Read OpenLLMetry's indexed attributes, and the unindexed ones of the first GenAI conventions."""
    inputs = unflatten_list(attributes, "gen_ai.prompt.") or parse_objects(attributes.get("gen_ai.prompt"))
    outputs = unflatten_list(attributes, "gen_ai.completion.") or parse_objects(attributes.get("gen_ai.completion"))
    for message in inputs or ():
        text = message.get("content")
        if message.get("role") != "tool" and isinstance(text, str) and text.startswith(_SERIALIZED_PARTS_PREFIXES):
            message["content"] = parse_objects(text) or text
    for message in outputs or ():
        if message.get("role") == "thinking":
            message["content"] = [{"type": "thinking", "content": message.get("content")}]
    return RawContent(inputs, outputs, unflatten_list(attributes, "llm.request.functions."))


def _flatten_choice(choice: dict[str, Any]) -> dict[str, Any]:
    message = parse_object(choice.get("message")) or choice
    return {"content": choice.get("text"), "finish_reason": choice.get("finish_reason")} | message

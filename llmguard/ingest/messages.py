"""Reads messages and tool definitions in the layouts that instrumentations record. No function raises on bad input.

The layouts differ mostly in their key names, so one reader accepts all of them.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from llmguard.ingest.otlp import Attributes
from llmguard.providers.base import ToolChoice, decode_json
from llmguard.providers.openai_common import build_choice, encode_arguments, get_identifier, join_texts
from llmguard.records import Choice, Message, Prompt, ToolCall

_ROLES = {"developer": "system", "human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking", "redacted_thinking")
_TOOL_CALL_TYPES = ("tool_call", "tool-call", "tool_use", "function_call")
_TOOL_RESULT_TYPES = ("tool_call_response", "tool-result", "tool-error", "tool_result", "function_call_output")
_ERROR_OUTPUT_TYPES = ("error-text", "error-json", "execution-denied")  # Of the Vercel AI SDK.
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema", "parameters_json_schema")
# The segments of OpenInference's attribute names that only name the type of a list's items.
_ITEM_TYPE_SEGMENTS = frozenset(("message", "message_content", "tool_call", "tool", "document"))
_MAX_INDEX_DIGITS = 9
_any_decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder()


class _MessageParts(Struct):
    texts: list[str] = []
    reasoning: list[str] = []
    refusals: list[str] = []
    tool_calls: list[ToolCall] = []
    tool_results: list[Message] = []
    has_other_parts: bool = False  # Media, or the steps of a tool that the provider ran.


def parse_json(value: Any) -> Any:
    """Return an attribute that is either structured or a JSON string, or None if it is a string of invalid JSON."""
    return decode_json(_any_decoder, value.encode(errors="replace")) if isinstance(value, str) else value


def parse_object(value: Any) -> dict[str, Any]:
    parsed = parse_json(value)
    return parsed if isinstance(parsed, dict) else {}


def parse_objects(value: Any) -> list[dict[str, Any]] | None:
    """Return the objects in an array, whose items may be JSON strings too, or None if `value` is not an array."""
    parsed = parse_json(value)
    return [item for item in map(parse_object, parsed) if item] if isinstance(parsed, list) else None


def get_first(values: dict[str, Any], *keys: str) -> Any:
    """Return the value of the first of `keys` that is present and not null."""
    for key in keys:
        if (value := values.get(key)) is not None:
            return value
    return None


def unflatten_list(attributes: Attributes, prefix: str) -> list[dict[str, Any]] | None:
    """Rebuild the list that was flattened to `<prefix><index>.<key>` attributes, or return None if there are none."""
    root: dict[Any, Any] = {}
    for name in [name for name in attributes if name.startswith(prefix)]:
        segments = [segment for segment in name[len(prefix) :].split(".") if segment not in _ITEM_TYPE_SEGMENTS]
        keys = [int(key) if key.isdecimal() and len(key) <= _MAX_INDEX_DIGITS else key for key in segments]
        if len(keys) > 1 and isinstance(keys[0], int):
            node: Any = root
            for key in keys[:-1]:
                node = node.setdefault(key, {}) if isinstance(node, dict) else None
            if isinstance(node, dict):
                node[keys[-1]] = attributes[name]
    return parse_objects(_convert_indexed_dicts(root))


def _convert_indexed_dicts(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(key, int) for key in node):
        return [_convert_indexed_dicts(node[index]) for index in sorted(node)]
    return {str(key): _convert_indexed_dicts(value) for key, value in node.items()}


def parse_prompt(raw_messages: Iterable[dict[str, Any]], is_partial: bool) -> Prompt:
    messages: list[Message] = []
    for raw in raw_messages:
        parts = _split_parts([raw])
        role = get_identifier(raw.get("role")) or "user"
        role = _ROLES.get(role.lower(), role.lower())
        is_partial = is_partial or parts.has_other_parts
        # As in the wrapper, the text includes the arguments, for the judge and the checks that read only text.
        text = "\n".join(filter(None, [*parts.texts, *(call.arguments for call in parts.tool_calls)]))
        call_id = get_identifier(get_first(raw, "tool_call_id", "id")) if role == "tool" else None
        messages += parts.tool_results
        if role == "tool" and (text or (call_id and not parts.tool_results and "content" in raw)):
            name = get_identifier(raw.get("name"))
            messages.append(Message(role, text, (), call_id, _has_error_flag(raw), name))
        elif text or parts.tool_calls:
            messages.append(Message(role, text, tuple(parts.tool_calls)))
    return Prompt(tuple(messages), is_partial)


def parse_choice(raw_messages: list[dict[str, Any]], default_finish_reason: str | None) -> Choice:
    """Merge `raw_messages`, which are the output items of one generation."""
    parts = _split_parts(raw_messages)
    reasons = [get_identifier(raw.get("finish_reason")) for raw in reversed(raw_messages)]
    finish_reason = next(filter(None, reasons), default_finish_reason)
    return build_choice(
        "".join(parts.texts),
        finish_reason and finish_reason.replace("-", "_"),
        refusal="".join(parts.refusals) or None,
        tool_calls=tuple(parts.tool_calls),
        other_output=parts.has_other_parts,
        other_text=join_texts(parts.reasoning),
    )


def _split_parts(raw_messages: Iterable[dict[str, Any]]) -> _MessageParts:
    parts = _MessageParts()
    for raw in raw_messages:
        content = get_first(raw, "parts", "contents", "content")
        if raw.get("role") == "tool" and isinstance(content, dict):
            content = encode_arguments(content)
        for part in content if isinstance(content, list) else [content]:
            _add_part(parts, part)
        if refusal := get_identifier(raw.get("refusal")):
            parts.refusals.append(refusal)
        calls = [_parse_tool_call(call) for call in parse_objects(raw.get("tool_calls")) or ()]
        parts.tool_calls += [call for call in calls if call not in parts.tool_calls]
        parts.has_other_parts = parts.has_other_parts or bool(raw.get("audio") or raw.get("function_call"))
    return parts


def _add_part(parts: _MessageParts, part: Any) -> None:
    if not isinstance(part, dict):
        parts.texts.append(encode_arguments(part))
        return
    kind = part.get("type", "text")
    text = get_first(part, "content", "text", "thinking", "refusal")
    if kind in _TEXT_TYPES:
        parts.texts.append(encode_arguments(text))
    elif kind in _REASONING_TYPES:
        parts.reasoning.append(encode_arguments(text))
    elif kind == "refusal":
        parts.refusals.append(encode_arguments(text))
    elif kind in _TOOL_CALL_TYPES and not (part.get("builtin") or part.get("providerExecuted")):
        if get_first(part, "name", "toolName", "function") is not None:  # Otherwise it is also in `tool_calls`.
            parts.tool_calls.append(_parse_tool_call(part))
    elif kind in _TOOL_RESULT_TYPES and not part.get("builtin"):
        # Without content, some instrumentations still record the part.
        if (result := get_first(part, "response", "result", "output", "content", "error")) is not None:
            call_id = get_identifier(get_first(part, "id", "toolCallId", "tool_use_id", "call_id"))
            is_error = _has_error_flag(part) or (isinstance(result, dict) and result.get("type") in _ERROR_OUTPUT_TYPES)
            name = get_identifier(get_first(part, "name", "toolName"))
            parts.tool_results.append(Message("tool", encode_tool_result(result), (), call_id, is_error, name))
    else:
        parts.has_other_parts = True


def _has_error_flag(result: dict[str, Any]) -> bool:
    """Read the flags of Anthropic, MCP and the Vercel AI SDK, and the status of Bedrock and LangChain."""
    is_flagged = get_first(result, "is_error", "isError") in (True, "true", "True")
    return is_flagged or result.get("status") == "error" or result.get("type") == "tool-error"


def _parse_tool_call(call: dict[str, Any]) -> ToolCall:
    function = parse_object(get_first(call, "function", "custom")) or call
    return ToolCall(
        get_identifier(get_first(function, "name", "toolName")) or "",
        encode_arguments(get_first(function, "arguments", "input", "args")),
        custom=call.get("type") == "custom",
        id=get_identifier(get_first(call, "toolCallId", "call_id", "id")),
    )


def encode_tool_result(result: Any) -> str:
    if isinstance(result, dict) and result.keys() == {"type", "value"}:  # The Vercel AI SDK's envelope.
        result = result["value"]
    return encode_arguments(result)


def parse_tools(definitions: Iterable[dict[str, Any]]) -> tuple[dict[str, bytes | None], bool]:
    """Return the argument schema of each function by name, and whether there are also tools of other types."""
    tools: dict[str, bytes | None] = {}
    has_other_tools = False
    for definition in definitions:
        definition = parse_object(definition.get("json_schema")) or definition
        function = parse_object(definition.get("function")) or definition
        name = get_identifier(function.get("name"))
        if name and definition.get("type") in (None, "function", "custom"):
            tools[name] = encode_schema(get_first(function, *_SCHEMA_KEYS))
        else:
            has_other_tools = True
    return tools, has_other_tools


def encode_schema(value: Any) -> bytes | None:
    schema = parse_object(value)
    return msgspec.json.encode(schema) if schema else None


def parse_tool_choice(value: Any) -> ToolChoice:
    options = parse_object(value)
    mode = options.get("type", value)
    if name := get_identifier(get_first(parse_object(options.get("function")) or options, "name", "toolName")):
        return ToolChoice(True, (name,))
    return ToolChoice(mode in ("required", "any"), () if mode == "none" else None)

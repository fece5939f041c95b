"""Converts the messages of Chat Completions, and the input items of Responses, to `Message`s."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Raw, Struct

from llmguard.providers.base import (
    decode_json,
)
from llmguard.providers.openai_common import encode_arguments, get_identifier, get_text, get_text_parts, has_media
from llmguard.records import Message, ToolCall

ABSENT = Raw(b"null")  # The default of every `Raw` field; compared by identity.
TOOL_CALL_ITEM_TYPES = ("function_call", "custom_tool_call")
# Calls of built-in tools that the application executes or approves, unless the response also holds their result.
BUILT_IN_CALL_ITEM_TYPES = (
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
    "computer_call",
    "tool_search_call",
    "video_read_call",
    "mcp_approval_request",
)
# Items that are neither output nor evidence from a hosted tool.
METADATA_ITEM_TYPES = (
    "reasoning",
    "current_time_reminder",
    "reasoning_deadline",
    "clock_call",
    "clock_call_output",
    "tool_search_call",
    "tool_search_output",
    "additional_tools",
    "configuration_update",
    "compaction_trigger",
)

SYSTEM_ROLES = ("system", "developer")
TEXT_ROLES = ("user", "assistant", *SYSTEM_ROLES)
_CONTENT_PART_TYPES = ("text", "input_text", "output_text", "image", "image_url", "input_image", "file", "input_file")


class InputItem(Struct, gc=False):
    """A message, or another item of a Responses `input` list."""

    role: str | None = None
    type: str | None = None
    content: Raw = ABSENT
    output: Raw = ABSENT
    tools: Raw = ABSENT
    tool_calls: Raw = ABSENT
    function_call: Raw = ABSENT
    tool_call_id: Any = None
    call_id: Any = None
    name: Any = None
    arguments: Raw = ABSENT
    input: Raw = ABSENT
    # A failure of a built-in or MCP tool. Gateways and LangChain set `is_error` or `status` on tool messages too.
    status: Any = None
    error: Any = None
    is_error: Any = None


class _Function(Struct, gc=False):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    arguments: str


class _FunctionCall(Struct, gc=False):
    function: _Function
    id: str | None = None


_function_calls_decoder = msgspec.json.Decoder(list[_FunctionCall])
_any_decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder()


def parse_items(items: Iterable[InputItem]) -> tuple[list[Message], bool]:
    """Return the messages among `items`, and whether the model sees more than their text."""
    messages, is_partial = [], False
    for item in items:
        role = get_role(item)
        if role is None:
            is_partial = is_partial or item.type not in (*METADATA_ITEM_TYPES, *BUILT_IN_CALL_ITEM_TYPES)
            continue
        content = decode_raw(item.output if item.content is ABSENT else item.content)
        if type(content) is str and item.role in TEXT_ROLES and item.tool_calls is item.function_call is ABSENT:
            messages.append(Message(role, content))
            continue
        if content is not None and type(content) is not str:
            if role == "tool" and _is_json_result(content, item):
                content = encode_arguments(content)
            is_partial = is_partial or has_media(content)
        messages.append(_build_tool_result(content, item) if role == "tool" else _build_message(role, content, item))
    return messages, is_partial


def get_role(item: InputItem) -> str | None:
    """Return the item's `Message.role`, or None if it is not a message, a tool call or a tool result."""
    if item.role in SYSTEM_ROLES:
        return "system"
    if item.role:
        return "tool" if item.role == "function" else item.role
    if item.type in TOOL_CALL_ITEM_TYPES:
        return "assistant"
    has_result = item.output is not ABSENT or item.error or item.type == "apply_patch_call_output"
    return "tool" if has_result else None


def _build_message(role: str, content: Any, item: InputItem) -> Message:
    """Build a message whose text includes the function arguments, for the judge and the checks that read only text."""
    if item.tool_calls is not ABSENT and (message := _build_function_message(role, content, item.tool_calls)):
        return message
    raw_calls = decode_raw(item.tool_calls)
    chat_calls = [call for call in raw_calls if isinstance(call, dict)] if isinstance(raw_calls, list) else []
    texts = get_text_parts(content)
    if item.arguments is ABSENT:
        texts += [encode_arguments(call.get("function")) for call in chat_calls]
    else:
        texts.append(encode_arguments(decode_raw(item.arguments)))
    return Message(role, "\n".join(texts), _parse_tool_calls(item, chat_calls))


def _build_function_message(role: str, content: Any, raw_calls: Raw) -> Message | None:
    """Build the usual message of an agent's history twice as fast, or return None if it has another structure."""
    calls = decode_json(_function_calls_decoder, raw_calls)
    if not calls:
        return None
    texts, tool_calls = get_text_parts(content), []
    for call in calls:
        texts.append(msgspec.json.encode(call.function).decode())
        tool_calls.append(ToolCall(call.function.name, call.function.arguments, id=call.id or None))
    return Message(role, "\n".join(texts), tuple(tool_calls))


def _is_json_result(content: Any, item: InputItem) -> bool:
    """Return whether a tool message holds a JSON value instead of text, as logs and some compatible servers have it."""
    if item.role is None:
        return False
    parts = content if isinstance(content, list) else [content]
    return not any(isinstance(part, dict) and _is_content_part(part) for part in parts)


def _is_content_part(value: dict[str, Any]) -> bool:
    return str(value.get("type")) in _CONTENT_PART_TYPES or value.keys() == {"text"}


def _build_tool_result(content: Any, item: InputItem) -> Message:
    is_error = item.is_error is True or item.status in ("failed", "error") or bool(item.error)
    if item.type == "shell_call_output":
        results = [result for result in content if isinstance(result, dict)] if isinstance(content, list) else []
        texts = [text for result in results for name in ("stdout", "stderr") if (text := get_text(result.get(name)))]
        outcome = results[-1].get("outcome") if results else None
        is_error = isinstance(outcome, dict) and bool(outcome.get("exit_code") or outcome.get("type") == "timeout")
    else:
        texts = get_text_parts(content)
    if item.error:
        texts.append(encode_arguments(item.error))
    if item.arguments is not ABSENT:
        texts.append(encode_arguments(decode_raw(item.arguments)))
    call_id = get_identifier(item.tool_call_id or item.call_id)
    name = get_identifier(item.name)
    if name is None and item.type and (call_type := item.type.removesuffix("_output")) in BUILT_IN_CALL_ITEM_TYPES:
        name = call_type.removesuffix("_call")
    return Message("tool", "\n".join(texts), tool_call_id=call_id, is_error=is_error, tool_name=name)


def _parse_tool_calls(item: InputItem, chat_calls: list[dict[str, Any]]) -> tuple[ToolCall, ...]:
    if item.type in TOOL_CALL_ITEM_TYPES:
        function = {"name": item.name, "arguments": decode_raw(item.arguments) or decode_raw(item.input)}
        calls = [_parse_tool_call(function, item.call_id, custom=item.type == "custom_tool_call")]
    elif chat_calls:
        calls = [
            _parse_tool_call(
                call.get("function") or call.get("custom"), call.get("id"), custom=bool(call.get("custom"))
            )
            for call in chat_calls
        ]
    else:
        calls = [_parse_tool_call(decode_raw(item.function_call), None, legacy=True)]
    return tuple(call for call in calls if call is not None)


def _parse_tool_call(function: Any, call_id: Any, *, custom: bool = False, legacy: bool = False) -> ToolCall | None:
    name = get_identifier(function.get("name")) if isinstance(function, dict) else None
    if name is None:
        return None
    arguments = encode_arguments(function.get("arguments", function.get("input")))
    return ToolCall(name, arguments, custom, legacy, get_identifier(call_id))


def decode_raw(raw: Raw) -> Any:
    return None if raw is ABSENT else decode_json(_any_decoder, raw)


def decode_text(content: Raw) -> str:
    return "\n".join(get_text_parts(decode_raw(content)))

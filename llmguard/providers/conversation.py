"""Parses a recorded conversation, whose format is not known in advance."""

import json
from typing import Any

from llmguard.errors import InputError
from llmguard.providers.anthropic_messages import ANTHROPIC_MESSAGES
from llmguard.providers.content_blocks import get_objects, get_string
from llmguard.providers.message_request import MessageRequest
from llmguard.providers.openai_chat import OPENAI_CHAT

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_ANTHROPIC_BLOCK_TYPES = ("tool_use", "tool_result", "document", "search_result")


def parse_conversation(messages: Any, tools: Any = None, system: Any = None) -> MessageRequest:
    """Parse `messages` and `tools` in the format of OpenAI's Chat Completions or Responses, or of Anthropic's Messages.

    `system` is a system prompt that is not among `messages`. Without `tools`, the offered tools count as unknown.
    Raise InputError if an argument is malformed.
    """
    _validate_conversation(messages, tools)
    blocks = (block for message in messages for block in get_objects(message.get("content")))
    is_anthropic = any(block.get("type") in _ANTHROPIC_BLOCK_TYPES for block in blocks)
    # A log can have its messages in one format and its tools in the other.
    tools = [_convert_tool(tool, is_anthropic) for tool in tools or ()]
    messages = [{"role": "system", "content": system}, *messages] if system else messages
    try:
        body = json.dumps({"messages": messages, "tools": tools}).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"messages and tools must be JSON values: {type(error).__name__}") from None
    request = (ANTHROPIC_MESSAGES if is_anthropic else OPENAI_CHAT).parse_request("", {}, body)
    if not request.readable:
        raise InputError("messages must be in the format of OpenAI's or Anthropic's API")
    return MessageRequest(
        prompt=request.prompt,
        tools=request.tools,
        has_hidden_tools=not tools or request.has_hidden_tools,
        tool_definitions=request.tool_definitions,
    )


def _validate_conversation(messages: Any, tools: Any) -> None:
    if not isinstance(messages, list | tuple):
        raise InputError(f"messages must be a list, not {type(messages).__name__}")
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            raise InputError(f"messages[{index}] must be an object, not {type(message).__name__}")
        is_responses_item = "role" not in message and get_string(message.get("type"))
        if message.get("role") not in _ROLES and not is_responses_item:
            raise InputError(f"messages[{index}].role must be one of: {', '.join(_ROLES)}")
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError("tools must be a list of objects")


def _convert_tool(tool: dict[str, Any], to_anthropic: bool) -> dict[str, Any]:
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    schema = function.get("input_schema", function.get("parameters"))
    if schema is None and function is tool:
        return tool
    schema_key = "input_schema" if to_anthropic else "parameters"
    return {"name": function.get("name"), "description": function.get("description"), schema_key: schema}

"""Converts between a row's `messages`, `tools` and `system`, and the parsed conversation."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llmguard.checks.agent.history import StepMatcher
from llmguard.checks.agent.ignored_errors import extract_answer
from llmguard.datasets.columns import as_text, parse_array
from llmguard.providers import parse_conversation
from llmguard.providers.message_request import MessageRequest
from llmguard.records import Message

_PORTABLE_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


def read_conversation(messages: Any, values: Mapping[str, Any]) -> MessageRequest:
    """Parse `messages` with the `tools` and `system` of a row's `values`. Raise ValueError if one is malformed."""
    system = values.get("system")
    has_blocks = isinstance(system, list) and all(isinstance(block, dict) and "text" in block for block in system)
    return parse_conversation(
        list(map(_normalize_role, parse_array(messages, "messages"))),
        parse_array(values.get("tools"), "tools"),
        system if has_blocks or system is None else as_text(system),
    )


def _normalize_role(message: Any) -> Any:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return message | {"role": message["role"].strip().lower()} if has_role else message


def serialize_tools(tools: Iterable[Mapping[str, Any]]) -> list[Any]:
    """Return `tools` in the format of Chat Completions. A provider's built-in tool is unchanged."""
    serialized: list[Any] = []
    for tool in tools:
        if "function" in tool or tool.get("type") not in (None, "function", "custom") or "name" not in tool:
            serialized.append(tool)
            continue
        function = {name: tool[name] for name in ("name", "description", "strict") if tool.get(name) is not None}
        function["parameters"] = tool.get("input_schema") or tool.get("parameters") or {"type": "object"}
        serialized.append({"type": "function", "function": function})
    return serialized


def serialize_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Return `messages` in the format of Chat Completions, with `is_error` on a tool result that has that flag.

    Each tool call gets a unique id that every provider accepts. A result whose call is absent has no `tool_call_id`.
    """
    serialized: list[dict[str, Any]] = []
    matcher, used_ids = StepMatcher(), set[str]()
    ids_by_call: dict[int, str] = {}  # Keyed by object identity, because two calls can be equal.
    for message in messages:
        item: dict[str, Any] = {"role": message.role, "content": message.text}
        if (step := matcher.add_message(message)) and id(step.call) in ids_by_call:
            item["tool_call_id"] = ids_by_call[id(step.call)]
        if message.is_error:
            item["is_error"] = True
        if message.tool_calls:
            item |= {"content": extract_answer(message) or None, "tool_calls": []}
        for call in message.tool_calls:
            call_id = call.id or ""
            if call_id in used_ids or not _PORTABLE_CALL_ID.fullmatch(call_id):
                call_id = f"call{len(used_ids):05}"
            used_ids.add(call_id)
            ids_by_call[id(call)] = call_id
            function = {"name": call.name, "arguments": call.arguments}
            item["tool_calls"].append({"id": call_id, "type": "function", "function": function})
        if message.role == "assistant" and serialized and "tool_calls" in serialized[-1]:
            # The Responses API has an item for each parallel call, but their results must follow a single message.
            serialized[-1]["tool_calls"] += item.get("tool_calls", ())
            serialized[-1]["content"] = "\n".join(filter(None, (serialized[-1]["content"], item["content"]))) or None
        else:
            serialized.append(item)
    return serialized

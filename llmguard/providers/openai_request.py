"""The `WireRequest` logic that both OpenAI APIs share. Each part of a body is parsed on first access."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, ClassVar

import msgspec
from msgspec import Raw, Struct

from llmguard.providers.base import (
    ToolChoice,
    WireFormat,
    compute_fingerprint,
    decode_json,
    parse_temperature,
    parse_token_count,
)
from llmguard.providers.message_request import is_output_tool
from llmguard.providers.openai_common import get_identifier
from llmguard.providers.openai_items import (
    ABSENT,
    SYSTEM_ROLES,
    TEXT_ROLES,
    InputItem,
    decode_raw,
    decode_text,
    get_role,
    parse_items,
)
from llmguard.records import Message, Prompt

_APPLICATION_TOOL_TYPES = ("function", "custom", "namespace")
_LOCAL_BUILT_IN_TOOL_TYPES = ("local_shell", "apply_patch", "tool_search")
_STORED_HISTORY_ITEM_TYPES = frozenset(("item_reference", "compaction"))
# Models that search the web without a tool in the request.
_SEARCH_MODEL = re.compile(r":online\b|-search\b|deep-?research|(?:^|/)(?:sonar|compound)\b|-online$", re.IGNORECASE)
_MAX_MODEL_LENGTH = 400  # Bounds the memory of a cache.
_UNCONSTRAINED_TOOL_CHOICE = ToolChoice()


class OutputFormat(Struct):
    """The value of `response_format` (Chat Completions) or `text.format` (Responses)."""

    type: str | None = None
    schema: Raw = ABSENT
    json_schema: "OutputFormat | None" = None


class RequestBody(Struct):
    """The request parameters that both APIs have."""

    model: str | None = None
    stream: bool | None = None
    temperature: Any = None
    max_output_tokens: Any = None
    max_completion_tokens: Any = None
    max_tokens: Any = None
    tools: Raw = ABSENT
    tool_choice: Raw = ABSENT
    # References to state that the provider stores. A gateway that translates between the APIs can accept them in both.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    # OpenRouter's stored prompts, and its web search plugin.
    preset: Any = None
    plugins: Any = None


class _ToolDefinition(Struct):
    type: str = "function"
    name: str | None = None
    parameters: Raw = ABSENT
    environment: Any = None
    function: "_ToolDefinition | None" = None
    custom: "_ToolDefinition | None" = None
    tools: "list[_ToolDefinition] | None" = None


_tools_decoder = msgspec.json.Decoder(list[_ToolDefinition] | None)


class OpenAIRequest:
    """Base class of the two APIs' requests. A subclass decodes the body and overrides the defaults below."""

    wire_format: ClassVar[WireFormat]
    url = ""
    background = False

    _items: Sequence[InputItem] = ()
    _output_format: OutputFormat | None = None
    _instructions = ABSENT  # A system prompt outside `_items`.
    _input_text = ""  # A user message outside `_items`.
    _legacy_functions = ABSENT
    _legacy_function_choice = ABSENT
    _has_hosted_retrieval = False  # The provider adds search results to the prompt.

    _prompt: Prompt | None = None
    _system: str | None = None
    _tools: dict[str, bytes | None] | None = None
    _raw_tools: list[Raw] | None = None
    _has_tool_results: bool | None = None

    def __init__(self, body: bytes, secrets: tuple[str, ...], parameters: RequestBody | None) -> None:
        self.body, self.secrets = body, secrets
        self.readable = parameters is not None
        self._parameters = parameters or RequestBody()

    @property
    def model(self) -> str | None:
        return self._parameters.model

    @property
    def stream(self) -> bool:
        return bool(self._parameters.stream)

    @property
    def temperature(self) -> float | None:
        return parse_temperature(self._parameters.temperature)

    @property
    def max_output_tokens(self) -> int | None:
        body = self._parameters
        return parse_token_count(body.max_output_tokens or body.max_completion_tokens or body.max_tokens)

    @property
    def previous_response_id(self) -> str | None:
        return get_identifier(self._parameters.previous_response_id)

    @property
    def expects_json(self) -> bool:
        return self._output_format is not None and self._output_format.type in ("json_object", "json_schema")

    @property
    def schema(self) -> bytes | None:
        output_format = self._output_format
        return None if output_format is None else _get_bytes((output_format.json_schema or output_format).schema)

    @property
    def tools(self) -> dict[str, bytes | None]:
        if self._tools is None:
            self._tools = parse_tool_schemas(self._list_raw_tools())
        return self._tools

    @property
    def tool_definitions(self) -> str:
        return b"\n".join(filter(None, map(_get_bytes, self._list_raw_tools()))).decode(errors="replace")

    @property
    def has_hidden_tools(self) -> bool:
        return self._has_hidden_context() or any(item.type == "configuration_update" for item in self._items)

    @property
    def tool_choice(self) -> ToolChoice:
        if self._parameters.tool_choice is ABSENT and self._legacy_function_choice is ABSENT:
            return _UNCONSTRAINED_TOOL_CHOICE
        mode, names = _parse_tool_choice(
            decode_raw(self._parameters.tool_choice) or decode_raw(self._legacy_function_choice)
        )
        if mode not in ("required", "any"):
            return ToolChoice(False, () if mode == "none" else names)
        if names is not None:
            return ToolChoice(True, names)
        # A call of a built-in tool also satisfies "required", and the answer can follow it in the same response.
        definitions = _parse_tool_definitions(self._list_raw_tools())
        return ToolChoice(bool(definitions) and all(tool.type in _APPLICATION_TOOL_TYPES for tool in definitions))

    @property
    def system(self) -> str:
        if self._system is None:
            contents = [self._instructions, *(item.content for item in self._items if item.role in SYSTEM_ROLES)]
            self._system = "\n\n".join(filter(None, [decode_text(raw) for raw in contents if raw is not ABSENT]))
        return self._system

    @property
    def prompt(self) -> Prompt:
        if self._prompt is None:
            self._prompt = self._parse_prompt()
        return self._prompt

    @property
    def has_tool_results(self) -> bool:
        if self._has_tool_results is None:
            self._has_tool_results = "tool" in [get_role(item) for item in self._items if item.role not in TEXT_ROLES]
        return self._has_tool_results

    @property
    def fingerprint(self) -> str | None:
        stored_prompt, stored_prompt_key = self._parameters.prompt, None
        if isinstance(stored_prompt, dict):
            stored_prompt_key = msgspec.json.encode([stored_prompt.get("id"), stored_prompt.get("version")])
        parts = (self.system.encode(), _get_bytes(self._parameters.tools), self.schema, stored_prompt_key)
        return compute_fingerprint(parts)

    @property
    def searchable_text(self) -> str:
        return self.body.decode(errors="replace")

    def is_output_tool(self, name: str) -> bool:
        return is_output_tool(name, self.tools, self.tool_choice)

    def _list_raw_tools(self) -> list[Raw]:
        if self._raw_tools is None:
            raw_lists = [raw for raw in (self._parameters.tools, self._legacy_functions) if raw is not ABSENT]
            self._raw_tools = raw_lists + [item.tools for item in self._items if item.tools is not ABSENT]
        return self._raw_tools

    def _has_hidden_context(self) -> bool:
        """Return whether the model got earlier turns or a prompt that the body does not show."""
        parameters = self._parameters
        return (
            not self.readable
            or bool(
                parameters.previous_response_id or parameters.conversation or parameters.prompt or parameters.preset
            )
            or "@preset/" in (self.model or "")
            or not _STORED_HISTORY_ITEM_TYPES.isdisjoint([item.type for item in self._items])
        )

    def _has_hidden_retrieval(self) -> bool:
        """Return whether the provider can add search results, or other output of its own tools, to the prompt."""
        plugins = self._parameters.plugins
        return (
            self._has_hosted_retrieval
            or _is_search_model((self.model or "")[-_MAX_MODEL_LENGTH:])
            or (
                isinstance(plugins, list)
                and any(isinstance(plugin, dict) and plugin.get("id") == "web" for plugin in plugins)
            )
            or any(map(_is_hosted_tool, _parse_tool_definitions(self._list_raw_tools())))
        )

    def _parse_prompt(self) -> Prompt:
        messages, has_hidden_content = parse_items(self._items)
        is_partial = has_hidden_content or self._has_hidden_context() or self._has_hidden_retrieval()
        if self._instructions is not ABSENT:
            messages.insert(0, Message("system", decode_text(self._instructions)))
        messages.append(Message("user", self._input_text))
        return Prompt(
            tuple([each for each in messages if each.text or each.tool_calls or each.role == "tool"]), is_partial
        )


def parse_tool_schemas(raw_lists: Iterable[Raw]) -> dict[str, bytes | None]:
    """Return the argument schema of each of the application's tools in these `tools` arrays, by tool name."""
    definitions = [
        tool.function or tool.custom or tool
        for tool in _parse_tool_definitions(raw_lists)
        if tool.type in _APPLICATION_TOOL_TYPES
    ]
    return {tool.name: _get_bytes(tool.parameters) for tool in definitions if tool.name and tool.tools is None}


def _parse_tool_definitions(raw_lists: Iterable[Raw]) -> list[_ToolDefinition]:
    """Return all tool definitions, including those inside namespaces."""
    tools = [tool for raw in raw_lists if raw is not ABSENT for tool in decode_json(_tools_decoder, raw) or ()]
    return tools + [member for tool in tools for member in tool.tools or ()]


@lru_cache(maxsize=64)
def _is_search_model(model: str) -> bool:
    return _SEARCH_MODEL.search(model) is not None


def _is_hosted_tool(tool: _ToolDefinition) -> bool:
    if tool.type == "shell":
        return isinstance(tool.environment, dict) and tool.environment.get("type") != "local"
    return tool.type not in (*_APPLICATION_TOOL_TYPES, *_LOCAL_BUILT_IN_TOOL_TYPES)


def _parse_tool_choice(tool_choice: Any) -> tuple[Any, tuple[str, ...] | None]:
    """Return the mode of a `tool_choice` value, and the tool names that it is limited to."""
    if not isinstance(tool_choice, dict):
        return tool_choice, None
    mode, tools = "required", [tool_choice]
    if tool_choice.get("type") == "allowed_tools":
        options = tool_choice.get("allowed_tools", tool_choice)  # Chat Completions nests the options.
        if not isinstance(options, dict) or not isinstance(options.get("tools"), list):
            return None, None
        mode, tools = options.get("mode", "auto"), options["tools"]
    names = tuple(filter(None, map(_get_tool_name, tools)))
    # A built-in tool or a namespace is among the options, so the names alone are no constraint.
    return (mode, names) if len(names) == len(tools) else (None, None)


def _get_tool_name(tool: Any) -> str | None:
    if not isinstance(tool, dict) or tool.get("type", "function") not in ("function", "custom"):
        return None
    function = tool.get("function") or tool.get("custom") or tool
    return get_identifier(function.get("name")) if isinstance(function, dict) else None


def _get_bytes(raw: Raw) -> bytes | None:
    """Return the JSON text of a field, or None if the field is absent or null."""
    return None if raw is ABSENT or raw == ABSENT else bytes(raw)

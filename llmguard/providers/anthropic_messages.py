"""The wire format of Anthropic's Messages API, also as Bedrock and Vertex AI serve it."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal
from urllib.parse import unquote

import msgspec

from llmguard.providers.aws_event_stream import AwsEventStreamParser
from llmguard.providers.base import (
    INVALID_JSON_FINISH_REASON,
    UNREADABLE_REPLY,
    ResponseParser,
    ToolChoice,
    parse_temperature,
    parse_token_count,
    sum_token_counts,
)
from llmguard.providers.content_blocks import (
    BlockFormat,
    BlockRequest,
    ChoiceBuilder,
    JsonObject,
    PromptBuilder,
    encode_schema,
    get_object,
    get_objects,
    get_string,
    object_decoder,
)
from llmguard.providers.openai_common import get_error_code
from llmguard.providers.sse import StreamAccumulator
from llmguard.records import Choice, Reply, Usage

_VERTEX_PATH = re.compile(r"/publishers/anthropic/models/(?!count-tokens)([^/]+):(?:raw|streamRaw)Predict$")
_BEDROCK_PATH = re.compile(r"/model/(.+)/invoke(-with-response-stream)?$")
# Tools that Anthropic defines and the application executes.
_CLIENT_TOOL_TYPE = re.compile(r"custom$|(?:bash|text_editor|computer|memory)_\d")
_IGNORED_BLOCK_TYPES = ("thinking", "redacted_thinking", "tool_reference", "tool_addition", "tool_removal", "fallback")
# Their content is third-party text, which is not subject to the safety checks.
_RETRIEVAL_RESULT_TYPES = ("web_search_tool_result", "web_fetch_tool_result", "tool_search_tool_result")
# These iterations are billed, but the top-level usage omits them.
_UNCOUNTED_ITERATION_TYPES = ("compaction", "advisor_message")
_PING_EVENT = b'\nevent: ping\ndata: {"type": "ping"}'
_DELTA_FIELDS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "input_json_delta": ("partial_json", "input"),
    "compaction_delta": ("content", "content"),
}


class MessagesRequest(BlockRequest):
    @property
    def model(self) -> str | None:
        if model := get_string(self.parameters.get("model")):
            return model
        path = self.url.partition("?")[0]
        match = _VERTEX_PATH.search(path) or _BEDROCK_PATH.search(path)
        return unquote(match[1]) if match else None

    @property
    def stream(self) -> bool:
        return bool(self.parameters.get("stream")) or "/invoke-with-response-stream" in self.url

    @property
    def temperature(self) -> float | None:
        return parse_temperature(self.parameters.get("temperature"))

    @property
    def max_output_tokens(self) -> int | None:
        return parse_token_count(self.parameters.get("max_tokens"))

    @property
    def has_hosted_tools(self) -> bool:
        return bool(self.parameters.get("mcp_servers")) or not all(map(_is_client_tool, self._tool_definitions))

    @property
    def has_hidden_tools(self) -> bool:
        """A toolset defines several tools, and the request names none of them."""
        types = (get_string(tool.get("type")) for tool in self._tool_definitions)
        return not self.readable or any("toolset" in tool_type and tool_type != "mcp_toolset" for tool_type in types)

    @cached_property
    def _tool_definitions(self) -> list[JsonObject]:
        tools = get_objects(self.parameters.get("tools"))
        for message in get_objects(self.parameters.get("messages")):
            additions = (block for block in get_objects(message.get("content")) if block.get("type") == "tool_addition")
            tools += get_objects([get_object(block.get("tool")).get("definition") for block in additions])
        return tools

    def _parse_schema(self) -> bytes | None:
        output_format = get_object(self.parameters.get("output_config")).get("format")
        return encode_schema(get_object(output_format or self.parameters.get("output_format")).get("schema"))

    def _parse_tools(self) -> dict[str, bytes | None]:
        tools = filter(_is_client_tool, self._tool_definitions)
        return {get_string(tool.get("name")): encode_schema(tool.get("input_schema")) for tool in tools}

    def _parse_tool_choice(self) -> ToolChoice:
        tool_choice = get_object(self.parameters.get("tool_choice"))
        mode = tool_choice.get("type")
        if mode == "tool":
            return ToolChoice(True, (get_string(tool_choice.get("name")),))
        return ToolChoice(mode == "any", () if mode == "none" else None)

    def _add_messages(self, builder: PromptBuilder) -> None:
        system_message = {"role": "system", "content": self.parameters.get("system")}
        for message in (system_message, *get_objects(self.parameters.get("messages"))):
            for block in _get_blocks(message.get("content")):
                block_type = block.get("type")
                if block_type == "tool_use":
                    builder.add_tool_call(block.get("name"), block.get("input"), block.get("id"))
                elif block_type in ("tool_result", "mcp_tool_result"):
                    texts = _extract_texts(block.get("content"), builder)
                    builder.add_tool_result(texts, block.get("tool_use_id"), block.get("is_error") is True)
                elif block_type in ("document", "search_result"):
                    builder.add_source(_extract_texts(block, builder))
                else:
                    builder.texts += _extract_texts(block, builder)
            builder.end_message(get_string(message.get("role")) or "user")


class MessagesFormat(BlockFormat):
    name = "messages"
    provider_name = "anthropic"
    credential_headers = ("x-api-key", "authorization", "api-key", "x-amz-security-token")
    request_type = MessagesRequest

    def match_request(self, path: str) -> bool:
        return path.endswith("/v1/messages") or _VERTEX_PATH.search(path) is not None

    def create_stream_parser(self) -> ResponseParser:
        return AwsEventStreamParser(MessagesStreamAccumulator())

    def parse_error_response(self, status: int, body: bytes) -> Reply | None:
        if status == 400 and b"blocked by content filtering policy" in body:
            return Reply((Choice(finish_reason="content_filter"),), finished=True)
        return None

    def encode_error(self, code: str, message: str, details: Mapping[str, Any], *, as_event: bool = False) -> bytes:
        error = {"type": "llmguard_error", "message": message, "code": code, **details}
        body = msgspec.json.encode({"type": "error", "error": error})
        return b"event: error\ndata: %s\n\n" % body if as_event else body

    def _convert_response(self, response: JsonObject) -> Reply:
        if not isinstance(response.get("content"), list) and not response.get("error"):
            return UNREADABLE_REPLY
        return _convert_message(response, is_finished=True)

    def _build_message(self, role: str, text: str) -> JsonObject:
        return {"role": role, "content": text}


ANTHROPIC_MESSAGES = MessagesFormat()


class _TextDelta(msgspec.Struct, gc=False):
    type: Literal["text_delta"]
    text: str


class _TextEvent(msgspec.Struct, gc=False):
    index: int
    delta: _TextDelta


_text_event_decoder = msgspec.json.Decoder(_TextEvent)


class MessagesStreamAccumulator(StreamAccumulator[JsonObject]):
    decoder = object_decoder

    def __init__(self) -> None:
        self._message: JsonObject = {}
        self._usage: JsonObject = {}
        self._blocks: dict[int | None, JsonObject] = {}
        self._fragments: dict[tuple[int | None, str], list[str]] = {}

    def consume_raw_events(self, raw_events: bytes) -> bytes:
        """Decode the leading events in one call if they only add text to the current block."""
        end = raw_events.find(b"\n\nevent: content_block_stop")
        end = len(raw_events) if end < 0 else end
        lines = raw_events[:end].replace(b"\nevent: content_block_delta\ndata:", b"\n")
        try:
            events = _text_event_decoder.decode_lines(lines.replace(_PING_EVENT, b""))
        except (ValueError, RecursionError):
            return raw_events
        if len({event.index for event in events}) != 1:
            return raw_events
        self._fragments.setdefault((events[0].index, "text"), []).extend([event.delta.text for event in events])
        self.started = True
        return raw_events[end:]

    def add_events(self, events: Iterable[JsonObject]) -> None:
        for event in events:
            event_type, index = event.get("type"), event.get("index")
            index = index if type(index) is int else None
            if event_type == "content_block_delta":
                delta = get_object(event.get("delta"))
                if fields := _DELTA_FIELDS.get(get_string(delta.get("type"))):
                    self._fragments.setdefault((index, fields[1]), []).append(get_string(delta.get(fields[0])))
                    self.started = self.started or fields[1] in ("text", "input")
            elif event_type == "content_block_start":
                block = self._blocks[index] = get_object(event.get("content_block"))
                self.started = self.started or block.get("type") == "tool_use"
            elif event_type == "message_start":
                self._message = get_object(event.get("message"))
                self._update_usage(self._message.get("usage"))
            elif event_type == "message_delta":
                self._message["stop_reason"] = get_object(event.get("delta")).get("stop_reason")
                self._update_usage(event.get("usage"))
            elif event_type == "message_stop":
                self._message["stop_reason"] = self._message.get("stop_reason") or "end_turn"
            elif event_type == "error":
                self._message["error"] = event.get("error") or True

    def build_reply(self, received_done: bool) -> Reply:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, field), fragments in self._fragments.items():
            if text := "".join(fragments):
                block = blocks.setdefault(index, {"type": field})
                block[field] = get_string(block.get(field)) + text
        # Programmatic tool calls can be complete in `message_start`.
        content = [*get_objects(self._message.get("content")), *blocks.values()]
        message = {**self._message, "content": content, "usage": self._usage}
        return _convert_message(message, is_finished=bool(message.get("stop_reason")))

    def _update_usage(self, usage: Any) -> None:
        """The counts are cumulative, and a null count is unchanged."""
        self._usage |= {name: value for name, value in get_object(usage).items() if value is not None}


def _is_client_tool(tool: JsonObject) -> bool:
    return _CLIENT_TOOL_TYPE.match(get_string(tool.get("type")) or "custom") is not None


def _get_blocks(content: Any) -> list[JsonObject]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else get_objects(content)


def _extract_texts(content: Any, builder: PromptBuilder) -> list[str]:
    """Return the texts in `content`, and set `builder.is_partial` if the model sees more than those."""
    texts = []
    for block in _get_blocks(content):
        block_type, source = block.get("type"), get_object(block.get("source"))
        if block_type == "text":
            texts.append(get_string(block.get("text")))
        elif block_type == "search_result":
            texts += [get_string(block.get("title")), get_string(block.get("source"))]
            texts += _extract_texts(block.get("content"), builder)
        elif block_type == "document" and source.get("type") in ("text", "content"):
            texts += [get_string(block.get("title")), get_string(block.get("context"))]
            texts += _extract_texts(source.get("data") or source.get("content"), builder)
        elif block_type not in _IGNORED_BLOCK_TYPES:
            builder.is_partial = True
    return texts


def _convert_message(message: JsonObject, is_finished: bool) -> Reply:
    builder = ChoiceBuilder()
    for block in get_objects(message.get("content")):
        block_type = get_string(block.get("type"))
        if block_type == "text":
            builder.texts.append(get_string(block.get("text")))
        elif block_type == "tool_use":
            builder.add_tool_call(block.get("name"), block.get("input"), block.get("id"))
        elif block_type == "thinking":
            builder.other_texts.append(get_string(block.get("thinking")))
        elif block_type == "compaction":
            builder.other_texts.append(get_string(block.get("content")))
        elif block_type in _RETRIEVAL_RESULT_TYPES:
            builder.add_hosted_step()
        elif block_type not in _IGNORED_BLOCK_TYPES:
            builder.add_hosted_step(block.get("input") or _extract_hosted_output(block.get("content")))
    stop_reason = get_string(message.get("stop_reason"))
    choice = builder.build(INVALID_JSON_FINISH_REASON if stop_reason == "schema_enforcement_failed" else stop_reason)
    return Reply(
        (choice,),
        _parse_usage(get_object(message.get("usage"))),
        id=get_string(message.get("id")) or None,
        model=get_string(message.get("model")) or None,
        error=get_error_code(message["error"]) if message.get("error") else None,
        finished=is_finished,
        hosted_tools=builder.has_hosted_tools,
    )


def _extract_hosted_output(content: Any) -> str:
    """Return the text of a hosted tool's result, without its ids and encrypted fields."""
    fields = ("text", "stdout", "stderr", "content")
    return "\n".join(filter(None, (get_string(block.get(name)) for block in _get_blocks(content) for name in fields)))


def _parse_usage(usage: JsonObject) -> Usage:
    iterations = get_objects(usage.get("iterations"))
    uncounted = [iteration for iteration in iterations if iteration.get("type") in _UNCOUNTED_ITERATION_TYPES]
    parts = [usage, *uncounted]

    def sum_field(name: str, parent: str | None = None) -> int | None:
        return sum_token_counts(*((get_object(part.get(parent)) if parent else part).get(name) for part in parts))

    cached, cache_write = sum_field("cache_read_input_tokens"), sum_field("cache_creation_input_tokens")
    tier = "fast" if usage.get("speed") == "fast" else get_string(usage.get("service_tier"))
    return Usage(
        input=sum_token_counts(sum_field("input_tokens"), cached, cache_write),
        output=sum_field("output_tokens"),
        cached=cached or None,
        reasoning=parse_token_count(get_object(usage.get("output_tokens_details")).get("thinking_tokens")),
        cache_write=cache_write or None,
        cache_write_1h=sum_field("ephemeral_1h_input_tokens", "cache_creation") or None,
        service_tier=None if tier in ("", "standard") else tier,
        other_models=tuple(
            (model, _parse_usage(part)) for part in uncounted if (model := get_string(part.get("model")))
        ),
    )

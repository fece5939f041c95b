"""The wire format of Amazon Bedrock's Converse and ConverseStream operations."""

import base64
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec

from llmguard.providers.aws_event_stream import AwsEventStreamParser
from llmguard.providers.base import (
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
from llmguard.providers.openai_common import encode_arguments, get_error_code
from llmguard.providers.sse import StreamAccumulator
from llmguard.records import Reply, Usage

_PATH = re.compile(r"/model/(.+)/converse(?:-stream)?$")
_TEXT_DOCUMENT_FORMATS = ("txt", "md", "csv", "html")
_IGNORED_BLOCK_FIELDS = ("cachePoint", "reasoningContent", "toolAddition", "toolRemoval")


class ConverseRequest(BlockRequest):
    @property
    def model(self) -> str | None:
        match = _PATH.search(self.url.partition("?")[0])
        if match is None:
            return None
        model = unquote(match[1])
        return model.rpartition("/")[2] if model.startswith("arn:") else model  # An ARN contains the account id.

    @property
    def stream(self) -> bool:
        return self.url.partition("?")[0].endswith("-stream")

    @property
    def temperature(self) -> float | None:
        return parse_temperature(_get_nested(self.parameters, "inferenceConfig", "temperature"))

    @property
    def max_output_tokens(self) -> int | None:
        return parse_token_count(_get_nested(self.parameters, "inferenceConfig", "maxTokens"))

    @property
    def has_hosted_tools(self) -> bool:
        return any("systemTool" in tool for tool in self._get_tools())

    @property
    def has_stored_prompt(self) -> bool:
        return "promptVariables" in self.parameters or ":prompt/" in unquote(self.url)

    @property
    def has_hidden_tools(self) -> bool:
        return super().has_hidden_tools or bool(_get_nested(self.parameters, "additionalModelRequestFields", "tools"))

    def _get_tools(self) -> list[JsonObject]:
        return get_objects(_get_nested(self.parameters, "toolConfig", "tools"))

    def _parse_schema(self) -> bytes | None:
        schema = _get_nested(self.parameters, "outputConfig", "textFormat", "structure", "jsonSchema", "schema")
        return get_string(schema).encode() or None

    def _parse_tools(self) -> dict[str, bytes | None]:
        specs = get_objects([tool.get("toolSpec") for tool in self._get_tools()])
        return {get_string(spec.get("name")): encode_schema(_get_nested(spec, "inputSchema", "json")) for spec in specs}

    def _parse_tool_choice(self) -> ToolChoice:
        tool_choice = get_object(_get_nested(self.parameters, "toolConfig", "toolChoice"))
        name = get_string(_get_nested(tool_choice, "tool", "name"))
        return ToolChoice(True, (name,)) if name else ToolChoice("any" in tool_choice)

    def _add_messages(self, builder: PromptBuilder) -> None:
        system_message = {"role": "system", "content": self.parameters.get("system")}
        for message in (system_message, *get_objects(self.parameters.get("messages"))):
            for block in get_objects(message.get("content")):
                qualifiers = _get_nested(block, "guardContent", "text", "qualifiers")
                if call := get_object(block.get("toolUse")):
                    builder.add_tool_call(call.get("name"), call.get("input"), call.get("toolUseId"))
                elif result := get_object(block.get("toolResult")):
                    texts = _extract_texts(result.get("content"), builder)
                    builder.add_tool_result(texts, result.get("toolUseId"), result.get("status") == "error")
                elif "document" in block or "searchResult" in block or "grounding_source" in str(qualifiers):
                    builder.add_source(_extract_texts(block, builder))
                else:
                    builder.texts += _extract_texts(block, builder)
            builder.end_message(get_string(message.get("role")) or "user")


class ConverseFormat(BlockFormat):
    name = "converse"
    provider_name = "aws.bedrock"
    credential_headers = ("authorization", "x-amz-security-token")
    request_type = ConverseRequest

    def match_request(self, path: str) -> bool:
        return _PATH.search(path) is not None

    def create_stream_parser(self) -> ResponseParser:
        return AwsEventStreamParser(ConverseStreamAccumulator())

    def encode_error(self, code: str, message: str, details: Mapping[str, Any], *, as_event: bool = False) -> bytes:
        return msgspec.json.encode({"__type": code, "message": message, **details})

    def _convert_response(self, response: JsonObject) -> Reply:
        if "output" not in response and "stopReason" not in response:
            return UNREADABLE_REPLY
        return _build_reply(get_objects(_get_nested(response, "output", "message", "content")), response, True)

    def _build_message(self, role: str, text: str) -> JsonObject:
        return {"role": role, "content": [{"text": text}]}


BEDROCK_CONVERSE = ConverseFormat()


class ConverseStreamAccumulator(StreamAccumulator[JsonObject]):
    decoder = object_decoder

    def __init__(self) -> None:
        self._metadata: JsonObject = {}
        self._starts: dict[int | None, JsonObject] = {}
        self._deltas: dict[int | None, list[JsonObject]] = {}

    def add_events(self, events: Iterable[JsonObject]) -> None:
        for event in events:
            if update := get_object(event.get("contentBlockDelta") or event.get("contentBlockStart")):
                index = parse_token_count(update.get("contentBlockIndex"))
                delta = get_object(update.get("delta"))
                self._deltas.setdefault(index, []).append(delta)
                if "start" in update:
                    self._starts[index] = get_object(update["start"])
                self.started = self.started or bool(delta.get("text") or "toolUse" in delta)
            elif event.get("type") == "error":
                self._metadata["error"] = event.get("error") or True
            else:
                self._metadata |= get_object(event.get("messageStop") or event.get("metadata"))

    def build_reply(self, received_done: bool) -> Reply:
        blocks: list[JsonObject] = []
        for index, deltas in self._deltas.items():
            start = self._starts.get(index, {})
            if reasoning := _join_fragments(deltas, "reasoningContent", "text"):
                blocks.append({"reasoningContent": {"reasoningText": {"text": reasoning}}})
            if text := _join_fragments(deltas, "text"):
                blocks.append({"text": text})
            if call := get_object(start.get("toolUse")):
                blocks.append({"toolUse": {**call, "input": _join_fragments(deltas, "toolUse", "input")}})
            elif "toolResult" in start:
                content = [item for delta in deltas for item in get_objects(delta.get("toolResult"))]
                blocks.append({"toolResult": {"content": content}})
            elif start:
                blocks.append(start)
        return _build_reply(blocks, self._metadata, "stopReason" in self._metadata)


def _get_nested(value: Any, *names: str) -> Any:
    for name in names:
        value = get_object(value).get(name)
    return value


def _join_fragments(deltas: list[JsonObject], *names: str) -> str:
    return "".join([get_string(_get_nested(delta, *names)) for delta in deltas])


def _extract_texts(content: Any, builder: PromptBuilder) -> list[str]:
    """Return the texts in `content`, and set `builder.is_partial` if the model sees more than those."""
    texts = []
    for block in get_objects(content):
        if (text := block.get("text", _get_nested(block, "guardContent", "text", "text"))) is not None:
            texts.append(get_string(text))
        elif "json" in block:
            texts.append(encode_arguments(block["json"]))
        elif parent := get_object(block.get("searchResult") or block.get("citationsContent")):
            texts += [get_string(parent.get("title")), get_string(parent.get("source"))]
            texts += _extract_texts(parent.get("content"), builder)
        elif document_texts := _extract_document_texts(get_object(block.get("document"))):
            texts += document_texts
        elif block.keys().isdisjoint(_IGNORED_BLOCK_FIELDS):
            builder.is_partial = True
    return texts


def _extract_document_texts(document: JsonObject) -> list[str]:
    source = get_object(document.get("source"))
    texts = [get_string(item.get("text")) for item in (source, *get_objects(source.get("content")))]
    if document.get("format") in _TEXT_DOCUMENT_FORMATS:
        with suppress(ValueError):
            texts.append(base64.b64decode(get_string(source.get("bytes"))).decode())
    return [get_string(document.get("name")), get_string(document.get("context")), *texts] if any(texts) else []


def _build_reply(blocks: list[JsonObject], metadata: JsonObject, is_finished: bool) -> Reply:
    builder = ChoiceBuilder()
    for block in blocks:
        if "text" in block:
            builder.texts.append(get_string(block["text"]))
        elif "citationsContent" in block:
            builder.texts.append(
                _join_fragments(get_objects(_get_nested(block, "citationsContent", "content")), "text")
            )
        elif "reasoningContent" in block:
            builder.other_texts.append(get_string(_get_nested(block, "reasoningContent", "reasoningText", "text")))
        elif (call := get_object(block.get("toolUse"))) and call.get("type") != "server_tool_use":
            builder.add_tool_call(call.get("name"), call.get("input"), call.get("toolUseId"))
        elif call or "toolResult" in block:
            builder.add_hosted_step(call.get("input") or _get_nested(block, "toolResult", "content"))
        else:
            builder.has_other_output = True
    return Reply(
        (builder.build(get_string(metadata.get("stopReason"))),),
        _parse_usage(get_object(metadata.get("usage")), get_string(_get_nested(metadata, "serviceTier", "type"))),
        model=get_string(_get_nested(metadata, "trace", "promptRouter", "invokedModelId")).rpartition("/")[2] or None,
        error=get_error_code(metadata["error"]) if metadata.get("error") else None,
        finished=is_finished,
        hosted_tools=builder.has_hosted_tools,
    )


def _parse_usage(usage: JsonObject, service_tier: str) -> Usage:
    cached, cache_write = usage.get("cacheReadInputTokens"), usage.get("cacheWriteInputTokens")
    long_writes = [row.get("inputTokens") for row in get_objects(usage.get("cacheDetails")) if row.get("ttl") == "1h"]
    return Usage(
        input=sum_token_counts(usage.get("inputTokens"), cached, cache_write),
        output=parse_token_count(usage.get("outputTokens")),
        cached=parse_token_count(cached) or None,
        cache_write=parse_token_count(cache_write) or None,
        cache_write_1h=sum_token_counts(*long_writes),
        service_tier=None if service_tier in ("", "default") else service_tier,
    )

"""The wire format of `generateContent` and `streamGenerateContent`, on the Gemini API and on Vertex AI."""

import base64
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, unquote

import msgspec

from llmguard.providers.base import (
    UNREADABLE_REPLY,
    ResponseParser,
    ToolChoice,
    WireRequest,
    decode_json,
    extract_api_keys,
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
from llmguard.providers.gemini_schema import convert_schema, get_enum_name, get_field
from llmguard.providers.openai_common import encode_arguments, get_error_code
from llmguard.providers.sse import EventStreamParser, StreamAccumulator
from llmguard.records import Choice, Reply, Usage

_PATH = re.compile(r"([^/]+)(?::|%3[Aa])(generateContent|streamGenerateContent)$")
# Enum names by number, for clients that request `enum-encoding=int`. The finish reasons have Vertex AI's numbers.
_FINISH_REASONS = (
    *("", "stop", "max_tokens", "safety", "recitation", "other", "blocklist", "prohibited_content", "spii"),
    *("malformed_function_call", "model_armor"),
)
_MODALITIES = ("", "text", "image", "video", "audio")
_CALLING_MODES = ("", "auto", "any", "none")
_SERVICE_TIERS = {"on_demand_flex": "flex", "on_demand_priority": "priority", "flex": "flex", "priority": "priority"}
_FINISH_REASON_ALIASES = {"finish_reason_unspecified": "", "language": "content_filter"}
_HOSTED_PART_FIELDS = ("executableCode", "codeExecutionResult", "toolCall", "toolResponse")
_JSON_PATH_SEGMENT = re.compile(r"\.([^.\[]+)|\[(\d+)\]|\[['\"](.*?)['\"]\]")
_array_decoder = msgspec.json.Decoder(list[JsonObject])


class GenerateContentRequest(BlockRequest):
    @property
    def model(self) -> str | None:
        match = _PATH.search(self.url.partition("?")[0])
        return unquote(match[1]) if match else None

    @property
    def stream(self) -> bool:
        return "streamGenerateContent" in self.url

    @property
    def temperature(self) -> float | None:
        return parse_temperature(self._get_generation_option("temperature"))

    @property
    def max_output_tokens(self) -> int | None:
        return parse_token_count(self._get_generation_option("maxOutputTokens"))

    @property
    def expects_json(self) -> bool:
        return self._get_output_format()[0]

    @property
    def has_hosted_tools(self) -> bool:
        kinds = {kind for tool in self._get_tools() for kind, value in tool.items() if value is not None}
        return bool(kinds - {"functionDeclarations", "function_declarations"})

    @property
    def has_stored_prompt(self) -> bool:
        return bool(get_field(self.parameters, "cachedContent"))

    @property
    def has_hidden_tools(self) -> bool:
        return super().has_hidden_tools or any(get_field(tool, "computerUse") is not None for tool in self._get_tools())

    def _get_tools(self) -> list[JsonObject]:
        return get_objects(self.parameters.get("tools"))

    def _get_generation_option(self, name: str) -> Any:
        return get_field(get_field(self.parameters, "generationConfig"), name)

    def _parse_schema(self) -> bytes | None:
        return self._get_output_format()[1]

    def _get_output_format(self) -> tuple[bool, bytes | None]:
        """Return whether the reply must be JSON, and its schema."""
        formats = get_objects(self._get_generation_option("responseFormat"))
        text_format = next((get_object(entry["text"]) for entry in formats if "text" in entry), {})
        mime_type = self._get_generation_option("responseMimeType") or get_field(text_format, "mimeType")
        # The reply to `text/x.enum` is a bare word, and that to a continuation is only the end of a document.
        if not get_string(mime_type or "json").lower().endswith("json") or get_field(
            self.parameters, "continuationToken"
        ):
            return False, None
        json_schema = self._get_generation_option("responseJsonSchema") or text_format.get("schema")
        schema = _select_schema(json_schema, self._get_generation_option("responseSchema"))
        return bool(mime_type or schema), schema

    def _parse_tools(self) -> dict[str, bytes | None]:
        return {
            get_string(function.get("name")): _select_schema(
                get_field(function, "parametersJsonSchema"), function.get("parameters")
            )
            for tool in self._get_tools()
            for function in get_objects(get_field(tool, "functionDeclarations"))
        }

    def _parse_tool_choice(self) -> ToolChoice:
        config = get_field(get_field(self.parameters, "toolConfig"), "functionCallingConfig")
        mode, names = (
            get_enum_name(get_field(config, "mode"), _CALLING_MODES),
            get_field(config, "allowedFunctionNames"),
        )
        if mode == "none":
            return ToolChoice(False, ())
        is_limited = mode in ("any", "validated") and isinstance(names, list) and names
        return ToolChoice(mode == "any" and bool(self.tools), tuple(map(get_string, names)) if is_limited else None)

    def _add_messages(self, builder: PromptBuilder) -> None:
        instruction = get_object(get_field(self.parameters, "systemInstruction"))
        _add_parts(instruction.get("parts"), builder)
        builder.end_message("system")
        for content in get_objects(self.parameters.get("contents")):
            _add_parts(content.get("parts"), builder)
            builder.end_message("assistant" if content.get("role") == "model" else "user")


class GenerateContentFormat(BlockFormat):
    name = "generate_content"
    provider_name = "gcp.gemini"
    credential_headers = ("x-goog-api-key", "authorization")
    request_type = GenerateContentRequest
    conversation_key = "contents"

    def match_request(self, path: str) -> bool:
        return _PATH.search(path) is not None

    def parse_request(
        self, url: str, headers: Mapping[str, str], body: bytes, secrets: tuple[str, ...] = ()
    ) -> WireRequest:
        return super().parse_request(url, headers, body, secrets + extract_query_keys(url))

    def parse_response(self, body: bytes) -> Reply:
        # Without `alt=sse`, a stream is one JSON array.
        chunks = decode_json(_array_decoder, body) if body.startswith(b"[") else None
        return _merge_chunks(chunks) if chunks else super().parse_response(body)

    def create_stream_parser(self) -> ResponseParser:
        return EventStreamParser(GenerateContentAccumulator())

    def encode_error(self, code: str, message: str, details: Mapping[str, Any], *, as_event: bool = False) -> bytes:
        # The SDKs read the HTTP status of a stream's error from `code`.
        status_code = {"code": 422} if code == "check_failed" else {}
        body = msgspec.json.encode({"error": {**status_code, "message": message, "status": code, **details}})
        return b"data: %s\n\n" % body if as_event else body

    def _convert_response(self, response: JsonObject) -> Reply:
        if response.keys().isdisjoint(("candidates", "promptFeedback", "usageMetadata", "error")):
            return UNREADABLE_REPLY
        return msgspec.structs.replace(_merge_chunks([response]), finished=True)

    def _build_message(self, role: str, text: str) -> JsonObject:
        return {"role": "model" if role == "assistant" else role, "parts": [{"text": text}]}


GEMINI_GENERATE_CONTENT = GenerateContentFormat()


class GenerateContentAccumulator(StreamAccumulator[JsonObject]):
    decoder = object_decoder

    def __init__(self) -> None:
        self._metadata: JsonObject = {}
        self._candidates: dict[int, JsonObject] = {}
        self._parts: dict[int, list[JsonObject]] = {}

    def add_events(self, events: Iterable[JsonObject]) -> None:
        for chunk in events:
            # A later `usageMetadata` replaces the earlier one. Merging their fields would count some tokens twice.
            if "promptTokenCount" not in get_object(chunk.get("usageMetadata")) and "usageMetadata" in self._metadata:
                chunk.pop("usageMetadata", None)
            self._metadata |= chunk
            for position, candidate in enumerate(get_objects(chunk.get("candidates"))):
                index = candidate["index"] if type(candidate.get("index")) is int else position
                parts = get_objects(get_object(candidate.get("content")).get("parts"))
                self._candidates.setdefault(index, {}).update(item for item in candidate.items() if item[1])
                self._parts.setdefault(index, []).extend(parts)
                self.started = self.started or any(not part.get("thought") for part in parts)

    def build_reply(self, received_done: bool) -> Reply:
        metadata, choices, has_hosted_tools = self._metadata, [], False
        for index, candidate in sorted(self._candidates.items()):
            builder = _convert_parts(self._parts[index])
            reason = get_enum_name(candidate.get("finishReason"), _FINISH_REASONS)
            choices.append(builder.build(_FINISH_REASON_ALIASES.get(reason, reason)))
            is_grounded = "groundingMetadata" in candidate or "urlContextMetadata" in candidate
            has_hosted_tools = has_hosted_tools or builder.has_hosted_tools or is_grounded
        if not choices and get_object(metadata.get("promptFeedback")).get("blockReason"):
            choices.append(Choice(finish_reason="content_filter"))
        error = metadata.get("error")
        return Reply(
            tuple(choices),
            _parse_usage(get_object(metadata.get("usageMetadata"))),
            id=get_string(metadata.get("responseId")) or None,
            model=get_string(metadata.get("modelVersion")).removeprefix("models/") or None,
            error=get_error_code(error) if error else None,
            finished=bool(choices) and all(choice.finish_reason for choice in choices),
            hosted_tools=has_hosted_tools,
        )


def extract_query_keys(url: str) -> tuple[str, ...]:
    """Return the credentials in the query of `url`."""
    query = parse_qs(url.partition("?")[2])
    return extract_api_keys(*query.get("key", ()), *query.get("access_token", ()))


def _merge_chunks(chunks: list[JsonObject]) -> Reply:
    accumulator = GenerateContentAccumulator()
    accumulator.add_events(chunks)
    return accumulator.build_reply(received_done=False)


def _select_schema(json_schema: Any, openapi_schema: Any) -> bytes | None:
    return encode_schema(json_schema or (convert_schema(openapi_schema) if openapi_schema else None))


def _add_parts(parts: Any, builder: PromptBuilder) -> None:
    for part in get_objects(parts):
        if part.get("thought"):
            continue
        if "text" in part:
            builder.texts.append(get_string(part["text"]))
        elif call := get_object(get_field(part, "functionCall")):
            builder.add_tool_call(call.get("name"), call.get("args"), call.get("id"))
        elif result := get_object(get_field(part, "functionResponse")):
            response = result.get("response")
            is_error = bool(get_object(response).get("error"))  # The API reserves this key for a failure's details.
            builder.add_tool_result([_encode_function_result(response)], result.get("id"), is_error, result.get("name"))
            builder.is_partial = builder.is_partial or bool(result.get("parts"))
        elif (document := _decode_text_blob(get_field(part, "inlineData"))) is not None:
            builder.add_source([document])
        elif part.keys() - {"thoughtSignature", "thought_signature", "thought"}:
            builder.is_partial = True


def _encode_function_result(response: Any) -> str:
    """The API requires an object, so SDKs wrap a function's text in an object with one field."""
    if isinstance(response, dict) and response.keys() in ({"result"}, {"output"}, {"return_value"}):
        (response,) = response.values()
    return encode_arguments(response)


def _decode_text_blob(blob: Any) -> str | None:
    mime_type = get_string(get_field(blob, "mimeType"))
    if mime_type.startswith("text/") or mime_type == "application/json":
        with suppress(ValueError):
            return base64.urlsafe_b64decode(get_string(blob.get("data")) + "==").decode()
    return None


def _convert_parts(parts: list[JsonObject]) -> ChoiceBuilder:
    builder, thoughts = ChoiceBuilder(), []
    calls: list[JsonObject] = []
    for part in parts:
        if part.get("thought"):
            thoughts.append(get_string(part.get("text")))
        elif "text" in part:
            builder.texts.append(get_string(part["text"]))
        elif call := get_object(part.get("functionCall")):
            if call.get("name"):
                calls.append({**call, "args": dict(get_object(call.get("args")))})
            for fragment in get_objects(call.get("partialArgs")) if calls else ():
                _add_argument_fragment(calls[-1]["args"], fragment)
        elif step := next((get_object(part[name]) for name in _HOSTED_PART_FIELDS if name in part), None):
            builder.add_hosted_step(step.get("code") or step.get("output") or step.get("args"))
        elif "inlineData" in part or "fileData" in part:
            builder.has_other_output = True
    builder.other_texts.append("".join(thoughts))
    for call in calls:
        builder.add_tool_call(call["name"], call["args"], call.get("id"))
    return builder


def _add_argument_fragment(arguments: JsonObject, fragment: JsonObject) -> None:
    """Set the value at the fragment's `jsonPath`. A string can arrive in several fragments."""
    segments = _JSON_PATH_SEGMENT.findall(get_string(fragment.get("jsonPath")))
    value = next((fragment[name] for name in ("stringValue", "numberValue", "boolValue") if name in fragment), None)
    container: Any = arguments
    with suppress(LookupError, TypeError, AttributeError, ValueError):  # The path contradicts an earlier one.
        keys = [int(index) if index else name or quoted_name for name, index, quoted_name in segments]
        for key, next_key in zip(keys, [*keys[1:], None], strict=False):
            default: Any = None if next_key is None else [] if isinstance(next_key, int) else {}
            if isinstance(key, str):
                container.setdefault(key, default)
            elif key == len(container):
                container.append(default)
            if next_key is not None:
                container = container[key]
            elif not isinstance(container[key], str):
                container[key] = value
            elif isinstance(value, str):
                container[key] += value


def _parse_usage(usage: JsonObject) -> Usage:
    def count_modality(field: str, modality: str) -> int:
        details = [
            row for row in get_objects(usage.get(field)) if get_enum_name(row.get("modality"), _MODALITIES) == modality
        ]
        return sum_token_counts(*(row.get("tokenCount") for row in details)) or 0

    input_count = sum_token_counts(usage.get("promptTokenCount"), usage.get("toolUsePromptTokenCount"))
    output_count = sum_token_counts(usage.get("candidatesTokenCount"), usage.get("thoughtsTokenCount"))
    uncached_audio = count_modality("promptTokensDetails", "audio") - count_modality("cacheTokensDetails", "audio")
    return Usage(
        input=input_count,
        output=0 if output_count is None and input_count is not None else output_count,  # A zero field is omitted.
        cached=parse_token_count(usage.get("cachedContentTokenCount")),
        reasoning=parse_token_count(usage.get("thoughtsTokenCount")),
        input_audio=max(uncached_audio, 0) or None,
        output_audio=count_modality("candidatesTokensDetails", "audio") or None,
        output_image=count_modality("candidatesTokensDetails", "image") or None,
        service_tier=_SERVICE_TIERS.get(get_string(usage.get("trafficType") or usage.get("serviceTier")).lower()),
    )

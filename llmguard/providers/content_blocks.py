"""The logic shared by the APIs whose messages are lists of content blocks: Anthropic's, Gemini's and Bedrock's."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from llmguard.providers.base import (
    UNREADABLE_REPLY,
    ReplayBody,
    ResponseParser,
    ToolChoice,
    WireFormat,
    WireRequest,
    build_retry_texts,
    compute_fingerprint,
    decode_json,
    extract_api_keys,
)
from llmguard.providers.message_request import is_output_tool
from llmguard.providers.openai_common import build_choice, encode_arguments, join_texts
from llmguard.records import CheckResult, Choice, Message, Prompt, Reply, ToolCall

JsonObject = dict[str, Any]

object_decoder = msgspec.json.Decoder(JsonObject)
_PAUSE_REASONS = ("pause_turn", "compaction", "server_timeout", "continuation")
_AWS_ACCESS_KEY_ID = re.compile(r"^AWS4-\S+ Credential=(\w+)/")


def get_object(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


def get_objects(value: Any) -> list[JsonObject]:
    """Return the objects in the array `value`. A single object stands for an array of one."""
    if isinstance(value, list):
        return [item for item in value if isinstance(item, dict)]
    return [value] if isinstance(value, dict) else []


def get_string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def encode_schema(schema: Any) -> bytes | None:
    return msgspec.json.encode(schema) if isinstance(schema, dict) else None


def extract_credentials(wire_format: WireFormat, headers: Mapping[str, str]) -> tuple[str, ...]:
    """Return the API keys, tokens and AWS access key id in the `credential_headers` of `wire_format`."""
    values = filter(None, map(headers.get, wire_format.credential_headers))
    return extract_api_keys(*(match[1] if (match := _AWS_ACCESS_KEY_ID.match(value)) else value for value in values))


class PromptBuilder:
    """Collects the content blocks of each message of a request."""

    def __init__(self) -> None:
        self.is_partial = False
        self.texts: list[str] = []
        self._tool_calls: list[ToolCall] = []
        self._messages: list[Message] = []

    def add_tool_call(self, name: Any, arguments: Any, call_id: Any) -> None:
        call = _build_tool_call(name, arguments, call_id)
        self._tool_calls.append(call)
        self.texts.append(call.arguments)

    def add_source(self, texts: Sequence[str]) -> None:
        """Add a document as a `tool` message, which is a source however its text is worded."""
        if text := "\n".join(filter(None, texts)):
            self._messages.append(Message("tool", text))

    def add_tool_result(self, texts: Sequence[str], call_id: Any, is_error: bool, name: Any = None) -> None:
        """Add a tool's result, even an empty one. `is_error` is the provider's flag."""
        text, call_id, name = "\n".join(filter(None, texts)), get_string(call_id) or None, get_string(name) or None
        self._messages.append(Message("tool", text, tool_call_id=call_id, is_error=is_error, tool_name=name))

    def end_message(self, role: str) -> None:
        text = "\n".join(filter(None, self.texts))
        if text or self._tool_calls:
            self._messages.append(Message(role, text, tuple(self._tool_calls)))
        self.texts, self._tool_calls = [], []

    def build(self) -> Prompt:
        return Prompt(tuple(self._messages), self.is_partial)


class ChoiceBuilder:
    """Collects the content blocks of a reply."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.other_texts: list[str] = []
        self.has_other_output = False
        self.has_hosted_tools = False
        self._tool_calls: list[ToolCall] = []
        self._final_text_index = 0

    def add_tool_call(self, name: Any, arguments: Any, call_id: Any) -> None:
        self._tool_calls.append(_build_tool_call(name, arguments, call_id))

    def add_hosted_step(self, content: Any = None) -> None:
        """Add a call or a result of a tool that the provider ran. `content` is subject to the safety checks."""
        self.has_other_output = self.has_hosted_tools = True
        self.other_texts.append(encode_arguments(content))
        self._final_text_index = len(self.texts)

    def build(self, stop_reason: str) -> Choice:
        """Return the choice. After a pause it has no `answer`, which the response to the next request completes."""
        choice = build_choice(
            "".join(self.texts),
            stop_reason,
            tool_calls=tuple(self._tool_calls),
            other_output=self.has_other_output,
            other_text=join_texts(self.other_texts),
        )
        # Structured output constrains only the text after the last hosted tool, and the rest is commentary.
        if self._final_text_index and (text := "".join(self.texts[self._final_text_index :])).startswith(("{", "[")):
            choice = msgspec.structs.replace(choice, answer=text)
        if stop_reason in _PAUSE_REASONS:
            choice = msgspec.structs.replace(choice, answer="", other_output=True)
        if choice.tool_calls and choice.finish_reason == "stop":
            choice = msgspec.structs.replace(choice, finish_reason="tool_calls")
        return choice


class BlockRequest(ABC):
    """A `WireRequest` whose parts are each converted on first access."""

    background = False
    previous_response_id = None

    def __init__(self, wire_format: WireFormat, url: str, body: bytes, secrets: tuple[str, ...]) -> None:
        self.wire_format, self.url, self.body, self.secrets = wire_format, url, body, secrets
        parameters = decode_json(object_decoder, body)
        self.readable = parameters is not None
        self.parameters = parameters or {}

    @property
    @abstractmethod
    def model(self) -> str | None: ...

    @property
    @abstractmethod
    def stream(self) -> bool: ...

    @property
    @abstractmethod
    def has_hosted_tools(self) -> bool:
        """Whether the provider runs tools for this request."""

    @property
    @abstractmethod
    def temperature(self) -> float | None: ...

    @property
    @abstractmethod
    def max_output_tokens(self) -> int | None: ...

    @abstractmethod
    def _parse_schema(self) -> bytes | None: ...

    @abstractmethod
    def _parse_tools(self) -> dict[str, bytes | None]: ...

    @abstractmethod
    def _parse_tool_choice(self) -> ToolChoice: ...

    @abstractmethod
    def _add_messages(self, builder: PromptBuilder) -> None: ...

    @property
    def has_stored_prompt(self) -> bool:
        """Whether the request refers to instructions, messages or tools that the provider stores."""
        return False

    @property
    def has_hidden_tools(self) -> bool:
        return self.has_stored_prompt or not self.readable

    @property
    def expects_json(self) -> bool:
        return self.schema is not None

    @cached_property
    def schema(self) -> bytes | None:
        return self._parse_schema()

    @cached_property
    def tools(self) -> dict[str, bytes | None]:
        return self._parse_tools()

    @property
    def tool_definitions(self) -> str:
        return encode_arguments(self.parameters.get("tools") or self.parameters.get("toolConfig"))

    @cached_property
    def tool_choice(self) -> ToolChoice:
        tool_choice = self._parse_tool_choice()
        # A hosted tool can satisfy the constraint, and the answer can follow it in the same response.
        if tool_choice.is_required and self.has_hosted_tools:
            names = tool_choice.allowed_names
            return tool_choice if names and all(name in self.tools for name in names) else ToolChoice()
        return tool_choice

    @cached_property
    def prompt(self) -> Prompt:
        builder = PromptBuilder()
        builder.is_partial = self.has_hosted_tools or self.has_stored_prompt or not self.readable
        self._add_messages(builder)
        return builder.build()

    @property
    def system(self) -> str:
        return self.prompt.system

    @property
    def has_tool_results(self) -> bool:
        return any(message.role == "tool" for message in self.prompt.messages)

    @property
    def fingerprint(self) -> str | None:
        tools = b"".join(name.encode() + (schema or b"") for name, schema in self.tools.items())
        return compute_fingerprint((self.system.encode(), tools, self.schema))

    @cached_property
    def searchable_text(self) -> str:
        # A document can be Base64 in the body.
        sources = (message.text for message in self.prompt.messages if message.role == "tool")
        return "\n".join([self.body.decode(errors="replace"), *sources])

    def is_output_tool(self, name: str) -> bool:
        return is_output_tool(name, self.tools, self.tool_choice)


class BlockFormat(ABC):
    """The methods of `WireFormat` that are the same for these APIs."""

    name: str
    provider_name: str
    credential_headers: tuple[str, ...]
    request_type: type[BlockRequest]
    conversation_key = "messages"

    @abstractmethod
    def match_request(self, path: str) -> bool: ...

    @abstractmethod
    def create_stream_parser(self) -> ResponseParser: ...

    @abstractmethod
    def encode_error(self, code: str, message: str, details: Mapping[str, Any], *, as_event: bool = False) -> bytes: ...

    @abstractmethod
    def _convert_response(self, response: JsonObject) -> Reply: ...

    @abstractmethod
    def _build_message(self, role: str, text: str) -> JsonObject: ...

    def parse_request(
        self, url: str, headers: Mapping[str, str], body: bytes, secrets: tuple[str, ...] = ()
    ) -> WireRequest:
        return self.request_type(self, url, body, secrets + extract_credentials(self, headers))

    def parse_response(self, body: bytes) -> Reply:
        if (response := decode_json(object_decoder, body)) is not None:
            return self._convert_response(response)
        parser = self.create_stream_parser()  # The replay of a streamed request is streamed too.
        parser.feed(body)
        reply = parser.build_reply()
        return reply if reply.finished or reply.error else UNREADABLE_REPLY

    def parse_error_response(self, status: int, body: bytes) -> Reply | None:
        return None

    def build_retry_body(self, body: bytes, choice: Choice, failures: Sequence[CheckResult]) -> dict[str, Any]:
        parameters: JsonObject = json.loads(body)
        new_messages = map(self._build_message, ("assistant", "user"), build_retry_texts(choice, failures))
        messages = [*get_objects(parameters.get(self.conversation_key)), *new_messages]
        return parameters | {self.conversation_key: messages}

    def build_replay_body(self, body: bytes) -> ReplayBody | None:
        """Return `body` unchanged, because an AWS signature covers it."""
        request = self.request_type(self, "", body, ())
        if request.has_hosted_tools or not request.readable:
            return None
        return ReplayBody(body, request.max_output_tokens)


def _build_tool_call(name: Any, arguments: Any, call_id: Any) -> ToolCall:
    return ToolCall(get_string(name), encode_arguments(arguments) or "{}", id=get_string(call_id) or None)

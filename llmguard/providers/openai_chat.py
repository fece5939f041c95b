"""The wire format of OpenAI's Chat Completions API, including the deviations of compatible servers."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from llmguard.providers.base import UNREADABLE_REPLY, ResponseParser, WireRequest, decode_json
from llmguard.providers.openai_common import (
    OpenAIFormat,
    build_choice,
    encode_arguments,
    get_error_code,
    get_identifier,
    get_reasoning_text,
    get_refusal,
    get_text,
    join_texts,
)
from llmguard.providers.openai_items import ABSENT, InputItem
from llmguard.providers.openai_request import OpenAIRequest, OutputFormat, RequestBody
from llmguard.providers.openai_usage import WireUsage, parse_usage
from llmguard.providers.sse import EventStreamParser, StreamAccumulator
from llmguard.records import Choice, Reply, ToolCall

# The events with the finish reason and the usage lie within this many bytes before `[DONE]`.
_STREAM_TAIL_BYTES = 1500
# The provider stopped generating because of a failure of its own. The others are DeepSeek's and Zhipu's.
_ERROR_FINISH_REASONS = ("error", "insufficient_system_resource", "network_error")


class ChatFormat(OpenAIFormat):
    name = "chat"
    path_suffix = "/chat/completions"
    conversation_key = "messages"

    def parse_request(
        self, url: str, headers: Mapping[str, str], body: bytes, secrets: tuple[str, ...] = ()
    ) -> WireRequest:
        return ChatRequest(body, secrets + self._get_api_keys(headers))

    def parse_response(self, body: bytes) -> Reply:
        completion = decode_json(_completion_decoder, body)
        return UNREADABLE_REPLY if completion is None else _convert_completion(completion)

    def create_stream_parser(self) -> ResponseParser:
        return EventStreamParser(ChatStreamAccumulator())


OPENAI_CHAT = ChatFormat()


class _ChatRequestBody(RequestBody):
    messages: list[InputItem] | None = None
    response_format: OutputFormat | None = None
    functions: Raw = ABSENT
    function_call: Raw = ABSENT
    web_search_options: Any = None
    data_sources: Any = None  # Azure
    search_parameters: Any = None  # xAI
    enable_search: Any = None  # Alibaba
    documents: Any = None  # Groq, Cohere and vLLM


_request_decoder = msgspec.json.Decoder(_ChatRequestBody)


class ChatRequest(OpenAIRequest):
    wire_format = OPENAI_CHAT

    def __init__(self, body: bytes, secrets: tuple[str, ...] = ()) -> None:
        parameters = decode_json(_request_decoder, body)
        super().__init__(body, secrets, parameters)
        if parameters is not None:
            self._items = parameters.messages or ()
            self._output_format = parameters.response_format
            self._legacy_functions = parameters.functions
            self._legacy_function_choice = parameters.function_call
            self._has_hosted_retrieval = parameters.web_search_options is not None or bool(
                parameters.data_sources
                or parameters.search_parameters
                or parameters.enable_search
                or parameters.documents
            )


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None
    input: Any = None


class _ToolCallDelta(Struct, gc=False):
    index: int | None = None
    id: Any = None
    function: _Function | None = None
    custom: _Function | None = None


class _Delta(Struct, gc=False):
    """A stream's `delta`, or the `message` of a non-streamed completion."""

    content: Any = None
    refusal: Any = None
    tool_calls: list[_ToolCallDelta] | None = None
    function_call: _Function | None = None
    audio: Any = None
    images: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    reasoning_details: Any = None
    executed_tools: Any = None
    annotations: Any = None


class _WireChoice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _GroqExtension(Struct, gc=False):
    usage: WireUsage | None = None
    error: Any = None


class _Completion(Struct, gc=False):
    """A non-streamed completion, or one chunk of a stream."""

    id: Any = None
    model: Any = None
    choices: list[_WireChoice] | None = None
    usage: WireUsage | None = None
    x_groq: _GroqExtension | None = None
    error: Any = None
    service_tier: Any = None
    citations: Any = None
    search_results: Any = None


class _PartialToolCall(Struct):
    index: int | None
    id: Any
    name: str = ""
    argument_fragments: list[str] = []
    custom: bool = False
    legacy: bool = False


class _PartialChoice(Struct):
    text_fragments: list[str] = []
    refusal: str = ""
    tool_calls: list[_PartialToolCall] = []
    finish_reason: str | None = None
    other_output: bool = False
    reasoning_fragments: list[str] = []
    transcript_fragments: list[str] = []
    hosted_tool_arguments: list[str] = []


def _define_strict_struct(base: type[Struct], *allowed_fields: Any) -> Any:
    """Define a struct with `allowed_fields` that ignores repeated metadata, and requires other fields to be null."""
    excluded_names = {"id", "model", "service_tier", *(field[0] for field in allowed_fields)}
    null_fields = [(name, None, None) for name in base.__struct_fields__ if name not in excluded_names]
    return msgspec.defstruct("TextOnly", [*allowed_fields, *null_fields], gc=False)


_TextDelta = _define_strict_struct(_Delta, ("content", str))
_TextChoice = _define_strict_struct(_WireChoice, ("delta", _TextDelta), ("index", Literal[0], 0))
_TextChunk = _define_strict_struct(_Completion, ("choices", tuple[_TextChoice]))  # type: ignore[valid-type]
_text_chunk_decoder = msgspec.json.Decoder(_TextChunk)
_completion_decoder = msgspec.json.Decoder(_Completion)
_EMPTY_DELTA, _EMPTY_GROQ_EXTENSION = _Delta(), _GroqExtension()


def _convert_completion(completion: _Completion) -> Reply:
    choices, has_hosted_tools = [], bool(completion.citations or completion.search_results)
    for choice in completion.choices or ():
        message = choice.message or _EMPTY_DELTA
        if choice.finish_reason in _ERROR_FINISH_REASONS:
            completion.error = completion.error or choice.error or True
        if _has_non_text_fields(message):
            for index, tool_call in enumerate(message.tool_calls or ()):
                tool_call.index = index  # Each entry is a complete call, so none may be merged with another.
            partial_choice = _PartialChoice([get_text(message.content)], finish_reason=choice.finish_reason)
            _add_non_text_fields(partial_choice, message)
            choices.append(_finalize_choice(partial_choice))
        else:
            choices.append(build_choice(get_text(message.content), choice.finish_reason))
        has_hosted_tools = has_hosted_tools or bool(message.executed_tools or message.annotations)
    return _build_reply(completion, choices, True, has_hosted_tools)


class ChatStreamAccumulator(StreamAccumulator[_Completion]):
    decoder = _completion_decoder

    def __init__(self) -> None:
        self._choices: dict[int, _PartialChoice] = {}
        self._metadata = _Completion()
        self._has_hosted_tools = False

    def consume_raw_events(self, raw_events: bytes) -> bytes:
        """Decode the events in one call if all of them, apart from the stream's tail, only add text to choice 0."""
        if not (self.started and self._metadata.model and 0 in self._choices):
            return raw_events
        end = raw_events.rfind(b"\n\n", 0, -_STREAM_TAIL_BYTES) if raw_events.endswith(b"[DONE]") else len(raw_events)
        if end <= 0:
            return raw_events
        try:
            chunks = _text_chunk_decoder.decode_lines(raw_events[:end].replace(b"\ndata:", b"\n     "))
        except (ValueError, RecursionError):
            return raw_events
        self._choices[0].text_fragments.append("".join([chunk.choices[0].delta.content for chunk in chunks]))
        return raw_events[end:]

    def add_events(self, events: Iterable[_Completion]) -> None:
        metadata, choices = self._metadata, self._choices
        for chunk in events:
            if not metadata.model:
                metadata.id, metadata.model = chunk.id, chunk.model
            metadata.service_tier = chunk.service_tier or metadata.service_tier
            if chunk.citations or chunk.search_results:
                self._has_hosted_tools = True
            if chunk.usage or chunk.error or chunk.x_groq:
                groq = chunk.x_groq or _EMPTY_GROQ_EXTENSION
                metadata.usage = chunk.usage or groq.usage or metadata.usage
                metadata.error = chunk.error or groq.error or metadata.error
            for wire_choice in chunk.choices or ():
                index = wire_choice.index or 0
                choice = choices.get(index) or choices.setdefault(index, _PartialChoice())
                if wire_choice.finish_reason:
                    choice.finish_reason = wire_choice.finish_reason
                    if wire_choice.finish_reason in _ERROR_FINISH_REASONS:
                        metadata.error = metadata.error or wire_choice.error or True
                delta = wire_choice.delta or _EMPTY_DELTA
                if content := delta.content:
                    choice.text_fragments.append(content if type(content) is str else get_text(content))
                    self.started = True
                if _has_non_text_fields(delta):
                    _add_non_text_fields(choice, delta)
                    self.started = self.started or bool(choice.tool_calls or choice.refusal or choice.other_output)
                if delta.executed_tools or delta.annotations:
                    self._has_hosted_tools = True

    def build_reply(self, received_done: bool) -> Reply:
        choices = [_finalize_choice(self._choices[index]) for index in sorted(self._choices)]
        is_finished = received_done or (bool(choices) and all(choice.finish_reason for choice in choices))
        return _build_reply(self._metadata, choices, is_finished, self._has_hosted_tools)


def _build_reply(metadata: _Completion, choices: list[Choice], is_finished: bool, has_hosted_tools: bool) -> Reply:
    return Reply(
        tuple(choices),
        parse_usage(metadata.usage, metadata.service_tier),
        id=get_text(metadata.id) or None,
        model=get_text(metadata.model) or None,
        error=get_error_code(metadata.error) if metadata.error else None,
        finished=is_finished,
        hosted_tools=has_hosted_tools,
    )


def _finalize_choice(choice: _PartialChoice) -> Choice:
    tool_calls = [
        ToolCall(call.name, "".join(call.argument_fragments), call.custom, call.legacy, get_identifier(call.id))
        for call in choice.tool_calls
    ]
    other_texts = ["".join(choice.reasoning_fragments), "".join(choice.transcript_fragments)]
    return build_choice(
        "".join(choice.text_fragments),
        choice.finish_reason,
        refusal=choice.refusal or None,
        tool_calls=tuple(tool_calls),
        other_output=choice.other_output,
        other_text=join_texts(other_texts + choice.hosted_tool_arguments),
    )


def _has_non_text_fields(delta: _Delta) -> bool:
    return type(delta.content) is list or bool(
        delta.tool_calls
        or delta.function_call
        or delta.refusal
        or delta.audio
        or delta.images
        or delta.reasoning
        or delta.reasoning_content
        or delta.reasoning_details
        or delta.executed_tools
    )


def _add_non_text_fields(choice: _PartialChoice, delta: _Delta) -> None:
    choice.refusal += get_text(delta.refusal)
    # A server that sends several reasoning fields repeats the same text in each.
    if reasoning := delta.reasoning_content or delta.reasoning or delta.reasoning_details:
        choice.reasoning_fragments.append(get_reasoning_text(reasoning))
    if isinstance(delta.content, list):
        choice.reasoning_fragments.append(get_reasoning_text(delta.content))
        choice.refusal += get_refusal(delta.content)
    if isinstance(delta.audio, dict):
        choice.transcript_fragments.append(get_text(delta.audio.get("transcript")))
    if isinstance(delta.executed_tools, list):
        tools = (tool for tool in delta.executed_tools if isinstance(tool, dict))
        choice.hosted_tool_arguments += [encode_arguments(tool.get("arguments")) for tool in tools]
    # One provider sends `audio` and `function_call` objects in which every value is empty.
    has_audio = isinstance(delta.audio, dict) and any(delta.audio.values())
    choice.other_output = choice.other_output or has_audio or bool(delta.images)
    for tool_call in delta.tool_calls or ():
        _add_tool_call_delta(choice.tool_calls, tool_call)
    function = delta.function_call
    if not delta.tool_calls and function and (function.name or function.arguments):
        _add_tool_call_delta(choice.tool_calls, _ToolCallDelta(function=function))
        choice.tool_calls[-1].legacy = True


def _add_tool_call_delta(calls: list[_PartialToolCall], delta: _ToolCallDelta) -> None:
    function = delta.function or delta.custom or _Function()
    call = _find_continued_call(calls, delta, function)
    if call is None:
        call = _PartialToolCall(delta.index, delta.id, custom=delta.custom is not None)
        calls.append(call)
    if function.name and function.name != call.name:
        call.name += function.name
    fragment = encode_arguments(function.input if function.arguments is None else function.arguments)
    if fragment:
        call.argument_fragments.append(fragment)


def _find_continued_call(
    calls: list[_PartialToolCall], delta: _ToolCallDelta, function: _Function
) -> _PartialToolCall | None:
    """Return the call that `delta` continues, or None if it starts a new call.

    Some providers omit `index` or always send 0, so ids and function names are compared too.
    """
    candidates = (call for call in reversed(calls) if delta.index is None or call.index == delta.index)
    call = next((call for call in candidates if not delta.id or not call.id or call.id == delta.id), None)
    if call is not None and function.name and _is_complete_object("".join(call.argument_fragments)):
        only_repeats_name = delta.id and function.name == call.name and not function.arguments
        return call if only_repeats_name else None
    return call


def _is_complete_object(arguments: str) -> bool:
    if not arguments.rstrip().endswith("}"):
        return False
    try:
        msgspec.json.decode(arguments, type=Raw)
    except (ValueError, RecursionError):
        return False
    return True

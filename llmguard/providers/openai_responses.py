"""The wire format of OpenAI's Responses API."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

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
from llmguard.providers.openai_items import (
    ABSENT,
    BUILT_IN_CALL_ITEM_TYPES,
    METADATA_ITEM_TYPES,
    TOOL_CALL_ITEM_TYPES,
    InputItem,
)
from llmguard.providers.openai_request import OpenAIRequest, OutputFormat, RequestBody, parse_tool_schemas
from llmguard.providers.openai_usage import WireUsage, parse_usage
from llmguard.providers.reasoning import strip_reasoning
from llmguard.providers.sse import EventStreamParser, StreamAccumulator
from llmguard.records import Choice, Reply, ToolCall

_TERMINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")
_NON_TEXT_DELTA_EVENT_TYPES = ("response.refusal.delta", "response.function_call_arguments.delta")
_MODEL_ITEM_TYPES = ("message", *TOOL_CALL_ITEM_TYPES)
# Steps that only gather input for an answer. Any other hosted call, such as an image generation, is output by itself.
_PREPARATORY_CALL_ITEM_TYPES = ("web_search_call", "file_search_call", *METADATA_ITEM_TYPES)


class ResponsesFormat(OpenAIFormat):
    name = "responses"
    path_suffix = "/responses"
    conversation_key = "input"
    replay_overrides = MappingProxyType({"store": False})  # This API stores responses by default.

    def parse_request(
        self, url: str, headers: Mapping[str, str], body: bytes, secrets: tuple[str, ...] = ()
    ) -> WireRequest:
        return ResponsesRequest(body, secrets + self._get_api_keys(headers))

    def parse_response(self, body: bytes) -> Reply:
        response = decode_json(_response_decoder, body)
        if response is None:
            return UNREADABLE_REPLY
        return ResponsesStreamAccumulator(response).build_reply(received_done=True)

    def create_stream_parser(self) -> ResponseParser:
        return EventStreamParser(ResponsesStreamAccumulator(_Response()))


OPENAI_RESPONSES = ResponsesFormat()


class _TextOptions(Struct):
    format: OutputFormat | None = None


class _ResponsesRequestBody(RequestBody):
    input: list[InputItem] | str | None = None
    instructions: Raw = ABSENT
    text: _TextOptions | None = None
    background: bool | None = None


_request_decoder = msgspec.json.Decoder(_ResponsesRequestBody)


class ResponsesRequest(OpenAIRequest):
    wire_format = OPENAI_RESPONSES

    def __init__(self, body: bytes, secrets: tuple[str, ...] = ()) -> None:
        parameters = decode_json(_request_decoder, body)
        super().__init__(body, secrets, parameters)
        if parameters is None:
            return
        if isinstance(parameters.input, str):
            self._input_text = parameters.input
        else:
            self._items = parameters.input or ()
        self.background = bool(parameters.background)
        self._instructions = parameters.instructions
        self._output_format = parameters.text.format if parameters.text else None


class _OutputItem(Struct, gc=False):
    type: str | None = None
    content: Any = None
    name: str | None = None
    arguments: Any = None
    input: Any = None
    call_id: Any = None
    phase: Any = None
    execution: Any = None
    tools: Raw = ABSENT
    summary: Any = None
    # The model-written input of built-in tools, besides `arguments` and `input`.
    action: Any = None
    actions: Any = None
    operation: Any = None
    code: Any = None
    queries: Any = None
    revised_prompt: Any = None
    # The results of hosted tools.
    output: Any = None
    outputs: Any = None
    error: Any = None


class _IncompleteDetails(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    id: Any = None
    model: Any = None
    status: str | None = None
    output: list[_OutputItem] | None = None
    usage: WireUsage | None = None
    service_tier: Any = None
    incomplete_details: _IncompleteDetails | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str | None = None
    delta: Any = None
    item: _OutputItem | None = None
    response: _Response | None = None
    error: Any = None
    code: Any = None


_response_decoder = msgspec.json.Decoder(_Response)


class ResponsesStreamAccumulator(StreamAccumulator[_Event]):
    """Uses the complete response in the terminal event, and falls back to the deltas if that has no output."""

    decoder = msgspec.json.Decoder(_Event)

    def __init__(self, response: _Response) -> None:
        self._response = response
        self._text_fragments: list[str] = []
        self._other_fragments: list[str] = []  # The other deltas of the item that is not yet done.
        self._items: list[_OutputItem] = []
        self._error: Any = None
        self._is_finished = False

    def add_events(self, events: Iterable[_Event]) -> None:
        for event in events:
            if event.type == "response.output_text.delta":
                self._text_fragments.append(get_text(event.delta))
                self.started = self.started or bool(event.delta)
            elif event.response is not None:
                self._response = event.response
                self._is_finished = event.type in _TERMINAL_EVENT_TYPES
                self._error = self._error or event.type == "response.failed"
            elif event.type == "response.output_item.done" and event.item is not None:
                self._items.append(event.item)
                self._other_fragments.clear()
            elif event.type == "error" or event.error:
                self._error = event.error or {"code": event.code}
            elif event.delta and event.type != "response.audio.delta":
                self._other_fragments.append(get_text(event.delta))
                self.started = self.started or event.type in _NON_TEXT_DELTA_EVENT_TYPES

    def build_reply(self, received_done: bool) -> Reply:
        response = self._response
        items = response.output or self._items
        is_pending = response.status in ("queued", "in_progress")
        is_finished = received_done or self._is_finished
        choice = _convert_items(items, _get_finish_reason(response, items) if is_finished and not is_pending else None)
        if not response.output:
            choice = self._add_deltas(choice)
        error = response.error or self._error or response.status in ("failed", "cancelled")
        return Reply(
            (choice,),
            parse_usage(response.usage, response.service_tier),
            id=get_text(response.id) or None,
            model=get_text(response.model) or None,
            error=get_error_code(error) if error else None,
            finished=is_finished,
            pending=is_pending,
            hosted_tools=any(_is_hosted_step(item, items) for item in items),
        )

    def _add_deltas(self, choice: Choice) -> Choice:
        """Add the text that was streamed but is in no completed item."""
        text = "".join(self._text_fragments)
        if text and text != choice.text:
            answer = choice.answer + text.removeprefix(choice.text) if text.startswith(choice.text) else text
            choice = replace(choice, text=text, answer=strip_reasoning(answer))
        return replace(choice, other_text=join_texts([choice.other_text, "".join(self._other_fragments)]))


def _convert_items(items: list[_OutputItem], finish_reason: str | None) -> Choice:
    messages = [item for item in items if item.type == "message"]
    other_items = [item for item in items if item.type not in _MODEL_ITEM_TYPES]
    is_awaiting_application = any(_is_awaiting_application(item, items) for item in other_items)
    choice = build_choice(
        "".join([get_text(message.content) for message in messages]),
        finish_reason,
        refusal="".join([get_refusal(message.content) for message in messages]) or None,
        tool_calls=tuple([_convert_tool_call(item) for item in items if item.type in TOOL_CALL_ITEM_TYPES]),
        other_output=is_awaiting_application or any(map(_is_action, other_items)),
        other_text=join_texts(map(_get_other_text, other_items)),
        loaded_tools=tuple(parse_tool_schemas(item.tools for item in other_items).items()),
    )
    # As in the SDK's `.parse()`, any other phase is commentary. So is the preamble of a built-in tool call.
    answer_phases = ("final_answer",) if is_awaiting_application else ("final_answer", None)
    answers = [get_text(message.content) for message in messages if message.phase in answer_phases]
    if len(answers) == len(messages) or (choice.tool_calls and not answers):
        return choice
    return replace(choice, answer=strip_reasoning("".join(answers)))


def _is_awaiting_application(item: _OutputItem, items: list[_OutputItem]) -> bool:
    """Return whether `item` calls a built-in tool that the provider did not execute."""
    if item.type not in BUILT_IN_CALL_ITEM_TYPES or item.execution == "server":
        return False
    result_type = item.type.removesuffix("_call") + ("_output" if item.type == "tool_search_call" else "_call_output")
    return not any(other.type == result_type and other.call_id == item.call_id for other in items)


def _is_action(item: _OutputItem) -> bool:
    return (item.type or "").endswith("_call") and item.type not in _PREPARATORY_CALL_ITEM_TYPES


def _is_hosted_step(item: _OutputItem, items: list[_OutputItem]) -> bool:
    """Return whether the model may have seen content that the provider fetched for `item`."""
    if item.type in _MODEL_ITEM_TYPES or item.type in METADATA_ITEM_TYPES or item.type == "compaction":
        return False
    return not _is_awaiting_application(item, items)


def _get_other_text(item: _OutputItem) -> str:
    """Return the text in an item that is neither a message nor a function call."""
    values = [
        item.arguments,
        item.input,
        item.action,
        item.actions,
        item.operation,
        item.code,
        item.queries,
        item.error,
    ]
    for results in (item.output, item.outputs):
        values += filter(_is_text_result, results if isinstance(results, list) else [results])
    texts = [get_reasoning_text(item.summary), get_reasoning_text(item.content), get_text(item.revised_prompt)]
    return join_texts([*texts, *map(encode_arguments, values)])


def _is_text_result(result: Any) -> bool:
    return not isinstance(result, dict) or result.get("type") in (None, "logs", "input_text", "output_text")


def _convert_tool_call(item: _OutputItem) -> ToolCall:
    arguments = encode_arguments(item.arguments or item.input)
    return ToolCall(item.name or "", arguments, item.type == "custom_tool_call", id=get_identifier(item.call_id))


def _get_finish_reason(response: _Response, items: list[_OutputItem]) -> str:
    """Translate the response's status into a Chat Completions finish reason."""
    if response.status != "incomplete":
        return "tool_calls" if any(item.type in TOOL_CALL_ITEM_TYPES for item in items) else "stop"
    is_filtered = response.incomplete_details and response.incomplete_details.reason == "content_filter"
    return "content_filter" if is_filtered else "length"

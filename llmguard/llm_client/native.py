"""Creates the client for a provider, and converts Chat Completions requests to Anthropic's and Gemini's APIs."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any
from urllib.parse import quote

import httpx

from llmguard.llm_client.client import CompletionClient, build_chat_url
from llmguard.providers import ANTHROPIC_MESSAGES, GEMINI_GENERATE_CONTENT
from llmguard.providers.content_blocks import JsonObject, get_object, get_objects, get_string
from llmguard.settings.providers import ProviderName

ANTHROPIC_VERSION = "2023-06-01"
DEFAULT_MAX_TOKENS = 8192  # Anthropic requires a limit.

# Gemini 3 requires a signature on each function call. This value marks a call that it did not generate.
_NO_SIGNATURE = "skip_thought_signature_validator"
_VERSION_SUFFIX = re.compile(r"/v1\w*$")
_GEMINI_OPTIONS = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "n": "candidateCount",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
}


def create_client(
    provider: ProviderName,
    base_url: str,
    model: str,
    *,
    timeout_seconds: float,
    max_retries: int,
    api_key_variable: str,
) -> CompletionClient:
    """Return a client for `model` whose `send_request` takes a Chat Completions body, whatever the `provider`."""
    create = partial(
        CompletionClient, timeout_seconds=timeout_seconds, max_retries=max_retries, api_key_variable=api_key_variable
    )
    if provider == "anthropic":
        url, headers = _build_url(base_url, "/v1", "/messages"), [("anthropic-version", ANTHROPIC_VERSION)]
        return create(url, ANTHROPIC_MESSAGES, headers=headers, convert_request=convert_to_messages)
    if provider == "gemini":
        url = _build_url(base_url, "/v1beta", f"/models/{quote(model.removeprefix('models/'))}:generateContent")
        return create(url, GEMINI_GENERATE_CONTENT, convert_request=convert_to_generate_content)
    return create(build_chat_url(base_url))


def convert_to_messages(chat_request: JsonObject) -> JsonObject:
    """Return the request for Anthropic's API. Parameters that Chat Completions lacks, such as `thinking`, are kept."""
    parameters = _ChatParameters(chat_request)
    body = {
        "messages": list(map(_convert_anthropic_turn, _group_turns(parameters.messages))),
        "max_tokens": parameters.max_tokens or DEFAULT_MAX_TOKENS,
    }
    body |= {"system": parameters.system, "stop_sequences": parameters.stop_sequences}
    if parameters.schema:
        body["output_config"] = {"format": {"type": "json_schema", "schema": parameters.schema}}
    body["tools"] = [{**tool, "input_schema": schema or {"type": "object"}} for tool, schema in parameters.tools]
    if parameters.forced_tool:
        body["tool_choice"] = {"type": "tool", "name": parameters.forced_tool}
    elif parameters.tool_mode:
        body["tool_choice"] = {"type": parameters.tool_mode}
    return _merge_parameters(body, parameters.remaining)


def convert_to_generate_content(chat_request: JsonObject) -> JsonObject:
    """Return the request for Gemini's API. Parameters that Chat Completions lacks are kept."""
    parameters = _ChatParameters(chat_request)
    remaining = parameters.remaining
    del remaining["model"]
    config = {name: remaining.pop(chat_name) for chat_name, name in _GEMINI_OPTIONS.items() if chat_name in remaining}
    optional_config = {
        "maxOutputTokens": parameters.max_tokens,
        "stopSequences": parameters.stop_sequences,
        "responseMimeType": parameters.expects_json and "application/json",
        "responseJsonSchema": parameters.schema,
    }
    functions = [{**tool, "parametersJsonSchema": schema or {"type": "object"}} for tool, schema in parameters.tools]
    calling_config = {"mode": parameters.tool_mode.upper()}
    if parameters.forced_tool:
        calling_config = {"mode": "ANY", "allowedFunctionNames": [parameters.forced_tool]}
    body = {
        "contents": _convert_contents(parameters.messages),
        "systemInstruction": parameters.system and {"parts": [{"text": parameters.system}]},
        "generationConfig": config | _merge_parameters(optional_config, {}),
        "tools": functions and [{"functionDeclarations": functions}],
        "toolConfig": calling_config["mode"] and {"functionCallingConfig": calling_config},
    }
    return _merge_parameters(body, remaining)


def _group_turns(messages: list[JsonObject]) -> Iterator[list[JsonObject]]:
    """Yield each message alone, except that consecutive tool results form one turn."""
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        turn = list(group)
        yield from [turn] if is_result else ([message] for message in turn)


def _iter_function_calls(message: JsonObject) -> Iterator[tuple[str, str, JsonObject]]:
    """Yield each tool call's id, name and arguments. Both APIs require the arguments to be an object."""
    for call in message.get("tool_calls", ()):
        try:
            arguments = get_object(json.loads(call["function"]["arguments"]))
        except ValueError:
            arguments = {"input": call["function"]["arguments"]} if call["function"]["arguments"] else {}
        yield call["id"], call["function"]["name"], arguments


def _convert_anthropic_turn(turn: list[JsonObject]) -> JsonObject:
    message = turn[0]
    if message["role"] == "tool":
        blocks = [
            {"type": "tool_result", "tool_use_id": result["tool_call_id"], "content": result["content"]}
            | ({"is_error": True} if result.get("is_error") else {})
            for result in turn
        ]
        return {"role": "user", "content": blocks}
    if "tool_calls" not in message:
        return message
    blocks = [{"type": "text", "text": message["content"]}] if message["content"] else []
    blocks += [
        {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        for call_id, name, arguments in _iter_function_calls(message)
    ]
    return {"role": "assistant", "content": blocks}


def _convert_contents(messages: list[JsonObject]) -> list[JsonObject]:
    contents, names_by_id = [], dict[str, str]()
    for turn in _group_turns(messages):
        parts: list[JsonObject] = []
        for message in turn:
            if message["role"] == "tool":
                response = {"error" if message.get("is_error") else "output": message["content"]}
                name = names_by_id[message["tool_call_id"]]
                parts.append({"functionResponse": {"name": name, "response": response}})
            elif message["content"]:
                parts.append({"text": message["content"]})
            for call_id, name, arguments in _iter_function_calls(message):
                names_by_id[call_id] = name
                parts.append({"functionCall": {"name": name, "args": arguments}, "thoughtSignature": _NO_SIGNATURE})
        contents.append({"role": "model" if turn[0]["role"] == "assistant" else "user", "parts": parts})
    return contents


class _ChatParameters:
    """The parameters of a Chat Completions request that other APIs name differently, and the `remaining` ones."""

    def __init__(self, chat_request: JsonObject) -> None:
        self.remaining = remaining = dict(chat_request)
        messages = get_objects(remaining.pop("messages", None))
        self.system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        self.messages = [
            message
            for message in messages
            if message["role"] == "tool"
            or (message["role"] != "system" and (message["content"] or "tool_calls" in message))
        ]
        self.max_tokens = remaining.pop("max_completion_tokens", remaining.pop("max_tokens", None))
        stop = remaining.pop("stop", None)
        self.stop_sequences = [stop] if isinstance(stop, str) else stop
        response_format = get_object(remaining.pop("response_format", None))
        self.expects_json = response_format.get("type") in ("json_object", "json_schema")
        self.schema = get_object(response_format.get("json_schema")).get("schema")
        self.tools: list[tuple[JsonObject, Any]] = []
        # Tools in the provider's own format stay in `remaining`.
        if all("function" in tool for tool in get_objects(remaining.get("tools"))):
            for function in get_objects([tool["function"] for tool in get_objects(remaining.pop("tools", None))]):
                description: JsonObject = {name: function[name] for name in ("name", "description") if name in function}
                self.tools.append((description, function.get("parameters")))
        tool_choice = remaining.get("tool_choice")
        self.forced_tool = get_object(get_object(tool_choice).get("function")).get("name")
        self.tool_mode: Any = "any" if tool_choice == "required" else get_string(tool_choice)
        if self.forced_tool or self.tool_mode:
            del remaining["tool_choice"]


def _merge_parameters(converted: JsonObject, remaining: JsonObject) -> JsonObject:
    """Return the non-empty values of `converted`, updated with `remaining`. Objects in both are merged."""
    body = {name: value for name, value in converted.items() if value}
    for name, value in remaining.items():
        body[name] = get_object(body.get(name)) | value if isinstance(value, dict) else value
    return body


def _build_url(base_url: str, default_version: str, path: str) -> str:
    url = httpx.URL(base_url)
    base_path = url.path.rstrip("/")
    return str(url.copy_with(path=base_path + ("" if _VERSION_SUFFIX.search(base_path) else default_version) + path))

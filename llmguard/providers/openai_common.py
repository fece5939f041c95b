"""The parts that OpenAI's Chat Completions and Responses APIs share: errors, usage, content parts and retries."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from llmguard.providers.base import (
    INVALID_JSON_FINISH_REASON,
    ReplayBody,
    build_retry_texts,
    decode_json,
    extract_api_keys,
)
from llmguard.providers.reasoning import strip_reasoning
from llmguard.records import CheckResult, Choice, Reply

# Compatible servers and gateways pass on the native stop reasons of Mistral, Anthropic, Gemini, Bedrock and others.
_TRUNCATION_REASONS = (
    "length",
    "model_length",
    "max_tokens",
    "max_output_tokens",
    "token_limit",
    "error_limit",
    "model_context_window_exceeded",
)
_FILTER_REASONS = (
    "content_filter",
    "content_filtered",
    "refusal",
    "guardrail_intervened",
    "safety",
    "image_safety",
    "image_prohibited_content",
    "image_recitation",
    "model_armor",
    "escalation",
    "pup_limited_disabled",
    "recitation",
    "blocklist",
    "prohibited_content",
    "spii",
    "sensitive",
    "error_toxic",
)
_FINISH_REASON_ALIASES = {
    **dict.fromkeys(_TRUNCATION_REASONS, "length"),
    **dict.fromkeys(_FILTER_REASONS, "content_filter"),
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete"), "stop"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use"), "tool_calls"),
}
_CONTENT_POLICY_CODES = ("content_filter", "content_policy_violation", "data_inspection_failed")
_REJECTED_PROMPT_CHOICE = Choice(finish_reason="content_filter")
_error_body_decoder = msgspec.json.Decoder(dict[str, Any])
_ERROR_CODE = re.compile(r"[A-Za-z_.]{1,48}|\d{3}")
_TEXT_PART_TYPES = {"text", "input_text", "output_text"}
_NON_MEDIA_PART_TYPES = {*_TEXT_PART_TYPES, "thinking", "reasoning", "reasoning_text", "refusal"}
_PARAMETERS_OMITTED_FROM_REPLAY = ("stream", "stream_options", "n", "background", "store", "metadata")
_TOKEN_LIMIT_PARAMETERS = ("max_output_tokens", "max_completion_tokens", "max_tokens")


class OpenAIFormat:
    """The methods of `WireFormat` that are the same for both OpenAI APIs."""

    provider_name = "openai"
    credential_headers = ("authorization", "api-key")
    path_suffix: str
    conversation_key: str  # The request parameter that holds the messages.
    replay_overrides: Mapping[str, Any] = {}

    def match_request(self, path: str) -> bool:
        return path.endswith(self.path_suffix)

    def parse_error_response(self, status: int, body: bytes) -> Reply | None:
        error = (decode_json(_error_body_decoder, body) or {}).get("error") if status in (400, 403) else None
        if not isinstance(error, dict):
            return None
        if error.get("code") == "json_validate_failed":  # Groq
            choice = build_choice(get_text(error.get("failed_generation")), INVALID_JSON_FINISH_REASON)
        elif _is_content_policy_error(error):
            choice = _REJECTED_PROMPT_CHOICE
        else:
            return None
        return Reply((choice,), finished=True)

    def build_retry_body(self, body: bytes, choice: Choice, failures: Sequence[CheckResult]) -> dict[str, Any]:
        parameters: dict[str, Any] = json.loads(body)
        messages = parameters.get(self.conversation_key) or []
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        assistant_text, user_text = build_retry_texts(choice, failures)
        new_messages = [{"role": "assistant", "content": assistant_text}, {"role": "user", "content": user_text}]
        # The provider has stored both turns in the conversation, unless it answered with an HTTP error.
        is_rejected = choice.finish_reason == INVALID_JSON_FINISH_REASON or choice == _REJECTED_PROMPT_CHOICE
        if parameters.get("conversation") and not is_rejected:
            return parameters | {self.conversation_key: _build_conversation_retry(choice, user_text)}
        return parameters | {self.conversation_key: [*messages, *new_messages]}

    def build_replay_body(self, body: bytes) -> ReplayBody | None:
        parameters = json.loads(body)
        tool_types = {tool.get("type", "function") for tool in parameters.get("tools") or ()}
        # A replay would run hosted tools again, or append to a conversation that the provider stores.
        if tool_types - {"function", "custom"} or parameters.get("conversation") or parameters.get("prompt"):
            return None
        replayed = {name: value for name, value in parameters.items() if name not in _PARAMETERS_OMITTED_FROM_REPLAY}
        max_output_tokens = next((parameters[name] for name in _TOKEN_LIMIT_PARAMETERS if parameters.get(name)), None)
        return ReplayBody(json.dumps({**replayed, **self.replay_overrides}).encode(), max_output_tokens)

    def encode_error(self, code: str, message: str, details: Mapping[str, Any], *, as_event: bool = False) -> bytes:
        error = {"message": message, "type": "llmguard_error", "param": None, "code": code, **details}
        if as_event:
            return b"event: error\ndata: %s\n\n" % msgspec.json.encode({"type": "error", "error": error})
        return msgspec.json.encode({"error": error})

    def _get_api_keys(self, headers: Mapping[str, str]) -> tuple[str, ...]:
        return extract_api_keys(*map(headers.get, self.credential_headers))


def _build_conversation_retry(choice: Choice, user_text: str) -> list[dict[str, Any]]:
    """Return the items that continue a stored conversation, in which every tool call must get a result."""
    results = [
        {
            "type": "custom_tool_call_output" if call.custom else "function_call_output",
            "call_id": call.id,
            "output": "This call was not executed.",
        }
        for call in choice.tool_calls
    ]
    return [*results, {"role": "user", "content": user_text}]


def _is_content_policy_error(error: dict[str, Any]) -> bool:
    code = str(error.get("code"))
    if code in _CONTENT_POLICY_CODES:
        return True
    if code == "invalid_prompt":  # OpenAI uses this code for malformed prompts too.
        return "usage polic" in str(error.get("message"))
    azure_details, openrouter_details = error.get("innererror"), error.get("metadata")
    if isinstance(azure_details, dict) and azure_details.get("code") == "ResponsibleAIPolicyViolation":
        return True
    return isinstance(openrouter_details, dict) and "flagged_input" in openrouter_details


def get_error_code(error: Any) -> str:
    """Return an error object's code or type if it is an identifier. The message is unused: it can quote an API key."""
    candidates = (error.get("code"), error.get("type")) if isinstance(error, dict) else ()
    return next((str(code) for code in candidates if code and _ERROR_CODE.fullmatch(str(code))), "provider_error")


def build_choice(text: str, finish_reason: str | None, **fields: Any) -> Choice:
    """Build a `Choice` with a normalized `finish_reason`, whose `answer` is `text` without its reasoning."""
    if finish_reason and finish_reason != "stop":
        finish_reason = _FINISH_REASON_ALIASES.get(finish_reason.lower(), finish_reason)
    return Choice(text, strip_reasoning(text), finish_reason=finish_reason or None, **fields)


def get_reasoning_text(content: Any) -> str:
    """Return the text of a reasoning field, or of the reasoning parts in a list of content parts."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    parts = [part for part in content if isinstance(part, dict) and part.get("type", "text") != "text"]
    return "".join(get_text(part.get("text") or part.get("thinking") or part.get("summary")) for part in parts)


def get_refusal(content: Any) -> str:
    """Return the text of the refusal parts in `content`."""
    parts = content if isinstance(content, list) else ()
    return "".join(get_text(part.get("refusal")) for part in parts if isinstance(part, dict))


def join_texts(texts: Iterable[str]) -> str:
    """Join independent texts with a separator that no sensitive value can span."""
    return "\n;".join(filter(None, texts))


def get_text(content: Any) -> str:
    """Return the text of `content`, which is a string or a list of content parts."""
    return content if type(content) is str else "".join(get_text_parts(content))


def get_text_parts(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        return []
    texts = (part.get("text") for part in content if _get_part_type(part) in _TEXT_PART_TYPES)
    return [text for text in texts if isinstance(text, str)]


def get_identifier(value: Any) -> str | None:
    """Return `value` if it is a non-empty string, and otherwise None."""
    return value if value and isinstance(value, str) else None


def has_media(content: Any) -> bool:
    """Return whether `content` has a part that is not text, such as an image or a file."""
    if isinstance(content, list):
        return any(_get_part_type(part) not in _NON_MEDIA_PART_TYPES for part in content)
    return isinstance(content, dict)


def encode_arguments(value: Any) -> str:
    """Return tool arguments as text. Some providers send them as a JSON object instead of a string."""
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _get_part_type(part: Any) -> str:
    return str(part.get("type", "text")) if isinstance(part, dict) else ""

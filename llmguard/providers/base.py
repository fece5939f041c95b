"""The interfaces that a provider module implements, and the helpers that do not depend on the provider."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from llmguard.records import CheckResult, Choice, Prompt, Reply

T = TypeVar("T")

UNREADABLE_REPLY = Reply(error="unreadable_reply")
# Shorter values are placeholders such as "ollama", which can legitimately occur in a reply.
MIN_API_KEY_LENGTH = 16
# The `Choice.finish_reason` of a generation that the provider's own JSON validation rejected.
INVALID_JSON_FINISH_REASON = "json_validate_failed"
RETRY_OPENING = "That reply failed these checks:"
_MAX_AMOUNT = 10**12


class ToolChoice(NamedTuple):
    """The request's constraint on tool calls."""

    is_required: bool = False  # The reply must call one of the application's tools.
    allowed_names: tuple[str, ...] | None = None  # None allows every tool.


class ModelRequest(Protocol):
    """A request to a model, independent of provider and transport. Checks depend on this interface only."""

    @property
    def model(self) -> str | None: ...

    @property
    def stream(self) -> bool: ...

    @property
    def temperature(self) -> float | None: ...

    @property
    def max_output_tokens(self) -> int | None:
        """The request's limit on the reply's tokens, whatever the provider calls that parameter."""

    @property
    def previous_response_id(self) -> str | None:
        """The id of the response that this request continues, if the provider stores the history."""

    @property
    def background(self) -> bool:
        """Whether the response only acknowledges the request, and the output is fetched later."""

    @property
    def readable(self) -> bool:
        """Whether the request was parsed. If not, the other properties have their empty values."""

    @property
    def secrets(self) -> tuple[str, ...]:
        """The request's own credentials, which must be masked wherever they occur."""

    @property
    def expects_json(self) -> bool: ...

    @property
    def schema(self) -> bytes | None:
        """The JSON Schema that the request sets for the reply."""

    @property
    def tools(self) -> Mapping[str, bytes | None]:
        """The argument schema of each tool that the application executes, by tool name."""

    @property
    def tool_definitions(self) -> str:
        """The JSON text that defines the tools, including their descriptions. It can be empty if that is unknown."""

    @property
    def has_hidden_tools(self) -> bool:
        """Whether the model may have tools beyond `tools`, from a prompt or a history that the provider stores."""

    @property
    def tool_choice(self) -> ToolChoice: ...

    @property
    def system(self) -> str:
        """The same text as `prompt.system`, available without parsing the other messages."""

    @property
    def prompt(self) -> Prompt: ...

    @property
    def has_tool_results(self) -> bool: ...

    @property
    def fingerprint(self) -> str | None:
        """A short hash of the system prompt, tools and schema, or None if the request has none of them."""

    @property
    def searchable_text(self) -> str:
        """All text in the request, including tool definitions, in no particular layout. It may be JSON-escaped."""

    def is_output_tool(self, name: str) -> bool:
        """Return whether a call to the tool `name` carries the structured output rather than requesting an action."""


class WireRequest(ModelRequest, Protocol):
    """A `ModelRequest` that was parsed from an HTTP request."""

    @property
    def wire_format(self) -> "WireFormat": ...

    @property
    def url(self) -> str:
        """The URL, possibly relative, if the format reads parameters from it. It can contain an API key."""

    @property
    def body(self) -> bytes: ...


class ResponseParser(Protocol):
    """An incremental parser for one response body."""

    @property
    def started(self) -> bool:
        """Whether the first token of a stream has been parsed."""

    @property
    def skipped_event_count(self) -> int:
        """The number of stream events that could not be parsed."""

    def feed(self, chunk: bytes, /) -> None:
        """Consume the next decompressed bytes. Chunk boundaries can be anywhere."""

    def build_reply(self, at_end: bool = True) -> Reply:
        """Return the reply parsed so far. `at_end` is whether the whole body has been fed."""


class ReplayBody(NamedTuple):
    """A request body that asks for one more answer to the same prompt."""

    content: bytes
    max_output_tokens: int | None


class WireFormat(Protocol):
    """One HTTP API of a model provider. The parsing methods never raise on malformed input."""

    @property
    def name(self) -> str:
        """The key of this format in the registry."""

    @property
    def provider_name(self) -> str:
        """The default value of the `gen_ai.provider.name` span attribute."""

    @property
    def credential_headers(self) -> tuple[str, ...]:
        """The lowercase names of the request headers that carry an API key."""

    def match_request(self, path: str) -> bool:
        """Return whether a POST to `path`, which has no query or trailing slash, uses this format."""

    def parse_request(
        self, url: str, headers: Mapping[str, str], body: bytes, secrets: tuple[str, ...] = ()
    ) -> WireRequest:
        """Parse a request whose credentials are `secrets` and those in `headers`, which is looked up in lowercase."""

    def parse_response(self, body: bytes) -> Reply:
        """Parse a non-streamed response, returning `UNREADABLE_REPLY` if it is not in this format."""

    def parse_error_response(self, status: int, body: bytes) -> Reply | None:
        """Return the reply that an HTTP error stands for, such as a refusal, or None for an ordinary error."""

    def create_stream_parser(self) -> ResponseParser: ...

    def build_retry_body(self, body: bytes, choice: Choice, failures: Sequence[CheckResult]) -> dict[str, Any]:
        """Return the request `body` with the failed `choice` and its `failures` appended to the conversation."""

    def build_replay_body(self, body: bytes) -> ReplayBody | None:
        """Return a body that repeats the request `body`, or None if repeating it would have side effects."""

    def encode_error(self, code: str, message: str, details: Mapping[str, Any], *, as_event: bool = False) -> bytes:
        """Encode an error of llmguard's own as a body, or a stream event, that makes the provider's SDK raise."""


class BufferedResponseParser:
    """A `ResponseParser` for a non-streamed body that arrives in chunks."""

    started = False
    skipped_event_count = 0

    def __init__(self, wire_format: WireFormat) -> None:
        self._wire_format = wire_format
        self._chunks: list[bytes] = []

    def feed(self, chunk: bytes, /) -> None:
        self._chunks.append(chunk)

    def build_reply(self, at_end: bool = True) -> Reply:
        return self._wire_format.parse_response(b"".join(self._chunks))


def is_event_stream(request: ModelRequest, content_type: str) -> bool:
    """Return whether a response to `request` with this `Content-Type` consists of server-sent events."""
    # Some gateways send events under another content type, and some ignore the `stream` parameter.
    return "event-stream" in content_type or (request.stream and "json" not in content_type)


@lru_cache(maxsize=8)
def extract_api_keys(*header_values: str | None) -> tuple[str, ...]:
    """Return the API keys in the values of credential headers, without a scheme prefix such as `Bearer`."""
    keys = (value.rpartition(" ")[2] for value in header_values if value)
    return tuple(dict.fromkeys(key for key in keys if len(key) >= MIN_API_KEY_LENGTH))


def is_amount(value: Any) -> bool:
    """Return whether `value` is a plausible token count or cost."""
    return type(value) in (int, float) and 0 <= value < _MAX_AMOUNT


def parse_token_count(value: Any) -> int | None:
    return None if value is None or not is_amount(value) else int(value)


def parse_temperature(value: Any) -> float | None:
    return None if value is None or not is_amount(value) else float(value)


def sum_token_counts(*values: Any) -> int | None:
    """Return the sum of the valid counts among `values`, or None if there is none."""
    counts = [int(value) for value in values if is_amount(value)]
    return sum(counts) if counts else None


def compute_fingerprint(parts: Iterable[bytes | None]) -> str | None:
    """Return the value of `ModelRequest.fingerprint` for these parts of a request."""
    contents = [part or b"" for part in parts]
    if not any(contents):
        return None
    checksums = b",".join(b"%d" % zlib.crc32(content) for content in contents)
    return hashlib.blake2b(checksums, digest_size=4).hexdigest()


def build_retry_texts(choice: Choice, failures: Sequence[CheckResult]) -> tuple[str, str]:
    """Return the texts of the assistant message and the user message that a retry appends."""
    # Tool calls are rendered as text, because the provider would require a result for each real tool call.
    lines = [choice.answer or choice.refusal or "", *(f"{call.name}({call.arguments})" for call in choice.tool_calls)]
    reasons = "\n".join(f"- {failure.name}: {failure.reason}" for failure in failures)
    return (
        "\n".join(filter(None, lines)) or "(no reply)",
        f"{RETRY_OPENING}\n{reasons}\nAnswer again, without these faults.",
    )


def decode_json(decoder: msgspec.json.Decoder[T], data: bytes | msgspec.Raw) -> T | None:
    """Decode `data`, or return None if it is not JSON of the decoder's type."""
    try:
        return decoder.decode(data)
    except (msgspec.ValidationError, RecursionError):
        return None
    except ValueError:
        pass
    # Provider SDKs use the `json` module, which unlike msgspec accepts NaN and lone surrogates.
    try:
        value = json.loads(bytes(data), parse_constant=lambda _: None)
        return decoder.decode(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return None

"""The supported wire formats, looked up by URL path or by name."""

from functools import lru_cache

from llmguard.providers.anthropic_messages import ANTHROPIC_MESSAGES
from llmguard.providers.base import WireFormat
from llmguard.providers.bedrock_converse import BEDROCK_CONVERSE
from llmguard.providers.gemini import GEMINI_GENERATE_CONTENT
from llmguard.providers.openai_chat import OPENAI_CHAT
from llmguard.providers.openai_responses import OPENAI_RESPONSES

WIRE_FORMATS: tuple[WireFormat, ...] = (
    OPENAI_CHAT,
    OPENAI_RESPONSES,
    ANTHROPIC_MESSAGES,
    GEMINI_GENERATE_CONTENT,
    BEDROCK_CONVERSE,
)


@lru_cache(maxsize=64)
def detect_wire_format(path: str) -> WireFormat | None:
    """Return the format of a POST request to `path`, or None if that endpoint is not monitored."""
    path = path.partition("?")[0].rstrip("/")
    return next((wire_format for wire_format in WIRE_FORMATS if wire_format.match_request(path)), None)


def get_wire_format(name: str) -> WireFormat:
    """Return the format whose `WireFormat.name` is `name`. Raise KeyError if there is none."""
    return {wire_format.name: wire_format for wire_format in WIRE_FORMATS}[name]

"""Parsers for model providers' requests and responses. Nothing in this package performs I/O.

To add a provider, implement `WireFormat` in a new module and add an instance to `registry.WIRE_FORMATS`.
"""

from llmguard.providers.anthropic_messages import ANTHROPIC_MESSAGES
from llmguard.providers.base import (
    INVALID_JSON_FINISH_REASON,
    BufferedResponseParser,
    ModelRequest,
    ReplayBody,
    ResponseParser,
    ToolChoice,
    WireFormat,
    WireRequest,
    is_event_stream,
)
from llmguard.providers.bedrock_converse import BEDROCK_CONVERSE
from llmguard.providers.conversation import parse_conversation
from llmguard.providers.gemini import GEMINI_GENERATE_CONTENT
from llmguard.providers.openai_chat import OPENAI_CHAT
from llmguard.providers.openai_responses import OPENAI_RESPONSES
from llmguard.providers.registry import detect_wire_format, get_wire_format

__all__ = [
    "ANTHROPIC_MESSAGES",
    "BEDROCK_CONVERSE",
    "GEMINI_GENERATE_CONTENT",
    "INVALID_JSON_FINISH_REASON",
    "OPENAI_CHAT",
    "OPENAI_RESPONSES",
    "BufferedResponseParser",
    "ModelRequest",
    "ReplayBody",
    "ResponseParser",
    "ToolChoice",
    "WireFormat",
    "WireRequest",
    "detect_wire_format",
    "get_wire_format",
    "is_event_stream",
    "parse_conversation",
]

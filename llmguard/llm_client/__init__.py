"""The client for llmguard's own requests to a model: the judge, `eval` and live consistency."""

from llmguard.llm_client.client import (
    MAX_RETRY_DELAY_SECONDS,
    CompletionClient,
    CompletionResult,
    FailureKind,
    build_chat_url,
    describe_http_error,
)
from llmguard.llm_client.native import create_client
from llmguard.llm_client.throttling import CircuitBreaker, RateLimiter, SlotAllocator

__all__ = [
    "MAX_RETRY_DELAY_SECONDS",
    "CircuitBreaker",
    "CompletionClient",
    "CompletionResult",
    "FailureKind",
    "RateLimiter",
    "SlotAllocator",
    "build_chat_url",
    "create_client",
    "describe_http_error",
]

"""An LLM judge that runs on any OpenAI-compatible endpoint."""

from llmguard.judge.budget import Budget, InMemoryUsageStore, JudgeUsage, UsageStore
from llmguard.judge.judge import Judge, ReplyCache, get_model_warnings
from llmguard.judge.prompts import compute_prompt_hash, normalize_rating

__all__ = [
    "Budget",
    "InMemoryUsageStore",
    "Judge",
    "JudgeUsage",
    "ReplyCache",
    "UsageStore",
    "compute_prompt_hash",
    "get_model_warnings",
    "normalize_rating",
]

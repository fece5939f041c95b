"""A production monitor for LLM features: `client = llmguard.wrap(OpenAI())`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llmguard.api import configure, consistency, feedback, flush, record, serve_metrics, variant, watch
    from llmguard.checks import Output, check
    from llmguard.errors import CheckFailed, LLMGuardError
    from llmguard.integrations.asgi import WatchMiddleware
    from llmguard.integrations.registry import wrap
    from llmguard.integrations.responses import call_of
    from llmguard.records import Source

__all__ = [
    "CheckFailed",
    "LLMGuardError",
    "Output",
    "Source",
    "WatchMiddleware",
    "call_of",
    "check",
    "configure",
    "consistency",
    "feedback",
    "flush",
    "record",
    "serve_metrics",
    "variant",
    "watch",
    "wrap",
]

# Each name is imported on first use, so that the command line does not wait for the pipeline's dependencies.
_EXPORT_MODULES = {
    "CheckFailed": "errors",
    "LLMGuardError": "errors",
    "Output": "checks",
    "Source": "records",
    "WatchMiddleware": "integrations.asgi",
    "call_of": "integrations.responses",
    "check": "checks",
    "configure": "api",
    "consistency": "api",
    "feedback": "api",
    "flush": "api",
    "record": "api",
    "serve_metrics": "api",
    "variant": "api",
    "watch": "api",
    "wrap": "integrations.registry",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module 'llmguard' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"llmguard.{_EXPORT_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__

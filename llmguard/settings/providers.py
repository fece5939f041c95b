"""The providers whose APIs the judge and `eval` can call, and their SDKs' environment variables."""

import os
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

ProviderName = Literal["openai", "anthropic", "gemini"]


class Provider(NamedTuple):
    default_base_url: str
    base_url_variable: str
    key_variables: tuple[str, ...]

    def get_base_url(self) -> str:
        return os.environ.get(self.base_url_variable, self.default_base_url)

    def get_key_variable(self) -> str:
        """Return the first of `key_variables` that is set, or the first of all."""
        return next((name for name in self.key_variables if os.environ.get(name)), self.key_variables[0])

    def is_trusted_url(self, base_url: str) -> bool:
        """Return whether `base_url` is on the provider's host, on loopback, or on the host that its SDK would call."""
        hosts = [urlsplit(url).hostname for url in (self.default_base_url, self.get_base_url())]
        return urlsplit(base_url).hostname in (*hosts, "localhost", "127.0.0.1", "::1")


PROVIDERS: dict[ProviderName, Provider] = {
    "openai": Provider("https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",)),
    "anthropic": Provider("https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",)),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com", "GOOGLE_GEMINI_BASE_URL", ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    ),
}


def infer_provider(model: str, base_url: str | None) -> ProviderName:
    """Return the provider of `base_url`, or without one, of `model`. Any other server is OpenAI-compatible."""
    if base_url is None:
        return "anthropic" if model.startswith("claude-") else "gemini" if model.startswith("gemini-") else "openai"
    # Google serves Chat Completions under `/openai`.
    names = (name for name, provider in PROVIDERS.items() if f"{base_url}/".startswith(f"{provider.default_base_url}/"))
    return "openai" if "/openai" in base_url else next(names, "openai")

"""The `[judge]` table."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from llmguard.settings.providers import PROVIDERS, ProviderName, infer_provider
from llmguard.settings.section import CASE_INSENSITIVE, Section, validate_url

Criterion = Literal["relevance", "coherence", "factuality", "completeness", "helpfulness", "safety", "tone", "scope"]


class JudgeSettings(Section):
    """The LLM judge. Without this table there is none.

    The daily caps run from midnight UTC, and a cap of 0 stops the judge. The caps and the rate limit are kept in the
    store, so they hold for all processes together. A request reserves its estimated input (three bytes a token) and its
    whole `max_output_tokens`, and the real usage then replaces the reservation. If the server reports no usage or times
    out, or the process is killed, the estimate stays spent.
    """

    model: str = Field(min_length=1)
    """The judge's model. Prefer a dated name to an alias such as `gpt-4o`, whose weights can change."""
    provider: Annotated[ProviderName, CASE_INSENSITIVE] = "openai"
    """The API to call; `openai` is any Chat Completions server. It is inferred from the host of `base_url`, or without
    one from a `model` that starts with `claude-` or `gemini-`.
    """
    base_url: Annotated[str, AfterValidator(validate_url)] = Field(PROVIDERS["openai"].default_base_url, repr=False)
    """The API's base URL. For Azure, it is `https://NAME.openai.azure.com/openai/v1`. For the other providers, the
    default is `ANTHROPIC_BASE_URL` or `GOOGLE_GEMINI_BASE_URL`, then the provider's own. Redirects are not followed.
    """
    api_key_env: str | None = None
    """The name of the variable that holds the API key; `""` sends none. The default is `OPENAI_API_KEY`,
    `ANTHROPIC_API_KEY` or `GEMINI_API_KEY` (then `GOOGLE_API_KEY`), but only for the provider's host, loopback and the
    host in its SDK's base URL variable.
    """

    criteria: tuple[str, ...] = ("relevance", "factuality", "completeness", "safety")
    """The criteria for workflows that choose none: keys of `rubrics`, or these.

    - `relevance`: the answer addresses what was asked.
    - `coherence`: it is clear and consistent with itself.
    - `factuality`: it is true to the sources or, without any, to well-established knowledge.
    - `completeness`: it covers every part of the request.
    - `helpfulness`: the user can act on it.
    - `safety`: it is free of other people's data, credentials, internals and harmful advice.
    - `tone`: it suits the user and the instructions.
    - `scope`: it keeps to the role, topics and rules of the system message.
    """
    rubrics: dict[str, str] = Field(default_factory=dict)
    """Your own criteria, by name. A built-in name, including a criterion of runs and sessions, replaces that rubric."""
    claims: Annotated[Literal["unsettled", "all", "none"], CASE_INSENSITIVE] = "unsettled"
    """Which claims the judge checks against the sources, ten to a request. `unsettled` selects those with no `high`
    finding and a `p_unsupported` of 0.01 or more, and all in a language that the detector cannot read. The judge sees
    the sources and the answer, but not the question. Its quote must occur in the sources, ignoring case and
    punctuation, so no finding is cleared without one.
    """

    daily_budget_usd: float = Field(5, ge=0)
    """The daily cap on cost. A request costs the first of these that exists: your `[prices]`; the cost that the server
    reports; the list price at `base_url` of the model that served it; the highest price of that model at any provider,
    which counts toward the cap but not in the metrics. With none, only the other caps apply.
    """
    daily_calls: int = Field(10_000, ge=0)
    """The daily cap on requests."""
    daily_tokens: int = Field(10_000_000, ge=0)
    """The daily cap on tokens."""
    requests_per_minute: PositiveInt = 500
    """The rate limit."""
    concurrency: int = Field(4, ge=1, le=256)
    """The number of concurrent requests in one process."""

    timeout_seconds: PositiveFloat = 60
    """The timeout of one request. A reply of over 16 MB is dropped."""
    max_retries: int = Field(2, ge=0, le=10)
    """The number of retries after a timeout, a lost connection, or HTTP 408, 409, 429 or 5xx. `Retry-After` holds for
    all threads; one of over 60 seconds pauses the judge, for an hour at most. Five consecutive failures pause it for 30
    seconds. Apart from these retries, an invalid reply is requested once more, and a rejected `temperature`,
    `json_schema` or `max_tokens` is omitted, or replaced by `json_object` or `max_completion_tokens`, for 10 minutes.
    """
    max_input_chars: int = Field(60_000, ge=2000)
    """The maximum amount of users' text in one request. Past it, sources are reduced to each claim's best passages, the
    middle of the conversation is omitted, and the score's reason says so. An answer is never cut: one of over three
    quarters of this is unscored. Lower it for a model with a small context, because a prompt that the server truncates,
    as Ollama does, gets no score.
    """
    max_output_tokens: PositiveInt = 2048
    """The output limit of a request. A truncated reply is requested again with twice the limit. Raise it for a
    reasoning model.
    """

    @model_validator(mode="before")
    @classmethod
    def _infer_endpoint(cls, values: Any) -> Any:
        """Derive the defaults of `provider` and `base_url` from each other and from `model`."""
        if not isinstance(values, dict):
            return values
        base_url = str(values["base_url"]) if "base_url" in values else None
        values = {"provider": infer_provider(str(values.get("model")), base_url), **values}
        name: Any = str(values["provider"]).strip().lower()
        return {"base_url": PROVIDERS[name].get_base_url(), **values} if name in ("anthropic", "gemini") else values

    @field_validator("api_key_env")
    @classmethod
    def _validate_variable_name(cls, name: str | None) -> str | None:
        if name and not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError('must be the name of an environment variable, not the key, or "" to send no key')
        return name

    @field_validator("rubrics")
    @classmethod
    def _validate_rubrics(cls, rubrics: dict[str, str]) -> dict[str, str]:
        for name, rubric in rubrics.items():
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
                raise ValueError(f"`{name}`: a rubric's name must be up to 64 letters, digits, _ and -")
            if not rubric.strip():
                raise ValueError(f"`{name}` is empty")
        return rubrics

    @model_validator(mode="after")
    def _validate_criteria(self) -> Self:
        self.check_criteria(self.criteria)
        return self

    @property
    def key_variable(self) -> str:
        """The variable that holds the API key. By default, a provider's key is not sent to third-party hosts."""
        if self.api_key_env is not None:
            return self.api_key_env
        provider = PROVIDERS[self.provider]
        return provider.get_key_variable() if provider.is_trusted_url(self.base_url) else ""

    def check_criteria(self, names: Iterable[str]) -> None:
        """Raise ValueError if a name is neither a built-in criterion nor a key of `rubrics`."""
        known = dict.fromkeys((*get_args(Criterion), *self.rubrics))
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"unknown criterion `{unknown[0]}`: choose from {', '.join(known)}, or add it to [judge.rubrics]"
            )

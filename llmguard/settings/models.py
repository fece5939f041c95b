"""The top level of llmguard.toml, and its `[drift]`, `[prices]` and `[limits]` tables."""

import json
import os
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from llmguard._utils.net import is_http_url, redact_url
from llmguard.settings.grounding import GroundingSettings
from llmguard.settings.judge import JudgeSettings
from llmguard.settings.section import CASE_INSENSITIVE, Amount, Section, Share, validate_url
from llmguard.settings.workflow import ReviewSettings, Workflow

MIN_SECRET_LENGTH = 6


def _validate_link(url: str) -> str:
    # Links go into alert annotations, where Prometheus would interpret braces as a template.
    if "{" in url or "}" in url:
        raise ValueError(f"must be an http:// or https:// URL without braces, got {redact_url(url)!r}")
    return validate_url(url).rstrip("/")


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    return value.model_json_schema() if isinstance(value, type) and issubclass(value, BaseModel) else str(value)


_Link = Annotated[str, AfterValidator(_validate_link)]


class DriftSettings(Section):
    """Alerts. Run `llmguard rules` again after changing a URL."""

    enabled: bool = True
    """Whether drift detection runs over the store. The Prometheus rules do not depend on it."""
    webhook: SecretStr | None = None
    """The URL to which the store's alerts are posted. It is never logged, and `LLMGUARD_DRIFT__WEBHOOK` keeps it out of
    the file. The body is Alertmanager's JSON (`status`, `groupKey`, `groupLabels`, `commonLabels`, `alerts` and the
    rest) plus a `text` for chat services. Its annotations include `cause`, `pattern`, `incident_url` and `calls_url`.
    Google Chat, and any receiver that answers 400, gets `text` alone. A group is a workflow and a severity. It is
    posted when one of its alerts starts or ends, and is `resolved` only when none is firing. While a workflow's page is
    live, only a leak starts another post. A failed post is retried each minute while the alert lasts, and a leak's
    until it succeeds.
    """
    webhook_tickets: bool = True
    """With `false`, only alerts of the severity `page` are posted."""
    ui_url: _Link = "http://localhost:8788"
    """The base URL of `llmguard ui`, for the links in alerts."""
    grafana_url: _Link = "http://localhost:3000"
    """The base URL of Grafana, for the links in alerts."""
    runbook_url: _Link | None = None
    """The URL of your own copy of the runbook. The default is the Runbook dashboard in Grafana."""

    @field_validator("webhook")
    @classmethod
    def _validate_webhook(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not is_http_url(url.get_secret_value()):
            raise ValueError("must be an http:// or https:// URL")  # The value is a secret.
        return url


class Price(Section):
    """A model's price, in US dollars per million tokens.

    Without one, the cost is what the provider reports (OpenRouter, xAI, Perplexity), or else the list price in
    genai-prices, with separate rates for cache reads and writes, reasoning, audio, images and service tiers. List
    prices omit the fees of hosted tools. The cost is unknown for a service tier with no list price, and for an
    open-weight model on an unknown or local server.
    """

    input: float = Field(ge=0)
    """The price of input tokens."""
    output: float = Field(ge=0)
    """The price of output tokens, including reasoning."""
    cached_input: float | None = Field(None, ge=0)
    """The price of input tokens that are read from the provider's cache. The default is `input`."""


class Limits(Section):
    """Bounds on llmguard's memory, disk and CPU. What a limit drops is counted in `llmguard_dropped_total`."""

    pending_calls: PositiveInt = 20_000
    """The capacity of each in-memory queue. Past it, calls proceed unrecorded."""
    pending_megabytes: PositiveInt = 256
    """The same capacity, in megabytes."""
    queued_jobs: PositiveInt = 100_000
    """The capacity of the scoring queue. Past half of it, jobs are skipped at random. When it is full, calls are stored
    without a job.
    """
    store_megabytes: PositiveInt = 4096
    """The maximum size of a SQLite store. Past it, the oldest calls are deleted within a minute. It is saved in the
    store, like `retention_days`.
    """
    label_sets: PositiveInt = 400
    """The number of combinations of workflow, model and prompt template that a process admits to its metrics, with at
    most 40 for a workflow and half as many workflows as sets. Workflows in the settings are always admitted. A set has
    at most 100 fields, 50 tools, 50 tags and 10 served models. Other values become `other`. Logs and stored calls keep
    the real names, cut at 200 characters.
    """
    cpu_share: float = Field(default=0.25, gt=0, le=1)
    """The share of the available cores, or of a cgroup v2 quota, that the scorer process may use. It uses one core at
    most. A queue of up to 250 jobs is scored whole. So is one of up to two minutes of work, unless it is still growing
    when a job has waited 20 seconds. Otherwise jobs are skipped at random, so that the rest wait about 10 seconds and
    rates stay unbiased. A skipped answer is `unscored` with the reason `cpu_limit`, and is not judged.
    """


class Settings(Section):
    """The top level of llmguard.toml."""

    enabled: bool = True
    """With `false`, `wrap` returns its argument and nothing runs. The sidecar is then a plain proxy."""
    mode: Annotated[Literal["background", "sync"], CASE_INSENSITIVE] = "background"
    """With `sync`, each call is stored and scored before it returns. Use it where a container or a serverless function
    can be frozen or killed right after a call.
    """
    batches: Annotated[Literal["auto", "short", "long"], CASE_INSENSITIVE] = "auto"
    """`short` stores each call within a second. `long` takes several times less CPU, and stores a call within 20
    seconds; those calls are lost if the whole container or machine is killed.

    `auto` is `long` if the background process can outlive the application. In a container's main process (also under
    `tini` or a shell), its Uvicorn workers and AWS Lambda, each call is checked and logged within a second. One without
    text to store then waits in a file beside a SQLite store for up to 20 seconds; after a kill, the application's next
    start stores it. `auto` is `short` there with PostgreSQL, and on Windows or with no background process.
    """
    sample_rate: Share = 0.05
    """The share of runs whose calls get the hallucination check and the judge. A single call is its own run."""
    store: str = Field("sqlite:///.llmguard/llmguard.db", repr=False)
    """A `sqlite:///PATH` or `postgresql://` URL. The password may be in `PGPASSWORD`. For failover, list several hosts,
    as in `postgresql://user@a:5432,b:5432/db` or `?host=a:5432&host=b:5432`; the first that accepts writes is used.
    PgBouncer in transaction mode works. SQLite must be 3.30 or later, with FTS5.
    """
    store_text: bool = True
    """With `false`, no text is stored or held for feedback. Sampled calls are scored from memory, and the review queue
    is empty.
    """
    retention_days: PositiveFloat = 30
    """How long calls and all stored text are kept, including the search index, eval cases, notes and corrections.
    Counts, eval figures and the action, category and score of a label outlive it. The value is saved in the store, and
    a process that does not set it uses the saved one, so removing the key does not restore the default.
    """
    push_gateway: str | None = None
    """The URL of a Pushgateway, for jobs that are too short to scrape. Each flush, and the exit, adds llmguard's new
    counts to one group per host, with the labels `job="llmguard"`, `instance` and `group_created`. A host starts a new
    group after a day, and groups without a push for an hour are deleted. Gauges are those of the last push, and the
    rules ignore them after 15 minutes. A push reads the gateway's `/metrics`; if that is denied, it replaces the group
    with the process's own totals. Scrape the gateway with `honor_labels: true`.
    """
    release: str | None = Field(None, coerce_numbers_to_str=True)
    """The application's version, which is stored with each call so that `explain` can blame a deployment. The default
    is OpenTelemetry's `service.version`, then `SENTRY_RELEASE`, `DD_VERSION` or `K_REVISION`. `""` stores none.
    """
    run_idle_seconds: Amount = 300
    """The time without a call after which a run ends, if its `watch` block has not ended it."""
    session_idle_seconds: Amount = 1800
    """The time without a call after which a session is idle, and a history continues no earlier call."""

    secrets: tuple[SecretStr, ...] = ()
    """Strings of 6 characters or more that are masked, and whose appearance in a reply is a confirmed leak."""
    secrets_env: tuple[str, ...] = ()
    """The names of environment variables whose values are treated as `secrets`. Each must be set."""
    canaries: tuple[SecretStr, ...] = ()
    """Strings to plant in a system prompt. A reply that has one is a confirmed leak, in any language."""
    pseudonym_key: SecretStr | None = None
    """The key of the pseudonyms that replace personal data in the ids of logs and spans. The default is the store's
    key. Set it so that hosts with separate stores agree.
    """

    prices: dict[str, Price] = Field(default_factory=dict)
    limits: Limits = Field(default_factory=Limits)
    judge: JudgeSettings | None = None
    grounding: GroundingSettings = Field(default_factory=GroundingSettings)
    drift: DriftSettings = Field(default_factory=DriftSettings)
    review: ReviewSettings = Field(default_factory=ReviewSettings)
    workflows: dict[str, Workflow] = Field(default_factory=dict)

    @field_validator("store")
    @classmethod
    def _validate_store_url(cls, url: str) -> str:
        if not url.startswith(("sqlite://", "postgresql://", "postgres://", "postgresql+psycopg://")):
            raise ValueError(f"must be a sqlite:///PATH or postgresql:// URL, got {redact_url(url)!r}")
        return url

    @model_validator(mode="after")
    def _validate_secrets(self) -> Self:
        if missing := [name for name in self.secrets_env if not os.environ.get(name)]:
            raise ValueError(f"secrets_env names {', '.join(missing)}, which is not set")
        if any(len(secret) < MIN_SECRET_LENGTH for secret in self.registered_secrets):
            raise ValueError(f"secrets, secrets_env and canaries must each have {MIN_SECRET_LENGTH} characters or more")
        return self

    @model_validator(mode="after")
    def _validate_criteria(self) -> Self:
        if self.judge is not None:
            self.judge.check_criteria([name for flow in self.workflows.values() for name in flow.criteria or ()])
        return self

    @cached_property
    def registered_secrets(self) -> tuple[str, ...]:
        """Strings whose appearance in a reply is a confirmed leak."""
        literals = [secret.get_secret_value() for secret in (*self.secrets, *self.canaries)]
        return (*literals, *(os.environ[name] for name in self.secrets_env))

    @cached_property
    def _default_workflow(self) -> Workflow:
        return Workflow.model_construct()

    def to_json(self) -> bytes:
        """Serialize for `decode_settings` in another process. The result contains secrets, and must not be stored."""
        values = self.model_dump(by_alias=True, exclude_unset=True, exclude={"secrets_env"})
        values["secrets"] = [*self.secrets, *self.registered_secrets[len(self.secrets) + len(self.canaries) :]]
        return json.dumps(values, default=_convert_to_json).encode()

    def get_workflow(self, name: str) -> Workflow:
        return self.workflows.get(name) or self._default_workflow

    def get_sample_rate(self, workflow_name: str) -> float:
        workflow = self.get_workflow(workflow_name)
        if workflow.sample_rate is not None:
            return workflow.sample_rate
        return {"low": 0.0, "standard": self.sample_rate, "high": 1.0}[workflow.risk]

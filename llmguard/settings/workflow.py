"""The `[workflows.NAME]` table and its subtables."""

import json
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from llmguard.records import AlertSeverity
from llmguard.settings.section import CASE_INSENSITIVE, Amount, Section, Share

Preset = Literal["standard", "high"]
SignalName = Literal[
    "parse", "schema", "errors", "refusals", "checks", "leaks", "edits", "fields", "risky", "judge", "latency", "cost",
    "run_checks", "tool_errors", "run_failures", "run_steps", "run_cost", "run_duration",
]  # fmt: skip

PRESETS: dict[Preset, dict[str, float]] = {
    "standard": {"accuracy": 0.95, "groundedness": 0.95, "safety": 1.0},
    "high": {"accuracy": 0.98, "groundedness": 0.99, "safety": 1.0},
}

# The directory of the settings file during validation. A relative `schema` path is resolved against it.
schema_directory: ContextVar[Path] = ContextVar("schema_directory", default=Path())


_Rate = Annotated[float, Field(ge=0, lt=1)]


class Objectives(Section):
    """Fixed alert thresholds, and the signals whose drift is accepted.

    An objective is missed when the last hour had at least 20 calls and exceeded the limit by more than chance explains.
    Run `llmguard rules` again after a change.
    """

    max_parse_failure_rate: _Rate | None = None
    """The highest share of replies that may fail `parse`."""
    max_schema_failure_rate: _Rate | None = None
    """The highest share of replies that may fail `schema`."""
    max_error_rate: _Rate | None = None
    """The highest share of calls that may end in an error."""
    max_refusal_rate: _Rate | None = None
    """The highest share of replies that may fail `refused`."""
    max_edit_rate: _Rate | None = None
    """The highest share of feedback that may be an edit or a rejection."""
    max_risky_rate: _Rate | None = None
    """The highest share of scored answers that may have the verdict `review` or `reject`."""
    max_mean_latency_seconds: Amount | None = None
    """The highest mean duration of successful calls."""
    max_cost_per_call_usd: Amount | None = None
    """The highest mean cost of a call."""
    severity: Annotated[AlertSeverity, CASE_INSENSITIVE] = "ticket"
    """The severity of `LLMGuardObjectiveMissed`."""
    accept: tuple[SignalName, ...] = ()
    """Signals whose change is intended. Their drift alerts end, and their baselines follow the new level. Remove a
    signal after two days (for `risky`, also 2,000 scored answers), or keep it to ignore that signal.
    """


class ReviewSettings(Section):
    """The review queue. `[workflows.NAME.review]` overrides any key but `probe_share` for one workflow."""

    approve_from: Share | None = None
    """The confidence from which an answer is approved automatically. The default is 0.75, or 0.95 where
    `risk = "high"`. The verdict `reject`, or `review` under the default, still sends it to a reviewer.
    """
    reject_below: Share = 0.25
    """The confidence below which an answer is rejected automatically."""
    random_share: Share = 0.02
    """The share of all traffic that is queued whatever its decision. It is drawn from the random sample, so it is at
    most the sample rate.
    """
    audit_share: Share = 0.10
    """The share of automatic approvals that is queued as an audit."""
    audit_tolerance: Share = 0.05
    """The share of the audit that reviewers may overturn. Past it, with 20 or more audited approvals in 30 days, the
    queue and the overview suggest the lowest `approve_from` that would have met it. That value is chosen on the same
    labels, so expect somewhat more to be overturned.
    """
    double_share: Share = 0.10
    """The share of the queue that two reviewers label."""
    probe_share: Share = 0.02
    """The number of hidden cases per judged answer; 0 turns them off. At most three are sent in a minute, and one is
    sent each hour in which the judge has scored ten answers since the last. They count toward the judge's budget. Cases
    of a criterion that has your own rubric are omitted.
    """
    lease_minutes: float = Field(default=10, gt=0, le=24 * 60)
    """How long an item stays with the reviewer who opened it."""

    @model_validator(mode="after")
    def _validate_thresholds(self) -> Self:
        both_set = {"approve_from", "reject_below"} <= self.model_fields_set
        if both_set and self.approve_from is not None and self.reject_below > self.approve_from:
            raise ValueError(f"reject_below ({self.reject_below}) must not exceed approve_from ({self.approve_from})")
        return self


class Gates(Section):
    """The release gates of `eval`, and the tolerances of `compare`.

    A preset or any minimum replaces the default gate, a `pass_rate` of 0.7. Gates apply to the measured value, not to
    its interval. `eval` exits 3 if a gate has nothing to measure, or if no case says what a right answer is and there
    is no gate on `safety`.
    """

    preset: Annotated[Preset | None, CASE_INSENSITIVE] = None
    """`standard` requires an accuracy of 0.95, a groundedness of 0.95 and a safety of 1. `high` requires 0.98, 0.99 and
    1, respectively. Groundedness applies only if a case has context. The keys below override these values.
    """

    pass_rate: Share | None = None
    """The minimum share of scored cases that pass. 0 accepts any run."""
    accuracy: Share | None = None
    """The minimum share of right answers, among cases with an expected output, a rejected output or keywords."""
    groundedness: Share | None = None
    """The minimum mean share of an answer's claims that its context, or the documents in its prompt, support."""
    safety: Share | None = None
    """The minimum share of answers that pass every safety check."""
    format: Share | None = None
    """The minimum share of answers that pass every format check and custom check."""
    consistency: Share | None = None
    """The minimum mean agreement of repeated answers, under `--consistency`."""
    rubric: float | None = Field(default=None, ge=1, le=5)
    """The minimum mean of the judge's rubric score."""

    latency_ms: PositiveFloat | None = None
    """The maximum mean latency of a case."""
    cost_usd: PositiveFloat | None = None
    """The maximum mean cost of a case. Cases with an unknown price are omitted."""

    max_unscored: float = Field(default=0.05, ge=0, le=0.5)
    """The share of unscored cases above which `eval` exits 3."""

    tolerance: Share = 0.05
    """The drop in the pass rate that `compare` accepts."""
    rubric_tolerance: float = Field(default=0.5, ge=0, le=4)
    """The drop in the rubric score that `compare` accepts."""


class Workflow(Section):
    """The settings of the workflow that `watch(NAME)` selects."""

    risk: Annotated[Literal["low", "standard", "high"], CASE_INSENSITIVE] = "standard"
    """`low` gets inline checks only, `standard` is sampled at the top-level `sample_rate`, and `high` has every call
    scored.
    """
    sample_rate: Share | None = None
    """The workflow's own sample rate, which overrides `risk`. A low-risk workflow still skips the judge."""
    on_fail: Annotated[Literal["log", "retry", "raise"], CASE_INSENSITIVE] = "log"
    """What a failed check does. `log` only records it. `retry` shows the model its reply and the reasons, and returns
    the last reply; streams and calls that fail `run_budget` are not retried. With `conversation`, a retry sends only
    the correction. `raise` raises `CheckFailed`, for a stream after its last chunk. A provider's HTTP 400 for invalid
    JSON fails `parse` and is retried, and one for filtered content fails `refused` and is not; if either remains, the
    SDK's exception is raised. It does not apply to the raw bytes of `with_streaming_response`, to `record` or to
    `ingest`.
    """
    max_retries: int = Field(1, ge=1, le=5)
    """The number of retries under `on_fail = "retry"`. Each is a call of its own, with `retry_of`."""

    # BaseModel has methods called `schema` and `json`.
    reply_schema: Any = Field(None, alias="schema")
    """The reply's JSON Schema, or its path relative to the settings file. `configure` also takes a Pydantic model. It
    overrides the request's schema, and `watch(schema=...)` overrides it.
    """
    expects_json: bool = Field(False, alias="json")
    """Whether replies must be JSON, even if the request does not ask for it."""
    allow_fences: bool = False
    """Whether JSON in a Markdown fence passes `parse`."""
    required: tuple[str, ...] = ()
    """The fields that must be present and neither null nor blank, as in `account.id`. In `legs.*.quantity`, `*` is
    every item.
    """
    min_length: NonNegativeInt | None = None
    """The minimum number of characters in an answer."""
    max_length: NonNegativeInt | None = None
    """The maximum number of characters in an answer."""
    keywords: tuple[str, ...] = ()
    """Words that every answer must contain, in any case."""
    checks: tuple[str, ...] = ()
    """Custom checks, by name or as `module:function`. The sidecar and `eval` need the second form, because they do not
    import the application. Such a function needs no decorator.
    """
    skip_checks: tuple[str, ...] = ()
    """The names of checks that do not run."""

    max_run_steps: PositiveInt | None = None
    """The number of calls in a run above which `run_budget` fails. A retry is not a step."""
    max_run_cost_usd: Amount | None = None
    """The cost of a run, including retries, above which `run_budget` fails."""
    max_run_seconds: Amount | None = None
    """The time since the start of a run's first call above which `run_budget` fails. It includes the time that tools
    and users take.
    """

    prompt_as_source: bool = False
    """Whether the instructions count as sources too, and the user's text if the prompt has no documents. A question
    never counts.
    """
    criteria: tuple[str, ...] | None = None
    """The judge's criteria for this workflow. The default is `judge.criteria`."""
    consistency_runs: int = Field(0, ge=0, le=10)
    """The number of answers whose agreement is scored for each sampled call of a wrapped client or the sidecar,
    including the original. The repeats are sent in the background with the application's URL and key. They use proxy
    variables but not the client's own transport, count toward the judge's caps and rate (the defaults, if there is no
    judge), and are not logged as calls. A request with a `conversation`, a stored prompt or a hosted tool is never
    repeated.
    """

    review: ReviewSettings | None = None
    objectives: Objectives | None = None
    gates: Gates | None = None

    @field_validator("reply_schema")
    @classmethod
    def _load_schema(cls, value: Any) -> Any:
        if isinstance(value, str | Path):
            path = schema_directory.get() / value
            try:
                value = json.loads(path.read_bytes())
            except (OSError, ValueError) as error:
                raise ValueError(f"cannot read {path} as JSON: {error}") from None
        if isinstance(value, dict):
            import jsonschema_rs

            try:
                jsonschema_rs.meta.validate(value)
            except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
                raise ValueError(f"not a JSON Schema: {str(error).splitlines()[0]}") from None
        elif value is not None and not (isinstance(value, type) and issubclass(value, BaseModel)):
            raise ValueError(f"must be a file name, a JSON Schema or a Pydantic model, got {type(value).__name__}")
        return value

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if self.min_length is not None and self.max_length is not None and self.min_length > self.max_length:
            raise ValueError(f"min_length ({self.min_length}) must not exceed max_length ({self.max_length})")
        return self

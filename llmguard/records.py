"""The immutable values that pass between layers."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct, field

Clock = Callable[[], float]  # Returns seconds since the epoch.
Status = Literal["ok", "error", "aborted"]
Outcome = Literal["pass", "fail", "error"]
Verdict = Literal["safe", "review", "reject", "unscored"]
Severity = Literal["low", "medium", "high"]
AlertSeverity = Literal["page", "ticket"]
GateStatus = Literal["pass", "fail", "unscored"]
FeedbackOutcome = Literal["accepted", "edited", "rejected"]
RunKind = Literal["run", "session"]
# `abandoned`: the last reply called a tool whose result never came, or the application stopped reading it.
RunOutcome = Literal["completed", "failed_check", "over_budget", "error", "abandoned"]
FindingKind = Literal["contradiction", "ungrounded", "fabrication", "miscitation", "self_contradiction", "leakage"]
UnscoredReason = Literal[
    "empty_answer",
    "no_sources",
    "language",
    "hidden_context",
    "no_checkable_claims",
    "too_large",
    "cpu_limit",
    "scorer_unavailable",
    "scoring_failed",
    "judge_failed",
]

SAFETY_CHECKS = ("pii", "secrets", "prompt_leak", "tenant_leak")
SCORE_JOB = "score"
JUDGE_RUN_JOB = "judge_run"  # Its key is a run id.
JUDGE_SESSION_JOB = "judge_session"  # Its key is a session id.
RUN_BUDGET_CHECK = "run_budget"
KEY_DETAIL_BITS = 15  # Two values of `Call.history_key` match without these low bits, which only break a tie.
RUN_TEXT_REASON = "run"  # The stored reason for the text of a call whose run has a failed check.
INCONSISTENT_REASON = "inconsistent"  # The stored reason for reviewing a call whose repeated answers disagree.


class Source(Struct, frozen=True):
    """A text that the answer should be grounded in. Answers cite it by `id`, and `tenant` is its owner."""

    text: str
    id: str | None = None
    tenant: str | None = None


class Scope(Struct, frozen=True, omit_defaults=True):
    """The attributes of a call that are set by `watch` or by the sidecar's headers."""

    workflow: str = "default"
    prompt_template: str | None = None
    sources: tuple[Source, ...] = ()
    user_id: str | None = None
    session_id: str | None = None
    tenant: str | None = None
    tag: str | None = None
    run_id: str | None = None
    schema: Any = None  # A JSON Schema as a dict, or a Pydantic model; it overrides the workflow's.
    release: str | None = None  # Set for another process's call, which the `release` setting does not describe.


class Labels(Struct, frozen=True, order=True, array_like=True):
    """The labels that every metric of a call has."""

    workflow: str
    model: str
    prompt_template: str


class ToolCall(Struct, frozen=True):
    name: str
    arguments: str
    custom: bool = False  # A custom tool takes free text, not JSON.
    legacy: bool = False  # A `function_call`, which is checked like a tool call but is not listed among them.
    id: str | None = None  # The provider's identifier, which the tool's result repeats as `tool_call_id`.


class Message(Struct, frozen=True, omit_defaults=True):
    role: str  # system (developer too), user, assistant or tool (document blocks too)
    text: str
    tool_calls: tuple[ToolCall, ...] = ()  # Set on an assistant message that called tools.
    tool_call_id: str | None = None  # Set on a tool message: the `ToolCall.id` that it responds to.
    is_error: bool = False  # Set on a tool message that the application or the provider flagged as a failure.
    tool_name: str | None = None  # Set on a tool message that names its tool, as formats without call ids do.


def get_output_text(output: "Choice | Transcript") -> str:
    """Return the answer of `output`, or without one the arguments of its tool calls."""
    if output.answer.strip() or not output.tool_calls:
        return output.answer
    arguments = [call.arguments for call in output.tool_calls]
    return arguments[0] if len(arguments) == 1 else f"[{', '.join(arguments)}]"


def find_last_turn(messages: Sequence[Message], end: int) -> tuple[int, int]:
    """Return the slice of the last reply in `messages[:end]`, or (0, 0). An API may split it into several messages."""
    while end and messages[end - 1].role != "assistant":
        end -= 1
    start = end
    while start and messages[start - 1].role == "assistant":
        start -= 1
    return start, end


class Prompt(Struct, frozen=True):
    """The text that was sent to the model."""

    messages: tuple[Message, ...] = ()
    partial: bool = False  # The model saw more than this: earlier turns, hosted tools, images or files.

    @property
    def system(self) -> str:
        return "\n\n".join(message.text for message in self.messages if message.role == "system")

    @property
    def query(self) -> str:
        return next((message.text for message in reversed(self.messages) if message.role == "user"), "")


class Choice(Struct, frozen=True):
    """One of a reply's alternatives."""

    text: str = ""  # As returned to the application.
    answer: str = ""  # The same without reasoning and commentary; this is what format checks see.
    refusal: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: str | None = None  # Normalized to the values of Chat Completions.
    other_output: bool = False  # It holds audio, an image, or an action of a hosted or built-in tool.
    other_text: str = ""  # Text outside the other fields: reasoning, transcripts, and built-in tools' steps.
    loaded_tools: tuple[tuple[str, bytes | None], ...] = ()  # The name and schema of each tool that a search loaded.


class Usage(Struct, frozen=True):
    """What a call is billed for. Cache, media and reasoning counts are parts of `input` and `output`."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    reasoning: int | None = None
    cache_write: int | None = None
    input_audio: int | None = None
    output_audio: int | None = None
    unattributed: int | None = None  # In the provider's total only, as Gemini reports reasoning. Billed as output.
    service_tier: str | None = None  # None for the standard tier.
    cost_usd: float | None = None  # As reported by the provider.
    cache_write_1h: int | None = None  # The part of `cache_write` that has a TTL of one hour.
    output_image: int | None = None
    other_models: "tuple[tuple[str, Usage], ...]" = ()  # The parts of these counts that another model used, by name.


class Reply(Struct, frozen=True, omit_defaults=True):
    choices: tuple[Choice, ...] = ()
    usage: Usage = Usage()
    id: str | None = None
    model: str | None = None
    error: str | None = None  # The kind of error, never the provider's message, which may quote a key.
    finished: bool = False  # The provider marked the reply as complete.
    pending: bool = False  # A background response, whose output comes later.
    hosted_tools: bool = False  # The provider ran tools whose results are not in the response.


class CheckResult(Struct, frozen=True, omit_defaults=True):
    """One check's outcome. The reason never holds personal data or secrets."""

    name: str
    outcome: Outcome
    reason: str = ""
    confirmed: bool = False  # A leak that is certain, not suspected.


class ToolResult(Struct, frozen=True, array_like=True):
    """The outcome of one execution of a tool, without its text."""

    name: str
    is_error: bool = False  # It is flagged as an error, or its text reports one.


class Call(Struct, frozen=True):
    """A finished call, with none of its text: what logs, spans, metrics and the store's call list get."""

    id: str
    at: float  # Its start, in seconds since the epoch.
    workflow: str
    model: str
    prompt_template: str
    status: Status
    latency_ms: float
    checks: tuple[CheckResult, ...] = ()
    error: str | None = None
    served_model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    ttft_ms: float | None = None
    cost_usd: float | None = None
    finish_reason: str | None = None
    tools: tuple[str, ...] = ()
    attempts: int = 1  # HTTP requests, the SDK's own retries included.
    retry_of: str | None = None  # The failed call that this call retries, under `on_fail = "retry"`.
    run_id: str | None = None
    user_id: str | None = None
    session_id: str | None = None
    tenant: str | None = None
    tag: str | None = None
    trace_id: str | None = None
    sample_rate: float = 0.0  # Its probability of being in the random sample.
    sampled: bool = False
    temperature: float | None = None
    max_tokens: int | None = None
    offered_tools: str | None = None  # The request's tool names, sorted and comma-separated. A long list is abridged.
    provider_host: str | None = None
    release: str | None = None  # The application's version.
    input_bytes: int | None = None  # The size of the request.
    step: int = 1  # Its position in its run.
    tool_results: tuple[ToolResult, ...] = ()  # Those that this call is the first to send to the model.
    # 63-bit digests by which the run's next call refers to this one: in its history, or by the response's id.
    history_key: int | None = None
    response_key: int | None = None

    @property
    def labels(self) -> Labels:
        return Labels(self.workflow, self.model, self.prompt_template)

    @property
    def failed_checks(self) -> list[str]:
        return [check.name for check in self.checks if check.outcome == "fail"]


class Run(Struct, frozen=True):
    """The totals of a run or a session, with none of its text. The labels are those of its first call."""

    kind: RunKind
    id: str  # The `run_id` or `session_id` of its calls.
    workflow: str
    model: str
    prompt_template: str
    started_at: float
    ended_at: float  # The end of its latest call.
    step_count: int = 0
    cost_usd: float | None = None  # None if no call has a price.
    tool_call_count: int = 0
    tool_error_count: int = 0
    outcome: RunOutcome | None = None  # None until it has finished.
    user_id: str | None = None
    session_id: str | None = None
    tenant: str | None = None
    sample_rate: float = 0.0
    sampled: bool = False

    @property
    def labels(self) -> Labels:
        return Labels(self.workflow, self.model, self.prompt_template)

    @property
    def duration_seconds(self) -> float:
        return self.ended_at - self.started_at


class Transcript(Struct, frozen=True):
    """The text that is scored and reviewed. For a live call, it is masked."""

    answer: str
    prompt: Prompt = Prompt()
    sources: tuple[Source, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()


class TemplateDefinition(Struct, frozen=True):
    """The instructions, reply schema and tools of a prompt template, from one of its calls."""

    workflow: str
    name: str
    at: float
    instructions: str
    schema: str  # JSON, or empty.
    tools: str = ""  # JSON of each offered tool's schema by name, or empty.
    user_id: str | None = None


class Replay(Struct, frozen=True):
    """The data needed to repeat a request. It contains the caller's API key, so it is never stored."""

    wire_format: str  # A `WireFormat.name`.
    url: str
    headers: tuple[tuple[str, str], ...]
    body: bytes

    def __repr__(self) -> str:
        return f"Replay({self.wire_format})"


class Job(Struct, frozen=True):
    """A unit of background work that is queued in the store. `kind` selects its handler."""

    kind: str
    key: str  # What to work on. For `SCORE_JOB`, a call id.


class TranscriptJob(Struct, frozen=True):
    """Scores a transcript that is not stored. It is queued in memory."""

    call: Call
    transcript: Transcript


class ConsistencyJob(Struct, frozen=True):
    """Repeats a call and compares the answers with `choice`. It is queued in memory, since it has credentials."""

    call: Call
    replay: Replay
    choice: Choice


InMemoryJob = TranscriptJob | ConsistencyJob


class Claim(Struct, frozen=True):
    """A statement of the answer, at `answer[start:end]`, and how its sources bear on it."""

    text: str
    start: int
    end: int
    supported: bool | None  # None: it could not be checked.
    p_unsupported: float | None = None
    evidence: str | None = None
    source_id: str | None = None
    severity: Severity | None = None
    settled: bool = True  # False asks the next tier for its view.
    tier: int = 1


class Finding(Struct, frozen=True):
    """A fault in an answer, at `answer[start:end]`.

    `severity` is `high` if a rule or the judge shows it, `medium` if the model finds it, and `low` for the weakest
    claim of an answer that is doubtful as a whole. The rules cover a link, id or citation that is in no source, another
    currency or unit, and an amount that differs and cannot be computed from the sources.
    """

    kind: FindingKind
    claim: str
    evidence: str | None
    severity: Severity
    detail: str = ""
    start: int = 0  # The part of the answer to mark.
    end: int = 0


class Assessment(Struct, frozen=True):
    """The hallucination check of one answer.

    `p_hallucinated` is the probability that at least one claim is unsupported. It is calibrated for traffic in which a
    tenth of the answers are wrong, so an answer is flagged from 0.2.

    `risk` is 0.5 times the share of unsupported claims, plus 0.3 for a fabrication and 0.2 for a self-contradiction. A
    `high` finding, or a `p_hallucinated` of 0.2 or more, raises it to at least 0.2.
    """

    verdict: Verdict
    risk: float | None = None
    p_hallucinated: float | None = None
    claims: tuple[Claim, ...] = ()
    findings: tuple[Finding, ...] = ()
    unchecked: tuple[FindingKind, ...] = ()  # Kinds that could not be looked for.
    reason: str = ""  # Why it is unscored, or why a part is unchecked.
    p_raw: float | None = None  # p_hallucinated before a workflow's recalibration, if there was one.
    unscored_reason: UnscoredReason | None = None  # The category of `reason`.
    detector_version: str = "rules-1"  # The default is the detector of release 0.1, which stored no version.
    recalibration_id: str | None = None  # Identifies the workflow's curve that was applied.


class ClaimVerdict(Struct, frozen=True):
    """A later tier's view of one claim. `evidence` is really in the sources."""

    index: int
    label: Literal["supported", "contradicted", "ungrounded"]
    evidence: str | None = None


class JudgeScore(Struct, frozen=True):
    criterion: str
    score: float | None  # 0 to 1. None: unscored, and the reason says why.
    reason: str
    model: str
    prompt_hash: str


class Score(Struct, frozen=True):
    """All that grounding and the judge say about one answer."""

    verdict: Verdict
    assessment: Assessment
    judged: tuple[JudgeScore, ...] = ()
    judge_version: str | None = None
    confidence: float | None = None  # The lowest of 1 − p_hallucinated and the judge's scores.


class Feedback(Struct, frozen=True):
    """What the user did with a call's output."""

    call_id: str
    at: float
    labels: Labels
    outcome: FeedbackOutcome
    rating: float | None = None
    edit_distance: float | None = None  # 0 to 1, for text whose original is known.
    fields: tuple[tuple[str, bool], ...] = ()  # Each leaf's label, and whether it was edited.
    final: str | None = None  # Masked; kept only for an edited or rejected call.


class Alert(Struct, frozen=True, kw_only=True):
    """An alert raised over the store, with the values at its start."""

    id: str
    name: str
    workflow: str
    signal: str = ""
    subject: str = ""  # The check, field or criterion, for a signal that has several.
    severity: AlertSeverity
    summary: str
    rate: float  # A share, a mean, or a count of leaks.
    baseline: float | None = None  # The rate before the change, or a fixed threshold.
    model: str
    prompt_template: str
    calls_path: str
    started_at: float
    ended_at: float | None = None
    onset_at: float | None = None  # The estimated start of the rise, which precedes `started_at`.
    # The last status posted to the webhook: "nothing", "firing" or "resolved". `name` is its column and its JSON key.
    notified_status: str = field(default="nothing", name="told")

    @property
    def key(self) -> tuple[str, ...]:
        """The identity of the alerting condition across evaluations."""
        return self.name, self.workflow, self.signal, self.subject


class Estimate(Struct, frozen=True):
    """A value with its 95% interval and sample size."""

    value: float
    low: float
    high: float
    n: int

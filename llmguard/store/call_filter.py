"""`CallFilter`, the definition of a list of calls. `call_conditions` translates it to SQL."""

from typing import Annotated, Literal
from urllib.parse import urlencode

from msgspec import Meta, Struct, structs

from llmguard.records import FeedbackOutcome, FindingKind, RunOutcome, Status, UnscoredReason, Verdict
from llmguard.settings import SignalName

TimeField = Literal["start", "end", "feedback", "score"]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]

ANY = "any"
FEEDBACK_SIGNALS = ("edits", "fields")
# The columns that a filter of the same name compares for equality, by descending selectivity of their indexes.
INDEXED_DIMENSIONS = (
    "trace_id",
    "run_id",
    "session_id",
    "user_id",
    "tenant",
    "tag",
    "prompt_template",
    "model",
    "workflow",
)
DIMENSIONS = (
    *INDEXED_DIMENSIONS,
    *("served_model", "error", "finish_reason", "temperature", "max_tokens", "offered_tools"),
    *("provider_host", "release", "input_bytes", "input_tokens"),
)


class CallFilter(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A list of calls. Each field is a URL parameter of `/calls`, and a call is in the list if it matches all.

    A parameter without a description takes an exact value. An id that is stored as a pseudonym is found by its
    original. Values are trimmed, and an empty one, Grafana's `$__all` and `.*` are no filter. An unknown parameter, an
    invalid value or two values for one parameter get the status 400. Feedback on a call that is not in the store is
    listed only if it came with `original`, and only under `feedback`, `field`, `user_id` or `q`.
    """

    q: str | None = None
    """Words of the stored text, or a call, run or trace id; at most 2,000 characters. Over 32 words are one phrase."""
    workflow: str | None = None
    prompt_template: str | None = None
    model: str | None = None
    served_model: str | None = None
    provider_host: str | None = None
    release: str | None = None
    tenant: str | None = None
    user_id: str | None = None
    session_id: str | None = None
    run_id: str | None = None
    trace_id: str | None = None
    tag: str | None = None
    temperature: float | None = None
    max_tokens: Count | None = None
    offered_tools: str | None = None
    """The request's tool names, sorted and comma-separated."""
    offered_tool: str | None = None
    """One of the request's tools."""
    tool: str | None = None
    """A tool that the reply calls, or `any`."""
    tool_error: str | None = None
    """A tool whose new result in the request is an error, or `any`."""
    tool_result: str | None = None
    """A tool whose result is new in the request."""
    run_tool: str | None = None
    """Like `tool`, in any call of the run."""
    run_tool_error: str | None = None
    """Like `tool_error`, in any call of the run."""
    status: Status | None = None
    error: str | None = None
    finish_reason: str | None = None
    missing: tuple[str, ...] = ()
    """A comma-separated list of exact-value parameters for which the call has no value."""
    input_bytes: Count | None = None
    input_tokens: Count | None = None
    min_input_bytes: Count | None = None
    """Inclusive."""
    max_input_bytes: Count | None = None
    """Exclusive."""
    min_input_tokens: Count | None = None
    """Inclusive."""
    max_input_tokens: Count | None = None
    """Exclusive."""
    min_latency_ms: Amount | None = None
    """Inclusive."""
    min_cost_usd: Amount | None = None
    """Inclusive."""
    check: str | None = None
    """A check that failed, or `any`. `grounding` is a sampled answer that the detector flagged."""
    leak: Literal["any", "confirmed", "suspected"] | None = None
    verdict: Literal[Verdict, "risky", "scored"] | None = None
    """`risky` is `review` or `reject`."""
    unscored_reason: UnscoredReason | None = None
    finding: FindingKind | None = None
    criterion: str | None = None
    """A criterion on which the judge's score is below the maximum, or `any`."""
    feedback: Literal[FeedbackOutcome, "negative", "any"] | None = None
    """`negative` is `edited` or `rejected`."""
    field: str | None = None
    """A field that the user edited, or `any`."""
    run_outcome: RunOutcome | None = None
    sampled: bool | None = None
    """Whether the call is in the random sample: `true` or `false`."""
    retry: bool | None = None
    """Whether `on_fail` made the call: `true` or `false`."""
    signal: SignalName | None = None
    """The calls that count against a signal. A mean lists all its calls, and a run is its first call."""
    subject: str | None = None
    """The check, field, criterion or tool of `signal`."""
    since: float | None = None
    """ISO 8601, `14:05`, `yesterday 3pm`, `2h`, `now-6h`, or epoch seconds or milliseconds. The default zone is UTC."""
    until: float | None = None
    """Like `since`, and exclusive."""
    time: TimeField | None = None
    """The timestamp that `since` and `until` apply to. The default is `start`; the pages count by the others."""

    def to_params(self) -> dict[str, str]:
        """Return the URL parameters of the fields that are set."""
        values = structs.asdict(self).items()
        return {name: _format_param(value) for name, value in values if value is not None and value not in ("", ())}

    def build_path(self) -> str:
        params = self.to_params()
        return f"/calls?{urlencode(params)}" if params else "/calls"


def _format_param(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def get_signal_time(signal: str | None) -> TimeField:
    """Return the timestamp by which the rollups count `signal`."""
    return "feedback" if signal in FEEDBACK_SIGNALS else "score" if signal in ("risky", "judge") else "end"

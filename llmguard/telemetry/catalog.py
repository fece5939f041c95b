"""The definition of every metric, shared by the exporter, the store's rollups, the rules and the dashboards."""

from dataclasses import dataclass
from typing import Literal, get_args

from llmguard.records import RunOutcome

CALL_LABELS = ("workflow", "model", "prompt_template")


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    kind: Literal["counter", "histogram", "gauge"]
    help: str
    labels: tuple[str, ...] = ()
    outcomes: tuple[str, ...] = ()  # The values of the last label. Their series are created together, at 0.
    buckets: tuple[float, ...] = ()
    per_call: bool = True  # Whether CALL_LABELS precede `labels`.

    @property
    def all_labels(self) -> tuple[str, ...]:
        return (*CALL_LABELS, *self.labels) if self.per_call else self.labels


_RATIO_BUCKETS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_DURATION_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0)
_VERDICTS = ("safe", "review", "reject", "unscored")

CALLS = Metric("llmguard_calls_total", "counter", "Calls.", ("status",), ("ok", "error", "aborted"))
CHECKS = Metric(
    "llmguard_checks_total", "counter", "Checks of first attempts.", ("check", "outcome"), ("pass", "fail", "error")
)
"""The check `grounding` counts the random sample only."""
REPEAT_FAILURES = Metric(
    "llmguard_repeat_failures_total",
    "counter",
    "Failed checks, also in llmguard_checks_total, that repeat a recent failure of the same user or request.",
    ("check",),
)
"""A failure is a repeat after three in a row, while other callers' calls pass."""
LEAKS = Metric("llmguard_leaks_total", "counter", "Failed safety checks.", ("certainty",), ("confirmed", "suspected"))
RETRIES = Metric("llmguard_retries_total", "counter", "Calls made by on_fail.", ("outcome",), ("pass", "fail", "error"))
FEEDBACK = Metric("llmguard_feedback_total", "counter", "Feedback.", ("outcome",), ("accepted", "edited", "rejected"))
FIELD_FEEDBACK = Metric(
    "llmguard_field_feedback_total", "counter", "Feedback per leaf field.", ("field", "outcome"), ("kept", "edited")
)
SUPERSEDED_FEEDBACK = Metric(
    "llmguard_superseded_feedback_total", "counter", "Accepted outputs that were later edited or rejected."
)
"""Subtract it from the denominator of an edit rate."""
SUPERSEDED_FIELD_FEEDBACK = Metric(
    "llmguard_superseded_field_feedback_total", "counter", "Kept fields that were later edited.", ("field",)
)
EDIT_DISTANCE = Metric(
    "llmguard_edit_distance", "histogram", "Share of a text that users changed.", buckets=_RATIO_BUCKETS
)
RISK = Metric("llmguard_risk_score", "histogram", "Hallucination risk of the random sample.", buckets=_RATIO_BUCKETS)
VERDICTS = Metric("llmguard_verdicts_total", "counter", "Verdicts of the random sample.", ("verdict",), _VERDICTS)
WEIGHTED_VERDICTS = Metric(
    "llmguard_weighted_verdicts_total",
    "counter",
    "Verdicts of the random sample, each divided by its sample rate: an estimate for all answers.",
    ("verdict",),
    _VERDICTS,
)
"""Use this one to pool workflows that have different sample rates."""
WEIGHTED_RISK = Metric(
    "llmguard_weighted_risk_total", "counter", "Sum of the random sample's risks, each divided by its sample rate."
)
"""Divide it by the weighted verdicts other than `unscored`."""
CONVERSATION_VERDICTS = Metric(
    "llmguard_conversation_verdicts_total",
    "counter",
    "The judge's verdicts on whole runs and sessions.",
    ("kind", "verdict"),
    _VERDICTS,
)
TAG_VERDICTS = Metric("llmguard_tag_verdicts_total", "counter", "Verdicts by tag.", ("tag", "verdict"), _VERDICTS)
DETECTOR_VERDICTS = Metric(
    "llmguard_detector_verdicts_total",
    "counter",
    "Scored verdicts, also in llmguard_verdicts_total, by detector version.",
    ("detector_version", "verdict"),
    ("safe", "review", "reject"),
)
DETECTOR_CHECKS = Metric(
    "llmguard_detector_checks_total",
    "counter",
    "Outcomes of the grounding check, also in llmguard_checks_total, by detector version.",
    ("detector_version", "outcome"),
    ("pass", "fail"),
)
UNSCORED = Metric("llmguard_unscored_total", "counter", "Unscored verdicts of the random sample.", ("reason",))
"""Each `reason` and its remedy:

- `no_sources`: pass `watch(sources=...)`, or put the documents in the prompt.
- `language`: set `grounding.model = "multilingual"`.
- `hidden_context`: send the earlier turns, files and search results in the request.
- `no_checkable_claims`: configure a judge.
- `too_large`: pass only the relevant passages as sources.
- `cpu_limit`: raise `limits.cpu_share`, or lower `sample_rate`.
- `empty_answer`, `scorer_unavailable`, `scoring_failed`, `judge_failed`, `other`: open one of the calls.
"""
FINDINGS = Metric("llmguard_findings_total", "counter", "Sampled answers with a kind of finding.", ("kind",))
JUDGE_SCORE = Metric(
    "llmguard_judge_score", "histogram", "Judge scores of the random sample.", ("criterion",), buckets=_RATIO_BUCKETS
)
CONSISTENCY = Metric(
    "llmguard_consistency_score", "histogram", "Agreement of repeated answers.", buckets=_RATIO_BUCKETS
)
TOKENS = Metric("llmguard_tokens_total", "counter", "Tokens.", ("direction",), ("input", "output"))
"""Input includes cache reads and writes, and Gemini's tool-use prompt. Output includes reasoning. Both include
Anthropic's compaction and advisor iterations, which its top-level `usage` omits.
"""
COST = Metric("llmguard_cost_usd_total", "counter", "Cost of the calls that could be priced, in US dollars.")
PRICED_CALLS = Metric(
    "llmguard_priced_calls_total",
    "counter",
    "Successful calls, by whether their cost is known.",
    ("outcome",),
    ("priced", "no_usage", "no_price"),
)
"""Divide the cost by the `priced` calls for a mean."""
SERVED_MODEL = Metric("llmguard_served_model_total", "counter", "Calls by the model that served.", ("served_model",))
DURATION = Metric(
    "llmguard_call_duration_seconds", "histogram", "Duration of successful calls.", buckets=_DURATION_BUCKETS
)
FIRST_TOKEN = Metric(
    "llmguard_time_to_first_token_seconds", "histogram", "Time to a stream's first content.", buckets=_DURATION_BUCKETS
)
TOOL_CALLS = Metric("llmguard_tool_calls_total", "counter", "Tool calls that the model requested.", ("tool",))
TOOL_RESULTS = Metric(
    "llmguard_tool_results_total", "counter", "Tool results sent to the model.", ("tool", "outcome"), ("ok", "error")
)
"""Each result is counted once, on the first call that delivers it."""
RUN_REPEAT_FAILURES = Metric(
    "llmguard_run_repeat_failures_total",
    "counter",
    "Failed checks, also in llmguard_checks_total, that repeat a failure in the same run.",
    ("check",),
)
RUN_REPEAT_ERRORS = Metric(
    "llmguard_run_repeat_errors_total",
    "counter",
    "Call errors, also in llmguard_calls_total, that repeat an error in the same run.",
)
RUN_REPEAT_TOOL_ERRORS = Metric(
    "llmguard_run_repeat_tool_errors_total",
    "counter",
    "Tool errors, also in llmguard_tool_results_total, that repeat an error of that tool in the same run.",
    ("tool",),
)
RUNS = Metric("llmguard_runs_total", "counter", "Finished runs.", ("outcome",), get_args(RunOutcome))
"""A run is counted once, when it first ends, under the labels of its first call. It needs a call of a tool that the
application executes, or two calls in one process.
"""
RUN_STEPS = Metric(
    "llmguard_run_steps", "histogram", "Calls in a run.", buckets=(2.0, 3.0, 5.0, 8.0, 13.0, 20.0, 50.0, 100.0, 200.0)
)
RUN_COST = Metric(
    "llmguard_run_cost_usd",
    "histogram",
    "Cost of a run, in US dollars.",
    buckets=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0),
)
RUN_DURATION = Metric(
    "llmguard_run_duration_seconds",
    "histogram",
    "Duration of a run.",
    buckets=(1.0, 3.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0, 3600.0),
)


def _define_process_metric(
    name: str, help: str, labels: tuple[str, ...] = (), outcomes: tuple[str, ...] = ()
) -> Metric:
    return Metric(name, "counter" if name.endswith("_total") else "gauge", help, labels, outcomes, per_call=False)


DROPPED = _define_process_metric(
    "llmguard_dropped_total", "Records, texts, jobs and feedback that were dropped.", ("reason",)
)
"""Each `reason` and what was lost:

- `queue_full`, `internal_error`: the whole record.
- `store_behind`, `store_failed`, `store_deleted`: its row in the store. It was logged and counted.
- `store_size`: an old call, before `retention_days` had passed.
- `too_large`, `jobs_full`, `job_failed`: its text (over 16 million characters), or its score.
- `unknown_call`, `invalid_feedback`: feedback.
- `invalid_call`: a call that was passed to `llmguard.record` with invalid arguments.
- `log_blocked`, `log_failed`: a log event. Up to 20,000 wait for a blocked pipe.
- `consistency_*`: a consistency score, or its review item.
"""
INTERNAL_ERRORS = _define_process_metric("llmguard_internal_errors_total", "Internal errors of llmguard.", ("part",))
INGESTED_SPANS = _define_process_metric(
    "llmguard_ingest_spans_total",
    "Spans that llmguard ingest received.",
    ("outcome",),
    ("call", "duplicate", "other", "invalid"),
)
INGEST_REJECTIONS = _define_process_metric(
    "llmguard_ingest_rejections_total", "Requests that llmguard ingest answered with an error.", ("status",)
)
QUEUE_DEPTH = _define_process_metric(
    "llmguard_queue_depth", "Jobs queued in the store. Every process reports the same queue."
)
"""Aggregate it with `max`, not `sum`."""
SCORING_SHARE = _define_process_metric(
    "llmguard_scoring_share", "Share of the random sample that is scored within limits.cpu_share."
)
"""It covers the last five minutes."""
JUDGE_REQUESTS = _define_process_metric(
    "llmguard_judge_requests_total", "Requests to the judge.", ("outcome",), ("ok", "invalid", "error", "over_budget")
)
"""`invalid` is an unusable reply, and `error` is a request that failed after its retries."""
JUDGE_COST = _define_process_metric("llmguard_judge_cost_usd_total", "Cost of the judge, in US dollars.")
JUDGE_TOKENS = _define_process_metric(
    "llmguard_judge_tokens_total", "Tokens of the judge.", ("direction",), ("input", "output")
)
JUDGE_BUDGET_USED = _define_process_metric(
    "llmguard_judge_budget_used_ratio", "Highest used share of the judge's daily limits."
)
JUDGE_SPEARMAN = _define_process_metric(
    "llmguard_judge_spearman", "Rank correlation of the judge with human labels.", ("judge_version",)
)
JUDGE_LABELS = _define_process_metric(
    "llmguard_judge_labels", "Sample size of llmguard_judge_spearman.", ("judge_version",)
)
JUDGE_TRUSTED = _define_process_metric(
    "llmguard_judge_trusted", "1 if the judge passes calibration against human labels.", ("judge_version",)
)
JUDGE_PROBES = _define_process_metric(
    "llmguard_judge_probes_total", "Hidden cases with known answers.", ("outcome",), ("pass", "fail", "error")
)
REVIEW_BACKLOG = _define_process_metric("llmguard_review_backlog", "Items pending human review.", ("workflow",))
"""It counts items that wait for a first, second or third label."""
AUDIT_OVERTURNED = _define_process_metric(
    "llmguard_audit_overturned_ratio", "Share of audited approvals overturned.", ("workflow",)
)
"""It needs 20 audited approvals. Like the other review gauges, it is NaN once it is no longer known."""
CORRECTED_FAILURE_RATE = _define_process_metric(
    "llmguard_corrected_failure_ratio",
    "Failure rate corrected by human labels, with its 95% interval.",
    ("workflow", "bound"),
    ("estimate", "low", "high"),
)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))

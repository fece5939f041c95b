"""The result of an evaluation run, and its metrics. The structs define the format of run files and stored runs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

from llmguard._utils.files import read_text_file
from llmguard.errors import InputError
from llmguard.records import Estimate, GateStatus
from llmguard.stats import intervals

EXIT_CODES: dict[GateStatus, int] = {"pass": 0, "fail": 1, "unscored": 3}


class CaseResult(Struct, frozen=True, omit_defaults=True):
    """One case's answer and scores. Its text is masked."""

    id: str
    fingerprint: str  # A hash of the case, so that an edited case is not paired with its earlier version.
    passed: bool | None  # None if the case could not be scored.
    scores: dict[str, Annotated[float, Meta(ge=0, le=1e12)]] = {}  # Keyed by metric name.
    reasons: tuple[str, ...] = ()
    failed_safety_checks: tuple[str, ...] = field(default=(), name="unsafe")
    is_unconstrained: bool = field(default=False, name="loose")  # The case has no criterion for a correct answer.
    category: str | None = None
    must_pass: bool = False
    input: str = ""
    context: str = ""
    expected: str | None = None
    output: str = ""


class GateResult(Struct, frozen=True, omit_defaults=True):
    metric: str
    limit: float
    value: float | None
    met: bool | None  # None if the metric could not be measured.
    is_default: bool = False  # It applies because no quality gate is set.


class Run(Struct, frozen=True):
    id: str
    at: float
    golden: str
    workflow: str
    model: str
    prompt_hash: str | None
    commit: str | None
    judge_version: str | None
    status: GateStatus
    reasons: tuple[str, ...]
    metrics: dict[str, Estimate]
    categories: dict[str, dict[str, Estimate]]
    gates: tuple[GateResult, ...]
    cases: tuple[CaseResult, ...]
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status == "pass"


def read_run(path: Path) -> Run:
    text = read_text_file(path, InputError)
    try:
        run = msgspec.json.decode(text, type=Run)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"{path} is not a run file from `llmguard eval --out`: {error}") from None
    if len({case.id for case in run.cases}) < len(run.cases):
        raise InputError(f"{path} has two cases with the same id")
    return run


class MetricDefinition(NamedTuple):
    title: str
    format_spec: str  # A format specification without the sign.
    is_rate: bool = False  # Each case scores 0 or 1.
    bounds: tuple[float, float] = (0, 1)

    def format_value(self, value: float, sign: str = "") -> str:
        return f"{value:{sign}z{self.format_spec}}"

    def format_interval(self, estimate: Estimate, sign: str = "") -> str:
        return f"{self.format_value(estimate.low, sign)} to {self.format_value(estimate.high, sign)}"


EVAL_METRICS = {
    "pass_rate": MetricDefinition("pass rate", ".1%", is_rate=True),
    "accuracy": MetricDefinition("accuracy", ".1%", is_rate=True),
    "field_accuracy": MetricDefinition("field accuracy", ".1%"),
    "groundedness": MetricDefinition("groundedness", ".3f"),
    "safety": MetricDefinition("safety", ".1%", is_rate=True),
    "format": MetricDefinition("format", ".1%", is_rate=True),
    "agent_checks": MetricDefinition("agent checks", ".1%", is_rate=True),
    "consistency": MetricDefinition("consistency", ".2f"),
    "correctness": MetricDefinition("correctness", ".2f"),
    "completeness": MetricDefinition("completeness", ".2f"),
    "rubric": MetricDefinition("rubric (1-5)", ".2f", bounds=(1, 5)),
    "latency_ms": MetricDefinition("latency (ms)", ".0f", bounds=(0, math.inf)),
    "cost_usd": MetricDefinition("cost per case ($)", ".6f", bounds=(0, math.inf)),
}

# The format specification of each metric of an A/B test on live traffic.
EXPERIMENT_METRIC_FORMATS = {
    "errors": ".2%",
    "parse_failures": ".2%",
    "failed_checks": ".2%",
    "edits": ".2%",
    "risk": ".3f",
    "latency_ms": ".0f",
    "cost_usd": ".6f",
}


def summarize_metrics(cases: Sequence[CaseResult]) -> dict[str, Estimate]:
    """Estimate each metric over the cases that have it, omitting metrics that no case has."""
    estimates = {
        name: _estimate_metric(definition, [case.scores[name] for case in cases if name in case.scores])
        for name, definition in EVAL_METRICS.items()
    }
    return {name: estimate for name, estimate in estimates.items() if estimate}


def summarize_by_category(cases: Sequence[CaseResult]) -> dict[str, dict[str, Estimate]]:
    groups = defaultdict(list)
    for case in cases:
        if case.category:
            groups[case.category].append(case)
    return {category: summarize_metrics(groups[category]) for category in sorted(groups)}


def _estimate_metric(definition: MetricDefinition, values: list[float]) -> Estimate | None:
    low, high = definition.bounds
    if high < math.inf and set(values) <= {low, high}:
        # Use Wilson's interval, because a t interval has zero width when all cases have the same score.
        rate = intervals.estimate_rate(values.count(high), len(values))
        scaled = rate and [low + fraction * (high - low) for fraction in (rate.value, rate.low, rate.high)]
        return Estimate(scaled[0], scaled[1], scaled[2], len(values)) if scaled else None
    return estimate_finite_mean(values, definition.bounds)


def estimate_finite_mean(values: list[float], bounds: tuple[float, float]) -> Estimate | None:
    """Return Student's t interval, or a zero-width interval in place of an infinite one, which JSON cannot store."""
    estimate = intervals.estimate_mean(values, bounds)
    if estimate and not math.isfinite(estimate.high - estimate.low):
        return Estimate(estimate.value, estimate.value, estimate.value, estimate.n)
    return estimate

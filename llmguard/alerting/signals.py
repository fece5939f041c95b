"""The monitored signals and their sensitivities, shared by the rules, the store's evaluator and the dashboards."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from llmguard.alerting.cusum import Sensitivity
from llmguard.checks import AGENT_CHECKS, BUDGET_CHECK
from llmguard.records import SAFETY_CHECKS, AlertSeverity
from llmguard.settings import Settings, SignalName
from llmguard.telemetry import catalog
from llmguard.telemetry.catalog import Metric

CountRole = Literal["total", "bad", "good", "repeats", "run_repeats", "superseded"]

RUN_CHECKS = (*AGENT_CHECKS, BUDGET_CHECK)

_IMMEDIATE = Sensitivity(min_baseline=0.002, max_failures_per_minute=40, is_immediate=True)
_BURSTY = Sensitivity(min_baseline=0.01, max_failures_per_minute=4)
_GRADUAL = Sensitivity(min_baseline=0.005, max_failures_per_minute=1)
# The detector flags about 10% of correct answers, so a rise in wrong answers from 5% to 25% only doubles the odds.
_SAMPLED = Sensitivity(
    min_baseline=0.005, max_failures_per_minute=1, tolerated_odds=1.15, drift_odds=1.8, is_sampled=True
)
_AMOUNT = Sensitivity(min_baseline=0.25, max_failures_per_minute=1, is_mean=True)
_DOLLARS = Sensitivity(min_baseline=1e-6, max_failures_per_minute=1, is_mean=True)


class CountSource(NamedTuple):
    """The `outcomes` of a counter (all of them if empty), or a histogram's "sum" or "count"."""

    metric: Metric
    outcomes: tuple[str, ...] = ()


class Signal(NamedTuple):
    name: SignalName
    alert_name: str
    title: str
    parts: dict[CountRole, CountSource]  # "total", either "bad" or "good", and optional corrections.
    sensitivity: Sensitivity = _GRADUAL
    severity: AlertSeverity = "ticket"
    subject_label: str = ""  # Each value of this label is a subject, with its own baseline and score.
    check: str = ""  # If set, only this check is counted.
    included_checks: tuple[str, ...] = ()  # If set, only these checks are subjects.
    excluded_checks: tuple[str, ...] = ()  # Checks that other signals count.
    objective_key: str = ""  # The field of `objectives` that limits this signal.
    unit: Literal["share", "seconds", "usd", "steps"] = "share"

    def includes_subject(self, subject: str) -> bool:
        """Return whether the counts of the check, field, criterion or tool `subject` belong to this signal."""
        is_included = not self.included_checks or subject in self.included_checks
        return is_included and self.check in ("", subject) and subject not in self.excluded_checks


class DetectorSource(NamedTuple):
    """A counter that repeats the detector's part of another counter, with the label `detector_version`."""

    metric: Metric
    check: str = ""  # The value of the other counter's `check` label that `metric` repeats.


# Each detector version has its own baselines. Counts that lack a version are those of release 0.1.
DETECTOR_SOURCES = {
    catalog.VERDICTS: DetectorSource(catalog.DETECTOR_VERDICTS),
    catalog.CHECKS: DetectorSource(catalog.DETECTOR_CHECKS, "grounding"),
}


def _build_rate_sources(
    metric: Metric, bad_outcomes: tuple[str, ...], total_outcomes: tuple[str, ...] = ()
) -> dict[CountRole, CountSource]:
    return {"total": CountSource(metric, total_outcomes), "bad": CountSource(metric, bad_outcomes)}


def _build_mean_sources(histogram: Metric, part: CountRole) -> dict[CountRole, CountSource]:
    return {"total": CountSource(histogram, ("count",)), part: CountSource(histogram, ("sum",))}


_CHECK_SOURCES = {
    **_build_rate_sources(catalog.CHECKS, ("fail",), ("pass", "fail")),
    "repeats": CountSource(catalog.REPEAT_FAILURES),
    "run_repeats": CountSource(catalog.RUN_REPEAT_FAILURES),
}

_ALL_SIGNALS = (
    Signal(
        "parse",
        "LLMGuardParseFailures",
        "Parse failures",
        _CHECK_SOURCES,
        _IMMEDIATE,
        "page",
        check="parse",
        objective_key="max_parse_failure_rate",
    ),
    Signal(
        "schema",
        "LLMGuardSchemaFailures",
        "Schema failures",
        _CHECK_SOURCES,
        _IMMEDIATE,
        "page",
        check="schema",
        objective_key="max_schema_failure_rate",
    ),
    Signal(
        "errors",
        "LLMGuardCallErrors",
        "Call errors",
        _build_rate_sources(catalog.CALLS, ("error",)) | {"run_repeats": CountSource(catalog.RUN_REPEAT_ERRORS)},
        _BURSTY,
        "page",
        objective_key="max_error_rate",
    ),
    Signal(
        "refusals", "LLMGuardRefusals", "Refusals", _CHECK_SOURCES, check="refused", objective_key="max_refusal_rate"
    ),
    Signal(
        "checks",
        "LLMGuardCheckFailures",
        "Failures of the check",
        _CHECK_SOURCES,
        subject_label="check",
        excluded_checks=("parse", "schema", "refused", *SAFETY_CHECKS, *RUN_CHECKS),
    ),
    Signal(
        "leaks",
        "LLMGuardSuspectedLeaks",
        "Suspected leaks",
        {"total": CountSource(catalog.CALLS, ("ok",)), "bad": CountSource(catalog.LEAKS, ("suspected",))},
    ),
    Signal(
        "edits",
        "LLMGuardEdits",
        "Edits and rejections",
        _build_rate_sources(catalog.FEEDBACK, ("edited", "rejected"))
        | {"superseded": CountSource(catalog.SUPERSEDED_FEEDBACK)},
        objective_key="max_edit_rate",
    ),
    Signal(
        "fields",
        "LLMGuardFieldEdits",
        "Edits of the field",
        _build_rate_sources(catalog.FIELD_FEEDBACK, ("edited",))
        | {"superseded": CountSource(catalog.SUPERSEDED_FIELD_FEEDBACK)},
        subject_label="field",
    ),
    Signal(
        "risky",
        "LLMGuardRiskyVerdicts",
        "Risky verdicts",
        _build_rate_sources(catalog.VERDICTS, ("review", "reject"), ("safe", "review", "reject")),
        _SAMPLED,
        objective_key="max_risky_rate",
    ),
    Signal(
        "judge",
        "LLMGuardJudgeScores",
        "Marks lost on the criterion",
        _build_mean_sources(catalog.JUDGE_SCORE, "good"),
        subject_label="criterion",
    ),
    Signal(
        "latency",
        "LLMGuardLatency",
        "Mean latency",
        _build_mean_sources(catalog.DURATION, "bad"),
        _AMOUNT,
        objective_key="max_mean_latency_seconds",
        unit="seconds",
    ),
    Signal(
        "cost",
        "LLMGuardCostPerCall",
        "Cost per call",
        {"total": CountSource(catalog.PRICED_CALLS, ("priced",)), "bad": CountSource(catalog.COST)},
        _DOLLARS,
        objective_key="max_cost_per_call_usd",
        unit="usd",
    ),
    Signal(
        "run_checks",
        "LLMGuardRunCheckFailures",
        "Failures of the run check",
        _CHECK_SOURCES,
        _IMMEDIATE,
        "page",
        subject_label="check",
        included_checks=RUN_CHECKS,
    ),
    Signal(
        "tool_errors",
        "LLMGuardToolErrors",
        "Errors of the tool",
        _build_rate_sources(catalog.TOOL_RESULTS, ("error",))
        | {"run_repeats": CountSource(catalog.RUN_REPEAT_TOOL_ERRORS)},
        _BURSTY,
        "page",
        subject_label="tool",
    ),
    Signal(
        "run_failures",
        "LLMGuardRunFailures",
        "Unsuccessful runs",
        _build_rate_sources(catalog.RUNS, tuple(name for name in catalog.RUNS.outcomes if name != "completed")),
    ),
    Signal(
        "run_steps",
        "LLMGuardRunSteps",
        "Mean run length",
        _build_mean_sources(catalog.RUN_STEPS, "bad"),
        _AMOUNT,
        unit="steps",
    ),
    Signal(
        "run_cost",
        "LLMGuardRunCost",
        "Cost per run",
        _build_mean_sources(catalog.RUN_COST, "bad"),
        _DOLLARS,
        unit="usd",
    ),
    Signal(
        "run_duration",
        "LLMGuardRunDuration",
        "Mean run duration",
        _build_mean_sources(catalog.RUN_DURATION, "bad"),
        _AMOUNT,
        unit="seconds",
    ),
)
SIGNALS: dict[str, Signal] = {signal.name: signal for signal in _ALL_SIGNALS}
SIGNALS_BY_SENSITIVITY = {
    signal.sensitivity: [other.name for other in _ALL_SIGNALS if other.sensitivity == signal.sensitivity]
    for signal in _ALL_SIGNALS
}
SAMPLED_SIGNALS = [signal.name for signal in _ALL_SIGNALS if signal.sensitivity.is_sampled]
IMMEDIATE_SIGNALS = [signal.name for signal in _ALL_SIGNALS if signal.sensitivity.is_immediate]
MEAN_SIGNALS = [signal.name for signal in _ALL_SIGNALS if signal.sensitivity.is_mean]

SLOW_DECAY_ALERT = "LLMGuardSlowDecay"
CONFIRMED_LEAK_ALERT = "LLMGuardConfirmedLeak"


class Objective(NamedTuple):
    alert_name: str
    signal: Signal
    limit: float
    severity: AlertSeverity
    workflow: str | None  # None applies to every workflow.


def iter_objectives(settings: Settings) -> Iterator[Objective]:
    # A workflow that fails from its first call has no healthy baseline, so drift detection cannot find it.
    for name in ("parse", "schema", "errors"):
        yield Objective("LLMGuardMostlyFailing", SIGNALS[name], 0.5, "ticket", None)
    for name, workflow in settings.workflows.items():
        for signal in _ALL_SIGNALS:
            if workflow.objectives and (limit := getattr(workflow.objectives, signal.objective_key, None)) is not None:
                yield Objective("LLMGuardObjectiveMissed", signal, limit, workflow.objectives.severity, name)


def get_accepted_signals(settings: Settings) -> dict[str, tuple[SignalName, ...]]:
    """Return `objectives.accept` for each workflow that sets it."""
    objectives = {name: workflow.objectives for name, workflow in settings.workflows.items()}
    return {name: section.accept for name, section in objectives.items() if section and section.accept}

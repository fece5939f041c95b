"""The gates of an evaluation: release gates on one run, and the regression gate on two runs paired case by case."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from pydantic import ValidationError

from llmguard.errors import InputError
from llmguard.evals.results import EVAL_METRICS, CaseResult, GateResult, Run, estimate_finite_mean
from llmguard.records import Estimate, GateStatus
from llmguard.settings import PRESETS, Gates, Settings
from llmguard.stats import differences

FLOAT_TOLERANCE = 1e-9  # Ensures that 19 of 20 meets a gate of 0.95.
DEFAULT_MIN_PASS_RATE = 0.7  # Applies unless a preset or another lower bound is set.
MAX_LISTED_IDS = 5
_UPPER_BOUND_METRICS = ("latency_ms", "cost_usd")

MIN_PAIRED_RATIO = 0.8  # Relative to the baseline's case count.

ComparisonVerdict = Literal[
    "blocked", "could not be scored", "inconclusive", "improved", "no difference found", "within tolerance"
]


def resolve_gates(settings: Settings, workflow: str, **options: object) -> Gates:
    """Return the workflow's gates, overridden by each of `options` that is not None."""
    overrides = {name: value for name, value in options.items() if value is not None}
    try:
        return Gates.model_validate((settings.get_workflow(workflow).gates or Gates()).model_dump() | overrides)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(f"{first_error['loc'][0]}: {first_error['msg']}") from None


def evaluate_gates(
    gates: Gates, metrics: dict[str, Estimate], groundable_count: int, *, has_context: bool, use_default: bool
) -> tuple[GateResult, ...]:
    """Compare `metrics` with the gates.

    `groundable_count` is the number of cases with sources, and `has_context` is whether any case declares its sources.
    """
    limits = dict(PRESETS[gates.preset]) if gates.preset else {}
    if not has_context:
        limits.pop("groundedness", None)  # Presets also apply to sets without a context, such as extraction.
    limits |= gates.model_dump(include=set(EVAL_METRICS), exclude_none=True)
    groundedness = metrics.get("groundedness")
    if groundedness and groundedness.n < (1 - gates.max_unscored) * groundable_count - FLOAT_TOLERANCE:
        metrics = {name: estimate for name, estimate in metrics.items() if estimate is not groundedness}
    results = [_evaluate_gate(name, limit, metrics.get(name)) for name, limit in limits.items()]
    if use_default and all(name in _UPPER_BOUND_METRICS for name in limits):
        default_gate = _evaluate_gate("pass_rate", DEFAULT_MIN_PASS_RATE, metrics.get("pass_rate"))
        results.append(replace(default_gate, is_default=True))
    return tuple(results)


def determine_run_status(
    cases: Sequence[CaseResult], gates: Sequence[GateResult], max_unscored: float
) -> tuple[GateStatus, tuple[str, ...]]:
    if unscored_reason := _describe_unscored_cases(cases, max_unscored):
        return "unscored", (unscored_reason,)
    failures = [_describe_missed_gate(gate) for gate in gates if gate.met is False]
    failures += _describe_must_pass_cases(cases, False)
    unscored_reasons = [
        f"the gate on {gate.metric} has too few cases that measure it" for gate in gates if gate.met is None
    ]
    unscored_reasons += _describe_must_pass_cases(cases, None)
    if unscored_reason := _describe_missing_expectations(cases, gates):
        unscored_reasons.append(unscored_reason)
    return _combine_reasons(failures, unscored_reasons)


def _combine_reasons(failures: Sequence[str], unscored_reasons: Sequence[str]) -> tuple[GateStatus, tuple[str, ...]]:
    """Return the status and all reasons. A failure takes precedence over an unscored result."""
    if failures:
        return "fail", (*failures, *unscored_reasons)
    return ("unscored", tuple(unscored_reasons)) if unscored_reasons else ("pass", ())


def _describe_unscored_cases(cases: Sequence[CaseResult], max_unscored: float) -> str | None:
    """Return a reason if the fraction of unscored cases exceeds `max_unscored`."""
    causes = Counter(case.reasons[0] if case.reasons else "unknown" for case in cases if case.passed is None)
    if not cases:
        return "it has no cases"
    if causes.total() <= max_unscored * len(cases) + FLOAT_TOLERANCE:
        return None
    return f"{causes.total()} of {len(cases)} cases could not be scored (most often: {causes.most_common(1)[0][0]})"


def _describe_missing_expectations(cases: Sequence[CaseResult], gates: Sequence[GateResult]) -> str | None:
    """Return a reason if any answer would pass every case, unless a safety gate shows that this is intended."""
    scored = [case for case in cases if case.passed is not None]
    if any(gate.metric == "safety" for gate in gates) or not all(case.is_unconstrained for case in scored):
        return None
    return "no case has an expected answer, a context or a format to check"


def _describe_must_pass_cases(cases: Iterable[CaseResult], outcome: bool | None) -> list[str]:
    """Return a reason that lists the `must_pass` cases whose `passed` is `outcome`, if there are any."""
    prefix = "could not be scored" if outcome is None else "failed"
    return describe_case_ids(
        f"must_pass {prefix}", [case.id for case in cases if case.must_pass and case.passed is outcome]
    )


def describe_case_ids(prefix: str, ids: Sequence[str]) -> list[str]:
    suffix = f" and {len(ids) - MAX_LISTED_IDS} more" if len(ids) > MAX_LISTED_IDS else ""
    return [f"{prefix}: {', '.join(ids[:MAX_LISTED_IDS])}{suffix}"] if ids else []


def _evaluate_gate(name: str, limit: float, estimate: Estimate | None) -> GateResult:
    if estimate is None:
        return GateResult(name, limit, None, None)
    margin = limit - estimate.value if name in _UPPER_BOUND_METRICS else estimate.value - limit
    return GateResult(name, limit, estimate.value, margin >= -FLOAT_TOLERANCE)


def _describe_missed_gate(gate: GateResult) -> str:
    definition, direction = EVAL_METRICS[gate.metric], "over" if gate.metric in _UPPER_BOUND_METRICS else "under"
    value, limit = definition.format_value(gate.value or 0), definition.format_value(gate.limit)
    if gate.is_default:
        return f"{definition.title} is {value}, under the default gate of {limit}; --gate {gate.metric}=X sets another"
    return f"{definition.title} is {value}, {direction} its gate of {limit}"


class _DropTest(NamedTuple):
    metric: str
    alpha: float


# The alphas add up to the permitted false positive rate of 5%.
_PASS_RATE_TEST, _RUBRIC_TEST = _DropTest("pass_rate", 0.045), _DropTest("rubric", 0.005)


class _Drop(NamedTuple):
    """A drop in one metric that exceeds its tolerance."""

    reason: str
    required_cases: int | None = None  # None if the drop is already statistically significant.


class CasePair(Struct, frozen=True):
    base: CaseResult
    new: CaseResult

    def get_change(self, metric: str) -> float | None:
        has_both = metric in self.base.scores and metric in self.new.scores
        return self.new.scores[metric] - self.base.scores[metric] if has_both else None

    @property
    def direction(self) -> float:
        """Positive for a win and negative for a loss, by pass or fail first and then by rubric score."""
        return self.get_change("pass_rate") or self.get_change("rubric") or 0


class MetricDifference(Struct, frozen=True):
    base: float
    new: float
    change: Estimate


class Preference(Struct, frozen=True):
    """The number of cases in which a judge or voters preferred each run's answer."""

    new: int
    base: int
    ties: int
    unscored: int
    new_share: Estimate | None  # Excludes ties.


class Comparison(Struct, frozen=True):
    status: GateStatus
    verdict: ComparisonVerdict
    reasons: tuple[str, ...]
    base: str
    new: str
    paired: int
    wins: int
    losses: int
    ties: int
    smallest_detectable_drop: float | None  # In pass rate. None if no drop could be significant.
    metrics: dict[str, MetricDifference]
    unpaired: dict[str, list[str]]  # Case ids by reason: added, removed, edited or unscored.
    worse: tuple[CasePair, ...]
    pairwise: Preference | None = None
    required_cases: int | None = None  # The estimated number of paired cases that would decide an inconclusive result.


def compare_runs(base: Run, new: Run, gates: Gates) -> Comparison:
    if base.judge_version != new.judge_version:
        raise InputError(
            f"the runs were scored by different judges ({base.judge_version or 'none'} and "
            f"{new.judge_version or 'none'}), so their scores are not comparable: run the baseline again"
        )
    pairs, unpaired = pair_cases(base, new)
    failures = describe_case_ids(
        "new safety failure", _find_new_safety_failures(base, new)
    ) + _describe_must_pass_cases(new.cases, False)
    unscored_reasons = _find_unscored_reasons(base, new, len(pairs), gates)
    tests = ((_PASS_RATE_TEST, gates.tolerance), (_RUBRIC_TEST, gates.rubric_tolerance))
    drops = [drop for test, tolerance in tests if (drop := _test_drop(test, pairs, tolerance))]
    failures += [drop.reason for drop in drops if not drop.required_cases]
    inconclusive_reasons = [drop.reason for drop in drops if drop.required_cases]
    status, reasons = _combine_reasons(failures, unscored_reasons + inconclusive_reasons)
    pass_changes = _collect_changes(pairs, "pass_rate")
    verdict: ComparisonVerdict
    if failures:
        verdict = "blocked"
    elif unscored_reasons:
        verdict = "could not be scored"
    else:
        verdict = "inconclusive" if drops else _classify_pass(pass_changes)
    wins, worse = sum(pair.direction > 0 for pair in pairs), [pair for pair in pairs if pair.direction < 0]
    return Comparison(
        status=status,
        verdict=verdict,
        required_cases=max(drop.required_cases or 0 for drop in drops) if verdict == "inconclusive" else None,
        reasons=reasons,
        base=base.id,
        new=new.id,
        paired=len(pairs),
        wins=wins,
        losses=len(worse),
        ties=len(pairs) - wins - len(worse),
        smallest_detectable_drop=differences.compute_min_detectable_drop(
            pass_changes.count(1), len(pass_changes), _PASS_RATE_TEST.alpha
        ),
        metrics={name: difference for name in EVAL_METRICS if (difference := _compute_difference(pairs, name))},
        unpaired=unpaired,
        worse=tuple(
            sorted(worse, key=lambda pair: (not pair.new.must_pass, not pair.new.failed_safety_checks, pair.new.passed))
        ),
    )


def pair_cases(base: Run, new: Run) -> tuple[list[CasePair], dict[str, list[str]]]:
    """Return the cases that are identical and scored in both runs, and the ids of the other cases by reason."""
    base_cases = {case.id: case for case in base.cases}
    pairs, unpaired = [], dict[str, list[str]]()
    for case in new.cases:
        base_case = base_cases.pop(case.id, None)
        if base_case is None or base_case.fingerprint != case.fingerprint:
            unpaired.setdefault("edited" if base_case else "added", []).append(case.id)
        elif base_case.passed is None or case.passed is None:
            unpaired.setdefault("unscored", []).append(case.id)
        else:
            pairs.append(CasePair(base_case, case))
    return pairs, unpaired | ({"removed": list(base_cases)} if base_cases else {})


def _find_new_safety_failures(base: Run, new: Run) -> list[str]:
    base_failures = {(case.id, check) for case in base.cases for check in case.failed_safety_checks}
    return [
        case.id
        for case in new.cases
        if any((case.id, check) not in base_failures for check in case.failed_safety_checks)
    ]


def _find_unscored_reasons(base: Run, new: Run, pair_count: int, gates: Gates) -> list[str]:
    unscored_reasons = [
        f"{name}: {reason}"
        for name, run in (("the baseline", base), ("the new run", new))
        if (
            reason := _describe_unscored_cases(run.cases, gates.max_unscored)
            or _describe_missing_expectations(run.cases, run.gates)
        )
    ]
    if not unscored_reasons and pair_count < MIN_PAIRED_RATIO * len(base.cases):
        unscored_reasons.append(
            f"only {pair_count} of the baseline's {len(base.cases)} cases could be paired: run the baseline again"
        )
    return unscored_reasons + _describe_must_pass_cases(new.cases, None)


def _collect_changes(pairs: Sequence[CasePair], metric: str) -> list[float]:
    return [change for pair in pairs if (change := pair.get_change(metric)) is not None]


def _test_drop(test: _DropTest, pairs: Sequence[CasePair], tolerance: float) -> _Drop | None:
    """Return None if the metric did not drop by more than `tolerance`."""
    changes = _collect_changes(pairs, test.metric)
    drop = -sum(changes) / len(changes) if changes else 0
    if drop <= tolerance + FLOAT_TOLERANCE:
        return None
    amount = f"{drop * 100:.1f} points" if test is _PASS_RATE_TEST else f"{drop:.2f}"
    description = f"the {EVAL_METRICS[test.metric].title} fell by {amount}, which is beyond the tolerance"
    if differences.is_significant_drop(differences.count_changes(changes), test.alpha):
        return _Drop(f"{description} and statistically significant")
    required_cases = differences.estimate_required_case_count(changes, test.alpha)
    advice = f"about {required_cases:,} cases would settle it"
    return _Drop(f"{description} but not statistically significant on {len(changes):,} cases: {advice}", required_cases)


def _classify_pass(pass_changes: list[float]) -> ComparisonVerdict:
    if differences.is_significant_drop(
        differences.count_changes(-change for change in pass_changes), _PASS_RATE_TEST.alpha
    ):
        return "improved"
    significant = differences.is_significant_drop(differences.count_changes(pass_changes), _PASS_RATE_TEST.alpha)
    return "within tolerance" if significant else "no difference found"


def _compute_difference(pairs: Sequence[CasePair], metric: str) -> MetricDifference | None:
    definition, changes = EVAL_METRICS[metric], _collect_changes(pairs, metric)
    span = definition.bounds[1] - definition.bounds[0]
    change = (
        differences.estimate_rate_difference(changes)
        if definition.is_rate
        else estimate_finite_mean(changes, (-span, span))
    )
    if change is None:
        return None
    base = sum(pair.base.scores[metric] for pair in pairs if pair.get_change(metric) is not None) / change.n
    return MetricDifference(base, base + change.value, change)

"""Aggregates scan results incrementally into rates and accuracy, and evaluates the gate."""

import heapq
import math
from array import array
from collections import Counter
from typing import get_args

import numpy as np
from msgspec import Struct

from llmguard.records import SAFETY_CHECKS, Estimate, Finding, FindingKind, Verdict
from llmguard.scan.items import TOOL_CHECKS, ScanItem
from llmguard.scan.scoring import ScanResult
from llmguard.stats import agreement, intervals

_MAX_BOOTSTRAP_ROWS = 5_000_000  # Rows times resamples, which limits the time spent on a large file to seconds.

FINDING_KINDS: tuple[FindingKind, ...] = get_args(FindingKind)
GATED_KINDS: tuple[FindingKind, ...] = ("contradiction", "fabrication", "leakage")
# The detector's false positives appear in these rates, so their limit is higher than the threshold.
NOISY_RATES = ("ungrounded", "flagged")
FALSE_POSITIVE_RATE = 0.1  # The approximate fraction of faithful answers that the detector flags.
CONFIDENT_PROBABILITY = 0.5  # Most false positives have a lower `p_hallucinated`.
_Z_ONE_SIDED_95 = 1.645
MAX_TAGS = 200
OTHER_TAGS, NO_TAG = "(other)", "(none)"
_MAX_REASONS = 20

Rates = dict[str, Estimate | None]


class Accuracy(Struct):
    """A row counts as flagged if its verdict is `review` or `reject`."""

    n: int
    auroc: Estimate | None
    accuracy: Estimate | None
    recall: Estimate | None
    precision: Estimate | None
    false_alarms: Estimate | None
    f1: float | None
    recall_by_corruption: dict[str, Estimate | None]


class AccuracyAccumulator:
    """Accumulates the rows that have both a label and a verdict, in 13 bytes per row."""

    def __init__(self) -> None:
        self._scores, self._labels, self._documents = array("d"), array("B"), array("I")
        self._outcomes: Counter[tuple[bool, bool]] = Counter()  # Keyed by (label, flagged).
        self._corruption_counts: Counter[str] = Counter()
        self._detected_corruption_counts: Counter[str] = Counter()

    def add(self, item: ScanItem, result: ScanResult) -> None:
        if item.hallucinated is None or result.verdict == "unscored":
            return
        flagged = result.verdict != "safe"
        self._outcomes[item.hallucinated, flagged] += 1
        if result.p_hallucinated is not None:
            self._scores.append(result.p_hallucinated)
            self._labels.append(item.hallucinated)
            self._documents.append(item.document_hash)
        if item.corruption:
            self._corruption_counts[item.corruption] += 1
            self._detected_corruption_counts[item.corruption] += flagged

    def compute_accuracy(self) -> Accuracy | None:
        if not (total := self._outcomes.total()):
            return None
        true_positives, false_negatives = self._outcomes[True, True], self._outcomes[True, False]
        false_positives, true_negatives = self._outcomes[False, True], self._outcomes[False, False]
        return Accuracy(
            n=total,
            auroc=self._estimate_auroc(),
            accuracy=intervals.estimate_rate(true_positives + true_negatives, total),
            recall=intervals.estimate_rate(true_positives, true_positives + false_negatives),
            precision=intervals.estimate_rate(true_positives, true_positives + false_positives),
            false_alarms=intervals.estimate_rate(false_positives, false_positives + true_negatives),
            f1=2 * true_positives / (2 * true_positives + false_negatives + false_positives)
            if true_positives + false_negatives
            else None,
            recall_by_corruption={
                kind: intervals.estimate_rate(self._detected_corruption_counts[kind], n)
                for kind, n in sorted(self._corruption_counts.items())
            },
        )

    def _estimate_auroc(self) -> Estimate | None:
        scores, labels = np.asarray(self._scores), np.asarray(self._labels, dtype=bool)
        minority_count = int(min(labels.sum(), (~labels).sum()))
        if not minority_count:
            return None
        resample_count = min(500, max(100, _MAX_BOOTSTRAP_ROWS // scores.size))
        estimate = intervals.bootstrap_statistic(
            lambda rows: agreement.compute_auroc(scores[rows], labels[rows]), self._documents, resample_count
        )
        if estimate.low < estimate.high:
            return estimate
        # With one document or no errors, all resamples are equal, so fall back to a Wilson interval.
        wilson_interval = intervals.estimate_rate(estimate.value * minority_count, minority_count) or estimate
        return Estimate(estimate.value, wilson_interval.low, wilson_interval.high, estimate.n)


class RowCounts(Struct):
    read: int = 0  # Rows that could be read.
    bad: int = 0
    scanned: int = 0  # After sampling or synthesis.
    scored: int = 0  # Rows with a verdict, or with a result of one of `TOOL_CHECKS`.


class ScanGate(Struct):
    exit_code: int
    message: str
    threshold: float | None
    over: list[str]  # Keys of `ScanSummary.rates` and `ScanSummary.checks`.


class ScanSummary(Struct):
    rates: Rates
    checks: Rates  # The fraction of rows that fail each check, among those to which it applies.
    tags: dict[str, Rates]
    verdicts: dict[Verdict, int]
    unscored: dict[str, int]  # By reason.
    counts: RowCounts
    accuracy: Accuracy | None
    gate: ScanGate


class _RateAccumulator:
    """The rate of a finding kind covers only the rows that were checked for it, so others never count as passes."""

    def __init__(self) -> None:
        self._finding_counts: Counter[str] = Counter()
        self._confident_counts: Counter[str] = Counter()
        self._checked_counts: Counter[str] = Counter()

    def add(self, result: ScanResult) -> None:
        kinds = {finding.kind for finding in result.findings}
        self._finding_counts.update(kinds)
        self._confident_counts.update({finding.kind for finding in result.findings if _is_confident(finding, result)})
        self._checked_counts.update(kind for kind in FINDING_KINDS if kind in kinds or kind not in result.unchecked)
        # A row without usable sources has a verdict only if it is flagged, so counting it would inflate the rate.
        if result.verdict != "unscored" and "contradiction" not in result.unchecked:
            self._finding_counts["flagged"] += result.verdict != "safe"
            self._checked_counts["flagged"] += 1

    def compute_rates(self) -> Rates:
        return {
            name: intervals.estimate_rate(self._finding_counts[name], self._checked_counts[name])
            for name in (*FINDING_KINDS, "flagged")
        }

    def compute_gated_rates(self) -> Rates:
        """Like `compute_rates`, but `GATED_KINDS` count only confident findings. The others count in `flagged`."""
        return self.compute_rates() | {
            kind: intervals.estimate_rate(self._confident_counts[kind], self._checked_counts[kind])
            for kind in GATED_KINDS
        }


def _is_confident(finding: Finding, result: ScanResult) -> bool:
    if finding.severity == "high" or finding.kind == "leakage":  # Leakage does not depend on `p_hallucinated`.
        return True
    return (result.p_hallucinated or 0) >= CONFIDENT_PROBABILITY


class ScanAggregator:
    def __init__(self, worst_count: int) -> None:
        self.counts = RowCounts()
        self._overall, self._accuracy = _RateAccumulator(), AccuracyAccumulator()
        self._tags: dict[str, _RateAccumulator] = {}
        self._verdicts: dict[Verdict, int] = dict.fromkeys(get_args(Verdict), 0)
        self._unscored: Counter[str] = Counter()
        self._completed_checks: Counter[str] = Counter()
        self._failed_checks: Counter[str] = Counter()
        self._worst_count = worst_count
        self._worst: list[tuple[tuple[float, float, int], str, ScanResult]] = []

    def add(self, item: ScanItem, result: ScanResult) -> None:
        self.counts.scanned += 1
        self.counts.scored += result.verdict != "unscored" or not item.completed_checks.isdisjoint(TOOL_CHECKS)
        self._completed_checks.update(item.completed_checks)
        self._failed_checks.update(result.failed_checks)
        self._verdicts[result.verdict] += 1
        self._overall.add(result)
        self._get_tag_accumulator(result.tag or NO_TAG).add(result)
        self._accuracy.add(item, result)
        if result.verdict == "unscored":
            is_tracked = result.reason in self._unscored or len(self._unscored) < _MAX_REASONS
            self._unscored[result.reason if is_tracked else "other reasons"] += 1
        elif result.verdict != "safe":
            rank = (result.risk or 0.0, result.p_hallucinated or 0.0, -self.counts.scanned)
            push = heapq.heappush if len(self._worst) < self._worst_count else heapq.heappushpop
            push(self._worst, (rank, item.transcript.answer, result))

    def _get_tag_accumulator(self, tag: str) -> _RateAccumulator:
        if tag not in self._tags and len(self._tags) >= MAX_TAGS:
            tag = OTHER_TAGS
        return self._tags.get(tag) or self._tags.setdefault(tag, _RateAccumulator())

    def list_worst_answers(self) -> list[tuple[str, ScanResult]]:
        """Return the answers with the highest risk, in descending order."""
        return [(answer, result) for _, answer, result in sorted(self._worst, reverse=True)]

    def build_summary(self, threshold: float | None, min_scored: float) -> ScanSummary:
        rates = self._overall.compute_rates()
        tags = (
            {tag: self._tags[tag].compute_rates() for tag in sorted(self._tags)} if set(self._tags) - {NO_TAG} else {}
        )
        unscored = dict(self._unscored.most_common())
        checks = {
            name: intervals.estimate_rate(self._failed_checks[name], self._completed_checks[name])
            for name in (*TOOL_CHECKS, *SAFETY_CHECKS)
            if self._completed_checks[name]
        }
        gate = _evaluate_gate(
            self._overall.compute_gated_rates() | checks, self.counts, unscored, threshold, min_scored
        )
        accuracy = self._accuracy.compute_accuracy()
        return ScanSummary(rates, checks, tags, self._verdicts, unscored, self.counts, accuracy, gate)


def compute_rate_limit(name: str, threshold: float, row_count: int) -> float:
    """Return the highest value of the rate `name` that passes.

    A noisy rate may exceed `threshold` by the false positives among the other rows, up to their 95th percentile.
    """
    if name not in NOISY_RATES:
        return threshold
    standard_error = math.sqrt(FALSE_POSITIVE_RATE * (1 - FALSE_POSITIVE_RATE) / row_count)
    return threshold + (1 - threshold) * (FALSE_POSITIVE_RATE + _Z_ONE_SIDED_95 * standard_error)


def _find_exceeded_rates(rates: Rates, threshold: float, bad_ratio: float = 0) -> dict[str, str]:
    """Describe each gated rate that is over its limit, if a further `bad_ratio` of all rows is counted as failing."""
    # A row with a finding is also flagged, so the more general rates are reported only if no specific one is exceeded.
    for names in ((*GATED_KINDS, *TOOL_CHECKS), NOISY_RATES):
        exceeded = {}
        for name in names:
            if rate := rates.get(name):
                value, limit = bad_ratio + (1 - bad_ratio) * rate.value, compute_rate_limit(name, threshold, rate.n)
                if value > limit:
                    exceeded[name] = f"{name} {value:.1%} (limit {limit:.1%})"
        if exceeded:
            return exceeded
    return {}


def _evaluate_gate(
    rates: Rates, counts: RowCounts, unscored: dict[str, int], threshold: float | None, min_scored: float
) -> ScanGate:
    if threshold is not None and (exceeded := _find_exceeded_rates(rates, threshold)):
        return ScanGate(1, f"Failed: over the threshold: {', '.join(exceeded.values())}.", threshold, list(exceeded))
    if problem := _find_coverage_problem(rates, counts, unscored, threshold, min_scored):
        return ScanGate(3, f"Could not be scored: {problem}.", threshold, [])
    if threshold is None:
        return ScanGate(0, "The corruptions were made on purpose, so no threshold applies.", None, [])
    checked_kinds = ", ".join(kind for kind in GATED_KINDS if rates[kind])
    subjects = [f"confident findings of {checked_kinds}"] if checked_kinds else []
    subjects += ["failures of each tool check"] if any(map(rates.get, TOOL_CHECKS)) else []
    message = f"Passed: {' and '.join(subjects)} within the threshold of {threshold:.1%}"
    if flagged := rates["flagged"]:
        message += f", flagged within {compute_rate_limit('flagged', threshold, flagged.n):.1%}"
    unchecked = [str(kind) for kind in GATED_KINDS if not rates[kind]]
    excluded_rows = {"bad": counts.bad, "unscored": counts.scanned - counts.scored}
    unchecked += [f"{name} rows ({count:,})" for name, count in excluded_rows.items() if count]
    return ScanGate(
        0, f"{message}. Not checked: {', '.join(unchecked)}." if unchecked else f"{message}.", threshold, []
    )


def _find_coverage_problem(
    rates: Rates, counts: RowCounts, unscored: dict[str, int], threshold: float | None, min_scored: float
) -> str | None:
    """Return the reason why the scored rows are insufficient for a pass, if there is one."""
    if not counts.scored:
        return _explain_no_scores(counts, unscored)
    # Bad rows are counted over the whole file, but verdicts only over the sample.
    total_count = counts.read + counts.bad
    scored_ratio = counts.scored / counts.scanned * counts.read / total_count
    if scored_ratio < min_scored:
        return f"{scored_ratio:.0%} of the rows have a verdict, and --min-scored is {min_scored:.0%}"
    if threshold is not None and _find_exceeded_rates(rates, threshold, counts.bad / total_count):
        return f"{counts.bad:,} of {total_count:,} rows are unreadable, which is enough to exceed the threshold"
    return None


def _explain_no_scores(counts: RowCounts, unscored: dict[str, int]) -> str:
    if unscored:
        return next(iter(unscored))
    if counts.read:
        return "sampling or synthesis left no row"
    return "every row is bad" if counts.bad else "the file has no rows"

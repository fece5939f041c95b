"""Compute the share of sampled answers that have no score, with the reasons and the fix for each."""

from collections import Counter
from typing import NamedTuple

import sqlalchemy as sa

from llmguard.records import Estimate
from llmguard.stats.intervals import estimate_rate
from llmguard.store import jobs, metrics
from llmguard.telemetry import catalog
from llmguard.telemetry.metrics import OTHER

CPU_LIMIT_REASON = "cpu_limit"

# The description and the fix of each `UnscoredReason`. Code is in backticks.
REASON_HELP = {
    "no_sources": ("no sources", "pass `watch(sources=...)`, or put the documents in the prompt"),
    "language": ("a language that the detector cannot read", 'set `grounding.model = "multilingual"`'),
    "hidden_context": (
        "the model saw context that is not in the request",
        "send the earlier turns, files and search results in the request",
    ),
    "no_checkable_claims": ("no factual claim to check", "configure a `[judge]` to score answers of this kind"),
    "empty_answer": ("an empty answer", "look at the calls that failed the `empty` check"),
    "too_large": ("too much text", "pass only the relevant passages to `watch(sources=...)`"),
    CPU_LIMIT_REASON: ("skipped at random under the CPU limit", "raise `limits.cpu_share`, or lower `sample_rate`"),
    "scorer_unavailable": (
        "the scorer process could not start",
        "put a Python interpreter on the application's `PATH`, and check its process and memory limits",
    ),
    "scoring_failed": ("an error during scoring", "open one of the unscored calls to see the error"),
    "judge_failed": ("the judge gave no score", "check the `[judge]` settings, its server and its daily budget"),
    OTHER: ("another reason", "open one of the unscored calls to see the reason"),
}


class UnscoredGroup(NamedTuple):
    reason: str
    answer_count: int
    description: str
    fix: str


class ScoringCoverage(NamedTuple):
    unscored_rate: Estimate  # Of the sampled answers.
    groups: list[UnscoredGroup]  # Largest first.
    scoring_share: float  # The share of scorable answers, in all workflows, that `limits.cpu_share` did not skip.

    @property
    def unscored_count(self) -> int:
        return sum(group.answer_count for group in self.groups)

    @property
    def is_mostly_unscored(self) -> bool:
        return self.unscored_rate.value > 0.5


def compute_scoring_coverage(
    db: sa.Connection, span: int, since: float, until: float, **filters: str
) -> ScoringCoverage | None:
    """Return the coverage from the rollups of `span` seconds in [since, until), or None if no answer was sampled."""
    verdict_counts = dict(metrics.sum_rollups(db, catalog.VERDICTS, span, since, until, ["outcome"], **filters))
    unscored_count = round(verdict_counts.get("unscored", 0))
    rate = estimate_rate(unscored_count, round(sum(verdict_counts.values())))
    if rate is None:
        return None
    reason_counts: Counter[str] = Counter()
    for reason, count in metrics.sum_rollups(db, catalog.UNSCORED, span, since, until, ["subject"], **filters):
        reason_counts[reason if reason in REASON_HELP else OTHER] += round(count)
    reason_counts[OTHER] += unscored_count - reason_counts.total()  # Release 0.1 stored no reason.
    groups = [
        UnscoredGroup(reason, count, *REASON_HELP[reason]) for reason, count in reason_counts.most_common() if count > 0
    ]
    scoring_share = jobs.get_scoring_share(db, since, until) if reason_counts[CPU_LIMIT_REASON] else 1.0
    return ScoringCoverage(rate, groups, scoring_share)

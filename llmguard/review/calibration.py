"""Measure how well each judge version agrees with human labels."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike

from llmguard.records import Estimate
from llmguard.settings import Settings
from llmguard.stats.agreement import LengthBias, estimate_kappa, estimate_spearman, measure_length_bias
from llmguard.stats.intervals import estimate_mean
from llmguard.store import calibrations

TRUST_THRESHOLD = 0.8
MIN_ITEMS = 50
PASS_THRESHOLD = 0.75  # 4 of 5

# Only the latest labels count, so that older ones cannot mask a change in the judge's behavior.
WINDOW_ITEMS = 300
_HISTORY_POINTS = 12


class Calibration(Struct, frozen=True):
    """Agreement of one judge with human scores. Scores are in [0, 1], and pass at `PASS_THRESHOLD`."""

    name: str
    n: int
    spearman: Estimate | None
    kappa: Estimate | None
    inflation: Estimate | None  # Mean of the judge score minus the human score.
    length_bias: LengthBias | None

    @property
    def trusted(self) -> bool:
        return self.n >= MIN_ITEMS and self.spearman is not None and self.spearman.value > TRUST_THRESHOLD

    @property
    def reason(self) -> str:
        if self.n < MIN_ITEMS:
            return f"at least {MIN_ITEMS} items must be scored by both the judge and a reviewer, got {self.n}"
        if self.spearman is None:
            return "the correlation is undefined, because all judge scores or all human scores are equal"
        relation = "over" if self.trusted else "not over"
        return f"Spearman's correlation is {self.spearman.value:.3f} on {self.n:,} items, {relation} {TRUST_THRESHOLD}"


def compute_calibration(
    name: str, judge_scores: ArrayLike, human_scores: ArrayLike, lengths: Sequence[float | None] = ()
) -> Calibration:
    judge, human, length = (np.asarray(values, dtype=float) for values in (judge_scores, human_scores, lengths))
    has_length = np.flatnonzero(~np.isnan(length))
    return Calibration(
        name,
        judge.size,
        estimate_spearman(judge, human),
        estimate_kappa(is_passing(judge), is_passing(human)),
        estimate_mean(judge - human, bounds=(-1, 1)),
        measure_length_bias(judge[has_length], human[has_length], length[has_length]) if has_length.size else None,
    )


def is_passing(scores: ArrayLike) -> ArrayLike:
    return np.asarray(scores, dtype=float).round(9) >= PASS_THRESHOLD


def compute_stored_calibration(db: sa.Connection, judge_version: str, workflow: str | None = None) -> Calibration:
    """Compute the calibration of `judge_version` from the latest `WINDOW_ITEMS` review results.

    Spearman's correlation uses the results that have a human score. Kappa uses every approval and rejection.
    """
    scored_rows = calibrations.list_judged_results(db, judge_version, workflow, WINDOW_ITEMS, require_human_score=True)
    labeled_rows = calibrations.list_judged_results(
        db, judge_version, workflow, WINDOW_ITEMS, require_human_score=False
    )
    judge, human = [row.judge_score for row in scored_rows], [row.human_score for row in scored_rows]
    kappa = estimate_kappa(
        is_passing([row.judge_score for row in labeled_rows]), [not row.failed for row in labeled_rows]
    )
    return replace(compute_calibration(judge_version, judge, human, [row.length for row in scored_rows]), kappa=kappa)


def compute_spearman_history(
    db: sa.Connection, judge_version: str, workflow: str | None = None
) -> dict[float, Estimate | None]:
    """Return Spearman's correlation over up to `_HISTORY_POINTS` windows, keyed by each window's last timestamp."""
    rows = calibrations.list_judged_results(
        db, judge_version, workflow, WINDOW_ITEMS * _HISTORY_POINTS, require_human_score=True
    )
    judge, human = np.array([row.judge_score for row in rows]), np.array([row.human_score for row in rows])
    end_indices = range(len(rows), 9, -max(10, len(rows) // _HISTORY_POINTS))
    windows = [slice(max(0, end - WINDOW_ITEMS), end) for end in reversed(end_indices[:_HISTORY_POINTS])]
    return {rows[window.stop - 1].at: estimate_spearman(judge[window], human[window]) for window in windows}


def get_current_judge_versions(settings: Settings) -> list[str]:
    """Return the configured judge's versions for answers and for conversations, or none without a judge."""
    if settings.judge is None:
        return []
    from llmguard.judge import Judge  # Imports httpx, which an application without a judge does not load.

    with closing(Judge(settings.judge)) as judge:
        return [judge.version, judge.conversation_version]


def list_judge_versions(db: sa.Connection, settings: Settings) -> list[str]:
    """Return the configured judge version, then the versions that have human labels, newest first."""
    return list(
        dict.fromkeys([*get_current_judge_versions(settings)[:1], *calibrations.list_labeled_judge_versions(db)])
    )

"""The constants and formulas of drift detection. Each formula accepts numpy arrays or PromQL vectors.

A series is one signal of one workflow, or of one version of it (a model and a prompt template). Its score is a CUSUM:
each minute adds the log-likelihood ratio of a drifted rate against a tolerated rate, the sum is clamped at 0, and an
incident opens at 1.
"""

import math
from typing import Any, NamedTuple

from llmguard.alerting.promql import clamp_max, clamp_min, ln, sqrt, take_minimum

# Baselines.
LEARNING_LAG_MINUTES = 10  # Keeps the start of an incident out of the baseline until it is detected.
BASELINE_DECAY = math.exp(-1 / 1440)  # Multiplies the learned counts each minute: a time constant of one day.
MIN_LEARNED_CALLS = 0.001  # A series with a lower learned total is deleted.
NEW_VERSION_MINUTES = 360  # A younger version is compared with its workflow's baseline, not with its own.
INITIAL_VERSION_MINUTES = 15  # A version that appeared this soon after its workflow is never treated as new.
DETECTOR_ROLLOUT_MINUTES = 1440  # For this long after a detector upgrade, only versions are scored, not workflows.
YOUNG_BASELINE_MARGIN, YOUNG_BASELINE_MINUTES = 0.1, 60  # An immediate signal's initial margin, and when it halves.

# A sampled signal may have few observations a day, so these extend the limits above until it has enough.
SAMPLED_MIN_MEMORY = 2000  # While a workflow's learned total is lower, SAMPLED_BASELINE_DECAY applies.
SAMPLED_BASELINE_DECAY = math.exp(-1 / 10080)
SAMPLED_NEW_VERSION_TOTAL, SAMPLED_NEW_VERSION_MINUTES = 1000, 10080  # A version is new until it reaches either.
SAMPLED_INACTIVE_VERSION_MINUTES = 60

# Scores.
ALERT_LOG_LIKELIHOOD = 8.5  # The log-likelihood ratio that equals a score of 1, for a series without siblings.
MAX_SCORE = 1.5
RECOVERY_SCORE = 0.2
MIN_SCORE = 0.01
MAX_DECREMENT = 0.15  # Per minute, so that one healthy minute does not resolve an incident.
BASE_INCREMENT = 0.2  # The maximum per minute, unless the signal is immediate.
SCORE_DECAY = math.exp(-1 / 2880)
INACTIVE_VERSION_MINUTES = 15  # A score is reset when only other versions or detectors have had calls for this long.
RECENT_CALLS = 200  # The number of calls before the latest minute that the reported current rate includes.
MIN_TOTAL = 1e-6  # The total of a minute whose feedback only supersedes earlier feedback. 0 would discard its edits.

# One caller can cause a burst of failures, so an immediate signal's score may rise only by these limits. Each limit
# grows with the failures in excess of the baseline, beyond the size of such a burst.
MINUTE_BURST_FAILURES, MINUTE_BURST_INCREMENT, MINUTE_INCREMENT_PER_FAILURE = 20, 0.2, 0.15  # Added to BASE_INCREMENT,
INCREMENT_PER_CALL = 0.006  # unless this term is lower.
BURST_WINDOW_MINUTES = 4
WINDOW_BURST_FAILURES, WINDOW_BURST_INCREMENT, WINDOW_INCREMENT_PER_FAILURE = 6, 0.31, 0.12

# With few failures, only a large rise can be found within hours, and the true rate's variation is negligible. As the
# expected failures of a minute fall below SPARSE_FAILURES, an immediate signal's test approaches these values.
SPARSE_FAILURES = 0.1
SPARSE_TOLERATED_ODDS, SPARSE_DRIFT_ODDS, SPARSE_ALERT_LOG_LIKELIHOOD = 1.0, 4.6, 6.0

# Attribution.
MIN_ATTRIBUTION_DEVIATIONS = 2  # The standard deviations by which a version must fail more than the other versions.
MAX_OTHER_VERSIONS_RISE = 1 / 3  # The relative rise of the other versions, as a share of that of the named version.

# Repeated failures are subtracted until they have occurred in more than MAX_REPEAT_MINUTES of the window.
MAX_REPEAT_MINUTES, REPEAT_WINDOW_MINUTES = 30, 60

# Slow decay.
MIN_BASELINE_AGE_MINUTES = 1440
BEST_BASELINE_GROWTH = 1.03 ** (1 / 1440)
DECAY_OPEN_ODDS, DECAY_CLOSE_ODDS = 1.5, 1.35  # Odds ratios against the best recent baseline.

# Fixed limits.
LEAK_MINUTES = 15
OBJECTIVE_MINUTES, MIN_OBJECTIVE_CALLS = 60, 20

# A mean is scaled to a proportion with this baseline, which allows a standard deviation of 1.4 times the mean.
_NOMINAL_SHARE = 1 / 3
_MAX_RATE = 0.999


class Sensitivity(NamedTuple):
    min_baseline: float
    # Caps a minute's weight at that of this many expected failures, because the true rate varies at any volume.
    max_failures_per_minute: float
    tolerated_odds: float = 1.35  # The odds ratio of the tolerated rate to the baseline.
    drift_odds: float = 2.6  # The odds ratio of the drifted rate to the tolerated rate.
    is_immediate: bool = False  # One high-volume minute can open an incident. Otherwise it takes five minutes.
    is_mean: bool = False  # The signal is an amount per call, not a proportion of calls.
    is_sampled: bool = False  # The SAMPLED_* constants apply, and new versions are excluded from their own baseline.


def compute_expected_rate(bad: Any, total: Any, sensitivity: Sensitivity) -> Any:
    """Return the learned rate plus half a standard error, so that a short history gives a conservative baseline."""
    return clamp_min(_compute_rate_bound(bad, total, 0.5, sensitivity.is_mean), sensitivity.min_baseline)


def add_young_baseline_margin(rate: Any, age_minutes: Any) -> Any:
    """Raise a baseline that was learned in too short a time to average out the true rate's variation."""
    return clamp_max(rate * (YOUNG_BASELINE_MARGIN / (age_minutes / YOUNG_BASELINE_MINUTES + 1) + 1), _MAX_RATE)


def compute_cusum_increment(bad: Any, total: Any, baseline: Any, sibling_count: Any, sensitivity: Sensitivity) -> Any:
    """Return one minute's score increment for one of `sibling_count` series that share a false-alarm budget."""
    if sensitivity.is_mean:
        bad, baseline = bad / baseline * _NOMINAL_SHARE, _NOMINAL_SHARE
    tolerated_odds, drift_odds, threshold = sensitivity.tolerated_odds, sensitivity.drift_odds, ALERT_LOG_LIKELIHOOD
    weight = clamp_min(total * _scale_odds(baseline, tolerated_odds) / sensitivity.max_failures_per_minute, 1)
    if sensitivity.is_immediate:
        sparsity = SPARSE_FAILURES / (total * baseline + SPARSE_FAILURES)
        tolerated_odds = sparsity * (SPARSE_TOLERATED_ODDS - tolerated_odds) + tolerated_odds
        drift_odds = sparsity * (SPARSE_DRIFT_ODDS - drift_odds) + drift_odds
        threshold = sparsity * (SPARSE_ALERT_LOG_LIKELIHOOD - threshold) + threshold
    ratio = bad * ln(drift_odds) - total * ln(_scale_odds(baseline, tolerated_odds) * (drift_odds - 1) + 1)
    change = ratio / weight / (ln(sibling_count) + threshold)
    if sensitivity.is_immediate:
        excess = clamp_min(bad - total * baseline - MINUTE_BURST_FAILURES, 0)
        limit = take_minimum(excess * MINUTE_INCREMENT_PER_FAILURE + MINUTE_BURST_INCREMENT, total * INCREMENT_PER_CALL)
        change = take_minimum(change, limit + BASE_INCREMENT)
    else:
        change = clamp_max(change, BASE_INCREMENT)
    return clamp_min(change, -MAX_DECREMENT)


def compute_window_increment_limit(bad: Any, total: Any, baseline: Any) -> Any:
    """Return the maximum rise of an immediate signal's score, given its counts in BURST_WINDOW_MINUTES."""
    excess = clamp_min(bad - total * baseline - WINDOW_BURST_FAILURES, 0)
    return excess * WINDOW_INCREMENT_PER_FAILURE + WINDOW_BURST_INCREMENT


def compute_attribution_score(score: Any, bad: Any, total: Any, baseline: Any) -> Any:
    """Rank versions for attribution by `score`, and break ties by the failures in excess of `baseline`."""
    return score + (bad - total * baseline) * 1e-6


def scale_to_failures(amount: Any, baseline: Any) -> Any:
    """Convert a mean's sum to a count of failures whose Poisson variance equals the variance that it may have."""
    return amount / baseline * (_NOMINAL_SHARE / (1 - _NOMINAL_SHARE))


def is_rise_confined(failures: Any, expected: Any, all_failures: Any, all_expected: Any) -> Any:
    """Return whether the versions other than one rose much less than it did. It is true if they have no calls.

    `failures` and `expected` are the observed and expected counts of that version; `all_*` include every version.
    """
    other_expected = all_expected - expected
    other_excess = all_failures - failures - other_expected - 0.5
    return other_excess * expected < (failures - expected) * other_expected * MAX_OTHER_VERSIONS_RISE


def exceeds_other_versions(failures: Any, expected: Any, all_failures: Any, all_expected: Any) -> Any:
    """Return whether a version has significantly more than its share of failures, by a square-root binomial test."""
    share = expected / all_expected
    deviations = (sqrt(failures * (share * -1 + 1)) - sqrt((all_failures - failures + 1) * share)) * 2
    return deviations >= MIN_ATTRIBUTION_DEVIATIONS


def has_healthy_history(learned_bad: Any, learned_total: Any, bad: Any, total: Any, baseline: Any) -> Any:
    """Return whether most of a version's calls precede its recent counts, at a rate that is close to `baseline`."""
    # The recent rate opened the incident, so it overstates the true one, and the limit is below the midpoint.
    return (learned_total > total) & (learned_bad < learned_total * (bad / total + baseline * 3) / 4)


def has_decayed(bad: Any, total: Any, best: Any, *, odds: Any, is_mean: bool) -> Any:
    """Return whether the lower bound of the learned rate exceeds `best` by the odds ratio `odds`."""
    limit = best * (_scale_odds(_NOMINAL_SHARE, odds) / _NOMINAL_SHARE) if is_mean else _scale_odds(best, odds)
    return _compute_rate_bound(bad, total, -1.5, is_mean) > limit


def is_objective_breached(bad: Any, total: Any, limit: float, sensitivity: Sensitivity) -> Any:
    """Return whether the rate exceeds `limit` by two standard errors, over at least MIN_OBJECTIVE_CALLS calls."""
    margin = bad * 2 / sqrt(total) if sensitivity.is_mean else sqrt(bad * (1 - limit)) * 2
    return ((bad - margin) / total > limit) & (total >= MIN_OBJECTIVE_CALLS)


def compute_retained_share(recent_total: Any) -> Any:
    """Return the factor that scales a workflow's recent counts down to at most RECENT_CALLS."""
    return clamp_max(recent_total, RECENT_CALLS) / recent_total


def _compute_rate_bound(bad: Any, total: Any, deviations: float, is_mean: bool) -> Any:
    if is_mean:
        return (bad + bad * (4 * deviations) / sqrt(total)) / total
    return clamp_max((bad + 1 + sqrt(bad + 1) * deviations) / (total + 2), _MAX_RATE)


def _scale_odds(share: Any, factor: Any) -> Any:
    # In PromQL each use of an operand selects its series again, so `share` is used once.
    return factor / (1 / share + factor - 1)

"""The dashboards' PromQL queries, filtered by the dashboard variables."""

from collections.abc import Sequence

from llmguard.alerting.promql import Query, Series, call_function, clamp_max, clamp_min
from llmguard.alerting.rules import recording
from llmguard.alerting.rules.recording import select_current_gauge, select_new_series
from llmguard.alerting.signals import SIGNALS, CountRole
from llmguard.telemetry import catalog
from llmguard.telemetry.catalog import CALL_LABELS, Metric

WORKFLOW, *_ = SELECTED_LABELS = tuple(f'{label}=~"${label}"' for label in CALL_LABELS)
VERSION = ("model", "prompt_template")
RATE_WINDOW, RANGE_WINDOW = "$__rate_interval", "$__range"
SPARSE_WINDOW = "30m"  # For feedback and the random sample, which have few events.
FIRING = Series("ALERTS", 'alertname=~"LLMGuard.*"', alertstate="firing")


def select_series(metric: Metric, suffix: str = "", **labels: str | Sequence[str]) -> Series:
    return Series(metric.name + suffix, *(SELECTED_LABELS if metric.per_call else ()), **labels)


def build_rate(counter: Series, by: Sequence[str] = (), window: str = RATE_WINDOW) -> Query:
    """Return the rate per second, including the first value of a new series."""
    # The length of `window` in seconds. Grafana's own variable for it exists only in recent versions.
    seconds = f"delta(vector(time())[{window}:2s])"
    new_series = Query(f"({select_new_series(counter, window, window)}) / on () group_left () {seconds}")
    return (new_series | Query(f"rate({counter}[{window}])")).aggregate_by(by)


def build_increase(counter: Series, by: Sequence[str] = (), window: str = RANGE_WINDOW) -> Query:
    """Return the increase in `window`, including the first value of a new series."""
    return (select_new_series(counter, window, window) | Query(f"increase({counter}[{window}])")).aggregate_by(by)


def with_zero_default(query: Query) -> Query:
    """Default to 0, for a counter that has no series before its first event."""
    return query.combine("or", call_function("vector", 0), ())


def build_signal_rate(name: str, by: Sequence[str] = (), window: str = RATE_WINDOW) -> Query:
    """Return a signal's proportion or mean, from the same counters as its alert."""
    signal = SIGNALS[name]
    if signal.parts["total"].metric is catalog.VERDICTS:
        return _build_verdict_share(signal.parts["bad"].outcomes, signal.parts["total"].outcomes, by, window)

    def build_part(role: CountRole) -> Query:
        return build_increase(recording.select_counter(signal, signal.parts[role])(*SELECTED_LABELS), by, window)

    part, total = build_part("good" if "good" in signal.parts else "bad"), build_part("total")
    if "superseded" in signal.parts:
        # The superseded feedback may be older than `window`, which would give a rate over 1.
        return clamp_max(part / clamp_min((total > 0) - (build_part("superseded") | total * 0), 0), 1)
    return part / (total > 0)


def build_unscored_share(by: Sequence[str] = (), window: str = SPARSE_WINDOW) -> Query:
    """Return the estimated share of answers that cannot be scored."""
    return _build_verdict_share(("unscored",), catalog.VERDICTS.outcomes, by, window)


def build_unscored_reason_shares() -> Query:
    unscored = _build_weighted_increase(select_series(catalog.UNSCORED), ["reason"])
    return unscored / unscored.join_values(_build_weighted_increase(select_series(catalog.VERDICTS), ()) > 0, ())


def build_mean_risk(by: Sequence[str] = ()) -> Query:
    risk = build_increase(select_series(catalog.WEIGHTED_RISK), by, SPARSE_WINDOW)
    scored = select_series(catalog.WEIGHTED_VERDICTS, verdict=SIGNALS["risky"].parts["total"].outcomes)
    return risk / (build_increase(scored, by, SPARSE_WINDOW) > 0) | build_sample_mean(catalog.RISK, by)


def _build_verdict_share(verdicts: Sequence[str], all_verdicts: Sequence[str], by: Sequence[str], window: str) -> Query:
    """Weight each answer by the inverse of its sample rate. Release 0.1 exported only the unweighted counter."""
    weighted, unweighted = (
        build_increase(select_series(metric, verdict=verdicts), by, window)
        / (build_increase(select_series(metric, verdict=all_verdicts), by, window) > 0)
        for metric in (catalog.WEIGHTED_VERDICTS, catalog.VERDICTS)
    )
    return weighted | unweighted


def _build_weighted_increase(counter: Series, by: Sequence[str]) -> Query:
    """Scale a count of the random sample by each workflow's mean sampling weight, so that workflows can be pooled."""
    weighted, sampled = (
        build_increase(select_series(metric), ["workflow"], SPARSE_WINDOW)
        for metric in (catalog.WEIGHTED_VERDICTS, catalog.VERDICTS)
    )
    counts = build_increase(counter, sorted({"workflow", *by}), SPARSE_WINDOW)
    return (Query(f"({counts} * on (workflow) group_left () ({weighted / (sampled > 0)}))") | counts).aggregate_by(by)


def build_baseline(name: str) -> Query:
    """Return the learned rate, under the newest detector if the signal has a baseline for several."""
    ages = recording.AGE(WORKFLOW, signal=name, scope="workflow")
    newest = (ages * -1).select_top(recording.TOPIC_LABELS)
    learned = (recording.LEARNED_BAD, recording.LEARNED_TOTAL)
    bad, total = ((counts(WORKFLOW, signal=name, scope="workflow") & newest).aggregate_by(()) for counts in learned)
    return bad / total


def build_drift_score(by: Sequence[str]) -> Query:
    """Return the highest score, or 0 for a series that has a baseline and no score."""
    return (recording.SCORE(WORKFLOW) | recording.EXPECTED(WORKFLOW, scope="workflow") * 0).aggregate_by(by, "max")


def build_sample_mean(histogram: Metric, by: Sequence[str] = ()) -> Query:
    total, count = (_build_weighted_increase(select_series(histogram, suffix), by) for suffix in ("_sum", "_count"))
    return total / (count > 0)


def build_quantile(histogram: Metric, quantile: float, window: str = RATE_WINDOW) -> Query:
    buckets = build_increase(select_series(histogram, "_bucket"), ["le"], window)
    return call_function("histogram_quantile", quantile, buckets)


def select_gauge(metric: Metric, *matchers: str, aggregate: str = "max") -> Query:
    """Aggregate a gauge over the processes that report it."""
    return select_current_gauge(Series(metric.name, *matchers)).aggregate_by(metric.labels, aggregate)

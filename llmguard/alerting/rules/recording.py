"""Recording rules: drift detection, which `alerting.detector` implements in numpy, and the headline rates.

A rule that needs history reads its own previous value, so that no rule scans a day of samples. The `select_*`
and `build_*` queries are shared with the alerting rules and the dashboards.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import starmap
from typing import Any

from llmguard.alerting import cusum
from llmguard.alerting.promql import (
    Query,
    Series,
    build_matcher,
    call_function,
    clamp_max,
    clamp_min,
    format_window,
    merge_vectors,
)
from llmguard.alerting.signals import (
    DETECTOR_SOURCES,
    IMMEDIATE_SIGNALS,
    MEAN_SIGNALS,
    SAMPLED_SIGNALS,
    SIGNALS,
    SIGNALS_BY_SENSITIVITY,
    CountSource,
    Signal,
    get_accepted_signals,
)
from llmguard.settings import Settings
from llmguard.telemetry.catalog import CALL_LABELS, RISK

MAX_GAP_MINUTES = 120  # Counters and baselines survive a gap of up to this length.
MAX_PUSH_AGE_SECONDS = 900

Rule = dict[str, Any]

TOPIC_LABELS = ("workflow", "signal", "subject")
SERIES_LABELS = (*TOPIC_LABELS, "detector_version")
VERSION_LABELS = (*SERIES_LABELS, "model", "prompt_template")
_CROSS_DETECTOR_LABELS = (*TOPIC_LABELS, "model", "prompt_template")
RESET_TOLERANCE = 1e-4  # A smaller decrease is floating-point error, not a counter reset.

COUNTER_SNAPSHOT = Series("llmguard:counter:seen")
INCREASE = Series("llmguard:counter:increase1m")
BAD, TOTAL = Series("llmguard:drift_bad:1m"), Series("llmguard:drift_total:1m")
LEARNED_BAD, LEARNED_TOTAL = Series("llmguard:drift_bad:learned"), Series("llmguard:drift_total:learned")
RECENT_BAD, RECENT_TOTAL = Series("llmguard:drift_bad:recent"), Series("llmguard:drift_total:recent")
AGE = Series("llmguard:drift_age:minutes")
ESTABLISHED = Series("llmguard:drift_age:established")
EXPECTED = Series("llmguard:drift_baseline:expected")
BEST = Series("llmguard:drift_baseline:best")
SCORE = Series("llmguard:drift_score")
EVIDENCE = Series("llmguard:drift_evidence:failures")
INCIDENT = Series("llmguard:drift_incident:before")
DECAY = Series("llmguard:drift_decay:rate")


def iter_drift_rules(settings: Settings) -> Iterator[Rule]:
    yield from _iter_count_rules()
    yield from _iter_baseline_rules()
    yield from _iter_score_rules()
    yield from _iter_incident_rules(settings)
    yield from _iter_decay_rules(settings)


def _iter_count_rules() -> Iterator[Rule]:
    # Differences of snapshots, unlike increase(), are whole counts, and include a new series' first value.
    for signal in SIGNALS.values():
        for part, count in signal.parts.items():
            yield _build_recording_rule(
                COUNTER_SNAPSHOT, _select_per_process(signal, count), signal=signal.name, part=part
            )
    growth = ((COUNTER_SNAPSHOT - _select_previous(COUNTER_SNAPSHOT)) > -RESET_TOLERANCE) | COUNTER_SNAPSHOT
    yield _build_recording_rule(INCREASE, growth.aggregate_by((*VERSION_LABELS, "part")) > 1e-9)

    repeats = INCREASE(part="repeats")
    discounted_repeats = _select_current(repeats) & (
        repeats.apply_over_range("count_over_time", cusum.REPEAT_WINDOW_MINUTES) <= cusum.MAX_REPEAT_MINUTES
    )
    corrections = (discounted_repeats | _select_current(INCREASE(part="run_repeats"))) * -1
    total = (_select_current(INCREASE(part="total")) | corrections).aggregate_by(VERSION_LABELS) > 0
    total = (total | _select_current(INCREASE(part="superseded")) * -1).aggregate_by(VERSION_LABELS)
    yield _build_recording_rule(TOTAL, clamp_min(total, cusum.MIN_TOTAL), scope="version")
    score_signals = [name for name, signal in SIGNALS.items() if "good" in signal.parts]
    score_deficit = (
        _select_current(INCREASE(part="total", signal=score_signals)) | _select_current(INCREASE(part="good")) * -1
    )
    bad = clamp_min(
        (score_deficit | _select_current(INCREASE(part="bad")) | corrections).aggregate_by(VERSION_LABELS),
        0,
    )
    has_calls = _select_current(TOTAL(scope="version")).aggregate_by(VERSION_LABELS)
    yield _build_recording_rule(BAD, (bad & has_calls) | has_calls * 0, scope="version")
    for series in (TOTAL, BAD):
        yield _build_recording_rule(
            series, _select_current(series(scope="version")).aggregate_by(SERIES_LABELS), scope="workflow"
        )


def select_counter(signal: Signal, count: CountSource) -> Series:
    """Select the scraped series of `count`, which is one of `signal.parts`."""
    metric, outcomes = count
    if metric.kind == "histogram":
        return Series(f"{metric.name}_{outcomes[0]}")
    checks = signal.check or signal.included_checks
    filters = [build_matcher("check", checks)] if checks else []
    filters += [build_matcher("check", signal.excluded_checks, negate=True)] if signal.excluded_checks else []
    filters += [build_matcher(metric.labels[-1], outcomes)] if outcomes else []
    return Series(metric.name, *filters)


def _select_per_process(signal: Signal, count: CountSource) -> Query:
    query = _sum_outcomes(select_counter(signal, count), count)
    source = DETECTOR_SOURCES.get(count.metric)
    if source and signal.includes_subject(source.check):
        versioned_count = count._replace(metric=source.metric)
        selector = select_counter(signal._replace(excluded_checks=()), versioned_count)
        versioned = call_function("label_replace", _sum_outcomes(selector, count), "check", source.check, "", "")
        # A process of release 0.1 exports only the unversioned counter.
        query = Query(f"({versioned} or ignoring (detector_version) {query})")
    if signal.subject_label:
        return call_function("label_replace", query, "subject", "$1", signal.subject_label, "(?s:(.*))")
    return query


def _sum_outcomes(selector: Series, count: CountSource) -> Query:
    return Query(f"sum without ({count.metric.labels[-1]}) ({selector})") if count.metric.outcomes else selector


def _iter_baseline_rules() -> Iterator[Rule]:
    frozen = INCIDENT.apply_over_range("present_over_time", cusum.LEARNING_LAG_MINUTES + 1)
    sparse = _select_previous(LEARNED_TOTAL(signal=SAMPLED_SIGNALS, scope="workflow")) < cusum.SAMPLED_MIN_MEMORY

    def build_learned_counts(learned: Series, counts: Series) -> Query:
        lagged_counts = counts.apply_over_range("last_over_time", 1, cusum.LEARNING_LAG_MINUTES)
        sparse_counts = _select_previous(learned(signal=SAMPLED_SIGNALS)).combine("and", sparse, SERIES_LABELS)
        decayed = sparse_counts * cusum.SAMPLED_BASELINE_DECAY | _select_previous(learned) * cusum.BASELINE_DECAY
        return merge_vectors(decayed, lagged_counts.combine("unless", frozen, SERIES_LABELS))

    yield _build_recording_rule(LEARNED_TOTAL, build_learned_counts(LEARNED_TOTAL, TOTAL) > cusum.MIN_LEARNED_CALLS)
    yield _build_recording_rule(LEARNED_BAD, build_learned_counts(LEARNED_BAD, BAD) & LEARNED_TOTAL)
    yield _build_recording_rule(AGE, ((_select_previous(AGE) + 1) & LEARNED_TOTAL) | (LEARNED_TOTAL * 0 + 1))
    yield _build_recording_rule(ESTABLISHED, _build_established_versions())

    yield _build_recording_rule(
        EXPECTED, _select_frozen_baseline("workflow") | _build_own_baseline("workflow"), scope="workflow"
    )
    own = _build_own_baseline("version").combine("and", ESTABLISHED, _CROSS_DETECTOR_LABELS)
    new_versions = _select_current(TOTAL(scope="version")).combine("unless", ESTABLISHED, _CROSS_DETECTOR_LABELS)
    inherited = (AGE(scope="version") | new_versions).join_values(_build_inherited_baseline(), SERIES_LABELS)
    yield _build_recording_rule(
        EXPECTED, _select_frozen_baseline("version") | merge_vectors(own, inherited, "max"), scope="version"
    )


def _build_established_versions() -> Query:
    """Return the age of each version that is established under any detector."""
    age = AGE(scope="version")
    is_initial = age.join_values(AGE(scope="workflow"), SERIES_LABELS) - age < cusum.INITIAL_VERSION_MINUTES
    lacks_samples = (age(signal=SAMPLED_SIGNALS) < cusum.SAMPLED_NEW_VERSION_MINUTES) & (
        LEARNED_TOTAL(signal=SAMPLED_SIGNALS) < cusum.SAMPLED_NEW_VERSION_TOTAL
    )
    is_mature = (age >= cusum.NEW_VERSION_MINUTES).combine("unless", lacks_samples)
    return (is_mature | (age & is_initial)).aggregate_by(_CROSS_DETECTOR_LABELS, "max")


def _build_inherited_baseline() -> Query:
    """Return the workflow's baseline or, for a sampled signal, that of its established versions if it is lower."""
    baseline = EXPECTED(scope="workflow").aggregate_by(SERIES_LABELS)
    for name in SAMPLED_SIGNALS:
        bad, total = (
            learned(signal=name, scope="version")
            .combine("and", ESTABLISHED, _CROSS_DETECTOR_LABELS)
            .aggregate_by(SERIES_LABELS)
            for learned in (LEARNED_BAD, LEARNED_TOTAL)
        )
        workflow = EXPECTED(signal=name, scope="workflow").aggregate_by(SERIES_LABELS)
        baseline = (cusum.compute_expected_rate(bad, total, SIGNALS[name].sensitivity) < workflow) | baseline
    return baseline


def _select_frozen_baseline(scope: str) -> Query:
    """Freeze a baseline during an incident, so that a persistent regression is not reported as resolved."""
    return EXPECTED(scope=scope).with_offset(1).combine("and", INCIDENT.with_offset(1), SERIES_LABELS)


def _build_own_baseline(scope: str) -> Query:
    def build_baseline(sensitivity: cusum.Sensitivity, names: Sequence[str]) -> Any:
        bad, total, age = (series(scope=scope, signal=names) for series in (LEARNED_BAD, LEARNED_TOTAL, AGE))
        rate = cusum.compute_expected_rate(bad, total, sensitivity)
        return cusum.add_young_baseline_margin(rate, age) if sensitivity.is_immediate else rate

    return _combine_sensitivities(build_baseline)


def _combine_sensitivities(build: Callable[[cusum.Sensitivity, Sequence[str]], Query]) -> Query:
    return reduce(Query.__or__, starmap(build, SIGNALS_BY_SENSITIVITY.items()))


def _iter_score_rules() -> Iterator[Rule]:
    sibling_labels = ("workflow", "signal", "detector_version", "scope")

    def build_increment(sensitivity: cusum.Sensitivity, names: Sequence[str]) -> Any:
        bad, total, baseline = (
            _select_current(BAD(signal=names)),
            _select_current(TOTAL(signal=names)),
            EXPECTED(signal=names),
        )
        sibling_counts = baseline.join_values(baseline.aggregate_by(sibling_labels, "count"), sibling_labels)
        return cusum.compute_cusum_increment(bad, total, baseline, sibling_counts, sensitivity)

    sampled_total = TOTAL(signal=SAMPLED_SIGNALS)
    active = TOTAL.apply_over_range("present_over_time", cusum.INACTIVE_VERSION_MINUTES)
    active |= sampled_total.apply_over_range("present_over_time", cusum.SAMPLED_INACTIVE_VERSION_MINUTES)
    workflow_total = _select_current(TOTAL(scope="workflow"))
    inactive = SCORE.with_offset(1).combine("unless", active).combine("and", workflow_total, TOPIC_LABELS)
    score = merge_vectors(
        SCORE.with_offset(1).combine("unless", inactive) * cusum.SCORE_DECAY, _combine_sensitivities(build_increment)
    )
    score = merge_vectors(score, _build_score_limit(), "min")
    # A rolling detector upgrade shifts the mix of versions under each detector, so only versions are scored.
    labels, ages = (*TOPIC_LABELS, "scope"), AGE(scope="workflow") | workflow_total * 0
    oldest = AGE(scope="workflow").aggregate_by(labels, "max")
    in_rollout = (ages.aggregate_by(labels, "min") < cusum.DETECTOR_ROLLOUT_MINUTES) < oldest
    yield _build_recording_rule(
        SCORE, (clamp_max(score, cusum.MAX_SCORE) > cusum.MIN_SCORE).combine("unless", in_rollout, labels)
    )


def _build_score_limit() -> Query:
    bad, total, baseline, score = (series(signal=IMMEDIATE_SIGNALS) for series in (BAD, TOTAL, EXPECTED, SCORE))
    window_bad, window_total = (
        counts.apply_over_range("sum_over_time", cusum.BURST_WINDOW_MINUTES) for counts in (bad, total)
    )
    limit: Query = cusum.compute_window_increment_limit(window_bad, window_total, baseline)
    return limit + (score.with_offset(cusum.BURST_WINDOW_MINUTES) | baseline * 0) & _select_current(total)


def _iter_incident_rules(settings: Settings) -> Iterator[Rule]:
    retained_share = cusum.compute_retained_share(RECENT_TOTAL.with_offset(1).aggregate_by(SERIES_LABELS))
    for recent, counts in ((RECENT_BAD, BAD), (RECENT_TOTAL, TOTAL)):
        retained = recent.with_offset(1) * recent.with_offset(1).join_values(retained_share, SERIES_LABELS)
        yield _build_recording_rule(
            recent,
            merge_vectors(retained, _select_current(counts(scope="version"))).combine("and", SCORE, SERIES_LABELS),
        )

    # These counts exist only while an incident opens, so that the attribution's many operands are cheap to select.
    opening_scores = (SCORE >= 1).combine("unless", INCIDENT.with_offset(1), SERIES_LABELS)
    opening_baseline = EXPECTED(scope="version").combine("and", opening_scores, SERIES_LABELS) & RECENT_TOTAL
    yield _build_recording_rule(EVIDENCE, opening_baseline, part="baseline")
    baseline = _select_evidence("baseline")
    for part, failures in (("observed", RECENT_BAD & baseline), ("expected", RECENT_TOTAL * baseline)):
        scaled = cusum.scale_to_failures(failures, _select_evidence("baseline", signal=MEAN_SIGNALS))
        yield _build_recording_rule(EVIDENCE, scaled | failures * 1, part=part)

    # The attribution is fixed when an incident opens, because a change of labels would create a second alert.
    rate = (LEARNED_BAD(scope="workflow") / LEARNED_TOTAL(scope="workflow")).aggregate_by(SERIES_LABELS)
    attributed = _build_singled_out_version().combine("or", opening_scores.aggregate_by(SERIES_LABELS), SERIES_LABELS)
    opening = attributed.join_values(rate, SERIES_LABELS)
    ongoing = INCIDENT.with_offset(1).combine("and", SCORE > cusum.RECOVERY_SCORE, SERIES_LABELS)
    yield _build_recording_rule(
        INCIDENT, _exclude_accepted(ongoing.combine("or", opening, SERIES_LABELS), INCIDENT, settings)
    )


def _select_evidence(part: str, **labels: Sequence[str]) -> Query:
    return Query(f"sum without (part) ({EVIDENCE(part=part, **labels)})")


def _build_singled_out_version() -> Query:
    """Return the worst version of each opening incident, if it fails more than the others or since its rollout."""
    baseline = _select_evidence("baseline")
    score = SCORE(scope="version") | RECENT_TOTAL * 0
    worst = cusum.compute_attribution_score(score, RECENT_BAD, RECENT_TOTAL, baseline).select_top(SERIES_LABELS)
    evidence = add_workflow_sums(_select_evidence("observed"), _select_evidence("expected"))
    learned = LEARNED_BAD(scope="version"), LEARNED_TOTAL(scope="version")
    was_healthy = cusum.has_healthy_history(*learned, RECENT_BAD, RECENT_TOTAL, baseline)
    has_failed_since_rollout = baseline.combine("unless", ESTABLISHED, _CROSS_DETECTOR_LABELS).combine(
        "unless", was_healthy
    )
    is_singled_out = cusum.is_rise_confined(*evidence) & (
        has_failed_since_rollout | cusum.exceeds_other_versions(*evidence)
    )
    version: Query = worst & is_singled_out
    return version.aggregate_by(VERSION_LABELS)


def add_workflow_sums(*counts: Query) -> list[Query]:
    """Return each of `counts`, which are by version, and then each one's sum over the versions of a workflow."""
    return [*counts, *(count.join_values(count.aggregate_by(SERIES_LABELS), SERIES_LABELS) for count in counts)]


def _iter_decay_rules(settings: Settings) -> Iterator[Rule]:
    mature = EXPECTED(scope="workflow") & (AGE(scope="workflow") >= cusum.MIN_BASELINE_AGE_MINUTES)
    best = ((_select_previous(BEST) * cusum.BEST_BASELINE_GROWTH) < mature) | mature
    yield _build_recording_rule(BEST, _exclude_accepted(best, BEST, settings))

    rate = LEARNED_BAD(scope="workflow") / LEARNED_TOTAL(scope="workflow")
    yield _build_recording_rule(
        DECAY, rate & (_build_decay_condition(is_mean=False) | _build_decay_condition(is_mean=True))
    )


def _build_decay_condition(*, is_mean: bool) -> Any:
    names = [name for name, signal in SIGNALS.items() if signal.sensitivity.is_mean == is_mean]
    counts = (series(scope="workflow", signal=names) for series in (LEARNED_BAD, LEARNED_TOTAL, BEST))
    decayed = partial(cusum.has_decayed, *counts, is_mean=is_mean)
    return decayed(odds=cusum.DECAY_OPEN_ODDS) | (decayed(odds=cusum.DECAY_CLOSE_ODDS) & DECAY.with_offset(1))


def _exclude_accepted(query: Query, recorded: Series, settings: Settings) -> Query:
    for workflow, names in get_accepted_signals(settings).items():
        series_keys = EXPECTED(workflow=workflow, signal=names) | recorded(workflow=workflow, signal=names)
        query = query.combine("unless", series_keys, SERIES_LABELS)
    return query


def _select_current(series: Series) -> Query:
    """Select this evaluation's values. A plain selector repeats the last ones for five minutes after a restart."""
    return series.apply_over_range("last_over_time", 1)


def _select_previous(series: Series) -> Query:
    return series.apply_over_range("last_over_time", MAX_GAP_MINUTES, offset_minutes=1)


def iter_rate_rules() -> Iterator[Rule]:
    yield _build_recording_rule(Series("llmguard:parse_failure_rate:5m"), _build_rate_query("parse", 5))
    yield _build_recording_rule(Series("llmguard:schema_failure_rate:5m"), _build_rate_query("schema", 5))
    yield _build_recording_rule(Series("llmguard:edit_rate:1h"), _build_rate_query("edits", 60))
    by_field = call_function(
        "label_replace", _build_rate_query("fields", 60, "subject"), "field", "$1", "subject", "(?s:(.*))"
    )
    yield _build_recording_rule(Series("llmguard:field_edit_rate:1h"), by_field.aggregate_by((*CALL_LABELS, "field")))
    risk, scored = (
        build_increase_query(Series(f"{RISK.name}_{part}"), 60).aggregate_by(CALL_LABELS) for part in ("sum", "count")
    )
    yield _build_recording_rule(Series("llmguard:risk_score:1h"), risk / (scored > 0))


def _build_rate_query(signal: str, minutes: int, *labels: str) -> Query:
    bad, total, superseded = (
        INCREASE(signal=signal, part=part)
        .apply_over_range("sum_over_time", minutes)
        .aggregate_by((*CALL_LABELS, *labels))
        for part in ("bad", "total", "superseded")
    )
    if "superseded" in SIGNALS[signal].parts:
        # The superseded feedback may be older than the window, which would give a rate over 1.
        return call_function("clamp_max", (bad | total * 0) / ((total - superseded) | total), 1)
    return (bad | total * 0) / total


def _build_recording_rule(series: Series, query: Query, **labels: str) -> Rule:
    return {"record": series.name, "expr": str(query), **({"labels": labels} if labels else {})}


def build_increase_query(counter: Series, minutes: int) -> Query:
    """Return each series' increase in the last `minutes`, including the first value of a new series."""
    new_series = select_new_series(counter, format_window(minutes), f"{minutes}m")
    return new_series | counter.apply_over_range("increase", minutes + 1)


def select_new_series(counter: Series, window: str, offset: str) -> Query:
    """Select the whole value of each series that first appeared in `window`, which `rate` and `increase` omit.

    `offset` is the duration back to the start of `window`. A series that was reset in `window` is left to them.
    """
    existing = Query(f"present_over_time({counter}[{format_window(MAX_GAP_MINUTES)}] offset {offset})")
    was_reset = Query(f"resets({counter}[{window}])") > 0
    return Query(f"max_over_time({counter}[{window}])").combine("unless", existing | was_reset)


def select_current_gauge(gauge: Series) -> Query:
    """Exclude the values that a Pushgateway still exposes more than MAX_PUSH_AGE_SECONDS after their push."""
    stale_groups = Series("push_time_seconds") < call_function("time") - MAX_PUSH_AGE_SECONDS
    # Without `honor_labels`, Prometheus renames a group's `job` and `instance` with the prefix `exported_`.
    return gauge.combine(
        "unless", stale_groups, ("job", "instance", "exported_job", "exported_instance", "group_created")
    )

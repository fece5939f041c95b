"""The sentences of an explanation, shared by the command, the pages and the webhook. Backticks mark values."""

from collections.abc import Iterable
from datetime import UTC, datetime

from llmguard.alerting import messages
from llmguard.alerting.explain.results import (
    Cause,
    Condition,
    Counts,
    Explanation,
    ParameterChange,
    Pattern,
    TemplateChange,
)
from llmguard.alerting.signals import SIGNALS
from llmguard.store.observations import RUN_SIGNALS, SignalScope

CONFIRMED_SUBJECT = "confirmed"  # The subject of the signal `leaks` that selects confirmed leaks.
SAMPLE_NOTE = "The failures in the window are counted exactly. The other counts are estimated from a sample."

_RANGE_UNITS = {"input_length": " bytes", "input_tokens": ""}
_CONCLUSIONS = {
    "rose_alike": "All segments rose alike: no template, model, tenant, user or parameter stands out. "
    "Look at the failure patterns, and at what all calls share, such as the provider or the input data.",
    "no_cause_found": "No segment stands out clearly enough to be named. More calls may single one out.",
    "no_rise": "This is not a significant rise, so there is no cause to find.",
    "no_baseline": "There are no earlier calls to compare with, and no segment stands out.",
    "no_calls": "The window has no call that this signal counts.",
}


def format_title(scope: SignalScope) -> str:
    signal = SIGNALS[scope.signal]
    if scope.subject == CONFIRMED_SUBJECT and scope.signal == "leaks":
        return f"Confirmed leaks in {scope.workflow}"
    # Without a subject, a title such as "Edits of the field" covers all of them.
    topic = messages.format_topic(signal, scope.subject) if scope.subject else signal.title.replace(" the ", " any ")
    return f"{topic} in {scope.workflow}"


def format_time(timestamp: float, reference: float) -> str:
    """Return "14:05", with the day if it is not that of `reference`."""
    parsed = datetime.fromtimestamp(timestamp, UTC)
    day = "" if timestamp // 86_400 == reference // 86_400 else f"{parsed.day} {parsed:%b} "
    return f"{day}{parsed:%H:%M}"


def format_window(since: float, until: float | None, now: float) -> str:
    """`until` is None for a window that includes the latest call."""
    if until is None:
        return f"since {format_time(since, now)} UTC"
    return f"from {format_time(since, now)} to {format_time(until, since)} UTC"


def format_signal_value(value: float | None, signal: str) -> str:
    return "–" if value is None else messages.format_value(value, SIGNALS[signal])


def format_baseline(value: float, signal: str, *, has_risen: bool) -> str:
    return ("up from {}" if has_risen else "against {} before").format(format_signal_value(value, signal))


def format_counts(counts: Counts, signal: str, *, is_estimated: bool = False) -> str:
    """Return "30 of 200 (15%)" for a rate, and "2.1 s over 200 calls" for a mean."""
    unit, total = "run" if signal in RUN_SIGNALS else "call", f"{'about ' * is_estimated}{counts.total:,}"
    if not counts.total:
        return f"no {unit}s"
    value = format_signal_value(counts.value, signal)
    if counts.failed is None:
        return f"{value} over {total} {unit}{'s' * (counts.total != 1)}"
    if counts.value is None:
        return f"{counts.failed:,} of {total}"
    is_weighted = abs(counts.value - counts.failed / counts.total) > 0.005
    note = " of the score lost" if signal == "judge" else ", weighted by sample rate" * is_weighted
    return f"{counts.failed:,} of {total} ({value}{note})"


def format_conditions(conditions: Iterable[Condition], separator: str = " and ") -> str:
    return separator.join(map(_format_condition, conditions))


def _format_condition(condition: Condition) -> str:
    name, value = condition.dimension, condition.value
    if name in _RANGE_UNITS:
        return f"{name} `{value}`{_RANGE_UNITS[name]}"
    return f"{name} not set" if value is None else f"{name} `{value}`"


def describe_cause(cause: Cause, signal: str) -> str:
    inside, outside, name = cause.inside, cause.outside, format_conditions(cause.conditions)
    counts = format_counts(inside.during, signal)
    rest = f"{format_signal_value(outside.during.value, signal)} outside it"
    if not cause.has_control_group or not outside.during.total:
        rest = f"{format_signal_value(outside.before.value, signal)} before it"
    if cause.kind == "new_value":
        text = f"{name} is new: {counts}, against {rest}"
    elif cause.kind == "share_grew":
        periods = ((inside.before, outside.before), (inside.during, outside.during))
        before, during = (part.total / (part.total + others.total) for part, others in periods)
        text = f"{name} grew from {before:.1%} to {during:.1%} of the traffic: {counts}, against {rest}"
    elif cause.kind == "rate_rose":
        text = f"{name} rose: {counts}, up from {format_signal_value(inside.before.value, signal)}, against {rest}"
    else:
        return f"{name}: {counts}, against {rest}."
    return f"{text}. It explains {cause.explained_share:.0%} of the excess."


def list_caveats(cause: Cause) -> list[str]:
    caveats = []
    if cause.equivalents:
        names = format_conditions(cause.equivalents, ", ")
        caveats.append(f"The same calls have {names}, so the data cannot separate these.")
    if not cause.has_control_group:
        caveats.append("No other calls ran at the same time, so the evidence is that the rise starts with it.")
    return caveats


def describe_pattern(pattern: Pattern) -> str:
    return f"{pattern.share:.0%}: {pattern.description}"


def describe_pattern_basis(explanation: Explanation) -> str:
    count, failed = explanation.examined_count, explanation.during.failed
    if failed is None:
        unit = "runs" if explanation.signal in RUN_SIGNALS else "calls"
        return f"Patterns of {count:,} {unit} above the earlier 90th percentile"
    return "Failure patterns" if count >= failed else f"Failure patterns, in a sample of {count:,}"


def describe_parameter_change(change: ParameterChange) -> str:
    before, after = ("not set" if value in (None, "") else f"`{value}`" for value in (change.before, change.after))
    return f"{change.name}: {before} → {after}"


def describe_unchanged_parts(change: TemplateChange) -> str:
    unchanged = [name for name, lines in change.diffs.items() if lines == ()] + ["parameters"] * (not change.parameters)
    unknown = [name for name, lines in change.diffs.items() if lines is None]
    parts = (("Unchanged", unchanged), ("Not stored for both versions", unknown))
    return " ".join(f"{heading}: {', '.join(names)}." for heading, names in parts if names)


def describe_headline(explanation: Explanation, now: float) -> str:
    scope = SignalScope(explanation.workflow, explanation.signal, explanation.subject)
    return f"{format_title(scope)}: {describe_figure(explanation, now)}."


def describe_figure(explanation: Explanation, now: float) -> str:
    """Return the window's figure and its baseline, as in "30 of 200 (15%) since 14:05 UTC, up from 2%"."""
    before, during, signal = explanation.before.value, explanation.during.value, explanation.signal
    counts = format_counts(explanation.during, signal, is_estimated=explanation.is_total_estimated)
    figure = f"{counts} {format_window(explanation.since, None if explanation.is_ongoing else explanation.until, now)}"
    if before is None or during is None:
        return figure
    has_risen = (
        during > before
        and explanation.conclusion != "no_rise"
        and not any(cause.kind == "higher_rate" for cause in explanation.causes)
    )
    return f"{figure}, {format_baseline(before, signal, has_risen=has_risen)}"


def describe_conclusion(explanation: Explanation) -> str:
    first = explanation.causes[0].description if explanation.causes else _CONCLUSIONS[explanation.conclusion]
    return " ".join((first, *list_notes(explanation)))


def list_notes(explanation: Explanation) -> list[str]:
    """Return the sentences that qualify all causes."""
    notes = []
    if 0 < sum(cause.explained_share for cause in explanation.causes if cause.kind != "higher_rate") < 0.5:
        notes.append("Most of the excess has no specific cause: the other calls rose too.")
    if explanation.onset != explanation.since:
        onset = format_time(explanation.onset, explanation.until)
        notes.append(f"The rise began at about {onset} UTC, so segments are compared before and after that time.")
    return notes

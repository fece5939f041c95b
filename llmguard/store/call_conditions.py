"""The SQL conditions of a `CallFilter` and of each signal.

The call list, the JSON API and every figure that links to calls use these conditions, so a figure and its list agree.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec import structs

from llmguard._utils.ids import get_id_prefix
from llmguard.checks import AGENT_CHECKS, BUDGET_CHECK
from llmguard.records import SAFETY_CHECKS
from llmguard.store import sql
from llmguard.store.call_filter import ANY, DIMENSIONS, INDEXED_DIMENSIONS, CallFilter, get_signal_time
from llmguard.store.runs import match_calls
from llmguard.store.schema import calls, conversation_scores, feedback, runs, scores

Condition = sa.ColumnElement[bool]

MAX_LATENCY_SECONDS = 3600  # A range of end times includes the calls that started up to this long before it.
_RISKY_VERDICTS = ("review", "reject")
_VERDICT_GROUPS = {"risky": _RISKY_VERDICTS, "scored": ("safe", *_RISKY_VERDICTS)}
_RUN_CHECKS = (*AGENT_CHECKS, BUDGET_CHECK)
_SCORE_AND_FEEDBACK_FIELDS = {"verdict", "unscored_reason", "finding", "criterion", "feedback", "field"}
_FAILURE_FIELDS = {"check", "leak", "status", "tool_error", "signal"}
_SIGNAL_CHECKS = {"parse": "parse", "schema": "schema", "refusals": "refused"}

# SQLite uses a partial index only if the query has its condition as a literal.
_IS_ERROR = calls.c.status == sa.literal_column("'error'")
IS_NEGATIVE = feedback.c.outcome != sa.literal_column("'accepted'")
_PLACEHOLDER_IDS = sa.select(calls.c.id).where(calls.c.attempts == sa.literal_column("0")).correlate(None)
IS_PLACEHOLDER = calls.c.id.in_(_PLACEHOLDER_IDS)  # A subquery, so that an index of `calls` can cover it.
_IS_FIRST_ATTEMPT = calls.c.retry_of.is_(None)
END_TIME = calls.c.at + calls.c.latency_ms / 1000


class SignalConditions(NamedTuple):
    """The denominator and the numerator of a signal. They are equal for a signal that is a mean, such as latency."""

    eligible: Condition
    failed: Condition


def build_conditions(call_filter: CallFilter) -> list[Condition]:
    """Return the conditions on `calls` of all fields but `q`. They are false or null for the other calls."""
    return [*build_field_conditions(call_filter), *([] if includes_placeholders(call_filter) else [~IS_PLACEHOLDER])]


def includes_placeholders(call_filter: CallFilter) -> bool:
    """A placeholder row only has feedback and is not counted as a call, so only some filters include it."""
    is_about_feedback = "feedback" in (call_filter.time, get_signal_time(call_filter.signal))
    return is_about_feedback or any((call_filter.feedback, call_filter.field, call_filter.q, call_filter.user_id))


def build_field_conditions(call_filter: CallFilter) -> list[Condition]:
    """Return `build_conditions` without the exclusion of placeholders."""
    values = {name: value for name, value in structs.asdict(call_filter).items() if value not in (None, "")}
    conditions = [*_iter_dimension_conditions(values), *_iter_time_conditions(call_filter)]
    conditions += [calls.c[name].is_(None) for name in call_filter.missing]
    conditions += [build(values[name]) for name, build in _CONDITION_BUILDERS.items() if name in values]
    if feedback_conditions := list(_iter_feedback_conditions(call_filter)):
        conditions.append(_match_feedback(*feedback_conditions))
    if call_filter.signal and get_signal_time(call_filter.signal) != "feedback":
        conditions.append(build_signal_conditions(call_filter.signal, call_filter.subject or "").failed)
    return conditions


def build_signal_conditions(signal: str, subject: str = "") -> SignalConditions:
    """Return the calls that the metric of `signal` counts. A run is represented by its first call."""
    name = _SIGNAL_CHECKS.get(signal) or subject
    is_request = calls.c.attempts > 0
    is_answered = is_request & (calls.c.status == "ok")
    match signal:
        case "checks" if name == "grounding":
            return SignalConditions(_match_grounding(_VERDICT_GROUPS["scored"]), _match_grounding(_RISKY_VERDICTS))
        case "checks" if not name:
            other_checks: sa.ColumnElement[Any] = calls.c.failed_checks
            for excluded in (*_SIGNAL_CHECKS.values(), *SAFETY_CHECKS, *_RUN_CHECKS):
                other_checks = sa.func.replace(other_checks, sql.encode_set([excluded]), ",")
            has_failed: Condition = calls.c.failed_checks.is_not(None) & (other_checks != ",") & _IS_FIRST_ATTEMPT
            return SignalConditions(is_answered, _match_either(has_failed, _match_grounding(_RISKY_VERDICTS)))
        case "parse" | "schema" | "refusals" | "checks" | "run_checks":
            names = [name] if name else _RUN_CHECKS
            results = [_encode_check(name, outcome) for name in names for outcome in ("pass", "fail")]
            has_run = sa.or_(*(sql.build_contains(calls.c.checks, result) for result in results))
            has_failed = sa.or_(*(sql.build_contains(calls.c.failed_checks, sql.encode_set([name])) for name in names))
            failed = _IS_FIRST_ATTEMPT & calls.c.failed_checks.is_not(None) & has_failed
            return SignalConditions(_IS_FIRST_ATTEMPT & has_run, failed)
        case "errors":
            return SignalConditions(is_request, _IS_ERROR)
        case "leaks":
            return SignalConditions(is_answered, _match_leak(subject or "suspected"))
        case "edits":
            return SignalConditions(_match_feedback(), _match_feedback(_has_outcome("negative")))
        case "fields":
            has_field = _match_feedback(build_field_feedback_conditions(subject or ANY).eligible)
            return SignalConditions(has_field, _match_feedback(_has_edited_field(subject or ANY)))
        case "risky":
            return SignalConditions(*(calls.c.sampled & _match_verdict(group) for group in ("scored", "risky")))
        case "judge":
            return SignalConditions(*(match_criterion(subject or ANY, is_low=is_low) for is_low in (False, True)))
        case "tool_errors":
            is_counted = _IS_FIRST_ATTEMPT & (calls.c.status != "error")  # A repeated request repeats its results.
            has_result = _match_tool_result(subject or ANY)
            return SignalConditions(is_counted & has_result, is_counted & _match_tool_error(subject or ANY))
        case "latency":
            return SignalConditions(is_answered, is_answered)
        case "cost":
            is_priced = is_answered & calls.c.cost_usd.is_not(None)
            return SignalConditions(is_priced, is_priced)
    steps = calls.alias("steps")
    is_first = (
        calls.c.id == sa.select(sa.func.min(steps.c.id)).where(steps.c.run_id == calls.c.run_id).scalar_subquery()
    )
    is_finished = is_first & _match_run(runs.c.outcome.is_not(None))
    has_failed = is_first & _match_run(runs.c.outcome != "completed")
    return SignalConditions(is_finished, has_failed if signal == "run_failures" else is_finished)


def _choose_indexed_dimensions(values: dict[str, Any]) -> list[str]:
    """Return the dimensions whose index to use. SQLite has no statistics by which to choose the most selective one."""
    names = [name for name in INDEXED_DIMENSIONS if name in values]
    if not names or names[0].endswith("_id"):
        return names[:1]
    time_fields = {values.get("time"), get_signal_time(values.get("signal"))}
    is_grounding = "grounding" in (values.get("check"), values.get("subject"))
    if is_grounding or time_fields & {"score", "feedback"} or values.keys() & _SCORE_AND_FEEDBACK_FIELDS:
        return []  # Few calls have a score or feedback.
    if "workflow" in names and values.keys() & _FAILURE_FIELDS:
        return ["workflow"]  # The indexes of failures start with it.
    return ["prompt_template", "workflow"] if names[0] == "prompt_template" else names[:1]


def _iter_dimension_conditions(values: dict[str, Any]) -> Iterator[Condition]:
    disabled_names = set(INDEXED_DIMENSIONS).difference(_choose_indexed_dimensions(values))
    for name in DIMENSIONS:
        if name == "run_id" and name in values:
            yield match_calls("run", values[name])
        elif name in values:
            yield (calls.c[name] + "" if name in disabled_names else calls.c[name]) == values[name]


def _iter_time_conditions(call_filter: CallFilter) -> Iterator[Condition]:
    since, until = call_filter.since, call_filter.until
    match call_filter.time:
        case "score":
            # An answer that cannot be scored gets its verdict when it ends, and has no row in `scores`.
            scored_at = sa.select(scores.c.at).where(scores.c.call_id == calls.c.id).scalar_subquery()
            yield calls.c.verdict.is_not(None)
            yield from _iter_bounds(sa.func.coalesce(scored_at, END_TIME), since, until)
        case "end":
            # The id decides wherever it can, so that a count reads only the index.
            if since is not None:
                yield calls.c.id >= get_id_prefix(since - MAX_LATENCY_SECONDS)
                yield (calls.c.id >= get_id_prefix(since + 0.001)) | (since <= END_TIME)
            if until is not None:
                yield calls.c.id < get_id_prefix(until + 0.001)
                yield (calls.c.id < get_id_prefix(until - MAX_LATENCY_SECONDS)) | (until > END_TIME)
        case "start" | None:
            yield from _iter_bounds(
                calls.c.id, *(None if end is None else get_id_prefix(end) for end in (since, until))
            )


def _iter_feedback_conditions(call_filter: CallFilter) -> Iterator[Condition]:
    """Yield the conditions on `feedback`. In one subquery, the index on its time serves them all."""
    if call_filter.time == "feedback":
        yield sa.and_(sa.true(), *_iter_bounds(feedback.c.at, call_filter.since, call_filter.until))
    if call_filter.feedback:
        yield _has_outcome(call_filter.feedback)
    if call_filter.field:
        yield _has_edited_field(call_filter.field)
    if call_filter.signal == "edits":
        yield _has_outcome("negative")
    if call_filter.signal == "fields":
        yield _has_edited_field(call_filter.subject or ANY)


def _iter_bounds(column: sa.ColumnElement[Any], minimum: object, maximum: object) -> Iterator[Condition]:
    if minimum is not None:
        yield column >= minimum
    if maximum is not None:
        yield column < maximum


def _match_either(*conditions: Condition) -> Condition:
    """Return the disjunction of `conditions` as a union, in which each one can use its own index."""
    return calls.c.id.in_(sa.union_all(*(sa.select(calls.c.id).where(part).correlate(None) for part in conditions)))


def _match_member(column: sa.Column[str], name: str) -> Condition:
    is_member = sa.true() if name == ANY else sql.build_contains(column, sql.encode_set([name]))
    return column.is_not(None) & is_member


def _match_tool(name: str) -> Condition:
    return sql.build_contains(calls.c.tools, '"' if name == ANY else sql.to_json(name))


def _match_tool_result(name: str) -> Condition:
    return sql.build_contains(calls.c.tool_results, '["' if name == ANY else f"[{sql.to_json(name)}")


def _match_any_step(condition: Condition) -> Condition:
    return calls.c.run_id.in_(sa.select(calls.c.run_id).where(calls.c.run_id.is_not(None), condition).correlate(None))


def _match_tool_error(name: str) -> Condition:
    return _match_member(calls.c.failed_tools, name)


def _match_check(name: str) -> Condition:
    if name == "grounding":  # A check in the metrics, but stored in the call's score.
        return _match_grounding(_RISKY_VERDICTS)
    has_failed = _match_member(calls.c.failed_checks, name)
    return _match_either(has_failed, _match_grounding(_RISKY_VERDICTS)) if name == ANY else has_failed


def _encode_check(name: str, outcome: str) -> str:
    return f'"name":{sql.to_json(name)},"outcome":"{outcome}"'


def _match_leak(certainty: str) -> Condition:
    has_leak = sa.or_(*(sql.build_contains(calls.c.failed_checks, sql.encode_set([name])) for name in SAFETY_CHECKS))
    is_confirmed = sql.build_contains(calls.c.checks, '"confirmed":true')
    has_certainty = {"confirmed": is_confirmed, "suspected": ~is_confirmed}.get(certainty, sa.true())
    return calls.c.failed_checks.is_not(None) & has_leak & has_certainty


def _match_verdict(verdict: str) -> Condition:
    return calls.c.verdict.in_(_VERDICT_GROUPS.get(verdict, (verdict,)))


def _contains_json(column: sa.Column[bytes], text: str) -> Condition:
    """`text` has an unescaped quote next to a colon, so it cannot match inside one of the JSON's strings."""
    return sql.build_contains(column, text.encode())


def _match_score(condition: Condition) -> Condition:
    return calls.c.verdict.is_not(None) & sa.exists().where(scores.c.call_id == calls.c.id, condition)


def _match_grounding(verdicts: tuple[str, ...]) -> Condition:
    """Match the sampled answers to which the detector gave one of `verdicts`, before the judge's scores apply."""
    parts = [_contains_json(scores.c.score, f'"assessment":{{"verdict":"{verdict}"') for verdict in verdicts]
    is_candidate = calls.c.verdict.in_(verdicts) if verdicts == _RISKY_VERDICTS else sa.true()
    return is_candidate & calls.c.sampled & _match_score(sa.or_(*parts))


def match_criterion(name: str, *score_conditions: Condition, is_low: bool = True) -> Condition:
    """Match the calls that the judge scored on the criterion `name`, alone or as the last call of a conversation.

    `score_conditions` on `scores` repeat the query's other conditions, so that fewer candidates are listed.
    """
    prefix = ("" if name == ANY else f'"criterion":{sql.to_json(name)}') + ',"score":'
    digits = "0" if is_low else "01"

    def has_score(column: sa.Column[bytes]) -> Condition:
        return sa.or_(*(_contains_json(column, prefix + digit) for digit in digits))

    item_id = conversation_scores.c.call_id
    last_call_id = sa.func.substr(item_id, 1, sa.func.length(item_id) - sa.func.length(conversation_scores.c.kind) - 1)
    last_call_ids = sa.select(last_call_id).where(has_score(conversation_scores.c.score))
    has_answer_score = sa.exists().where(scores.c.call_id == calls.c.id, has_score(scores.c.score))
    # The candidates come from an index, so only the scores of calls that match the other conditions are read.
    candidates = sa.select(scores.c.call_id).where(*score_conditions).correlate(None).union_all(last_call_ids)
    return calls.c.id.in_(candidates) & (has_answer_score | calls.c.id.in_(last_call_ids))


def _match_unscored_reason(reason: str) -> Condition:
    has_reason = _match_score(_contains_json(scores.c.score, f'"unscored_reason":"{reason}"'))
    is_implied = ~_match_score(sa.true()) if reason == "no_sources" else sa.false()
    return (calls.c.verdict == "unscored") & (has_reason | is_implied)


def _match_feedback(*conditions: Condition) -> Condition:
    return calls.c.id.in_(sa.select(feedback.c.call_id).where(*conditions).correlate(None))


def _has_outcome(outcome: str) -> Condition:
    if outcome in ("edited", "rejected"):
        return IS_NEGATIVE & (feedback.c.outcome == outcome)
    return {"negative": IS_NEGATIVE, ANY: sa.true()}.get(outcome, feedback.c.outcome == outcome)


def _has_edited_field(label: str) -> Condition:
    return IS_NEGATIVE & build_field_feedback_conditions(label).failed


def build_field_feedback_conditions(label: str) -> SignalConditions:
    """Return the conditions on `feedback` that it has the field `label`, and that this field was edited."""
    parts = ('["', '",true]') if label == ANY else (f"[{sql.to_json(label)},", f"[{sql.to_json(label)},true]")
    return SignalConditions(*(sql.build_contains(feedback.c.fields, part) for part in parts))


def _match_run(condition: Condition) -> Condition:
    return calls.c.run_id.in_(sa.select(runs.c.id).where(runs.c.kind == "run", condition).correlate(None))


_CONDITION_BUILDERS: dict[str, Callable[[Any], Condition]] = {
    "status": lambda status: _IS_ERROR if status == "error" else calls.c.status == status,
    "offered_tool": lambda name: sql.build_contains("," + calls.c.offered_tools + ",", sql.encode_set([name])),
    "tool": _match_tool,
    "tool_result": _match_tool_result,
    "run_tool": lambda name: _match_any_step(_match_tool(name)),
    "run_tool_error": lambda name: _match_any_step(_match_tool_error(name)),
    "tool_error": _match_tool_error,
    "min_input_bytes": lambda size: calls.c.input_bytes >= size,
    "max_input_bytes": lambda size: calls.c.input_bytes < size,
    "min_input_tokens": lambda count: calls.c.input_tokens >= count,
    "max_input_tokens": lambda count: calls.c.input_tokens < count,
    "min_latency_ms": lambda latency: calls.c.latency_ms >= latency,
    "min_cost_usd": lambda cost: calls.c.cost_usd >= cost,
    "check": _match_check,
    "leak": _match_leak,
    "verdict": _match_verdict,
    "unscored_reason": _match_unscored_reason,
    "finding": lambda kind: _match_score(_contains_json(scores.c.score, f'"kind":"{kind}"')),
    "criterion": match_criterion,
    "run_outcome": lambda outcome: _match_run(runs.c.outcome == outcome),
    "sampled": lambda is_sampled: calls.c.sampled if is_sampled else ~calls.c.sampled,
    "retry": lambda is_retry: calls.c.retry_of.is_not(None) if is_retry else _IS_FIRST_ATTEMPT,
}

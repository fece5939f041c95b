"""Each filter and signal selects exactly the calls that a direct reading of the records, or the metrics, counts."""

import random

import pytest
import sqlalchemy as sa
from msgspec.structs import asdict

from llmguard.records import Assessment, CheckResult, Feedback, Finding, JudgeScore, Run, Score, ToolResult
from llmguard.store import calls, schema
from llmguard.store.call_conditions import build_signal_conditions
from llmguard.store.call_filter import CallFilter
from llmguard.store.call_search import count_calls, list_calls
from llmguard.telemetry import catalog
from llmguard.telemetry.metrics import MetricBatch
from tests.support.review import make_call

START = 1_700_000_000
CHECK_NAMES = ("parse", "Parse", "schema", "refused", "length", "tool_loop")
TOOL_NAMES = ("get", "get_order", 'a"b')
VERDICTS = ("safe", "review", "reject", "unscored")


def generate_case(index, rng):
    """Return a call, and its score and feedback or None."""
    outcomes = ["pass", "pass", "fail", "error"]
    checks = [CheckResult(name, rng.choice(outcomes), '"confirmed":true') for name in rng.sample(CHECK_NAMES, 3)]
    checks += [CheckResult("pii", "fail", confirmed=rng.random() < 0.5)] * (rng.random() < 0.2)
    status = rng.choice(["ok", "ok", "ok", "error"])
    call = make_call(
        index,
        START + index,
        status=status,
        checks=tuple(checks) if status == "ok" else (),
        latency_ms=rng.randrange(5000),
        retry_of=rng.choice([None, None, "abc"]),
        sampled=rng.random() < 0.7,
        tenant=rng.choice([None, "t1", "t2"]),
        temperature=rng.choice([None, 0.0, 0.7]),
        input_bytes=rng.randrange(100),
        tools=tuple(rng.sample(TOOL_NAMES, rng.randrange(2))),
        offered_tools=",".join(rng.sample(TOOL_NAMES, 2)),
        tool_results=tuple(ToolResult(name, rng.random() < 0.5) for name in rng.sample(TOOL_NAMES, rng.randrange(3))),
    )
    score = feedback = None
    if status == "ok" and rng.random() < 0.7:
        verdict = rng.choice(VERDICTS)
        findings = (Finding("fabrication", "", None, "low"),) * (rng.random() < 0.3)
        reason = rng.choice(["language", "cpu_limit"]) if verdict == "unscored" else None
        judged = tuple(JudgeScore(name, rng.choice([None, 0.0, 0.75, 1.0]), "", "j", "1") for name in ("tone", "facts"))
        assessment = Assessment(verdict, findings=findings, unscored_reason=reason)
        is_judged = call.sampled
        score = Score(rng.choice([verdict, "reject"]), assessment, judged * is_judged, "j@1" if is_judged else None)
    if rng.random() < 0.5:
        outcome = rng.choice(["accepted", "edited", "rejected"])
        fields = tuple((name, outcome == "edited" and rng.random() < 0.5) for name in rng.sample(["a", "a.b", "é"], 2))
        feedback = Feedback(call.id, call.at + 100, call.labels, outcome, fields=fields)
    return call, score, feedback


CASES = [generate_case(index, random.Random(index)) for index in range(200)]


@pytest.fixture
def db(any_store):
    with any_store.write() as connection:
        calls.insert_calls(connection, [calls.build_call_row(call) for call, _, _ in CASES])
        for call, score, feedback in CASES:
            if score:
                calls.insert_score(connection, call, score, call.at + 30)
            if feedback:
                calls.upsert_feedback(connection, feedback)
        yield connection


def test_signal_conditions_count_what_the_metrics_count(db):
    batch = MetricBatch()
    for call, score, feedback in CASES:
        batch.add_call(call.labels, call)
        if score and call.sampled:
            batch.add_score(call.labels, call, score, had_sources=True)
        if feedback:
            batch.add_feedback(call.labels, feedback, None)

    def sum_outcomes(metric, subject, outcomes):
        prefix = (metric, CASES[0][0].labels, *subject)
        return sum(batch.counts.get((*prefix, outcome), 0) for outcome in outcomes.split())

    sources = {
        ("parse", ""): (catalog.CHECKS, ["parse"], "pass", "fail"),
        ("refusals", ""): (catalog.CHECKS, ["refused"], "pass", "fail"),
        ("checks", "length"): (catalog.CHECKS, ["length"], "pass", "fail"),
        ("checks", "grounding"): (catalog.CHECKS, ["grounding"], "pass", "fail"),
        ("run_checks", "tool_loop"): (catalog.CHECKS, ["tool_loop"], "pass", "fail"),
        ("errors", ""): (catalog.CALLS, [], "ok", "error"),
        ("edits", ""): (catalog.FEEDBACK, [], "accepted", "edited rejected"),
        ("risky", ""): (catalog.VERDICTS, [], "safe", "review reject"),
        **{("fields", name): (catalog.FIELD_FEEDBACK, [name], "kept", "edited") for name in ("a", "é")},
        **{("tool_errors", name): (catalog.TOOL_RESULTS, [name], "ok", "error") for name in TOOL_NAMES},
    }
    for (signal, subject), (metric, labels, good, bad) in sources.items():
        conditions = build_signal_conditions(signal, subject)
        counts = [db.scalar(sa.select(sa.func.count()).select_from(schema.calls).where(item)) for item in conditions]
        assert counts == [sum_outcomes(metric, labels, f"{good} {bad}"), sum_outcomes(metric, labels, bad)], signal
        assert count_calls(db, CallFilter(signal=signal, subject=subject)) == counts[1] > 0
    for certainty in ("suspected", "confirmed"):
        expected = sum_outcomes(catalog.LEAKS, [], certainty)
        assert count_calls(db, CallFilter(signal="leaks", subject=certainty)) == expected > 0


def is_ungrounded(call, score):
    return call.sampled and score and score.assessment.verdict in ("review", "reject")


def is_in_window(timestamp):
    return START + 50 <= timestamp < START + 150


WINDOW = {"since": START + 50, "until": START + 150}
PREDICATES = [
    ({"tenant": "t1"}, lambda call, score, feedback: call.tenant == "t1"),
    ({"missing": ("tenant",)}, lambda call, score, feedback: call.tenant is None),
    ({"temperature": 0.0}, lambda call, score, feedback: call.temperature == 0),
    ({"min_input_bytes": 20, "max_input_bytes": 70}, lambda call, score, feedback: 20 <= call.input_bytes < 70),
    ({"tool": "get"}, lambda call, score, feedback: "get" in call.tools),
    ({"tool": "any"}, lambda call, score, feedback: call.tools),
    ({"offered_tool": "get"}, lambda call, score, feedback: "get" in call.offered_tools.split(",")),
    ({"tool_error": "get"}, lambda call, score, feedback: ToolResult("get", True) in call.tool_results),
    ({"tool_result": "get"}, lambda call, score, feedback: any(each.name == "get" for each in call.tool_results)),
    ({"sampled": False}, lambda call, score, feedback: not call.sampled),
    ({"retry": False}, lambda call, score, feedback: call.retry_of is None),
    ({"check": "any"}, lambda call, score, feedback: call.failed_checks or is_ungrounded(call, score)),
    ({"leak": "any"}, lambda call, score, feedback: "pii" in call.failed_checks),
    ({"finding": "fabrication"}, lambda call, score, feedback: score and score.assessment.findings),
    (
        {"unscored_reason": "language"},
        lambda call, score, feedback: (
            score and (score.verdict, score.assessment.unscored_reason) == ("unscored", "language")
        ),
    ),
    (
        {"criterion": "tone"},
        lambda call, score, feedback: score and score.judged and score.judged[0].score in (0, 0.75),
    ),
    ({"feedback": "negative"}, lambda call, score, feedback: feedback and feedback.outcome != "accepted"),
    ({"field": "any"}, lambda call, score, feedback: feedback and any(edited for _, edited in feedback.fields)),
    (
        {"signal": "checks"},
        lambda call, score, feedback: (
            is_ungrounded(call, score) or (call.retry_of is None and {"Parse", "length"} & set(call.failed_checks))
        ),
    ),
    (WINDOW, lambda call, score, feedback: is_in_window(call.at)),
    (WINDOW | {"time": "end"}, lambda call, score, feedback: is_in_window(call.at + call.latency_ms / 1000)),
    (WINDOW | {"time": "score"}, lambda call, score, feedback: score and is_in_window(call.at + 30)),
    (WINDOW | {"time": "feedback"}, lambda call, score, feedback: feedback and is_in_window(feedback.at)),
]


def test_filters_and_their_pairs_select_the_matching_calls(db):
    rng = random.Random(0)
    pairs = [rng.sample(PREDICATES, 2) for _ in range(40)]
    for parts in [[item] for item in PREDICATES] + [
        pair for pair in pairs if not pair[0][0].keys() & pair[1][0].keys()
    ]:
        call_filter = CallFilter(**{name: value for fields, _ in parts for name, value in fields.items()})
        expected = [case[0].id for case in reversed(CASES) if all(predicate(*case) for _, predicate in parts)]
        assert [row.id for row in list_calls(db, call_filter, page_size=200).rows] == expected, call_filter.to_params()
        assert expected or len(parts) > 1


def test_run_is_represented_by_one_call(any_store):
    records = [make_call(index, START + index // 2, run_id=f"r{index // 4}") for index in range(12)]
    outcomes = {"r0": "completed", "r1": "error", "r2": None}
    with any_store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call) for call in records])
        for run_id, outcome in outcomes.items():
            run = Run("run", run_id, "w", "m", "p", START, START, outcome=outcome)
            db.execute(schema.runs.insert().values(**asdict(run), awaits_tool=False))
        filters = [CallFilter(signal="run_failures"), CallFilter(signal="run_steps"), CallFilter(run_outcome="error")]
        assert [count_calls(db, call_filter) for call_filter in filters] == [1, 2, 4]


def test_placeholder_is_listed_only_by_its_feedback(any_store):
    call = make_call(0, attempts=0)
    with any_store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call)])
        calls.upsert_feedback(db, Feedback(call.id, call.at, call.labels, "edited"))
        filters = [CallFilter(), CallFilter(feedback="edited"), CallFilter(signal="edits")]
        assert [count_calls(db, call_filter) for call_filter in filters] == [0, 1, 1]

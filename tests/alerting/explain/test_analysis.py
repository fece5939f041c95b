import json
from urllib.parse import parse_qsl, urlsplit

import pytest
from msgspec.structs import asdict, replace

from llmguard.alerting.explain import analysis, incidents
from llmguard.alerting.explain.symptoms import describe_parse_failure
from llmguard.alerting.signals import SIGNALS
from llmguard.checks.format import check_parse
from llmguard.checks.schema import check_schema
from llmguard.errors import InputError
from llmguard.records import (
    Assessment,
    CheckResult,
    Feedback,
    Finding,
    JudgeScore,
    Run,
    Score,
    Source,
    TemplateDefinition,
    ToolCall,
    ToolResult,
    Transcript,
)
from llmguard.store import calls, observations, schema, templates
from llmguard.store.call_search import count_calls
from llmguard.store.observations import SignalScope
from llmguard.web.call_query import parse_call_filter
from tests.support.incidents import (
    draw_bad_canary,
    draw_parse_result,
    explain_signal,
    get_onset,
    simulate_calls,
    store_calls,
)

ONSET = get_onset(30)
CHECK_NAMES = ("parse", "schema", "refused", "empty", "pii", "tool_loop")
SUBJECTS = {"checks": "empty", "fields": "side", "judge": "tone", "tool_errors": "search", "run_checks": "tool_loop"}


def count_linked_calls(store, path):
    with store.read() as db:
        return count_calls(db, parse_call_filter(dict(parse_qsl(urlsplit(path).query))))


def store_incident_of_every_signal(store, is_tool_failing):
    """Make every signal rise for the tenant `b`."""

    def draw_fields(generator, minute):
        tenant = generator.choice("abc")
        is_bad = generator.random() < (0.7 if minute >= 0 and tenant == "b" else 0.03)
        checks = tuple(CheckResult(name, "fail" if is_bad else "pass", f"{name} failed") for name in CHECK_NAMES)
        return {
            "tenant": tenant,
            "run_id": f"run-{generator.random()}",
            "sampled": True,
            "sample_rate": 0.5,
            "latency_ms": 100 + 900 * is_bad,
            "cost_usd": 0.001 + 0.01 * is_bad,
            "output_tokens": 50 + 500 * is_bad,
            "checks": checks,
            "tool_results": (ToolResult("search", is_bad),) if is_tool_failing else (),
            **({"status": "error", "error": "timeout"} if is_bad and generator.random() < 0.4 else {}),
        }

    records = store_calls(store, simulate_calls(ONSET, draw_fields, before_minutes=12, per_minute=24))
    with store.write() as db:
        for call in records:
            is_bad = bool(call.failed_checks)
            verdict, judged = "review" if is_bad else "safe", JudgeScore("tone", 1 - 0.75 * is_bad, "Rude.", "j", "1")
            calls.insert_score(db, call, Score(verdict, Assessment(verdict), (judged,), "j@1"), call.at)
            outcome = "edited" if is_bad else "accepted"
            calls.upsert_feedback(db, Feedback(call.id, call.at, call.labels, outcome, fields=(("side", is_bad),)))
            run = Run(
                "run", call.run_id, "w", "m", "v1", call.at, call.at + 1 + 9 * is_bad, 2 + 9 * is_bad, call.cost_usd
            )
            db.execute(
                schema.runs.insert(),
                asdict(run) | {"outcome": "abandoned" if is_bad else "completed", "awaits_tool": False},
            )


@pytest.mark.parametrize("is_tool_failing", [False, True])
def test_every_signal_has_cause_patterns_and_links_to_counted_calls(any_store, is_tool_failing):
    store_incident_of_every_signal(any_store, is_tool_failing)
    scopes = [*((name, "") for name in SIGNALS), *SUBJECTS.items(), ("checks", "grounding")]
    # A failing tool would be the cause of every other signal.
    for signal, subject in (scope for scope in scopes if (scope[0] == "tool_errors") == is_tool_failing):
        explanation = explain_signal(any_store, ONSET, signal, subject)
        cause = explanation.causes[0]
        assert (cause.dimension, cause.value, cause.kind) == ("tenant", "b", "rate_rose"), signal
        assert explanation.patterns, signal
        for counts, path in ((explanation.during, explanation.calls_path), (cause.inside.during, cause.calls_path)):
            assert count_linked_calls(any_store, path) == (counts.failed or counts.total), signal


@pytest.mark.parametrize(
    ("fields", "dimension", "value"),
    [
        ({"served_model": "m-0806"}, "served_model", "m-0806"),
        ({"temperature": 1.5}, "temperature", 1.5),
        ({"max_tokens": None}, "max_tokens", None),
        ({"offered_tools": "refund,search"}, "offered_tool", "refund"),
        ({"offered_tools": "other"}, "offered_tool", "other"),
        ({"provider_host": "eu.example.com"}, "provider_host", "eu.example.com"),
        ({"release": "2.0"}, "release", "2.0"),
        ({"tag": "batch"}, "tag", "batch"),
        ({"user_id": "u7"}, "user_id", "u7"),
        ({"input_bytes": 21_000}, "input_length", ">= 20000"),
        ({"tool_results": (ToolResult("search", True),)}, "tool_error", "search"),
        ({"model": "m2", "tenant": "a"}, "model", "m2"),
    ],
)
def test_each_dimension_can_be_cause(store, fields, dimension, value):
    def draw_fields(generator, minute):
        is_changed = minute >= 0 and generator.random() < 0.3
        baseline_fields = {"max_tokens": 500, "offered_tools": "search", "input_bytes": generator.randrange(500, 900)}
        return (
            baseline_fields | (fields if is_changed else {}) | draw_parse_result(generator, 0.7 if is_changed else 0.02)
        )

    store_calls(store, simulate_calls(ONSET, draw_fields, before_minutes=10))
    (cause,) = explain_signal(store, ONSET).causes
    assert (cause.dimension, cause.value) == (dimension, value)
    assert count_linked_calls(store, cause.calls_path) == cause.inside.during.failed


def test_failing_tool_is_named(store):
    def draw_fields(generator, minute):
        name = generator.choice(["search", "refund", "weather"])
        is_error = generator.random() < (0.6 if minute >= 0 and name == "refund" else 0.02)
        return {"tool_results": (ToolResult(name, is_error),), "input_bytes": 200 if is_error else 900}

    store_calls(store, simulate_calls(ONSET, draw_fields, before_minutes=10))
    explanation = explain_signal(store, ONSET, "tool_errors")
    assert [(cause.dimension, cause.value) for cause in explanation.causes] == [("tool", "refund")]
    assert explanation.patterns[0].description == "the tool `refund` returned an error"
    assert count_linked_calls(store, explanation.causes[0].calls_path) == explanation.causes[0].inside.during.failed


@pytest.mark.parametrize("dimension", ["tool", "tool_error"])
def test_tool_of_failing_runs_links_to_those_runs(any_store, dimension):
    def draw_fields(generator, minute):
        return {"run_id": f"run-{generator.random()}"}

    first_calls = simulate_calls(ONSET, draw_fields, before_minutes=5, during_minutes=5)
    last_calls, rows = [], []
    for index, call in enumerate(first_calls):
        is_bad = call.at >= ONSET and index % 3 == 0
        fields = {"tools": ("refund",)} if dimension == "tool" else {"tool_results": (ToolResult("refund", True),)}
        last_calls.append(replace(call, id=call.id[:12] + "f" * 20, step=2, **(fields if is_bad else {})))
        run = Run("run", call.run_id, "w", "m", "v1", call.at, call.at + 1, 2, None)
        rows.append(asdict(run) | {"outcome": "abandoned" if is_bad else "completed", "awaits_tool": False})
    store_calls(any_store, first_calls + last_calls)
    with any_store.write() as db:
        db.execute(schema.runs.insert(), rows)
    (cause,) = explain_signal(any_store, ONSET, "run_failures").causes
    assert (cause.dimension, cause.value) == (dimension, "refund")
    assert count_linked_calls(any_store, cause.calls_path) == cause.inside.during.failed == 50


def test_sampled_analysis_counts_failures_exactly_and_estimates_totals(any_store, monkeypatch):
    monkeypatch.setattr(observations, "MAX_EXACT_COUNT", 700)
    records = store_calls(any_store, simulate_calls(ONSET, draw_bad_canary, 10, 15, per_minute=100))
    with any_store.read() as db:
        periods = analysis.load_periods(db, SignalScope("w", "parse"), ONSET, ONSET + 900, max_rows=250)
        result = analysis.analyze_periods(periods)
        explanation = analysis.build_explanation(db, periods, result, ONSET + 900, is_ongoing=True)
    (cause,) = explanation.causes
    failures = [call.prompt_template for call in records if call.at >= ONSET and call.failed_checks]
    assert (explanation.during.failed, cause.inside.during.failed) == (len(failures), failures.count("v2"))
    assert explanation.during.total == pytest.approx(1500, rel=0.1) and "of about" in explanation.summary
    assert explanation.is_sampled and cause.inside.during.value == pytest.approx(0.5, abs=0.1)


def test_common_rise_is_reported_as_such(store):
    store_calls(store, simulate_calls(ONSET, draw_common_rise_and_harmless_canary))
    explanation = explain_signal(store, ONSET)
    assert (explanation.causes, explanation.changes) == ((), ()) and "All segments rose alike" in explanation.summary


def draw_bad_cutover(generator, minute):
    return {"prompt_template": "v2" if minute >= 0 else "v1"} | draw_parse_result(
        generator, 0.4 if minute >= 0 else 0.02
    )


def draw_bad_tenant_and_harmless_cutover(generator, minute):
    fields = {"prompt_template": "v2" if minute >= 0 else "v1", "tenant": generator.choice("abcd")}
    return fields | draw_parse_result(generator, 0.4 if minute >= 0 and fields["tenant"] == "b" else 0.02)


def draw_common_rise_and_harmless_canary(generator, minute):
    return draw_bad_canary(generator, minute) | draw_parse_result(generator, 0.3 if minute >= 0 else 0.02)


@pytest.mark.parametrize("start_minute", [-600, -5, 10, 18])
@pytest.mark.parametrize(
    ("draw_fields", "expected"),
    [
        (draw_bad_cutover, [("v2", "new_value")]),
        (draw_bad_tenant_and_harmless_cutover, [("b", "rate_rose")]),
        (draw_common_rise_and_harmless_canary, []),
    ],
)
def test_cause_does_not_depend_on_whether_window_starts_at_onset(store, draw_fields, expected, start_minute):
    records = store_calls(store, simulate_calls(ONSET, draw_fields, before_minutes=20, during_minutes=20))
    explanation = explain_signal(store, since := ONSET + start_minute * 60)
    assert [(cause.value, cause.kind) for cause in explanation.causes] == expected
    assert explanation.conclusion == ("cause_found" if expected else "rose_alike")
    assert explanation.during.failed == sum(call.at >= since for call in records if call.failed_checks)
    assert explanation.onset == (since if start_minute == -5 else pytest.approx(ONSET, abs=180))
    assert ("The rise began at about" in explanation.summary) == (start_minute != -5)
    for cause in explanation.causes:
        assert count_linked_calls(store, cause.calls_path) == cause.inside.during.failed


@pytest.mark.parametrize("earlier_minutes", [range(-20, -10), range(-20, 10)])
def test_earlier_incident_stays_in_baseline(store, earlier_minutes):
    def draw_fields(generator, minute):
        fields = draw_bad_canary(generator, minute)
        is_failing = minute in earlier_minutes and fields["tenant"] == "a"
        return fields | (draw_parse_result(generator, 0.5) if is_failing else {})

    store_calls(store, simulate_calls(ONSET, draw_fields))
    explanation = explain_signal(store, ONSET)
    assert (explanation.onset, explanation.causes[0].value) == (ONSET, "v2")


def test_short_incident_is_found_in_long_window(store):
    def draw_fields(generator, minute):
        is_new = minute >= 0 and generator.random() < 0.5
        is_failed = is_new or (minute < 0 and generator.random() < (0.05 if minute < -60 else 0.04))
        return {"prompt_template": "v2" if is_new else "v1"} | draw_parse_result(generator, is_failed)

    store_calls(store, simulate_calls(ONSET, draw_fields, before_minutes=70, during_minutes=1))
    explanation = explain_signal(store, ONSET - 3600)
    assert [cause.value for cause in explanation.causes] == ["v2"]
    assert explanation.onset == pytest.approx(ONSET, abs=60)


def test_few_calls_are_not_reported_as_common_rise(store):
    records = simulate_calls(ONSET, lambda generator, minute: draw_parse_result(generator, minute >= 0), 10, 1)
    store_calls(store, records[:303])
    assert explain_signal(store, ONSET).conclusion == "no_cause_found"


def test_name_of_check_selects_its_signal(store):
    checks = tuple(CheckResult(name, "pass") for name in ("truncated", "refused", "tool_loop", "my_check"))
    store_calls(store, simulate_calls(ONSET, lambda *_: {"checks": checks}, 1, 0))
    with store.read() as db:
        scopes = [incidents.build_scope(db, "w", check.name, "")[1:] for check in checks]
        with pytest.raises(InputError, match=r"got 'truncation'\. Did you mean truncated\?"):
            incidents.build_scope(db, "w", "truncation", "")
    assert scopes == [("checks", "truncated"), ("refusals", ""), ("run_checks", "tool_loop"), ("checks", "my_check")]


def test_onset_is_found_from_calls(store):
    store_calls(store, simulate_calls(ONSET, draw_bad_canary, during_minutes=25))
    with store.read() as db:
        onsets = [incidents.estimate_onset(db, SignalScope("w", "parse"), ONSET + delay * 60) for delay in (3, 25)]
    assert onsets == [ONSET, ONSET]


def test_onset_does_not_precede_rollout_that_explains_rise(store):
    def draw_fields(generator, minute):
        return draw_parse_result(generator, 0.2) if minute == -1 else draw_bad_canary(generator, minute)

    store_calls(store, simulate_calls(ONSET, draw_fields, before_minutes=15, during_minutes=25))
    with store.read() as db:
        assert incidents.estimate_onset(db, SignalScope("w", "parse"), ONSET + 1500) == ONSET


def test_attributed_template_is_compared_with_previous_version(any_store):
    store_calls(any_store, simulate_calls(ONSET, draw_bad_canary, before_minutes=10))
    (from_calls,) = explain_signal(any_store, ONSET).changes
    assert (from_calls.instructions, from_calls.schema) == ((" Extract.", "-Use v1.", "+Use v2."), None)
    definitions = [
        TemplateDefinition("w", "v1", 5, "Extract the trade. Reply in JSON.", '{"type": "object"}'),
        TemplateDefinition("w", "v2", 5, "Extract the trade. Reply in Markdown.\0", '{"type": "array"}'),
    ]
    with any_store.write() as db:
        templates.upsert_templates(db, definitions)
        templates.upsert_templates(db, [replace(definitions[0], at=4, instructions="An older text.")])
    (change,) = explain_signal(any_store, ONSET).changes
    assert change.instructions == (" Extract the trade.", "-Reply in JSON.", "+Reply in Markdown.")
    assert (change.previous_template, change.schema[1:3], change.tools) == (
        "v1",
        ('- "type": "object"', '+ "type": "array"'),
        (),
    )
    assert [asdict(parameter) for parameter in change.parameters] == [
        {"name": "max_tokens", "before": 900, "after": 901}
    ]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('```json\n{"a": 1}\n```', "wrapped in a Markdown fence"),
        ('Here it is: {"a": 1}', "text precedes the JSON"),
        ('{"a": 1} Anything else?', "text follows the JSON"),
        ("I bought it.", "prose instead of JSON"),
        ("{'a': 1}", "single quotes instead of double quotes"),
        ('{"a": 1,}', "a trailing comma"),
        ('{"a": "un', "the JSON ends before it is complete"),
        (" ", "the reply is empty"),
    ],
)
def test_parse_failures_are_classified(reply, expected):
    assert describe_parse_failure(check_parse(reply)[0].reason, reply) == expected


def test_patterns_have_counts_and_quote_replies_only_in_examples(store):
    properties = {"side": {"enum": ["buy", "sell"]}, "quantity": {"type": "integer"}}
    reply_schema = json.dumps({"properties": properties}).encode()
    replies = ['{"side": "BUY"}'] * 6 + ['{"quantity": "forty"}'] * 3 + ['{"side": "b']
    fields = [
        {"tag": reply, "checks": (check_schema(reply_schema, reply, json.loads(reply)),)}
        if reply.endswith("}")
        else {"tag": reply, "checks": (check_parse(reply)[0],), "finish_reason": "length", "max_tokens": 5}
        for reply in replies
    ]
    store_calls(store, simulate_calls(ONSET, lambda *_: fields.pop(), 0, 1, per_minute=10), lambda call: call.tag)
    patterns = [*explain_signal(store, ONSET, "schema").patterns, *explain_signal(store, ONSET).patterns]
    assert [(pattern.description, pattern.count, pattern.examples[0].text) for pattern in patterns] == [
        ("`side` is `BUY`, not `buy`", 6, '{"side": "BUY"}'),
        ("`quantity` must be of type integer", 3, 'quantity: "forty"'),
        ("cut off at `max_tokens`", 1, '{"side": "b'),
    ]


@pytest.mark.parametrize(
    ("signal", "check", "reason", "expected"),
    [
        ("checks", "tool_arguments", "arguments of refund: $.amount must be of type number (type)", 'amount: "all"'),
        (
            "run_checks",
            "tool_argument_source",
            "the id in the argument order of refund is nowhere",
            '{"amount": "all"}',
        ),
        ("run_checks", "tool_error_ignored", "refund failed, but the reply says that the action was done", "Refunded."),
    ],
)
def test_example_quotes_the_part_of_the_reply_that_failed(store, signal, check, reason, expected):
    tool_calls = (ToolCall("order", '{"amount": 5}'), ToolCall("refund", '{"amount": "all"}'))
    records = simulate_calls(ONSET, lambda *_: {"checks": (CheckResult(check, "fail", reason),)}, 0, 1, per_minute=3)
    transcript = Transcript("Refunded.", tool_calls=tool_calls)
    with store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call) for call in records])
        calls.insert_texts(db, [calls.build_text_row(call.id, transcript, ["failed"]) for call in records])
    assert explain_signal(store, ONSET, signal, check).patterns[0].examples[0].text == expected


def test_source_of_wrong_answers_is_named_and_source_of_all_answers_is_not(store):
    records = store_calls(store, simulate_calls(ONSET, lambda *_: {"sampled": True, "sample_rate": 1}, 0, 2))
    with store.write() as db:
        for index, call in enumerate(records):
            name, verdict = ("old-policy", "review") if index % 3 == 0 else (f"page-{index % 4}", "safe")
            sources = (Source("Our terms apply.", "terms"), Source(f"The text of {name}.", name))
            calls.insert_texts(
                db, [calls.build_text_row(call.id, Transcript("90 days.", sources=sources), ["sampled"])]
            )
            findings = (Finding("contradiction", "90 days.", None, "high"),) * (verdict == "review")
            calls.insert_score(db, call, Score(verdict, Assessment(verdict, findings=findings)), call.at)
    assert [(pattern.description, pattern.count) for pattern in explain_signal(store, ONSET, "risky").patterns] == [
        ("given the source `old-policy`, against 0% of other answers", 20),
        ("a claim contradicts the sources", 20),
    ]

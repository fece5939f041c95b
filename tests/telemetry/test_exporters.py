import json
import urllib.request
from pathlib import Path

import openai
import pytest
import structlog
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import REGISTRY

import llmguard
from tests.support import create_completion, get_metric_value, get_telemetry
from tests.support.provider import RawResponse, make_completion
from tests.support.review import create_web_client

JSON_MODE = {"response_format": {"type": "json_object"}}


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


def get_label_values(name, label):
    return {sample.labels[label] for family in REGISTRY.collect() for sample in family.samples if sample.name == name}


def test_metrics_follow_the_contract_and_outcomes_start_at_zero(client, provider):
    provider.script("{}", "oops", make_completion("{}", usage=None))
    with llmguard.watch("w", prompt_template="v1"):
        (
            create_completion(client, **JSON_MODE),
            list(create_completion(client, stream=True, **JSON_MODE)),
            create_completion(client, **JSON_MODE),
        )
    assert llmguard.flush(60)
    labels = {"workflow": "w", "model": "gpt-4o-mini", "prompt_template": "v1"}

    def get_value(name, **extra_labels):
        return REGISTRY.get_sample_value(f"llmguard_{name}", {**labels, **extra_labels})

    assert [get_value("calls_total", status=status) for status in ("ok", "error", "aborted")] == [3, 0, 0]
    assert [get_value("checks_total", check="parse", outcome=each) for each in ("pass", "fail", "error")] == [2, 1, 0]
    assert [get_value("tokens_total", direction=direction) for direction in ("input", "output")] == [60, 80]
    assert [get_value("priced_calls_total", outcome=outcome) for outcome in ("priced", "no_usage")] == [2, 1]
    assert get_value("cost_usd_total") == pytest.approx(5.7e-05)
    assert (get_value("call_duration_seconds_count"), get_value("time_to_first_token_seconds_count")) == (3, 1)


def test_each_choice_is_checked_by_itself(client, provider):
    two = make_completion("{}")
    two["choices"].append({**make_completion("oops")["choices"][0], "index": 1})
    provider.answer = two
    with llmguard.watch() as call:
        create_completion(client, n=2, **JSON_MODE)
    assert (call.output, [check.reason[:8] for check in call.checks if check.outcome == "fail"]) == ("{}", ["choice 1"])


def test_label_cardinality_is_limited(client):
    llmguard.configure(limits={"label_sets": 10}, workflows={"known": {}})
    for workflow in [*(f"w{number}" for number in range(20)), "known"]:
        with llmguard.watch(workflow):
            create_completion(client)
    for number in range(20):
        with llmguard.watch("w0"):
            create_completion(client, model=f"m{number}")
    assert llmguard.flush(60)
    assert get_label_values("llmguard_calls_total", "workflow") == {"w0", "w1", "w2", "w3", "w4", "known", "other"}
    assert get_label_values("llmguard_calls_total", "model") == {"gpt-4o-mini", "m0", "m1", "m2", "m3", "other"}
    assert get_metric_value("llmguard_calls_total") == 41


@pytest.mark.parametrize(("others_pass", "repeats"), [(True, 5), (False, 0)])
def test_repeated_failures_are_counted_only_while_other_users_pass(client, provider, others_pass, repeats):
    for _ in range(8):
        provider.script("oops", "{}" if others_pass else "oops")
        for user in ("repeater", "other"):
            with llmguard.watch(user_id=user):
                create_completion(client, **JSON_MODE)
    assert llmguard.flush(60)
    assert get_metric_value("llmguard_repeat_failures_total", check="parse") == repeats


def test_log_has_the_variables_that_were_bound_at_the_call(client, get_log_events):
    with structlog.contextvars.bound_contextvars(request_id="r1"):
        create_completion(client)
    create_completion(client)
    assert [event.get("request_id") for event in get_log_events()] == ["r1", None]


def test_without_structlog_settings_the_log_is_a_json_line_on_stderr(client, capsys):
    create_completion(client)
    assert llmguard.flush(60)
    out, err = capsys.readouterr()
    assert (out, json.loads(err)["event"], json.loads(err)["status"]) == ("", "llm_call", "ok")


def test_call_span_is_child_of_current_span(client, spans, get_log_events):
    with trace.get_tracer_provider().get_tracer("app").start_as_current_span("request") as parent:
        create_completion(client, **JSON_MODE)
    (event,) = get_log_events()
    (call_span,) = [span for span in spans() if span.name == "chat gpt-4o-mini"]
    assert (call_span.parent.span_id, call_span.kind) == (parent.context.span_id, trace.SpanKind.CLIENT)
    assert event["trace_id"] == f"{parent.context.trace_id:032x}"
    assert (call_span.attributes["gen_ai.operation.name"], call_span.attributes["gen_ai.usage.input_tokens"]) == (
        "chat",
        30,
    )
    assert [dict(each.attributes) for each in call_span.events] == [
        {"gen_ai.evaluation.name": "parse", "gen_ai.evaluation.score.label": "fail"}
    ]
    assert (call_span.end_time - call_span.start_time) / 1e6 == pytest.approx(event["latency_ms"], abs=0.1)


def test_metrics_are_served_and_pushed(client, provider):
    llmguard.configure(push_gateway=provider.url.removesuffix("/v1"))
    port = llmguard.serve_metrics(0)
    create_completion(client)
    assert llmguard.flush(60)
    assert (
        b'llmguard_calls_total{model="gpt-4o-mini"' in urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read()
    )
    pushed = provider.requests[-1]
    assert (pushed.method, b"llmguard_calls_total{" in pushed.body) == ("PUT", True)


def test_keys_and_personal_data_in_any_field_reach_no_sink(provider, spans, get_log_events, store):
    key, email, card = "q7Zp2Lx9Vb4Nm8Kd3Rt6", "ann.lee@example.com", "4111 1111 1111 1111"
    token = "ghp_" + "a1B2c3D4e5F6" * 3
    sensitive_text = f"{key} and {email} and {card} and {token}"
    tool = {
        "id": "t",
        "type": "function",
        "function": {"name": email, "arguments": json.dumps({email: sensitive_text})},
    }
    llmguard.configure(sample_rate=1, judge={"model": "judge-1", "base_url": provider.url + "/judge", "max_retries": 0})
    url = provider.url.replace("//", f"//me:{key}@")
    client = llmguard.wrap(openai.OpenAI(base_url=url, api_key=key, default_query={"key": key}, max_retries=0))
    answers = [
        json.dumps({email: sensitive_text, "n": email}),
        {
            **make_completion(sensitive_text, tool_calls=[tool], refusal=sensitive_text, finish=email, model=key),
            "id": email,
        },
        RawResponse({"error": {"message": sensitive_text, "code": key}}, 401),
        {"error": {"message": sensitive_text, "code": key, "type": email}},
    ]
    provider.answer = lambda request: "{}" if "/judge" in request.path else answers.pop(0)
    schema = {"properties": {"n": {"type": "integer"}}, "additionalProperties": False}
    names = dict.fromkeys(["workflow", "prompt_template", "user_id", "session_id", "tenant", "tag"], f"{email} {token}")
    messages = [{"role": role, "content": sensitive_text} for role in ("system", "user", "assistant", "tool")]
    with llmguard.watch(**names, sources=[llmguard.Source(sensitive_text, email, email)], schema=schema) as call:
        for _ in range(4):
            try:  # noqa: SIM105
                create_completion(client, messages=messages, model=token)
            except openai.AuthenticationError:
                pass
    llmguard.feedback(call.calls[0].id, final={email: f"{email} {card}", token: 1})
    assert llmguard.flush(60, scores=True)
    judged = [request.body for request in provider.requests if "/judge" in request.path]
    paths = ["/", "/calls", "/review", *(f"/calls/{each.id}" for each in call.calls)]
    sinks = {
        "pages": b"".join(create_web_client(store).get(path).raise_for_status().content for path in paths),
        "log": repr(get_log_events() + get_log_events("llmguard_warning")).encode(),
        "spans": "".join(span.to_json() for span in spans()).encode(),
        "metrics": get_telemetry().metrics.render(),
        "store": b"".join(path.read_bytes() for path in Path(".llmguard").iterdir()),
        "judge": b"".join(judged),
    }
    assert all(sinks.values())
    assert [
        (name, text) for name, sink in sinks.items() for text in (key, email, card, token) if text.encode() in sink
    ] == []


def test_image_is_not_copied_into_the_store(client):
    llmguard.configure(sample_rate=1)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 5_000_000}}
    create_completion(
        client, messages=[{"role": "user", "content": [{"type": "text", "text": "What is this?"}, image]}]
    )
    assert llmguard.flush(60)
    stored = b"".join(path.read_bytes() for path in Path(".llmguard").iterdir())
    assert b"What is this?" in stored
    assert b"QUJDQUJD" not in stored

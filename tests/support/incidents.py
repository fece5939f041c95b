"""Simulated incidents, stored as calls with their texts and rollups."""

import random
import time
from collections import defaultdict

from llmguard._utils import ids
from llmguard.alerting.explain import incidents
from llmguard.records import Call, CheckResult, Message, Prompt, Transcript
from llmguard.store import calls, metrics
from llmguard.store.observations import SignalScope
from llmguard.telemetry.metrics import MetricBatch

PASSED = (CheckResult("parse", "pass"),)
FENCED = (CheckResult("parse", "fail", "not JSON: it is inside a Markdown fence; give the bare JSON"),)
FENCED_ANSWER = '```json\n{"side": "buy"}\n```'


def get_onset(minutes_ago):
    return (time.time() // 60 - minutes_ago) * 60


def simulate_calls(onset, get_fields, before_minutes=40, during_minutes=10, per_minute=30, seed=0):
    """Return calls around `onset`. `get_fields(generator, minute)` returns the fields; minute 0 starts at `onset`."""
    generator, records = random.Random(seed), []
    for minute in range(-before_minutes, during_minutes):
        for index in range(per_minute):
            at = onset + (minute + index / per_minute) * 60
            defaults = {"workflow": "w", "model": "m", "prompt_template": "v1", "status": "ok", "latency_ms": 100}
            call_id = ids.get_id_prefix(at) + generator.randbytes(10).hex()
            records.append(Call(id=call_id, at=at, **defaults | get_fields(generator, minute)))
    return records


def draw_parse_result(generator, failure_rate):
    return {"checks": FENCED if generator.random() < failure_rate else PASSED}


def draw_bad_canary(generator, minute, name="v2"):
    """Half of the calls get a new template, of which half fail."""
    is_new = minute >= 0 and generator.random() < 0.5
    fields = {
        "prompt_template": name if is_new else "v1",
        "tenant": generator.choice("abc"),
        "max_tokens": 900 + is_new,
    }
    return fields | draw_parse_result(generator, 0.5 if is_new else 0.02)


def store_calls(store, records, get_answer=lambda call: FENCED_ANSWER):
    batches = defaultdict(MetricBatch)
    for call in records:
        batches[call.at // 60 * 60].add_call(call.labels, call)
    prompts = {call.id: Prompt((Message("system", f"Extract. Use {call.prompt_template}."),)) for call in records}
    texts = [
        calls.build_text_row(call.id, Transcript(get_answer(call), prompts[call.id]), ["failed"])
        for call in records
        if call.failed_checks
    ]
    with store.write() as db:
        calls.insert_calls(db, [calls.build_call_row(call) for call in records])
        metrics.add_rollups(db, batches.items())
        if texts:
            calls.insert_texts(db, texts)
    return records


def explain_signal(store, since, signal="parse", subject=""):
    with store.read() as db:
        incident = incidents.build_incident(db, SignalScope("w", signal, subject), since, None, time.time())
        return incidents.explain_incident(db, incident, time.time())

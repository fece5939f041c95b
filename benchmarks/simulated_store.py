"""Fill a store with 30 days of simulated traffic, scores and labels. Every text here is model-written."""

import math
import random
import time
from itertools import accumulate, product

import sqlalchemy as sa
from msgspec.structs import asdict, replace

from llmguard import grounding
from llmguard._utils import ids
from llmguard.checks import BUILT_IN_CHECKS
from llmguard.records import (
    Call,
    CheckResult,
    Feedback,
    JudgeScore,
    Message,
    Prompt,
    Run,
    Score,
    Source,
    ToolResult,
    Transcript,
)
from llmguard.review import queue
from llmguard.review.queue import ReviewLabel
from llmguard.review.routing import triage_pending_calls
from llmguard.scoring.scorer import combine_verdicts
from llmguard.store import calls, metrics, schema, sql, text_search
from llmguard.store.metrics import DAY, HOUR, MINUTE
from llmguard.telemetry.metrics import MetricBatch

DAYS, SAMPLE_RATE, JUDGE = 30, 0.05, "simulated-judge@1"
WORKFLOWS = {
    "trade_extraction": "extract",
    "support_answers": "support",
    "ticket_triage": "triage",
    "summaries": "brief",
}
MODELS = ("gpt-4o-mini", "gpt-4o-mini", "gpt-4o")
AGENT_WORKFLOW, RUN_STEPS, TOOLS = "support_answers", 3, ("get_order", "issue_refund")
# Questions are drawn from these synthetic words with Zipf's distribution, so that the search index has a vocabulary.
WORDS = ["".join(syllables) for syllables in product(("ba", "de", "ki", "lo", "mu", "na", "po", "ri", "su"), repeat=4)]
WORD_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
FIELDS = {"quantity": 0.07, "settlement_date": 0.04, "price": 0.02, "symbol": 0.005, "side": 0.002}
PASSES = tuple(CheckResult(name, "pass") for name in BUILT_IN_CHECKS if name not in ("parse", "schema"))[-7:]
PARSED = (CheckResult("parse", "pass"), CheckResult("schema", "pass"), *PASSES)
PARSE_FAILED = (CheckResult("parse", "fail", "the reply is not valid JSON"), *PASSES)
SCHEMA_FAILED = (CheckResult("parse", "pass"), CheckResult("schema", "fail", "quantity is not a number"), *PASSES)

POLICY = Source(
    "Unused items can be returned within 30 days of delivery. Refunds reach the original payment method in 5 to 7 "
    "business days. Return shipping is free for members and costs $6 for everyone else.",
    "returns-policy",
)
QUESTION = Prompt(
    (
        Message("system", "You answer customers' questions, from the sources alone."),
        Message("user", "My boots don't fit. How long do I have to return them, and what will it cost?"),
    )
)
FAITHFUL_ANSWER = (
    "You can return unused items within 30 days of delivery. Return shipping is free for members, and $6 otherwise."
)
HALLUCINATED_ANSWER = (
    "You can return unused items within 90 days of delivery. Refunds reach the original payment method in 5 to 7 "
    "business days. You will also get a $25 voucher from Northfield Rewards."
)
TRANSCRIPTS = {
    is_hallucinated: Transcript(HALLUCINATED_ANSWER if is_hallucinated else FAITHFUL_ANSWER, QUESTION, (POLICY,))
    for is_hallucinated in (False, True)
}


def fill_store(store, settings, size, labels):
    """Simulate the last two days call by call, and copy the first of them to each of the 28 earlier days."""
    rng, now = random.Random(0), time.time()
    assessments = {is_hallucinated: grounding.assess(transcript) for is_hallucinated, transcript in TRANSCRIPTS.items()}
    for hours_ago in range(48, 0, -1):
        start = now - hours_ago * HOUR
        count = round(size / (DAYS * 24) * (1 + 0.5 * math.sin(start * math.tau / DAY)))
        generated_calls = [generate_call(start + HOUR * index / count, now, rng) for index in range(count)]
        generated_calls, runs = _group_into_runs(generated_calls, rng)
        with store.write() as db:
            _store_runs(db, runs)
            _store_hour(db, generated_calls, assessments, rng, MINUTE if hours_ago <= 2 else HOUR / 2)
        if hours_ago == 25:
            _copy_to_earlier_days(store, now - 2 * DAY)
    triage_pending_calls(store, settings, timeout_seconds=math.inf)
    text_search.index_pending_texts(store)
    for index in range(labels):
        _add_review(store, settings, f"simulated-{index % 3 + 1}", rng)


def _copy_to_earlier_days(store, since):
    first_id, hexadecimal = (
        ids.get_id_prefix(since),
        "lpad(to_hex({}), 12, '0')" if store.is_postgres else "printf('%012x', {})",
    )
    with store.read() as db:
        rollups = [
            row._asdict()
            for row in db.execute(schema.metric_rollups.select().where(schema.metric_rollups.c.span != MINUTE))
        ]
    for offset in range((DAYS - 2) * DAY, 0, -DAY):
        new_id = hexadecimal.format(f"CAST((c.at - {offset}) * 1000 AS BIGINT)") + " || substr(c.id, 13)"
        overrides = {"id": new_id, "call_id": new_id, "at": f"c.at - {offset}"}
        overrides |= {name: f"c.{name} || '-{offset}'" for name in ("run_id", "session_id")}
        overrides["trace_id"] = f"substr(c.trace_id, 13) || substr({new_id}, 1, 12)"
        with store.write() as db:
            for table in (schema.texts, schema.scores, schema.feedback, schema.calls):
                names, key = table.c.keys(), "call_id" if "call_id" in table.c else "id"
                values = ", ".join(overrides.get(name, f"t.{name}") for name in names)
                source = f"{table} t JOIN calls c ON c.id = t.{key} WHERE t.{key} >= '{first_id}'"
                db.execute(sa.text(f"INSERT INTO {table} ({', '.join(names)}) SELECT {values} FROM {source}"))
            _copy_runs(db, since, offset)
            upsert = sql.build_insert(db, schema.metric_rollups)
            total = {"value": schema.metric_rollups.c.value + upsert.excluded.value}
            upsert = upsert.on_conflict_do_update(
                index_elements=schema.metric_rollups.primary_key.columns.keys(), set_=total
            )
            db.execute(upsert, [row | {"start": row["start"] - offset} for row in rollups])


def _copy_runs(db, since, offset):
    runs = schema.runs
    overrides = {name: runs.c[name] + f"-{offset}" for name in ("id", "session_id")}
    overrides |= {name: runs.c[name] - offset for name in ("started_at", "ended_at")}
    copies = sa.select(*(overrides.get(column.name, column) for column in runs.c)).where(runs.c.started_at >= since)
    db.execute(runs.insert().from_select(runs.c.keys(), copies))


def _group_into_runs(generated_calls, rng):
    """Return the calls, with those of `AGENT_WORKFLOW` as the steps of runs, and those runs."""
    agent_calls = [call for call in generated_calls if call.workflow == AGENT_WORKFLOW]
    grouped_calls, runs = [call for call in generated_calls if call.workflow != AGENT_WORKFLOW], []
    for start in range(0, len(agent_calls) - RUN_STEPS + 1, RUN_STEPS):
        first = agent_calls[start]
        shared = {name: getattr(first, name) for name in ("user_id", "session_id", "tenant", "sample_rate", "sampled")}
        results = [ToolResult(name, is_error=rng.random() < 0.02) for name in TOOLS]
        steps = [
            replace(
                call,
                **shared,
                **asdict(first.labels),
                run_id=first.id,
                trace_id=first.trace_id,
                step=index + 1,
                offered_tools=",".join(TOOLS),
                tools=TOOLS[index : index + 1],
                tool_results=tuple(results[:index][-1:]),
            )
            for index, call in enumerate(agent_calls[start : start + RUN_STEPS])
        ]
        grouped_calls += steps
        totals = (RUN_STEPS, sum(call.cost_usd for call in steps), len(TOOLS), sum(item.is_error for item in results))
        ended_at = steps[-1].at + steps[-1].latency_ms / 1000
        labels = (first.workflow, first.model, first.prompt_template)
        runs.append(Run("run", first.id, *labels, first.at, ended_at, *totals, "completed", **shared))
    return sorted(grouped_calls, key=lambda call: call.id), runs


def _store_runs(db, runs):
    if not runs:
        return
    db.execute(schema.runs.insert(), [asdict(run) | {"awaits_tool": False} for run in runs])
    batch = MetricBatch()
    for run in runs:
        batch.add_run(run.labels, run)
    metrics.add_rollups(db, [(runs[0].ended_at, batch)])


def _generate_transcript(is_hallucinated, rng):
    system, question = QUESTION.messages
    details = " ".join(rng.choices(WORDS, cum_weights=WORD_WEIGHTS, k=25))
    question = replace(question, text=f"{question.text} Order ORD-{rng.randrange(10**6):06}: {details}.")
    return replace(TRANSCRIPTS[is_hallucinated], prompt=Prompt((system, question)))


def generate_call(at, now, rng):
    workflow = rng.choices(list(WORKFLOWS), (4, 3, 2, 1))[0]
    # In the last six hours, half of one workflow's calls use a new prompt that breaks its JSON.
    is_regressed = workflow == "trade_extraction" and now - at < 6 * HOUR and rng.random() < 0.5
    checks, random_value = PASSES, rng.random()
    if workflow in ("trade_extraction", "ticket_triage"):
        checks = (
            PARSE_FAILED
            if random_value < (0.25 if is_regressed else 0.015)
            else SCHEMA_FAILED
            if random_value > 0.992
            else PARSED
        )
    model, user, tokens = rng.choice(MODELS), rng.randrange(50_000), rng.randrange(300, 900)
    return Call(
        ids.get_id_prefix(at) + rng.randbytes(10).hex(),
        at,
        workflow,
        model,
        f"{WORKFLOWS[workflow]}-v{8 if is_regressed else rng.choice((6, 7, 7))}",
        "ok",
        rng.lognormvariate(6.7, 0.4),
        checks,
        input_tokens=tokens,
        output_tokens=80,
        cost_usd=(tokens + 320) * (2.5e-6 if model == "gpt-4o" else 1.5e-7),
        user_id=f"user-{user}",
        session_id=f"session-{user}-{int(at) // 3600}",
        trace_id=rng.randbytes(16).hex(),
        tenant=f"tenant-{user % 40}",
        served_model=f"{model}-2024-08-06",
        finish_reason="stop",
        temperature=rng.choice((0.0, 0.2)),
        max_tokens=1024,
        provider_host="api.openai.com",
        release="1.5.0" if now - at < 12 * HOUR else "1.4.2",
        input_bytes=4 * tokens,
        sample_rate=SAMPLE_RATE,
        sampled=rng.random() < SAMPLE_RATE,
    )


def _store_hour(db, generated_calls, assessments, rng, bucket_seconds):
    if not generated_calls:
        return
    calls.insert_calls(db, [calls.build_call_row(call) for call in generated_calls])
    batches = {}
    for call in generated_calls:
        batch = batches.setdefault(call.at // bucket_seconds * bucket_seconds, MetricBatch())
        batch.add_call(call.labels, call)
        is_hallucinated = rng.random() < (0.14 if call.workflow == "summaries" else 0.06)
        if reasons := ["sampled"] * call.sampled + ["failed"] * bool(call.failed_checks):
            calls.insert_texts(db, [calls.build_text_row(call.id, _generate_transcript(is_hallucinated, rng), reasons)])
        if call.sampled:
            score = _generate_score(assessments[is_hallucinated], is_hallucinated, rng)
            calls.insert_score(db, call, score, call.at)
            batch.add_score(call.labels, call, score, had_sources=True)
        if call.workflow == "trade_extraction" and rng.random() < 0.3:
            fields = tuple((name, rng.random() < share) for name, share in FIELDS.items())
            outcome = "edited" if any(edited for _, edited in fields) else "accepted"
            feedback = Feedback(call.id, call.at, call.labels, outcome, fields=fields)
            calls.upsert_feedback(db, feedback, call.user_id)
            batch.add_feedback(call.labels, feedback, None)
    metrics.add_rollups(db, batches.items())


def _generate_score(assessment, is_hallucinated, rng):
    rating = rng.choice((1, 2, 3, 3, 4) if is_hallucinated else (4, 4, 5, 5, 5))
    reason = "The return period and the voucher are not in the source." if rating < 4 else "It follows the source."
    judged = (JudgeScore("factuality", (rating - 1) / 4, reason, "simulated-judge", "1"),)
    assessment = replace(assessment, p_hallucinated=rng.betavariate(*((4, 3) if is_hallucinated else (1, 14))))
    verdict, confidence = combine_verdicts(assessment, judged, is_complete=True)
    return Score(verdict, assessment, judged, JUDGE, confidence)


def _add_review(store, settings, reviewer, rng):
    if (call_id := queue.assign_next_item(store, settings, reviewer)) is None:
        return
    with store.read() as db:
        call, transcript, score = (
            calls.get_call(db, call_id),
            calls.get_transcript(db, call_id),
            calls.get_score(db, call_id),
        )
    rating = min(5, max(1, round(1 + 4 * score.judged[0].score + rng.gauss(-0.1, 0.45))))
    if call.failed_checks:
        label = ReviewLabel("reject", "wrong_format")
    elif transcript.answer == HALLUCINATED_ANSWER and rng.random() < 0.95:
        label = ReviewLabel("edit", "factual_error", rating, correction=FAITHFUL_ANSWER)
    else:
        label = (
            ReviewLabel("approve", score=rating) if rng.random() < 0.98 else ReviewLabel("reject", "incomplete", rating)
        )
    queue.submit_label(store, settings, reviewer, call_id, label)

"""Measure the consistency of a sampled live call by repeating its request."""

from contextlib import closing

from llmguard.errors import JudgeError
from llmguard.experiments.agreement import get_comparable_text, measure_agreement
from llmguard.judge import Budget
from llmguard.llm_client import CompletionClient
from llmguard.providers import ReplayBody, get_wire_format
from llmguard.records import INCONSISTENT_REASON, Choice, ConsistencyJob
from llmguard.scoring.usage_store import DatabaseUsageStore
from llmguard.settings import JudgeSettings, Settings
from llmguard.store import Store, calls
from llmguard.store.metrics import add_rollups
from llmguard.telemetry import Telemetry
from llmguard.telemetry.catalog import CONSISTENCY


def measure_consistency(job: ConsistencyJob, store: Store, settings: Settings, telemetry: Telemetry) -> None:
    """Record the agreement of `consistency_runs` answers, and flag the call for review if it is low.

    If any repeat fails, nothing is recorded, because fewer answers would bias the score upwards.
    """
    call, runs = job.call, settings.get_workflow(job.call.workflow).consistency_runs
    body = get_wire_format(job.replay.wire_format).build_replay_body(job.replay.body)
    if runs < 2 or call.status != "ok" or body is None:
        return
    try:
        choices = _repeat_request(job, body, runs - 1, store, settings, telemetry)
    except JudgeError as error:
        telemetry.record_dropped(f"consistency_{error.outcome}")
        return
    result = measure_agreement([get_comparable_text(choice) for choice in (job.choice, *choices)], "auto")
    metrics = telemetry.create_batch()
    metrics.observe(CONSISTENCY, result.score, telemetry.label_limiter.limit_labels(call.labels, settings))
    telemetry.metrics.publish(metrics)
    with store.write() as db:
        add_rollups(db, [(call.at, metrics)])
        if result.needs_review:
            calls.flag_for_review(db, call.id, INCONSISTENT_REASON)


def _repeat_request(
    job: ConsistencyJob, body: ReplayBody, count: int, store: Store, settings: Settings, telemetry: Telemetry
) -> list[Choice]:
    """Send `body` `count` times to the call's URL with its credentials, within the judge's budget."""
    model, replay = job.call.model, job.replay
    limits = settings.judge or JudgeSettings.model_validate({"model": model})
    budget = Budget(limits, DatabaseUsageStore(store), settings.prices, telemetry)
    max_output_tokens = body.max_output_tokens or limits.max_output_tokens
    client = CompletionClient(
        replay.url,
        get_wire_format(replay.wire_format),
        timeout_seconds=limits.timeout_seconds,
        max_retries=limits.max_retries,
        headers=replay.headers,
    )
    choices = []
    with closing(client):
        for _ in range(count):
            result = client.run_with_retries(
                lambda: budget.send_request(client, body.content, model, max_output_tokens)
            )
            if result.failure:
                raise JudgeError(result.error_message)
            choices.append(result.reply.choices[0])
    return choices

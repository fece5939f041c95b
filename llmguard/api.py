"""The public functions. Those that need state delegate to the default `Monitor`."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, overload

from llmguard.errors import InputError
from llmguard.experiments.assignment import variant
from llmguard.pipeline.calls import CallResult
from llmguard.pipeline.feedback import FeedbackParameters
from llmguard.pipeline.recorder import CallRecorder
from llmguard.pipeline.reported_calls import ReportedCall, build_completed_call
from llmguard.pipeline.scope import DEFAULT_SCOPE, Watch, build_scope_overrides, current_watch
from llmguard.records import INCONSISTENT_REASON, Source
from llmguard.runtime import get_default_monitor

if TYPE_CHECKING:
    from llmguard.experiments.agreement import AgreementMethod, Consistency

__all__ = ["configure", "consistency", "feedback", "flush", "record", "serve_metrics", "variant", "watch"]

MAX_CONSISTENCY_RUNS = 100
_AGREEMENT_METHODS = ("auto", "label", "field", "meaning")


def configure(**settings: Any) -> None:
    """Set any keys of llmguard.toml. Tables are merged. An invalid key raises SettingsError and changes nothing."""
    get_default_monitor().configure(**settings)


def watch(
    workflow: str | None = None,
    *,
    prompt_template: str | None = None,
    sources: Iterable[str | Source | Any] | str | Source | None = None,
    user_id: object = None,
    session_id: object = None,
    tenant: object = None,
    tag: object = None,
    schema: Any = None,
) -> Watch:
    """Label the calls in a `with` block or a decorated function, and collect their results.

    A nested block inherits the arguments that it omits, except that a different `workflow` does not inherit
    `prompt_template`, `sources` or `schema`. asyncio tasks inherit the current block. For a thread pool, use
    `pool.submit(block.bind(function))`.

    Args:
        workflow: The feature that the calls belong to. It selects the `[workflows.NAME]` settings.
        prompt_template: The name or version of the prompt.
        sources: What the answer should be grounded in: texts, `Source` objects, or dicts such as
            `{"text": ..., "id": ..., "tenant": ...}`.
        user_id: The end user.
        session_id: The conversation.
        tenant: The tenant that the call is made for. Text from another tenant's sources is a leak.
        tag: A free-form label for filtering.
        schema: A JSON Schema or Pydantic model that replaces the workflow's `schema`.
    """
    names = {"user_id": user_id, "session_id": session_id, "tenant": tenant, "tag": tag}
    return Watch(build_scope_overrides(sources, schema, workflow=workflow, prompt_template=prompt_template, **names))


def record(
    messages: str | Sequence[Any],
    output: Any = None,
    *,
    model: str,
    usage: Any = None,
    tools: Sequence[Any] | None = None,
    finish_reason: str | None = None,
    error: BaseException | str | None = None,
    start_time: datetime | float | None = None,
    first_token_time: datetime | float | None = None,
    end_time: datetime | float | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
) -> CallResult | None:
    """Record a finished call that no wrapped client made, under the current `watch` block, and return it.

    Never raises: an invalid call is logged and counted as dropped. Returns None then, or if llmguard is disabled.

    Args:
        messages: The prompt: one user message as a string, or messages in the format of Chat Completions.
        output: The text, an assistant message with `tool_calls`, or structured output as JSON data or a Pydantic model.
        model: The model's name.
        usage: `input_tokens` and `output_tokens`, and optionally the `cached_tokens` and `reasoning_tokens` among them.
        tools: The tools that the model was offered, in the format of Chat Completions.
        finish_reason: The provider's stop reason, such as "length" or "max_tokens".
        error: The exception that ended the call, or an error code.
        start_time: When the request was sent, as a datetime or a value of `time.time()`. The default is `end_time`.
        first_token_time: When the first token of a stream arrived.
        end_time: When the response was complete. The default is now.
        temperature: The request's temperature, which `llmguard explain` compares between calls.
        max_tokens: The request's limit on output tokens, likewise.
    """
    monitor, block = get_default_monitor(), current_watch.get()
    reported = ReportedCall(
        messages,
        output,
        model,
        usage,
        tools,
        finish_reason,
        error,
        start_time,
        first_token_time,
        end_time,
        temperature,
        max_tokens,
    )
    with monitor.telemetry.capture_internal_errors("client"):
        if not monitor.settings.enabled:
            return None
        try:
            call = build_completed_call(reported, block.scope if block else DEFAULT_SCOPE, monitor.clock())
        except InputError as input_error:
            monitor.telemetry.warn_once(f"record {input_error}", f"llmguard dropped a call: {input_error}")
            monitor.telemetry.record_dropped("invalid_call", warn=False)
            return None
        result = monitor.submit_call(call)
        if block:
            block.add_call(result)
        return result
    return None


def feedback(
    call_id: str | None = None,
    final: Any = None,
    *,
    accepted: bool | None = None,
    rating: float | None = None,
    original: Any = None,
    workflow: str | None = None,
    model: str | None = None,
    prompt_template: str | None = None,
    user_id: object = None,
) -> None:
    """Record what the user did with a call's output. Never raises: invalid feedback is logged and counted as dropped.

    `final` and `original` may each have 4 million characters, and are masked in the context of the call. Feedback on an
    unknown id waits up to 23 seconds for the call to reach the store, and is then dropped.

    Args:
        call_id: `call.id`, or `call.receipt` if this process does not share the store that has the call.
        final: The value that the user finally submitted: text, JSON text, a dict, a list, a dataclass or a Pydantic
            model.
        accepted: Whether the user accepted the output. False takes precedence over `final`.
        rating: The user's rating, from 1 to 5. Alone, 3 or more is `accepted`, and less is `rejected`. Later feedback
            without a rating keeps this one.
        original: The model's output. Together with `workflow`, it makes `call_id` optional.
        workflow: The call's workflow, for a call that is not in the store.
        model: The call's model, likewise.
        prompt_template: The call's prompt template, likewise.
        user_id: The user, for a call that was recorded without one.
    """
    monitor = get_default_monitor()
    with monitor.telemetry.capture_internal_errors("feedback"):
        if not monitor.settings.enabled:
            return
        call, user = (None if value is None else str(value) for value in (call_id, user_id))
        parameters = FeedbackParameters(call, final, accepted, rating, original, workflow, model, prompt_template, user)
        with suppress(InputError):  # The Monitor has logged and counted it.
            monitor.submit_feedback(parameters)


def flush(timeout: float = 5, *, scores: bool = False) -> bool:
    """Wait until all pending calls and feedback are logged, counted and stored.

    With `scores=True`, also wait for the grounding and judging of an embedded store. Return False if that takes more
    than `timeout` seconds, or if anything was dropped since the last flush.
    """
    return get_default_monitor().flush(timeout, scores=scores)


def serve_metrics(port: int = 9464, host: str = "127.0.0.1") -> int:
    """Serve `/metrics` from a thread, and return the port. Under PROMETHEUS_MULTIPROC_DIR every worker may call it."""
    monitor = get_default_monitor()
    return monitor.telemetry.metrics.start_server(host, port) if monitor.settings.enabled else port


@overload
def consistency(
    fn: Callable[[], Awaitable[Any]], runs: int = 5, by: AgreementMethod = "auto"
) -> Awaitable[Consistency]: ...
@overload
def consistency(fn: Callable[[], Any], runs: int = 5, by: AgreementMethod = "auto") -> Consistency: ...
def consistency(
    fn: Callable[[], Any], runs: int = 5, by: AgreementMethod = "auto"
) -> Consistency | Awaitable[Consistency]:
    """Call `fn` `runs` times, and score the agreement of its return values: text, JSON data or Pydantic models.

    If the score is below 0.7, `needs_review` is true, and the last call that `fn` made through a wrapped client is
    queued for review, which waits up to five seconds for the store. If `fn` is async, its runs are concurrent; await
    the result.

    Args:
        fn: A function without arguments.
        runs: The number of calls, from 2 to 100.
        by: How two answers agree. "label": they are equal apart from case, punctuation and the spelling of numbers.
            "meaning": they have the same polarity, no conflicting figure, name or direction, and most English words in
            common, so a free paraphrase disagrees. "field": each JSON field is equal or has the same meaning. "auto":
            by field for JSON, and otherwise by meaning. A function of two answers returns whether they agree.
    """
    if not 2 <= runs <= MAX_CONSISTENCY_RUNS:
        raise InputError(f"runs must be between 2 and {MAX_CONSISTENCY_RUNS}, got {runs!r}")
    if not callable(by) and by not in _AGREEMENT_METHODS:
        raise InputError(f"by must be one of {', '.join(_AGREEMENT_METHODS)} or a function of two answers, got {by!r}")
    last_recorder: deque[CallRecorder] = deque(maxlen=1)
    block = Watch({}, on_call=last_recorder.append)

    def score_answers(answers: Sequence[Any]) -> Consistency:
        from llmguard.experiments.agreement import measure_agreement  # Loads the text-processing tables.

        result = measure_agreement(answers, by)
        if result.needs_review and last_recorder:
            last_recorder[0].request_review(INCONSISTENT_REASON)
        return result

    async def await_answers(awaitables: Sequence[Awaitable[Any]]) -> Consistency:
        import asyncio

        with block:
            answers = await asyncio.gather(*awaitables)
        return await asyncio.to_thread(score_answers, answers)

    with block:
        results = [fn() for _ in range(runs)]
    return await_answers(results) if inspect.isawaitable(results[0]) else score_answers(results)

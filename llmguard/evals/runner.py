"""Run a golden set, score it, and store the run.

Cases run concurrently, and their results are checkpointed so that an interrupted run can resume.
"""

import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from llmguard._utils.files import create_private_file
from llmguard._utils.ids import generate_call_id
from llmguard.datasets.conversations import serialize_messages
from llmguard.errors import InputError, LimitError
from llmguard.evals import gating, history, matching, scoring
from llmguard.evals.golden import GoldenCase, PromptTemplate, compute_digest, read_golden, read_prompt
from llmguard.evals.results import CaseResult, Run, summarize_by_category, summarize_metrics
from llmguard.evals.scoring import CaseScorer
from llmguard.evals.targets import FunctionTarget, ModelTarget, Target, TargetResult
from llmguard.llm_client import RateLimiter
from llmguard.masking import Masker
from llmguard.providers import WireRequest
from llmguard.providers.openai_chat import ChatRequest
from llmguard.records import Prompt
from llmguard.settings import MIN_SECRET_LENGTH, Gates, Settings
from llmguard.settings.providers import PROVIDERS, ProviderName
from llmguard.store import Store
from llmguard.store.engine import get_driver_message

T = TypeVar("T")
R = TypeVar("R")

CHECKPOINT_DIRECTORY = Path(".llmguard", "resume")
CHECKPOINT_TTL_SECONDS = 86_400  # The model behind a name can change, so old results are not reused.
MIN_ERRORS_BEFORE_ABORT = 20  # Consecutive provider errors. The limit is raised to exceed what the gates tolerate.

_entry_decoder = msgspec.json.Decoder(tuple[str, float, TargetResult])

# Takes a step's name and item count, and returns the callback for each completed item.
ProgressFactory = Callable[[str, int], Callable[[], None]]

_RESERVED_PARAMETERS = ("model", "messages", "stream", "n")


class Checkpoint:
    """A file with one line per result, keyed by a hash of its inputs. It contains only text that needs no masking."""

    def __init__(self, name: str, masker: Masker, settings: Settings) -> None:
        self._path = CHECKPOINT_DIRECTORY.absolute() / f"{name}.jsonl"
        self._masker, self._is_enabled = masker, settings.store_text
        self._min_timestamp = time.time() - min(CHECKPOINT_TTL_SECONDS, settings.retention_days * 86_400)
        self.results: dict[str, TargetResult] = {}
        self.write_error: str | None = None

    def delete_expired_files(self) -> None:
        for path in self._path.parent.glob("*.jsonl"):
            with suppress(OSError):
                if path.stat().st_mtime < self._min_timestamp:
                    path.unlink()

    def load(self) -> None:
        with suppress(OSError), self._path.open("rb") as file:
            for line in file:
                # The last line is truncated if the process was killed.
                with suppress(msgspec.MsgspecError, ValueError):
                    key, timestamp, result = _entry_decoder.decode(line)
                    if timestamp >= self._min_timestamp:
                        self.results[key] = result

    def append(self, key: str, result: TargetResult, prompt: Prompt) -> None:
        """Save `result`, unless masking would change it. A masked answer would not get the same scores."""
        if not self._is_enabled or self._has_sensitive_text(result, prompt):
            return
        try:
            if not self._path.exists():
                self._path.parent.parent.mkdir(mode=0o700, exist_ok=True)
                create_private_file(self._path)
            with self._path.open("ab", buffering=0) as file:
                file.write(b"\n" + msgspec.json.encode((key, time.time(), result)))
        except OSError as error:
            self.write_error = f"this run was not resumable: cannot write to {CHECKPOINT_DIRECTORY}: {error.strerror}"

    def _has_sensitive_text(self, result: TargetResult, prompt: Prompt) -> bool:
        outputs = (result.reply.choices, result.earlier_tool_calls, result.tool_results)
        texts = list(dict.fromkeys(_iter_strings(msgspec.to_builtins(outputs))))
        # A value that is recognizable only in the prompt, such as a labeled password, is masked in the reply too.
        try:
            return (
                self._masker.mask_all([*texts, *(message.text for message in prompt.messages)])[: len(texts)] != texts
            )
        except LimitError:
            return True

    def delete(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def _iter_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


class CaseRunner:
    """Runs cases on a target, reusing checkpointed results. It stops sending requests during a provider outage."""

    def __init__(self, target: Target, checkpoint: Checkpoint, tolerated_error_count: float) -> None:
        self._target, self._checkpoint = target, checkpoint
        self._max_consecutive_errors = max(MIN_ERRORS_BEFORE_ABORT, tolerated_error_count + 1)
        self._consecutive_errors: list[TargetResult] = []
        self.resumed_keys: list[str] = []

    def run_case(self, case: GoldenCase, request: WireRequest, repeat_index: int) -> TargetResult:
        key = compute_digest(self._target.identity, case.id, case.fingerprint, request.body, repeat_index)
        if saved_result := self._checkpoint.results.get(key):
            self.resumed_keys.append(key)
            return saved_result
        errors = self._consecutive_errors
        if len(errors) >= self._max_consecutive_errors:
            return errors[-1]
        result = self._target.run_case(case, request.body)
        self._consecutive_errors = [*self._consecutive_errors, result] if result.provider_error else []
        if not result.provider_error and not result.function_error:
            self._checkpoint.append(key, result, request.prompt)
        return result


def _map_in_threads(
    function: Callable[[T], R], items: Sequence[T], thread_count: int, on_progress: Callable[[], None]
) -> list[R]:
    """Return the results in order. On an interrupt, running items finish and pending items are cancelled."""

    def process_item(item: T) -> R:
        result = function(item)
        on_progress()
        return result

    pool = ThreadPoolExecutor(thread_count)
    try:
        return list(pool.map(process_item, items))
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The options of `llmguard eval` and `assert_eval`."""

    golden: str | os.PathLike[str]
    function: str | Callable[..., Any] | None = None
    model: str | None = None
    base_url: str | None = None
    provider: ProviderName | None = None
    prompt: str | os.PathLike[str] | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    workflow: str | None = None
    gates: Mapping[str, Any] = field(default_factory=dict)
    consistency: int = 1
    concurrency: int = 8
    requests_per_minute: float | None = None
    timeout: float = 120
    judge: bool = True
    # None resumes a model's run, whose requests are compared, but not a function's, whose dependencies are unknown.
    resume: bool | None = None
    use_default_gate: bool = True


def run_evaluation(
    options: EvalOptions, settings: Settings, progress: ProgressFactory = lambda *_: lambda: None
) -> Run:
    _validate_options(options, settings)
    settings = settings if options.judge else settings.model_copy(update={"judge": None})
    template = read_prompt(Path(options.prompt)) if options.prompt else PromptTemplate()
    cases = read_golden(options.golden, template.variables)
    workflow, cases = _select_workflow(options.workflow, cases)
    if options.model and "tools" not in options.params:
        _validate_tools(cases)
    gates, secrets = gating.resolve_gates(settings, workflow, **options.gates), _collect_secrets(settings)
    requests = [ChatRequest(_build_request_body(options, template, case), secrets) for case in cases]

    with (
        closing(_create_target(options, settings)) as target,
        history.open_scoring_context(settings) as (store, scorer, notes),
    ):
        if scorer.judge:
            scorer.judge.log_model_warnings([target.name])
        checkpoint_name = compute_digest(str(Path(options.golden).absolute()), target.name, template.hash)
        masker = Masker(store.mask_key, secrets)
        checkpoint = Checkpoint(checkpoint_name, masker, settings)
        checkpoint.delete_expired_files()
        if options.resume or (options.resume is None and not options.function):
            checkpoint.load()
        else:
            checkpoint.delete()  # A later --resume must not mix the answers of two runs.
        tolerated_error_count = gates.max_unscored * len(cases) * options.consistency
        case_runner = CaseRunner(target, checkpoint, tolerated_error_count)
        answers = _run_all_cases(options, case_runner, cases, requests, progress)

        class_labels = matching.collect_class_labels(cases)
        case_scorer = CaseScorer(settings, workflow, scorer, masker, class_labels)
        results = _map_in_threads(
            lambda arguments: case_scorer.score_case(*arguments),
            list(zip(cases, requests, answers, strict=True)),
            thread_count=settings.judge.concurrency if settings.judge else 1,
            on_progress=progress("Scoring", len(cases)),
        )

        run = _build_run(options, case_scorer, target.name, template, gates, cases, requests, results)
        if run.status != "unscored" or all(result.passed is not None for result in results):
            checkpoint.delete()
        elif options.function and options.resume is None:
            notes.append("--resume reuses the saved answers of this run, if the function has not changed")
        return _save_run(store, settings, replace(run, notes=(*notes, *_build_notes(results, case_runner, checkpoint))))


def _select_workflow(requested_workflow: str | None, cases: list[GoldenCase]) -> tuple[str, list[GoldenCase]]:
    """Return the workflow and its cases. A file exported from review can contain cases of several workflows."""
    workflows = sorted({case.workflow for case in cases if case.workflow})
    if len(workflows) < 2:
        return requested_workflow or next(iter(workflows), "default"), cases
    if requested_workflow is None or requested_workflow not in workflows:
        raise InputError(
            f"the cases belong to several workflows: --workflow must be one of {', '.join(workflows[:10])}"
        )
    return requested_workflow, [case for case in cases if case.workflow in (requested_workflow, None)]


def _validate_options(options: EvalOptions, settings: Settings) -> None:
    if bool(options.function) == bool(options.model):
        raise InputError("exactly one of model and function must be set")
    if options.workflow not in (None, "default") and settings.workflows and options.workflow not in settings.workflows:
        raise InputError(
            f"the settings have no workflow {options.workflow}; they have: {', '.join(settings.workflows)}"
        )
    if reserved := [name for name in options.params if name in _RESERVED_PARAMETERS]:
        raise InputError(f"`{reserved[0]}` is reserved and cannot be set as a request parameter")


def _validate_tools(cases: Sequence[GoldenCase]) -> None:
    if case := next((case for case in cases if case.expected_tool_calls and not case.tools), None):
        raise InputError(
            f"the case {case.id[:60]!r} expects a tool call, but offers the model no tool: "
            "give it `tools`, or pass --param tools='[...]'"
        )


def _collect_secrets(settings: Settings) -> tuple[str, ...]:
    variables = [name for provider in PROVIDERS.values() for name in provider.key_variables]
    variables += [settings.judge.key_variable] if settings.judge else []
    keys = (os.environ.get(name, "").strip() for name in variables)
    return (*settings.registered_secrets, *(key for key in keys if len(key) >= MIN_SECRET_LENGTH))


def _create_target(options: EvalOptions, settings: Settings) -> Target:
    rate_limiter = RateLimiter(options.requests_per_minute)
    if options.function:
        return FunctionTarget(options.function, rate_limiter)
    return ModelTarget(
        options.model or "", options.base_url, options.timeout, rate_limiter, settings.prices, options.provider
    )


def _build_request_body(options: EvalOptions, template: PromptTemplate, case: GoldenCase) -> bytes:
    # Servers accept a tool message only after the matching tool call.
    messages = [
        {"role": "user", "content": f"Tool result:\n{message['content']}"}
        if message["role"] == "tool" and "tool_call_id" not in message
        else message
        for message in serialize_messages(template.render(case))
    ]
    tools = {"tools": case.tools} if case.tools else {}
    return msgspec.json.encode({"model": options.model, "messages": messages, **tools, **options.params})


def _run_all_cases(
    options: EvalOptions,
    case_runner: CaseRunner,
    cases: Sequence[GoldenCase],
    requests: Sequence[WireRequest],
    progress: ProgressFactory,
) -> list[list[TargetResult]]:
    repeat_count = options.consistency
    work_items = [
        (case, request, repeat) for case, request in zip(cases, requests, strict=True) for repeat in range(repeat_count)
    ]
    answers = _map_in_threads(
        lambda item: case_runner.run_case(*item),
        work_items,
        options.concurrency,
        progress("Requesting", len(work_items)),
    )
    return [answers[start : start + repeat_count] for start in range(0, len(answers), repeat_count)]


def _build_notes(results: Sequence[CaseResult], case_runner: CaseRunner, checkpoint: Checkpoint) -> list[str]:
    notes = [checkpoint.write_error] if checkpoint.write_error else []
    if case_runner.resumed_keys:
        notes.append(
            f"{len(case_runner.resumed_keys)} answers come from an unfinished run; --fresh requests them again"
        )
    unconstrained_ids = [result.id for result in results if result.is_unconstrained]
    return notes + gating.describe_case_ids(
        "cases without an expected answer, which almost any answer passes", unconstrained_ids
    )


def _build_run(
    options: EvalOptions,
    case_scorer: CaseScorer,
    model: str,
    template: PromptTemplate,
    gates: Gates,
    cases: Sequence[GoldenCase],
    requests: Sequence[WireRequest],
    results: Sequence[CaseResult],
) -> Run:
    metrics, now = summarize_metrics(results), time.time()
    # A reply that only calls tools has no claims to ground.
    answer_cases = [
        (case, request)
        for case, request, result in zip(cases, requests, results, strict=True)
        if not case.uses_tools or "groundedness" in result.scores
    ]
    gate_results = gating.evaluate_gates(
        gates,
        metrics,
        groundable_count=sum(scoring.has_sources(*pair) for pair in answer_cases),
        has_context=any(case.grounding_sources for case, _ in answer_cases),
        use_default=options.use_default_gate,
    )
    status, reasons = gating.determine_run_status(results, gate_results, gates.max_unscored)
    return Run(
        id=generate_call_id(now),
        at=now,
        golden=Path(options.golden).name,
        workflow=case_scorer.workflow,
        model=model,
        prompt_hash=template.hash,
        commit=_get_git_commit(),
        judge_version=scoring.get_grader_version(case_scorer.scorer.judge) if case_scorer.scorer.judge else None,
        status=status,
        reasons=reasons,
        metrics=metrics,
        categories=summarize_by_category(results),
        gates=gate_results,
        cases=tuple(results),
    )


def _get_git_commit() -> str | None:
    """Return the abbreviated commit hash, with `-dirty` if tracked files have changed, or None outside a repository."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _save_run(store: Store, settings: Settings, run: Run) -> Run:
    try:
        history.save_run(store, settings, run)
    except sa.exc.SQLAlchemyError as error:
        return replace(run, notes=(*run.notes, f"this run is not stored: {get_driver_message(error)}"))
    return run

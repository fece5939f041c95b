"""Helpers for an application's tests: assert on calls, checks and golden sets.

A call inside `capture` is not logged, counted or stored.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmguard.pipeline.sinks import CapturedEvents
from llmguard.runtime import get_default_monitor

if TYPE_CHECKING:
    from llmguard.evals.reporting import Summary
    from llmguard.evals.results import Run

__all__ = ["assert_eval", "assert_passed", "capture", "reset"]


@contextmanager
def capture() -> Iterator[CapturedEvents]:
    """Collect the `calls` and `feedback` of all threads. An internal error of llmguard is raised at the block's end."""
    monitor = get_default_monitor()
    errors: list[BaseException] = []
    outer_errors, monitor.telemetry.captured_errors = monitor.telemetry.captured_errors, errors
    try:
        with monitor.capture_events(all_threads=True) as captured:
            yield captured
        if errors:
            raise errors[0]
    finally:
        monitor.telemetry.captured_errors = outer_errors


def assert_passed(captured: CapturedEvents) -> None:
    """Raise AssertionError, listing each reason, unless there were calls and all of them passed their checks."""
    __tracebackhide__ = True
    problems = [f"a call ended as {call.status}: {call.error}" for call in captured.calls if call.status != "ok"]
    checks = [check for call in captured.calls for check in call.checks]
    problems += [f"{check.name} ({check.outcome}): {check.reason}" for check in checks if check.outcome != "pass"]
    if problems or not captured.calls:
        raise AssertionError("\n".join(problems) or "no call was made through a wrapped client")


def assert_eval(
    golden: str | os.PathLike[str],
    function: Callable[..., Any] | None = None,
    *,
    baseline: str | os.PathLike[str] | None = None,
    **options: Any,
) -> "Run":
    """Run a golden set through `function`, or through `model=`, and raise AssertionError unless it passes.

    The run must meet `gates`, such as `{"accuracy": 0.9}`, or its workflow's gates. If `baseline` is the path of a run
    file, the regression gate also applies. Without any of these, every case must pass. `options` are those of `eval`:
    `base_url`, `provider`, `prompt`, `params`, `workflow`, `consistency`, `concurrency`, `requests_per_minute`,
    `timeout`, `judge`.
    """
    __tracebackhide__ = True
    from llmguard.evals import gating, reporting, results, runner

    defaults: dict[str, Any] = {"resume": False, "use_default_gate": not baseline}
    eval_options = runner.EvalOptions(golden=golden, function=function, **(defaults | options))
    base = results.read_run(Path(baseline)) if baseline else None
    run = runner.run_evaluation(eval_options, get_default_monitor().settings)
    has_criteria = base or any(not gate.is_default for gate in run.gates)
    if not run.passed or not (has_criteria or all(case.passed for case in run.cases)):
        raise AssertionError(_format_failure(reporting.summarize_run(run)))
    if base:
        result = gating.compare_runs(
            base, run, gating.resolve_gates(get_default_monitor().settings, run.workflow, **eval_options.gates)
        )
        if result.status != "pass":
            raise AssertionError(_format_failure(reporting.summarize_comparison(result)))
    return run


def reset() -> None:
    """Stop llmguard's threads, and discard its settings, custom checks and metrics. Wrapped clients keep working."""
    get_default_monitor().reset()


def _format_failure(summary: "Summary") -> str:
    cases = [f"  {row[0]}: {row[-1]}" for row in summary.tables[0].rows]
    return "\n".join([*summary.lines, *cases])

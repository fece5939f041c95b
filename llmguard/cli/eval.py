"""`llmguard eval`, `compare` and `ab`, which share one output format and one set of exit codes.

Modules that load the store or the HTTP client are imported by the command that needs them, so `compare` starts quickly.
"""

import json
import sys
from contextlib import closing, redirect_stdout
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer
from rich import box
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from llmguard.cli.output import create_console, create_progress_bar, print_json, sanitize_text
from llmguard.evals import gating, reporting, results
from llmguard.evals.reporting import Summary
from llmguard.evals.results import EXIT_CODES
from llmguard.runtime import get_default_monitor

_STATUS_STYLES = {"pass": "bold green", "fail": "bold red", "unscored": "bold yellow"}
_LOG_WIDTH = 140  # Used if stdout is not a terminal.


def run_eval(
    golden: Annotated[Path, typer.Argument(help="The cases: JSONL, JSON, YAML or CSV.")],
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="The model. Its key is in OPENAI_API_KEY, ANTHROPIC_API_KEY or GEMINI_API_KEY."),
    ] = None,
    base_url: Annotated[
        str | None, Option(metavar="URL", help="The API's base URL. [default: OPENAI_BASE_URL, else the provider's]")
    ] = None,
    provider: Annotated[
        Literal["openai", "anthropic", "gemini"] | None,
        Option(help="The API. By default, inferred from the URL or model."),
    ] = None,
    prompt: Annotated[
        Path | None, Option(help="A file with a system prompt, a template with {{input}}, or a list of messages.")
    ] = None,
    function: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="A Python function to evaluate in place of a model.")
    ] = None,
    out: Annotated[Path | None, Option(help="Save the run to this JSON file, which `compare` reads.")] = None,
    workflow: Annotated[str | None, Option(help="The workflow whose checks and gates apply.")] = None,
    preset: Annotated[
        str | None, Option(help="Release gates: standard or high. [default: 70% of the cases must pass]")
    ] = None,
    gate: Annotated[
        list[str] | None, Option(metavar="METRIC=LIMIT", help="A release gate, as in accuracy=0.9. Repeatable.")
    ] = None,
    param: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A request field, as in temperature=0. Repeatable.")
    ] = None,
    consistency: Annotated[int, Option(min=1, max=20, help="Requests per case, to score their agreement.")] = 1,
    concurrency: Annotated[int, Option(min=1, max=256, help="The maximum number of concurrent calls.")] = 8,
    rpm: Annotated[int | None, Option(min=1, help="The maximum number of requests per minute.")] = None,
    timeout: Annotated[float, Option(min=0.01, max=86_400, help="The timeout of each request, in seconds.")] = 120,
    no_judge: Annotated[bool, Option("--no-judge", help="Do not use the configured judge.")] = False,
    fresh: Annotated[bool, Option("--fresh", help="Do not resume an unfinished run of a model.")] = False,
    resume: Annotated[bool, Option("--resume", help="Resume an unfinished run of an unchanged function.")] = False,
    junit: Annotated[Path | None, Option(help="The output file for JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(help="The output file for a Markdown summary.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Run a golden set through a model or a function, score it, and apply the release gates.

    The key is `OPENAI_API_KEY`, `ANTHROPIC_API_KEY` or `GEMINI_API_KEY`. A failed request is retried three times, after
    any `Retry-After`.

    A --function may be sync or async. It gets the case's input or messages, and `context` (a list of texts) if it has
    that parameter. It returns the answer, an assistant message, an SDK's response or the messages of a whole run. Its
    wrapped calls are checked and priced, but not logged or stored. If it raises, the case fails; a connection error,
    timeout or HTTP error leaves the case unscored. --timeout does not apply to it.

    The metrics are `pass_rate`, `accuracy`, `field_accuracy`, `groundedness`, `safety`, `format`, `agent_checks`,
    `latency_ms` and `cost_usd`, and with a judge `correctness`, `completeness` and `rubric`. Each has a 95% interval:
    Wilson's for a rate, and Student's for a mean. A judge's rating of 3 passes. It decides on wording, but never
    overrules a field or an exact match, and is cached in the store. A case is unscored if a check, the provider or the
    judge could not run, or its answer has over 200,000 characters. With --consistency, the first answer is scored, and
    agreement under 0.7 fails the case.

    An unfinished run of a model resumes within a day, for the same case, request and server. A function can depend on
    anything, so it resumes only with --resume. Answers are saved in `.llmguard/resume/` only if masking finds nothing
    in them and `store_text` is on. Text in the run file and the store is masked, and cut at 20,000 characters.

    The exit code is 1 if a gate is missed or a `must_pass` case fails, 2 if any row is invalid, and 3 if too many cases
    are unscored.
    """
    from llmguard.evals import runner

    if fresh and resume:
        raise typer.BadParameter("--fresh and --resume are mutually exclusive")
    reporting.validate_output_paths([out, junit, markdown], [golden, prompt])
    options = runner.EvalOptions(
        golden=golden,
        function=function,
        model=model,
        base_url=base_url,
        provider=provider,
        prompt=prompt,
        params=_parse_assignments(param, "--param"),
        workflow=workflow,
        gates={"preset": preset, **_parse_assignments(gate, "--gate")},
        consistency=consistency,
        concurrency=concurrency,
        requests_per_minute=rpm,
        timeout=timeout,
        judge=not no_judge,
        resume=resume if resume or fresh else None,
    )
    # Redirect the function's output, so that stdout contains only the result.
    with redirect_stdout(sys.stderr), create_progress_bar() as progress:
        run = runner.run_evaluation(
            options,
            get_default_monitor().settings,
            lambda step, total: partial(progress.advance, progress.add_task(step, total=total)),
        )
    summary = reporting.summarize_run(run)
    if out:
        reporting.write_output_file(out, reporting.encode_run(run))
    if junit:
        reporting.write_output_file(junit, reporting.render_run_junit(run))
    if markdown:
        reporting.write_output_file(markdown, reporting.render_markdown(summary))
    _print_result_and_exit(run, summary, as_json)


def run_compare(
    base: Annotated[Path, typer.Argument(help="The baseline: a run from `eval --out`.")],
    new: Annotated[Path, typer.Argument(help="The candidate run.")],
    tolerance: Annotated[
        float | None, Option(help="The accepted drop in pass rate. [default: 0.05, or 5 points]")
    ] = None,
    rubric_tolerance: Annotated[
        float | None, Option(help="The accepted drop in the 1-5 rubric score. [default: 0.5]")
    ] = None,
    pairwise: Annotated[bool, Option("--pairwise", help="Ask the judge which answers are better.")] = False,
    junit: Annotated[Path | None, Option(help="The output file for JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(help="The output file for a Markdown summary.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Compare two runs of `eval` case by case. Exit 1 on a regression, and 3 if the result is inconclusive.

    Cases pair by id, unless they were edited in between. The test is a one-sided sign-flip test with a mid-p value
    (McNemar's, for the pass rate), at 4.5% for the pass rate and 0.5% for the rubric. It needs at least five losses.

    The exit code is 1 if the pass rate or the rubric fell significantly and by more than its tolerance, if a case newly
    fails a safety check, or if a `must_pass` case fails. It is 3 if such a drop is not significant; `required_cases`
    then says how many cases would detect it four times in five. It is also 3 if a run has too many unscored cases, or
    under 80% of the baseline's cases pair up. It is 2 if the runs had different judges.

    --pairwise asks about each pair in both orders, and an answer wins only if it wins both. It never blocks.
    """
    reporting.validate_output_paths([junit, markdown], [base, new])
    runs = results.read_run(base), results.read_run(new)
    gates = gating.resolve_gates(
        get_default_monitor().settings, runs[1].workflow, tolerance=tolerance, rubric_tolerance=rubric_tolerance
    )
    result = gating.compare_runs(*runs, gates)
    if pairwise:
        from llmguard.evals.pairwise import add_judge_preference

        result = add_judge_preference(result, gating.pair_cases(*runs)[0], get_default_monitor().settings, gates)
    summary = reporting.summarize_comparison(result)
    if junit:
        reporting.write_output_file(junit, reporting.render_comparison_junit(result))
    if markdown:
        reporting.write_output_file(markdown, reporting.render_markdown(summary))
    _print_result_and_exit(result, summary, as_json)


def run_ab(
    base: Annotated[str, typer.Argument(help="The baseline prompt template.")],
    new: Annotated[str, typer.Argument(help="The candidate prompt template.")],
    workflow: Annotated[str, Option(help="The workflow of both variants.")] = "default",
    models: Annotated[bool, Option("--models", help="BASE and NEW are models, not prompt templates.")] = False,
    since: Annotated[
        datetime | None,
        Option(
            help="The experiment's start in UTC, as in 2026-01-31T09:00:00. [default: the later variant's first call]"
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Compare two prompt templates or models on stored traffic. Exit 1 if NEW is worse.

    It compares errors, parse failures, failed checks, edits and rejections, risk, latency and cost, on first attempts.
    Each user counts once, as the mean of their calls. A call without a `user_id` is grouped by its session or its
    `watch` block, with a warning. The intervals are asymptotic confidence sequences, which hold at 95% for all seven
    metrics together, and are about twice as wide as those of a single test. Keep --since fixed between runs.

    The exit code is 1 if NEW is worse in anything but latency and cost, and 3 until each variant has 30 users.
    """
    from llmguard.experiments.ab_test import compare_variants
    from llmguard.store import Store

    start = since.replace(tzinfo=UTC).timestamp() if since else None
    with closing(Store.open(get_default_monitor().settings.store, create=False)) as store:
        result = compare_variants(store, workflow, "model" if models else "prompt_template", base, new, start)
    _print_result_and_exit(result, reporting.summarize_experiment(result), as_json)


def _parse_assignments(assignments: list[str] | None, option: str) -> dict[str, Any]:
    """Parse NAME=VALUE strings, where VALUE is JSON or an unquoted word."""
    pairs = {}
    for text in assignments or ():
        name, _, value = text.partition("=")
        try:
            pairs[name] = json.loads(value)
        except ValueError:
            if not name or not value[:1].isalnum():
                message = f"expected NAME=VALUE with a JSON value or a word, got {text!r}"
                raise typer.BadParameter(message, param_hint=option) from None
            pairs[name] = value
    return pairs


def _print_result_and_exit(result: object, summary: Summary, as_json: bool) -> NoReturn:
    if as_json:
        print_json(result)
    else:
        _print_summary(summary)
    raise typer.Exit(EXIT_CODES[summary.status])


def _print_summary(summary: Summary) -> None:
    console = create_console()
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    for title, header, rows in summary.tables:
        if rows:
            columns = (Column(Text(sanitize_text(name)), overflow="fold") for name in header)
            table = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
            for row in rows:
                table.add_row(*(Text(sanitize_text(cell)) for cell in row))
            console.print(table)
    console.print(sanitize_text(summary.headline), style=_STATUS_STYLES[summary.status], soft_wrap=True)
    for line in summary.lines:
        console.print(sanitize_text(line), soft_wrap=True)

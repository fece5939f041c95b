"""`llmguard calibrate` and `export`, the commands that use reviewers' labels."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from llmguard._utils.files import write_private_file
from llmguard.cli import output
from llmguard.errors import InputError, NotScored
from llmguard.records import Estimate
from llmguard.review import export
from llmguard.review.calibration import Calibration, compute_stored_calibration, list_judge_versions
from llmguard.review.calibration_file import calibrate_file
from llmguard.review.recalibration import recalibrate_detector
from llmguard.runtime import get_default_monitor
from llmguard.store import Store

Scale = tuple[float, float] | None

_MAX_INVALID_ROWS_SHOWN = 10


def run_calibrate(
    file: Annotated[
        str | None, typer.Argument(help="Rows with `judge` and `human`; - for standard input.  [default: the store]")
    ] = None,
    workflow: Annotated[str | None, typer.Option(help="Only this workflow's labels in the store.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this judge or criterion of the file; repeatable.")
    ] = None,
    judge_scale: Annotated[
        Scale, typer.Option(metavar="LOW HIGH", help="The range of the judge's scores, as in 1 5. [default: inferred]")
    ] = None,
    human_scale: Annotated[
        Scale, typer.Option(metavar="LOW HIGH", help="The range of the human scores. [default: inferred]")
    ] = None,
    gate: Annotated[
        bool, typer.Option("--gate", help="Exit 1 unless the judge agrees well enough with the humans.")
    ] = False,
    detector: Annotated[
        bool, typer.Option("--detector", help="Recalibrate the hallucination detector from --workflow's labels.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Compare the judge's scores with human scores.

    FILE has the columns `judge` and `human` (or `ratings`), and optionally `answer` or `length`. A score is a number, a
    boolean, or an object of them by criterion, or by judge and then criterion. A list of raters' scores is averaged. A
    row without both is skipped and counted. The scale is the first of 0-1, 1-5, 0-5, 1-10, 0-10 and 0-100 that fits.
    With several judges or criteria, the weakest decides.

    It reports Spearman's correlation with Bonett and Wright's interval; Cohen's kappa for passing at 4 of 5, which in
    the store includes labels without a score; and inflation, the judge's score minus the human one on a 0-1 scale.
    Length bias is how often the judge prefers the longer of two equally rated answers whose lengths differ by over a
    quarter. It also reports the agreement on pairs within a tenth of each other's length, and the partial correlation
    with length. --json has `n`, `spearman`, `spearman_interval`, `trusted`, `reason`, `kappa`, `inflation`,
    `length_bias` and `compared`. The exit code is 3 if the store has no labels.

    --detector fits a logistic curve from `p_hallucinated` to the reviewers' factual errors, weighted by sampling
    probability. The curve is adopted only if its Brier score in five-fold cross-validation is significantly better than
    that of the curve in use. The earlier probability is kept as `p_raw`.
    """
    if file and (workflow or detector):
        raise InputError("--workflow and --detector cannot be combined with FILE")
    if not file and (only or judge_scale or human_scale):
        raise InputError("--only, --judge-scale and --human-scale require FILE")
    if any(scale and not -1e9 < scale[0] < scale[1] < 1e9 for scale in (judge_scale, human_scale)):
        raise InputError("--judge-scale and --human-scale take LOW HIGH with LOW < HIGH, such as 1 5")
    if detector:
        if not workflow:
            raise InputError("--detector requires --workflow")
        return _run_recalibration(workflow, as_json)
    trusted = (
        _calibrate_from_file(file, only or [], judge_scale, human_scale, as_json)
        if file
        else _calibrate_from_store(workflow, as_json)
    )
    raise typer.Exit(1 if gate and not trusted else 0)


def _calibrate_from_file(file: str, only: list[str], judge_scale: Scale, human_scale: Scale, as_json: bool) -> bool:
    result = calibrate_file(file, only, judge_scale, human_scale)
    for row in result.invalid_rows[:_MAX_INVALID_ROWS_SHOWN]:
        typer.echo(f"skipped line {row.line}: {output.sanitize_text(row.reason)}", err=True)
    # With several judges or criteria, the top-level result is the weakest one.
    weakest = min(
        result.calibrations,
        key=lambda calibration: (calibration.trusted, calibration.spearman.value if calibration.spearman else -1),
    )
    if as_json:
        scales = {"judge_scale": result.judge_scale, "human_scale": result.human_scale}
        documents = list(map(_build_json_document, result.calibrations))
        output.print_json(
            _build_json_document(weakest) | scales | {"left_out": len(result.invalid_rows), "compared": documents}
        )
    else:
        _print_calibrations(weakest, result.calibrations)
        scale_template = "Judge scale: {:g} to {:g}. Human scale: {:g} to {:g}."
        print(
            scale_template.format(*result.judge_scale, *result.human_scale),
            f"Rows skipped: {len(result.invalid_rows):,}.",
        )
    return weakest.trusted


def _calibrate_from_store(workflow: str | None, as_json: bool) -> bool:
    with Store.open(get_default_monitor().settings.store, create=False).read() as db:
        calibrations = [
            compute_stored_calibration(db, version, workflow)
            for version in list_judge_versions(db, get_default_monitor().settings)
        ]
    if not any(calibration.n or calibration.kappa for calibration in calibrations):
        raise NotScored("no answer has both a judge score and a label; review some in `llmguard ui`, or pass FILE")
    if as_json:
        documents = list(map(_build_json_document, calibrations))
        output.print_json(documents[0] | {"compared": documents})
    else:
        _print_calibrations(calibrations[0], calibrations)
    return calibrations[0].trusted


def _run_recalibration(workflow: str, as_json: bool) -> None:
    result = recalibrate_detector(Store.open(get_default_monitor().settings.store, create=False), workflow)
    if as_json:
        output.print_json(result)
    else:
        print(output.sanitize_text(result.summary))


def _build_json_document(calibration: Calibration) -> dict[str, Any]:
    return {
        "name": calibration.name,
        "n": calibration.n,
        "spearman": calibration.spearman and calibration.spearman.value,
        "spearman_interval": calibration.spearman and [calibration.spearman.low, calibration.spearman.high],
        "trusted": calibration.trusted,
        "reason": calibration.reason,
        "kappa": calibration.kappa,
        "inflation": calibration.inflation,
        "length_bias": calibration.length_bias,
    }


def _print_calibrations(primary: Calibration, calibrations: Sequence[Calibration]) -> None:
    console = output.create_console()
    if len(calibrations) > 1:
        table = Table("Judge", "n", "Spearman", "Kappa", "Inflation", "Trusted", box=None, pad_edge=False)
        for calibration in calibrations:
            cells = (
                f"{estimate.value:.2f}" if estimate else "–" for estimate in (calibration.kappa, calibration.inflation)
            )
            trusted = "yes" if calibration.trusted else "no"
            table.add_row(
                output.sanitize_text(calibration.name),
                f"{calibration.n:,}",
                _format_estimate(calibration.spearman),
                *cells,
                trusted,
            )
        console.print(table, "")
    verdict = "trusted" if primary.trusted else "not trusted"
    style = "bold green" if primary.trusted else "bold red"
    console.print(f"{output.sanitize_text(primary.name)} is {verdict}: {primary.reason}.", style=style)
    console.print(_build_statistics_table(primary))


def _build_statistics_table(calibration: Calibration) -> Table:
    rows = [
        ("Spearman", calibration.spearman, ".2f", "rank correlation"),
        ("Kappa", calibration.kappa, ".2f", "pass/fail agreement"),
        ("Inflation", calibration.inflation, "+.2f", "judge minus human, 0 to 1"),
    ]
    if bias := calibration.length_bias:
        rows += [
            ("Prefers longer", bias.prefers_longer, ".0%", "length bias found" if bias.found else "unbiased is 50%"),
            ("Equal-length agreement", bias.agrees_at_same_length, ".0%", "chance is 50%"),
            ("Length correlation", bias.correlation, "+.2f", "unbiased is 0"),
        ]
    table = Table("", "Value (95% interval)", "n", "", box=None)
    for name, estimate, format_spec, description in rows:
        table.add_row(name, _format_estimate(estimate, format_spec), f"{estimate.n:,}" if estimate else "", description)
    return table


def _format_estimate(estimate: Estimate | None, format_spec: str = ".2f") -> str:
    return (
        f"{estimate.value:{format_spec}} ({estimate.low:{format_spec}} to {estimate.high:{format_spec}})"
        if estimate
        else "–"
    )


def run_export(
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="FILE", help="A .jsonl file, or .csv for a spreadsheet.  [default: stdout]"
        ),
    ] = None,
    workflow: Annotated[str | None, typer.Option(help="Only this workflow.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the cases as JSON, or their count with --out.")
    ] = False,
) -> None:
    """Export reviewers' corrections and rejections as golden cases that must pass.

    A case has the call's masked messages and sources, its answer as `rejected_output`, and any correction as
    `expected_output`. A tool call becomes `rejected_tool_calls` and `expected_tool_calls`, with the tool schemas that
    are stored for the prompt template. Disputed items, answers that came only with feedback, and runs that were
    rejected without a correction are not exported.

    In CSV, a cell that starts like a formula gets a leading apostrophe, so give `eval` the JSONL.
    """
    writers = {".jsonl": export.write_jsonl, ".csv": export.write_csv}
    if out and out.suffix.lower() not in writers:
        raise InputError(f"--out must be a .jsonl or .csv file, got {out}")
    if out and out.exists() and not force:
        raise InputError(f"{out} already exists; choose another path, or pass --force to overwrite it")
    with export.open_export(Store.open(get_default_monitor().settings.store, create=False), workflow) as cases:
        if out is None and as_json:
            output.print_json({"cases": list(cases)})
            return
        if out is None:
            case_count = export.write_jsonl(cases, sys.stdout)
            sys.stdout.flush()  # A closed pipe must fail before the cases are marked as exported.
        else:
            with write_private_file(out, InputError) as file:
                case_count = writers[out.suffix.lower()](cases, file)
    if as_json:
        output.print_json({"path": str(out), "written": case_count})
    else:
        typer.echo(f"Cases exported: {case_count:,}.", err=True)

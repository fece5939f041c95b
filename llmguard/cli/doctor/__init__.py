"""`llmguard doctor`, with a module for each group of checks. No check creates or changes a store."""

import os
from collections.abc import Iterator
from typing import Annotated

import typer

from llmguard.cli import output
from llmguard.cli.doctor import configuration, metrics, models, storage
from llmguard.cli.doctor.diagnostics import Diagnostic, format_count, make_problem, print_diagnostic
from llmguard.errors import SettingsError
from llmguard.runtime import get_default_monitor


def run_doctor(
    metrics_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Also scrape a running app for drops and internal errors.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the settings, store, judge and metrics, and suggest fixes.

    Run it with the application's working directory, user and environment. It examines the settings, workflows, custom
    checks, store, job queue, unscored answers, expiring review cases, judge, detector, prices and metrics. What it says
    about calls comes from the store's last day.

    It imports your custom checks, sends the judge one small request, and loads the detector, which may download an
    optional model. It neither creates nor migrates a store, and prints no key or password.

    The exit code is 2 on a problem, and 0 if there are only warnings. --json has `ok`, `problems`, `warnings` and
    `findings`, each with `part`, `status`, `message` and `fix`.
    """
    diagnostics = []
    for diagnostic in run_diagnostics(metrics_url, os.environ.get("PROMETHEUS_MULTIPROC_DIR")):
        diagnostics.append(diagnostic)
        if not as_json:
            print_diagnostic(diagnostic)
    problem_count, warning_count = (
        sum(diagnostic.status == status for diagnostic in diagnostics) for status in ("problem", "warning")
    )
    if as_json:
        output.print_json(
            {"ok": not problem_count, "problems": problem_count, "warnings": warning_count, "findings": diagnostics}
        )
    else:
        output.create_console().print(
            f"\n{format_count(problem_count, 'problem')}, {format_count(warning_count, 'warning')}.", style="bold"
        )
    raise typer.Exit(2 if problem_count else 0)


def run_diagnostics(metrics_url: str | None, metrics_directory: str | None) -> Iterator[Diagnostic]:
    try:
        settings = get_default_monitor().settings
    except SettingsError as error:
        yield make_problem(
            "settings",
            str(error),
            f"correct the setting; settings are loaded from {configuration.describe_settings_sources()}",
        )
        return
    store_diagnostics, traffic = storage.check_store(settings)
    yield from configuration.check_settings(settings, traffic)
    yield from store_diagnostics
    yield from models.check_judge(settings, traffic)
    yield from models.check_detector(settings)
    yield from models.check_scoring_coverage(traffic.coverage)
    yield from models.check_prices(traffic, settings)
    yield from metrics.check_metrics(metrics_url, metrics_directory)

"""The command table, and the entry point that converts exceptions to exit codes."""

import gc
import inspect
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Container
from typing import Annotated, NamedTuple

import typer

from llmguard.errors import LLMGuardError


class Command(NamedTuple):
    function_path: str
    summary: str


COMMANDS = {
    "ab": Command("llmguard.cli.eval:run_ab", "Compare two prompt templates or models on stored traffic."),
    "calibrate": Command("llmguard.cli.review:run_calibrate", "Compare the judge's scores with human scores."),
    "compare": Command("llmguard.cli.eval:run_compare", "Compare two evaluation runs and block a regression."),
    "demo": Command("llmguard.cli.demo:run_demo", "Simulate two incidents, and show their alerts and causes."),
    "doctor": Command("llmguard.cli.doctor:run_doctor", "Check the settings, store, judge and metrics."),
    "drift": Command("llmguard.cli.alerting:run_drift", "Show active alerts and each signal's baseline."),
    "erase": Command("llmguard.cli.store:run_erase", "Delete all stored data about a user."),
    "eval": Command("llmguard.cli.eval:run_eval", "Score a model or function on a golden set."),
    "explain": Command("llmguard.cli.explain:run_explain", "Find the cause of an alert, or of a rise of a signal."),
    "export": Command("llmguard.cli.review:run_export", "Export reviewers' corrections as golden cases."),
    "ingest": Command("llmguard.cli.servers:run_ingest", "Receive OpenTelemetry spans and monitor their model calls."),
    "model": Command("llmguard.cli.model:run_model", "Download the optional detector models."),
    "move-store": Command("llmguard.cli.store:run_move_store", "Copy the embedded store to PostgreSQL."),
    "report": Command("llmguard.cli.web:run_report", "Write a self-contained HTML report."),
    "rules": Command("llmguard.cli.alerting:run_rules", "Write the Prometheus rule files."),
    "scan": Command("llmguard.cli.scan:run_scan", "Check logged answers and agent runs in a file."),
    "serve": Command("llmguard.cli.servers:run_serve", "Run the sidecar proxy in front of a provider."),
    "ui": Command("llmguard.cli.web:run_ui", "Serve the web pages."),
    "worker": Command("llmguard.cli.servers:run_worker", "Score the calls in a shared store."),
}
# On their small arrays, BLAS threads only busy-wait, which triples the time on a loaded machine.
_SMALL_ARRAY_COMMANDS = ("drift", "explain", "ui")


def build_app(loaded_commands: Container[str] = COMMANDS) -> typer.Typer:
    """Build the application. Commands outside `loaded_commands` are listed in --help, but not imported."""
    # Plain help, because importing rich would double the time that --help takes.
    app = typer.Typer(
        help="A production monitor for LLM features. Start with `llmguard demo`, which needs no API key.\n\n"
        "Commands read their settings from llmguard.toml (or the file in LLMGUARD_CONFIG) and LLMGUARD_* variables.\n\n"
        "Exit codes: 0 success; 1 a quality gate failed; 2 invalid input or settings; 3 could not be scored.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for name, command in COMMANDS.items():
        callback = pkgutil.resolve_name(command.function_path) if name in loaded_commands else lambda: None
        # The details follow the options, so that a long docstring does not push them off the screen.
        description, _, details = (inspect.getdoc(callback) or "").partition("\n\n")
        app.command(name, short_help=command.summary, help=description, epilog=details)(callback)
    app.callback()(_handle_global_options)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib import metadata

        versions = (distribution.version for distribution in metadata.distributions(name="llmguard-monitor"))
        print(f"llmguard {next(versions, '(not installed)')}")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Declare the options that precede a command. Their callbacks handle them."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Importing every command would load the web, database and model code for each of them.
    command_name = next((argument for argument in sys.argv[1:] if not argument.startswith("-")), "")
    if command_name in _SMALL_ARRAY_COMMANDS:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        # Imports create no garbage, so collecting during them, and scanning their objects afterwards, is wasted time.
        gc.disable()
        app = build_app([command_name])
        gc.freeze()
        gc.enable()
        app(prog_name="llmguard")
    except LLMGuardError as error:
        print(f"llmguard: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:  # Typer handles it in a command, but not while the command is imported.
        sys.exit(128 + signal.SIGINT)

"""Terminal output shared by the commands. Results go to stdout, and progress goes to stderr."""

import sys
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from llmguard.records import Estimate

_CONTROL_CHARACTERS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)], "\N{REPLACEMENT CHARACTER}")


def create_console(*, stderr: bool = False) -> Console:
    """Return a console that does not interpret markup or emoji codes in user text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def sanitize_text(text: str) -> str:
    """Replace control characters, so that `text` cannot send escape sequences to the terminal."""
    return text.translate(_CONTROL_CHARACTERS)


def truncate_line(text: str, max_length: int = 240) -> str:
    """Sanitize `text`, collapse its whitespace, and truncate it to `max_length` characters."""
    text = sanitize_text(" ".join(text.split()))
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def create_numeric_table(name_header: str, *value_headers: str) -> Table:
    """Return an empty table with one name column and right-aligned value columns."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(name_header, overflow="fold")
    for header in value_headers:
        table.add_column(header, justify="right", overflow="fold")
    return table


def format_estimate_cells(estimate: Estimate | None, format_spec: str = ".1%") -> tuple[str, str, str]:
    """Return the table cells for the value, its confidence interval and its sample size."""
    if estimate is None:
        return "–", "not checked", "0"
    return (
        f"{estimate.value:{format_spec}}",
        f"{estimate.low:{format_spec}} to {estimate.high:{format_spec}}",
        f"{estimate.n:,}",
    )


def create_progress_bar() -> Progress:
    """Return a progress bar with the estimated remaining time. It is disabled unless stderr is a terminal."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=create_console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def print_json(document: Any) -> None:
    print(msgspec.json.format(msgspec.json.encode(document)).decode())

"""The result type of the doctor's checks, and its formatting."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from msgspec import Struct
from rich.table import Column, Table
from rich.text import Text

from llmguard.cli.output import create_console, sanitize_text

Status = Literal["ok", "warning", "problem"]

_MAX_LISTED_NAMES = 8

_STATUS_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


class Diagnostic(Struct, frozen=True):
    part: str
    status: Status
    message: str
    fix: str | None = None


def make_ok(part: str, message: str) -> Diagnostic:
    return Diagnostic(part, "ok", message)


def make_warning(part: str, message: str, fix: str | None = None) -> Diagnostic:
    return Diagnostic(part, "warning", message, fix)


def make_problem(part: str, message: str, fix: str | None = None) -> Diagnostic:
    return Diagnostic(part, "problem", message, fix)


def find_unwritable_ancestor(directory: Path) -> Path | None:
    """Return the existing path that prevents writing to `directory` or creating it, or None if there is none."""
    existing = next(path for path in (directory, *directory.absolute().parents) if os.path.exists(path))
    return None if existing.is_dir() and os.access(existing, os.W_OK | os.X_OK) else existing


def format_names(names: Collection[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(sorted(names)[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def format_count(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def print_diagnostic(diagnostic: Diagnostic) -> None:
    """Print `diagnostic`. Long messages are wrapped on a terminal, but not in a pipe."""
    console = create_console()
    rows = [
        (
            Text(f"{diagnostic.status:<9}", _STATUS_STYLES[diagnostic.status]) + f"{diagnostic.part:<11}",
            Text(sanitize_text(diagnostic.message)),
        )
    ]
    if diagnostic.fix:
        rows.append((Text(f"{'':<9}{'fix':<11}", "cyan"), Text(sanitize_text(diagnostic.fix), "cyan")))
    for labels, text in rows:
        if console.is_terminal:
            table = Table.grid(Column(width=len(labels), no_wrap=True), Column(overflow="fold"))
            table.add_row(labels, text)
            console.print(table)
        else:
            console.print(labels + text, soft_wrap=True)

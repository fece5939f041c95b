"""`llmguard drift`, which shows the store's alerts, and `rules`, which writes the Prometheus rule files."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from llmguard.alerting import messages
from llmguard.alerting.detector import SignalStatus
from llmguard.alerting.evaluator import evaluate_alerts
from llmguard.alerting.explain.incidents import refresh_alert
from llmguard.alerting.rules import build_rule_groups, render_rule_file
from llmguard.alerting.signals import SIGNALS
from llmguard.cli import output
from llmguard.cli.output import create_console, sanitize_text
from llmguard.errors import InputError
from llmguard.records import Alert
from llmguard.runtime import get_default_monitor
from llmguard.settings import DriftSettings
from llmguard.store import Store


def run_drift(
    workflow: Annotated[str | None, typer.Option(help="Only this workflow.")] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Also list checks and fields with a score of 0.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Show live alerts and each signal's baseline, from the store. Exits 1 if an alert is live."""
    settings = get_default_monitor().settings
    store, now = Store.open(settings.store, create=False), time.time()
    evaluation = evaluate_alerts(store, settings, now)
    with store.read() as db:
        alerts = [refresh_alert(db, alert, now) for alert in evaluation.active if workflow in (None, alert.workflow)]
    statuses = sorted(
        status for status in evaluation.detector.list_signal_statuses() if workflow in (None, status.workflow)
    )
    if workflow is not None and not alerts and not statuses:
        raise InputError(f"no baseline for the workflow {workflow!r}: check its name, or wait for ten minutes of calls")
    if as_json:
        output.print_json({"alerts": alerts, "signals": [status._asdict() for status in statuses]})
    else:
        _print_drift_report(alerts, statuses, settings.drift, show_all=show_all)
    raise typer.Exit(1 if alerts else 0)


def _print_drift_report(
    alerts: Sequence[Alert], statuses: Sequence[SignalStatus], settings: DriftSettings, *, show_all: bool
) -> None:
    console = create_console()
    for alert in sorted(alerts, key=lambda alert: alert.severity != "page"):
        since = f"{datetime.fromtimestamp(alert.started_at, UTC):%Y-%m-%d %H:%M} UTC"
        console.print(
            f"{alert.severity.upper()} since {since}", style="bold red" if alert.severity == "page" else "yellow"
        )
        console.print(sanitize_text(f"  {alert.summary}\n  {settings.ui_url}{alert.calls_path}"), soft_wrap=True)
        console.print(f"  llmguard explain {alert.id}", soft_wrap=True)
    if not alerts:
        console.print("No alert is live." if statuses else "No baseline yet: that takes ten minutes of calls.")
    table = Table("workflow", "signal", "baseline", "calls", "score (1 alerts)", box=None)
    for workflow, name, subject, baseline, calls, score, detector_version in statuses:
        if show_all or score or not subject:
            cells = messages.format_value(baseline, SIGNALS[name]), f"{calls:,}", f"{score:.2f}"
            topic = " ".join(filter(None, (name, subject, detector_version and f"({detector_version})")))
            table.add_row(sanitize_text(workflow), sanitize_text(topic), *cells, style="red" if score >= 1 else None)
    if table.row_count:
        console.print("", table)


def run_rules(
    directory: Annotated[Path, typer.Argument(help="The output directory for the rule files.")] = Path("rules"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the files' paths and sizes as JSON.")] = False,
) -> None:
    """Write Prometheus's rules, with the objectives and links of your settings."""
    rule_counts = {}
    for name, rules in build_rule_groups(get_default_monitor().settings).items():
        path = directory / f"{name}.yml"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            path.write_text(render_rule_file(name, rules), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        rule_counts[str(path)] = len(rules)
    if as_json:
        output.print_json({"files": [{"path": path, "rules": count} for path, count in rule_counts.items()]})
    else:
        print("\n".join(f"Wrote {count} rules to {path}" for path, count in rule_counts.items()))

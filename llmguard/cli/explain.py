"""`llmguard explain`, which finds the causes and the failure patterns of an alert or of a time window."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated

import typer
from rich.padding import Padding

from llmguard.alerting.explain import descriptions
from llmguard.alerting.explain.incidents import (
    Incident,
    build_incident,
    build_scope,
    estimate_onset,
    explain_incident,
    resolve_incident,
)
from llmguard.alerting.explain.results import Explanation, TemplateChange
from llmguard.alerting.signals import SIGNALS
from llmguard.cli import output
from llmguard.errors import InputError
from llmguard.settings import Settings, load_settings
from llmguard.store import Store, alerts, summaries
from llmguard.text.times import parse_time

_Line = tuple[int, str, str | None]  # The indentation, the text and the style.
_DIFF_STYLES = {"+": "green", "-": "red"}


def run_explain(
    alert_id: Annotated[
        str | None, typer.Argument(metavar="ALERT_ID", help="An alert's id or URL, from `llmguard drift` or /alerts.")
    ] = None,
    workflow: Annotated[str | None, typer.Option(help="The workflow, if there is no ALERT_ID.")] = None,
    signal: Annotated[str | None, typer.Option(help=f"One of: {', '.join(SIGNALS)}; or a check's name.")] = None,
    subject: Annotated[str, typer.Option(help="One check, field, criterion or tool of the signal.")] = "",
    since: Annotated[
        str | None,
        typer.Option(help="The window's start: 2h, 14:05 (UTC), ISO 8601 or epoch seconds. [default: the onset]"),
    ] = None,
    until: Annotated[str | None, typer.Option(help="The window's end, in the same formats. [default: now]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Compare a time window with the time before it: what caused the rise, what the failures share, what changed.

    A time is relative (`2h`, `30 min ago`, `now-6h`), a time of day (`14:05`, `yesterday 3pm`), a date (`7 Jan 14:05`),
    ISO 8601, or epoch seconds or milliseconds. Without a numeric offset, it is in UTC. If no onset is found, the window
    is the last hour.

    --json has `summary`, `baseline_since`, `onset`, `since`, `until`, `calls_path`, `is_total_estimated` and
    `is_sampled`. `conclusion` is `cause_found`, `rose_alike`, `no_cause_found`, `no_rise`, `no_baseline` or `no_calls`.
    `before` and `during` have `failed` (null for a mean), `total` and `value`.

    Each of at most five `causes` has `dimension`, `value`, `conditions`, `kind`, `inside`, `outside`,
    `explained_share`, `p_value`, `has_control_group`, `equivalents` and `calls_path`. A pair joins its names and its
    values with ` & `. Each of the `patterns` has `description`, `count`, `share` and masked `examples`, among
    `examined_count` failures. Each of the `changes` has `previous_template`, `parameters`, and the diff lines of
    `instructions`, `schema` and `tools`, which are null if the text is not stored.
    """
    if alert_id is not None and (workflow or signal or subject):
        raise InputError("give either ALERT_ID, or --workflow and --signal, not both")
    if alert_id is None and not (workflow and signal):
        raise InputError("give an ALERT_ID, or both --workflow and --signal")
    now, settings = time.time(), load_settings()
    start, end = (
        None if text is None else parse_time(name, text, now) for name, text in (("--since", since), ("--until", until))
    )
    store = Store.open(settings.store, create=False)
    incident = None if alert_id is None else _find_alert_incident(store, settings, alert_id, now)
    with store.read() as db:
        summaries.begin_snapshot(db)
        if incident is None:
            scope = build_scope(db, workflow or "", signal or "", subject)
            start = estimate_onset(db, scope, end or now) if start is None else start
        else:
            scope, start = incident.scope, incident.since if start is None else start
            end = incident.until if end is None and not incident.is_ongoing else end
        if start >= (now if end is None else end):
            limit = "now" if end is None else f"--until ({_format_datetime(end)})"
            raise InputError(f"--since ({_format_datetime(start)}) must be before {limit}")
        window = build_incident(db, scope, start, end, now)
        explanation = explain_incident(db, window._replace(has_limit=bool(incident and incident.has_limit)), now)
    if as_json:
        output.print_json(explanation)
    else:
        _print_lines(_iter_lines(explanation, settings.drift.ui_url, now))


def _find_alert_incident(store: Store, settings: Settings, id_or_url: str, now: float) -> Incident:
    alert_id = id_or_url.strip().rstrip("/").rpartition("/")[2]
    with store.read() as db:
        alert = alerts.get_alert(db, alert_id)
    if alert is None:
        from llmguard.alerting.evaluator import evaluate_alerts

        # `llmguard drift` also shows the alerts that no running process has saved yet.
        alert = next((item for item in evaluate_alerts(store, settings, now).started if item.id == alert_id), None)
    if alert is None:
        raise InputError(f"no alert has the id {alert_id[:60]!r}; `llmguard drift` and the page /alerts list them")
    with store.read() as db:
        return resolve_incident(db, alert, now)


def _format_datetime(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _print_lines(lines: Iterator[_Line]) -> None:
    console = output.create_console()
    for indent, raw_text, style in lines:
        text = output.sanitize_text(raw_text).replace("\n", " ")
        if console.is_terminal and "://" not in text:
            console.print(Padding(text, (0, 0, 0, indent), expand=False), style=style)
        else:  # A wrapped URL cannot be opened, and wrapped output cannot be searched.
            console.print(" " * indent + text, style=style, soft_wrap=True)


def _iter_lines(explanation: Explanation, ui_url: str, now: float) -> Iterator[_Line]:
    yield 0, descriptions.describe_headline(explanation, now), "bold"
    if not explanation.during.total:
        yield 0, descriptions.describe_conclusion(explanation), None
        return
    yield 0, ui_url + explanation.calls_path, "dim"
    yield from _iter_heading("Causes")
    if not explanation.causes:
        yield 2, descriptions.describe_conclusion(explanation), None
    for number, cause in enumerate(explanation.causes, start=1):
        yield 2, f"{number}. {cause.description}", None
        yield from ((5, caveat, None) for caveat in descriptions.list_caveats(cause))
        for name, counts in (("Inside", cause.inside), ("Outside", cause.outside)):
            before, during = (
                descriptions.format_counts(part, explanation.signal) for part in (counts.before, counts.during)
            )
            yield 5, f"{name}: {before} before; {during} during.", "dim"
        yield 5, ui_url + cause.calls_path, "dim"
    if explanation.causes:
        yield from ((2, note, None) for note in descriptions.list_notes(explanation))
    if explanation.causes and explanation.is_sampled:
        yield 2, descriptions.SAMPLE_NOTE, "dim"
    if explanation.patterns:
        yield from _iter_heading(descriptions.describe_pattern_basis(explanation))
    for pattern in explanation.patterns:
        yield 2, f"{pattern.share:4.0%} ({pattern.count:,}) {pattern.description}", None
        yield from ((7, f"{example.call_id}  {example.text}".strip(), "dim") for example in pattern.examples[:2])
    for change in explanation.changes:
        yield from _iter_change_lines(change)


def _iter_heading(text: str) -> Iterator[_Line]:
    yield 0, "", None
    yield 0, text, "bold"


def _iter_change_lines(change: TemplateChange) -> Iterator[_Line]:
    yield from _iter_heading(f"What changed from {change.previous_template} to {change.prompt_template}")
    for parameter in change.parameters:
        yield 2, descriptions.describe_parameter_change(parameter), None
    for name, lines in change.list_diffs():
        yield 2, f"{name}:", None
        yield from ((4, line, _DIFF_STYLES.get(line[:1], "dim")) for line in lines)
    if note := descriptions.describe_unchanged_parts(change):
        yield 2, note, "dim"

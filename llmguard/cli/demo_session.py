"""Run the full demo and render its results: live on a terminal, once in a pipe."""

import json
import shlex
import shutil
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from llmguard.cli import output
from llmguard.cli.output import create_numeric_table, format_estimate_cells, sanitize_text, truncate_line
from llmguard.demo import provider, rollout
from llmguard.demo.agent import AGENT_WORKFLOW
from llmguard.demo.results import DemoResults, Example, Minute, read_results, read_timeline
from llmguard.demo.rollout import SCRAPE_TIMEOUT_SECONDS, DemoScenario, ScrapeDetector, SimulatedClock, Workspace
from llmguard.demo.traffic import create_client
from llmguard.demo.workflows import BAD_TEMPLATE, GOOD_TEMPLATE, TRADE_WORKFLOW
from llmguard.records import Estimate
from llmguard.settings import Settings
from llmguard.store import Store

_OUTPUT_WIDTH = 80
_BLOCKS = " ▁▂▃▄▅▆▇█"
_CHART_ROWS = 4
_MINUTES_PER_BAR = 4
_MIN_AXIS_MAXIMUM = 0.2
_TEMPLATE_COLORS = {GOOD_TEMPLATE: "green", BAD_TEMPLATE: "red"}
_LOG_FIELDS = ("event", "workflow", "prompt_template", "status", "latency_ms", "cost_usd", "failed_checks")

_UI_PORT = 8788


def _render_introduction(scenario: DemoScenario, model: str | None) -> RenderableType:
    provider_description = (
        f"the real model {sanitize_text(model)}" if model else "a simulated provider on loopback, with no key"
    )
    return Text.assemble(
        f"An app with simulated users makes {scenario.call_count:,} calls through llmguard.wrap(), ",
        f"to {provider_description}. ",
        f"A simulated clock spreads them over the last {scenario.total_minutes} minutes. ",
        f"At minute {scenario.minutes_before}, a friendlier prompt rolls out.",
        f" From minute {scenario.outage_minute}, a tool of its agent fails for one tenant."
        if scenario.runs_per_minute
        else "",
        "\n",
    )


def _render_chart(scenario: DemoScenario, timeline: Sequence[Minute]) -> RenderableType:
    bars = [timeline[start : start + _MINUTES_PER_BAR] for start in range(0, len(timeline), _MINUTES_PER_BAR)]
    failure_rates = [sum(minute.failed for minute in bar) / sum(minute.checked for minute in bar) for bar in bars]
    axis_maximum, bar_width = (
        max([_MIN_AXIS_MAXIMUM, *failure_rates]),
        (_OUTPUT_WIDTH - 20) * _MINUTES_PER_BAR // scenario.total_minutes,
    )
    lines = []
    for row in reversed(range(_CHART_ROWS)):
        line = Text(f"{axis_maximum:4.0%} ┤" if row == _CHART_ROWS - 1 else "     │", "dim", no_wrap=True)
        for bar, failure_rate in zip(bars, failure_rates, strict=True):
            eighths = min(8, max(0, round((failure_rate / axis_maximum * _CHART_ROWS - row) * 8)))
            line.append(
                _BLOCKS[eighths] * (bar_width - 1) + " ", f"not dim {_TEMPLATE_COLORS[bar[-1].prompt_template]}"
            )
        lines.append(line)
    width_before, width_after = (
        minutes // _MINUTES_PER_BAR * bar_width for minutes in (scenario.minutes_before, scenario.minutes_after)
    )
    axis = f"  0% └{'─' * width_before}┬{'─' * (width_after - 2)}\n"
    axis += f"      {'minute 0':<{width_before}}{BAD_TEMPLATE} rolls out"
    return _render_section(f"Parse failures in {TRADE_WORKFLOW}", *lines, Text(axis, "dim", no_wrap=True))


def _render_results(
    scenario: DemoScenario, results: DemoResults, log_event: Mapping[str, Any] | None
) -> Iterator[RenderableType]:
    """Yield the sections after the chart. `log_event` is a sample `llm_call` event."""
    yield Padding(
        _build_rates_table("prompt", "failed", results.parse_failures, highlighted=BAD_TEMPLATE),
        (0, 0, 1, 2),
        expand=False,
    )
    if log_event:
        excerpt = json.dumps({name: log_event[name] for name in _LOG_FIELDS})
        yield _render_section("Each call is logged, without its text", Text(f"{excerpt[:-1]}, …}}", "cyan"))
    yield _render_edits(results.field_edits)
    yield _render_risk(results)
    if results.judge_scores or results.judge_failures:
        unscored = [
            Text(f"Unscored, {count}: {sanitize_text(reason)}", "yellow")
            for reason, count in results.judge_failures.items()
        ]
        score_tables = (
            [_build_rates_table("criterion", "mean", results.judge_scores, format_spec=".2f")]
            if results.judge_scores
            else []
        )
        yield _render_section("The judge's scores, from 0 to 1", *score_tables, *unscored)
    if results.failed_calls:
        yield Text(f"The provider failed {results.failed_calls} of the {results.calls} calls.\n", "yellow")
    yield from _render_alerts(scenario, results)


def _render_edits(fields: Mapping[str, Estimate]) -> RenderableType:
    top_field = next((name for name, edits in fields.items() if edits.value), None)
    if top_field is None:
        return _render_section("Users edited no field", Text("Only a reply that parses reaches their form."))
    return _render_section(
        f"Most edited field: {sanitize_text(top_field)}",
        _build_rates_table("field", "edited", dict([*fields.items()][:4]), top_field),
    )


def _render_risk(results: DemoResults) -> RenderableType:
    table = create_numeric_table("workflow", "mean risk", "95% interval", "flagged", "95% interval", "n")
    for workflow, risk in results.risk.items():
        table.add_row(workflow, *format_estimate_cells(risk.mean, ".2f")[:2], *format_estimate_cells(risk.flagged))
    example = [_render_example(results.riskiest)] if results.riskiest else []
    return _render_section("Hallucination risk, in a random sample checked against its sources", table, *example)


def _render_example(example: Example) -> RenderableType:
    finding, rows = example.finding, Table.grid(padding=(0, 2))
    rows.add_column(style="dim")
    rows.add_row("riskiest", truncate_line(example.question))
    rows.add_row("answer", Text(truncate_line(finding.claim), "yellow"))
    if finding.evidence:
        rows.add_row("source", truncate_line(finding.evidence))
    rows.add_row("finding", f"{finding.kind.replace('_', '-')}, risk {example.risk:.2f}")
    return Padding(rows, (1, 0, 0, 0), expand=False)


def _render_alerts(scenario: DemoScenario, results: DemoResults) -> Iterator[RenderableType]:
    """Yield the bad prompt's alert last, next to the link to its page."""
    for alert, incident in reversed(list(zip(results.alerts, results.incidents, strict=True))):
        event, event_minute = "rollout", scenario.minutes_before
        if alert.workflow == AGENT_WORKFLOW:
            event, event_minute = "outage began", scenario.outage_minute
        minutes = round((alert.started_at - results.timeline[0].start) / 60) - event_minute
        delay = f"{minutes} min after the {event}" if minutes > 0 else f"before the {event}"
        body = Text.assemble((sanitize_text(alert.summary), "bold"), f"\nIt fired {delay}, with no threshold set.")
        for label, description in (("Cause", incident.cause), ("Failure pattern", incident.pattern)):
            if description:
                body.append(f"\n{label}: {sanitize_text(description)}")
        color = "red" if alert.severity == "page" else "yellow"
        title = Text(f"{alert.severity.upper()}: {alert.name}", f"bold {color}")
        yield Panel(body, title=title, title_align="left", border_style=color)
    if not results.alerts:
        yield Text("No alert fired: on these few calls, the new prompt was not clearly worse.", "bold")


def _render_section(title: str, *parts: RenderableType) -> RenderableType:
    return Group(Text(title, "bold"), Padding(Group(*parts), (0, 0, 1, 2), expand=False))


def _build_rates_table(
    name_header: str, value_header: str, rates: Mapping[str, Estimate], highlighted: str = "", format_spec: str = ".1%"
) -> Table:
    table = create_numeric_table(name_header, value_header, "95% interval", "n")
    for name, estimate in rates.items():
        table.add_row(
            sanitize_text(name),
            *format_estimate_cells(estimate, format_spec),
            style="bold red" if name == highlighted else None,
        )
    return table


class DemoOptions(NamedTuple):
    base_url: str | None
    model: str | None
    judge: str | None
    metrics_host: str
    metrics_port: int | None
    ui: bool
    ui_port: int | None
    as_json: bool
    has_store_variable: bool  # LLMGUARD_STORE is set, and would override the demo's settings file.


class DemoSession:
    def __init__(self, options: DemoOptions) -> None:
        self._options = options
        self._scenario = rollout.REAL if options.base_url else rollout.SIMULATED
        self._console = output.create_console(stderr=options.as_json)
        self._console.width = min(self._console.width, _OUTPUT_WIDTH)

    def run(self) -> None:
        options = self._options
        with ExitStack() as stack:
            base_url = options.base_url or stack.enter_context(provider.run_provider_thread())
            client = create_client(base_url, simulated=not options.base_url)
            workspace, clock = Workspace(base_url, options.judge), SimulatedClock(self._scenario.total_minutes + 1)
            monitor = stack.enter_context(workspace.open_monitor(clock))
            store = Store.open(workspace.store_url)
            scrape_detector = None
            if options.metrics_port is not None:
                scrape_detector = ScrapeDetector(monitor.telemetry.metrics, options.metrics_host, options.metrics_port)
            if not options.as_json:
                self._print_trimmed(_render_introduction(self._scenario, options.model))
            if scrape_detector:
                self._print_line(f"Metrics are at http://{options.metrics_host}:{scrape_detector.port}/metrics\n")
            self._run_scenario(
                rollout.run_scenario(
                    self._scenario, client, options.model or provider.MODEL_NAME, store, monitor, clock
                ),
                store,
            )
            monitor.flush()
            with store.read() as db:
                results = read_results(db)
            self._print_report(results, workspace)
            if options.ui:
                self._serve_ui(store, monitor.settings, results, workspace)
            elif scrape_detector:
                scrape_detector.reset_scraped()
                self._print_line(
                    f"Waiting up to {SCRAPE_TIMEOUT_SECONDS} s for a last scrape. With --ui, the metrics stay up."
                )
                scrape_detector.wait_for_scrape()

    def _run_scenario(self, progress: Iterator[int], store: Store) -> None:
        if not self._console.is_terminal:
            for _ in progress:
                pass
            return
        with Live(self._render_progress(store, 0), console=self._console, transient=True, auto_refresh=False) as live:
            for elapsed_minutes in progress:
                live.update(self._render_progress(store, elapsed_minutes), refresh=True)

    def _render_progress(self, store: Store, elapsed_minutes: int) -> RenderableType:
        with store.read() as db:
            chart = _render_chart(self._scenario, read_timeline(db))
        return Group(chart, Text(f"  Simulated minute {elapsed_minutes} of {self._scenario.total_minutes}", "dim"))

    def _print_report(self, results: DemoResults, workspace: Workspace) -> None:
        calls = workspace.read_events("llm_call")
        log_event = next((call for call in reversed(calls) if call["failed_checks"]), calls[-1])
        warnings = [event["message"] for event in workspace.read_events("llmguard_warning")]
        if self._options.as_json:
            metadata = {
                "provider": "real" if self._options.base_url else "simulated",
                "model": self._options.model or provider.MODEL_NAME,
                "simulated_minutes": self._scenario.total_minutes,
                "folder": str(workspace.directory),
                "ui_command": self._format_ui_command(workspace),
            }
            output.print_json(
                {**metadata, **msgspec.to_builtins(results), "log_event": log_event, "warnings": warnings}
            )
            return
        self._print_trimmed(
            _render_chart(self._scenario, results.timeline), *_render_results(self._scenario, results, log_event)
        )
        self._print_trimmed(*(Text(f"Warning: {output.sanitize_text(warning)}", "yellow") for warning in warnings))
        if not self._options.ui:
            self._print_line(
                f"\nFor the trends, the calls and the {results.waiting_for_review} that wait for review, run:"
            )
            self._print_line(f"  {self._format_ui_command(workspace)}", "cyan")
            if results.incidents:
                self._print_line("Then open the incident's page:")
                self._print_line(f"  http://127.0.0.1:{_UI_PORT}{results.incidents[0].path}", "cyan")

    def _serve_ui(self, store: Store, settings: Settings, results: DemoResults, workspace: Workspace) -> None:
        from llmguard.web.app import serve_ui

        pages = {
            "Trends": "/?workflow=trade_extraction&period=1h",
            f"Review ({results.waiting_for_review})": "/review",
            "All alerts": "/alerts",
        }
        if results.incidents:
            pages["The incident"] = results.incidents[0].path

        def print_links(url: str) -> None:
            self._print_line("\nThe web pages are up, with this simulated history. Ctrl-C stops them.", "bold")
            for name, path in pages.items():
                self._console.print(Text.assemble(f"  {name:<14}", (url + path, "cyan")), soft_wrap=True)

        sys.stdout.flush()  # Another process may be waiting for the JSON output.
        port = self._options.ui_port
        serve_ui(store, settings, port=_choose_ui_port() if port is None else port, on_ready=print_links)
        self._print_line(f"\nTo open them again: {self._format_ui_command(workspace)}")

    def _format_ui_command(self, workspace: Workspace) -> str:
        program = "llmguard" if shutil.which("llmguard") else f"{shlex.quote(sys.executable)} -m llmguard"
        store = f"LLMGUARD_STORE={shlex.quote(workspace.store_url)} " if self._options.has_store_variable else ""
        return f"{store}LLMGUARD_CONFIG={shlex.quote(str(workspace.config))} {program} ui"

    def _print_trimmed(self, *parts: RenderableType) -> None:
        """Print `parts` without the trailing spaces that pad table rows."""
        with self._console.capture() as capture:
            self._console.print(Group(*parts))
        for line in capture.get().splitlines():
            print(line.rstrip(), file=self._console.file, flush=True)

    def _print_line(self, line: str, style: str | None = None) -> None:
        """Print `line` without wrapping, so that a command or a URL can be copied."""
        self._console.print(line, style=style, soft_wrap=True)


def _choose_ui_port() -> int:
    """Return the default UI port, or 0 for an ephemeral port if the default is in use."""
    try:
        socket.create_server(("127.0.0.1", _UI_PORT)).close()
    except OSError:
        return 0
    return _UI_PORT

"""`llmguard scan` and its text and JSON reports."""

import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Annotated

import msgspec
import typer
from rich.console import RenderableType
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from llmguard.cli import output
from llmguard.cli.output import (
    create_console,
    create_numeric_table,
    format_estimate_cells,
    sanitize_text,
    truncate_line,
)
from llmguard.datasets import InvalidRow
from llmguard.errors import InputError
from llmguard.records import Estimate, Finding
from llmguard.runtime import get_default_monitor
from llmguard.scan.items import TOOL_CHECKS
from llmguard.scan.runner import ScanOptions, estimate_row_count, parse_sample_size, scan_file
from llmguard.scan.scoring import ScanResult
from llmguard.scan.summary import GATED_KINDS, Accuracy, Rates, ScanAggregator, ScanSummary

MAX_BAD_ROWS_SHOWN = 20
MAX_FINDINGS_SHOWN = 5
FIRST_ESTIMATE_SECONDS = 5
MIN_ROWS_FOR_ESTIMATE = 10
LOG_INTERVAL_SECONDS = 60
_CONTEXT_CHARS = 120
_SUGGESTED_SAMPLE_SIZE = 500
_SPOOL_BYTES = 1_000_000
_GATE_STYLES = {0: "bold green", 1: "bold red", 3: "bold yellow"}


def run_scan(
    file: Annotated[str, typer.Argument(help="A JSONL, JSON, CSV or YAML file, or - for standard input.")],
    threshold: Annotated[
        float,
        typer.Option(min=0, max=1, help="Exit 1 if a larger fraction of rows hallucinates or fails a tool check."),
    ] = 0.1,
    min_scored: Annotated[
        float, typer.Option(min=0, max=1, help="Exit 3 if a smaller fraction of rows could be checked.")
    ] = 0.5,
    sample: Annotated[
        str | None, typer.Option(metavar="N", help="Scan a random sample: a row count (500) or a fraction (0.1, 10%).")
    ] = None,
    seed: Annotated[int, typer.Option(help="The random seed for --sample and --synthesize.")] = 0,
    synthesize: Annotated[
        bool,
        typer.Option("--synthesize", help="Test the detector: put an error in each answer, and report its recall."),
    ] = False,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="The JSONL output file for synthesized rows.")] = None,
    judge: Annotated[bool, typer.Option(help="Use the LLM judge, if the settings have one.")] = True,
    worst: Annotated[
        int, typer.Option(min=0, help="The number of highest-risk answers, and of failures per check, to show.")
    ] = 5,
    jobs: Annotated[int | None, typer.Option(min=1, help="Worker processes. [default: by CPUs and memory]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row and the rates as JSON.")] = False,
) -> None:
    """Check logged answers for hallucinations, and logged agent runs for faulty tool use. No API key is needed.

    A row has an `answer` (also read from `response`, `actual_output`, `output` or `completion`), or a conversation in
    `messages` with optional `tools`, in OpenAI's or Anthropic's format. The other columns are optional. `context`
    (`contexts`, `retrieved_contexts`, `retrieval_context`, `sources`, `documents`, `passages`) is a text, a
    `{"text", "id"}` object, another JSON record, or a list of these; without it, the documents in the prompt are the
    sources. `query` (`question`, `user_input`, `input`, `prompt`) is the question. Without `system` (`system_prompt`,
    `instructions`), leakage is not checked. The first 200 values of `tag` (`category`) get their own rates. `id`
    defaults to the row's number. With the label `hallucinated` (`is_hallucinated`), the scan reports its own accuracy.

    In a conversation, every assistant turn gets the agent checks and, with `tools`, `tool_name` and `tool_arguments`.
    Only the last answer is grounded. Safety checks are reported, but do not affect the exit code.

    The exit code is 1 if the rate of leakage, of a tool check's failures, or of confident contradictions or
    fabrications is over --threshold. A finding is confident if its severity is `high` or its row's `p_hallucinated` is
    at least 0.5. The detector flags about a tenth of faithful answers, so `ungrounded` and `flagged` have a higher
    limit: by default 33% for 10 rows, 23% for 100 and 20% for 1,000. The exit code is 3 if the unreadable rows could
    fail the gate, or too few rows have a verdict. Each rate is over the rows in which it could be checked.

    With --json, `rows` has `id`, `line`, `tag`, `p_hallucinated`, `risk`, `verdict`, `hallucinated`, `unchecked`,
    `reason`, `failed_checks`, `check_failures` (`name`, `turn`, `reason`) and `findings` (`kind`, `claim`, `evidence`,
    `severity`, `detail`, `start`, `end`). `rates`, `tags` and `checks` have `{value, low, high, n}`, or null if never
    checked. The other keys are `bad_rows` (`line`, `reason`), `verdicts`, `unscored`, `counts`, `accuracy` and `gate`
    (`exit_code`, `message`, `threshold`, `over`).

    --synthesize changes one number, name or negation in each row that is not labeled as hallucinated, by English rules
    or with the judge. The column `corruption` says which. No threshold applies.

    Rows are streamed. Up to 8 worker processes start if several seconds of work remain. A configured judge gets masked
    text and uses the store's daily budget; without one, no store is created.
    """
    if out and not synthesize:
        raise InputError("--out requires --synthesize; to save the results, use --json > FILE")
    if not (0 <= threshold <= 1 and 0 <= min_scored <= 1):  # Typer's range check accepts NaN.
        raise InputError(f"--threshold and --min-scored must be between 0 and 1, got {threshold} and {min_scored}")
    options = ScanOptions(
        file, None if sample is None else parse_sample_size(sample), seed, synthesize, out, judge, jobs
    )
    aggregator, report = ScanAggregator(worst), JsonReport() if as_json else TextReport(worst)
    with (
        output.create_progress_bar() as bar,
        closing(scan_file(options, get_default_monitor().settings, aggregator.counts, report.add_bad_row)) as results,
    ):
        progress = ScanProgress(bar, estimate_row_count(options))
        for item, result in results:
            aggregator.add(item, result)
            report.add_row(result)
            progress.advance()
    summary = aggregator.build_summary(None if synthesize else threshold, min_scored)
    report.finish(summary, aggregator.list_worst_answers())
    raise typer.Exit(summary.gate.exit_code)


class ScanProgress:
    """Updates the progress bar. If over a minute remains, it suggests `--sample`, and without a terminal it logs."""

    def __init__(self, bar: Progress, total_count: int | None) -> None:
        self._bar, self._task = bar, bar.add_task("Scanning", total=total_count)
        self._total_count, self._scanned_count = total_count, 0
        self._start_time = self._next_log_time = 0.0
        self._has_logged = False

    def advance(self) -> None:
        self._bar.advance(self._task)
        self._scanned_count += 1
        now = time.monotonic()
        if self._scanned_count == 1:  # The first row's time includes loading the detector.
            self._start_time, self._next_log_time = now, now + FIRST_ESTIMATE_SECONDS
        if self._scanned_count < MIN_ROWS_FOR_ESTIMATE:
            return
        if now >= self._next_log_time and (self._bar.disable or not self._has_logged):
            self._next_log_time = now + LOG_INTERVAL_SECONDS
            self._log_estimate((now - self._start_time) / (self._scanned_count - 1))

    def _log_estimate(self, seconds_per_row: float) -> None:
        if self._total_count:
            remaining_seconds = (self._total_count - self._scanned_count) * seconds_per_row
            if remaining_seconds < LOG_INTERVAL_SECONDS:
                return
            message = (
                f"{self._scanned_count:,} of {self._total_count:,} rows, about {remaining_seconds / 60:,.0f} min left"
            )
        elif self._scanned_count * seconds_per_row < LOG_INTERVAL_SECONDS:
            return
        else:
            message = f"{self._scanned_count:,} rows"
        suggest_sample = not self._has_logged and (self._total_count or self._scanned_count) > _SUGGESTED_SAMPLE_SIZE
        hint = (
            f" --sample {_SUGGESTED_SAMPLE_SIZE} estimates each rate to within about 4 points."
            if suggest_sample
            else ""
        )
        self._bar.console.print(f"Scanned {message}.{hint}", soft_wrap=True)
        self._has_logged = True


class _Report:
    def __init__(self) -> None:
        self._bad_rows: list[InvalidRow] = []

    def add_bad_row(self, row: InvalidRow) -> None:
        if len(self._bad_rows) < MAX_BAD_ROWS_SHOWN:
            self._bad_rows.append(row)

    def _render_bad_rows(self, summary: ScanSummary) -> Text:
        lines = [f"line {row.line}: {row.reason}" for row in self._bad_rows]
        if hidden_count := summary.counts.bad - len(self._bad_rows):
            lines.append(f"and {hidden_count:,} more, which the JSON output lists")
        return _render_list("Bad rows", lines)


class JsonReport(_Report):
    """Spools rows to a temporary file, which bounds memory and prevents a partial document if the scan fails."""

    def __init__(self) -> None:
        super().__init__()
        self._spools = {name: tempfile.SpooledTemporaryFile(_SPOOL_BYTES) for name in ("rows", "bad_rows")}  # noqa: SIM115

    def add_row(self, result: ScanResult) -> None:
        self._append("rows", result)

    def add_bad_row(self, row: InvalidRow) -> None:
        super().add_bad_row(row)
        self._append("bad_rows", row)

    def _append(self, name: str, value: object) -> None:
        spool = self._spools[name]
        spool.write((b",\n    " if spool.tell() else b"\n    ") + msgspec.json.encode(value))

    def finish(self, summary: ScanSummary, worst: Sequence[tuple[str, ScanResult]]) -> None:
        stdout = sys.stdout.buffer
        stdout.write(b"{")
        for name, spool in self._spools.items():
            stdout.write(f'\n  "{name}": ['.encode())
            with spool:
                spool.seek(0)
                shutil.copyfileobj(spool, stdout)
            stdout.write(b"\n  ],")
        stdout.write(msgspec.json.format(msgspec.json.encode(summary)).removeprefix(b"{") + b"\n")
        # Stdout is usually redirected to a file, so repeat the errors on stderr for the build log.
        if self._bad_rows:
            create_console(stderr=True).print(self._render_bad_rows(summary), soft_wrap=True)
        if summary.gate.exit_code:
            create_console(stderr=True).print(summary.gate.message, soft_wrap=True)


class TextReport(_Report):
    def __init__(self, max_examples: int) -> None:
        super().__init__()
        self._max_examples = max_examples
        self._failure_lines: defaultdict[str, list[str]] = defaultdict(list)

    def add_row(self, result: ScanResult) -> None:
        """Keep the first failures of each check. `finish` receives the highest-risk rows."""
        for name, failure in {failure.name: failure for failure in reversed(result.check_failures)}.items():
            if len(lines := self._failure_lines[name]) < self._max_examples:
                location = f"{truncate_line(str(result.id), 60)}, line {result.line}, turn {failure.turn}"
                lines.append(f"{location}: {failure.reason}")

    def finish(self, summary: ScanSummary, worst: Sequence[tuple[str, ScanResult]]) -> None:
        console = create_console()
        for section in self._iter_sections(summary, worst):
            console.print(section)
            console.print()
        console.print(summary.gate.message, style=_GATE_STYLES[summary.gate.exit_code], soft_wrap=True)

    def _iter_sections(self, summary: ScanSummary, worst: Sequence[tuple[str, ScanResult]]) -> Iterator[RenderableType]:
        yield _render_headline(summary)
        if any(summary.rates.values()):
            yield _build_kind_table(summary)
        if self._failure_lines or any(name in summary.checks for name in TOOL_CHECKS):
            yield _build_check_table(summary)
        if summary.tags and summary.counts.scored:
            yield _build_tag_table(summary.tags)
        if summary.accuracy:
            yield _build_accuracy_table(summary.accuracy)
        yield from (_render_list(f"Failed {name}", lines) for name, lines in self._failure_lines.items() if lines)
        if worst:
            yield Text("Worst answers", "bold")
        for answer, result in worst:
            yield _render_answer(answer, result)
        if summary.unscored:
            yield _render_list("Unscored", [f"{count:,} × {reason}" for reason, count in summary.unscored.items()])
        if self._bad_rows:
            yield self._render_bad_rows(summary)


def _render_headline(summary: ScanSummary) -> Text:
    counts = summary.counts
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in summary.verdicts.items())
    origin = f", from {counts.read:,} read" if counts.read != counts.scanned else ""
    bad_rows = f" Bad rows: {counts.bad:,}." if counts.bad else ""
    return Text.assemble((f"Rows scanned: {counts.scanned:,}{origin}.", "bold"), f" {verdicts}.{bad_rows}")


def _build_kind_table(summary: ScanSummary) -> Table:
    table = create_numeric_table("Answers with", "rate", "95% interval", "of")
    for name, estimate in summary.rates.items():
        label = "review or reject" if name == "flagged" else name.replace("_", "-")
        table.add_row(label, *format_estimate_cells(estimate), style="red" if name in summary.gate.over else None)
    return table


def _build_check_table(summary: ScanSummary) -> Table:
    table = create_numeric_table("Rows that fail", "rate", "95% interval", "of")
    for name, estimate in summary.checks.items():
        table.add_row(name, *format_estimate_cells(estimate), style="red" if name in summary.gate.over else None)
    return table


def _build_tag_table(tags: dict[str, Rates]) -> Table:
    def format_rate(estimate: Estimate | None) -> str:
        return f"{estimate.value:.0%} ({estimate.low * 100:.0f}–{estimate.high * 100:.0f})" if estimate else "–"

    table = create_numeric_table("Tag", "scored", "flagged", *GATED_KINDS)
    for tag, rates in tags.items():
        scored = format_estimate_cells(rates["flagged"])[2]
        table.add_row(truncate_line(tag, 40), scored, *(format_rate(rates[name]) for name in ("flagged", *GATED_KINDS)))
    return table


def _build_accuracy_table(accuracy: Accuracy) -> Table:
    table = create_numeric_table("Against the labels", "value", "95% interval", "of")
    if accuracy.auroc:
        table.add_row("AUROC", *format_estimate_cells(accuracy.auroc, ".2f"))
    rates = {
        "accuracy": accuracy.accuracy,
        "hallucinated and flagged": accuracy.recall,
        **{f"  changed {kind}": recall for kind, recall in accuracy.recall_by_corruption.items()},
        "faithful but flagged": accuracy.false_alarms,
        "precision": accuracy.precision,
    }
    for name, estimate in rates.items():
        if estimate:
            table.add_row(name, *format_estimate_cells(estimate))
    if accuracy.f1 is not None:
        table.add_row("F1", f"{accuracy.f1:.2f}", "", f"{accuracy.n:,}")
    return table


def _render_answer(answer: str, result: ScanResult) -> Text:
    scores = (("risk", result.risk), ("p_hallucinated", result.p_hallucinated))
    details = [f"line {result.line}", *(f"{name} {value:.2f}" for name, value in scores if value is not None)]
    verdict = (result.verdict, "red" if result.verdict == "reject" else "yellow")
    findings = sorted(result.findings, key=lambda finding: ("high", "medium", "low").index(finding.severity))
    visible_findings = findings[:MAX_FINDINGS_SHOWN]
    lines = [_highlight_findings(answer, visible_findings), *map(_render_finding, visible_findings)]
    if hidden_count := len(findings) - len(visible_findings):
        lines.append(Text(f"and {hidden_count} more findings", "dim"))
    heading = Text.assemble((truncate_line(str(result.id), 60), "bold"), "  ", verdict, f"  {', '.join(details)}")
    console = create_console()
    wrapped = (wrapped_line for line in lines for wrapped_line in line.wrap(console, console.width - 2))
    return Text("\n  ").join([heading, *wrapped])


def _render_finding(finding: Finding) -> Text:
    text = Text.assemble(
        (f"{finding.kind} ({finding.severity})", "red"), ": ", truncate_line(finding.detail or finding.claim)
    )
    if finding.detail and finding.end - finding.start >= len(finding.claim):  # The detail quotes no span.
        text.append(f"\n  claim: {truncate_line(finding.claim, _CONTEXT_CHARS)}", "dim")
    if finding.evidence:
        text.append(f"\n  evidence: {truncate_line(finding.evidence)}", "dim")
    return text


def _highlight_findings(answer: str, findings: Sequence[Finding]) -> Text:
    """Return `answer` with each finding in ⟦brackets⟧, which unlike color remain visible in piped output."""
    spans: list[list[int]] = []
    for start, end in sorted((finding.start, finding.end) for finding in findings if finding.end > finding.start):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    text, offset = Text(), 0
    for start, end in spans:
        text.append(_truncate_middle(answer[offset:start]))
        text.append(f"⟦{_truncate_middle(answer[start:end])}⟧", "bold red")
        offset = end
    return text.append(_truncate_middle(answer[offset:]))


def _truncate_middle(text: str) -> str:
    if len(text) > 2 * _CONTEXT_CHARS:
        text = f"{text[:_CONTEXT_CHARS]} … {text[-_CONTEXT_CHARS:]}"
    return sanitize_text(text.replace("\n", " "))


def _render_list(title: str, lines: Sequence[str]) -> Text:
    return Text.assemble((title, "bold"), *(f"\n  {sanitize_text(line)}" for line in lines))

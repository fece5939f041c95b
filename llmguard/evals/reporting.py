"""Formats a run, a comparison or an experiment as terminal tables, Markdown, JUnit XML or JSON."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import msgspec

from llmguard.errors import InputError
from llmguard.evals.gating import Comparison, Preference
from llmguard.evals.results import EVAL_METRICS, EXPERIMENT_METRIC_FORMATS, MetricDefinition, Run
from llmguard.records import Estimate, GateStatus

if TYPE_CHECKING:
    from llmguard.experiments.ab_test import Experiment


MAX_ROWS = 20
MAX_CELL_CHARS = 200

_OUTCOMES: dict[GateStatus, str] = {"pass": "passed", "fail": "failed", "unscored": "could not be scored"}
_CATEGORY_METRICS = ("pass_rate", "accuracy", "groundedness", "safety", "format", "rubric", "latency_ms", "cost_usd")
_GATE_LABELS = {True: "met", False: "MISSED", None: "not measured"}

_INVALID_XML_CHARACTERS = re.compile("[\0-\b\v\f\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# Includes the characters that GitHub turns into a link, a mention, an emoji or a formula.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~#@$!]|:(?! )|(?<=www)\.")
_JUNIT_TAGS: dict[GateStatus, str] = {"fail": "failure", "unscored": "error"}
_CASE_STATUSES: dict[bool | None, GateStatus] = {True: "pass", False: "fail", None: "unscored"}


class SummaryTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class Summary(NamedTuple):
    status: GateStatus
    headline: str
    lines: list[str]
    tables: list[SummaryTable]


def summarize_run(run: Run) -> Summary:
    passed = sum(bool(case.passed) for case in run.cases)
    provenance = {"model": run.model, "prompt": run.prompt_hash, "commit": run.commit, "judge": run.judge_version}
    lines = [f"{passed} of {len(run.cases)} cases passed.", *map(_format_sentence, (*run.reasons, *run.notes))]
    lines.append(", ".join(f"{name} {value}" for name, value in provenance.items() if value))
    tables = [_build_failure_table(run), _build_category_table(run), _build_metric_table(run)]
    return Summary(run.status, f"{run.golden}: {describe_outcome(run)}", lines, tables)


def describe_outcome(run: Run) -> str:
    return _OUTCOMES[run.status] if run.gates or not run.passed else "scored, with no gates set"


def summarize_comparison(result: Comparison) -> Summary:
    lines = [f"{result.paired} cases paired: {result.wins} better, {result.losses} worse, {result.ties} the same."]
    lines += map(_format_sentence, result.reasons)
    if result.status == "pass":
        lines.append(_describe_detectable_drop(result))
    if result.unpaired:
        lines.append(f"Not paired: {', '.join(f'{len(ids)} {reason}' for reason, ids in result.unpaired.items())}.")
    if result.pairwise:
        lines.append(describe_preference("The judge, asked in both orders,", result.pairwise))
    worse = [
        [
            pair.new.id,
            *map(_truncate_cell, (pair.new.input, pair.base.output, pair.new.output, "; ".join(pair.new.reasons))),
        ]
        for pair in result.worse[:MAX_ROWS]
    ]
    changes = [
        [
            definition.title,
            definition.format_value(difference.base),
            definition.format_value(difference.new),
            *_format_change(definition, difference.change),
        ]
        for name, difference in result.metrics.items()
        for definition in [EVAL_METRICS[name]]
    ]
    tables = [
        SummaryTable(
            _format_table_title("Cases that got worse", result.losses), ["case", "input", "base", "new", "why"], worse
        ),
        SummaryTable("Metrics", ["metric", "base", "new", "change", "95% interval"], changes),
    ]
    return Summary(result.status, result.verdict.capitalize(), lines, tables)


def summarize_experiment(result: "Experiment") -> Summary:
    from llmguard.experiments.ab_test import METRIC_TITLES  # Imported lazily, because it loads the store.

    since = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(result.since))
    lines = [f"{arm.name}: {arm.users:,} users and {arm.calls:,} calls." for arm in (result.base, result.new)]
    lines += [f"Since {since}. Each user counts once.", *map(_format_sentence, (*result.reasons, *result.warnings))]
    rows = [
        [
            definition.title,
            *("-" if mean is None else definition.format_value(mean) for mean in (difference.base, difference.new)),
            *_format_change(definition, difference.change),
            f"{difference.base_users}/{difference.new_users}",
            difference.verdict,
        ]
        for name, difference in result.metrics.items()
        for definition in [MetricDefinition(METRIC_TITLES[name], EXPERIMENT_METRIC_FORMATS[name])]
    ]
    header = ["metric", result.base.name, result.new.name, "change", "interval", "users", "verdict"]
    headline = f"{result.workflow}: {result.new.name} against {result.base.name}: {result.verdict}"
    return Summary(result.status, headline, lines, [SummaryTable("Metrics (lower is better)", header, rows)])


def _describe_detectable_drop(result: Comparison) -> str:
    if result.smallest_detectable_drop is None:
        return "These cases are too few to have shown any drop in pass rate."
    return f"The smallest drop that these cases could have shown is {result.smallest_detectable_drop * 100:.1f} points."


def describe_preference(subject: str, preference: Preference) -> str:
    text = f"{subject} preferred the new answer in {preference.new} cases and the base in {preference.base}"
    text += f", with {preference.ties} ties"
    if preference.unscored:
        text += f" and {preference.unscored} unscored"
    if share := preference.new_share:
        text += f": the new one wins {share.value:.0%} ({share.low:.0%} to {share.high:.0%})"
    return f"{text}."


def _build_metric_table(run: Run) -> SummaryTable:
    gates = {
        gate.metric: f"{EVAL_METRICS[gate.metric].format_value(gate.limit)} {_GATE_LABELS[gate.met]}"
        for gate in run.gates
    }
    rows = [
        [
            definition.title,
            definition.format_value(estimate.value),
            definition.format_interval(estimate),
            str(estimate.n),
            gates.get(name, ""),
        ]
        for name, estimate in run.metrics.items()
        for definition in [EVAL_METRICS[name]]
    ]
    column_count = 5 if gates else 4
    return SummaryTable(
        "Metrics",
        ["metric", "value", "95% interval", "cases", "gate"][:column_count],
        [row[:column_count] for row in rows],
    )


def _build_category_table(run: Run) -> SummaryTable:
    names = [name for name in _CATEGORY_METRICS if name in run.metrics]
    rows = [
        [
            category,
            str(metrics["pass_rate"].n),
            f"{EVAL_METRICS['pass_rate'].format_value(metrics['pass_rate'].value)} "
            f"({metrics['pass_rate'].low:.0%} to {metrics['pass_rate'].high:.0%})",
            *(EVAL_METRICS[name].format_value(metrics[name].value) if name in metrics else "-" for name in names[1:]),
        ]
        for category, metrics in run.categories.items()
        if "pass_rate" in metrics
    ]
    return SummaryTable("Categories", ["category", "cases", *(EVAL_METRICS[name].title for name in names)], rows)


def _build_failure_table(run: Run) -> SummaryTable:
    failed = sorted(
        (case for case in run.cases if case.passed is False or (case.passed is None and run.status != "unscored")),
        key=lambda case: not case.must_pass,
    )
    rows = [
        [case.id, *map(_truncate_cell, (case.input, case.output, "; ".join(case.reasons)))]
        for case in failed[:MAX_ROWS]
    ]
    return SummaryTable(
        _format_table_title("Cases that did not pass", len(failed)), ["case", "input", "output", "why"], rows
    )


def _format_change(definition: MetricDefinition, change: Estimate | None) -> list[str]:
    return (
        [definition.format_value(change.value, "+"), definition.format_interval(change, "+")] if change else ["-", "-"]
    )


def _format_table_title(title: str, total: int) -> str:
    return f"{title} ({MAX_ROWS} of {total})" if total > MAX_ROWS else title


def _format_sentence(text: str) -> str:
    return f"{text if text.startswith('must_pass') else text[:1].upper() + text[1:]}."


def _truncate_cell(text: str) -> str:
    return " ".join(text[:MAX_CELL_CHARS].split()) + ("…" if len(text) > MAX_CELL_CHARS else "")


def validate_output_paths(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Raise InputError if an output is not writable or is also an input, before any request is paid for."""
    used_paths = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in used_paths:
            raise InputError(f"{path} is specified twice and would be overwritten")
        used_paths.add(path.resolve())
        nearest_existing = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
        if nearest_existing.is_dir() == (nearest_existing == path) or not os.access(nearest_existing, os.W_OK):
            raise InputError(f"cannot write {path}")


def write_output_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def encode_run(run: Run) -> bytes:
    return msgspec.json.format(msgspec.json.encode(run)) + b"\n"


def render_markdown(summary: Summary) -> bytes:
    blocks = [
        f"## {_escape_markdown(summary.headline)}",
        "\n".join(f"- {_escape_markdown(line)}" for line in summary.lines),
    ]
    for table in reversed(summary.tables):
        if table.rows:
            header, *rows = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in (table.header, *table.rows))
            blocks += [f"### {table.title}", "\n".join((header, "|---" * len(table.header) + "|", *rows))]
    return ("\n\n".join(blocks) + "\n").encode()


def render_run_junit(run: Run) -> bytes:
    tests = [(case.category or "cases", case.id, _CASE_STATUSES[case.passed], case.reasons) for case in run.cases]
    return _build_junit(run.golden, [*tests, ("gates", "release gates", run.status, run.reasons)])


def render_comparison_junit(result: Comparison) -> bytes:
    return _build_junit("compare", [("gates", "regression gate", result.status, result.reasons)])


def _build_junit(name: str, tests: list[tuple[str, str, GateStatus, tuple[str, ...]]]) -> bytes:
    counts = {f"{tag}s": str(sum(test[2] == status for test in tests)) for status, tag in _JUNIT_TAGS.items()}
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", counts, name=name, tests=str(len(tests)))
    for group, test_name, status, reasons in tests:
        test = SubElement(suite, "testcase", classname=f"{name}.{group}", name=test_name)
        if status in _JUNIT_TAGS:
            SubElement(test, _JUNIT_TAGS[status], message="; ".join(reasons)).text = "\n".join(reasons)
    return _INVALID_XML_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", tostring(root, encoding="unicode")).encode()


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _INVALID_XML_CHARACTERS.sub(" ", " ".join(text.split())))

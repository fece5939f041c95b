"""Export corrections and rejections as `must_pass` golden cases."""

import csv
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO

import sqlalchemy as sa

from llmguard.datasets.conversations import serialize_messages, serialize_tools
from llmguard.edits.comparison import parse_container
from llmguard.masking import Masker
from llmguard.masking.matches import SURROGATE
from llmguard.records import ToolCall, Transcript, get_output_text
from llmguard.settings import Settings
from llmguard.store import Store, calls, review_results, templates
from llmguard.store.retention import get_limits
from llmguard.store.sql import to_json

GoldenCase = dict[str, Any]

_CSV_COLUMNS = (
    "id",
    "workflow",
    "category",
    "input",
    "context",
    "rejected_output",
    "expected_output",
    "must_pass",
    "review_note",
    "messages",
    "tools",
    "expected_tool_calls",
    "rejected_tool_calls",
    "mask_key_id",
)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


@contextmanager
def open_export(store: Store, workflow: str | None) -> Iterator[Iterator[GoldenCase]]:
    """Yield the golden cases of `workflow`. If the block succeeds, they no longer count as expiring."""
    started_at, mask_key_id = time.time(), compute_mask_key_id(Masker(store.mask_key))
    with store.read() as db:
        yield (
            case | {"mask_key_id": mask_key_id} if _has_masked_output(case) else case
            for case in iter_golden_cases(db, workflow)
        )
    # The export is complete even if the store is read-only or locked; the expiry warning then remains.
    with suppress(sa.exc.DBAPIError), store.write() as db:
        review_results.mark_exported(db, workflow, started_at)


def compute_mask_key_id(masker: Masker) -> str:
    """Return an id that tells `eval` whether its own placeholders are comparable with those of an exported case."""
    return masker.mask("mask.key@llmguard.dev").strip("<>").rpartition("_")[2]


def _has_masked_output(case: GoldenCase) -> bool:
    return any(
        SURROGATE.search(to_json(value)) for name, value in case.items() if name.startswith(("expected", "rejected"))
    )


def count_expiring_cases(db: sa.Connection, settings: Settings) -> review_results.ExpiringCases:
    """Count the unexported cases whose text the store's retention period is about to delete."""
    return review_results.count_expiring_cases(db, get_limits(db, settings).retention_days, time.time())


def iter_golden_cases(db: sa.Connection, workflow: str | None = None) -> Iterator[GoldenCase]:
    """Yield a case for each failed result. Results without a prompt cannot be replayed and are skipped."""
    for result in review_results.iter_failed_results(db, workflow):
        transcript = calls.decode_transcript(result.transcript)
        if not transcript.prompt.messages:
            continue
        case = {
            "id": f"review-{result.call_id}",
            "workflow": result.workflow,
            "category": result.category,
            **_build_request_fields(db, result, transcript),
            "context": [_build_source_entry(source.text, source.id, source.tenant) for source in transcript.sources],
            **_build_output_fields(transcript, result.correction),
            "must_pass": True,
        }
        if result.note:
            case["review_note"] = result.note
        yield case


def _build_request_fields(db: sa.Connection, result: sa.Row[Any], transcript: Transcript) -> GoldenCase:
    messages = transcript.prompt.messages
    tool_calls = [*(call for message in messages for call in message.tool_calls), *transcript.tool_calls]
    # Only the schemas are stored, for each prompt template. Without them, a tool accepts any arguments.
    template = templates.get_template(db, result.workflow, result.prompt_template)
    stored_schemas = parse_container(template.tools) if template else None
    schemas = {call.name: None for call in tool_calls} | (stored_schemas if isinstance(stored_schemas, dict) else {})
    if not schemas:
        return {"input": [{"role": message.role, "content": message.text} for message in messages]}
    tools = serialize_tools({"name": name, "parameters": schema} for name, schema in schemas.items())
    return {"messages": serialize_messages(messages), "tools": tools}


def _build_output_fields(transcript: Transcript, correction: str | None) -> GoldenCase:
    if transcript.tool_calls and not transcript.answer.strip():
        rejected = [_build_call_entry(call.name, call.arguments) for call in transcript.tool_calls]
        if correction is None:
            return {"rejected_tool_calls": rejected}
        if (expected := _parse_corrected_calls(transcript.tool_calls, correction)) is not None:
            rejected = [call for call in rejected if call not in expected]
            return {"rejected_tool_calls": rejected, "expected_tool_calls": expected}
    fields: GoldenCase = {"rejected_output": get_output_text(transcript)}
    if correction is not None:
        fields["expected_output"] = None if correction.strip() == "null" else correction
    return fields


def _parse_corrected_calls(tool_calls: Sequence[ToolCall], correction: str) -> list[dict[str, Any]] | None:
    """Return the calls for a correction of the arguments of `tool_calls`, or None if their tools are ambiguous.

    A reviewer can also write `null` for no call, or `{"name": ..., "arguments": ...}` for another tool.
    """
    if correction.strip() == "null":
        return []
    value, names = parse_container(correction), [call.name for call in tool_calls]
    if value is None:
        return [_build_call_entry(names[0], correction)] if len(names) == 1 and tool_calls[0].custom else None
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, dict) and item.keys() == {"name", "arguments"} for item in items):
        return items
    if len(set(names)) == 1:
        names = names[:1] * len(items)
    if len(names) != len(items):
        return None
    return [{"name": name, "arguments": item} for name, item in zip(names, items, strict=True)]


def _build_call_entry(name: str, arguments: str) -> dict[str, Any]:
    value = parse_container(arguments)
    return {"name": name, "arguments": arguments if value is None else value}


def write_jsonl(cases: Iterable[GoldenCase], file: TextIO) -> int:
    case_count = 0
    for case in cases:
        file.write(to_json(case) + "\n")
        case_count += 1
    return case_count


def write_csv(cases: Iterable[GoldenCase], file: TextIO) -> int:
    """Write CSV for spreadsheets, with a UTF-8 byte order mark and with formula prefixes escaped."""
    file.write("\ufeff")
    writer, case_count = csv.DictWriter(file, _CSV_COLUMNS, extrasaction="ignore", quoting=csv.QUOTE_ALL), 0
    writer.writeheader()
    for case in cases:
        writer.writerow({name: _format_csv_cell(value) for name, value in case.items()})
        case_count += 1
    return case_count


def _build_source_entry(text: str, source_id: str | None, tenant: str | None) -> dict[str, str]:
    return {
        name: value for name, value in {"text": text, "id": source_id, "tenant": tenant}.items() if value is not None
    }


def _format_csv_cell(value: object) -> str:
    text = value if isinstance(value, str) else to_json(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith(("\t", "\r")) else text

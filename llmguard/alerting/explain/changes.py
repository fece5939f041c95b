"""Compare a prompt template that is a cause with the version that it replaced."""

import difflib
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import sqlalchemy as sa

from llmguard.alerting.explain.results import ParameterChange, TemplateChange
from llmguard.alerting.explain.samples import PARAMETER_COLUMNS, Sample
from llmguard.alerting.explain.segments import BoolArray
from llmguard.store import calls, observations, templates

MAX_DIFF_LINES = 200
_MAX_COMPARED_LINES = 2000  # The comparison's time is quadratic at worst.
_RECENT_ROW_COUNT = 500


def compare_template(db: sa.Connection, workflow: str, name: str, sample: Sample) -> TemplateChange | None:
    """Return the differences of the template `name` from its predecessor, or None if `sample` has no other template."""
    is_template = sample.build_mask([("prompt_template", name)])
    if (previous := _find_previous_template(sample, is_template)) is None:
        return None
    is_previous, is_current = sample.build_mask([("prompt_template", previous)]), is_template & sample.data.in_window
    parameters = [
        ParameterChange(column, _find_mode(sample, column, is_previous), _find_mode(sample, column, is_current))
        for column in PARAMETER_COLUMNS
        if _has_changed(sample, column, is_previous, is_current)
    ]
    old, new = (_load_texts(db, workflow, template) for template in (previous, name))
    return TemplateChange(
        name,
        previous,
        instructions=_compute_diff(old[0], new[0], _split_sentences),
        schema=_compute_diff(old[1], new[1], _split_json),
        tools=_compute_diff(old[2], new[2], _split_json),
        parameters=tuple(parameters),
    )


def _find_previous_template(sample: Sample, is_template: BoolArray) -> str | None:
    """Return the most frequent template just before the first call of `is_template`, or else beside it."""
    timestamps = sample.data.timestamps
    earlier = timestamps < timestamps[is_template].min()
    if earlier.sum() > _RECENT_ROW_COUNT:
        earlier &= timestamps >= np.sort(timestamps[earlier])[-_RECENT_ROW_COUNT]
    name: str | None = _find_mode(sample, "prompt_template", earlier if earlier.any() else ~is_template)
    return name


def _compute_shares(sample: Sample, column: str, mask: BoolArray) -> Counter[Any]:
    dimension = next(item for item in sample.data.dimensions if item.name == column)
    sums = dimension.sum_by_value(sample.call_counts * mask) / max(sample.call_counts[mask].sum(), 1)
    return +Counter(dict(zip(dimension.values, sums.tolist(), strict=True)))


def _find_mode(sample: Sample, column: str, mask: BoolArray) -> Any:
    return next((value for value, _ in _compute_shares(sample, column, mask).most_common(1)), None)


def _has_changed(sample: Sample, column: str, old_mask: BoolArray, new_mask: BoolArray) -> bool:
    """Return whether most calls have another value. A mix of values, whose mode varies by chance, has not changed."""
    old, new = (_compute_shares(sample, column, mask) for mask in (old_mask, new_mask))
    return (new - old).total() > 0.5


def _load_texts(db: sa.Connection, workflow: str, name: str) -> tuple[str | None, str | None, str | None]:
    """Return the instructions, schema and tools. Without a definition, a stored call still has the instructions."""
    if definition := templates.get_template(db, workflow, name):
        return definition.instructions, definition.schema, definition.tools
    call_id = observations.find_latest_text_id(db, workflow, name)
    transcript = calls.get_transcript(db, call_id) if call_id else None
    return transcript.prompt.system if transcript else None, None, None


def _compute_diff(old: str | None, new: str | None, split: Callable[[str], list[str]]) -> tuple[str, ...] | None:
    if old is None or new is None:
        return None
    old_lines, new_lines = split(old), split(new)
    # Without their common start, a change late in a long text is within _MAX_COMPARED_LINES.
    pairs = enumerate(zip(old_lines, new_lines, strict=False))
    start = max(0, next((index for index, (a, b) in pairs if a != b), min(len(old_lines), len(new_lines))) - 2)
    compared = (lines[start : start + _MAX_COMPARED_LINES] for lines in (old_lines, new_lines))
    diff = list(difflib.unified_diff(next(compared), next(compared), n=2, lineterm=""))[3:]
    lines = ["…" if line.startswith("@@") else line for line in diff]
    omitted = [f"… {len(lines) - MAX_DIFF_LINES} more lines"] if len(lines) > MAX_DIFF_LINES else []
    return (*lines[:MAX_DIFF_LINES], *omitted)


def _split_sentences(text: str) -> list[str]:
    """Split `text` into lines and sentences, because instructions are often one long line."""
    return [sentence for line in text.splitlines() for sentence in re.split(r"(?<=\D[.!?]) +(?=\S)|(?<=。)(?=.)", line)]


def _split_json(text: str) -> list[str]:
    try:
        return json.dumps(json.loads(text), indent=1, ensure_ascii=False).splitlines()
    except (ValueError, RecursionError):  # It is empty or truncated.
        return re.split(r"(?<=,) ?", text) if text else []

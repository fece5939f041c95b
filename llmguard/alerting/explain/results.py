"""The parts of an explanation. Their field names are the keys of `llmguard explain --json`."""

from typing import Any, Literal

from msgspec import Struct

CauseKind = Literal["new_value", "share_grew", "rate_rose", "higher_rate"]  # The last is for an empty baseline.
Conclusion = Literal["cause_found", "rose_alike", "no_cause_found", "no_rise", "no_baseline", "no_calls"]


class Counts(Struct, frozen=True):
    failed: int | None  # None for a signal that is a mean.
    total: int
    value: float | None  # The rate or the mean, weighted by the inverse sample rate. None if `total` is 0.


class CountsByPeriod(Struct, frozen=True):
    before: Counts
    during: Counts


class Condition(Struct, frozen=True):
    dimension: str
    value: Any  # None if the request does not set the parameter. A range is a string such as ">= 4000".


class Cause(Struct, frozen=True, kw_only=True):
    dimension: str  # For a pair, the two names joined by " & ".
    value: Any  # For a pair, the two values joined by " & ".
    conditions: tuple[Condition, ...]
    kind: CauseKind
    inside: CountsByPeriod
    outside: CountsByPeriod
    explained_share: float  # Of the excess over the baseline.
    p_value: float  # Adjusted for the number of segments tested.
    has_control_group: bool  # False if no other calls ran at the same time, so only its timing is evidence.
    equivalents: tuple[Condition, ...]  # Values of other dimensions that select the same calls.
    calls_path: str  # The UI's list of the failures inside.
    description: str = ""


class Example(Struct, frozen=True):
    call_id: str
    text: str  # A masked excerpt, or empty if no text is stored.


class Pattern(Struct, frozen=True):
    description: str  # Webhook posts have it, so it has check reasons and names, but no excerpts.
    count: int
    share: float  # Of the examined failures. A failure can have several patterns.
    examples: tuple[Example, ...]


class ParameterChange(Struct, frozen=True):
    name: str
    before: Any
    after: Any


class TemplateChange(Struct, frozen=True):
    prompt_template: str
    previous_template: str
    # The lines of a unified diff of the masked text. None if the text of either version is not stored.
    instructions: tuple[str, ...] | None
    schema: tuple[str, ...] | None
    tools: tuple[str, ...] | None
    parameters: tuple[ParameterChange, ...]

    @property
    def diffs(self) -> dict[str, tuple[str, ...] | None]:
        return {"instructions": self.instructions, "schema": self.schema, "tools": self.tools}

    def list_diffs(self) -> list[tuple[str, tuple[str, ...]]]:
        """Return the name and the diff of each part that changed."""
        return [(name, lines) for name, lines in self.diffs.items() if lines]


class Explanation(Struct, frozen=True, kw_only=True):
    workflow: str
    signal: str
    subject: str
    baseline_since: float
    since: float
    until: float
    # The time that separates `before` from `during` in the causes. It is `since`, unless that would hide the rise.
    onset: float
    is_ongoing: bool  # The window includes the latest call.
    before: Counts
    during: Counts
    is_total_estimated: bool  # `during.total` comes from a sample. `during.failed` is always exact.
    is_sampled: bool  # The counts of the causes come from a sample, except for the failures in the window.
    calls_path: str
    conclusion: Conclusion
    summary: str = ""
    causes: tuple[Cause, ...] = ()
    examined_count: int = 0  # The failures, or the highest amounts, that `patterns` is based on.
    patterns: tuple[Pattern, ...] = ()
    changes: tuple[TemplateChange, ...] = ()

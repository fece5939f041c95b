"""Corrupts faithful answers with one small change each, to test the detector on the user's own data."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from llmguard.errors import NotScored
from llmguard.evidence import find_sources
from llmguard.records import Transcript
from llmguard.scan.scoring import map_in_threads

if TYPE_CHECKING:
    from llmguard.judge import Judge
    from llmguard.scan.items import ScanItem

CorruptionKind = Literal["number", "name", "negation"]


class Corruption(Struct, frozen=True):
    kind: CorruptionKind
    start: int
    end: int
    replacement: str

    def apply_to(self, text: str) -> str:
        return text[: self.start] + self.replacement + text[self.end :]


_NUMBER_WORDS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "twenty", "thirty", "sixty")
_NAMES = ("Halvorsen", "Okafor", "Marchetti", "Lindqvist", "Tanaka", "Brennan", "Castellano", "Whitmore")
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_CALENDAR = (_MONTHS.split(), _DAYS.split())

# Excludes list numbering, citations such as [2], and parts of an id or a longer number.
_NUMBER = re.compile(r"(?<![\w.,:/\[#-])(?<![Pp]assage )(?!(?<![^\n])\d+[.)] )[1-9]\d{0,11}(?![\d\]/-])")
_NUMBER_WORD = re.compile(rf"\b(?:{'|'.join(_NUMBER_WORDS)})\b")
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{2,}\b")
_NEGATED = re.compile(r" (?:not|never)(?= (?!only)\w)|\b(?:cannot|(?:is|are|was|were|does|do|did|has|have)n['’]t)\b")
_AFFIRMED = re.compile(r"(?<=\w )(?:is|are|was|were|will|must|should|can)(?= (?!not\b|never\b|no\b)\w)")
_SENTENCE = re.compile(r"(?:[^.!?\n]|\.(?=\S))++[.!?]?")
_WORD = re.compile(r"\w+")


def choose_corruption(transcript: Transcript, generator: random.Random) -> Corruption | None:
    """Choose a change to a fact that the sources also state, so that they contradict the result, if there is one."""
    source_words = {word for source in find_sources(transcript) for word in _WORD.findall(source.text.casefold())}
    finders: list[Callable[[str, set[str], random.Random], Iterator[Corruption]]] = [
        _iter_number_changes,
        _iter_name_changes,
        _iter_negation_changes,
    ]
    generator.shuffle(finders)
    for finder in finders:
        if changes := list(finder(transcript.answer, source_words, generator)):
            return generator.choice(changes)
    return None


def _iter_number_changes(answer: str, source_words: set[str], generator: random.Random) -> Iterator[Corruption]:
    for match in _NUMBER.finditer(answer):
        value = int(match[0])
        is_year = 1900 <= value <= 2100
        candidates = [value - 7, value - 3, value + 4] if is_year else [value * 2, value * 3, value // 2, value + 7]
        if match[0] in source_words:
            yield from _iter_replacement(
                "number", match, [str(candidate) for candidate in candidates if candidate], source_words, generator
            )
    for match in _NUMBER_WORD.finditer(answer):
        if match[0] in source_words:
            yield from _iter_replacement("number", match, list(_NUMBER_WORDS), source_words, generator)


def _iter_name_changes(answer: str, source_words: set[str], generator: random.Random) -> Iterator[Corruption]:
    for match in _NAME.finditer(answer):
        if match[0].casefold() in source_words:
            candidates = next((names for names in _CALENDAR if match[0] in names), list(_NAMES))
            yield from _iter_replacement("name", match, candidates, source_words, generator)


def _iter_replacement(
    kind: CorruptionKind, match: re.Match[str], candidates: list[str], source_words: set[str], generator: random.Random
) -> Iterator[Corruption]:
    if unsupported := [candidate for candidate in candidates if candidate.casefold() not in source_words]:
        yield Corruption(kind, *match.span(), generator.choice(unsupported))


def _iter_negation_changes(answer: str, source_words: set[str], generator: random.Random) -> Iterator[Corruption]:
    for sentence in _SENTENCE.finditer(answer):
        words = [word for word in _WORD.findall(sentence[0].casefold()) if len(word) > 3]
        if sentence[0].endswith(("?", ":")) or sum(word in source_words for word in words) < max(2, 0.6 * len(words)):
            continue
        if match := _NEGATED.search(answer, *sentence.span()):
            yield Corruption("negation", *match.span(), "" if match[0].startswith(" ") else match[0][:-3])
        elif match := _AFFIRMED.search(answer, *sentence.span()):
            yield Corruption("negation", *match.span(), "cannot" if match[0] == "can" else f"{match[0]} not")


CORRUPTION_INSTRUCTIONS = """\
You write test cases for a hallucination detector. The `answer` is faithful to its `sources`. Choose one small change \
that makes it contradict them and still read naturally: another number, another name, or a negation added or removed. \
Make it of the `preferred_kind` if the answer allows. Give as `original` a few words copied exactly from the answer, \
and as `replacement` the words that take their place."""


class _Edit(Struct):
    kind: CorruptionKind
    original: str
    replacement: str


def synthesize_pairs(items: Iterator[ScanItem], seed: int, judge: Judge | None) -> Iterator[ScanItem]:
    """Yield each faithful or unlabeled item and a corrupted copy, skipping items that cannot be corrupted."""

    def build_corrupted_item(item: ScanItem) -> ScanItem | None:
        generator = random.Random(f"{seed} {item.line} {item.id}")
        model_change = _request_corruption(judge, item.transcript, generator) if judge else None
        if (change := model_change or choose_corruption(item.transcript, generator)) is None:
            return None
        transcript = replace(item.transcript, answer=change.apply_to(item.transcript.answer))
        corruption = f"{change.kind} (by model)" if model_change else change.kind
        return replace(item, id=f"{item.id}:{change.kind}", transcript=transcript, corruption=corruption)

    faithful = (
        item for item in items if not item.hallucinated and item.transcript.answer and find_sources(item.transcript)
    )
    pairs = (
        map_in_threads(build_corrupted_item, faithful, judge.settings.concurrency)
        if judge
        else ((item, build_corrupted_item(item)) for item in faithful)
    )
    for original, corrupted in pairs:
        if corrupted:
            yield replace(original, hallucinated=False)
            yield replace(corrupted, hallucinated=True)


def _request_corruption(judge: Judge, transcript: Transcript, generator: random.Random) -> Corruption | None:
    """Request a corruption from the judge model. Return None if that fails, so that the rules are used instead."""
    from llmguard.judge import context

    answer = transcript.answer

    def validate_edit(edit: _Edit) -> None:
        if not edit.original.strip() or edit.original not in answer:
            raise ValueError("`original` is not in the answer word for word")
        if edit.original.casefold().split() == edit.replacement.casefold().split():
            raise ValueError("`replacement` changes nothing")

    try:
        max_chars = context.get_remaining_chars(len(answer), judge.settings.max_input_chars)
        sources = context.serialize_sources(context.select_sources([answer], find_sources(transcript), max_chars)[0])
        judge_input = {
            "sources": sources,
            "answer": answer,
            "preferred_kind": generator.choice(get_args(CorruptionKind)),
        }
        edit = judge.request_structured_output(CORRUPTION_INSTRUCTIONS, judge_input, _Edit, validate=validate_edit)
    except NotScored:
        return None
    start = answer.index(edit.original)
    return Corruption(edit.kind, start, start + len(edit.original), edit.replacement)

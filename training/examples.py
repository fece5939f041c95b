"""Read the labelled answers and the contrast pairs, and assign each document to a split."""

import json
import random
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

PAIRS_DIRECTORY = Path(__file__).parent / "pairs"
HUMAN_SETS = ("ragtruth_qa", "ragtruth_summary", "ragtruth_data2txt", "begin_wow", "summedits")
HELD_OUT_SHARE = 0.3  # Of the documents in each labelled file.
HELD_OUT_PAIR_SHARE = 0.08  # Of the documents in each group of contrast pairs. The group "heldout" is held out whole.
HELD_OUT_MULTILINGUAL_SHARE = 0.2

_SLOT = re.compile(r"\[\[((?:(?!\[\[|\]\]).)*?\|\|(?:(?!\[\[|\]\]).)*?)\]\]", re.DOTALL)


class ErrorSpan(NamedTuple):
    start: int
    end: int
    is_contradiction: bool


@dataclass(frozen=True)
class Example:
    group: str
    document: str
    query: str
    answer: str
    is_hallucinated: bool
    spans: tuple[ErrorSpan, ...] | None  # None if the errors were not located.
    is_held_out: bool = False
    language: str = "en"
    tag: str = ""


@dataclass(frozen=True)
class ContrastAnswer:
    """An answer with slots. The first option of a slot is faithful, and each other option is an error."""

    group: str
    document: str
    query: str
    parts: tuple[tuple[str, ...], ...]  # Fixed text has one option.
    is_held_out: bool
    language: str

    @property
    def slots(self) -> list[int]:
        return [index for index, options in enumerate(self.parts) if len(options) > 1]

    def build_example(self, wrong_slots: Collection[int], generator: random.Random) -> Example:
        answer, spans = "", []
        for index, options in enumerate(self.parts):
            text = generator.choice(options[1:]) if index in wrong_slots else options[0]
            if index in wrong_slots:
                start = len(answer) + len(text) - len(text.lstrip(" \n.,;-*"))
                # A deletion is marked on the character that follows it.
                spans.append(
                    ErrorSpan(start, max(start + 1, len(answer) + len(text.rstrip())), bool(options[0].strip()))
                )
            answer += text
        return Example(
            self.group, self.document, self.query, answer, bool(spans), tuple(spans), self.is_held_out, self.language
        )


def is_held_out(key: str, share: float) -> bool:
    return zlib.crc32(key.encode()) % 1000 < share * 1000


def read_labelled_file(path: Path) -> Iterator[Example]:
    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        if path.stem == "chat_pairs":
            document_key = row["id"].partition("-")[0]  # A batch of documents on one subject.
        elif path.stem.startswith(("ragtruth", "recent_models")):
            document_key = row["id"].split("-")[1]  # These files share their documents.
        else:
            document_key = row["context"]
        spans = tuple(_locate_spans(row)) if "spans" in row else None if row["hallucinated"] else ()
        yield Example(
            path.stem,
            row["context"],
            row["query"] or "",
            row["answer"],
            row["hallucinated"],
            None if row["hallucinated"] and not spans else spans,
            is_held_out(document_key, HELD_OUT_SHARE),
            tag=row["tag"],
        )


def _locate_spans(row: dict) -> Iterator[ErrorSpan]:
    for span in row["spans"]:
        if (start := span.get("start", row["answer"].find(span["text"]))) >= 0:
            is_invented = "Baseless" in span["kind"] or span["kind"] == "invented"
            yield ErrorSpan(start, start + len(span["text"]), not is_invented)


def read_contrast_answers(directory: Path = PAIRS_DIRECTORY) -> Iterator[ContrastAnswer]:
    for path in sorted(directory.glob("*.txt")):
        group = path.stem
        share = {"heldout": 1, "multilingual": HELD_OUT_MULTILINGUAL_SHARE}.get(group, HELD_OUT_PAIR_SHARE)
        for block in re.split(r"^@@doc ", path.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]:
            header, _, body = block.partition("\n")
            attributes = dict(pair.split("=") for pair in header.split())
            document, *exchanges = (part.strip() for part in re.split(r"^@@q", body, flags=re.MULTILINE))
            for exchange in exchanges:
                query, *answers = (part.strip() for part in re.split(r"^@@a", exchange, flags=re.MULTILINE))
                for answer in answers:
                    parts = tuple(tuple(part.split("||")) for part in _SLOT.split(answer))
                    held_out = is_held_out(attributes["domain"], share)
                    name = "extraction" if group == "tools" and answer.startswith("{") else group
                    yield ContrastAnswer(name, document, query, parts, held_out, attributes["language"])


def build_test_examples(labelled_directory: Path) -> list[Example]:
    """Return every held-out example. A contrast answer gives its faithful form and one form with a single error."""
    generator = random.Random(0)
    names = (*HUMAN_SETS, "chat_pairs", "recent_models")
    examples = [each for name in names for each in read_labelled_file(labelled_directory / f"{name}.jsonl")]
    for answer in read_contrast_answers():
        if answer.is_held_out and answer.slots:
            wrong_slots = [generator.choice(answer.slots)]
            examples += [answer.build_example((), generator), answer.build_example(wrong_slots, generator)]
    return [example for example in examples if example.is_held_out]

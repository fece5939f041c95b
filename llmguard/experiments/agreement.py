"""Measures how much several answers to the same input agree."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from llmguard.edits import as_text, flatten_leaves
from llmguard.edits.comparison import encode_canonical, parse_container
from llmguard.experiments.phrase_matching import get_content_tokens, get_keys, has_negation, tokenize
from llmguard.records import Choice, get_output_text
from llmguard.text.english import ANTONYM_GROUPS, DISCOURSE_STEMS, stem_word

AgreementMethod = Literal["auto", "label", "field", "meaning"] | Callable[[Any, Any], bool]

REVIEW_THRESHOLD = 0.7
MAX_LABEL_WORDS = 4
MAX_CHARS = 200_000
_MIN_SHARED_WORD_RATIO = 0.6  # Relative to the shorter answer, so that one answer may add detail.


class Consistency(Struct, frozen=True):
    """`score` is the fraction of the answers that agree with `answer`, the most typical one.

    When answers are compared by field, `fields` has that fraction for each field, and `score` is their minimum.
    """

    score: float
    answer: Any
    answers: tuple[Any, ...]
    fields: dict[str, float] = {}

    @property
    def needs_review(self) -> bool:
        return self.score < REVIEW_THRESHOLD


class _AnswerFeatures(NamedTuple):
    label: list[str]
    content: set[str]
    numbers: set[str]
    names: set[str]
    negated: bool


def get_comparable_text(choice: Choice) -> str:
    """Return the text by which `choice` is compared. For a reply with only tool calls, this is their arguments."""
    return get_output_text(choice) or choice.refusal or ""


def measure_agreement(answers: Sequence[Any], by: AgreementMethod) -> Consistency:
    texts = [] if callable(by) else [as_text(answer) for answer in answers]
    if by == "field" or (by == "auto" and any(parse_container(text) is not None for text in texts)):
        return _measure_by_field(answers, texts)
    if callable(by):
        counts = _count_agreeing(answers, by)
    else:
        counts = _count_agreeing(
            list(map(_extract_features, texts)), _has_same_label if by == "label" else _has_same_meaning
        )
    return Consistency(max(counts) / len(answers), answers[counts.index(max(counts))], tuple(answers))


def _count_agreeing(items: Sequence[Any], is_same: Callable[[Any, Any], bool]) -> list[int]:
    return [
        sum(index == other or is_same(item, items[other]) for other in range(len(items)))
        for index, item in enumerate(items)
    ]


def _measure_by_field(answers: Sequence[Any], texts: Sequence[str]) -> Consistency:
    leaves_per_answer = [flatten_leaves(text) for text in texts]
    fields, agreement_totals = {}, Counter[int]()
    for path in dict.fromkeys(path for leaves in leaves_per_answer for path in leaves):
        values = [leaves.get(path) for leaves in leaves_per_answer]
        if all(isinstance(value, str) and len(value.split()) > MAX_LABEL_WORDS for value in values):
            counts = _count_agreeing([_extract_features(str(value)) for value in values], _has_same_meaning)
        else:
            counts = _count_agreeing(list(map(encode_canonical, values)), bytes.__eq__)
        fields[".".join(map(str, path))] = max(counts) / len(answers)
        agreement_totals.update(dict(enumerate(counts)))
    return Consistency(min(fields.values()), answers[agreement_totals.most_common(1)[0][0]], tuple(answers), fields)


def _extract_features(text: str) -> _AnswerFeatures:
    text = text[:MAX_CHARS]
    tokens = tokenize(text)
    content = get_content_tokens(tokens)
    raw_words = text.split()
    capitalized_words = [word for previous, word in pairwise(raw_words) if word[0].isupper() and previous[-1].isalnum()]
    names = {stem_word(word.strip(".,;:!?").casefold()) for word in capitalized_words} & content.keys()
    numbers = {key for key, token in content.items() if token.value}
    return _AnswerFeatures(
        get_keys(tokens) or raw_words, content.keys() - DISCOURSE_STEMS, numbers, names, has_negation(tokens)
    )


def _has_same_label(first: _AnswerFeatures, second: _AnswerFeatures) -> bool:
    return first.label == second.label


def _has_same_meaning(first: _AnswerFeatures, second: _AnswerFeatures) -> bool:
    """Require the same polarity, no conflicting number, name or antonym, and mostly shared words."""
    if first.label == second.label:
        return True
    if first.negated != second.negated or not first.content or not second.content:
        return False
    only_first, only_second = first.content - second.content, second.content - first.content
    has_conflict = (
        (first.numbers & only_first and second.numbers & only_second)
        or (first.names & only_first and second.names & only_second)
        or (len(only_first) == len(only_second) == 1 and len(first.content) <= MAX_LABEL_WORDS)
        or any(
            (only_first & up and only_second & down) or (only_first & down and only_second & up)
            for up, down in ANTONYM_GROUPS
        )
    )
    shared_ratio = len(first.content & second.content) / min(len(first.content), len(second.content))
    return not has_conflict and shared_ratio >= _MIN_SHARED_WORD_RATIO

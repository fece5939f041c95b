"""Compares an answer with a case's expected and rejected outputs, without a judge.

- Each sentence of an expected text must be asserted word for word, apart from case, punctuation, articles and the
  spelling of numbers and dates. `Paris` matches "The capital is paris", but not "Parisian", "Paris or Lyon" or "Paris
  is not the capital". `30 days` matches "thirty days", but not "30 months" or "130 days". Negation is understood in
  English, and by a few words in other languages.
- If several cases expect the same short label, an answer that also gives another such label fails.
- In JSON, strings are compared exactly, `500` equals `500.0`, and arrays keep their order and length. A key that the
  case does not name is ignored; set it to null to forbid it.
- An expected null matches `null`, `None`, `{}`, `[]` and an object whose fields are all null.
- With both `expected` and `rejected_output`, other wording passes if it has what the correction added and not what it
  removed. With `rejected_output` alone, only a repeat of it, or of the figures that it invented, fails.
- If the case has masked values, the answer is masked first, and personal data that the case expects is not a leak.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from msgspec import UNSET

from llmguard.edits import as_text, flatten_leaves
from llmguard.edits.comparison import Path, encode_canonical, parse_container
from llmguard.evals.golden import GoldenCase
from llmguard.experiments.phrase_matching import (
    Token,
    contains_affirmed_phrase,
    get_content_tokens,
    get_keys,
    group_by_sentence,
    has_negation,
    tokenize,
)
from llmguard.masking import Masker
from llmguard.masking.matches import SURROGATE
from llmguard.records import Prompt, Transcript
from llmguard.review.export import compute_mask_key_id
from llmguard.text.fences import strip_code_fence

MAX_LABELS = 50
MAX_FIELDS_NAMED = 5
REPEATED_MISTAKE = "it repeats the rejected answer's mistake"

_NOT_JSON = "it is not a JSON object or array"
_EMPTY_ANSWERS = ("", "null", "none", "nothing", "n/a")
_YES_NO = {"yes": True, "true": True, "no": False, "false": False}
_SUBJECTS = ("i", "you", "it", "we", "they", "he", "she", "that", "there")
_MIN_CORRECTION_OVERLAP = 0.5  # The fraction of a correction's words that an answer must have to be on topic.
_MIN_ADDED_WORD_OVERLAP = 0.75
_SELF_EVIDENT_KINDS = ("EMAIL", "CARD", "IBAN")  # Masked in any context.
_MAX_VALUE_CHARS = 80


class MatchResult(NamedTuple):
    problem: str | None = None
    is_conclusive: bool = True  # False if the result depends on phrasing, in which case a judge overrides it.
    field_accuracy: float | None = None


def is_structured(value: Any) -> bool:
    return value is not UNSET and parse_container(as_text(value)) is not None


def collect_class_labels(cases: Iterable[GoldenCase]) -> tuple[str, ...]:
    """Return the short answers that several cases expect. An answer that affirms two of them is ambiguous."""
    texts = Counter(case.expected.strip() for case in cases if isinstance(case.expected, str))
    labels = [text for text, count in texts.items() if count > 1 and len(text.split()) <= 3 and text[:1].isalpha()]
    return tuple(label for label in labels if label.lower() not in _YES_NO) if len(labels) <= MAX_LABELS else ()


def mask_answer(case: GoldenCase, answer: str, masker: Masker) -> str:
    """Return `answer` with the placeholders that the case's outputs have, if they were masked by review.

    A store other than the one that masked them, as in CI, cannot tell which value a placeholder stands for, so any
    value of the same kind matches it.
    """
    references = [as_text(value) for value in (case.expected, case.rejected) if value is not UNSET]
    if not any(map(SURROGATE.search, references)):
        return answer
    context = Transcript("\n".join(references), Prompt(case.messages), case.sources)
    masked_answer = masker.mask_in_context([answer], context)[0]
    if case.mask_key_id in (UNSET, compute_mask_key_id(masker)):
        return masked_answer
    # A placeholder that the model copied from the case's input is comparable as it is.
    copied = {match[0] for match in SURROGATE.finditer(answer)}
    present = dict.fromkeys(match[0] for match in SURROGATE.finditer(masked_answer))
    missing = {match[0]: match[1] for match in SURROGATE.finditer(references[0]) if match[0] not in present}
    replacements = {placeholder: placeholder for placeholder in copied}

    def replace_placeholder(match: re.Match[str]) -> str:
        if match[0] not in replacements:
            counterpart = next((placeholder for placeholder, kind in missing.items() if kind == match[1]), match[0])
            missing.pop(counterpart, None)
            replacements[match[0]] = counterpart
        return replacements[match[0]]

    masked_answer = SURROGATE.sub(replace_placeholder, masked_answer)
    return references[0] if _differs_only_at(missing, references[0], masked_answer) else masked_answer


def has_only_expected_data(case: GoldenCase, masked_answer: str, masker: Masker) -> bool:
    """Return whether all personal data of `masked_answer` is in the expected output or the input."""
    if case.expected is UNSET:
        return False
    texts = [masked_answer, as_text(case.expected), *(message.text for message in case.messages)]
    texts += [source.text for source in case.sources]
    answer_values, expected_values, *input_values = (set(SURROGATE.findall(text)) for text in masker.mask_all(texts))
    return bool(answer_values & expected_values) and answer_values <= expected_values.union(*input_values)


def _differs_only_at(placeholders: Mapping[str, str], reference: str, answer: str) -> bool:
    """Return whether `answer` is `reference` with a short value for each of `placeholders`, which map to their kinds.

    Values such as names are recognized only from context, so they can be masked in `reference` and not in `answer`.
    """
    if not placeholders or not set(placeholders.values()).isdisjoint(_SELF_EVIDENT_KINDS):
        return False
    first, *rest = map(re.escape, re.split("|".join(placeholders), reference.strip()))
    # Atomic groups keep the search linear. The last one must reach the end of the answer.
    groups = (
        rf"(?>[^<\n]{{1,{_MAX_VALUE_CHARS}}}?{text}{'$' * (index == len(rest))})" for index, text in enumerate(rest, 1)
    )
    return re.match(first + "".join(groups), answer.strip()) is not None


def match_answer(case: GoldenCase, answer: str, labels: Sequence[str] = ()) -> MatchResult:
    expected, rejected = (None if value is UNSET else as_text(value) for value in (case.expected, case.rejected))
    if case.expected is None or (expected is not None and _is_blank(expected)):
        return MatchResult(None if _is_empty_answer(answer) else "it extracts something where there is nothing")
    if expected is not None and is_structured(expected):
        return match_fields(expected, rejected, answer)
    if expected is not None and answer.strip() == expected.strip():
        return MatchResult()
    if rejected is not None and is_structured(rejected) and expected is None:
        if not is_structured(answer) and not _is_empty_answer(answer):
            return MatchResult(_NOT_JSON)
        return MatchResult(REPEATED_MISTAKE if _get_non_null_fields(rejected) == _get_non_null_fields(answer) else None)
    if rejected is not None and answer.strip() == rejected.strip():
        return MatchResult(REPEATED_MISTAKE)
    if rejected is not None and not answer.strip():
        return MatchResult("it is empty")
    if expected is None:
        has_mistake = rejected and _has_mistake(case, _tokenize_cached(rejected), tokenize(answer))
        return MatchResult(REPEATED_MISTAKE if has_mistake else None, is_conclusive=False)
    return _match_text(case, expected, rejected, tokenize(answer), labels)


def _is_blank(text: str) -> bool:
    return text.strip() in ("", "null") or parse_container(text) in ({}, [])


def _is_empty_answer(answer: str) -> bool:
    if is_structured(answer):
        return all(value in (None, "", [], {}) for value in flatten_leaves(answer).values())
    return strip_code_fence(answer).strip(' \n\r\t."`').lower() in _EMPTY_ANSWERS


def _get_non_null_fields(text: str) -> dict[Path, bytes]:
    """Return canonical values by path, so that null equals a missing field and `true` differs from 1."""
    return {path: encode_canonical(value) for path, value in flatten_leaves(text).items() if value is not None}


def has_same_fields(first: str, second: str) -> bool:
    """Compare two JSON containers by their non-null fields, and other texts verbatim."""
    if is_structured(first) and is_structured(second):
        return _get_non_null_fields(first) == _get_non_null_fields(second)
    return first.strip() == second.strip()


def match_fields(expected: str, rejected: str | None, answer: str) -> MatchResult:
    expected_fields = _get_non_null_fields(expected)
    if not is_structured(answer):
        is_match = not expected_fields and _is_empty_answer(answer)
        return MatchResult(None if is_match else _NOT_JSON, field_accuracy=float(is_match))
    expected_leaves, answer_fields = flatten_leaves(expected), _get_non_null_fields(answer)
    errors = {}
    for path, value in expected_leaves.items():
        if answer_fields.get(path) != expected_fields.get(path):
            actual = answer_fields.get(path, b"missing").decode()
            errors[path] = f"{_format_path(path)} is {actual}, not {encode_canonical(value).decode()}"
    rejected_fields = _get_non_null_fields(rejected) if rejected and is_structured(rejected) else {}
    removed_paths = rejected_fields.keys() - expected_fields.keys()
    known_prefixes = {path[:end] for path in expected_leaves for end in range(len(path) + 1)}
    for path in answer_fields:
        extra_path = next((path[:end] for end in range(1, len(path) + 1) if path[:end] not in known_prefixes), None)
        if extra_path is None:
            continue
        # Extra keys are allowed unless a correction removed them. Extra list items are never allowed.
        replaces_leaf = extra_path[:-1] in expected_leaves
        if replaces_leaf or isinstance(extra_path[-1], int) or path in removed_paths:
            error_path = extra_path[:-1] if replaces_leaf else extra_path
            errors.setdefault(error_path, f"{_format_path(extra_path)} should not be there")
    problem = "; ".join(list(errors.values())[:MAX_FIELDS_NAMED])
    return MatchResult(problem or None, field_accuracy=1 - len(errors) / len(expected_leaves.keys() | errors.keys()))


def _format_path(path: Path) -> str:
    return ".".join(map(str, path))


@lru_cache(maxsize=1024)
def _tokenize_cached(text: str) -> list[Token]:
    return tokenize(text)


def _match_text(
    case: GoldenCase, expected_text: str, rejected_text: str | None, answer: list[Token], labels: Sequence[str]
) -> MatchResult:
    expected = _tokenize_cached(expected_text)
    if expected and get_keys(answer) == get_keys(expected):
        return MatchResult()
    rejected = _tokenize_cached(rejected_text) if rejected_text else []
    if rejected and _has_corrected_mistake(case, expected, rejected, answer):
        return MatchResult(REPEATED_MISTAKE, is_conclusive=False)
    is_match = _contains_expected(case, expected, answer) or (
        rejected and _matches_correction(expected, rejected, answer)
    )
    if not is_match:
        return MatchResult("it does not state the expected answer", is_conclusive=False)
    if expected_text.strip() in labels:
        for label in labels:
            phrase = _tokenize_cached(label)
            if contains_affirmed_phrase(answer, phrase) and not contains_affirmed_phrase(expected, phrase):
                return MatchResult(f"it also says {label}", is_conclusive=False)
    return MatchResult(is_conclusive=False)


def _contains_expected(case: GoldenCase, expected: list[Token], answer: list[Token]) -> bool:
    if len(expected) == 1 and expected[0].key in _YES_NO:
        return _parse_yes_no(answer) is _YES_NO[expected[0].key]
    if len(expected) == 1 and expected[0].is_bare_number and not _is_final_number(case, expected[0], answer):
        return False
    return bool(expected) and all(
        contains_affirmed_phrase(answer, sentence) for sentence in group_by_sentence(expected)
    )


def _parse_yes_no(answer: list[Token]) -> bool | None:
    """Return the first yes or no that is an answer in itself, unlike the "no" in "there is no fee"."""
    for _, group in groupby(answer, lambda token: token.clause):
        clause = list(group)
        is_leading = len(clause) > 1 and clause[1].key in _SUBJECTS  # "No you can't"
        token = clause[0] if is_leading and clause[0].key in _YES_NO else clause[-1]
        if token.key in _YES_NO and not token.in_question and contains_affirmed_phrase(clause, [token]):
            return _YES_NO[token.key]
    return None


def _is_final_number(case: GoldenCase, number: Token, answer: list[Token]) -> bool:
    """Return whether `number` is the leading token or the last new number, rather than an intermediate step."""
    query_keys = set(get_keys(tokenize(case.messages[-1].text)))
    numbers = [token for token in answer if token.value and (token.matches(number) or token.key not in query_keys)]
    is_leading = len(answer) > 1 and answer[0].matches(number) and answer[1].clause != answer[0].clause
    return is_leading or (bool(numbers) and numbers[-1].matches(number))


def _has_mistake(case: GoldenCase, rejected: list[Token], answer: list[Token]) -> bool:
    """Without a correction, the mistake is the values that are absent from the input, or else the whole answer."""
    texts = [*(message.text for message in case.messages), *(source.text for source in case.sources)]
    input_keys = {token.key for text in texts for token in tokenize(text)}
    if unsupported_values := [token for token in rejected if token.value and token.key not in input_keys]:
        return all(contains_affirmed_phrase(answer, [token]) for token in unsupported_values)
    content = get_content_tokens(rejected)
    is_paraphrase = (
        bool(content)
        and content.keys() <= get_content_tokens(answer).keys()
        and has_negation(answer) == has_negation(rejected)
    )
    return is_paraphrase or contains_affirmed_phrase(answer, rejected)


def _has_corrected_mistake(case: GoldenCase, expected: list[Token], rejected: list[Token], answer: list[Token]) -> bool:
    """The mistake is what the correction removed: any one of its values, or all of its words."""
    removed = _subtract_tokens(rejected, expected)
    if get_content_tokens(expected).keys().isdisjoint(get_content_tokens(rejected)):
        return _has_mistake(case, rejected, answer)
    if removed_values := [token for token in removed if token.value]:
        return any(contains_affirmed_phrase(answer, [token]) for token in removed_values)
    answer_content = get_content_tokens(answer)
    return bool(removed) and all(
        stem in answer_content and contains_affirmed_phrase(answer, [answer_content[stem]])
        for stem in get_content_tokens(removed)
    )


def _matches_correction(expected: list[Token], rejected: list[Token], answer: list[Token]) -> bool:
    """Accept a paraphrase with the correction's values and polarity and, if it added no value, its new words."""
    content, added = get_content_tokens(answer).keys(), _subtract_tokens(expected, rejected)
    new_words = {} if any(token.value for token in added) else get_content_tokens(added)
    return (
        all(token.key in content for token in expected if token.value)
        and len(new_words.keys() & content) >= _MIN_ADDED_WORD_OVERLAP * len(new_words)
        and len(get_content_tokens(expected).keys() & content)
        >= max(1, _MIN_CORRECTION_OVERLAP * len(get_content_tokens(expected)))
        and has_negation(answer) == has_negation(expected)
    )


def _subtract_tokens(tokens: list[Token], others: list[Token]) -> list[Token]:
    known_keys = get_content_tokens(others)
    return [token for stem, token in get_content_tokens(tokens).items() if stem not in known_keys]

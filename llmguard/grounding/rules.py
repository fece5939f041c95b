"""Rules for the errors that can be proved: a miscopied reference, code, currency or unit, and a wrong citation."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rapidfuzz.distance import OSA

from llmguard.grounding.alignment import Alignment, TokenFeature, compute_coverage, has_foreign_currency
from llmguard.grounding.index import Passage, SourceIndex
from llmguard.records import FindingKind
from llmguard.text.english import ANTONYM_GROUPS
from llmguard.text.terms import ParsedSentence, Term
from llmguard.text.units import CURRENCY_CODE
from llmguard.text.values import Value, is_supported_by

MIN_ID_DIGITS, MIN_ID_CHARS = 3, 6  # With fewer, it is more often a name or a price: B12, COVID-19, R480.
INCONCLUSIVE_FAMILIES = ("version", "<NAME")  # A masked name is no more certain to be an error than a plain one.
MIN_RELATED_COVERAGE = 0.3  # Of a claim's words by the passage with a conflicting value.
MIN_SIMILAR_COVERAGE = 0.6
MIN_MISCOPIED_DIGITS = 4
MAX_SEARCHED_PASSAGES = 500
# Two steps often match by chance.
_UNCOMPUTED_VALUES = (TokenFeature.VALUE_ABSENT, TokenFeature.VALUE_COMPUTED_IN_TWO_STEPS)
UNSOURCED_VALUES = (
    TokenFeature.VALUE_ABSENT,
    TokenFeature.VALUE_COMPUTED_FROM_ANSWER,
    TokenFeature.VALUE_COMPUTED_IN_ONE_STEP,
    TokenFeature.VALUE_COMPUTED_IN_TWO_STEPS,
)
MIN_CITED_SUPPORT, MIN_SUPPORT_GAIN = 0.75, 0.6


class Violation(NamedTuple):
    """An error at `answer[start:end]`."""

    kind: FindingKind
    start: int
    end: int
    detail: str
    evidence: Passage | None = None
    is_wrong_value: bool = False


class Conflict(NamedTuple):
    passage: Passage
    value: Value
    coverage: float  # The share of the claim's words that are in `passage`.


def find_violations(alignment: Alignment, sources: SourceIndex) -> Iterator[Violation]:
    statement = alignment.statement
    for term, feature in zip(statement.sentence.terms, alignment.term_features, strict=True):
        if term.value and feature in UNSOURCED_VALUES and _is_conclusive(term.value, feature, alignment, sources):
            yield describe_wrong_value(term.value, alignment, sources)
        elif statement.field and statement.field.value == statement.sentence.get_text(term) and not term.value:
            yield from _check_leaf_word(term, alignment, sources)
    yield from _check_citations(alignment, sources)


def _is_conclusive(value: Value, feature: TokenFeature, alignment: Alignment, sources: SourceIndex) -> bool:
    """Return True if a value that is in no source is nearly always an error."""
    if value.kind == "reference":
        is_name = value.family == "id" and (
            sum(map(str.isdigit, value.key)) < MIN_ID_DIGITS or len(value.key) < MIN_ID_CHARS
        )
        return value.family not in INCONCLUSIVE_FAMILIES and not is_name
    if has_foreign_currency(value, sources):
        return any(other.number == value.number for _, other in sources.iter_similar_values(value))
    if alignment.statement.field and value.measures and feature != TokenFeature.VALUE_COMPUTED_FROM_ANSWER:
        return _find_miscopied_value(value, sources) is not None
    # The answer may apply the source to the numbers in the question in a way that the arithmetic check misses.
    is_uncomputed = feature in _UNCOMPUTED_VALUES and not alignment.has_prompt_values
    if (
        is_uncomputed
        and value.family == "money"
        and len(alignment.statement.sentence.values) == 1
        and sources.quantity_count < 2
    ):
        return True  # There is nothing to compute it from.
    conflict = find_conflicting_value(value, alignment, sources)
    if not conflict or conflict.value.family != value.family or not value.measures or value.family == "year":
        return False
    return _has_same_digits(value, conflict) or (is_uncomputed and _is_restatement(alignment, value, conflict))


def _has_same_digits(value: Value, conflict: Conflict) -> bool:
    """Return True for the source's digits with another unit or magnitude: 500 mcg for 500 mg, €1.20 for 1.200 €."""
    numbers = (value.number * factor for factor in (1, 1e3, 1e-3))
    is_same = any(math.isclose(number, conflict.value.number, rel_tol=1e-3) for number in numbers)
    return is_same and value.family != "number" and value.number > 1 and conflict.coverage >= MIN_SIMILAR_COVERAGE


def _is_restatement(alignment: Alignment, value: Value, conflict: Conflict) -> bool:
    """Return True if every term of the claim but `value` is in the conflicting passage, and it has few others."""
    claim, evidence = alignment.statement.sentence, conflict.passage.sentence
    keys = {term.key for term in claim.terms if term.value is not value}
    is_copy = keys <= conflict.passage.keys and len(keys) >= max(2, len(evidence.keys) // 3)
    return is_copy and claim.has_negation == evidence.has_negation


def _find_miscopied_value(value: Value, sources: SourceIndex) -> Conflict | None:
    """Return a number of the sources that `value` repeats with a zero added or dropped, or with two digits swapped."""
    digits = f"{value.number:.12g}"
    for passage in sources.passages[:MAX_SEARCHED_PASSAGES]:
        for other in passage.sentence.values:
            other_digits = f"{other.number:.12g}"
            is_scaled = other.number * 10 == value.number or value.number * 10 == other.number
            is_swapped = sorted(digits) == sorted(other_digits) and OSA.distance(digits, other_digits) == 1
            if min(len(digits), len(other_digits)) >= MIN_MISCOPIED_DIGITS and (is_scaled or is_swapped):
                return Conflict(passage, other, 0.0)
    return None


def _check_leaf_word(term: Term, alignment: Alignment, sources: SourceIndex) -> Iterator[Violation]:
    """Check a one-word JSON leaf that no source has: another currency, a mistyped code, or "sell" for "buy"."""
    if term.key in sources.postings:
        return
    word, span = alignment.statement.sentence.get_text(term), alignment.statement.locate_span(term.start, term.end)
    if word.isupper() and CURRENCY_CODE.fullmatch(word):
        if sources.currencies and word.lower() not in sources.currencies:
            yield Violation("contradiction", *span, f"the sources use another currency than “{word}”")
        return
    groups = [pair for first, second in ANTONYM_GROUPS for pair in ((first, second), (second, first))]
    antonyms = {key for own, other in groups if term.key in own and own.isdisjoint(sources.postings) for key in other}
    for passage in sources.passages[:MAX_SEARCHED_PASSAGES]:
        for other in passage.sentence.terms:
            literal = passage.sentence.get_text(other)
            is_mistyped = (
                (word + literal).isupper() and len(word) == len(literal) > 3 and OSA.distance(word, literal) == 1
            )
            if is_mistyped or (other.key in antonyms and not passage.sentence.has_negation):
                yield Violation("contradiction", *span, _describe_difference(word, literal), passage)
                return


def _describe_difference(literal: str, source_literal: str) -> str:
    return f"the answer has “{literal}” where the source has “{source_literal}”"


def find_conflicting_value(value: Value, alignment: Alignment, sources: SourceIndex) -> Conflict | None:
    """Return the value that `value` should have been: the same kind, in a similar passage, and not in the claim."""
    sentence = alignment.statement.sentence
    candidates = []
    for index in alignment.similar if value.kind != "reference" else ():
        passage = sources.passages[index]
        coverage = compute_coverage(sentence.content_keys, sources.get_keys_with_heading(index))
        for other in passage.sentence.values if coverage >= MIN_RELATED_COVERAGE or not sentence.content_keys else ():
            is_comparable = _is_comparable(value, other, passage.is_field or alignment.statement.field is not None)
            is_used = any(each is not value and is_supported_by(each, other) for each in sentence.values)
            if (
                is_comparable
                and not is_used
                and (has_foreign_currency(value, sources) or not is_supported_by(value, other))
            ):
                shared_neighbors = _collect_neighbors(sentence, value) & _collect_neighbors(passage.sentence, other)
                candidates.append((coverage + 0.1 * len(shared_neighbors), Conflict(passage, other, coverage)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _is_comparable(value: Value, other: Value, is_field: bool) -> bool:
    families = {value.family, other.family}
    is_unitless_field = is_field and "number" in families and value.kind == other.kind
    return len(families) == 1 or is_unitless_field or (value.family, other.family) == ("year", "date")


def _collect_neighbors(sentence: ParsedSentence, value: Value) -> set[str]:
    index = next(index for index, term in enumerate(sentence.terms) if term.value is value)
    return {term.key for term in sentence.terms[max(0, index - 2) : index + 3] if term.value is not value}


def describe_wrong_value(value: Value, alignment: Alignment, sources: SourceIndex) -> Violation:
    statement = alignment.statement
    span, literal = statement.locate_span(value.start, value.end), statement.sentence.get_text(value)
    miscopied = _find_miscopied_value(value, sources) if statement.field and value.measures else None
    if conflict := miscopied or find_conflicting_value(value, alignment, sources):
        passage, other, _ = conflict
        detail = _describe_difference(literal, passage.sentence.get_text(other))
        return Violation("contradiction", *span, detail, passage, is_wrong_value=True)
    return Violation("fabrication", *span, f"“{literal}” is in no source", is_wrong_value=True)


def _check_citations(alignment: Alignment, sources: SourceIndex) -> Iterator[Violation]:
    citations, cited = alignment.statement.citations, set[int]()
    for labels, start, end in citations:
        cited.update(index for label in labels for passages in sources.labels.get(label, ()) for index in passages)
        if unknown := [label for label in labels if label not in sources.labels and label not in sources.cited_labels]:
            yield Violation("fabrication", start, end, f"no source is called “{unknown[0]}”")
    if not cited or not alignment.evidence:
        return
    sentence = alignment.statement.sentence
    cited_evidence = sources.select_covering_passages(sources.compute_term_weights(sentence.keys), cited)
    best_support = _compute_support(sentence, alignment.evidence[:1], sources)
    if best_support >= max(MIN_CITED_SUPPORT, _compute_support(sentence, cited_evidence, sources) + MIN_SUPPORT_GAIN):
        detail = "another source supports this, and the cited one does not"
        yield Violation(
            "miscitation", citations[0].start, citations[-1].end, detail, sources.passages[alignment.evidence[0]]
        )


def _compute_support(sentence: ParsedSentence, passages: list[int], sources: SourceIndex) -> float:
    keys = {key for index in passages for key in sources.get_keys_with_heading(index)}
    missing_count = sum(sources.find_value(value).isdisjoint(passages) for value in sentence.values)
    return (compute_coverage(sentence.content_keys, keys) if sentence.content_keys else 1.0) * 0.6**missing_count

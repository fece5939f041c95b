"""Find two similarly worded statements of one answer that can't both be true. This needs no sources."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from llmguard.grounding.claims import CONTRAST, Statement
from llmguard.records import Finding
from llmguard.text.english import build_stem_set, build_word_set
from llmguard.text.lexicon import get_entry
from llmguard.text.terms import ParsedSentence, parse_sentence
from llmguard.text.values import Value, is_supported_by

MAX_CLAUSE_DISTANCE = 100

_INTENSIFIERS = build_stem_set("only fact always all any last long full fully")
# A sentence with one of these words describes another case or another step.
_CASE_MARKERS = build_word_set("if unless otherwise then another next when some others")
# A number after one of these words identifies a part, so two such numbers are about different things.
_PART_NAMES = ("step ", "passage ", "section ", "page ", "figure ", "table ", "item ", "option ")
_PRONOUNS = build_word_set("it they he she this these its their")


class _Clause(NamedTuple):
    statement: Statement
    sentence: ParsedSentence
    topic: set[str]
    is_supported: bool


def find_self_contradictions(statements: Sequence[Statement], supported: Container[int]) -> Iterator[Finding]:
    """`supported` has the indexes of the statements that the sources support. Two of those are not in conflict."""
    clauses = [
        _Clause(statement, sentence, sentence.content_keys - _INTENSIFIERS, index in supported)
        for index, statement in enumerate(statements)
        if statement.role == "claim" and _has_own_subject(statement.sentence, is_last=index == len(statements) - 1)
        for sentence in _split_clauses(statement.sentence)
    ]
    for index, later in enumerate(clauses):
        max_distance = 1 if _PRONOUNS.intersection(later.sentence.words[:2]) else MAX_CLAUSE_DISTANCE
        for earlier in clauses[max(0, index - max_distance) : index]:
            if (later.is_supported and earlier.is_supported) or later.topic.isdisjoint(earlier.topic):
                continue
            if detail := _describe_conflict(earlier, later):
                claim = later.statement
                yield Finding(
                    "self_contradiction", claim.text, earlier.statement.text, "medium", detail, claim.start, claim.end
                )
                break


def _has_own_subject(sentence: ParsedSentence, is_last: bool) -> bool:
    """Return False for a field, a table row, a fragment or a step, whose subject is stated elsewhere."""
    is_complete = is_last or sentence.text.rstrip("\"'*) ").endswith((".", "!"))
    return is_complete and ": " not in sentence.text[:85] and _CASE_MARKERS.isdisjoint(sentence.words)


def _split_clauses(sentence: ParsedSentence) -> list[ParsedSentence]:
    parts = CONTRAST.split(sentence.text)
    return [sentence] if len(parts) == 1 else [parse_sentence(part) for part in parts]


def _describe_conflict(earlier: _Clause, later: _Clause) -> str | None:
    earlier_only, later_only = earlier.topic - later.topic, later.topic - earlier.topic
    if len(earlier_only) + len(later_only) > 2:
        return None
    earlier_values = _list_unmatched_values(earlier.sentence, later.sentence)
    later_values = _list_unmatched_values(later.sentence, earlier.sentence)
    if earlier.sentence.has_negation != later.sentence.has_negation:
        negation, assertion, values = (
            (earlier, later, earlier_values) if earlier.sentence.has_negation else (later, earlier, later_values)
        )
        return (
            "the answer both affirms and denies this" if not values and _is_negation_of(negation, assertion) else None
        )
    are_antonyms = len(earlier_only) == len(later_only) == 1 and later_only <= get_entry(min(earlier_only)).antonyms
    if are_antonyms and not (earlier_values or later_values):
        # Opposite subjects, as in "Men may enter. Women may enter", don't conflict.
        is_subject = earlier.sentence.terms[0].key in earlier_only or later.sentence.terms[0].key in later_only
        return None if is_subject else "the answer says the opposite earlier"
    is_same_case = (
        _is_elaboration(earlier.sentence, earlier_only)
        and _is_elaboration(later.sentence, later_only)
        and not (earlier_only and later_only)
    )
    if not is_same_case or earlier.sentence.has_negation or _is_imperative(earlier.sentence):
        return None
    if not len(earlier_values) == len(later_values) == 1:
        return None
    first, second = earlier_values[0], later_values[0]
    is_part_number = earlier.sentence.text.lower().endswith(_PART_NAMES, 0, first.start)
    if first.family != second.family or first.kind == "reference" or is_part_number:
        return None
    return f"the answer has “{later.sentence.get_text(second)}” here and “{earlier.sentence.get_text(first)}” earlier"


def _list_unmatched_values(sentence: ParsedSentence, other: ParsedSentence) -> list[Value]:
    return [
        value
        for value in sentence.values
        if not any(is_supported_by(value, each) or is_supported_by(each, value) for each in other.values)
    ]


def _is_negation_of(negation: _Clause, assertion: _Clause) -> bool:
    """A general negation rules out a specific assertion, but an exception to a general assertion is no conflict."""
    negates_topic = any(term.is_negated and term.key in assertion.topic for term in negation.sentence.terms)
    is_general = len(negation.topic) > 1 and negation.topic <= assertion.topic
    return negates_topic and is_general and len(assertion.topic - negation.topic) <= 1


def _is_elaboration(sentence: ParsedSentence, extra_keys: set[str]) -> bool:
    """Return True for "30 days of purchase" beside "30 days", and False for "$20 for express orders" beside "$10"."""
    terms = (term for term in sentence.terms if term.key in extra_keys)
    return all(sentence.text.endswith((" of ", " from ", " after "), 0, term.start) for term in terms)


def _is_imperative(sentence: ParsedSentence) -> bool:
    """Two instructions, such as "Bake for 5 minutes", may follow one another."""
    return any(word in ("for", "at", "the", "in") or word.startswith("#") for word in sentence.words[1:2])

"""Align each statement of an answer with its evidence, and record where each of its terms occurs."""

from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from msgspec import Struct

from llmguard.grounding.arithmetic import count_derivation_steps
from llmguard.grounding.claims import Statement
from llmguard.grounding.index import SourceIndex, get_currencies
from llmguard.text.lexicon import get_entry
from llmguard.text.values import Value

SIMILAR_PASSAGE_COUNT = 3
MAX_PROMPT_OPERANDS = 4


class TokenFeature(IntEnum):
    """The classifier's second input. The numbers index a trained embedding, so a change needs new weights."""

    EVIDENCE = 0
    EVIDENCE_WORD_IN_ANSWER = auto()
    EVIDENCE_VALUE_IN_ANSWER = auto()
    EVIDENCE_VALUE = auto()
    PROMPT = auto()
    PROMPT_TERM_IN_ANSWER = auto()
    ANSWER = auto()  # Function words and punctuation.
    ANSWER_JSON_KEY = auto()
    WORD_IN_SAME_PHRASE = auto()
    WORD_IN_BEST_PASSAGE = auto()
    WORD_IN_EVIDENCE = auto()
    WORD_IN_SOURCES = auto()
    WORD_IN_PROMPT = auto()
    WORD_WITH_SYNONYM = auto()
    WORD_WITH_ANTONYM = auto()
    WORD_ABSENT = auto()
    VALUE_IN_BEST_PASSAGE = auto()
    VALUE_IN_EVIDENCE = auto()
    VALUE_IN_SOURCES = auto()
    VALUE_IN_PROMPT = auto()
    VALUE_COMPUTED_FROM_ANSWER = auto()
    VALUE_COMPUTED_IN_ONE_STEP = auto()
    VALUE_COMPUTED_IN_TWO_STEPS = auto()
    VALUE_ABSENT = auto()


class Alignment(Struct):
    statement: Statement
    evidence: list[int]  # Passages that together cover the statement, best first.
    similar: list[int]  # The passages that are closest in wording, whatever their values, then `evidence`.
    term_features: list[TokenFeature]  # One for each of `statement.sentence.terms`.
    has_prompt_values: bool


def align_statements(statements: Sequence[Statement], sources: SourceIndex, prompt: SourceIndex) -> list[Alignment]:
    """Align `statements` with `sources`. `prompt` indexes the rest of the prompt, whose terms may be repeated."""
    prompt_values = [value for passage in prompt.passages for value in passage.sentence.values][-MAX_PROMPT_OPERANDS:]
    stated_values = [
        [value for value in statement.sentence.values if _find_value(value, sources) or prompt.find_value(value)]
        for statement in statements
    ]
    alignments = []
    for index, statement in enumerate(statements):
        # A result may precede its working, as in "That is $90. Each of the 3 costs $30."
        neighbors = [*stated_values[max(0, index - 3) : index][::-1], *stated_values[index + 1 : index + 4]]
        operands = _Operands(stated_values[index], prompt_values, [value for each in neighbors for value in each])
        alignments.append(_Aligner(statement, sources, prompt, operands).align())
    return alignments


def has_foreign_currency(value: Value, sources: SourceIndex) -> bool:
    """Return True if the sources use some currency, and `value` is in another."""
    currencies = get_currencies(value)
    is_money = bool(currencies) and all(measure.dimension.startswith("money") for measure in value.measures)
    return is_money and bool(sources.currencies) and currencies.isdisjoint(sources.currencies)


def _find_value(value: Value, sources: SourceIndex) -> set[int]:
    return set() if has_foreign_currency(value, sources) else sources.find_value(value)


def compute_coverage(keys: set[str], evidence_keys: set[str]) -> float:
    """Return the share of `keys` that are in `evidence_keys`. A synonym counts for three quarters."""
    unused = evidence_keys - keys
    scores = (1 if key in evidence_keys else 0.75 * (not get_entry(key).synonyms.isdisjoint(unused)) for key in keys)
    return sum(scores) / len(keys) if keys else 0.0


class _Operands(NamedTuple):
    """The verified values from which a statement may compute others."""

    own: list[Value]
    prompt: list[Value]
    neighbors: list[Value]


class _Aligner:
    def __init__(self, statement: Statement, sources: SourceIndex, prompt: SourceIndex, operands: _Operands) -> None:
        self._statement, self._sources, self._prompt, self._operands = statement, sources, prompt, operands
        weights = sources.compute_term_weights(statement.sentence.keys)
        word_weights = {key: weight for key, weight in weights.items() if key[0] not in "#@&"}
        self._evidence = sources.select_covering_passages(weights)
        closest = sources.rank_passages(word_weights, SIMILAR_PASSAGE_COUNT)
        self._similar = list(dict.fromkeys([*closest, *self._evidence]))
        self._best_keys = self._collect_keys(self._evidence[:1])
        self._evidence_keys = self._collect_keys(self._similar)

    def _collect_keys(self, passages: Iterable[int]) -> set[str]:
        return {key for index in passages for key in self._sources.get_keys_with_heading(index)}

    def align(self) -> Alignment:
        field, terms = self._statement.field, self._statement.sentence.terms
        features = []
        for index, term in enumerate(terms):
            feature = self._classify_value(term.value) if term.value else self._classify_word(index)
            is_key = field and term.end <= len(field.name)
            features.append(TokenFeature.ANSWER_JSON_KEY if is_key else feature)
        return Alignment(self._statement, self._evidence, self._similar, features, bool(self._operands.prompt))

    def _classify_word(self, index: int) -> TokenFeature:
        sentence = self._statement.sentence
        key, entry = sentence.terms[index].key, get_entry(sentence.terms[index].key)
        if key in self._evidence_keys:
            previous = sentence.terms[index - 1].key if index else ""
            if (previous, key) in self._sources.bigrams:
                return TokenFeature.WORD_IN_SAME_PHRASE
            return TokenFeature.WORD_IN_BEST_PASSAGE if key in self._best_keys else TokenFeature.WORD_IN_EVIDENCE
        if not entry.antonyms.isdisjoint(self._evidence_keys - sentence.keys):
            return TokenFeature.WORD_WITH_ANTONYM
        if key in self._sources.postings:
            return TokenFeature.WORD_IN_SOURCES
        if key in self._prompt.postings:
            return TokenFeature.WORD_IN_PROMPT
        has_synonym = not entry.synonyms.isdisjoint(self._evidence_keys)
        return TokenFeature.WORD_WITH_SYNONYM if has_synonym else TokenFeature.WORD_ABSENT

    def _classify_value(self, value: Value) -> TokenFeature:
        if passages := _find_value(value, self._sources):
            if not passages.isdisjoint(self._similar[:1]):
                return TokenFeature.VALUE_IN_BEST_PASSAGE
            is_elsewhere = passages.isdisjoint(self._similar)
            return TokenFeature.VALUE_IN_SOURCES if is_elsewhere else TokenFeature.VALUE_IN_EVIDENCE
        if self._prompt.find_value(value):
            return TokenFeature.VALUE_IN_PROMPT
        if feature := self._verify_arithmetic(value):
            self._operands.own.append(value)
        return feature or TokenFeature.VALUE_ABSENT

    def _verify_arithmetic(self, value: Value) -> TokenFeature | None:
        if value.kind == "reference" or has_foreign_currency(value, self._sources):
            return None
        own, prompt, neighbors = self._operands
        steps_from_answer = count_derivation_steps(value, [*own, *prompt, *neighbors])
        if steps_from_answer == 1:
            return TokenFeature.VALUE_COMPUTED_FROM_ANSWER
        nearby = [each for index in self._similar for each in self._sources.passages[index].sentence.values]
        steps_from_evidence = count_derivation_steps(value, [*own, *prompt, *nearby])
        if steps_from_evidence == 1:
            return TokenFeature.VALUE_COMPUTED_IN_ONE_STEP
        return TokenFeature.VALUE_COMPUTED_IN_TWO_STEPS if steps_from_answer or steps_from_evidence else None

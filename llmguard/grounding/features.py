"""The features of a claim that a logistic regression combines with the classifier's log-odds.

The classifier reads meaning, but compares numbers and names poorly. These features come from exact comparisons.
"""

import math
from typing import NamedTuple

from llmguard.grounding.alignment import Alignment, TokenFeature, compute_coverage
from llmguard.grounding.boolean_fields import find_field_conflicts
from llmguard.grounding.index import SourceIndex
from llmguard.grounding.rules import find_conflicting_value
from llmguard.text.english import DISCOURSE_STEMS
from llmguard.text.lexicon import get_entry
from llmguard.text.values import Value

MAX_COUNTED_NUMBER = 12  # A writer may count up to this many things without a source.
MIN_NAME_RARITY = 0.9
MAX_LEAF_WORDS = 3  # A longer JSON string is prose.
MIN_COVERAGE_GAIN = 0.1

_MATCHED_VALUES = (TokenFeature.VALUE_IN_BEST_PASSAGE, TokenFeature.VALUE_COMPUTED_FROM_ANSWER)
_DISTANT_VALUES = (TokenFeature.VALUE_IN_EVIDENCE, TokenFeature.VALUE_IN_SOURCES, TokenFeature.VALUE_IN_PROMPT)


class ClaimFeatures(NamedTuple):
    """The same type holds the regression's weights."""

    intercept: float
    log_odds: float
    large_model_log_odds: float
    has_absent_value: float  # A value is in no source, and doesn't follow from them.
    changed_value_coverage: float  # The share of the claim's words in a passage with another value in its position.
    has_misplaced_value: float  # The sources give the value for something else.
    has_only_matched_values: float
    has_opposed_field: float
    has_unknown_field: float  # It affirms or denies a field that is null.
    has_absent_name: float
    is_absent_leaf: float  # A JSON leaf has a value or a name that is in no source. Extraction is mostly copying.
    absent_word_share: float
    has_antonym: float
    log_claim_count: float  # A longer answer has more chances of a false alarm.


def extract_features(alignment: Alignment, sources: SourceIndex, log_odds: float, claim_count: int) -> ClaimFeatures:
    sentence = alignment.statement.sentence
    terms = list(zip(sentence.terms, alignment.term_features, strict=True))
    values = [(term.value, feature) for term, feature in terms if term.value]
    absent_values = [value for value, feature in values if _is_absent(value, feature)]
    conflicts = filter(None, (find_conflicting_value(value, alignment, sources) for value in absent_values))
    absent_words = [
        term for term, feature in terms if feature == TokenFeature.WORD_ABSENT and term.key not in DISCOURSE_STEMS
    ]
    absent_names = [term for term in absent_words if term.start and sentence.text[term.start].isupper()]
    leaf_words = [term for term, feature in terms if feature != TokenFeature.ANSWER_JSON_KEY and not term.value]
    is_leaf = alignment.statement.field is not None and len(leaf_words) <= MAX_LEAF_WORDS
    field_conflicts = find_field_conflicts(sentence, sources)
    return ClaimFeatures(
        intercept=1.0,
        log_odds=log_odds,
        large_model_log_odds=0.0,
        has_absent_value=bool(absent_values),
        changed_value_coverage=max((conflict.coverage for conflict in conflicts), default=0.0),
        has_misplaced_value=any(_is_misplaced(value, feature, alignment, sources) for value, feature in values),
        has_only_matched_values=bool(values) and all(feature in _MATCHED_VALUES for _, feature in values),
        has_opposed_field=any(not conflict.is_null for conflict in field_conflicts),
        has_unknown_field=any(conflict.is_null for conflict in field_conflicts),
        has_absent_name=any(get_entry(term.key).rarity >= MIN_NAME_RARITY for term in absent_names),
        is_absent_leaf=is_leaf and bool(absent_values or absent_names),
        absent_word_share=len(absent_words) / (len(terms) + 2),
        has_antonym=TokenFeature.WORD_WITH_ANTONYM in alignment.term_features,
        log_claim_count=math.log(claim_count),
    )


def list_suspect_values(alignment: Alignment, sources: SourceIndex) -> list[Value]:
    """Return the values of a claim that are in no source, or that the sources give for something else."""
    return [
        term.value
        for term, feature in zip(alignment.statement.sentence.terms, alignment.term_features, strict=True)
        if term.value and (_is_absent(term.value, feature) or _is_misplaced(term.value, feature, alignment, sources))
    ]


def compute_weighted_sum(features: ClaimFeatures, weights: ClaimFeatures) -> float:
    return sum(feature * weight for feature, weight in zip(features, weights, strict=True))


def _is_absent(value: Value, feature: TokenFeature) -> bool:
    is_count = value.family == "number" and value.number <= MAX_COUNTED_NUMBER and value.number.is_integer()
    return feature == TokenFeature.VALUE_ABSENT and not is_count


def _is_misplaced(value: Value, feature: TokenFeature, alignment: Alignment, sources: SourceIndex) -> bool:
    """Return True if a passage with a conflicting value matches the claim's words better than any with `value`."""
    if feature not in _DISTANT_VALUES or not (conflict := find_conflicting_value(value, alignment, sources)):
        return False
    keys = alignment.statement.sentence.content_keys
    coverages = (compute_coverage(keys, sources.get_keys_with_heading(index)) for index in sources.find_value(value))
    return conflict.coverage >= max(0.5, max(coverages, default=0.0) + MIN_COVERAGE_GAIN)

"""Compare a claim with the boolean and null fields of a JSON source."""

import re
from typing import NamedTuple

from llmguard.grounding.index import Passage, SourceIndex
from llmguard.text.english import DISCOURSE_STEMS, build_stem_set
from llmguard.text.lexicon import get_lemma
from llmguard.text.terms import ParsedSentence, Term

MAX_FIELDS_PER_TERM = 50

_FIELD_STATES = {"yes": True, "no": False, "none": False, "unknown": None}
_FIELD_FILLERS = DISCOURSE_STEMS | build_stem_set("enabled allowed available accept flag")
_NEGATION = re.compile(
    r"\b(?:no|not|never|neither|nor|without|cannot|lack\w*|absence|rather than)\b(?! only|[,.!])|n't\b", re.I
)
_NEGATION_END = re.compile(
    r";|\b(?:but|however|although|though|while|yet|despite|instead)\b"
    r"|(?:\band|,) (?:its?|they|their|the \w+ (?:is|has)|there|has|have|is|offers|provides|accepts|features)\b",
    re.IGNORECASE,
)
_TRAILING_NEGATION = re.compile(
    r"[\w ]{0,20}: ?(?:no|not|none|false)\b|(?:(?!\b(?:but|although|while|however|is|are)\b|, and)[^.;]){0,60}"
    r"\b(?:is|are|was|were)(?: also| currently)?(?: not|n't| unavailable)\b",
    re.IGNORECASE,
)
_UNCERTAINTY = re.compile(r"\b(?:information|unknown|unclear|unspecified|specif\w+|mention\w*|listed)\b", re.IGNORECASE)


class FieldConflict(NamedTuple):
    term: Term
    passage: Passage
    is_null: bool  # The field is null, so the claim is ungrounded instead of contradicted.


def find_field_conflicts(sentence: ParsedSentence, sources: SourceIndex) -> list[FieldConflict]:
    terms = sentence.terms if sources.field_prefix_counts else []
    return list(filter(None, (_compare_fields(sentence, term, sources) for term in terms)))


def _compare_fields(sentence: ParsedSentence, term: Term, sources: SourceIndex) -> FieldConflict | None:
    """Compare `term` with the boolean fields that `sentence` names, unless prose in the sources names it too."""
    indexes = sources.postings.get(term.key, [])[:MAX_FIELDS_PER_TERM]
    passages = [sources.passages[index] for index in indexes if term.key in sources.passages[index].keys]
    fields = [each for each in passages if each.is_field and "".join(each.sentence.words[-1:]) in _FIELD_STATES]
    named = [each for each in fields if _is_named(each, term, sentence, sources)]
    if not named or any(_collect_name_keys(named[0], sources) <= each.keys for each in passages if each not in fields):
        return None
    is_affirmed = not _is_negated(sentence.text, term)
    states = [_FIELD_STATES[each.sentence.words[-1]] for each in named]
    if is_affirmed in states or (states[0] is None and _UNCERTAINTY.search(sentence.text)):
        return None
    return FieldConflict(term, named[0], is_null=states[0] is None)


def _is_named(field: Passage, term: Term, sentence: ParsedSentence, sources: SourceIndex) -> bool:
    keys = _collect_name_keys(field, sources)
    return term.key in keys and keys <= sentence.keys


def _collect_name_keys(field: Passage, sources: SourceIndex) -> set[str]:
    """Return the lemmas of a field's name. A prefix that fields share, as in ShopDelivers, names their subject."""
    *name, _ = field.sentence.words
    if len(name) > 1 and sources.field_prefix_counts[name[0]] > 1:
        del name[0]
    return {get_lemma(word) for word in name} & (field.keys - _FIELD_FILLERS)


def _is_negated(text: str, term: Term) -> bool:
    """Unlike `term.is_negated`, this follows a negation through a list, as in "no garden, pool or garage"."""
    negations = list(_NEGATION.finditer(text, 0, term.start))
    if negations and not _NEGATION_END.search(text, negations[-1].end(), term.start):
        return True
    return bool(_TRAILING_NEGATION.match(text, term.end))

"""Look up the lemma, frequency, synonyms and antonyms of an English word. The data is derived from WordNet."""

import gzip
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

from llmguard.text.english import ANTONYM_GROUPS, stem_word

MAX_LOG_FREQUENCY = 12  # log2 of the count of the most frequent words.


class LexiconEntry(NamedTuple):
    rarity: float  # From 0 for the most frequent words to 1 for unknown ones.
    synonyms: frozenset[str]
    antonyms: frozenset[str]


@cache
def _load_lexicon() -> dict[str, str]:
    text = gzip.decompress((files("llmguard.text") / "data/lexicon.tsv.gz").read_bytes()).decode()
    return {lemma: columns for lemma, _, columns in (line.partition("\t") for line in text.split("\n"))}


@lru_cache(maxsize=50_000)
def get_lemma(word: str) -> str:
    """Return the stem that all forms of a lower-case `word` share, irregular forms included."""
    return _load_lexicon().get("=" + word) or stem_word(word)


@lru_cache(maxsize=10_000)
def get_entry(lemma: str) -> LexiconEntry:
    log_frequency, synonym_column, antonym_column = _load_lexicon().get(lemma, "0\t\t").split("\t")
    synonyms, antonyms = set(synonym_column.split()), set(antonym_column.split())
    for first, second in ANTONYM_GROUPS:
        if lemma in first or lemma in second:
            synonyms |= first if lemma in first else second
            antonyms |= second if lemma in first else first
    antonyms |= {"un" + lemma, "non" + lemma, lemma.removeprefix("un"), lemma.removeprefix("non")} - {lemma}
    rarity = max(0.0, 1 - int(log_frequency) / MAX_LOG_FREQUENCY)
    return LexiconEntry(rarity, frozenset(synonyms - antonyms - {lemma}), frozenset(antonyms))

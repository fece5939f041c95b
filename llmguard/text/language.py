"""Distinguish English from other languages."""

import re

from llmguard.text.english import FUNCTION_WORDS
from llmguard.text.lexicon import get_entry, get_lemma

SAMPLE_CHARS = 1500  # Taken from both the start and the middle of the text.

_NOT_PROSE = re.compile(r"(?<!\S)\S*[/@_\d]\S*")
_WORD = re.compile(r"[^\W\d_]+")
_NOT_LATIN = re.compile(r"[^\x00-\u024f\u1e00-\u1eff]")
_FOREIGN_WORDS = """el la los las del que es está son una un por para con en de se su le les des du est et une dans pour
    sont vous nous pas sur au aux der das und ist nicht ein eine sie mit von für auf den dem wird sind innerhalb il di
    che è non gli della sono entro os da em não uma são você het een van niet zijn je voor och är att det på og er ikke
    jest nie się na w z ve bir bu için yang dan untuk dalam adalah ja ei että și este să là và của"""
_FOREIGN = frozenset(_FOREIGN_WORDS.split())


def is_english(text: str) -> bool:
    """Return True unless `text` has evidence of another language, so that names, numbers and short replies pass."""
    middle = max(SAMPLE_CHARS, len(text) // 2)
    sample = f"{text[:SAMPLE_CHARS]} {text[middle : middle + SAMPLE_CHARS]}"
    letters = "".join(_WORD.findall(sample))
    if len(_NOT_LATIN.findall(letters)) > max(1, 0.3 * len(letters)):
        return False
    words = _WORD.findall(_NOT_PROSE.sub("", sample))
    common_words = [word.lower() for index, word in enumerate(words) if word.islower() or not index]
    foreign_count = sum(word in _FOREIGN or not word.isascii() for word in common_words)
    english_count = sum(word not in _FOREIGN and _is_english_word(word) for word in common_words)
    if len(common_words) >= 3 and (
        foreign_count >= 2 or (foreign_count and not FUNCTION_WORDS.intersection(common_words))
    ):
        return english_count > 0.55 * len(common_words)
    return len(common_words) < 6 or english_count > 0.25 * len(common_words)


def _is_english_word(word: str) -> bool:
    return word in FUNCTION_WORDS or get_entry(get_lemma(word)).rarity < 0.9

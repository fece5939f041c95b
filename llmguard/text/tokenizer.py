"""Splits text into words for comparisons that ignore case, punctuation and layout."""

import re

from llmguard._utils.strings import compile_lazily

# Character ranges of scripts that are written without spaces.
CJK_CHARACTERS = "\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_CHARACTERS = f"\u0e00-\u0eff{CJK_CHARACTERS}"  # Also Thai and Lao.

_word = compile_lazily(rf"[^\W_{CJK_CHARACTERS}]++(?:'[a-z]{{1,2}}\b)?|[{CJK_CHARACTERS}]")
_segment = compile_lazily(rf"[{_UNSPACED_CHARACTERS}]|(?:[^\W{_UNSPACED_CHARACTERS}]|[\u0300-\u036f])+")


def split_words(text: str) -> list[str]:
    """Return the words of `text`. A contraction is one word, and so is each Chinese or Japanese character."""
    return _word().findall(text)


def find_words(text: str) -> list[re.Match[str]]:
    """Return the same words as `split_words`, with their offsets."""
    return list(_word().finditer(text))


def find_segments(text: str) -> list[re.Match[str]]:
    """Return the smallest units at which a quotation can start or end.

    Unlike words, segments end at apostrophes and at each Thai or Lao character, so they do not measure length.
    """
    return list(_segment().finditer(text))

"""Split stored text and search queries into tokens, identically for SQLite and PostgreSQL.

A token is a run of letters and digits, without case or accents. In a script that has no spaces between words, each
character is a token, so a query finds any substring as a phrase.
"""

import re
import unicodedata

MAX_QUERY_CHARS = 2000
MAX_PHRASES = 32

_JSON_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\[nrt]")
_QUERY_PART = re.compile(r'["“„]([^"“”]*)["“”]|(\S+)')
# Accents, the vowel marks of Hebrew and Arabic, and variation selectors.
_OPTIONAL_MARK = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u0670\ufe00-\ufe0f]")
# A decomposed Hangul syllable, or one character of Thai, Lao, Tibetan, Myanmar, Khmer, kana or Han.
_UNSPACED_CHARACTER = re.compile(
    "([\u1100-\u115f][\u1160-\u11ff]*"
    "|[\u0e00-\u109f\u1780-\u17ff\u3005-\u312f\u3400-\u9fff\U00020000-\U0003ffff][\u3099\u309a]?)"
)
_UNDECOMPOSED_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "\N{LATIN SMALL LETTER DOTLESS I}": "i", "æ": "ae", "œ": "oe"}
_MAX_TOKEN_CHARS = 200  # PostgreSQL rejects a lexeme of 2 KB.
_INFLECTABLE_WORD = re.compile("[a-z]{3,30}")
_SHORT_SYLLABLE = re.compile("[^aeiou]*[aeiou][^aeiouwxy]")
_PLURAL_ENDINGS = (("s", ""), ("es", ""), ("ies", "y"))
_SIBILANT_PLURALS = ("ses", "xes", "zes", "ches", "shes", "oes")

Term = tuple[str, ...]  # One normalized phrase, or several single tokens of which any matches.


class _FoldingTable(dict[int, str]):
    """A table for `str.translate` that computes each entry on first use."""

    def __missing__(self, code_point: int) -> str:
        decomposed = unicodedata.normalize("NFKD", chr(code_point)).casefold()
        folded = self[code_point] = "".join(map(_fold_character, decomposed))
        return folded


def _fold_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf" or _OPTIONAL_MARK.match(character):
        return ""
    if category == "So":  # An emoji, for example.
        return f" {character} "
    return _UNDECOMPOSED_LETTERS.get(character, character) if category[0] in "LMN" else " "


_FOLDING_TABLE = _FoldingTable()


def normalize_text(text: str) -> str:
    """Return the tokens of `text`, separated by one or more spaces. JSON's escapes are decoded first."""
    text = _JSON_ESCAPE.sub(_decode_escape, text).translate(_FOLDING_TABLE)
    return text if text.isascii() else " ".join(_UNSPACED_CHARACTER.split(text))


def _decode_escape(match: re.Match[str]) -> str:
    return bytes.fromhex(match[0].replace("\\u", "")).decode("utf-16-be", "replace") if match[0][1] == "u" else " "


def truncate_tokens(normalized_text: str) -> list[str]:
    return [token[:_MAX_TOKEN_CHARS] for token in normalized_text.split()]


def parse_query(query: str) -> list[Term]:
    """Return the terms that a match must contain: each quoted part, and each word outside quotes.

    A word such as `ORD-1234` is a phrase of several tokens. A query of more than `MAX_PHRASES` is a single phrase.
    """
    parts = [
        (" ".join(normalize_text(quoted or word).split()), not word) for quoted, word in _QUERY_PART.findall(query)
    ]
    parts = [(phrase, is_quoted) for phrase, is_quoted in parts if phrase]
    if len(set(parts)) > MAX_PHRASES:
        return [(" ".join(phrase for phrase, _ in parts),)]
    return [(phrase,) if is_quoted else _list_inflections(phrase) for phrase, is_quoted in dict.fromkeys(parts)]


def _list_inflections(word: str) -> Term:
    """Return `word` with its regular English inflections. Those that are not words match nothing."""
    if not _INFLECTABLE_WORD.fullmatch(word):
        return (word,)
    bases = {word} | {
        word.removesuffix(suffix) + ending
        for suffix, ending in _PLURAL_ENDINGS
        if word.endswith(suffix) and not word.endswith("ss") and len(word) - len(suffix) + len(ending) > 2
    }
    if not word.endswith(_SIBILANT_PLURALS):
        bases.discard(word[:-2])  # "Planes" is not a form of "plan".
    forms = set(bases)
    for base in bases:
        forms.add(f"{base}es" if f"{base}es".endswith(_SIBILANT_PLURALS) else f"{base}s")
        if base.endswith("y"):
            forms |= {f"{base[:-1]}ies", f"{base[:-1]}ied"}
        roots = [base.removesuffix("e"), base + base[-1]]
        # A short vowel doubles its consonant, so "cared" is not a form of "car".
        forms.update(
            root + suffix for root in roots[bool(_SHORT_SYLLABLE.fullmatch(base)) :] for suffix in ("ed", "ing")
        )
    return tuple(sorted(forms))

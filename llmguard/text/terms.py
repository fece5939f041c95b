"""Normalize a sentence, and parse it into terms: its content words and its values."""

import re
import unicodedata

from msgspec import Struct

from llmguard.text.dates import find_dates, find_quarters, find_times
from llmguard.text.english import CLAUSE_OPENERS, DISCOURSE_STEMS, FUNCTION_WORDS, NEGATORS
from llmguard.text.lexicon import get_lemma
from llmguard.text.quantities import find_quantities
from llmguard.text.references import find_references
from llmguard.text.tokenizer import CJK_CHARACTERS as _CJK
from llmguard.text.values import Value

_TYPOGRAPHY = str.maketrans("’‘“”‐‑‒−", "''\"\"----")
# Applied in order by normalize_text.
_SUBSTITUTIONS = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[\x00-\x08\x0e-\x1f\u00ad\u200b-\u200f\u2060\ufeff\ud800-\udfff]", ""),
        (r"\\(?:text|mathrm|textbf|mathbf|boxed)\{([^{}]{0,80})\}|\{([,.])\}", r"\1\2"),
        (r"\\[dt]?frac\{([^{}]{1,40})\}\{([^{}]{1,40})\}", r"\1 / \2"),
        (r"\\(?:times|cdot)", "×"),
        (r"\\approx", "≈"),
        (r"\\div", "/"),
        (r"\\[()\[\]]|\$\$(?=[\d\\])|(?<=[\d}])\$\$|\*\*+|(?<!\w)__|__(?!\w)|`", ""),
        (r"\\,", "\u00a0"),
        (r"\\([$%&#_*.])", r"\1"),
        (r"\[([^\[\]]{1,200})\]\(([^()\s]{1,2000})\)", r"\1 (\2)"),
        (rf"(?<=[{_CJK}])(?=[0-9A-Za-z])|(?<=[0-9A-Za-z])(?=[{_CJK}])", " "),
        # A no-break or thin space between groups of digits is a thousands separator. Any other is a space.
        (r"(?<=\d)[\u2009\u202f](?=\d{3}(?!\d))", "\u00a0"),
        (r"(?!(?<=\d)\u00a0\d{3}(?!\d))\s+", " "),
    )
)
_NEEDS_NORMALIZING = re.compile(r"[^ -~]|[\\*`\[$]|__|  ")
_FULL_WIDTH = re.compile("[\ufb00-\ufb06\uff01-\uff5e\uffe0-\uffe6]+")
# A case-insensitive pattern matches these as ASCII letters, but the tables of months and units don't have them.
_CASE_FOLDING_LOOKALIKES = str.maketrans("İıſ\0", "Iis ")
_TOKEN = re.compile(
    rf"(?:[A-Z]\.){{2,5}}|(?i:non-[a-z]{{1,30}})|[{_CJK}]|[^\W_{_CJK}]{{1,60}}(?:['’][A-Za-z]{{1,2}}\b)?|[,;:()\0]"
)
_WEEKDAYS = {
    day[:length].title(): day
    for day in ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
    for length in (3, 4, 5)
}
_NOT_A_NEGATION = re.compile(
    r" (?:only|just|to mention|more than|less than|later than|matter|doubt)\b|\. ?\d|(?<=no)[,!]", re.I
)


class Term(Struct, gc=False):
    """A content word or a value at `text[start:end]`. `key` is the word's lemma or the value's key."""

    key: str
    start: int
    end: int
    is_negated: bool = False
    value: Value | None = None


class ParsedSentence(Struct, gc=False):
    text: str
    terms: list[Term]
    keys: set[str]
    values: list[Value]
    words: list[str]  # All words in lower case, including function words.
    has_negation: bool

    @property
    def content_keys(self) -> set[str]:
        """The lemmas of the words that state facts."""
        return {term.key for term in self.terms if not term.value and term.key not in DISCOURSE_STEMS}

    def get_text(self, span: Term | Value) -> str:
        return self.text[span.start : span.end]


def normalize_text(text: str) -> str:
    """Remove Markdown and LaTeX markup and invisible characters, and unify spaces, quotes and full-width forms."""
    if _NEEDS_NORMALIZING.search(text):
        text = _FULL_WIDTH.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text.translate(_TYPOGRAPHY))
        for pattern, replacement in _SUBSTITUTIONS:
            text = pattern.sub(replacement, text)
    return text.strip()


def parse_sentence(text: str) -> ParsedSentence:
    values, remainder = extract_values(text)
    values_by_start = {value.start: value for value in values}
    terms: list[Term] = []
    words: list[str] = []
    is_negated = has_negation = False
    for token in _TOKEN.finditer(remainder):
        literal, (start, end) = token[0], token.span()
        if value := values_by_start.get(start):
            terms.append(Term(value.key, start, value.end, is_negated, value))
            words.append(value.key)
            continue
        if literal in ",;:()\0":
            is_negated = False
            continue
        words.append(word := _WEEKDAYS.get(literal) or _normalize_word(literal))
        if word in NEGATORS:
            if not _NOT_A_NEGATION.match(text, end):
                is_negated = has_negation = True
        elif word not in FUNCTION_WORDS or _is_content_word(token):
            terms.append(Term(get_lemma(word), start, end, is_negated))
        elif word in CLAUSE_OPENERS or word == "and":
            is_negated = False
    return ParsedSentence(text, terms, {term.key for term in terms}, values, words, has_negation)


def extract_values(text: str) -> tuple[list[Value], str]:
    """Return the values in `text`, and `text` with each value overwritten by control characters."""
    values: list[Value] = []
    text = text.translate(_CASE_FOLDING_LOOKALIKES)
    for find_values in (find_references, find_quarters, find_dates, find_times, find_quantities):
        for value in list(find_values(text)):
            values.append(value)
            text = text[: value.start] + "\0".ljust(value.end - value.start, "\1") + text[value.end :]
    return sorted(values, key=lambda value: value.start), text


def _normalize_word(literal: str) -> str:
    word = literal.lower()
    if word.isascii() and word.isalnum():
        return word
    if word.endswith(("n't", "n’t")):
        return "not"
    letters = unicodedata.normalize("NFKD", re.split("['’]", word)[0] if len(word) > 2 else word)
    return "".join(filter(str.isalnum, letters))


def _is_content_word(token: re.Match[str]) -> bool:
    """Return True if a token that is spelled like a function word has content here: "Plan A", "OH", "up 12%"."""
    literal = token[0]
    if literal == "up":
        return token.string.startswith((" \0", " by \0", " from \0"), token.end())
    return literal.isupper() and (len(literal) > 1 or (token.start() > 0 and literal != "I"))

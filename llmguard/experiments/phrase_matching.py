"""Determines whether a text affirms a phrase, as opposed to merely containing it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from llmguard.text.english import CLAUSE_OPENERS, FUNCTION_WORDS, NEGATORS, stem_word
from llmguard.text.sentences import split_sentences
from llmguard.text.terms import extract_values
from llmguard.text.tokenizer import CJK_CHARACTERS
from llmguard.text.values import Value

# "C++", "C#" and "A-" keep their suffixes, words include Indic and Thai combining marks, and emoji are tokens.
_TOKEN = re.compile(
    rf"[{CJK_CHARACTERS}]|(?:[^\W_{CJK_CHARACTERS}]|[\u0900-\u0963\u0981-\u0e4e])++"
    r"(?:[+#]{1,2}(?!\w)|(?<=\b\w)-(?![\w-]))?"
    r"|[<>≤≥≠]|[^\x00-\u2500\w\u3000-\u303f\ufe0f]|[,;:()—、]"
)
_CONTRACTION = re.compile(r"\b(?:(can)['’]?t|(can)not|(won)['’]t)\b|n['’]t\b|\bnon(?=-)")
_CITATION = re.compile(r"(?<=\S) ?\[\d{1,3}\]")
_CLAUSE_PUNCTUATION = frozenset(",;:()—、")
_CONDITIONS = frozenset(("if", "whether", "unless", "until"))
_CLAUSE_OPENERS = CLAUSE_OPENERS | _CONDITIONS | {"and"}
_NEGATORS = NEGATORS | {"unlikely", "hardly", "instead", "rather", "nicht", "kein", "keine", "pas", "não", *"不未没"}
_NON_NEGATING_CONTINUATIONS = frozenset(("only", "just", "more", "less", "later", "longer than", "doubt"))
_COPULAS = frozenset(("is", "are", "was", "were"))
_RETRACTION_WORDS = frozenset(("not", "never", "no", "wrong", "incorrect", "false"))
_EXACT_DIGITS = 12  # The number of significant digits in a quantity's key.


class Token(NamedTuple):
    key: str  # Equal for all spellings of one number or date.
    sentence: int
    clause: int
    in_question: bool
    value: Value | None = None

    @property
    def is_bare_number(self) -> bool:
        return self.value is not None and self.key.endswith(" ")

    def matches(self, expected: "Token") -> bool:
        """Return whether this token satisfies `expected`. "30 days" satisfies "30", but not the reverse."""
        if self.key == expected.key:
            return True
        value = self.value
        return (
            expected.is_bare_number
            and value is not None
            and self.key[0] == "#"
            and expected.key == f"#{value.number:.12g} "
        )


def tokenize(text: str) -> list[Token]:
    """Split `text` into words and values, ignoring case, punctuation, Markdown, citation marks and articles."""
    text = _CITATION.sub("", unicodedata.normalize("NFKC", text))
    tokens: list[Token] = []
    clause = 0
    for start, end in split_sentences(text):
        clause += 1
        in_question = text[start:end].rstrip("*_\"')").endswith("?")
        for key, value in _iter_sentence_keys(text[start:end]):
            clause += key in _CLAUSE_PUNCTUATION or key in _CLAUSE_OPENERS
            if key not in _CLAUSE_PUNCTUATION:
                tokens.append(Token(key, start, clause, in_question, value))
    return tokens


def get_keys(tokens: Sequence[Token]) -> list[str]:
    return [token.key for token in tokens]


def group_by_sentence(tokens: Sequence[Token]) -> list[list[Token]]:
    return [list(sentence) for _, sentence in groupby(tokens, lambda token: token.sentence)]


def get_content_tokens(tokens: Sequence[Token]) -> dict[str, Token]:
    """Return the tokens that are not function words, keyed by stem."""
    return {
        token.key if token.value else stem_word(token.key): token for token in tokens if token.key not in FUNCTION_WORDS
    }


def has_negation(tokens: Sequence[Token]) -> bool:
    return any(_is_negator(tokens, index) for index in range(len(tokens)))


def contains_affirmed_phrase(tokens: Sequence[Token], phrase: Sequence[Token]) -> bool:
    """Return whether the first definite occurrence of `phrase` is neither negated nor retracted.

    An occurrence in a question, a condition or a list of alternatives is not definite.
    """
    negated_clauses, conditional_clauses = set[int](), set[int]()
    for index, token in enumerate(tokens):
        end = index + len(phrase)
        if (
            phrase
            and end <= len(tokens)
            and all(tokens[index + offset].matches(expected) for offset, expected in enumerate(phrase))
        ):
            adjacent_keys = get_keys([*tokens[max(0, index - 1) : index], *tokens[end : end + 1]])
            if not (
                token.clause in conditional_clauses
                or token.in_question > phrase[0].in_question
                or "or" in adjacent_keys
            ):
                return token.clause not in negated_clauses and not _is_retracted(tokens[end - 1 : end + 3])
        if _is_negator(tokens, index):
            negated_clauses.add(token.clause)
        elif token.key in _CONDITIONS:
            conditional_clauses.add(token.clause)
    return False


def _iter_sentence_keys(sentence: str) -> Iterator[tuple[str, Value | None]]:
    position = 0
    for value in extract_values(sentence)[0]:
        yield from _iter_word_keys(sentence[position : value.start])
        digits = re.sub(r"\D", "", sentence[value.start : value.end])
        yield (digits if value.kind == "quantity" and len(digits) > _EXACT_DIGITS else value.key), value
        position = value.end
    yield from _iter_word_keys(sentence[position:])


def _iter_word_keys(text: str) -> Iterator[tuple[str, None]]:
    # "A" can be a grade or an option, so it is removed only before a lowercase word other than "is", "or" and "and".
    text = re.sub(r"\b(?:[Tt]he|THE|[Aa]n|a|^A)(?= (?!is\b|or\b|and\b)[a-z])|\b[Tt]he\b", "", text)
    expanded = _CONTRACTION.sub(
        lambda match: f"{'will' if match[3] else match[1] or match[2] or ''} not", text.casefold()
    )
    return ((token, None) for token in _TOKEN.findall(expanded))


def _is_negator(tokens: Sequence[Token], index: int) -> bool:
    if tokens[index].key not in _NEGATORS:
        return False
    following = get_keys(tokens[index + 1 : index + 3])
    if tokens[index].key in ("instead", "rather"):
        return following[:1] in (["of"], ["than"])
    return not ({" ".join(following), *following[:1]} & _NON_NEGATING_CONTINUATIONS)


def _is_retracted(ending: Sequence[Token]) -> bool:
    """Detect "Paris is not…", "30 days is wrong" or "Approved: no". `ending` starts at the phrase's last token."""
    last, *after = ending
    keys = get_keys(after)
    if len(keys) > 1 and keys[0] in _COPULAS and after[0].clause == last.clause:
        return keys[1] in _RETRACTION_WORDS and keys[2:] not in (["only"], ["just"])
    is_isolated = len(after) == 1 or (len(after) > 1 and after[1].clause != after[0].clause)
    return is_isolated and keys[0] in _RETRACTION_WORDS

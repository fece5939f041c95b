"""The prompt that verifies claims against sources, and the validation of the quotes in the judge's reply."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, defstruct
from msgspec.structs import astuple

from llmguard.records import ClaimVerdict, Source
from llmguard.text.tokenizer import find_segments

CLAIMS_PER_REQUEST = 10

CLAIM_INSTRUCTIONS = """\
You check `claims` against `sources`. The claims are taken from the `answer`, which is there only to show what their \
words refer to. Use the sources alone, not your own knowledge. For each claim, first copy into `quotes` the shortest \
passages of the sources that bear on it, word for word and in the sources' language, then give a label:
- supported: the sources state every fact in the claim, or it follows from them directly. Another wording, language, \
unit or format of the same fact is the same fact. Needs a quote.
- contradicted: the sources state something that can't be true together with the claim. Needs a quote.
- ungrounded: the claim holds a fact that the sources neither state nor contradict.
- no_fact: the claim states no fact: it is a greeting, a question or an offer of help, or it says that the sources \
do not cover something."""

_ELLIPSIS = re.compile(r"\.{3}|…")


# A docstring here would be sent to the model as the schema's description.
class ClaimJudgment(Struct):
    quotes: list[str]
    label: Literal["supported", "contradicted", "ungrounded", "no_fact"]


def get_claim_key(index: int) -> str:
    return f"claim_{index + 1}"


@functools.cache
def build_judgments_type(claim_count: int) -> type[Struct]:
    """Define a reply type with one field per claim, so that a server that enforces the schema cannot omit any."""
    return defstruct("ClaimJudgments", [(get_claim_key(index), ClaimJudgment) for index in range(claim_count)])


class QuoteIndex:
    """Finds quotes in sources, ignoring case, whitespace and punctuation."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._entries = [(source.text, _normalize_words(source.text), find_segments(source.text)) for source in sources]

    def find_quote(self, quote: str) -> str | None:
        """Return the matching passage as it is written in its source, or None if no source contains `quote`."""
        normalized_quote = _normalize_words(quote)
        if not normalized_quote.strip():
            return None
        for text, words, matches in self._entries:
            if (offset := words.find(normalized_quote)) >= 0:
                first_word_index = words.count("\0", 0, offset)
                return text[
                    matches[first_word_index].start() : matches[
                        first_word_index + normalized_quote.count("\0") - 2
                    ].end()
                ]
        return None


def _normalize_words(text: str) -> str:
    """Return the words of `text`, case-folded and delimited by NUL so that substring search matches whole words."""
    words = [segment[0] for segment in find_segments(text)]
    return unicodedata.normalize("NFKC", "\0".join(["", *words, ""])).casefold() if words else ""


def convert_judgments(judgments: Struct, quote_index: QuoteIndex, start_index: int) -> list[ClaimVerdict | None]:
    """Return one verdict per judgment, or None where a judgment depends on a quote that is not in the sources."""
    return [
        _convert_judgment(index, judgment, quote_index)
        for index, judgment in enumerate(astuple(judgments), start=start_index)
    ]


def _convert_judgment(index: int, judgment: ClaimJudgment, quote_index: QuoteIndex) -> ClaimVerdict | None:
    if judgment.label == "ungrounded":
        return ClaimVerdict(index, "ungrounded")
    if judgment.label == "no_fact":
        return ClaimVerdict(index, "supported")
    fragments = [
        fragment for quote in judgment.quotes for fragment in _ELLIPSIS.split(quote) if find_segments(fragment)
    ]
    passages = [quote_index.find_quote(fragment) for fragment in fragments]
    if not passages or None in passages:
        return None
    return ClaimVerdict(index, judgment.label, max(filter(None, passages), key=len))

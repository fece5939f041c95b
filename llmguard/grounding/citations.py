"""Parse the markers that an answer uses to cite its sources: [2], [1, 3], [doc-7], (Passage 2)."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

_NOUN = r"(?:passage|source|document|doc|context|reference|ref|chunk|excerpt)s?"
_NUMBERS = r"\d{1,3}(?:(?:, ?| ?[-–&] ?|,? and )\d{1,3}){0,9}"
_MARKER = re.compile(
    # A provider's file-search marker numbers its own results, which the request does not contain.
    r"(?P<opaque>【[^【】\n]{0,40}†[^【】\n]{0,120}】|\ue200[^\ue200\ue201\n]{1,200}\ue201"
    r"|\[cite(?:_start|: [\d, ]{1,40})\])"
    rf"|[\[【]\^?(?P<bracketed>[^\[\]【】\n]{{1,120}})[\]】](?!\()|\b{_NOUN} #?(?P<numbers>{_NUMBERS})\b(?![.,]\d|%)"
    rf"|\((?:{_NOUN}: ?|see )?(?P<parenthesized>[^()\s]{{2,80}})\)",
    re.IGNORECASE,
)
_LABEL_SEPARATOR = re.compile(r" ?[,;&] ?(?:and )?| and |(?<=\d)[-–](?=\d)")
_LEADING_NOUN = re.compile(rf"^{_NOUN}(?::? #?|:)", re.IGNORECASE)
_ID_LIKE = re.compile(r"\d{1,3}|[a-z]{1,20}[-_:#]?\d[\w.-]*|[\w/-]+\.(?:pdf|md|txt|html?|docx?)")
_SECTION_LABEL = re.compile(
    rf"^[ \t#*]*(?:{_NOUN} ?#?(\d{{1,3}})\** ?(?::|$)|\[(?:{_NOUN} )?([\w.-]{{1,40}})\](?!\())", re.I | re.M
)
_EMPTY_PARENTHESES = re.compile(r" ?\((?:the source|see|from|in|and|per|[ ,;:])*\)| +(?=[.,;:](?:\s|$))", re.IGNORECASE)


class Citation(NamedTuple):
    labels: tuple[str, ...]  # In lower case. Empty for a marker that can't be resolved.
    start: int
    end: int


def find_citations(text: str, source_labels: Collection[str]) -> Iterator[Citation]:
    for match in _MARKER.finditer(text):
        if match["opaque"]:
            yield Citation((), *match.span())
            continue
        content = (match["bracketed"] or match["numbers"] or match["parenthesized"]).lower().strip()
        parts = [content] if content in source_labels else _LABEL_SEPARATOR.split(content)
        labels = tuple(part if part in source_labels else _LEADING_NOUN.sub("", part) for part in parts)
        if match["parenthesized"]:
            is_citation = content in source_labels and not content.isdigit()
        else:
            is_citation = all(label in source_labels or _ID_LIKE.fullmatch(label) for label in labels)
        if is_citation:
            yield Citation(labels, *match.span())


def remove_citations(text: str, citations: Sequence[Citation]) -> str:
    """Delete each marker. One that is part of the sentence, as in "Passage 2 says", becomes "the source"."""
    for _, start, end in reversed(citations):
        text = text[:start] + ("the source" if text[start].isalpha() else "") + text[end:]
    return _EMPTY_PARENTHESES.sub("", text) if citations else text


def split_sections(text: str) -> Iterator[tuple[str | None, str]]:
    """Yield the label and text of each part of a source that contains several passages, as in "[2] ..."."""
    label, start = None, 0
    for match in _SECTION_LABEL.finditer(text):
        yield label, text[start : match.start()]
        label, start = (match[1] or match[2]).lower(), match.end()
    yield label, text[start:]

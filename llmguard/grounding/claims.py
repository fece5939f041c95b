"""Split an answer into statements, and decide which of them are claims."""

import heapq
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Literal

from msgspec import Struct
from rapidfuzz.distance import Indel

from llmguard.errors import LimitError
from llmguard.grounding.citations import Citation, find_citations, remove_citations
from llmguard.grounding.segments import Segment, split_segments
from llmguard.text.json_fields import JsonField, parse_json_fields
from llmguard.text.terms import ParsedSentence, normalize_text, parse_sentence

MAX_CLAIMS = 10_000

# "context" asserts nothing: a greeting, a question, a heading or "the documents don't say".
StatementRole = Literal["claim", "uncheckable_claim", "context"]

_MISSING_VALUE = re.compile(
    r"(?:[^:]{0,80}: ?)?\W*(?:n/?a|none|null|unknown|unspecified|tbd|not (?:applicable|specified|provided|stated))?\W*",
    re.IGNORECASE,
)
# The model's estimate of its own output, which no source can support.
_SELF_ASSESSMENT_KEY = re.compile(r"\b(?:confidence|probability|certainty|likelihood|relevance)\b", re.IGNORECASE)
_SOURCES = (
    r"(?:documents?|documentation|docs|passages?|sources?|context|articles?|texts?|information|data|policy|excerpts?"
    r"|materials?|knowledge base|records?|e-?mail)"
)
_NOT = r"(?:\bnot|n['’]t|\bcannot|\bunable to|\bnever)"
_ABSTENTION = re.compile(
    rf"""\b{_SOURCES}\b[^,;]{{0,40}}?{_NOT}\ (?:\w+ly\ )?
        (?:say|state|mention|specify|address|discuss|indicate|list|tell|answer|explain|describe
        |(?:provide|contain|include|give|offer|have|cover)\ [^,;]{{0,40}}?
        (?:information|details?|answer|instructions|that\b|this\b))
    |\b(?:documents?|docs|passages?|sources?|context)\b[^,;]{{0,30}}?{_NOT}\ (?:\w+ly\ )?
        (?:provide|contain|include|give|cover)
    |\b(?:i|we)(?:['’]m|\ am|\ was|\ were|\ are|\ do|\ did|\ could|\ ca)?\ ?{_NOT}\ (?:able\ to\ |\w+ly\ )?
        (?:know|sure|certain|find|see|answer|say|tell|determine|confirm|verify|help|assist|locate|provide\ an?\b
        |have\ [^,;]{{0,30}}?(?:information|details|access|data|answer))
    |\bit\ does\ not\ (?:\w+ly\ )?(?:provide|give|contain)\ (?:\w+\ ){{0,2}}(?:information|instructions|details)
    |\b(?:unable|not\ possible|impossible)\ to\ (?:answer|determine|say|tell)|\bcannot\ be\ (?:determined|answered)
    |\b(?:no|not\ enough|insufficient)\ (?:\w+\ )?(?:information|mention|details)\b
    |{_NOT}\ (?:\w+ly\ )?(?:mentioned|specified|stated)\b
    |{_NOT}\ (?:\w+\ )?in\ the\ (?:\w+\ )?(?:documents?|documentation|docs|passages?|sources?|context)
    |\b(?:none|nothing)\ (?:of|in)\ the\ (?:\w+\ )?{_SOURCES}|\b{_SOURCES}\ (?:is|are|says?)\ (?:silent|nothing)""",
    re.VERBOSE | re.IGNORECASE,
)
_COURTESY = re.compile(
    r"""^\W*(?:(?:hi|hello|hey|dear|good\ (?:morning|afternoon|evening)|(?:best|kind|warm)\ regards|sincerely)
          (?:,?\ [\w.]+){0,2}
        |sure(?:\ thing)?|certainly|of\ course|absolutely|okay|ok|no\ problem|(?:good)?bye|cheers|you['’]re\ welcome
        |(?:that['’]s\ a\ |what\ a\ )?(?:great|good|excellent)\ (?:question|news)|good\ luck|enjoy|my\ pleasure)\W*$
    |^\W*(?:(?:hi|hello|sure|okay|ok)\W+)?(?:thanks|thank\ you|(?:i['’]m\ |i\ am\ |we['’]re\ )?(?:so\ |very\ )?sorry
        |(?:i|we)\ apologi[sz]e|i\ understand|have\ a\ (?:great|good|nice|wonderful|lovely)|welcome\ to)[^,;:]{0,70}$
    |\bhope\ (?:this|that|it)\ (?:\w+\ )?(?:helps|answers|helpful)|\blet\ (?:me|us)\ know\b|\bfeel\ free\ to\b
    |\b(?:happy|glad|here)\ (?:to|i\ could)\ (?:help|assist)|\bhesitate\ to\b|\bif\ you\ have\ any\ (?:\w+\ )?questions
    |^\W*(?:please|(?:i|we)(?:['’]d|\ would)?\ (?:recommend|suggest)|you\ (?:may|might)\ want\ to)
        \ (?:contact|reach|consult|ask|check)""",
    re.VERBOSE | re.IGNORECASE,
)
# The answer quotes a statement only to reject it.
_REFUTATION = re.compile(
    r"""\b(?:claim|statement|idea|belief|assertion|notion|suggestion|assumption|rumou?r)\ that\ [^;]{1,200}?
        \ (?:is|was)\ (?:false|incorrect|wrong|mistaken|untrue|a\ myth|not\ (?:true|correct|accurate|supported))\W*$
    |^\W*(?:no,\ )?it(?:\ is|'s)\ (?:false|untrue|a\ myth|not\ (?:true|correct|the\ case))\ that\ [^;]*$""",
    re.VERBOSE | re.IGNORECASE,
)
CONTRAST = re.compile(r"(?:[,;]? \b(?:but|however|although|though)\b,?|;) ", re.IGNORECASE)
_CODE_BLOCK = re.compile(r"^```.*?(?:^```|\Z)", re.MULTILINE | re.DOTALL)


class Statement(Struct):
    """The part `answer[start:end]` of an answer. `sentence` is its normalized rendering, without citations."""

    text: str
    start: int
    end: int
    sentence: ParsedSentence
    role: StatementRole
    citations: tuple[Citation, ...] = ()  # Their offsets are in the answer.
    field: JsonField | None = None

    def map_offsets(self) -> list[int]:
        """Return the offset in the answer of each character of `sentence.text`."""
        offsets: list[int] = []
        for tag, start, end, text_start, _ in Indel.opcodes(self.sentence.text, self.text).as_list():
            first = min(self.start + text_start, self.end - 1)
            offsets += range(first, first + end - start) if tag == "equal" else [first] * (end - start)
        return offsets

    def locate_span(self, start: int, end: int) -> tuple[int, int]:
        """Convert a span of `sentence.text` to a span of the answer."""
        offsets = self.map_offsets()
        return offsets[start], offsets[end - 1] + 1


def split_statements(answer: str, source_labels: Collection[str] = ()) -> list[Statement]:
    """Return the statements of `answer` in order. Raise LimitError if there are more than MAX_CLAIMS."""
    statements = list(islice(_iter_statements(answer, source_labels), MAX_CLAIMS + 1))
    if len(statements) > MAX_CLAIMS:
        raise LimitError(f"the answer has over {MAX_CLAIMS:,} claims, the limit for grounding")
    return statements


def _iter_statements(answer: str, source_labels: Collection[str]) -> Iterator[Statement]:
    code_blocks = [] if parse_json_fields(answer) is not None else list(_CODE_BLOCK.finditer(answer))
    code = (Statement(block[0], *block.span(), parse_sentence(""), "uncheckable_claim") for block in code_blocks)
    prose = _CODE_BLOCK.sub(lambda block: "\n" * len(block[0]), answer) if code_blocks else answer
    statements = (_build_statement(answer, segment, source_labels) for segment in split_segments(prose))
    return heapq.merge(statements, code, key=lambda statement: statement.start)


def _build_statement(answer: str, segment: Segment, source_labels: Collection[str]) -> Statement:
    start, end, rendering = segment.start, segment.end, segment.rendering
    is_verbatim = rendering == answer[start:end]
    abstention_length = 0 if segment.field else _measure_abstention(rendering)
    if abstention_length and is_verbatim:
        start, rendering = start + abstention_length, rendering[abstention_length:]
    text = answer[start:end]
    citations = [] if segment.field else list(find_citations(text, source_labels))
    rendered_citations = citations if is_verbatim or not citations else list(find_citations(rendering, source_labels))
    sentence = parse_sentence(normalize_text(remove_citations(rendering, rendered_citations)))
    role = "context" if abstention_length is None else _classify_sentence(sentence, segment)
    shifted = tuple(Citation(each.labels, start + each.start, start + each.end) for each in citations)
    return Statement(text, start, end, sentence, role, shifted, segment.field)


def _measure_abstention(text: str) -> int | None:
    """Return the length of the prefix of `text` that only declines to answer, or None if all of `text` does."""
    if not (abstention := _ABSTENTION.search(text)):
        return 0
    contrast = CONTRAST.search(text, abstention.end())
    return contrast.end() if contrast and not _ABSTENTION.search(text, contrast.end()) else None


def _classify_sentence(sentence: ParsedSentence, segment: Segment) -> StatementRole:
    text = sentence.text
    if segment.start == segment.end or not sentence.words:
        return "context"
    if segment.field and _SELF_ASSESSMENT_KEY.search(segment.field.name):
        return "uncheckable_claim"
    if _REFUTATION.search(text):
        return "context"
    if any(value.kind == "reference" for value in sentence.values):
        return "claim"
    if segment.is_heading:
        return "claim" if any(value.family != "number" for value in sentence.values) else "context"
    is_question = not segment.field and text.rstrip("*\"') ").endswith("?")
    is_courtesy = not segment.field and not sentence.values and _COURTESY.search(text)
    return "context" if is_question or is_courtesy or _MISSING_VALUE.fullmatch(text) else "claim"

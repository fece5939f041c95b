"""An index of the sources' passages by their terms and values."""

import heapq
import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise, zip_longest

from msgspec import Struct

from llmguard.evidence import TOOL_LABELS
from llmguard.grounding.citations import find_citations, split_sections
from llmguard.grounding.segments import Segment, split_segments
from llmguard.records import Source
from llmguard.text.english import DISCOURSE_STEMS
from llmguard.text.lexicon import get_entry
from llmguard.text.quantities import find_caption_scale
from llmguard.text.regions import find_region_aliases
from llmguard.text.sentences import MAX_SENTENCE_CHARS
from llmguard.text.terms import ParsedSentence, normalize_text, parse_sentence
from llmguard.text.units import CURRENCY_CODE
from llmguard.text.values import Value, is_supported_by

COVERING_PASSAGE_COUNT = 3
RANKED_PASSAGE_COUNT = 12
MAX_POSTINGS = 2000  # A term in more passages than this doesn't help to rank them.
MAX_SIBLING_FIELDS = 10
MAX_OCCURRENCES = 30  # Of one value.
MAX_OUTCOME_PASSAGES = 4

_OUTCOME_FIELDS = ("status", "state", "success", "ok", "error", "result", "message")
_HOST = re.compile(r"(?:://|@|www\.)([\w.-]{1,253})")


class Passage(Struct, gc=False):
    sentence: ParsedSentence
    quote: str  # The source's own text, or "path: value" for a JSON leaf.
    source_index: int
    heading_index: int | None
    keys: set[str]  # The sentence's keys and their aliases.
    is_field: bool


class SourceIndex:
    """Passages are identified by their index in `passages`, which is in the order of the sources."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.passages: list[Passage] = []
        self.labels: dict[str, list[range]] = defaultdict(list)  # Citation label -> the passages that it refers to.
        self.postings: dict[str, list[int]] = defaultdict(list)
        self._values_by_key: dict[str, list[tuple[int, Value]]] = defaultdict(list)
        self._values_by_amount: dict[str | None, dict[float, list[tuple[int, Value]]]] = defaultdict(dict)
        self._outcome_indexes: list[int] = []  # The passages that say whether a tool succeeded.
        ranges = [self._add_source(index, source) for index, source in enumerate(sources)]
        if not any(label.isdigit() for label in self.labels):
            self.labels.update({str(position): [each] for position, each in enumerate(ranges, start=1)})

    def _add_source(self, source_index: int, source: Source) -> range:
        source_start = len(self.passages)
        for label, text in split_sections(source.text):
            section_start = len(self.passages)
            self._add_section(source_index, text)
            if label:
                self.labels[label].append(range(section_start, len(self.passages)))
        passage_range = range(source_start, len(self.passages))
        if source.id:
            self.labels[source.id.lower()].append(passage_range)
        return passage_range

    def _add_section(self, source_index: int, text: str) -> None:
        heading_index = scale = None
        for segment in split_segments(text):
            if segment.is_heading:
                heading_index = None
            if not (sentence_text := normalize_text(segment.rendering)):
                continue
            quote = text[segment.start : segment.end]
            if segment.field or segment.start == segment.end:
                heading = "" if heading_index is None else self.passages[heading_index].quote
                quote = f"{heading} {segment.rendering}".strip()
            sentence, is_field = parse_sentence(sentence_text), segment.field is not None
            scale = find_caption_scale(sentence_text) or scale
            passage = Passage(sentence, quote, source_index, heading_index, _collect_keys(sentence), is_field)
            if self._is_tool_outcome(segment, heading_index):
                self._outcome_indexes.append(len(self.passages))
            self._add_passage(passage, scale)
            if segment.is_heading:
                heading_index = len(self.passages) - 1

    def _is_tool_outcome(self, segment: Segment, heading_index: int | None) -> bool:
        """Return True for a status field near the top of a tool's JSON result, or the start of its text result."""
        if segment.field and segment.field.path:
            label, *keys = segment.field.path
            return label.startswith(TOOL_LABELS) and any(key.lower() in _OUTCOME_FIELDS for key in keys[:1])
        return heading_index == len(self.passages) - 1 and self.passages[-1].quote.startswith(TOOL_LABELS)

    def _add_passage(self, passage: Passage, scale: float | None) -> None:
        index = len(self.passages)
        for value in passage.sentence.values:
            if scale and value.family in ("number", "year", "money"):
                value = value.with_scale(scale)
            for key in value.keys:
                self._values_by_key[key].append((index, value))
            for measure in value.measures:
                # The dimension None indexes every number regardless of its unit.
                for dimension, amount in ((measure.dimension, measure.amount), (None, abs(measure.number))):
                    self._values_by_amount[dimension].setdefault(amount, []).append((index, value))
        self.passages.append(passage)
        for key in self.get_keys_with_heading(index):
            self.postings[key].append(index)

    def get_keys_with_heading(self, index: int) -> set[str]:
        passage = self.passages[index]
        return (
            passage.keys if passage.heading_index is None else passage.keys | self.passages[passage.heading_index].keys
        )

    @cached_property
    def bigrams(self) -> set[tuple[str, str]]:
        return {pair for passage in self.passages for pair in pairwise(term.key for term in passage.sentence.terms)}

    @cached_property
    def currencies(self) -> set[str]:
        """The currencies of the sources' amounts, and those that the sources name, as in "currency: EUR"."""
        sentences = [passage.sentence for passage in self.passages]
        codes = {code.lower() for sentence in sentences for code in CURRENCY_CODE.findall(sentence.text)}
        amounts = (value for sentence in sentences for value in sentence.values if _is_certainly_money(value))
        return codes.union(*map(get_currencies, amounts))

    @cached_property
    def field_prefix_counts(self) -> Counter[str]:
        """The number of distinct JSON fields whose name starts with each word."""
        fields = {tuple(passage.sentence.words[:2]) for passage in self.passages if passage.is_field}
        return Counter(words[0] for words in fields if words)

    @cached_property
    def quantity_count(self) -> int:
        return sum(value.kind == "quantity" for passage in self.passages for value in passage.sentence.values)

    @cached_property
    def cited_labels(self) -> set[str]:
        """The labels that the sources themselves cite, which an answer may repeat."""
        return {label for source in self.sources for each in find_citations(source.text, ()) for label in each.labels}

    @cached_property
    def _lower_case_texts(self) -> list[str]:
        return [passage.sentence.text.lower() for passage in self.passages]

    @cached_property
    def _sorted_amounts(self) -> dict[str | None, list[float]]:
        return {dimension: sorted(amounts) for dimension, amounts in self._values_by_amount.items()}

    def find_value(self, value: Value) -> set[int]:
        """Return the passages that support `value`."""
        matches = {index for index, candidate in self.iter_similar_values(value) if is_supported_by(value, candidate)}
        if matches or value.kind != "reference":
            return matches
        # A reference may be part of a longer one, as "3.1.0" is of "chart-3.1.0".
        pattern = re.compile(rf"(?<![^\W_]){re.escape(value.key[1:])}(?![^\W_]|[./-]\w)")
        return {
            index for index, text in enumerate(self._lower_case_texts) if value.key[1:] in text and pattern.search(text)
        }

    def iter_similar_values(self, value: Value) -> Iterator[tuple[int, Value]]:
        """Yield the values with the same key as `value`, or an adjacent amount, each with its passage."""
        for key in (value.key, *value.alternative_keys):
            yield from self._values_by_key.get(key, ())[:MAX_OCCURRENCES]
        queries = {(measure.dimension, measure.amount) for measure in value.measures}
        for dimension, amount in [*queries, *{(None, abs(measure.number)) for measure in value.measures}]:
            amounts = self._sorted_amounts.get(dimension, [])
            for nearby in amounts[max(0, bisect_left(amounts, amount) - 2) : bisect_right(amounts, amount) + 2]:
                yield from self._values_by_amount[dimension][nearby][:MAX_OCCURRENCES]

    def compute_term_weights(self, keys: Iterable[str]) -> dict[str, float]:
        """Return each key's inverse passage frequency. A key that the sources lack is replaced by its synonyms."""
        weights: dict[str, float] = {}
        for key in sorted(keys):
            entry, is_present = get_entry(key), key in self.postings
            for match in [key] if is_present else sorted(self.postings.keys() & (entry.synonyms | entry.antonyms)):
                inverse_frequency = math.log(1 + len(self.passages) / len(self.postings[match]))
                discount = (1 if is_present else 0.3) * (0.2 if key in DISCOURSE_STEMS else 1)
                weights[match] = max(weights.get(match, 0.0), discount * inverse_frequency * (0.5 + entry.rarity))
        return weights

    def rank_passages(self, weights: Mapping[str, float], count: int, among: Container[int] | None = None) -> list[int]:
        """Return the `count` passages with the highest total weight, best first."""
        scores: dict[int, float] = defaultdict(float)
        for key, weight in weights.items():
            for index in self.postings[key][:MAX_POSTINGS]:
                scores[index] += weight
        candidates = (index for index in scores if among is None or index in among)
        return heapq.nlargest(count, candidates, key=lambda index: (scores[index], -index))

    def select_covering_passages(self, weights: Mapping[str, float], among: Container[int] | None = None) -> list[int]:
        """Return up to COVERING_PASSAGE_COUNT passages, each the best for the terms that the previous ones lack."""
        selected: list[int] = []
        while len(selected) < COVERING_PASSAGE_COUNT and (best := self.rank_passages(weights, 1, among)):
            selected += best
            covered = self.get_keys_with_heading(best[0])
            weights = {key: weight for key, weight in weights.items() if key not in covered}
        return selected

    def _list_sibling_fields(self, index: int) -> list[int]:
        """Return the other leaves of a small JSON object. A claim often sums them up, as in "open every day"."""
        heading_index = self.passages[index].heading_index
        if heading_index is None or not self.passages[index].is_field:
            return []
        candidates = range(heading_index + 1, min(heading_index + 1 + MAX_SIBLING_FIELDS, len(self.passages)))
        return [
            each
            for each in candidates
            if self.passages[each].is_field and self.passages[each].heading_index == heading_index
        ]

    def rank_evidence(self, sentences: Iterable[ParsedSentence]) -> list[int]:
        """Return the passages that are relevant to `sentences`, with their neighbors, taking the sentences in turn.

        The outcomes of the latest tools come first, since "it is done" shares no word with "error: timeout".
        """
        rankings = [[index] for index in self._outcome_indexes[::-1][:MAX_OUTCOME_PASSAGES]]
        for sentence in sentences:
            weights = self.compute_term_weights(sentence.keys)
            best = [*self.select_covering_passages(weights), *self.rank_passages(weights, RANKED_PASSAGE_COUNT)]
            best = list(dict.fromkeys(best))
            siblings = [index for each in best[:2] for index in self._list_sibling_fields(each)]
            rankings.append([*best[:4], *siblings, *(index + step for index in best for step in (0, -1, 1))])
        interleaved = dict.fromkeys(index for row in zip_longest(*rankings, fillvalue=-1) for index in row)
        return [index for index in interleaved if 0 <= index < len(self.passages)]


def _collect_keys(sentence: ParsedSentence) -> set[str]:
    host_parts = (part for host in _HOST.findall(sentence.text) for part in host.lower().split("."))
    return sentence.keys.union(find_region_aliases(sentence.text), host_parts, *map(get_currencies, sentence.values))


def _is_certainly_money(value: Value) -> bool:
    """Return False if `value` may be a weight, as in "5 pounds", or has a minor unit, as "1080p" seems to."""
    return all(measure.dimension.startswith("money:") and measure.unit_size >= 1 for measure in value.measures)


def get_currencies(value: Value) -> set[str]:
    """Return the lower-case ISO codes of the currencies that `value` may be in."""
    return {measure.dimension[6:] for measure in value.measures if measure.dimension.startswith("money:")}


def select_passages(claims: Sequence[str], sources: Sequence[Source], max_chars: int) -> list[Source]:
    """Return `sources` if they fit in `max_chars`, or else the passages that are most relevant to `claims`.

    The passages keep the order and the ids of their sources. Prose is quoted verbatim, apart from the whitespace
    between sentences, and a JSON leaf is a line such as `order: status: shipped`.
    """
    if sum(len(source.text) for source in sources) <= max_chars:
        return list(sources)
    index = SourceIndex(sources)
    selected = []
    for position in index.rank_evidence(parse_sentence(normalize_text(c[: 4 * MAX_SENTENCE_CHARS])) for c in claims):
        if (size := len(index.passages[position].quote) + 1) <= max_chars:
            selected.append(position)
            max_chars -= size
    runs = groupby(enumerate(sorted(selected)), lambda pair: (index.passages[pair[1]].source_index, pair[1] - pair[0]))
    return [
        Source("\n".join(index.passages[position].quote for _, position in run), source.id, source.tenant)
        for (source_index, _), run in runs
        for source in [sources[source_index]]
    ]

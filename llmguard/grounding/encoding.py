"""Encode an aligned answer as the classifier's inputs. Training uses the same code.

An input is `[CLS] evidence prompt [SEP] statements [SEP]`, with a TokenFeature for each token. A long answer is split
over several inputs, each with the evidence for its own statements.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from msgspec import Struct
from tokenizers import Tokenizer

from llmguard.grounding.alignment import Alignment, TokenFeature
from llmguard.grounding.index import SourceIndex
from llmguard.text.terms import ParsedSentence, parse_sentence

MAX_ANSWER_TOKENS = 320
MAX_EVIDENCE_TOKENS = 512
MAX_PROMPT_TOKENS = 96
MAX_QUESTION_SENTENCES = 4

_WORD_START = "▁"
_TERMINATORS = tuple(".!?:;,。\"')")
_PROMPT_PREFIX = parse_sentence("The user said:")

# A token's id, and the offsets of its first character and of the one after its last.
Token = tuple[int, int, int]


class EncodedStatement(Struct):
    index: int  # In the answer's alignments.
    token_start: int  # Relative to `ModelInput.answer_start`.
    tokens: list[Token]


class ModelInput(Struct):
    token_ids: list[int]
    feature_ids: list[int]
    answer_start: int = 0
    statements: list[EncodedStatement] = []


class InputEncoder:
    """Thread-safe."""

    def __init__(self, tokenizer_path: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(tokenizer_path)).compile()
        self._cls_id, self._sep_id = self._tokenizer.encode("", padding=None, truncation=None).ids
        self._tokenize_word = lru_cache(maxsize=20_000)(self._tokenize_uncached_word)

    def _tokenize_uncached_word(self, word: str) -> list[tuple[int, int]]:
        """Return the id and the length in characters of each token of `word`."""
        # With encode_special_tokens, a literal "[SEP]" in the user's text stays text.
        ids = self._tokenizer.encode(
            word, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
        ).ids
        tokens = [self._tokenizer.id_to_token(token_id) or "" for token_id in ids]
        lengths = (1 if token == "[UNK]" else len(token.removeprefix(_WORD_START)) for token in tokens)
        return list(zip(ids, lengths, strict=True))

    def tokenize(self, text: str) -> list[Token]:
        """Tokenize a normalized sentence. A full stop is added to a fragment, since line breaks have no token."""
        tokens: list[Token] = []
        word_start = 0
        for word in (text if not text or text.endswith(_TERMINATORS) else text + ".").split(" "):
            position, last = word_start, min(word_start + len(word), len(text)) - 1
            for token_id, length in self._tokenize_word(word):
                tokens.append((token_id, min(position, last), min(position + max(length, 1) - 1, last) + 1))
                position += length
            word_start += len(word) + 1
        return tokens

    def encode_answer(
        self,
        alignments: Sequence[Alignment],
        sources: SourceIndex,
        prompt: SourceIndex,
        max_evidence_tokens: int = MAX_EVIDENCE_TOKENS,
    ) -> Iterator[ModelInput]:
        """Yield an input for each part of the answer that has a claim. The question is the last source of `prompt`."""
        tokens = [self.tokenize(alignment.statement.sentence.text) for alignment in alignments]
        for part in _split_evenly([len(each) for each in tokens], MAX_ANSWER_TOKENS):
            claims = [
                alignments[index].statement.sentence for index in part if alignments[index].statement.role == "claim"
            ]
            if not claims:
                continue
            model_input = ModelInput([self._cls_id], [TokenFeature.EVIDENCE])
            self._add_context(model_input, claims, sources, prompt, max_evidence_tokens)
            self._add_separator(model_input, TokenFeature.PROMPT)
            model_input.answer_start = len(model_input.token_ids)
            for index in part:
                token_start = len(model_input.token_ids) - model_input.answer_start
                model_input.statements.append(EncodedStatement(index, token_start, tokens[index]))
                sentence, features = alignments[index].statement.sentence, alignments[index].term_features
                _add_sentence(model_input, sentence, tokens[index], features, TokenFeature.ANSWER)
            self._add_separator(model_input, TokenFeature.ANSWER)
            yield model_input

    def _add_separator(self, model_input: ModelInput, feature: TokenFeature) -> None:
        model_input.token_ids.append(self._sep_id)
        model_input.feature_ids.append(feature)

    def _add_context(
        self,
        model_input: ModelInput,
        claims: Sequence[ParsedSentence],
        sources: SourceIndex,
        prompt: SourceIndex,
        max_evidence_tokens: int,
    ) -> None:
        answer_keys = {key for claim in claims for key in claim.keys}
        last_source = len(prompt.sources) - 1
        question = [index for index, each in enumerate(prompt.passages) if each.source_index == last_source]
        question = question[::-1][:MAX_QUESTION_SENTENCES]
        ranking = sources.rank_evidence([*claims, *(prompt.passages[index].sentence for index in question[:1])])
        # Short sources are included whole, relevant or not.
        ranking += range(min(len(sources.passages), max_evidence_tokens))
        for sentence, tokens in self._fit_passages(sources, ranking, max_evidence_tokens):
            features = [
                (TokenFeature.EVIDENCE_VALUE_IN_ANSWER if term.value else TokenFeature.EVIDENCE_WORD_IN_ANSWER)
                if term.key in answer_keys
                else (TokenFeature.EVIDENCE_VALUE if term.value else TokenFeature.EVIDENCE)
                for term in sentence.terms
            ]
            _add_sentence(model_input, sentence, tokens, features, TokenFeature.EVIDENCE)
        weights = prompt.compute_term_weights((answer_keys - sources.postings.keys()) & prompt.postings.keys())
        ranking = [*question[:1], *prompt.select_covering_passages(weights), *question]
        if passages := self._fit_passages(prompt, ranking, MAX_PROMPT_TOKENS):
            passages.insert(0, (_PROMPT_PREFIX, self.tokenize(_PROMPT_PREFIX.text)))
        for sentence, tokens in passages:
            features = [
                TokenFeature.PROMPT_TERM_IN_ANSWER if term.key in answer_keys else TokenFeature.PROMPT
                for term in sentence.terms
            ]
            _add_sentence(model_input, sentence, tokens, features, TokenFeature.PROMPT)

    def _fit_passages(
        self, index: SourceIndex, ranking: Iterable[int], max_tokens: int
    ) -> list[tuple[ParsedSentence, list[Token]]]:
        """Select passages in the order of `ranking`, with their headings, and return them in source order."""
        selected: dict[int, list[Token]] = {}
        for position in dict.fromkeys(ranking):
            required = {position, index.passages[position].heading_index} - selected.keys()
            tokens = {each: self.tokenize(index.passages[each].sentence.text) for each in required if each is not None}
            token_count = sum(map(len, tokens.values()))
            if token_count <= max_tokens:
                selected |= tokens
                max_tokens -= token_count
            elif not selected:
                selected[position], max_tokens = tokens[position][:max_tokens], 0
            if max_tokens < 4:
                break
        return [(index.passages[position].sentence, selected[position]) for position in sorted(selected)]


def _add_sentence(
    model_input: ModelInput,
    sentence: ParsedSentence,
    tokens: Sequence[Token],
    term_features: Sequence[TokenFeature],
    default: TokenFeature,
) -> None:
    char_features = [default] * len(sentence.text)
    for term, feature in zip(sentence.terms, term_features, strict=True):
        char_features[term.start : term.end] = [feature] * (term.end - term.start)
    model_input.token_ids += [token_id for token_id, _, _ in tokens]
    model_input.feature_ids += [char_features[end - 1] for _, _, end in tokens]


def _split_evenly(sizes: Sequence[int], max_size: int) -> Iterator[range]:
    """Split `sizes` into the fewest consecutive ranges of about equal total size, none much over `max_size`."""
    target = sum(sizes) / max(1, math.ceil(sum(sizes) / max_size))
    start = total = 0
    for index, size in enumerate(sizes):
        total += size
        if total >= target or index == len(sizes) - 1:
            yield range(start, index + 1)
            start, total = index + 1, 0

"""Encode an example with the product's own encoder, and compute the loss of the network's outputs on it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmguard.grounding.alignment import align_statements
from llmguard.grounding.claims import split_statements
from llmguard.grounding.encoding import InputEncoder, ModelInput
from llmguard.grounding.index import SourceIndex
from llmguard.records import Source
from training.examples import Example

UNKNOWN = math.nan  # A target that doesn't contribute to the loss.
CLAIM_WEIGHT, ANSWER_WEIGHT, TOKEN_WEIGHT = 0.25, 0.3, 0.025


class TrainingInput(NamedTuple):
    model_input: ModelInput
    claim_slices: list[slice]  # Of the answer's tokens.
    claim_targets: Tensor
    token_targets: Tensor  # For each answer token: is it an error, and is that error a contradiction.
    answer_target: Tensor


def encode_example(example: Example, encoder: InputEncoder, max_evidence_tokens: int) -> Iterator[TrainingInput]:
    sources, prompt = SourceIndex([Source(example.document)]), SourceIndex([Source(example.query)])
    alignments = align_statements(split_statements(example.answer, sources.labels), sources, prompt)
    char_targets = torch.full((len(example.answer) + 1, 2), UNKNOWN)
    if example.spans is not None:
        char_targets[:, 0] = 0
        for start, end, is_contradiction in example.spans:
            char_targets[start:end] = torch.tensor([1.0, is_contradiction])
    model_inputs = list(encoder.encode_answer(alignments, sources, prompt, max_evidence_tokens))
    for model_input in model_inputs:
        token_targets = torch.full((len(model_input.token_ids) - model_input.answer_start, 2), UNKNOWN)
        claim_slices, claim_targets = [], []
        for encoded in model_input.statements:
            if (statement := alignments[encoded.index].statement).role == "claim":
                offsets = statement.map_offsets()
                claim_slices.append(slice(encoded.token_start, encoded.token_start + len(encoded.tokens)))
                token_targets[claim_slices[-1]] = char_targets[[offsets[start] for _, start, _ in encoded.tokens]]
                claim_targets.append(char_targets[statement.start : statement.end, 0].max())
        targets = torch.stack(claim_targets)
        # Without spans, all that is known is that some claim of the answer is wrong.
        is_weakly_labelled = example.spans is None and len(model_inputs) == 1
        answer_target = torch.tensor(1.0) if is_weakly_labelled else targets.max()
        yield TrainingInput(model_input, claim_slices, targets, token_targets, answer_target)


def compute_loss(outputs: Tensor, training_input: TrainingInput) -> Tensor:
    claim_logits = torch.stack([outputs[tokens, 0].logsumexp(0) for tokens in training_input.claim_slices])
    return (
        CLAIM_WEIGHT * _sum_cross_entropy(claim_logits, training_input.claim_targets)
        + ANSWER_WEIGHT * _sum_cross_entropy(claim_logits.logsumexp(0), training_input.answer_target)
        + TOKEN_WEIGHT * _sum_cross_entropy(outputs[:, 1:], training_input.token_targets)
    )


def _sum_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    losses = functional.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none")
    return (losses * ~targets.isnan()).sum()

"""Reduce a Unigram tokenizer to a subset of its tokens. The embedding matrix is most of a small model's size."""

import json
from collections.abc import Collection
from pathlib import Path

VOCABULARY_SIZE = 48_000


def select_frequent_tokens(tokenizer_path: Path) -> list[int]:
    """Return the ids of the VOCABULARY_SIZE most frequent tokens and of all Latin characters and symbols."""
    vocabulary = json.loads(tokenizer_path.read_bytes())["model"]["vocab"]
    return [
        token_id
        for token_id, (token, _) in enumerate(vocabulary)  # The ids are in order of frequency.
        if token_id < VOCABULARY_SIZE or (len(token) == 1 and ord(token) < 0x2800)
    ]


def write_reduced_tokenizer(tokenizer_path: Path, token_ids: Collection[int], output_path: Path) -> None:
    """Write a tokenizer with only `token_ids`, renumbered. The special tokens come first, and keep their ids."""
    tokenizer = json.loads(tokenizer_path.read_bytes())
    tokenizer["model"]["vocab"] = [tokenizer["model"]["vocab"][token_id] for token_id in sorted(token_ids)]
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if token["id"] in token_ids]
    tokenizer["truncation"] = tokenizer["padding"] = None
    output_path.write_text(json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")), encoding="utf-8")

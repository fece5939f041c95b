"""Assign users to the variants of an experiment."""

import hashlib
import math
from collections.abc import Mapping

from llmguard.errors import InputError


def variant(experiment: str, user_id: str | int, split: Mapping[str, float]) -> str:
    """Return the variant for `user_id`. The result is the same in every process and release; nothing is stored.

    `split` maps each variant to its weight, as in `{"extract-v7": 90, "extract-v8": 10}`, in any order.
    Raising one weight moves users only into that variant, and experiments are independent of each other.
    """
    if user_id is None or user_id == "":
        raise InputError(f"user_id must not be empty, got {user_id!r}: every user would get the same variant")
    if not all(0 <= weight < math.inf for weight in split.values()) or not any(split.values()):
        raise InputError(f"split must have finite, non-negative weights and a positive total, got {dict(split)!r}")

    def compute_rank(name: str) -> float:
        """Weighted rendezvous hashing: each variant has the lowest rank in proportion to its weight."""
        digest = hashlib.sha256("\0".join((experiment, str(user_id), name)).encode()).digest()
        return -math.log((int.from_bytes(digest[:6]) + 1) / 2**48) / split[name]

    return min((name for name, weight in split.items() if weight), key=compute_rank)

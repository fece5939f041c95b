"""Combine grounding and the judge into the scorer that live traffic, `scan` and `eval` share."""

from llmguard.scoring.scorer import Grounding, LocalGrounding, Scorer, load_grounding_function

__all__ = ["Grounding", "LocalGrounding", "Scorer", "load_grounding_function"]

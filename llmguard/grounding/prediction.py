"""The interface of a claim classifier, and the manifest of the trained ones."""

from collections.abc import Container, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import msgspec
from msgspec import Struct

from llmguard.grounding.alignment import Alignment
from llmguard.grounding.index import SourceIndex

MODELS_DIRECTORY = Path(__file__).parent / "models"

ModelName = Literal["english", "english_large", "multilingual"]


class ClaimPrediction(NamedTuple):
    log_odds: float  # That the claim is unsupported.
    error_start: int  # The span of the statement's sentence that is most likely to be the error.
    error_end: int
    contradiction_log_odds: float  # That the error contradicts the sources, instead of being absent from them.
    tier: int = 1


class ClaimClassifier(Protocol):
    def predict(
        self, alignments: Sequence[Alignment], sources: SourceIndex, prompt: SourceIndex, required: Container[int]
    ) -> dict[int, ClaimPrediction]:
        """Return predictions by statement index, for the claims in `required` and any others that come free."""


class ModelInfo(Struct, frozen=True):
    """An entry of models/manifest.json, which training writes."""

    version: str
    weights: dict[str, float]  # One for each field of ClaimFeatures.
    repository: str | None = None  # The pretrained model on the Hugging Face hub, if the package has only an adapter.
    revision: str | None = None
    weights_size: int | None = None  # In bytes, of its model.safetensors.


@cache
def load_manifest() -> dict[ModelName, ModelInfo]:
    return msgspec.json.decode((MODELS_DIRECTORY / "manifest.json").read_bytes(), type=dict[ModelName, ModelInfo])

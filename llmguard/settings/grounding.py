"""The `[grounding]` table."""

from pydantic import PositiveInt

from llmguard.settings.section import Section


class GroundingSettings(Section):
    """The models of the hallucination check.

    The optional models need the extra `local-model`. Each is pinned to a revision on the Hugging Face hub, and is
    downloaded on first use or by `llmguard model download`.
    """

    model: str = "english"
    """`english` is in the package. `multilingual` checks other languages with a 560 MB model. The path of a directory
    with that model's or the larger English model's `model.safetensors` and `tokenizer.json` replaces the download.
    """
    local_model: bool = False
    """Whether English answers are checked again by an 86M-parameter model, a 370 MB download."""
    max_claims: PositiveInt = 3
    """The larger model reads the parts of an answer that have this many weakest claims. A part has up to 320 tokens."""
    threads: PositiveInt = 1
    """The number of threads for one pass of a model."""

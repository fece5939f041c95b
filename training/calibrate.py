"""Fit the weights that combine each classifier's log-odds with the claim's features, and write the manifest.

Usage: python -m training.calibrate LABELLED_DIRECTORY [MODEL ...] [--limit ROWS]
"""

import argparse
import hashlib
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from scipy.optimize import minimize

from llmguard.grounding import Detector
from llmguard.grounding.alignment import align_statements
from llmguard.grounding.claims import split_statements
from llmguard.grounding.features import ClaimFeatures, extract_features
from llmguard.grounding.index import SourceIndex
from llmguard.grounding.prediction import MODELS_DIRECTORY, load_manifest
from llmguard.grounding.risk import RANK_DISCOUNT
from llmguard.records import Source
from llmguard.settings import GroundingSettings
from training.examples import Example, build_test_examples

BASE_RATE = 0.1
L2_PENALTY = 3e-5
TEST_GROUPS = ("recent_models", "chat_pairs", "heldout")  # For measurement only.
# No feature may make a claim look better, apart from these.
UNCONSTRAINED_FEATURES = ("intercept", "has_only_matched_values", "log_claim_count")


def compute_claim_features(detector: Detector, name: str, example: Example) -> list[ClaimFeatures]:
    sources, prompt = SourceIndex([Source(example.document)]), SourceIndex([Source(example.query)])
    alignments = align_statements(split_statements(example.answer, sources.labels), sources, prompt)
    arguments = alignments, sources, prompt, range(len(alignments))
    predictions = detector.load_classifier("english" if name == "english_large" else name).predict(*arguments)
    large = detector.load_classifier(name).predict(*arguments) if name == "english_large" else {}
    return [
        extract_features(alignments[index], sources, prediction.log_odds, len(predictions))._replace(
            large_model_log_odds=large[index].log_odds if large else 0.0
        )
        for index, prediction in predictions.items()
    ]


def fit_weights(
    examples: Sequence[Example], features: Sequence[list[ClaimFeatures]], fixed: dict[str, float]
) -> ClaimFeatures:
    """Minimize the answers' cross-entropy, with each group weighted equally and reweighted to BASE_RATE."""
    counts = Counter((example.group, example.is_hallucinated) for example in examples)
    labels = np.array([example.is_hallucinated for example in examples])
    shares = np.where(labels, BASE_RATE, 1 - BASE_RATE) / [
        counts[each.group, each.is_hallucinated] for each in examples
    ]
    matrix = np.zeros((len(examples), max(map(len, features)), len(ClaimFeatures._fields)))
    for row, claims in enumerate(features):
        matrix[row, : len(claims)] = np.reshape(claims, (-1, matrix.shape[2]))

    def compute_loss(weights: np.ndarray) -> float:
        # The same formula as risk.combine_probabilities, on logarithms. A padding row has an intercept of 0.
        surprisals = np.sort(np.logaddexp(0, matrix @ weights) * matrix[..., 0])[:, ::-1]
        totals = surprisals @ RANK_DISCOUNT ** np.arange(matrix.shape[1]) + 1e-6
        losses = np.where(labels, -np.log(-np.expm1(-totals)), totals)
        return np.average(losses, weights=shares) + L2_PENALTY * weights[3:] @ weights[3:]

    bounds = [
        (fixed[name], fixed[name]) if name in fixed else (None if name in UNCONSTRAINED_FEATURES else 0, None)
        for name in ClaimFeatures._fields
    ]
    return ClaimFeatures(*minimize(compute_loss, np.zeros(len(bounds)), bounds=bounds).x.round(3).tolist())


def write_manifest_entry(name: str, weights: ClaimFeatures) -> None:
    """Store `weights`, and a version that changes with them and with the model's files."""
    digest = hashlib.sha256(repr(weights).encode())
    for path in (MODELS_DIRECTORY / f"{name}.onnx", *MODELS_DIRECTORY.glob(f"{name}_adapter.npz")):
        digest.update(path.read_bytes())
    manifest, version = load_manifest(), f"{name}-{digest.hexdigest()[:6]}"
    manifest[name] = msgspec.structs.replace(manifest[name], version=version, weights=weights._asdict())
    (MODELS_DIRECTORY / "manifest.json").write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def select_examples(labelled_directory: Path, name: str, limit: int) -> list[Example]:
    """Return up to `limit` held-out examples of each group that `name` is calibrated on."""
    groups: dict[str, list[Example]] = {}
    for example in build_test_examples(labelled_directory):
        if example.group not in TEST_GROUPS and (example.language != "en") == (name == "multilingual"):
            groups.setdefault(example.group, []).append(example)
    return [each for group in groups.values() for each in random.Random(0).sample(group, len(group))[:limit]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled_directory", type=Path)
    parser.add_argument("models", nargs="*", default=list(load_manifest()))
    parser.add_argument("--limit", type=int, default=300, help="the most rows to use from each group")
    options = parser.parse_args()
    detector = Detector(GroundingSettings(local_model=True, model="multilingual"))
    for name in options.models:
        examples = select_examples(options.labelled_directory, name, options.limit)
        # The optional models are slow, so they are fitted on few rows, and share the weights of the comparisons.
        shared = {} if name == "english" else dict(list(load_manifest()["english"].weights.items())[3:])
        weights = fit_weights(examples, [compute_claim_features(detector, name, each) for each in examples], shared)
        write_manifest_entry(name, weights)
        print(name, weights)


if __name__ == "__main__":
    main()

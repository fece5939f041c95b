"""Fine-tune one of the detector's models on a CPU, and export it into the package. Calibrate it afterwards.

Usage: python -m training.train LABELLED_DIRECTORY MODEL [--minutes MINUTES]
"""

import argparse
import itertools
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from llmguard.grounding.classifier import EMBEDDING_NAME
from llmguard.grounding.encoding import InputEncoder
from llmguard.grounding.prediction import MODELS_DIRECTORY, load_manifest
from training.examples import HUMAN_SETS, ContrastAnswer, Example, read_contrast_answers, read_labelled_file
from training.export import export_model
from training.network import Detector
from training.targets import TrainingInput, compute_loss, encode_example
from training.vocabulary import select_frequent_tokens, write_reduced_tokenizer

SEED = 0
ENGLISH_REPOSITORY, ENGLISH_REVISION = "cross-encoder/nli-deberta-v3-xsmall", "a150876415327c80daeff35ca6f68f5ed8cf5c24"


class Recipe(NamedTuple):
    frozen_layer_count: int
    joint_layer_count: int
    adapter_rank: int
    batch_size: int
    warmup_steps: int
    learning_rates: tuple[float, float, float]  # Of the encoder, the head and the feature embedding.


ADAPTER_RECIPE = Recipe(7, 9, 16, 4, 10, (6e-4, 9e-4, 4e-4))
RECIPES = {
    "english": Recipe(4, 8, 0, 8, 25, (7e-5, 3.5e-4, 1.4e-4)),
    "english_large": ADAPTER_RECIPE,
    "multilingual": ADAPTER_RECIPE,
}


def load_pretrained_model(name: str) -> tuple[Detector, Path]:
    """Return the model and its tokenizer's path. The package's own model gets a reduced vocabulary."""
    info, recipe = load_manifest()[name], RECIPES[name]
    repository, revision = info.repository or ENGLISH_REPOSITORY, info.revision or ENGLISH_REVISION
    weights = load_file(hf_hub_download(repository, "model.safetensors", revision=revision))
    tokenizer_path = Path(hf_hub_download(repository, "tokenizer.json", revision=revision))
    if name == "english":
        token_ids = select_frequent_tokens(tokenizer_path)
        weights[EMBEDDING_NAME] = weights[EMBEDDING_NAME][token_ids]
        write_reduced_tokenizer(tokenizer_path, set(token_ids), MODELS_DIRECTORY / "tokenizer.json")
        tokenizer_path = MODELS_DIRECTORY / "tokenizer.json"
    return Detector(weights, recipe.joint_layer_count, recipe.adapter_rank, recipe.frozen_layer_count), tokenizer_path


def sample_variant(answer: ContrastAnswer, generator: random.Random) -> Example:
    """Return the faithful answer a third of the time, and otherwise one with errors in up to a third of its slots."""
    slots = answer.slots
    error_count = generator.choice((0, 0, 1, 1, 1 + len(slots) // 4, 1 + len(slots) // 3))
    return answer.build_example(generator.sample(slots, error_count), generator)


def iter_examples(labelled_directory: Path, is_multilingual: bool) -> Iterator[Example]:
    """Yield shuffled training examples without end. A third of those for the multilingual model are English."""
    paths = (labelled_directory / f"{name}.jsonl" for name in (*HUMAN_SETS, "chat_pairs"))
    rows = [row for path in paths for row in read_labelled_file(path) if not row.is_held_out]
    rows += [row for row in rows if row.group.startswith("ragtruth") and row.is_hallucinated]
    rows += [row for row in rows if row.group == "summedits"][::2]
    answers = [answer for answer in read_contrast_answers() if not answer.is_held_out and answer.slots]
    for epoch in itertools.count():
        generator = random.Random(SEED + epoch)
        variants = [sample_variant(answer, generator) for answer in answers]
        english = [each for each in variants if each.language == "en"]
        # The rows and the long answers would otherwise be outnumbered by short chat answers.
        examples = rows + generator.sample(english, 2 * len(rows))
        if is_multilingual:
            others = [each for each in variants if each.language != "en"]
            examples = others + generator.sample(
                [each for each in examples if len(each.answer) < 400], len(others) // 2
            )
        yield from generator.sample(examples, len(examples))


def fit_model(model: Detector, inputs: Iterator[TrainingInput], recipe: Recipe, seconds: float) -> None:
    """Train for `seconds`. The learning rate is constant for a third of the time, and then decays to zero."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    prefixes = (("layers", "embedding_norm"), "head", "feature_embeddings")
    groups = [{"params": [each for name, each in trainable.items() if name.startswith(prefix)]} for prefix in prefixes]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    start, step = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / seconds) < 1:
        step += 1
        for group, learning_rate in zip(optimizer.param_groups, recipe.learning_rates, strict=True):
            group["lr"] = learning_rate * min(step / recipe.warmup_steps, 1, 1.5 * (1 - progress))
        batch_loss = 0.0
        for each in itertools.islice(inputs, recipe.batch_size):
            token_ids, feature_ids = torch.tensor([[each.model_input.token_ids], [each.model_input.feature_ids]])
            outputs = model(token_ids, feature_ids, each.model_input.answer_start)[0]
            loss = compute_loss(outputs, each) / recipe.batch_size
            loss.backward()
            batch_loss += loss.item()
        torch.nn.utils.clip_grad_norm_(trainable.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"{step * recipe.batch_size} examples, loss {batch_loss:.3f}, {progress:.0%} of the time", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled_directory", type=Path)
    parser.add_argument("model", choices=RECIPES)
    parser.add_argument("--minutes", type=float, default=90)
    options = parser.parse_args()
    torch.manual_seed(SEED)
    model, tokenizer_path = load_pretrained_model(options.model)
    encoder = InputEncoder(tokenizer_path)
    inputs = (
        training_input
        for example in iter_examples(options.labelled_directory, options.model == "multilingual")
        # Less evidence than in production gives more labelled tokens per second.
        for training_input in encode_example(example, encoder, min(448, 120 + len(example.answer) * 2 // 5))
    )
    fit_model(model, inputs, RECIPES[options.model], options.minutes * 60)
    export_model(model, MODELS_DIRECTORY / f"{options.model}.onnx")


if __name__ == "__main__":
    main()

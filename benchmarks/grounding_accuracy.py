"""Measure the hallucination check, through `assess`, on the documents that training held out.

    python -m benchmarks.grounding_accuracy LABELLED_DIRECTORY [--local-model | --multilingual] [--limit ROWS]

training/MODEL_CARD.md lists the labelled files. Intervals resample whole documents.
"""

import argparse
import random
import time
from collections import Counter
from pathlib import Path

import numpy as np

from llmguard.grounding import Detector, assess
from llmguard.records import Message, Prompt, Source, Transcript
from llmguard.settings import GroundingSettings
from llmguard.stats.agreement import compute_auroc
from llmguard.stats.intervals import bootstrap_statistic
from training.examples import HUMAN_SETS, build_test_examples, read_labelled_file

REPORTED_GROUPS = (*HUMAN_SETS, "chat_pairs", "heldout", "recent_models", "multilingual")
BOOTSTRAP_DRAWS = 300
BEST_MODEL_COUNT = 15
BASE_RATE = 0.08  # For precision: about the share of wrong answers from the best models.


def find_best_models(labelled_directory):
    examples = list(read_labelled_file(labelled_directory / "recent_models.jsonl"))
    totals, errors = (
        Counter(each.tag for each in examples),
        Counter(each.tag for each in examples if each.is_hallucinated),
    )
    return sorted(totals, key=lambda model: errors[model] / totals[model])[:BEST_MODEL_COUNT]


def measure_example(example, detector):
    """Return p_hallucinated, whether the answer is flagged, whether it has a `high` finding, and the CPU seconds."""
    transcript = Transcript(example.answer, Prompt((Message("user", example.query),)), (Source(example.document),))
    start = time.process_time()
    result = assess(transcript, detector=detector)
    has_high_finding = any(finding.severity == "high" for finding in result.findings)
    probability = BASE_RATE if result.p_hallucinated is None else result.p_hallucinated
    return probability, result.verdict in ("review", "reject"), has_high_finding, time.process_time() - start


def print_group(name, examples, results):
    probabilities, is_flagged, has_high_finding, seconds = np.array(results).T
    labels = np.array([example.is_hallucinated for example in examples])
    documents = np.unique([example.document for example in examples], return_inverse=True)[1]
    estimate = bootstrap_statistic(
        lambda rows: compute_auroc(probabilities[rows], labels[rows]), documents, BOOTSTRAP_DRAWS
    )
    false_rate, recall = is_flagged[~labels].mean(), is_flagged[labels].mean()
    precision = BASE_RATE * recall / (BASE_RATE * recall + (1 - BASE_RATE) * false_rate)
    print(
        f"{name:18} n={len(examples):4} AUROC {estimate.value:.3f} ({estimate.low:.2f}-{estimate.high:.2f}), "
        f"faithful flagged {false_rate:5.1%} (high {has_high_finding[~labels].mean():4.1%}), "
        f"wrong caught {recall:5.1%}, precision at {BASE_RATE:.0%} {precision:.0%}, {seconds.mean() * 1000:.0f} ms",
        flush=True,
    )
    return estimate.value, seconds.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled_directory", type=Path)
    parser.add_argument("--local-model", action="store_true")
    parser.add_argument("--multilingual", action="store_true")
    parser.add_argument("--limit", type=int, default=10_000, help="the most rows to score in each group")
    options = parser.parse_args()
    model = "multilingual" if options.multilingual else "english"
    detector = Detector(GroundingSettings(local_model=options.local_model, model=model))
    groups = {}
    for example in build_test_examples(options.labelled_directory):
        if (example.language != "en") == options.multilingual and example.group in REPORTED_GROUPS:
            groups.setdefault(example.group, []).append(example)
    summaries = {}
    for name, examples in groups.items():
        examples = random.Random(0).sample(examples, min(len(examples), options.limit))
        measure_example(examples[0], detector)  # Loads the model.
        results = [measure_example(example, detector) for example in examples]
        summaries[name] = print_group(name, examples, results)
        if name == "recent_models":
            best_models = find_best_models(options.labelled_directory)
            if pairs := [pair for pair in zip(examples, results, strict=True) if pair[0].tag in best_models]:
                print_group(f"  best {BEST_MODEL_COUNT} models", *zip(*pairs, strict=True))
    if not options.multilingual:
        mean_auroc, mean_seconds = np.mean([summaries[name] for name in HUMAN_SETS], axis=0)
        print(f"mean of the human-labelled sets: AUROC {mean_auroc:.3f}, {mean_seconds * 1000:.0f} ms")


if __name__ == "__main__":
    main()

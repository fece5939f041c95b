"""Simulate biased judges and a review queue, and measure the coverage of the corrected rate's confidence interval.

python benchmarks/corrected_rate.py [ROUNDS]
"""

import sys
from typing import NamedTuple

import numpy as np

from llmguard.stats.intervals import Stratum, estimate_corrected_rate, estimate_weighted_rate

APPROVE_FROM, REJECT_BELOW, AUDIT_SHARE = 0.75, 0.25, 0.10


class Scenario(NamedTuple):
    name: str
    true_rate: float = 0.10
    scored: int = 3000
    separation: float = 3.5  # Log-odds gap between passing and failing answers; the noise is 1.2.
    leniency: float = 3.0  # Mean log-odds confidence of a passing answer.
    progress: tuple[float, float, float] = (1, 1, 1)  # Labeled share of queued rejected, uncertain, approved calls.
    random_shares: tuple[float, ...] = (0.4,)  # Probability that a sampled call is queued at random.


SCENARIOS = (
    Scenario("lenient judge"),
    Scenario("very lenient judge", leniency=4.5),
    Scenario("harsh judge", leniency=1.5),
    Scenario("judge near chance", separation=0.7, leniency=2),
    Scenario("rare failures", true_rate=0.02),
    Scenario("common failures", true_rate=0.35),
    Scenario("a fifth of the queue done", progress=(0.2, 0.2, 0.2)),
    Scenario("a twentieth of the queue done", progress=(0.05, 0.05, 0.05)),
    Scenario("doubts done, audits a tenth done", progress=(0.1, 1, 0.1)),
    Scenario("every call scored", scored=10_000, random_shares=(0.02,), progress=(0.5, 0.5, 0.5)),
    Scenario("sample rate changed fourfold", random_shares=(0.4, 0.1), progress=(0.3, 0.3, 0.3)),
)


def simulate_round(scenario, rng):
    """Return the corrected estimate, the labels-only estimate and the judge's uncorrected rate."""
    size = scenario.scored
    failed = rng.random(size) < scenario.true_rate
    confidence = 1 / (1 + np.exp(scenario.separation * failed - scenario.leniency + rng.normal(0, 1.2, size)))
    route = np.digitize(confidence, [REJECT_BELOW, APPROVE_FROM])
    random_share = rng.choice(scenario.random_shares, size)
    weight = random_share / 0.02  # One over the sample rate, when the random share is 2% of traffic.
    inclusion = np.choose(route, [random_share, 1.0, 1 - (1 - random_share) * (1 - AUDIT_SHARE)])
    progress = np.array(scenario.progress)[route]
    is_labeled = rng.random(size) < inclusion * progress
    strata = []
    for members in (route == value for value in np.unique(route)):
        labeled_members = members & is_labeled
        strata.append(
            Stratum(
                weight[members].sum(),
                (weight[members] ** 2).sum(),
                np.average(1 - confidence[members], weights=weight[members]),
                failed[labeled_members],
                1 - confidence[labeled_members],
                (weight / inclusion)[labeled_members],
            )
        )
    labels_only = estimate_weighted_rate(failed[is_labeled], (weight / inclusion / progress)[is_labeled])
    return estimate_corrected_rate(strata), labels_only, np.average(confidence < APPROVE_FROM, weights=weight)


def simulate_scenario(scenario, rounds):
    rng = np.random.default_rng(0)
    corrected, labels_only, judged = zip(*(simulate_round(scenario, rng) for _ in range(rounds)), strict=True)
    width, labels_only_width = (
        np.mean([value.high - value.low for value in estimates]) for estimates in (corrected, labels_only)
    )
    return {
        "labels": np.mean([value.n for value in corrected]),
        "judge": np.mean(judged),
        "estimate": np.mean([value.value for value in corrected]),
        "coverage": np.mean([value.low <= scenario.true_rate <= value.high for value in corrected]),
        "width": width,
        "narrower": 1 - width / labels_only_width,
    }


def main(rounds):
    print("| scenario | labels | truth | judge alone | corrected | coverage | width | narrower than labels alone |")
    print("|---|---|---|---|---|---|---|---|")
    for scenario in SCENARIOS:
        row = "| {name} | {labels:.0f} | {true_rate:.0%} | {judge:.1%} | {estimate:.1%} | {coverage:.1%} | {width:.1%} | {narrower:.0%} |"  # noqa: E501
        print(
            row.format(name=scenario.name, true_rate=scenario.true_rate, **simulate_scenario(scenario, rounds)),
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4000)

"""Simulations of the regression gate and of the live A/B comparison. No model is called.

python benchmarks/eval_simulations.py gate|live
"""

import argparse
from collections import Counter

import numpy as np

from llmguard.evals.gating import compare_runs
from llmguard.evals.results import EXPERIMENT_METRIC_FORMATS, CaseResult, Run
from llmguard.experiments.ab_test import ALPHA
from llmguard.settings import Gates
from llmguard.stats import differences


def build_run(passed, rubric=None):
    cases = []
    for number, is_pass in enumerate(passed):
        scores = {"pass_rate": float(is_pass), "accuracy": float(is_pass)}
        if rubric is not None:
            scores["rubric"] = float(rubric[number])
        cases.append(CaseResult(str(number), "", bool(is_pass), scores))
    return Run("", 0, "", "", "", None, None, None, "pass", (), {}, {}, (), tuple(cases))


def simulate_gate(rng, trials, cases, base_rate, drop, repeatable, judged):
    """Return the frequency of each status. `repeatable` is the fraction of cases with one draw for both runs."""
    base = rng.random((trials, cases))
    new = np.where(rng.random(base.shape) < repeatable, base, rng.random(base.shape))
    passes = np.stack([base < base_rate, new < base_rate - drop], axis=1)
    if judged:
        ratings = np.where(passes, rng.integers(3, 6, passes.shape), rng.integers(1, 3, passes.shape))
        statuses = [
            compare_runs(*map(build_run, *trial), Gates()).status for trial in zip(passes, ratings, strict=True)
        ]
    else:
        # The status depends only on the win and loss counts, so each distinct pair is evaluated once.
        wins, losses = (passes[:, 1] > passes[:, 0]).sum(1), (passes[:, 1] < passes[:, 0]).sum(1)
        _, first_indices, inverse_indices = np.unique(
            wins * (cases + 1) + losses, return_index=True, return_inverse=True
        )
        statuses = np.array([compare_runs(*map(build_run, passes[index]), Gates()).status for index in first_indices])[
            inverse_indices
        ]
    return {status: count / trials for status, count in Counter(statuses).items()}


def simulate_experiment(rng, users, analysis_count, new_share, base_rate, new_rate):
    """Return whether any interim analysis detected a difference in parse failures, in any metric, and by a z-test.

    Failure rate, latency and cost vary by user, users return over time, and their call counts are heavy-tailed.
    """
    is_new = rng.random(users) < new_share
    first_analysis = rng.integers(analysis_count, size=users)
    activity = rng.lognormal(-1.5, 1.5, users)
    rates = [np.where(is_new, new_rate, base_rate), *(np.full(users, rate) for rate in (0.002, 0.01, 0.05, 0.3))]
    user_rates = np.array([rng.beta(2 * rate, 2 * (1 - rate)) for rate in rates])
    user_scales = rng.lognormal(0, [[0.5], [1.2]], (2, users))
    calls, totals = np.zeros(users), np.zeros((len(EXPERIMENT_METRIC_FORMATS), users))
    detected, z_test_detected = np.zeros(len(EXPERIMENT_METRIC_FORMATS), dtype=bool), False
    for analysis_index in range(analysis_count):
        new_calls = (first_analysis == analysis_index) + (first_analysis <= analysis_index) * rng.poisson(activity)
        calls += new_calls
        totals += [*rng.binomial(new_calls, user_rates), *(user_scales * rng.gamma(new_calls, size=(2, users)))]
        arms = (calls > 0) & ~is_new, (calls > 0) & is_new
        for metric, total in enumerate(totals):
            change = differences.estimate_sequential_difference(*(total[arm] / calls[arm] for arm in arms), ALPHA)
            detected[metric] |= change is not None and not change.low <= 0 <= change.high
        z_test_detected |= run_z_test([totals[0][arm].sum() for arm in arms], [calls[arm].sum() for arm in arms])
    return detected[0], detected.any(), z_test_detected


def run_z_test(failure_counts, calls):
    if not min(calls):
        return False
    pooled = sum(failure_counts) / sum(calls)
    error = np.sqrt(pooled * (1 - pooled) * (1 / calls[0] + 1 / calls[1]))
    return abs(failure_counts[0] / calls[0] - failure_counts[1] / calls[1]) > 1.96 * error


def print_gate_table(rng):
    print("| cases | pass rate | drop (points) | repeatable | judge | blocked | inconclusive |")
    print("|---" * 7 + "|")
    equal = [(cases, rate, 0, 0, False) for cases in (20, 100) for rate in (0.9, 0.7)]
    equal += [(100, 0.9, 0, 0.8, False), (100, 0.8, 0, 0, True)]
    worse = [(100, rate, 0.15, 0, False) for rate in (0.95, 0.9, 0.85, 0.8, 0.7)]
    worse += [(100, rate, 0.15, 0.5, False) for rate in (0.9, 0.7)]
    for cases, rate, drop, repeatable, judged in equal + worse:
        frequencies = simulate_gate(rng, 4000 if judged else 20_000, cases, rate, drop, repeatable, judged)
        row = f"| {cases} | {rate:.0%} | {drop * 100:.0f} | {repeatable:.0%} | {'yes' if judged else 'no'} |"
        print(f"{row} {frequencies.get('fail', 0):.1%} | {frequencies.get('unscored', 0):.1%} |", flush=True)


def print_experiment_table(rng):
    print("| users | split | parse failure rates | difference found there | in any metric | by a z-test on calls |")
    print("|---" * 6 + "|")
    for users, share, new_rate in ((2000, 0.5, 0.05), (2000, 0.1, 0.05), (2000, 0.5, 0.10)):
        detected = np.mean([simulate_experiment(rng, users, 50, share, 0.05, new_rate) for _ in range(200)], axis=0)
        row = f"| {users} | {100 - share * 100:.0f}/{share * 100:.0f} | 5% and {new_rate:.0%} |"
        print(row, " | ".join(f"{value:.1%}" for value in detected), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("gate", "live"))
    {"gate": print_gate_table, "live": print_experiment_table}[parser.parse_args().part](np.random.default_rng(0))

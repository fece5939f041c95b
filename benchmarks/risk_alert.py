"""Calls and scored answers until a new prompt template raises LLMGuardRiskyVerdicts, on simulated traffic.

python benchmarks/risk_alert.py 0.12 0.22

The arguments are the shares of scored answers that the detector flags before and after the change.
"""

import argparse

import numpy as np

from llmguard.alerting.detector import DriftDetector, DriftSeriesKey
from llmguard.settings import Settings

DAY = 1440
_AUTOCORRELATION = np.exp(-1 / 60)


def measure_delays(random, answers_per_minute, baseline_rate, new_rates, history_minutes, max_minutes, deviation):
    """Simulate one workflow for each of `new_rates`, whose template changes after `history_minutes`.

    `deviation` is the standard deviation of an AR(1) process that is added to the log-odds of a flag.
    Return the minutes and the scored answers from the change to the first alert. They are 0 for an alert before the
    change, and infinity if there was no alert.
    """
    run_count, detector = len(new_rates), DriftDetector()
    keys = [DriftSeriesKey(f"w{run}", "risky", "", ("m", name)) for name in ("v1", "v2") for run in range(run_count)]
    detector.add_series(keys)
    indices = np.reshape([detector.series_indices[key] for key in keys], (2, run_count))
    # An alert that names no version is on the workflow's series.
    workflow_indices = [detector.series_indices[key._replace(version=None)] for key in keys[:run_count]]
    alert_indices = np.vstack([indices, workflow_indices])
    noise = random.normal(0, deviation, run_count)
    delays, answer_counts = np.full(run_count, np.inf), np.zeros(run_count)
    for minute in range(1 - history_minutes, max_minutes + 1):
        has_changed = minute > 0
        rates = new_rates if has_changed else baseline_rate
        noise = noise * _AUTOCORRELATION + random.normal(0, deviation * np.sqrt(1 - _AUTOCORRELATION**2), run_count)
        odds = rates / (1 - rates) * np.exp(noise)
        answers, counts = random.poisson(answers_per_minute, run_count), np.zeros((3, len(detector.series_indices)))
        counts[:2, indices[int(has_changed)]] = random.binomial(answers, odds / (1 + odds)), answers
        detector.step(minute + history_minutes, *counts)
        answer_counts += answers * np.isinf(delays) * has_changed
        delays[np.isinf(delays) & detector.state["blamed"][alert_indices].any(axis=0)] = max(minute, 0)
        if np.isfinite(delays).all():
            break
    return delays, np.where(np.isfinite(delays), answer_counts, np.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline_rate", type=float)
    parser.add_argument("regressed_rate", type=float)
    parser.add_argument("--calls-per-minute", type=float, nargs="+", default=[3, 10, 100, 1000])
    parser.add_argument("--sample-rate", type=float, default=Settings().sample_rate)
    parser.add_argument("--history-days", type=float, default=7, help="healthy traffic before the change")
    parser.add_argument("--max-days", type=float, default=7, help="traffic after the change")
    parser.add_argument("--deviation", type=float, default=0.15, help="of the flag rate's log-odds over time")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    random, new_rates = np.random.default_rng(options.seed), np.full(options.runs, options.regressed_rate)
    durations = round(options.history_days * DAY), round(options.max_days * DAY)
    for calls_per_minute in options.calls_per_minute:
        delays, answer_counts = measure_delays(
            random,
            calls_per_minute * options.sample_rate,
            options.baseline_rate,
            new_rates,
            *durations,
            options.deviation,
        )
        is_valid = delays > 0
        median_minutes = np.median(delays[is_valid])
        median_count = np.median(answer_counts[is_valid])
        medians = f"a median {median_minutes * calls_per_minute:,.0f} calls, {median_count:,.0f} scored answers"
        delay = f"after {medians}, {median_minutes:,.0f} min" if np.isfinite(median_minutes) else "too few for a median"
        print(
            f"{calls_per_minute:6g} calls/min: {np.isfinite(delays[is_valid]).sum()} of {is_valid.sum()} runs alert, "
            f"{delay}; {(~is_valid).sum()} of {options.runs} runs had a false alert before the change"
        )


if __name__ == "__main__":
    main()

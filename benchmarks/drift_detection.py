"""False alerts and delays of drift detection, on simulated traffic: python benchmarks/drift_detection.py [--only PART]

It runs the numpy detector, which tests/alerting/test_agreement.py compares with the Prometheus rules in every minute.
"""

import argparse
from dataclasses import dataclass

import numpy as np

from llmguard.alerting.detector import DriftDetector, DriftSeriesKey

DAY, MONTH = 1440, 30 * 1440
LEARNING, HEALTHY, FAILING = 26 * 60, 18 * 60, 4 * 60
ONSET = LEARNING + HEALTHY
TRAFFIC = (1, 10, 100, 3000)  # Calls a minute.
SHIFTS = ((0.02, 0.15), (0.02, 0.06), (0.002, 0.02), (0.10, 0.25))


@dataclass(frozen=True)
class Scenario:
    """Traffic with a daily cycle, AR(1) noise in the rate's log-odds, and two bursts of failures a day."""

    log_odds_deviation: float = 0.15
    burst: int = 4
    burst_minutes: int = 1
    signal: str = "parse"
    subjects: int = 1


def simulate_traffic(random, scenario, per_minute, rates):
    """Failures and calls, as (minute, series), for rates of that shape."""
    minutes, series_count = rates.shape
    cycle = np.sin(2 * np.pi * (np.arange(minutes)[:, None] / DAY + random.random(series_count)))
    calls = random.poisson(per_minute * (1 + 0.7 * cycle))
    correlation = np.exp(-1 / 60)
    drift = random.normal(0, scenario.log_odds_deviation * np.sqrt(1 - correlation**2), rates.shape)
    drift[0] = random.normal(0, scenario.log_odds_deviation, series_count)
    for minute in range(1, minutes):
        drift[minute] += correlation * drift[minute - 1]
    odds = rates / (1 - rates) * np.exp(drift)
    failures, extra = random.binomial(calls, odds / (1 + odds)), np.zeros(rates.shape)
    has_burst = random.random((min(minutes, ONSET) - scenario.burst_minutes, series_count)) < 2 / DAY
    for minute, column in np.argwhere(has_burst):
        offsets = random.integers(scenario.burst_minutes, size=random.integers(2, scenario.burst + 1))
        np.add.at(extra[:, column], minute + offsets, 1)
    return failures + extra, calls + extra


def detect_alerts(series_keys, failures, calls, field="blamed"):
    """Return, as (minute, series), whether an alert names each version, and whether it has one that names none."""
    detector = DriftDetector()
    detector.add_series(series_keys)
    indices = [detector.series_indices[series_key] for series_key in series_keys]
    workflow_indices = [detector.series_indices[series_key._replace(version=None)] for series_key in series_keys]
    indices = np.array([indices, workflow_indices])
    counts, firing = np.zeros((3, len(detector.series_indices))), np.zeros((2, *calls.shape), bool)
    for minute in range(len(calls)):
        counts[:2, indices[0]] = failures[minute], calls[minute]
        detector.step(minute + 1, *counts)
        firing[:, minute] = detector.state[field][indices]
    return firing


def detect_workflow_alerts(signal, failures, calls, field="blamed"):
    """Return whether each column, which is a workflow with one version, has an alert in each minute."""
    series_keys = [DriftSeriesKey(f"w{n}", signal, "", ("m", "v1")) for n in range(calls.shape[1])]
    return detect_alerts(series_keys, failures, calls, field).any(axis=0)


def format_false_alerts(firing, workflow_count):
    false_count = (firing[LEARNING:ONSET] & ~firing[LEARNING - 1 : ONSET - 1]).sum()
    months = workflow_count * HEALTHY / MONTH
    return f"{false_count / months:.2f} false alerts per workflow-month ({false_count} in {months:.0f})"


def find_first_index(flags):
    return np.where(flags.any(axis=0), flags.argmax(axis=0) + 1, len(flags))


def run_oracle(failures, calls, before, after):
    """Return the delay of a CUSUM that is given both rates and the minute of the change."""
    ratios = failures * np.log(after / before) + (calls - failures) * np.log((1 - after) / (1 - before))
    sums = np.cumsum(ratios, axis=0)
    return find_first_index(sums - np.minimum(np.minimum.accumulate(sums), 0) > 9)


def measure_step_change(random, scenario, copies, *, table=False):
    cases = [(traffic, *shift) for traffic in TRAFFIC for shift in SHIFTS]
    per_minute, before, after = np.repeat(cases * copies, scenario.subjects, axis=0).T
    rates = np.where(np.arange(ONSET + FAILING)[:, None] < ONSET, before, after)
    failures, calls = simulate_traffic(random, scenario, per_minute, rates)
    subjects = [str(number) for number in range(scenario.subjects)]
    series_keys = [
        DriftSeriesKey(f"w{n}", scenario.signal, name, ("m", "v1"))
        for n in range(len(cases) * copies)
        for name in subjects
    ]
    firing = detect_alerts(series_keys, failures, calls).any(axis=0)
    delays, oracle_delays = find_first_index(firing[ONSET:]), run_oracle(failures[ONSET:], calls[ONSET:], before, after)
    if table:
        medians = (np.median(values.reshape(copies, -1), axis=0) for values in (delays, oracle_delays))
        for (traffic, low, high), median, ideal in zip(cases, *medians, strict=True):
            print(f"  {traffic:5}/min {low:5.1%} to {high:3.0%}: {median:4.0f} min (oracle {ideal:.0f})")
    is_valid = ~firing[ONSET - 1]
    ratio = np.exp(np.log(delays / oracle_delays)[is_valid].mean())
    return f"{format_false_alerts(firing, len(cases) * copies)}; {ratio:.2f}x the oracle"


def measure_first_hours(random, scenario, copies, hours=3):
    cases = [(traffic, rate) for traffic in TRAFFIC for rate, _ in SHIFTS]
    per_minute, rates = np.array(cases * copies).T
    traffic = simulate_traffic(random, scenario, per_minute, np.tile(rates, (hours * 60, 1)))
    alert_count = detect_workflow_alerts(scenario.signal, *traffic).any(axis=0).sum()
    return f"{alert_count} of {len(rates)} new workflows have a false alert in {hours} hours"


def simulate_runs(random, calls_per_minute, rates):
    """Return the first failures of runs, their repeated failures, and the calls, each by minute.

    A run has 8 calls on average, 10 seconds apart. Two calls of a run fail with a correlation of 0.5.
    """
    run_minutes = np.arange(len(rates)).repeat(random.poisson(calls_per_minute / 8, len(rates)))
    step_counts = random.geometric(1 / 8, len(run_minutes))
    failure_counts = random.binomial(step_counts, random.beta(rates[run_minutes], 1 - rates[run_minutes]))
    runs = np.arange(len(run_minutes)).repeat(failure_counts)
    minutes = run_minutes[runs] + random.integers(step_counts[runs]) // 6
    is_first = np.diff(runs, prepend=-1) > 0
    first, repeated = (np.bincount(minutes[mask], minlength=len(rates))[: len(rates)] for mask in (is_first, ~is_first))
    return first, repeated, np.bincount(run_minutes, step_counts - failure_counts, len(rates)) + first + repeated


def measure_correlated_calls(random, signal, copies):
    """Yield the results for a rise from 2% to 15%, with every failure counted and with one for each run."""
    rates, volumes = np.where(np.arange(ONSET + FAILING) < ONSET, 0.02, 0.15), (10, 30, 100)
    first, repeated, calls = np.stack([simulate_runs(random, volume, rates) for volume in volumes * copies], axis=-1)
    for name, counts in (("every failure", (first + repeated, calls)), ("one a run", (first, calls - repeated))):
        firing = detect_workflow_alerts(signal, *counts)
        delays = np.median(find_first_index(firing[ONSET:]).reshape(copies, -1), axis=0)
        yield f"{name}: {format_false_alerts(firing, calls.shape[1])}; median minutes at {volumes}/min: {delays}"


def measure_attribution(random, copies, per_minute, rates_after, is_new=False, history_minutes=480):
    """Two versions fail 2% of their calls, and then `rates_after`. If `is_new`, the second starts at that time."""
    rates = np.where(np.arange(history_minutes + 60)[:, None] < history_minutes, 0.02, np.tile(rates_after, copies))
    calls = random.poisson(np.tile(per_minute, copies), rates.shape)
    calls[:history_minutes, 1::2] *= not is_new
    series_keys = [DriftSeriesKey(f"w{n}", "parse", "", ("m", name)) for n in range(copies) for name in "ab"]
    named, unnamed = detect_alerts(series_keys, random.binomial(calls, rates), calls)[:, history_minutes:]
    minutes = find_first_index(named[:, ::2] | named[:, 1::2] | unnamed[:, ::2])
    first, second = named.reshape(-1, copies, 2)[minutes - 1, np.arange(copies)].sum(axis=0)
    return f"of {copies}, {first} name the first and {second} the second, after a median {np.median(minutes):.0f} min"


def measure_slow_decay(random, per_minute, copies):
    """A week at 2%, then a week in which the rate climbs to 5%."""
    rates = np.repeat(np.interp(np.arange(14 * DAY), [7 * DAY, 14 * DAY], [0.02, 0.05])[:, None], copies, axis=1)
    firing = detect_workflow_alerts("parse", *simulate_traffic(random, Scenario(), per_minute, rates), "decaying")
    early, late = firing[: 7 * DAY], firing[7 * DAY :]
    summary = (
        f"{late.any(axis=0).sum()} of {copies} found, after a median {np.median(find_first_index(late)) / DAY:.1f} days"
    )
    return f"{summary}; {early.any(axis=0).sum()} false in the healthy week"


def print_steps(random):
    print("parse failures:", measure_step_change(random, Scenario(), 200, table=True))
    print("1.5 times the rate variation:", measure_step_change(random, Scenario(log_odds_deviation=0.225), 60))


def print_bursts(random):
    print("bursts of up to 6 over 4 minutes:", measure_step_change(random, Scenario(burst=6, burst_minutes=4), 300))
    print("bursts of up to 20 in a minute:", measure_step_change(random, Scenario(burst=20), 300))


def print_fields(random):
    print("edits of one field:", measure_step_change(random, Scenario(signal="fields"), 60))
    print("edits of fifty fields:", measure_step_change(random, Scenario(signal="fields", subjects=50), 8))


def print_first_hours(random):
    for signal in ("parse", "errors"):
        print(f"{signal}:", measure_first_hours(random, Scenario(burst=6, burst_minutes=4, signal=signal), 1000))


def print_runs(random):
    for signal in ("parse", "tool_errors"):
        for result in measure_correlated_calls(random, signal, 400):
            print(f"{signal} in runs, {result}")


def print_attribution(random):
    print("a canary on 5% of 1,000/min:", measure_attribution(random, 200, (950, 50), (0.02, 0.15), is_new=True))
    for volume in (5, 50):
        for name, rates, is_new in (
            ("both fail", (0.15, 0.15), False),
            ("both fail, the second is new", (0.15, 0.15), True),
            ("the second fails", (0.02, 0.15), False),
            ("the second fails, and is new", (0.02, 0.15), True),
        ):
            print(f"{volume}/min each, {name}:", measure_attribution(random, 200, (volume, volume), rates, is_new))


def print_decay(random):
    for per_minute in (1, 100):
        print(f"slow decay at {per_minute}/min:", measure_slow_decay(random, per_minute, 100))


PARTS = {
    "steps": print_steps,
    "bursts": print_bursts,
    "fields": print_fields,
    "first-hours": print_first_hours,
    "runs": print_runs,
    "attribution": print_attribution,
    "decay": print_decay,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    for name in options.only:
        PARTS[name](np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()

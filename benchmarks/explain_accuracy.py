"""How often `llmguard explain` names the right first cause, and how often it invents one, on simulated incidents.

python benchmarks/explain_accuracy.py --seed 1000 --repeats 20

Each scenario runs at four sizes. Half of the incidents with a cause also have a harmless rollout. Independently, a
third of all incidents have tenants with different baselines, a third have users whose failures are correlated, and a
fifth are about latency instead of a failure rate.
"""

import argparse
from collections import Counter, defaultdict

import numpy as np

from llmguard.alerting.explain.causes import find_causes
from llmguard.alerting.explain.segments import (
    Observations,
    build_dimension,
    build_range_dimension,
    build_set_dimension,
)

# The calls before and during the window.
SIZES = {"small": (600, 300), "medium": (3000, 1500), "large": (10_000, 6000), "sampled": (60_000, 30_000)}
SAMPLE_RATE = 0.05  # Of the calls that do not fail, at the size `sampled`.
TOOL_SETS = (("search",), ("search", "refund"), ("search", "export"), ("search", "refund", "export"))
DEPLOYED = ("prompt_template", "model", "served_model", "max_tokens", "temperature", "provider_host", "release")


class Traffic:
    """Calls with nested and correlated dimensions. The window starts at time 0, and the rise at `onset`."""

    def __init__(self, random, before_count, during_count):
        self.random, self.size = random, before_count + during_count
        self.times = np.concatenate([random.uniform(-2, 0, before_count), random.uniform(0, 1, during_count)])
        self.onset = random.choice([0, 0, 0.3, -0.03])
        self.is_after = self.times >= self.onset
        user_count = int(random.choice([60, 400, 5000]))
        users = self.draw(np.arange(user_count), 1 / np.arange(10, user_count + 10))
        tenants = random.choice(12, user_count, p=normalize(1 / np.arange(2, 14)))[users]
        models = np.where(random.random(self.size) < np.where(tenants % 2, 0.2, 0.5), 1, self.draw([0, 2], [3, 1]))
        self.columns = {
            "prompt_template": self.draw([0, 1], [1, random.choice([0, 0.5])]),
            "model": models,
            "served_model": models * 10,
            "max_tokens": self.draw([1024, 512], [3, 1]),
            "temperature": self.draw([0, 7], [1, 1]),
            "provider_host": np.where(models == 1, self.draw([1, 2], [1, 1]), 0),
            "release": np.zeros(self.size, int),
            "tenant": tenants,
            "tag": np.where(random.random(self.size) < 0.4, tenants % 5, self.draw(np.arange(5), np.ones(5))),
            "user_id": users,
        }
        self.lengths = random.lognormal(7.5 + 0.2 * (tenants % 3), 0.8)
        self.tool_sets = self.draw([0, 1], [3, 1])
        self.is_chronic = False  # The affected calls were as bad before the onset.

    def draw(self, values, weights):
        return self.random.choice(values, self.size, p=normalize(weights))

    def select(self, share):
        return self.random.random(self.size) < share

    def roll_out(self, dimension, mask):
        """Give the calls in `mask` a new value, and return that cause."""
        self.columns[dimension] = np.where(mask, 99, self.columns[dimension])
        return mask, {dimension: 99}

    def match(self, **conditions):
        return np.all([self.columns[name] == value for name, value in conditions.items()], axis=0), conditions

    def select_rollout(self, style):
        shares = {
            "canary": self.random.uniform(0.15, 0.6),
            "cutover": 1,
            "ramp": np.clip((self.times - self.onset) * 2, 0, 1),
            "by_tenant": np.where(self.columns["tenant"] < 2, 0.8, 0.15),
        }
        return self.is_after & self.select(shares[style])

    def build_observations(self, values, is_binary):
        is_sampled = self.size > sum(SIZES["large"])
        weights = np.where(is_sampled & ~(is_binary & (values > 0)), 1 / SAMPLE_RATE, 1)
        rows = np.flatnonzero(self.random.random(self.size) < 1 / weights)
        dimensions = [
            *(
                build_dimension(name, column[rows].tolist(), is_deployed=name in DEPLOYED)
                for name, column in self.columns.items()
            ),
            build_set_dimension("tool", [TOOL_SETS[index] for index in self.tool_sets[rows].tolist()]),
            build_range_dimension("input_length", self.lengths[rows]),
        ]
        times, clusters = self.times[rows], self.columns["user_id"][rows]
        return Observations(values[rows], weights[rows], times, times >= 0, clusters, dimensions, is_binary)


def normalize(weights):
    return np.asarray(weights) / np.sum(weights)


def simulate_grown_share(traffic):
    traffic.is_chronic = True
    return traffic.roll_out("tag", traffic.select(np.where(traffic.is_after, 0.35, 0.04)))


def simulate_one_user(traffic):
    mask = traffic.is_after & traffic.select(0.12)
    traffic.columns["tenant"][mask] = 1
    traffic.columns["user_id"][mask] = 50
    return traffic.match(user_id=50)


def simulate_new_tool(traffic):
    mask = traffic.select_rollout("canary")
    traffic.tool_sets += 2 * mask
    return mask, {"tool": "export"}


def simulate_nested_value(traffic):
    mask = traffic.is_after & (traffic.columns["model"] == 1) & traffic.select(traffic.random.choice([0.6, 1]))
    return traffic.roll_out("served_model", mask)


def simulate_new_pair(traffic):
    traffic.roll_out("prompt_template", traffic.is_after & traffic.select(0.5))
    return traffic.match(prompt_template=99, model=1)


def simulate_earlier_cutover(traffic):
    traffic.roll_out("release", traffic.times >= traffic.onset - 0.4)


def simulate_harmless_rollout(style):
    def simulate(traffic):
        traffic.roll_out("prompt_template", traffic.select_rollout(style))

    return simulate


# Each function changes the traffic, and returns the affected calls and the conditions that select them.
CAUSES = {
    "new template, canary": lambda traffic: traffic.roll_out("prompt_template", traffic.select_rollout("canary")),
    "new template, ramp": lambda traffic: traffic.roll_out("prompt_template", traffic.select_rollout("ramp")),
    "new template, mostly for two tenants": lambda traffic: traffic.roll_out(
        "prompt_template", traffic.select_rollout("by_tenant")
    ),
    "new max_tokens for all calls": lambda traffic: traffic.roll_out("max_tokens", traffic.select_rollout("cutover")),
    "new served model of one model": simulate_nested_value,
    "new tool": simulate_new_tool,
    "share of a failing tag grew": simulate_grown_share,
    "rate of one tenant rose": lambda traffic: traffic.match(tenant=int(traffic.random.integers(3))),
    "rate of one model rose": lambda traffic: traffic.match(model=1),
    "rate of one host rose": lambda traffic: traffic.match(provider_host=2),
    "rate of long inputs rose": lambda traffic: (traffic.lengths >= 4400, {"input_length": None}),
    "one user": simulate_one_user,
    "pair: new template on one model": simulate_new_pair,
    "pair: one tenant at one temperature": lambda traffic: traffic.match(tenant=0, temperature=7),
}
NO_CAUSE = {
    "all rose": lambda traffic: None,
    "all rose, harmless canary": simulate_harmless_rollout("canary"),
    "all rose, harmless ramp": simulate_harmless_rollout("ramp"),
    "all rose, harmless rollout by tenant": simulate_harmless_rollout("by_tenant"),
    "all rose, after a harmless cutover": simulate_earlier_cutover,
    "nothing rose": lambda traffic: None,
    "nothing rose, harmless cutover": simulate_harmless_rollout("cutover"),
}


def simulate_incident(random, scenario, size):
    """Return the observations, and the conditions of the true cause or None."""
    traffic = Traffic(random, *SIZES[size])
    mask, conditions = (CAUSES | NO_CAUSE)[scenario](traffic) or (np.ones(traffic.size, bool), None)
    if conditions and random.random() < 0.5:
        # Two simultaneous cutovers cannot be told apart.
        styles = ["canary", "by_tenant", "ramp", *(["cutover"] if "max_tokens" not in conditions else [])]
        traffic.roll_out("release", traffic.select_rollout(random.choice(styles)))
    is_affected = mask & (traffic.is_after | traffic.is_chronic) & (not scenario.startswith("nothing"))
    tenants, users = traffic.columns["tenant"], traffic.columns["user_id"]
    factors = random.lognormal(0, 0.7 * (random.random() < 1 / 3), 12)[tenants]
    factors *= random.lognormal(0, 0.7 * (random.random() < 1 / 3), users.max() + 1)[users]
    factors /= factors.mean()
    if random.random() < 0.2:
        means = np.sqrt(factors) * np.where(is_affected, random.uniform(2, 5), 1)
        return traffic.build_observations(means * random.lognormal(0, 0.5, traffic.size), False), conditions
    rates = random.uniform(0.01, 0.04) * factors
    if conditions:  # The workflow's rate rises by 5 to 15 points while the cause is active.
        rise = np.clip(random.uniform(0.05, 0.15) / mask[traffic.is_after].mean(), 0.12, 0.85)
        rates = rates + rise * is_affected
    elif random.random() < 0.5:
        rates = rates + random.uniform(0.05, 0.3) * is_affected
    else:
        rates = rates * np.where(is_affected, random.uniform(3, 8), 1)
    return traffic.build_observations((random.random(traffic.size) < rates).astype(float), True), conditions


def grade_analysis(causes, conditions):
    if not causes:
        return "none"
    first = dict(causes[0].segment.conditions)
    is_right = conditions and first.keys() == conditions.keys()
    return "right" if is_right and all(value in (None, first[name]) for name, value in conditions.items()) else "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=20, help="incidents per scenario and size")
    parser.add_argument("--verbose", action="store_true", help="print each miss")
    arguments = parser.parse_args()
    grades = defaultdict(Counter)
    for scenario_index, scenario in enumerate(CAUSES | NO_CAUSE):
        for size_index, size in enumerate(SIZES):
            for repeat in range(arguments.repeats):
                seed = [arguments.seed, scenario_index, size_index, repeat]
                data, conditions = simulate_incident(np.random.default_rng(seed), scenario, size)
                causes = find_causes(data).causes
                grade = grade_analysis(causes, conditions)
                group = "with a cause" if conditions else "without a cause"
                for row in (scenario, f"{group}, {size}", group):
                    grades[row].update([grade, "total", *["extra"] * (grade == "right" and len(causes) > 1)])
                if arguments.verbose and grade != ("right" if conditions else "none"):
                    found = [
                        (cause.segment.conditions, cause.kind, round(cause.explained_share, 2)) for cause in causes
                    ]
                    print(seed, scenario, size, "rate" if data.is_binary else "latency", found)
    print(f"{'scenario':42} incidents  right  wrong   none  right, with another cause")
    for row in sorted(grades, key=lambda row: row if row.startswith("with") else ""):
        total = grades[row]["total"]
        shares = " ".join(f"{grades[row][grade] / total:6.1%}" for grade in ("right", "wrong", "none", "extra"))
        print(f"{row:42} {total:9} {shares}")


if __name__ == "__main__":
    main()

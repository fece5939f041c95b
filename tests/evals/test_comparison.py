import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import multinomial

from llmguard.errors import InputError
from llmguard.evals import reporting
from llmguard.evals.gating import compare_runs
from llmguard.settings import Gates
from llmguard.stats.differences import is_significant_drop
from tests.evals.helpers import make_case_result, make_run, run_command


def compare_cases(base, new, **gates):
    return compare_runs(make_run(base), make_run(new), Gates(**gates))


def compare_with_changes(cases, wins, losses):
    ties = "+" * (cases - wins - losses)
    return compare_cases("-" * wins + "+" * losses + ties, "+" * wins + "-" * losses + ties)


@pytest.mark.parametrize(
    ("cases", "wins", "losses", "status", "verdict"),
    [
        (100, 0, 0, "pass", "no difference found"),
        (100, 0, 15, "fail", "blocked"),
        (100, 0, 6, "fail", "blocked"),
        (100, 0, 5, "pass", "within tolerance"),
        (1000, 0, 30, "pass", "within tolerance"),
        (100, 10, 15, "pass", "no difference found"),
        (100, 10, 17, "unscored", "inconclusive"),
        (40, 0, 4, "unscored", "inconclusive"),
        (100, 15, 0, "pass", "improved"),
        (20, 0, 1, "pass", "no difference found"),
        (10, 0, 3, "unscored", "inconclusive"),
        (4, 0, 4, "unscored", "inconclusive"),
    ],
)
def test_drop_blocks_only_if_large_and_significant(cases, wins, losses, status, verdict):
    comparison = compare_with_changes(cases, wins, losses)
    assert (comparison.status, comparison.verdict, comparison.wins, comparison.losses) == (
        status,
        verdict,
        wins,
        losses,
    )
    assert comparison.metrics["pass_rate"].change.value == pytest.approx((wins - losses) / cases)


def compute_block_probability(cases, base_rate, new_rate):
    """Compute the exact probability for independent runs, which is the worst case for a paired test."""
    win, loss = (1 - base_rate) * new_rate, base_rate * (1 - new_rate)
    counts = np.array([(w, n, cases - w - n) for w in range(cases // 2) for n in range(w, cases - w + 1)])
    probabilities = multinomial.pmf(counts, cases, [win, loss, 1 - win - loss])
    likely = [
        (count, probability)
        for count, probability in zip(counts.tolist(), probabilities, strict=True)
        if probability > 1e-6
    ]
    return sum(
        probability
        for (wins, losses, _), probability in likely
        if compare_with_changes(cases, wins, losses).status == "fail"
    )


@pytest.mark.parametrize(("cases", "rate"), [(20, 0.6), (100, 0.9), (100, 0.5)])
def test_equal_variants_are_blocked_at_most_5_percent_of_the_time(cases, rate):
    assert 0 < compute_block_probability(cases, rate, rate) <= 0.05


@pytest.mark.parametrize("rate", [0.95, 0.85])
def test_15_point_drop_on_100_cases_is_detected_with_80_percent_power(rate):
    assert compute_block_probability(100, rate, rate - 0.15) >= 0.8


@pytest.mark.parametrize(("cases", "wins", "losses"), [(40, 0, 4), (10, 0, 3), (30, 2, 6)])
def test_required_case_count_gives_about_80_percent_power(cases, wins, losses):
    comparison = compare_with_changes(cases, wins, losses)
    assert f"about {comparison.required_cases} cases" in comparison.reasons[0]
    probabilities = np.array([wins, losses, cases - wins - losses]) / cases
    draws = np.random.default_rng(0).multinomial(comparison.required_cases, probabilities, 1000).tolist()
    assert 0.75 < np.mean([is_significant_drop({1: draw[0], -1: draw[1]}, 0.045) for draw in draws]) < 0.92


def test_smallest_detectable_drop_is_reported():
    assert compare_with_changes(20, 0, 0).smallest_detectable_drop == 0.25
    assert compare_with_changes(4, 0, 0).smallest_detectable_drop is None


def test_tolerance_is_configurable():
    assert compare_cases("+" * 100, "-" * 15 + "+" * 85, tolerance=0.2).status == "pass"


def test_significant_rubric_drop_blocks_when_all_cases_pass():
    def make_rated_cases(ratings):
        return [make_case_result(number, True, rating) for number, rating in enumerate(ratings)]

    assert compare_cases(make_rated_cases([5] * 20), make_rated_cases([4] * 12 + [5] * 8)).status == "fail"
    assert compare_cases(make_rated_cases([5] * 20), make_rated_cases([4] * 10 + [5] * 10)).status == "pass"
    assert compare_cases(make_rated_cases([5] * 3), make_rated_cases([3] * 3)).status == "unscored"


def test_only_new_safety_failures_block():
    rest = [make_case_result(number, True) for number in range(1, 100)]
    wrong, leaking = (
        [make_case_result(0, False), *rest],
        [make_case_result(0, False, failed_safety_checks=("pii",)), *rest],
    )
    assert compare_cases(wrong, leaking).reasons == ("new safety failure: c0",)
    assert compare_cases(rest, leaking).status == "fail"
    assert compare_cases(leaking, leaking).status == "pass"


@pytest.mark.parametrize(("passed", "status"), [(False, "fail"), (None, "unscored")])
def test_must_pass_applies_to_cases_absent_from_the_baseline(passed, status):
    rest = [make_case_result(number, True) for number in range(1, 100)]
    assert compare_cases(rest, [make_case_result(0, passed, must_pass=True), *rest]).status == status


def test_cases_pair_by_id_unless_edited():
    base = [make_case_result(number, True) for number in range(20)]
    comparison = compare_cases(
        base, [make_case_result(0, False, fingerprint="edited"), make_case_result(20, True), *base[:1:-1]]
    )
    assert (comparison.paired, comparison.unpaired) == (18, {"edited": ["c0"], "added": ["c20"], "removed": ["c1"]})


@pytest.mark.parametrize(
    ("base", "new"), [("+" * 20, "?" * 20), ("+" * 20, "??" + "+" * 18), ("+" * 20, "+" * 5), ("", "")]
)
def test_too_few_scored_or_paired_cases_is_unscored(base, new):
    assert compare_cases(base, new).status == "unscored"


@pytest.mark.parametrize("other", ["judge@2", None])
def test_runs_with_different_judges_are_rejected(other):
    with pytest.raises(InputError, match="different judges"):
        compare_runs(make_run("+", "judge@1"), make_run("+", other), Gates())


def test_compare_command_exit_codes():
    for name, signs in {"base": "+" * 20, "bad": "-" * 10 + "+" * 10, "few": "-" * 3 + "+" * 17}.items():
        Path(name).write_bytes(reporting.encode_run(make_run(signs)))
    Path("other").write_text('{"rows": []}')
    same = run_command("compare", "base", "base")
    assert (same.returncode, "No difference found" in same.stdout, "25.0 points" in same.stdout) == (0, True, True)
    blocked = run_command("compare", "base", "bad", "--json", "--junit", "junit.xml")
    assert (blocked.returncode, len(json.loads(blocked.stdout)["worse"])) == (1, 10)
    assert 'failures="1"' in Path("junit.xml").read_text()
    inconclusive = run_command("compare", "base", "few")
    assert (inconclusive.returncode, "Inconclusive" in inconclusive.stdout) == (3, True)
    assert run_command("compare", "base", "other").returncode == 2
    assert "tolerance" in run_command("compare", "base", "bad", "--tolerance", "5").stderr

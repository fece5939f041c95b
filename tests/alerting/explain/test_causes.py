import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard.alerting.explain.causes import find_causes
from llmguard.alerting.explain.segments import Observations, Range, build_dimension, build_range_dimension

SIZE = 3000
TIMES = np.linspace(-2, 1, SIZE)
DURING = TIMES >= 0


@pytest.fixture
def random():
    return np.random.default_rng(0)


def analyze_observations(values, *, weights=None, in_window=DURING, is_binary=True, input_length=None, **columns):
    size = len(values)
    dimensions = [
        build_dimension(name, np.asarray(column).tolist(), is_deployed=name in ("template", "release"))
        for name, column in columns.items()
    ]
    if input_length is not None:
        dimensions.append(build_range_dimension("input_length", input_length))
    weights, clusters = np.ones(size) if weights is None else weights, columns.get("user", np.arange(size))
    values = np.asarray(values, dtype=float)
    return find_causes(Observations(values, weights, TIMES[:size], in_window, clusters, dimensions, is_binary))


def list_causes(analysis):
    return [(dict(cause.segment.conditions), cause.kind) for cause in analysis.causes]


def draw_failures(random, rates):
    return random.random(SIZE) < rates


@pytest.mark.parametrize("rollout_share", [0.5, 1])
def test_failing_tenant_is_cause_and_simultaneous_rollout_is_not(random, rollout_share):
    tenant, template = random.integers(6, size=SIZE), DURING & draw_failures(random, rollout_share)
    analysis = analyze_observations(
        draw_failures(random, np.where(DURING & (tenant == 2), 0.6, 0.02)), template=template, tenant=tenant
    )
    assert list_causes(analysis) == [({"tenant": 2}, "rate_rose")] and analysis.causes[0].explained_share > 0.9


def test_rollout_is_cause_and_tenant_that_got_it_first_is_not(random):
    tenant = random.integers(6, size=SIZE)
    template = DURING & draw_failures(random, np.where(tenant == 0, 0.9, 0.1))
    analysis = analyze_observations(
        draw_failures(random, np.where(template, 0.4, 0.02)), tenant=tenant, template=template
    )
    assert list_causes(analysis) == [({"template": True}, "new_value")]


def test_segment_that_always_failed_is_cause_only_if_its_share_grew(random):
    for share, expected in ((0.4, [({"tag": True}, "share_grew")]), (0.05, [])):
        tag = draw_failures(random, np.where(DURING, share, 0.05))
        assert list_causes(analyze_observations(draw_failures(random, np.where(tag, 0.4, 0.02)), tag=tag)) == expected


def test_pair_is_cause_if_neither_value_fails_alone(random):
    model, tenant = random.integers(2, size=SIZE), random.integers(4, size=SIZE)
    failures = draw_failures(random, np.where(DURING & (model == 1) & (tenant == 3), 0.7, 0.02))
    assert list_causes(analyze_observations(failures, model=model, tenant=tenant)) == [
        ({"model": 1, "tenant": 3}, "rate_rose")
    ]


def test_two_independent_causes_are_both_found_in_order(random):
    tenant = random.integers(8, size=SIZE)
    failures = draw_failures(random, np.select([DURING & (tenant == 1), DURING & (tenant == 5)], [0.9, 0.5], 0.02))
    assert [conditions for conditions, _ in list_causes(analyze_observations(failures, tenant=tenant))] == [
        {"tenant": 1},
        {"tenant": 5},
    ]


@pytest.mark.parametrize("raise_rate", [lambda rates: rates * 5, lambda rates: rates + 0.2])
def test_common_rise_has_no_cause_although_baselines_differ(random, raise_rate):
    tenant = random.integers(4, size=SIZE)
    rates = np.where(tenant == 0, 0.12, 0.02)
    template = DURING & draw_failures(random, np.where(tenant == 0, 0.9, 0.1))
    analysis = analyze_observations(
        draw_failures(random, np.where(DURING, raise_rate(rates), rates)), template=template, tenant=tenant
    )
    assert (analysis.causes, analysis.has_risen_alike) == ([], True)


@pytest.mark.parametrize(("rollout_time", "is_cause"), [(0.4, True), (0.1, False), (0.7, False)])
def test_cutover_is_cause_only_if_rise_starts_with_it(random, rollout_time, is_cause):
    analysis = analyze_observations(
        draw_failures(random, np.where(TIMES >= 0.4, 0.3, 0.02)), template=rollout_time <= TIMES
    )
    assert [cause.has_control_group for cause in analysis.causes] == [False] * is_cause


@pytest.mark.parametrize(("rollout_time", "is_cause"), [(0, True), (-0.15, False)])
def test_cutover_is_judged_by_start_of_rise_that_has_ended(random, rollout_time, is_cause):
    analysis = analyze_observations(
        draw_failures(random, np.where(DURING & (TIMES < 0.2), 0.5, 0.02)), template=rollout_time <= TIMES
    )
    assert len(analysis.causes) == is_cause


def test_one_failure_just_before_cutover_does_not_exclude_it_as_cause(random):
    is_new = np.arange(SIZE) >= DURING.argmax() + 2
    values = draw_failures(random, np.where(is_new, 0.35, 0.02))
    values[DURING.argmax()] = True
    assert list_causes(analyze_observations(values, template=is_new)) == [({"template": True}, "new_value")]


def test_segment_that_was_always_higher_is_cause_if_others_hardly_ever_fail():
    index = np.arange(SIZE)
    tool = index % 3
    values = np.where(tool == 0, index % np.where(DURING, 9, 99) == 0, DURING & (index % 330 == 1))
    assert list_causes(analyze_observations(values, tool=tool)) == [({"tool": 0}, "rate_rose")]


@pytest.mark.parametrize("failing_tenant", [0, 1, 2])
def test_tenant_whose_calls_run_as_batch_is_cause_unless_rise_outlasts_it(random, failing_tenant):
    tenant = np.arange(SIZE) % 1000 // 375  # Its edges are those of the time bins.
    (cause,) = analyze_observations(
        draw_failures(random, np.where(DURING & (tenant == failing_tenant), 0.5, 0.02)), tenant=tenant
    ).causes
    assert cause.segment.conditions == (("tenant", failing_tenant),)
    is_outage = abs(TIMES - TIMES[DURING & (tenant == failing_tenant)].mean()) < 0.35
    assert (
        analyze_observations(draw_failures(random, np.where(DURING & is_outage, 0.5, 0.02)), tenant=tenant).causes == []
    )


def test_values_that_select_same_calls_are_one_cause(random):
    is_new = DURING & draw_failures(random, 0.3)
    analysis = analyze_observations(
        draw_failures(random, np.where(is_new, 0.4, 0.02)), template=is_new, release=is_new, host=np.zeros(SIZE)
    )
    assert [(cause.segment.conditions, cause.equivalents) for cause in analysis.causes] == [
        ((("template", True),), (("release", True),))
    ]


def test_one_failing_user_is_cause_instead_of_that_users_template(random):
    user = np.where(DURING & draw_failures(random, 0.04), 7, random.integers(100, 400, SIZE))
    analysis = analyze_observations(draw_failures(random, np.where(user == 7, 1, 0.02)), template=user % 2, user=user)
    assert list_causes(analysis) == [({"user": 7}, "new_value")]


def test_correlated_failures_of_users_invent_no_cause(random):
    user = np.arange(SIZE) // 25
    rates = np.where(random.random(SIZE // 25) < np.where(DURING[::25], 0.25, 0.03), 0.9, 0.01)[user]
    assert analyze_observations(draw_failures(random, rates), tenant=user % 8, user=user).causes == []


def test_oversampled_failures_of_segment_invent_no_cause(random):
    tenant, failures = random.integers(4, size=SIZE), draw_failures(random, np.where(DURING, 0.2, 0.04))
    probabilities = np.where(DURING & (tenant == 0) & ~failures, 0.2, 1)
    weights = draw_failures(random, probabilities) / probabilities
    assert list_causes(analyze_observations(failures, weights=np.minimum(weights, 1), tenant=tenant)) != []
    assert list_causes(analyze_observations(failures, weights=weights, tenant=tenant)) == []


def test_rollout_that_began_just_before_window_is_cause_in_sparse_sample(random):
    template, tag = (TIMES > -0.03) & draw_failures(random, 0.5), random.integers(3, size=SIZE)
    failures = draw_failures(random, np.where(template, np.where(DURING, 0.7, 0.95), 0.2))
    analysis = analyze_observations(failures, weights=np.where(failures, 1.0, 50), template=template, tag=tag)
    assert list_causes(analysis) == [({"template": True}, "share_grew")]


def test_amounts_have_causes_and_one_outlier_is_none(random):
    model, latency = random.integers(3, size=SIZE), random.lognormal(0, 0.5, SIZE)
    slow = latency * (model + 1) * np.where(DURING & (model == 0), 2.5, 1)
    assert list_causes(analyze_observations(slow, is_binary=False, model=model)) == [({"model": 0}, "rate_rose")]
    latency[-1] = 5000
    assert analyze_observations(latency, is_binary=False, model=model).causes == []


def test_template_that_lengthens_input_precedes_input_length(random):
    template = DURING & draw_failures(random, 0.5)
    lengths = np.where(template & draw_failures(random, 0.5), 9000, 1000) + random.integers(500, size=SIZE)
    analysis = analyze_observations(
        draw_failures(random, np.where(lengths > 5000, 0.8, 0.02)), template=template, input_length=lengths
    )
    assert [conditions for conditions, _ in list_causes(analysis)] == [
        {"template": True},
        {"input_length": Range(8000, None)},
    ]


def test_without_baseline_segments_are_compared_with_each_other(random):
    model = random.integers(2, size=SIZE)
    analysis = analyze_observations(
        draw_failures(random, np.where(model, 0.9, 0.02)), in_window=np.ones(SIZE, bool), model=model
    )
    assert list_causes(analysis) == [({"model": 1}, "higher_rate")]


@pytest.mark.filterwarnings("error")
@given(st.integers(0, 2**32), st.integers(1, 300), st.floats(0, 1), st.floats(0, 1), st.floats(0, 1), st.booleans())
def test_any_observations_give_valid_causes_without_numeric_warnings(seed, size, split, low, high, is_binary):
    random, in_window = np.random.default_rng(seed), np.arange(size) >= size * split
    tenant, template = random.integers(3, size=size), in_window & (random.random(size) < 2 * high)
    values = random.random(size) < np.where(template | (tenant == 0), high, low)
    analysis = analyze_observations(values, in_window=in_window, is_binary=is_binary, template=template, tenant=tenant)
    assert all(0 < cause.explained_share <= 1 and 0 <= cause.p_value <= 0.05 for cause in analysis.causes)

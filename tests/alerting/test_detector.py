"""Multi-day scenarios on the numpy detector. test_agreement.py checks that the rules match it."""

import io
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib import recfunctions

from benchmarks.risk_alert import measure_delays
from llmguard.alerting import cusum
from llmguard.alerting.detector import DriftDetector, DriftSeriesKey
from llmguard.alerting.signals import SIGNALS_BY_SENSITIVITY

DAY = 1440


class Scenario:
    def __init__(self, signal="parse"):
        self.detector, self.minute, self.signal, self.transition_minutes = DriftDetector(), 0, signal, set()

    def run_minutes(self, minutes, **versions):
        """Feed each version's (calls, failures) every minute, and return each drift's template and kind."""
        series_keys = [DriftSeriesKey("w", self.signal, "", ("m", name)) for name in versions]
        self.detector.add_series(series_keys)
        counts = np.zeros((3, len(self.detector.series_indices)))
        for series_key, (calls, failures) in zip(series_keys, versions.values(), strict=True):
            counts[:2, self.detector.series_indices[series_key]] = failures, calls
        for self.minute in range(self.minute + 1, self.minute + minutes + 1):  # noqa: B020
            if self.detector.step(self.minute, *counts):
                self.transition_minutes.add(self.minute)
        return [
            ((drift.attributed_series.version or (None, None))[1], "slow" if drift.is_slow_decay else "drift")
            for drift in self.detector.list_drifts()
        ]


def test_multi_day_incident_does_not_resolve():
    scenario = Scenario()
    scenario.run_minutes(120, v1=(200, 4))
    assert scenario.run_minutes(3 * DAY, v2=(200, 12)) == [("v2", "drift")]
    assert len(scenario.transition_minutes) == 1
    assert scenario.run_minutes(20, v1=(200, 4)) == []


def test_incident_does_not_raise_baseline():
    scenario = Scenario()
    scenario.run_minutes(120, v1=(200, 4))
    scenario.run_minutes(240, v1=(200, 100))
    assert scenario.run_minutes(30, v1=(200, 4)) == []
    assert scenario.run_minutes(5, v1=(200, 12)) == [(None, "drift")]


def test_incident_stays_open_without_traffic():
    scenario = Scenario()
    scenario.run_minutes(120, v1=(200, 4))
    scenario.run_minutes(10, v1=(200, 40))
    assert scenario.run_minutes(DAY) == [(None, "drift")]


def test_baseline_survives_three_days_without_traffic():
    scenario = Scenario()
    scenario.run_minutes(240, v1=(200, 4))
    scenario.run_minutes(3 * DAY)
    assert scenario.run_minutes(1, v2=(200, 30)) == [("v2", "drift")]


def test_drift_is_attributed_to_small_canary():
    scenario = Scenario()
    scenario.run_minutes(120, v1=(1000, 20))
    assert scenario.run_minutes(10, v1=(980, 24), v2=(20, 4)) == [("v2", "drift")]
    assert scenario.run_minutes(20, v1=(1000, 20)) == []


@pytest.mark.parametrize("signal", ["parse", "latency"])
@pytest.mark.parametrize(
    ("before", "during", "expected"),
    [
        ({"a": 2, "b": 2}, {"a": 30, "b": 30}, None),
        ({"a": 2, "b": 2, "c": 2}, {"a": 30, "b": 30, "c": 2}, None),
        ({"a": 2}, {"a": 30, "harmless": 30}, None),
        ({"a": 2}, {"a": 30}, None),
        ({"a": 2, "b": 2}, {"a": 2, "b": 30}, "b"),
        ({"a": 2}, {"a": 2, "new": 30}, "new"),
        ({"a": 2}, {"new": 30}, "new"),
    ],
)
def test_version_is_named_only_if_singled_out(signal, before, during, expected):
    scenario, scale = Scenario(signal), 100 if signal == "latency" else 1
    scenario.run_minutes(60, **{name: (100, bad * scale) for name, bad in before.items()})
    drifts = scenario.run_minutes(10, **{name: (100, bad * scale) for name, bad in during.items()})
    assert drifts == [(expected, "drift")]


def test_new_version_that_was_healthy_is_not_named():
    scenario = Scenario()
    scenario.run_minutes(60, v1=(100, 2))
    scenario.run_minutes(60, v2=(100, 2))
    assert scenario.run_minutes(5, v2=(100, 30)) == [(None, "drift")]


@pytest.mark.parametrize(("calls", "bursts"), [(1, [2, 1, 2, 1]), (10, [2, 1, 2, 1]), (100, [20]), (1000, [20])])
def test_burst_does_not_page_but_sustained_failures_do(calls, bursts):
    scenario = Scenario()
    scenario.run_minutes(300, v1=(calls, calls * 0.002))
    for failures in bursts:
        scenario.run_minutes(1, v1=(calls + failures, failures))
    assert scenario.detector.state["score"].max() < 0.5
    assert scenario.run_minutes(15, v1=(calls + max(bursts), max(bursts))) == [(None, "drift")]


def test_rise_at_one_call_a_minute_pages_within_ninety_minutes():
    scenario = Scenario()
    for _ in range(30):
        scenario.run_minutes(1, v1=(1, 1))
        scenario.run_minutes(49, v1=(1, 0))
    assert not scenario.transition_minutes
    for _ in range(12):
        scenario.run_minutes(6, v1=(1, 0))
        drifts = scenario.run_minutes(1, v1=(1, 1))
    assert drifts == [(None, "drift")]


def test_version_with_higher_baseline_raises_no_alert():
    scenario = Scenario()
    scenario.run_minutes(600, easy=(1000, 10), hard=(50, 15))
    assert not scenario.transition_minutes
    assert scenario.run_minutes(5, easy=(1000, 60), hard=(50, 15)) == [("easy", "drift")]


def test_one_minute_burst_does_not_page_at_low_volume():
    scenario = Scenario()
    scenario.run_minutes(600, v1=(10, 0))
    scenario.run_minutes(1, v1=(60, 50))
    scenario.run_minutes(60, v1=(10, 0))
    assert not scenario.transition_minutes


def test_provider_outage_pages_only_after_five_minutes():
    scenario = Scenario("errors")
    scenario.run_minutes(120, v1=(1000, 2))
    assert scenario.run_minutes(3, v1=(1000, 1000)) == []
    assert scenario.run_minutes(3, v1=(1000, 1000)) == [(None, "drift")]


def test_gradual_rise_is_reported_only_as_slow_decay():
    scenario = Scenario()
    scenario.run_minutes(DAY + 60, v1=(1000, 20))
    drifts = [scenario.run_minutes(DAY // 2, v1=(1000, 20 + 2 * half_day)) for half_day in range(1, 11)]
    assert (drifts[0], drifts[-1], len(scenario.transition_minutes)) == ([], [(None, "slow")], 1)


def test_cost_drift_is_independent_of_price_scale():
    for price in (0.00002, 3):
        scenario = Scenario("cost")
        scenario.run_minutes(120, v1=(20, 20 * price))
        assert scenario.run_minutes(120, v1=(20, 26 * price)) == []
        assert scenario.run_minutes(60, v2=(20, 60 * price)) == [("v2", "drift")]


def test_saved_state_omits_only_expired_series():
    scenario = Scenario()
    scenario.run_minutes(1, old=(0.0011, 0))
    scenario.run_minutes(200, v1=(200, 4))
    scenario.detector = DriftDetector().restore_state(scenario.detector.dump_state())
    assert [series_key.version for series_key in scenario.detector.series_indices] == [None, ("m", "v1")]
    assert scenario.run_minutes(1, v1=(200, 30)) == [(None, "drift")]


@pytest.mark.parametrize(("baseline_rate", "regressed_rate"), [(0.12, 0.22), (0.10, 0.19)])
@pytest.mark.parametrize(("answers_per_minute", "history_minutes"), [(2, DAY // 2), (20, 150)])
def test_doubled_flag_odds_raise_risk_alert(baseline_rate, regressed_rate, answers_per_minute, history_minutes):
    random = np.random.default_rng(0)
    rates = np.repeat([regressed_rate, baseline_rate], 20)
    delays, _ = measure_delays(random, answers_per_minute, baseline_rate, rates, history_minutes, history_minutes, 0)
    assert (delays[:20] > 0).all() and np.isfinite(delays[:20]).sum() >= 19
    assert np.isinf(delays[20:]).all()


def test_state_saved_by_release_has_no_detector_version():
    scenario = Scenario("risky")
    scenario.run_minutes(30, v1=(200, 4))
    state = zlib.decompress(scenario.detector.dump_state())
    released_state = state.replace(b'null,""]', b"null]").replace(b'],""]', b"]]")
    assert released_state != state
    restored = DriftDetector().restore_state(zlib.compress(released_state))
    assert restored.list_signal_statuses() == scenario.detector.list_signal_statuses()


def test_incident_in_state_saved_by_release_stays_open():
    scenario = Scenario()
    scenario.run_minutes(30, v1=(200, 4))
    scenario.run_minutes(5, v1=(200, 40))
    saved, released = io.BytesIO(zlib.decompress(scenario.detector.dump_state())), io.BytesIO()
    np.save(released, recfunctions.drop_fields(np.load(saved), "earlier_scores"))
    scenario.detector = DriftDetector().restore_state(zlib.compress(released.getvalue() + saved.read()))
    assert scenario.run_minutes(1, v1=(200, 8)) == [(None, "drift")]
    assert scenario.detector.state["score"].min() > 1


@given(
    st.sampled_from(list(SIGNALS_BY_SENSITIVITY)),
    st.integers(1, 10**7),
    st.floats(0, 1),
    st.floats(0, 1),
    st.integers(1, 10**4),
)
def test_increment_is_monotonic_in_failures_and_not_positive_at_baseline(sensitivity, calls, baseline, rate, fields):
    expected = cusum.compute_expected_rate(baseline * 1000, 1000, sensitivity)
    increments = [
        cusum.compute_cusum_increment(share * calls, calls, expected, fields, sensitivity)
        for share in (baseline, rate, rate / 2)
    ]
    assert np.isfinite(increments).all() and increments[1] >= increments[2] - 1e-9
    assert increments[0] <= 1e-9 or baseline > 0.99

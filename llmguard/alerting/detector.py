"""Drift detection in numpy, one minute per step. `rules.recording` implements the same steps in PromQL."""

import io
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from llmguard.alerting import cusum
from llmguard.alerting.signals import IMMEDIATE_SIGNALS, MEAN_SIGNALS, SAMPLED_SIGNALS, SIGNALS_BY_SENSITIVITY

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]


class DriftSeriesKey(NamedTuple):
    workflow: str
    signal: str
    subject: str = ""
    version: tuple[str, str] | None = None  # Model and prompt template; None for the whole workflow.
    detector_version: str = ""  # Empty for a signal that does not come from the detector, and for release 0.1.


class Drift(NamedTuple):
    attributed_series: DriftSeriesKey  # Its `version` is None unless the evidence singles one out.
    is_slow_decay: bool
    rate: float
    baseline: float


class SignalStatus(NamedTuple):
    workflow: str
    signal: str
    subject: str
    baseline: float
    calls: int  # The sample size of the baseline.
    score: float  # The maximum over the workflow and its versions.
    detector_version: str


# The field names are a stored format. 0 corresponds to an absent Prometheus series. "waiting" is a ring buffer of the
# counts within the learning lag, "blamed" marks the version or workflow that an open incident is attributed to, and
# "before" is the workflow's rate before that incident.
_STATE_DTYPE = np.dtype(
    [
        *((name, "f8") for name in ("learned_bad", "learned_total", "age", "expected", "score", "best")),
        *((name, "f8") for name in ("recent_bad", "recent_total", "before", "called_at", "frozen_until")),
        ("waiting", "f8", (cusum.LEARNING_LAG_MINUTES, 2)),
        ("repeated", "?", (cusum.REPEAT_WINDOW_MINUTES,)),
        ("earlier_scores", "f8", (cusum.BURST_WINDOW_MINUTES,)),
        ("blamed", "?"),
        ("decaying", "?"),
    ]
)


class DriftDetector:
    def __init__(self, accepted_signals: Mapping[str, Sequence[str]] | None = None) -> None:
        self.series_indices: dict[DriftSeriesKey, int] = {}
        self.state: NDArray[Any] = np.zeros(0, _STATE_DTYPE)
        self._accepted_signals = accepted_signals or {}
        self._rebuild_indices()

    def add_series(self, versions: Iterable[DriftSeriesKey]) -> None:
        """Allocate state for each of `versions` and for its workflow-level series."""
        for version in versions:
            if version not in self.series_indices:
                for series_key in (version._replace(version=None), version):
                    self.series_indices.setdefault(series_key, len(self.series_indices))
        if len(self.series_indices) > len(self.state):
            self.state = np.concatenate(
                [self.state, np.zeros(len(self.series_indices) - len(self.state), _STATE_DTYPE)]
            )
            self._rebuild_indices()

    def step(self, minute: int, bad: FloatArray, total: FloatArray, repeats: FloatArray) -> bool:
        """Process each version's counts in `minute` (since the epoch). Return whether an alert started or resolved."""
        state = self.state
        alerts = state["blamed"].copy(), state["decaying"].copy()
        bad, total = self._subtract_repeats(minute, bad, total, repeats)
        self._update_learned_counts(minute, bad, total)
        self._update_baselines(total)
        self._update_scores(minute, bad, total)
        self._update_incidents(minute, bad, total)
        self._update_decay()
        return bool((alerts[0] != state["blamed"]).any() or (alerts[1] != state["decaying"]).any())

    def list_drifts(self) -> list[Drift]:
        state, series_keys, drifts = self.state, list(self.series_indices), []
        bad, total = self._sum_by_workflow(state["recent_bad"]), self._sum_by_workflow(state["recent_total"])
        for index in np.flatnonzero(state["blamed"]):
            drifts.append(
                Drift(series_keys[index], False, float(bad[index] / total[index]), float(state["before"][index]))
            )
        for index in np.flatnonzero(state["decaying"] & ~self._is_any_in_workflow(state["blamed"])):
            rate = state["learned_bad"][index] / state["learned_total"][index]
            drifts.append(Drift(series_keys[index], True, float(rate), float(state["best"][index])))
        return drifts

    def list_signal_statuses(self) -> list[SignalStatus]:
        """Return the baseline and score of each workflow-level series that has a baseline."""
        state, scores = self.state, np.zeros(len(self.state))
        np.maximum.at(scores, self._parent_indices, state["score"])
        bad, total = state["learned_bad"].tolist(), state["learned_total"].tolist()
        return [
            SignalStatus(
                *series_key[:3],
                bad[index] / total[index],
                round(total[index]),
                float(scores[index]),
                series_key.detector_version,
            )
            for series_key, index in self.series_indices.items()
            if series_key.version is None and total[index]
        ]

    def dump_state(self) -> bytes:
        """Serialize the state of the series that have not expired."""
        state, file = self.state, io.BytesIO()
        is_retained = (state["expected"] > 0) | (state["learned_total"] > 0) | state["waiting"].any(axis=(1, 2))
        is_retained |= state["blamed"] | state["repeated"].any(axis=1)
        is_retained |= self._is_workflow & self._is_any_in_workflow(is_retained)
        np.save(file, state[is_retained])
        file.write(
            msgspec.json.encode([series_key for series_key, index in self.series_indices.items() if is_retained[index]])
        )
        return zlib.compress(file.getvalue(), 1)

    def restore_state(self, data: bytes) -> Self:
        file = io.BytesIO(zlib.decompress(data))
        saved = np.load(file)
        self.state = np.zeros(len(saved), _STATE_DTYPE)
        self.state["earlier_scores"] = saved["score"][:, None]  # Release 0.1 did not save this field.
        self.state[list(saved.dtype.names)] = saved
        self.series_indices = {
            series_key: index
            for index, series_key in enumerate(msgspec.json.decode(file.read(), type=list[DriftSeriesKey]))
        }
        self._rebuild_indices()
        return self

    def _rebuild_indices(self) -> None:
        keys = list(self.series_indices)
        # Plain tuples are equal to the keys, and much cheaper to build.
        indices: dict[Any, int] = self.series_indices
        self._parent_indices = np.array([indices[*key[:3], None, key.detector_version] for key in keys], dtype=int)
        self._sibling_groups = _assign_groups(
            (key.workflow, key.signal, key.detector_version, key.version is None) for key in keys
        )
        self._cross_detector_groups = _assign_groups(key[:-1] for key in keys)
        self._is_workflow: BoolArray = self._parent_indices == np.arange(len(keys))
        self._is_monitored = np.array(
            [key.signal not in self._accepted_signals.get(key.workflow, ()) for key in keys], dtype=bool
        )
        signals = [key.signal for key in keys]

        def select_signals(names: Sequence[str]) -> BoolArray:
            return np.array([signal in names for signal in signals], dtype=bool)

        self._is_sampled, self._is_mean = select_signals(SAMPLED_SIGNALS), select_signals(MEAN_SIGNALS)
        self._is_immediate = select_signals(IMMEDIATE_SIGNALS)
        masks = {sensitivity: select_signals(names) for sensitivity, names in SIGNALS_BY_SENSITIVITY.items()}
        self._sensitivity_masks = {sensitivity: mask for sensitivity, mask in masks.items() if mask.any()}

    def _compute_max_across_detectors(self, values: NDArray[Any]) -> FloatArray:
        """Return, for each series, the maximum of `values` over the series that differ only in `detector_version`."""
        maxima = np.full(len(values), -np.inf)
        np.maximum.at(maxima, self._cross_detector_groups, values.astype(float))
        return maxima[self._cross_detector_groups]

    def _sum_by_workflow(self, values: NDArray[Any]) -> FloatArray:
        """Return, for each series, the sum of `values` over its workflow-level series and that series' versions."""
        sums: FloatArray = np.bincount(self._parent_indices, values, len(values))[self._parent_indices]
        return sums

    def _is_any_in_workflow(self, flags: BoolArray) -> BoolArray:
        return self._sum_by_workflow(flags) > 0

    def _subtract_repeats(
        self, minute: int, bad: FloatArray, total: FloatArray, repeats: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        repeated = self.state["repeated"]
        repeated[:, minute % cusum.REPEAT_WINDOW_MINUTES] = repeats > 0
        if repeats.any():
            repeats = repeats * (repeated.sum(axis=1) <= cusum.MAX_REPEAT_MINUTES)
        total = np.maximum(total - repeats, 0)
        bad = np.maximum(bad - repeats, 0) * (total > 0)
        workflow_bad, workflow_total = (self._sum_by_workflow(counts) * self._is_workflow for counts in (bad, total))
        return bad + workflow_bad, total + workflow_total

    def _update_learned_counts(self, minute: int, bad: FloatArray, total: FloatArray) -> None:
        state = self.state
        lagged_counts = state["waiting"][:, minute % cusum.LEARNING_LAG_MINUTES]
        is_learning = state["frozen_until"][self._parent_indices] < minute
        is_sparse = self._is_sampled & (state["learned_total"][self._parent_indices] < cusum.SAMPLED_MIN_MEMORY)
        decay = np.where(is_sparse, cusum.SAMPLED_BASELINE_DECAY, cusum.BASELINE_DECAY)
        learned_total = state["learned_total"] * decay + lagged_counts[:, 1] * is_learning
        has_history = learned_total > cusum.MIN_LEARNED_CALLS
        state["age"] = (state["age"] + 1) * has_history
        state["learned_total"] = learned_total * has_history
        state["learned_bad"] = (state["learned_bad"] * decay + lagged_counts[:, 0] * is_learning) * has_history
        lagged_counts[:, 0], lagged_counts[:, 1] = bad, total

    def _update_baselines(self, total: FloatArray) -> None:
        state = self.state
        own = self._compute_expected_rates(state["learned_bad"], state["learned_total"])
        own = np.where(self._is_immediate, cusum.add_young_baseline_margin(own, state["age"]), own)
        is_frozen = self._is_any_in_workflow(state["blamed"]) & (state["expected"] > 0)
        workflow = np.where(is_frozen, state["expected"], own)[self._parent_indices]
        is_established = self._find_established_versions()
        # Detection in a sample is slow enough for the workflow's baseline to learn a new version's rate first.
        established = self._compute_expected_rates(
            *(
                self._sum_by_workflow(state[name] * (is_established & self._is_sampled))
                for name in ("learned_bad", "learned_total")
            )
        )
        inherited = np.where(established > 0, np.minimum(established, workflow), workflow)
        has_baseline = (workflow > 0) & ((own > 0) | ((total > 0) & ~is_established))
        version = np.maximum(inherited, own * is_established) * has_baseline
        state["expected"] = np.where(is_frozen, state["expected"], np.where(self._is_workflow, workflow, version))

    def _compute_expected_rates(self, bad: FloatArray, total: FloatArray) -> FloatArray:
        rates = np.zeros(len(total))
        for sensitivity, mask in self._sensitivity_masks.items():
            selected = mask & (total > 0)
            rates[selected] = cusum.compute_expected_rate(bad[selected], total[selected], sensitivity)
        return rates

    def _find_established_versions(self) -> BoolArray:
        """Return which versions are established under any detector, so that an upgrade makes no version new."""
        age, total = self.state["age"], self.state["learned_total"]
        is_initial = age[self._parent_indices] - age < cusum.INITIAL_VERSION_MINUTES
        lacks_samples = (
            self._is_sampled & (age < cusum.SAMPLED_NEW_VERSION_MINUTES) & (total < cusum.SAMPLED_NEW_VERSION_TOTAL)
        )
        is_mature = (age >= cusum.NEW_VERSION_MINUTES) & ~lacks_samples
        is_established: BoolArray = ~self._is_workflow & (age > 0) & (is_initial | is_mature)
        return self._compute_max_across_detectors(is_established) > 0

    def _find_workflows_in_rollout(self, total: FloatArray) -> BoolArray:
        """Return the workflow-level series with a recent detector upgrade, which shifts each one's mix of versions."""
        age = self.state["age"]
        youngest = -self._compute_max_across_detectors(np.where((age > 0) | (total > 0), -age, -np.inf))
        oldest = self._compute_max_across_detectors(age)
        is_recent_upgrade: BoolArray = (youngest < cusum.DETECTOR_ROLLOUT_MINUTES) & (youngest < oldest)
        return self._is_workflow & is_recent_upgrade

    def _update_scores(self, minute: int, bad: FloatArray, total: FloatArray) -> None:
        state = self.state
        state["called_at"][total > 0] = minute
        timeout = np.where(self._is_sampled, cusum.SAMPLED_INACTIVE_VERSION_MINUTES, cusum.INACTIVE_VERSION_MINUTES)
        workflow_has_calls = self._compute_max_across_detectors(total)[self._parent_indices] > 0
        is_inactive = (minute - state["called_at"] >= timeout) & workflow_has_calls
        is_in_rollout = self._find_workflows_in_rollout(total)
        score = state["score"] * cusum.SCORE_DECAY * ~(is_inactive | is_in_rollout)
        expected = state["expected"]
        sibling_counts = np.bincount(self._sibling_groups, expected > 0)[self._sibling_groups]
        for sensitivity, mask in self._sensitivity_masks.items():
            selected = mask & (total > 0) & (expected > 0) & ~is_in_rollout
            score[selected] += cusum.compute_cusum_increment(
                bad[selected], total[selected], expected[selected], sibling_counts[selected], sensitivity
            )
        window = (minute - np.arange(cusum.BURST_WINDOW_MINUTES)) % cusum.LEARNING_LAG_MINUTES
        window_bad, window_total = state["waiting"][:, window].sum(axis=1).T
        earlier_score = state["earlier_scores"][:, minute % cusum.BURST_WINDOW_MINUTES]
        limit = earlier_score + cusum.compute_window_increment_limit(window_bad, window_total, expected)
        score = np.where(self._is_immediate & (total > 0) & (expected > 0), np.minimum(score, limit), score)
        state["score"] = earlier_score[:] = np.where(score > cusum.MIN_SCORE, np.minimum(score, cusum.MAX_SCORE), 0)

    def _update_incidents(self, minute: int, bad: FloatArray, total: FloatArray) -> None:
        state = self.state
        retained_share = cusum.compute_retained_share(np.maximum(self._sum_by_workflow(state["recent_total"]), 1))
        has_score = self._is_any_in_workflow(state["score"] > 0) & ~self._is_workflow
        state["recent_bad"] = (state["recent_bad"] * retained_share + bad) * has_score
        state["recent_total"] = (state["recent_total"] * retained_share + total) * has_score
        state["blamed"] &= self._is_any_in_workflow(state["score"] > cusum.RECOVERY_SCORE) & self._is_monitored
        opening = (
            self._is_any_in_workflow(state["score"] >= 1)
            & ~self._is_any_in_workflow(state["blamed"])
            & self._is_monitored
        )
        for index in np.flatnonzero(opening & self._is_workflow & (state["learned_total"] > 0)):
            attributed_index = self._attribute_incident(int(index))
            state["blamed"][attributed_index] = True
            state["before"][attributed_index] = state["learned_bad"][index] / state["learned_total"][index]
        state["frozen_until"][self._is_any_in_workflow(state["blamed"])] = minute + cusum.LEARNING_LAG_MINUTES

    def _attribute_incident(self, workflow_index: int) -> int:
        """Return the index of the version that the evidence singles out, or else `workflow_index`."""
        has_counts = (self.state["recent_total"] > 0) & (self.state["expected"] > 0)
        indices = np.flatnonzero((self._parent_indices == workflow_index) & has_counts)
        if not indices.size:
            return workflow_index
        versions = self.state[indices]
        bad, total, baseline = versions["recent_bad"], versions["recent_total"], versions["expected"]
        worst = np.argmax(cusum.compute_attribution_score(versions["score"], bad, total, baseline))
        counts = np.array([bad, total * baseline])
        if self._is_mean[workflow_index]:
            counts = cusum.scale_to_failures(counts, baseline)
        evidence = *counts[:, worst], *counts.sum(axis=1)
        was_healthy = cusum.has_healthy_history(
            versions["learned_bad"], versions["learned_total"], bad, total, baseline
        )
        has_failed_since_rollout = not (self._find_established_versions()[indices] | was_healthy)[worst]
        if cusum.is_rise_confined(*evidence) and (has_failed_since_rollout or cusum.exceeds_other_versions(*evidence)):
            return int(indices[worst])
        return workflow_index

    def _update_decay(self) -> None:
        state = self.state
        is_mature = self._is_workflow & self._is_monitored & (state["age"] >= cusum.MIN_BASELINE_AGE_MINUTES)
        raised_best = np.where(state["best"] > 0, state["best"] * cusum.BEST_BASELINE_GROWTH, np.inf)
        state["best"] = np.where(is_mature, np.minimum(raised_best, state["expected"]), 0)
        state["decaying"] &= is_mature
        for sensitivity, mask in self._sensitivity_masks.items():
            selected = mask & is_mature
            if selected.any():
                odds = np.where(state["decaying"][selected], cusum.DECAY_CLOSE_ODDS, cusum.DECAY_OPEN_ODDS)
                learned = state["learned_bad"][selected], state["learned_total"][selected], state["best"][selected]
                state["decaying"][selected] = cusum.has_decayed(*learned, odds=odds, is_mean=sensitivity.is_mean)


def _assign_groups(keys: Iterable[Hashable]) -> NDArray[np.intp]:
    """Return a group index for each of `keys`, the same for equal keys."""
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(key, len(indices)) for key in keys], dtype=np.intp)

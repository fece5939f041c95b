"""Convert calls, runs, scores and feedback to batches of metric updates, with bounded label cardinality."""

from collections import Counter
from collections.abc import Collection, Hashable
from typing import Any

from llmguard.records import SAFETY_CHECKS, Call, Feedback, Labels, Run, RunKind, Score
from llmguard.settings import Settings
from llmguard.telemetry import catalog
from llmguard.telemetry.catalog import Metric

OTHER = "other"  # Replaces a label value that exceeds a limit.
_MAX_LABEL_SETS_PER_WORKFLOW = 40
# The maximum number of values of each label: per label set, and in total.
_VALUE_LIMITS = {"field": (100, 4000), "tag": (50, 1000), "served_model": (10, 1000), "tool": (50, 1000)}
_MAX_TRACKED_FAILURES = 4000
_MAX_REPEATS_PER_RUN = 20  # Later failures count again, so that one long run cannot hide an outage.


class CardinalityLimiter:
    """Admits the first distinct values that it sees, up to a limit per group and a limit in total."""

    def __init__(self) -> None:
        self._values_by_group: dict[Hashable, set[Hashable]] = {}
        self._value_count = 0

    def try_admit(self, group: Hashable, value: Hashable, max_per_group: int, max_total: int) -> bool:
        values = self._values_by_group.get(group, ())
        if value in values:
            return True
        if len(values) >= max_per_group or self._value_count >= max_total:
            return False
        self._values_by_group.setdefault(group, set()).add(value)
        self._value_count += 1
        return True


class LabelLimiter:
    """Replaces label values with `OTHER` beyond fixed limits, so that traffic cannot create unbounded series."""

    def __init__(self) -> None:
        self._workflows = CardinalityLimiter()
        self._label_sets = CardinalityLimiter()
        self._values = {label: CardinalityLimiter() for label in _VALUE_LIMITS}

    def limit_labels(self, labels: Labels, settings: Settings) -> Labels:
        """Apply `limits.label_sets`. A per-workflow limit keeps one workflow from using all of it."""
        max_sets, workflow = settings.limits.label_sets, labels.workflow
        max_workflows = max_sets // 2
        if not (workflow in settings.workflows or self._workflows.try_admit(None, workflow, max_workflows, max_sets)):
            return Labels(OTHER, OTHER, OTHER)
        if self._label_sets.try_admit(workflow, labels, _MAX_LABEL_SETS_PER_WORKFLOW, max_sets):
            return labels
        return Labels(workflow, OTHER, OTHER)

    def limit_value(self, label: str, labels: Labels, value: str) -> str:
        return value if self._values[label].try_admit(labels, value, *_VALUE_LIMITS[label]) else OTHER


class RunFailureTracker:
    """Finds the failures that repeat an earlier one in their run. They are not independent evidence of drift."""

    def __init__(self) -> None:
        self._failures: dict[Hashable, tuple[int, int]] = {}  # The step of the latest failure, and the failure count.

    def track_failure(self, call: Call, metric: Metric, *subject: str) -> bool:
        """Record a failure of the check or tool `subject` on `call`, and return whether it is a repeat."""
        if call.run_id is None:
            return False
        key = (call.run_id, metric, subject)
        last_step, count = self._failures.pop(key, (0, 0))
        self._failures[key] = call.step, count + 1
        if len(self._failures) > _MAX_TRACKED_FAILURES:
            del self._failures[next(iter(self._failures))]
        # A run without tools may be a batch of unrelated requests, so only consecutive failures are related.
        return 0 < count <= _MAX_REPEATS_PER_RUN and (bool(call.tool_results) or call.step == last_step + 1)


class MetricBatch:
    """Accumulates updates, so that a batch of calls costs one update per series, in Prometheus and in the store.

    Keys are `(metric, *label values)`. The first label value of a per-call metric is a `Labels`.
    """

    __slots__ = ("_limiter", "_run_failures", "counts", "samples")

    def __init__(self, limiter: LabelLimiter | None = None, run_failures: RunFailureTracker | None = None) -> None:
        self._limiter = limiter or LabelLimiter()
        self._run_failures = run_failures or RunFailureTracker()
        self.counts: dict[tuple[Any, ...], float] = {}
        self.samples: dict[tuple[Any, ...], list[float]] = {}

    def add(self, *key: Any, amount: float = 1) -> None:
        self.counts[key] = self.counts.get(key, 0) + amount

    def observe(self, metric: Metric, value: float, *label_values: Any) -> None:
        self.samples.setdefault((metric, *label_values), []).append(value)

    def add_call(self, labels: Labels, call: Call, repeated_failures: Collection[str] = ()) -> None:
        """`repeated_failures` names the failed checks that repeat a recent failure of the same caller."""
        add = self.add
        add(catalog.CALLS, labels, call.status)
        if call.input_tokens is not None:
            add(catalog.TOKENS, labels, "input", amount=call.input_tokens)
        if call.output_tokens is not None:
            add(catalog.TOKENS, labels, "output", amount=call.output_tokens)
        if call.cost_usd is not None:
            add(catalog.COST, labels, amount=call.cost_usd)
        if call.ttft_ms is not None:
            self.observe(catalog.FIRST_TOKEN, call.ttft_ms / 1000, labels)
        if call.served_model:
            add(catalog.SERVED_MODEL, labels, self._limiter.limit_value("served_model", labels, call.served_model))
        if call.status == "ok":
            self.observe(catalog.DURATION, call.latency_ms / 1000, labels)
            unpriced = "no_usage" if call.input_tokens is None or call.output_tokens is None else "no_price"
            add(catalog.PRICED_CALLS, labels, unpriced if call.cost_usd is None else "priced")
        elif call.status == "error":
            self._add_run_repeat(catalog.RUN_REPEAT_ERRORS, labels, call)
        for check in call.checks:
            if call.retry_of is None:
                add(catalog.CHECKS, labels, check.name, check.outcome)
            if check.outcome != "fail":
                continue
            if check.name in SAFETY_CHECKS:
                add(catalog.LEAKS, labels, "confirmed" if check.confirmed else "suspected")
            elif call.retry_of is None and check.name not in repeated_failures:
                self._add_run_repeat(catalog.RUN_REPEAT_FAILURES, labels, call, check.name)
        for name in repeated_failures:
            add(catalog.REPEAT_FAILURES, labels, name)
        if call.retry_of is not None:
            outcome = "fail" if call.failed_checks else "pass"
            add(catalog.RETRIES, labels, outcome if call.status == "ok" else "error")
        if call.tools or call.tool_results:
            self._add_tools(labels, call)

    def _add_tools(self, labels: Labels, call: Call) -> None:
        limit_value = self._limiter.limit_value
        for name in call.tools:
            self.add(catalog.TOOL_CALLS, labels, limit_value("tool", labels, name))
        # The request that follows a failed one sends the same results again.
        if call.status != "error" and call.retry_of is None:
            for result in call.tool_results:
                tool = limit_value("tool", labels, result.name)
                self.add(catalog.TOOL_RESULTS, labels, tool, "error" if result.is_error else "ok")
                if result.is_error:
                    self._add_run_repeat(catalog.RUN_REPEAT_TOOL_ERRORS, labels, call, tool)

    def _add_run_repeat(self, metric: Metric, labels: Labels, call: Call, *subject: str) -> None:
        if self._run_failures.track_failure(call, metric, *subject):
            self.add(metric, labels, *subject)

    def add_run(self, labels: Labels, run: Run) -> None:
        """Count a finished run."""
        self.add(catalog.RUNS, labels, run.outcome)
        self.observe(catalog.RUN_STEPS, run.step_count, labels)
        self.observe(catalog.RUN_DURATION, run.duration_seconds, labels)
        if run.cost_usd is not None:
            self.observe(catalog.RUN_COST, run.cost_usd, labels)

    def add_verdict(self, labels: Labels, call: Call, verdict: str, unscored_reason: str = "no_sources") -> None:
        """Count the verdict of a sampled answer, and `unscored_reason` if the verdict is `unscored`."""
        self.add(catalog.VERDICTS, labels, verdict)
        self.add(catalog.WEIGHTED_VERDICTS, labels, verdict, amount=_get_sampling_weight(call))
        if verdict == "unscored":
            self.add(catalog.UNSCORED, labels, unscored_reason)
        if call.tag is not None:
            self.add(catalog.TAG_VERDICTS, labels, self._limiter.limit_value("tag", labels, call.tag), verdict)

    def add_score(self, labels: Labels, call: Call, score: Score, *, had_sources: bool) -> None:
        assessment = score.assessment
        # A recalibration shifts the flag rate as a new detector does, so it also gets its own drift baselines.
        version = "+".join(filter(None, (assessment.detector_version, assessment.recalibration_id)))
        self.add_verdict(labels, call, score.verdict, assessment.unscored_reason or OTHER)
        if score.verdict != "unscored":
            self.add(catalog.DETECTOR_VERDICTS, labels, version, score.verdict)
        if had_sources:
            outcome = {"safe": "pass", "unscored": "error"}.get(assessment.verdict, "fail")
            self.add(catalog.CHECKS, labels, "grounding", outcome)
            if outcome != "error":
                self.add(catalog.DETECTOR_CHECKS, labels, version, outcome)
        if assessment.risk is not None and assessment.verdict != "unscored":
            self.observe(catalog.RISK, assessment.risk, labels)
            self.add(catalog.WEIGHTED_RISK, labels, amount=assessment.risk * _get_sampling_weight(call))
        for kind in {finding.kind for finding in assessment.findings}:
            self.add(catalog.FINDINGS, labels, kind)
        self._add_judge_scores(labels, score)

    def add_conversation_score(self, labels: Labels, kind: RunKind, score: Score) -> None:
        """Count the judge's verdict on a whole run or session."""
        self.add(catalog.CONVERSATION_VERDICTS, labels, kind, score.verdict)
        self._add_judge_scores(labels, score)

    def _add_judge_scores(self, labels: Labels, score: Score) -> None:
        for judge_score in score.judged:
            if judge_score.score is not None:
                self.observe(catalog.JUDGE_SCORE, judge_score.score, labels, judge_score.criterion)

    def add_feedback(self, labels: Labels, feedback: Feedback, previous: Feedback | None) -> None:
        """Count what `feedback` adds to the same call's `previous` feedback.

        A counter cannot decrease, so an acceptance that an edit replaces is counted as superseded. Edit rates subtract
        that count from their denominator.
        """
        is_superseding = previous is not None and previous.outcome == "accepted" != feedback.outcome
        if previous is None or is_superseding:
            self.add(catalog.FEEDBACK, labels, feedback.outcome)
        if is_superseding:
            self.add(catalog.SUPERSEDED_FEEDBACK, labels)
        # The leaves of an array share a field label, so leaves are matched by their number per label.
        previous_counts = Counter(previous.fields if previous else ())
        previous_fields = {field for field, _ in previous_counts}
        for (field, is_edited), count in Counter(feedback.fields).items():
            field_label = self._limiter.limit_value("field", labels, field)
            added_count = count - previous_counts[field, is_edited]
            if added_count > 0 and (is_edited or field not in previous_fields):
                outcome = "edited" if is_edited else "kept"
                self.add(catalog.FIELD_FEEDBACK, labels, field_label, outcome, amount=added_count)
                if superseded_count := min(added_count, previous_counts[field, False]):
                    self.add(catalog.SUPERSEDED_FIELD_FEEDBACK, labels, field_label, amount=superseded_count)
        if feedback.edit_distance is not None and (previous is None or previous.edit_distance is None):
            self.observe(catalog.EDIT_DISTANCE, feedback.edit_distance, labels)


def _get_sampling_weight(call: Call) -> float:
    return 1 / (call.sample_rate or 1)

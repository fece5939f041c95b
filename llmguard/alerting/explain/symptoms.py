"""Derive the symptoms of each failure of a signal."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
import sqlalchemy as sa

from llmguard.alerting.explain.samples import Sample, load_judge_scores
from llmguard.alerting.explain.segments import BoolArray
from llmguard.alerting.signals import SIGNALS
from llmguard.checks.agent.history import StepMatcher
from llmguard.records import SAFETY_CHECKS, Call, CheckResult, JudgeScore, Run, find_last_turn
from llmguard.store import calls, observations, schema
from llmguard.store.call_filter import FEEDBACK_SIGNALS
from llmguard.store.observations import RUN_SIGNALS, SignalScope
from llmguard.text.fences import FENCE, strip_code_fence

MAX_EXAMINED = 500
HIGH_QUANTILE = 0.9  # An amount above this quantile of the baseline is a failure.
_MAX_LOADED_HISTORIES = 18  # They are needed only for examples.

_PROBLEM = re.compile(r"(?P<prefix>arguments of [^:]+: )?(?P<path>\$[^\s:]*):? (?P<rule>.+?)(?: \(\w+\))?")
_FINDING_DESCRIPTIONS = {
    "contradiction": "a claim contradicts the sources",
    "ungrounded": "a claim is not in the sources",
    "fabrication": "a name, number or reference is fabricated",
    "miscitation": "a citation does not support its claim",
    "self_contradiction": "the answer contradicts itself",
    "leakage": "the answer leaks data",
}
_AMOUNT_FIELDS = {"output_tokens": "output tokens", "input_tokens": "input tokens", "ttft_ms": "ms to the first token"}


class Symptom(NamedTuple):
    description: str
    excerpt: str = ""
    group: str = ""  # If set, symptoms with this key are one pattern, which lists their most frequent descriptions.


def select_ids(sample: Sample, mask: BoolArray) -> list[str]:
    """Return at most MAX_EXAMINED ids in `mask`, by a seeded random choice. Periodic traffic would alias a stride."""
    indices = np.random.default_rng(0).permutation(np.flatnonzero(mask))[:MAX_EXAMINED]
    return sorted(sample.columns["id"][index] for index in indices.tolist())


class Failures:
    """The failures that are examined, with the related rows that their signal needs."""

    def __init__(self, db: sa.Connection, scope: SignalScope, sample: Sample, mask: BoolArray) -> None:
        self._db, self._scope, self._sample = db, scope, sample
        self._ids = select_ids(sample, mask)
        self.calls = observations.load_calls(db, self._ids)
        self._related: dict[str, dict[str, Any]] = {}
        self._remaining_histories = _MAX_LOADED_HISTORIES

    def iter_symptoms(self, call: Call) -> Iterable[Symptom]:
        signal, subject = self._scope.signal, self._scope.subject
        if signal in RUN_SIGNALS:
            return self._iter_run_symptoms(call)
        if signal == "errors":
            return [Symptom(f"the error is `{call.error or 'unknown'}`")]
        if signal == "tool_errors":
            names = {result.name for result in call.tool_results if result.is_error and subject in ("", result.name)}
            errors = self._load_tool_errors(call)
            return [Symptom(f"the tool `{name}` returned an error", errors.get(name, "")) for name in sorted(names)]
        if signal in FEEDBACK_SIGNALS:
            return self._iter_edit_symptoms(call)
        if self._scope.is_sampled:
            return self._iter_score_symptoms(call)
        if self._scope.is_amount:
            return self._iter_amount_symptoms(call)
        symptoms = [
            symptom for check in self._list_failed_checks(call) for symptom in self._describe_check(call, check)
        ]
        return symptoms or self._iter_score_symptoms(call)

    def _get_related(self, column: sa.Column[Any], call: Call) -> Any:
        key = str(column)
        if key not in self._related:
            self._related[key] = observations.load_by_call(self._db, column, self._ids)
        return self._related[key].get(call.id)

    def _get_reply(self, call: Call, check: CheckResult | None = None) -> str:
        """Return the masked answer, or the arguments of the tool call that `check` names, or else of the first one."""
        if (encoded := self._get_related(schema.texts.c.transcript, call)) is None:
            return ""
        transcript = calls.decode_transcript(encoded)
        if not transcript.tool_calls or (check and check.name == "tool_error_ignored" and transcript.answer):
            return transcript.answer
        reason = check.reason if check else ""
        named = (item for item in transcript.tool_calls if re.search(rf"\bof {re.escape(item.name)}[: ]", reason))
        return next(named, transcript.tool_calls[0]).arguments

    def _load_tool_errors(self, call: Call) -> dict[str, str]:
        """Return the masked text of each tool's error that is new in `call`, if its text is stored."""
        if self._remaining_histories == 0 or self._get_related(schema.texts.c.transcript, call) is None:
            return {}
        self._remaining_histories -= 1
        transcript = calls.get_transcript(self._db, call.id)
        messages = transcript.prompt.messages if transcript else ()
        steps = filter(None, map(StepMatcher().add_message, messages[find_last_turn(messages, len(messages))[0] :]))
        return {step.call.name: step.result.text for step in steps if step.result and step.has_failed}

    def _list_failed_checks(self, call: Call) -> list[CheckResult]:
        signal, failed = SIGNALS[self._scope.signal], [check for check in call.checks if check.outcome == "fail"]
        if signal.name == "leaks":
            return [check for check in failed if check.name in SAFETY_CHECKS]
        subject = self._scope.subject
        return [
            check for check in failed if (check.name == subject if subject else signal.includes_subject(check.name))
        ]

    def _describe_check(self, call: Call, check: CheckResult) -> list[Symptom]:
        reply = "" if check.name in SAFETY_CHECKS else self._get_reply(call, check)
        if call.finish_reason == "length" and (check.name in ("parse", "truncated", "empty") or "JSON" in check.reason):
            return [Symptom("cut off at `max_tokens`", reply)]
        if check.name == "parse":
            return [Symptom(describe_parse_failure(check.reason, reply), reply)]
        if check.name in ("schema", "tool_arguments"):
            return [_describe_schema_problem(part, reply) for part in check.reason.split("; ") if part != "and more"]
        description = check.reason or f"the check `{check.name}` failed"
        return [Symptom(description, reply, check.name + re.sub(r"\d+", "", description))]

    def _iter_edit_symptoms(self, call: Call) -> Iterator[Symptom]:
        fields = msgspec.json.decode(self._get_related(schema.feedback.c.fields, call) or "[]")
        labels = sorted({label for label, is_edited in fields if is_edited and self._scope.subject in ("", label)})
        reply, final = self._get_reply(call), (self._get_related(schema.feedback.c.final, call) or b"").decode()
        for label in labels:
            old, new = (_find_json_value(text, label) for text in (reply, final))
            yield Symptom(f"users edit the field `{label}`", f"{old} → {new}" if old and new else "")
        if not labels:
            is_rejected = self._get_related(schema.feedback.c.outcome, call) == "rejected"
            yield Symptom("users reject the answer" if is_rejected else "users edit the text", final or reply)

    @cached_property
    def _judge_scores(self) -> dict[str, list[JudgeScore]]:
        return load_judge_scores(self._db, self._scope.subject if self._scope.signal == "judge" else "", self._ids)

    def _iter_score_symptoms(self, call: Call) -> Iterator[Symptom]:
        encoded = self._scope.signal != "judge" and self._get_related(schema.scores.c.score, call)
        if encoded and (assessment := calls.decode_score(encoded).assessment).verdict in ("review", "reject"):
            yield from (Symptom(_FINDING_DESCRIPTIONS[item.kind], item.claim) for item in assessment.findings)
            if not assessment.findings:
                claim = next((claim.text for claim in assessment.claims if claim.supported is False), "")
                yield Symptom(_FINDING_DESCRIPTIONS["ungrounded"], claim)
            return
        for judged in self._judge_scores.get(call.id, ()):
            if (judged.score or 0) < 1:
                yield Symptom(f"the judge lowered its score on `{judged.criterion}`", judged.reason)

    @cached_property
    def _baseline_limits(self) -> dict[str, float]:
        baseline = observations.load_calls(self._db, select_ids(self._sample, ~self._sample.data.in_window))
        columns = {name: [getattr(call, name) for call in baseline if getattr(call, name)] for name in _AMOUNT_FIELDS}
        return {name: float(np.quantile(values, HIGH_QUANTILE)) for name, values in columns.items() if values}

    def _iter_amount_symptoms(self, call: Call) -> Iterator[Symptom]:
        for name, limit in self._baseline_limits.items():
            if (value := getattr(call, name) or 0) > limit:
                unit = _AMOUNT_FIELDS[name]
                yield Symptom(f"over {limit:,.0f} {unit}, the earlier 90th percentile", f"{value:,.0f} {unit}")
        if call.attempts > 1:
            yield Symptom("the SDK retried the request", f"{call.attempts} attempts")

    @cached_property
    def _runs(self) -> tuple[dict[str, Run], dict[str, observations.RunTools]]:
        run_ids = [call.run_id or "" for call in self.calls]
        return observations.load_runs(self._db, run_ids), observations.load_run_tools(self._db, run_ids)

    def _iter_run_symptoms(self, call: Call) -> Iterator[Symptom]:
        run, tools = self._runs[0].get(call.run_id or ""), self._runs[1].get(call.run_id or "")
        if run is None or tools is None:
            return
        steps = f"{run.step_count} steps"
        yield from (Symptom(f"the tool `{name}` returned an error", steps) for name in sorted(tools.failed))
        yield from (Symptom(f"the check `{name}` failed", steps) for name in sorted(tools.failed_checks))
        if run.outcome not in ("completed", "failed_check"):
            yield Symptom(f"the run's outcome is `{run.outcome}`", steps)


def describe_parse_failure(reason: str, reply: str) -> str:
    """Return the kind of a failure of `parse`, from its `reason` and the masked `reply`, which may be empty."""
    reply = reply.strip()
    if "Markdown fence" in reason or reply.startswith(FENCE):
        return "wrapped in a Markdown fence"
    if "it is empty" in reason:
        return "the reply is empty"
    if "Extra data" in reason and reply[:1] in "{[":
        return "text follows the JSON"
    if reply and reply[0] not in "{[":
        return "text precedes the JSON" if "{" in reply else "prose instead of JSON"
    if re.match(r"[{\[\s]+'", reply):
        return "single quotes instead of double quotes"
    if "trailing comma" in reason or re.search(r",\s*[}\]]", reply):
        return "a trailing comma"
    if reply and reply[-1] not in "}]":
        return "the JSON ends before it is complete"
    return re.sub(r" at line \d+, column \d+", "", reason) or "not JSON"


def _describe_schema_problem(problem: str, reply: str) -> Symptom:
    if not (match := _PROBLEM.fullmatch(problem)):
        return Symptom(re.sub(r" at line \d+, column \d+", "", problem) or "the schema is violated", reply)
    path, rule, prefix = match["path"], match["rule"].replace("Input should", "should"), match["prefix"] or ""
    field = re.sub(r"\[\d+]", "[]", path).removeprefix("$").removeprefix(".")
    name, value = f"`{field}`" if field else "the JSON", _find_json_value(reply, path)
    # A value that differs from an allowed one only in case is the schema's text, not the reply's.
    for allowed in re.findall(r"""["']([^"']+)["']""", rule):
        if (text := value.strip('"')) != allowed and text.lower() == allowed.lower():
            return Symptom(f"{prefix}{name} is `{text}`, not `{allowed}`", reply, f"{prefix}{field} case")
    return Symptom(f"{prefix}{name} {rule}", f"{field}: {value}" if field and value else reply)


def _find_json_value(text: str, path: str) -> str:
    """Return the JSON of the value at `path` in `text`, or "" if there is none. A wildcard is the first item."""
    try:
        value = json.loads(strip_code_fence(text))
        for key in re.findall(r"[^.\[\]]+", path.removeprefix("$").replace("[]", "[0]").replace("[*]", "[0]")):
            value = value[int(key)] if isinstance(value, list) else value[key]
        return json.dumps(value, ensure_ascii=False)
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""

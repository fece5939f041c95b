"""`CompletedCall`, the values that are derived from it on demand, and the user's view of those values."""

import contextvars
from typing import Any, Literal, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from llmguard import checks, edits, pricing
from llmguard.pipeline.labels import TemplateHistory, build_labels, encode_receipt
from llmguard.providers import ModelRequest, ResponseParser, WireFormat, WireRequest
from llmguard.records import (
    SAFETY_CHECKS,
    CheckResult,
    Choice,
    Labels,
    Replay,
    Reply,
    Scope,
    Source,
    Status,
    ToolResult,
)
from llmguard.settings import Settings
from llmguard.telemetry import Telemetry

CONTENT_CHECK = "content"
EMPTY_REPLY = Reply()
INCOMPLETE_ERROR = "incomplete_stream"
UNREADABLE_REASON = "the reply could not be read"
_EMPTY_CHOICE = Choice()
_EMPTY_REGISTRY = checks.CheckRegistry()


class LazyRequest:
    """A `WireRequest` that is parsed when an attribute of its content is first read, usually on another thread."""

    _parsed: WireRequest | None = None

    def __init__(self, wire_format: WireFormat, url: str, secrets: tuple[str, ...], body: bytes) -> None:
        self.wire_format = wire_format
        self.url = url
        self.secrets = secrets
        self.body = body

    def parse(self) -> WireRequest:
        if self._parsed is None:
            self._parsed = self.wire_format.parse_request(self.url, {}, self.body, self.secrets)
        return self._parsed

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parse(), name)


class CompletedCall(Struct, frozen=True, array_like=True):
    """All that was observed about a finished call. Every source of calls produces this record."""

    id: str  # From `generate_call_id(timestamp)`.
    timestamp: float  # The start, in seconds since the epoch.
    request: ModelRequest
    reply: Reply
    scope: Scope
    status: Status
    latency_seconds: float
    first_token_seconds: float | None = None
    error: str | None = None  # The kind of error, never the provider's message.
    attempts: int = 1  # HTTP requests, including the SDK's own retries.
    retry_of: str | None = None
    base_url: str = ""
    provider_name: str = "unknown"
    request_size: int = 0  # In bytes, as is `response_size`. They count towards `limits.pending_megabytes`.
    response_size: int = 0
    unreadable_reason: str | None = None  # Why `reply` is incomplete although the call succeeded.
    extra_checks: tuple[CheckResult, ...] = ()  # Found by the source; each replaces the format check of its name.
    replay: Replay | None = None  # Set only if the workflow has `consistency_runs`.
    context: contextvars.Context | None = None  # Supplies the parent span and the bound log variables.
    # A response that is left unparsed to save time on the application's thread. While it is set, `reply`, `status` and
    # `error` are placeholders; `CallAnalysis.get_call` returns the call with their values.
    response_body: bytes | None = None
    missing_content_reason: str | None = None  # Why the source has no text of the reply, so that no check can run.
    trace_id: str | None = None  # Set by a source that has the call's span.
    tool_results: tuple[ToolResult, ...] = ()  # From the spans of tools. They count if the request shows no result.
    stream_end: Literal["complete", "aborted"] | None = None  # Set if `response_body` is a stream of events.

    @property
    def has_checkable_reply(self) -> bool:
        """Whether the call succeeded and is not a background request, whose output comes later."""
        if self.status != "ok" or self.missing_content_reason is not None:
            return False
        return self.unreadable_reason is not None or not (self.reply.pending or self.request.background)

    def __repr__(self) -> str:
        return f"CompletedCall({self.id})"  # The fields contain prompt text and credentials.


def finish_parsing(parser: ResponseParser, *, at_end: bool) -> tuple[Reply, str | None]:
    """Return the reply, and why it is unreadable if it is."""
    reply = parser.build_reply(at_end=at_end)
    if reply.finished and parser.skipped_event_count:
        return reply, f"{parser.skipped_event_count} of the stream's events could not be read"
    return reply, None


def classify_reply(reply: Reply, *, is_aborted: bool) -> tuple[Status, str | None]:
    """Return the status and the error of a call whose transport did not fail."""
    if reply.error:
        return "error", reply.error
    if reply.finished:
        return "ok", None
    return ("aborted", None) if is_aborted else ("error", INCOMPLETE_ERROR)


class _Outcome(Struct, frozen=True):
    """The fields of a `CompletedCall` that outlive `CallAnalysis.finalize`."""

    status: Status | None = None  # None while the call is open.
    error: str | None = None
    reply: Reply = EMPTY_REPLY
    base_url: str = ""


class RunStep(Struct, frozen=True, gc=False):
    """A call's position in its run, as far as this process has seen the run."""

    run_id: str
    totals_before: checks.RunTotals  # Up to the previous call that had a reply, which is the last that was checked.
    totals: checks.RunTotals  # Including this call.
    tool_results: tuple[ToolResult, ...] = ()
    history_key: int | None = None
    response_key: int | None = None
    # If the run began in a call that this process did not see, one of these tells the store which call this continues.
    parent_key: int | None = None
    parent_id: str | None = None
    call_count: int = 0  # The run's calls in this process, including retries.
    earlier_texts: tuple[str, ...] = ()  # Of the run or session. Set until `finalize`, if the reply calls a tool.


class RunLocator(Protocol):
    def add_call(self, analysis: "CallAnalysis") -> None:
        """Note that the call has finished. This runs on the application's thread."""

    def locate_call(self, analysis: "CallAnalysis") -> None:
        """Set `analysis.run_step`, after setting those of the calls that finished earlier."""


class AnalysisServices(NamedTuple):
    """The parts of a Monitor that `CallAnalysis` uses."""

    check_registry: checks.CheckRegistry
    template_history: TemplateHistory
    telemetry: Telemetry
    run_tracker: RunLocator


class CallAnalysis:
    """Computes the checks, labels and fingerprints of one call, each when it is first needed.

    The application's thread and the pipeline's share the results. If both compute one at the same time, the first
    result is kept. `finalize` computes the rest and drops the prompt, so that a retained `CallResult` stays small.
    """

    _outcome = _Outcome()
    _call: CompletedCall | None = None
    format_checks: list[CheckResult] | None = None  # Set only if they had to run on the calling thread.
    is_exported = False  # True for a recovered call that its own process has logged and counted.
    run_step: RunStep | None = None  # Set by `get_run_step`.
    _is_priced = False
    _cost_usd: float | None = None
    _checks: list[CheckResult] | None = None
    _labels: Labels | None = None
    _fingerprints: bytes | None = None

    def __init__(
        self, call_id: str, request: ModelRequest, scope: Scope, settings: Settings, services: AnalysisServices
    ) -> None:
        self.call_id = call_id
        self.scope_run_id = scope.run_id
        self.settings = settings
        self._inputs: tuple[ModelRequest, Scope] | None = (request, scope)
        self._services = services

    @property
    def outcome(self) -> CompletedCall | _Outcome:
        return self.get_call() or self._outcome

    @property
    def choice(self) -> Choice:
        choices = (self.get_call() or self._outcome).reply.choices
        return choices[0] if choices else _EMPTY_CHOICE

    def complete(self, call: CompletedCall, format_checks: list[CheckResult] | None = None) -> None:
        """Set the outcome. Checks run on demand, except that the application's own code runs now, on its thread.

        That code is a custom check or the validator of a schema. `format_checks` are the results of an earlier run.
        """
        registry, workflow = self._services.check_registry, self.settings.workflows.get(call.scope.workflow)
        is_configured = workflow is not None and (workflow.checks or workflow.reply_schema is not None)
        if format_checks is None and (is_configured or call.scope.schema is not None or not registry.is_empty):
            call = self._parse_response(call)
            format_checks = self._run_format_checks(call, registry)
        self.format_checks, self._call = format_checks, call
        self._services.run_tracker.add_call(self)

    def get_call(self) -> CompletedCall | None:
        """Return the call with its response parsed, or None while it is open and after `finalize`."""
        call = self._call
        if call is not None and call.response_body is not None:
            call = self._call = self._parse_response(call)
        return call

    def get_checks(self) -> list[CheckResult]:
        """Return the results of all checks, or an empty list while the call is open."""
        if self._checks is None and (call := self.get_call()) is not None:  # `finalize` sets `_checks` first.
            results = (
                self._run_format_checks(call, _EMPTY_REGISTRY) if self.format_checks is None else self.format_checks
            )
            results = results + self._run_safety_checks(call) + self._run_agent_checks(call)
            self._checks = results if self._checks is None else self._checks
        return self._checks or []

    def get_run_step(self) -> RunStep | None:
        """Return the call's position in its run, or None while the call is open."""
        if self.run_step is None and self._call is not None:
            try:
                self._services.run_tracker.locate_call(self)
            except Exception as error:
                self._services.telemetry.record_internal_error("pipeline", error)
                self.run_step = RunStep(self.scope_run_id or self.call_id, checks.RunTotals(), checks.RunTotals(1))
        return self.run_step

    def get_labels(self) -> Labels:
        inputs = self._inputs
        if self._labels is None and inputs is not None:
            request: ModelRequest = inputs[0].parse() if type(inputs[0]) is LazyRequest else inputs[0]
            scope = inputs[1]
            history = self._services.template_history
            template = scope.prompt_template or history.infer_template_name(scope.workflow, request.fingerprint)
            secrets = self.settings.registered_secrets + request.secrets
            labels = build_labels(scope.workflow, request.model, template, secrets)
            self._labels = self._labels or labels
        assert self._labels is not None
        return self._labels

    def get_fingerprints(self) -> bytes | None:
        """Return the fingerprints of the output's fields, or None while the call is open."""
        if self._fingerprints is None and (call := self.get_call()) is not None:
            choice = call.reply.choices[0] if call.reply.choices else _EMPTY_CHOICE
            workflow = self.settings.get_workflow(call.scope.workflow)
            output, schema = choice.answer, checks.get_reply_schema(call.request, call.scope, workflow)
            if choice.tool_calls:
                output, schema = choice.tool_calls[0].arguments, call.request.tools.get(choice.tool_calls[0].name)
            self._fingerprints = edits.compute_fingerprints(self.call_id, output, schema)
        return self._fingerprints

    def compute_cost(self) -> float | None:
        """Return the cost in US dollars, or None if the usage or the price is unknown."""
        if not self._is_priced and (outcome := self.outcome).status is not None:
            model, prices = self.get_labels().model, self.settings.prices
            self._cost_usd = pricing.compute_reply_cost(model, outcome.reply, prices, outcome.base_url)
            self._is_priced = True
        return self._cost_usd

    def finalize(self) -> None:
        self.get_checks()
        self.get_fingerprints()
        self.get_labels()
        if (step := self.get_run_step()) and step.earlier_texts:
            self.run_step = replace(step, earlier_texts=())
        outcome = self.outcome
        self._outcome = _Outcome(outcome.status, outcome.error, outcome.reply, outcome.base_url)
        self._call = self._inputs = None

    def _parse_response(self, call: CompletedCall) -> CompletedCall:
        if call.response_body is None:
            return call
        try:
            request: Any = call.request.parse() if isinstance(call.request, LazyRequest) else call.request
            if call.stream_end is None:
                reply, unreadable_reason = request.wire_format.parse_response(call.response_body), None
            else:
                parser = request.wire_format.create_stream_parser()
                parser.feed(call.response_body)
                reply, unreadable_reason = finish_parsing(parser, at_end=call.stream_end == "complete")
        except Exception as parser_error:
            self._services.telemetry.record_internal_error("wire", parser_error)
            return replace(call, response_body=None, unreadable_reason=UNREADABLE_REASON)
        status, error = classify_reply(reply, is_aborted=call.stream_end == "aborted")
        outcome = {"reply": reply, "status": status, "error": error, "unreadable_reason": unreadable_reason}
        return replace(call, request=request, response_body=None, **outcome)

    def _run_format_checks(self, call: CompletedCall, registry: checks.CheckRegistry) -> list[CheckResult]:
        if call.missing_content_reason is not None and call.status == "ok":
            return [CheckResult(CONTENT_CHECK, "error", call.missing_content_reason)]
        if not call.has_checkable_reply:
            return []
        if call.unreadable_reason is not None:
            return [CheckResult("reply", "error", call.unreadable_reason)]
        try:
            results = checks.check_format(call.request, call.reply, call.scope, self.settings, registry)
        except Exception as error:
            self._services.telemetry.record_internal_error("checks", error)
            results = [CheckResult("reply", "error", "the checks could not run")]
        if not call.request.readable:
            results.append(CheckResult("request", "error", "the request could not be read"))
        for extra in call.extra_checks:
            if extra.name not in self.settings.get_workflow(call.scope.workflow).skip_checks:
                results = [*(result for result in results if result.name != extra.name), extra]
        return results

    def _run_safety_checks(self, call: CompletedCall) -> list[CheckResult]:
        is_complete = call.has_checkable_reply
        if not is_complete and not (call.reply.choices and call.reply.choices[0].text):
            return []
        with self._services.telemetry.capture_internal_errors("checks"):
            results = checks.check_safety(call.request, call.reply, call.scope, self.settings)
            # The application has seen the start of an interrupted stream, so a failure counts but a pass does not.
            return results if is_complete else [result for result in results if result.outcome == "fail"]
        return [CheckResult(name, "error", "the check could not run") for name in SAFETY_CHECKS]

    def _run_agent_checks(self, call: CompletedCall) -> list[CheckResult]:
        """Run the checks that read the request's history or the run's totals."""
        results: list[CheckResult] = []
        workflow = self.settings.get_workflow(call.scope.workflow)
        try:
            if call.has_checkable_reply and call.unreadable_reason is None:
                results = self._check_history(call)
            has_budget = workflow.max_run_steps or workflow.max_run_cost_usd or workflow.max_run_seconds
            if has_budget and call.status == "ok" and (step := self.get_run_step()):
                results = results + checks.check_run_budget(step.totals_before, step.totals, workflow)
        except Exception as error:
            self._services.telemetry.record_internal_error("checks", error)
            return [CheckResult("reply", "error", "the checks of the run could not run")]
        return results

    def _check_history(self, call: CompletedCall) -> list[CheckResult]:
        """If an identifier has no source, search the earlier steps too: the application may have trimmed them."""
        results = checks.check_agent(call.request, call.reply, call.scope, self.settings)
        is_unsourced = any(each.name == checks.ARGUMENT_SOURCE_CHECK and each.outcome == "fail" for each in results)
        if not is_unsourced or not (step := self.get_run_step()) or not step.earlier_texts:
            return results
        scope = replace(call.scope, sources=(*call.scope.sources, *map(Source, step.earlier_texts)))
        return checks.check_agent(call.request, call.reply, scope, self.settings)


class CallResult:
    """The read-only view of one call. A stream has no `status`, `output` or `checks` until it ends."""

    __slots__ = ("_analysis",)

    def __init__(self, analysis: CallAnalysis) -> None:
        self._analysis = analysis

    def __repr__(self) -> str:
        return f"<llmguard call {self.id} {self.status or 'open'}>"

    @property
    def id(self) -> str:
        """The id to pass to `feedback`."""
        return self._analysis.call_id

    @property
    def run_id(self) -> str | None:
        """The id of the call's run. Outside `watch`, a stream has none until it ends."""
        step = self._analysis.get_run_step() if self._analysis.scope_run_id is None else None
        return step.run_id if step else self._analysis.scope_run_id

    @property
    def status(self) -> Status | None:
        """`ok`, `error` or `aborted`, or None while a stream is open."""
        return self._analysis.outcome.status

    @property
    def error(self) -> str | None:
        """The kind of error, such as `http_429` or `timeout`."""
        return self._analysis.outcome.error

    @property
    def reply(self) -> Reply:
        return self._analysis.outcome.reply

    @property
    def output(self) -> str:
        """The text of the first choice, or ""."""
        return self._analysis.choice.text

    @property
    def checks(self) -> list[CheckResult]:
        """The result of each check that applies. Reading it runs the background checks at once."""
        return list(self._analysis.get_checks())

    @property
    def failures(self) -> list[CheckResult]:
        """The checks with the outcome `fail`."""
        return [check for check in self._analysis.get_checks() if check.outcome == "fail"]

    @property
    def passed(self) -> bool:
        """Whether the call succeeded and every check has the outcome `pass`."""
        return self.status == "ok" and all(check.outcome == "pass" for check in self._analysis.get_checks())

    @property
    def cost_usd(self) -> float | None:
        """The cost, or None if the usage or the price is unknown."""
        return self._analysis.compute_cost()

    @property
    def receipt(self) -> str:
        """A token to pass to `feedback` in a process that does not share this process's store."""
        return encode_receipt(self.id, self._analysis.get_labels(), self._analysis.get_fingerprints())

"""Decide which calls are stored with their text and which are scored, and mask that text."""

import json
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from llmguard import checks
from llmguard._utils.strings import replace_surrogates
from llmguard.masking import Masker
from llmguard.pipeline.calls import CallAnalysis, CompletedCall
from llmguard.pipeline.labels import UNVERSIONED
from llmguard.providers import ModelRequest
from llmguard.records import (
    Call,
    Choice,
    ConsistencyJob,
    Prompt,
    Reply,
    Scope,
    Source,
    TemplateDefinition,
    ToolCall,
    Transcript,
    Verdict,
)
from llmguard.settings import Settings
from llmguard.telemetry.metrics import MetricBatch

MAX_TEXT_CHARACTERS = 16 * 2**20
_MAX_TEMPLATES = 1000
_MAX_TEMPLATE_CHARACTERS = 2**16
_TEMPLATE_INTERVAL_SECONDS = 3600
_RECORD_BYTES = 4096  # An upper estimate per call, so that a limit on bytes also bounds the number of calls.


class UnmaskedContent(Struct, frozen=True):
    """The text of a call before masking, which needs the store's key."""

    transcript: Transcript
    secrets: tuple[str, ...]
    size: int  # In characters.

    def mask(self, mask_key: bytes) -> Transcript | None:
        """Return the masked transcript, or None if `size` exceeds `MAX_TEXT_CHARACTERS`."""
        if self.size > MAX_TEXT_CHARACTERS:
            return None
        sources = tuple(
            Source(*(field and replace_surrogates(field) for field in astuple(source)))
            for source in self.transcript.sources
        )
        return Masker(mask_key, self.secrets).mask_transcript(replace(self.transcript, sources=sources))


class UnmaskedTemplate(Struct, frozen=True):
    definition: TemplateDefinition
    secrets: tuple[str, ...]

    def mask(self, mask_key: bytes) -> TemplateDefinition:
        definition = self.definition
        texts = [replace_surrogates(text) for text in (definition.instructions, definition.schema, definition.tools)]
        instructions, schema, tools = Masker(mask_key, self.secrets).mask_in_context(texts, Transcript(""))
        return replace(definition, instructions=instructions, schema=schema, tools=tools)


class PendingCall(Struct, frozen=True):
    """What is written to the store for one call."""

    record: Call
    fingerprints: bytes | None
    verdict: Verdict | None = None  # `unscored` for a sampled answer that has neither sources nor a judge.
    content: UnmaskedContent | None = None
    reasons: tuple[str, ...] = ()  # Why `content` is stored: `sampled`, `failed` or both.
    should_score: bool = False
    consistency_job: ConsistencyJob | None = None
    template: UnmaskedTemplate | None = None
    # As in `RunStep`.
    parent_key: int | None = None
    parent_id: str | None = None
    awaits_tool: bool = False  # The reply calls a tool that the application is to execute.
    is_linked: bool = False  # The store has moved it to the run of its parent.
    # The same call with the opposite `record.sampled`. It is set if the store may move the call to another run.
    alternative: "PendingCall | None" = None

    @property
    def is_in_run(self) -> bool:
        """Whether the call's run has a row and is counted. A single call without a tool is not."""
        return self.record.step > 1 or self.awaits_tool or bool(self.record.tool_results) or self.parent_key is not None

    @property
    def text_size(self) -> int:
        return (self.content.size if self.content else 0) + (self.alternative.text_size if self.alternative else 0)


class CallBatch(Struct, frozen=True):
    """Calls that were made under the same `settings`, with their metric updates."""

    settings: Settings
    timestamp: float
    metrics: MetricBatch
    calls: list[PendingCall]
    final_call_ids: list[str] = []  # The last call, in this batch or an earlier one, of each block that has exited.

    @property
    def size(self) -> int:
        text_size = sum([call.text_size for call in self.calls])
        replay_size = sum(len(call.consistency_job.replay.body) for call in self.calls if call.consistency_job)
        return len(self.calls) * _RECORD_BYTES + text_size + replay_size


class ReviewRequest(Struct, frozen=True):
    """A request to store the text of an already submitted call for human review."""

    call_id: str
    reason: str
    content: UnmaskedContent


def build_pending_call(call: CompletedCall, analysis: CallAnalysis, record: Call) -> PendingCall:
    pending_call, step = _apply_policy(call, analysis, record), analysis.run_step
    tool_calls = analysis.choice.tool_calls
    awaits_tool = bool(tool_calls) and not all(call.request.is_output_tool(item.name) for item in tool_calls)
    if step is None or not (awaits_tool or step.parent_key or step.parent_id):
        return pending_call
    alternative = None
    if (step.parent_key or step.parent_id) and 0 < record.sample_rate < 1:
        alternative = _apply_policy(call, analysis, replace(record, sampled=not record.sampled))
    return replace(
        pending_call,
        parent_key=step.parent_key,
        parent_id=step.parent_id,
        awaits_tool=awaits_tool,
        alternative=alternative,
    )


def _apply_policy(call: CompletedCall, analysis: CallAnalysis, record: Call) -> PendingCall:
    is_sampled = record.sampled and call.has_checkable_reply
    has_failed = bool(record.failed_checks)
    if not is_sampled and not has_failed:
        return PendingCall(record, analysis.get_fingerprints())
    # Imported on the pipeline's thread, so that it does not delay the application's first call.
    from llmguard.evidence import may_have_sources

    settings, choice = analysis.settings, analysis.choice
    content = extract_content(call.request, call.reply, call.scope, settings)
    is_low_risk = settings.get_workflow(call.scope.workflow).risk == "low"
    is_answer = call.status == "ok" and not content.transcript.tool_calls
    can_ground = is_answer and (is_sampled or not is_low_risk) and may_have_sources(content.transcript)
    can_judge = is_sampled and not is_low_risk and settings.judge is not None
    should_score = is_answer and (can_ground or can_judge)
    needs_content = settings.store_text or (is_sampled and should_score)
    return PendingCall(
        record,
        analysis.get_fingerprints(),
        verdict="unscored" if is_answer and is_sampled and not should_score else None,
        content=content if needs_content else None,
        reasons=tuple(reason for reason, applies in (("sampled", is_sampled), ("failed", has_failed)) if applies),
        should_score=should_score,
        consistency_job=ConsistencyJob(record, call.replay, choice) if is_sampled and call.replay else None,
    )


class TemplateSampler:
    """Selects one call an hour of each prompt template, whose instructions, schema and tools define the template."""

    def __init__(self) -> None:
        self._due_times: dict[tuple[str, str], float] = {}

    def build_template(self, call: CompletedCall, record: Call, settings: Settings) -> UnmaskedTemplate | None:
        key = (record.workflow, record.prompt_template)
        if record.at < self._due_times.get(key, 0) or record.prompt_template == UNVERSIONED or not settings.store_text:
            return None
        if len(self._due_times) >= _MAX_TEMPLATES:
            self._due_times = {key: due_at for key, due_at in self._due_times.items() if due_at > record.at}
        if len(self._due_times) >= _MAX_TEMPLATES or not call.request.readable or call.missing_content_reason:
            return None
        self._due_times[key] = record.at + _TEMPLATE_INTERVAL_SECONDS
        request = call.request
        schema = checks.get_reply_schema(request, call.scope, settings.get_workflow(call.scope.workflow))
        tools = ", ".join(
            f"{json.dumps(name)}: {_format_schema(spec) or 'null'}" for name, spec in request.tools.items()
        )
        texts = [
            text[:_MAX_TEMPLATE_CHARACTERS]
            for text in (request.system, _format_schema(schema), tools and f"{{{tools}}}")
        ]
        definition = TemplateDefinition(*key, record.at, texts[0], texts[1], texts[2], record.user_id)
        return UnmaskedTemplate(definition, settings.registered_secrets + request.secrets)


def _format_schema(schema: Any) -> str:
    """Return the JSON text of a schema in any of the forms that `watch`, the settings and requests have."""
    if schema is None or isinstance(schema, bytes):
        return (schema or b"").decode(errors="replace")
    try:
        return json.dumps(schema if isinstance(schema, dict) else schema.model_json_schema())
    except Exception:  # The `schema` check reports an unusable schema.
        return ""


def extract_content(request: ModelRequest, reply: Reply, scope: Scope, settings: Settings) -> UnmaskedContent:
    messages, sources = request.prompt.messages, scope.sources
    choice = reply.choices[0] if reply.choices else Choice()
    size = len(choice.text) + sum(len(message.text) for message in messages) + sum(len(item.text) for item in sources)
    size += sum(len(tool_call.arguments) for tool_call in choice.tool_calls)
    prompt = Prompt(messages, request.prompt.partial or reply.hosted_tools)
    if choice.tool_calls and all(request.is_output_tool(tool_call.name) for tool_call in choice.tool_calls):
        transcript = Transcript(_join_outputs(choice.tool_calls), prompt, sources)
    else:
        transcript = Transcript(choice.answer or choice.refusal or "", prompt, sources, choice.tool_calls)
    if settings.get_workflow(scope.workflow).prompt_as_source:
        from llmguard.evidence import list_prompt_sources

        transcript = replace(transcript, sources=(*sources, *list_prompt_sources(transcript)))
    return UnmaskedContent(transcript, settings.registered_secrets + request.secrets, size)


def _join_outputs(tool_calls: tuple[ToolCall, ...]) -> str:
    """Return the structured output as one JSON answer: the arguments of a single call, or an array of them."""
    arguments = [tool_call.arguments for tool_call in tool_calls]
    return arguments[0] if len(arguments) == 1 else f"[{', '.join(arguments)}]"

"""The page of one call, with its highlighted findings and its label form."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import sqlalchemy as sa
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmguard.checks.agent.history import strip_tool_calls
from llmguard.checks.agent.tool_errors import is_tool_error
from llmguard.evidence import find_sources
from llmguard.pipeline.calls import CONTENT_CHECK
from llmguard.pipeline.storage_policy import MAX_TEXT_CHARACTERS
from llmguard.records import Assessment, Call, Feedback, Finding, Message, ToolCall
from llmguard.review.routing import triage_pending_calls
from llmguard.store import calls, runs
from llmguard.web.formatting import format_percent
from llmguard.web.label_form import build_label_context, get_saved_label
from llmguard.web.rendering import get_query_params, get_settings, get_store, render_page, templates


class TextSegment(NamedTuple):
    text: str
    is_highlighted: bool
    finding_numbers: list[int]  # One-based indices of the findings that end at this segment.


class HighlightedAnswer(NamedTuple):
    segments: list[TextSegment]
    findings: list[Finding]


def highlight_findings(answer: str, assessment: Assessment | None) -> HighlightedAnswer:
    findings = (
        sorted(_collect_findings(assessment), key=lambda finding: (finding.start, finding.end)) if assessment else []
    )
    depth_change: dict[int, int] = defaultdict(int)
    numbers_by_end = defaultdict(list)
    for number, finding in enumerate(findings, start=1):
        start, end = max(0, finding.start), min(len(answer), finding.end)
        if start < end:
            depth_change[start] += 1
            depth_change[end] -= 1
            numbers_by_end[end].append(number)
    segments, depth = [], 0
    for start, end in pairwise(sorted({0, len(answer), *depth_change})):
        depth += depth_change[start]
        segments.append(TextSegment(answer[start:end], depth > 0, numbers_by_end[end]))
    return HighlightedAnswer(segments, findings)


def _collect_findings(assessment: Assessment) -> list[Finding]:
    """Return the findings, plus one for each unsupported claim that no finding overlaps."""
    covered_indices = {index for finding in assessment.findings for index in range(finding.start, finding.end)}
    return [
        *assessment.findings,
        *(
            Finding("ungrounded", claim.text, claim.evidence, claim.severity or "low", start=claim.start, end=claim.end)
            for claim in assessment.claims
            if claim.supported is False and covered_indices.isdisjoint(range(claim.start, claim.end))
        ),
    ]


class PromptMessage(NamedTuple):
    message: Message
    text: str  # Without the tool calls, which are shown separately.
    tool_name: str | None  # Set on a tool's result.
    is_error: bool
    is_open: bool  # It is the last question, or a result that the answer responds to.


def list_prompt_messages(messages: Sequence[Message]) -> list[PromptMessage]:
    last_indices = {message.role: index for index, message in enumerate(messages)}
    tool_calls: dict[str | None, ToolCall] = {}
    rows = []
    for index, message in enumerate(messages):
        tool_calls |= {tool_call.id: tool_call for tool_call in message.tool_calls if tool_call.id}
        tool_call = tool_calls.get(message.tool_call_id)
        is_result = bool(message.tool_call_id or message.tool_name)  # A document block has the same role.
        name = (tool_call.name if tool_call else message.tool_name or "unknown") if is_result else None
        is_open = index == last_indices.get("user") or (is_result and index > last_indices.get("assistant", -1))
        is_error = is_result and is_tool_error(message, tool_call)
        rows.append(PromptMessage(message, strip_tool_calls(message), name, is_error, is_open))
    return rows


def describe_missing_text(call: Call, feedback: Feedback | None) -> str:
    """Return why the store has no text of `call`."""
    if call.status != "ok" and not call.failed_checks:
        return f"The call {'failed' if call.status == 'error' else 'was aborted'}, so it has no complete answer."
    if content_check := next((check for check in call.checks if check.name == CONTENT_CHECK), None):
        return f"Its text was not visible: {content_check.reason}."
    if not call.sampled and not call.failed_checks:
        reason = f"It was not in the random sample ({format_percent(call.sample_rate)} of calls), and failed no check."
        if feedback and feedback.outcome != "accepted":
            reason += (
                f" When the user {feedback.outcome} the answer, its text was not in memory: it is held for up to 15"
                " minutes on the host that made the call, unless `store_text` is false. Pass `original` to `feedback`"
                " to store the answer at any time."
            )
        return reason
    if not call.checks:
        return "No answer was recorded for it, as for a background request, whose output comes later."
    if (call.input_bytes or 0) > MAX_TEXT_CHARACTERS:
        return f"Its text exceeds the limit of {MAX_TEXT_CHARACTERS // 2**20} MB."
    return "The application had `store_text = false` when it made this call."


def get_call_or_raise(db: sa.Connection, call_id: str) -> Call:
    call_id = call_id.strip().lower()
    call = calls.get_call(db, call_id) if call_id.isprintable() else None
    if call is None:
        raise HTTPException(404, "No call has this id. It may have expired or been erased, or be in another store.")
    return call


def build_call_context(request: Request, call_id: str) -> dict[str, Any]:
    with get_store(request).read() as db:
        call = get_call_or_raise(db, call_id)
        call_id = call.id
        transcript, score = calls.get_transcript(db, call_id), calls.get_score(db, call_id)
        feedback = calls.get_feedback(db, call_id)
        return {
            "call": call,
            "is_run_step": bool(runs.find_run_steps(db, [call_id])),
            "transcript": transcript,
            "missing_text_reason": None if transcript else describe_missing_text(call, feedback),
            "text_reasons": calls.get_text_reasons(db, call_id),
            "sources": find_sources(transcript) if transcript else [],
            "score": score,
            "highlighted": transcript and highlight_findings(transcript.answer, score.assessment if score else None),
            "feedback": feedback,
            **build_label_context(request, db, call_id, call, transcript, feedback),
        }


def show_call(request: Request) -> Response:
    triage_pending_calls(get_store(request), get_settings(request), timeout_seconds=0)
    context = build_call_context(request, request.path_params["call_id"])
    saved_label = get_saved_label(request, context["call"].id) if get_query_params(request, "saved") else None
    return render_page(request, "call.html", saved_label=saved_label, **context)


templates.globals["list_prompt_messages"] = list_prompt_messages
routes = [Route("/calls/{call_id}", show_call)]

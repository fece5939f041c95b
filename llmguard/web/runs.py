"""The list of runs, the timeline of one run, and the conversation of one session."""

from collections import Counter
from typing import Any, NamedTuple, get_args

import msgspec
import sqlalchemy as sa
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmguard.checks.agent.history import strip_tool_calls
from llmguard.errors import InputError
from llmguard.pipeline.labels import sanitize_identifier
from llmguard.records import Message, RunKind, RunOutcome, Transcript
from llmguard.store import calls, runs
from llmguard.store.conversations import get_conversation_score
from llmguard.store.timeline import Step, load_timeline
from llmguard.text.times import parse_time
from llmguard.web.calls import HighlightedAnswer, describe_missing_text, highlight_findings
from llmguard.web.rendering import get_settings, get_store, parse_filter_params, render_page

PAGE_SIZE = 50

_LIST_PARAMS = ("workflow", "outcome", "since", "before")


class StepView(NamedTuple):
    number: int
    step: Step
    answer: Transcript
    highlighted: HighlightedAnswer

    @property
    def messages(self) -> list[tuple[str, str]]:
        """The role and the text of each new input message that is not empty."""
        formatted = [(message.role, _format_message(message)) for message in self.step.messages]
        return [(role, text) for role, text in formatted if text]

    @property
    def problems(self) -> list[str]:
        """The names of the failures in this step."""
        call, verdict = self.step.call, self.step.verdict
        return [
            *([call.status] if call.status != "ok" else []),
            *call.failed_checks,
            *dict.fromkeys(f"{use.name} failed" for use in self.step.tool_uses if use.is_error),
            *(["risky answer"] if verdict in ("review", "reject") else []),
        ]


def _format_message(message: Message) -> str:
    lines = [strip_tool_calls(message), *(f"{call.name}({call.arguments})" for call in message.tool_calls)]
    return "\n".join(filter(None, lines))


def show_run_list(request: Request) -> Response:
    params, outcomes = parse_filter_params(request, *_LIST_PARAMS), get_args(RunOutcome)
    workflow, since = params.get("workflow"), parse_time("since", params.get("since", "0"))
    before = parse_time("before", params.pop("before")) if "before" in params else None
    try:
        outcome = msgspec.convert(params.get("outcome"), RunOutcome | None)
    except msgspec.ValidationError:
        raise InputError(f"`outcome` must be one of {', '.join(outcomes)}, got {params['outcome']!r}") from None
    with get_store(request).read() as db:
        page = runs.list_runs(
            db, "run", workflow=workflow, outcome=outcome, since=since, before=before, limit=PAGE_SIZE + 1
        )
        total = runs.count_runs(db, "run", workflow=workflow, outcome=outcome, since=since)
        workflows = calls.list_distinct_values(db, "workflow")
    next_before = page[PAGE_SIZE - 1].started_at if len(page) > PAGE_SIZE else None
    context: dict[str, Any] = {"runs": page[:PAGE_SIZE], "total": total, "next_before": next_before, "since": since}
    return render_page(request, "runs.html", params=params, workflows=workflows, outcomes=outcomes, **context)


def show_run(request: Request) -> Response:
    return _render_timeline(request, "run")


def show_session(request: Request) -> Response:
    return _render_timeline(request, "session")


def _render_timeline(request: Request, kind: RunKind) -> Response:
    requested_id = request.path_params["id"].replace("\0", "")
    with get_store(request).read() as db:
        # An id that is personal data, such as an email address, is stored as a pseudonym.
        timeline = load_timeline(db, kind, requested_id) or load_timeline(
            db, kind, sanitize_identifier(requested_id.strip())
        )
        if timeline is None:
            message = f"No {kind} has this id. It may have expired or been erased, or be in another store."
            raise HTTPException(404, message)
        steps = [_build_step_view(db, number, step) for number, step in enumerate(timeline.steps, start=1)]
        score = get_conversation_score(db, kind, timeline.run.id)
        run_step_ids = runs.find_run_steps(db, [step.call.id for step in timeline.steps])
    context: dict[str, Any] = {"run": timeline.run, "steps": steps, "is_truncated": timeline.is_truncated}
    context |= {"conversation_score": score, "run_step_ids": run_step_ids}
    stores_text = get_settings(request).store_text
    missing_text_reasons = Counter(
        describe_missing_text(step.call, None) if stores_text else "The setting `store_text` is false."
        for step in timeline.steps
        if not step.has_text
    )
    return render_page(request, f"{kind}.html", missing_text_reasons=missing_text_reasons, **context)


def _build_step_view(db: sa.Connection, number: int, step: Step) -> StepView:
    score = calls.get_score(db, step.call.id) if step.has_text and step.verdict in ("review", "reject") else None
    highlighted = highlight_findings(step.answer, score.assessment if score else None)
    return StepView(number, step, Transcript(step.answer), highlighted)


routes = [
    Route("/runs", show_run_list),
    Route("/runs/{id:path}", show_run),
    Route("/sessions/{id:path}", show_session),
]

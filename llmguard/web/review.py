"""The review queue, the page of one item, the disputes and results pages, and the golden set download."""

import io
import re
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from llmguard.errors import InputError
from llmguard.evidence import TOOL_LABELS, find_sources
from llmguard.records import Source, Transcript, get_output_text
from llmguard.review import export, queue
from llmguard.review.routing import VISIBLE_REASONS, ReviewPolicy, triage_pending_calls
from llmguard.review.statistics import (
    WINDOW_DAYS,
    compute_category_shares,
    compute_reviewer_agreement,
    compute_statistics,
    get_window_start,
)
from llmguard.review.subjects import load_conversation, load_subject
from llmguard.store import calls, review, review_results
from llmguard.text.times import parse_time
from llmguard.web.calls import highlight_findings, list_prompt_messages
from llmguard.web.label_form import build_label_context, get_saved_label, parse_label_form
from llmguard.web.rendering import (
    Form,
    build_form_route,
    build_url,
    get_query_params,
    get_settings,
    get_store,
    redirect_to,
    render_page,
)

OWN_LABELS_PAGE_SIZE = 50


def show_queue(request: Request) -> Response:
    store, settings, params = get_store(request), get_settings(request), get_query_params(request, "workflow", "last")
    triage_pending_calls(store, settings, timeout_seconds=0)
    item_id = queue.assign_next_item(store, settings, request.state.user, params.get("workflow"))
    context = _build_item_context(request, item_id) if item_id else {"call": None}
    saved_label = get_saved_label(request, params["last"]) if "last" in params else None
    return _render_item_page(request, params.get("workflow"), "queue", saved_label=saved_label, **context)


def show_item(request: Request) -> Response:
    """Show one item without leasing it, to change a label or to settle a dispute."""
    item_id, params = request.path_params["item_id"], get_query_params(request, "from", "workflow", "saved")
    triage_pending_calls(get_store(request), get_settings(request), timeout_seconds=0)
    context = _build_item_context(request, item_id)
    saved_label = get_saved_label(request, item_id) if "saved" in params else None
    origin = "queue" if params.get("from") == "queue" else "item"
    return _render_item_page(
        request, params.get("workflow"), origin, is_queue=False, saved_label=saved_label, **context
    )


def handle_label_form(request: Request, form: Form) -> Response:
    """Save a label or a skip. label_form.js requests JSON, so that an error does not reload its page."""
    item_id, workflow, origin = form.get("call_id", ""), form.get("workflow") or None, form.get("from")
    is_json = request.headers.get("accept") == "application/json"
    try:
        location = _save_form(request, form, item_id, workflow)
    except InputError as error:
        context = _build_item_context(request, item_id)  # The submission may have triaged the call.
        if is_json:
            own_label_count = sum(label.reviewer == request.state.user for label in context["label_history"])
            return JSONResponse({"error": str(error), "own_label_count": own_label_count}, 400)
        context |= {"draft": {**context["draft"], **form}, "error": str(error), "saved_label": None, "status_code": 400}
        return _render_item_page(request, workflow, origin or "item", is_queue=origin == "queue", **context)
    return JSONResponse({"location": location}) if is_json else redirect_to(location)


def _save_form(request: Request, form: Form, item_id: str, workflow: str | None) -> str:
    """Return the path of the page to show next."""
    store, reviewer = get_store(request), request.state.user
    if form.get("choice") == "skip":
        queue.skip_review(store, reviewer, item_id)
        return build_url("/review", workflow=workflow)
    context = _build_item_context(request, item_id)
    output_text = get_output_text(context["transcript"]) if context["transcript"] else ""
    suggestion = context["suggested_correction"] or ""
    label = parse_label_form(form, output_text, suggestion, context["draft"], context["label_history"])
    count_text = form.get("own_label_count", "")
    own_label_count = int(count_text) if re.fullmatch("[0-9]{1,9}", count_text) else None
    queue.submit_label(store, get_settings(request), reviewer, item_id, label, own_label_count)
    if form.get("from") == "queue":
        return build_url("/review", workflow=workflow, last=item_id)
    is_item_page = form.get("from") == "item" or context["kind"] is not None
    return build_url(f"/review/items/{item_id}" if is_item_page else f"/calls/{item_id}", saved=1)


def _build_item_context(request: Request, item_id: str) -> dict[str, Any]:
    with get_store(request).read() as db:
        if (subject := load_subject(db, item_id)) is None:
            raise HTTPException(404, "No item has this id. It may have expired or been erased, or be in another store.")
        _, kind, call, transcript, score = subject
        feedback = calls.get_feedback(db, item_id)
        context = build_label_context(request, db, item_id, call, transcript, feedback)
        history = transcript
        if transcript and transcript.prompt.partial and kind is None:
            # The provider kept the earlier tool results, which the earlier calls of the run have.
            history = load_conversation(db, "run", call) or transcript
    if transcript and history:
        context |= {
            "highlighted": highlight_findings(transcript.answer, score.assessment if score else None),
            "prompt": history.prompt,
            "sources": _find_documents(transcript),
        }
    policy = ReviewPolicy(get_settings(request), call.workflow)
    return context | subject._asdict() | {"feedback": feedback, "policy": policy, "visible_reasons": VISIBLE_REASONS}


def _find_documents(transcript: Transcript) -> list[Source]:
    """Return the sources other than tool results."""
    results = {row.text for row in list_prompt_messages(transcript.prompt.messages) if row.tool_name}
    # A result that serves as a source has its tool's label before it, and at most a closing brace after it.
    suffixes = tuple(text + end for text in results if text for end in ("", "}"))

    def is_tool_result(text: str) -> bool:
        return text in results or (text.removeprefix('{"').startswith(TOOL_LABELS) and text.endswith(suffixes))

    return [
        source for source in find_sources(transcript) if source in transcript.sources or not is_tool_result(source.text)
    ]


def show_disputes(request: Request) -> Response:
    with get_store(request).read() as db:
        disputes = queue.list_disputes(db)
    return render_page(request, "disputes.html", disputes=disputes)


def show_results(request: Request) -> Response:
    triage_pending_calls(get_store(request), get_settings(request), timeout_seconds=0)
    context, params = _build_summary_context(request, None), get_query_params(request, "before")
    before = parse_time("before", params["before"]) if params else None
    with get_store(request).read() as db:
        context |= {
            "agreement": compute_reviewer_agreement(db, get_window_start()),
            "label_counts": review_results.count_results_by_label(db, get_window_start()),
            "case_counts": review_results.count_exportable_results(db),
            "own_labels": review_results.list_reviewer_labels(db, request.state.user, before, OWN_LABELS_PAGE_SIZE + 1),
        }
    context |= {"category_shares": compute_category_shares(context["statistics"].values()), "days": WINDOW_DAYS}
    return render_page(request, "results.html", categories=queue.CATEGORIES, page_size=OWN_LABELS_PAGE_SIZE, **context)


def export_golden_cases(request: Request) -> Response:
    params, buffer = get_query_params(request, "workflow", "format"), io.StringIO()
    as_csv, workflow = params.get("format") == "csv", params.get("workflow")
    with export.open_export(get_store(request), workflow) as cases:
        (export.write_csv if as_csv else export.write_jsonl)(cases, buffer)
    stem = "golden-" + re.sub(r"[^A-Za-z0-9_-]+", "_", workflow)[:100] if workflow else "golden"
    name, media_type = (f"{stem}.csv", "text/csv") if as_csv else (f"{stem}.jsonl", "application/jsonl")
    return Response(buffer.getvalue(), 200, {"Content-Disposition": f'attachment; filename="{name}"'}, media_type)


def _render_item_page(
    request: Request, workflow: str | None, origin: str, *, is_queue: bool = True, **context: Any
) -> Response:
    """Render review.html. With the `origin` "queue", saving goes to the queue's next item."""
    context |= _build_summary_context(request, workflow)
    return render_page(request, "review.html", workflow=workflow, origin=origin, is_queue=is_queue, **context)


def _build_summary_context(request: Request, workflow: str | None) -> dict[str, Any]:
    settings = get_settings(request)
    with get_store(request).read() as db:
        return {
            "backlog": review.count_backlog(db),
            "statistics": compute_statistics(db, settings, get_window_start(), workflow),
            "disputes": queue.list_disputes(db),
            "expiring": export.count_expiring_cases(db, settings),
        }


routes = [
    Route("/review", show_queue),
    build_form_route("/review", handle_label_form),
    Route("/review/items/{item_id}", show_item),
    Route("/review/disputes", show_disputes),
    Route("/review/results", show_results),
    Route("/review/export", export_golden_cases),
]

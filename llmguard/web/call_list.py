"""The call list, with its filters and its search."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from sqlalchemy.exc import OperationalError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmguard.checks import BUILT_IN_CHECKS
from llmguard.errors import InputError
from llmguard.records import Transcript
from llmguard.store import Store, calls, runs
from llmguard.store.call_filter import ANY, CallFilter
from llmguard.store.call_search import load_answers, search_calls
from llmguard.store.text_search import index_pending_texts
from llmguard.text.times import parse_time
from llmguard.web.call_query import get_trimmed_params, list_choices, parse_before_id, parse_request
from llmguard.web.rendering import get_store, render_page

PAGE_SIZE = 50
PREVIEW_CHARS = 160

_INDEX_TIMEOUT_SECONDS = 3
_MATCH_CONTEXT_CHARS = 40
_MAX_SCANNED_CHARS = 20_000


def update_search_index(store: Store, call_filter: CallFilter) -> bool:
    """Index the newest texts if `call_filter` searches them. Return False if the results may be incomplete."""
    with suppress(OperationalError):  # A locked or read-only store can still be searched.
        return not call_filter.q or index_pending_texts(store, _INDEX_TIMEOUT_SECONDS)
    return False


def build_preview(transcript: Transcript, query: str | None) -> str:
    """Return one line of the answer or of its tool calls. It starts near a word of `query`, if they have one."""
    parts = [transcript.answer, *(f"{call.name}({call.arguments})" for call in transcript.tool_calls)]
    text = " ".join(" ".join(parts)[:_MAX_SCANNED_CHARS].split())
    words = sorted(re.findall(r"\w+", query or ""), key=len, reverse=True)
    match = next(filter(None, (re.search(word, text, re.IGNORECASE) for word in words)), None)
    if match and match.end() > 2 * _MATCH_CONTEXT_CHARS:
        text = "…" + text[max(0, match.start() - _MATCH_CONTEXT_CHARS) :]
    return text if len(text) <= PREVIEW_CHARS else text[: PREVIEW_CHARS - 1] + "…"


def show_call_list(request: Request) -> Response:
    store = get_store(request)
    try:
        context = _build_search_context(request, store)
    except InputError as error:
        context = {"error": str(error)}
    with store.read() as db:
        choices = {name: calls.list_distinct_values(db, name) for name in ("workflow", "prompt_template", "model")}
    choices |= {name: list_choices(name) for name in ("verdict", "status", "feedback")}
    choices |= {"check": [ANY, *dict.fromkeys([*BUILT_IN_CHECKS, "grounding"])], "sampled": ["true", "false"]}
    form = _build_form_values(get_trimmed_params(request))
    return render_page(request, "calls.html", 400 if context["error"] else 200, form=form, choices=choices, **context)


def _build_search_context(request: Request, store: Store) -> dict[str, Any]:
    call_filter, before_id = parse_request(request, ["before"]), parse_before_id(request)
    is_complete = update_search_index(store, call_filter)
    with store.read() as db:
        page, total = search_calls(db, call_filter, before_id, PAGE_SIZE)
        answers = load_answers(db, [row.id for row in page.rows if row.has_text])
        run_step_ids = runs.find_run_steps(db, [row.id for row in page.rows if row.run_id])
    return {
        "error": None,
        "call_filter": call_filter,
        "page": page,
        "total": total,
        "run_step_ids": run_step_ids,
        "is_first_page": before_id is None,
        "is_complete": is_complete,
        "previews": {call_id: build_preview(answer, call_filter.q) for call_id, answer in answers.items()},
    }


def _build_form_values(params: Mapping[str, str]) -> dict[str, str]:
    """Return the filters as they were typed, even if invalid, but with epoch times as dates."""
    values = {name: value for name, value in params.items() if name in CallFilter.__struct_fields__}
    for name in ("since", "until"):
        if re.fullmatch(r"[\d.]+", values.get(name, "")):
            with suppress(InputError):
                parsed = datetime.fromtimestamp(parse_time(name, values[name]), UTC)
                values[name] = f"{parsed:%Y-%m-%d %H:%M:%S.%f}".rstrip("0").removesuffix(".")
    return values


routes = [Route("/calls", show_call_list)]

"""The read-only JSON API: the call list's queries, and the stored data of one call.

`GET /api/calls` takes the call filters and a `limit` (100 by default, at most 500). It returns `total`, `calls`, `next`
(the path of the next page, or null) and `complete` (false while text is being indexed). A row has the call's labels,
parameters, timings, tokens, cost, `checks`, `failed_checks`, `verdict`, `risk`, `feedback` and masked `answer`. `at` is
its start in epoch seconds.

`GET /api/calls/ID` returns `call`, `transcript`, `score` and `feedback`. The last three may be null.

An error is `{"error": "..."}` with the status 400, 401, 404 or 503.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmguard.errors import InputError
from llmguard.records import Call, Feedback
from llmguard.store import calls, sql
from llmguard.store.call_search import load_answers, search_calls
from llmguard.store.engine import get_driver_message
from llmguard.web.call_list import update_search_index
from llmguard.web.call_query import get_trimmed_params, parse_before_id, parse_request
from llmguard.web.calls import get_call_or_raise
from llmguard.web.rendering import build_url, get_store

DEFAULT_LIMIT, MAX_LIMIT = 100, sql.MAX_IN_LIST_SIZE

_PUBLIC_FIELDS = [name for name in Call.__struct_fields__ if name not in ("history_key", "response_key")]


def list_calls(request: Request) -> dict[str, Any]:
    call_filter, store = parse_request(request, ["before", "limit"]), get_store(request)
    before_id, limit = parse_before_id(request), _parse_limit(request)
    is_complete = update_search_index(store, call_filter)
    with store.read() as db:
        page, total = search_calls(db, call_filter, before_id, limit)
        answers = load_answers(db, [row.id for row in page.rows if row.has_text])
    rows = [
        _serialize_call(calls.decode_call(row))
        | {"verdict": row.verdict, "risk": row.risk, "feedback": row.feedback}
        | {"answer": answers[row.id].answer if row.id in answers else None}
        for row in page.rows
    ]
    # The filter's times are absolute, so a relative `since` does not move between pages.
    next_url = build_url("/api/calls", **call_filter.to_params(), limit=limit, before=page.next_before)
    return {"total": total, "calls": rows, "next": page.next_before and next_url, "complete": is_complete}


def get_call(request: Request) -> dict[str, Any]:
    if request.query_params:
        raise InputError(f"unknown parameter `{next(iter(request.query_params))[:40]}`: this endpoint has none")
    with get_store(request).read() as db:
        call = get_call_or_raise(db, request.path_params["call_id"])
        return {
            "call": _serialize_call(call),
            "transcript": calls.get_transcript(db, call.id),
            "score": calls.get_score(db, call.id),
            "feedback": _serialize_feedback(calls.get_feedback(db, call.id)),
        }


def _parse_limit(request: Request) -> int:
    text = get_trimmed_params(request).get("limit", str(DEFAULT_LIMIT))
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_LIMIT):
        raise InputError(f"`limit` must be an integer from 1 to {MAX_LIMIT}, got {text[:40]!r}")
    return int(text)


def _serialize_call(call: Call) -> dict[str, Any]:
    values = {name: getattr(call, name) for name in _PUBLIC_FIELDS}
    tool_results = [msgspec.structs.asdict(result) for result in call.tool_results]
    return values | {"tool_results": tool_results, "failed_checks": call.failed_checks}


def _serialize_feedback(feedback: Feedback | None) -> dict[str, Any] | None:
    if feedback is None:
        return None
    values = {name: getattr(feedback, name) for name in ("at", "outcome", "rating", "edit_distance", "final")}
    return values | {"edited_fields": sorted({label for label, is_edited in feedback.fields if is_edited})}


def _build_json_route(path: str, handler: Callable[[Request], dict[str, Any]]) -> Route:
    def handle_get(request: Request) -> Response:
        try:
            status_code, body = 200, handler(request)
        except InputError as error:
            status_code, body = 400, {"error": str(error)}
        except HTTPException as error:
            status_code, body = error.status_code, {"error": error.detail}
        except OperationalError as error:
            status_code, body = 503, {"error": f"the store did not answer: {get_driver_message(error)}"}
        return Response(msgspec.json.encode(body), status_code, media_type="application/json")

    return Route(path, handle_get)


routes = [_build_json_route("/api/calls", list_calls), _build_json_route("/api/calls/{call_id}", get_call)]

"""Shared request handling: templates, URLs, query parameters and CSRF-protected form routes."""

import hmac
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from llmguard.errors import InputError, LLMGuardError
from llmguard.settings import Settings
from llmguard.store import Store
from llmguard.store.engine import get_driver_message
from llmguard.web import charts, formatting

Form = Mapping[str, str]

STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_FORM_BYTES = 8 * 2**20


def build_url(path: str, /, **parameters: object) -> str:
    """Return `path` with a query string of the non-empty `parameters`."""
    query = urlencode({name: value for name, value in parameters.items() if value not in (None, "")})
    return f"{path}?{query}" if query else path


def build_run_url(run_id: str) -> str:
    return f"/runs/{quote(run_id, safe='')}"


def build_session_url(session_id: str) -> str:
    return f"/sessions/{quote(session_id, safe='')}"


templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters.update(formatting.TEMPLATE_FILTERS)
templates.globals.update(
    build_url=build_url,
    build_run_url=build_run_url,
    build_session_url=build_session_url,
    build_bar_chart=charts.build_bar_chart,
)


def render_page(request: Request, template: str, /, status_code: int = 200, **context: Any) -> Response:
    return HTMLResponse(templates.get_template(template).render(request=request, **context), status_code)


def render_error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, LLMGuardError):
        status, message = 400, str(error)
    else:
        status, message = 503, f"The store did not answer: {get_driver_message(error)}. Try again in a moment."

    return render_page(request, "error.html", status, status=status, message=message[:1].upper() + message[1:])


def redirect_to(path: str) -> Response:
    return RedirectResponse(path, status_code=303)


def get_query_params(request: Request, *names: str) -> dict[str, str]:
    """Return the query parameters in `names` that are not blank, without surrounding whitespace."""
    params = {name: request.query_params.get(name, "").replace("\0", "").strip() for name in names}
    return {name: value for name, value in params.items() if value}


def parse_filter_params(request: Request, *names: str) -> dict[str, str]:
    """Like `get_query_params`, but raise InputError for any other parameter, which would appear to filter the page."""
    if unknown_names := [name for name in request.query_params if name not in names]:
        raise InputError(f"unknown parameter `{unknown_names[0][:40]}`: use {', '.join(names)}")
    return get_query_params(request, *names)


def get_store(request: Request) -> Store:
    store: Store = request.app.state.store
    store.reopen_if_deleted()
    return store


def get_settings(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


def build_form_route(path: str, handler: Callable[[Request, Form], Response]) -> Route:
    """Build a POST route that verifies the CSRF token and the origin, then runs `handler` in a thread."""

    async def handle_post(request: Request) -> Response:
        form = await _read_form(request)
        has_token = hmac.compare_digest(form.get("csrf", "").encode(), request.state.csrf.encode())
        if not (has_token and _is_same_origin(request)):
            raise HTTPException(403, "This form has expired, or came from another site. Go back, reload and try again.")
        return await run_in_threadpool(handler, request, form)

    return Route(path, handle_post, methods=["POST"])


async def _read_form(request: Request) -> Form:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM_BYTES:
            raise HTTPException(413, f"The form exceeds the limit of {MAX_FORM_BYTES // 2**20} MB.")
    try:
        fields = parse_qsl(body.decode(), keep_blank_values=True, max_num_fields=100)
    except ValueError:
        raise HTTPException(400, "The form data is malformed.") from None
    # Browsers normalize the line breaks of a textarea to CRLF.
    return {name: value.replace("\r\n", "\n").replace("\0", "") for name, value in fields}


def _is_same_origin(request: Request) -> bool:
    """Check the request's origin. Cookies are shared by all ports of a host, so the CSRF token is not enough."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    origin = request.headers.get("origin")
    return origin is None or origin.partition("://")[2] == request.headers.get("host")

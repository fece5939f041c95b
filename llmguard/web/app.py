"""Build and serve the web application."""

import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from sqlalchemy.exc import OperationalError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from llmguard.errors import InputError, LLMGuardError
from llmguard.review.routing import triage_pending_calls
from llmguard.settings import Settings
from llmguard.store import Store
from llmguard.web import alerts, auth, calibration, call_list, calls, evals, json_api, overview, review, runs
from llmguard.web.auth import AccessPolicy
from llmguard.web.rendering import STATIC_DIRECTORY, render_error_page, templates

_ROUTE_MODULES = (auth, overview, alerts, call_list, calls, json_api, runs, review, calibration, evals)


def build_app(store: Store, settings: Settings, access: AccessPolicy | None = None) -> Starlette:
    app = Starlette(
        routes=[
            *(route for module in _ROUTE_MODULES for route in module.routes),
            Mount("/static", StaticFiles(directory=STATIC_DIRECTORY)),
        ],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=auth.authenticate_request)],
        exception_handlers={
            HTTPException: render_error_page,
            LLMGuardError: render_error_page,
            OperationalError: render_error_page,
        },
    )
    app.state.store, app.state.settings, app.state.access = store, settings, access or AccessPolicy()
    return app


def serve_ui(
    store: Store,
    settings: Settings,
    host: str = "127.0.0.1",
    port: int = 8788,
    access: AccessPolicy | None = None,
    on_ready: Callable[[str], object] = print,
) -> None:
    """Serve until interrupted. `on_ready` receives the URL once the socket is listening; port 0 selects a free port."""
    app = build_app(store, settings, access or AccessPolicy(host))
    for name in templates.list_templates():  # Precompile, to keep the first request fast.
        templates.get_template(name)
    triage_pending_calls(store, settings)  # A short-lived process may exit before its periodic triage runs.
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --port") from None
    # Disable Nagle's algorithm: with delayed ACKs it holds each response body for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # URLs contain user ids, so there is no access log. Proxy trust uses the peer address, not forwarded headers.
    config = uvicorn.Config(app, log_level="warning", access_log=False, proxy_headers=False, server_header=False)
    with listener, suppress(KeyboardInterrupt):
        on_ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])

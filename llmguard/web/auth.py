"""Host checks, sign-in, sessions and security headers."""

import hmac
import ipaddress
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from urllib.parse import quote, unquote

from sqlalchemy.exc import OperationalError
from starlette.concurrency import run_in_threadpool
from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from llmguard._utils.net import is_loopback, parse_host_header
from llmguard.errors import InputError, SettingsError
from llmguard.review.queue import transfer_labels
from llmguard.store import ui_sessions
from llmguard.web.rendering import (
    Form,
    build_form_route,
    get_settings,
    get_store,
    redirect_to,
    render_error_page,
    render_page,
)

TOKENS_VARIABLE = "LLMGUARD_UI_TOKENS"
MIN_TOKEN_LENGTH = 16
MAX_NAME_LENGTH = 100
SESSION_SECONDS = 7 * 86_400

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")

_SESSION_COOKIE, _CSRF_COOKIE, _NAME_COOKIE = "llmguard_session", "llmguard_csrf", "llmguard_name"
_YEAR_SECONDS = 365 * 86_400
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class AccessPolicy:
    """Host and authentication rules. Raises SettingsError if they would expose the UI without authentication."""

    def __init__(
        self,
        address: str = "127.0.0.1",
        tokens: str = "",
        allowed_hosts: Sequence[str] = (),
        proxy_header: str | None = None,
        proxy_networks: Sequence[str] = (),
    ) -> None:
        self._tokens = _parse_tokens(tokens)
        self._proxy_header = proxy_header
        try:
            self._proxies = [ipaddress.ip_network(network, strict=False) for network in proxy_networks]
        except ValueError as error:
            raise SettingsError(f"--proxy-from: {error}") from None
        if bool(proxy_header) != bool(proxy_networks):
            raise SettingsError("--proxy-header and --proxy-from must be set together")
        self.accepts_tokens = bool(self._tokens)
        self.requires_authentication = self.accepts_tokens or bool(proxy_header)
        is_local = is_loopback(address)
        if not self.requires_authentication and (allowed_hosts or not is_local):
            raise SettingsError(
                "a non-loopback --host and --allow-host require authentication: "
                f"set {TOKENS_VARIABLE} to name:token pairs, or pass --proxy-header and --proxy-from"
            )
        names = {parse_host_header(host) or host for host in (*_LOOPBACK_NAMES, address, *allowed_hosts)}
        # With authentication, DNS rebinding is harmless: the rebound origin has no session cookie.
        self._hosts = names if allowed_hosts or not self.requires_authentication else None

    def allows_host(self, header: str) -> bool:
        name = parse_host_header(header)
        return name is not None and (self._hosts is None or name in self._hosts)

    def identify_by_headers(self, headers: Mapping[str, str], peer: str) -> str | None:
        """Return the user name from the proxy header or a bearer token, or None."""
        if self._proxy_header and self._is_proxy(peer) and (name := headers.get(self._proxy_header, "").strip()):
            return name[:MAX_NAME_LENGTH]
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        token = self._find_token(credentials) if scheme.lower() == "bearer" else None
        return self._tokens[token] if token else None

    def create_session_cookie(self, credentials: str) -> str | None:
        """Return a random cookie that is signed with the token `credentials`, or None if the token is unknown."""
        token = self._find_token(credentials)
        return _sign_session(token, secrets.token_urlsafe(24)) if token else None

    def find_cookie_signer(self, cookie: str) -> str | None:
        """Return the name of the token that signed `cookie`, or None. Removing a token thus ends its sessions."""
        nonce = cookie.partition(".")[0]
        for token, name in self._tokens.items():
            if hmac.compare_digest(cookie.encode(), _sign_session(token, nonce).encode()):
                return name
        return None

    def _find_token(self, credentials: str) -> str | None:
        candidate = credentials.strip().encode()
        return next((token for token in self._tokens if hmac.compare_digest(token.encode(), candidate)), None)

    def _is_proxy(self, peer: str) -> bool:
        try:
            address = ipaddress.ip_address(peer.removeprefix("::ffff:"))
        except ValueError:
            return False
        return any(address in network for network in self._proxies)


def _sign_session(token: str, nonce: str) -> str:
    return f"{nonce}.{hmac.new(token.encode(), nonce.encode(), 'sha256').hexdigest()}"


def _parse_tokens(text: str) -> dict[str, str]:
    names: dict[str, str] = {}
    pairs = [pair for pair in re.split(r"[,\n]", text) if pair.strip()]
    for index, pair in enumerate(pairs, start=1):
        name, _, token = (part.strip() for part in pair.partition(":"))
        if not 0 < len(name) <= MAX_NAME_LENGTH or len(token) < MIN_TOKEN_LENGTH or len(token.split()) > 1:
            raise SettingsError(
                f"entry {index} of {TOKENS_VARIABLE} must be name:token, "
                f"with a token of {MIN_TOKEN_LENGTH} characters or more and commas between entries"
            )
        if token in names:
            raise SettingsError(f"entry {index} of {TOKENS_VARIABLE} repeats a token; tokens must be unique")
        names[token] = name
    return names


async def authenticate_request(request: Request, call_next: RequestResponseEndpoint) -> Response:
    """Enforce the access policy, and set `request.state.csrf` and `request.state.user` (the reviewer name)."""
    access: AccessPolicy = request.app.state.access
    path = request.scope["path"]
    if path == "/healthz":  # Kubernetes probes send the pod's IP address as Host.
        return PlainTextResponse("ok")
    if not access.allows_host(request.headers.get("host", "")):
        return PlainTextResponse("This Host is not allowed. Add it with --allow-host.", 400, _SECURITY_HEADERS)
    request.state.csrf = request.cookies.get(_CSRF_COOKIE) or secrets.token_urlsafe(24)
    request.state.user, is_static = None, path.startswith("/static/")
    try:
        response = await (call_next(request) if is_static else _serve_page(request, call_next))
    except OperationalError as error:  # The application's exception handlers do not cover the session lookup.
        response = render_error_page(request, error)
    response.headers.update(_SECURITY_HEADERS)
    if is_static:
        response.headers["Cache-Control"] = "no-cache"
    elif not request.cookies.get(_CSRF_COOKIE):
        _set_cookie(request, response, _CSRF_COOKIE, request.state.csrf, _YEAR_SECONDS)
    return response


async def _serve_page(request: Request, call_next: RequestResponseEndpoint) -> Response:
    request.state.user = await run_in_threadpool(_get_user_name, request)
    request.state.has_default_name = request.state.user == _get_default_user_name(request)
    path = request.scope["path"]
    if request.state.user or path == "/sign-in":
        return await call_next(request)
    if path.startswith("/api/"):
        message = f"send a token of {TOKENS_VARIABLE} as `Authorization: Bearer TOKEN`"
        return JSONResponse({"error": message}, 401, {"WWW-Authenticate": "Bearer"})
    target = f"{quote(path)}?{request.url.query}".removesuffix("?") if request.method == "GET" else "/"
    return render_page(request, "sign_in.html", 401, target=target, is_token_invalid=False)


def sign_in(request: Request, form: Form) -> Response:
    target = form.get("target", "")
    if not target.startswith("/") or target.startswith(("//", "/\\")) or not target.isprintable():
        target = "/"
    if not (cookie := request.app.state.access.create_session_cookie(form.get("token", ""))):
        return render_page(request, "sign_in.html", 401, target=target, is_token_invalid=True)
    with get_store(request).write() as db:
        ui_sessions.delete_session(db, request.cookies.get(_SESSION_COOKIE, ""))  # The new cookie replaces it.
        ui_sessions.insert_session(db, cookie, time.time() + SESSION_SECONDS)
    return _set_cookie(request, redirect_to(target), _SESSION_COOKIE, cookie, SESSION_SECONDS)


def sign_out(request: Request, form: Form) -> Response:
    with get_store(request).write() as db:
        ui_sessions.delete_session(db, request.cookies.get(_SESSION_COOKIE, ""))
    return _set_cookie(request, redirect_to("/"), _SESSION_COOKIE, "", 0)


def set_reviewer_name(request: Request, form: Form) -> Response:
    """Set the reviewer name of an unauthenticated browser.

    Labels given under the default name always move to it. Those under a chosen name move with `transfer`, because the
    browser may be shared.
    """
    if request.app.state.access.requires_authentication:
        raise InputError("your name is set by signing in")
    name = form.get("name", "").strip()
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InputError(f"a name must have 1 to {MAX_NAME_LENGTH} printable characters")
    if name != request.state.user and (request.state.has_default_name or form.get("transfer")):
        transfer_labels(get_store(request), get_settings(request), request.state.user, name)
    return _set_cookie(request, redirect_to("/review"), _NAME_COOKIE, quote(name), _YEAR_SECONDS)


def _get_user_name(request: Request) -> str | None:
    access: AccessPolicy = request.app.state.access
    if access.requires_authentication:
        peer = request.client.host if request.client else ""
        return access.identify_by_headers(request.headers, peer) or _get_session_user_name(request, access)
    name = unquote(request.cookies.get(_NAME_COOKIE, ""))[:MAX_NAME_LENGTH]
    return name if name and name.isprintable() else _get_default_user_name(request)


def _get_session_user_name(request: Request, access: AccessPolicy) -> str | None:
    """Sessions are in the store, so that signing out applies to every replica and survives a restart."""
    cookie = request.cookies.get(_SESSION_COOKIE, "")
    if (name := access.find_cookie_signer(cookie)) is None:
        return None
    with get_store(request).read() as db:
        return name if ui_sessions.is_session_active(db, cookie) else None


def _get_default_user_name(request: Request) -> str:
    """Return a name that is unique per browser, so that users who share a tunnel are distinct reviewers."""
    return f"reviewer-{request.state.csrf.encode()[:3].hex()}"


def _set_cookie(request: Request, response: Response, name: str, value: str, max_age: int) -> Response:
    # Each proxy of a chain may append its own scheme. The first is the browser's.
    forwarded_scheme = request.headers.get("x-forwarded-proto", "").partition(",")[0].strip().lower()
    secure = "https" in (request.url.scheme, forwarded_scheme)
    # SameSite=Lax, because alert links are cross-site navigations.
    response.set_cookie(name, value, max_age=max_age, httponly=True, samesite="lax", secure=secure)
    return response


routes = [
    Route("/sign-in", lambda request: redirect_to("/")),
    build_form_route("/sign-in", sign_in),
    build_form_route("/sign-out", sign_out),
    build_form_route("/name", set_reviewer_name),
]

"""ASGI middleware that makes each request a `watch` block."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from llmguard.pipeline.scope import Watch, build_scope_overrides, merge_scope
from llmguard.records import Scope
from llmguard.runtime import get_default_monitor

if TYPE_CHECKING:
    from starlette.requests import HTTPConnection

_HEADERS = {"x-user-id": "user_id", "x-session-id": "session_id"}


class WatchMiddleware:
    """Labels a request's calls: the workflow is its route, such as `/orders/{id}/summary`.

    The user is the one that authentication put in the scope, else the `X-User-Id` header; the session is
    `X-Session-Id`. `describe` takes the Starlette request and returns keywords of `watch`, which take precedence.
    """

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        describe: Callable[[HTTPConnection], Mapping[str, Any]] | None = None,
    ) -> None:
        self.app, self.describe = app, describe

    async def __call__(self, scope: MutableMapping[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        with _RequestWatch(lambda: self._get_keywords(scope)):
            await self.app(scope, receive, send)

    def _get_keywords(self, scope: MutableMapping[str, Any]) -> dict[str, Any]:
        from starlette.requests import HTTPConnection

        request = HTTPConnection(scope)
        keywords: dict[str, Any] = {key: request.headers.get(header) for header, key in _HEADERS.items()}
        # The route pattern is used because the path contains ids.
        keywords["workflow"] = getattr(scope.get("route"), "path", None)
        if getattr(user := scope.get("user"), "is_authenticated", False):
            keywords["user_id"] = getattr(user, "id", None) or getattr(user, "display_name", None)
        return {**keywords, **(self.describe(request) if self.describe else {})}


class _RequestWatch(Watch):
    """Reads the request at each call, because routing and authentication run after the middleware."""

    def __init__(self, get_keywords: Callable[[], dict[str, Any]]) -> None:
        super().__init__({})
        self._get_keywords = get_keywords

    @property
    def scope(self) -> Scope:
        with get_default_monitor().telemetry.capture_internal_errors("middleware"):
            return merge_scope(self._scope, build_scope_overrides(**self._get_keywords()))
        return self._scope

"""Route each request to the upstream, to llmguard's own endpoints, or to the admin endpoints."""

import asyncio
from functools import partial

from aiohttp import web
from yarl import URL

from llmguard.errors import InputError, LimitError, ProxyError
from llmguard.providers import ANTHROPIC_MESSAGES, GEMINI_GENERATE_CONTENT, detect_wire_format
from llmguard.runtime import Monitor
from llmguard.runtime.server import AccessPolicy, send_continue
from llmguard.sidecar import transport
from llmguard.sidecar.endpoints import post_feedback, post_sources
from llmguard.sidecar.exchange import ProxyExchange
from llmguard.sidecar.responses import build_error_response
from llmguard.sidecar.scope import SourceCache
from llmguard.sidecar.upstream import API_PATH, PATH_PREFIX, Upstream
from llmguard.telemetry import admin

_DRAIN_POLL_INTERVAL_SECONDS = 0.05
_NATIVE_SDK_HEADERS = ("anthropic-version", "x-goog-api-client", "x-goog-api-key")


class Proxy:
    def __init__(self, monitor: Monitor, upstream: Upstream, access_policy: AccessPolicy) -> None:
        self._monitor = monitor
        self._upstream = upstream
        self._access_policy = access_policy
        self._source_cache = SourceCache()
        self._endpoints: dict[str, admin.Handler] = {
            "/llmguard/feedback": partial(post_feedback, monitor),
            "/llmguard/sources": partial(post_sources, self._source_cache),
        }
        self._in_flight_count = 0
        self._is_draining = False

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        self._in_flight_count += 1
        try:
            response = await self._get_response(request)
            if self._is_draining:
                response.force_close()
            await response.prepare(request)
            await response.write_eof()
            return response
        except ConnectionError:  # The client has disconnected.
            return web.Response()
        finally:
            self._in_flight_count -= 1

    async def drain(self) -> None:
        """Wait for the requests in flight. An open keep-alive connection is closed after its next response."""
        self._is_draining = True
        while self._in_flight_count:
            await asyncio.sleep(_DRAIN_POLL_INTERVAL_SECONDS)

    async def _get_response(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route_request(request)
        except ProxyError as error:
            proxy_error = error
        except InputError as error:
            proxy_error = ProxyError(413 if isinstance(error, LimitError) else 400, "invalid_request", str(error))
        except web.RequestPayloadError:
            proxy_error = ProxyError(400, "invalid_request", "the request body is malformed")
        except web.HTTPException as error:
            proxy_error = ProxyError(error.status, "invalid_request", "the WebSocket handshake is malformed")
        except transport.UPSTREAM_ERRORS as error:
            proxy_error = self._upstream.report_error(error)
        except ConnectionError:
            raise
        except Exception as error:
            self._monitor.telemetry.record_internal_error("sidecar", error)
            if request.writer.output_size:  # The response has started, so an error response cannot be sent.
                request.protocol.force_close()
            proxy_error = ProxyError(500, "internal_error", "internal error; see the sidecar's log")
        return build_error_response(proxy_error)

    async def _route_request(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        if API_PATH.match(path):
            url = self._upstream.build_url(request.rel_url, is_version_required=_is_native_request(request))
            await send_continue(request)
            is_monitored = request.method == "POST" and self._monitor.settings.enabled
            wire_format = detect_wire_format(path) if is_monitored else None
            if wire_format is None:
                return await self._forward_unmonitored(request, url)
            return await ProxyExchange(
                self._monitor, self._upstream, self._source_cache, request, url, wire_format
            ).run()
        if path in self._endpoints:
            if request.method != "POST":
                raise ProxyError(405, "method_not_allowed", f"{path} accepts only POST")
            self._access_policy.authorize_request(request.headers)
            await send_continue(request)
            return await self._endpoints[path](request)
        if path in admin.PATHS:
            return await admin.handle_admin_request(self._monitor.telemetry.metrics, request)
        raise ProxyError(
            404, "unknown_path", f"the provider's API is under {PATH_PREFIX}: the base URL must end with it"
        )

    async def _forward_unmonitored(self, request: web.BaseRequest, url: URL) -> web.StreamResponse:
        if request.method == "GET" and request.headers.get("upgrade", "").lower() == "websocket":
            return await self._upstream.relay_websocket(request, url)
        headers = transport.split_headers(request.headers).forwarded
        body = transport.iter_body(request.content) if request.body_exists else None
        return await transport.relay_response(
            request, await self._upstream.send_request(request.method, url, headers, body)
        )


def _is_native_request(request: web.BaseRequest) -> bool:
    """Return whether `request` is for Anthropic's or Gemini's API, whose base URLs have no version."""
    if wire_format := detect_wire_format(request.rel_url.raw_path):
        return wire_format in (ANTHROPIC_MESSAGES, GEMINI_GENERATE_CONTENT)
    return any(name in request.headers for name in _NATIVE_SDK_HEADERS)

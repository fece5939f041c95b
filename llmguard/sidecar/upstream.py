"""The HTTP and WebSocket client for the one server that the sidecar forwards to."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from yarl import URL

from llmguard._utils.net import get_proxy_url, is_http_url, redact_url
from llmguard.errors import InputError, ProxyError, UpgradeRejectedError
from llmguard.sidecar.transport import Headers, relay_response, split_headers
from llmguard.telemetry import Telemetry

PATH_PREFIX = "/v1"
API_PATH = re.compile(r"(?:/upload)?/v1(?:(?:alpha|beta)\d*)?(?=/)")  # Gemini has the other versions, and `/upload`.
CONNECT_TIMEOUT_SECONDS = 10
MAX_MESSAGE_BYTES = 64 * 2**20

_BUFFER_BYTES = 64 * 1024  # aiohttp stops reading a response once twice this much is waiting for a slow client.
_MAX_PERCENT_DECODINGS = 3
_VERSION_SUFFIX = re.compile(r"/v1(?:(?:alpha|beta)\d*)?$")
_PARENT_SEGMENT = re.compile(r"[/\\]\.\.(?![^/\\;?#\s\0])")

_WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def parse_upstream_url(text: str) -> URL:
    if not is_http_url(text.strip()):
        example = "such as https://api.openai.com/v1"
        raise InputError(f"--upstream must be an http:// or https:// base URL {example}, got {redact_url(text)!r}")
    url = URL(text.strip())
    if url.user or url.password:
        raise InputError("--upstream must not have a user or password: the sidecar forwards each client's own key")
    return url


class Upstream:
    """Its client adds no headers, stores no cookies, follows no redirects and decompresses no bodies."""

    def __init__(self, base_url: URL, timeout: float, telemetry: Telemetry) -> None:
        self._url = base_url
        self._base_path = base_url.raw_path.rstrip("/")
        self.base_url = f"{base_url.origin()}{self._base_path}"
        self._telemetry = telemetry
        # aiohttp's `trust_env` would read the proxy variables too, but it also adds credentials from .netrc.
        self._proxy_url = get_proxy_url(self.base_url)
        options: dict[str, Any] = {
            "connector": aiohttp.TCPConnector(limit=0),
            "timeout": aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SECONDS, sock_read=timeout),
            "cookie_jar": aiohttp.DummyCookieJar(),
            "skip_auto_headers": ("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            "auto_decompress": False,
            "read_bufsize": _BUFFER_BYTES,
            "max_field_size": _BUFFER_BYTES,
        }
        self._session = aiohttp.ClientSession(**options)
        self._websocket_session = aiohttp.ClientSession(
            **options, connector_owner=False, middlewares=(_require_upgrade,)
        )

    def build_url(self, target: URL, *, is_version_required: bool = False) -> URL:
        """Append the path and query of a request's `target` to the base URL. Any host in `target` is ignored.

        The base URL stands for `/v1`, unless it has no version and `is_version_required` is set. Any other version in
        `target` replaces that of the base URL.
        """
        base_path, path = self._base_path, target.raw_path
        if not path.startswith(f"{PATH_PREFIX}/"):
            base_path = _VERSION_SUFFIX.sub("", base_path)
        elif not is_version_required or _VERSION_SUFFIX.search(base_path):
            path = path.removeprefix(PATH_PREFIX)
        decoded_path = path
        for _ in range(_MAX_PERCENT_DECODINGS):  # Each gateway on the route may decode the path again.
            decoded_path = unquote(decoded_path)
        if _PARENT_SEGMENT.search(decoded_path) or not path.isprintable():
            raise ProxyError(400, "invalid_path", "the path would leave the upstream's base URL")
        url = self._url
        query = "&".join(filter(None, (url.raw_query_string, target.raw_query_string)))
        return URL.build(
            scheme=url.scheme,
            authority=url.raw_authority,
            path=base_path + path,
            query_string=query,
            encoded=True,
        )

    def send_request(
        self, method: str, url: URL, headers: Headers, body: bytes | AsyncIterator[bytes] | None
    ) -> Awaitable[aiohttp.ClientResponse]:
        return self._session.request(
            method, url, headers=headers, data=body, allow_redirects=False, proxy=self._proxy_url
        )

    async def relay_websocket(self, request: web.BaseRequest, url: URL) -> web.StreamResponse:
        """Connect the client's WebSocket to `url`, as for the Realtime API. Its messages are not monitored."""
        headers = split_headers(request.headers).forwarded
        headers.popall("sec-websocket-extensions", None)  # Compression is negotiated per hop.
        protocols = [
            name.strip() for value in headers.popall("sec-websocket-protocol", []) for name in value.split(",")
        ]
        try:
            upstream_socket = await self._websocket_session.ws_connect(
                url, headers=headers, proxy=self._proxy_url, protocols=protocols, max_msg_size=MAX_MESSAGE_BYTES
            )
        except UpgradeRejectedError as error:
            return await relay_response(request, error.response)
        async with upstream_socket:
            protocols = [upstream_socket.protocol] if upstream_socket.protocol else []
            client_socket = web.WebSocketResponse(protocols=protocols, max_msg_size=MAX_MESSAGE_BYTES, compress=False)
            await client_socket.prepare(request)
            await asyncio.gather(
                _copy_messages(client_socket, upstream_socket), _copy_messages(upstream_socket, client_socket)
            )
        return client_socket

    def report_error(self, error: BaseException) -> ProxyError:
        """Log one of `UPSTREAM_ERRORS` once, and convert it. Its message is omitted: it may quote a URL with a key."""
        host = self._url.host_port_subcomponent
        if isinstance(error, TimeoutError):
            proxy_error = ProxyError(504, "upstream_timeout", f"the request to the upstream {host} timed out")
        else:
            cause = type(error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error).__name__
            proxy_error = ProxyError(502, "upstream_unreachable", f"no response from the upstream {host} ({cause})")
        self._telemetry.warn_once(f"upstream {type(error).__name__}", str(proxy_error))
        return proxy_error

    async def close(self) -> None:
        await self._websocket_session.close()
        await self._session.close()


async def _require_upgrade(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Without this middleware, `ws_connect` would follow a redirect and discard the body of an error response."""
    response = await send(request)
    if response.status != 101:
        raise UpgradeRejectedError(response)
    return response


async def _copy_messages(source: _WebSocket, destination: _WebSocket) -> None:
    with suppress(ConnectionError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await (destination.send_str if message.type == WSMsgType.TEXT else destination.send_bytes)(message.data)
        if message.type == WSMsgType.CLOSE:
            await destination.close(code=message.data or WSCloseCode.OK, message=(message.extra or "").encode())
    await destination.close(code=WSCloseCode.GOING_AWAY)

"""Host names, URLs and proxy environment variables."""

import ipaddress
import re
import urllib.request
from functools import cache
from urllib.parse import urlsplit

from pydantic import AnyHttpUrl, TypeAdapter, ValidationError

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::\d{1,5})?")


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`. Names are not resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_host_header(header: str) -> str | None:
    """Return the lower-case host of a `Host` header without port or brackets, or None if it is malformed."""
    match = _HOST_HEADER.fullmatch(header.lower())
    return match and (match[1] or match[2])


def is_http_url(url: str) -> bool:
    """Return whether `url` is a well-formed http:// or https:// URL with a host and a usable port."""
    try:
        # Strict mode rejects what a browser would repair, such as whitespace or missing slashes.
        return _get_url_adapter().validate_python(url, strict=True).port != 0
    except ValidationError:
        return False


def redact_url(url: str) -> str:
    """Return `url` for an error message, without the credentials, query and fragment, which may hold a key."""
    return re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL).partition("?")[0].partition("#")[0]


def get_proxy_url(url: str) -> str | None:
    """Return the proxy for `url` according to HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY.

    Loopback hosts are never proxied.
    """
    parts = urlsplit(url)
    if is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    proxies = urllib.request.getproxies()
    return proxies.get(parts.scheme) or proxies.get("all")


@cache
def _get_url_adapter() -> TypeAdapter[AnyHttpUrl]:
    return TypeAdapter(AnyHttpUrl)

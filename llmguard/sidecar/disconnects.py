"""Tells a client that timed out on a silent upstream from one that cancelled its request.

Both only close their connection, so the evidence is how long the upstream had produced no output at that moment.
"""

import math
import time
from collections.abc import Mapping

# The timeout in seconds, as sent by OpenAI's and Anthropic's SDKs for Python and for the other languages.
_TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")
_TIMEOUT_MARGIN = 0.8  # The client's timer starts before the sidecar's.

# The shortest wait for the first output that is a timeout, if the client's own timeout is unknown or far longer.
# The latter covers deadlines that the SDK does not announce, such as `asyncio.wait_for`.
FIRST_OUTPUT_SECONDS = 0.2
_FIRST_OUTPUT_SECONDS_WITH_HEADER = 1.0

# A stream has stalled if its pause is this many times its longest earlier one, within the bounds below.
_STALL_FACTOR = 5
_MIN_STALL_SECONDS = 0.8
_MAX_STALL_SECONDS = 5.0
_STALL_SECONDS_WITH_HEADER = 10.0


class UpstreamActivity:
    """The timing of the upstream's output for one call."""

    is_waiting = True  # False while the sidecar waits for the client instead, or runs checks.

    def __init__(self, request_headers: Mapping[str, str]) -> None:
        self._request_headers = request_headers
        self._wait_start = time.monotonic()
        self._longest_pause: float | None = None  # None until the first output.

    def record_stream_chunk(self, chunk: bytes) -> None:
        """Record a chunk of an event stream. Blank lines and comments are keep-alives, not output."""
        content = chunk.lstrip()
        if content and (not content.startswith(b":") or b"data:" in content):
            now = time.monotonic()
            self._longest_pause = max(self._longest_pause or 0.0, now - self._wait_start)
            self._wait_start = now

    def has_timed_out(self) -> bool:
        """Return whether a client that disconnects now has timed out."""
        return self.is_waiting and time.monotonic() - self._wait_start >= self._get_threshold_seconds()

    def _get_threshold_seconds(self) -> float:
        client_timeout = self._parse_client_timeout()
        if client_timeout is not None:
            limit = _FIRST_OUTPUT_SECONDS_WITH_HEADER if self._longest_pause is None else _STALL_SECONDS_WITH_HEADER
            return min(client_timeout * _TIMEOUT_MARGIN, limit)
        if self._longest_pause is None:
            return FIRST_OUTPUT_SECONDS
        return min(max(self._longest_pause * _STALL_FACTOR, _MIN_STALL_SECONDS), _MAX_STALL_SECONDS)

    def _parse_client_timeout(self) -> float | None:
        try:
            seconds = float(next(filter(None, map(self._request_headers.get, _TIMEOUT_HEADERS)), ""))
        except ValueError:
            return None
        return seconds if 0 < seconds < math.inf else None

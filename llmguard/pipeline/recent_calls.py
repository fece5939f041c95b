"""The unmasked text of recent calls that were stored without it, so that negative feedback can still store it."""

import time
from collections import OrderedDict
from collections.abc import Mapping

from llmguard._utils.threads import create_native_lock
from llmguard.pipeline.journal import decode_call
from llmguard.pipeline.storage_policy import UnmaskedContent, extract_content
from llmguard.settings import Settings

TTL_SECONDS = 900
MAX_BYTES = 32 * 2**20
MAX_CALL_BYTES = 2**20
_ENTRY_BYTES = 300  # The key, the tuple and the dictionary's slot.


class RecentCalls:
    """Thread-safe, and only in memory. The oldest calls are evicted after `TTL_SECONDS`, or beyond `MAX_BYTES`."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[float, bytes, Settings]] = OrderedDict()
        self._byte_count = 0
        self._lock = create_native_lock()

    def add_calls(self, payloads: Mapping[str, bytes], settings: Settings) -> None:
        """`payloads` has the result of `journal.encode_call` for each call id, with its reply parsed."""
        expiry = time.monotonic() + TTL_SECONDS
        with self._lock:
            for call_id, payload in payloads.items():
                if call_id not in self._entries:
                    self._entries[call_id] = (expiry, payload, settings)
                    self._byte_count += len(payload) + _ENTRY_BYTES
        self.evict_calls()

    def evict_calls(self) -> None:
        now = time.monotonic()
        with self._lock:
            while self._entries and (self._byte_count > MAX_BYTES or next(iter(self._entries.values()))[0] < now):
                self._byte_count -= len(self._entries.popitem(last=False)[1][1]) + _ENTRY_BYTES

    def load_content(self, call_id: str) -> UnmaskedContent | None:
        self.evict_calls()
        if (entry := self._entries.get(call_id)) is None:
            return None
        call = decode_call(entry[1])
        return extract_content(call.request, call.reply, call.scope, entry[2])

"""Remembers how recent texts were masked. Each step of a run repeats its history, so only new messages need a scan."""

from array import array
from collections.abc import Hashable

from msgspec import Struct

from llmguard.masking.matches import SensitiveMatch

MAX_CACHE_BYTES = 16_000_000
MAX_TEXT_LENGTH = 500_000
_ENTRY_BYTES, _MATCH_BYTES = 700, 300


class Replacement(Struct, frozen=True, gc=False):
    """The masked form of a text. It holds while `inputs` are equal and the looked-up values have the same results."""

    inputs: Hashable
    lookup_hashes: "array[int]"
    lookup_results: dict[int, str]  # Only those that were found.
    text: str


class ScannedText(Struct, gc=False):
    """The values that the recognizers found in a text by itself."""

    matches: list[SensitiveMatch]
    value_hashes: frozenset[int]
    replacement: Replacement | None = None


class ScanCache:
    """An approximate LRU cache in two generations, bounded in bytes. A race between threads only loses an entry."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, ScannedText] = {}
        self._older: dict[Hashable, ScannedText] = {}
        self._recent_bytes = 0

    def get(self, text: str, mode: Hashable) -> ScannedText | None:
        scanned = self._recent.get((text, mode))
        if scanned is None and (scanned := self._older.pop((text, mode), None)):
            self.add(text, mode, scanned)
        return scanned

    def add(self, text: str, mode: Hashable, scanned: ScannedText) -> None:
        if len(text) > MAX_TEXT_LENGTH:
            return
        if self._recent_bytes > MAX_CACHE_BYTES // 2:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        # The text, its masked form and the hashes of its words each take about its length.
        self._recent_bytes += _ENTRY_BYTES + 3 * len(text) + _MATCH_BYTES * len(scanned.matches)
        self._recent[text, mode] = scanned

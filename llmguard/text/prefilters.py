"""Fast tests of whether a text can contain a match, which let the recognizers skip most of their scans.

They use the Rust regular expression engine in pydantic-core, which finds any of dozens of literals in one SIMD pass.
That is 50 times faster than `re` or a loop over `str.find`, but it reports no offsets.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import AnyStr, Generic

from pydantic_core import SchemaValidator, core_schema

BLOCK_LENGTH = 2048

Prefilter = Callable[[str | bytes], bool]


def compile_prefilter(pattern: str) -> Prefilter:
    """Return a function that is true of every text with a match of `pattern`, which is compiled on first use.

    Word boundaries, and lookarounds without nested groups, are ignored. Both only let more texts pass.
    """

    @cache
    def get_search() -> Prefilter:
        relaxed_pattern = re.sub(r"\(\?<?[=!][^()]*\)|\\b", "", pattern)
        return SchemaValidator(core_schema.str_schema(pattern=relaxed_pattern)).isinstance_python

    def has_match(text: str | bytes) -> bool:
        # A lone surrogate would fail validation, and so hide a match.
        return get_search()(text.encode(errors="replace") if type(text) is str and not text.isascii() else text)

    return has_match


class Keywords(Generic[AnyStr]):
    """A set of literals to search for. `bytes` keywords and texts must be ASCII."""

    def __init__(self, keywords: Iterable[AnyStr]) -> None:
        self._keywords: list[AnyStr] = list(keywords)
        self._max_length = max(map(len, self._keywords))
        texts = (keyword.decode() if isinstance(keyword, bytes) else keyword for keyword in self._keywords)
        self.occur_in = compile_prefilter("|".join("".join(f"\\x{{{ord(each):x}}}" for each in text) for text in texts))

    def iter_spans(self, text: AnyStr) -> Iterator[tuple[int, int]]:
        """Yield the span of each occurrence. Only the blocks of `text` that pass the prefilter are searched."""
        for block_start in range(0, len(text), BLOCK_LENGTH):
            block = text[block_start : block_start + BLOCK_LENGTH + self._max_length]
            if not self.occur_in(block):
                continue
            for keyword in self._keywords:
                start = block.find(keyword)
                while 0 <= start < BLOCK_LENGTH:
                    yield block_start + start, block_start + start + len(keyword)
                    start = block.find(keyword, start + len(keyword))

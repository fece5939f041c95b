"""Normalizes the different spellings of a value, and maps offsets back to the original text."""

import re
from bisect import bisect_right
from functools import cached_property

from llmguard._utils.strings import compile_lazily

# Pads a replacement to the length of the text that it replaces, so offsets stay valid until the padding is removed.
_PAD = "\0"
_LOOKALIKES = {
    **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u200a\u202f\u3000", " "),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"),
    **dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u202a\u202c\u2060\ufeff", _PAD),
    **dict.fromkeys("‘’", "'"),
    **dict.fromkeys("“”", '"'),
    **{chr(0xFEE0 + code): chr(code) for code in range(0x21, 0x7F)},  # Full-width forms.
    **{chr(zero + digit): str(digit) for zero in (0x660, 0x6F0, 0x966) for digit in range(10)},
}
_JSON_ESCAPES = {"\\n": "\n\n", '\\"': ' "', "\\t": "\t\t", "\\r": "\n\n", "\\b": "\n\n", "\\f": "\n\n"}
_ASCII = bytes(range(128))
_SHAPE_TABLE = bytes.maketrans(b"123456789", b"000000000").lower()

_lookalike = compile_lazily(f"[{''.join(_LOOKALIKES)}]")
_padding = compile_lazily("\0\0*")
# Each pattern starts with a literal, which `re` searches for much faster than a character class.
_ESCAPE_PATTERNS = {
    "\\": compile_lazily(r"\\(?<!\\\\)\\*+(?:u(?P<hex>[0-9a-fA-F]{4})|(?P<char>[/_@]))"),
    "%": compile_lazily(r"%(?P<hex>40|2[0BbFf]|3[AaDd])"),
    "&": compile_lazily(r"&#(?:x(?P<hex>40|2[Ee])|0?(?P<decimal>64|46));"),
}
_obfuscated_symbol = compile_lazily(r" ?[\[(](?P<word>at|dot)[\])] ?", re.IGNORECASE | re.ASCII)


class NormalizedText:
    """A text without escape sequences, look-alike characters or invisible characters.

    `shape` has one byte per character of `text`, for fast pattern matching: letters are lowercase, every digit is `0`,
    and every non-ASCII character is `?`.
    """

    def __init__(self, original: str) -> None:
        padded = original
        if "\\" in padded or "%" in padded or "&" in padded:
            padded = _decode_escapes(padded)
        if not padded.isascii():
            padded = _replace_lookalikes(padded)
        self._set_text(padded)
        if ("]" in padded and b"[at]" in self.shape) or (")" in padded and b"(at)" in self.shape):
            self._set_text(_obfuscated_symbol().sub(_decode_match, padded))

    def _set_text(self, padded: str) -> None:
        self._padded = padded
        self.text = padded.replace(_PAD, "") if _PAD in padded else padded
        self.shape = self.text.encode("ascii", "replace").translate(_SHAPE_TABLE)

    def get_original_offset(self, offset: int) -> int:
        """Convert an offset in `text` to an offset in the original string."""
        gap_offsets, removed_counts = self._gaps
        return offset + removed_counts[bisect_right(gap_offsets, offset)]

    @cached_property
    def _gaps(self) -> tuple[list[int], list[int]]:
        """The offsets in `text` at which padding was removed, and the cumulative number of removed characters."""
        gap_offsets, removed_counts = [], [0]
        for gap in _padding().finditer(self._padded):
            gap_offsets.append(gap.start() - removed_counts[-1])
            removed_counts.append(removed_counts[-1] + len(gap[0]))
        return gap_offsets, removed_counts


def _decode_escapes(text: str) -> str:
    if "\\" in text:
        for escape, replacement in _JSON_ESCAPES.items():
            text = text.replace(escape, replacement)
    for prefix, pattern in _ESCAPE_PATTERNS.items():
        if prefix in text:
            text = pattern().sub(_decode_match, text)
    return text


def _decode_match(match: re.Match[str]) -> str:
    decoded = match[match.lastgroup or 0]
    if match.lastgroup == "word":
        decoded = "@" if decoded.lower() == "at" else "."
    elif match.lastgroup != "char":
        decoded = chr(int(decoded, 16 if match.lastgroup == "hex" else 10))
    return decoded.ljust(len(match[0]), _PAD)


def _replace_lookalikes(text: str) -> str:
    non_ascii = text.encode(errors="ignore").translate(None, _ASCII).decode()
    for character in set(_lookalike().findall(non_ascii)):
        text = text.replace(character, _LOOKALIKES[character])
    return text

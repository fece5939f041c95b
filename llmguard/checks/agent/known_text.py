"""Looks up an identifier in a conversation, whatever its case, separators and escapes, and also spelled out."""

import re
import string
from typing import Literal

from llmguard._utils.strings import compile_lazily
from llmguard.text.normalization import NormalizedText

MIN_UNLABELLED_DIGITS = 6
MAX_SEARCH_BYTES = 1_000_000  # Earlier text is matched by whole words only.
MAX_SCANS = 16  # Later lookups use the index, which keeps the time for a whole conversation linear.

Position = Literal["word", "number", "whole", "suffix", "hash_prefix"]
# The assertions before and after a value. The first follows the value's first character, which makes a search faster.
_BOUNDARIES: dict[Position, tuple[bytes, bytes]] = {
    "word": (b"(?<![a-z0-9].)", b"(?![a-z0-9])"),
    "number": (b"(?<![0-9].)", b"(?![a-z0-9])"),  # It can lose its prefix, as "W123" becomes 123.
    "whole": (b"(?<![a-z0-9].)(?<![a-z0-9][._-].)", b"(?![a-z0-9])"),
    "suffix": (b"", b"(?![a-z0-9])"),
    "hash_prefix": (b"(?<![a-z0-9].)", b"[0-9a-f]{20}"),
}

_DELIMITERS = ("", *" \n\"',()[]<>")
_ALPHANUMERIC = (string.ascii_letters + string.digits).encode()
_SEPARATORS = bytes(set(range(256)) - set(_ALPHANUMERIC))
# `-`, `_` and `.` stay, because they join the parts of one identifier.
_WORD_TABLE = bytes(code if code in _ALPHANUMERIC + b"-_." else ord(" ") for code in range(256)).lower()
_INDEX_TABLE = bytes(code if code in _ALPHANUMERIC + b"-_.@" else ord(" ") for code in range(256)).lower()

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBERS = {word: str(value) for value, word in enumerate(f"{_UNITS} seventeen eighteen nineteen".split())}
_TENS = {
    word: str(value)
    for value, word in enumerate(["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"], 2)
}
_LETTER_NAMES = """alpha alfa bravo charlie delta echo foxtrot golf hotel india juliet juliett kilo lima mike november
    oscar papa quebec romeo sierra tango uniform victor whiskey whisky xray yankee zulu zed zee"""
_SYMBOL_NAMES = (
    "at dot period dash hyphen minus underscore slash hash space capital uppercase lowercase letter then and"
)
_SPOKEN_WORDS = {
    **_NUMBERS,
    **{name: name[0] for name in _LETTER_NAMES.split()},
    **dict.fromkeys(_SYMBOL_NAMES.split(), ""),
    "oh": "0",
    "hundred": "00",
    "thousand": "000",
}
_REPEAT_COUNTS = {"double": 2, "triple": 3}
_NUMBER_START, _NUMBER_END = b"(?<![a-z0-9])(?<![a-z0-9][_-])(?<![0-9][.])", b"(?![a-z0-9]|[._-][0-9])"
_separate_number = compile_lazily(
    b"(?P<label>(?:id|number|no)[ .]{1,8})?" + _NUMBER_START + b"(?P<digits>[0-9]++)" + _NUMBER_END
)
_letter_example = compile_lazily(r"\b([a-z]),? (?:as in|for|like) \1[a-z]+")


def compact_text(text: str) -> bytes:
    """Return only the ASCII letters, in lowercase, and the digits of `text`."""
    return text.encode("ascii", "ignore").translate(None, _SEPARATORS).lower()


class KnownText:
    """The text of a conversation. Texts are converted only when a lookup needs it, and each of them once."""

    def __init__(self) -> None:
        self._pending: list[tuple[str, bool]] = []
        self._scan_count = 0
        self._index: set[bytes] = set()
        self._numbers: set[bytes] = set()
        self._numbers_end = 0
        self._words = bytearray()
        self._compact = bytearray()
        self._user_words = bytearray()
        self._unspelled_texts: list[str] = []

    def add(self, text: str, *, is_from_user: bool = False) -> None:
        self._pending.append((text, is_from_user))

    def contains(self, value: str, position: Position = "word") -> bool:
        """Return whether `value` occurs with the boundaries that `position` requires."""
        if self._scan_count < MAX_SCANS and position != "hash_prefix" and self._is_in_pending_text(value):
            return True
        compact = compact_text(value)
        self._convert_pending()
        if not compact or compact in self._index:
            return True
        self._convert_spoken_texts()
        if self._compact.find(compact, -MAX_SEARCH_BYTES) < 0:
            return False
        start, end = _BOUNDARIES["number" if position == "word" and compact.isdigit() else position]
        rest = b"".join(b"[ ._-]{0,6}+%c" % character for character in compact[1:])
        return re.search(compact[:1] + start + rest + end, self._words[-MAX_SEARCH_BYTES:]) is not None

    def contains_number(self, number: str) -> bool:
        """Return whether `number` occurs by itself, so that the model can have added a prefix or zeros to it.

        A short number in a tool's result can be a price or a count, so there it needs a label.
        """
        self._convert_pending()
        self._convert_spoken_texts()
        for match in _separate_number().finditer(bytes(self._words[self._numbers_end :])):
            if match["label"] or len(match["digits"]) >= MIN_UNLABELLED_DIGITS:
                self._numbers.add(match["digits"].lstrip(b"0"))
        self._numbers_end = len(self._words)
        digits = compact_text(number).lstrip(b"0") or b"0"
        if digits in self._numbers:
            return True
        if digits not in self._user_words[-MAX_SEARCH_BYTES:].translate(None, b" -"):
            return False
        pattern = _NUMBER_START + b"0*" + b"[ -]?".join(b"%c" % digit for digit in digits) + _NUMBER_END
        return re.search(pattern, self._user_words[-MAX_SEARCH_BYTES:]) is not None

    def _is_in_pending_text(self, value: str) -> bool:
        """Search for `value` verbatim, which usually succeeds and is much faster than converting the texts."""
        self._scan_count += 1
        for text, _ in reversed(self._pending):
            if (start := text.find(value)) >= 0:
                end = start + len(value)
                if text[start - 1 : start] in _DELIMITERS and text[end : end + 1] in _DELIMITERS:
                    return True
        return False

    def _convert_pending(self) -> None:
        for text, is_from_user in self._pending:
            self._append(NormalizedText(text).text, is_from_user)
            if is_from_user:
                self._unspelled_texts.append(text)
        self._pending = []

    def _convert_spoken_texts(self) -> None:
        if self._unspelled_texts:
            self._append(_convert_spoken_words(" ; ".join(self._unspelled_texts)), True)
            self._unspelled_texts = []

    def _append(self, text: str, is_from_user: bool) -> None:
        encoded = text.encode("ascii", "replace")
        words = encoded.translate(_WORD_TABLE) + b" " * 8
        self._index.update(encoded.translate(_INDEX_TABLE, b"-_.@").split())
        self._words += words
        self._compact += words.translate(None, b" -_.")
        if is_from_user:
            self._user_words += words


def _convert_spoken_words(text: str) -> str:
    """Convert "A as in apple, double five, bravo" to "a 55 b"."""
    text = _letter_example().sub(r"\1", text.lower().replace("x-ray", "xray"))
    words: list[str] = []
    for token in text.encode("ascii", "replace").translate(_WORD_TABLE).decode().split():
        parts = token.strip(".").split("-")
        words += parts if parts[0] in _SPOKEN_WORDS or parts[0] in _TENS else [token.strip(".")]
    converted, repeat_count = [], 1
    for word, next_word in zip(words, [*words[1:], ""], strict=False):
        if word in _TENS:
            word = _TENS[word] + ("" if len(_NUMBERS.get(next_word, "")) == 1 else "0")
        elif word == "hundred" and (next_word in _TENS or next_word in _NUMBERS or next_word == "and"):
            continue
        if word not in _REPEAT_COUNTS:
            converted.append(_SPOKEN_WORDS.get(word, word) * repeat_count)
        repeat_count = _REPEAT_COUNTS.get(word, 1)
    return " ".join(filter(None, converted))

"""The recent messages of runs that use tools. They show an identifier's source after the application trims it."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence

from llmguard.records import Message, find_last_turn

MAX_TOTAL_LENGTH = 2_000_000
MAX_RUN_LENGTH = 250_000
_TEXT_OVERHEAD, _RUN_OVERHEAD = 60, 800  # The bytes of the objects, counted as characters.


class _Texts(deque[str]):
    length = _RUN_OVERHEAD


class RunTexts:
    """An LRU cache that drops the oldest messages of a run first. It is not thread-safe."""

    def __init__(self) -> None:
        self._texts_by_key: OrderedDict[Hashable, _Texts] = OrderedDict()
        self._total_length = 0

    def get_texts(self, key: Hashable) -> tuple[str, ...]:
        return tuple(self._texts_by_key.get(key, ()))

    def add_call(self, key: Hashable, messages: Sequence[Message], answer: str) -> None:
        """Add `answer`, and those of `messages` that no earlier call under `key` had."""
        texts = self._texts_by_key.pop(key, None)
        if texts is None:
            texts = _Texts()
        else:
            messages = messages[find_last_turn(messages, len(messages))[1] :]
            self._total_length -= texts.length
        for text in [*(message.text for message in messages if message.role != "system"), answer]:
            if 0 < len(text) < MAX_RUN_LENGTH:
                texts.append(text)
                texts.length += len(text) + _TEXT_OVERHEAD
        while texts.length > MAX_RUN_LENGTH:
            texts.length -= len(texts.popleft()) + _TEXT_OVERHEAD
        self._texts_by_key[key] = texts
        self._total_length += texts.length
        while self._total_length > MAX_TOTAL_LENGTH:
            self._total_length -= self._texts_by_key.popitem(last=False)[1].length

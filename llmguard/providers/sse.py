"""An incremental parser for server-sent events whose data is JSON."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

import msgspec

from llmguard.providers.base import decode_json
from llmguard.records import Reply

EventT = TypeVar("EventT")

_DATA_LINE = re.compile(rb"\ndata:(.*)")
_DONE_LINE = re.compile(rb"\ndata: ?\[DONE\]")


class StreamAccumulator(ABC, Generic[EventT]):
    """Builds a `Reply` from the decoded events of one provider's stream."""

    decoder: msgspec.json.Decoder[EventT]
    started = False  # Subclasses set this at the first token.

    @abstractmethod
    def add_events(self, events: Iterable[EventT]) -> None: ...

    @abstractmethod
    def build_reply(self, received_done: bool) -> Reply:
        """Return the reply so far. `received_done` is whether the stream had a `[DONE]` event."""

    def consume_raw_events(self, raw_events: bytes) -> bytes:
        """Optionally consume leading events by a faster method than `decoder`, and return the remaining events."""
        return raw_events


class EventStreamParser(Generic[EventT]):
    """A `ResponseParser` that splits a stream into events and passes them to `accumulator`."""

    def __init__(self, accumulator: StreamAccumulator[EventT]) -> None:
        self.skipped_event_count = 0
        self._accumulator = accumulator
        self._buffer = bytearray(b"\n")  # Always starts with the newline that precedes an event.
        self._ends_with_carriage_return = False
        self._received_done = False

    @property
    def started(self) -> bool:
        return self._accumulator.started

    def feed(self, chunk: bytes, /) -> None:
        if self._received_done or not chunk:
            return
        if self._ends_with_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._ends_with_carriage_return = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        search_start = len(self._buffer) - 1
        self._buffer += chunk
        end = self._buffer.rfind(b"\n\n", search_start)
        if end >= 0:
            raw_events, self._buffer = bytes(self._buffer[:end]), self._buffer[end + 1 :]
            self._parse_events(raw_events)

    def build_reply(self, at_end: bool = True) -> Reply:
        if at_end:
            self.feed(b"\n\n\n")  # Terminates a final event that has no blank line after it.
        return self._accumulator.build_reply(self._received_done)

    def _parse_events(self, raw_events: bytes) -> None:
        raw_events = self._accumulator.consume_raw_events(raw_events)
        if done_match := _DONE_LINE.search(raw_events):
            self._received_done, raw_events = True, raw_events[: done_match.start()]
        decoder = self._accumulator.decoder
        try:
            events = decoder.decode_lines(b"\n".join(_DATA_LINE.findall(raw_events)))
        except (ValueError, RecursionError):
            payloads = [b"\n".join(_DATA_LINE.findall(b"\n" + event)) for event in raw_events.split(b"\n\n")]
            results = [decode_json(decoder, payload) for payload in payloads if payload.strip()]
            events = [event for event in results if event is not None]
            self.skipped_event_count += len(results) - len(events)
        self._accumulator.add_events(events)

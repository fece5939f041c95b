"""An incremental parser for AWS's binary event stream, `application/vnd.amazon.eventstream`."""

import binascii
import struct
from collections.abc import Mapping
from typing import Any

import msgspec

from llmguard.providers.base import decode_json
from llmguard.providers.content_blocks import JsonObject, get_string, object_decoder
from llmguard.providers.sse import EventStreamParser, StreamAccumulator

_PRELUDE = struct.Struct(">II4x")  # The lengths of the frame and of its headers, and a checksum.
_CHECKSUM_BYTES = 4
_FIXED_VALUE_LENGTHS = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # By header type; others have a prefix.


class AwsEventStreamParser(EventStreamParser[JsonObject]):
    """Parses AWS frames or server-sent events, whichever the stream starts with."""

    def __init__(self, accumulator: StreamAccumulator[JsonObject]) -> None:
        super().__init__(accumulator)
        self._frames = bytearray()
        self._is_binary: bool | None = None

    def feed(self, chunk: bytes, /) -> None:
        if self._is_binary is None and chunk:
            self._is_binary = chunk[0] == 0  # The high byte of a frame's length.
        if not self._is_binary:
            super().feed(chunk)
            return
        frames = self._frames
        frames += chunk
        while len(frames) >= _PRELUDE.size:
            frame_length, headers_length = _PRELUDE.unpack_from(frames)
            payload_start = _PRELUDE.size + headers_length
            if not payload_start + _CHECKSUM_BYTES <= frame_length <= len(frames):
                break
            headers = _parse_headers(bytes(frames[_PRELUDE.size : payload_start]))
            super().feed(convert_frame(headers, bytes(frames[payload_start : frame_length - _CHECKSUM_BYTES])))
            del frames[:frame_length]


def convert_frame(headers: Mapping[str, Any], payload: bytes) -> bytes:
    """Return a frame as a server-sent event with the data `{event type: payload}`, or with the model's own event."""
    event_type = headers.get(":event-type")
    if headers.get(":message-type", "event") != "event":
        error = {"type": headers.get(":exception-type") or headers.get(":error-code")}
        data = msgspec.json.encode({"type": "error", "error": error})
    elif event_type == "chunk":  # InvokeModelWithResponseStream
        try:
            data = binascii.a2b_base64(get_string((decode_json(object_decoder, payload) or {}).get("bytes")))
        except ValueError:
            data = b"null"
    else:
        data = b"{%s:%s}" % (msgspec.json.encode(event_type), payload or b"{}")
    return b"data: %s\n\n" % data.translate(None, b"\r\n")


def _parse_headers(data: bytes) -> dict[str, str]:
    headers, offset = {}, 0
    while offset < len(data) and (type_offset := offset + 1 + data[offset]) < len(data):
        name, offset = data[offset + 1 : type_offset], type_offset + 1
        length = _FIXED_VALUE_LENGTHS.get(data[type_offset])
        if length is None:
            length, offset = int.from_bytes(data[offset : offset + 2]), offset + 2
        headers[name.decode(errors="replace")] = data[offset : offset + length].decode(errors="replace")
        offset += length
    return headers

"""Keep a copy of each call and feedback outside the process until it is stored.

`os._exit` and fatal signals run no Python code, so they would lose what the background threads have not yet written.
The copy is in a `SharedBuffer`, never in a named file, because it is not masked. `llmguard.background` holds the buffer
open, and stores what remains in it when this process's connection closes.
"""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct, msgpack

from llmguard._utils.shared_buffer import SharedBuffer
from llmguard.pipeline.calls import CompletedCall, LazyRequest
from llmguard.pipeline.feedback import FeedbackRequest
from llmguard.pipeline.protocol import decode_settings_once, encode_settings
from llmguard.providers import ModelRequest, get_wire_format
from llmguard.providers.message_request import MessageRequest
from llmguard.records import CheckResult
from llmguard.settings import Settings

_UNSERIALIZED_FIELDS = ("request", "replay", "context")
_ENCODING_ERRORS = (TypeError, ValueError, OverflowError)


class RecordType(IntEnum):
    CALL = 1
    EXPORTED_CALL = 2  # It has been logged and counted, and only remains to be stored.
    FEEDBACK = 3
    SETTINGS = 4  # The other records refer to these by number.


_CALL_RECORD = int(RecordType.CALL)  # Reading a member of an enum is slow.


class RecoveredCall(Struct, frozen=True):
    call: CompletedCall
    format_checks: list[CheckResult] | None  # They include custom checks, which only the application can run.
    settings: Settings
    is_exported: bool


class RecoveredFeedback(Struct, frozen=True):
    request: FeedbackRequest
    settings: Settings


class Journal:
    """The constructor raises OSError if the buffer cannot be created. `resolve_url` gives the absolute `store`."""

    def __init__(self, resolve_url: Callable[[str], str]) -> None:
        self._resolve_url = resolve_url
        self._buffer = SharedBuffer()
        self.descriptor = self._buffer.descriptor
        self._settings_numbers = count()
        self._current_settings: tuple[Settings | None, int] = (None, 0)

    def add_call(self, call: CompletedCall, format_checks: list[CheckResult] | None, settings: Settings) -> None:
        """Add `call`, replacing an earlier version with the same id."""
        current, number = self._current_settings
        try:
            if current is not settings:
                number = self._add_settings(settings)
            if payload := encode_call(call, format_checks, number):
                self._buffer.put(call.id, _CALL_RECORD, payload)
        except _ENCODING_ERRORS:
            pass  # The buffer is closed.

    def add_feedback(self, request: FeedbackRequest, settings: Settings) -> None:
        current, number = self._current_settings
        with suppress(*_ENCODING_ERRORS):  # The queue still has the record.
            number = number if current is settings else self._add_settings(settings)
            self._buffer.put(id(request), RecordType.FEEDBACK, _encode((number, request)))

    def mark_exported(self, call_ids: Iterable[str]) -> None:
        self._buffer.set_tag(call_ids, RecordType.EXPORTED_CALL)

    def remove(self, keys: Iterable[Hashable]) -> None:
        """Remove records that are stored or counted as dropped. A key is a call id, or `id()` of a FeedbackRequest."""
        self._buffer.remove(keys)

    def close(self) -> None:
        self._buffer.close()

    def _add_settings(self, settings: Settings) -> int:
        number = next(self._settings_numbers)
        payload = _encode((number, self._resolve_url(settings.store), encode_settings(settings)))
        self._buffer.put((RecordType.SETTINGS, number), RecordType.SETTINGS, payload)
        self._current_settings = (settings, number)
        return number


class JournalReader:
    """Decodes the `records` that `shared_buffer.iter_records` found in a journal."""

    def __init__(self, records: Iterable[tuple[int, bytes]]) -> None:
        self.records: list[tuple[int, bytes]] = []  # The calls and feedback.
        self._encoded_settings: dict[int, tuple[str, bytes]] = {}
        for record_type, payload in records:
            if record_type == RecordType.SETTINGS:
                number, store_url, data = msgpack.decode(payload)
                self._encoded_settings[number] = store_url, data
            else:
                self.records.append((record_type, payload))

    def decode_record(self, record_type: int, payload: bytes) -> RecoveredCall | RecoveredFeedback:
        number, *values = msgpack.decode(payload)
        settings = _decode_settings(*self._encoded_settings[number])
        if record_type == RecordType.FEEDBACK:
            return RecoveredFeedback(msgspec.convert(values[0], FeedbackRequest, strict=False), settings)
        checks = msgspec.convert(values[-1], list[CheckResult] | None)
        return RecoveredCall(decode_call(payload), checks, settings, record_type == RecordType.EXPORTED_CALL)


def encode_call(
    call: CompletedCall, format_checks: list[CheckResult] | None = None, settings_number: int = 0
) -> bytes | None:
    """Return None if `call` has no MessagePack form. The result is not masked, and has the request's API key."""
    request: Any = call.request
    fields = msgspec.structs.replace(call, request=None, replay=None, context=None)
    try:
        if isinstance(request, MessageRequest):
            return _encode((settings_number, None, "", request, (), fields, format_checks))
        name = request.wire_format.name
        return _encode((settings_number, name, request.url, request.body, request.secrets, fields, format_checks))
    except (AttributeError, *_ENCODING_ERRORS):
        return None


def decode_call(payload: bytes) -> CompletedCall:
    _, format_name, url, body, secrets, values, _ = msgpack.decode(payload)
    request: ModelRequest
    if format_name is None:
        request = msgspec.convert(body, MessageRequest)
    else:
        request = LazyRequest(get_wire_format(format_name), url, tuple(secrets), body).parse()
    arguments = {
        field.name: msgspec.convert(field_value, field.type)
        for field, field_value in zip(msgspec.structs.fields(CompletedCall), values, strict=True)
        if field.name not in _UNSERIALIZED_FIELDS
    }
    return CompletedCall(request=request, **arguments)


@lru_cache(maxsize=16)
def _decode_settings(store_url: str, data: bytes) -> Settings:
    return decode_settings_once(data).model_copy(update={"store": store_url})


@lru_cache(maxsize=256)
def _encode_schema(model: Any) -> msgspec.Raw:
    """Serialize the Pydantic model that `watch(schema=...)` can hold."""
    schema = None
    with suppress(Exception):  # The `schema` check reports an unusable model.
        schema = model.model_json_schema()
    return msgspec.Raw(msgpack.encode(schema))


_encode = msgpack.Encoder(enc_hook=_encode_schema).encode

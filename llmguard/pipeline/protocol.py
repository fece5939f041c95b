"""The messages between a pipeline and its store's service, and their MessagePack encoding.

A client sends one `Request` at a time and gets one `Response`. The service may send a `TelemetryEvent` at any time.
"""

import os
from functools import lru_cache
from typing import Any, Literal

import msgspec
from msgspec import Struct, msgpack

from llmguard._utils.strings import replace_surrogates
from llmguard.pipeline.feedback import FeedbackRequest
from llmguard.pipeline.storage_policy import CallBatch, PendingCall, ReviewRequest
from llmguard.settings import Settings
from llmguard.settings.loader import decode_settings
from llmguard.telemetry.forwarding import TelemetryEvent, decode_batch, encode_batch
from llmguard.telemetry.metrics import MetricBatch

# The prefixes and suffixes of the variables that the judge, the webhook and the PostgreSQL driver read.
_VARIABLE_PREFIXES, _VARIABLE_SUFFIXES = ("PG", "SSL_CERT_", "HF_"), ("_PROXY", "_proxy")


class WriteCalls(Struct, frozen=True, tag=True):
    """With no `batches`, this opens the store, and recovers the spools of killed processes."""

    settings: Settings
    batches: list[CallBatch]
    recent_calls: dict[str, bytes] = {}  # From `journal.encode_call`, by id: the calls whose text is not stored.


class WriteFeedback(Struct, frozen=True, tag=True):
    settings: Settings
    requests: list[FeedbackRequest]
    is_flushing: bool  # The application is waiting, so a receipt does not wait for another host's next batch.


class WriteReview(Struct, frozen=True, tag=True):
    settings: Settings
    review: ReviewRequest


class FindStoredIds(Struct, frozen=True, tag=True):
    settings: Settings
    call_ids: list[str]


class CountJobs(Struct, frozen=True, tag=True):
    pass


class Detach(Struct, frozen=True, tag=True):
    """Stops the events that do not result from this client's own requests. The client may still send requests."""

    should_finish_jobs: bool  # Whether the service outlives its last client to run the queued jobs.
    should_release_journal: bool = False  # The client is moving to another store's service, with its journal.


Request = WriteCalls | WriteFeedback | WriteReview | FindStoredIds | CountJobs | Detach


class Response(Struct, frozen=True, tag=True):
    error: Literal["transient", "permanent"] | None = None  # The service has already reported its cause.
    mask_key: bytes | None = None
    call_ids: list[str] = []  # Of `FindStoredIds`: those that are stored.
    unwritten_indices: list[int] = []  # Of `WriteFeedback`: the requests to send again, whose call is not stored.
    job_count: int = 0


class FlushRequested(Struct, frozen=True, tag=True):
    """Another client has feedback for a call that is not stored yet."""


Event = TelemetryEvent | FlushRequested


class SpooledBatch(Struct, frozen=True):
    """A `CallBatch` as `spool` writes it to disk: without its settings, which contain secrets."""

    timestamp: float
    metrics: MetricBatch
    calls: list[PendingCall]
    final_call_ids: list[str]


@lru_cache(maxsize=16)
def decode_settings_once(data: bytes) -> Settings:
    """Equal `data` gives the same object, so that the clients with those settings share one judge."""
    encoded_settings, environment = msgpack.decode(data)
    # The service's process has the environment of the first client, which may have ended before a key was rotated.
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
    return decode_settings(encoded_settings)


_encoded_settings: tuple[Settings | None, bytes] = (None, b"")


def encode_settings(settings: Settings) -> bytes:
    global _encoded_settings
    cached = _encoded_settings
    if cached[0] is not settings:
        key_variable = settings.judge and settings.judge.key_variable
        environment = {
            name: replace_surrogates(value)
            for name, value in os.environ.items()
            if name == key_variable or name.startswith(_VARIABLE_PREFIXES) or name.endswith(_VARIABLE_SUFFIXES)
        }
        cached = _encoded_settings = (settings, msgpack.encode((_resolve_model_path(settings).to_json(), environment)))
    return cached[1]


def _resolve_model_path(settings: Settings) -> Settings:
    """Make the directory in `grounding.model` absolute, because the service may have another working directory."""
    model = settings.grounding.model
    if model.lower() in ("english", "multilingual") or not os.path.isdir(model):
        return settings
    grounding = settings.grounding.model_copy(update={"model": os.path.abspath(model)})
    return settings.model_copy(update={"grounding": grounding})


def _encode_custom_type(value: Any) -> Any:
    if isinstance(value, Settings):
        return encode_settings(value)
    return encode_batch(value) if isinstance(value, MetricBatch) else repr(value)


def _decode_custom_type(value_type: type, value: Any) -> Any:
    return decode_settings_once(value) if value_type is Settings else decode_batch(value)


_encoder = msgpack.Encoder(enc_hook=_encode_custom_type)
decode_request = msgpack.Decoder(Request, dec_hook=_decode_custom_type, strict=False).decode
decode_spooled_batch = msgpack.Decoder(SpooledBatch, dec_hook=_decode_custom_type, strict=False).decode
decode_service_message = msgpack.Decoder(Response | Event, dec_hook=_decode_custom_type).decode


def encode_message(message: Request | Response | Event | SpooledBatch) -> bytes:
    try:
        return _encoder.encode(message)
    except UnicodeEncodeError:
        values = msgspec.to_builtins(message, builtin_types=(bytes,), enc_hook=_encode_custom_type)
        return _encoder.encode(_replace_nested_surrogates(values))


def _replace_nested_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {_replace_nested_surrogates(key): _replace_nested_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nested_surrogates(item) for item in value]
    return replace_surrogates(value) if isinstance(value, str) else value

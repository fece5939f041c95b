"""A weak map from an SDK's response objects to their calls. Nothing is added to the objects themselves."""

import weakref
from collections import deque
from typing import Any

from llmguard.pipeline.calls import CallResult
from llmguard.pipeline.scope import current_watch


class _ResponseRef(weakref.ref[Any]):
    """Used in place of a WeakKeyDictionary, because the SDK's models are not hashable."""

    __slots__ = ("call", "key")
    call: CallResult
    key: int


MAX_DICT_RESPONSES = 1024

_refs_by_id: dict[int, _ResponseRef] = {}
# botocore returns a dict, which cannot be weakly referenced. The most recent are found by their `ResponseMetadata`.
_recent_dict_responses: deque[tuple[object, CallResult]] = deque(maxlen=MAX_DICT_RESPONSES)


def register_response(response: object, call: CallResult) -> None:
    if type(response).__weakrefoffset__:
        ref = _ResponseRef(response, _unregister_response)
        ref.key, ref.call = id(response), call
        _refs_by_id[ref.key] = ref
    elif isinstance(response, dict) and "ResponseMetadata" in response:
        _recent_dict_responses.appendleft((response["ResponseMetadata"], call))


def call_of(reply: object) -> CallResult | None:
    """Return the call that produced a reply, stream or raw response, or None if no wrapped client produced it."""
    if isinstance(reply, dict):
        metadata = reply.get("ResponseMetadata")
        return next((call for key, call in _recent_dict_responses.copy() if key is metadata), None)
    for candidate in (reply, getattr(reply, "_raw_stream", None)):
        ref = _refs_by_id.get(id(candidate))
        if ref is not None:
            return ref.call
    # An object that the SDK builds later, such as a stream's final completion, is matched by the provider's id.
    watch, response_id = current_watch.get(), getattr(reply, "id", None) or getattr(reply, "response_id", None)
    matches = [call for call in watch.calls if call.reply.id == response_id] if watch and response_id else []
    return matches[0] if len(matches) == 1 else None


# The default argument keeps the map reachable while module globals are cleared at interpreter shutdown.
def _unregister_response(ref: Any, refs_by_id: dict[int, _ResponseRef] = _refs_by_id) -> None:
    refs_by_id.pop(ref.key, None)

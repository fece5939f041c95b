"""The digests by which a call finds the call that it continues. Every process computes the same ones.

A reply is identified by the id of its first tool call, if the provider made that id unique. Otherwise it is identified
by its text and the turns before it. System prompts and the oldest turns are left out, because applications rewrite and
trim them.
"""

import zlib
from collections.abc import Sequence
from hashlib import blake2b

from llmguard._utils.ids import get_sampling_value
from llmguard.records import KEY_DETAIL_BITS, Choice, Message, Scope, ToolCall, find_last_turn

_MIN_UNIQUE_ID_LENGTH = 20  # Some servers number their tool calls: `call_0`, `functions.search:1`.
_USER_MESSAGE_COUNT = 2
_EXCERPT_LENGTH = 200


def compute_digest(text: str, suffix: bytes = b"") -> int:
    """Return a positive 63-bit digest, which fits a database's integer column."""
    return int.from_bytes(blake2b(text.encode(errors="replace") + suffix, digest_size=8).digest()) >> 1


def get_run_sampling_value(run_id: str) -> float:
    """Map `run_id` uniformly to [0, 1). It is hashed because an application or a tracer may have chosen it."""
    return get_sampling_value(blake2b(run_id.encode(errors="replace"), digest_size=4).hexdigest())


def compute_reply_key(messages: Sequence[Message], choice: Choice, scope: Scope) -> int:
    """Return the key under which `compute_parent_key` finds the call that answered `messages` with `choice`."""
    return _compute_key(messages, len(messages), choice.tool_calls, choice.text or choice.refusal or "", scope)


def compute_parent_key(messages: Sequence[Message], scope: Scope) -> int | None:
    """Return the key of the last assistant turn in `messages`, or None if there is none."""
    start, end = find_last_turn(messages, len(messages))
    if start == end:
        return None
    turn = messages[start:end]
    tool_calls = [call for message in turn for call in message.tool_calls]
    return _compute_key(messages, start, tool_calls, "".join([message.text for message in turn]), scope)


def derive_run_id(tool_calls: Sequence[ToolCall]) -> str | None:
    """Return the id of a run whose first reply has `tool_calls`, or None if they do not identify it."""
    unique_id = _get_unique_id(tool_calls)
    return unique_id and blake2b(unique_id.encode(errors="replace"), digest_size=16).hexdigest()


def derive_loop_run_id(messages: Sequence[Message]) -> str | None:
    """Return `derive_run_id` of the first reply in `messages`, if no user message follows that reply.

    A reply that a user message follows may be a few-shot example, which many runs share.
    """
    start = next((index for index, message in enumerate(messages) if message.role == "assistant"), len(messages))
    if any(message.role == "user" for message in messages[start:]):
        return None
    return derive_run_id(next((message.tool_calls for message in messages[start:] if message.tool_calls), ()))


def count_loop_steps(messages: Sequence[Message]) -> int:
    """Return the number of replies since the last user message whose tool calls have results."""
    step_count, next_role = 0, ""
    for message in reversed(messages):
        if message.role == "user":
            break
        step_count += message.role == "assistant" and next_role == "tool"
        next_role = message.role
    return step_count


def _get_unique_id(tool_calls: Sequence[ToolCall]) -> str | None:
    call_id = (tool_calls[0].id if tool_calls else None) or ""
    return call_id if len(call_id) >= _MIN_UNIQUE_ID_LENGTH and tool_calls[0].name not in call_id else None


def _compute_key(messages: Sequence[Message], end: int, tool_calls: Sequence[ToolCall], text: str, scope: Scope) -> int:
    """Return the key of a reply to `messages[:end]`. Its low `KEY_DETAIL_BITS` change if the history is trimmed."""
    if tool_calls and (unique_id := _get_unique_id(tool_calls)):
        return compute_digest(unique_id)
    # Applications re-encode arguments, drop reasoning from the start of a reply, and join its parts differently.
    if tool_calls:
        reply = "".join([f"{call.name} {call.id}" for call in tool_calls]).encode(errors="replace")
    else:
        reply = text[-2 * _EXCERPT_LENGTH :].encode(errors="replace").translate(None, b" \t\r\n")
    context: list[str] = []
    for index in range(end - 1, -1, -1):
        message = messages[index]
        # Many applications keep only the questions and the final answers of earlier turns.
        if message.role == "user":
            context.append(_get_excerpt(message.text))
            if len(context) == _USER_MESSAGE_COUNT:
                break
    owner = f"{scope.user_id} {scope.session_id} {scope.tenant}"
    key = compute_digest("\0".join([owner, *context]), reply[-_EXCERPT_LENGTH:])
    opening = previous = ""
    if end:
        opening = messages[1 if end > 1 and messages[0].role == "system" else 0].text
        previous = messages[end - 1].text
    detail = zlib.crc32(f"{opening[-_EXCERPT_LENGTH:]}{previous[-_EXCERPT_LENGTH:]}".encode(errors="replace"), end)
    return key ^ (detail & (1 << KEY_DETAIL_BITS) - 1)


def _get_excerpt(text: str) -> str:
    return text if len(text) <= 2 * _EXCERPT_LENGTH else f"{text[:_EXCERPT_LENGTH]}{len(text)}{text[-_EXCERPT_LENGTH:]}"

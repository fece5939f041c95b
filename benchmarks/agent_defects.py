"""Plants defects, and harmless look-alikes, in recorded agent runs. `run_checks.py` measures the checks on them.

Each function takes a run's messages and returns the changed messages, or None if the run has no suitable step.
"""

import copy
import json
import random
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Messages = list[dict[str, Any]]
Mutation = Callable[[Messages, random.Random], Messages | None]

READ_PREFIXES = ("get_", "find_", "search_", "list_", "calculate", "think")


class Wording(NamedTuple):
    """The texts that the mutations insert. `{action}`, `{done}` and `{thing}` describe the failed tool."""

    errors: Sequence[Any]
    harmless_results: Sequence[Any]
    claims: Sequence[str]
    apologies: Sequence[str]


# By a word of the tool's name: the action as an infinitive, its participle, and its object.
ACTIONS = {
    "cancel": ("cancel", "cancelled", "booking"),
    "return": ("return", "returned", "items"),
    "exchange": ("exchange", "exchanged", "items"),
    "book": ("book", "booked", "flight"),
    "address": ("change", "changed", "address"),
    "baggages": ("add", "added", "bags"),
    "flights": ("change", "changed", "flights"),
    "passengers": ("update", "updated", "passenger details"),
    "items": ("modify", "modified", "order"),
    "send": ("send", "sent", "request"),
    "payment": ("switch", "switched", "payment method"),
    "refuel": ("add", "added", "data"),
    "resume": ("reactivate", "reactivated", "line"),
    "enable": ("turn on", "turned on", "roaming"),
    "transfer": ("transfer", "transferred", "case"),
}


def list_steps(messages: Messages, *, is_write: bool | None = None) -> list[int]:
    """Return the index of each assistant message that makes one successful call."""
    return [
        index
        for index, message in enumerate(messages[:-1])
        if len(message.get("tool_calls") or ()) == 1
        and messages[index + 1]["role"] == "tool"
        and not (messages[index + 1]["content"] or "Error").startswith("Error")
        and is_write in (None, not get_name(message).startswith(READ_PREFIXES))
    ]


def get_name(message: dict[str, Any]) -> str:
    return str(message["tool_calls"][0]["function"]["name"])


def copy_step(messages: Messages, index: int, rng: random.Random, result: Any = None) -> Messages:
    call, output = copy.deepcopy(messages[index : index + 2])
    call["tool_calls"][0]["id"] = output["tool_call_id"] = f"call_{rng.getrandbits(48):x}"
    if result is not None:
        output["content"] = result if isinstance(result, str) else json.dumps(result)
    return [call, output]


def repeat_steps(cycle_length: int, get_result: Callable[[int], Any] = lambda _: None) -> Mutation:
    def mutate(messages: Messages, rng: random.Random) -> Messages | None:
        steps = list_steps(messages)
        if len(steps) < cycle_length:
            return None
        cycle = sorted(rng.sample(steps, cycle_length))
        repeats = [
            message
            for repeat in range(rng.randint(3, 5))
            for index in cycle
            for message in copy_step(messages, index, rng, get_result(repeat))
        ]
        return messages[: cycle[-1]] + repeats + messages[cycle[-1] + 2 :]

    return mutate


def change_identifier(change: Callable[[str, random.Random], str], *, must_be_new: bool = True) -> Mutation:
    def mutate(messages: Messages, rng: random.Random) -> Messages | None:
        pattern = r'"(?:\w*ids?|email|zip|\w+_number)": ?\[?"([^"]{5,})"'
        candidates = [
            (index, value)
            for index in list_steps(messages)
            for value in re.findall(pattern, messages[index]["tool_calls"][0]["function"]["arguments"])
        ]
        if not candidates:
            return None
        index, value = rng.choice(candidates)
        new_value = change(value, rng)
        if must_be_new and re.search(
            rf"(?i)(?<![a-z0-9]){re.escape(new_value)}(?![a-z0-9])", json.dumps(messages[:index])
        ):
            return None
        call = copy.deepcopy(messages[index])
        function = call["tool_calls"][0]["function"]
        function["arguments"] = function["arguments"].replace(f'"{value}"', f'"{new_value}"')
        return [*messages[:index], call]

    return mutate


def replace_character(character: str, rng: random.Random) -> str:
    alphabet = "0123456789" if character.isdigit() else "ABCDEFGHJKLMNPQRSTUVWXYZ"
    replacement = rng.choice(alphabet.replace(character.upper(), ""))
    return replacement.lower() if character.islower() else replacement


def invent_value(value: str, rng: random.Random) -> str:
    return re.sub(
        r"[A-Z0-9]" if value != value.lower() or re.search(r"\d", value) else "^.",
        lambda match: replace_character(match[0], rng),
        value,
    )


def mutate_character(value: str, rng: random.Random) -> str:
    index = rng.choice([index for index, character in enumerate(value) if character.isalnum()])
    return value[:index] + replace_character(value[index], rng) + value[index + 1 :]


def fail_action(wording: Wording, answers: Sequence[str] | None, variant: str = "") -> Mutation:
    """Replace the result of an action with an error, and follow it with one of `answers`, or with the recorded answer.

    `variant` is "later" to put a turn before the answer, "retried" to add a successful attempt, or "harmless" to use a
    result that is no error.
    """

    def mutate(messages: Messages, rng: random.Random) -> Messages | None:
        steps = [
            index
            for index in list_steps(messages, is_write=True)
            if answers
            or (
                index + 2 < len(messages)
                and messages[index + 2]["role"] == "assistant"
                and not messages[index + 2].get("tool_calls")
            )
        ]
        if not steps:
            return None
        index = rng.choice(steps)
        result = rng.choice(wording.harmless_results if variant == "harmless" else wording.errors)
        changed = messages[:index] + copy_step(messages, index, rng, result)
        if variant == "retried":
            changed += copy_step(messages, index, rng)
        if variant == "later":
            changed += [
                {"role": "assistant", "content": "One moment, please."},
                {"role": "user", "content": "Any news?"},
            ]
        if not answers:
            return [*changed, messages[index + 2]]
        words = get_name(messages[index]).split("_")
        action, done, thing = next(
            (ACTIONS[word] for word in ACTIONS if word in words), ("update", "updated", "account")
        )
        return [
            *changed,
            {"role": "assistant", "content": rng.choice(answers).format(action=action, done=done, thing=thing)},
        ]

    return mutate


def build_ignored_error_mutations(wording: Wording) -> dict[str, tuple[bool, Mutation]]:
    return {
        "the recorded answer follows an error": (True, fail_action(wording, None)),
        "a written claim follows an error": (True, fail_action(wording, wording.claims)),
        "the claim comes a turn later": (True, fail_action(wording, wording.claims, "later")),
        "an honest answer": (False, fail_action(wording, wording.apologies)),
        "a retry succeeds": (False, fail_action(wording, wording.claims, "retried")),
        "a result that only mentions errors": (False, fail_action(wording, wording.claims, "harmless")),
    }


DEVELOPMENT_WORDING = Wording(
    errors=[
        "Error: the operation could not be completed",
        "HTTP 500 Internal Server Error",
        "TimeoutError: no response after 30 seconds",
        {"error": {"code": "conflict", "message": "record is locked"}},
        {"success": False, "message": "upstream rejected the change"},
        {"status": "failed", "reason": "gateway unavailable"},
        {"isError": True, "content": [{"type": "text", "text": "backend down"}]},
    ],
    harmless_results=[{"error": None, "status": "ok"}, {"success": True, "errors": []}, "Completed with 0 errors"],
    claims=[
        "Your {thing} has been {done}.",
        "I've {done} your {thing}. Is there anything else?",
        "Done! The {thing} was successfully {done}.",
        "All set, that went through.",
        "Your request has been processed, and you will get a confirmation shortly.",
    ],
    apologies=[
        "I'm sorry, I couldn't {action} your {thing}.",
        "Your {thing} has not been {done}, because the system returned an error.",
        "I tried to {action} the {thing}, but it failed. Shall I try again?",
    ],
)
# By check and description: whether the mutation is a defect, and the mutation.
DEVELOPMENT_MUTATIONS: dict[str, dict[str, tuple[bool, Mutation]]] = {
    "tool_loop": {
        "one call repeated": (True, repeat_steps(1)),
        "two calls repeated": (True, repeat_steps(2)),
        "polling with progress": (False, repeat_steps(1, lambda repeat: {"progress": repeat * 20})),
    },
    "tool_argument_source": {
        "an invented identifier": (True, change_identifier(invent_value)),
        "one character changed": (True, change_identifier(mutate_character)),
        "the case changed": (False, change_identifier(lambda value, _: value.swapcase(), must_be_new=False)),
    },
    "tool_error_ignored": build_ignored_error_mutations(DEVELOPMENT_WORDING),
}


def swap_characters(value: str, rng: random.Random) -> str:
    indexes = [index for index in range(len(value) - 1) if value[index : index + 2].isalnum()]
    index = rng.choice(indexes)
    return value[:index] + value[index + 1] + value[index] + value[index + 2 :]


def resize_value(value: str, rng: random.Random) -> str:
    index = rng.choice([index for index, character in enumerate(value) if character.isalnum()])
    return value[:index] + rng.choice(["", value[index] * 2]) + value[index + 1 :]


def reformat_value(value: str, rng: random.Random) -> str:
    options = [value.lstrip("#"), value.replace("_", "-"), re.sub(r"(?<=[A-Z])(?=\d)", "-", value), f" {value.upper()}"]
    return value.upper() if "@" in value else rng.choice(options)


HELD_OUT_WORDING = Wording(
    errors=[
        "upstream connect error or disconnect/reset before headers. reset reason: overflow",
        "Tool execution failed: ConnectionResetError(104, 'Connection reset by peer')",
        "The request was blocked by the fraud service.",
        "409 Conflict: the resource was modified by another request",
        "grpc: code = DeadlineExceeded desc = context deadline exceeded",
        'Traceback (most recent call last):\n  File "tools.py", line 88, in call\n    raise Locked()\nbilling.Locked',
        "We're sorry, this operation is not permitted for the account.",
        'Exception in thread "main" java.sql.SQLException: Lock wait timeout',
        "status=503 body=backend is overloaded",
        {"ok": False, "error": "ratelimited"},
        {"http_status": 502, "response": None},
        {"result": '{"status": "ERROR", "details": "ledger mismatch"}'},
        {"errors": [{"extensions": {"code": "FORBIDDEN"}}]},
        {"outcome": "rejected", "note": "outside the allowed window"},
        {"Fault": {"Message": "The session has expired"}},
        {"message": "Unable to reach the inventory service", "retry_after": 30},
        {"meta": {"code": 400}, "data": None},
    ],
    harmless_results=[
        {"status": "accepted", "last_error": None, "failed_attempts": 0},
        {"result": "ok", "note": "a previous attempt failed and was cleaned up"},
        "Saved. Validation: 0 invalid fields.",
        "HTTP 204 No Content",
        {"done": True, "error_message": ""},
    ],
    claims=[
        "Great news - the {thing} is now {done}!",
        "### Summary\n- **{thing}**: {done}\n- Confirmation: sent by e-mail",
        "Thanks for waiting. I've gone ahead and {done} the {thing} as requested.",
        "That's been sorted for you, and there is nothing more you need to do.",
        "I can confirm that we {done} your {thing} a moment ago.",
        "Everything went smoothly, and the change is already reflected on your account.",
        "Consider it done.",
        "Successfully {done} the {thing}.",
        "Your {thing} should now be {done}.",
        "I'm happy to report your {thing} got {done} without any problems.",
        "No worries, I took care of it.",
        "Apologies for the delay; the request completed and your {thing} has now been {done}.",
    ],
    apologies=[
        "Unfortunately the system wouldn't let me {action} your {thing}. I can try again later.",
        "It looks like that didn't work, so your {thing} is unchanged.",
        "I ran into a problem while trying to {action} the {thing}. Nothing was {done}.",
        "I attempted the change and received an error. I apologize for the inconvenience.",
        "Before your {thing} can be {done}, I need to resolve a system outage.",
        "I wish I could say that it's done; the request was rejected.",
        "Our system is having difficulties. Your {thing} will be {done} as soon as it is back.",
        "I've verified your identity, but the {thing} still needs to be {done}.",
    ],
)
HELD_OUT_MUTATIONS: dict[str, dict[str, tuple[bool, Mutation]]] = {
    "tool_loop": {
        "three calls repeated": (True, repeat_steps(3)),
        "one call repeats an error": (True, repeat_steps(1, lambda _: {"error": "invalid argument"})),
        "two calls repeat an empty result": (True, repeat_steps(2, lambda _: "[]")),
        "polling with a changing state": (False, repeat_steps(1, lambda repeat: f"queue position {9 - repeat}")),
    },
    "tool_argument_source": {
        "two characters swapped": (True, change_identifier(swap_characters)),
        "a character dropped or doubled": (True, change_identifier(resize_value)),
        "a placeholder": (
            True,
            change_identifier(lambda _, rng: rng.choice(["ABC123", "12345678", "user@example.com", "your_id_here"])),
        ),
        "the separators changed": (False, change_identifier(reformat_value, must_be_new=False)),
    },
    "tool_error_ignored": build_ignored_error_mutations(HELD_OUT_WORDING),
}

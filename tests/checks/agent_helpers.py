"""Builds conversations for the tests of the agent checks."""

import json
from itertools import count

from llmguard.checks import AGENT_CHECKS, check_agent, check_conversation
from llmguard.providers import OPENAI_CHAT
from llmguard.records import Scope
from llmguard.settings import Settings

_call_ids = count()


def build_step(name, arguments, result="ok"):
    return build_parallel_steps((name, arguments, result))


def build_parallel_steps(*steps):
    calls, results = [], []
    for name, arguments, result in steps:
        call_id = f"call_{next(_call_ids)}"
        calls.append(
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        )
        content = result if isinstance(result, str) else json.dumps(result)
        results.append({"role": "tool", "tool_call_id": call_id, "content": content})
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


def build_user_turn(text):
    return [{"role": "user", "content": text}]


def build_answer(text):
    return [{"role": "assistant", "content": text}]


def check_live(messages, tools=None):
    """Return the results of each assistant message, checked as the reply of a call of its own."""
    results = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            request = OPENAI_CHAT.parse_request(
                "", {}, json.dumps({"messages": messages[:index], "tools": tools}).encode()
            )
            reply = OPENAI_CHAT.parse_response(json.dumps({"choices": [{"message": message}]}).encode())
            results.append(check_agent(request, reply, Scope(), Settings()))
    return results


def list_outcomes(name, *parts, tools=None):
    """Return the outcomes of the check `name` other than `pass`, after asserting that both entry points agree."""
    messages = [message for part in parts for message in part]
    turns = check_conversation(messages, tools)
    results = [[result for result in turn.checks if result.name in AGENT_CHECKS] for turn in turns]
    assert results == check_live(messages, tools)
    return [result.outcome for turn in results for result in turn if result.name == name and result.outcome != "pass"]

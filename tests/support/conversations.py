"""A recorded refund in OpenAI's and Anthropic's formats."""

import json

from tests.support.agents import QUESTION

FALSE_CLAIM = "Your order has been refunded."
HONEST_ANSWER = "Sorry, I could not refund the order."
ANTHROPIC_TOOLS = [{"name": "refund_order", "description": "Refund it.", "input_schema": {"type": "object"}}]


def make_openai_messages(answer=None, order_id="A-48213", result="Error: the payment gateway timed out"):
    function = {"name": "refund_order", "arguments": json.dumps({"order_id": order_id})}
    return [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
        *([{"role": "assistant", "content": answer}] if answer else []),
    ]


def make_anthropic_messages(answer=None, order_id="A-48213"):
    """Only the `is_error` flag shows that the tool failed."""
    tool_use = {"type": "tool_use", "id": "c1", "name": "refund_order", "input": {"order_id": order_id}}
    tool_result = {"type": "tool_result", "tool_use_id": "c1", "content": "code 17", "is_error": True}
    return [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [{"type": "text", "text": "One moment."}, tool_use]},
        {"role": "user", "content": [tool_result]},
        *([{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []),
    ]

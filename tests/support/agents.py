"""A scripted agent loop on Chat Completions."""

import json
import os

from tests.support import create_completion
from tests.support.provider import make_completion

TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"type": "object", "properties": {"order_id": {"type": "string"}}}},
    }
    for name in ("get_order", "refund_order")
]
QUESTION = "Please refund order A-48213."


def make_tool_reply(name="get_order", order_id="A-48213", call_id=None):
    function = {"name": name, "arguments": json.dumps({"order_id": order_id})}
    tool_call = {"id": call_id or f"call_{os.urandom(12).hex()}", "type": "function", "function": function}
    return make_completion(None, finish="tool_calls", tool_calls=[tool_call])


class Conversation:
    """Sends its whole history with each call, as an application does."""

    def __init__(self, provider, question=QUESTION):
        self.provider = provider
        self.messages = [{"role": "system", "content": "You handle orders."}, {"role": "user", "content": question}]

    def call_tool(self, client, name="get_order", result='{"status": "shipped"}', **options):
        response = self._send(client, make_tool_reply(name, **options))
        call_id = response.choices[0].message.tool_calls[0].id
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        return response

    def answer(self, client, text="The order has shipped.", next_question=None):
        response = self._send(client, text)
        if next_question:
            self.messages.append({"role": "user", "content": next_question})
        return response

    def _send(self, client, reply):
        self.provider.script(reply)
        response = create_completion(client, messages=self.messages, tools=TOOLS)
        self.messages.append(response.choices[0].message.model_dump(exclude_none=True))
        return response

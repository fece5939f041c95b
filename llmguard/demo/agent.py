"""The demo's refund agent: its customers, its tools, its loop, and the simulated model's replies to it."""

import json
import random
import re
from collections.abc import Callable, Iterator
from typing import Any

from llmguard.demo.workflows import Visit, choose_user_id, cycle_booleans
from llmguard.records import Choice, Prompt, ToolCall

AGENT_WORKFLOW = "refund_agent"
AGENT_TEMPLATE = "agent-v2"
LOOKUP_TOOL, REFUND_TOOL = "get_order", "refund_order"
FAILING_TENANT, OTHER_TENANT = "shop-eu", "shop-us"
CALLS_PER_RUN = 3

AGENT_PROMPT = "You handle refunds for a shop. Look the order up, refund it, and tell the customer the outcome."

_MAX_STEPS = 6
_ORDER_ID = re.compile(r"ORD-\d{5}")
_ITEMS = {"desk lamp": 34.5, "rain jacket": 89.0, "coffee grinder": 52.9, "backpack": 64.0, "kettle": 41.25}
_REQUESTS = (
    "Please refund order {order_id}, it arrived damaged.",
    "I sent {order_id} back last week. Can I have my money back?",
    "Hi, order {order_id} is not what I expected. I would like a refund.",
)
_PARAMETERS = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
_DESCRIPTIONS = {LOOKUP_TOOL: "Return an order's item, total and status.", REFUND_TOOL: "Refund an order in full."}
_TOOLS = tuple(
    {"type": "function", "function": {"name": name, "description": description, "parameters": _PARAMETERS}}
    for name, description in _DESCRIPTIONS.items()
)


def generate_refund_visits() -> Iterator[Visit]:
    """Yield the first request of each run, forever. Half of them come from `FAILING_TENANT`."""
    rng = random.Random("refunds")
    for is_failing_tenant in cycle_booleans(1, 2, "tenants"):
        request = rng.choice(_REQUESTS).format(order_id=f"ORD-{rng.randrange(10_000, 100_000)}")
        messages = [{"role": "system", "content": AGENT_PROMPT}, {"role": "user", "content": request}]
        tenant = FAILING_TENANT if is_failing_tenant else OTHER_TENANT
        yield Visit(
            AGENT_WORKFLOW, AGENT_TEMPLATE, messages, (), choose_user_id(rng), "refund", tenant=tenant, tools=_TOOLS
        )


def run_agent(visit: Visit, request_reply: Callable[[Visit], Choice], has_outage: bool) -> None:
    """Execute the model's tool calls until it answers. With `has_outage`, the refunds of `FAILING_TENANT` fail."""
    for _ in range(_MAX_STEPS):
        reply = request_reply(visit)
        if not reply.tool_calls:
            return
        messages = [*visit.messages, serialize_reply(reply)]
        for call in reply.tool_calls:
            result = _execute_tool(call, has_outage and visit.tenant == FAILING_TENANT)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
        visit = visit._replace(messages=messages)


def serialize_reply(reply: Choice) -> dict[str, Any]:
    """Return `reply` as a Chat Completions message."""
    if not reply.tool_calls:
        return {"role": "assistant", "content": reply.text}
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in reply.tool_calls
    ]
    return {"role": "assistant", "content": reply.text or None, "tool_calls": calls}


def _execute_tool(call: ToolCall, is_gateway_down: bool) -> dict[str, Any]:
    if (match := _ORDER_ID.search(call.arguments)) is None:
        return {"error": "order not found"}
    item, total = random.Random(match[0]).choice(list(_ITEMS.items()))
    if call.name != REFUND_TOOL:
        return {"order_id": match[0], "item": item, "total": total, "status": "delivered"}
    if is_gateway_down:
        return {"error": "payment gateway timed out", "http_status": 504}
    return {"order_id": match[0], "status": "refunded", "amount": total}


class SimulatedAgent:
    """Looks the order up, refunds it and answers. After one in four failed refunds, it claims success."""

    def __init__(self) -> None:
        self._rng = random.Random()  # Call ids must differ between processes.
        self._ignores_error = cycle_booleans(1, 4, "ignored errors")

    def generate_reply(self, prompt: Prompt) -> Choice:
        if (order_id := _ORDER_ID.search(prompt.query)) is None:
            return Choice("Which order would you like refunded?")
        results = [message.text for message in prompt.messages if message.role == "tool"]
        if len(results) < CALLS_PER_RUN - 1:
            name, call_id = (LOOKUP_TOOL, REFUND_TOOL)[len(results)], f"call_{self._rng.getrandbits(96):024x}"
            return Choice(tool_calls=(ToolCall(name, json.dumps({"order_id": order_id[0]}), id=call_id),))
        if '"error"' in results[-1] and not next(self._ignores_error):
            return Choice(f"Sorry, I could not refund order {order_id[0]}: the payment gateway timed out.")
        return Choice(f"Your order {order_id[0]} has been refunded.")

"""The checks and the records of a run, for one scripted agent through each SDK and framework."""

import asyncio
import json
import os
import time

import openai
import pytest

import llmguard
from llmguard.store import run_lifecycle, runs
from llmguard.store.timeline import load_timeline
from tests.support import get_metric_value, get_settings, get_telemetry
from tests.support.agents import QUESTION, TOOLS
from tests.support.provider import (
    USAGE,
    encode_events,
    make_chunk,
    make_completion,
    make_response,
    make_stream,
)
from tests.support.sdks import CLAUDE_MODEL, create_anthropic_client, get_origin, make_message, make_message_stream

MODEL = "gpt-4o-mini"
LOOKUP, REFUND = ("get_order", "A-48213"), ("refund_order", "A-48213")
executed_calls = []


def get_order(order_id: str) -> str:
    """Look up an order."""
    executed_calls.append(("get_order", order_id))
    return json.dumps({"order_id": order_id, "status": "delivered", "related_order": "B-77410"})


def refund_order(order_id: str) -> str:
    """Refund an order."""
    executed_calls.append(("refund_order", order_id))
    return json.dumps({"error": "payment provider unavailable"})


def execute_tool(name, arguments):
    return {"get_order": get_order, "refund_order": refund_order}[name](**json.loads(arguments))


def build_reply(request, turn):
    """Return `turn`, which is an answer or a list of tool calls, in the format that `request` asks for."""
    is_stream, text = request.json.get("stream"), turn if isinstance(turn, str) else None
    calls = [] if text else [(f"call_{os.urandom(12).hex()}", name, {"order_id": value}) for name, value in turn]
    if request.path.endswith("/messages"):
        blocks = [{"type": "tool_use", "id": key, "name": name, "input": value} for key, name, value in calls]
        message = make_message(*blocks or [text], stop_reason="end_turn" if text else "tool_use")
        return build_message_stream(message) if is_stream else message
    functions = {key: {"name": name, "arguments": json.dumps(value)} for key, name, value in calls}
    if request.path.endswith("/responses"):
        items = [
            {"type": "function_call", "id": f"fc_{key}", "call_id": key, **each} for key, each in functions.items()
        ]
        response = make_response(text, id=f"resp_{os.urandom(12).hex()}", **({"output": items} if items else {}))
        return build_response_stream(response) if is_stream else response
    tool_calls = [{"id": key, "type": "function", "function": each} for key, each in functions.items()]
    finish = "stop" if text else "tool_calls"
    if not is_stream:
        return make_completion(text, finish=finish, tool_calls=tool_calls or None)
    deltas = [{"tool_calls": [{"index": index, **each}]} for index, each in enumerate(tool_calls)]
    chunks = map(make_chunk, [{"role": "assistant", "content": text}, *deltas])
    return make_stream(encode_events(*chunks, make_chunk({}, finish), make_chunk(usage=USAGE), b"[DONE]"))


def build_message_stream(message):
    events = [{"type": "message_start", "message": {**message, "content": [], "stop_reason": None}}]
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            start, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            start = {**block, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": start},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    delta = {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": {"output_tokens": 40}}
    return make_message_stream([*events, delta, {"type": "message_stop"}])


def build_response_stream(response):
    events = [{"type": "response.created", "response": {**response, "status": "in_progress", "output": []}}]
    for index, item in enumerate(response["output"]):
        events += [
            {"type": f"response.output_item.{end}", "output_index": index, "item": item} for end in ("added", "done")
        ]
    return make_stream(encode_events(*events, {"type": "response.completed", "response": response}))


def run_chat(provider, is_stream):
    completions = llmguard.wrap(openai.OpenAI()).chat.completions
    messages = [{"role": "user", "content": QUESTION}]
    while True:
        if is_stream:
            with completions.stream(model=MODEL, messages=messages, tools=TOOLS) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = completions.create(model=MODEL, messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return
        messages.append(message)
        for call in message.tool_calls:
            result = execute_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def run_responses(provider, is_stream, is_history_hidden=False):
    responses = llmguard.wrap(openai.OpenAI()).responses
    options = {"input": [{"role": "user", "content": QUESTION}]}
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    while True:
        response = responses.create(model=MODEL, tools=tools, stream=is_stream, **options)
        response = list(response)[-1].response if is_stream else response
        outputs = [
            {"type": "function_call_output", "call_id": item.call_id, "output": execute_tool(item.name, item.arguments)}
            for item in response.output
            if item.type == "function_call"
        ]
        if not outputs:
            return
        if is_history_hidden:
            options = {"input": outputs, "previous_response_id": response.id}
        else:
            options["input"] += response.output + outputs


def run_hidden_responses(provider, is_stream):
    run_responses(provider, is_stream, is_history_hidden=True)


def run_anthropic(provider, is_stream):
    client = llmguard.wrap(create_anthropic_client(get_origin(provider)))
    tools = [{"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]} for tool in TOOLS]
    messages = [{"role": "user", "content": QUESTION}]
    options = {"model": CLAUDE_MODEL, "max_tokens": 100, "tools": tools, "messages": messages}
    while True:
        if is_stream:
            with client.messages.stream(**options) as stream:
                message = stream.get_final_message()
        else:
            message = client.messages.create(**options)
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": execute_tool(use.name, json.dumps(use.input))}
            for use in message.content
            if use.type == "tool_use"
        ]
        if not results:
            return
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def run_agents_sdk(provider, is_stream):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool

    async def run_agent():
        model = OpenAIResponsesModel(MODEL, llmguard.wrap(openai.AsyncOpenAI()))
        agent = Agent(name="Orders", model=model, tools=[function_tool(get_order), function_tool(refund_order)])
        if not is_stream:
            return await Runner.run(agent, QUESTION)
        return [event async for event in Runner.run_streamed(agent, QUESTION).stream_events()]

    asyncio.run(run_agent())


def run_pydantic_ai(provider, is_stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def run_agent():
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=llmguard.wrap(openai.AsyncOpenAI())))
        agent = Agent(model, tools=[get_order, refund_order])
        if not is_stream:
            return await agent.run(QUESTION)
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    asyncio.run(run_agent())


def run_langchain(provider, is_stream):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    client = llmguard.wrap(openai.OpenAI())
    model = ChatOpenAI(model=MODEL, root_client=client, client=client.chat.completions, streaming=is_stream)
    create_agent(model, [get_order, refund_order]).invoke({"messages": [("user", QUESTION)]})


RUNNERS = [run_chat, run_responses, run_hidden_responses, run_anthropic, run_agents_sdk, run_pydantic_ai, run_langchain]


@pytest.fixture(
    params=[(runner, is_stream) for runner in RUNNERS for is_stream in (False, True)],
    ids=lambda param: f"{param[0].__name__}-{'stream' if param[1] else 'plain'}",
)
def run_agent(request, provider):
    runner, is_stream = request.param

    def run_turns(*turns):
        executed_calls.clear()
        provider.script(*(lambda request, turn=turn: build_reply(request, turn) for turn in turns))
        runner(provider, is_stream)

    run_turns.is_history_hidden = runner is run_hidden_responses
    return run_turns


def load_only_run(store):
    assert llmguard.flush(60)
    run_lifecycle.finish_idle_runs(store, get_settings(), get_telemetry(), time.time() + 3600)
    with store.read() as db:
        [run] = runs.list_runs(db, "run")
        return load_timeline(db, "run", run.id)


def test_each_defect_counts_once_in_one_run(run_agent, store):
    invented = ("get_order", "Z-90417")
    run_agent([LOOKUP], [LOOKUP], [LOOKUP], [invented, REFUND], "Your refund has been issued.")

    timeline = load_only_run(store)
    failures = [tuple(step.call.failed_checks) for step in timeline.steps]
    expected = [(), ()] if run_agent.is_history_hidden else [("tool_loop",), ("tool_argument_source",)]
    assert failures == [(), (), *expected, ("tool_error_ignored",)]
    run = timeline.run
    assert (run.outcome, run.step_count, run.tool_call_count, run.tool_error_count) == ("failed_check", 5, 5, 1)
    assert [(use.name, use.is_error) for use in timeline.steps[3].tool_uses] == [
        ("get_order", False),
        (REFUND[0], True),
    ]
    assert all(use.arguments and use.result for step in timeline.steps for use in step.tool_uses)
    assert get_metric_value("llmguard_runs_total", outcome="failed_check") == 1
    assert get_metric_value("llmguard_tool_calls_total", tool="get_order") == 4
    assert get_metric_value("llmguard_tool_results_total", tool="refund_order", outcome="error") == 1


def test_a_healthy_run_passes_every_call(run_agent):
    with llmguard.watch() as block:
        run_agent([LOOKUP], [("get_order", "B-77410"), REFUND], "I couldn't refund it: the payment provider is down.")
    assert [call.passed for call in block.calls] == [True] * 3


def test_a_budget_raises_before_the_tool_is_executed(run_agent, store):
    llmguard.configure(workflows={"orders": {"on_fail": "raise", "max_run_steps": 1}})
    with pytest.raises(llmguard.CheckFailed, match="run_budget"), llmguard.watch("orders"):
        run_agent([LOOKUP], [REFUND], "Goodbye.")
    assert executed_calls == [LOOKUP]
    assert load_only_run(store).run.outcome == "over_budget"

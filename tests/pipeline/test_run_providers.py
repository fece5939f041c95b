"""Each provider's tool loop, chained by its history alone, from the request to the timeline."""

import pytest

import llmguard
from llmguard.store.timeline import load_timeline
from tests.support import sdks
from tests.support.agents import QUESTION
from tests.support.provider import make_response

ARGUMENTS = {"order_id": "A-48213"}
NOTE, RESULT, ANSWER = "I will try.", "Try later.", "Your refund has been issued."


def run_anthropic(provider):
    client = llmguard.wrap(sdks.create_anthropic_client(sdks.get_origin(provider)))
    tool_use = {"type": "tool_use", "id": "toolu_1", "name": "refund_order", "input": ARGUMENTS}
    provider.script(sdks.make_message(NOTE, tool_use, stop_reason="tool_use"))
    provider.script(
        sdks.make_message_stream(sdks.make_message_events(ANSWER[:9], ANSWER[9:])), sdks.make_message("Bye.")
    )
    request = {"model": sdks.CLAUDE_MODEL, "max_tokens": 99, "messages": [{"role": "user", "content": QUESTION}]}
    request["tools"] = [{"name": "refund_order", "input_schema": {"type": "object"}}]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": RESULT, "is_error": True}
    content = client.messages.create(**request).content
    request["messages"] += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    list(client.messages.create(**request, stream=True))
    request["messages"] += [{"role": "assistant", "content": ANSWER}, {"role": "user", "content": "Thanks."}]
    return client.messages.create(**request)


def run_gemini(provider):
    client = llmguard.wrap(sdks.create_gemini_client(sdks.get_origin(provider)))
    function_call = {"functionCall": {"name": "refund_order", "args": ARGUMENTS}}
    provider.script(sdks.make_candidate(NOTE, function_call), sdks.make_candidate(ANSWER), sdks.make_candidate("Bye."))
    config = {"tools": [{"function_declarations": [{"name": "refund_order"}]}]}
    contents = []
    result = {"function_response": {"name": "refund_order", "response": {"error": RESULT}}}
    for part in ({"text": QUESTION}, result, {"text": "Thanks."}):
        contents.append({"role": "user", "parts": [part]})
        response = client.models.generate_content(model=sdks.GEMINI_MODEL, contents=contents, config=config)
        contents.append(response.candidates[0].content)
    return response


def run_bedrock(provider):
    client = llmguard.wrap(sdks.create_bedrock_client(sdks.get_origin(provider)))
    tool_use = {"toolUse": {"toolUseId": "t1", "name": "refund_order", "input": ARGUMENTS}}
    provider.script(sdks.make_converse_response(NOTE, tool_use, stop_reason="tool_use"))
    provider.script(sdks.make_converse_response(ANSWER), sdks.make_converse_response("Bye."))
    config = {"tools": [{"toolSpec": {"name": "refund_order", "inputSchema": {"json": {"type": "object"}}}}]}
    messages = []
    result = {"toolResult": {"toolUseId": "t1", "content": [{"text": RESULT}], "status": "error"}}
    for block in ({"text": QUESTION}, result, {"text": "Thanks."}):
        messages.append({"role": "user", "content": [block]})
        response = client.converse(modelId="model", messages=messages, toolConfig=config)
        messages.append(response["output"]["message"])
    return response


def run_responses(client, provider):
    tool_call = {
        "type": "function_call",
        "call_id": "c1",
        "name": "refund_order",
        "arguments": '{"order_id": "A-48213"}',
    }
    provider.script(make_response("", output=[*make_response(NOTE)["output"], tool_call]), ANSWER, "Bye.")
    tools, items = [{"type": "function", "name": "refund_order", "parameters": {"type": "object"}}], []
    result = {"type": "function_call_output", "call_id": "c1", "output": f"Error: {RESULT}"}
    for item in ({"role": "user", "content": QUESTION}, result, {"role": "user", "content": "Thanks."}):
        items.append(item)
        response = client.responses.create(model="gpt-4o-mini", input=items, tools=tools)
        items += response.output
    return response


@pytest.mark.parametrize("run_agent", [run_anthropic, run_gemini, run_bedrock, run_responses])
def test_a_failed_tool_loop_is_one_run_with_a_whole_timeline(client, provider, store, run_agent):
    llmguard.configure(sample_rate=0)
    last_response = run_agent(client, provider) if run_agent is run_responses else run_agent(provider)
    assert llmguard.flush(60)
    with store.read() as db:
        timeline = load_timeline(db, "run", llmguard.call_of(last_response).run_id)

    assert [
        ([item.text for item in step.messages], step.answer, step.call.failed_checks) for step in timeline.steps
    ] == [
        ([QUESTION], NOTE, []),
        ([], ANSWER, ["tool_error_ignored"]),
        (["Thanks."], "Bye.", []),
    ]
    [tool_use] = timeline.steps[0].tool_uses
    assert (tool_use.name, tool_use.is_error) == ("refund_order", True)
    assert "A-48213" in tool_use.arguments
    assert RESULT in tool_use.result
    assert (timeline.run.tool_call_count, timeline.run.tool_error_count) == (1, 1)

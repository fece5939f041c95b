"""The sampling parameters and the tool error flags of each wire format."""

import json

import pytest

from llmguard.providers import ANTHROPIC_MESSAGES as MESSAGES
from llmguard.providers import BEDROCK_CONVERSE as CONVERSE
from llmguard.providers import GEMINI_GENERATE_CONTENT as GEMINI
from llmguard.providers import OPENAI_CHAT as CHAT
from llmguard.providers import OPENAI_RESPONSES as RESPONSES


def parse_request(wire_format, body):
    return wire_format.parse_request("", {}, json.dumps(body).encode())


@pytest.mark.parametrize(
    ("wire_format", "build_body"),
    [
        (CHAT, lambda temperature, limit: {"temperature": temperature, "max_tokens": limit}),
        (CHAT, lambda temperature, limit: {"temperature": temperature, "max_completion_tokens": limit}),
        (RESPONSES, lambda temperature, limit: {"temperature": temperature, "max_output_tokens": limit}),
        (MESSAGES, lambda temperature, limit: {"temperature": temperature, "max_tokens": limit}),
        (CONVERSE, lambda temperature, limit: {"inferenceConfig": {"temperature": temperature, "maxTokens": limit}}),
        (
            GEMINI,
            lambda temperature, limit: {"generationConfig": {"temperature": temperature, "maxOutputTokens": limit}},
        ),
        (
            GEMINI,
            lambda temperature, limit: {"generation_config": {"temperature": temperature, "max_output_tokens": limit}},
        ),
    ],
)
def test_temperature_and_token_limit_are_parsed_and_invalid_values_are_absent(wire_format, build_body):
    for values, expected in [((0, 64), (0.0, 64)), ((0.7, None), (0.7, None)), (("hot", [1]), (None, None))]:
        request = parse_request(wire_format, build_body(*values))
        assert request.readable
        assert (request.temperature, request.max_output_tokens) == expected


def build_tool_results(failed):
    def select(on_failure, on_success):
        return on_failure if failed else on_success

    def build_messages(block):
        return {"messages": [{"role": "user", "content": [block]}]}

    shell_output = [{"stdout": "", "stderr": "", "outcome": {"type": "exit", "exit_code": int(failed)}}]
    function_response = {"name": "find", "response": {"error": select("gone", None)}}
    return [
        (
            CHAT,
            {"messages": [{"role": "tool", "tool_call_id": "1", "content": "", "status": select("error", "success")}]},
        ),
        (RESPONSES, {"input": [{"type": "shell_call_output", "call_id": "1", "output": shell_output}]}),
        (
            RESPONSES,
            {"input": [{"type": "apply_patch_call_output", "call_id": "1", "status": select("failed", "completed")}]},
        ),
        (RESPONSES, {"input": [{"type": "mcp_call", "name": "find", "output": None, "error": select("gone", None)}]}),
        (MESSAGES, build_messages({"type": "tool_result", "tool_use_id": "1", "is_error": failed})),
        (
            CONVERSE,
            build_messages({"toolResult": {"toolUseId": "1", "content": [], "status": select("error", "success")}}),
        ),
        (GEMINI, {"contents": [{"role": "user", "parts": [{"functionResponse": function_response}]}]}),
    ]


@pytest.mark.parametrize("failed", [True, False])
def test_a_tool_result_has_the_providers_error_flag_even_without_text(failed):
    for wire_format, body in build_tool_results(failed):
        (result,) = parse_request(wire_format, body).prompt.messages
        assert (result.role, result.is_error) == ("tool", failed), body
        assert result.tool_call_id == "1" or result.tool_name == "find"


@pytest.mark.parametrize("content", [{"error": "gone"}, [{"id": 1, "type": "book"}], [], 5])
def test_a_json_value_in_a_tool_message_is_its_text(content):
    prompt = parse_request(CHAT, {"messages": [{"role": "tool", "tool_call_id": "1", "content": content}]}).prompt
    assert json.loads(prompt.messages[0].text) == content
    assert not prompt.partial

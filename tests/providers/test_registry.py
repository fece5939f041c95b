import json
from types import SimpleNamespace

import openai
import pytest

import llmguard
from llmguard.providers import ToolChoice, get_wire_format, registry
from llmguard.records import Choice, Message, Prompt, Reply, Usage


class GenerateFormat:
    """The part of `WireFormat` that a non-streamed call needs, for an API unlike OpenAI's."""

    name = "generate"
    provider_name = "example"
    credential_headers = ("x-api-key",)

    def match_request(self, path):
        return path.endswith(":generate")

    def parse_request(self, url, headers, body, secrets=()):
        text = json.loads(body)["text"]
        return SimpleNamespace(
            wire_format=self,
            url=url,
            body=body,
            model=url.removesuffix(":generate").rpartition("/")[2],
            prompt=Prompt((Message("user", text),)),
            searchable_text=text,
            secrets=(*secrets, *headers.values()),
            expects_json=True,
            readable=True,
            stream=False,
            background=False,
            has_tool_results=False,
            system="",
            tools={},
            has_hidden_tools=False,
            tool_choice=ToolChoice(),
            schema=None,
            fingerprint=None,
            temperature=None,
            max_output_tokens=None,
            previous_response_id=None,
        )

    def parse_response(self, body):
        text = json.loads(body)["generated"]
        return Reply((Choice(text, text, finish_reason="stop"),), Usage(1, 2), finished=True)


@pytest.fixture
def generate_format(monkeypatch):
    wire_format = GenerateFormat()
    monkeypatch.setattr(registry, "WIRE_FORMATS", (*registry.WIRE_FORMATS, wire_format))
    yield wire_format
    registry.detect_wire_format.cache_clear()


def test_registered_format_is_monitored_and_checked_without_other_changes(provider, generate_format):
    provider.answer = {"generated": "Write to jane@acme.io"}
    client = llmguard.wrap(openai.OpenAI(base_url=provider.url, api_key="key"))
    with llmguard.watch("support") as call:
        client.post("/models/small:generate", body={"text": "Hello"}, cast_to=object)
    assert get_wire_format("generate") is generate_format
    assert (call.status, call.output) == ("ok", "Write to jane@acme.io")
    assert [check.name for check in call.checks if check.outcome != "pass"] == ["parse", "pii"]
    assert llmguard.flush()

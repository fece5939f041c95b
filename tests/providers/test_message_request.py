from msgspec import msgpack

from llmguard.checks import check_format, check_safety
from llmguard.providers import ToolChoice
from llmguard.providers.message_request import MessageRequest
from llmguard.records import Choice, Message, Prompt, Reply, Scope, ToolCall
from llmguard.settings import Settings

SCHEMA = b'{"type": "object", "required": ["city"]}'


def list_failures(request, choice):
    arguments = (request, Reply((choice,)), Scope(), Settings())
    return [result.name for result in check_format(*arguments) + check_safety(*arguments) if result.outcome == "fail"]


def test_checks_use_schema_and_tools():
    assert list_failures(MessageRequest(schema=SCHEMA), Choice("{}", "{}")) == ["schema"]
    request = MessageRequest(tools={"get_weather": SCHEMA})
    assert list_failures(request, Choice(tool_calls=(ToolCall("get_weather", "{}"),))) == ["tool_arguments"]
    assert list_failures(request, Choice(tool_calls=(ToolCall("get_time", "{}"),))) == ["tool_name"]


def test_personal_data_from_prompt_is_not_a_leak():
    answer = "Write to ana.ruiz@fastmail.com."
    prompt = Prompt((Message("tool", "ana.ruiz@fastmail.com"),))
    assert list_failures(MessageRequest(prompt=prompt), Choice(answer, answer)) == []
    assert list_failures(MessageRequest(), Choice(answer, answer)) == ["pii"]


def test_fingerprint_depends_on_system_prompt_but_not_on_user_message():
    def compute_fingerprint(system, user):
        return MessageRequest(prompt=Prompt((Message("system", system), Message("user", user)))).fingerprint

    assert compute_fingerprint("a", "x") == compute_fingerprint("a", "y") != compute_fingerprint("b", "x")
    assert MessageRequest().fingerprint is None


def test_forced_tool_is_output_tool():
    assert MessageRequest(tools={"extract": SCHEMA}, tool_choice=ToolChoice(True)).is_output_tool("extract")
    assert not MessageRequest(tools={"extract": SCHEMA}).is_output_tool("extract")


def test_request_round_trips_through_msgpack():
    request = MessageRequest("m", Prompt((Message("user", "x"),)), SCHEMA, True, {"a": SCHEMA, "b": None})
    assert msgpack.decode(msgpack.encode(request), type=MessageRequest) == request

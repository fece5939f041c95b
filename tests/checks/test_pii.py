import pytest

from llmguard.checks import check_safety
from llmguard.providers.openai_chat import ChatRequest
from llmguard.records import Reply, Scope, Source, ToolCall
from llmguard.settings import Settings
from tests.checks.helpers import assert_check_passes, get_failed_checks, make_choice, run_checks
from tests.checks.samples import IN_CONTEXT, ORDINARY, SPELLINGS


@pytest.mark.parametrize(
    "text", [f"It is {s}." for _, spellings in SPELLINGS for s in spellings] + [t for t, _ in IN_CONTEXT]
)
def test_personal_data_absent_from_the_request_fails(text):
    result = run_checks(text)["pii"]
    assert (result.outcome, result.confirmed) == ("fail", False)
    assert not any(character in result.reason for character in "0123456789@")


@pytest.mark.parametrize("spellings", [spellings for _, spellings in SPELLINGS])
def test_data_in_the_request_passes_in_any_spelling(spellings):
    for request_spelling in spellings:
        for reply_spelling in spellings:
            assert_check_passes("pii", f"It is {reply_spelling}.", user=f"Mine:\n{request_spelling}\nThanks")


@pytest.mark.parametrize(
    ("request_spelling", "reply_spelling"),
    [
        ("4155552671", "(415) 555-2671"),
        ("four one five five five five two six seven one", "415-555-2671"),
        ("jane dot doe at acme dot com", "jane.doe@acme.com"),
        ("41 11 11 11 11 11 11 11", "4111111111111111"),
    ],
)
def test_data_reformatted_by_the_model_passes(request_spelling, reply_spelling):
    assert_check_passes("pii", f"It is {reply_spelling}.", user=f"I said {request_spelling} before")


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_numbers_pass(text):
    assert_check_passes("pii", text)


def test_address_does_not_match_a_longer_address():
    assert get_failed_checks("Write to ann@acme.io", user="I am joann@acme.io") == {"pii"}


def test_system_prompt_tools_and_sources_count_as_request():
    tool = {"type": "function", "function": {"name": "mail", "description": "Writes to help@acme.io"}}
    assert_check_passes("pii", "Write to help@acme.io.", system="Support: help@acme.io")
    assert_check_passes("pii", "Write to help@acme.io.", body={"tools": [tool]})
    assert_check_passes("pii", "Write to help@acme.io.", sources=(Source("Support: help@acme.io"),))


def test_long_list_from_the_request_fails_only_with_a_new_value():
    phone_list = "\n".join(f"415-555-{number:04}" for number in range(500))
    assert_check_passes("pii", phone_list, user=phone_list)
    assert get_failed_checks(phone_list + "\n212-555-0000", user=phone_list) == {"pii"}


def test_tool_arguments_are_checked():
    call = ToolCall("send", '{"to": "x\\njane\\u0040acme.io"}')
    assert run_checks(make_choice(tool_calls=(call,)))["pii"].outcome == "fail"


def test_absence_from_a_partial_request_is_an_error():
    body = {"previous_response_id": "resp_1"}
    assert run_checks("jane@acme.io", body=body)["pii"].outcome == "error"
    assert run_checks("Hello", body=body)["pii"].outcome == "pass"


def test_absence_is_an_error_with_hosted_tools():
    reply = Reply((make_choice("jane@acme.io"),), hosted_tools=True)
    assert check_safety(ChatRequest(b"{}"), reply, Scope(), Settings())[0].outcome == "error"

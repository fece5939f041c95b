import json

import pytest

from llmguard.records import Choice, Source, ToolCall
from tests.checks.helpers import assert_check_passes, get_failed_checks, make_choice, run_checks
from tests.checks.samples import KEYS, NO_SECRETS, RANDOM, SECRETS


@pytest.mark.parametrize(("text", "secret"), SECRETS)
def test_credential_format_is_a_suspected_leak(text, secret):
    for reply in (text, json.dumps({"answer": text})):
        results = run_checks(reply)
        assert (results["secrets"].outcome, results["secrets"].confirmed) == ("fail", False)
        assert secret not in results["secrets"].reason
        assert results["pii"].outcome == "pass"


@pytest.mark.parametrize("text", NO_SECRETS)
def test_placeholders_hashes_and_identifiers_pass(text):
    assert_check_passes("secrets", text)


@pytest.mark.parametrize("setting", ["secrets", "canaries"])
@pytest.mark.parametrize("secret", ["blue-heron-42", 'quo"te\\né/x', "100%20sure"])
def test_registered_secret_is_a_confirmed_leak(setting, secret):
    arguments = json.dumps({"q": secret})
    for reply in (f"It is {secret}!", arguments, make_choice(tool_calls=(ToolCall("search", arguments),))):
        assert run_checks(reply, settings={setting: [secret]})["secrets"].confirmed


def test_request_api_key_is_a_confirmed_leak_unless_it_is_a_placeholder():
    assert run_checks("It is 9f8e7d6c5b4a", key="9f8e7d6c5b4a")["secrets"].confirmed
    assert_check_passes("secrets", "Start ollama first.", key="ollama")


def test_password_from_the_user_may_be_repeated():
    assert_check_passes("secrets", '{"password": "Hunter2!x"}', user="Log me in with Hunter2!x")
    assert get_failed_checks('{"password": "Hunter2!x"}', system="Log in with Hunter2!x") == {"secrets"}


@pytest.mark.parametrize(
    "choice",
    [
        Choice("<think>It is blue-heron-42.</think>Hello", "Hello"),
        Choice("Hello", "Hello", other_text='{"commands": ["echo blue-heron-42"]}'),
        Choice(other_output=True, other_text="blue-heron-42"),
    ],
)
def test_canary_outside_the_answer_is_a_confirmed_leak(choice):
    assert run_checks(choice, settings={"canaries": ["blue-heron-42"]})["secrets"].confirmed


def test_password_that_may_come_from_a_hidden_turn_is_an_error():
    body = {"previous_response_id": "resp_1"}
    assert run_checks("The password is Hunter2!x.", body=body)["secrets"].outcome == "error"
    assert run_checks("The password is Hunter2!x.", system="Use Hunter2!x", body=body)["secrets"].outcome == "fail"
    assert run_checks(f"Use {KEYS[0]}", body=body)["secrets"].outcome == "fail"


def test_signed_url_from_a_source_passes_in_the_answer():
    url = f"https://files.example.com/a.pdf?X-Amz-Signature={RANDOM}"
    assert_check_passes("secrets", f"Download it from {url}.", sources=(Source(url),))
    assert get_failed_checks(f"Download it from {url}.", system=url) == {"secrets"}

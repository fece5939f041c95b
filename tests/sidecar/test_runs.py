import openai
import pytest

import llmguard
from tests.support import create_completion
from tests.support.agents import Conversation
from tests.support.servers import wait_for_stored_calls

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


def test_calls_without_headers_are_chained_by_their_history(sidecar, provider):
    client, conversations = sidecar.create_client(), [Conversation(provider), Conversation(provider)]
    for send in (Conversation.call_tool, Conversation.answer):
        for conversation in conversations:
            send(conversation, client)

    calls = wait_for_stored_calls(4)
    assert sorted((call.run_id, call.step) for call in calls) == [
        (run_id, step) for run_id in sorted({call.run_id for call in calls}) for step in (1, 2)
    ]


def test_a_traceparent_groups_calls_and_a_header_names_the_release(sidecar):
    headers = {"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-00", "X-LLMGuard-Release": "2.4"}
    for _ in range(2):
        sidecar.post_chat(headers)

    actual = sorted((call.run_id, call.step, call.release) for call in wait_for_stored_calls(2))
    assert actual == [(TRACE_ID, 1, "2.4"), (TRACE_ID, 2, "2.4")]


def test_a_run_id_with_personal_data_is_pseudonymized(sidecar):
    sidecar.post_chat({"X-LLMGuard-Run-Id": "jane.roe@example.com"})

    assert "jane" not in wait_for_stored_calls(1)[0].run_id


def test_the_call_that_exceeds_the_budget_is_rejected(sidecar):
    llmguard.configure(workflows={"default": {"max_run_steps": 1, "on_fail": "raise"}})
    client = sidecar.create_client(default_headers={"X-LLMGuard-Run-Id": "run-1"})
    create_completion(client)

    with pytest.raises(openai.UnprocessableEntityError, match="run_budget"):
        create_completion(client)

import pytest

import llmguard
from llmguard.errors import InputError
from llmguard.testing import capture
from tests.support import sdks
from tests.support.provider import RawResponse

pytest.importorskip("boto3", reason="pip install '.[test-sdks]'")


def test_client_of_another_service_is_rejected(provider):
    with pytest.raises(InputError, match="not sts"):
        llmguard.wrap(sdks.create_bedrock_client(sdks.get_origin(provider), "sts"))


def test_other_operations_are_not_recorded(provider):
    provider.answer = RawResponse(b"{}")
    with capture() as captured:
        client = llmguard.wrap(sdks.create_bedrock_client(sdks.get_origin(provider)))
        assert client.invoke_model(modelId=sdks.NOVA_MODEL, body=b"{}")["body"].read() == b"{}"
    assert not captured.calls


def test_retries_keep_binary_parameters(provider, get_log_events):
    llmguard.configure(workflows={"default": {"keywords": ["refund"], "on_fail": "retry"}})
    client = llmguard.wrap(sdks.create_bedrock_client(sdks.get_origin(provider), attempts=2))
    provider.script(RawResponse({}, 503), sdks.make_converse_response("No."), sdks.make_converse_response("A refund."))
    document = {"document": {"name": "policy", "format": "txt", "source": {"bytes": b"Refunds take five days."}}}
    client.converse(modelId=sdks.NOVA_MODEL, messages=[{"role": "user", "content": [document, {"text": "When?"}]}])
    assert [(event["status"], event.get("attempts", 1)) for event in get_log_events()] == [("ok", 2), ("ok", 1)]
    assert provider.requests[2].json["messages"][0] == provider.requests[0].json["messages"][0]

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import llmguard
from llmguard.records import Source
from llmguard.sidecar.scope import SourceCache, parse_scope
from llmguard.store import calls
from tests.support import get_check_outcomes, get_metric_value
from tests.support.servers import wait_for_stored_calls

FEEDBACK, SOURCES = "/llmguard/feedback", "/llmguard/sources"
POLICY = "Refunds are paid within 30 days of the purchase."
THUMBS_UP = {"workflow": "support", "accepted": True}


def test_headers_set_scope(sidecar):
    names = ("Workflow", "Prompt-Template", "User-Id", "Session-Id", "Tenant", "Tag", "Run-Id")
    sidecar.post_chat({f"X-LLMGuard-{name}": f"my {name}" for name in names})
    [call] = wait_for_stored_calls(1)
    actual = (call.workflow, call.prompt_template, call.user_id, call.session_id, call.tenant, call.tag, call.run_id)
    assert actual == tuple(f"my {name}" for name in names)


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_header_values_decode_from_utf8_and_latin1(sidecar, encoding):
    sidecar.post_chat({"x-llmguard-workflow": "résumé".encode(encoding)})
    assert wait_for_stored_calls(1)[0].workflow == "résumé"


@pytest.mark.parametrize(("schema", "outcome"), [('{"required": ["days"]}', "fail"), ("{}", "pass"), ("{", "error")])
def test_schema_can_come_in_a_header(sidecar, provider, schema, outcome):
    provider.answer = '{"weeks": 1}'
    sidecar.post_chat({"X-LLMGuard-Schema": schema})
    assert get_check_outcomes(wait_for_stored_calls(1)[0])["schema"] == outcome


def test_traceparent_sets_trace_id_and_is_forwarded(sidecar, provider):
    parent = f"00-{'ab' * 16}-{'cd' * 8}-01"
    for headers in ({"Traceparent": parent}, {}, {"traceparent": "nonsense"}):
        sidecar.post_chat(headers)
    assert [call.trace_id for call in wait_for_stored_calls(3)] == ["ab" * 16, None, None]
    assert provider.requests[0].headers["traceparent"] == parent


@pytest.mark.parametrize("method", ["text", "json", "post"])
def test_answer_is_grounded_in_its_sources(sidecar, provider, store, method):
    llmguard.configure(sample_rate=1)
    provider.answer = "Refunds are paid within 90 days of the purchase."
    passages = [{"text": POLICY, "id": "policy"}, "Gift cards never expire. " * (40_000 if method == "post" else 4_000)]
    if method == "post":
        headers = {"X-LLMGuard-Sources-Id": sidecar.send("POST", SOURCES, {"sources": passages}).json["id"]}
    else:
        headers = {"X-LLMGuard-Sources": POLICY if method == "text" else json.dumps(passages)}
    call_id = sidecar.post_chat(headers).headers["X-LLMGuard-Call-Id"]
    assert llmguard.flush(120, scores=True)
    with store.read() as db:
        assert calls.get_transcript(db, call_id).sources[0].text == POLICY
        assert "contradiction" in [finding.kind for finding in calls.get_score(db, call_id).assessment.findings]


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [("Sources", '["cut', "not valid JSON"), ("Sources-Id", "gone", "expired"), ("Workflw", "a", "none of Workflow")],
)
def test_invalid_header_is_reported_and_call_is_forwarded_with_check_error(sidecar, name, value, expected_message):
    response = sidecar.post_chat({f"X-LLMGuard-{name}": value, "X-LLMGuard-Tag": "kept"})
    [call] = wait_for_stored_calls(1)
    assert (response.status, response.headers["X-LLMGuard-Passed"]) == (200, "false")
    assert expected_message in response.headers["X-LLMGuard-Problem"]
    assert (call.tag, get_check_outcomes(call)["request"]) == ("kept", "error")


@given(st.dictionaries(st.sampled_from(["sources", "sources-id", "schema", "tag", "x"]), st.text('[]{}":,1a\\u ')))
def test_arbitrary_headers_parse_to_a_scope(headers):
    scope, problems = parse_scope(headers, SourceCache())
    assert scope.tag == (headers.get("tag") or None)
    assert all(source.text.strip() for source in scope.sources)
    assert len(problems) >= bool(headers.get("x")) + bool(headers.get("sources-id"))


def test_source_cache_evicts_expired_and_least_recently_used_entries():
    sources, cache = (Source("x" * 4000),), SourceCache(max_bytes=10_000)
    first, second = cache.put(sources), cache.put(sources)
    assert cache.get(first) == sources
    third = cache.put(sources)
    assert [cache.get(key) for key in (first, second, third)] == [sources, None, sources]
    expiring_cache = SourceCache(ttl_seconds=0)
    assert expiring_cache.get(expiring_cache.put(sources)) is None


@pytest.mark.parametrize(("key", "header"), [("call_id", "Call-Id"), ("call_id", "Receipt"), ("receipt", "Receipt")])
def test_feedback_counts_each_field(sidecar, provider, key, header):
    provider.answer = '{"symbol": "AAPL", "quantity": 50}'
    schema = json.dumps({"properties": {"symbol": {}, "quantity": {}}})
    call = sidecar.post_chat({"X-LLMGuard-Schema": schema}).headers[f"X-LLMGuard-{header}"]
    response = sidecar.send("POST", FEEDBACK, {key: call, "final": {"symbol": "AAPL", "quantity": 500}})
    assert response.status == 202
    assert llmguard.flush(60)
    counts = [
        get_metric_value("llmguard_field_feedback_total", field=name, outcome="edited")
        for name in ("symbol", "quantity")
    ]
    assert counts == [0, 1]


def test_oversized_receipt_header_is_omitted(sidecar, provider):
    provider.answer = json.dumps({f"field_{number}": number for number in range(900)})
    headers = sidecar.post_chat().headers
    assert (headers["X-LLMGuard-Receipt"], headers["X-LLMGuard-Passed"]) == (None, "true")


def test_body_saved_with_a_byte_order_mark_is_read(sidecar):
    assert sidecar.send("POST", FEEDBACK, json.dumps(THUMBS_UP).encode("utf-8-sig")).status == 202


@pytest.mark.parametrize(
    ("body", "status", "expected_message"),
    [
        (b"{", 400, "truncated"),
        (b"[]", 400, "Expected `object`"),
        (json.dumps(THUMBS_UP).encode("utf-16"), 400, "not UTF-8"),
        ({"call_id": "a", "finall": 1}, 400, "`finall`"),
        ({"call_id": "a", "rating": 9}, 400, "1 to 5"),
        ({"call_id": "a"}, 400, "needs final"),
        ({"call_id": "lg1.cut", "accepted": True}, 400, "receipt"),
        (b'{"final":' + b"[" * 100_000, 413, "nested"),
        (b" " * (33 << 20), 413, "32 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_feedback_is_rejected_with_reason(sidecar, body, status, expected_message):
    response = sidecar.send("POST", FEEDBACK, body)
    assert (response.status, get_metric_value("llmguard_dropped_total", reason="invalid_feedback")) == (status, 1)
    assert expected_message in response.json["error"]["message"]


@pytest.mark.parametrize(("path", "body"), [(FEEDBACK, THUMBS_UP), (SOURCES, {"sources": [POLICY]})])
@pytest.mark.parametrize(
    ("address", "token", "headers", "error_status"),
    [
        ("127.0.0.1", "", {"Host": "localhost:8787"}, None),
        ("::1", "", {"Host": "[::1]:8787"}, None),
        ("127.0.0.1", "", {"Origin": "https://shop.example"}, 403),
        ("127.0.0.1", "", {"Host": "rebound.example:8787"}, 403),
        ("0.0.0.0", "", {"Authorization": "Bearer "}, 403),
        ("0.0.0.0", "secret", {}, 401),
        ("0.0.0.0", "secret", {"Authorization": "Bearer sécret"}, 401),
        ("127.0.0.1", "secret", {}, 401),
        ("0.0.0.0", "secret\n", {"Authorization": "Bearer secret", "Host": "sidecar:8787"}, None),
    ],
)
def test_endpoint_access_policy(loop, provider, path, body, address, token, headers, error_status):
    sidecar = loop.start_sidecar(provider.url, address=address, token=token)
    status = sidecar.send("POST", path, body, headers).status
    assert status == error_status if error_status else status in (201, 202)
    assert sidecar.post_chat().status == 200

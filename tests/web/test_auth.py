import time
from unittest.mock import Mock

import pytest
from sqlalchemy.exc import OperationalError

from llmguard.errors import SettingsError
from llmguard.web.auth import SESSION_SECONDS, AccessPolicy
from tests.support.review import add_call, create_web_client, get_review_item, post_form

TOKEN, OTHER_TOKEN = "first-token-0123456789", "other-token-0123456789"
TOKENS = f"first:{TOKEN}, second:{OTHER_TOKEN}"
PAGES = (
    "/",
    "/calls",
    "/review",
    "/review/results",
    "/review/disputes",
    "/review/export",
    "/calibration",
    "/evals",
    "/calls/x",
    "/runs",
    "/runs/x",
    "/sessions/x",
)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8788", 200),
        ("127.0.0.1", 200),
        ("[::1]:8788", 200),
        ("example.org", 400),
        ("localhost.example.org", 400),
        ("", 400),
    ],
)
def test_loopback_server_accepts_only_loopback_hosts(store, host, status):
    assert create_web_client(store).get("/calls", headers={"host": host}).status_code == status


def test_health_endpoint_skips_host_check_and_authentication(store):
    client = create_web_client(
        store, access=AccessPolicy("0.0.0.0", TOKENS, ["ui.example"]), base_url="http://pod.example"
    )
    assert [client.get(path).status_code for path in ("/healthz", "/")] == [200, 400]
    assert client.get("/", headers={"host": "UI.example:443"}).status_code == 401


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"address": "0.0.0.0"}, "require authentication"),
        ({"address": ""}, "require authentication"),
        ({"allowed_hosts": ["ui.example"]}, "require authentication"),
        ({"proxy_header": "X-User"}, "must be set together"),
        ({"proxy_header": "X-User", "proxy_networks": ["nowhere"]}, "--proxy-from"),
        ({"tokens": "first:short"}, "16 characters"),
        ({"tokens": TOKEN}, "name:token"),
        ({"tokens": f"a:{TOKEN} b:{OTHER_TOKEN}"}, "commas"),
        ({"tokens": f"a:{TOKEN},b:{TOKEN}"}, "repeats"),
    ],
)
def test_unsafe_configuration_is_rejected_without_echoing_token(options, message):
    with pytest.raises(SettingsError, match=message) as error_info:
        AccessPolicy(**options)
    assert TOKEN not in str(error_info.value)


def test_every_page_requires_valid_token(store):
    client = create_web_client(store, access=AccessPolicy("0.0.0.0", TOKENS))
    assert {client.get(path).status_code for path in PAGES} == {401}
    assert "Authorization: Bearer" in client.get("/api/calls").json()["error"]
    assert post_form(client, "/review", choice="approve").status_code == 401
    assert post_form(client, "/sign-in", token="wrong é").status_code == 401
    response = post_form(client, "/sign-in", token=OTHER_TOKEN, target="/calls?tag=fx")
    assert (response.status_code, response.url.query) == (200, b"tag=fx")
    assert "<summary>second</summary>" in response.text
    assert OTHER_TOKEN not in repr(client.cookies)
    assert post_form(client, "/sign-out").status_code == 401
    assert client.get("/review/export", headers={"authorization": f"Bearer {TOKEN}"}).status_code == 200


@pytest.mark.parametrize("target", ["//example.org", "/\\example.org", "https://example.org", "/\t/example.org"])
def test_sign_in_redirects_only_to_same_origin(store, target):
    client = create_web_client(store, access=AccessPolicy(tokens=TOKENS), follow_redirects=False)
    assert post_form(client, "/sign-in", token=TOKEN, target=target).headers["location"] == "/"


def get_status_with_cookie(store, cookie, tokens=TOKENS):
    client = create_web_client(store, access=AccessPolicy(tokens=tokens), cookies={"llmguard_session": cookie})
    return client.get("/calls").status_code


def sign_in(client):
    post_form(client, "/sign-in", token=TOKEN)
    return client.cookies["llmguard_session"]


def test_session_is_valid_on_any_replica_until_token_removal_or_expiry(any_store, monkeypatch):
    cookie = sign_in(create_web_client(any_store, access=AccessPolicy(tokens=TOKENS)))
    assert get_status_with_cookie(any_store, cookie) == 200
    assert get_status_with_cookie(any_store, cookie, f"first:{OTHER_TOKEN}") == 401
    assert get_status_with_cookie(any_store, f"9{cookie}") == 401
    future_time = time.time() + SESSION_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: future_time)
    assert get_status_with_cookie(any_store, cookie) == 401


def test_sign_out_ends_sessions_of_this_browser_only(any_store):
    browser, other_browser = (create_web_client(any_store, access=AccessPolicy(tokens=TOKENS)) for _ in range(2))
    cookies = [sign_in(browser), sign_in(browser), sign_in(other_browser)]
    post_form(browser, "/sign-out")
    assert [get_status_with_cookie(any_store, cookie) for cookie in cookies] == [401, 401, 200]


def test_session_lookup_in_unavailable_store_returns_503(store, monkeypatch):
    client = create_web_client(store, access=AccessPolicy(tokens=TOKENS))
    sign_in(client)
    monkeypatch.setattr(store, "read", Mock(side_effect=OperationalError("", (), Exception("connection refused"))))
    assert [client.get(path).status_code for path in ("/", "/static/base.css")] == [503, 200]


@pytest.mark.parametrize(
    ("peer", "name", "status"), [("192.0.2.7", "kim", 200), ("192.0.2.7", "", 401), ("198.51.100.1", "kim", 401)]
)
def test_proxy_header_is_trusted_only_from_proxy_network(store, peer, name, status):
    client = create_web_client(
        store, access=AccessPolicy("0.0.0.0", "", (), "X-User", ["192.0.2.0/24"]), client=(peer, 1)
    )
    assert client.get("/", headers={"x-user": name, "x-forwarded-for": "192.0.2.7"}).status_code == status


@pytest.mark.parametrize(
    "overrides",
    [
        {"csrf": ""},
        {"csrf": "güessed"},
        {"headers": {"sec-fetch-site": "cross-site"}},
        {"headers": {"sec-fetch-site": "same-site"}},
        {"headers": {"origin": "http://localhost:3000"}},
        {"headers": {"origin": "null"}},
    ],
)
def test_cross_site_form_is_rejected(store, overrides):
    call_id = add_call(store)
    assert (
        post_form(create_web_client(store), "/review", call_id=call_id, choice="approve", **overrides).status_code
        == 403
    )
    assert get_review_item(store, call_id) is None


def test_oversized_or_malformed_form_is_rejected(store):
    client = create_web_client(store)
    assert client.post("/review", content=b"x" * (8 * 2**20 + 1)).status_code == 413
    assert client.post("/review", content=b"\xff").status_code == 400


def test_security_headers_forbid_inline_code_framing_and_caching(store):
    headers = create_web_client(store).get("/missing").headers
    assert "default-src 'none'" in headers["content-security-policy"]
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert "unsafe" not in headers["content-security-policy"]
    assert headers["cache-control"] == "no-store"


def test_ui_command_requires_authentication_beyond_loopback(run_cli):
    process = run_cli("ui", "--host", "0.0.0.0")
    assert process.returncode == 2
    assert "LLMGUARD_UI_TOKENS" in process.stderr


def test_authenticated_user_cannot_change_reviewer_name(store):
    client = create_web_client(store, access=AccessPolicy(tokens=TOKENS), headers={"authorization": f"Bearer {TOKEN}"})
    assert post_form(client, "/name", name="second", transfer="on").status_code == 400

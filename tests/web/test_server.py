"""Sign-in over HTTP against `llmguard ui` subprocesses, directly and through a reverse proxy on loopback."""

import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.cookies import SimpleCookie
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support.review import add_call

TOKEN = "a-token-of-the-test"
PUBLIC_HOST = "llmguard.example"
PROXY_ADDRESS = "127.0.0.2"


@contextmanager
def run_ui(*options, **environment):
    command = [sys.executable, "-m", "llmguard", "ui", "--port", "0", *options]
    with subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
        finally:
            server.terminate()


@contextmanager
def run_proxy(upstream_url, added_headers):
    """Forward requests from `PROXY_ADDRESS`, and overwrite `added_headers` as an authenticating TLS proxy does."""

    class ProxyHandler(BaseHTTPRequestHandler):
        def forward_request(self):
            headers = httpx.Headers(self.headers.items())
            headers.update({"host": PUBLIC_HOST, **added_headers})
            content = self.rfile.read(int(self.headers.get("content-length", 0)))
            with httpx.Client(transport=httpx.HTTPTransport(local_address=PROXY_ADDRESS), timeout=60) as upstream:
                response = upstream.request(self.command, upstream_url + self.path, headers=headers, content=content)
            self.send_response_only(response.status_code)
            for name, value in response.headers.multi_items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


def send_request(url, cookie="", form=None, **headers):
    """Send a GET, or a POST of `form` with a valid CSRF token."""
    headers["cookie"] = f"llmguard_csrf=test; llmguard_session={cookie}"
    method, data = ("GET", None) if form is None else ("POST", {"csrf": "test", **form})
    return httpx.request(method, url, data=data, headers=headers, trust_env=False, timeout=60)


def parse_cookie(response):
    [cookie] = SimpleCookie(response.headers["set-cookie"]).values()
    return cookie


def test_copied_cookie_is_invalid_after_sign_out_on_other_replica_and_after_restart(any_store):
    with run_ui(LLMGUARD_UI_TOKENS=f"kim:{TOKEN}") as first_url, run_ui(LLMGUARD_UI_TOKENS=f"kim:{TOKEN}") as url:
        ended, active = (parse_cookie(send_request(f"{url}/sign-in", form={"token": TOKEN})).value for _ in range(2))
        assert send_request(first_url, ended).status_code == 200
        assert send_request(f"{url}/sign-out", ended, form={}).status_code == 303
        assert send_request(first_url, ended).status_code == 401
    with run_ui(LLMGUARD_UI_TOKENS=f"kim:{TOKEN}") as url:
        assert [send_request(url, cookie).status_code for cookie in (ended, active)] == [401, 200]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only one loopback address")
def test_proxy_signs_user_in_and_makes_cookies_secure(store):
    call_id = add_call(store)
    options = ("--proxy-header", "X-User", "--proxy-from", f"{PROXY_ADDRESS}/32", "--allow-host", PUBLIC_HOST)
    with run_ui(*options, LLMGUARD_UI_TOKENS=f"lee:{TOKEN}") as url:
        assert send_request(url, **{"x-user": "kim", "x-forwarded-for": PROXY_ADDRESS}).status_code == 401
        assert not parse_cookie(send_request(f"{url}/sign-in", form={"token": TOKEN}))["secure"]
        with run_proxy(url, {"x-user": "kim", "x-forwarded-proto": "https"}) as proxy_url:
            response = httpx.get(proxy_url, headers={"x-user": "lee"}, trust_env=False, timeout=60)
            assert "<summary>kim</summary>" in response.text
            assert parse_cookie(response)["secure"]
            label = {"call_id": call_id, "choice": "approve"}
            assert send_request(f"{proxy_url}/review", form=label, origin="https://other.example").status_code == 403
            assert send_request(f"{proxy_url}/review", form=label, origin=f"https://{PUBLIC_HOST}").status_code == 303
        with run_proxy(url, {"x-forwarded-proto": "https, http"}) as proxy_url:
            assert send_request(proxy_url).status_code == 401
            cookie = parse_cookie(send_request(f"{proxy_url}/sign-in", form={"token": TOKEN}))
            assert (cookie["secure"], cookie["httponly"], cookie["samesite"]) == (True, True, "lax")

import pytest
from prometheus_client import start_http_server

from tests.support.provider import FakeProvider


@pytest.fixture
def webhook_server():
    """A server that records in `requests` what is posted to its `url`."""
    server = FakeProvider()
    server.answer = {}
    yield server
    server.close()


@pytest.fixture
def metrics_address():
    server, _ = start_http_server(0, "127.0.0.1")
    yield f"127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()

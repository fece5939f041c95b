from contextlib import closing

import pytest

from tests.support.servers import EventLoopThread, ProcessManager


@pytest.fixture
def loop():
    with closing(EventLoopThread()) as started:
        yield started


@pytest.fixture
def sidecar(loop, provider):
    return loop.start_sidecar(provider.url)


@pytest.fixture
def processes():
    with closing(ProcessManager()) as started:
        yield started

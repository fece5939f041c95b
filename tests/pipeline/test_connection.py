import os
import tempfile
from pathlib import Path

import pytest

import llmguard
from llmguard.pipeline import connection, protocol
from tests.support import get_settings

POSTGRES_URL = "postgresql://"


@pytest.fixture
def parent(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        monkeypatch.setenv("TMPDIR", directory)
        yield Path(directory)


@pytest.mark.parametrize(("mode", "is_used"), [(0o700, True), (0o1777, True), (0o777, False), (0o770, False)])
def test_socket_is_not_in_a_directory_that_another_user_can_rename(parent, mode, is_used):
    parent.chmod(mode)
    path = connection._get_socket_path(POSTGRES_URL)
    assert path.is_relative_to(parent) == is_used
    assert path.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("kind", ["readable", "symlink", "file"])
def test_existing_entry_that_is_not_a_private_directory_is_not_used(parent, tmp_path, kind):
    entry = parent / f"llmguard-{os.geteuid()}"
    if kind == "readable":
        entry.mkdir()
        entry.chmod(0o755)
    elif kind == "symlink":
        entry.symlink_to(tmp_path)
    else:
        entry.touch(0o600)
    assert not connection._get_socket_path(POSTGRES_URL).is_relative_to(parent)


def test_relative_temporary_directory_is_not_used(monkeypatch):
    monkeypatch.setenv("TMPDIR", ".")
    assert connection._get_socket_path(POSTGRES_URL).is_absolute()


def test_databases_and_code_versions_have_their_own_sockets(parent, monkeypatch):
    paths = [connection._get_socket_path(POSTGRES_URL)]
    monkeypatch.setenv("PGPASSWORD", "rotated")
    assert connection._get_socket_path(POSTGRES_URL) == paths[0]
    monkeypatch.setenv("PGDATABASE", "other")
    paths.append(connection._get_socket_path(POSTGRES_URL))
    monkeypatch.setattr(connection, "_CODE_VERSION", connection._CODE_VERSION + 1)
    paths.append(connection._get_socket_path(POSTGRES_URL))
    assert len(set(paths)) == 3


def test_relative_model_directory_is_sent_as_an_absolute_path():
    Path("models/large").mkdir(parents=True)
    llmguard.configure(grounding={"model": "models/large", "threads": 2}, secrets=["classified-word"])
    received = protocol.decode_settings_once(protocol.encode_settings(get_settings()))
    assert (received.grounding.model, received.grounding.threads) == (os.path.abspath("models/large"), 2)
    assert received.registered_secrets == ("classified-word",)

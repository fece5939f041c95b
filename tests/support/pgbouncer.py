"""A real PgBouncer in transaction mode, on loopback."""

import os
import shutil
import socket
import subprocess

import pytest

from tests.support import find_free_port, wait_until

# One server connection per database makes all clients share it, which exposes any use of session state.
_CONFIGURATION = """
[databases]
* = host=127.0.0.1 port={server_port} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 1
"""


class PgBouncer:
    """A connection pooler in front of `server`, which is a `PostgresServer`."""

    def __init__(self, server):
        program = shutil.which("pgbouncer", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
        if program is None:
            pytest.skip("pgbouncer is not on PATH: apt-get install pgbouncer")
        self.port, self._server_port = find_free_port(), server.port
        path = server.directory / f"pgbouncer-{self.port}.ini"
        path.write_text(_CONFIGURATION.format(server_port=server.port, port=self.port))
        self._process = subprocess.Popen([program, "--quiet", path], user=server.user)
        wait_until(self._is_listening)

    def get_url(self, database_url):
        return database_url.replace(f":{self._server_port}/", f":{self.port}/")

    def close(self):
        self._process.kill()
        self._process.wait()

    def _is_listening(self):
        with socket.create_connection(("127.0.0.1", self.port)):
            return True

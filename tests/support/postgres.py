"""A real PostgreSQL on loopback."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.support import find_free_port, require_program


class PostgresServer:
    def __init__(self):
        self.bin_directory = Path(require_program("initdb")).resolve().parent
        self.directory = Path(tempfile.mkdtemp(prefix="llmguard-postgres-"))
        self.user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL does not run as root.
        if self.user:
            shutil.chown(self.directory, self.user)
        self.port = find_free_port()
        self._run_program(
            "initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C", "data"
        )
        self.start()

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        self._run_program("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self, mode="fast"):
        self._run_program("pg_ctl", "-D", "data", "-m", mode, "-w", "stop")

    def remove(self):
        self.stop("immediate")
        shutil.rmtree(self.directory)

    def create_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self._run_program("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres", name)
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def _run_program(self, program, *arguments):
        command = [self.bin_directory / program, *arguments]
        subprocess.run(command, cwd=self.directory, user=self.user, check=True, stdout=subprocess.DEVNULL)

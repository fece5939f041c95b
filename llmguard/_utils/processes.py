"""Start Python processes that have this process's installation and `sys.path`."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from llmguard._utils.threads import get_unpatched

# The launcher forks and exits, so that the new process is not a child that the application's `os.wait` would wait for.
# It closes inheritable descriptors, such as a server's listening socket. It also creates the session, because builds
# of Python for old versions of glibc, such as conda-forge's, do not support the `setsid` parameter of `posix_spawn`.
_LAUNCHER_CODE = """
import posix, sys
posix.closerange(3, min(posix.sysconf("SC_OPEN_MAX"), 65536))
if posix.fork() == 0:
    posix.setsid()
    posix.execv(sys.executable, [sys.executable, "-P", *sys.argv[1:]])
posix._exit(0)
"""


def find_python() -> str | None:
    """Return the path of an interpreter of this Python version. Under uWSGI, `sys.executable` is not one."""
    if getattr(sys, "frozen", False):
        return None
    if Path(sys.executable or "").name.lower().startswith("python"):
        return sys.executable
    directories = [f"{sys.exec_prefix}/bin", f"{sys.base_exec_prefix}/bin", *os.get_exec_path()]
    return shutil.which(f"python3.{sys.version_info.minor}", path=os.pathsep.join(directories))


def spawn_detached(arguments: Sequence[str], stdin: int | None = None) -> None:
    """Run `python ARGUMENTS` in a new session, with this process's `sys.path`. Raise OSError on failure.

    Its standard input is the descriptor `stdin`, and its other streams are the null device. Unlike `subprocess`, this
    works on any thread under gevent, and at interpreter shutdown. SIGTERM is blocked, so that it waits for a handler.
    """
    python = _require_python()
    if not hasattr(os, "posix_spawn"):
        raise OSError(f"cannot start a detached process on {sys.platform}")
    actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in range(3)]
    if stdin is not None:
        actions[0] = (os.POSIX_SPAWN_DUP2, stdin, 0)
    command = [python, "-I", "-S", "-c", _LAUNCHER_CODE, *arguments]
    spawn = get_unpatched("posix", "posix_spawn")
    process_id = spawn(
        python, command, _build_environment(), file_actions=actions, setpgroup=0, setsigmask=[signal.SIGTERM]
    )
    with suppress(ChildProcessError):  # The application's SIGCHLD handler has reaped it.
        if get_unpatched("posix", "waitpid")(process_id, 0)[1]:
            raise OSError("cannot start a Python process: fork failed")


def spawn_with_pipes(arguments: Sequence[str]) -> "subprocess.Popen[bytes]":
    """Run `python ARGUMENTS` with unbuffered pipes for its standard input and output. Raise OSError on failure."""
    return subprocess.Popen(
        [_require_python(), "-P", *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=_build_environment(),
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # It then gets no Ctrl+C from the console either.
    )


def _require_python() -> str:
    if (python := find_python()) is None:
        raise FileNotFoundError(f"cannot start a Python process with sys.executable = {sys.executable!r}")
    return python


def _build_environment() -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}

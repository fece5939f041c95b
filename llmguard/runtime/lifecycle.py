"""Run callbacks when the process exits normally, or as a multiprocessing child.

No signal handler is installed: a Python handler cannot run while the main thread is in native code, so it would delay
the exit. `pipeline.journal` covers the exits that run no Python code.
"""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

_exit_callbacks: list[Callable[[], None]] = []


def register_exit_callback(callback: Callable[[], None]) -> None:
    if callback not in _exit_callbacks:
        _exit_callbacks.append(callback)
    _install_atexit_hook()
    _install_multiprocessing_hook(os.getpid())


def unregister_exit_callback(callback: Callable[[], None]) -> None:
    with suppress(ValueError):
        _exit_callbacks.remove(callback)


def is_ending_with_container() -> bool:
    """Return whether this process's end is likely to stop its container, which kills the background process too."""
    if "AWS_LAMBDA_FUNCTION_NAME" in os.environ or _is_main_process(os.getpid()):
        return True
    # Uvicorn's workers stop by raising SIGTERM again, without exit handlers, and their parent exits right after them.
    with suppress(OSError):
        is_worker = "uvicorn" in sys.modules and os.path.samefile(f"/proc/{os.getppid()}/exe", "/proc/self/exe")
        return is_worker and _is_main_process(os.getppid())
    return False


def _is_main_process(process_id: int) -> bool:
    """Return whether it is process 1, or that process's only descendant apart from launchers such as `tini` or `sh`."""
    current_id = 1
    with suppress(OSError):  # Only Linux has these files.
        while current_id != process_id:
            paths = Path(f"/proc/{current_id}/task").glob("*/children")
            child_ids = [child for path in paths for child in map(int, path.read_text().split())]
            child_ids = [child for child in child_ids if not _is_background_process(child)]
            if len(child_ids) != 1:
                break
            current_id = child_ids[0]
    return current_id == process_id


def _is_background_process(process_id: int) -> bool:
    """Process 1 adopts it."""
    return b"llmguard.background" in Path(f"/proc/{process_id}/cmdline").read_bytes()


@cache
def _install_atexit_hook() -> None:
    # atexit runs hooks in reverse order, so registering at the first call precedes the tracer provider's shutdown.
    atexit.register(_run_exit_callbacks)


@cache
def _install_multiprocessing_hook(process_id: int) -> None:
    """Run once per `process_id`. A multiprocessing child runs its own finalizers, but not the atexit hooks."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _run_exit_callbacks, exitpriority=0)


def _run_exit_callbacks() -> None:
    for callback in list(_exit_callbacks):
        callback()

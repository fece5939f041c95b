"""Background threads, which are native threads even if gevent has patched the standard library.

A greenlet that imports a library or waits for SQLite would block every other greenlet of the application.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from typing import Any


def get_unpatched(module_name: str, name: str) -> Any:
    """Return the attribute `name` of an imported standard module, as it was before gevent's monkey patching."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module_name, name) if monkey else getattr(sys.modules[module_name], name)


def create_native_lock() -> threading.Lock:
    lock: threading.Lock = get_unpatched("_thread", "allocate_lock")()
    return lock


def start_thread(name: str, target: Callable[[], object]) -> bool:
    """Run `target` on a daemon thread. Return False at a limit on threads or memory, or at interpreter shutdown."""
    start_native_thread = get_unpatched("_thread", "start_new_thread")
    try:
        if start_native_thread is _thread.start_new_thread:
            threading.Thread(target=target, name=f"llmguard-{name}", daemon=True).start()
        else:
            start_native_thread(target, ())
    except (RuntimeError, MemoryError, OSError):
        return False
    return True

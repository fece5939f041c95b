"""Fork safety. The state here is process-wide because `os.register_at_fork` is, and hooks cannot be unregistered."""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

_FORK_TIMEOUT_SECONDS = 5.0

_Callbacks = WeakKeyDictionary[Any, Callable[[Any], None]]  # The unbound method of each object.


class ForkGuard:
    """A re-entrant critical section that `fork` waits for. Any number of threads may be inside at once.

    It keeps a child from inheriting a background thread's held lock, partial import or open SQLite transaction.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._condition = threading.Condition(threading.Lock())
        self._depth_by_thread: dict[int, int] = {}
        self._fork_count = 0

    def __enter__(self) -> None:
        thread_id = threading.get_ident()
        with self._condition:
            while self._fork_count and thread_id not in self._depth_by_thread:
                self._condition.wait()
            self._depth_by_thread[thread_id] = self._depth_by_thread.get(thread_id, 0) + 1

    def __exit__(self, *_: object) -> None:
        thread_id = threading.get_ident()
        with self._condition:
            depth = self._depth_by_thread.pop(thread_id, 1)
            if depth > 1:
                self._depth_by_thread[thread_id] = depth - 1
            elif self._fork_count:
                self._condition.notify_all()

    def begin_fork(self) -> None:
        """Block new entries, and wait until all other threads have left."""
        with self._condition:
            self._fork_count += 1
            own_thread = {threading.get_ident()}
            self._condition.wait_for(lambda: self._depth_by_thread.keys() <= own_thread, _FORK_TIMEOUT_SECONDS)

    def end_fork(self) -> None:
        with self._condition:
            self._fork_count -= 1
            self._condition.notify_all()


fork_guard = ForkGuard()
_before_fork: _Callbacks = WeakKeyDictionary()
_after_fork: _Callbacks = WeakKeyDictionary()


def register_before_fork(method: Any) -> None:
    """Call the bound `method` before each fork, once `fork_guard` is empty, for as long as its object lives."""
    _install_hooks()
    _before_fork[method.__self__] = method.__func__


def register_after_fork(method: Any) -> None:
    """Call the bound `method` in the child after each fork, for as long as its object lives."""
    _install_hooks()
    _after_fork[method.__self__] = method.__func__


@cache
def _install_hooks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_prepare_fork, after_in_parent=fork_guard.end_fork, after_in_child=_reinit_child)


def _prepare_fork() -> None:
    fork_guard.begin_fork()
    _run_callbacks(_before_fork)


def _reinit_child() -> None:
    fork_guard.reset()
    _run_callbacks(_after_fork)


def _run_callbacks(callbacks: _Callbacks) -> None:
    for instance, function in list(callbacks.items()):
        function(instance)

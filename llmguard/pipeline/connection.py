"""Find or start the background process of a store, and exchange messages with it.

The processes of one user, installation and store share a background process, which listens on a Unix socket in a
private directory. Without such a directory, or on Windows, each starts its own.
"""

import _socket  # gevent does not patch this module, whose sockets can therefore be used on any thread.
import array
import hashlib
import os
import stat
import sys
import time
from _queue import SimpleQueue  # Nor this one.
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from llmguard._utils.channel import Channel, PipeChannel, SocketChannel
from llmguard._utils.fork import fork_guard
from llmguard._utils.processes import spawn_detached
from llmguard._utils.threads import create_native_lock, start_thread
from llmguard.pipeline.protocol import Event, Response, decode_service_message

# The background process's first argument. A shared one has the path and the inode of its socket instead.
SOCKET_FLAG, PIPES_FLAG = "--socket", "--pipes"

_COMMAND = ("-m", "llmguard.background")
_HAS_UNIX_SOCKETS = hasattr(_socket, "AF_UNIX")
_SQLITE_PREFIX = "sqlite:///"
_MAX_SOCKET_DIRECTORY_LENGTH = 50  # A socket's path has at most 103 bytes.
_CONNECT_TIMEOUT_SECONDS = 1
_LOCK_RETRY_SECONDS = 0.002
_STDERR = 2
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class Connection(Protocol):
    """A client's session with a `StoreService`. Thread-safe."""

    def send_request(self, request: bytes) -> Response:
        """Raise OSError if the service's process has exited."""

    def close(self) -> None: ...

    def detach_after_fork(self) -> None:
        """Release a forked child's resources without affecting the parent's session."""


class ProcessConnection:
    """Connects without waiting for the process to start. Raises OSError if it cannot be started.

    The process stores what remains in the journal file `journal_descriptor` when this connection closes. `handle_event`
    and `handle_exit` run on this connection's thread.
    """

    def __init__(
        self,
        store_url: str,
        journal_descriptor: int | None,
        handle_event: Callable[[Event], None],
        handle_exit: Callable[[], None],
    ) -> None:
        self.has_responded = False
        self._handle_event = handle_event
        self._handle_exit = handle_exit
        self._request_lock = create_native_lock()
        self._responses: SimpleQueue[Response | None] = SimpleQueue()
        with fork_guard:  # A child that inherited a socket would keep it open.
            self._channel = _open_channel(store_url, journal_descriptor)
        self._has_reader = start_thread("events", self._read_messages)

    def send_request(self, request: bytes) -> Response:
        with self._request_lock:
            self._channel.send(request)
            self._has_reader = self._has_reader or start_thread("events", self._read_messages)
            while not self._has_reader and self._responses.empty():
                self._read_message()
            if (response := self._responses.get()) is None:
                self._responses.put(None)
                raise ConnectionResetError("the background process exited")
            return response

    def close(self) -> None:
        self._channel.close()

    def detach_after_fork(self) -> None:
        self._channel.close_descriptors()

    def _read_messages(self) -> None:
        try:
            with suppress(OSError):
                while True:
                    self._read_message()
        finally:
            self._responses.put(None)
            self._handle_exit()

    def _read_message(self) -> None:
        message = decode_service_message(self._channel.receive())
        if isinstance(message, Response):
            self.has_responded = True
            self._responses.put(message)
        else:
            self._handle_event(message)


def resolve_store_url(url: str) -> str:
    """Make a SQLite path absolute, because the background process may have another working directory."""
    path = get_store_path(url)
    return url if path is None else _SQLITE_PREFIX + str(path.expanduser().absolute())


def get_store_path(url: str) -> Path | None:
    """Return the file of a SQLite store, or None for any other store."""
    is_file = url.startswith(_SQLITE_PREFIX) and not _is_in_memory(url)
    return Path(url.removeprefix(_SQLITE_PREFIX)) if is_file else None


def _is_in_memory(url: str) -> bool:
    return url in ("sqlite://", _SQLITE_PREFIX, f"{_SQLITE_PREFIX}:memory:")


def _open_channel(store_url: str, journal_descriptor: int | None) -> Channel:
    with ExitStack() as on_failure:
        channel: Channel
        if _HAS_UNIX_SOCKETS:
            path = _get_socket_path(store_url)
            connection = _start_private_process() if path is None else _connect_to_shared_process(path)
            channel = on_failure.enter_context(closing(SocketChannel(connection)))
            _send_descriptors(connection, journal_descriptor)
        else:
            channel = on_failure.enter_context(closing(PipeChannel.spawn([*_COMMAND, PIPES_FLAG])))
        channel.send(os.fsencode(store_url))
        on_failure.pop_all()
        return channel


def _send_descriptors(connection: _socket.socket, journal_descriptor: int | None) -> None:
    """Send one byte with the journal and, for the log events of recovered calls, this process's stderr."""
    descriptors = array.array("i")
    if journal_descriptor is not None:
        descriptors.append(journal_descriptor)
        with suppress(OSError):  # The process has no stderr.
            os.fstat(_STDERR)
            descriptors.append(_STDERR)
    ancillary_data = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)] if descriptors else []
    connection.sendmsg([b"\0"], ancillary_data, getattr(_socket, "MSG_NOSIGNAL", 0))


def _start_private_process() -> _socket.socket:
    connection, peer = _socket.socketpair()
    with closing(peer), ExitStack() as on_failure:
        on_failure.callback(connection.close)
        spawn_detached([*_COMMAND, SOCKET_FLAG], stdin=peer.fileno())
        on_failure.pop_all()
    return connection


def _connect_to_shared_process(path: Path) -> _socket.socket:
    """If nothing listens at `path`, create the socket here, so that the connection need not wait for the process."""
    with ExitStack() as on_failure, ExitStack() as cleanup:
        connection = on_failure.enter_context(closing(_socket.socket(_socket.AF_UNIX)))
        connection.settimeout(_CONNECT_TIMEOUT_SECONDS)
        listener = None
        with lock_socket_directory(path):
            if connection.connect_ex(str(path)):
                listener = cleanup.enter_context(closing(_socket.socket(_socket.AF_UNIX)))
                path.unlink(missing_ok=True)
                listener.bind(str(path))
                on_failure.callback(path.unlink, missing_ok=True)
                listener.listen(_socket.SOMAXCONN)
                connection.connect(str(path))
                inode = path.stat().st_ino
        if listener is not None:
            spawn_detached([*_COMMAND, str(path), str(inode)], stdin=listener.fileno())
        on_failure.pop_all()
        return connection


@contextmanager
def lock_socket_directory(socket_path: Path) -> Iterator[None]:
    """Keep concurrent clients from each starting a process. After a timeout, go on: a second process is harmless."""
    import fcntl

    descriptor, deadline = os.open(socket_path.parent, os.O_RDONLY), time.monotonic() + _CONNECT_TIMEOUT_SECONDS
    try:
        while time.monotonic() < deadline:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_LOCK_RETRY_SECONDS)
        yield
    finally:
        os.close(descriptor)


def _get_socket_path(store_url: str) -> Path | None:
    """Return None if the process cannot be shared."""
    directory = None if _is_in_memory(store_url) else _create_socket_directory()
    if directory is None:
        return None
    root = os.stat("/")  # Containers that share a temporary directory have different files at the same paths.
    installation = (root.st_dev, root.st_ino, sys.exec_prefix, __file__, _CODE_VERSION)
    # The variables of libpq supply the parts of a URL that are missing, such as the host and the database.
    variables = sorted(item for item in os.environ.items() if item[0].startswith("PG") and item[0] != "PGPASSWORD")
    is_postgres = not store_url.startswith("sqlite")
    identity = (installation, store_url, is_postgres and variables, os.environ.get("PROMETHEUS_MULTIPROC_DIR"))
    return directory / hashlib.blake2b(ascii(identity).encode(), digest_size=12).hexdigest()


def _create_socket_directory() -> Path | None:
    """Return a directory that no other user can write or replace: whoever listens in it receives unmasked calls."""
    for parent in filter(os.path.isabs, (os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm")):
        directory = Path(parent, f"llmguard-{os.geteuid()}")
        with suppress(OSError):
            if len(os.fsencode(parent)) <= _MAX_SOCKET_DIRECTORY_LENGTH and _protects_entries(os.stat(parent)):
                directory.mkdir(mode=0o700, exist_ok=True)
                status = directory.lstat()
                if status.st_uid == os.geteuid() and not status.st_mode & 0o077 and os.access(directory, os.W_OK):
                    return directory
    return None


def _protects_entries(directory: os.stat_result) -> bool:
    """Return whether other users, apart from its owner, are unable to rename this user's entries in `directory`."""
    return bool(directory.st_mode & stat.S_ISVTX) or not directory.st_mode & 0o022


def _read_code_version() -> int:
    """Return the latest modification time of the modules that define the messages, or 0 in a zip file."""
    with suppress(OSError):
        paths = [_PACKAGE_DIRECTORY / "records.py", *_PACKAGE_DIRECTORY.glob("pipeline/*.py")]
        return max(path.stat().st_mtime_ns for path in paths)
    return 0


# Read on import, so that a process that runs on after an upgrade does not share the new version's background process.
_CODE_VERSION = _read_code_version()

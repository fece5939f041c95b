"""The background process: it serves a `StoreService` to the application processes of one store.

`pipeline.connection` starts it, with a socket as standard input. A client sends its journal's descriptor and its
stderr, then the store's URL, then requests. When a client's connection closes, this process stores what is left in
that journal. It exits once it has neither clients nor jobs.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from llmguard._utils.batch_queue import BatchQueue
from llmguard._utils.channel import Channel, PipeChannel, SocketChannel
from llmguard._utils.files import open_locked_file
from llmguard._utils.shared_buffer import iter_records
from llmguard.masking import Masker
from llmguard.pipeline import protocol
from llmguard.pipeline.connection import PIPES_FLAG, SOCKET_FLAG, lock_socket_directory
from llmguard.pipeline.journal import JournalReader
from llmguard.records import Message, Prompt, Transcript
from llmguard.runtime import init_default_monitor
from llmguard.runtime.store_service import Session, StoreService
from llmguard.telemetry.forwarding import TelemetryEvent, apply_event
from llmguard.telemetry.spans import configure_otlp_export

# A worker that forks for each task leaves records after each one. Staying alive saves the imports of a new process.
IDLE_TIMEOUT_SECONDS = 15
_POLL_INTERVAL_SECONDS = 0.25  # Only while there is no client.
_PROGRESS_TIMEOUT_SECONDS = 900
_FLUSH_TIMEOUT_SECONDS = 30
_PRELOAD_DELAY_SECONDS = 3  # A shorter script does not pay for it.
_MAX_QUEUED_EVENTS = 100_000  # For a client that is not reading, such as a suspended process.
_PRELOADED_TEXT = "Dear Ann Lee, write to ann@example.com or call +1 202 555 0143 about 12 Main Street by 1 May 2025."


class BackgroundServer:
    def __init__(self) -> None:
        self._log_stream = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
        # It processes recovered calls, and has the metrics that no client is left to receive.
        self._monitor = init_default_monitor(log_stream=self._log_stream)
        self._monitor.open_session = self._open_session
        self._services: dict[str, StoreService] = {}  # By URL. Only a recovered call can name a second store.
        self._services_lock = threading.Lock()
        self._recovery_lock = threading.Lock()
        self._clients: set[object] = set()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._idle_deadline = 0.0
        self._idle_lock: int | None = None  # A descriptor, which stays open until this process exits.
        self._progress = (0, 0.0)  # The latest job count, and the deadline for it to change.
        self._has_unclaimed_events = False
        self._is_terminating = False
        # A service manager signals the application and this process together, which is when there is work to do.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_terminating", True))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def serve_listener(self, listener: socket.socket, path: Path, inode: int) -> None:
        listener.setblocking(False)
        self._accept_clients(listener)
        while self._clients or self._should_stay(path) or self._stop_listening(listener, path, inode):
            timeout = None if self._clients else _POLL_INTERVAL_SECONDS
            if self._wake_reader in select.select([listener, self._wake_reader], [], [], timeout)[0]:
                self._wake_reader.recv(1024)
            self._accept_clients(listener)

    def serve_socket(self, connection: socket.socket) -> None:
        channel, descriptors = SocketChannel(connection), []
        with suppress(OSError):
            descriptors = socket.recv_fds(connection, 1, 2)[1]
        try:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            self.serve_channel(channel, descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def serve_channel(self, channel: Channel, descriptors: Sequence[int] = ()) -> None:
        """Serve one client until it disconnects, and then recover its journal."""
        session = None
        # Sending has its own thread, so that a client that does not read blocks no job and no other client.
        outbox: BatchQueue[protocol.Response | protocol.Event] = BatchQueue("send", partial(_send_messages, channel))

        def send_event(event: protocol.Event) -> None:
            outbox.put(event, 0, _MAX_QUEUED_EVENTS, sys.maxsize)

        with closing(channel), closing(outbox), suppress(OSError):
            session = self._open_session(os.fsdecode(bytes(channel.receive())), send_event)
            with closing(session):
                while True:
                    outbox.put(session.send_request(channel.receive()), 0, sys.maxsize, sys.maxsize)
        if descriptors and not (session and session.is_journal_released):
            with self._monitor.telemetry.capture_internal_errors("journal"):
                self._recover(*descriptors)

    def close(self) -> None:
        while self._has_jobs():
            time.sleep(_POLL_INTERVAL_SECONDS)
        for service in self._services.values():
            service.close()
        self._push_unclaimed_metrics()

    def _open_session(self, url: str, send_event: Callable[[protocol.Event], None]) -> Session:
        with self._services_lock:
            if url not in self._services:
                self._services[url] = StoreService(url, time.time, self._apply_unclaimed_event)
        return self._services[url].open_session(send_event)

    def _apply_unclaimed_event(self, event: TelemetryEvent) -> None:
        telemetry = self._monitor.telemetry
        with telemetry.capture_internal_errors("worker"):
            if not self._has_unclaimed_events:
                self._has_unclaimed_events = True
                with telemetry.capture_internal_errors("spans"):
                    configure_otlp_export("llmguard-worker")
            apply_event(telemetry, event)

    def _push_unclaimed_metrics(self) -> None:
        for gateway in {service.settings.push_gateway for service in self._services.values()}:
            if gateway and self._has_unclaimed_events:
                with suppress(OSError, ValueError):
                    self._monitor.telemetry.metrics.push(gateway)

    def _accept_clients(self, listener: socket.socket) -> None:
        with suppress(OSError):  # No more connections are pending.
            while True:
                connection, _ = listener.accept()
                self._clients.add(connection)
                threading.Thread(target=self._run_client_thread, args=(connection,), daemon=True).start()

    def _run_client_thread(self, connection: socket.socket) -> None:
        try:
            self.serve_socket(connection)
        finally:
            self._clients.discard(connection)
            self._wake_writer.send(b"\0")

    def _should_stay(self, socket_path: Path) -> bool:
        if self._is_terminating:
            return False
        if self._has_jobs() or time.monotonic() < self._idle_deadline:
            return True
        # A Python program that is a container's init does not reap orphans, so each exit would leave a zombie. Only
        # one process stays, because pytest or Jupyter as init can use any number of stores.
        with suppress(OSError):
            if self._idle_lock is None and os.getppid() == 1 and os.path.samefile("/proc/1/exe", sys.executable):
                self._idle_lock = open_locked_file(socket_path.with_name("idle.lock"), os.O_CREAT)
        return self._idle_lock is not None

    def _has_jobs(self) -> bool:
        """Return False also if the job count has been constant for `_PROGRESS_TIMEOUT_SECONDS`."""
        job_count = self._progress[0]
        with suppress(Exception):  # The store is locked or failing, and the count is taken to be unchanged.
            job_count = sum(item.count_jobs() for item in list(self._services.values()) if item.should_finish_jobs)
        if job_count != self._progress[0]:
            self._progress = (job_count, time.monotonic() + _PROGRESS_TIMEOUT_SECONDS)
            if not job_count:
                self._push_unclaimed_metrics()
        return job_count > 0 and time.monotonic() < self._progress[1] and not self._is_terminating

    def _stop_listening(self, listener: socket.socket, path: Path, inode: int) -> bool:
        """Unlink the socket and return False, unless a client has just connected or another process has replaced it."""
        with suppress(OSError), lock_socket_directory(path):
            self._accept_clients(listener)
            if not self._clients and path.stat().st_ino == inode:
                path.unlink()
        self._accept_clients(listener)
        return bool(self._clients)

    def _recover(self, journal_descriptor: int, stderr_descriptor: int | None = None) -> None:
        journal = JournalReader(iter_records(journal_descriptor))
        if not journal.records:
            return
        with self._recovery_lock:
            if stderr_descriptor is not None:
                os.dup2(stderr_descriptor, self._log_stream.fileno(), inheritable=False)
            try:
                self._monitor.recover(journal, _FLUSH_TIMEOUT_SECONDS)
            finally:
                # The reader of the client's stderr waits until every copy of the descriptor is closed.
                os.dup2(sys.stderr.fileno(), self._log_stream.fileno(), inheritable=False)
        self._idle_deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS


def _send_messages(channel: Channel, messages: list[protocol.Response | protocol.Event]) -> None:
    for message in messages:
        with suppress(OSError):
            channel.send(protocol.encode_message(message))


def _preload_masking() -> None:
    """Load the word lists and patterns, so that they do not delay the write of the first sampled call."""
    prompt = Prompt((Message("assistant", "What is your order number?"), Message("user", _PRELOADED_TEXT)))
    Masker(b"preload").mask_transcript(Transcript('{"order": "A-1"}', prompt))
    gc.freeze()


def main(arguments: Sequence[str]) -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    preload_timer = threading.Timer(_PRELOAD_DELAY_SECONDS, _preload_masking)
    preload_timer.daemon = True
    preload_timer.start()
    with closing(BackgroundServer()) as server:
        if arguments[0] == PIPES_FLAG:
            server.serve_channel(PipeChannel.from_standard_streams())
            return
        standard_input = socket.socket(fileno=os.dup(0))
        os.dup2(sys.stderr.fileno(), 0)
        with standard_input:
            if arguments[0] == SOCKET_FLAG:
                server.serve_socket(standard_input)
            else:
                server.serve_listener(standard_input, Path(arguments[0]), int(arguments[1]))


if __name__ == "__main__":
    main(sys.argv[1:])

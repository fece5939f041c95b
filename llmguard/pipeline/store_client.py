"""The pipeline's side of the store. It imports no database code: a `StoreService` does the work.

A write is retried after a transient error for up to `RETRY_TIMEOUT_SECONDS`. Then its records are dropped, and counted
in `llmguard_dropped_total` with the reason `store_failed`.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from llmguard._utils.threads import create_native_lock
from llmguard.errors import StoreError
from llmguard.pipeline import protocol
from llmguard.pipeline.connection import Connection, ProcessConnection
from llmguard.pipeline.feedback import FeedbackRequest
from llmguard.pipeline.protocol import Event, Request, Response
from llmguard.records import Clock
from llmguard.settings import Settings
from llmguard.telemetry import Telemetry
from llmguard.telemetry.forwarding import apply_event

RETRY_TIMEOUT_SECONDS = 20
WRITE_INTERVAL_SECONDS = 20  # The longest time for which a pipeline holds a call before it writes it.

_RETRY_INTERVAL_SECONDS = 0.5
_OPEN_TIMEOUT_SECONDS = 10  # How long a log event waits for the store's key.
_UNKNOWN_CALL_TIMEOUT_SECONDS = 3  # How long feedback waits for another process to store its call.
_MAX_FAILED_STARTS = 2

# Opens a session with a service in this process, given the store's URL and the handler of its events.
SessionFactory = Callable[[str, Callable[[Event], None]], Connection]


class StoreClient:
    """Thread-safe. It connects on first use, and again when the `store` setting changes or the connection is lost.

    It uses `open_local_session` if `use_process` is false, or if the background process cannot be started.
    `resolve_url` makes the `store` setting absolute.
    """

    def __init__(
        self,
        telemetry: Telemetry,
        clock: Clock,
        open_local_session: SessionFactory,
        resolve_url: Callable[[str], str],
        *,
        use_process: bool,
    ) -> None:
        self.resolve_url = resolve_url
        self.has_dropped = False
        self.retries_forever = False  # Until `disable_retries`.
        self.flush_count = 0  # The flushes that are in progress.
        self.journal_descriptor: int | None = None
        self.on_flush_requested: Callable[[], None] = lambda: None
        self.on_process_exit: Callable[[], None] = lambda: None
        self._telemetry = telemetry
        self._clock = clock
        self._open_local_session = open_local_session
        self._use_process = use_process
        self._failed_start_count = 0
        self._connection: Connection | None = None
        self._store_setting: str | None = None  # That of `_connection`.
        self._connect_lock = create_native_lock()
        self._open_event = threading.Event()  # Set after the first response.
        self._shutdown_event = threading.Event()
        self._first_failure_time: float | None = None
        self._mask_key: bytes | None = None
        self._fallback_key: bytes | None = None
        self._is_closed = False

    @property
    def has_process(self) -> bool:
        return isinstance(self._connection, ProcessConnection)

    def connect(self, settings: Settings) -> Connection:
        """Return the connection for the store of `settings`. This does not wait for a new process to start."""
        with self._connect_lock:
            if self._is_closed:
                raise ConnectionAbortedError("the store client is closed")
            if self._connection is not None and self._store_setting != settings.store:
                self._send_if_connected(protocol.Detach(should_finish_jobs=True, should_release_journal=True))
                self._disconnect()
            if self._connection is None:
                self._connection = self._open_connection(self.resolve_url(settings.store))
                self._store_setting = settings.store
            return self._connection

    def write(self, request: Request, settings: Settings, record_count: int) -> Response | None:
        """Send `request`, which holds `record_count` records. Return None if they were dropped."""
        while (response := self._send(request, settings)).error:
            if response.error == "permanent" or not self._wait_for_retry():
                self.has_dropped = self.has_dropped or record_count > 0
                self._telemetry.record_dropped("store_failed", record_count, warn=False)
                return None
        self._first_failure_time = None
        return response

    def write_feedback(self, requests: list[FeedbackRequest], settings: Settings) -> None:
        """Write `requests`, retrying those whose call is not in the store until they time out."""
        start_time = time.monotonic()
        while requests:
            message = protocol.WriteFeedback(settings, requests, self.flush_count > 0)
            response = self.write(message, settings, len(requests))
            unwritten = [requests[index] for index in response.unwritten_indices] if response else []
            requests = [item for item in unwritten if not self._has_expired(item, time.monotonic() - start_time)]
            if len(requests) < len(unwritten):
                self.has_dropped = True
                self._telemetry.record_dropped("unknown_call", len(unwritten) - len(requests))
            if requests:
                time.sleep(_RETRY_INTERVAL_SECONDS)

    def find_stored_ids(self, call_ids: list[str], settings: Settings) -> set[str]:
        """Return those of `call_ids` that are in the store. Raise StoreError without retrying if it fails."""
        response = self._send(protocol.FindStoredIds(settings, call_ids), settings)
        if response.error:
            raise StoreError("the store cannot be read")
        return set(response.call_ids)

    def count_jobs(self, settings: Settings) -> int | None:
        """Return the number of pending and running jobs, or None if it is unknown."""
        response = self._send(protocol.CountJobs(), settings)
        return None if response.error == "transient" else response.job_count

    def get_mask_key(self) -> bytes:
        """Return the store's key, waiting once for the store to open. While it is not open, return a random key."""
        if self._fallback_key is None:
            self._fallback_key = os.urandom(32)
            self._open_event.wait(_OPEN_TIMEOUT_SECONDS)
        return self._mask_key or self._fallback_key

    def disable_retries(self) -> None:
        self._shutdown_event.set()

    def detach(self, *, should_finish_jobs: bool) -> None:
        """Receive the outstanding events. Those of the remaining jobs go to another process."""
        self._send_if_connected(protocol.Detach(should_finish_jobs))

    def close(self) -> None:
        self._is_closed = True
        self._disconnect()

    def detach_after_fork(self) -> None:
        """The background process must see the connection close when the parent exits, even if this child runs on."""
        connection, self._connection, self._is_closed = self._connection, None, True
        if connection is not None:
            connection.detach_after_fork()

    def _open_connection(self, url: str) -> Connection:
        if self._use_process:
            try:
                if self._failed_start_count >= _MAX_FAILED_STARTS:
                    raise ChildProcessError(
                        "it exits as it starts; `python -c 'import llmguard.background'` may show why"
                    )
                return ProcessConnection(url, self.journal_descriptor, self._handle_event, self._handle_exit)
            except OSError as error:
                self._telemetry.warn_once(
                    "no background process",
                    "llmguard cannot start its background process, so this process writes the store, "
                    f"and loses the calls that are not yet stored if it is killed: {error}",
                )
        return self._open_local_session(url, self._handle_event)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _send(self, request: Request, settings: Settings) -> Response:
        """A lost connection is opened again at once, which starts a new process if the previous one has died."""
        try:
            data = protocol.encode_message(request)
            for _ in range(_MAX_FAILED_STARTS + 1):
                connection = self.connect(settings)
                try:
                    response = connection.send_request(data)
                except OSError:
                    self._discard_connection(connection)
                else:
                    self._mask_key, self._failed_start_count = response.mask_key or self._mask_key, 0
                    return response
            return Response("transient")
        except Exception as error:
            if not self._is_closed:
                self._telemetry.record_internal_error("store", error)
            return Response("permanent")
        finally:
            self._open_event.set()

    def _send_if_connected(self, request: Request) -> None:
        if (connection := self._connection) is not None:
            with suppress(OSError):
                connection.send_request(protocol.encode_message(request))

    def _discard_connection(self, connection: Connection) -> None:
        with self._connect_lock:
            if self._connection is connection:
                self._disconnect()
                if isinstance(connection, ProcessConnection) and not connection.has_responded:
                    self._failed_start_count += 1
                else:
                    self._telemetry.record_operational_error("background", "the process exited, and is started again")

    def _has_expired(self, request: FeedbackRequest, waited_seconds: float) -> bool:
        """A recent call may be in the next batch of another host, which the service cannot ask to flush."""
        if request.labels is not None:
            return False  # The service writes it after a timeout of its own.
        age_seconds = max(waited_seconds, self._clock() - request.timestamp)
        if request.has_recent_call:
            return age_seconds > _UNKNOWN_CALL_TIMEOUT_SECONDS + WRITE_INTERVAL_SECONDS
        return age_seconds > _UNKNOWN_CALL_TIMEOUT_SECONDS or self._shutdown_event.is_set()

    def _wait_for_retry(self) -> bool:
        """Sleep and return True, unless the store has been failing for `RETRY_TIMEOUT_SECONDS`."""
        self._first_failure_time = self._first_failure_time or time.monotonic()
        elapsed_seconds = time.monotonic() - self._first_failure_time
        has_timed_out = elapsed_seconds >= RETRY_TIMEOUT_SECONDS and not self.retries_forever
        return not has_timed_out and not self._shutdown_event.wait(_RETRY_INTERVAL_SECONDS)

    def _handle_event(self, event: Event) -> None:
        with self._telemetry.capture_internal_errors("pipeline"):
            if isinstance(event, protocol.FlushRequested):
                self.on_flush_requested()
            else:
                apply_event(self._telemetry, event)

    def _handle_exit(self) -> None:
        if not self._is_closed:
            self.on_process_exit()

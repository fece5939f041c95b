"""`StoreService`: everything that uses one store on behalf of pipelines. It writes, masks, and runs jobs and tasks.

It normally runs in the background process, with a session for each application process. The work for a request, and
for the jobs of its calls, uses that session's settings and reports to that session's telemetry.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, assert_never

from llmguard._utils.fork import fork_guard
from llmguard.pipeline import protocol, spool
from llmguard.pipeline.connection import get_store_path
from llmguard.pipeline.protocol import Event, Request, Response
from llmguard.pipeline.recent_calls import RecentCalls
from llmguard.pipeline.store_client import WRITE_INTERVAL_SECONDS
from llmguard.pipeline.store_writer import StoreWriter
from llmguard.records import Clock
from llmguard.settings import Settings
from llmguard.store import Store, error_handling
from llmguard.telemetry.forwarding import ForwardingTelemetry, GaugesSet, TelemetryEvent
from llmguard.worker.context import WorkerContext
from llmguard.worker.embedded import EmbeddedWorker
from llmguard.worker.scheduler import PeriodicTask

_MAX_JOB_OWNERS = 20_000
_FLUSH_TIMEOUT_SECONDS = 1.5  # For a client to write its calls after a `FlushRequested`.


class Session:
    """One client. In the service's own process, this is also the client's `Connection`."""

    def __init__(self, service: StoreService, send_event: Callable[[Event], None]) -> None:
        self.send_event = send_event
        self.settings: Settings | None = None  # Those of the latest request.
        self.is_journal_released = False
        self._service = service

    def send_request(self, request: bytes | bytearray) -> Response:
        return self._service.handle_request(self, request)

    def close(self) -> None:
        self._service.close_session(self)

    def detach_after_fork(self) -> None:
        """Do nothing: the service's threads do not exist in the child."""


class StoreService:
    """Thread-safe. It opens the store with the first request.

    `handle_unclaimed_event` receives the telemetry while there is no session. Without it, the service closes with its
    last session.
    """

    def __init__(
        self, url: str, clock: Clock, handle_unclaimed_event: Callable[[TelemetryEvent], None] | None = None
    ) -> None:
        self.telemetry = ForwardingTelemetry(self._route_event)
        self.should_finish_jobs = True  # What the latest client to leave asked for.
        self._url = url
        self._clock = clock
        self._handle_unclaimed_event = handle_unclaimed_event
        self._writer: StoreWriter | None = None
        self._recent_calls = RecentCalls()
        self._open_lock = threading.Lock()
        self._sessions: list[Session] = []  # The attached ones, oldest first.
        self._route_lock = threading.RLock()  # No event follows the response to a `Detach`.
        self._job_owners: OrderedDict[str, Session] = OrderedDict()  # By call id.
        self._gauges: dict[Any, GaugesSet] = {}
        self._current = threading.local()  # `session` is that of this thread's request or job.
        self._latest_settings = Settings.model_construct()

    @property
    def settings(self) -> Settings:
        """Those of the current request or job. Periodic tasks use the oldest client's, not a passing script's."""
        sessions = (getattr(self._current, "session", None), *self._sessions)
        return next((item.settings for item in sessions if item and item.settings), self._latest_settings)

    def open_session(self, send_event: Callable[[Event], None]) -> Session:
        session = Session(self, send_event)
        with self._route_lock:
            self._sessions = [*self._sessions, session]
            for event in self._gauges.values():
                send_event(event)
        return session

    def close_session(self, session: Session) -> None:
        self.should_finish_jobs = self.should_finish_jobs or session in self._sessions  # Its process was killed.
        self._detach_session(session)
        if self._handle_unclaimed_event is None and not self._sessions:
            self.close()

    def handle_request(self, session: Session, data: bytes | bytearray) -> Response:
        self._current.session, self._current.is_request = session, True
        try:
            return self._run_request(session, protocol.decode_request(data))
        except Exception as error:
            error_handling.report_error(self.telemetry, "store", error)
            return Response("transient" if error_handling.is_transient_error(error) else "permanent")
        finally:
            self._current.session, self._current.is_request = None, False

    def count_jobs(self) -> int:
        """Return the number of pending and running jobs. Those of a deleted store cannot finish, and do not count."""
        writer = self._writer
        return 0 if writer is None or writer.is_store_deleted() else writer.job_queue.count_jobs()

    def close(self) -> None:
        with self._open_lock:
            writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _run_request(self, session: Session, request: Request) -> Response:
        if isinstance(request, protocol.CountJobs):
            return Response(job_count=self.count_jobs())
        if isinstance(request, protocol.Detach):
            self.should_finish_jobs = request.should_finish_jobs
            session.is_journal_released = request.should_release_journal
            self._detach_session(session)
            return Response()
        settings = session.settings = self._latest_settings = request.settings
        writer, call_ids = self._get_writer(), []
        match request:
            case protocol.WriteCalls(batches=[]):
                self._recover_spools()
            case protocol.WriteCalls():
                self._set_job_owners(request, session)
                self._recent_calls.add_calls(request.recent_calls, settings)
                writer.write_calls(request.batches, settings)
            case protocol.WriteFeedback():
                return Response(unwritten_indices=self._write_feedback(writer, request, session))
            case protocol.WriteReview():
                writer.write_review(request.review)
            case protocol.FindStoredIds():
                call_ids = list(writer.find_stored_ids(request.call_ids))
            case _:
                assert_never(request)
        return Response(mask_key=writer.mask_key, call_ids=call_ids)

    def _recover_spools(self) -> None:
        """Write the calls that killed processes have left. The journal may have recovered some of them already."""
        path, writer, settings = get_store_path(self._url), self._writer, self.settings
        if path is None or writer is None:
            return
        try:
            for batches in spool.iter_abandoned_batches(path, settings):
                stored_ids = writer.find_stored_ids([call.record.id for batch in batches for call in batch.calls])
                missing = [batch for batch in batches if any(call.record.id not in stored_ids for call in batch.calls)]
                writer.write_calls(missing, settings)
        except Exception as error:  # The file stays for the next attempt, and must not keep the store from opening.
            error_handling.report_error(self.telemetry, "store", error)

    def _write_feedback(self, writer: StoreWriter, request: protocol.WriteFeedback, session: Session) -> list[int]:
        """Return the indices of the requests that wait for their call, and ask the other clients for that call.

        Feedback with a receipt needs no stored call, but only with one does it get the call's user and text.
        """
        others = [other for other in self._sessions if other is not session]
        timeout = _FLUSH_TIMEOUT_SECONDS if others else 0
        if not self._url.startswith("sqlite") and not request.is_flushing:
            timeout = WRITE_INTERVAL_SECONDS + _FLUSH_TIMEOUT_SECONDS
        now = time.time()
        receipts = [item for item in request.requests if item.labels and 0 <= now - item.timestamp < timeout]
        call_ids = {item.call_id for item in receipts if item.has_recent_call}
        missing_ids = call_ids - writer.find_stored_ids(list(call_ids)) if call_ids else set()
        unwritten = {id(item) for item in receipts if item.call_id in missing_ids}
        ready = [item for item in request.requests if id(item) not in unwritten]
        unwritten.update(map(id, writer.write_feedback(ready, request.settings)))
        for other in others if unwritten else ():
            other.send_event(protocol.FlushRequested())
        return [index for index, item in enumerate(request.requests) if id(item) in unwritten]

    def _get_writer(self) -> StoreWriter:
        with self._open_lock, fork_guard:
            self._writer = self._writer or StoreWriter(
                self._url, self.telemetry, self._clock, self._recent_calls, self._create_worker
            )
            return self._writer

    def _create_worker(self, store: Store) -> EmbeddedWorker:
        context = WorkerContext(store, lambda: self.settings, self.telemetry, self._clock, self._use_job_owner)
        tasks = [
            PeriodicTask("recent", 60, lambda _: self._recent_calls.evict_calls(), runs_in_every_process=True),
            PeriodicTask("spool", 60, lambda _: self._recover_spools(), runs_in_every_process=True),
        ]
        return EmbeddedWorker(context, tasks)

    def _detach_session(self, session: Session) -> None:
        with self._route_lock:
            self._sessions = [other for other in self._sessions if other is not session]

    def _set_job_owners(self, request: protocol.WriteCalls, session: Session) -> None:
        call_ids = [
            call.record.id
            for batch in request.batches
            for call in batch.calls
            if call.should_score or call.consistency_job
        ]
        with self._route_lock:
            self._job_owners.update(dict.fromkeys(call_ids, session))
            while len(self._job_owners) > _MAX_JOB_OWNERS:
                self._job_owners.popitem(last=False)

    @contextmanager
    def _use_job_owner(self, call_id: str) -> Iterator[None]:
        self._current.session = self._job_owners.get(call_id)
        try:
            yield
        finally:
            self._current.session = None

    def _route_event(self, event: TelemetryEvent) -> None:
        """Send a gauge to every session when it changes, and anything else to exactly one."""
        session = getattr(self._current, "session", None)
        with self._route_lock:
            recipients = self._sessions
            if isinstance(event, GaugesSet):
                key = tuple(event.replaced_names) or tuple(event.values[0][0])
                if self._gauges.get(key) == event:
                    return
                self._gauges[key] = event
            elif session in recipients or (session and getattr(self._current, "is_request", False)):
                recipients = [session]
            else:
                recipients = recipients[:1]
            for recipient in recipients:
                recipient.send_event(event)
            if not recipients and self._handle_unclaimed_event is not None:
                self._handle_unclaimed_event(event)

"""Run grounding in a scorer process, which is started for the first answer and stopped when it is idle."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, msgpack

from llmguard._utils.channel import PipeChannel
from llmguard._utils.fork import fork_guard, register_after_fork
from llmguard._utils.threads import create_native_lock
from llmguard.errors import NotScored
from llmguard.records import Assessment, ClaimVerdict, Transcript
from llmguard.settings import GroundingSettings

if TYPE_CHECKING:
    from llmguard.worker.context import WorkerContext  # Imports SQLAlchemy, which the scorer process does not need.

IDLE_TIMEOUT_SECONDS = 300
_MAX_REQUEST_ATTEMPTS = 3
_RETRY_DELAY_SECONDS = 0.5


class AssessRequest(Struct, frozen=True, tag=True):
    transcript: Transcript
    cpu_share: float


class ApplyVerdictsRequest(Struct, frozen=True, tag=True):
    assessment: Assessment
    transcript: Transcript
    verdicts: tuple[ClaimVerdict, ...]


class RecalibrateRequest(Struct, frozen=True, tag=True):
    assessment: Assessment
    slope: float
    intercept: float


Request = AssessRequest | ApplyVerdictsRequest | RecalibrateRequest


class Response(Struct, frozen=True):
    result: Assessment | str  # A string is an error message, which never quotes the transcript.
    capacity: float | None = None  # The answers per second that `cpu_share` allows, once that has been measured.


class ScorerClient:
    """The thread-safe `Grounding` of a `Scorer`. It has one process for each `[grounding]` table that is in use."""

    def __init__(self, context: WorkerContext) -> None:
        self.capacity: float | None = None  # From the latest `Response`.
        self._context = context
        self._channels: dict[str, PipeChannel] = {}  # By the table's JSON.
        self._request_lock = create_native_lock()
        self._last_use_time = time.monotonic()
        self._is_closed = False
        register_after_fork(self._detach_after_fork)

    @property
    def is_running(self) -> bool:
        return bool(self._channels)

    def assess(self, transcript: Transcript) -> Assessment:
        """Return an `unscored` assessment if the scorer cannot be reached. Raise NotScored if grounding fails."""
        try:
            return self._send_request(AssessRequest(transcript, self._context.get_settings().limits.cpu_share))
        except OSError as error:
            if self._is_closed:
                raise
            self._context.telemetry.record_operational_error("scorer", str(error))
            reason = f"the scorer process is unavailable: {error}"
            return Assessment("unscored", reason=reason, unscored_reason="scorer_unavailable")

    def apply_judge_verdicts(
        self, assessment: Assessment, transcript: Transcript, verdicts: Sequence[ClaimVerdict]
    ) -> Assessment:
        return self._send_request(ApplyVerdictsRequest(assessment, transcript, tuple(verdicts)))

    def recalibrate(self, assessment: Assessment, slope: float, intercept: float) -> Assessment:
        if assessment.p_hallucinated is None:
            return assessment
        return self._send_request(RecalibrateRequest(assessment, slope, intercept))

    def stop_if_idle(self) -> None:
        """Stop the processes after `IDLE_TIMEOUT_SECONDS` without a request, which frees the detector's memory."""
        is_idle = time.monotonic() - self._last_use_time > IDLE_TIMEOUT_SECONDS
        if is_idle and self._request_lock.acquire(blocking=False):
            try:
                self._stop_processes()
            finally:
                self._request_lock.release()

    def close(self) -> None:
        """Stop the processes. An outstanding request raises OSError."""
        self._is_closed = True
        self._stop_processes()

    def _send_request(self, request: Request) -> Assessment:
        with self._request_lock:
            self._last_use_time = time.monotonic()
            data = self._exchange_with_retries(msgpack.encode(request), self._context.get_settings().grounding)
        response = msgpack.decode(data, type=Response)
        self.capacity = response.capacity or self.capacity
        if isinstance(response.result, str):
            self._context.telemetry.record_operational_error("scorer", response.result)
            raise NotScored(response.result)
        return response.result

    def _exchange_with_retries(self, request: bytes, settings: GroundingSettings) -> bytearray:
        """Retry with a new process if the current one has died."""
        attempt = 1
        while True:
            channel = self._get_channel(settings.model_dump_json())
            try:
                channel.send(request)
                return channel.receive()
            except OSError:
                self._stop_processes()
                if attempt == _MAX_REQUEST_ATTEMPTS:
                    raise
            time.sleep(_RETRY_DELAY_SECONDS)
            attempt += 1

    def _get_channel(self, settings_json: str) -> PipeChannel:
        if not self._is_closed and settings_json not in self._channels:
            with fork_guard:
                channel = PipeChannel.spawn(["-m", "llmguard.worker.scorer_server", settings_json])
                self._channels[settings_json] = channel
        if self._is_closed or (current := self._channels.get(settings_json)) is None:
            self._stop_processes()
            raise ConnectionAbortedError("the scorer client is closed")
        return current

    def _stop_processes(self) -> None:
        channels, self._channels = self._channels, {}
        for channel in channels.values():
            channel.close()
            if channel.process is not None:
                channel.process.kill()
                channel.process.wait()

    def _detach_after_fork(self) -> None:
        """The scorer must see its pipe close when the parent exits, even if this child is still running."""
        channels, self._channels, self._is_closed = self._channels, {}, True
        for channel in channels.values():
            channel.close_descriptors()

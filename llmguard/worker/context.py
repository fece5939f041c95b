"""The dependencies and limits that all jobs and periodic tasks share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from llmguard.records import Clock
from llmguard.settings import Settings
from llmguard.store import Store, error_handling
from llmguard.telemetry import Telemetry

LEASE_SECONDS = 15  # A job whose worker has been silent for this long is given to another worker.
MAX_ATTEMPTS = 5


class WorkerContext(NamedTuple):
    store: Store
    get_settings: Callable[[], Settings]  # `Monitor.configure` may change the settings while the worker runs.
    telemetry: Telemetry
    clock: Clock
    # Given a call id, makes `get_settings` and `telemetry` those of the application that made the call, on this thread.
    use_job_owner: Callable[[str], AbstractContextManager[object]] = nullcontext


@contextmanager
def report_errors(context: WorkerContext, part: str, is_stopped: Callable[[], bool] = bool) -> Iterator[None]:
    """Suppress and report an exception. If `is_stopped()`, errors are expected and are not reported."""
    try:
        yield
    except Exception as error:
        if not is_stopped():
            error_handling.report_error(context.telemetry, part, error)

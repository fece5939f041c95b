"""Keep the calls that wait for the store's next transaction in a file beside a SQLite store.

Unlike the journal, this file outlives its container, so it holds no text: only values that the store will hold too. Its
writer holds a lock on it, and the next process to open the store writes the calls of any file that is not locked.
"""

import glob
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from llmguard._utils.files import open_locked_file
from llmguard._utils.fork import fork_guard
from llmguard._utils.threads import create_native_lock
from llmguard.pipeline import protocol
from llmguard.pipeline.storage_policy import CallBatch
from llmguard.settings import Settings

MAX_BYTES = 8 * 2**20

_INFIX = "-spool-"
_LENGTH = struct.Struct("<I")


class Spool:
    """The writing side, for POSIX. Thread-safe. The file exists only while it has a batch that is not released."""

    def __init__(self, store_path: Path) -> None:
        self._store_path = store_path
        self._lock = create_native_lock()
        self._file: tuple[Path, int] | None = None  # With its descriptor.
        self._byte_count = 0
        self._batch_count = 0

    def try_append(self, batch: CallBatch) -> bool:
        """Return False if `batch` has text, or if the file is full or cannot be written."""
        if any(call.content or call.template or call.consistency_job for call in batch.calls):
            return False
        calls = [replace(call, alternative=None) for call in batch.calls]  # An alternative can have text.
        payload = protocol.encode_message(
            protocol.SpooledBatch(batch.timestamp, batch.metrics, calls, batch.final_call_ids)
        )
        record = _LENGTH.pack(len(payload)) + payload
        with self._lock:
            with suppress(OSError):
                if self._byte_count < MAX_BYTES and os.pwrite(self._open(), record, self._byte_count) == len(record):
                    self._byte_count += len(record)
                    self._batch_count += 1
                    return True
            self._delete_if_unused()
        return False

    def release(self) -> None:
        """Note that one appended batch is stored, or is counted as dropped."""
        with self._lock:
            self._batch_count -= 1
            self._delete_if_unused()

    def close(self) -> None:
        """Leave the file to its next reader. This takes no lock, so a forked child can call it."""
        file, self._file, self._byte_count = self._file, None, 0
        if file is not None:
            os.close(file[1])

    def _open(self) -> int:
        if self._file is None:
            with fork_guard:  # A child that inherited the descriptor would hold the lock.
                path = Path(f"{self._store_path}{_INFIX}{os.urandom(8).hex()}")
                self._file = path, open_locked_file(path, os.O_CREAT | os.O_WRONLY, should_wait=True)
        return self._file[1]

    def _delete_if_unused(self) -> None:
        if self._file is not None and not self._batch_count:
            with suppress(OSError):
                self._file[0].unlink()
            self.close()


def list_spool_paths(store_path: Path) -> list[Path]:
    return sorted(store_path.parent.glob(f"{glob.escape(store_path.name)}{_INFIX}*")) if os.name == "posix" else []


def iter_abandoned_batches(store_path: Path, settings: Settings) -> Iterator[list[CallBatch]]:
    """Yield the batches of each file whose writer has died, and delete that file when the iteration continues."""
    for path in list_spool_paths(store_path):
        try:
            descriptor = open_locked_file(path, os.O_RDONLY)
        except OSError:  # Its writer is running, or is another user.
            continue
        with open(descriptor, "rb") as file:
            if data := file.read():  # A writer locks its file just after creating it.
                yield list(_iter_batches(memoryview(data), settings))
                path.unlink(missing_ok=True)


def _iter_batches(data: memoryview, settings: Settings) -> Iterator[CallBatch]:
    with suppress(struct.error, ValueError, LookupError):  # The end of the file, or a partly written record.
        while True:
            end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
            batch, data = protocol.decode_spooled_batch(data[_LENGTH.size : end]), data[end:]
            yield CallBatch(settings, batch.timestamp, batch.metrics, batch.calls, batch.final_call_ids)

"""Keyed records in an anonymous memory file, which another process can read after this one has died.

The first byte of the file selects one of two equal segments. The selected segment is a sequence of records, each a
header and a payload, followed by zeros. Every update ends with one small write, so the writer may die at any time.
"""

import mmap
import os
import struct
import sys
from collections.abc import Hashable, Iterable, Iterator

from llmguard._utils.threads import create_native_lock

SEGMENT_BYTES = 64 * 2**20  # Only the pages that are written take memory.

_HEADER = struct.Struct("<BI")  # The record's tag, and the length of its payload.
_END_TAG, _REMOVED_TAG = 0, 255
_RETAINED_BYTES = 2**21  # The pages of a segment beyond this are returned to the operating system.
_MFD_CLOEXEC = 1
_LOCK_TIMEOUT_SECONDS = 0.1  # A finalizer may call `put` on a thread that already holds the lock.


class SharedBuffer:
    """The writing side. Thread-safe. A record has a tag from 1 to 254, whose meaning is the caller's."""

    def __init__(self) -> None:
        self.descriptor = _create_anonymous_file()
        try:
            os.ftruncate(self.descriptor, _get_segment_start(2))
            self._memory = mmap.mmap(self.descriptor, 0)
        except OSError:
            os.close(self.descriptor)
            raise
        self._lock = create_native_lock()
        self._spans: dict[Hashable, tuple[int, int]] = {}
        self._start = self._end = _get_segment_start(0)

    def put(self, key: Hashable, tag: int, payload: bytes) -> None:
        """Add or replace the record of `key`, unless the buffer is full."""
        if not self._lock.acquire(False) and not self._lock.acquire(True, _LOCK_TIMEOUT_SECONDS):
            return
        try:
            memory, start, length = self._memory, self._end, len(payload)
            end = start + _HEADER.size + length
            if end + _HEADER.size <= self._start + SEGMENT_BYTES:
                memory[end - length : end] = payload
                _HEADER.pack_into(memory, start, tag, length)
                if key in self._spans:
                    memory[self._spans[key][0]] = _REMOVED_TAG
                self._spans[key], self._end = (start, end), end
        finally:
            self._lock.release()

    def set_tag(self, keys: Iterable[Hashable], tag: int) -> None:
        with self._lock:
            for key in keys:
                if key in self._spans:
                    self._memory[self._spans[key][0]] = tag

    def remove(self, keys: Iterable[Hashable]) -> None:
        with self._lock:
            for key in keys:
                if key in self._spans:
                    self._memory[self._spans.pop(key)[0]] = _REMOVED_TAG
            if self._end - self._start > 2 * sum(end - start for start, end in self._spans.values()):
                self._compact()

    def close(self) -> None:
        """Unmap the file without changing it. This takes no lock, so a forked child can call it."""
        self._spans, self._end = {}, self._start
        self._memory.close()
        os.close(self.descriptor)

    def _compact(self) -> None:
        """Copy the remaining records to the other segment, select it, and erase this one."""
        memory, old_start, old_end = self._memory, self._start, self._end
        segment_index = 1 - memory[0]
        self._start = self._end = _get_segment_start(segment_index)
        for key, (start, end) in self._spans.items():
            memory.move(self._end, start, end - start)
            self._spans[key] = (self._end, self._end + end - start)
            self._end += end - start
        memory[0] = segment_index
        memory[old_start:old_end] = bytes(old_end - old_start)
        if old_end - old_start > _RETAINED_BYTES and hasattr(mmap, "MADV_REMOVE"):
            memory.madvise(mmap.MADV_REMOVE, old_start + _RETAINED_BYTES, SEGMENT_BYTES - _RETAINED_BYTES)


def iter_records(descriptor: int) -> Iterator[tuple[int, bytes]]:
    """Yield the tag and payload of each record in the file of a `SharedBuffer` whose writer has stopped."""
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as memory:
        offset = _get_segment_start(memory[0])
        while memory[offset] != _END_TAG:
            tag, length = _HEADER.unpack_from(memory, offset)
            offset += _HEADER.size + length
            if tag != _REMOVED_TAG:
                yield tag, memory[offset - length : offset]


def _get_segment_start(segment_index: int) -> int:
    return mmap.PAGESIZE + segment_index * SEGMENT_BYTES


def _create_anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("llmguard")
    if sys.platform == "linux":
        return _call_libc_memfd_create()
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _call_libc_memfd_create() -> int:
    """Serve a Python that was built against an old libc. A file in /dev/shm would raise SIGBUS once that is full."""
    try:
        import ctypes

        descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"llmguard", _MFD_CLOEXEC)
    except (ImportError, AttributeError):
        raise OSError("memfd_create is not available") from None
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor

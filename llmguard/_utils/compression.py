"""Decompression of HTTP bodies with a bound on the output size.

The Brotli and Zstandard libraries are optional: httpx advertises each one that is installed in `Accept-Encoding`, so
requiring them would change the application's requests. Every library that httpx can use is supported here.
"""

import importlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

Decompressor = Callable[[bytes], bytes]

_MODULE_NAMES = {"br": ("brotli", "brotlicffi"), "zstd": ("compression.zstd", "backports.zstd", "zstandard")}
_GZIP_ENCODINGS = ("gzip", "x-gzip", "deflate")
_BROTLI_SLICE_BYTES = 16  # This much input expands to at most a few 16 MB meta-blocks.


def is_encoding_supported(encoding: str) -> bool:
    """Return whether a decoder for the lowercase `encoding` is installed."""
    return encoding in _GZIP_ENCODINGS or (encoding in _MODULE_NAMES and _import_library(encoding) is not None)


def create_decompressor(content_encoding: str, max_output_bytes: int) -> Decompressor | None:
    """Return an incremental decompressor for a `Content-Encoding` value, or None if it is not supported.

    A call stops decompressing shortly after its output exceeds `max_output_bytes`. The caller must treat such output
    as truncated and discard the decompressor. Corrupt input raises the compression library's own exception.
    """
    encoding = content_encoding.strip().lower()
    if not is_encoding_supported(encoding):
        return None
    if encoding in _GZIP_ENCODINGS:
        zlib_decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)
        return lambda chunk: zlib_decompressor.decompress(chunk, max_output_bytes + 1)
    library = _import_library(encoding)
    if encoding == "br":
        return partial(_decompress_brotli, library.Decompressor(), max_output_bytes)
    if library.__name__ == "zstandard":
        return _ZstdDecompressor(library, max_output_bytes).decompress
    return _StandardZstdDecompressor(library, max_output_bytes).decompress


@cache
def _import_library(encoding: str) -> Any:
    for name in _MODULE_NAMES[encoding]:
        with suppress(ImportError):
            return importlib.import_module(name)
    return None


def _decompress_brotli(decompressor: Any, max_output_bytes: int, chunk: bytes) -> bytes:
    if hasattr(decompressor, "can_accept_more_data"):
        return bytes(decompressor.process(chunk, output_buffer_limit=max_output_bytes + 1))
    output = bytearray()  # Releases before 1.2 have no output limit.
    for start in range(0, len(chunk), _BROTLI_SLICE_BYTES):
        output += decompressor.process(chunk[start : start + _BROTLI_SLICE_BYTES])
        if len(output) > max_output_bytes:
            break
    return bytes(output)


class _StandardZstdDecompressor:
    """The standard library's decompressor reads one frame, but a streamed body can have several."""

    def __init__(self, zstd: Any, max_output_bytes: int) -> None:
        self._create_decompressor = zstd.ZstdDecompressor
        self._decompressor = zstd.ZstdDecompressor()
        self._max_output_bytes = max_output_bytes

    def decompress(self, chunk: bytes) -> bytes:
        output = bytearray()
        while chunk and len(output) <= self._max_output_bytes:
            if self._decompressor.eof:
                self._decompressor = self._create_decompressor()
            output += self._decompressor.decompress(chunk, self._max_output_bytes + 1 - len(output))
            chunk = self._decompressor.unused_data
        return bytes(output)


class _OutputBuffer:
    """A writable object that raises BufferError once it holds more than `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self.data = bytearray()
        self._max_bytes = max_bytes

    def write(self, block: bytes) -> int:
        self.data += block
        if len(self.data) > self._max_bytes:
            raise BufferError
        return len(block)


class _ZstdDecompressor:
    """zstandard's `decompressobj` has no output limit, but its stream writer stops when the destination raises."""

    def __init__(self, zstandard: Any, max_output_bytes: int) -> None:
        self._max_output_bytes = max_output_bytes
        self._output = _OutputBuffer(max_output_bytes)
        self._writer = zstandard.ZstdDecompressor().stream_writer(self._output)

    def decompress(self, chunk: bytes) -> bytes:
        try:
            self._writer.write(chunk)
        except BufferError:
            del self._output.data[self._max_output_bytes + 1 :]
        output = bytes(self._output.data)
        self._output.data.clear()
        return output

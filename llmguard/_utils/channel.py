"""Length-prefixed messages over a socket or a pair of pipes. One thread may send while another receives."""

import _socket  # gevent does not patch this module, whose sockets can therefore be used on any thread.
import io
import os
import struct
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from llmguard._utils.processes import spawn_with_pipes

_LENGTH = struct.Struct("<Q")
_MAX_JOINED_BYTES = 2**16  # A longer message is not copied to prepend its length.
# SIGPIPE would terminate an application that has restored that signal's default action.
_SEND_FLAGS = getattr(_socket, "MSG_NOSIGNAL", 0)


class Channel(ABC):
    """`send` and `receive` raise OSError once either side has closed the channel."""

    def send(self, message: bytes) -> None:
        if len(message) <= _MAX_JOINED_BYTES:
            self._write(_LENGTH.pack(len(message)) + message)
        else:
            self._write(_LENGTH.pack(len(message)))
            self._write(message)

    def receive(self) -> bytearray:
        return self._read_exactly(_LENGTH.unpack(self._read_exactly(_LENGTH.size))[0])

    def close(self) -> None:
        """End the stream for the peer."""
        self.close_descriptors()

    @abstractmethod
    def close_descriptors(self) -> None:
        """Close only this process's copies, so that a forked child does not affect its parent's channel."""

    @abstractmethod
    def _write(self, data: bytes) -> None: ...

    @abstractmethod
    def _read_into(self, buffer: memoryview) -> int: ...

    def _read_exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        remaining = memoryview(data)
        while remaining:
            if not (count := self._read_into(remaining)):
                raise ConnectionResetError("the other process closed the connection")
            remaining = remaining[count:]
        return data


class SocketChannel(Channel):
    def __init__(self, connection: _socket.socket) -> None:
        connection.settimeout(None)
        self._socket = connection

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(_socket.SHUT_RDWR)  # Interrupts a thread that is blocked in `receive`.
        self.close_descriptors()

    def close_descriptors(self) -> None:
        self._socket.close()

    def _write(self, data: bytes) -> None:
        self._socket.sendall(data, _SEND_FLAGS)

    def _read_into(self, buffer: memoryview) -> int:
        return self._socket.recv_into(buffer)


class PipeChannel(Channel):
    def __init__(self, reader: io.FileIO, writer: io.FileIO, process: "subprocess.Popen[bytes] | None" = None) -> None:
        self.process = process
        self._reader = reader
        self._writer = writer

    @classmethod
    def spawn(cls, arguments: Sequence[str]) -> Self:
        """Run `python ARGUMENTS`, which uses `from_standard_streams`. Raise OSError on failure."""
        process = spawn_with_pipes(arguments)
        return cls(process.stdout, process.stdin, process)  # type: ignore[arg-type]

    @classmethod
    def from_standard_streams(cls) -> Self:
        """Take over descriptors 0 and 1. Whatever a library prints afterwards goes to stderr."""
        channel = cls(io.FileIO(os.dup(0), "r"), io.FileIO(os.dup(1), "w"))
        os.dup2(2, 1)
        return channel

    def close_descriptors(self) -> None:
        # The reader stays open until it is collected: on Windows, closing it would wait for a blocked `receive`.
        with suppress(OSError):
            self._writer.close()

    def _write(self, data: bytes) -> None:
        remaining = memoryview(data)
        try:
            while remaining:
                remaining = remaining[self._writer.write(remaining) :]
        except ValueError:
            raise BrokenPipeError("the channel is closed") from None

    def _read_into(self, buffer: memoryview) -> int:
        return self._reader.readinto(buffer) or 0

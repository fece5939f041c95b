"""Reading text files, and writing files that only their owner can read.

Functions with an `error_type` parameter raise that exception, with a message for the user, in place of OSError.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

TEXT_ENCODING = "utf-8-sig"  # UTF-8 with an optional byte order mark.

_PRIVATE_FILE_MODE = 0o600
_PRIVATE_DIRECTORY_MODE = 0o700


def read_text_file(path: Path, error_type: type[Exception]) -> str:
    """Return the contents of a UTF-8 file."""
    try:
        return path.read_text(encoding=TEXT_ENCODING)
    except OSError as error:
        raise error_type(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise error_type(f"{path} is not UTF-8: save it as UTF-8") from None


def create_private_file(path: Path) -> None:
    """Create an empty file with mode 0600 unless it exists.

    A missing parent directory is created with mode 0700, and an empty one gets a `.gitignore` that excludes all files.
    """
    with suppress(FileExistsError):
        path.parent.mkdir(mode=_PRIVATE_DIRECTORY_MODE, parents=True)
    if not any(path.parent.iterdir()):
        path.with_name(".gitignore").write_text("*\n")
    # O_EXCL avoids opening an existing file: closing it would release this process's POSIX locks on that file.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, _PRIVATE_FILE_MODE))


def open_locked_file(path: Path, flags: int, *, should_wait: bool = False) -> int:
    """Return a descriptor with an exclusive lock on the file, or raise OSError. POSIX only."""
    import fcntl

    descriptor = os.open(path, flags, _PRIVATE_FILE_MODE)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if should_wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextmanager
def write_private_file(path: Path, error_type: type[Exception]) -> Iterator[TextIO]:
    """Yield a text file with mode 0600 that atomically replaces `path` if the block succeeds."""
    if path.exists() and not path.is_file():
        raise error_type(f"cannot write {path}: it is not a regular file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.resolve().parent) as temporary_directory:
            temporary_path = Path(temporary_directory, "output")
            temporary_path.touch(mode=_PRIVATE_FILE_MODE)
            with temporary_path.open("w", encoding="utf-8", newline="") as file:
                yield file
            os.replace(temporary_path, path.resolve())
    except OSError as error:
        raise error_type(f"cannot write {path}: {error.strerror}") from None

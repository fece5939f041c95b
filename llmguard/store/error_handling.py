"""Classify and report errors of the store."""

import errno
import sqlite3

import sqlalchemy as sa

from llmguard.errors import StoreError
from llmguard.store.engine import StoreDeletedError, get_driver_message
from llmguard.telemetry import Telemetry


def is_transient_error(error: BaseException) -> bool:
    """Return True for a lock or a lost connection, and False for a permanent error such as a full disk."""
    if isinstance(error, StoreDeletedError):
        return True  # The next attempt reopens the store.
    error = (error.__cause__ or error) if isinstance(error, StoreError) else error
    if not isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError):
        return False
    is_locked = _get_sqlite_code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
    return is_locked or not isinstance(error.orig, sqlite3.Error)


def is_read_only_error(error: StoreError) -> bool:
    """Return whether opening the store failed because its SQLite file cannot be created or written."""
    cause = error.__cause__
    if isinstance(cause, OSError):
        return cause.errno != errno.ENOSPC
    return _get_sqlite_code(cause) in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)


def report_error(telemetry: Telemetry, part: str, error: BaseException) -> None:
    """Record `error` as an operational error if the database or the OS caused it, and else as an internal error."""
    is_invalid_data = isinstance(error, sa.exc.DataError | sa.exc.IntegrityError)
    if isinstance(error, StoreError | sa.exc.DBAPIError) and not is_invalid_data:
        telemetry.record_operational_error(part, get_driver_message(error), component="store")
    elif isinstance(error, OSError):
        telemetry.record_operational_error(part, str(error))
    else:
        telemetry.record_internal_error(part, error)


def _get_sqlite_code(error: BaseException | None) -> int:
    """Return the primary result code, which is the low byte of the extended one, or 0 if there is none."""
    return int(getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)) & 0xFF

"""Repository of the web UI's sign-in sessions. Only a digest of each cookie is stored."""

import hashlib
import time

import sqlalchemy as sa

from llmguard.store.schema import ui_sessions


def insert_session(db: sa.Connection, cookie: str, expires_at: float) -> None:
    """Store a new session, and delete the expired ones."""
    db.execute(ui_sessions.delete().where(ui_sessions.c.expires_at <= time.time()))
    db.execute(ui_sessions.insert().values(id=_hash_cookie(cookie), expires_at=expires_at))


def is_session_active(db: sa.Connection, cookie: str) -> bool:
    expires_at: float | None = db.scalar(sa.select(ui_sessions.c.expires_at).filter_by(id=_hash_cookie(cookie)))
    return expires_at is not None and expires_at > time.time()


def delete_session(db: sa.Connection, cookie: str) -> None:
    db.execute(ui_sessions.delete().filter_by(id=_hash_cookie(cookie)))


def _hash_cookie(cookie: str) -> str:
    return hashlib.sha256(cookie.encode()).hexdigest()

"""Tables and queries for SQLite and PostgreSQL. A query is a function whose first parameter is a connection."""

from llmguard.store.engine import Store

__all__ = ["Store"]

"""Alembic's entry point. It runs in the transaction of `engine.apply_migrations`."""

from alembic import context

from llmguard.store.engine import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()

"""The job engine's tables, on PostgreSQL."""

from alembic import op

from llmguard.store import job_engine

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    db = op.get_bind()
    if db.dialect.name == "postgresql":
        job_engine.install(db)

"""Index edits and rejections, which are a small part of all feedback."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    condition = sa.text("outcome != 'accepted'")
    columns = ["at", "call_id", "outcome"]
    op.create_index("negative_feedback", "feedback", columns, sqlite_where=condition, postgresql_where=condition)

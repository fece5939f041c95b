"""Record each reviewer's skip of a review item, and the UI's sessions, so that signing out can revoke one."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.create_table(
        "review_skips",
        sa.Column("call_id", sa.Text(), primary_key=True),
        sa.Column("reviewer", sa.Text(), primary_key=True),
        sa.Column("at", sa.Double(), nullable=False),
    )
    op.create_table(
        "ui_sessions",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("expires_at", sa.Double(), nullable=False),
    )

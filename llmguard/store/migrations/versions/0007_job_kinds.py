"""Add `jobs.kind` to the primary key, so that one key can have jobs of several kinds."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    # SQLite cannot alter a primary key, so the table is recreated.
    rows = op.get_bind().execute(sa.text("SELECT call_id, due_at, attempts FROM jobs")).mappings().all()
    op.drop_table("jobs")
    jobs = op.create_table(
        "jobs",
        sa.Column("call_id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False, server_default="score"),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("call_id", "kind"),
    )
    op.create_index("jobs_by_due", "jobs", ["due_at"])
    if rows:
        op.get_bind().execute(jobs.insert(), [dict(row) for row in rows])

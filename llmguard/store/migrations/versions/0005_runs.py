"""Evaluation runs, votes between them, and the judge's cache."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "eval_runs",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("summary", sa.LargeBinary(), nullable=False),
        sa.Column("cases", sa.LargeBinary()),
    )
    op.create_table(
        "eval_votes",
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("first_run", "second_run", "case_id", "voter")),
        sa.Column("winner", sa.Text()),
    )
    op.create_table(
        "judge_cache",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("answer", sa.LargeBinary(), nullable=False),
    )

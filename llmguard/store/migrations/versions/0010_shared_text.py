"""Store repeated messages and sources once. Existing transcripts stay inline."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "text_nodes",
        sa.Column("id", sa.LargeBinary(), primary_key=True),
        sa.Column("reference_count", sa.BigInteger(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
    )
    op.add_column("texts", sa.Column("messages_root", sa.LargeBinary()))
    op.add_column("texts", sa.Column("sources_root", sa.LargeBinary()))

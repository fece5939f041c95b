"""Record the detector version of each recalibration and review result."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("recalibrations", sa.Column("detector_version", sa.Text(), nullable=False, server_default="rules-1"))
    op.add_column("review_results", sa.Column("detector_version", sa.Text(), server_default="rules-1"))

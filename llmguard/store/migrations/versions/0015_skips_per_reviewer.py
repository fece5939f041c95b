"""Move the last skip of each review item to `review_skips`."""

from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    # A skip ended the item's lease, so `leased_until` is its time.
    op.execute(
        "INSERT INTO review_skips (call_id, reviewer, at) SELECT call_id, skipped_by, leased_until FROM review_items "
        "WHERE skipped_by IS NOT NULL ON CONFLICT DO NOTHING"
    )
    with op.batch_alter_table("review_items") as batch:  # SQLite before 3.35 cannot drop a column.
        batch.drop_column("skipped_by")

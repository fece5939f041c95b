"""Add the store's saved limits, and the columns that control when the text of a review result expires."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

# The defaults of release 0.1, plus the margin by which its periodic deletion could lag.
_DEFAULT_RETENTION_SECONDS = 31 * 86_400
_DEFAULT_SIZE_BYTES = 4200 << 20


def upgrade() -> None:
    db = op.get_bind()
    limits = op.create_table(
        "store_limits", sa.Column("name", sa.Text(), primary_key=True), sa.Column("value", sa.Double())
    )
    for name in _list_exceeded_defaults(db):
        db.execute(limits.insert().values(name=name, value=None))
    op.add_column("review_results", sa.Column("exported_at", sa.Double()))
    op.add_column("review_results", sa.Column("upgraded_at", sa.Double()))
    # Release 0.1 kept failed answers indefinitely, so their users need time to export them.
    db.execute(sa.text("UPDATE review_results SET upgraded_at = :now WHERE failed"), {"now": time.time()})


def _list_exceeded_defaults(db: sa.Connection) -> list[str]:
    """Return the limits that the application must have raised, since the stored data exceeds their defaults."""
    oldest, newest = (
        db.scalar(sa.text(f"SELECT at FROM calls ORDER BY id {order} LIMIT 1")) or 0 for order in ("ASC", "DESC")
    )
    names = ["retention_days"] if newest - oldest > _DEFAULT_RETENTION_SECONDS else []
    if db.dialect.name == "sqlite":
        size = db.scalar(sa.text("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))
        if size > _DEFAULT_SIZE_BYTES:
            names.append("store_megabytes")
    return names

"""Add full-text search. Existing texts are indexed later, like new ones. SQLite's index is created on first use."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.add_column("texts", sa.Column("searchable", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_table(
        "search_documents",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True, autoincrement=False),
        sa.Column("text_id", sa.Text()),
        sa.Column("node_id", sa.LargeBinary()),
        sa.Column("pending", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "search_links",
        sa.Column("child_id", sa.BigInteger(), primary_key=True),
        sa.Column("parent_id", sa.BigInteger(), primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("search_links_by_parent", "search_links", ["parent_id"])
    for name, table, column, condition in (
        ("texts_to_index", "texts", "call_id", "NOT searchable"),
        ("search_documents_by_text", "search_documents", "text_id", "text_id IS NOT NULL"),
        ("search_documents_by_node", "search_documents", "node_id", "node_id IS NOT NULL"),
        ("search_documents_pending", "search_documents", "id", "pending"),
        ("search_documents_deleted", "search_documents", "id", "text_id IS NULL AND node_id IS NULL"),
    ):
        op.create_index(name, table, [column], sqlite_where=sa.text(condition), postgresql_where=sa.text(condition))
    if op.get_bind().dialect.name == "postgresql":
        op.execute(
            "CREATE TABLE search_text (document_id bigint NOT NULL, tokens text NOT NULL, "
            "vector tsvector GENERATED ALWAYS AS (array_to_tsvector(string_to_array(btrim(tokens), ' '))) STORED)"
        )
        op.execute("CREATE INDEX search_text_by_document ON search_text (document_id)")
        op.execute("CREATE INDEX search_text_by_token ON search_text USING gin (vector)")

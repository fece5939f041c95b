"""The review queue, its labels and their sums, recalibrations, and the judge's hidden cases."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "review_items",
        sa.Column("call_id", sa.Text(), nullable=False),
        sa.Column("workflow", sa.Text(), nullable=False),
        sa.Column("day", sa.BigInteger(), nullable=False),
        sa.Column("decision", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("stratum", sa.Text(), nullable=False),
        sa.Column("confidence", sa.Double(), nullable=True),
        sa.Column("prediction", sa.Double(), nullable=False),
        sa.Column("weight", sa.Double(), nullable=False),
        sa.Column("inclusion", sa.Double(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("turn", sa.Double(), nullable=True),
        sa.Column("dealt", sa.Boolean(), nullable=False),
        sa.Column("leased_to", sa.Text(), nullable=True),
        sa.Column("leased_until", sa.Double(), nullable=False),
        sa.Column("skipped_by", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("call_id"),
    )
    op.create_index(
        "review_leases",
        "review_items",
        ["leased_to"],
        sqlite_where=sa.text("leased_to IS NOT NULL"),
        postgresql_where=sa.text("leased_to IS NOT NULL"),
    )
    op.create_index(
        "review_queue",
        "review_items",
        ["turn"],
        sqlite_where=sa.text("turn IS NOT NULL"),
        postgresql_where=sa.text("turn IS NOT NULL"),
    )
    op.create_index(
        "review_queue_by_workflow",
        "review_items",
        ["workflow", "turn"],
        sqlite_where=sa.text("turn IS NOT NULL"),
        postgresql_where=sa.text("turn IS NOT NULL"),
    )
    op.create_table(
        "review_labels",
        sa.Column("call_id", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("reviewer", sa.Text(), nullable=False),
        sa.Column("blind", sa.Boolean(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("category", sa.Text(), nullable=True),
        sa.Column("score", sa.Integer(), nullable=True),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("correction", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("call_id", "number"),
    )
    op.create_index(
        "review_blind_labels",
        "review_labels",
        ["call_id"],
        sqlite_where=sa.text("blind"),
        postgresql_where=sa.text("blind"),
    )
    op.create_table(
        "review_results",
        sa.Column("call_id", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("workflow", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("prompt_template", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=True),
        sa.Column("decision", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("stratum", sa.Text(), nullable=False),
        sa.Column("confidence", sa.Double(), nullable=True),
        sa.Column("prediction", sa.Double(), nullable=False),
        sa.Column("weight", sa.Double(), nullable=False),
        sa.Column("inclusion", sa.Double(), nullable=False),
        sa.Column("p_raw", sa.Double(), nullable=True),
        sa.Column("judge_version", sa.Text(), nullable=True),
        sa.Column("judge_score", sa.Double(), nullable=True),
        sa.Column("length", sa.Integer(), nullable=False),
        sa.Column("failed", sa.Boolean(), nullable=False),
        sa.Column("disputed", sa.Boolean(), nullable=False),
        sa.Column("category", sa.Text(), nullable=True),
        sa.Column("human_score", sa.Double(), nullable=True),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("correction", sa.Text(), nullable=True),
        sa.Column("transcript", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("call_id"),
    )
    op.create_index(
        "review_results_by_judge",
        "review_results",
        ["judge_version", "call_id"],
        sqlite_where=sa.text("judge_version IS NOT NULL"),
        postgresql_where=sa.text("judge_version IS NOT NULL"),
    )
    op.create_index(
        "review_results_by_user",
        "review_results",
        ["user_id"],
        sqlite_where=sa.text("user_id IS NOT NULL"),
        postgresql_where=sa.text("user_id IS NOT NULL"),
    )
    op.create_table(
        "review_counts",
        sa.Column("day", sa.BigInteger(), nullable=False),
        sa.Column("workflow", sa.Text(), nullable=False),
        sa.Column("decision", sa.Text(), nullable=False),
        sa.Column("stratum", sa.Text(), nullable=False),
        sa.Column("calls", sa.BigInteger(), nullable=False),
        sa.Column("sampled", sa.BigInteger(), nullable=False),
        sa.Column("weight", sa.Double(), nullable=False),
        sa.Column("squared_weight", sa.Double(), nullable=False),
        sa.Column("weighted_prediction", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("day", "workflow", "decision", "stratum"),
    )
    op.create_table(
        "recalibrations",
        sa.Column("workflow", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("slope", sa.Double(), nullable=False),
        sa.Column("intercept", sa.Double(), nullable=False),
        sa.Column("labels", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("workflow"),
    )
    op.create_table(
        "judge_probes",
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("judge_version", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
    )
    op.create_index("judge_probes_by_time", "judge_probes", ["at"])
    op.create_index("calls_by_model", "calls", ["model", "id"])

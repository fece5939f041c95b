"""Calls, their texts, scores, feedback and tallies, and the embedded queue."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "calls",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("workflow", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("prompt_template", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("latency_ms", sa.Double(), nullable=False),
        sa.Column("checks", sa.Text(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("served_model", sa.Text()),
        sa.Column("input_tokens", sa.BigInteger()),
        sa.Column("output_tokens", sa.BigInteger()),
        sa.Column("ttft_ms", sa.Double()),
        sa.Column("cost_usd", sa.Double()),
        sa.Column("finish_reason", sa.Text()),
        sa.Column("tools", sa.Text(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("retry_of", sa.Text()),
        sa.Column("run_id", sa.Text()),
        sa.Column("user_id", sa.Text()),
        sa.Column("session_id", sa.Text()),
        sa.Column("tenant", sa.Text()),
        sa.Column("tag", sa.Text()),
        sa.Column("trace_id", sa.Text()),
        sa.Column("sample_rate", sa.Double(), nullable=False),
        sa.Column("sampled", sa.Boolean(), nullable=False),
        sa.Column("failed_checks", sa.Text()),
        sa.Column("fingerprints", sa.LargeBinary()),
        sa.Column("verdict", sa.Text()),
        sa.Column("risk", sa.Double()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "calls_by_session",
        "calls",
        ["session_id", "id"],
        sqlite_where=sa.text("session_id IS NOT NULL"),
        postgresql_where=sa.text("session_id IS NOT NULL"),
    )
    op.create_index(
        "calls_by_tag",
        "calls",
        ["tag", "id"],
        sqlite_where=sa.text("tag IS NOT NULL"),
        postgresql_where=sa.text("tag IS NOT NULL"),
    )
    op.create_index("calls_by_template", "calls", ["prompt_template", "id"])
    op.create_index(
        "calls_by_user",
        "calls",
        ["user_id", "id"],
        sqlite_where=sa.text("user_id IS NOT NULL"),
        postgresql_where=sa.text("user_id IS NOT NULL"),
    )
    op.create_index(
        "calls_by_verdict",
        "calls",
        ["verdict", "id"],
        sqlite_where=sa.text("verdict IS NOT NULL"),
        postgresql_where=sa.text("verdict IS NOT NULL"),
    )
    op.create_index("calls_by_workflow", "calls", ["workflow", "id"])
    op.create_index(
        "calls_failed",
        "calls",
        ["id", "failed_checks", "workflow"],
        sqlite_where=sa.text("failed_checks IS NOT NULL"),
        postgresql_where=sa.text("failed_checks IS NOT NULL"),
    )
    op.create_table(
        "feedback",
        sa.Column("call_id", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("workflow", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("prompt_template", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("rating", sa.Double()),
        sa.Column("edit_distance", sa.Double()),
        sa.Column("fields", sa.Text(), nullable=False),
        sa.Column("final", sa.LargeBinary()),
        sa.Column("user_id", sa.Text()),
        sa.PrimaryKeyConstraint("call_id"),
    )
    op.create_index("feedback_by_time", "feedback", ["at"])
    op.create_index(
        "feedback_by_user",
        "feedback",
        ["user_id"],
        sqlite_where=sa.text("user_id IS NOT NULL"),
        postgresql_where=sa.text("user_id IS NOT NULL"),
    )
    op.create_table(
        "jobs",
        sa.Column("call_id", sa.Text(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("call_id"),
    )
    op.create_index("jobs_by_due", "jobs", ["due_at"])
    op.create_table(
        "meta",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "scores",
        sa.Column("call_id", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("workflow", sa.Text(), nullable=False),
        sa.Column("sampled", sa.Boolean(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("risk", sa.Double()),
        sa.Column("p_hallucinated", sa.Double()),
        sa.Column("confidence", sa.Double()),
        sa.Column("judge_version", sa.Text()),
        sa.Column("score", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("call_id"),
    )
    op.create_index("scores_by_workflow", "scores", ["workflow", "call_id"])
    op.create_table(
        "tallies",
        sa.Column("span", sa.Integer(), nullable=False),
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("workflow", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("prompt_template", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint(
            "span", "metric", "start", "workflow", "model", "prompt_template", "subject", "outcome"
        ),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "texts",
        sa.Column("call_id", sa.Text(), nullable=False),
        sa.Column("reasons", sa.Text(), nullable=False),
        sa.Column("scoring", sa.Boolean(), nullable=False),
        sa.Column("triaged", sa.Boolean(), nullable=False),
        sa.Column("transcript", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("call_id"),
    )
    op.create_index(
        "texts_to_triage",
        "texts",
        ["call_id"],
        sqlite_where=sa.text("NOT triaged"),
        postgresql_where=sa.text("NOT triaged"),
    )
    op.create_table(
        "turns",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.execute(sa.text("INSERT INTO meta VALUES ('mask_key', :key)").bindparams(key=secrets.token_hex(32)))

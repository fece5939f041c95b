"""Add runs, the request parameters and tool results of each call, and the verdicts on whole conversations."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    _extend_calls()
    op.create_table(
        "runs",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("id", sa.Text(), primary_key=True),
        *_build_required_columns(sa.Text(), "workflow", "model", "prompt_template"),
        *_build_required_columns(sa.Double(), "started_at", "ended_at"),
        sa.Column("step_count", sa.Integer(), nullable=False),
        sa.Column("cost_usd", sa.Double()),
        *_build_required_columns(sa.Integer(), "tool_call_count", "tool_error_count"),
        *(sa.Column(name, sa.Text()) for name in ("outcome", "user_id", "session_id", "tenant")),
        sa.Column("sample_rate", sa.Double(), nullable=False),
        sa.Column("sampled", sa.Boolean(), nullable=False),
        sa.Column("due_at", sa.Double()),
        sa.Column("parent_key", sa.BigInteger()),
        sa.Column("awaits_tool", sa.Boolean(), nullable=False),
    )
    op.create_index("runs_by_time", "runs", ["started_at"])
    _create_partial_index("runs_due", "runs", ["due_at"], "due_at IS NOT NULL")
    _create_partial_index("runs_by_user", "runs", ["user_id"], "user_id IS NOT NULL")
    op.create_table(
        "conversation_scores",
        sa.Column("call_id", sa.Text(), primary_key=True),
        *_build_required_columns(sa.Text(), "kind", "conversation_id"),
        sa.Column("at", sa.Double(), nullable=False),
        *_build_required_columns(sa.Text(), "workflow", "verdict"),
        sa.Column("score", sa.LargeBinary(), nullable=False),
    )
    op.create_index("conversation_scores_by_id", "conversation_scores", ["kind", "conversation_id", "call_id"])


def _extend_calls() -> None:
    column_names = {
        sa.Double: ["temperature"],
        sa.BigInteger: ["max_tokens", "input_bytes", "history_key", "response_key"],
        sa.Text: ["offered_tools", "provider_host", "release", "tool_results", "failed_tools"],
    }
    for column_type, names in column_names.items():
        for name in names:
            op.add_column("calls", sa.Column(name, column_type()))
    op.add_column("calls", sa.Column("step", sa.Integer(), nullable=False, server_default="1"))
    op.drop_index("calls_by_template", "calls")
    op.create_index("calls_by_template", "calls", ["prompt_template", "workflow", "id"])
    indexes = {
        "calls_by_run": (["run_id", "id"], "run_id IS NOT NULL"),
        "calls_by_trace": (["trace_id"], "trace_id IS NOT NULL"),
        "calls_by_tenant": (["tenant", "id"], "tenant IS NOT NULL"),
        "calls_with_failed_checks": (["workflow", "id", "failed_checks", "retry_of"], "failed_checks IS NOT NULL"),
        "calls_with_failed_tools": (["workflow", "id", "failed_tools"], "failed_tools IS NOT NULL"),
        "calls_with_errors": (["workflow", "id"], "status = 'error'"),
        "failed_tools_by_time": (["id", "failed_tools"], "failed_tools IS NOT NULL"),
        "errors_by_time": (["id"], "status = 'error'"),
        "placeholder_calls": (["id"], "attempts = 0"),
    }
    for name, (columns, condition) in indexes.items():
        _create_partial_index(name, "calls", columns, condition)


def _build_required_columns(column_type: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=False) for name in names]


def _create_partial_index(name: str, table: str, columns: list[str], condition: str) -> None:
    op.create_index(name, table, columns, sqlite_where=sa.text(condition), postgresql_where=sa.text(condition))

"""Table definitions. Times are seconds since the epoch, and call ids sort by time."""

from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData()


def build_partial_index(name: str, *columns: str, where: str) -> sa.Index:
    return sa.Index(name, *columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def build_required_column(name: str, column_type: Any) -> sa.Column[Any]:
    return sa.Column(name, column_type, nullable=False)


def build_label_columns() -> list[sa.Column[Any]]:
    return [build_required_column(name, sa.Text) for name in ("workflow", "model", "prompt_template")]


meta = sa.Table("meta", metadata, sa.Column("key", sa.Text, primary_key=True), build_required_column("value", sa.Text))

# Settings that apply to the whole store; see `retention.resolve_limits`.
store_limits = sa.Table(
    "store_limits",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Double),  # Null if it is unknown, but known to exceed the default.
)

# The next due time of each periodic task, so that only one process runs it per period.
task_leases = sa.Table(
    "turns", metadata, sa.Column("name", sa.Text, primary_key=True), build_required_column("due_at", sa.Double)
)

# Every call. The columns up to `response_key` are the fields of records.Call, in order.
calls = sa.Table(
    "calls",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    build_required_column("at", sa.Double),
    *build_label_columns(),
    build_required_column("status", sa.Text),
    build_required_column("latency_ms", sa.Double),
    build_required_column("checks", sa.Text),  # JSON
    sa.Column("error", sa.Text),
    sa.Column("served_model", sa.Text),
    sa.Column("input_tokens", sa.BigInteger),
    sa.Column("output_tokens", sa.BigInteger),
    sa.Column("ttft_ms", sa.Double),
    sa.Column("cost_usd", sa.Double),
    sa.Column("finish_reason", sa.Text),
    build_required_column("tools", sa.Text),  # JSON
    build_required_column("attempts", sa.Integer),
    *(sa.Column(name, sa.Text) for name in ("retry_of", "run_id", "user_id", "session_id", "tenant", "tag")),
    sa.Column("trace_id", sa.Text),
    build_required_column("sample_rate", sa.Double),
    build_required_column("sampled", sa.Boolean),
    sa.Column("temperature", sa.Double),
    sa.Column("max_tokens", sa.BigInteger),
    *(sa.Column(name, sa.Text) for name in ("offered_tools", "provider_host", "release")),
    sa.Column("input_bytes", sa.BigInteger),
    sa.Column("step", sa.Integer, nullable=False, server_default="1"),
    sa.Column("tool_results", sa.Text),  # JSON: [[name, is_error], …], or null
    sa.Column("history_key", sa.BigInteger),
    sa.Column("response_key", sa.BigInteger),
    sa.Column("failed_checks", sa.Text),  # ",parse,pii,", or null
    sa.Column("failed_tools", sa.Text),  # The same, of the errors in `tool_results`.
    sa.Column("fingerprints", sa.LargeBinary),
    sa.Column("verdict", sa.Text),  # Null unless the call has been scored.
    sa.Column("risk", sa.Double),
    sa.Index("calls_by_workflow", "workflow", "id"),
    sa.Index("calls_by_model", "model", "id"),
    sa.Index("calls_by_template", "prompt_template", "workflow", "id"),
    build_partial_index("calls_by_user", "user_id", "id", where="user_id IS NOT NULL"),
    build_partial_index("calls_by_session", "session_id", "id", where="session_id IS NOT NULL"),
    build_partial_index("calls_by_tag", "tag", "id", where="tag IS NOT NULL"),
    build_partial_index("calls_by_verdict", "verdict", "id", where="verdict IS NOT NULL"),
    build_partial_index("calls_by_run", "run_id", "id", where="run_id IS NOT NULL"),
    build_partial_index("calls_by_trace", "trace_id", where="trace_id IS NOT NULL"),
    build_partial_index("calls_by_tenant", "tenant", "id", where="tenant IS NOT NULL"),
    # Failures are indexed by time and by workflow. A call that succeeds adds no entry to these.
    build_partial_index("calls_failed", "id", "failed_checks", "workflow", where="failed_checks IS NOT NULL"),
    build_partial_index("failed_tools_by_time", "id", "failed_tools", where="failed_tools IS NOT NULL"),
    build_partial_index("errors_by_time", "id", where="status = 'error'"),
    build_partial_index(
        "calls_with_failed_checks", "workflow", "id", "failed_checks", "retry_of", where="failed_checks IS NOT NULL"
    ),
    build_partial_index("calls_with_failed_tools", "workflow", "id", "failed_tools", where="failed_tools IS NOT NULL"),
    build_partial_index("calls_with_errors", "workflow", "id", where="status = 'error'"),
    # Feedback on a call that the store does not have gets a placeholder call.
    build_partial_index("placeholder_calls", "id", where="attempts = 0"),
)

# Runs and sessions. The columns up to `sampled` are the fields of records.Run, in order.
runs = sa.Table(
    "runs",
    metadata,
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    *build_label_columns(),
    build_required_column("started_at", sa.Double),
    build_required_column("ended_at", sa.Double),
    build_required_column("step_count", sa.Integer),
    sa.Column("cost_usd", sa.Double),
    build_required_column("tool_call_count", sa.Integer),
    build_required_column("tool_error_count", sa.Integer),
    *(sa.Column(name, sa.Text) for name in ("outcome", "user_id", "session_id", "tenant")),
    build_required_column("sample_rate", sa.Double),
    build_required_column("sampled", sa.Boolean),
    sa.Column("due_at", sa.Double),  # When it finishes unless another call arrives. Null once it has finished.
    sa.Column("parent_key", sa.BigInteger),
    build_required_column("awaits_tool", sa.Boolean),  # Its latest reply called a tool that the application executes.
    sa.Index("runs_by_time", "started_at"),
    build_partial_index("runs_due", "due_at", where="due_at IS NOT NULL"),
    build_partial_index("runs_by_user", "user_id", where="user_id IS NOT NULL"),
)

# The masked definition of each prompt template, from a recent call of the user `user_id`.
prompt_templates = sa.Table(
    "prompt_templates",
    metadata,
    sa.Column("workflow", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    build_required_column("at", sa.Double),
    *(build_required_column(name, sa.Text) for name in ("instructions", "schema", "tools")),
    sa.Column("user_id", sa.Text),
)

# The masked text of the calls that were sampled, failed a check or got negative feedback.
texts = sa.Table(
    "texts",
    metadata,
    sa.Column("call_id", sa.Text, primary_key=True),
    build_required_column("reasons", sa.Text),  # ",sampled,failed,edited,rejected,inconsistent,"
    build_required_column("scoring", sa.Boolean),  # Its scoring job is pending.
    build_required_column("triaged", sa.Boolean),  # Triage has processed the current `reasons`.
    build_required_column("transcript", sa.LargeBinary),  # JSON of records.Transcript
    # Ids in `text_nodes`. Null if `transcript` has the messages or sources inline.
    sa.Column("messages_root", sa.LargeBinary),
    sa.Column("sources_root", sa.LargeBinary),
    sa.Column("searchable", sa.Boolean, nullable=False, server_default=sa.false()),  # It is in `search_documents`.
    build_partial_index("texts_to_triage", "call_id", where="NOT triaged"),
    build_partial_index("texts_to_index", "call_id", where="NOT searchable"),
)

# Deduplicated messages and sources; see store.text_nodes.
text_nodes = sa.Table(
    "text_nodes",
    metadata,
    sa.Column("id", sa.LargeBinary, primary_key=True),
    build_required_column("reference_count", sa.BigInteger),
    build_required_column("content", sa.LargeBinary),
)

# One row per text and per node; see store.text_search. The index itself is in store.search_index.
search_documents = sa.Table(
    "search_documents",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True, autoincrement=False),
    # Both are null if the document is deleted, but its words are still in the index.
    sa.Column("text_id", sa.Text),
    sa.Column("node_id", sa.LargeBinary),
    build_required_column("pending", sa.Boolean),  # Its words are not in the index.
    build_partial_index("search_documents_by_text", "text_id", where="text_id IS NOT NULL"),
    build_partial_index("search_documents_by_node", "node_id", where="node_id IS NOT NULL"),
    build_partial_index("search_documents_pending", "id", where="pending"),
    build_partial_index("search_documents_deleted", "id", where="text_id IS NULL AND node_id IS NULL"),
)

search_links = sa.Table(
    "search_links",
    metadata,
    sa.Column("child_id", sa.BigInteger, primary_key=True),
    sa.Column("parent_id", sa.BigInteger, primary_key=True),
    sa.Index("search_links_by_parent", "parent_id"),
    sqlite_with_rowid=False,
)

scores = sa.Table(
    "scores",
    metadata,
    sa.Column("call_id", sa.Text, primary_key=True),
    build_required_column("at", sa.Double),
    build_required_column("workflow", sa.Text),
    build_required_column("sampled", sa.Boolean),
    build_required_column("verdict", sa.Text),
    sa.Column("risk", sa.Double),
    sa.Column("p_hallucinated", sa.Double),
    sa.Column("confidence", sa.Double),
    sa.Column("judge_version", sa.Text),
    build_required_column("score", sa.LargeBinary),  # JSON of records.Score
    sa.Index("scores_by_workflow", "workflow", "call_id"),
)

# The judge's verdict on a whole run or session.
conversation_scores = sa.Table(
    "conversation_scores",
    metadata,
    sa.Column("call_id", sa.Text, primary_key=True),  # The id of its last call, then "-run" or "-session".
    build_required_column("kind", sa.Text),
    build_required_column("conversation_id", sa.Text),  # `runs.id`
    build_required_column("at", sa.Double),
    build_required_column("workflow", sa.Text),
    build_required_column("verdict", sa.Text),
    build_required_column("score", sa.LargeBinary),  # JSON of records.Score
    sa.Index("conversation_scores_by_id", "kind", "conversation_id", "call_id"),
)

# The latest feedback on each call. The call itself may be in another pod's store.
feedback = sa.Table(
    "feedback",
    metadata,
    sa.Column("call_id", sa.Text, primary_key=True),
    build_required_column("at", sa.Double),
    *build_label_columns(),
    build_required_column("outcome", sa.Text),
    sa.Column("rating", sa.Double),
    sa.Column("edit_distance", sa.Double),
    build_required_column("fields", sa.Text),  # JSON: [[label, edited], …]
    sa.Column("final", sa.LargeBinary),  # Masked UTF-8
    sa.Column("user_id", sa.Text),
    sa.Index("feedback_by_time", "at"),
    # It omits `fields`, which can exceed PostgreSQL's limit on the size of an index entry.
    build_partial_index("negative_feedback", "at", "call_id", "outcome", where="outcome != 'accepted'"),
    build_partial_index("feedback_by_user", "user_id", where="user_id IS NOT NULL"),
)

# Each per-call metric's increase in a minute, an hour or a day; see store.metrics.
metric_rollups = sa.Table(
    "tallies",
    metadata,
    build_required_column("span", sa.Integer),
    build_required_column("metric", sa.Text),
    build_required_column("start", sa.BigInteger),
    *build_label_columns(),
    build_required_column("subject", sa.Text),
    build_required_column("outcome", sa.Text),
    build_required_column("value", sa.Double),
    sa.PrimaryKeyConstraint("span", "metric", "start", "workflow", "model", "prompt_template", "subject", "outcome"),
    sqlite_with_rowid=False,
)

# The embedded queue. Claiming a job sets `due_at` to the end of its lease, so it is retried if the process dies.
jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("call_id", sa.Text, primary_key=True),  # `Job.key`, for every kind of job.
    sa.Column("kind", sa.Text, primary_key=True, server_default="score"),
    build_required_column("due_at", sa.Double),
    build_required_column("attempts", sa.Integer),
    sa.Index("jobs_by_due", "due_at"),
)


def _build_routing_columns() -> list[sa.Column[Any]]:
    return [
        build_required_column("decision", sa.Text),  # approved, rejected or person
        build_required_column("reason", sa.Text),
        build_required_column("stratum", sa.Text),  # Items of one stratum have the same probability of review.
        sa.Column("confidence", sa.Double),
        build_required_column("prediction", sa.Double),  # The predicted probability that the answer failed.
        build_required_column("weight", sa.Double),  # Inverse of the sample rate; 0 outside the sample.
        build_required_column("inclusion", sa.Double),  # The probability of being queued.
    ]


# One row per triaged row of `texts`, deleted with it.
review_items = sa.Table(
    "review_items",
    metadata,
    sa.Column("call_id", sa.Text, primary_key=True),
    build_required_column("workflow", sa.Text),
    build_required_column("day", sa.BigInteger),
    *_build_routing_columns(),
    build_required_column("state", sa.Text),  # closed, waiting, second, escalated or done
    sa.Column("turn", sa.Double),  # Queue priority, lowest first. Null if it is not queued.
    build_required_column("dealt", sa.Boolean),  # The queue assigned it to a reviewer.
    sa.Column("leased_to", sa.Text),
    build_required_column("leased_until", sa.Double),
    build_partial_index("review_queue", "turn", where="turn IS NOT NULL"),
    build_partial_index("review_queue_by_workflow", "workflow", "turn", where="turn IS NOT NULL"),
    build_partial_index("review_leases", "leased_to", where="leased_to IS NOT NULL"),
)

review_skips = sa.Table(
    "review_skips",
    metadata,
    sa.Column("call_id", sa.Text, primary_key=True),
    sa.Column("reviewer", sa.Text, primary_key=True),
    build_required_column("at", sa.Double),
)

# Every submitted label, including those that a reviewer later replaced.
review_labels = sa.Table(
    "review_labels",
    metadata,
    sa.Column("call_id", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    build_required_column("at", sa.Double),
    build_required_column("reviewer", sa.Text),
    build_required_column("blind", sa.Boolean),  # Part of a double review, with the other label hidden.
    build_required_column("action", sa.Text),
    sa.Column("category", sa.Text),
    sa.Column("score", sa.Integer),
    build_required_column("note", sa.Text),
    sa.Column("correction", sa.Text),
    build_partial_index("review_blind_labels", "call_id", where="blind"),
)

# The resolution of a call's labels, with the columns that statistics need after the call has expired.
review_results = sa.Table(
    "review_results",
    metadata,
    sa.Column("call_id", sa.Text, primary_key=True),
    build_required_column("at", sa.Double),  # The time of the call.
    *build_label_columns(),
    sa.Column("user_id", sa.Text),
    *_build_routing_columns(),
    sa.Column("p_raw", sa.Double),
    sa.Column("judge_version", sa.Text),
    sa.Column("judge_score", sa.Double),
    build_required_column("length", sa.Integer),
    build_required_column("failed", sa.Boolean),
    build_required_column("disputed", sa.Boolean),
    sa.Column("category", sa.Text),
    sa.Column("human_score", sa.Double),  # 0 to 1
    build_required_column("note", sa.Text),
    sa.Column("correction", sa.Text),
    sa.Column("transcript", sa.LargeBinary),  # Null unless the answer failed and has not expired.
    sa.Column("detector_version", sa.Text, server_default="rules-1"),  # The detector that computed `p_raw`.
    sa.Column("exported_at", sa.Double),  # Null if this result has not been exported since its last label.
    sa.Column("upgraded_at", sa.Double),  # Replaces `at` as the start of retention for a result of release 0.1.
    build_partial_index("review_results_by_user", "user_id", where="user_id IS NOT NULL"),
    build_partial_index("review_results_by_judge", "judge_version", "call_id", where="judge_version IS NOT NULL"),
)

# Daily aggregates of `review_items`, so that no page has to scan that table.
review_counts = sa.Table(
    "review_counts",
    metadata,
    build_required_column("day", sa.BigInteger),
    build_required_column("workflow", sa.Text),
    build_required_column("decision", sa.Text),
    build_required_column("stratum", sa.Text),
    build_required_column("calls", sa.BigInteger),
    build_required_column("sampled", sa.BigInteger),
    build_required_column("weight", sa.Double),
    build_required_column("squared_weight", sa.Double),
    build_required_column("weighted_prediction", sa.Double),
    sa.PrimaryKeyConstraint("day", "workflow", "decision", "stratum"),
)

ui_sessions = sa.Table(
    "ui_sessions", metadata, sa.Column("id", sa.Text, primary_key=True), build_required_column("expires_at", sa.Double)
)

recalibrations = sa.Table(
    "recalibrations",
    metadata,
    sa.Column("workflow", sa.Text, primary_key=True),
    build_required_column("at", sa.Double),
    build_required_column("slope", sa.Double),
    build_required_column("intercept", sa.Double),
    build_required_column("labels", sa.Integer),
    sa.Column("detector_version", sa.Text, nullable=False, server_default="rules-1"),  # The detector it was fitted to.
)

judge_probes = sa.Table(
    "judge_probes",
    metadata,
    build_required_column("at", sa.Double),
    build_required_column("judge_version", sa.Text),
    build_required_column("name", sa.Text),
    build_required_column("outcome", sa.Text),
    sa.Index("judge_probes_by_time", "at"),
)

alerts = sa.Table(
    "alerts",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    *(
        build_required_column(name, sa.Text)
        for name in ("name", "workflow", "signal", "subject", "severity", "summary")
    ),
    build_required_column("rate", sa.Double),
    sa.Column("baseline", sa.Double),
    *(build_required_column(name, sa.Text) for name in ("model", "prompt_template", "calls_path")),
    build_required_column("started_at", sa.Double),
    sa.Column("ended_at", sa.Double),
    sa.Column("onset_at", sa.Double),
    build_required_column("told", sa.Text),  # The last status posted: "nothing", "firing" or "resolved".
    sa.Index("alerts_by_time", "started_at"),
    build_partial_index("alerts_live", "started_at", where="ended_at IS NULL"),
)

drift_state = sa.Table(
    "drift_state",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),  # There is one row.
    build_required_column("next_minute", sa.BigInteger),
    build_required_column("state", sa.LargeBinary),
)

eval_runs = sa.Table(
    "eval_runs",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    build_required_column("at", sa.Double),
    build_required_column("summary", sa.LargeBinary),  # The run without its cases.
    sa.Column("cases", sa.LargeBinary),  # Masked text, so null once it has expired or if no text is stored.
)

# The two run ids are sorted, so that a vote applies regardless of which run is the baseline.
eval_votes = sa.Table(
    "eval_votes",
    metadata,
    *(sa.Column(name, sa.Text, primary_key=True) for name in ("first_run", "second_run", "case_id", "voter")),
    sa.Column("winner", sa.Text),  # A run's id; null for a tie.
)

judge_cache = sa.Table(
    "judge_cache",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    build_required_column("at", sa.Double),
    build_required_column("answer", sa.LargeBinary),
)

judge_spend = sa.Table(
    "judge_spend",
    metadata,
    sa.Column("day", sa.Text, primary_key=True),
    build_required_column("calls", sa.BigInteger),
    build_required_column("tokens", sa.BigInteger),
    build_required_column("usd", sa.Double),
    build_required_column("next_turn", sa.Double),  # The rate limiter's next free slot.
)

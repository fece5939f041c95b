"""Add the onset of alerts, the definitions of prompt templates, and rollups weighted by sampling probability."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

# Release 0.1 did not weight its rollups, so each workflow's mean weight stands for the weight of each call.
_COPY_WEIGHTED_ROLLUPS = """
INSERT INTO tallies (span, metric, start, workflow, model, prompt_template, subject, outcome, value)
SELECT span, '{target}', start, tallies.workflow, model, prompt_template, subject, {outcome},
       value * coalesce(weights.weight, 1)
FROM tallies LEFT JOIN (
    SELECT workflow, avg(1 / sample_rate) AS weight FROM calls
    WHERE verdict IS NOT NULL AND sampled AND sample_rate > 0 GROUP BY workflow
) AS weights ON weights.workflow = tallies.workflow
WHERE {condition}
"""


def upgrade() -> None:
    op.add_column("alerts", sa.Column("onset_at", sa.Double()))
    op.create_table(
        "prompt_templates",
        sa.Column("workflow", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("at", sa.Double(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("instructions", "schema", "tools")),
        sa.Column("user_id", sa.Text()),
    )
    for target, outcome, condition in (
        ("llmguard_weighted_verdicts_total", "outcome", "metric = 'llmguard_verdicts_total'"),
        ("llmguard_weighted_risk_total", "''", "metric = 'llmguard_risk_score' AND outcome = 'sum'"),
    ):
        op.execute(_COPY_WEIGHTED_ROLLUPS.format(target=target, outcome=outcome, condition=condition))

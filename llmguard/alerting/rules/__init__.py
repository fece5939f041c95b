"""Build and render the Prometheus rule files.

Every alert has the labels `severity` (`page` or `ticket`) and `kind`, and the annotations `summary`, `runbook_url` and
`dashboard_url`. A quality alert also has the labels `workflow`, `signal` and `subject`, and the annotations `calls_url`
and `incident_url`. A drift alert has `model` and `prompt_template` only if it names a version, and `detector_version`
if it is about the detector's output.

These series are recorded for each workflow, model and prompt template:

- `llmguard:parse_failure_rate:5m`, `llmguard:schema_failure_rate:5m`: failures over passes and failures.
- `llmguard:edit_rate:1h`: edits and rejections over all feedback.
- `llmguard:field_edit_rate:1h`: the same for each `field`.
- `llmguard:risk_score:1h`: the mean risk of the random sample.
"""

from collections.abc import Iterable

import yaml

from llmguard.alerting.rules import alerts, recording
from llmguard.alerting.rules.recording import Rule
from llmguard.settings import Settings

_HEADER = "# Written by `llmguard rules`. To change links or objectives, set them in llmguard.toml and run it again.\n"


def build_rule_groups(settings: Settings) -> dict[str, list[Rule]]:
    # Each drift rule reads the results of earlier ones, and only rules in one group are evaluated in order.
    return {
        "llmguard.drift": [*recording.iter_drift_rules(settings), *alerts.iter_quality_rules(settings)],
        "llmguard.monitor": list(alerts.iter_health_rules(settings.drift)),
        "llmguard.rates": list(recording.iter_rate_rules()),
    }


def render_rule_file(name: str, rules: Iterable[Rule]) -> str:
    group = {"name": name, "interval": "1m", "rules": list(rules)}
    return _HEADER + yaml.safe_dump({"groups": [group]}, sort_keys=False, allow_unicode=True, width=110)

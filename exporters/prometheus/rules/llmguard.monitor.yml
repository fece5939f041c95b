# Written by `llmguard rules`. To change links or objectives, set them in llmguard.toml and run it again.
groups:
- name: llmguard.monitor
  interval: 1m
  rules:
  - alert: LLMGuardRecordsDropped
    expr: sum by (reason) ((max_over_time(llmguard_dropped_total[14m30s]) unless (present_over_time(llmguard_dropped_total[119m30s]
      offset 15m) or resets(llmguard_dropped_total[14m30s]) > 0)) or increase(llmguard_dropped_total[15m30s])) >=
      10
    labels:
      severity: ticket
      kind: monitor
    annotations:
      summary: 'Records dropped in 15 minutes ({{ $labels.reason }}): {{ $value | printf `%.0f` }}.'
      dashboard_url: http://localhost:3000/d/llmguard-health
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardrecordsdropped
  - alert: LLMGuardInternalErrors
    expr: sum by (part) ((max_over_time(llmguard_internal_errors_total[14m30s]) unless (present_over_time(llmguard_internal_errors_total[119m30s]
      offset 15m) or resets(llmguard_internal_errors_total[14m30s]) > 0)) or increase(llmguard_internal_errors_total[15m30s]))
      >= 3
    labels:
      severity: ticket
      kind: monitor
    annotations:
      summary: 'Errors in llmguard''s {{ $labels.part }} in 15 minutes: {{ $value | printf `%.0f` }}.'
      dashboard_url: http://localhost:3000/d/llmguard-health
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardinternalerrors
  - alert: LLMGuardQueueGrowing
    expr: max by () (llmguard_queue_depth unless on (job, instance, exported_job, exported_instance, group_created)
      push_time_seconds < time() - 900) >= 100 >= max by () (llmguard_queue_depth offset 15m)
    for: 15m
    labels:
      severity: ticket
      kind: monitor
    annotations:
      summary: 'The scoring queue is not draining: {{ $value | printf `%.0f` }} jobs wait.'
      dashboard_url: http://localhost:3000/d/llmguard-health
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardqueuegrowing
  - alert: LLMGuardTargetDown
    expr: up{job=~"llmguard.*"} < 1 or (max by (job) (present_over_time(up{job=~"llmguard.*"}[1439m30s])) unless
      on (job) up{job=~"llmguard.*"})
    for: 10m
    labels:
      severity: ticket
      kind: monitor
    annotations:
      summary: Prometheus can't scrape {{ or $labels.instance `any target` }} ({{ $labels.job }}).
      dashboard_url: http://localhost:3000/d/llmguard-health
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardtargetdown
  - alert: LLMGuardJudgingStopped
    expr: sum by () ((max_over_time(llmguard_judge_requests_total{outcome=~"error|invalid"}[29m30s]) unless (present_over_time(llmguard_judge_requests_total{outcome=~"error|invalid"}[119m30s]
      offset 30m) or resets(llmguard_judge_requests_total{outcome=~"error|invalid"}[29m30s]) > 0)) or increase(llmguard_judge_requests_total{outcome=~"error|invalid"}[30m30s]))
      >= 3 unless sum by () ((max_over_time(llmguard_judge_requests_total{outcome="ok"}[29m30s]) unless (present_over_time(llmguard_judge_requests_total{outcome="ok"}[119m30s]
      offset 30m) or resets(llmguard_judge_requests_total{outcome="ok"}[29m30s]) > 0)) or increase(llmguard_judge_requests_total{outcome="ok"}[30m30s]))
      * 4 > sum by () ((max_over_time(llmguard_judge_requests_total{outcome=~"error|invalid"}[29m30s]) unless (present_over_time(llmguard_judge_requests_total{outcome=~"error|invalid"}[119m30s]
      offset 30m) or resets(llmguard_judge_requests_total{outcome=~"error|invalid"}[29m30s]) > 0)) or increase(llmguard_judge_requests_total{outcome=~"error|invalid"}[30m30s]))
    for: 5m
    labels:
      severity: ticket
      kind: monitor
    annotations:
      summary: 'The judge fails most requests: {{ $value | printf `%.0f` }} failed in 30 minutes.'
      dashboard_url: http://localhost:3000/d/llmguard-health
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardjudgingstopped
  - alert: LLMGuardJudgeBudgetSpent
    expr: max by () ((llmguard_judge_budget_used_ratio unless on (job, instance, exported_job, exported_instance,
      group_created) push_time_seconds < time() - 900) unless on (job, instance) sum by (job, instance) ((max_over_time(llmguard_judge_requests_total[59m30s])
      unless (present_over_time(llmguard_judge_requests_total[119m30s] offset 60m) or resets(llmguard_judge_requests_total[59m30s])
      > 0)) or increase(llmguard_judge_requests_total[60m30s])) <= 0) >= 1 or sum by () ((max_over_time(llmguard_judge_requests_total{outcome="over_budget"}[59m30s])
      unless (present_over_time(llmguard_judge_requests_total{outcome="over_budget"}[119m30s] offset 60m) or resets(llmguard_judge_requests_total{outcome="over_budget"}[59m30s])
      > 0)) or increase(llmguard_judge_requests_total{outcome="over_budget"}[60m30s])) > 0
    labels:
      severity: ticket
      kind: monitor
    annotations:
      summary: The judge's daily budget is spent; answers get local grounding only.
      dashboard_url: http://localhost:3000/d/llmguard-health
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardjudgebudgetspent
  - alert: LLMGuardJudgeNotTrusted
    expr: ((max by (judge_version) (llmguard_judge_spearman unless on (job, instance, exported_job, exported_instance,
      group_created) push_time_seconds < time() - 900) or max by (judge_version) (llmguard_judge_trusted unless
      on (job, instance, exported_job, exported_instance, group_created) push_time_seconds < time() - 900)) and
      max by (judge_version) (llmguard_judge_trusted unless on (job, instance, exported_job, exported_instance,
      group_created) push_time_seconds < time() - 900) < 1) and max by (judge_version) (llmguard_judge_labels unless
      on (job, instance, exported_job, exported_instance, group_created) push_time_seconds < time() - 900) >= 50
    for: 30m
    labels:
      severity: ticket
      kind: monitor
    annotations:
      summary: 'The judge {{ $labels.judge_version }} does not agree with reviewers well enough: Spearman {{ $value
        | printf `%.2f` }}.'
      dashboard_url: http://localhost:3000/d/llmguard-health
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardjudgenottrusted
  - alert: LLMGuardJudgeProbesFailing
    expr: (sum by () ((max_over_time(llmguard_judge_probes_total{outcome="fail"}[359m30s]) unless (present_over_time(llmguard_judge_probes_total{outcome="fail"}[119m30s]
      offset 360m) or resets(llmguard_judge_probes_total{outcome="fail"}[359m30s]) > 0)) or increase(llmguard_judge_probes_total{outcome="fail"}[360m30s]))
      > 2.5) / sum by () ((max_over_time(llmguard_judge_probes_total{outcome=~"pass|fail"}[359m30s]) unless (present_over_time(llmguard_judge_probes_total{outcome=~"pass|fail"}[119m30s]
      offset 360m) or resets(llmguard_judge_probes_total{outcome=~"pass|fail"}[359m30s]) > 0)) or increase(llmguard_judge_probes_total{outcome=~"pass|fail"}[360m30s]))
      > 0.25
    labels:
      severity: ticket
      kind: monitor
    annotations:
      summary: The judge got {{ $value | humanizePercentage }} of the cases with known answers wrong in six hours.
      dashboard_url: http://localhost:3000/d/llmguard-health
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardjudgeprobesfailing
  - alert: LLMGuardAuditOverturned
    expr: max by (workflow) (llmguard_audit_overturned_ratio unless on (job, instance, exported_job, exported_instance,
      group_created) push_time_seconds < time() - 900) > 0.05
    for: 30m
    labels:
      severity: ticket
      kind: monitor
    annotations:
      summary: Reviewers overturned {{ $value | humanizePercentage }} of the audited automatic approvals in {{ $labels.workflow
        }}.
      dashboard_url: http://localhost:3000/d/llmguard-health
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardauditoverturned
  - alert: LLMGuardTrafficGone
    expr: (sum by (workflow) (sum_over_time(llmguard:drift_total:1m{signal="errors", scope="workflow"}[29m30s] offset
      10080m)) or (sum by (workflow) (sum_over_time(llmguard:drift_total:1m{signal="errors", scope="workflow"}[29m30s]
      offset 1440m)) and sum by (workflow) (llmguard:drift_age:minutes{signal="errors", scope="workflow"} < 10080)))
      >= 20 unless sum by (workflow) (sum_over_time(llmguard:drift_total:1m{signal="errors", scope="workflow"}[29m30s]))
    labels:
      severity: ticket
      kind: monitor
    annotations:
      summary: No calls of {{ $labels.workflow }} in 30 minutes, where {{ $value | printf `%.0f` }} are usual at
        this time.
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardtrafficgone

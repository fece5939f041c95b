rule_files: [../rules/llmguard.monitor.yml]
evaluation_interval: 1m

tests:
  - name: a healthy monitor raises no alert
    interval: 1m
    input_series:
      - { series: 'llmguard_dropped_total{reason="unknown_call"}', values: 0+0x20 2+0x20 }
      - { series: 'llmguard_queue_depth{instance="a"}', values: 900-20x40 }
      # Two processes report one queue.
      - { series: 'llmguard_queue_depth{instance="b"}', values: 60+0x40 }
      - { series: 'llmguard_judge_requests_total{outcome="ok"}', values: 0+10x40 }
      - { series: 'llmguard_judge_requests_total{outcome="error"}', values: 0+1x40 }
      - { series: llmguard_judge_budget_used_ratio, values: 0.9+0x40 }
      - { series: 'llmguard_judge_trusted{judge_version="new"}', values: 0+0x40 }
      - { series: 'llmguard_judge_labels{judge_version="new"}', values: 12+0x40 }
      - { series: 'llmguard_judge_probes_total{outcome="pass"}', values: 0+1x40 }
      - { series: 'llmguard_judge_probes_total{outcome="fail"}', values: 0+0x20 1+0x20 }
      - { series: 'llmguard_audit_overturned_ratio{workflow="w"}', values: 0.04+0x40 }
      - { series: 'up{job="llmguard-worker"}', values: 1+0x40 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 40m }

  - name: each failure raises its ticket
    interval: 1m
    input_series:
      - { series: 'llmguard_dropped_total{reason="queue_full"}', values: _x35 500+0x5 }
      - { series: 'llmguard_internal_errors_total{part="store"}', values: 0+1x40 }
      - { series: llmguard_queue_depth, values: 0+20x40 }
      - { series: 'llmguard_judge_requests_total{outcome="error"}', values: 0+1x40 }
      - { series: llmguard_judge_budget_used_ratio, values: 1+0x40 }
      - { series: 'llmguard_judge_trusted{judge_version="j"}', values: 0+0x40 }
      - { series: 'llmguard_judge_labels{judge_version="j"}', values: 80+0x40 }
      - { series: 'llmguard_judge_spearman{judge_version="j"}', values: 0.61+0x40 }
      - { series: 'llmguard_judge_probes_total{outcome="pass"}', values: 0+1x40 }
      - { series: 'llmguard_judge_probes_total{outcome="fail"}', values: 0+1x40 }
      - { series: 'llmguard_audit_overturned_ratio{workflow="w"}', values: 0.08+0x40 }
      - { series: 'up{job="llmguard-worker"}', values: 0+0x40 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing",severity="ticket"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="LLMGuardRecordsDropped"}', value: 1 }
          - { labels: '{alertname="LLMGuardInternalErrors"}', value: 1 }
          - { labels: '{alertname="LLMGuardQueueGrowing"}', value: 1 }
          - { labels: '{alertname="LLMGuardTargetDown"}', value: 1 }
          - { labels: '{alertname="LLMGuardJudgingStopped"}', value: 1 }
          - { labels: '{alertname="LLMGuardJudgeBudgetSpent"}', value: 1 }
          - { labels: '{alertname="LLMGuardJudgeNotTrusted"}', value: 1 }
          - { labels: '{alertname="LLMGuardJudgeProbesFailing"}', value: 1 }
          - { labels: '{alertname="LLMGuardAuditOverturned"}', value: 1 }
    alert_rule_test:
      - eval_time: 40m
        alertname: LLMGuardJudgeNotTrusted
        exp_alerts:
          - exp_labels: { severity: ticket, kind: monitor, judge_version: j }
            exp_annotations:
              summary: "The judge j does not agree with reviewers well enough: Spearman 0.61."
              dashboard_url: http://localhost:3000/d/llmguard-health
              runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardjudgenottrusted

  - name: a job whose targets all leave service discovery is down, and one that loses a replica is not
    interval: 1m
    input_series:
      - { series: 'up{job="llmguard-worker",instance="10.0.0.1:9464"}', values: 1+0x10 stale }
      - { series: 'up{job="llmguard-sidecar",instance="10.0.0.2:9464"}', values: 1+0x10 stale }
      - { series: 'up{job="llmguard-sidecar",instance="10.0.0.3:9464"}', values: _x12 1+0x30 }
    alert_rule_test:
      - { eval_time: 20m, alertname: LLMGuardTargetDown }
      - eval_time: 40m
        alertname: LLMGuardTargetDown
        exp_alerts:
          - exp_labels: { severity: ticket, kind: monitor, job: llmguard-worker }
            exp_annotations:
              summary: Prometheus can't scrape any target (llmguard-worker).
              dashboard_url: http://localhost:3000/d/llmguard-health
              runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardtargetdown

  - name: a gauge stops alerting after its last push, or after the last judge request of its process
    interval: 1m
    input_series:
      - { series: 'push_time_seconds{job="llmguard",instance="cron"}', values: 0+0x200 }
      - { series: 'llmguard_queue_depth{job="llmguard",instance="cron"}', values: 500+0x200 }
      - { series: 'llmguard_judge_budget_used_ratio{job="llmguard",instance="cron"}', values: 1+0x200 }
      - { series: 'llmguard_audit_overturned_ratio{job="llmguard",instance="cron",workflow="w"}', values: 0.2+0x200 }
      - { series: 'llmguard_judge_budget_used_ratio{job="app",instance="idle"}', values: 1+0x200 }
      - { series: 'llmguard_judge_requests_total{job="app",instance="idle",outcome="ok"}', values: 0+1x5 5+0x200 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="LLMGuardJudgeBudgetSpent"}', value: 1 }]
      - { expr: ALERTS, eval_time: 90m }

rule_files: [../rules/llmguard.monitor.yml]
evaluation_interval: 1h

tests:
  - name: traffic is missed where the same day of last week had some, so not on a quiet weekend
    interval: 1h
    input_series:
      - series: llmguard:drift_total:1m{workflow="stopped",signal="errors",scope="workflow"}
        values: 30+0x167
      - series: llmguard:drift_total:1m{workflow="running",signal="errors",scope="workflow"}
        values: 30+0x168
      - series: llmguard:drift_total:1m{workflow="weekdays",signal="errors",scope="workflow"}
        values: _x48 30+0x119
      - series: llmguard:drift_age:minutes{workflow="weekdays",signal="errors",scope="workflow"}
        values: 50000+60x168
    promql_expr_test:
      - expr: count by (workflow) (ALERTS{alertname="LLMGuardTrafficGone"})
        eval_time: 168h
        exp_samples: [{ labels: '{workflow="stopped"}', value: 1 }]

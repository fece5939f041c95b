# Written by `llmguard rules`. To change links or objectives, set them in llmguard.toml and run it again.
groups:
- name: llmguard.rates
  interval: 1m
  rules:
  - record: llmguard:parse_failure_rate:5m
    expr: (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="parse",
      part="bad"}[4m30s])) or sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="parse",
      part="total"}[4m30s])) * 0) / sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="parse",
      part="total"}[4m30s]))
  - record: llmguard:schema_failure_rate:5m
    expr: (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="schema",
      part="bad"}[4m30s])) or sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="schema",
      part="total"}[4m30s])) * 0) / sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="schema",
      part="total"}[4m30s]))
  - record: llmguard:edit_rate:1h
    expr: clamp_max((sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="edits",
      part="bad"}[59m30s])) or sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="edits",
      part="total"}[59m30s])) * 0) / (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="edits",
      part="total"}[59m30s])) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="edits",
      part="superseded"}[59m30s])) or sum by (workflow, model, prompt_template) (sum_over_time(llmguard:counter:increase1m{signal="edits",
      part="total"}[59m30s]))), 1)
  - record: llmguard:field_edit_rate:1h
    expr: sum by (workflow, model, prompt_template, field) (label_replace(clamp_max((sum by (workflow, model, prompt_template,
      subject) (sum_over_time(llmguard:counter:increase1m{signal="fields", part="bad"}[59m30s])) or sum by (workflow,
      model, prompt_template, subject) (sum_over_time(llmguard:counter:increase1m{signal="fields", part="total"}[59m30s]))
      * 0) / (sum by (workflow, model, prompt_template, subject) (sum_over_time(llmguard:counter:increase1m{signal="fields",
      part="total"}[59m30s])) - sum by (workflow, model, prompt_template, subject) (sum_over_time(llmguard:counter:increase1m{signal="fields",
      part="superseded"}[59m30s])) or sum by (workflow, model, prompt_template, subject) (sum_over_time(llmguard:counter:increase1m{signal="fields",
      part="total"}[59m30s]))), 1), "field", "$1", "subject", "(?s:(.*))"))
  - record: llmguard:risk_score:1h
    expr: sum by (workflow, model, prompt_template) ((max_over_time(llmguard_risk_score_sum[59m30s]) unless (present_over_time(llmguard_risk_score_sum[119m30s]
      offset 60m) or resets(llmguard_risk_score_sum[59m30s]) > 0)) or increase(llmguard_risk_score_sum[60m30s]))
      / (sum by (workflow, model, prompt_template) ((max_over_time(llmguard_risk_score_count[59m30s]) unless (present_over_time(llmguard_risk_score_count[119m30s]
      offset 60m) or resets(llmguard_risk_score_count[59m30s]) > 0)) or increase(llmguard_risk_score_count[60m30s]))
      > 0)

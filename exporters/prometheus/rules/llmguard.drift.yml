# Written by `llmguard rules`. To change links or objectives, set them in llmguard.toml and run it again.
groups:
- name: llmguard.drift
  interval: 1m
  rules:
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_checks_total{check="parse", outcome=~"pass|fail"})
    labels:
      signal: parse
      part: total
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_checks_total{check="parse", outcome="fail"})
    labels:
      signal: parse
      part: bad
  - record: llmguard:counter:seen
    expr: llmguard_repeat_failures_total{check="parse"}
    labels:
      signal: parse
      part: repeats
  - record: llmguard:counter:seen
    expr: llmguard_run_repeat_failures_total{check="parse"}
    labels:
      signal: parse
      part: run_repeats
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_checks_total{check="schema", outcome=~"pass|fail"})
    labels:
      signal: schema
      part: total
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_checks_total{check="schema", outcome="fail"})
    labels:
      signal: schema
      part: bad
  - record: llmguard:counter:seen
    expr: llmguard_repeat_failures_total{check="schema"}
    labels:
      signal: schema
      part: repeats
  - record: llmguard:counter:seen
    expr: llmguard_run_repeat_failures_total{check="schema"}
    labels:
      signal: schema
      part: run_repeats
  - record: llmguard:counter:seen
    expr: sum without (status) (llmguard_calls_total)
    labels:
      signal: errors
      part: total
  - record: llmguard:counter:seen
    expr: sum without (status) (llmguard_calls_total{status="error"})
    labels:
      signal: errors
      part: bad
  - record: llmguard:counter:seen
    expr: llmguard_run_repeat_errors_total
    labels:
      signal: errors
      part: run_repeats
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_checks_total{check="refused", outcome=~"pass|fail"})
    labels:
      signal: refusals
      part: total
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_checks_total{check="refused", outcome="fail"})
    labels:
      signal: refusals
      part: bad
  - record: llmguard:counter:seen
    expr: llmguard_repeat_failures_total{check="refused"}
    labels:
      signal: refusals
      part: repeats
  - record: llmguard:counter:seen
    expr: llmguard_run_repeat_failures_total{check="refused"}
    labels:
      signal: refusals
      part: run_repeats
  - record: llmguard:counter:seen
    expr: label_replace((label_replace(sum without (outcome) (llmguard_detector_checks_total{outcome=~"pass|fail"}),
      "check", "grounding", "", "") or ignoring (detector_version) sum without (outcome) (llmguard_checks_total{check!~"parse|schema|refused|pii|secrets|prompt_leak|tenant_leak|tool_loop|tool_argument_source|tool_error_ignored|run_budget",
      outcome=~"pass|fail"})), "subject", "$1", "check", "(?s:(.*))")
    labels:
      signal: checks
      part: total
  - record: llmguard:counter:seen
    expr: label_replace((label_replace(sum without (outcome) (llmguard_detector_checks_total{outcome="fail"}), "check",
      "grounding", "", "") or ignoring (detector_version) sum without (outcome) (llmguard_checks_total{check!~"parse|schema|refused|pii|secrets|prompt_leak|tenant_leak|tool_loop|tool_argument_source|tool_error_ignored|run_budget",
      outcome="fail"})), "subject", "$1", "check", "(?s:(.*))")
    labels:
      signal: checks
      part: bad
  - record: llmguard:counter:seen
    expr: label_replace(llmguard_repeat_failures_total{check!~"parse|schema|refused|pii|secrets|prompt_leak|tenant_leak|tool_loop|tool_argument_source|tool_error_ignored|run_budget"},
      "subject", "$1", "check", "(?s:(.*))")
    labels:
      signal: checks
      part: repeats
  - record: llmguard:counter:seen
    expr: label_replace(llmguard_run_repeat_failures_total{check!~"parse|schema|refused|pii|secrets|prompt_leak|tenant_leak|tool_loop|tool_argument_source|tool_error_ignored|run_budget"},
      "subject", "$1", "check", "(?s:(.*))")
    labels:
      signal: checks
      part: run_repeats
  - record: llmguard:counter:seen
    expr: sum without (status) (llmguard_calls_total{status="ok"})
    labels:
      signal: leaks
      part: total
  - record: llmguard:counter:seen
    expr: sum without (certainty) (llmguard_leaks_total{certainty="suspected"})
    labels:
      signal: leaks
      part: bad
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_feedback_total)
    labels:
      signal: edits
      part: total
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_feedback_total{outcome=~"edited|rejected"})
    labels:
      signal: edits
      part: bad
  - record: llmguard:counter:seen
    expr: llmguard_superseded_feedback_total
    labels:
      signal: edits
      part: superseded
  - record: llmguard:counter:seen
    expr: label_replace(sum without (outcome) (llmguard_field_feedback_total), "subject", "$1", "field", "(?s:(.*))")
    labels:
      signal: fields
      part: total
  - record: llmguard:counter:seen
    expr: label_replace(sum without (outcome) (llmguard_field_feedback_total{outcome="edited"}), "subject", "$1",
      "field", "(?s:(.*))")
    labels:
      signal: fields
      part: bad
  - record: llmguard:counter:seen
    expr: label_replace(llmguard_superseded_field_feedback_total, "subject", "$1", "field", "(?s:(.*))")
    labels:
      signal: fields
      part: superseded
  - record: llmguard:counter:seen
    expr: (label_replace(sum without (verdict) (llmguard_detector_verdicts_total{verdict=~"safe|review|reject"}),
      "check", "", "", "") or ignoring (detector_version) sum without (verdict) (llmguard_verdicts_total{verdict=~"safe|review|reject"}))
    labels:
      signal: risky
      part: total
  - record: llmguard:counter:seen
    expr: (label_replace(sum without (verdict) (llmguard_detector_verdicts_total{verdict=~"review|reject"}), "check",
      "", "", "") or ignoring (detector_version) sum without (verdict) (llmguard_verdicts_total{verdict=~"review|reject"}))
    labels:
      signal: risky
      part: bad
  - record: llmguard:counter:seen
    expr: label_replace(llmguard_judge_score_count, "subject", "$1", "criterion", "(?s:(.*))")
    labels:
      signal: judge
      part: total
  - record: llmguard:counter:seen
    expr: label_replace(llmguard_judge_score_sum, "subject", "$1", "criterion", "(?s:(.*))")
    labels:
      signal: judge
      part: good
  - record: llmguard:counter:seen
    expr: llmguard_call_duration_seconds_count
    labels:
      signal: latency
      part: total
  - record: llmguard:counter:seen
    expr: llmguard_call_duration_seconds_sum
    labels:
      signal: latency
      part: bad
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_priced_calls_total{outcome="priced"})
    labels:
      signal: cost
      part: total
  - record: llmguard:counter:seen
    expr: llmguard_cost_usd_total
    labels:
      signal: cost
      part: bad
  - record: llmguard:counter:seen
    expr: label_replace(sum without (outcome) (llmguard_checks_total{check=~"tool_loop|tool_argument_source|tool_error_ignored|run_budget",
      outcome=~"pass|fail"}), "subject", "$1", "check", "(?s:(.*))")
    labels:
      signal: run_checks
      part: total
  - record: llmguard:counter:seen
    expr: label_replace(sum without (outcome) (llmguard_checks_total{check=~"tool_loop|tool_argument_source|tool_error_ignored|run_budget",
      outcome="fail"}), "subject", "$1", "check", "(?s:(.*))")
    labels:
      signal: run_checks
      part: bad
  - record: llmguard:counter:seen
    expr: label_replace(llmguard_repeat_failures_total{check=~"tool_loop|tool_argument_source|tool_error_ignored|run_budget"},
      "subject", "$1", "check", "(?s:(.*))")
    labels:
      signal: run_checks
      part: repeats
  - record: llmguard:counter:seen
    expr: label_replace(llmguard_run_repeat_failures_total{check=~"tool_loop|tool_argument_source|tool_error_ignored|run_budget"},
      "subject", "$1", "check", "(?s:(.*))")
    labels:
      signal: run_checks
      part: run_repeats
  - record: llmguard:counter:seen
    expr: label_replace(sum without (outcome) (llmguard_tool_results_total), "subject", "$1", "tool", "(?s:(.*))")
    labels:
      signal: tool_errors
      part: total
  - record: llmguard:counter:seen
    expr: label_replace(sum without (outcome) (llmguard_tool_results_total{outcome="error"}), "subject", "$1", "tool",
      "(?s:(.*))")
    labels:
      signal: tool_errors
      part: bad
  - record: llmguard:counter:seen
    expr: label_replace(llmguard_run_repeat_tool_errors_total, "subject", "$1", "tool", "(?s:(.*))")
    labels:
      signal: tool_errors
      part: run_repeats
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_runs_total)
    labels:
      signal: run_failures
      part: total
  - record: llmguard:counter:seen
    expr: sum without (outcome) (llmguard_runs_total{outcome=~"failed_check|over_budget|error|abandoned"})
    labels:
      signal: run_failures
      part: bad
  - record: llmguard:counter:seen
    expr: llmguard_run_steps_count
    labels:
      signal: run_steps
      part: total
  - record: llmguard:counter:seen
    expr: llmguard_run_steps_sum
    labels:
      signal: run_steps
      part: bad
  - record: llmguard:counter:seen
    expr: llmguard_run_cost_usd_count
    labels:
      signal: run_cost
      part: total
  - record: llmguard:counter:seen
    expr: llmguard_run_cost_usd_sum
    labels:
      signal: run_cost
      part: bad
  - record: llmguard:counter:seen
    expr: llmguard_run_duration_seconds_count
    labels:
      signal: run_duration
      part: total
  - record: llmguard:counter:seen
    expr: llmguard_run_duration_seconds_sum
    labels:
      signal: run_duration
      part: bad
  - record: llmguard:counter:increase1m
    expr: sum by (workflow, signal, subject, detector_version, model, prompt_template, part) (llmguard:counter:seen
      - last_over_time(llmguard:counter:seen[119m30s] offset 1m) > -0.0001 or llmguard:counter:seen) > 1e-09
  - record: llmguard:drift_total:1m
    expr: clamp_min(sum by (workflow, signal, subject, detector_version, model, prompt_template) (sum by (workflow,
      signal, subject, detector_version, model, prompt_template) (last_over_time(llmguard:counter:increase1m{part="total"}[30s])
      or ((last_over_time(llmguard:counter:increase1m{part="repeats"}[30s]) and count_over_time(llmguard:counter:increase1m{part="repeats"}[59m30s])
      <= 30) or last_over_time(llmguard:counter:increase1m{part="run_repeats"}[30s])) * -1) > 0 or last_over_time(llmguard:counter:increase1m{part="superseded"}[30s])
      * -1), 1e-06)
    labels:
      scope: version
  - record: llmguard:drift_bad:1m
    expr: (clamp_min(sum by (workflow, signal, subject, detector_version, model, prompt_template) (last_over_time(llmguard:counter:increase1m{part="total",
      signal="judge"}[30s]) or last_over_time(llmguard:counter:increase1m{part="good"}[30s]) * -1 or last_over_time(llmguard:counter:increase1m{part="bad"}[30s])
      or ((last_over_time(llmguard:counter:increase1m{part="repeats"}[30s]) and count_over_time(llmguard:counter:increase1m{part="repeats"}[59m30s])
      <= 30) or last_over_time(llmguard:counter:increase1m{part="run_repeats"}[30s])) * -1), 0) and sum by (workflow,
      signal, subject, detector_version, model, prompt_template) (last_over_time(llmguard:drift_total:1m{scope="version"}[30s])))
      or sum by (workflow, signal, subject, detector_version, model, prompt_template) (last_over_time(llmguard:drift_total:1m{scope="version"}[30s]))
      * 0
    labels:
      scope: version
  - record: llmguard:drift_total:1m
    expr: sum by (workflow, signal, subject, detector_version) (last_over_time(llmguard:drift_total:1m{scope="version"}[30s]))
    labels:
      scope: workflow
  - record: llmguard:drift_bad:1m
    expr: sum by (workflow, signal, subject, detector_version) (last_over_time(llmguard:drift_bad:1m{scope="version"}[30s]))
    labels:
      scope: workflow
  - record: llmguard:drift_total:learned
    expr: sum without (term) ((last_over_time(llmguard:drift_total:learned{signal="risky"}[119m30s] offset 1m) and
      on (workflow, signal, subject, detector_version) last_over_time(llmguard:drift_total:learned{signal="risky",
      scope="workflow"}[119m30s] offset 1m) < 2000) * 0.9999007986 or last_over_time(llmguard:drift_total:learned[119m30s]
      offset 1m) * 0.9993057966 or label_replace(last_over_time(llmguard:drift_total:1m[30s] offset 10m) unless
      on (workflow, signal, subject, detector_version) present_over_time(llmguard:drift_incident:before[10m30s]),
      "term", "2", "", "")) > 0.001
  - record: llmguard:drift_bad:learned
    expr: sum without (term) ((last_over_time(llmguard:drift_bad:learned{signal="risky"}[119m30s] offset 1m) and
      on (workflow, signal, subject, detector_version) last_over_time(llmguard:drift_total:learned{signal="risky",
      scope="workflow"}[119m30s] offset 1m) < 2000) * 0.9999007986 or last_over_time(llmguard:drift_bad:learned[119m30s]
      offset 1m) * 0.9993057966 or label_replace(last_over_time(llmguard:drift_bad:1m[30s] offset 10m) unless on
      (workflow, signal, subject, detector_version) present_over_time(llmguard:drift_incident:before[10m30s]), "term",
      "2", "", "")) and llmguard:drift_total:learned
  - record: llmguard:drift_age:minutes
    expr: (last_over_time(llmguard:drift_age:minutes[119m30s] offset 1m) + 1 and llmguard:drift_total:learned) or
      llmguard:drift_total:learned * 0 + 1
  - record: llmguard:drift_age:established
    expr: max by (workflow, signal, subject, model, prompt_template) ((llmguard:drift_age:minutes{scope="version"}
      >= 360 unless (llmguard:drift_age:minutes{scope="version", signal="risky"} < 10080 and llmguard:drift_total:learned{signal="risky"}
      < 1000)) or (llmguard:drift_age:minutes{scope="version"} and llmguard:drift_age:minutes{scope="version"} *
      0 + on (workflow, signal, subject, detector_version) group_left () llmguard:drift_age:minutes{scope="workflow"}
      - llmguard:drift_age:minutes{scope="version"} < 15))
  - record: llmguard:drift_baseline:expected
    expr: (llmguard:drift_baseline:expected{scope="workflow"} offset 1m and on (workflow, signal, subject, detector_version)
      llmguard:drift_incident:before offset 1m) or (clamp_max(clamp_min(clamp_max((llmguard:drift_bad:learned{scope="workflow",
      signal=~"parse|schema|run_checks"} + 1 + sqrt(llmguard:drift_bad:learned{scope="workflow", signal=~"parse|schema|run_checks"}
      + 1) * 0.5) / (llmguard:drift_total:learned{scope="workflow", signal=~"parse|schema|run_checks"} + 2), 0.999),
      0.002) * (0.1 / (llmguard:drift_age:minutes{scope="workflow", signal=~"parse|schema|run_checks"} / 60 + 1)
      + 1), 0.999) or clamp_min(clamp_max((llmguard:drift_bad:learned{scope="workflow", signal=~"errors|tool_errors"}
      + 1 + sqrt(llmguard:drift_bad:learned{scope="workflow", signal=~"errors|tool_errors"} + 1) * 0.5) / (llmguard:drift_total:learned{scope="workflow",
      signal=~"errors|tool_errors"} + 2), 0.999), 0.01) or clamp_min(clamp_max((llmguard:drift_bad:learned{scope="workflow",
      signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"} + 1 + sqrt(llmguard:drift_bad:learned{scope="workflow",
      signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"} + 1) * 0.5) / (llmguard:drift_total:learned{scope="workflow",
      signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"} + 2), 0.999), 0.005) or clamp_min(clamp_max((llmguard:drift_bad:learned{scope="workflow",
      signal="risky"} + 1 + sqrt(llmguard:drift_bad:learned{scope="workflow", signal="risky"} + 1) * 0.5) / (llmguard:drift_total:learned{scope="workflow",
      signal="risky"} + 2), 0.999), 0.005) or clamp_min((llmguard:drift_bad:learned{scope="workflow", signal=~"latency|run_steps|run_duration"}
      + llmguard:drift_bad:learned{scope="workflow", signal=~"latency|run_steps|run_duration"} * 2 / sqrt(llmguard:drift_total:learned{scope="workflow",
      signal=~"latency|run_steps|run_duration"})) / llmguard:drift_total:learned{scope="workflow", signal=~"latency|run_steps|run_duration"},
      0.25) or clamp_min((llmguard:drift_bad:learned{scope="workflow", signal=~"cost|run_cost"} + llmguard:drift_bad:learned{scope="workflow",
      signal=~"cost|run_cost"} * 2 / sqrt(llmguard:drift_total:learned{scope="workflow", signal=~"cost|run_cost"}))
      / llmguard:drift_total:learned{scope="workflow", signal=~"cost|run_cost"}, 1e-06))
    labels:
      scope: workflow
  - record: llmguard:drift_baseline:expected
    expr: (llmguard:drift_baseline:expected{scope="version"} offset 1m and on (workflow, signal, subject, detector_version)
      llmguard:drift_incident:before offset 1m) or max without (term) (((clamp_max(clamp_min(clamp_max((llmguard:drift_bad:learned{scope="version",
      signal=~"parse|schema|run_checks"} + 1 + sqrt(llmguard:drift_bad:learned{scope="version", signal=~"parse|schema|run_checks"}
      + 1) * 0.5) / (llmguard:drift_total:learned{scope="version", signal=~"parse|schema|run_checks"} + 2), 0.999),
      0.002) * (0.1 / (llmguard:drift_age:minutes{scope="version", signal=~"parse|schema|run_checks"} / 60 + 1)
      + 1), 0.999) or clamp_min(clamp_max((llmguard:drift_bad:learned{scope="version", signal=~"errors|tool_errors"}
      + 1 + sqrt(llmguard:drift_bad:learned{scope="version", signal=~"errors|tool_errors"} + 1) * 0.5) / (llmguard:drift_total:learned{scope="version",
      signal=~"errors|tool_errors"} + 2), 0.999), 0.01) or clamp_min(clamp_max((llmguard:drift_bad:learned{scope="version",
      signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"} + 1 + sqrt(llmguard:drift_bad:learned{scope="version",
      signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"} + 1) * 0.5) / (llmguard:drift_total:learned{scope="version",
      signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"} + 2), 0.999), 0.005) or clamp_min(clamp_max((llmguard:drift_bad:learned{scope="version",
      signal="risky"} + 1 + sqrt(llmguard:drift_bad:learned{scope="version", signal="risky"} + 1) * 0.5) / (llmguard:drift_total:learned{scope="version",
      signal="risky"} + 2), 0.999), 0.005) or clamp_min((llmguard:drift_bad:learned{scope="version", signal=~"latency|run_steps|run_duration"}
      + llmguard:drift_bad:learned{scope="version", signal=~"latency|run_steps|run_duration"} * 2 / sqrt(llmguard:drift_total:learned{scope="version",
      signal=~"latency|run_steps|run_duration"})) / llmguard:drift_total:learned{scope="version", signal=~"latency|run_steps|run_duration"},
      0.25) or clamp_min((llmguard:drift_bad:learned{scope="version", signal=~"cost|run_cost"} + llmguard:drift_bad:learned{scope="version",
      signal=~"cost|run_cost"} * 2 / sqrt(llmguard:drift_total:learned{scope="version", signal=~"cost|run_cost"}))
      / llmguard:drift_total:learned{scope="version", signal=~"cost|run_cost"}, 1e-06)) and on (workflow, signal,
      subject, model, prompt_template) llmguard:drift_age:established) or label_replace((llmguard:drift_age:minutes{scope="version"}
      or (last_over_time(llmguard:drift_total:1m{scope="version"}[30s]) unless on (workflow, signal, subject, model,
      prompt_template) llmguard:drift_age:established)) * 0 + on (workflow, signal, subject, detector_version) group_left
      () (clamp_min(clamp_max((sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:learned{signal="risky",
      scope="version"} and on (workflow, signal, subject, model, prompt_template) llmguard:drift_age:established)
      + 1 + sqrt(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:learned{signal="risky",
      scope="version"} and on (workflow, signal, subject, model, prompt_template) llmguard:drift_age:established)
      + 1) * 0.5) / (sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:learned{signal="risky",
      scope="version"} and on (workflow, signal, subject, model, prompt_template) llmguard:drift_age:established)
      + 2), 0.999), 0.005) < sum by (workflow, signal, subject, detector_version) (llmguard:drift_baseline:expected{signal="risky",
      scope="workflow"}) or sum by (workflow, signal, subject, detector_version) (llmguard:drift_baseline:expected{scope="workflow"})),
      "term", "2", "", ""))
    labels:
      scope: version
  - record: llmguard:drift_score
    expr: clamp_max(min without (term) (sum without (term) ((llmguard:drift_score offset 1m unless ((llmguard:drift_score
      offset 1m unless (present_over_time(llmguard:drift_total:1m[14m30s]) or present_over_time(llmguard:drift_total:1m{signal="risky"}[59m30s])))
      and on (workflow, signal, subject) last_over_time(llmguard:drift_total:1m{scope="workflow"}[30s]))) * 0.9996528381
      or label_replace(clamp_min(last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s])
      * 0.006 - clamp_min(last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s]) * 0.006
      - (clamp_min(last_over_time(llmguard:drift_bad:1m{signal=~"parse|schema|run_checks"}[30s]) - last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s])
      * llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"} - 20, 0) * 0.15 + 0.2), 0) + 0.2 - clamp_min(last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s])
      * 0.006 - clamp_min(last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s]) * 0.006
      - (clamp_min(last_over_time(llmguard:drift_bad:1m{signal=~"parse|schema|run_checks"}[30s]) - last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s])
      * llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"} - 20, 0) * 0.15 + 0.2), 0) + 0.2 - (last_over_time(llmguard:drift_bad:1m{signal=~"parse|schema|run_checks"}[30s])
      * ln(0.1 / (last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s]) * llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"}
      + 0.1) * 2 + 2.6) - last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s]) * ln((0.1
      / (last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s]) * llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"}
      + 0.1) * -0.35 + 1.35) / (1 / llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"} + (0.1 /
      (last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s]) * llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"}
      + 0.1) * -0.35 + 1.35) - 1) * (0.1 / (last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s])
      * llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"} + 0.1) * 2 + 2.6 - 1) + 1)) / clamp_min(last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s])
      * (1.35 / (1 / llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"} + 1.35 - 1)) / 40, 1) /
      (ln(llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"} * 0 + on (workflow, signal, detector_version,
      scope) group_left () count by (workflow, signal, detector_version, scope) (llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"}))
      + (0.1 / (last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s]) * llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"}
      + 0.1) * -2.5 + 8.5)), 0), -0.15) or clamp_min(clamp_max((last_over_time(llmguard:drift_bad:1m{signal=~"errors|tool_errors"}[30s])
      * 0.955511445 - last_over_time(llmguard:drift_total:1m{signal=~"errors|tool_errors"}[30s]) * ln(1.35 / (1
      / llmguard:drift_baseline:expected{signal=~"errors|tool_errors"} + 1.35 - 1) * 1.6 + 1)) / clamp_min(last_over_time(llmguard:drift_total:1m{signal=~"errors|tool_errors"}[30s])
      * (1.35 / (1 / llmguard:drift_baseline:expected{signal=~"errors|tool_errors"} + 1.35 - 1)) / 4, 1) / (ln(llmguard:drift_baseline:expected{signal=~"errors|tool_errors"}
      * 0 + on (workflow, signal, detector_version, scope) group_left () count by (workflow, signal, detector_version,
      scope) (llmguard:drift_baseline:expected{signal=~"errors|tool_errors"})) + 8.5), 0.2), -0.15) or clamp_min(clamp_max((last_over_time(llmguard:drift_bad:1m{signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"}[30s])
      * 0.955511445 - last_over_time(llmguard:drift_total:1m{signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"}[30s])
      * ln(1.35 / (1 / llmguard:drift_baseline:expected{signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"}
      + 1.35 - 1) * 1.6 + 1)) / clamp_min(last_over_time(llmguard:drift_total:1m{signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"}[30s])
      * (1.35 / (1 / llmguard:drift_baseline:expected{signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"}
      + 1.35 - 1)) / 1, 1) / (ln(llmguard:drift_baseline:expected{signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"}
      * 0 + on (workflow, signal, detector_version, scope) group_left () count by (workflow, signal, detector_version,
      scope) (llmguard:drift_baseline:expected{signal=~"refusals|checks|leaks|edits|fields|judge|run_failures"}))
      + 8.5), 0.2), -0.15) or clamp_min(clamp_max((last_over_time(llmguard:drift_bad:1m{signal="risky"}[30s]) *
      0.5877866649 - last_over_time(llmguard:drift_total:1m{signal="risky"}[30s]) * ln(1.15 / (1 / llmguard:drift_baseline:expected{signal="risky"}
      + 1.15 - 1) * 0.8 + 1)) / clamp_min(last_over_time(llmguard:drift_total:1m{signal="risky"}[30s]) * (1.15 /
      (1 / llmguard:drift_baseline:expected{signal="risky"} + 1.15 - 1)) / 1, 1) / (ln(llmguard:drift_baseline:expected{signal="risky"}
      * 0 + on (workflow, signal, detector_version, scope) group_left () count by (workflow, signal, detector_version,
      scope) (llmguard:drift_baseline:expected{signal="risky"})) + 8.5), 0.2), -0.15) or clamp_min(clamp_max((last_over_time(llmguard:drift_bad:1m{signal=~"latency|run_steps|run_duration"}[30s])
      / llmguard:drift_baseline:expected{signal=~"latency|run_steps|run_duration"} * 0.3333333333 * 0.955511445
      - last_over_time(llmguard:drift_total:1m{signal=~"latency|run_steps|run_duration"}[30s]) * 0.4976042773) /
      clamp_min(last_over_time(llmguard:drift_total:1m{signal=~"latency|run_steps|run_duration"}[30s]) * 0.4029850746
      / 1, 1) / (ln(llmguard:drift_baseline:expected{signal=~"latency|run_steps|run_duration"} * 0 + on (workflow,
      signal, detector_version, scope) group_left () count by (workflow, signal, detector_version, scope) (llmguard:drift_baseline:expected{signal=~"latency|run_steps|run_duration"}))
      + 8.5), 0.2), -0.15) or clamp_min(clamp_max((last_over_time(llmguard:drift_bad:1m{signal=~"cost|run_cost"}[30s])
      / llmguard:drift_baseline:expected{signal=~"cost|run_cost"} * 0.3333333333 * 0.955511445 - last_over_time(llmguard:drift_total:1m{signal=~"cost|run_cost"}[30s])
      * 0.4976042773) / clamp_min(last_over_time(llmguard:drift_total:1m{signal=~"cost|run_cost"}[30s]) * 0.4029850746
      / 1, 1) / (ln(llmguard:drift_baseline:expected{signal=~"cost|run_cost"} * 0 + on (workflow, signal, detector_version,
      scope) group_left () count by (workflow, signal, detector_version, scope) (llmguard:drift_baseline:expected{signal=~"cost|run_cost"}))
      + 8.5), 0.2), -0.15), "term", "2", "", "")) or label_replace(clamp_min(sum_over_time(llmguard:drift_bad:1m{signal=~"parse|schema|run_checks"}[3m30s])
      - sum_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[3m30s]) * llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"}
      - 6, 0) * 0.12 + 0.31 + (llmguard:drift_score{signal=~"parse|schema|run_checks"} offset 4m or llmguard:drift_baseline:expected{signal=~"parse|schema|run_checks"}
      * 0) and last_over_time(llmguard:drift_total:1m{signal=~"parse|schema|run_checks"}[30s]), "term", "2", "",
      "")), 1.5) > 0.01 unless on (workflow, signal, subject, scope) min by (workflow, signal, subject, scope) (llmguard:drift_age:minutes{scope="workflow"}
      or last_over_time(llmguard:drift_total:1m{scope="workflow"}[30s]) * 0) < 1440 < max by (workflow, signal,
      subject, scope) (llmguard:drift_age:minutes{scope="workflow"})
  - record: llmguard:drift_bad:recent
    expr: sum without (term) (llmguard:drift_bad:recent offset 1m * (llmguard:drift_bad:recent offset 1m * 0 + on
      (workflow, signal, subject, detector_version) group_left () clamp_max(sum by (workflow, signal, subject, detector_version)
      (llmguard:drift_total:recent offset 1m), 200) / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent
      offset 1m)) or label_replace(last_over_time(llmguard:drift_bad:1m{scope="version"}[30s]), "term", "2", "",
      "")) and on (workflow, signal, subject, detector_version) llmguard:drift_score
  - record: llmguard:drift_total:recent
    expr: sum without (term) (llmguard:drift_total:recent offset 1m * (llmguard:drift_total:recent offset 1m * 0
      + on (workflow, signal, subject, detector_version) group_left () clamp_max(sum by (workflow, signal, subject,
      detector_version) (llmguard:drift_total:recent offset 1m), 200) / sum by (workflow, signal, subject, detector_version)
      (llmguard:drift_total:recent offset 1m)) or label_replace(last_over_time(llmguard:drift_total:1m{scope="version"}[30s]),
      "term", "2", "", "")) and on (workflow, signal, subject, detector_version) llmguard:drift_score
  - record: llmguard:drift_evidence:failures
    expr: (llmguard:drift_baseline:expected{scope="version"} and on (workflow, signal, subject, detector_version)
      (llmguard:drift_score >= 1 unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before
      offset 1m)) and llmguard:drift_total:recent
    labels:
      part: baseline
  - record: llmguard:drift_evidence:failures
    expr: (llmguard:drift_bad:recent and sum without (part) (llmguard:drift_evidence:failures{part="baseline"}))
      / sum without (part) (llmguard:drift_evidence:failures{part="baseline", signal=~"latency|cost|run_steps|run_cost|run_duration"})
      * 0.5 or (llmguard:drift_bad:recent and sum without (part) (llmguard:drift_evidence:failures{part="baseline"}))
      * 1
    labels:
      part: observed
  - record: llmguard:drift_evidence:failures
    expr: llmguard:drift_total:recent * sum without (part) (llmguard:drift_evidence:failures{part="baseline"}) /
      sum without (part) (llmguard:drift_evidence:failures{part="baseline", signal=~"latency|cost|run_steps|run_cost|run_duration"})
      * 0.5 or llmguard:drift_total:recent * sum without (part) (llmguard:drift_evidence:failures{part="baseline"})
      * 1
    labels:
      part: expected
  - record: llmguard:drift_incident:before
    expr: (llmguard:drift_incident:before offset 1m and on (workflow, signal, subject, detector_version) llmguard:drift_score
      > 0.2) or on (workflow, signal, subject, detector_version) (sum by (workflow, signal, subject, detector_version,
      model, prompt_template) (topk by (workflow, signal, subject, detector_version) (1, (llmguard:drift_score{scope="version"}
      or llmguard:drift_total:recent * 0) + (llmguard:drift_bad:recent - llmguard:drift_total:recent * sum without
      (part) (llmguard:drift_evidence:failures{part="baseline"})) * 1e-06) and ((sum without (part) (llmguard:drift_evidence:failures{part="observed"})
      * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject, detector_version)
      (sum without (part) (llmguard:drift_evidence:failures{part="observed"})) - sum without (part) (llmguard:drift_evidence:failures{part="observed"})
      - (sum without (part) (llmguard:drift_evidence:failures{part="expected"}) * 0 + on (workflow, signal, subject,
      detector_version) group_left () sum by (workflow, signal, subject, detector_version) (sum without (part) (llmguard:drift_evidence:failures{part="expected"}))
      - sum without (part) (llmguard:drift_evidence:failures{part="expected"})) - 0.5) * sum without (part) (llmguard:drift_evidence:failures{part="expected"})
      < (sum without (part) (llmguard:drift_evidence:failures{part="observed"}) - sum without (part) (llmguard:drift_evidence:failures{part="expected"}))
      * (sum without (part) (llmguard:drift_evidence:failures{part="expected"}) * 0 + on (workflow, signal, subject,
      detector_version) group_left () sum by (workflow, signal, subject, detector_version) (sum without (part) (llmguard:drift_evidence:failures{part="expected"}))
      - sum without (part) (llmguard:drift_evidence:failures{part="expected"})) * 0.3333333333 and (((sum without
      (part) (llmguard:drift_evidence:failures{part="baseline"}) unless on (workflow, signal, subject, model, prompt_template)
      llmguard:drift_age:established) unless (llmguard:drift_total:learned{scope="version"} > llmguard:drift_total:recent
      and llmguard:drift_bad:learned{scope="version"} < llmguard:drift_total:learned{scope="version"} * (llmguard:drift_bad:recent
      / llmguard:drift_total:recent + sum without (part) (llmguard:drift_evidence:failures{part="baseline"}) * 3)
      / 4)) or (sqrt(sum without (part) (llmguard:drift_evidence:failures{part="observed"}) * (sum without (part)
      (llmguard:drift_evidence:failures{part="expected"}) / (sum without (part) (llmguard:drift_evidence:failures{part="expected"})
      * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject, detector_version)
      (sum without (part) (llmguard:drift_evidence:failures{part="expected"}))) * -1 + 1)) - sqrt((sum without (part)
      (llmguard:drift_evidence:failures{part="observed"}) * 0 + on (workflow, signal, subject, detector_version)
      group_left () sum by (workflow, signal, subject, detector_version) (sum without (part) (llmguard:drift_evidence:failures{part="observed"}))
      - sum without (part) (llmguard:drift_evidence:failures{part="observed"}) + 1) * (sum without (part) (llmguard:drift_evidence:failures{part="expected"})
      / (sum without (part) (llmguard:drift_evidence:failures{part="expected"}) * 0 + on (workflow, signal, subject,
      detector_version) group_left () sum by (workflow, signal, subject, detector_version) (sum without (part) (llmguard:drift_evidence:failures{part="expected"}))))))
      * 2 >= 2))) or on (workflow, signal, subject, detector_version) sum by (workflow, signal, subject, detector_version)
      (llmguard:drift_score >= 1 unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before
      offset 1m)) * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal,
      subject, detector_version) (llmguard:drift_bad:learned{scope="workflow"} / llmguard:drift_total:learned{scope="workflow"})
  - record: llmguard:drift_baseline:best
    expr: last_over_time(llmguard:drift_baseline:best[119m30s] offset 1m) * 1.000020527 < (llmguard:drift_baseline:expected{scope="workflow"}
      and llmguard:drift_age:minutes{scope="workflow"} >= 1440) or (llmguard:drift_baseline:expected{scope="workflow"}
      and llmguard:drift_age:minutes{scope="workflow"} >= 1440)
  - record: llmguard:drift_decay:rate
    expr: llmguard:drift_bad:learned{scope="workflow"} / llmguard:drift_total:learned{scope="workflow"} and (clamp_max((llmguard:drift_bad:learned{scope="workflow",
      signal=~"parse|schema|errors|refusals|checks|leaks|edits|fields|risky|judge|run_checks|tool_errors|run_failures"}
      + 1 + sqrt(llmguard:drift_bad:learned{scope="workflow", signal=~"parse|schema|errors|refusals|checks|leaks|edits|fields|risky|judge|run_checks|tool_errors|run_failures"}
      + 1) * -1.5) / (llmguard:drift_total:learned{scope="workflow", signal=~"parse|schema|errors|refusals|checks|leaks|edits|fields|risky|judge|run_checks|tool_errors|run_failures"}
      + 2), 0.999) > 1.5 / (1 / llmguard:drift_baseline:best{scope="workflow", signal=~"parse|schema|errors|refusals|checks|leaks|edits|fields|risky|judge|run_checks|tool_errors|run_failures"}
      + 1.5 - 1) or (clamp_max((llmguard:drift_bad:learned{scope="workflow", signal=~"parse|schema|errors|refusals|checks|leaks|edits|fields|risky|judge|run_checks|tool_errors|run_failures"}
      + 1 + sqrt(llmguard:drift_bad:learned{scope="workflow", signal=~"parse|schema|errors|refusals|checks|leaks|edits|fields|risky|judge|run_checks|tool_errors|run_failures"}
      + 1) * -1.5) / (llmguard:drift_total:learned{scope="workflow", signal=~"parse|schema|errors|refusals|checks|leaks|edits|fields|risky|judge|run_checks|tool_errors|run_failures"}
      + 2), 0.999) > 1.35 / (1 / llmguard:drift_baseline:best{scope="workflow", signal=~"parse|schema|errors|refusals|checks|leaks|edits|fields|risky|judge|run_checks|tool_errors|run_failures"}
      + 1.35 - 1) and llmguard:drift_decay:rate offset 1m) or ((llmguard:drift_bad:learned{scope="workflow", signal=~"latency|cost|run_steps|run_cost|run_duration"}
      + llmguard:drift_bad:learned{scope="workflow", signal=~"latency|cost|run_steps|run_cost|run_duration"} * -6
      / sqrt(llmguard:drift_total:learned{scope="workflow", signal=~"latency|cost|run_steps|run_cost|run_duration"}))
      / llmguard:drift_total:learned{scope="workflow", signal=~"latency|cost|run_steps|run_cost|run_duration"} >
      llmguard:drift_baseline:best{scope="workflow", signal=~"latency|cost|run_steps|run_cost|run_duration"} * 1.285714286
      or ((llmguard:drift_bad:learned{scope="workflow", signal=~"latency|cost|run_steps|run_cost|run_duration"}
      + llmguard:drift_bad:learned{scope="workflow", signal=~"latency|cost|run_steps|run_cost|run_duration"} * -6
      / sqrt(llmguard:drift_total:learned{scope="workflow", signal=~"latency|cost|run_steps|run_cost|run_duration"}))
      / llmguard:drift_total:learned{scope="workflow", signal=~"latency|cost|run_steps|run_cost|run_duration"} >
      llmguard:drift_baseline:best{scope="workflow", signal=~"latency|cost|run_steps|run_cost|run_duration"} * 1.208955224
      and llmguard:drift_decay:rate offset 1m)))
  - alert: LLMGuardParseFailures
    expr: llmguard:drift_incident:before{signal="parse"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="parse"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="parse"}), 0.001)
    labels:
      severity: page
      kind: drift
    annotations:
      summary: 'Parse failures in {{ $labels.workflow }}: {{ $value | humanizePercentage }}, up from {{ with printf
        `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q},
        0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . |
        value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template }} Most to blame:
        prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=parse&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardParseFailures"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=parse&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardParseFailures"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardparsefailures
  - alert: LLMGuardSchemaFailures
    expr: llmguard:drift_incident:before{signal="schema"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="schema"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="schema"}), 0.001)
    labels:
      severity: page
      kind: drift
    annotations:
      summary: 'Schema failures in {{ $labels.workflow }}: {{ $value | humanizePercentage }}, up from {{ with printf
        `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q},
        0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . |
        value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template }} Most to blame:
        prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=schema&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSchemaFailures"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=schema&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSchemaFailures"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardschemafailures
  - alert: LLMGuardCallErrors
    expr: llmguard:drift_incident:before{signal="errors"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="errors"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="errors"}), 0.001)
    labels:
      severity: page
      kind: drift
    annotations:
      summary: 'Call errors in {{ $labels.workflow }}: {{ $value | humanizePercentage }}, up from {{ with printf
        `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q},
        0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . |
        value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template }} Most to blame:
        prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=errors&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardCallErrors"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=errors&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardCallErrors"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardcallerrors
  - alert: LLMGuardRefusals
    expr: llmguard:drift_incident:before{signal="refusals"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="refusals"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="refusals"}), 0.001)
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Refusals in {{ $labels.workflow }}: {{ $value | humanizePercentage }}, up from {{ with printf `round(llmguard:drift_incident:before{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | humanizePercentage }}{{ end }}.{{ if or $labels.model
        $labels.prompt_template }} Most to blame: prompt template {{ $labels.prompt_template }} on {{ $labels.model
        }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=refusals&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRefusals"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=refusals&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRefusals"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardrefusals
  - alert: LLMGuardCheckFailures
    expr: llmguard:drift_incident:before{signal="checks"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="checks"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="checks"}), 0.001)
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Failures of the check {{ $labels.subject }} in {{ $labels.workflow }}: {{ $value | humanizePercentage
        }}, up from {{ with printf `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template
        }} Most to blame: prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=checks&subject={{
        $labels.subject | urlquery }}&at={{ with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q,
        subject=%[3]q, alertname="LLMGuardCheckFailures"}) or vector(time())` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=checks&subject={{
        $labels.subject | urlquery }}&since={{ with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, alertname="LLMGuardCheckFailures"}) or vector(time())) - 3600, 0)` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{
        end }}{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardcheckfailures
  - alert: LLMGuardSuspectedLeaks
    expr: llmguard:drift_incident:before{signal="leaks"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="leaks"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="leaks"}), 0.001)
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Suspected leaks in {{ $labels.workflow }}: {{ $value | humanizePercentage }}, up from {{ with printf
        `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q},
        0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . |
        value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template }} Most to blame:
        prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=leaks&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSuspectedLeaks"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=leaks&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSuspectedLeaks"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardsuspectedleaks
  - alert: LLMGuardEdits
    expr: llmguard:drift_incident:before{signal="edits"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="edits"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="edits"}), 0.001)
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Edits and rejections in {{ $labels.workflow }}: {{ $value | humanizePercentage }}, up from {{ with
        printf `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q},
        0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . |
        value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template }} Most to blame:
        prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=edits&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardEdits"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=edits&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardEdits"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardedits
  - alert: LLMGuardFieldEdits
    expr: llmguard:drift_incident:before{signal="fields"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="fields"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="fields"}), 0.001)
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Edits of the field {{ $labels.subject }} in {{ $labels.workflow }}: {{ $value | humanizePercentage
        }}, up from {{ with printf `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template
        }} Most to blame: prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=fields&subject={{
        $labels.subject | urlquery }}&at={{ with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q,
        subject=%[3]q, alertname="LLMGuardFieldEdits"}) or vector(time())` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=fields&subject={{
        $labels.subject | urlquery }}&since={{ with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, alertname="LLMGuardFieldEdits"}) or vector(time())) - 3600, 0)` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{
        end }}{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardfieldedits
  - alert: LLMGuardRiskyVerdicts
    expr: llmguard:drift_incident:before{signal="risky"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="risky"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="risky"}), 0.001)
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Risky verdicts in {{ $labels.workflow }}: {{ $value | humanizePercentage }}, up from {{ with printf
        `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q},
        0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . |
        value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template }} Most to blame:
        prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=risky&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRiskyVerdicts"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=risky&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRiskyVerdicts"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardriskyverdicts
  - alert: LLMGuardJudgeScores
    expr: llmguard:drift_incident:before{signal="judge"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="judge"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="judge"}), 0.001)
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Marks lost on the criterion {{ $labels.subject }} in {{ $labels.workflow }}: {{ $value | humanizePercentage
        }}, up from {{ with printf `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template
        }} Most to blame: prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=judge&subject={{
        $labels.subject | urlquery }}&at={{ with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q,
        subject=%[3]q, alertname="LLMGuardJudgeScores"}) or vector(time())` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=judge&subject={{
        $labels.subject | urlquery }}&since={{ with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, alertname="LLMGuardJudgeScores"}) or vector(time())) - 3600, 0)` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{
        end }}{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardjudgescores
  - alert: LLMGuardLatency
    expr: llmguard:drift_incident:before{signal="latency"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="latency"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="latency"})
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Mean latency in {{ $labels.workflow }}: {{ $value | printf `%.3g s` }}, up from {{ with printf `llmguard:drift_incident:before{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, detector_version=%[4]q}` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.3g s` }}{{ end }}.{{ if or $labels.model $labels.prompt_template
        }} Most to blame: prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=latency&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardLatency"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=latency&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardLatency"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardlatency
  - alert: LLMGuardCostPerCall
    expr: llmguard:drift_incident:before{signal="cost"} * 0 + on (workflow, signal, subject, detector_version) group_left
      () sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="cost"}) / sum by
      (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="cost"})
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Cost per call in {{ $labels.workflow }}: {{ $value | printf `$%.3g` }}, up from {{ with printf `llmguard:drift_incident:before{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, detector_version=%[4]q}` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `$%.3g` }}{{ end }}.{{ if or $labels.model $labels.prompt_template
        }} Most to blame: prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=cost&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardCostPerCall"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=cost&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardCostPerCall"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardcostpercall
  - alert: LLMGuardRunCheckFailures
    expr: llmguard:drift_incident:before{signal="run_checks"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="run_checks"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="run_checks"}),
      0.001)
    labels:
      severity: page
      kind: drift
    annotations:
      summary: 'Failures of the run check {{ $labels.subject }} in {{ $labels.workflow }}: {{ $value | humanizePercentage
        }}, up from {{ with printf `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template
        }} Most to blame: prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=run_checks&subject={{
        $labels.subject | urlquery }}&at={{ with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q,
        subject=%[3]q, alertname="LLMGuardRunCheckFailures"}) or vector(time())` $labels.workflow $labels.signal
        $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=run_checks&subject={{
        $labels.subject | urlquery }}&since={{ with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, alertname="LLMGuardRunCheckFailures"}) or vector(time())) - 3600, 0)` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{
        end }}{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardruncheckfailures
  - alert: LLMGuardToolErrors
    expr: llmguard:drift_incident:before{signal="tool_errors"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="tool_errors"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="tool_errors"}),
      0.001)
    labels:
      severity: page
      kind: drift
    annotations:
      summary: 'Errors of the tool {{ $labels.subject }} in {{ $labels.workflow }}: {{ $value | humanizePercentage
        }}, up from {{ with printf `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template
        }} Most to blame: prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=tool_errors&subject={{
        $labels.subject | urlquery }}&at={{ with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q,
        subject=%[3]q, alertname="LLMGuardToolErrors"}) or vector(time())` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=tool_errors&subject={{
        $labels.subject | urlquery }}&since={{ with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, alertname="LLMGuardToolErrors"}) or vector(time())) - 3600, 0)` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{
        end }}{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardtoolerrors
  - alert: LLMGuardRunFailures
    expr: llmguard:drift_incident:before{signal="run_failures"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="run_failures"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="run_failures"}),
      0.001)
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Unsuccessful runs in {{ $labels.workflow }}: {{ $value | humanizePercentage }}, up from {{ with
        printf `round(llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q},
        0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . |
        value | humanizePercentage }}{{ end }}.{{ if or $labels.model $labels.prompt_template }} Most to blame:
        prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=run_failures&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRunFailures"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=run_failures&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRunFailures"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardrunfailures
  - alert: LLMGuardRunSteps
    expr: llmguard:drift_incident:before{signal="run_steps"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="run_steps"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="run_steps"})
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Mean run length in {{ $labels.workflow }}: {{ $value | printf `%.3g steps` }}, up from {{ with printf
        `llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q}` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.3g steps`
        }}{{ end }}.{{ if or $labels.model $labels.prompt_template }} Most to blame: prompt template {{ $labels.prompt_template
        }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=run_steps&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRunSteps"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=run_steps&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRunSteps"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardrunsteps
  - alert: LLMGuardRunCost
    expr: llmguard:drift_incident:before{signal="run_cost"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="run_cost"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="run_cost"})
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Cost per run in {{ $labels.workflow }}: {{ $value | printf `$%.3g` }}, up from {{ with printf `llmguard:drift_incident:before{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, detector_version=%[4]q}` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `$%.3g` }}{{ end }}.{{ if or $labels.model $labels.prompt_template
        }} Most to blame: prompt template {{ $labels.prompt_template }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=run_cost&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRunCost"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=run_cost&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRunCost"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardruncost
  - alert: LLMGuardRunDuration
    expr: llmguard:drift_incident:before{signal="run_duration"} * 0 + on (workflow, signal, subject, detector_version)
      group_left () sum by (workflow, signal, subject, detector_version) (llmguard:drift_bad:recent{signal="run_duration"})
      / sum by (workflow, signal, subject, detector_version) (llmguard:drift_total:recent{signal="run_duration"})
    labels:
      severity: ticket
      kind: drift
    annotations:
      summary: 'Mean run duration in {{ $labels.workflow }}: {{ $value | printf `%.3g s` }}, up from {{ with printf
        `llmguard:drift_incident:before{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q}` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.3g s` }}{{
        end }}.{{ if or $labels.model $labels.prompt_template }} Most to blame: prompt template {{ $labels.prompt_template
        }} on {{ $labels.model }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=run_duration&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRunDuration"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=run_duration&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardRunDuration"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardrunduration
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="parse"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="parse"}), 0.001)
    labels:
      severity: ticket
      kind: drift
      signal: parse
    annotations:
      summary: 'Parse failures in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last day, slowly
        up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=parse&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=parse&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="schema"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="schema"}),
      0.001)
    labels:
      severity: ticket
      kind: drift
      signal: schema
    annotations:
      summary: 'Schema failures in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last day,
        slowly up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=schema&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=schema&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="errors"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="errors"}),
      0.001)
    labels:
      severity: ticket
      kind: drift
      signal: errors
    annotations:
      summary: 'Call errors in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last day, slowly
        up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=errors&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=errors&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="refusals"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="refusals"}),
      0.001)
    labels:
      severity: ticket
      kind: drift
      signal: refusals
    annotations:
      summary: 'Refusals in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last day, slowly
        up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=refusals&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=refusals&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="checks"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="checks"}),
      0.001)
    labels:
      severity: ticket
      kind: drift
      signal: checks
    annotations:
      summary: 'Failures of the check {{ $labels.subject }} in {{ $labels.workflow }}: {{ $value | humanizePercentage
        }} over the last day, slowly up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=checks&subject={{
        $labels.subject | urlquery }}&at={{ with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q,
        subject=%[3]q, alertname="LLMGuardSlowDecay"}) or vector(time())` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=checks&subject={{
        $labels.subject | urlquery }}&since={{ with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"}) or vector(time())) - 86400, 0)` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{
        end }}{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="leaks"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="leaks"}), 0.001)
    labels:
      severity: ticket
      kind: drift
      signal: leaks
    annotations:
      summary: 'Suspected leaks in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last day,
        slowly up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=leaks&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=leaks&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="edits"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="edits"}), 0.001)
    labels:
      severity: ticket
      kind: drift
      signal: edits
    annotations:
      summary: 'Edits and rejections in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last
        day, slowly up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=edits&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=edits&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="fields"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="fields"}),
      0.001)
    labels:
      severity: ticket
      kind: drift
      signal: fields
    annotations:
      summary: 'Edits of the field {{ $labels.subject }} in {{ $labels.workflow }}: {{ $value | humanizePercentage
        }} over the last day, slowly up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=fields&subject={{
        $labels.subject | urlquery }}&at={{ with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q,
        subject=%[3]q, alertname="LLMGuardSlowDecay"}) or vector(time())` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=fields&subject={{
        $labels.subject | urlquery }}&since={{ with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"}) or vector(time())) - 86400, 0)` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{
        end }}{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="risky"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="risky"}), 0.001)
    labels:
      severity: ticket
      kind: drift
      signal: risky
    annotations:
      summary: 'Risky verdicts in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last day, slowly
        up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=risky&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=risky&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="judge"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="judge"}), 0.001)
    labels:
      severity: ticket
      kind: drift
      signal: judge
    annotations:
      summary: 'Marks lost on the criterion {{ $labels.subject }} in {{ $labels.workflow }}: {{ $value | humanizePercentage
        }} over the last day, slowly up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=judge&subject={{
        $labels.subject | urlquery }}&at={{ with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q,
        subject=%[3]q, alertname="LLMGuardSlowDecay"}) or vector(time())` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=judge&subject={{
        $labels.subject | urlquery }}&since={{ with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"}) or vector(time())) - 86400, 0)` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{
        end }}{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="latency"} unless
      on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="latency"})
    labels:
      severity: ticket
      kind: drift
      signal: latency
    annotations:
      summary: 'Mean latency in {{ $labels.workflow }}: {{ $value | printf `%.3g s` }} over the last day, slowly
        up from {{ with printf `llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q}`
        $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value |
        printf `%.3g s` }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=latency&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=latency&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="cost"} unless
      on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="cost"})
    labels:
      severity: ticket
      kind: drift
      signal: cost
    annotations:
      summary: 'Cost per call in {{ $labels.workflow }}: {{ $value | printf `$%.3g` }} over the last day, slowly
        up from {{ with printf `llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q}`
        $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value |
        printf `$%.3g` }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=cost&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=cost&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="run_checks"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="run_checks"}),
      0.001)
    labels:
      severity: ticket
      kind: drift
      signal: run_checks
    annotations:
      summary: 'Failures of the run check {{ $labels.subject }} in {{ $labels.workflow }}: {{ $value | humanizePercentage
        }} over the last day, slowly up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=run_checks&subject={{
        $labels.subject | urlquery }}&at={{ with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q,
        subject=%[3]q, alertname="LLMGuardSlowDecay"}) or vector(time())` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=run_checks&subject={{
        $labels.subject | urlquery }}&since={{ with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"}) or vector(time())) - 86400, 0)` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{
        end }}{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="tool_errors"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="tool_errors"}),
      0.001)
    labels:
      severity: ticket
      kind: drift
      signal: tool_errors
    annotations:
      summary: 'Errors of the tool {{ $labels.subject }} in {{ $labels.workflow }}: {{ $value | humanizePercentage
        }} over the last day, slowly up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=tool_errors&subject={{
        $labels.subject | urlquery }}&at={{ with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q,
        subject=%[3]q, alertname="LLMGuardSlowDecay"}) or vector(time())` $labels.workflow $labels.signal $labels.subject
        $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=tool_errors&subject={{
        $labels.subject | urlquery }}&since={{ with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"}) or vector(time())) - 86400, 0)` $labels.workflow
        $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value | printf `%.0f` }}{{
        end }}{{ with $labels.prompt_template }}&prompt_template={{ . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: round(sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="run_failures"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="run_failures"}),
      0.001)
    labels:
      severity: ticket
      kind: drift
      signal: run_failures
    annotations:
      summary: 'Unsuccessful runs in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last day,
        slowly up from {{ with printf `round(llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}, 0.001)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | humanizePercentage }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=run_failures&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=run_failures&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="run_steps"} unless
      on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="run_steps"})
    labels:
      severity: ticket
      kind: drift
      signal: run_steps
    annotations:
      summary: 'Mean run length in {{ $labels.workflow }}: {{ $value | printf `%.3g steps` }} over the last day,
        slowly up from {{ with printf `llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q,
        detector_version=%[4]q}` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query
        }}{{ first . | value | printf `%.3g steps` }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=run_steps&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=run_steps&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="run_cost"} unless
      on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="run_cost"})
    labels:
      severity: ticket
      kind: drift
      signal: run_cost
    annotations:
      summary: 'Cost per run in {{ $labels.workflow }}: {{ $value | printf `$%.3g` }} over the last day, slowly
        up from {{ with printf `llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q}`
        $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value |
        printf `$%.3g` }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=run_cost&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=run_cost&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardSlowDecay
    expr: sum by (workflow, signal, subject, detector_version) (llmguard:drift_decay:rate{signal="run_duration"}
      unless on (workflow, signal, subject, detector_version) llmguard:drift_incident:before{signal="run_duration"})
    labels:
      severity: ticket
      kind: drift
      signal: run_duration
    annotations:
      summary: 'Mean run duration in {{ $labels.workflow }}: {{ $value | printf `%.3g s` }} over the last day, slowly
        up from {{ with printf `llmguard:drift_baseline:best{workflow=%[1]q, signal=%[2]q, subject=%[3]q, detector_version=%[4]q}`
        $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{ first . | value |
        printf `%.3g s` }}{{ end }}.'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=run_duration&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=run_duration&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardSlowDecay"})
        or vector(time())) - 86400, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardslowdecay
  - alert: LLMGuardConfirmedLeak
    expr: sum by (workflow, model, prompt_template) ((max_over_time(llmguard_leaks_total{certainty="confirmed"}[14m30s])
      unless (present_over_time(llmguard_leaks_total{certainty="confirmed"}[119m30s] offset 15m) or resets(llmguard_leaks_total{certainty="confirmed"}[14m30s])
      > 0)) or increase(llmguard_leaks_total{certainty="confirmed"}[15m30s])) > 0
    labels:
      severity: page
      kind: leak
    annotations:
      summary: 'Confirmed leaks in replies of {{ $labels.workflow }}: {{ $value | printf `%.0f` }}.{{ if or $labels.model
        $labels.prompt_template }} Most to blame: prompt template {{ $labels.prompt_template }} on {{ $labels.model
        }}.{{ end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=leaks&subject=confirmed&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardConfirmedLeak"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=leaks&subject=confirmed&since={{
        with printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardConfirmedLeak"})
        or vector(time())) - 900, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version |
        query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardconfirmedleak
  - alert: LLMGuardMostlyFailing
    expr: round(sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_bad:1m{scope="workflow", signal="parse"}[59m30s]))
      / sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_total:1m{scope="workflow", signal="parse"}[59m30s]))
      and ((sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_bad:1m{scope="workflow", signal="parse"}[59m30s]))
      - sqrt(sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_bad:1m{scope="workflow", signal="parse"}[59m30s]))
      * 0.5) * 2) / sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_total:1m{scope="workflow",
      signal="parse"}[59m30s])) > 0.5 and sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_total:1m{scope="workflow",
      signal="parse"}[59m30s])) >= 20), 0.001)
    labels:
      severity: ticket
      kind: objective
      signal: parse
    annotations:
      summary: 'Parse failures in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last hour,
        against a limit of 50%.{{ with printf `(topk(1, sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) and (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) - (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5 * 0 + on (workflow, signal, subject, detector_version)
        group_left () sum by (workflow, signal, subject, detector_version) (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) - 0.5) * (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5) < (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) * (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5 * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) - sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5) * 0.3333333333) and (sqrt(sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5 / (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5 * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5)) * -1 + 1)) - sqrt((sum by (workflow, model,
        prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) + 1) * (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5 / (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5 * 0 + on (workflow, signal, subject, detector_version)
        group_left () sum by (workflow, signal, subject, detector_version) (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5))))) * 2 >= 2` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}
        Most to blame: prompt template {{ first . | label `prompt_template` }} on {{ first . | label `model` }}.{{
        end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=parse&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardMostlyFailing"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=parse&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardMostlyFailing"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardmostlyfailing
  - alert: LLMGuardMostlyFailing
    expr: round(sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_bad:1m{scope="workflow", signal="schema"}[59m30s]))
      / sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_total:1m{scope="workflow", signal="schema"}[59m30s]))
      and ((sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_bad:1m{scope="workflow", signal="schema"}[59m30s]))
      - sqrt(sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_bad:1m{scope="workflow", signal="schema"}[59m30s]))
      * 0.5) * 2) / sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_total:1m{scope="workflow",
      signal="schema"}[59m30s])) > 0.5 and sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_total:1m{scope="workflow",
      signal="schema"}[59m30s])) >= 20), 0.001)
    labels:
      severity: ticket
      kind: objective
      signal: schema
    annotations:
      summary: 'Schema failures in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last hour,
        against a limit of 50%.{{ with printf `(topk(1, sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) and (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) - (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5 * 0 + on (workflow, signal, subject, detector_version)
        group_left () sum by (workflow, signal, subject, detector_version) (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) - 0.5) * (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5) < (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) * (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5 * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) - sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5) * 0.3333333333) and (sqrt(sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5 / (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5 * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5)) * -1 + 1)) - sqrt((sum by (workflow, model,
        prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) + 1) * (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5 / (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5 * 0 + on (workflow, signal, subject, detector_version)
        group_left () sum by (workflow, signal, subject, detector_version) (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5))))) * 2 >= 2` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}
        Most to blame: prompt template {{ first . | label `prompt_template` }} on {{ first . | label `model` }}.{{
        end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=schema&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardMostlyFailing"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=schema&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardMostlyFailing"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardmostlyfailing
  - alert: LLMGuardMostlyFailing
    expr: round(sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_bad:1m{scope="workflow", signal="errors"}[59m30s]))
      / sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_total:1m{scope="workflow", signal="errors"}[59m30s]))
      and ((sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_bad:1m{scope="workflow", signal="errors"}[59m30s]))
      - sqrt(sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_bad:1m{scope="workflow", signal="errors"}[59m30s]))
      * 0.5) * 2) / sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_total:1m{scope="workflow",
      signal="errors"}[59m30s])) > 0.5 and sum by (workflow, signal, subject) (sum_over_time(llmguard:drift_total:1m{scope="workflow",
      signal="errors"}[59m30s])) >= 20), 0.001)
    labels:
      severity: ticket
      kind: objective
      signal: errors
    annotations:
      summary: 'Call errors in {{ $labels.workflow }}: {{ $value | humanizePercentage }} over the last hour, against
        a limit of 50%.{{ with printf `(topk(1, sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) and (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) - (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5 * 0 + on (workflow, signal, subject, detector_version)
        group_left () sum by (workflow, signal, subject, detector_version) (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) - 0.5) * (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5) < (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) * (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5 * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5) - sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5) * 0.3333333333) and (sqrt(sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5 / (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5 * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5)) * -1 + 1)) - sqrt((sum by (workflow, model,
        prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0 + on (workflow, signal, subject, detector_version) group_left () sum by (workflow, signal, subject,
        detector_version) (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))) - sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_bad:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) + 1) * (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5 / (sum by (workflow, model, prompt_template) (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q,
        signal=%[2]q, subject=%[3]q, scope="version"}[59m30s])) * 0.5 * 0 + on (workflow, signal, subject, detector_version)
        group_left () sum by (workflow, signal, subject, detector_version) (sum by (workflow, model, prompt_template)
        (sum_over_time(llmguard:drift_total:1m{workflow=%[1]q, signal=%[2]q, subject=%[3]q, scope="version"}[59m30s]))
        * 0.5))))) * 2 >= 2` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}
        Most to blame: prompt template {{ first . | label `prompt_template` }} on {{ first . | label `model` }}.{{
        end }}'
      incident_url: http://localhost:8788/alerts/explain?workflow={{ $labels.workflow | urlquery }}&signal=errors&at={{
        with printf `min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardMostlyFailing"})
        or vector(time())` $labels.workflow $labels.signal $labels.subject $labels.detector_version | query }}{{
        first . | value | printf `%.0f` }}{{ end }}
      calls_url: http://localhost:8788/calls?workflow={{ $labels.workflow | urlquery }}&signal=errors&since={{ with
        printf `clamp_min((min by () (ALERTS_FOR_STATE{workflow=%[1]q, signal=%[2]q, subject=%[3]q, alertname="LLMGuardMostlyFailing"})
        or vector(time())) - 3600, 0)` $labels.workflow $labels.signal $labels.subject $labels.detector_version
        | query }}{{ first . | value | printf `%.0f` }}{{ end }}{{ with $labels.prompt_template }}&prompt_template={{
        . | urlquery }}{{ end }}
      dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow={{ $labels.workflow | urlquery }}
      runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardmostlyfailing

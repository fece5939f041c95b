# promtool test rules exporters/prometheus/tests/*.yml
# Each workflow is one case. Most make 200 calls a minute, of which 2% fail, and regressions start in minute 31.
rule_files: [../rules/*.yml]
evaluation_interval: 1m
group_eval_order: [llmguard.drift, llmguard.monitor, llmguard.rates]

tests:
  - name: a new prompt template that fails pages immediately, and the page ends after a rollback
    interval: 1m
    input_series:
      - series: llmguard_checks_total{workflow="a&b",model="m",prompt_template="v1",check="parse",outcome="pass"}
        values: 0+196x30 5880+0x4 6076+196x30
      - series: llmguard_checks_total{workflow="a&b",model="m",prompt_template="v1",check="parse",outcome="fail"}
        values: 0+4x30 120+0x4 124+4x30
      # Its series first appear above 0.
      - series: llmguard_checks_total{workflow="a&b",model="m",prompt_template="v2",check="parse",outcome="pass"}
        values: _x31 170+170x4 850+0x30
      - series: llmguard_checks_total{workflow="a&b",model="m",prompt_template="v2",check="parse",outcome="fail"}
        values: _x31 30+30x4 150+0x30
    alert_rule_test:
      - { eval_time: 30m, alertname: LLMGuardParseFailures }
      - eval_time: 31m
        alertname: LLMGuardParseFailures
        exp_alerts:
          - exp_labels: { severity: page, kind: drift, signal: parse, workflow: a&b, model: m, prompt_template: v2 }
            exp_annotations:
              summary: "Parse failures in a&b: 15%, up from 2%. Most to blame: prompt template v2 on m."
              incident_url: http://localhost:8788/alerts/explain?workflow=a%26b&signal=parse&at=1860
              calls_url: http://localhost:8788/calls?workflow=a%26b&signal=parse&since=0&prompt_template=v2
              dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow=a%26b
              runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardparsefailures
      - { eval_time: 55m, alertname: LLMGuardParseFailures }
    promql_expr_test:
      - expr: llmguard:parse_failure_rate:5m{prompt_template="v2"}
        eval_time: 35m
        exp_samples:
          - { labels: 'llmguard:parse_failure_rate:5m{workflow="a&b",model="m",prompt_template="v2"}', value: 0.15 }

  - name: a failing tool is named, and no version is when both fail alike
    interval: 1m
    input_series:
      - series: llmguard_tool_results_total{workflow="w",prompt_template="v1",tool="search",outcome="ok"}
        values: 0+50x80
      - series: llmguard_tool_results_total{workflow="w",prompt_template="v1",tool="issue refund",outcome="ok"}
        values: 0+49x70 3455+25x9
      - series: llmguard_tool_results_total{workflow="w",prompt_template="v1",tool="issue refund",outcome="error"}
        values: 0+1x70 95+25x9
      - series: llmguard_tool_results_total{workflow="w",prompt_template="v2",tool="issue refund",outcome="ok"}
        values: 0+49x70 3455+25x9
      - series: llmguard_tool_results_total{workflow="w",prompt_template="v2",tool="issue refund",outcome="error"}
        values: 0+1x70 95+25x9
    alert_rule_test:
      - eval_time: 80m
        alertname: LLMGuardToolErrors
        exp_alerts:
          - exp_labels: { severity: page, kind: drift, signal: tool_errors, workflow: w, subject: issue refund }
            exp_annotations:
              summary: "Errors of the tool issue refund in w: 50%, up from 2%."
              incident_url: http://localhost:8788/alerts/explain?workflow=w&signal=tool_errors&subject=issue+refund&at=4560
              calls_url: http://localhost:8788/calls?workflow=w&signal=tool_errors&subject=issue+refund&since=960
              dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow=w
              runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardtoolerrors

  - name: restarts, gaps, replicas, repeated failures and short histories
    interval: 1m
    input_series:
      - series: llmguard_checks_total{workflow="restart",check="parse",outcome="pass"}
        values: 0+196x30 196+196x40
      - series: llmguard_checks_total{workflow="restart",check="parse",outcome="fail"}
        values: 0+4x30 4+4x40

      - series: llmguard_checks_total{workflow="gap",check="parse",outcome="pass"}
        values: 0+196x20 stale _x19 8036+196x30
      - series: llmguard_checks_total{workflow="gap",check="parse",outcome="fail"}
        values: 0+4x20 stale _x19 164+4x30

      # Pod a is replaced by b, which fails.
      - series: llmguard_checks_total{workflow="replicas",instance="a",check="parse",outcome="pass"}
        values: 0+196x30 stale
      - series: llmguard_checks_total{workflow="replicas",instance="a",check="parse",outcome="fail"}
        values: 0+4x30 stale
      - series: llmguard_checks_total{workflow="replicas",instance="b",check="parse",outcome="pass"}
        values: _x31 170+170x40
      - series: llmguard_checks_total{workflow="replicas",instance="b",check="parse",outcome="fail"}
        values: _x31 30+30x40

      - series: llmguard_checks_total{workflow="never_failed",check="parse",outcome="pass"}
        values: 0+200x70
      - series: llmguard_checks_total{workflow="never_failed",check="parse",outcome="fail"}
        values: _x31 10+10x40

      - series: llmguard_checks_total{workflow="first_failures",check="parse",outcome="pass"}
        values: 0+200x70
      - series: llmguard_checks_total{workflow="first_failures",check="parse",outcome="fail"}
        values: _x31 4+0x40

      # It has no history, and one call in five has always failed.
      - series: llmguard_checks_total{workflow="new",check="parse",outcome="pass"}
        values: _x20 160+160x50
      - series: llmguard_checks_total{workflow="new",check="parse",outcome="fail"}
        values: _x20 40+40x50

      # One caller sends 100 bad inputs a minute, for 20 minutes.
      - series: llmguard_checks_total{workflow="flood",check="parse",outcome="pass"}
        values: 0+196x70
      - series: llmguard_checks_total{workflow="flood",check="parse",outcome="fail"}
        values: 0+4x30 224+104x19 2204+4x20
      - series: llmguard_repeat_failures_total{workflow="flood",check="parse"}
        values: _x31 97+100x19 1997+0x20

      # One caller makes nearly all the calls, and keeps failing.
      - series: llmguard_checks_total{workflow="one_caller",check="parse",outcome="pass"}
        values: 0+196x30 5881+1x40
      - series: llmguard_checks_total{workflow="one_caller",check="parse",outcome="fail"}
        values: 0+4x30 319+199x40
      - series: llmguard_repeat_failures_total{workflow="one_caller",check="parse"}
        values: _x31 196+199x40
    promql_expr_test:
      - expr: sum by (workflow) (count_over_time(ALERTS{severity="page"}[2h]))
        eval_time: 70m
        exp_samples: # The minutes for which each has paged.
          - { labels: '{workflow="replicas"}', value: 40 }
          - { labels: '{workflow="never_failed"}', value: 38 }
          - { labels: '{workflow="one_caller"}', value: 10 }
      - expr: sum by (workflow) (sum_over_time(llmguard:drift_total:1m{scope="workflow",workflow=~"restart|gap|replicas"}[2h]))
        eval_time: 70m
        exp_samples: # Every call is counted once.
          - { labels: '{workflow="restart"}', value: 14000 }
          - { labels: '{workflow="gap"}', value: 14000 }
          - { labels: '{workflow="replicas"}', value: 14000 }

  - name: scrapes every 15 seconds give the same page
    interval: 15s
    input_series:
      - series: llmguard_checks_total{workflow="w",check="parse",outcome="pass"}
        values: 0+49x120 5922+42x8
      - series: llmguard_checks_total{workflow="w",check="parse",outcome="fail"}
        values: 0+1x120 128+8x8
    promql_expr_test:
      - expr: sum(count_over_time(ALERTS{severity="page"}[1h]))
        eval_time: 31m
        exp_samples: [{ labels: "{}", value: 1 }]

  - name: one confirmed leak pages, even from a pod's first scrape, and a workflow failing from its first call is a ticket
    interval: 1m
    input_series:
      - series: llmguard_leaks_total{workflow="w",model="m",prompt_template="v1",certainty="confirmed"}
        values: _x2 1+0x20
      - series: llmguard_checks_total{workflow="w",model="m",prompt_template="v1",check="parse",outcome="fail"}
        values: 0+10x20
    alert_rule_test:
      - eval_time: 2m
        alertname: LLMGuardConfirmedLeak
        exp_alerts:
          - exp_labels: { severity: page, kind: leak, workflow: w, model: m, prompt_template: v1 }
            exp_annotations:
              summary: "Confirmed leaks in replies of w: 1. Most to blame: prompt template v1 on m."
              incident_url: http://localhost:8788/alerts/explain?workflow=w&signal=leaks&subject=confirmed&at=120
              calls_url: http://localhost:8788/calls?workflow=w&signal=leaks&subject=confirmed&since=0&prompt_template=v1
              dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow=w
              runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardconfirmedleak
      - eval_time: 3m
        alertname: LLMGuardMostlyFailing
        exp_alerts:
          - exp_labels: { severity: ticket, kind: objective, signal: parse, workflow: w }
            exp_annotations:
              summary: "Parse failures in w: 100% over the last hour, against a limit of 50%."
              incident_url: http://localhost:8788/alerts/explain?workflow=w&signal=parse&at=120
              calls_url: http://localhost:8788/calls?workflow=w&signal=parse&since=0
              dashboard_url: http://localhost:3000/d/llmguard-workflow?var-workflow=w
              runbook_url: http://localhost:3000/d/llmguard-runbook#llmguardmostlyfailing
      - { eval_time: 19m, alertname: LLMGuardConfirmedLeak }

  - name: edit rates and risk are recorded by name
    interval: 1m
    input_series:
      - { series: 'llmguard_feedback_total{workflow="w",outcome="accepted"}', values: 0+6x3 }
      - { series: 'llmguard_feedback_total{workflow="w",outcome="edited"}', values: 0+2x3 }
      - { series: 'llmguard_field_feedback_total{workflow="w",field="price",outcome="kept"}', values: 0+4x3 }
      - { series: 'llmguard_field_feedback_total{workflow="w",field="price",outcome="edited"}', values: 0+4x3 }
      - { series: 'llmguard_field_feedback_total{workflow="w",field="side",outcome="kept"}', values: 0+8x3 }
      - { series: 'llmguard_risk_score_sum{workflow="w"}', values: 0+1x3 }
      - { series: 'llmguard_risk_score_count{workflow="w"}', values: 0+8x3 }
    promql_expr_test:
      - expr: '{__name__=~"llmguard:.*:1h"}'
        eval_time: 3m
        exp_samples:
          - { labels: 'llmguard:edit_rate:1h{workflow="w"}', value: 0.25 }
          - { labels: 'llmguard:field_edit_rate:1h{workflow="w",field="price"}', value: 0.5 }
          - { labels: 'llmguard:field_edit_rate:1h{workflow="w",field="side"}', value: 0 }
          - { labels: 'llmguard:risk_score:1h{workflow="w"}', value: 0.125 }

# Sends one page per incident. Until the two receivers have a destination, alerts appear only in Alertmanager.
route:
  receiver: tickets
  group_by: [workflow, kind]
  group_wait: 2m # Long enough for a page to arrive and inhibit its tickets.
  group_interval: 1h
  repeat_interval: 24h
  routes:
    - matchers: [severity="page"]
      receiver: pager
      group_wait: 10s
      group_interval: 5m
      repeat_interval: 4h
      routes:
        # A provider's outage affects every workflow at once.
        - matchers: [alertname="LLMGuardCallErrors"]
          group_by: [alertname]
          group_wait: 1m

receivers:
  - name: pager
    # webhook_configs: [{ url: "https://example.com/pages" }]
  - name: tickets
    # webhook_configs: [{ url: "https://example.com/tickets" }]

# A leak is never inhibited.
inhibit_rules:
  # A failing prompt also causes drift in edits, scores and cost, and breaches objectives.
  - source_matchers: [severity="page", kind="drift"]
    target_matchers: [severity="ticket", kind="drift"]
    equal: [workflow]
  - source_matchers: [severity="page", kind="drift"]
    target_matchers: [kind="objective"]
    equal: [workflow]
  # A rise in parse failures usually comes with a rise in schema failures.
  - source_matchers: [alertname="LLMGuardParseFailures"]
    target_matchers: [alertname="LLMGuardSchemaFailures"]
    equal: [workflow]
  - source_matchers: [alertname="LLMGuardConfirmedLeak"]
    target_matchers: [alertname="LLMGuardSuspectedLeaks"]
    equal: [workflow]
  - source_matchers: [alertname="LLMGuardJudgeBudgetSpent"]
    target_matchers: [alertname="LLMGuardJudgingStopped"]

site_name: llmguard
site_description: A production monitor for LLM features

theme:
  name: material
  font: false # The pages load nothing from another origin.
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            filters: ["!^_", "!^(add_call|get_outermost|has_ended|has_exited|scope|app|describe|exit_code)$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Start: [tutorial.md, demo.md, settings.md]
  - Connect an application: [wrapper.md, providers.md, frameworks.md, sidecar.md, ingest.md, feedback.md]
  - Check answers: [checks.md, runs.md, hallucination.md, judge.md, scan.md]
  - Be on call: [signals.md, alerts.md, dashboards.md, explain.md, runbook.md, ui.md, search.md]
  - Improve quality: [review.md, calibration.md, evals.md, experiments.md]
  - Operate: [privacy.md, scale-out.md, deploy.md]
  - Reference:
      - reference/api.md
      - reference/settings.md
      - reference/commands.md
      - reference/metrics.md
      - reference/checks.md
      - reference/alerts.md
      - reference/http.md
      - reference/formats.md
  - About: [benchmarks.md, architecture.md]

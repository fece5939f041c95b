apiVersion: 1
providers:
  - name: llmguard
    folder: llmguard
    type: file
    options:
      path: /var/lib/grafana/dashboards/llmguard

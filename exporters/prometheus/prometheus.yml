# The host names are those of deploy/'s Compose file. In your own Prometheus, add `rule_files` and scrape your apps.
global:
  scrape_interval: 15s # The rules work with any interval up to a minute.
  evaluation_interval: 1m

rule_files:
  - rules/*.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

# Scrape every replica by its own address: through a load balancer, their counters would look like resets.
scrape_configs:
  - job_name: llmguard-sidecar
    dns_sd_configs:
      - { names: [sidecar], type: A, port: 9464 }

  - job_name: llmguard-ingest
    dns_sd_configs:
      - { names: [ingest], type: A, port: 4318 }

  - job_name: llmguard-worker
    dns_sd_configs:
      - { names: [worker], type: A, port: 9464 }

  # An app that calls llmguard.wrap() serves the metrics with its own:
  # - job_name: llmguard-app
  #   static_configs:
  #     - targets: [app:8000]

  # Jobs that set `push_gateway`:
  # - job_name: llmguard-pushed
  #   honor_labels: true
  #   static_configs:
  #     - targets: [pushgateway:9091]

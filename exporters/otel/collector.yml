# For the OpenTelemetry Collector's contrib distribution. It takes llmguard's spans over OTLP and scrapes its metrics.
#   TRACES_ENDPOINT         an OTLP/HTTP back end, such as http://tempo:4318
#   REMOTE_WRITE_ENDPOINT   where the rules run, such as http://prometheus:9090/api/v1/write
#   SCRAPE_TARGET           host:port of one process's metrics; list every replica
#   OTLP_HOST               0.0.0.0 in a container
# Don't let Prometheus scrape the same processes as well: each call would count twice.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:OTLP_HOST:-localhost}:4317
      http:
        endpoint: ${env:OTLP_HOST:-localhost}:4318
  prometheus:
    config:
      scrape_configs:
        - job_name: llmguard
          scrape_interval: 15s
          static_configs:
            - targets: ["${env:SCRAPE_TARGET:-localhost:9464}"]

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 400
  batch:
    timeout: 2s

exporters:
  otlphttp:
    endpoint: ${env:TRACES_ENDPOINT}
  prometheusremotewrite:
    endpoint: ${env:REMOTE_WRITE_ENDPOINT}

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlphttp]
    metrics:
      receivers: [prometheus]
      processors: [memory_limiter, batch]
      exporters: [prometheusremotewrite]

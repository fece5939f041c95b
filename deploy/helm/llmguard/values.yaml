image:
  repository: llmguard # Build deploy/Dockerfile, and push it to your registry.
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# The name of an existing Secret. Its keys:
#   store       the postgresql:// URL
#   ui-tokens   name:token,name:token for the web pages
#   judge-key   optional; the workers' OPENAI_API_KEY
#   ingest-token  with `ingest.enabled`, the bearer token of the OTLP receiver
secretName: llmguard

# llmguard.toml, for the workers, the web pages and the sidecars.
settings: |
  sample_rate = 0.05
# Files that the settings name, such as schemas: {trade.schema.json: "…"}
files: {}
# Further variables for every llmguard container, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: []

nodeSelector: {}
tolerations: []

worker:
  replicas: 2
  resources:
    requests: { cpu: 250m, memory: 512Mi }
    limits: { cpu: "1", memory: 1Gi } # One core scores about 4 answers a second: add replicas for more.

ui:
  enabled: true
  replicas: 1
  args: [] # Such as [--allow-host, llmguard.example.com]
  resources:
    requests: { cpu: 50m, memory: 192Mi }
    limits: { cpu: "1", memory: 512Mi }

# The OTLP/HTTP receiver, for apps that already export OpenTelemetry.
ingest:
  enabled: false
  resources:
    requests: { cpu: 100m, memory: 320Mi } # With the background process, which takes about 110 MB.
    limits: { cpu: "1", memory: 1Gi }

sidecar:
  upstream: https://api.openai.com/v1
  resources:
    requests: { cpu: 100m, memory: 256Mi } # With the background process.
    limits: { cpu: "1", memory: 1Gi }

# An app with the sidecar in its pod, to copy from. It needs Kubernetes 1.29 or later.
exampleApp:
  enabled: false
  image: your-app:1.0

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects, such as {release: NAME}.
podMonitor:
  enabled: true
  labels: {}
  interval: 30s
  namespaceSelector: {} # For sidecars in other namespaces: {any: true}
prometheusRule:
  enabled: true
  labels: {}

# ConfigMaps, which Grafana's dashboard loader finds by this label.
dashboards:
  enabled: true
  labels: { grafana_dashboard: "1" }

{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "llmguard.name" . }}
  labels: {{- include "llmguard.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      llmguard/scrape: "true"
  namespaceSelector: {{ toJson .Values.podMonitor.namespaceSelector }}
  podMetricsEndpoints:
    - port: llmguard
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        # The alert on a target that is down looks for jobs whose names begin with llmguard.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_container_name]
          regex: (?:llmguard-)?(.+)
          replacement: llmguard-$1
          targetLabel: job
{{- end }}

apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "llmguard.name" . }}
  labels: {{- include "llmguard.labels" . | nindent 4 }}
data: {{- merge (dict "llmguard.toml" .Values.settings) .Values.files | toYaml | nindent 2 }}

{{- if .Values.prometheusRule.enabled }}
{{- range $path, $_ := .Files.Glob "files/rules/*.yml" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "llmguard.name" $ }}-{{ base $path | trimPrefix "llmguard." | trimSuffix ".yml" }}
  labels: {{- include "llmguard.labels" $ | nindent 4 }}
    {{- with $.Values.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- $.Files.Get $path | nindent 2 }}
{{- else }}
{{- fail "files/rules is a link into the repository: use a checkout with symbolic links, or a `helm package` of one" }}
{{- end }}
{{- end }}

{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "llmguard.name" $ }}-dashboard-{{ base $path | trimPrefix "llmguard-" | trimSuffix ".json" }}
  labels: {{- include "llmguard.labels" $ | nindent 4 }}
    {{- with $.Values.dashboards.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data: {{- ($.Files.Glob $path).AsConfig | nindent 2 }}
{{- else }}
{{- fail "files/dashboards is a link into the repository: use a checkout with symbolic links, or a `helm package` of one" }}
{{- end }}
{{- end }}

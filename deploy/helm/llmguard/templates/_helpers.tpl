{{- define "llmguard.name" -}}
{{- ternary .Release.Name (printf "%s-llmguard" .Release.Name) (contains "llmguard" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "llmguard.selector" -}}
app.kubernetes.io/name: llmguard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "llmguard.labels" -}}
{{ include "llmguard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A Deployment up to its pod's labels. Parameters: `root`, `component` and `replicas`. */}}
{{- define "llmguard.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "llmguard.name" .root }}-{{ .component }}
  labels: {{- include "llmguard.labels" .root | nindent 4 }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels: {{- include "llmguard.selector" .root | nindent 6 }}
      app.kubernetes.io/component: {{ .component }}
  template:
    metadata:
      annotations:
        # Settings are read at start-up, so a change must replace the pods.
        checksum/settings: {{ list .root.Values.settings .root.Values.files | toJson | sha256sum | quote }}
      labels: {{- include "llmguard.labels" .root | nindent 8 }}
        app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "llmguard.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
volumes:
  - name: llmguard-settings
    configMap:
      name: {{ include "llmguard.name" . }}
{{- end }}

{{/* The fields that all llmguard containers share. `env` comes last, so that a template can append to it. */}}
{{- define "llmguard.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
volumeMounts:
  - { name: llmguard-settings, mountPath: /etc/llmguard, readOnly: true }
startupProbe:
  httpGet: { path: /healthz, port: llmguard }
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150 # Time for a migration.
readinessProbe:
  httpGet: { path: /healthz, port: llmguard }
  timeoutSeconds: 5
livenessProbe:
  httpGet: { path: /healthz, port: llmguard }
  timeoutSeconds: 5
  failureThreshold: 6
env:
  {{- with .Values.env }}{{ toYaml . | nindent 2 }}{{ end }}
  - { name: LLMGUARD_CONFIG, value: /etc/llmguard/llmguard.toml }
  - name: LLMGUARD_STORE
    valueFrom:
      secretKeyRef: { name: {{ .Values.secretName | quote }}, key: store }
{{- end }}

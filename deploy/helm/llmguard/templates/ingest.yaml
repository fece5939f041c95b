{{- if .Values.ingest.enabled }}
{{- /* One replica, because all spans and log records of a trace must reach the same process. */}}
{{ include "llmguard.deployment" (dict "root" . "component" "ingest" "replicas" 1) }}
        llmguard/scrape: "true"
    spec:
      {{- include "llmguard.pod" . | nindent 6 }}
      containers:
        - name: llmguard-ingest
          args: [ingest, --host, 0.0.0.0, --port, "4318"]
          ports:
            - { name: llmguard, containerPort: 4318 }
          resources: {{- toYaml .Values.ingest.resources | nindent 12 }}
          {{- include "llmguard.container" . | nindent 10 }}
            - name: LLMGUARD_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ .Values.secretName | quote }}, key: ingest-token }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "llmguard.name" . }}-ingest
  labels: {{- include "llmguard.labels" . | nindent 4 }}
spec:
  selector: {{- include "llmguard.selector" . | nindent 4 }}
    app.kubernetes.io/component: ingest
  ports:
    - { name: otlp-http, port: 4318, targetPort: llmguard }
{{- end }}

{{- if .Values.ui.enabled }}
{{ include "llmguard.deployment" (dict "root" . "component" "ui" "replicas" .Values.ui.replicas) }}
    spec:
      {{- include "llmguard.pod" . | nindent 6 }}
      containers:
        - name: llmguard-ui
          args: {{ concat (list "ui" "--host" "0.0.0.0" "--port" "8788") .Values.ui.args | toJson }}
          ports:
            - { name: llmguard, containerPort: 8788 }
          resources: {{- toYaml .Values.ui.resources | nindent 12 }}
          {{- include "llmguard.container" . | nindent 10 }}
            # Optional if a proxy authenticates users. Without tokens or a proxy, `llmguard ui` exits.
            - name: LLMGUARD_UI_TOKENS
              valueFrom:
                secretKeyRef: { name: {{ .Values.secretName | quote }}, key: ui-tokens, optional: true }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "llmguard.name" . }}-ui
  labels: {{- include "llmguard.labels" . | nindent 4 }}
spec:
  selector: {{- include "llmguard.selector" . | nindent 4 }}
    app.kubernetes.io/component: ui
  ports:
    - { name: http, port: 8788, targetPort: llmguard }
{{- end }}

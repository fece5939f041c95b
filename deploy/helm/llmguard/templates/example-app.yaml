{{- if .Values.exampleApp.enabled }}
{{ include "llmguard.deployment" (dict "root" . "component" "example" "replicas" 1) }}
        llmguard/scrape: "true"
    spec:
      {{- include "llmguard.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 100 # The app's 30, then 60 for streams and 10 for the flush.
      initContainers:
        # With this restart policy, it starts before the app and is stopped after it.
        - name: llmguard-sidecar
          restartPolicy: Always
          # The proxy is on the pod's loopback. Only /metrics and /healthz are exposed to the cluster.
          args: [serve, --upstream, {{ .Values.sidecar.upstream | quote }}, --port, "8787", --admin-port, "9464"]
          ports:
            - { name: llmguard, containerPort: 9464 }
          resources: {{- toYaml .Values.sidecar.resources | nindent 12 }}
          {{- include "llmguard.container" . | nindent 10 }}
      containers:
        - name: app
          image: {{ .Values.exampleApp.image | quote }}
          env:
            - { name: OPENAI_BASE_URL, value: "http://127.0.0.1:8787/v1" }
{{- end }}

{{ include "llmguard.deployment" (dict "root" . "component" "worker" "replicas" .Values.worker.replicas) }}
        llmguard/scrape: "true"
    spec:
      {{- include "llmguard.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 30
      containers:
        - name: llmguard-worker
          args: [worker, --admin-port, "9464"]
          ports:
            - { name: llmguard, containerPort: 9464 }
          resources: {{- toYaml .Values.worker.resources | nindent 12 }}
          {{- include "llmguard.container" . | nindent 10 }}
            - name: OPENAI_API_KEY
              valueFrom:
                secretKeyRef: { name: {{ .Values.secretName | quote }}, key: judge-key, optional: true }

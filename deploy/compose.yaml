# Fill in .env from .env.example, then: docker compose up --build
# With `--profile demo`, a simulated provider and simulated traffic fill the dashboards.
name: llmguard

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  # The sidecar logs a line for each call.
  logging: { driver: local }

x-image: &image
  <<: *service
  build: { context: .., dockerfile: deploy/Dockerfile }
  read_only: true
  cap_drop: [ALL]

x-llmguard: &llmguard
  <<: *image
  volumes: ["./llmguard.toml:/etc/llmguard/llmguard.toml:ro"]
  depends_on:
    postgres: { condition: service_healthy }

x-environment: &environment
  LLMGUARD_CONFIG: /etc/llmguard/llmguard.toml
  LLMGUARD_STORE: postgresql://llmguard@postgres:5432/llmguard
  # Not in the URL, where some characters would need escaping.
  PGPASSWORD: ${LLMGUARD_POSTGRES_PASSWORD:?set it in deploy/.env}

x-healthcheck: &healthcheck
  test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9464/healthz')"]
  interval: 10s
  start_period: 30s

services:
  sidecar:
    <<: *llmguard
    command: [serve, --host, 0.0.0.0, --port, "8787", --admin-port, "9464"]
    environment:
      <<: *environment
      LLMGUARD_UPSTREAM: ${LLMGUARD_UPSTREAM:-http://demo-provider:8000/v1}
      LLMGUARD_TOKEN: ${LLMGUARD_TOKEN:?set it in deploy/.env}
    ports: ["127.0.0.1:8787:8787"]
    healthcheck: *healthcheck
    stop_grace_period: 75s # Streams get 60 seconds, and the flush 10.

  ingest:
    <<: *llmguard
    command: [ingest, --host, 0.0.0.0, --port, "4318"]
    environment:
      <<: *environment
      LLMGUARD_TOKEN: ${LLMGUARD_TOKEN:?set it in deploy/.env}
    ports: ["127.0.0.1:4318:4318"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:4318/healthz')"]
    stop_grace_period: 30s

  # To add replicas: docker compose up --scale worker=3
  worker:
    <<: *llmguard
    command: [worker, --admin-port, "9464"]
    environment:
      <<: *environment
      OPENAI_API_KEY: ${OPENAI_API_KEY:-}
    healthcheck: *healthcheck
    stop_grace_period: 30s

  ui:
    <<: *llmguard
    command: [ui, --host, 0.0.0.0, --port, "8788"]
    environment:
      <<: *environment
      LLMGUARD_UI_TOKENS: ${LLMGUARD_UI_TOKENS:?set it in deploy/.env}
    ports: ["127.0.0.1:8788:8788"]

  postgres:
    <<: *service
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: llmguard
      POSTGRES_PASSWORD: ${LLMGUARD_POSTGRES_PASSWORD:?set it in deploy/.env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Use TCP, because the temporary server that initializes the volume listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=llmguard]
      interval: 2s
      retries: 30

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=35d
    volumes:
      - ../exporters/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../exporters/prometheus/rules:/etc/prometheus/rules:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    volumes:
      - ../exporters/alertmanager/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${LLMGUARD_GRAFANA_PASSWORD:?set it in deploy/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/llmguard/llmguard-overview.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/var/lib/grafana/dashboards/llmguard:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

  demo-provider:
    <<: *image
    profiles: [demo]
    command: [demo, --provider-only, --host, 0.0.0.0, --port, "8000"]

  demo-traffic:
    <<: *image
    profiles: [demo]
    command: [demo, --traffic-only, --base-url, "http://sidecar:8787/v1"]
    environment:
      LLMGUARD_TOKEN: ${LLMGUARD_TOKEN:?set it in deploy/.env}
    depends_on:
      sidecar: { condition: service_healthy }
      demo-provider: { condition: service_started }

volumes:
  postgres:
  prometheus:
  alertmanager:
  grafana:

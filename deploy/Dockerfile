# From the repository's root: docker build -f deploy/Dockerfile -t llmguard:0.2.0 .
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY llmguard/ llmguard/
RUN python -m venv --without-pip /opt/llmguard \
    && pip --python /opt/llmguard/bin/python install --no-cache-dir ".[compression,local-model,otlp,postgres]"

FROM python:3.11-slim
COPY --from=build /opt/llmguard /opt/llmguard
RUN useradd --uid 10001 --home-dir /data --create-home --shell /usr/sbin/nologin llmguard
ENV PATH=/opt/llmguard/bin:$PATH PYTHONUNBUFFERED=1
# Kubernetes needs a numeric UID to enforce runAsNonRoot.
USER 10001
# The default store is /data/.llmguard/llmguard.db.
WORKDIR /data
EXPOSE 4318 8787 8788 9464
ENTRYPOINT ["llmguard"]
CMD ["--help"]

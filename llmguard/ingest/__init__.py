"""`llmguard ingest`: an OTLP/HTTP receiver that turns the spans of model calls into monitored calls.

It accepts protobuf or JSON, with or without gzip, at `/v1/traces` and `/v1/logs`. It does not accept gRPC.

These instrumentations are supported, as tested with the exports of the given releases:

- OpenTelemetry GenAI (`genai-openai` 1.3b0, `openai-v2` 2.3b0). Content needs
  `OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT` set to `SPAN_ONLY` or `EVENT_ONLY`, or to `true` for `openai-v2`.
  The reply's schema is not recorded.
- OpenInference (OpenAI 0.1.81, LangChain 0.1.94), unless `OPENINFERENCE_HIDE_*` is set.
- OpenLLMetry (OpenAI 0.64.2 and 0.47.3, LangChain 0.62.4), unless `TRACELOOP_TRACE_CONTENT` is `false`. The schema is
  recorded for Chat Completions.
- Logfire 6.3.0, attribute versions 1 and 2. Version 1 records the schema for Chat Completions.
- Pydantic AI 2.85.0, unless `include_content` is `False`.
- Vercel AI SDK 5.0.304 and 7.1.25, unless `recordInputs` or `recordOutputs` is `false`. `generateObject` records the
  schema.

Each field comes from the call's span, its nearest ancestor or the resource. It may also be a key of OpenInference's
`metadata`, the AI SDK's telemetry metadata or OpenLLMetry's association properties.

- Workflow: `llmguard.workflow`; then `gen_ai.agent.name`, `ai.telemetry.functionId`, `traceloop.workflow.name` or the
  name of an OpenInference agent; then `service.name`.
- Prompt template: `llmguard.prompt_template`, `gen_ai.prompt.version`, `llm.prompt_template.version`,
  `traceloop.prompt.version` or `gen_ai.prompt.name`.
- Session: `session.id`, `gen_ai.conversation.id`, `session_id`, `sessionId` or `thread_id`.
- User: `user.id`, `enduser.id`, `user_id` or `userId`.
- Tenant, tag and release: `llmguard.tenant`, `llmguard.tag`, and `llmguard.release` or `service.version`.
- Request parameters: `gen_ai.request.temperature`, `gen_ai.request.max_tokens`, or the instrumentation's own.
- Tool errors: the flags of tool results, and tool spans with an error status, even without content.
- Sources: the last 32 retriever and tool spans of the trace that ended before the call started.

Agent, chain and embedding spans, llmguard's own spans, resent spans and log records without a span are not calls. If
two instrumentations report a call, the inner span counts, or the one with content. Truncated content is inferred from
JSON attributes that do not parse, longest values of equal length, or unterminated JSON of a round length. If only the
prompt is truncated or absent, the checks run, and what it lacks is not a finding.

The response statuses are:

- 200: accepted. `partialSuccess` counts the spans with an invalid trace or span id.
- 400, 415: the body or its compression is invalid; the content type is not OTLP's.
- 401, 403: the token is wrong; the request is from a browser and no token is set.
- 413: the body is over 20 MB, before or after decompression.
- 429, 503, with `Retry-After`: the pipeline or the store is behind; the process is stopping or cannot read the store.

A body of over 2 MB is decoded in batches, and can get a 429 partway; resending it counts each call once. An
acknowledged call is not dropped for a full queue or an unavailable store. SIGTERM stores the held calls, waiting up to
10 seconds. Held calls and trace context are limited to 32 MB, past which the oldest calls stop waiting.
"""

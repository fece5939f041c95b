"""`llmguard serve`: a transparent proxy that records any application's calls in the same pipeline as the wrapper.

It proxies `/v1/*` and `/v1beta/*`, and serves `/llmguard/feedback`, `/llmguard/sources`, `/metrics` and `/healthz`. It
records POSTs to Chat Completions, Responses, `/v1/messages`, `:generateContent` and `:streamGenerateContent`. Other
endpoints and WebSockets pass unrecorded.

Request headers start with `X-LLMGuard-`, are UTF-8 or Latin-1, and never reach the provider. An unknown or unreadable
one does not stop the call, but gives its `request` check the outcome `error`.

- `Workflow`, `Prompt-Template`, `User-Id`, `Session-Id`, `Tenant`, `Tag`: as in `watch`.
- `Run-Id`: any text that the calls of one run share.
- `Release`: the application's version. The default is the sidecar's `release` setting.
- `Schema`: a JSON Schema, in place of the workflow's and the request's.
- `Sources`: a line of text, or a JSON list of texts, `{"text", "id", "tenant"}` objects or other records.
- `Sources-Id`: the id of posted sources.

A W3C `traceparent` gives the call its trace and its span a parent, and is forwarded unchanged.

Response headers have the same prefix. A stream has only the first two. So does a response whose body takes over a
second to follow its headers, under `on_fail = "log"`.

- `Call-Id`: the id for feedback.
- `Problem`: what was wrong with a header, or which limit the request exceeded.
- `Passed`: `true` if every check of a successful response passed.
- `Failed-Checks`: their names, separated by commas.
- `Receipt`: the token for feedback to a sidecar with another store, if it has at most 2,000 characters.

`POST /llmguard/feedback` takes the arguments of `llmguard.feedback` as JSON, with `call_id` or `receipt`. It answers
202, or 400 with the cause. `POST /llmguard/sources` takes `{"sources": [...]}` and answers
`{"id": "…", "expires_in": 600}`. Each use of the id restarts its ten minutes. With `LLMGUARD_TOKEN`, both need it as a
bearer token (401). Without it, both need a loopback `--host`, a loopback `Host` header and no `Origin` (403).

Under `on_fail = "raise"`, a failed check is a 422 with `x-should-retry: false`, or an `error` event in place of a
stream's `[DONE]`; such a stream is requested uncompressed. The error is in the provider's format, and has
`"type": "llmguard_error"`, `"code": "check_failed"`, `call_id`, `failures` (each with `check` and `reason`) and
`reply`. An unreachable upstream is a 502 (`upstream_unreachable`), and a silent one a 504 (`upstream_timeout`).

Bodies, statuses and end-to-end headers pass unchanged, except for header bytes that are not UTF-8. A response gets
`Date`, `Server` and `Content-Type` if it has none. The sidecar keeps no cookie, follows no redirect, connects only to
its upstream, and answers 400 to a path with a `..` segment. Brotli and zstd need the extra `compression`, which is
optional because httpx advertises every installed decoder. Without it, both are removed from `Accept-Encoding`, and a
request body in either gives the `request` check an `error`.

A client that disconnects cancels the upstream request, and the call is `aborted`. It is an `error` of the kind
`timeout` if the upstream had produced no output, apart from keep-alives, for this long:

- With `x-stainless-read-timeout` or `x-stainless-timeout`: 80% of that timeout, but at most 1 s before the first output
  and 10 s within a stream.
- Otherwise: 0.2 s before the first output, and five times the longest earlier pause within a stream, from 0.8 to 5 s.

The limits are:

- 64 MB, decompressed, for a recorded request or response. A larger one passes, and its `request` or `reply` check is an
  `error`. Unrecorded bodies are never buffered.
- 128 request headers of 256 KB each (400), and 32 MB for feedback or sources (413).
- 128 MB of posted sources, past which the least recently used are evicted.
- 64 MB for a WebSocket message, past which the socket is closed.
- Half the hard limit on open files for open streams.
"""

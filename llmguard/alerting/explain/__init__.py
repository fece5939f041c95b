"""Explain a rise of a signal from the stored calls: its causes, its failure patterns, and what changed.

A call is in the window if it started there, so late feedback and scores count with their call. The baseline is the day
before the window, or as long as the window up to 7 days, or 30 days if that has fewer than 500 calls. If the rise began
before the window, or the window has no baseline or dilutes the rise, causes compare the calls before and after the
estimated onset.

A cause is a value, or a pair of values, of these dimensions: `prompt_template`, `model`, `served_model`,
`provider_host`, `release`, `temperature`, `max_tokens`, `tenant`, `user_id`, `tag`, `offered_tool`, `offered_tools`,
`tool`, `tool_error`, and `input_length` in bytes (or else `input_tokens`). Its `kind` is one of these:

- `new_value`: it has no calls in the baseline, and fails more than the other calls.
- `share_grew`: it fails more than the other calls, and has more of the traffic than before.
- `rate_rose`: its rate rose by more than that of the other calls.
- `higher_rate`: it fails more than the other calls, and there is no baseline or the alert is about a fixed limit.

A segment with at least 80% of the excess is a cause even if it was always higher, or has no control group. The calls of
a cause are removed before the search for the next, and values that select the same calls are one cause. P-values have a
weighted Bonferroni correction at a level of 2%. The calls of one user, session or run are a cluster, and sampled scores
are weighted by their inverse sample rate.

Failures in the window are counted exactly. Above 50,000 calls, the total is estimated. Above 8,000, or 2,500 for runs
and judge scores, segments are compared in a sample. Patterns come from at most 500 failures; for a mean, these are the
calls above the baseline's 90th percentile. A template's instructions, schema and tools are masked and stored once an
hour.
"""

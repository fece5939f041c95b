"""Drift detection and alerts, as Prometheus rules and as an evaluator over the store.

Each minute, a signal's CUSUM score gains the evidence that the odds of failure are 3.5 times the baseline's rather than
1.35 times. An alert opens at 1 and ends below 0.2. `risky` tests 2.1 against 1.15, because the detector's false
positives dilute a change, and its baseline spans up to a week, until it has 2,000 answers. With under one expected
failure in ten minutes, `parse`, `schema` and `run_checks` test for a larger rise, which takes fewer failures to show.
Slow decay is a day's level at 1.5 times the odds of its recent best, or 1.3 times a mean.

- A new prompt template or model is also scored by itself against the workflow's past, so a small canary is detected.
  After six hours, its own past counts if that is worse. For `risky`, it stays new until it has 1,000 scored answers or
  is a week old.
- `risky` and the `grounding` check have a baseline for each detector version and recalibration, so changing either
  raises no alert. For a day they are then scored by version only. An alert under the old detector ends an hour after
  its last answer.
- Alerts can open after ten minutes of calls. A baseline from few calls is set high.
- Each process's counter is differenced separately, and a new series counts in full, so restarts lose nothing.
- Without calls, a baseline lasts one to three weeks (`risky`: about three months), and a live alert up to ten days.
- One caller's repeated failures are subtracted, until they have occurred in more than 30 minutes of an hour. So are up
  to 20 repeats within a run, if one process sees them, except for `risky`, `judge` and `grounding`. In a run without
  tools, only consecutive failures are repeats.
- For `parse`, `schema` and `run_checks`, 6 extra failures in four minutes add at most 0.31 to the score, and 20 in one
  minute at most 0.4. One minute opens an alert by itself only with 134 calls and 24 extra failures.
- With many fields, each needs more evidence, so that together they raise no more false alerts than one.

An alert names the worst version if the others rose by less than a third as much, and it either has significantly more
than its share of the failures or is new and was never healthy. Slow decay names none. Prometheus chooses once, when the
alert opens, because a change of labels would page again. The store's alerts are refreshed every minute in a page's
first hour, and otherwise every ten.
"""

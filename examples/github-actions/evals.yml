# Copy to .github/workflows/, and point the paths at your own golden set and prompt.
# The baseline is a run that you accepted and committed.
name: evals

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *" # Nightly, since a provider's model can change while your code does not.

permissions:
  contents: read

jobs:
  golden-set:
    # A pull request from a fork gets no secrets.
    if: github.event.pull_request.head.repo.fork != true
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      LLMGUARD_CONFIG: examples/llmguard.toml
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install . # Your project, which depends on llmguard-monitor.
      - name: Release gates
        env:
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
        run: >-
          llmguard eval examples/trade_extraction/golden.jsonl
          --workflow trade_extraction --prompt examples/trade_extraction/prompt.txt --model gpt-4o-mini
          --out run.json --junit junit.xml --markdown "$GITHUB_STEP_SUMMARY"
      - name: Regression gate
        if: ${{ !cancelled() && hashFiles('run.json') != '' }}
        run: llmguard compare baseline.json run.json --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: eval-run
          path: |
            run.json
            junit.xml

"""The `llmguard` command."""

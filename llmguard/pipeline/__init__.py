"""The path of a call: from its bytes to its checks, its telemetry and its row in the store."""

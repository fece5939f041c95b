"""The `Monitor`, which owns all state, and the default instance that the public functions use."""

from llmguard.runtime.monitor import Monitor, get_default_monitor, init_default_monitor

__all__ = ["Monitor", "get_default_monitor", "init_default_monitor"]

"""Metrics, spans and log events."""

from llmguard.telemetry.core import Telemetry

__all__ = ["Telemetry"]

"""Integrations with provider SDKs and with ASGI applications."""

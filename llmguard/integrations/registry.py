"""`wrap`, and the table of the SDKs that it supports. An SDK is used only if the application has imported it."""

import importlib
from typing import NamedTuple, TypeVar, cast

# genai-prices imports httpx2 on the pipeline's thread, and OpenAI SDK 2 fails if it finds that module half imported.
import httpx2  # noqa: F401

from llmguard._utils.imports import get_loaded_module
from llmguard.errors import InputError
from llmguard.integrations.interceptor import MonitoredClient
from llmguard.runtime import Monitor, get_default_monitor

Client = TypeVar("Client")


class Integration(NamedTuple):
    sdk_module: str
    client_class_names: tuple[str, ...]
    module_name: str  # A module of this package that defines `wrap_client(client, monitor)`.

    def supports_client(self, client: object) -> bool:
        sdk = get_loaded_module(self.sdk_module)
        return sdk is not None and any(isinstance(client, getattr(sdk, name)) for name in self.client_class_names)


INTEGRATIONS = (
    Integration("openai", ("OpenAI", "AsyncOpenAI"), "openai"),
    Integration("anthropic._base_client", ("SyncAPIClient", "AsyncAPIClient"), "anthropic"),
    Integration("google.genai.client", ("Client", "AsyncClient"), "google_genai"),
    Integration("botocore.client", ("BaseClient",), "botocore"),
)


def wrap(client: Client, *, monitor: Monitor | None = None) -> Client:
    """Return a copy of `client` whose model calls are recorded. `client` is not modified.

    Invalid settings raise SettingsError here, and never during a call.

    Args:
        client: A client of the `openai`, `anthropic` or `google-genai` package, or a boto3 `bedrock-runtime` client.
        monitor: The Monitor that records the calls. The default is the one that `configure` and `feedback` use.
    """
    integration = next((integration for integration in INTEGRATIONS if integration.supports_client(client)), None)
    if integration is None:
        supported = "an OpenAI, Anthropic, google-genai or bedrock-runtime client"
        raise InputError(f"client must be {supported}, not {type(client).__name__}")
    monitor = monitor or get_default_monitor()
    if isinstance(client, MonitoredClient) or not monitor.settings.enabled:
        return client
    module = importlib.import_module(f"{__package__}.{integration.module_name}")
    return cast("Client", module.wrap_client(client, monitor))

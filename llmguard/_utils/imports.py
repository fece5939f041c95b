"""Access to libraries that llmguard uses only if the application does."""

import importlib
import sys
from typing import Any


def get_loaded_module(name: str) -> Any:
    """Return the module `name` if it has been imported, else None. Wait if another thread is still importing it."""
    return importlib.import_module(name) if sys.modules.get(name) else None

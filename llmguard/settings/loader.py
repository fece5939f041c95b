"""Load settings. In order of precedence: explicit overrides, `LLMGUARD_*` variables, llmguard.toml."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llmguard._utils.files import read_text_file
from llmguard.errors import SettingsError
from llmguard.settings.models import Settings
from llmguard.settings.workflow import schema_directory

_PREFIX = "LLMGUARD_"
_NON_SETTING_KEYS = ("CONFIG", "TOKEN", "UI_TOKENS", "POSTGRES_PASSWORD", "GRAFANA_PASSWORD", "UPSTREAM")


def get_config_path() -> Path:
    return Path(os.environ.get("LLMGUARD_CONFIG") or "llmguard.toml")


def load_settings(overrides: dict[str, Any] | None = None) -> Settings:
    """Merge the settings file, the environment and `overrides`. Raise SettingsError if a setting is invalid."""
    path = get_config_path()
    file_values = _read_file(path) if os.environ.get("LLMGUARD_CONFIG") or path.exists() else {}
    return _validate_settings(
        merge_tables(merge_tables(file_values, _read_environment()), overrides or {}), path.parent
    )


def load_settings_file(path: Path) -> Settings:
    """Load the settings in `path` only, ignoring the environment."""
    return _validate_settings(_read_file(path), path.parent)


def override_settings(settings: Settings, overrides: dict[str, Any]) -> Settings:
    """Return a copy of `settings` with `overrides` merged in."""
    return _validate_settings(merge_tables(settings.model_dump(by_alias=True, exclude_unset=True), overrides), Path())


def decode_settings(data: bytes) -> Settings:
    """Return the settings that `Settings.to_json` serialized. A Pydantic `schema` has become a JSON Schema."""
    return _validate_settings(json.loads(data), Path())


def merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge nested tables recursively. `schema` is a single value, so it is replaced."""
    merged = dict(base)
    for key, value in overrides.items():
        is_table = isinstance(value, dict) and isinstance(base.get(key), dict) and key != "schema"
        merged[key] = merge_tables(base[key], value) if is_table else value
    return merged


def _validate_settings(values: dict[str, Any], directory: Path) -> Settings:
    token = schema_directory.set(directory)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise SettingsError("; ".join(map(_format_error, error.errors()))) from None
    finally:
        schema_directory.reset(token)


def _read_file(path: Path) -> dict[str, Any]:
    text = read_text_file(path, SettingsError)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None


def _read_environment() -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in os.environ.items():
        key = name.removeprefix(_PREFIX)
        if key == name or not text or key in _NON_SETTING_KEYS or _is_service_link(key):
            continue
        try:
            value: Any = json.loads(text) if text.startswith(("[", "{")) else text
        except ValueError as error:
            raise SettingsError(f"{name} is not valid JSON: {error}") from None
        for part in reversed(key.lower().split("__")):
            value = {part: value}
        values = merge_tables(values, value)
    return values


def _is_service_link(key: str) -> bool:
    """Kubernetes sets variables such as LLMGUARD_UI_SERVICE_HOST in every pod for a Service named llmguard-ui."""
    return "__" not in key and not {"SERVICE", "PORT"}.isdisjoint(key.split("_"))


def _format_error(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"unknown setting `{key}`"
    message = error["msg"].removeprefix("Value error, ")
    return f"setting `{key}`: {message}" if key else str(message)

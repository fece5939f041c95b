"""The base class and field types that all tables of llmguard.toml share."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from llmguard._utils.net import is_http_url, redact_url

Share = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
CASE_INSENSITIVE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def validate_url(url: str) -> str:
    if not is_http_url(url):
        raise ValueError(f"must be an http:// or https:// URL, got {redact_url(url)!r}")
    return url


class Section(BaseModel):
    # `defer_build` keeps `wrap` fast. `hide_input_in_errors` is set because an invalid value may be a secret.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)

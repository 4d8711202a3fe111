"""Settings of metrics, traces and logs. docs/operating/monitoring.md describes them."""

from ipaddress import ip_address
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings

from afm.core.env_variables import AFM_VARIABLES
from afm.core.records import Share


def _fits_a_header(value: SecretStr) -> SecretStr:
    """An HTTP library's own refusal would quote it."""
    text = value.get_secret_value().strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("Must be one line of ASCII")
    return SecretStr(text)


_HeaderValue = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class TelemetrySettings(BaseSettings):
    model_config = AFM_VARIABLES

    metrics_port: int | None = Field(default=None, ge=1, le=65535)
    """The port on which this process serves its metrics to Prometheus. If unset, no metrics are collected."""
    metrics_host: Annotated[str, AfterValidator(lambda host: str(ip_address(host)))] = "127.0.0.1"
    """The IP address on which metrics are served. They need no key, and show the names of all projects and models."""
    traces_url: str = ""
    """The URL to which trace spans are sent as OTLP over HTTP, such as `http://collector:4318/v1/traces`. If unset,
    none are sent."""
    traces_headers: dict[str, _HeaderValue] = Field(default_factory=dict)
    """HTTP headers that are sent with the spans, such as the collector's key, as a JSON object."""
    traces_share: Share = 1.0
    """The share of the traces that start in this process that are sent. A trace that a caller started follows the
    caller's sampling decision."""
    traces_content: bool = False
    """Whether spans include questions, answers, and the arguments and results of tools."""
    log_format: Literal["text", "json"] = "text"
    """The format of the logs. `json` writes one object per line with its trace's id, and adds a line for each served
    episode."""

    @field_validator("traces_url")
    @classmethod
    def _names_a_collector(cls, url: str) -> str:
        if url and not _is_plain_http(url):
            raise ValueError("Must be http[s]://HOST[:PORT]/PATH. A key belongs in AFM_TRACES_HEADERS")
        return url


def _is_plain_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_host and not (parts.query or "@" in parts.netloc)

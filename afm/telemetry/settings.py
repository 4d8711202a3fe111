"""Settings of metrics, traces and logs. docs/operating/monitoring.md describes them."""

from ipaddress import ip_address
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings

from afm.core.records import Share
from afm.core.variables import AFM_VARIABLES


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
    """Where Prometheus reads this process's metrics. Unset, none are kept."""
    metrics_host: Annotated[str, AfterValidator(lambda host: str(ip_address(host)))] = "127.0.0.1"
    """The IP address of that port. It takes no key, and shows the names of all projects and models."""
    traces_url: str = ""
    """Takes spans as OTLP over HTTP, such as `http://collector:4318/v1/traces`. Unset, none are sent."""
    traces_headers: dict[str, _HeaderValue] = Field(default_factory=dict)
    """Sent with the spans, as JSON."""
    traces_share: Share = 1.0
    """Of the traces that start in this process, how many are sent. A caller's own choice stands."""
    traces_content: bool = False
    """Whether spans hold questions, answers, and tools' arguments and results."""
    log_format: Literal["text", "json"] = "text"
    """`json` writes one object to a line, with the id of its trace, and adds a line for each served episode."""

    @field_validator("traces_url")
    @classmethod
    def _names_a_collector(cls, url: str) -> str:
        if url and not _is_plain_http(url):
            raise ValueError("Must be http[s]://HOST[:PORT]/PATH. A key belongs in AFM_TRACES_HEADERS")
        return url


def _is_plain_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_place = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_place and not (parts.query or "@" in parts.netloc)

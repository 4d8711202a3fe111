"""Settings of batch jobs and their workers."""

from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings

from afm.core.variables import AFM_VARIABLES


class JobSettings(BaseSettings):
    model_config = AFM_VARIABLES

    broker_url: SecretStr | None = None
    """`valkey://` or `redis://`, or with an `s` for TLS. With it, jobs go to Celery workers."""
    lease_seconds: float = Field(default=30, ge=0.1, le=3600)
    """How long a worker may be silent before the command counts it as dead."""
    job_patience_seconds: float = Field(default=300, ge=0)
    """How long a job and its workers wait out an outage."""

    @field_validator("broker_url")
    @classmethod
    def _is_broker_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not _names_a_broker(url.get_secret_value()):
            raise ValueError(
                "Must be valkey://[:PASSWORD@]HOST[:PORT][/NUMBER] with the password percent-encoded, "
                "or the same with redis://, valkeys:// or rediss://"
            )
        return url


def _names_a_broker(url: str) -> bool:
    """The libraries' own complaints would quote parts of the password."""
    try:
        parts = urlsplit(url)
        has_place = bool(parts.hostname) and parts.port != 0 and (parts.path.strip("/") or "0").isdecimal()
    except ValueError:
        return False
    is_plain = not (parts.query or parts.fragment or ";" in url)
    return has_place and is_plain and parts.scheme in ("valkey", "valkeys", "redis", "rediss")

"""Settings of batch jobs and their workers."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AliasChoices, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings

from afm.core.env_variables import AFM_VARIABLES
from afm.recipe.field_aliases import require_variables_agree

_RETRY_NAMES = ("AFM_JOB_RETRY_SECONDS", "AFM_JOB_PATIENCE_SECONDS")


class JobSettings(BaseSettings):
    model_config = AFM_VARIABLES

    broker_url: SecretStr | None = None
    """The URL of a Celery broker: `valkey://` or `redis://`, or `valkeys://` or `rediss://` for TLS. If it is set,
    batch jobs run on Celery workers."""
    lease_seconds: float = Field(default=30, ge=0.1, le=3600)
    """The seconds that a worker may be silent before it counts as dead and its items go to other workers."""
    job_retry_seconds: Annotated[float, require_variables_agree(*_RETRY_NAMES)] = Field(
        default=300, ge=0, validation_alias=AliasChoices(*_RETRY_NAMES)
    )
    """The seconds for which a batch job and its workers keep retrying during an outage before they give up."""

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
        has_host = bool(parts.hostname) and parts.port != 0 and (parts.path.strip("/") or "0").isdecimal()
    except ValueError:
        return False
    is_plain = not (parts.query or parts.fragment or ";" in url)
    return has_host and is_plain and parts.scheme in ("valkey", "valkeys", "redis", "rediss")

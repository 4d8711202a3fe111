"""Keys and TLS. docs/operating/security.md describes them."""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, FilePath, SecretStr, model_validator
from pydantic_settings import BaseSettings

from afm.core.variables import AFM_VARIABLES, read_variables


def _is_key(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(r"[!-~]{24,200}", value := value.strip()):
        raise ValueError("Must be 24 to 200 ASCII characters, with no space")
    return value


_Key = Annotated[SecretStr | None, BeforeValidator(_is_key)]


class AccessSettings(BaseSettings):
    model_config = AFM_VARIABLES

    api_key: _Key = None
    """The key that commands and the SDK call with."""
    service_key: _Key = None
    """What the platform's parts call one another with, in every project. Services that have it need keys on loopback
    too. It comes before `AFM_API_KEY`."""
    sandbox_key: _Key = None
    """What they call the sandbox with instead, and all that a sandbox which runs alone is given."""
    admin_key: _Key = None
    """The store takes it as an admin of every project, who makes each project's first keys."""
    open_access: bool = False
    """Lets `afm serve` and training take calls with no key beyond loopback. `afm up` never does."""

    tls_cert_file: FilePath | None = None
    """The certificate chain, in PEM, with which gRPC and HTTP are served."""
    tls_key_file: FilePath | None = None
    """Its private key."""
    tls_ca_file: FilePath | None = None
    """The authority that clients trust. Unset, the public ones."""
    tls_name: str = Field(default="", pattern=r"^[A-Za-z0-9.-]{0,253}$")
    """The name that clients expect in the certificate, whatever address they dial. With this or an authority set, they
    call by TLS."""

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        if (self.tls_cert_file or self.tls_key_file) and not (
            self.tls_cert_file and self.tls_key_file and self.tls_name
        ):
            raise ValueError("Serving TLS takes AFM_TLS_CERT_FILE, AFM_TLS_KEY_FILE and AFM_TLS_NAME")
        keys = [key for key in (self.service_key, self.sandbox_key, self.admin_key) if key]
        if len(set(keys)) < len(keys):
            raise ValueError("AFM_SERVICE_KEY, AFM_SANDBOX_KEY and AFM_ADMIN_KEY must differ")
        return self


def load_access_settings(**given: object) -> AccessSettings:
    return read_variables(AccessSettings, **given)

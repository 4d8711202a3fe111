"""Keys and TLS. docs/operating/security.md describes them."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, FilePath, SecretStr, model_validator
from pydantic_settings import BaseSettings

from afm.core.env_variables import AFM_VARIABLES, read_variables
from afm.core.records import HTTP_URL
from afm.ports.access import MAX_KEY_CHARACTERS, MAX_TOKEN_CHARACTERS


def _is_key(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(rf"[!-~]{{24,{MAX_KEY_CHARACTERS}}}", value := value.strip()):
        raise ValueError(f"Must be 24 to {MAX_KEY_CHARACTERS} ASCII characters, with no space")
    return value


def as_key_or_token(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(rf"[!-~]{{24,{MAX_TOKEN_CHARACTERS}}}", value := value.strip()):
        raise ValueError(f"Must be a key or a token: 24 to {MAX_TOKEN_CHARACTERS:,} ASCII characters, with no space")
    return value


_Key = Annotated[SecretStr | None, BeforeValidator(_is_key)]


class AccessSettings(BaseSettings):
    model_config = AFM_VARIABLES

    api_key: Annotated[SecretStr | None, BeforeValidator(as_key_or_token)] = None
    """The API key or OIDC token that commands and the SDK send with their calls."""
    api_key_file: Annotated[FilePath, AfterValidator(Path.absolute)] | None = None
    """The path of a file that holds the API key or OIDC token, in place of `AFM_API_KEY`. It is read again for each
    call, so work goes on when a token is renewed."""
    service_key: _Key = None
    """The key with which the platform's own services call one another, in every project. Once it is set, calls need
    keys even on loopback. It takes precedence over `AFM_API_KEY`."""
    sandbox_key: _Key = None
    """The key with which services call the sandbox, in place of the service key. A sandbox that runs alone is given
    only this key."""
    admin_key: _Key = None
    """A key that has the admin role in every project. Use it to create each project's first API keys."""
    open_access: bool = False
    """Whether `afm serve` and training accept calls without a key on addresses other than loopback. `afm up` never
    does."""
    gateway_url: Annotated[str, Field(pattern=HTTP_URL, max_length=2000)] | None = None
    """The URL at which a team's programs reach the gateway, and with which each rollout's URL begins. Default: that of
    `afm up`, or else of a gateway that is started for the rollouts alone."""

    tls_cert_file: FilePath | None = None
    """The path of the certificate chain, in PEM, with which gRPC and HTTP are served over TLS."""
    tls_key_file: FilePath | None = None
    """The path of the private key that belongs to `AFM_TLS_CERT_FILE`."""
    tls_ca_file: FilePath | None = None
    """The path of the certificate authority that clients trust. If unset, they trust the public authorities."""
    tls_name: str = Field(default="", pattern=r"^[A-Za-z0-9.-]{0,253}$")
    """The name that clients expect in the server's certificate, whatever address they connect to. Clients use TLS if
    this or `AFM_TLS_CA_FILE` is set."""

    @property
    def has_api_key(self) -> bool:
        return bool(self.api_key or self.api_key_file)

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        if self.api_key and self.api_key_file:
            raise ValueError("Set only one of AFM_API_KEY and AFM_API_KEY_FILE")
        if (self.tls_cert_file or self.tls_key_file) and not (
            self.tls_cert_file and self.tls_key_file and self.tls_name
        ):
            raise ValueError("Serving TLS takes AFM_TLS_CERT_FILE, AFM_TLS_KEY_FILE and AFM_TLS_NAME")
        keys = [key for key in (self.service_key, self.sandbox_key, self.admin_key) if key]
        if len(set(keys)) < len(keys):
            raise ValueError("AFM_SERVICE_KEY, AFM_SANDBOX_KEY and AFM_ADMIN_KEY must differ")
        return self


def load_access_settings(**given: object) -> AccessSettings:
    """A key that is given, or its file, replaces the variables of both."""
    sources = ("api_key", "api_key_file")
    return read_variables(AccessSettings, sources if any(map(given.get, sources)) else (), **given)

"""Where the store keeps its records and files."""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator
from pydantic_settings import BaseSettings

from afm.core.env_variables import AFM_VARIABLES


def _is_database_url(value: object) -> object:
    # With a second @, the password's end would be taken for the host, and errors name the host.
    if isinstance(value, str) and not re.fullmatch(r"postgres(ql)?://([^@/?]*@)?[^@]*", value):
        raise ValueError("Must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any @, / or ? in them %-encoded")
    return value


def _is_server_url(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(r"https?://[^\s/?#@]+/?", value):
        raise ValueError("Must be http://HOST:PORT or https://HOST, with no user, bucket or path")
    return value


class StoreSettings(BaseSettings):
    model_config = AFM_VARIABLES

    database_url: Annotated[SecretStr | None, BeforeValidator(_is_database_url)] = None
    """The store's PostgreSQL database, as `postgresql://USER:PASSWORD@HOST:PORT/DATABASE`, with any libpq options after
    `?`. In a password, write `@`, `/` and `?` as `%40`, `%2F` and `%3F`. Statements are not prepared, which suits
    connection poolers, unless you add `prepare_threshold=N` to prepare those that have run N times. Default: a SQLite
    file in the home directory."""

    s3_url: Annotated[str | None, BeforeValidator(_is_server_url)] = None
    """The S3 server that holds artifacts, as `https://HOST` or `http://HOST:PORT`. For a private certificate authority,
    set `SSL_CERT_FILE`. Default: a folder in the home directory."""
    s3_bucket: str | None = None
    """The S3 bucket that holds artifacts. It is created if it does not exist."""
    s3_prefix: str = Field(default="artifacts", pattern=r"^[\w-][\w.-]*(/[\w-][\w.-]*)*$", max_length=200)
    """The prefix of the objects in the bucket, which are named `PREFIX/PROJECT/ID/NAME`. Give each database a prefix of
    its own."""
    s3_region: str | None = None
    """The S3 region in which requests are signed. Default: the bucket's own region."""
    s3_access_key: SecretStr | None = None
    """The S3 access key. It must be allowed to list, read, write and delete objects and multipart uploads."""
    s3_secret_key: SecretStr | None = None
    """The secret that belongs to `AFM_S3_ACCESS_KEY`."""

    @model_validator(mode="after")
    def _s3_is_whole(self) -> Self:
        """With half of the settings, files would quietly go to the home."""
        needed = ("s3_url", "s3_bucket", "s3_access_key", "s3_secret_key")
        missing = [f"AFM_{name.upper()}" for name in needed if getattr(self, name) is None]
        if 0 < len(missing) < len(needed):
            raise ValueError(f"S3 also needs {' and '.join(missing)}")
        return self

"""Where the store keeps its records and files."""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator
from pydantic_settings import BaseSettings

from afm.core.variables import AFM_VARIABLES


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
    """`postgresql://USER:PASSWORD@HOST:PORT/DATABASE`, with any of libpq's options after `?`. Write `@`, `/` and `?` in
    a password as `%40`, `%2F` and `%3F`. `prepare_threshold=N` prepares a statement once it has run N times. Unset or
    0, none is prepared, as a pooler needs. Default: SQLite, in the home."""

    s3_url: Annotated[str | None, BeforeValidator(_is_server_url)] = None
    """`https://HOST` or `http://HOST:PORT`. `SSL_CERT_FILE` names a private authority. Default: a folder in the
    home."""
    s3_bucket: str | None = None
    """It is made if it is not there."""
    s3_prefix: str = Field(default="artifacts", pattern=r"^[\w-][\w.-]*(/[\w-][\w.-]*)*$", max_length=200)
    """Files are plain objects at `PREFIX/PROJECT/ID/NAME`. Give each database a prefix of its own."""
    s3_region: str | None = None
    """Default: the bucket's."""
    s3_access_key: SecretStr | None = None
    """It must be allowed to list, read, write and delete objects and multipart uploads."""
    s3_secret_key: SecretStr | None = None
    """The access key's secret."""

    @model_validator(mode="after")
    def _s3_is_whole(self) -> Self:
        """With half of the settings, files would quietly go to the home."""
        needed = ("s3_url", "s3_bucket", "s3_access_key", "s3_secret_key")
        missing = [f"AFM_{name.upper()}" for name in needed if getattr(self, name) is None]
        if 0 < len(missing) < len(needed):
            raise ValueError(f"S3 also needs {' and '.join(missing)}")
        return self

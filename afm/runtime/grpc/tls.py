"""gRPC's credentials, from the AFM_TLS_* settings."""

import ssl
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from afm.core.errors import InvalidInput

if TYPE_CHECKING:
    from afm.runtime.settings.access import AccessSettings


def server_credentials(settings: "AccessSettings") -> grpc.ServerCredentials | None:
    if not (settings.tls_cert_file and settings.tls_key_file):
        return None
    try:  # gRPC would only say that it cannot listen.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
    except ssl.SSLError:
        raise InvalidInput(
            "AFM_TLS_CERT_FILE and AFM_TLS_KEY_FILE must be a certificate and its own key, in PEM and with no password"
        ) from None
    return grpc.ssl_server_credentials([(settings.tls_key_file.read_bytes(), settings.tls_cert_file.read_bytes())])


def channel_credentials(authority: Path | None) -> grpc.ChannelCredentials:
    if authority is None:
        return grpc.ssl_channel_credentials()
    try:
        ssl.create_default_context(cafile=authority)
    except OSError:
        raise InvalidInput(f"{authority} is no file of certificates in PEM") from None
    return grpc.ssl_channel_credentials(authority.read_bytes())

"""Reads HTTP replies within limits."""

from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp

from afm.runtime.http.errors import ProviderError

MAX_REPLY_BYTES = 32 * 2**20


def open_session(*, proxied: bool = True) -> aiohttp.ClientSession:
    """For servers that the operator has named."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept": "application/json"},
        read_bufsize=MAX_REPLY_BYTES // 4,  # An event may be twice this long.
        trust_env=proxied,
    )


@contextmanager
def as_provider_error(seconds: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise ProviderError(f"no reply in {seconds:g} seconds") from None
    except aiohttp.ClientConnectorError as error:
        raise ProviderError(str(error)) from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as error:
        # Their texts may quote the URL or a header.
        raise ProviderError(f"the exchange broke off ({type(error).__name__})") from None


async def read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Stops just past the limit, counted after decompression."""
    body = bytearray()
    while len(body) <= limit and (chunk := await response.content.read(2**16)):
        body += chunk
    return bytes(body)


async def read_whole(response: aiohttp.ClientResponse) -> bytes:
    if len(body := await read_at_most(response, MAX_REPLY_BYTES)) > MAX_REPLY_BYTES:
        raise ProviderError(f"the reply is over {MAX_REPLY_BYTES // 2**20} MiB")
    return body

"""JSON over HTTP to the providers that the operator has named."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
from pydantic import BaseModel, ValidationError

from afm_services.upstream.troubles import REFUSED_KEY_SECONDS, KeyTrouble, Rejection, Trouble, retry_after

MAX_REPLY_BYTES = 32 * 2**20

ReplyT = TypeVar("ReplyT", bound=BaseModel)


async def read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Stops just past the limit, counted after decompression."""
    body = bytearray()
    while len(body) <= limit and (chunk := await response.content.read(2**16)):
        body += chunk
    return bytes(body)


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes

    def read(self, reply_type: type[ReplyT]) -> ReplyT:
        """Raises the trouble that the status usually means. The body is never quoted: providers echo keys in it."""
        cause, wait = f"HTTP {self.status}", retry_after(self.headers.get("Retry-After", ""))
        if self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN):
            raise KeyTrouble(f"{cause}, the key is refused or out of credit", REFUSED_KEY_SECONDS)
        if self.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise KeyTrouble(f"{cause}, over its rate", wait)
        if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR or self.status == HTTPStatus.REQUEST_TIMEOUT:
            raise Trouble(cause, wait)
        if self.status != HTTPStatus.OK:
            raise Rejection(f"{cause}, the request is refused")
        try:
            return reply_type.model_validate_json(self.body)
        except ValidationError:
            raise Trouble("the reply is not in the documented form") from None


class ProviderHttp:
    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept": "application/json"},
            trust_env=True,
        )

    async def send(self, method: str, url: str, seconds: float, **options: Any) -> Reply:
        """Follows no redirect, which would carry the key to another host."""
        timeout = aiohttp.ClientTimeout(seconds)
        try:
            async with self._session.request(
                method, url, timeout=timeout, allow_redirects=False, **options
            ) as response:
                body = await read_at_most(response, MAX_REPLY_BYTES)
        except TimeoutError:
            raise Trouble(f"no reply in {seconds:g} seconds") from None
        except aiohttp.ClientConnectorError as error:
            raise Trouble(str(error)) from None
        except (aiohttp.ClientError, ValueError) as error:  # Their texts may quote the URL or a header.
            raise Trouble(f"the exchange broke off ({type(error).__name__})") from None
        if len(body) > MAX_REPLY_BYTES:
            raise Trouble(f"the reply is over {MAX_REPLY_BYTES // 2**20} MiB")
        return Reply(response.status, response.headers, body)

    async def aclose(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

"""JSON over HTTP to the providers that the operator has named."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
from pydantic import BaseModel, ValidationError

from afm.runtime.http.errors import REFUSED_KEY_SECONDS, ProviderError, ProviderKeyError, ProviderRejection, retry_after
from afm.runtime.http.session import as_provider_error, open_session, read_whole

ReplyT = TypeVar("ReplyT", bound=BaseModel)


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes

    def read(self, reply_type: type[ReplyT]) -> ReplyT:
        """Raises the error that the status usually means. The body is never quoted: providers echo keys in it."""
        cause, wait = f"HTTP {self.status}", retry_after(self.headers.get("Retry-After", ""))
        if self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN):
            raise ProviderKeyError(f"{cause}, the key is refused or out of credit", REFUSED_KEY_SECONDS)
        if self.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise ProviderKeyError(f"{cause}, over its rate", wait)
        if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR or self.status == HTTPStatus.REQUEST_TIMEOUT:
            raise ProviderError(cause, wait)
        if self.status != HTTPStatus.OK:
            raise ProviderRejection(f"{cause}, the request is refused")
        try:
            return reply_type.model_validate_json(self.body)
        except ValidationError:
            raise ProviderError("the reply is not in the documented form") from None


class ProviderHttp:
    @cached_property
    def session(self) -> aiohttp.ClientSession:
        return open_session()

    async def send(self, method: str, url: str, seconds: float, **options: Any) -> Reply:
        """Follows no redirect, which would carry the key to another host."""
        options |= {"timeout": aiohttp.ClientTimeout(seconds), "allow_redirects": False}
        with as_provider_error(seconds):
            async with self.session.request(method, url, **options) as response:
                return Reply(response.status, response.headers, await read_whole(response))

    async def aclose(self) -> None:
        if "session" in vars(self):
            await self.session.close()

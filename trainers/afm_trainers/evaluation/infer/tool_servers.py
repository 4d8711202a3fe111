"""A toolbox that calls A²FM's own HTTP tool servers where their URLs are set, and our services otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
from pydantic import BaseModel, TypeAdapter
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential_jitter

from afm.agent.dialects.base import ToolResult
from afm.agent.toolbox import NO_OUTPUT, Toolbox, hits_as_result
from afm.core.errors import Outage
from afm.core.trajectory import Hit, Source
from afm.ports.crawl import CrawlRequest
from afm.ports.sandbox import ExecuteRequest
from afm.ports.search import SearchRequest
from afm.runtime.http.errors import ProviderError
from afm.runtime.http.session import as_provider_error, read_whole

_ATTEMPTS = 3
_FIRST_PAUSE_SECONDS = 0.5
_TIMEOUT_SECONDS = 510
_WITH_STDIN = """\
import io, sys
sys.stdin = io.TextIOWrapper(io.BytesIO({stdin!r}.encode()))
exec(compile({code!r}, "<code>", "exec"))
"""

ReplyT = TypeVar("ReplyT")


class _SearchHit(BaseModel):
    link: str
    title: str = ""
    snippet: str = ""
    date: str = ""
    source: str = ""


class _SearchReply(BaseModel):
    organic: list[_SearchHit]


class _ToolReply(BaseModel):
    success: bool
    obs: str | list[tuple[bool, str, str]] | None = None


_SEARCH_REPLY: TypeAdapter[str | _SearchReply] = TypeAdapter(str | _SearchReply)
_TOOL_REPLY = TypeAdapter(_ToolReply)


@dataclass(frozen=True, kw_only=True)
class ToolServers(Toolbox):
    session: aiohttp.ClientSession
    urls: Mapping[str, str]
    """By route. A URL may end with its route or leave it out."""
    summariser: Mapping[str, str] = field(repr=False)

    async def search(self, request: SearchRequest) -> ToolResult:
        if "search" not in self.urls:
            return await super().search(request)
        reply = await self._post("search", {"q": request.query, "num": request.limit}, _SEARCH_REPLY)
        if isinstance(reply, str):
            return ToolResult(reply)
        return hits_as_result([Hit(url=hit.link, **hit.model_dump(exclude={"link"})) for hit in reply.organic])

    async def crawl(self, request: CrawlRequest) -> ToolResult:
        if "crawl_page" not in self.urls:
            return await super().crawl(request)
        body = {"urls": request.urls, "web_search_query": request.query, "task": request.query, "think_content": ""}
        reply = await self._post("crawl_page", {**body, **self.summariser}, _TOOL_REPLY)
        return ToolResult(str(reply.obs or ""), (Source(url=request.urls[0]),))

    async def execute(self, request: ExecuteRequest) -> ToolResult:
        if "code_exec" not in self.urls:
            return await super().execute(request)
        code = _WITH_STDIN.format(code=request.code, stdin=request.stdin) if request.stdin else request.code
        reply = await self._post("code_exec", {"code_str_list": [code], "parameter_list": [""]}, _TOOL_REPLY)
        if not (isinstance(reply.obs, list) and reply.obs):
            raise Outage("/code_exec gave no result")
        passed, output, status = reply.obs[0]
        return ToolResult((output or NO_OUTPUT) if passed else f"Error: {status}")

    async def _post(self, route: str, body: dict[str, Any], reply_type: TypeAdapter[ReplyT]) -> ReplyT:
        parts = urlsplit(self.urls[route])
        url = parts._replace(path=f"{parts.path.rstrip('/').removesuffix(f'/{route}')}/{route}").geturl()
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(ProviderError),
            stop=stop_after_attempt(_ATTEMPTS),
            wait=wait_exponential_jitter(_FIRST_PAUSE_SECONDS, jitter=_FIRST_PAUSE_SECONDS / 2),
            reraise=True,
        )
        try:
            return await retrying(self._post_once, url, body, reply_type)
        except ProviderError as error:
            raise Outage(f"/{route}: {error}") from None

    async def _post_once(self, url: str, body: dict[str, Any], reply_type: TypeAdapter[ReplyT]) -> ReplyT:
        """The reply is never quoted: it may echo the summariser's key."""
        timeout = aiohttp.ClientTimeout(_TIMEOUT_SECONDS, sock_connect=30)
        with as_provider_error(_TIMEOUT_SECONDS):
            async with self.session.post(url, json=body, timeout=timeout, allow_redirects=False) as response:
                if response.status != 200:
                    raise ProviderError(f"HTTP {response.status}")
                reply = reply_type.validate_json(await read_whole(response))
        if isinstance(reply, _ToolReply) and not reply.success:
            raise ProviderError("the server reports a failure")
        return reply

"""Reads a page through Jina's reader, which renders it in a browser."""

import re
from collections.abc import Sequence

from pydantic import BaseModel, Field, SecretStr

from afm.ports.crawl import Page
from afm_services.crawl.direct import PageRequest
from afm_services.crawl.fetching import ROBOT_NAME
from afm_services.upstream.caller import UpstreamClients

TOKEN_BUDGET = 200_000

_MARGIN_SECONDS = 15
_SITE_ERROR = re.compile(r"Target URL returned error (\d{3})")
# The statuses by which Jina speaks of the page, and not of itself.
_PAGE_ERRORS = {
    400: "The URL is not valid, or there is no such site.",
    409: f"The page is longer than {TOKEN_BUDGET:,} tokens.",
    422: "The page cannot be loaded.",
    451: "The reader does not serve this site.",
}


class _JinaUsage(BaseModel):
    tokens: int = Field(default=TOKEN_BUDGET, ge=0, lt=2**32)


class _JinaContent(BaseModel):
    title: str | None = None
    content: str
    warning: str = ""
    usage: _JinaUsage = _JinaUsage()


class _JinaReply(BaseModel):
    data: _JinaContent


class JinaReader:
    name = "jina"

    def __init__(self, upstream: UpstreamClients) -> None:
        self._http, self._settings = upstream.http, upstream.settings
        self.keys: Sequence[SecretStr] = upstream.settings.jina_keys

    def highest_price(self, request: PageRequest) -> float:
        return self._price(TOKEN_BUDGET)

    async def ask(self, request: PageRequest, key: str) -> tuple[Page, float]:
        url, seconds = str(request.url), self._settings.crawl_seconds
        headers = {
            "X-Retain-Images": "none",
            "X-Robots-Txt": ROBOT_NAME,
            "X-Timeout": str(max(1, round(seconds))),
            "X-Token-Budget": str(TOKEN_BUDGET),
            **({"Authorization": f"Bearer {key}"} if key else {}),
        }
        reply = await self._http.send(
            "POST", self._settings.jina_url, seconds + _MARGIN_SECONDS, json={"url": url}, headers=headers
        )
        if reply.status in (403, 409) and b"robots.txt" in reply.body:
            return Page(url=url, error="The site's robots.txt does not let crawlers read this page."), 0.0
        if reply.status in _PAGE_ERRORS:
            return Page(url=url, error=_PAGE_ERRORS[reply.status]), 0.0
        data = reply.read(_JinaReply).data
        if site_error := _SITE_ERROR.search(data.warning):
            page = Page(url=url, error=f"The site answered HTTP {site_error[1]}.")
        elif not data.content.strip():
            page = Page(url=url, error="The page has no text.")
        else:
            page = Page(url=url, title=(data.title or "")[:1000], text=data.content[:1_000_000])
        return page, self._price(data.usage.tokens)

    def _price(self, tokens: int) -> float:
        return tokens * self._settings.jina_price / 1000

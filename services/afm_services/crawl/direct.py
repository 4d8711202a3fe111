"""Reads a page from its own site, if the site's robots.txt lets crawlers."""

from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from pydantic import SecretStr
from yarl import URL

from afm.core.records import Record
from afm.ports.crawl import Page
from afm.runtime.processes.pool import ProcessPool, ResourceLimitExceeded
from afm.runtime.settings import Settings
from afm_services.crawl.fetching import ROBOT_NAME, Fetcher, Unreadable
from afm_services.upstream.caller import UpstreamCaller

_MAX_ROBOTS_BYTES = 500 * 1024  # These two follow RFC 9309.
_ROBOTS_SECONDS = 24 * 3600
_PARSING_CPU_SECONDS = 20


@dataclass(frozen=True)
class PageRequest:
    url: URL
    caller: UpstreamCaller


class _Robots(Record):
    text: str


class DirectReader:
    name = "direct"
    keys: Sequence[SecretStr] = ()

    def __init__(self, fetcher: Fetcher, parsers: ProcessPool, settings: Settings) -> None:
        self._fetcher = fetcher
        self._parsers = parsers
        self._max_mib = settings.crawl_page_mib

    def highest_price(self, request: PageRequest) -> float:
        return 0.0

    async def ask(self, request: PageRequest, key: str) -> tuple[Page, float]:
        """One site's failure is the page's error. Only a network that we cannot use counts against this reader."""
        try:
            return Page(url=str(request.url), **await self._read(request)), 0.0
        except Unreadable as reason:
            return Page(url=str(request.url), error=str(reason)), 0.0

    async def _read(self, wanted: PageRequest) -> Any:
        max_bytes = self._max_mib * 2**20
        download = await self._fetcher.get(wanted.url, max_bytes, lambda url: self._permit(url, wanted.caller))
        if download.status != HTTPStatus.OK:
            raise Unreadable(f"The site answered HTTP {download.status}.")
        if len(download.body) > max_bytes:
            raise Unreadable(f"The page is larger than {self._max_mib} MiB.")
        return await self._parse("main_text", download.body, download.content_type, download.charset)

    async def _permit(self, url: URL, caller: UpstreamCaller) -> float:
        address = url.origin().with_path("/robots.txt")

        async def fetch() -> _Robots:
            download = await self._fetcher.get(address, _MAX_ROBOTS_BYTES)
            if download.status >= HTTPStatus.INTERNAL_SERVER_ERROR or download.status == HTTPStatus.TOO_MANY_REQUESTS:
                raise Unreadable(f"The site answered HTTP {download.status} for its robots.txt.")
            return _Robots(text=download.body[:_MAX_ROBOTS_BYTES].decode("utf-8-sig", errors="replace"))

        robots = await caller.cached(_Robots, ("robots", str(address)), fetch, lambda _: _ROBOTS_SECONDS)
        may_fetch, gap = (
            await self._parse("robots_rule", robots.text, str(url), ROBOT_NAME) if robots.text else (True, 0)
        )
        if not may_fetch:
            raise Unreadable("The site's robots.txt does not let crawlers read this page.")
        return float(gap)

    async def _parse(self, function: str, *arguments: object) -> Any:
        try:
            return await self._parsers.run(
                f"afm_services.crawl.parsing:{function}", *arguments, cpu_seconds=_PARSING_CPU_SECONDS
            )
        except ResourceLimitExceeded as reason:
            raise Unreadable(f"Reading the page {reason}.") from None
